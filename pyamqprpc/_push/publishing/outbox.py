"""The way from users' threads to a publisher's buffer, in this process and in forked children."""

import contextlib
import threading
from collections.abc import Callable

from pyamqprpc._amqp.closing import Closing
from pyamqprpc._amqp.parts import Owner, Part, Phase
from pyamqprpc._base import forks
from pyamqprpc._errors import Closed
from pyamqprpc._push.events import Route

from .buffer import EventBuffer

# A flush waits at least this many seconds, which is long enough for the I/O thread to look.
MIN_FLUSH_WAIT = 0.05

# It starts a server for watchers' fetches, and gives its part to the function that it gets.
ServeFetches = Callable[[Callable[[Part], None]], object]


class Outbox:
    """Hands a publisher's encoded events to the I/O thread, and closes the publisher.

    Each process has a buffer, and so a last will, of its own. A forked child makes its buffer at
    its first use. Until then nobody announces its death.

    Any thread may use it. ``_lock`` guards ``_is_closed`` and ``_buffer``.
    """

    def __init__(self, owner: Owner, route: Route) -> None:
        self._owner = owner
        self._route = route
        # Whether it refuses further events.
        self._is_closed = False
        # What `start` was given, for `resume_answering`.
        self._serve_fetches: ServeFetches | None = None
        self._part = Part(
            phase=Phase.PUBLISHERS, finish_close=self._finish_close, restart_in_child=self._reset
        )
        self._reset()

    def _reset(self) -> None:
        """Set up the state of one process: at first, and again in a forked child."""
        self._lock = threading.RLock()
        self._part.lock = self._lock
        self._buffer: EventBuffer | None = None
        # These close together: the publisher, and the server that answers watchers' fetches.
        self._parts = [self._part]

    def start(self, serve_fetches: ServeFetches | None) -> None:
        """Wait for the last will, unless the broker is out of reach, and then serve fetches."""
        with self._owner.adding():
            self._owner.add(self._part)
        with self._owner.starting(self._part):
            with self._lock:
                buffer = self._open_buffer()
            supervisor = buffer.supervisor
            buffer.io.wait_for(supervisor.started_or_refused, through_outage=False)
            if supervisor.error:
                raise supervisor.error
            self._serve_fetches = serve_fetches
            self.resume_answering()

    def stop_answering(self, timeout: float) -> None:
        """Leave watchers' fetches to other publishers. Events still go out."""
        self._owner.close_parts(self._parts[1:], timeout)
        del self._parts[1:]

    def resume_answering(self) -> None:
        """Serve fetches, which it is not doing. Only the thread that stopped them may call it."""
        if self._serve_fetches and not self._is_closed:
            self._serve_fetches(self._parts.append)

    def put(self, keys: tuple[bytes, ...], body: bytes) -> None:
        """Send an event to these routing keys."""
        forks.check()
        with self._lock:
            buffer = self._open_buffer()
            buffer.io.enqueue(buffer.add, keys, body)
        buffer.io.wake()
        buffer.io.pace_burst()

    def flush(self, timeout: float) -> bool:
        """Wait until all so far is confirmed and the last will is armed, and say if that is so."""
        forks.check()
        done = threading.Event()
        with self._lock:
            buffer = self._open_buffer()
            buffer.io.soon(lambda: buffer.flush(done, waits_for_will=True))
        try:
            return done.wait(max(timeout, MIN_FLUSH_WAIT))
        finally:
            buffer.io.soon(buffer.abandon_flush, done)

    def announce_loss(self) -> None:
        """Have watchers resync, because of changes that no event will report.

        The notice is orderly, so watchers do not take a series of them for a crash loop. A later
        ``flush`` waits for it. Once the publisher is closed, this does nothing.
        """
        forks.check()
        with contextlib.suppress(Closed), self._lock:
            buffer = self._open_buffer()
            buffer.io.soon(lambda: buffer.announce_loss(is_orderly=True))

    def announce_close_if_last(self) -> None:
        """Have even a clean close make watchers resync, unless another publisher is left.

        This is for a relay, whose database goes on changing when nobody publishes it.
        """
        forks.check()
        with self._lock:
            buffer = self._open_buffer()
            buffer.io.soon(buffer.announce_close_if_last)

    @property
    def was_last(self) -> bool:
        """After ``announce_close_if_last``, whether a close has found no other publisher."""
        return self._buffer is not None and self._buffer.was_last

    def close(self, timeout: float | None, clean: bool) -> None:
        forks.check()
        # A forked child that has not published has nothing to flush, and perhaps no connection.
        if self._buffer is None:
            self._refuse_events()
        self._owner.close_parts(self._parts, timeout, clean)

    def _open_buffer(self) -> EventBuffer:
        """This process's buffer, which is made if need be. The caller holds the lock."""
        if self._is_closed:
            note = self._buffer.io.crash_note if self._buffer else ""
            raise Closed(f"the publisher of {self._route.type!r} is closed{note}")
        if self._buffer is None:
            owner = self._owner
            io = owner.io()
            self._buffer = EventBuffer(io, self._route, owner.settings.timings, owner.metrics)
            io.soon(self._buffer.supervisor.start)
        return self._buffer

    def _finish_close(self, closing: Closing) -> None:
        """Flush. Unless that succeeds and the close is clean, tell the watchers to resync."""
        is_first_close = self._refuse_events()
        buffer = self._buffer
        if buffer is None:
            return
        if is_first_close:
            flushed = threading.Event()
            buffer.io.soon(lambda: buffer.flush(flushed, waits_for_will=False))
            delivered = closing.wait_for_delivery(flushed)
            buffer.io.soon(buffer.close, delivered and closing.clean)
        closing.wait_for_broker(buffer.closed)

    def _refuse_events(self) -> bool:
        """Returns whether it took events until now."""
        with self._lock:
            was_open = not self._is_closed
            self._is_closed = True
        return was_open
