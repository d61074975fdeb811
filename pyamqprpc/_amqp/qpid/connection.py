"""A connection to Qpid that behaves as one to RabbitMQ does."""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

from pika import spec

from pyamqprpc._amqp import frames, qpid
from pyamqprpc._amqp.channel import Channel, Delivery
from pyamqprpc._amqp.connection import Borrower, Connection
from pyamqprpc._amqp.entities import ACCESS_REFUSED, NOT_FOUND, Exchange, Refused
from pyamqprpc._amqp.message import Headers
from pyamqprpc._amqp.tasks import Promise, Timer
from pyamqprpc._base import logs
from pyamqprpc._base.backoff import backoff
from pyamqprpc._base.clock import monotonic

from .channel import QpidChannel
from .clock import BrokerClock

_log = logs.AMQP

# The seconds between two readings of the broker's clock.
READ_CLOCK_EVERY = 60.0
# While the broker's time is less certain than this, we read it again, with backoff.
PRECISE = 0.01
FIRST_REREAD = 0.05
# The payload of a Connection.Close begins with these bytes.
_CLOSE = spec.Connection.Close.INDEX.to_bytes(4, "big")
# With these reply codes, Qpid hangs up because of a single request.
_FOR_ONE_REQUEST = (ACCESS_REFUSED, qpid.NOT_ALLOWED, qpid.INVALID_ARGUMENT)


class QpidConnection(Connection):
    """Reads Qpid's clock, checks consumed queues, and finds the request that Qpid hangs up over.

    Only the I/O thread uses it, though any thread may read ``blocked`` and ``heard_at``.
    """

    may_forbid_transient_queues = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.broker_clock = BrokerClock(time.time(), monotonic())
        # This numbers the requests and publishes of all channels, in the order of sending.
        self.serials: Iterator[int] = itertools.count()
        # The channels on which the broker has stopped the flow.
        self._stopped: set[Channel] = set()
        # This is resolved once the first reading of the clock has come or failed.
        self._clock_is_read: Promise[None] = Promise()
        # The count of readings that were too uncertain, which sets the backoff.
        self._rereads = itertools.count(1)
        self._clock_timer = Timer(self.timers, self._read_clock)
        self._queue_timer = Timer(self.timers, self._check_queues)
        self._read_clock()
        self._check_queues()

    def _new_channel(self, number: int) -> Channel:
        return QpidChannel(self, number, self.output, self.timers, self._limits, self._release)

    @property
    def _qpid_channels(self) -> list[QpidChannel]:
        return [each for each in self._channels.values() if isinstance(each, QpidChannel)]

    async def wait_for_channel(self, borrower: Borrower | None = None) -> Channel:
        # Every publisher gets its channel here, so no expiration is sent before the clock is read.
        await self._clock_is_read
        return await super().wait_for_channel(borrower)

    def hold_for(self, seconds: float) -> Headers:
        return ((qpid.NOT_BEFORE, self.broker_clock.millis_at(monotonic() + seconds)),)

    async def ensure_shared(self, exchange: Exchange) -> None:
        """Declare it without auto-delete, a flag that Qpid does not compare between declares.

        Qpid confirms a bind that crosses the deletion of its exchange, and the binding is lost.
        """
        await self.ensure(exchange._replace(auto_delete=False))

    async def delete_queue(self, name: str) -> None:
        try:
            await super().delete_queue(name)
        except Refused as refusal:
            if refusal.code != NOT_FOUND:
                raise

    def dispose(self) -> None:
        self._clock_timer.cancel()
        self._queue_timer.cancel()
        self._stopped.clear()
        super().dispose()

    def _check_queues(self) -> None:
        self._queue_timer.set_in(self.timings.queue_check)
        for channel in self._qpid_channels:
            channel.check_queues()

    def _read_clock(self) -> None:
        def on_delivery(delivery: Delivery) -> None:
            properties: Any = spec.BasicProperties()
            properties.decode(delivery.properties)
            self.broker_clock.read(properties.timestamp, asked_at, monotonic())
            channel.close()
            if self.broker_clock.uncertainty > PRECISE:
                pause = backoff(next(self._rereads), FIRST_REREAD, READ_CLOCK_EVERY)
                self._clock_timer.set_in(pause)

        def on_close(error: Refused) -> None:
            if error.code:
                _log.warning("cannot read the broker's clock, so ours must agree: %s", error)
            self._clock_is_read.resolve(None)

        self._clock_timer.set_in(READ_CLOCK_EVERY)
        if len(self._channels) < self._most_channels:
            channel = self.channel()
            asked_at = monotonic()
            channel.on_close = on_close
            # Go around `QpidChannel.consume`, which would keep checking that this is a queue.
            Channel.consume(channel, qpid.CLOCK_SOURCE, on_delivery, auto_ack=True)

    def on_flow(self, channel: Channel, active: bool) -> None:
        """Qpid stops the flow of channels where RabbitMQ blocks the connection."""
        if active:
            self._stopped.discard(channel)
        else:
            self._stopped.add(channel)
        self._on_blocked("its store or a queue is full" if self._stopped else None)

    def _release(self, channel: Channel) -> None:
        super()._release(channel)
        if channel in self._stopped:
            self.on_flow(channel, True)

    def _receive_control(self, frame: bytes) -> None:
        payload = frame[frames.START.size : -1]
        if payload.startswith(_CLOSE):
            self._blame_request(frames.read_method(payload))
        super()._receive_control(frame)

    def _blame_request(self, close: Any) -> None:
        """Qpid hangs up over a request where RabbitMQ would close its channel. Tell who made it.

        Qpid has by then answered all earlier requests, so it is the oldest one of its kind.
        """
        if close.reply_code not in _FOR_ONE_REQUEST:
            return
        # pika's id of a method has the class in its upper half.
        method = close.class_id << 16 | close.method_id
        # Qpid checks a message after its last frame, and by then names no method.
        if not method:
            method = spec.Basic.Publish.INDEX
        channels = {channel.oldest_unanswered(method): channel for channel in self._qpid_channels}
        oldest = min(channels, default=math.inf)
        if oldest < math.inf:
            channels[oldest].refused(method, close.reply_code, frames.reply_text(close))
