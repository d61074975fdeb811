"""The waits and bounds that are not options. Each bus has one ``Timings``."""

from contextvars import ContextVar
from dataclasses import dataclass

from ._amqp.timings import ConnectionTimings
from ._push.timings import WatchTimings
from ._rpc.timings import CallTimings


@dataclass
class Timings(ConnectionTimings, CallTimings, WatchTimings):
    """Times are in seconds."""


#: Tests set this, and each bus that is then made in that context uses it.
injected: ContextVar[Timings | None] = ContextVar("pyamqprpc.timings", default=None)
