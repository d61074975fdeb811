"""A call or cast on its way out, and where it goes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyamqprpc._amqp.confirms import ConfirmedPublisher
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.message import Message
from pyamqprpc._errors import Error, RemoteError
from pyamqprpc._rpc import wire
from pyamqprpc._rpc.request import Request

from .calls import Call, PendingCalls
from .future import CallFuture, Waiter


@dataclass(frozen=True)
class Target:
    """Where and how a client sends."""

    topic: str
    exchange: str
    address: str  # the topic, or the topic and a server's name
    key: bytes
    control_key: str  # reaches the control queues of that address's servers
    fanout: bool
    per_call: bool  # each call has a reply queue of its own
    idempotent: bool
    monitor: float


class Outgoing(Call):
    """A call with its request and its future. Once submitted, it belongs to the I/O thread.

    Other kinds of call override its methods, to send or to read something else.
    """

    publisher: ConfirmedPublisher  # the one that has ``message``
    message: Message | None = None  # the copy whose outcome is awaited
    cost = 0  # its share of the bound on pending calls, in bytes
    unique_id = ""  # of the copy that was last written
    sent_at = math.inf  # once it is set, servers are told of our clock and of a cancel
    via = ""  # the key of the control queues that it goes to, in place of its target's queue
    origin: Request | None = None  # the request whose method made it
    blocking = True  # the thread that made it waits for it
    takes_raw_result = False  # that thread decodes the result, and so spares the I/O thread
    #: Turns its result or error into what the future gets. It runs users' code.
    finish: Callable[[Any, BaseException | None], Any] | None = None

    def __init__(
        self,
        future: CallFuture | Waiter,
        target: Target,
        method: str,
        where: str,
        tail: bytes,
        began: float,
        deadline: float,
        is_cast: bool,
    ) -> None:
        monitor = math.inf if is_cast else target.monitor
        super().__init__(future.call_id, where, deadline, target.idempotent, is_cast, monitor)
        self.future: Any = future
        self.target = target
        self.method = method
        self.tail = tail  # the encoded request without its ids; see ``wire.tail``
        self.began = began

    def is_persistent(self, connection: Connection) -> bool:
        """A fanout goes to private queues, which need not outlast the broker."""
        return not self.target.fanout and (self.is_cast or connection.needs_persistent_requests)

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
            head += (*reply_address, now * 1000 + 1, left * 1000 + 1)  # `%d` rounds down
            self.sent_at, copy.deadline = now, now + left * wire.EXPIRES_AT
        copy.body = wire.request(self.tail, wire.is_enveloped(self.tail), *head)

    def on_confirmed(self) -> None:
        """The broker has taken a copy."""

    def on_reply(self, pending: PendingCalls[Any], payload: dict[str, Any], now: float) -> None:
        pending.reply(self, payload, now)

    def on_too_large(
        self, pending: PendingCalls[Any], payload: dict[str, Any], error: Error
    ) -> None:
        pending.end(self, "remote_error", RemoteError("EncodeError", str(error), "", self.where))

    def on_returned(self) -> bool:
        """No queue took it. Returns whether it has dealt with that."""
        return False

    def on_ended(self) -> None:
        pass
