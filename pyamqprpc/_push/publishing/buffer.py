"""A publisher's events, from the I/O thread's first sight of them until they are confirmed."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from pyamqprpc._amqp import rabbitmq
from pyamqprpc._amqp.confirms import ConfirmedPublisher
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.message import Message, PublishOutcome
from pyamqprpc._amqp.supervisor import Supervisor
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._base import logs
from pyamqprpc._base.metrics import Count, Metrics
from pyamqprpc._config.timings import Timings
from pyamqprpc._push import exchange
from pyamqprpc._push.events import ORDERLY_RESYNC_NOTICE, RESYNC_NOTICE, Route
from pyamqprpc._rpc.declare import find_promptly

from .last_will import LastWill

_log = logs.PUBLISHER

# About how much memory a waiting message takes besides its body.
MESSAGE_BYTES = 400
# Where each routing key needs a copy, the copies of one message are written together. So a body
# beyond this size gets a message for each key there, which bounds the memory of one write.
LARGE_BODY = 2**16


class EventBuffer:
    """Sends each event until it is confirmed, or else a resync notice in its place.

    Events and losses are numbered in one sequence, so that a flush waits only for those that came
    before it.

    Only the I/O thread uses it, though any thread may wait for ``closed`` and for the supervisor.
    """

    def __init__(self, io: IOThread, route: Route, timings: Timings, metrics: Metrics) -> None:
        self.io = io
        # This event is set once `close` has finished.
        self.closed = threading.Event()
        # Whether `close` found that no other publisher answers fetches. Any thread may read it.
        self.was_last = False
        # The supervisor keeps the last will in force on each connection.
        self.supervisor = Supervisor(io, f"publishing {route.type!r}", self._maintain)
        self._route = route
        self._timings = timings
        self._published = metrics.published
        self._confirmed = metrics.published["event", "confirmed"]
        self._publisher = ConfirmedPublisher(io, route.exchange.name, self._declare_exchange)
        self._notices = _ResyncNotices(io, route, timings, self._wake_flushers)
        self._will = LastWill(route, timings, self._declare_exchange, self._on_will_changed)
        # The number of the last connection on which the will was armed, or 0 before the first.
        self._armed_generation = 0
        # Whether even a clean close makes watchers resync, unless another publisher is left.
        self._needs_successor = False
        # The number of the latest event or loss.
        self._last_number = 0
        # The messages that the broker has not confirmed, oldest first, and the sum of their sizes.
        self._messages: OrderedDict[_EventMessage, None] = OrderedDict()
        self._bytes = 0
        # The flushes that are waiting, by the flag that ends each.
        self._flushes: dict[threading.Event, _Flush] = {}

    def add(self, keys: tuple[bytes, ...], body: bytes) -> None:
        """Send an event to each of these routing keys."""
        if self._bytes > self._timings.max_buffer_bytes:
            self._overflow()
        self._last_number += 1
        step = rabbitmq.MAX_KEYS
        if len(body) > LARGE_BODY and not self._joins_keys():
            step = 1
        for start in range(0, len(keys), step):
            some_keys = keys[start : start + step]
            message = _EventMessage(some_keys, body, self._last_number, start == 0, self)
            self._messages[message] = None
            self._bytes += message.size
            self._publisher.put(message)

    def _joins_keys(self) -> bool:
        connection = self.io.connection
        return connection is not None and connection.output.joins_keys

    def announce_loss(self, is_orderly: bool) -> None:
        """Have watchers resync, because of changes for which this buffer holds no events.

        The loss is orderly if it is no failure of this publisher.
        """
        if not self.closed.is_set():
            self._last_number += 1
            self._notices.announce(self._last_number, is_orderly)

    def announce_close_if_last(self) -> None:
        self._needs_successor = True

    def flush(self, done: threading.Event, waits_for_will: bool) -> None:
        """Set ``done`` once all so far is confirmed or announced."""
        self._flushes[done] = _Flush(self._last_number, waits_for_will)
        self._wake_flushers()

    def abandon_flush(self, done: threading.Event) -> None:
        self._flushes.pop(done, None)

    def close(self, clean: bool) -> None:
        """Drop what is unconfirmed and revoke the will. Unless ``clean``, watchers resync."""
        unconfirmed = sum(message.is_first for message in self._messages)
        if unconfirmed:
            _log.warning("%s: closed with %d events unconfirmed", self._route.type, unconfirmed)
            self._published["event", "unknown"].inc(unconfirmed)
        self._messages.clear()
        self._publisher.close()
        self._notices.stop()
        needs_check = self._will.has_unchecked_events or unconfirmed > 0

        async def take_leave(connection: Connection) -> None:
            try:
                self.was_last = await self._leaves_source_unwatched(connection)
                if not clean or self.was_last:
                    body = ORDERLY_RESYNC_NOTICE if clean else RESYNC_NOTICE
                    await self.io.send_notice(self._route.resync_key, body)
                if needs_check:
                    await self._declare_exchange(connection)
                await self._will.revoke(connection)
            finally:
                self.supervisor.stop()

        if self.io.connection and not self.io.blocked:
            self.io.finish(take_leave, self.closed)
        else:
            # The will cannot be revoked, so the broker sends it as a notice.
            self.supervisor.stop()
            self.closed.set()

    async def _leaves_source_unwatched(self, connection: Connection) -> bool:
        """Whether we need a successor and nobody answers fetches. Our own server has stopped."""
        if not self._needs_successor:
            return False
        queue = await find_promptly(connection, self._route.fetch_topic)
        return queue is None or queue.consumer_count == 0

    async def _maintain(self, connection: Connection) -> None:
        generation = self.io.generation
        if 0 < self._armed_generation < generation:
            # The last will may have died with its node, and so may events that the node confirmed.
            self._armed_generation = generation
            self.announce_loss(is_orderly=False)
        await self._will.hold(connection, generation)

    async def _declare_exchange(self, connection: Connection) -> None:
        bindings_lost = await exchange.declare_for_publishing(
            self.io, connection, self._route, self._will.was_returned
        )
        if bindings_lost:
            self._will.forget_binding()

    def _on_will_changed(self) -> None:
        if self._will.is_armed:
            self._armed_generation = self.io.generation
            self.supervisor.up()
        self._wake_flushers()

    def _overflow(self) -> None:
        """Replace all messages that have not been written by a resync notice."""
        unsent = []
        for message in self._messages:
            if self._publisher.withdraw(message):
                unsent.append(message)
        if unsent and not self._notices.is_sending:
            _log.warning(
                "%s: too many events are unsent, so watchers will resync", self._route.type
            )
        for message in unsent:
            self._give_up(message, "not_sent")

    def on_settled(self, message: "_EventMessage", outcome: PublishOutcome, reason: str) -> None:
        if outcome is PublishOutcome.CONFIRMED:
            self._remove(message, self._confirmed)
            self._will.renew_soon()
            # For speed, flushes are looked at only when their events may all be confirmed.
            if self._flushes and self._may_end_a_flush():
                self._wake_flushers()
        else:
            if not self._notices.is_sending:
                _log.warning(
                    "%s: the broker refused an event (%s), so watchers will resync",
                    self._route.type,
                    reason or "a watcher's queue is full or has failed",
                )
            self._give_up(message, "refused")

    def _remove(self, message: "_EventMessage", outcome: Count) -> None:
        del self._messages[message]
        self._bytes -= message.size
        if message.is_first:
            outcome.inc()

    def _give_up(self, message: "_EventMessage", outcome: str) -> None:
        self._remove(message, self._published["event", outcome])
        self._notices.announce(message.number, is_orderly=False)

    def _may_end_a_flush(self) -> bool:
        """Both the messages and the flushes are in the order of their numbers."""
        if not self._messages:
            return True
        return next(iter(self._messages)).number > next(iter(self._flushes.values())).last_number

    def _wake_flushers(self) -> None:
        oldest = self._oldest_unsettled()
        for done, flush in list(self._flushes.items()):
            if flush.last_number >= oldest:
                continue
            if flush.waits_for_will and self._is_will_awaited():
                continue
            del self._flushes[done]
            done.set()

    def _oldest_unsettled(self) -> int:
        """The number of the oldest event or loss that watchers may not have been told of."""
        numbers = [self._last_number + 1, *self._notices.unconfirmed_numbers()]
        if self._messages:
            oldest_message = next(iter(self._messages))
            numbers.append(oldest_message.number)
        return min(numbers)

    def _is_will_awaited(self) -> bool:
        """Whether a crash could go unannounced until the will is armed.

        In an outage there is nothing to wait for if we have had a will, since the broker sends it.
        """
        if self._will.is_armed:
            return False
        return self.io.connection is not None or self._armed_generation == 0


class _Flush(NamedTuple):
    # The flush waits for the events and losses up to this number.
    last_number: int
    # Whether it also waits for the last will, so that a later crash is announced.
    waits_for_will: bool


class _EventMessage(Message):
    """An event on its way to some of its routing keys.

    For speed it holds no list and no bound method, which the garbage collector would have to visit.
    """

    __slots__ = ("_buffer", "is_first", "more_keys", "number", "size")

    def __init__(
        self,
        keys: tuple[bytes, ...],
        body: bytes,
        number: int,
        is_first: bool,
        buffer: EventBuffer,
    ) -> None:
        super().__init__(keys[0], body, resend=True)
        self.more_keys = keys[1:]
        self.number = number
        # The first message stands for its event in the metrics.
        self.is_first = is_first
        # The messages of an event share one body, so its size is counted once.
        self.size = MESSAGE_BYTES + len(body) if is_first else MESSAGE_BYTES
        self._buffer = buffer

    def settled(self, outcome: PublishOutcome, reason: str) -> None:
        self._buffer.on_settled(self, outcome, reason)


class _ResyncNotices:
    """Sends resync notices, one at a time, until one that follows each loss has been confirmed."""

    def __init__(
        self, io: IOThread, route: Route, timings: Timings, on_settled: Callable[[], None]
    ) -> None:
        self._io = io
        self._route = route
        self._timings = timings
        self._on_settled = on_settled
        # The number of the oldest loss for which no notice has been sent.
        self._unannounced: int | None = None
        # The number of the oldest loss that the notice on its way stands for.
        self._announcing: int | None = None
        # Whether every loss for which no notice has been sent is orderly.
        self._is_orderly = True
        self._timer = Timer(io.timers, self._send)

    @property
    def is_sending(self) -> bool:
        return self._announcing is not None

    def unconfirmed_numbers(self) -> list[int]:
        return [number for number in (self._unannounced, self._announcing) if number is not None]

    def announce(self, number: int, is_orderly: bool) -> None:
        """Have a notice follow the loss of this number.

        The notice goes at the end of this turn, so that one stands for many losses.
        """
        self._note_loss(number, is_orderly)
        self._timer.set(0)

    def stop(self) -> None:
        self._timer.cancel()

    def _note_loss(self, number: int, is_orderly: bool) -> None:
        self._is_orderly = self._is_orderly and is_orderly
        if self._unannounced is None or number < self._unannounced:
            self._unannounced = number

    def _send(self) -> None:
        if self._unannounced is None or self.is_sending:
            return
        self._announcing = self._unannounced
        self._unannounced = None
        body = ORDERLY_RESYNC_NOTICE if self._is_orderly else RESYNC_NOTICE
        self._is_orderly = True
        notice = self._io.send_notice(self._route.resync_key, body)
        notice.waiters.append(lambda: self._on_outcome(*notice.value))

    def _on_outcome(self, outcome: PublishOutcome, reason: str) -> None:
        assert self._announcing is not None
        if outcome in (PublishOutcome.FORBIDDEN, PublishOutcome.NACKED):
            # The watchers that did get the notice will get it again and again, as in a crash loop.
            self._note_loss(self._announcing, is_orderly=False)
            self._timer.set_in(self._timings.notice_retry)
        else:
            self._timer.set(0)
        self._announcing = None
        self._on_settled()
