"""The section on the driver for oslo.messaging."""

from .results import ratios
from .rpc import CALLS, SIZE, _cells

ONE = "1 thread"
MANY = "64 threads"
LOADS = {
    ONE: (1, SIZE),
    MANY: (64, SIZE),
    "100 records, 8 threads": (8, "100 records"),
    "1 MB, 1 thread": (1, 1_000_000),
}


def driver(rig):
    """One oslo.messaging program on the stock driver and on ours, with a real request context."""
    rig.interleave(_cells(rig, ["driver", "oslo"], LOADS, with_context=True))


SECTIONS = [driver]
TABLES = {"driver": ("driver", CALLS)}


def targets(series):
    for case, must, aim in [(MANY, "≥ 4.5", "≥ 6"), (ONE, "≥ 1.7", "≥ 2.5")]:
        rates = (series("driver", case, peer, "rate") for peer in ("driver", "oslo"))
        yield (
            f"Calls/s of our oslo driver at {case}, times the stock one",
            ratios(*rates),
            must,
            aim,
        )
