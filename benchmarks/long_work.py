"""The sections on streams and on asking every server."""

import time
from functools import partial

import pyamqprpc

from .meter import check
from .peers import OURS
from .results import spread

SERVERS = 200
FEW_SERVERS = 3
#: The server's and the reader's class in `peers.streams`, for each way to stream.
WAYS = {
    OURS: ("Rows", "Reader"),
    "aio": ("Rows", "AsyncReader"),
    "typed": ("TypedRows", "TypedReader"),
    "bare pika": ("PikaRows", "PikaReader"),
    "grpc": ("GrpcRows", "GrpcReader"),
}
#: Each case's kind of item, the reader's pause, and a number of items that suits each way.
STREAMS = {
    "small items": ("small", 0, {OURS: 500_000, "aio": 500_000, "bare pika": 10_000, "grpc": 5000}),
    "ports": ("port", 0, {OURS: 200_000, "typed": 50_000, "bare pika": 10_000, "grpc": 5000}),
    "ports, reader pauses": ("port", 3, {OURS: 200_000}),
    "64 KB of bytes": ("bytes", 0, {"typed": 3000, "bare pika": 3000, "grpc": 3000}),
}


def streams(rig):
    """Items a second, and the growth of both processes."""

    def measure(way, *load):
        server_class, reader_class = WAYS[way]
        with rig.scope():
            url = rig.vhost()
            server = rig.start(f"peers.streams:{server_class}", url)
            figures = rig.start(f"peers.streams:{reader_class}", url).call("read", *load)
            return figures | {"server_mb": server.call("growth")}

    ways = rig.chosen(WAYS) + (["aio"] if rig.chosen([OURS]) else [])
    rig.interleave(
        {
            (case, way): partial(measure, way, kind, count, pause)
            for case, (kind, pause, counts) in STREAMS.items()
            for way, count in counts.items()
            if way in ways
        }
    )


class Agents:
    def __init__(self, url, first, count):
        for number in range(first, first + count):
            pyamqprpc.connect(url).serve("agents", self, server=f"host-{number}")

    @pyamqprpc.rpc
    def status(self):
        return "up"


def gather(rig):
    """One question to 3 and to 200 servers, beside a `submit` to each by its name."""
    if not rig.chosen([OURS]):
        return

    def by_gather(client, count):
        return client.gather("status").values()

    def by_name(client, count):
        return [client.options(server=f"host-{n}").submit("status") for n in range(count)]

    def measure(ask, client, count):
        began = time.monotonic()
        answers = [future.result() for future in ask(client, count)]
        check(answers == ["up"] * count, f"{len(answers)} servers answered")
        return {"seconds": time.monotonic() - began}

    cells = {}
    for count, share in [(FEW_SERVERS, 1), (SERVERS, SERVERS // 4)]:
        url = rig.vhost()
        rig.start_all("long_work:Agents", [[url, n, share] for n in range(0, count, share)])
        client = rig.keep(pyamqprpc.connect(url)).client("agents")
        for peer, ask in [(OURS, by_gather), ("a call to each", by_name)]:
            # The first question also makes the reply queue and starts the servers' workers.
            measure(ask, client, count)
            cells[f"{count} servers", peer] = partial(measure, ask, client, count)
    rig.interleave(cells)


SECTIONS = [streams, gather]
_STREAMS = [("Items/s", "rate"), ("Server grew, MB", "server_mb"), ("Reader grew, MB", "reader_mb")]
TABLES = {
    "streams": ("streams", [(*column, spread) for column in _STREAMS]),
    "gather": ("gather", [("Seconds", "seconds", spread)]),
}


def targets(series):
    yield (
        "Small items/s in a stream",
        series("streams", "small items", OURS, "rate"),
        "≥ 100000",
        "",
    )
    for side in ("server", "reader"):
        cases = [case for case, (_, _, counts) in STREAMS.items() if OURS in counts]
        grown = [series("streams", case, OURS, f"{side}_mb") for case in cases]
        yield (
            f"Growth of a stream's {side}, MB",
            list(map(max, zip(*grown, strict=True))),
            "< 20",
            "",
        )
    yield (
        f"Seconds to gather from {SERVERS} servers",
        series("gather", f"{SERVERS} servers", OURS, "seconds"),
        "< 1",
        "",
    )
