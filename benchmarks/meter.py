"""Clocks, percentiles and waiting. Monotonic time is the same in all processes of one machine."""

import math
import threading
import time

import psutil


class CpuMeter:
    """Counts CPU seconds from now on, for groups of processes given as ``{name: pids}``."""

    def __init__(self, groups):
        self._groups = {name: list(map(psutil.Process, pids)) for name, pids in groups.items()}
        self._before = self._totals()
        self.start = time.monotonic()

    def read(self):
        """Return the seconds that have passed, and what each group and all "other" work used."""
        elapsed = time.monotonic() - self.start
        used = {name: total - self._before[name] for name, total in self._totals().items()}
        machine = used.pop("machine")
        return elapsed, {**used, "other": max(0, machine - sum(used.values()))}

    def _totals(self):
        machine = psutil.cpu_times()
        return {"machine": machine.user + machine.nice + machine.system} | {
            name: sum(sum(process.cpu_times()[:2]) for process in processes)
            for name, processes in self._groups.items()
        }


class Growth:
    """The most that a process has grown from now on, up to the end of a `with` block."""

    def __init__(self, pid=None):
        self._process = psutil.Process(pid)
        self._before = self._peak = self._process.memory_info().rss
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._thread.join()

    def _watch(self):
        while not self._stop.wait(0.02):
            self._peak = max(self._peak, self._process.memory_info().rss)

    def megabytes(self):
        return (self._peak - self._before) / 1e6


def latency_figures(seconds):
    ordered = sorted(seconds)
    return {f"p{n}_ms": 1e3 * ordered[math.ceil(len(ordered) * n / 100) - 1] for n in (50, 99)}


def check(condition, problem):
    if not condition:
        raise AssertionError(problem)


def wait_for(condition, what, timeout=120, pause=0.02):
    deadline = time.monotonic() + timeout
    while not condition():
        check(time.monotonic() < deadline, f"waited {timeout} s for {what}")
        time.sleep(pause)
