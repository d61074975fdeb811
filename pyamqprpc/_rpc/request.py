"""What a method or a middleware can learn about a request."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import Context, ContextVar, copy_context
from typing import Any, NamedTuple

from pyamqprpc._base import exact_json, forks
from pyamqprpc._base.clock import monotonic
from pyamqprpc._errors import Error


class Request:
    """One call or cast. A method gets it from :func:`current_request`; middleware is handed it."""

    __slots__ = ("_args", "_args_are_decoded", "_context", "deadline", "is_cast", "method", "topic")

    def __init__(
        self,
        topic: str,
        method: str,
        args: dict[str, Any],
        context: dict[str, Any] | None,
        is_cast: bool,
        deadline: float,
    ) -> None:
        #: The topic that it was sent to.
        self.topic = topic
        #: The name of the method.
        self.method = method
        # The arguments. For speed, those of a contract stay `Raw` until somebody asks for them.
        self._args = args
        # Whether they are known to be free of `Raw` values.
        self._args_are_decoded = False
        #: Whether it is a cast, for which nobody waits.
        self.is_cast = is_cast
        # The time at which the caller gives up, on the monotonic clock.
        self.deadline = deadline
        # The caller's context. In a server it is `None` until somebody asks for it.
        self._context = context

    @property
    def args(self) -> dict[str, Any]:
        """The arguments by name, as JSON values."""
        if not self._args_are_decoded:
            for name, value in self._args.items():
                if type(value) is exact_json.Raw:
                    self._args[name] = exact_json.loads(value)
            self._args_are_decoded = True
        return self._args

    @args.setter
    def args(self, args: dict[str, Any]) -> None:
        self._args = args

    @property
    def context(self) -> dict[str, Any]:
        """The caller's context. A client's middleware may change it before the request is sent."""
        if self._context is None:
            self._context = self._read_context()
        return self._context

    @context.setter
    def context(self, context: Mapping[str, Any]) -> None:
        self._context = dict(context)

    def time_left(self) -> float:
        """At most how many seconds the caller will still wait; infinite for a cast or a stream."""
        return max(0.0, self.deadline - monotonic())

    @property
    def cancelled(self) -> bool:
        """Whether the caller has cancelled, left its stream or reached its deadline."""
        return monotonic() >= self.deadline

    @property
    def draining(self) -> bool:
        """Whether the server is closing, and is waiting for this method to return."""
        return False

    @property
    def redelivered(self) -> bool:
        """Whether a server has had this request before, and so may have run some or all of it."""
        return False

    @property
    def attempt(self) -> int:
        """1 at first, and one more after each :class:`Retry`."""
        return 1

    def _read_context(self) -> dict[str, Any]:
        return {}


class OwnCall(NamedTuple):
    """A call that a method makes to the topic of its own server. ``ServerPolicy`` says why."""

    #: The call goes by this key, which reaches that server alone. If it is empty, it goes as usual.
    via: str
    #: The I/O thread must call this function when the call has ended.
    on_ended: Callable[[], None]


class RunningRequest(Request):
    """A request whose method is running, as the calls that the method makes see it."""

    __slots__ = ("has_ended",)

    #: Whether the method is over. A task or a thread that it has started may still hold the
    #: request in its copy of the ``contextvars``, and must inherit nothing from then on.
    has_ended: bool

    def call_begins(self, io: object, control_key: str, blocking: bool) -> OwnCall | None:
        """The method has made a call. The result is ``None`` unless its own server may get that.

        ``io`` is the I/O thread of the call's bus, which runs this. ``control_key`` names the
        call's servers, and ``blocking`` says whether the method is waiting for the call.
        """
        return None


#: The request whose method this thread is running.
running: ContextVar[RunningRequest | None] = ContextVar("pyamqprpc.request", default=None)
# A child forked by a method would otherwise keep that request's deadline for good.
forks.in_forking_thread(lambda: running.set(None))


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


@contextlib.contextmanager
def simulated_request(
    *,
    context: Mapping[str, Any] | None = None,
    topic: str = "test",
    method: str = "test",
    args: Mapping[str, Any] | None = None,
    is_cast: bool = False,
    timeout: float = math.inf,
) -> Iterator[Request]:
    """A block in which :func:`current_request` works, for testing a method or a middleware."""
    deadline = monotonic() + timeout
    args = dict(args or {})
    context = dict(context or {})
    request = RunningRequest(topic, method, args, context, is_cast, deadline)
    request.has_ended = False
    token = running.set(request)
    try:
        yield request
    finally:
        request.has_ended = True
        running.reset(token)
