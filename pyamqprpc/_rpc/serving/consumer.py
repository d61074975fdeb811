"""A server's queues: declaring, binding and consuming them, again after any loss."""

import contextlib
import functools
import random
import time
from collections.abc import Callable

from pyamqprpc._amqp.channel import Channel, Delivery
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import NOTICES, Exchange, Queue, Refused
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.rabbitmq import shielded_cancel
from pyamqprpc._amqp.supervisor import Supervisor
from pyamqprpc._rpc.wire import PING

from .declare import ensure_queue

FILLER = f'{{"method":"{PING}"}}'.encode()  # for the shielded cancel: a cast that harms no server


class QueueConsumer:
    """One queue of a server, on a channel of its own. Only the I/O thread uses it."""

    def __init__(
        self,
        io: IOThread,
        exchange: Exchange,
        key: str,
        queue: Callable[[], Queue],
        prefetch: int,
        on_delivery: Callable[["QueueConsumer", Delivery], None],
        rebind_keys: tuple[str, ...] = (),
    ) -> None:
        self.exchange = exchange
        self.queue = queue()
        self.channel: Channel | None = None
        self.consuming = False
        self.supervisor = Supervisor(io, f"the queue {self.queue.name!r}", self._maintain)
        self.on_stopped: Callable[[], None] = lambda: None
        self._io = io
        self._key = key
        self._new_queue = queue
        self._prefetch = prefetch
        self._on_delivery = on_delivery
        self._rebind_keys = rebind_keys
        self._generation = io.generation
        self._wanted = True
        self._held_acks: list[Callable[[], None]] | None = None  # a list while cancelling
        self._bind_at = 0.0
        self._bound_at = 0.0

    def want(self, wanted: bool) -> None:
        """Start or stop taking deliveries. Those already taken can still be acked."""
        if wanted != self._wanted:
            self._wanted = wanted
            if self.channel:
                self.channel.wake()

    def rebind(self) -> None:
        self._bind_at = min(self._bind_at, self._bound_at + 0.1)
        if self.channel:
            self.channel.wake()

    def ack(self, delivery: Delivery) -> None:
        if self._held_acks is None:
            delivery.channel.ack(delivery.tag)
        else:
            self._held_acks.append(functools.partial(self.ack, delivery))

    def ack_and_confirm(self, delivery: Delivery, then: Callable[[bool], None]) -> None:
        """Ack, and tell ``then`` whether the broker is known to have taken the ack.

        An ack has no answer, so a request that changes nothing follows it on its channel.
        """
        channel = delivery.channel
        if channel.error:
            then(False)
        elif self._held_acks is not None:
            self._held_acks.append(functools.partial(self.ack_and_confirm, delivery, then))
        else:
            channel.ack(delivery.tag)
            channel.write_acks()
            channel.set_prefetch(self._prefetch).waiters.append(lambda: then(not channel.error))

    async def _maintain(self, connection: Connection) -> None:
        if self._io.generation != self._generation:  # a half-open connection locks its queues
            self.queue, self._generation = self._new_queue(), self._io.generation
        others_are_unbound = await self._has_lost_fanout(connection)
        await self._bind(connection)
        if others_are_unbound:
            self._io.send_notice(self._rebind_keys[0], b"")
        with connection.channel() as channel:
            self.channel = channel
            try:
                channel.set_prefetch(self._prefetch)
                await self._consume(connection, channel)
            finally:
                self.channel, self.consuming = None, False
                self.on_stopped()

    async def _has_lost_fanout(self, connection: Connection) -> bool:
        """Whether the topic has other servers but no fanout exchange, so that they are unbound.

        We must tell them. Once we are bound, no fanout cast is returned to make a caller do it.
        """
        shared = self._rebind_keys and await connection.find(Queue(self._key))
        return bool(shared and shared.consumer_count and not await connection.find(self.exchange))

    async def _consume(self, connection: Connection, channel: Channel) -> None:
        # The broker may still be feeding our consumer on a half-open connection. Outrank it until
        # its heartbeats have run out, and no longer, or other servers would get too little work.
        io, tag, priority = self._io, "", 0
        outrank_until = io.connected_at + 3 * io.settings.heartbeat + 1
        while True:
            outranking = io.generation > 1 and time.monotonic() < outrank_until
            wanted = io.generation if outranking else 0
            old_tag = tag
            if not self._wanted:
                tag = ""
            elif not tag or priority != wanted:
                self.consuming, priority = True, wanted
                tag, started = channel.consume(self.queue.name, self._deliver, priority=priority)
                await started
                self.supervisor.up()
            if old_tag and old_tag != tag:
                await self._cancel(connection, channel, old_tag)
            if not tag:
                self.consuming = False
                self.on_stopped()
            wake_at = min(self._bind_at, outrank_until) if outranking else self._bind_at
            await channel.wait(wake_at - time.monotonic())
            if time.monotonic() >= self._bind_at:
                with contextlib.suppress(Refused):  # raising would drop the requests in hand
                    await self._bind(connection)

    async def _cancel(self, connection: Connection, channel: Channel, tag: str) -> None:
        if not await shielded_cancel.is_needed(connection, self.queue):
            await channel.cancel(tag)
            return
        held = self._held_acks = []
        try:
            channel.write_acks()
            await shielded_cancel.cancel(self._io, channel, self.queue, tag, self._deliver, FILLER)
            channel.set_prefetch(self._prefetch)
        finally:
            self._held_acks = None
            for ack in held:
                ack()

    def _deliver(self, delivery: Delivery) -> None:
        if delivery.body == FILLER:
            self.ack(delivery)
        else:
            self._on_delivery(self, delivery)

    async def _bind(self, connection: Connection) -> None:
        self._bound_at = time.monotonic()
        self._bind_at = self._bound_at + self._io.timings.rebind_every * random.uniform(0.5, 1)
        await connection.ensure(self.exchange)
        await ensure_queue(self._io, connection, self.queue, self.exchange)
        with connection.channel() as channel:
            await channel.bind(self.queue.name, self.exchange.name, self._key)
            if self._rebind_keys:
                with contextlib.suppress(Refused):  # without the permission, healing is only slower
                    await channel.bind(self.queue.name, NOTICES, *self._rebind_keys)
