"""A publisher's last will, which makes its watchers resync if it dies."""

import math
import time
import uuid
from collections.abc import Callable

from .._amqp.channel import ACCESS_REFUSED, Channel, Delivery, Queue, Refused
from .._amqp.connection import Connection
from .._amqp.keeper import Keeper
from .._amqp.lane import Lane
from .._amqp.link import NOTICES, Link
from .._amqp.message import Fate, Message
from . import exchange
from .events import Route

RENEW_IDLE = 600.0  # well within the broker's limit on how long a delivery may stay unacked
RENEW_BUSY = 1.0
RESYNC = b'{"kind":"resync"}'


class Will:
    """An unacked message in a queue of our own, which expires it into a notice once requeued.

    It travels through the type's exchange, and is renewed soon after any event. If it comes back
    unroutable, the exchange has been made anew and watchers have lost their bindings too.

    Only the I/O thread uses it.
    """

    def __init__(self, link: Link, route: Route, lane: Lane, on_armed: Callable[[], None]) -> None:
        self.keeper = Keeper(link, f"publishing {route.type!r}", self._keep)
        self._link = link
        self._route = route
        self._lane = lane
        self._on_armed = on_armed
        self._id = uuid.uuid4().hex
        self._queue = ""
        self._channel: Channel | None = None
        self._held: int | None = None  # the tag of the will in force
        self._sent: Message | None = None  # until the broker has answered
        self._answer: tuple[Fate, str] | None = None
        self._sent_at = self._renew_at = 0.0

    @property
    def armed(self) -> bool:
        return self._held is not None

    def renew_soon(self) -> None:
        if self._renew_at > self._sent_at + RENEW_BUSY:
            self._renew_at = self._sent_at + RENEW_BUSY
            if self._channel:
                self._channel.poke()

    async def bind(self) -> None:
        if self._channel:
            await self._channel.bind(self._queue, self._route.exchange.name, self._queue)

    async def dispose(self, connection: Connection, clean: bool) -> None:
        """Deleting its queue revokes the will, so after an unclean close say the same first."""
        unprobed = self._sent or self._renew_at <= self._sent_at + RENEW_BUSY
        self._renew_at = math.inf  # with its queue gone, a will would come back
        try:
            if not clean:
                await self._link.notify(self._route.resync_key, RESYNC)
            if unprobed:  # the last events may have met an exchange without its bindings
                await exchange.for_publishing(self._link, connection, self._route)
            if self._channel:
                await self._channel.delete_queue(self._queue)
            elif self._queue:
                await connection.delete_queue(self._queue)
        finally:
            self.keeper.stop()

    async def _keep(self, connection: Connection) -> None:
        self._queue = name = f"will_{self._id}_{self._link.generation}"
        arguments = {
            "x-queue-type": "classic",
            "x-message-ttl": 0,
            "x-expires": 10_000,
            "x-dead-letter-exchange": NOTICES,
            "x-dead-letter-routing-key": self._route.resync_key,
        }
        await exchange.for_publishing(self._link, connection, self._route)
        with connection.channel() as channel:
            self._channel, self._renew_at = channel, 0
            try:
                channel.declare_queue(Queue(name, durable=True, arguments=arguments))
                channel.consume(name, self._on_delivery)
                await self.bind()
                while True:
                    await self._step(connection)
                    await channel.wait(self._renew_at - time.monotonic() if not self._sent else 60)
            finally:
                if self._sent:
                    self._lane.withdraw(self._sent)
                self._channel = self._held = self._sent = self._answer = None
                self._on_armed()

    async def _step(self, connection: Connection) -> None:
        if self._answer:
            (fate, reason), self._answer = self._answer, None
            if fate is Fate.FORBIDDEN:
                raise Refused(ACCESS_REFUSED, reason)
            if fate is Fate.RETURNED:
                await exchange.for_publishing(self._link, connection, self._route, lost=True)
                await self.bind()
            if fate is not Fate.CONFIRMED:
                self._renew_at = self._sent_at + RENEW_BUSY / 10
        if not self._sent and (now := time.monotonic()) >= self._renew_at:
            self._sent_at, self._renew_at = now, now + RENEW_IDLE
            message = self._sent = Message(self._queue.encode(), RESYNC, mandatory=True)
            message.on_fate = lambda fate, reason: self._on_fate(message, fate, reason)
            self._lane.put(message)

    def _on_fate(self, message: Message, fate: Fate, reason: str) -> None:
        if message is self._sent and self._channel:
            self._sent, self._answer = None, (fate, reason)
            self._channel.poke()

    def _on_delivery(self, delivery: Delivery) -> None:
        if self._held is not None:
            delivery.channel.ack(self._held)
        self._held = delivery.tag
        self.keeper.up()
        self._on_armed()
