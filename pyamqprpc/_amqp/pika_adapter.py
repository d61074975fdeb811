"""Every use of pika's private parts. ``tests/bus/test_pika.py`` checks each one.

pika keeps the socket, TLS, heartbeats and all else on channel 0. Frames of other channels bypass
it, since its blocking channels wait for each confirm, stall on a full socket buffer, and differ
between releases in what they drop.

========================= ==========================================================================
Name                      Why
========================= ==========================================================================
``_impl_class``           To try all hosts on one loop, and take turns meanwhile
``_impl``                 The connection inside, whose loop we turn by hand
``_cleanup``              Frees the loop's descriptors, since we never call the blocking ``close``
``_on_data_available``    Replaced, so that we get the input. Channel 0 is handed back.
``bytes_received``        Counted by us, or the heartbeat check would take the link for dead
``_adapter_emit_data``    Buffers the frames that we have encoded, without waiting
``_terminate_stream``     Drops a connection without waiting for the broker
``_transport``, ``_sock`` To use a plain socket directly, and close a forked child's copy
``_tx_buffers``           Shows that nothing is unwritten, so that a direct write keeps the order
``_consume``              Replaced on a plain socket, to read once in a turn
``_MAX_RECV_BYTES``       Raised, with ``_MAX_CONSUME_BYTES``: small reads slow large messages
``_timer``                Replaced by timers on our clock, which a user's test cannot freeze
========================= ==========================================================================
"""

import contextlib
import math
import ssl
import warnings
from collections.abc import Callable
from typing import Any

import pika
from pika.adapters.select_connection import PollEvents
from pika.exceptions import StreamLostError

from pyamqprpc._base.clock import monotonic

from .tasks import Timer, Timers
from .transport import Wakeup

#: The most that one system call reads.
READ_BYTES = 2**16
#: The most that pika reads from a TLS socket in one turn.
TURN_BYTES = 2**19


def open_blocking(parameters: Any, maker: Any = None) -> Any:
    """A ``BlockingConnection``. pika has ``maker.create_connection`` connect, if there is one."""
    warnings.filterwarnings("ignore", "BlockingConnection is deprecated", module=__name__)
    return pika.BlockingConnection(parameters, _impl_class=maker)


def terminate(connection: Any, why: str) -> None:
    """Drop a ``SelectConnection``. Its ``close`` waits for an answer, and can fail in pika 1.3."""
    connection._terminate_stream(StreamLostError(why))


class LoopTimers:
    """Replaces the timers of pika's loop, which follow a clock that a user's test may freeze."""

    def __init__(self, loop: Any) -> None:
        """The loop must have no timer yet."""
        # The loop sleeps no later than this time, at which a timer of the I/O thread is due.
        self.wake_at = math.inf
        # pika's own timers, such as those of its heartbeats.
        self._timers = Timers()
        loop._timer = self

    # pika's loop calls the methods below.

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(self._timers, callback)
        timer.set_in(delay)
        return timer

    def remove_timeout(self, timer: Timer) -> None:
        timer.cancel()

    def get_remaining_interval(self) -> float:
        return max(0, min(self.wake_at, self._timers.due) - monotonic())

    def process_timeouts(self) -> None:
        now = monotonic()
        while timer := self._timers.take_due(now):
            timer.callback()

    def close(self) -> None:
        self._timers = Timers()


class PikaTransport:
    """The ``Transport`` of a pika connection, whose loop has ``LoopTimers``."""

    def __init__(self, blocking: Any, wakeup: Wakeup) -> None:
        # The `BlockingConnection` only owns the loop and the connection inside it.
        self._blocking = blocking
        # That inner `SelectConnection`, which we drive directly.
        impl = blocking._impl
        self._impl = impl
        # pika's loop, which `poll` turns by hand, and the timers that we gave it.
        self._loop = impl.ioloop
        self._timers: LoopTimers = self._loop._timer
        # pika's reader and writer of the socket, and that socket. Both are `None` if the connection
        # has ended already.
        self._stream = impl._transport
        self._socket: Any = getattr(self._stream, "_sock", None)
        # Whether the socket has no TLS, so that we may read and write it ourselves.
        self._is_plain = self._socket is not None and not isinstance(self._socket, ssl.SSLSocket)
        # pika's own handler of input, which gets the frames of channel 0 back.
        self._pika_receives = impl._on_data_available

        # `Transport` explains the public attributes.
        self.input: list[bytes] = []
        self.reason = "it was closed"
        self.on_blocked: Callable[[str | None], None] = lambda reason: None
        announced = impl.server_properties or {}
        name = announced.get("product", "unknown")
        version = announced.get("version", "")
        self.product = f"{name} {version}".strip()
        self.frame_max: int = impl.params.frame_max
        self.channel_max: int = impl.params.channel_max
        try:
            self._take_over(impl, wakeup)
        except Exception:
            self.dispose()
            raise

    def _take_over(self, impl: Any, wakeup: Wakeup) -> None:
        """Have pika hand us all that it reads, and sleep on our wakeup too."""
        impl._on_data_available = self.input.append
        impl.add_on_close_callback(self._on_close)
        impl.add_on_connection_blocked_callback(lambda _, got: self.on_blocked(got.method.reason))
        impl.add_on_connection_unblocked_callback(lambda *_: self.on_blocked(None))
        self._loop.add_handler(wakeup.fileno(), wakeup.clear, PollEvents.READ)
        if self._stream:
            # Raise pika's limits on a read. Its own, down to 4 KB in older releases, are slow.
            self._stream._MAX_RECV_BYTES = READ_BYTES
            self._stream._MAX_CONSUME_BYTES = TURN_BYTES
        if self._is_plain:
            self._pika_reads = self._stream._consume
            self._stream._consume = self._read

    @property
    def ended(self) -> bool:
        return bool(self._impl.is_closed)

    def poll(self, until: float) -> None:
        self._timers.wake_at = until
        self._loop.poll()
        self._loop.process_timeouts()

    def take_input(self, before: bytes) -> bytes:
        # pika sees few of the frames, and would take the link for dead unless this count changed.
        self._impl.bytes_received += 1
        data = b"".join((before, *self.input))
        self.input.clear()
        return data

    def receive_control(self, frame: bytes) -> None:
        self._pika_receives(frame)

    def write(self, frames: bytes) -> None:
        """pika buffers what the socket does not take."""
        if not self._impl.is_open:
            return
        # With a view, cutting off what the socket has taken copies nothing.
        data = memoryview(frames)
        if self._is_plain and not self._stream._tx_buffers:
            # Write at once, for speed. pika would first ask the poller, at three more system calls.
            try:
                sent = self._socket.send(data)
            except OSError:
                # The socket is full or broken, which pika will find and deal with.
                sent = 0
            data = data[sent:]
        if data:
            self._impl._adapter_emit_data(data)

    def close(self) -> None:
        if self._impl.is_open:
            self._impl.close()

    def abort(self) -> None:
        if not self.ended:
            terminate(self._impl, "aborted")

    def dispose(self) -> None:
        self.abort()
        while not self.ended:
            self.poll(0)
        self._blocking._cleanup()

    def disown(self) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.close()

    def _read(self) -> None:
        """Read once, where pika would read until the socket is empty.

        That saves a system call. And large messages are then handled one by one, so that the
        broker and the peer get on with the first while we are busy with the next.
        """
        try:
            data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        if data:
            self.input.append(data)
        else:
            # The stream has ended. pika closes the connection only if it reads that end itself.
            with contextlib.suppress(BlockingIOError):
                self._pika_reads()

    def _on_close(self, _: object, error: BaseException) -> None:
        self.reason = f"{type(error).__name__}: {error}"
