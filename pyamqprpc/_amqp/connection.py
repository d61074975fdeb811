"""One open connection: its channels, and the frames that travel on them."""

import itertools
import logging
import socket
import time
from typing import Any

from pyamqprpc._url import Address

from . import frames
from .channel import Channel, Output
from .entities import LINK_LOST, NOT_FOUND, PRECONDITION_FAILED, Exchange, Queue, Refused
from .pika_adapter import PikaTransport
from .tasks import Clock, Task

_log = logging.getLogger(__name__)


class Connection:
    """Only the I/O thread uses it, though any thread may read ``blocked`` and ``heard_at``."""

    def __init__(
        self, blocking: Any, address: Address, clock: Clock, wakeup: socket.socket
    ) -> None:
        self.address = address
        self.clock = clock
        self.tasks: set[Task] = set()  # cancelled when the connection ends
        self.output = Output()
        self.blocked = False  # by a memory or disk alarm
        self.heard_at = time.monotonic()  # when the broker last sent more than a heartbeat
        self.transport = PikaTransport(blocking, wakeup, self._on_blocked)
        self.body_frame_bytes = self.transport.frame_max - 8
        self._channels: dict[int, Channel] = {}
        self._partial_frame = b""

    def channel(self) -> Channel:
        number = next(n for n in itertools.count(1) if n not in self._channels)
        if number > self.transport.channel_max:
            raise Refused(LINK_LOST, f"all {number - 1} channels that the broker allows are in use")
        channel = self._channels[number] = Channel(number, self.output, self.clock, self._release)
        return channel

    def _release(self, channel: Channel) -> None:
        if self._channels.get(channel.number) is channel:
            del self._channels[channel.number]

    async def find(self, entity: Exchange | Queue) -> Any:
        """The broker's answer to a passive declare, or ``None`` if there is no such entity."""
        return await self._declare(entity, passive=True, tolerate=NOT_FOUND)

    async def declare(self, entity: Exchange | Queue) -> None:
        await self._declare(entity, passive=False)

    async def ensure(self, entity: Exchange | Queue) -> None:
        """Declare it unless it exists. An existing one is used as it is, whatever its flags."""
        if not await self.find(entity):
            try:
                await self.declare(entity)
            except Refused as error:  # a peer may have won a race, with other flags
                if error.code != PRECONDITION_FAILED or not await self.find(entity):
                    raise

    async def delete_queue(self, name: str) -> None:
        with self.channel() as channel:
            await channel.delete_queue(name)

    async def _declare(self, entity: Exchange | Queue, passive: bool, tolerate: int = -1) -> Any:
        with self.channel() as channel:  # a channel of its own, since a refusal closes it
            try:
                if isinstance(entity, Queue):
                    return await channel.declare_queue(entity, passive)
                return await channel.declare_exchange(entity, passive)
            except Refused as error:
                if error.code != tolerate:
                    raise
                return None

    def dispatch(self, now: float) -> None:
        """Hand the frames that the transport has read to their channels."""
        transport = self.transport
        if not transport.input:
            return
        data = transport.take_input(self._partial_frame)
        channels, read_start, at, size = self._channels, frames.START.unpack_from, 0, len(data)
        while at + 8 <= size:
            kind, number, length = read_start(data, at)
            end = at + length + 8
            if number:
                self.heard_at = now
            if end > size:
                break
            if number:
                if channel := channels.get(number):
                    channel.receive(kind, data[at + 7 : end - 1])
            elif not transport.ended:
                transport.receive_control(data[at:end])
            at = end
        self._partial_frame = data[at:]

    def flush(self) -> None:
        """Write all that this turn has produced, in one piece. It never waits."""
        output = self.output
        while output.acking:
            output.acking.pop().write_acks()
        if output.frames:
            data = b"".join(output.frames)
            output.frames.clear()
            self.transport.write(data)

    def close(self) -> None:
        self.flush()
        self.transport.close()

    def dispose(self) -> None:
        """End every channel and task, and free the descriptors."""
        self.transport.dispose()
        for channel in list(self._channels.values()):
            channel.release(Refused(LINK_LOST, f"the connection to {self.address} was lost"))
        while self.tasks:
            self.tasks.pop().cancel()

    def _on_blocked(self, reason: str | None) -> None:
        if reason is not None and not self.blocked:
            _log.warning("the broker at %s blocks publishing (%s)", self.address, reason)
        elif reason is None and self.blocked:
            _log.warning("the broker at %s accepts publishing again", self.address)
        self.blocked = reason is not None
