"""The public face of calling, for threads: a client and its options."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypedDict, TypeVar, overload

from pyamqprpc._config import checks
from pyamqprpc._config.settings import Settings, exchange_name
from pyamqprpc._errors import ConfigError
from pyamqprpc._rpc import contract, versions

from .aio import AsyncClient
from .caller import Caller, time_to_wait
from .future import CallFuture, CastFuture, Waiter
from .outgoing import Outgoing
from .requester import Requester
from .stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
R = TypeVar("R")


class ClientOptions(TypedDict, total=False):
    """The keywords of :meth:`Bus.client` and :meth:`Client.options`."""

    timeout: float
    server: str | None
    version: str | None
    namespace: str | None
    context: Mapping[str, Any] | None
    inherit: bool
    raises: Sequence[type[BaseException]]
    fanout: bool
    exchange: str | None
    monitor_timeout: float | None
    idempotent: bool
    fail_fast: bool
    reply_queue: Literal["shared", "per-call"]


_DEFAULTS: dict[str, Any] = {
    "timeout": 60,
    "server": None,
    "version": None,
    "namespace": None,
    "context": None,
    "inherit": True,
    "raises": (),
    "fanout": False,
    "exchange": None,
    "monitor_timeout": None,
    "idempotent": False,
    "fail_fast": False,
    "reply_queue": "shared",
}


class Client:
    """Sends calls and casts to one topic. Make one with :meth:`Bus.client`.

    It never changes and holds nothing on the broker. Any thread may use it, as may a forked child.

    A method is named as text, with its arguments as keywords that are JSON values. Or it is a
    method of an :class:`Api`, with its arguments as its signature has them. Every keyword goes to
    the remote method.
    """

    def __init__(
        self,
        caller: Callable[[], Caller],
        settings: Settings,
        topic: str,
        options: Mapping[str, Any],
    ) -> None:
        # This function gives the bus's `Caller` in this process, which a fork replaces.
        self._caller = caller
        self._settings = settings
        self._requester = Requester(settings, topic, _checked(options))

    def __repr__(self) -> str:
        target = self._requester.target
        return f"<pyamqprpc.Client of {target.topic!r} on {target.exchange!r}>"

    @property
    def aio(self) -> AsyncClient:
        """This client's ``call``, ``cast``, ``gather`` and ``stream``, for asyncio."""
        return AsyncClient(self._caller, self._requester)

    def options(self, **options: "Unpack[ClientOptions]") -> "Client":
        """A new client with these options changed; see :meth:`Bus.client`."""
        topic = self._requester.target.topic
        return Client(self._caller, self._settings, topic, {**self._requester.options, **options})

    @overload
    def call(self, method: str, /, **kwargs: Any) -> Any: ...
    @overload
    def call(
        self,
        method: Callable[Concatenate[Any, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]: ...
    @overload
    def call(
        self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    def call(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method and return its result, or raise by the deadline at the latest.

        It runs at most once, unless the method or this client is ``idempotent``. While the bus is
        disconnected the call waits, unless the client has ``fail_fast``. The class of an error
        tells whether the method ran: :class:`NotExecuted`, :class:`OutcomeUnknown` or
        :class:`RemoteError`. A method that yields gives a list.
        """
        caller = self._caller()
        call = self._requester.call(caller, Waiter(caller.new_id()), method, args, kwargs)
        return _outcome(caller, call)

    @overload
    def submit(self, method: str, /, **kwargs: Any) -> Future[Any]: ...
    @overload
    def submit(
        self,
        method: Callable[Concatenate[Any, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[list[R]]: ...
    @overload
    def submit(
        self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[R]: ...
    def submit(self, method: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Like ``call``, but return a future, which ends by the deadline even if nobody waits.

        It blocks only while the bus has as many pending calls as it allows. A value that cannot
        be sent, a closed bus and ``fail_fast`` raise here and not through the future.

        Done-callbacks run on a pool of up to 16 threads, or else in the thread that cancels the
        future or adds a callback to a finished one.
        """
        caller = self._caller()
        future = CallFuture(caller.new_id(), caller.cancel)
        call = self._requester.call(caller, future, method, args, kwargs)
        caller.wait_for_room(call)
        return future

    @overload
    def cast(self, method: str, /, **kwargs: Any) -> None: ...
    @overload
    def cast(
        self, method: Callable[Concatenate[Any, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    def cast(self, method: Any, /, *args: Any, **kwargs: Any) -> None:
        """Send a request with no reply, and return once the broker has confirmed it.

        From then on it runs at least once, and more often if a server dies while running it. If it
        cannot run or it raises, it is parked.
        """
        caller = self._caller()
        call = self._requester.cast(caller, Waiter(caller.new_id()), method, args, kwargs)
        _outcome(caller, call)

    @overload
    def submit_cast(self, method: str, /, **kwargs: Any) -> Future[None]: ...
    @overload
    def submit_cast(
        self, method: Callable[Concatenate[Any, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[None]: ...
    def submit_cast(self, method: Any, /, *args: Any, **kwargs: Any) -> Future[None]:
        """Like ``cast``, but return a future, which ends when the broker has confirmed the request.

        It blocks and raises only where ``submit`` would. A later failure is logged, and ends the
        future. Its ``cancel`` succeeds only until the cast is sent, and the cast then never runs.
        """
        caller = self._caller()
        future = CastFuture(caller.new_id(), caller.cancel)
        call = self._requester.cast(caller, future, method, args, kwargs)
        caller.wait_for_room(call)
        return future

    @overload
    def stream(self, method: str, /, **kwargs: Any) -> Stream[Any]: ...
    @overload
    def stream(
        self,
        method: Callable[Concatenate[Any, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[R]: ...
    def stream(self, method: Any, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Run a method that yields, and read its items as they come.

        The ``timeout`` bounds the wait for each item. A slow reader slows the generator. It runs
        at most once, even if it is idempotent.
        """
        caller = self._caller()
        call = self._requester.stream(caller, method, args, kwargs)
        caller.wait_for_room(call)
        return Stream(caller, call, self._requester.timeout)

    @overload
    def gather(self, method: str, /, **kwargs: Any) -> dict[str, Future[Any]]: ...
    @overload
    def gather(
        self,
        method: Callable[Concatenate[Any, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> dict[str, Future[list[R]]]: ...
    @overload
    def gather(
        self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> dict[str, Future[R]]: ...
    def gather(self, method: Any, /, *args: Any, **kwargs: Any) -> dict[str, Future[Any]]:
        """Call every server of the topic, and return a finished future for each, by its name.

        It returns as soon as all have answered. One that took the call and did not answer in time
        has a :class:`CallTimeout`. One that is unreachable is left out, and may cost the timeout.
        """
        caller = self._caller()
        call = self._requester.gather(caller, Waiter(caller.new_id()), method, args, kwargs)
        futures: dict[str, Future[Any]] = _outcome(caller, call)
        return futures


def _outcome(caller: Caller, call: Outgoing) -> Any:
    """Wait for the end of a call, and return or raise what its caller is to see."""
    waiter: Waiter = call.recipient
    try:
        if not waiter.done_lock.acquire(True, time_to_wait(call)):
            caller.abandon_overdue(call)
    except BaseException as error:
        # Ctrl-C, or the timeout of a green thread, has interrupted the wait.
        caller.abandon(call)
        call.invocation.leave(error)
        raise
    return call.conclude()


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Every option, with the default of each that is not given."""
    for key in given:
        checks.choice("a client's option", key, _DEFAULTS)
    options = {**_DEFAULTS, **given}
    checks.seconds("timeout", options["timeout"])
    checks.choice("reply_queue", options["reply_queue"], ("shared", "per-call"))
    for flag in ("fail_fast", "fanout", "idempotent", "inherit"):
        checks.choice(flag, options[flag], (False, True))
    versions.check_scope(options["version"], options["namespace"])
    if options["monitor_timeout"] is not None:
        checks.seconds("monitor_timeout", options["monitor_timeout"])
    if options["exchange"] is not None:
        exchange_name(options["exchange"])
    if options["fanout"] and options["server"] is not None:
        raise ConfigError("fanout=True reaches every server, so it cannot go with server=")
    if options["context"] is not None:
        _check_context(options["context"])
    options["raises"] = contract.error_classes(options["raises"])
    return options


def _check_context(context: object) -> None:
    if not isinstance(context, Mapping) or not all(isinstance(key, str) for key in context):
        raise ConfigError("context must be a dict whose keys are text")
