"""One queue of a server: declaring, binding and consuming it, again after any loss."""

import contextlib
import functools
import math
import random
from collections.abc import Callable

from pyamqprpc._amqp.channel import Channel, Delivery, PartialDelivery
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import Exchange, Queue, Refused
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.rabbitmq import last_acks, shielded_cancel
from pyamqprpc._amqp.supervisor import Supervisor
from pyamqprpc._base import logs
from pyamqprpc._base.clock import monotonic
from pyamqprpc._config.settings import Settings
from pyamqprpc._config.timings import Timings
from pyamqprpc._rpc import slow_link
from pyamqprpc._rpc.declare import ensure_queue
from pyamqprpc._rpc.wire import PING

_log = logs.SERVER

#: The shielded cancel fills a prefetch with this cast, which harms no server.
FILLER = f'{{"method":"{PING}"}}'.encode()

LARGE = 2**20  # A request of at least this many bytes is large.
MAX_BYTES = 64 * 2**20  # A flood is slowed once its unacked requests exceed this.
FLOOD_GAP = 4  # Large requests are a flood if they come at most this many deliveries apart.
RESTORE_AFTER = 2.0  # A flood is over once none of its requests has come or gone for this long.
MIN_REBIND_GAP = 0.1  # Callers can have a queue bound again at most once in this many seconds.


def next_rebind(timings: Timings) -> float:
    """When to bind a queue again. The time is random, so that a fleet's binds are spread out."""
    return monotonic() + timings.rebind_every * random.uniform(0.5, 1)


class Prefetch:
    """How many requests to take from a queue at once. It has no I/O or clock.

    AMQP bounds unacked deliveries only by their number. So that number is lowered during a flood of
    large requests, to save memory. Large requests that merely run for long are no flood, and must
    not keep the other workers idle.
    """

    def __init__(self, workers: int) -> None:
        # The prefetch that the consumer should have.
        self.count = workers
        # The time at which the owner must call `tick`.
        self.due = math.inf
        # The size of each large delivery that is unacked, by its tag.
        self.large: dict[int, int] = {}
        self._workers = workers
        # The tag of the latest large delivery.
        self._last_tag = -math.inf

    def delivered(self, tag: int, size: int, now: float) -> None:
        """Note a delivery of at least ``LARGE`` bytes. Tags count a channel's deliveries."""
        self.large[tag] = size
        is_flood = tag - self._last_tag <= FLOOD_GAP
        self._last_tag = tag
        if is_flood and (self.count < self._workers or sum(self.large.values()) > MAX_BYTES):
            self.count = min(self.count, max(1, MAX_BYTES // size))
            self.due = now + RESTORE_AFTER

    def acked(self, tag: int, now: float) -> None:
        """Note an ack. While the server is still working a flood off, the flood is not over."""
        was_large = self.large.pop(tag, None) is not None
        if was_large and self.count < self._workers:
            self.due = now + RESTORE_AFTER

    def tick(self, now: float) -> None:
        """After a flood, take a request for each worker that its large requests leave free."""
        if now < self.due:
            return
        if sum(self.large.values()) <= MAX_BYTES // 2:
            self.count = self._workers
            self.due = math.inf
        else:
            self.count = max(self.count, self._workers - len(self.large))
            self.due = now + RESTORE_AFTER

    def channel_opened(self) -> None:
        """The broker has taken back the deliveries of the last channel, and tags start again."""
        self.large.clear()
        self._last_tag = -math.inf


class QueueConsumer:
    """One queue of a server, on a channel of its own. Only the I/O thread uses it."""

    def __init__(
        self,
        io: IOThread,
        exchange: Exchange,
        key: str,
        queue: Queue,
        prefetch: int,
        on_delivery: Callable[["QueueConsumer", Delivery], None],
        *,
        settings: Settings,
    ) -> None:
        # The exchange to which the queue is bound.
        self.exchange = exchange
        self.queue = queue
        # The channel of the deliveries, while there is one.
        self.channel: Channel | None = None
        # Whether the broker may deliver more.
        self.consuming = False
        # Whether the queue is declared and bound. Any thread may read this flag.
        self.is_set_up = False
        self.supervisor = Supervisor(io, f"the queue {self.queue.name!r}", self._maintain)
        # This function hears that deliveries have stopped.
        self.on_stopped: Callable[[], None] = lambda: None
        self._io = io
        self._settings = settings
        # The routing key with which the queue is bound.
        self._key = key
        self._prefetch = Prefetch(prefetch)
        self._on_delivery = on_delivery
        # Whether the owner wants deliveries.
        self._wanted = True
        # Whether the last cancel found that the queue may be a quorum queue.
        self._may_be_quorum = False
        # The tag of our consumer, or empty while there is none.
        self._tag = ""
        # The deliveries that were cut short, which reveal a request too large for the link.
        self._cuts = slow_link.CutDeliveries()
        # The time until which the queue is left to other servers, after such a request.
        self._paused_until = 0.0
        # The acks that wait for the end of a shielded cancel, or `None` outside one.
        self._held_acks: list[Callable[[], None]] | None = None
        # The time at which the queue is next bound.
        self._bind_at = 0.0
        # The time at which the queue was last bound.
        self._bound_at = 0.0

    @property
    def holds_acks(self) -> bool:
        """Whether acks are kept back just now, as they are during a shielded cancel."""
        return self._held_acks is not None

    def want(self, wanted: bool) -> None:
        """Start or stop taking deliveries. Those already taken can still be acked."""
        if wanted != self._wanted:
            self._wanted = wanted
            if self.channel:
                self.channel.wake()

    def stop(self) -> None:
        """Close the channel for good. The broker requeues what is unacked."""
        channel = self.channel
        if channel and self._may_be_quorum and not (self.consuming or self._io.blocked):
            channel.write_acks()
            if channel.acks_written > last_acks.SAFE_ACKS:
                task = self._io.spawn(self._stop_after_acks(channel))
                task.on_cancel = self._stop_now
                return
        self._stop_now()

    async def _stop_after_acks(self, channel: Channel) -> None:
        # This wait ends before the close would take the broker for silent, and skip later steps.
        timeout = self._settings.timings.close_silence / 2
        await last_acks.flush(self._io.timers, channel, self.queue, FILLER, timeout)
        self._stop_now()

    def _stop_now(self) -> None:
        if self.channel and self._may_be_quorum:
            # A quorum queue may handle the close before our acks, and requeue finished requests.
            # A passive declare makes it apply the acks first.
            self.channel.write_acks()
            self.channel.declare_queue(self.queue, passive=True)
        self.supervisor.stop()

    def rebind(self) -> None:
        """Declare and bind again soon. Many callers may ask, so this has a shortest interval."""
        self._bind_at = min(self._bind_at, self._bound_at + MIN_REBIND_GAP)
        if self.channel:
            self.channel.wake()

    def ack(self, delivery: Delivery) -> None:
        if self._held_acks is not None:
            self._held_acks.append(functools.partial(self.ack, delivery))
            return
        if self._prefetch.large and delivery.channel is self.channel:
            self._prefetch.acked(delivery.tag, monotonic())
        delivery.channel.ack(delivery.tag)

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
            self.ack(delivery)
            channel.write_acks()
            answer = channel.set_prefetch(self._prefetch.count)
            answer.waiters.append(lambda: then(not channel.error))

    async def _maintain(self, connection: Connection) -> None:
        await self._set_up(connection)
        with connection.channel() as channel:
            self.channel = channel
            try:
                self._prefetch.channel_opened()
                await self._consume(connection, channel)
            finally:
                self.channel = None
                self.consuming = False
                self.is_set_up = False
                self.on_stopped()

    async def _set_up(self, connection: Connection) -> None:
        await self._bind(connection)

    async def _consume(self, connection: Connection, channel: Channel) -> None:
        """Keep a consumer that fits what is wanted, and keep the queue bound."""
        outrank_until = self._outrank_until()
        self._tag = ""
        # The priority and the prefetch of the present consumer.
        terms = (0, 0)
        while True:
            now = monotonic()
            old_tag = self._tag
            self._prefetch.tick(now)
            priority = self._io.generation if now < outrank_until else 0
            # A consumer's priority and prefetch are fixed, so a change takes a new consumer.
            wanted_terms = (priority, self._prefetch.count)
            if not self._wanted or now < self._paused_until:
                self._tag = ""
            elif not self._tag or terms != wanted_terms:
                self.consuming = True
                terms = wanted_terms
                await self._start_consuming(channel, *terms)
            self.is_set_up = True
            self.supervisor.up()
            if old_tag and old_tag != self._tag:
                await self._cancel(connection, channel, old_tag)
            if not self._tag:
                self.consuming = False
                self.on_stopped()
            later = [at for at in (outrank_until, self._paused_until) if at > now]
            wake_at = min(self._bind_at, self._prefetch.due, *later)
            await channel.wait(wake_at - monotonic())
            if monotonic() >= self._bind_at:
                # A refusal is ignored, because closing the channel would drop the requests in hand.
                with contextlib.suppress(Refused):
                    await self._bind(connection)

    def _outrank_until(self) -> float:
        """Until when our consumer needs a higher priority than that of our last connection.

        The broker may still be feeding that one, if the connection is half open. It stops once the
        heartbeats have run out. Any longer, and other servers would get too little work.
        """
        if self._io.generation == 1:
            return 0
        return self._io.connected_at + 3 * self._settings.heartbeat + 1

    async def _start_consuming(self, channel: Channel, priority: int, prefetch: int) -> None:
        channel.set_prefetch(prefetch)
        tag, started = channel.consume(
            self.queue.name,
            self._deliver,
            priority=priority,
            on_cancel=lambda: self._on_cancelled(tag),
            on_cut=self._on_cut,
        )
        self._tag = tag
        await started

    async def _cancel(self, connection: Connection, channel: Channel, tag: str) -> None:
        self._may_be_quorum = await shielded_cancel.is_needed(connection, self.queue)
        if not self._may_be_quorum:
            await channel.cancel(tag)
            return
        held: list[Callable[[], None]] = []
        self._held_acks = held
        try:
            channel.write_acks()
            # The queue commits each cancel, so these acks have reached it by the end.
            channel.acks_written = 0
            await shielded_cancel.cancel(self._io, channel, self.queue, tag, self._deliver, FILLER)
        finally:
            self._held_acks = None
            for ack in held:
                ack()

    def _on_cancelled(self, tag: str) -> None:
        """The queue is gone, or RabbitMQ 4.3 has taken one overdue delivery back."""
        if tag == self._tag and self.channel:
            self._tag = ""
            self.channel.wake()

    def _on_cut(self, delivery: PartialDelivery) -> None:
        """The connection has ended in the middle of a delivery."""
        if self._cuts.is_hopeless(delivery.size, monotonic()):
            pause = self._settings.timings.unreceivable_pause
            self._paused_until = monotonic() + pause
            _log.error(
                "%s: leaving this queue to other servers for %g s, as a request of %d bytes has "
                "twice failed to arrive; %s",
                self.queue.name,
                pause,
                delivery.size,
                slow_link.ADVICE,
            )

    def _deliver(self, delivery: Delivery) -> None:
        size = len(delivery.body)
        if size >= slow_link.MIN_BYTES // 2:
            self._cuts.arrived(size)
            if size >= LARGE:
                self._prefetch.delivered(delivery.tag, size, monotonic())
                delivery.channel.wake()
        if delivery.body == FILLER:
            self.ack(delivery)
        else:
            self._on_delivery(self, delivery)

    async def _bind(self, connection: Connection) -> None:
        self._bound_at = monotonic()
        self._bind_at = next_rebind(self._settings.timings)
        await connection.ensure_shared(self.exchange)
        await self._ensure_queue(connection)
        with await connection.wait_for_channel() as channel:
            await channel.bind(self.queue.name, self.exchange.name, self._key)

    async def _ensure_queue(self, connection: Connection) -> None:
        await ensure_queue(self._io, connection, self.queue, self.exchange)
