"""The section on a flood of events with two labels, beside release 0.2.0."""

import tempfile
import time
from functools import partial

from .fleet.base import make_ids
from .from_folder import ROOT, unpack
from .labels import BINDINGS
from .meter import CpuMeter, check
from .peers import OURS, RELEASED
from .push import FEW
from .results import middle, ratios, spread
from .rig import SECOND_PASS

# How many ids change in turn, by case. A few ids repeat their labels, and so flatter any cache.
CASES = {f"{count:,} ids change": count for count in (FEW, BINDINGS)}


def labelled_events(rig):
    """Events/s with two labels, and the CPU time of each, beside release 0.2.0."""
    released = unpack(rig.keep(tempfile.TemporaryDirectory()))
    folders = {OURS: str(ROOT), RELEASED: released}

    fleets = {}
    for peer in rig.chosen(folders):
        start = partial(rig.start, "from_folder:start", folders[peer])
        url = rig.vhost()
        source = start("fleet.labelled:Source", url, BINDINGS, 1)
        agent = start("fleet.labelled:Agents", url, [0])
        fleets[peer] = (source, agent)
    time.sleep(SECOND_PASS)

    cells = {}
    for case, count in CASES.items():
        for peer, (source, agent) in fleets.items():
            _await_last_fetch(source)
            cells[case, peer] = partial(_flood, rig, source, agent, make_ids(count))
    rig.interleave(cells)


def _await_last_fetch(source):
    """On a busy machine, the watch's second fetch can take longer than ``SECOND_PASS``."""
    while source.call("take_queries"):
        time.sleep(SECOND_PASS)


def _flood(rig, source, agent, ids):
    meter = CpuMeter({"source": [source.pid], "agents": [agent.pid], "broker": [rig.broker_pid]})
    sent, last_burst = source.call("flood_revisions", ids, rig.options.seconds)
    agent.call("reach", last_burst)
    elapsed, used = meter.read()
    # Handing over and comparing every row takes long, so it comes after the measurement.
    agent.call("converge", source.call("revisions"))
    check(not source.call("take_queries"), "the watch caught up by fetching, not by events")
    agent.call("take_lags")
    figures = {"rate": sent / elapsed}
    for name in ("source", "agents", "broker"):
        figures[f"{name}_us"] = 1e6 * used[name] / sent
    return figures


SECTIONS = [labelled_events]
TABLES = {
    "labelled_events": (
        "labelled_events",
        [
            ("Events/s", "rate", spread),
            ("Publisher µs", "source_us", middle),
            ("Watch µs", "agents_us", middle),
            ("Broker µs", "broker_us", middle),
        ],
    )
}


def targets(series):
    """These bounds are for RabbitMQ 4.3. On 3.10, each routing key needs a message of its own."""
    for case in CASES:
        ours = series("labelled_events", case, OURS, "rate")
        released = series("labelled_events", case, RELEASED, "rate")
        name = f"Events/s with two labels, times {RELEASED} (bounds for RabbitMQ 4.3): {case}"
        yield name, ratios(ours, released), "≥ 1.8", "≥ 3"
