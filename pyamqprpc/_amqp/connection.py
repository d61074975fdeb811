"""One open connection, and every use of pika's private parts once it is open.

pika keeps the socket, TLS, heartbeats and all else on channel 0. Frames of other channels bypass
it, since its blocking channels wait for each confirm, stall on a full socket buffer, and differ
between releases in what they drop.
"""

import contextlib
import itertools
import logging
import math
import socket
import ssl
import time
from typing import Any

from pika.adapters.select_connection import PollEvents
from pika.exceptions import StreamLostError

from .._url import Address
from . import frames
from .channel import LINK_LOST, NOT_FOUND, PRECONDITION_FAILED, Channel, Exchange, Queue, Refused
from .tasks import Clock, Task

_log = logging.getLogger(__name__)

READ_BYTES = 2**16


class Connection:
    """Only the I/O thread uses it, though any thread may read ``blocked`` and ``heard_at``."""

    def __init__(self, blocking: Any, address: Address, clock: Clock, bell: socket.socket) -> None:
        self.address = address
        self.clock = clock
        self.channels: dict[int, Channel] = {}
        self.tasks: set[Task] = set()  # cancelled when the connection ends
        self.output: list[bytes] = []  # written by the next flush
        self.acking: set[Channel] = set()
        self.blocked = False  # by a memory or disk alarm
        self.heard_at = time.monotonic()  # heartbeats aside
        self.reason = "it was closed"
        self._blocking = blocking
        self._impl = impl = blocking._impl
        self._loop = impl.ioloop
        self._transport = impl._transport
        self._socket: Any = getattr(self._transport, "_sock", None)
        self._input: list[bytes] = []
        self._rest = b""  # the start of a frame
        self._timer: object = None
        self._timer_at = math.inf
        self.chunk: int = impl.params.frame_max - 8

        self._to_pika = impl._on_data_available
        impl._on_data_available = self._input.append
        impl.add_on_close_callback(self._on_close)
        impl.add_on_connection_blocked_callback(self._on_blocked)
        impl.add_on_connection_unblocked_callback(self._on_unblocked)
        self._loop.add_handler(bell.fileno(), lambda *_: bell.recv(4096), PollEvents.READ)
        if self._transport:
            # pika's own limits, down to 4 KB in older releases, make large messages slow.
            self._transport._MAX_RECV_BYTES = READ_BYTES
            self._transport._MAX_CONSUME_BYTES = 2**19
        self._plain = self._socket and not isinstance(self._socket, ssl.SSLSocket)
        if self._plain:
            self._pika_reads, self._transport._consume = self._transport._consume, self._read

    @property
    def ended(self) -> bool:
        return bool(self._impl.is_closed)

    def channel(self) -> Channel:
        number = next(n for n in itertools.count(1) if n not in self.channels)
        if number > self._impl.params.channel_max:
            raise Refused(LINK_LOST, f"all {number - 1} channels that the broker allows are in use")
        channel = self.channels[number] = Channel(self, number)
        return channel

    async def find(self, thing: Exchange | Queue) -> Any:
        """The broker's answer to a passive declare, or ``None`` if there is no such thing."""
        return await self._declare(thing, passive=True, tolerate=NOT_FOUND)

    async def declare(self, thing: Exchange | Queue) -> None:
        await self._declare(thing, passive=False)

    async def ensure(self, thing: Exchange | Queue) -> None:
        """Use it as it is if it exists, whatever its flags, and else declare it."""
        if not await self.find(thing):
            try:
                await self.declare(thing)
            except Refused as error:  # a peer may have won a race, with other flags
                if error.code != PRECONDITION_FAILED or not await self.find(thing):
                    raise

    async def delete_queue(self, name: str) -> None:
        with self.channel() as channel:
            await channel.delete_queue(name)

    async def _declare(self, thing: Exchange | Queue, passive: bool, tolerate: int = -1) -> Any:
        with self.channel() as channel:  # its own, since a refusal closes it
            try:
                if isinstance(thing, Queue):
                    return await channel.declare_queue(thing, passive)
                return await channel.declare_exchange(thing, passive)
            except Refused as error:
                if error.code != tolerate:
                    raise
                return None

    def poll(self, until: float) -> None:
        """Sleep until there is input, the bell rings or the time comes."""
        if until < self._timer_at:
            if self._timer:
                self._loop.remove_timeout(self._timer)
            self._timer_at = until
            self._timer = self._loop.call_later(max(0, until - time.monotonic()), self._on_timer)
        self._loop.poll()
        self._loop.process_timeouts()

    def _read(self) -> None:
        """pika reads until the socket is empty, which mostly costs a system call to find out."""
        try:
            data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        if data:
            self._input.append(data)
        if not 0 < len(data) < READ_BYTES:  # the end of the stream, or there is more
            with contextlib.suppress(BlockingIOError):
                self._pika_reads()

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf

    def dispatch(self, now: float) -> None:
        """Hand the frames that ``poll`` has read to their channels."""
        if not self._input:
            return
        self._impl.bytes_received += 1  # pika's heartbeat check looks for a change
        data = b"".join((self._rest, *self._input))
        self._input.clear()
        channels, read_start, at, size = self.channels, frames.START.unpack_from, 0, len(data)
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
            elif not self.ended:
                self._to_pika(data[at:end])
            at = end
        self._rest = data[at:]

    def flush(self) -> None:
        """Write all that this turn has produced, in one piece. It never waits."""
        while self.acking:
            self.acking.pop().write_acks()
        if not self.output:
            return
        data = memoryview(b"".join(self.output))  # so that a partial write copies nothing
        self.output.clear()
        if not self._impl.is_open:
            return
        if self._plain and not self._transport._tx_buffers:
            # pika would first ask the poller whether it may write, at three more system calls.
            try:  # noqa: SIM105 (this is the hot path)
                data = data[self._socket.send(data) :]
            except OSError:
                pass  # full or broken; pika will meet the same and deal with it
        if data:
            self._impl._adapter_emit_data(data)

    def close(self) -> None:
        self.flush()
        if self._impl.is_open:
            self._impl.close()

    def abort(self) -> None:
        if not self.ended:
            self._impl._terminate_stream(StreamLostError("aborted"))

    def _on_blocked(self, _: object, frame: Any) -> None:
        if not self.blocked:
            _log.warning(
                "the broker at %s blocks publishing (%s)", self.address, frame.method.reason
            )
        self.blocked = True

    def _on_unblocked(self, *_: object) -> None:
        if self.blocked:
            _log.warning("the broker at %s accepts publishing again", self.address)
        self.blocked = False

    def _on_close(self, _: object, error: BaseException) -> None:
        self.reason = f"{type(error).__name__}: {error}"

    def dispose(self) -> None:
        """End every task and channel, and free the descriptors."""
        self.abort()
        while not self.ended:
            self.poll(0)
        for channel in list(self.channels.values()):
            channel.release(Refused(LINK_LOST, f"the connection to {self.address} was lost"))
        while self.tasks:
            self.tasks.pop().cancel()
        self._blocking._cleanup()

    def disown(self) -> None:
        """In a forked child: close its copy of the socket, which sends nothing."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.close()
