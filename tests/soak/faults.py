"""Striking faults at random, and watching the memory of the processes that suffer them."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tests.kit import Child, resident_bytes

HEARTBEAT = 1  # for the buses under test, so that some faults outlast the broker's patience
MAX_GROWTH = 8 * 2**20

# By default glibc keeps freed blocks in a pool for each thread, which would pass for a leak.
FRUGAL_MALLOC = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}


class Fault(NamedTuple):
    """`begin` strikes, and `end`, if there is one, mends it some time later.

    Two faults with the same `target` never overlap.
    """

    name: str
    weight: float
    target: object
    begin: Callable[[], object]
    end: Callable[[], object] | None = None
    at_least: float = 0  # seconds until it is mended

    @contextmanager
    def struck(self):
        self.begin()
        try:
            yield
        finally:
            if self.end:
                self.end()


class Process:
    """A `Child` that faults may end and start again. It takes the same arguments."""

    def __init__(self, *args, env=None, **options):
        self._new = lambda: Child(*args, env=FRUGAL_MALLOC | (env or {}), **options)
        self.child = self._new()
        self.earlier_stderr = ""

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.child.close(quiet=True)

    @property
    def stderr(self):
        """Of all its lives."""
        return self.earlier_stderr + self.child.stderr

    def restart(self):
        self.child.wait(120)
        self.earlier_stderr = self.stderr
        self.child.close(quiet=True)
        self.child = self._new()


def link_faults(link):
    """What can befall a `Proxy`."""

    def cut_and_restore():
        link.cut()
        link.restore()

    return [
        Fault("link cut", 3, link, link.cut),
        Fault("link down", 2, link, lambda: (link.refuse(), link.cut()), link.restore),
        Fault("link silent", 1, link, link.silence, link.restore),
        Fault("link silent, then cut", 1, link, link.silence, cut_and_restore),
        Fault("link silent one way", 1, link, lambda: link.silence(to_broker=False), link.restore),
        Fault("link silent one way", 1, link, lambda: link.silence(to_client=False), link.restore),
        Fault("only the client sees a cut", 2, link, link.drop_client_side),
        Fault("only the broker sees a cut", 0.3, link, link.drop_broker_side),
    ]


def process_faults(process, *, mortal=True):
    """What can befall a `Process`. One that is not `mortal` is only paused."""
    faults = [
        Fault(
            "process paused",
            2,
            process,
            lambda: process.child.pause(),
            lambda: process.child.resume(),
        ),
        Fault("process killed", 4, process, lambda: process.child.kill(), process.restart),
        Fault("process terminated", 2, process, lambda: process.child.terminate(), process.restart),
    ]
    return faults if mortal else faults[:1]


def broker_faults(broker, admin, *, restarts=True):
    """What can befall a `Broker`. Further faults that use `admin` need it as their target too."""
    alarm = ExitStack()
    faults = [
        Fault("connections closed by the broker", 2, broker, admin.close_connections),
        Fault(
            "memory alarm",
            2,
            broker,
            lambda: alarm.enter_context(broker.memory_alarm()),
            alarm.close,
        ),
        Fault("broker restarted", 0.6, broker, broker.stop, broker.start),
        Fault("broker killed", 0.6, broker, broker.kill, broker.start),
    ]
    return faults if restarts else faults[:2]


def strike(faults, seconds, random, between=lambda: None):
    """Strike one or two faults at a time, and return a `Counter` of their names.

    All are mended when it returns, and whenever it calls `between`.
    """
    struck, end = Counter(), time.monotonic() + seconds
    while time.monotonic() < end:
        drawn = random.choices(faults, [fault.weight for fault in faults], k=random.randint(1, 2))
        chosen = {fault.target: fault for fault in drawn}.values()
        # Mostly brief; now and then long enough for the broker to miss three heartbeats.
        duration = 4.5 * HEARTBEAT if random.random() < 0.12 else random.uniform(0.05, 1)
        with ExitStack() as mend:
            for fault in chosen:
                mend.enter_context(fault.struck())
                struck[fault.name] += 1
            if any(fault.end for fault in chosen):
                time.sleep(max(duration, *(fault.at_least for fault in chosen)))
        time.sleep(random.uniform(0.2, 1.5))
        between()
    return struck


class Memory:
    """Samples of one process's resident memory."""

    def __init__(self, name, pid):
        self._name, self._pid = name, pid
        self._samples = []

    def sample(self):
        self._samples.append(resident_bytes(self._pid))

    def _levels(self):
        """The medians of the second and the last quarter; the first is for warming up."""
        quarter = max(1, len(self._samples) // 4)
        early = self._samples[quarter : 2 * quarter] or self._samples
        return statistics.median(early), statistics.median(self._samples[-quarter:])

    def __str__(self):
        early, late = self._levels()
        return f"{self._name}: {early / 2**20:.1f} MiB early, {late / 2**20:.1f} MiB late"

    def violations(self):
        early, late = self._levels()
        return [f"memory grew in {self}"] if late - early > MAX_GROWTH else []


def table(title, counts):
    """Print a `Counter`."""
    print(f"{title}: {sum(counts.values()):,}")
    for name, count in counts.most_common():
        print(f"  {count:9,}  {name}")
