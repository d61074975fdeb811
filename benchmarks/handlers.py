"""The section on handlers: how uses scale, and what workers gain."""

import time

import psutil

import pyamqprpc
from pyamqprpc import Resource

from . import watch_interfaces
from .meter import check
from .peers import OURS
from .results import middle, ratios, spread

SIZES = [25_000, 100_000]
PORTS_PER_GROUP = 20
WAITING_PORTS = 400
WAIT = 0.01


def uses_case(count):
    return f"{count:,} ids use {count // PORTS_PER_GROUP:,}"


def workers_case(workers):
    return f"workers={workers}"


class Source:
    """Each port's data lists two groups."""

    def __init__(self, url, count):
        groups = max(1, count // PORTS_PER_GROUP)

        def fetch_ports(ids):
            return [Resource(id, 1, [id % groups, (id + 1) % groups]) for id in ids]

        def fetch_groups(ids):
            return [Resource(id, 1, {"open": [id]}) for id in ids]

        self._bus = pyamqprpc.connect(url)
        self._bus.publisher("ports", fetch=fetch_ports, list_ids=lambda: range(count), id_type=int)
        self._bus.publisher("groups", fetch=fetch_groups, id_type=int)


class Agent:
    def __init__(self, url):
        self._bus = pyamqprpc.connect(url)

    def use_groups(self, count):
        """Return what it costs to handle every port, each of which uses its groups."""
        runs = []

        def apply(change):
            runs.append(all(groups.use(id).data == {"open": [id]} for id in change.new.data))

        process = psutil.Process()
        memory = process.memory_info().rss
        cpu = time.process_time()
        start = time.monotonic()
        groups = self._bus.watch("groups")
        ports = self._bus.watch("ports", on_change=apply, workers=8, everything=True)
        check(ports.wait_handled(240), "the ports were not handled")
        check(runs == [True] * count, "not each port ran once, with its groups")
        return {
            "seconds": time.monotonic() - start,
            "cpu_us": 1e6 * (time.process_time() - cpu) / count,
            "bytes": (process.memory_info().rss - memory) / count,
        }

    def wait_in_handlers(self, workers):
        """Return the time from the start of the first run to the end of the last."""
        times = []

        def apply(change):
            times.append(time.monotonic())
            time.sleep(WAIT)
            times.append(time.monotonic())

        with self._bus.watch("ports", on_change=apply, workers=workers, everything=True) as ports:
            check(ports.wait_handled(240), "the ports were not handled")
        check(len(times) == 2 * WAITING_PORTS, "not each port ran once")
        return {"rate": WAITING_PORTS / (max(times) - min(times))}


def _measure(rig, count, method, argument):
    with rig.scope():
        url = rig.vhost()
        rig.start("handlers:Source", url, count)
        return rig.start("handlers:Agent", url).call(method, argument)


def handlers(rig):
    """The cost of ids that use others, handlers that wait, and each interface of a watch."""
    if not rig.chosen([OURS]):
        return

    def measure(*args):
        return lambda: _measure(rig, *args)

    cells = {}
    for count in SIZES:
        cells[uses_case(count), OURS] = measure(count, "use_groups", count)
    for workers in (1, 8):
        cells[workers_case(workers), OURS] = measure(WAITING_PORTS, "wait_in_handlers", workers)
    rig.interleave(cells)
    watch_interfaces.measure(rig)


SECTIONS = [handlers]
_USES = [
    ("Seconds", "seconds", spread),
    ("Agent's CPU µs an id", "cpu_us", middle),
    ("Bytes an id", "bytes", middle),
]
TABLES = {
    "uses": ("handlers", _USES),
    "handler_workers": ("handlers", [("Runs/s", "rate", spread)]),
    "watch_interfaces": ("handlers", watch_interfaces.COLUMNS),
}


def targets(series):
    def ratio(figure, above, below):
        return ratios(*(series("handlers", case, OURS, figure) for case in (above, below)))

    few, many = map(uses_case, SIZES)
    yield f"CPU for each id when {many}, times when {few}", ratio("cpu_us", many, few), "≤ 1.3", ""
    yield f"Bytes for each id when {many}, times when {few}", ratio("bytes", many, few), "≤ 1.3", ""
    gain = ratio("rate", workers_case(8), workers_case(1))
    yield "Runs/s of handlers that wait, with 8 workers, times 1", gain, "≥ 7", ""
