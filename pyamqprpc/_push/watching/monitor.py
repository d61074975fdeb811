"""Consuming an event queue, and checking all along that events get through it."""

import math
from collections.abc import Callable

from pyamqprpc._amqp import rabbitmq
from pyamqprpc._amqp.channel import Channel, Delivery
from pyamqprpc._amqp.confirms import ConfirmedPublisher
from pyamqprpc._amqp.entities import NOT_FOUND, Exchange, Queue, Refused
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.message import Message, PublishOutcome
from pyamqprpc._base.clock import monotonic
from pyamqprpc._config.settings import Settings

from .backlog import QueueBacklog

# Replies and heartbeats never wait behind more events than this.
PREFETCH = 200
ACK_EVERY = PREFETCH // 2
# Watches are stale this many heartbeats after the last sign that events get through. They promise
# three, of which the last is left for an event's fetch.
STALE_AFTER = 2
# A backlog may take this many heartbeats to come through.
MAX_DRAIN = 2


class QueueMonitor:
    """One event queue, from its declare until it is lost or too far behind.

    Each heartbeat it sends a marker through the queue. The marker's arrival shows that all events
    before it have arrived too, and that no alarm blocks publishers. If it is returned, the broker
    has forgotten the queue, as it does after a partition.

    A publish under an alarm blocks the whole connection, acks included. So while the bus holds
    requests, the monitor counts the queue instead, which shows all of this but an alarm.

    Only the I/O thread uses it, though any thread may ask ``stale_at``.
    """

    def __init__(
        self,
        io: IOThread,
        settings: Settings,
        channel: Channel,
        name: str,
        on_delivery: Callable[[Delivery], None],
        on_progress: Callable[[], None],
    ) -> None:
        """``on_progress`` is called whenever ``stale_at`` has moved on."""
        self._io = io
        self._channel = channel
        # The queue and the exchange of its markers both have this name.
        self._name = name
        self._marker_exchange = name.encode()
        self._on_delivery = on_delivery
        self._heartbeat = settings.heartbeat
        # The broker holds the queue within these bounds.
        self._max_messages = settings.timings.max_backlog_events
        self._max_bytes = max(settings.timings.max_backlog_bytes, 4 * settings.max_message_bytes)
        self._backlog = QueueBacklog(
            max_messages=self._max_messages,
            max_bytes=self._max_bytes,
            max_seconds=MAX_DRAIN * self._heartbeat,
            now=monotonic(),
            on_progress=on_progress,
        )
        self._marker_publisher = ConfirmedPublisher(io, name)
        # How many deliveries there have been.
        self._deliveries = 0
        # The body of the marker that is on its way, and when it was sent.
        self._marker: bytes | None = None
        self._marker_sent_at = -math.inf
        # Whether a marker has shown that the broker routes nothing to the queue.
        self._is_orphaned = False

    def stale_at(self) -> float:
        """From when events count as held back, unless there is a new sign that they are not."""
        grace = 0 if self._io.blocked else STALE_AFTER * self._heartbeat
        return self._backlog.current_as_of + grace

    async def start(self) -> None:
        """Declare and consume the queue.

        Markers have an exchange that is named like the queue, so the same permissions cover both.
        """
        channel = self._channel
        name = self._name
        bounds = rabbitmq.max_length(self._max_messages, self._max_bytes)
        channel.declare_queue(Queue(name, exclusive=True, auto_delete=True, arguments=bounds))
        channel.declare_exchange(Exchange(name, "fanout", auto_delete=True))
        channel.bind(name, name, "")
        channel.set_prefetch(PREFETCH)
        _, started = channel.consume(name, self._deliver)
        await started

    async def run(self, holds_requests: Callable[[], bool]) -> None:
        """Returns if the backlog is too large, and raises ``Refused`` if the queue is lost."""
        backlog = self._backlog
        check_at = monotonic() + self._heartbeat
        try:
            while not backlog.too_large:
                await self._channel.wait(check_at - monotonic())
                if self._is_orphaned:
                    raise Refused(NOT_FOUND, "the broker no longer routes messages to it")
                now = monotonic()
                if now >= check_at:
                    check_at = now + self._heartbeat
                    self._channel.ack_all()
                    if self._marker or backlog.is_draining or holds_requests():
                        await self._count()
                    else:
                        self._send_marker(now)
                if backlog.wants_count and not backlog.too_large:
                    await self._count()
        finally:
            self._marker_publisher.close()

    def _send_marker(self, now: float) -> None:
        self._marker_sent_at = now
        self._marker = b'{"kind":"marker","time":%f}' % self._marker_sent_at
        message = Message(b"", self._marker, self._on_marker_settled, mandatory=True)
        self._marker_publisher.put(message)

    def _on_marker_settled(self, outcome: PublishOutcome, reason: str) -> None:
        if outcome in (PublishOutcome.RETURNED, PublishOutcome.DROPPED):
            self._is_orphaned = True
            self._channel.wake()

    async def _count(self) -> None:
        asked_at = monotonic()
        answer = await self._channel.declare_queue(Queue(self._name), passive=True)
        # The count can overtake deliveries that it leaves out. The answer to a prefetch request
        # comes behind them, so we repeat that request and wait for it.
        await self._channel.set_prefetch(PREFETCH)
        # A marker that has not come by now is among the messages counted, or was dropped.
        self._marker = None
        self._backlog.counted(answer.message_count, asked_at, monotonic())

    def _deliver(self, delivery: Delivery) -> None:
        if self._backlog.delivered(len(delivery.body)):
            self._channel.wake()
        self._deliveries += 1
        if self._deliveries % ACK_EVERY == 0:
            self._channel.ack_all()
        if delivery.exchange != self._marker_exchange:
            self._on_delivery(delivery)
        elif delivery.body == self._marker:
            self._marker = None
            self._backlog.reached(self._marker_sent_at)
