"""The section on typed calls with many records or bytes, beside release 0.2.0."""

import tempfile
from functools import partial

from .from_folder import ROOT, unpack
from .peers import OURS, RELEASED
from .results import ratios
from .rpc import CALLS

DATACLASSES = "100 dataclasses, 8 threads"
MODELS = "100 pydantic models, 8 threads"
STRUCTS = "100 Structs, 8 threads"
BYTES = "1 MB of bytes, 1 thread"
#: The peer's module, the number of threads and the payload of each case.
LOADS = {
    DATACLASSES: ("peers.typed", 8, "100 records"),
    MODELS: ("peers.typed_models", 8, "100 records"),
    STRUCTS: ("peers.typed_structs", 8, "100 records"),
    BYTES: ("peers.binary", 1, 1_000_000),
}
BYTES_PEERS = {"bare pika": "peers.bare_pika", "grpc": "peers.grpc_bytes"}


def contracts(rig):
    """Typed calls with 100 nested records of each kind, and with bytes, beside release 0.2.0."""
    released = unpack(rig.keep(tempfile.TemporaryDirectory()))

    cells = {}
    for case, load in LOADS.items():
        cells[case, OURS] = _cell(rig, str(ROOT), *load)
        if case != STRUCTS:  # The release has no Structs.
            cells[case, RELEASED] = _cell(rig, released, *load)
    _, threads, size = LOADS[BYTES]
    for peer in rig.chosen(BYTES_PEERS):
        cells[BYTES, peer] = _cell(rig, str(ROOT), BYTES_PEERS[peer], threads, size)
    rig.interleave(cells)


def _cell(rig, folder, module, threads, size):
    url = rig.vhost()
    server = rig.start("from_folder:start", folder, f"{module}:serve", url)
    pids = {"server": [server.pid], "broker": [rig.broker_pid]}
    callers = rig.start("from_folder:start", folder, "callers:Threads", module, [url], pids)
    return partial(callers.call, "run", threads, size, rig.options.seconds)


SECTIONS = [contracts]
TABLES = {"contracts": ("contracts", CALLS)}


def targets(series):
    for case, base, must, aim in [
        (MODELS, MODELS, "≥ 1.6", "≥ 2.5"),
        (DATACLASSES, DATACLASSES, "≥ 1.2", "≥ 2"),
        (STRUCTS, DATACLASSES, "≥ 1.5", "≥ 3"),
        (BYTES, BYTES, "≥ 1.5", "≥ 3"),
    ]:
        ours = series("contracts", case, OURS, "rate")
        released = series("contracts", base, RELEASED, "rate")
        name = f"Calls/s with {case}, times {RELEASED} with {base}"
        yield name, ratios(ours, released), must, aim
