"""What a method can learn about the request that it is running."""

import os
import time
from contextvars import Context, ContextVar, copy_context
from typing import Any

from pyamqprpc._errors import Error

from .wire import Incoming


class Request:
    """The request that the current thread is running; see :func:`current_request`."""

    __slots__ = ("_context", "_incoming", "deadline", "redelivered")

    def __init__(self, incoming: Incoming, deadline: float, redelivered: bool) -> None:
        self._incoming = incoming
        self._context: dict[str, Any] | None = None
        self.deadline = deadline
        #: Whether a server has had this request before, and so may have run some or all of it.
        self.redelivered = redelivered

    @property
    def context(self) -> dict[str, Any]:
        """The caller's context. Calls and casts made by the method pass it on."""
        if self._context is None:
            self._context = self._incoming.context
        return self._context

    def time_left(self) -> float:
        """At most how many seconds the caller will still wait; infinite for a cast.

        Time spent in the broker's queue is not deducted, since clocks are never compared.
        """
        return max(0.0, self.deadline - time.monotonic())


running: ContextVar[Request | None] = ContextVar("pyamqprpc.request", default=None)
# A child forked by a method would otherwise keep that request's deadline for good.
os.register_at_fork(after_in_child=lambda: running.set(None))


def current_request() -> Request:
    """The request that this method is running. Raises :class:`Error` outside an RPC method."""
    request = running.get()
    if request is None:
        raise Error("current_request() works only inside an RPC method")
    return request


def detached_context() -> Context:
    """A copy of this thread's ``contextvars``, less the request that it may be running."""
    context = copy_context()
    context.run(running.set, None)
    return context
