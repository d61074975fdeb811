"""Publishing to one exchange, with pipelined confirms."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol

import msgspec

from pyamqprpc._base import logs
from pyamqprpc._base.clock import monotonic

from . import refusals
from .channel import Channel
from .connection import Connection
from .entities import AT_LIMIT, Refused
from .message import Message, PublishOutcome
from .tasks import Promise, Task, Timer, Timers

_log = logs.AMQP

#: How many messages may be written and unconfirmed.
WINDOW_MESSAGES = 2048
#: The longest that writing pauses for a change of channel, and the least time between two changes.
DRAIN = 0.5
#: The pause after a channel could not be opened.
REOPEN_AFTER = 0.25
#: How often the oldest unconfirmed message is looked at within ``stuck_channel_after``.
STUCK_CHECKS = 15

# These outcomes are no verdict on the message, so a message with `resend` is sent again.
_INTERRUPTED = (PublishOutcome.DROPPED, PublishOutcome.UNKNOWN)


class Scheduler(Protocol):
    """What a ``ConfirmedPublisher`` needs of the I/O thread."""

    timers: Timers

    def spawn(self, coroutine: Coroutine[Any, None, None]) -> Task: ...

    def schedule_write(self, publisher: "ConfirmedPublisher") -> None: ...


class _InFlight(msgspec.Struct, eq=False):
    """A message that has been written, and is not settled. It is a struct for speed."""

    message: Message
    # Its body as it was written.
    body: bytes
    # How many confirms it awaits. A message with more keys may have gone as several copies.
    awaited: int
    # What the message will be told, unless the broker says worse before the last confirm.
    outcome: PublishOutcome = PublishOutcome.CONFIRMED


class ConfirmedPublisher:
    """Sends messages to one exchange, and tells each its ``PublishOutcome``.

    It has a channel of its own, since a refused publish closes the channel. It outlives
    connections, and opens the channel when it has something to send. Only a window of messages is
    written ahead of the confirms; the rest wait here, where they are known to be unsent. Senders
    bound what they put in. Only the I/O thread uses it.
    """

    def __init__(
        self,
        io: Scheduler,
        exchange: str,
        prepare: Callable[[Connection], Awaitable[bool | None]] | None = None,
        window: int = WINDOW_MESSAGES,
        *,
        guard_keys: bool = False,
    ) -> None:
        """``prepare`` runs before each new channel. It returns false if there is no exchange.

        ``guard_keys`` is for a topic exchange and messages that must not be sent twice: see
        ``KeyGuard``.
        """
        self._io = io
        self._exchange = exchange.encode()
        self._prepare = prepare
        self._window = window
        self._guard = refusals.KeyGuard() if guard_keys else None
        # The reason why the publisher cannot get a channel, or empty.
        self.trouble = ""
        # The messages that wait to be written, oldest first.
        self._unsent: OrderedDict[Message, None] = OrderedDict()
        # The task that opens the next channel.
        self._opening: Task | None = None
        # This timer only causes a turn of the I/O thread, which then calls `write` again.
        self._next_turn = Timer(io.timers, lambda: None)
        # Until this time nothing is written, and the channel is replaced once all is confirmed.
        self._drain_until = 0.0

        # The open channel. The attributes below describe it.
        self._channel: Channel | None = None
        # The written messages by delivery tag. Each copy of a message has a tag.
        self._unconfirmed: OrderedDict[int, _InFlight] = OrderedDict()
        # The size of their bodies together.
        self._unconfirmed_bytes = 0
        # The tag of the last message that was written. The broker counts them from 1, as we do.
        self._last_tag = 0
        # Whether the broker has confirmed a message, and so lets us write to the exchange.
        self._confirmed_any = False
        # The task that gives up a stuck channel. It runs while confirms are outstanding.
        self._watchdog: Task | None = None

    @property
    def backlog(self) -> int:
        """How many messages have no outcome yet. Once written, each copy of one counts."""
        return len(self._unsent) + len(self._unconfirmed)

    def put(self, message: Message) -> None:
        self._unsent[message] = None
        self._io.schedule_write(self)

    def send(self, message: Message) -> Promise[tuple[PublishOutcome, str]]:
        """Like ``put``, for a coroutine that awaits the outcome and the broker's reason for it."""
        promise: Promise[tuple[PublishOutcome, str]] = Promise()
        message.on_outcome = lambda outcome, reason: promise.resolve((outcome, reason))
        self.put(message)
        return promise

    def withdraw(self, message: Message) -> bool:
        """Take a message back if it has not been written, and return whether that was so."""
        if message not in self._unsent:
            return False
        del self._unsent[message]
        return True

    def reopen(self) -> None:
        """Give up the channel, so that the next message runs ``prepare`` again."""
        if self._channel:
            self._channel.close()

    def give_channel_back(self) -> None:
        """The connection is short of channels, so close ours as soon as that loses nothing."""
        if self._unconfirmed:
            self._drain()
            return
        # A new channel is used first, or publishers could hand it round and never write.
        is_about_to_be_used = self._unsent and not self._last_tag
        if not is_about_to_be_used:
            self.reopen()

    def close(self) -> None:
        """Forget all messages without settling them, and give up the channel."""
        self._unsent.clear()
        self._unconfirmed.clear()
        if self._opening:
            self._opening.cancel()
        self.reopen()

    # Writing

    def write(self, connection: Connection, now: float) -> None:
        """Write as many messages as the window allows. The I/O thread calls this in each turn."""
        if now < self._drain_until:
            if self._unconfirmed:
                return
            self._drain_until = now
            self.reopen()
        unsent = self._unsent
        if not unsent:
            return
        channel = self._channel
        if channel is None:
            if self._opening is None or not self._opening.active:
                self._opening = self._io.spawn(self._open(connection))
            return
        if self._watchdog is None:
            self._watchdog = self._io.spawn(self._close_if_stuck(connection, channel))

        # Every message passes through this loop, so it works on locals, for speed.
        unconfirmed = self._unconfirmed
        guard = self._guard
        window_bytes = connection.timings.unconfirmed_bytes
        while unsent and len(unconfirmed) < self._window and self._unconfirmed_bytes < window_bytes:
            message = next(iter(unsent))
            has_new_key = guard is not None and message.key not in guard.known
            if has_new_key and self._holds_new_key(now):
                return
            del unsent[message]
            if not message.writing(now):
                continue
            if guard and has_new_key:
                guard.written(message.key)
            in_flight = _InFlight(message, message.body, 1)
            if message.more_keys:
                in_flight.awaited = channel.publish_to_all_keys(self._exchange, message)
                # Each copy has a tag. The last one is given below, as for any message.
                for _ in range(1, in_flight.awaited):
                    self._last_tag += 1
                    unconfirmed[self._last_tag] = in_flight
            else:
                channel.publish(self._exchange, message, now)
            self._last_tag += 1
            unconfirmed[self._last_tag] = in_flight
            self._unconfirmed_bytes += len(in_flight.body) * in_flight.awaited

    def _holds_new_key(self, now: float) -> bool:
        """Whether the guard has a message with a new routing key wait for earlier confirms."""
        assert self._guard
        oldest = None
        if self._unconfirmed:
            oldest = next(iter(self._unconfirmed.values())).message
        write_at = self._guard.write_at(oldest, now)
        if write_at <= now:
            return False
        self._next_turn.set(write_at)
        return True

    # Opening and replacing the channel

    async def _open(self, connection: Connection) -> None:
        try:
            if self._prepare and await self._prepare(connection) is False:
                self._settle_unsent(PublishOutcome.RETURNED, "")
                return
            channel = await connection.wait_for_channel(self)
        except Exception as error:
            if isinstance(error, Refused) and error.permanent:
                self._settle_unsent(PublishOutcome.FORBIDDEN, str(error))
            else:
                self._note_trouble(error)
                await connection.timers.sleep(REOPEN_AFTER)
            return
        channel.on_confirm = self._on_confirm
        channel.on_return = self._on_return
        channel.on_close = self._on_close
        channel.select_confirms()
        self._channel = channel
        self._last_tag = 0
        self._confirmed_any = False
        self.trouble = ""

    def _note_trouble(self, error: Exception) -> None:
        """Keep the reason for senders' errors. Log it once, unless it is a passing refusal."""
        if isinstance(error, Refused):
            trouble = str(error)
            is_worth_logging = error.code == AT_LIMIT
            fault = None
        else:
            trouble = f"an internal error keeps it from publishing ({error!r})"
            is_worth_logging = True
            fault = error
        if is_worth_logging and trouble != self.trouble:
            where = self._exchange.decode() or "the default exchange"
            _log.warning("messages to %s wait: %s", where, trouble, exc_info=fault)
        self.trouble = trouble

    def _drain(self) -> None:
        """Have ``write`` change the channel once all is confirmed, so that no outcome is lost."""
        now = monotonic()
        if now > self._drain_until + DRAIN:
            self._drain_until = now + DRAIN
            self._next_turn.set(self._drain_until)

    async def _close_if_stuck(self, connection: Connection, channel: Channel) -> None:
        """Give up a channel on which the broker has long had a message, and has not confirmed it.

        On RabbitMQ 4.0, a channel that wrote to a quorum queue during a partition may never reach
        that queue again. The senders of what is unconfirmed hear ``UNKNOWN``, as after a cut.
        """
        patience = connection.timings.stuck_channel_after
        oldest_tag = 0
        overdue_at = math.inf
        while monotonic() < overdue_at:
            await connection.timers.sleep(patience / STUCK_CHECKS)
            if not self._unconfirmed:
                self._watchdog = None
                return
            if oldest_tag not in self._unconfirmed:
                oldest_tag = next(iter(self._unconfirmed))
                overdue_at = math.inf
            elif overdue_at == math.inf:
                # The answer to a later request shows that the broker has the message. Until then a
                # slow link or an alarm may be holding it back, and the time does not count.
                await channel.set_prefetch(0)
                overdue_at = monotonic() + patience
        # Stop writing for a moment, so that the messages to other queues get their confirms.
        self._drain_until = math.inf
        await connection.timers.sleep(DRAIN)
        self._watchdog = None
        channel.close()

    # Outcomes

    def _settle_unsent(self, outcome: PublishOutcome, reason: str) -> None:
        # A sender may put a message in again as it is settled, so start a new collection first.
        unsent = self._unsent
        self._unsent = OrderedDict()
        for message in unsent:
            message.settled(outcome, reason)

    def _on_return(self, key: bytes, body: bytes) -> None:
        """A return has no tag, but comes before its ack, and in the order of publishing."""
        for each in self._unconfirmed.values():
            is_match = each.body == body and each.message.key == key
            if is_match and each.outcome is not PublishOutcome.RETURNED:
                each.outcome = PublishOutcome.RETURNED
                return

    def _on_confirm(self, last_tag: int, multiple: bool, ack: bool) -> None:
        self._confirmed_any = True
        unconfirmed = self._unconfirmed
        tags = [last_tag]
        if multiple:
            # Take the tags up to `last_tag`. The method stands in place of a lambda for speed.
            tags = list(itertools.takewhile(last_tag.__ge__, unconfirmed))
        for tag in tags:
            in_flight = unconfirmed.pop(tag, None)
            if in_flight is None:
                continue
            self._unconfirmed_bytes -= len(in_flight.body)
            if not ack and in_flight.outcome is PublishOutcome.CONFIRMED:
                in_flight.outcome = PublishOutcome.NACKED
            in_flight.awaited -= 1
            if not in_flight.awaited:
                in_flight.message.settled(in_flight.outcome, "")
        if not ack:
            # Change the channel. On RabbitMQ 3.10, one that has missed a quorum queue's change of
            # leader can refuse all that is sent to that queue, while the old leader is down.
            self._drain()

    def _on_close(self, error: Refused) -> None:
        # A message counts once, however many of its copies are unconfirmed. All are sent again.
        written = [
            refusals.Written(each.message, len(each.body), each.outcome is PublishOutcome.RETURNED)
            for each in dict.fromkeys(self._unconfirmed.values())
        ]
        self._forget_channel()
        outcomes = refusals.outcomes(written, error, confirmed_any=self._confirmed_any)
        if self._guard:
            self._guard.channel_closed(written, error)
        newer = list(self._unsent)
        for each, outcome in zip(written, outcomes, strict=True):
            if outcome in _INTERRUPTED and each.message.resend:
                self.put(each.message)
            else:
                each.message.settled(outcome, str(error))
        # Move the newer messages behind those that were just put in again, to keep the order.
        for message in newer:
            if message in self._unsent:
                self._unsent.move_to_end(message)

    def _forget_channel(self) -> None:
        self._channel = None
        self._unconfirmed.clear()
        self._unconfirmed_bytes = 0
        self._drain_until = min(self._drain_until, monotonic())
        if self._watchdog:
            self._watchdog.cancel()
            self._watchdog = None
