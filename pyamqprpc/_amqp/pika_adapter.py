"""Every use of pika's private parts. ``tests/bus/test_pika.py`` checks each one.

pika keeps the socket, TLS, heartbeats and all else on channel 0. Frames of other channels bypass
it, since its blocking channels wait for each confirm, stall on a full socket buffer, and differ
between releases in what they drop.
"""

import contextlib
import math
import socket
import ssl
import time
import warnings
from collections.abc import Callable
from typing import Any

import pika
from pika.adapters.select_connection import PollEvents
from pika.exceptions import StreamLostError

READ_BYTES = 2**16


def open_blocking(parameters: Any, maker: Any = None) -> Any:
    """A ``BlockingConnection``. pika has ``maker.create_connection`` connect, if there is one."""
    warnings.filterwarnings("ignore", "BlockingConnection is deprecated", module=__name__)
    return pika.BlockingConnection(parameters, _impl_class=maker)


def terminate(connection: Any, why: str) -> None:
    """Drop a ``SelectConnection``. Its ``close`` waits for an answer, and can fail in pika 1.3."""
    connection._terminate_stream(StreamLostError(why))


class PikaTransport:
    """An open pika connection, as a stream of bytes in each direction. The I/O thread uses it."""

    def __init__(
        self, blocking: Any, wakeup: socket.socket, on_blocked: Callable[[str | None], None]
    ) -> None:
        """``on_blocked`` gets the reason when the broker blocks us, and ``None`` when it stops."""
        self.input: list[bytes] = []  # what ``poll`` has read; the reader empties it
        self.reason = "it was closed"  # why it ended
        self._blocking = blocking
        self._impl = impl = blocking._impl
        self._loop = impl.ioloop
        self._stream = impl._transport
        self._socket: Any = getattr(self._stream, "_sock", None)
        self._timer: object = None
        self._timer_at = math.inf
        self.frame_max: int = impl.params.frame_max
        self.channel_max: int = impl.params.channel_max

        #: Hands pika a whole frame of channel 0.
        self.receive_control: Callable[[bytes], None] = impl._on_data_available
        impl._on_data_available = self.input.append
        impl.add_on_close_callback(self._on_close)
        impl.add_on_connection_blocked_callback(lambda _, frame: on_blocked(frame.method.reason))
        impl.add_on_connection_unblocked_callback(lambda *_: on_blocked(None))
        self._loop.add_handler(wakeup.fileno(), lambda *_: wakeup.recv(4096), PollEvents.READ)
        if self._stream:
            # pika's own limits, down to 4 KB in older releases, make large messages slow.
            self._stream._MAX_RECV_BYTES = READ_BYTES
            self._stream._MAX_CONSUME_BYTES = 2**19
        self._plain = self._socket and not isinstance(self._socket, ssl.SSLSocket)
        if self._plain:
            self._pika_reads, self._stream._consume = self._stream._consume, self._read

    @property
    def ended(self) -> bool:
        return bool(self._impl.is_closed)

    def poll(self, until: float) -> None:
        """Sleep until there is input, the wake-up socket is written to, or the time comes."""
        if until < self._timer_at:
            if self._timer:
                self._loop.remove_timeout(self._timer)
            self._timer_at = until
            self._timer = self._loop.call_later(max(0, until - time.monotonic()), self._on_timer)
        self._loop.poll()
        self._loop.process_timeouts()

    def take_input(self, before: bytes) -> bytes:
        """``before``, followed by all that has been read since the last call."""
        self._impl.bytes_received += 1  # pika's heartbeat check looks for a change
        data = b"".join((before, *self.input))
        self.input.clear()
        return data

    def write(self, frames: bytes) -> None:
        """Never waits: pika buffers what the socket does not take."""
        if not self._impl.is_open:
            return
        data = memoryview(frames)  # so that a partial write copies nothing
        if self._plain and not self._stream._tx_buffers:
            # pika would first ask the poller whether it may write, at three more system calls.
            try:  # noqa: SIM105 (this is the hot path)
                data = data[self._socket.send(data) :]
            except OSError:
                pass  # the socket is full or broken, which pika will find and deal with
        if data:
            self._impl._adapter_emit_data(data)

    def close(self) -> None:
        if self._impl.is_open:
            self._impl.close()

    def abort(self) -> None:
        if not self.ended:
            terminate(self._impl, "aborted")

    def dispose(self) -> None:
        """End the connection if need be, and free its descriptors."""
        self.abort()
        while not self.ended:
            self.poll(0)
        self._blocking._cleanup()

    def disown(self) -> None:
        """In a forked child, close its copy of the socket. That sends nothing."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.close()

    def _read(self) -> None:
        """Read once. pika would read until the socket is empty, at one more system call."""
        try:
            data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        if data:
            self.input.append(data)
        if not 0 < len(data) < READ_BYTES:  # the stream has ended, or there is more
            with contextlib.suppress(BlockingIOError):
                self._pika_reads()

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf

    def _on_close(self, _: object, error: BaseException) -> None:
        self.reason = f"{type(error).__name__}: {error}"
