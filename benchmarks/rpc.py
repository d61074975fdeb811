"""The sections on RPC."""

import os
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

from pyamqprpc.testing import Broker
from tests.kit import Cluster

from .peers import OURS, PEERS, RELEASED
from .results import LATENCY, middle, ratios, spread
from .rig import PEERS_NEED, SECOND_PASS, Rig, pid_of
from .worker import call_all

SIZE = 200
OUTSTANDING = 10_000
LARGE = {"100 KB, 8 threads": (8, 100_000), "5 MB, 1 thread": (1, 5_000_000)}
LIBRARIES = [OURS, "oslo", "nameko", "aio-pika", "tutorial", "tutorial-tuned", "per-call"]
SHORT = "200 bytes, 64 threads"
ALONE = "200 bytes, 1 thread"
FEW = "3 records, 64 threads"
SOME = "100 records, 8 threads"
MANY = "5,000 records, 1 thread"
TASKS = "64 tasks"
TASKS_SOME = "100 records, 8 tasks"
CAST = "cast"
SUBMIT_CAST = "submit_cast, 1,000 outstanding"
RECORDS = {
    SHORT: (64, SIZE),
    FEW: (64, "3 records"),
    SOME: (8, "100 records"),
    MANY: (1, "5,000 records"),
}


def _serve(rig, peer, url, brokers):
    """Start the peer's server, and return the processes whose CPU time a caller should count."""
    return {"server": [rig.start(f"{PEERS[peer]}:serve", url).pid], "broker": brokers}


def _cells(rig, peers, loads, with_context=False):
    """Give each peer a vhost, a server and callers, for ``{case: (threads, payload size)}``."""
    callers = {}
    for peer in rig.chosen(peers):
        url = rig.vhost()
        pids = _serve(rig, peer, url, [rig.broker_pid])
        callers[peer] = rig.start("callers:Threads", PEERS[peer], [url], pids, with_context)
    return _cells_of(rig, callers, loads)


def _cells_of(rig, callers, loads):
    return {
        (case, peer): partial(worker.call, "run", *load, rig.options.seconds)
        for case, load in loads.items()
        for peer, worker in callers.items()
    }


def threads_case(count):
    return "1 thread" if count == 1 else f"{count} threads"


def calls(rig):
    """Every peer at 1 and 64 threads."""
    loads = {threads_case(count): (count, SIZE) for count in rig.options.threads}
    rig.interleave(_cells(rig, LIBRARIES, loads))


def payloads(rig):
    """Large arguments and results. The tutorial runs only in its faster form."""
    rig.interleave(_cells(rig, [peer for peer in LIBRARIES if peer != "tutorial"], LARGE))


def records(rig):
    """Lists of nested records, with a real request context."""
    peers = [OURS, "oslo", "aio-pika", "tutorial-tuned", "grpc"]
    rig.interleave(_cells(rig, peers, RECORDS, with_context=True))


def newest(rig):
    """The records and a contract again, on RabbitMQ 4.3, where calls need not be persistent."""
    install = Path(__file__).parents[1] / ".ci/install-rabbitmq4"
    programs = subprocess.check_output([install, "rabbitmq-4.3"], text=True).strip()
    with mock.patch.dict(os.environ, PYAMQPRPC_RABBITMQ_BIN=programs):
        broker = rig.keep(Broker(PEERS_NEED))
    other = Rig(rig.options, broker)
    other.samples = rig.samples
    with other.scope():
        cells = _cells(other, [OURS, "oslo", "aio-pika", "tutorial-tuned"], RECORDS, True)
        other.interleave(cells | _cells(other, ["typed"], {FEW: RECORDS[FEW]}, True))


def features(rig):
    """What a contract, middleware and tracing cost, and a plain call beside release 0.2.0."""
    cells = _cells(rig, [OURS, RELEASED, "middleware", "tracing"], {SHORT: RECORDS[SHORT]})
    cells |= _cells(rig, [OURS, RELEASED], {ALONE: (1, SIZE)})
    rig.interleave(cells | _cells(rig, [OURS, "typed"], {FEW: RECORDS[FEW]}))


def tasks(rig):
    """Calls from asyncio, beside aio-pika, gRPC and release 0.2.0's `submit` on a thread."""
    callers = {}
    for peer in rig.chosen([OURS, RELEASED, "aio-pika", "grpc"]):
        url = rig.vhost()
        pids = _serve(rig, peer, url, [rig.broker_pid])
        callers[peer] = rig.start("callers:Tasks", PEERS[peer], url, pids)
    rig.interleave(_cells_of(rig, callers, {TASKS: RECORDS[SHORT], TASKS_SOME: RECORDS[SOME]}))


def casts(rig):
    """Casts from one thread, with and without a wait for each confirm."""
    loads = {OURS: {CAST: 1, SUBMIT_CAST: 1000}, RELEASED: {CAST: 1}}
    cells = {}
    for peer in rig.chosen(loads):
        url = rig.vhost()
        pids = _serve(rig, peer, url, [rig.broker_pid])
        worker = rig.start("callers:Casts", PEERS[peer], url, pids)
        for case, outstanding in loads[peer].items():
            cells[case, peer] = partial(worker.call, "run", outstanding, SIZE, rig.options.seconds)
    rig.interleave(cells)


def scale(rig):
    """640 threads and 10,000 futures, beside 64 threads; memory per pending call."""
    cells = _cells(rig, [OURS], {threads_case(count): (count, SIZE) for count in (64, 640)})
    cells |= _cells(rig, ["oslo", "aio-pika"], {threads_case(640): (640, SIZE)})

    def weigh():
        with rig.scope():
            return rig.start("footprint:Pending", rig.vhost()).call("run", OUTSTANDING, SIZE)

    if rig.chosen([OURS]):
        url = rig.vhost()
        futures = rig.start("callers:Futures", url, _serve(rig, OURS, url, [rig.broker_pid]))
        run = partial(futures.call, "run", OUTSTANDING, SIZE, rig.options.seconds)
        cells |= {("10,000 futures", OURS): run, ("10,000 pending", OURS): weigh}
    rig.interleave(cells)


def cluster(rig):
    """One node against three, with a shared reply queue and with one per call."""
    peers = rig.chosen([OURS, "per-call"])
    if not peers:
        return
    three = rig.keep(Cluster(3))
    brokers = [pid_of(node) for node in three.nodes]
    cells = {}
    for peer in peers:
        alone = rig.vhost()
        urls = rig.keep(three.vhost())
        on_one = _serve(rig, peer, alone, [rig.broker_pid])
        on_three = _serve(rig, peer, urls[0], brokers)
        # Always three buses, so that the cases differ only in where those connect.
        for case, targets, pids in [
            ("1 node", [alone] * 3, on_one),
            ("3 nodes, clients on one", urls[:1] * 3, on_three),
            ("3 nodes, clients spread", urls, on_three),
        ]:
            worker = rig.start("callers:Threads", PEERS[peer], targets, pids)
            cells[case, peer] = partial(worker.call, "run", 64, SIZE, rig.options.seconds)
    rig.interleave(cells)


def idle(rig):
    """The CPU use of a bus with nothing to do."""
    if rig.chosen([OURS]):
        # Idle processes do not disturb each other, so the rounds run at the same time.
        buses = rig.start_all("footprint:Idle", [[rig.vhost()] for _ in range(rig.options.rounds)])
        for figures in call_all(buses, "run", SECOND_PASS, 5 * rig.options.seconds):
            rig.record("idle", OURS, figures)


SECTIONS = [calls, records, newest, features, tasks, casts, scale, payloads, cluster, idle]

CALLS = [
    ("Calls/s", "rate", spread),
    *LATENCY,
    *((f"{part.title()} µs", f"{part}_us", middle) for part in ("client", "server", "broker")),
]
TABLES = {each.__name__: (each.__name__, CALLS) for each in SECTIONS if each is not idle}
TABLES["pending"] = ("scale", [("Bytes a call", "pending_bytes", spread)])
TABLES["idle"] = ("idle", [("% of a core", "core_percent", spread)])


def targets(series):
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
    for case, peer, must, aim in [
        (SHORT, "oslo", 10.5, 15),
        (FEW, "oslo", 8, 12),
        (FEW, "aio-pika", 4, 6),
        (SOME, "oslo", 2, 4),
        (SOME, "aio-pika", 1.25, 2.5),
        (SOME, "tutorial-tuned", 1.1, 2),
        (MANY, "oslo", 1.4, 3),
        (MANY, "aio-pika", 1, 2),
    ]:
        name = f"Calls/s at {case} and a context, times {peer}"
        yield name, against("records", case, peer), f"≥ {must}", f"≥ {aim}"
        yield "The same on RabbitMQ 4.3", against("newest", case, peer), f"≥ {must}", f"≥ {aim}"
    for case in (SHORT, ALONE):
        name = f"Calls/s at {case}, times release {RELEASED}"
        yield name, against("features", case, RELEASED), "≥ 0.97", "≥ 1.2"
    name = f"Calls/s at {TASKS}, times submit on a thread in release {RELEASED}"
    yield name, against("tasks", TASKS, RELEASED), "≥ 1.4", ""
    yield f"Calls/s at {TASKS}, times aio-pika", against("tasks", TASKS, "aio-pika"), "", "≥ 3"
    submitted = series("casts", SUBMIT_CAST, OURS, "rate")
    waited_for = series("casts", CAST, RELEASED, "rate")
    name = f"Casts/s with submit_cast, times cast in release {RELEASED}"
    yield name, ratios(submitted, waited_for), "≥ 5", "≥ 8"
    for name, section, case, peer, must in [
        (f"Calls/s at {SHORT}, middleware, times plain", "features", SHORT, "middleware", "≥ 0.85"),
        (f"Calls/s at {FEW}, typed, times plain", "features", FEW, "typed", "≥ 0.6"),
        ("The same on RabbitMQ 4.3, with a context", "newest", FEW, "typed", "≥ 0.6"),
    ]:
        yield name, ratios(*(series(section, case, who, "rate") for who in (peer, OURS))), must, ""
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
