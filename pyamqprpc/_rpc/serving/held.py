"""A request that a server holds, as its rules see it. No I/O, threads or clock."""

import enum
import math

from pyamqprpc._errors import Error, ServerLost


class Source(enum.Enum):
    """The queue that a request came from."""

    SHARED = enum.auto()  # the topic's, which all its servers consume
    NAMED = enum.auto()  # that of this server's name
    FANOUT = enum.auto()  # this server's private one
    CONTROL = enum.auto()  # the bus's control queue, which has no prefetch and no acks


class HeldRequest:
    """What the rules know about a request, from its delivery to its ack."""

    id: str | None = None  # the same in each delivery of one sending
    source: Source
    is_cast: bool
    arrived: float
    deadline = math.inf  # its caller has given up by then
    timeout = 0.0  # of a call that may be refused for overload, and 0 for any other request
    name = ""  # of its method
    is_ping = False
    cancelled = False
    repeatable = False  # its method or its caller allows it to run twice
    refusal: Error | None = None  # why this server will never run it
    misrouted = False  # it was meant for the servers of another exchange, which can run it
    redelivered = False  # the broker's flag: a server was lost while holding this copy
    attempts = 0  # how many servers were lost while holding earlier copies
    returns = 0  # how many busy servers have given it back
    deliveries = 0  # by the broker's own count, which only quorum queues keep

    @property
    def revoked(self) -> bool:
        """Whether its channel has closed, so that the broker has taken it back."""
        raise NotImplementedError

    @property
    def yielded_at(self) -> float:
        """When its generator last yielded an item."""
        return -math.inf

    @property
    def attempt(self) -> int:
        """1 at first, and one more after each ``Retry``."""
        return 1

    @property
    def seen_before(self) -> bool:
        """Whether another server has had it, and so may have run it."""
        return self.redelivered or self.attempts > 0


def final_refusal(request: HeldRequest, error: Error, *, acked: bool) -> Error:
    """A refusal promises that the call never runs, which holds only if no other server has it."""
    if request.seen_before or not acked:
        return ServerLost(f"a server was lost while holding it, and one said: {error}")
    return error


def drops_if_parking_is_forbidden(request: HeldRequest, has_run: bool) -> bool:
    """A cast that no server of the topic can run would otherwise block its queue for good."""
    return has_run or (request.refusal is not None and not request.misrouted)
