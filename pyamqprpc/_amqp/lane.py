"""Publishing to one exchange, with pipelined confirms."""

import itertools
import math
import re
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from . import frames
from .channel import ACCESS_REFUSED, NOT_FOUND, Channel, Refused
from .connection import Connection
from .message import Fate, Message
from .tasks import Alarm, Task

if TYPE_CHECKING:
    from .link import Link

# How much may be written and unconfirmed. The rest waits here, where it is known to be unsent.
WINDOW_MESSAGES = 2048
WINDOW_BYTES = 8 * 2**20
DRAIN = 0.5  # the longest that writing pauses for a change of channel, and the least in between


class Lane:
    """A queue of messages for one exchange, with a channel of its own.

    A refused publish closes its channel, so exchanges do not share one. The lane outlives
    connections, and opens its channel, after ``prepare``, when it has something to send. Senders
    bound what they put in. Only the I/O thread uses it.
    """

    def __init__(
        self,
        link: "Link",
        exchange: str,
        prepare: Callable[[Connection], Awaitable[bool | None]] | None = None,
        window: int = WINDOW_MESSAGES,
    ) -> None:
        self._window = window
        self._link = link
        self._exchange = exchange.encode()
        self._prepare = prepare
        self._channel: Channel | None = None
        self._opening: Task | None = None
        self._unsent: OrderedDict[Message, None] = OrderedDict()
        self._unconfirmed: OrderedDict[int, tuple[Message, bytes]] = OrderedDict()
        self._returned: set[int] = set()
        self._bytes = 0  # of the unconfirmed
        self._last_tag = 0
        self._drain_until = 0.0

    @property
    def backlog(self) -> int:
        return len(self._unsent) + len(self._unconfirmed)

    def put(self, message: Message) -> None:
        self._unsent[message] = None
        self._link.busy_lanes[self] = None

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
                self._opening = self._link.spawn(self._open(connection))
            return
        while unsent and len(unconfirmed) < self._window and self._bytes < WINDOW_BYTES:
            message = unsent.popitem(last=False)[0]
            if not message.writing(now):
                continue
            body, deadline = message.body, message.deadline
            expiration = None if deadline is None else max(0, math.ceil((deadline - now) * 1000))
            connection.output += frames.publish(
                channel.number,
                self._exchange,
                message.key,
                message.mandatory,
                frames.properties(message.persistent, expiration, message.headers),
                body,
                connection.chunk,
            )
            self._last_tag += 1
            unconfirmed[self._last_tag] = (message, body)
            self._bytes += len(body)

    async def _open(self, connection: Connection) -> None:
        try:
            if self._prepare and await self._prepare(connection) is False:  # no such exchange
                self._settle_unsent(Fate.RETURNED, "")
                return
            channel = connection.channel()
        except Refused as error:
            if error.permanent:
                self._settle_unsent(Fate.FORBIDDEN, str(error))
            else:
                await connection.clock.sleep(0.25)
            return
        channel.on_confirm, channel.on_return = self._on_confirm, self._on_return
        channel.on_close = self._on_close
        channel.select_confirms()
        self._channel, self._last_tag = channel, 0

    def _settle_unsent(self, fate: Fate, reason: str) -> None:
        unsent, self._unsent = self._unsent, OrderedDict()
        for message in unsent:
            message.settled(fate, reason)

    def _on_return(self, key: bytes, body: bytes) -> None:
        """A return has no tag, but comes before its ack, and in the order of publishing."""
        for tag, (message, written) in self._unconfirmed.items():
            if written == body and message.key == key and tag not in self._returned:
                self._returned.add(tag)
                return

    def _on_confirm(self, last: int, multiple: bool, ack: bool) -> None:
        unconfirmed = self._unconfirmed
        tags = list(itertools.takewhile(last.__ge__, unconfirmed)) if multiple else [last]
        fate = Fate.CONFIRMED if ack else Fate.NACKED
        for tag in tags:
            if entry := unconfirmed.pop(tag, None):
                self._bytes -= len(entry[1])
                if tag in self._returned:
                    self._returned.remove(tag)
                    entry[0].settled(Fate.RETURNED, "")
                else:
                    entry[0].settled(fate, "")
        if not ack:
            self._drain()

    def _drain(self) -> None:
        """Have ``write`` change the channel once all is confirmed, so that no fate is lost.

        On RabbitMQ 3.10, a channel that has missed a quorum queue's change of leader can go on
        refusing all that is sent to that queue, for as long as the old leader is down.
        """
        now = time.monotonic()
        if now > self._drain_until + DRAIN:
            self._drain_until = now + DRAIN
            Alarm(self._link.clock, lambda: None).set(self._drain_until)  # wakes the I/O thread

    def _on_close(self, error: Refused) -> None:
        """Tell each unconfirmed message as much as can be known.

        The broker drops the publish that it refuses and all behind it, but those before it may
        have been routed. It does not say which one it refused, unless by its size.
        """
        entries = [(*entry, tag in self._returned) for tag, entry in self._unconfirmed.items()]
        self._channel, self._bytes = None, 0
        self._unconfirmed.clear()
        self._returned.clear()
        fates: list[Fate] = [Fate.RETURNED if e[2] else Fate.UNKNOWN for e in entries]
        size = re.search(r"message size (\d+) is larger", str(error))
        if error.code == ACCESS_REFUSED:
            fates = [Fate.FORBIDDEN] * len(entries)
        elif error.code == NOT_FOUND and entries:
            fates[-1] = Fate.DROPPED
        elif size:
            sizes = [len(entry[1]) for entry in entries]
            if int(size[1]) in sizes:
                culprit = sizes.index(int(size[1]))
                fates[culprit:] = [Fate.TOO_LARGE] + [Fate.DROPPED] * (len(sizes) - culprit - 1)
        waiting = list(self._unsent)
        for (message, _, _), fate in zip(entries, fates, strict=True):
            message.settled(fate, str(error))
        for message in waiting:  # behind whatever was put in again, to keep the order
            if message in self._unsent:
                self._unsent.move_to_end(message)
