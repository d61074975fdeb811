"""A call or cast on its way out, and where it goes."""

import math
from dataclasses import dataclass

from pyamqprpc._amqp.confirms import ConfirmedPublisher
from pyamqprpc._amqp.message import Message

from .calls import Call
from .future import CallFuture


@dataclass(frozen=True)
class Target:
    """Where and how a client sends."""

    topic: str
    exchange: str
    key: bytes
    fanout: bool
    per_call: bool  # each call has a reply queue of its own
    idempotent: bool
    monitor: float


class Outgoing(Call):
    """A call with its request and its future. Once submitted, it belongs to the I/O thread."""

    publisher: ConfirmedPublisher  # the one that has ``message``

    def __init__(
        self,
        future: CallFuture,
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
        self.future = future
        self.target = target
        self.method = method
        self.tail = tail  # the encoded request without its ids; see ``wire.tail``
        self.began = began
        self.cost = 0  # its share of the bound on pending calls, in bytes
        self.message: Message | None = None  # the copy whose outcome is awaited
