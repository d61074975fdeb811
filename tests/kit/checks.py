"""Waiting for a condition, and reading a metric or a process's memory."""

import os
import time
from pathlib import Path


def wait_until(condition, timeout=30):
    """Call `condition` until its value is truthy, and return that value."""
    __tracebackhide__ = True  # pytest then shows the caller's line, and so the condition
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"the condition still gave {value!r} after {timeout} s")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def metric(registry, name, /, **labels):
    """Sum the samples called ``pyamqprpc_<name>`` that have these labels; 0 if there are none.

    `name` is a sample's, so it includes any ``_total``, ``_count`` or ``_sum``. One that the
    registry does not know is an error: a typing mistake must not pass for a zero.
    """
    __tracebackhide__ = True
    name = f"pyamqprpc_{name}"
    suffixes = {"counter": ["_total"], "histogram": ["_bucket", "_count", "_sum"]}
    for family in registry.collect():
        if name in (family.name + suffix for suffix in suffixes.get(family.type, [""])):
            samples = [sample for sample in family.samples if sample.name == name]
            return sum(
                sample.value
                for sample in samples
                if all(sample.labels[label] == value for label, value in labels.items())
            )
    raise AssertionError(f"the registry has no samples called {name}")


def resident_bytes(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
