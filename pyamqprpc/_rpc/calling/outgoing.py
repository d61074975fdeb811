"""A call or cast on its way out: where it goes, and the users' code that runs around it."""

import math
import threading
from collections.abc import Iterable, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pyamqprpc._amqp.confirms import ConfirmedPublisher
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.message import Message
from pyamqprpc._base import exact_json
from pyamqprpc._errors import EncodeError, Error, RemoteError
from pyamqprpc._rpc import failures, middleware, wire
from pyamqprpc._rpc.contract import ErrorClasses
from pyamqprpc._rpc.middleware import Middleware
from pyamqprpc._rpc.request import OwnCall, Request, RunningRequest

from .calls import Call, PendingCalls
from .future import Recipient

if TYPE_CHECKING:
    from pyamqprpc._rpc.typed.signature import TypedSignature

# A pending call costs this many bytes besides its request.
CALL_BYTES = 2048


@dataclass(frozen=True)
class Target:
    """Where and how a client sends."""

    topic: str
    exchange: str
    #: The topic, or the topic and a server's name.
    address: str
    #: The routing key of each request.
    key: bytes
    #: The routing key that reaches the control queues of the address's servers.
    control_key: str
    fanout: bool
    #: Whether each call has a reply queue of its own.
    per_call: bool
    idempotent: bool
    #: The longest silence that is allowed of a server, which may be infinite.
    monitor: float


def decode_result(result: Any, where: str) -> Any:
    """A result as JSON values, also if it is still text."""
    if type(result) is not exact_json.Raw:
        return result
    try:
        return exact_json.loads(result)
    except ValueError as error:
        raise RemoteError("EncodeError", f"its result cannot be read: {error}", "", where) from None


class Invocation:
    """Users' code around one call: its middleware, and the classes of its result and its errors.

    The calling thread enters the middleware. One thread, never the I/O thread, then reads the
    outcome and leaves the middleware; see ``Outgoing.conclude``.
    """

    __slots__ = ("_context", "_entered", "_raises", "_typed", "_where", "runs_user_code")

    def __init__(self, where: str, typed: "TypedSignature | None", raises: ErrorClasses) -> None:
        self._where = where
        self._typed = typed
        self._raises = raises
        # The contextvars in which the middleware was entered, if there is any middleware.
        self._context: Context | None = None
        # Whether there is any such code.
        self.runs_user_code = typed is not None or raises != ()

    def enter(self, layers: Sequence[Middleware], request: Request) -> None:
        context = copy_context()
        self._entered = context.run(middleware.enter, layers, request)
        self._context = context
        self.runs_user_code = True

    def leave(self, error: BaseException | None) -> None:
        """Leave the middleware. A second call does nothing."""
        if self._context is not None:
            self._context.run(middleware.leave, self._entered, error)

    def read_error(self, error: BaseException) -> BaseException:
        """The error as the caller is to see it, which is of its own class if that is expected."""
        if isinstance(error, RemoteError):
            return failures.rebuild(error, self._raises)
        return error

    def read_result(self, result: Any) -> Any:
        """The result as the caller is to see it."""
        if self._typed is None:
            return decode_result(result, self._where)
        if not self._typed.yields:
            return self._convert(result)
        items = decode_result(result, self._where)
        if type(items) is not list:
            raise self._misfit("its result is no list of items")
        return list(self.read_items(items))

    def read_items(self, items: list[Any]) -> Iterable[Any]:
        """A generator's items, ``Raw`` or not, as the caller is to see them, one by one."""
        return map(self._convert, items)

    def is_list(self, result: Any) -> bool:
        """Whether a decoded result is a list, which a contract may have wrapped."""
        return self._typed.is_list(result) if self._typed else type(result) is list

    def _convert(self, plain: Any) -> Any:
        """Convert a result, or one item of a generator."""
        if self._typed is None or not self._typed.converts_result:
            return decode_result(plain, self._where)
        try:
            return self._typed.load(plain)
        except EncodeError as error:
            raise self._misfit(str(error)) from None

    def _misfit(self, why: str) -> RemoteError:
        return RemoteError("EncodeError", why, "", self._where)


class Outgoing(Call):
    """A call with its request. From its submission to its end, it belongs to the I/O thread.

    Other kinds of call override its methods, to send or to read something else.
    """

    #: The users' code around the call. A client sets it.
    invocation: Invocation
    #: The request whose method made the call, if any.
    origin: RunningRequest | None = None
    #: The server's record of the call, if it may go to the server that runs that method.
    own_call: OwnCall | None = None
    #: Whether a thread of the bus's pool reads the outcome, which takes users' code.
    finishes_on_pool = False
    #: Whether the result is left as text for the thread that reads the outcome, for speed.
    takes_raw_result = False
    #: Whether a result needs only to be decoded, with no conversion and no middleware.
    is_plain = False
    #: The routing key of the control queues that the call goes to, in place of its target's queue.
    via = ""

    #: The bytes of the bound on pending calls that the call holds, or waits for.
    cost = 0
    #: Only a call that found no room has this event. It is set when the call stops waiting.
    left_line: threading.Event | None = None
    #: The copy whose outcome is awaited from the broker, and the publisher that has it.
    message: Message | None = None
    publisher: ConfirmedPublisher
    #: The unique id of the copy that was last written.
    unique_id = ""
    #: When that copy was written. Once it is set, servers are told of our clock and of a cancel.
    sent_at = math.inf
    #: What the call failed with.
    error: BaseException | None = None

    def __init__(
        self,
        recipient: Recipient,
        target: Target,
        method: str,
        where: str,
        tail: wire.Tail,
        began: float,
        deadline: float,
        is_cast: bool,
    ) -> None:
        monitor = math.inf if is_cast else target.monitor
        super().__init__(recipient.call_id, where, deadline, target.idempotent, is_cast, monitor)
        # The recipient hears of the call's end. It is of whichever kind the caller gave.
        self.recipient: Any = recipient
        self.target = target
        self.method = method
        # The encoded request without its ids; see `wire.tail`.
        self.tail = tail
        self.began = began

    # The I/O thread runs these methods.

    def is_persistent(self, connection: Connection) -> bool:
        # A fanout goes to private queues, which need not outlast the broker.
        if self.target.fanout:
            return False
        return self.is_cast or connection.needs_persistent_requests

    def fill(
        self, copy: Message, new_id: str, reply_address: tuple[bytes, ...], now: float
    ) -> None:
        """Complete a copy that is about to be written. A cast's ``reply_address`` is empty.

        Each copy gets a new unique id, or oslo would drop it as a repeat.
        """
        self.unique_id = new_id
        head: tuple[bytes | float, ...] = (new_id.encode(),)
        if reply_address:
            left = self.deadline - now
            # The wire has whole milliseconds. Adding one rounds them up.
            head += (*reply_address, now * 1000 + 1, left * 1000 + 1)
            self.sent_at = now
            copy.deadline = now + left * wire.EXPIRES_AT
        copy.body = wire.request(self.tail, wire.is_enveloped(self.tail), *head)

    def on_confirmed(self) -> None:
        """The broker has taken a copy."""

    def on_reply(self, pending: PendingCalls[Any], payload: dict[str, Any], now: float) -> None:
        pending.reply(self, payload, now)

    def on_too_large(
        self, pending: PendingCalls[Any], payload: dict[str, Any], error: Error
    ) -> None:
        """A reply has come that is over the bus's limit."""
        pending.end(self, "remote_error", RemoteError("EncodeError", str(error), "", self.where))

    def on_returned(self) -> bool:
        """No queue took the request. Returns whether the call has dealt with that."""
        return False

    def on_ended(self) -> None:
        """The call has ended, in whatever way."""

    # Another thread runs these, once the call has ended.

    def conclude(self) -> Any:
        """Return or raise what the caller is to see, once the middleware has seen it too."""
        # For speed, the commonest call takes a short cut.
        if self.is_plain and self.error is None:
            return decode_result(self.result, self.where)
        try:
            result = self.outcome()
        except BaseException as error:
            self.invocation.leave(error)
            raise
        self.invocation.leave(None)
        return result

    def outcome(self) -> Any:
        """Return the converted result, or raise the error."""
        if self.error is not None:
            raise self.invocation.read_error(self.take_error())
        return self.invocation.read_result(self.result)

    def take_error(self) -> BaseException:
        """Give the error away. Its traceback will refer to the call, which would make a cycle."""
        error = self.error
        assert error is not None
        self.error = None
        return error
