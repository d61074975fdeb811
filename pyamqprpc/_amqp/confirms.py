"""Publishing to one exchange, with pipelined confirms."""

import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol

from pyamqprpc._timings import Timings

from . import frames, rabbitmq
from .channel import Channel
from .connection import Connection
from .entities import ACCESS_REFUSED, NOT_FOUND, Refused
from .message import Message, PublishOutcome
from .tasks import Clock, Task, Timer

WINDOW_MESSAGES = 2048  # how many may be written and unconfirmed
DRAIN = 0.5  # the longest that writing pauses for a change of channel, and the least between two


class Scheduler(Protocol):
    """What a ``ConfirmedPublisher`` needs of the I/O thread."""

    clock: Clock
    timings: Timings

    def spawn(self, coroutine: Coroutine[Any, None, None]) -> Task: ...

    def schedule_write(self, publisher: "ConfirmedPublisher") -> None: ...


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
    ) -> None:
        """``prepare`` runs before each new channel. It returns false if there is no exchange."""
        self._window = window
        self._io = io
        self._exchange = exchange.encode()
        self._prepare = prepare
        self._channel: Channel | None = None
        self._opening: Task | None = None
        self._unsent: OrderedDict[Message, None] = OrderedDict()
        self._unconfirmed: OrderedDict[int, tuple[Message, bytes]] = OrderedDict()
        self._returned: set[int] = set()
        self._bytes = 0  # of the unconfirmed messages
        self._last_tag = 0
        self._drain_until = 0.0

    @property
    def backlog(self) -> int:
        return len(self._unsent) + len(self._unconfirmed)

    def put(self, message: Message) -> None:
        self._unsent[message] = None
        self._io.schedule_write(self)

    def withdraw(self, message: Message) -> bool:
        """Take a message back, if it has not been written."""
        return self._unsent.pop(message, True) is None

    def reopen(self) -> None:
        """Give up the channel, so that the next message runs ``prepare`` again."""
        if self._channel:
            self._channel.close()

    def close(self) -> None:
        self._unsent.clear()
        self._unconfirmed.clear()
        if self._opening:
            self._opening.cancel()
        self.reopen()

    def write(self, connection: Connection, now: float) -> None:
        if now < self._drain_until:
            if self._unconfirmed:
                return
            self._drain_until = now
            self.reopen()
        channel, unsent, unconfirmed = self._channel, self._unsent, self._unconfirmed
        if channel is None:
            if unsent and not (self._opening and self._opening.active):
                self._opening = self._io.spawn(self._open(connection))
            return
        window_bytes = self._io.timings.unconfirmed_bytes
        while unsent and len(unconfirmed) < self._window and self._bytes < window_bytes:
            message = unsent.popitem(last=False)[0]
            if not message.writing(now):
                continue
            body, deadline = message.body, message.deadline
            expiration = None if deadline is None else max(0, math.ceil((deadline - now) * 1000))
            connection.output.frames += frames.publish(
                channel.number,
                self._exchange,
                message.key,
                message.mandatory,
                frames.properties(message.persistent, expiration, message.headers),
                body,
                connection.body_frame_bytes,
            )
            self._last_tag += 1
            unconfirmed[self._last_tag] = (message, body)
            self._bytes += len(body)

    async def _open(self, connection: Connection) -> None:
        try:
            if self._prepare and await self._prepare(connection) is False:
                self._settle_unsent(PublishOutcome.RETURNED, "")
                return
            channel = connection.channel()
        except Refused as error:
            if error.permanent:
                self._settle_unsent(PublishOutcome.FORBIDDEN, str(error))
            else:
                await connection.clock.sleep(0.25)
            return
        channel.on_confirm, channel.on_return = self._on_confirm, self._on_return
        channel.on_close = self._on_close
        channel.select_confirms()
        self._channel, self._last_tag = channel, 0

    def _settle_unsent(self, outcome: PublishOutcome, reason: str) -> None:
        unsent, self._unsent = self._unsent, OrderedDict()
        for message in unsent:
            message.settled(outcome, reason)

    def _on_return(self, key: bytes, body: bytes) -> None:
        """A return has no tag, but comes before its ack, and in the order of publishing."""
        for tag, (message, written) in self._unconfirmed.items():
            if written == body and message.key == key and tag not in self._returned:
                self._returned.add(tag)
                return

    def _on_confirm(self, last: int, multiple: bool, ack: bool) -> None:
        unconfirmed = self._unconfirmed
        tags = list(itertools.takewhile(last.__ge__, unconfirmed)) if multiple else [last]
        outcome = PublishOutcome.CONFIRMED if ack else PublishOutcome.NACKED
        for tag in tags:
            if entry := unconfirmed.pop(tag, None):
                self._bytes -= len(entry[1])
                if tag in self._returned:
                    self._returned.remove(tag)
                    entry[0].settled(PublishOutcome.RETURNED, "")
                else:
                    entry[0].settled(outcome, "")
        if not ack:
            self._drain()

    def _drain(self) -> None:
        """Have ``write`` change the channel once all is confirmed, so that no outcome is lost.

        On RabbitMQ 3.10, a channel that has missed a quorum queue's change of leader can go on
        refusing all that is sent to that queue, for as long as the old leader is down.
        """
        now = time.monotonic()
        if now > self._drain_until + DRAIN:
            self._drain_until = now + DRAIN
            Timer(self._io.clock, lambda: None).set(self._drain_until)  # wakes the I/O thread

    def _on_close(self, error: Refused) -> None:
        """Tell each unconfirmed message as much as can be known.

        The broker drops the publish that it refuses and all behind it, but those before it may
        have been routed. It does not say which one it refused, unless by its size.
        """
        entries = [(*entry, tag in self._returned) for tag, entry in self._unconfirmed.items()]
        self._channel, self._bytes = None, 0
        self._unconfirmed.clear()
        self._returned.clear()
        outcomes: list[PublishOutcome] = [
            PublishOutcome.RETURNED if e[2] else PublishOutcome.UNKNOWN for e in entries
        ]
        size = rabbitmq.refused_size(str(error))
        if error.code == ACCESS_REFUSED:
            outcomes = [PublishOutcome.FORBIDDEN] * len(entries)
        elif error.code == NOT_FOUND and entries:
            outcomes[-1] = PublishOutcome.DROPPED
        elif size:
            sizes = [len(entry[1]) for entry in entries]
            if size in sizes:
                culprit = sizes.index(size)
                outcomes[culprit:] = [PublishOutcome.TOO_LARGE] + [PublishOutcome.DROPPED] * (
                    len(sizes) - culprit - 1
                )
        waiting = list(self._unsent)
        for (message, _, _), outcome in zip(entries, outcomes, strict=True):
            message.settled(outcome, str(error))
        for message in waiting:  # keep these behind the older messages that were just put in again
            if message in self._unsent:
                self._unsent.move_to_end(message)
