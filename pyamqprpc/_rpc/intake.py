"""A server's queues: declaring, binding and consuming them, again after any loss."""

import contextlib
import functools
import random
import time
from collections.abc import Callable

from .._amqp.channel import Channel, Delivery, Exchange, Queue, Refused
from .._amqp.connection import Connection
from .._amqp.keeper import Keeper
from .._amqp.link import NOTICES, Link
from .cancel import FILLER, cancel_shielded, may_be_quorum
from .declare import ensure_queue

# oslo's callers make a deleted exchange anew without a word, so bind again now and then.
REBIND_EVERY = 300.0
MIN_REPLAY = 64


class Intake:
    """One queue of a server, on a channel of its own. Only the I/O thread uses it."""

    def __init__(
        self,
        link: Link,
        exchange: Exchange,
        key: str,
        queue: Callable[[], Queue],
        prefetch: int,
        on_delivery: Callable[["Intake", Delivery], None],
        nudge_keys: tuple[str, ...] = (),
    ) -> None:
        self.exchange = exchange
        self.queue = queue()
        self.channel: Channel | None = None
        self.consuming = False
        self.keeper = Keeper(link, f"the queue {self.queue.name!r}", self._keep)
        self.on_stopped: Callable[[], None] = lambda: None
        self._link = link
        self._key = key
        self._new_queue = queue
        self._prefetch = prefetch
        self._on_delivery = on_delivery
        self._nudge_keys = nudge_keys
        self._generation = link.generation
        self._wanted = True
        self._redeliveries = 0  # in a row
        self._held_acks: list[Callable[[], None]] | None = None  # a list while cancelling
        self._bind_at = 0.0
        self._bound_at = 0.0

    def want(self, wanted: bool) -> None:
        """Start or stop taking deliveries. Those already taken can still be acked."""
        if wanted != self._wanted:
            self._wanted = wanted
            if self.channel:
                self.channel.poke()

    def rebind(self) -> None:
        self._bind_at = min(self._bind_at, self._bound_at + 0.1)
        if self.channel:
            self.channel.poke()

    def ack(self, delivery: Delivery) -> None:
        if self._held_acks is None:
            delivery.channel.ack(delivery.tag)
        else:
            self._held_acks.append(functools.partial(self.ack, delivery))

    def ack_for_sure(self, delivery: Delivery, then: Callable[[bool], None]) -> None:
        """Ack, and tell ``then`` whether the broker is known to have taken the ack.

        An ack has no answer, so a request that changes nothing follows it on its channel.
        """
        channel = delivery.channel
        if channel.error:
            then(False)
        elif self._held_acks is not None:
            self._held_acks.append(functools.partial(self.ack_for_sure, delivery, then))
        else:
            channel.ack(delivery.tag)
            channel.write_acks()
            channel.set_prefetch(self._prefetch).waiters.append(lambda: then(not channel.error))

    async def _keep(self, connection: Connection) -> None:
        if self._link.generation != self._generation:  # a half-open connection locks its queues
            self.queue, self._generation = self._new_queue(), self._link.generation
        others_are_deaf = await self._has_lost_fanout(connection)
        await self._bind(connection)
        if others_are_deaf:
            self._link.notify(self._nudge_keys[0], b"")
        with connection.channel() as channel:
            self.channel = channel
            try:
                channel.set_prefetch(self._prefetch)
                await self._consume(connection, channel)
            finally:
                self.channel, self.consuming = None, False
                self.on_stopped()

    async def _has_lost_fanout(self, connection: Connection) -> bool:
        """Whether the topic has servers but no fanout exchange.

        Once we have declared and bound it, no cast comes back to show that they are unbound.
        """
        shared = self._nudge_keys and await connection.find(Queue(self._key))
        return bool(shared and shared.consumer_count and not await connection.find(self.exchange))

    async def _consume(self, connection: Connection, channel: Channel) -> None:
        # The broker may still be feeding our consumer on a half-open connection. Outrank it until
        # its heartbeats have run out, and no longer, or other servers would get too little work.
        link, tag, priority = self._link, "", 0
        outrank_until = link.connected_at + 3 * link.settings.heartbeat + 1
        while True:
            outranking = link.generation > 1 and time.monotonic() < outrank_until
            wanted = link.generation if outranking else 0
            old_tag = tag
            if not self._wanted:
                tag = ""
            elif not tag or priority != wanted:
                self.consuming, priority = True, wanted
                tag, started = channel.consume(self.queue.name, self._deliver, priority=priority)
                await started
                self.keeper.up()
            if old_tag and old_tag != tag:
                await self._cancel(channel, old_tag)
            if not tag:
                self.consuming = False
                self.on_stopped()
            wake_at = min(self._bind_at, outrank_until) if outranking else self._bind_at
            await channel.wait(wake_at - time.monotonic())
            if time.monotonic() >= self._bind_at:
                with contextlib.suppress(Refused):  # no reason to drop the requests in hand
                    await self._bind(connection)

    async def _cancel(self, channel: Channel, tag: str) -> None:
        if not await may_be_quorum(channel, self.queue):
            await channel.cancel(tag)
            return
        held = self._held_acks = []
        try:
            channel.write_acks()
            await cancel_shielded(self._link, channel, self.queue, tag, self._deliver)
            channel.set_prefetch(self._prefetch)
        finally:
            self._held_acks = None
            for ack in held:
                ack()

    @property
    def replaying(self) -> bool:
        """Whether more is being redelivered than lost servers explain.

        After a crash of its own, the broker flags the whole of a queue's backlog.
        """
        return self._redeliveries > max(2 * self._prefetch, MIN_REPLAY)

    def _deliver(self, delivery: Delivery) -> None:
        self._redeliveries = self._redeliveries + 1 if delivery.redelivered else 0
        if delivery.body == FILLER:
            self.ack(delivery)
        else:
            self._on_delivery(self, delivery)

    async def _bind(self, connection: Connection) -> None:
        self._bound_at = time.monotonic()
        self._bind_at = self._bound_at + REBIND_EVERY * random.uniform(0.5, 1)
        await connection.ensure(self.exchange)
        await ensure_queue(self._link, connection, self.queue, self.exchange)
        with connection.channel() as channel:
            await channel.bind(self.queue.name, self.exchange.name, self._key)
            if self._nudge_keys:
                with contextlib.suppress(Refused):  # without the permission, healing is only slower
                    await channel.bind(self.queue.name, NOTICES, *self._nudge_keys)
