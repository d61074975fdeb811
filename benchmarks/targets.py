"""What the library must reach and what it aims for, against what was measured."""

import operator
from statistics import median

from .peers import OURS
from .push import FEW, MANY, events_case
from .results import ratios, spread, table
from .resync import BARE, SIZES, resync_case
from .rpc import LARGE

_TESTS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt, "=": operator.eq}


def _targets(series):
    """Yield a name, each round's value, the bound that it must reach, and the aim."""

    def against(section, case, peer, figure="rate"):
        return ratios(series(section, case, OURS, figure), series(section, case, peer, figure))

    def between(section, case, base):
        return ratios(series(section, case, OURS, "rate"), series(section, base, OURS, "rate"))

    for case, peer, must, aim in [
        ("64 threads", "oslo", "≥ 8", "≥ 12"),
        ("64 threads", "nameko", "≥ 6", ""),
        ("64 threads", "aio-pika", "≥ 4", ""),
        ("64 threads", "tutorial", "≥ 2", ""),
        ("64 threads", "tutorial-tuned", "", ""),
        ("64 threads", "per-call", "≥ 10", ""),
        ("1 thread", "oslo", "≥ 2.2", ""),
        ("1 thread", "aio-pika", "≥ 1.5", ""),
        ("1 thread", "tutorial", "", "≥ 1"),
    ]:
        yield f"Calls/s at {case}, times {peer}", against("calls", case, peer), must, aim
    tails = [series("calls", "64 threads", peer, "p99_ms") for peer in ("oslo", OURS)]
    yield "p99 at 64 threads, oslo's over ours", ratios(*tails), "≥ 6", "≥ 10"
    three = between("cluster", "3 nodes, clients on one", "1 node")
    yield "Calls/s on 3 nodes, times 1 node", three, "≥ 0.9", ""
    for case in ("640 threads", "10,000 futures"):
        yield f"Calls/s at {case}, times 64", between("scale", case, "64 threads"), "≥ 0.7", ""
    pending = series("scale", "10,000 pending", OURS, "pending_bytes")
    yield "Bytes per pending call", pending, "< 4000", ""
    for case in LARGE:
        yield f"Calls/s at {case}, times oslo", against("payloads", case, "oslo"), "≥ 1", ""
    yield "Idle bus, % of a core", series("idle", "idle", OURS, "core_percent"), "< 0.2", ""

    yield "Source queries/s when idle", series("push", "idle", OURS, "queries"), "= 0", ""
    events = [series("push", "changing", OURS, name) for name in ("events", "events_needed")]
    yield "Events that reach agents, times those needed", ratios(*events), "= 1", ""
    yield "Commit to on_change, p99 in ms", series("push", "changing", OURS, "p99_ms"), "< 20", ""
    for routing in ("direct", "topic"):
        for case in (events_case(routing, FEW), events_case(routing, MANY)):
            yield f"Events/s, {case}", series("events", case, OURS, "rate"), "≥ 10000", ""
    for case in map(resync_case, SIZES):
        slower = against("resync", case, BARE, "seconds")
        yield f"Time to resync {case}, times bare binds", slower, "≤ 1.5", ""


def _verdict(values, bound):
    if not bound:
        return ""
    sign, limit = bound.split()
    return f"{bound}: {'met' if _TESTS[sign](median(values), float(limit)) else 'MISSED'}"


def targets(results):
    rows = [
        [name, spread(values), _verdict(values, must), _verdict(values, aim)]
        for name, values, must, aim in _targets(results.series)
        if values
    ]
    return table(["Figure", "Measured", "Must reach", "Aim"], rows)
