"""The life of a bus: its start in each process, its parts, and its close."""

import contextlib
import functools
import multiprocessing.util
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Literal

from pyamqprpc._amqp.closing import JOIN, Closing
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.parts import Part
from pyamqprpc._base import forks, logs, threads
from pyamqprpc._base.metrics import Metrics
from pyamqprpc._base.metrics import flush as flush_metrics
from pyamqprpc._config import checks
from pyamqprpc._config.settings import Settings
from pyamqprpc._errors import Closed
from pyamqprpc._push.watching.event_queue import EventQueue
from pyamqprpc._rpc.calling.caller import Caller

from . import signals
from .shutdown import Shutdown, StallWatch, close_in_phases

# The timeout for closing a bus that is still open when the process exits.
EXIT_TIMEOUT = 30
# The timeout for closing a part that could not be set up.
FAILED_START_TIMEOUT = 2
# How long a close waits for metrics to be written, and for log handlers.
FLUSH_WAIT = 0.5
# How often `wait` looks for a signal or the end of the bus.
WAIT_POLL = 0.05

# While a bus is draining, its methods may still call and publish, but nothing new is made.
State = Literal["open", "draining", "closed"]


class Started:
    """What a bus has in one process, from its first use there."""

    def __init__(self, io: IOThread, caller: Caller) -> None:
        self.io = io
        # The sender of the requests of all clients.
        self.caller = caller
        # The receiver of the events of all watches, once there has been one.
        self.event_queue: EventQueue | None = None
        # The stall watch tells a thread that waits for a close whether it holds the I/O thread up.
        self.stall_watch = StallWatch(io)


class Lifecycle:
    """The ``Owner`` of a bus's parts.

    Any thread may use it. ``_lock`` guards the start, the change to draining and the adding of
    parts. Each entry checks for a fork first, since a child must not touch what its parent left.
    """

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings = settings
        self.metrics = metrics
        self._state: State = "open"
        # The open parts, as an ordered set.
        self._parts: dict[Part, None] = {}
        self._reset()
        _open_buses.add(self)

    def _reset(self) -> None:
        """Set up the state of one process: at first, and again in a forked child."""
        # The lock is reentrant, since a signal handler or a finalizer may close the bus.
        self._lock = threading.RLock()
        # This is `None` until the bus is first used in this process.
        self._started: Started | None = None
        # The close of the whole bus, once it has begun.
        self._shutdown: Shutdown | None = None
        # Whether `wait` has seen a signal, so that the process is about to end.
        self._signalled = False

    def restart_in_child(self) -> None:
        """Keep only the parts that can start again on a new connection."""
        self._reset()
        for part in list(self._parts):
            if part.restart_in_child:
                part.restart_in_child()
            else:
                del self._parts[part]
        # The thread that was closing the bus does not exist in the child.
        if self._state != "open":
            self._mark_closed()

    @property
    def connected(self) -> bool:
        forks.check()
        return self._started is not None and self._started.io.connection is not None

    def is_closing(self) -> bool:
        """Whether a close of the bus has begun, or has even ended."""
        return self._state != "open"

    def require(self, *states: State) -> None:
        """Raise ``Closed`` unless the bus is in one of these states."""
        forks.check()
        crashed = self._started is not None and self._started.io.crash
        if self._state in states and not crashed:
            return
        text = f"the bus on {self.settings.brokers} is closed"
        if self._started is None:
            raise Closed(text)
        io = self._started.io
        raise Closed(text + io.crash_note) from io.crash

    # Starting

    def start(self, must_connect: bool = False) -> Started:
        """Start the I/O thread of this process, unless it has been started."""
        forks.check()
        if self._started is None:
            with self._lock:
                if self._started is None:
                    self._started = self._start(must_connect)
        elif self._started.io.crash:
            # No state is allowed, so this raises `Closed` with the cause of the crash.
            self.require()
        return self._started

    def _start(self, must_connect: bool) -> Started:
        self.require("open")
        io = IOThread(self.settings, self.metrics, self._on_crash, must_connect=must_connect)
        caller = Caller(io, self.settings, self.metrics)
        self.add(caller.part)
        # Unlike atexit, this also runs when a child of multiprocessing exits.
        self._at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=20)
        return Started(io, caller)

    def io(self) -> IOThread:
        return self.start().io

    def caller(self) -> Caller:
        return self.start().caller

    def event_queue(self) -> EventQueue:
        started = self.start()
        with self._lock:
            if started.event_queue is None:
                started.event_queue = EventQueue(
                    started.io, self.settings, self.metrics, self._holds_requests
                )
        return started.event_queue

    def _holds_requests(self) -> bool:
        return any(part.holds_requests() for part in self._parts.copy())

    # Parts

    @contextlib.contextmanager
    def adding(self) -> Iterator[IOThread]:
        forks.check()
        with self._lock:
            self.require("open")
            yield self.io()

    def add(self, part: Part) -> None:
        self._parts[part] = None

    @contextlib.contextmanager
    def starting(self, part: Part) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close_parts([part], timeout=FAILED_START_TIMEOUT)
            # If the bus was closed meanwhile, that is the true cause of the error.
            if isinstance(error, Exception):
                self.require("open")
            raise

    # Closing

    def wait(self) -> None:
        """Block until the bus is closed or a signal comes."""
        forks.check()
        got_signal = False

        def on_signal() -> None:
            nonlocal got_signal
            got_signal = True
            self._signalled = True

        with signals.catching(on_signal):
            # The kernel may hand a signal to another thread, which would not wake this one. So
            # this thread polls, and Python then runs the handler.
            while self._state != "closed" and not got_signal:
                time.sleep(WAIT_POLL)
        if self._started and self._started.io.crash:
            # No state is allowed, so this raises `Closed` with the cause of the crash.
            self.require()

    def close(self, timeout: float | None, clean: bool, exiting: bool = False) -> None:
        """The first call closes the bus, and later ones wait for that."""
        forks.check()
        seconds = checks.close_timeout(timeout)
        if threads.is_green_hub():
            threads.start_bare(self.close, timeout, clean, exiting)
            return
        with self._lock:
            started = self._started
            is_first = self._state == "open"
            if started is None:
                self._mark_closed()
                return
            if is_first:
                self._state = "draining"
                parts = list(self._parts)
                closing = self._new_closing(started, seconds, clean, exiting or self._signalled)
                steps = functools.partial(self._close_bus, started, parts, closing)
                shutdown = Shutdown(steps, closing, parts, started.stall_watch)
                self._shutdown = shutdown
        if is_first:
            shutdown.run(parts)
        # The close may be waiting for one of our own threads, so those do not wait for it.
        elif self._shutdown and not threads.is_ours():
            self._shutdown.wait(seconds)

    def close_parts(self, parts: Sequence[Part], timeout: float | None, clean: bool = True) -> None:
        forks.check()
        seconds = checks.close_timeout(timeout)
        if threads.is_green_hub():
            threads.start_bare(self.close_parts, parts, timeout, clean)
            return
        started = self._started
        if started is None or self._state == "closed":
            return
        closing = self._new_closing(started, seconds, clean, exiting=False)

        def steps() -> None:
            close_in_phases(parts, closing)
            for part in parts:
                self._parts.pop(part, None)

        Shutdown(steps, closing, list(self._parts), started.stall_watch).run(parts)

    def _new_closing(self, started: Started, timeout: float, clean: bool, exiting: bool) -> Closing:
        return Closing(started.io, self.settings.timings, timeout, clean=clean, exiting=exiting)

    def _close_bus(self, started: Started, parts: list[Part], closing: Closing) -> None:
        io = started.io
        try:
            close_in_phases(parts, closing)
            io.stop()
            closing.wait_for_broker(io.stopped)
        finally:
            io.stop(abort=True)
            if not io.crash:
                io.thread.join(JOIN)
            self._at_exit.cancel()
            self._mark_closed()
        # The bus now counts as closed, though callbacks and log handlers may still be running.
        started.caller.join(closing)
        moment = min(closing.work_time, FLUSH_WAIT)
        # The last records and counts get a little time even if users' code has used up its own.
        moment = max(moment, closing.join_time)
        flush_metrics(moment)
        logs.flush(moment)

    def _close_at_exit(self) -> None:
        self.close(EXIT_TIMEOUT, clean=False, exiting=True)

    def _on_crash(self, io: IOThread) -> None:
        """The dying I/O thread closes the bus, without waiting for anything."""
        with self._lock:
            self._state = "draining"
            started = self._started
            parts = list(self._parts)
        if started:
            closing = self._new_closing(started, timeout=0, clean=False, exiting=False)
            self._close_bus(started, parts, closing)

    def _mark_closed(self) -> None:
        self._state = "closed"
        self._parts = {}
        _open_buses.discard(self)


# The buses that have not been closed. A forked child restarts each of them.
_open_buses: set[Lifecycle] = set()


def _restart_buses_in_child() -> None:
    for lifecycle in _open_buses.copy():
        lifecycle.restart_in_child()


forks.on_first_use(_restart_buses_in_child)
