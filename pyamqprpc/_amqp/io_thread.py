"""The I/O thread, which runs everything that touches the broker."""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from pyamqprpc._base import logs, threads
from pyamqprpc._base.clock import monotonic
from pyamqprpc._base.metrics import Metrics
from pyamqprpc._config.settings import Settings

from .confirms import ConfirmedPublisher
from .connection import Connection
from .dialer import Dialer
from .entities import LINK_LOST, NOTICES, Refused
from .fork_guard import ForkGuard, LeftInChild
from .message import Message, PublishOutcome
from .reconnector import Reconnector
from .tasks import Promise, Task, Timers
from .transport import Wakeup

_log = logs.AMQP

#: How often a thread in ``pace`` looks whether the I/O thread has caught up.
PACE_POLL = 0.001
#: ``pace_burst`` pauses after this many commands, for just long enough to hand over the GIL.
BURST = 100
BURST_PAUSE = 0.00001
# For so many seconds, a set-up waits for the first dial of a lazy bus.
FIRST_DIAL_WAIT = 0.25

T = TypeVar("T")

#: A function and its arguments.
_Command = tuple[Callable[..., object], tuple[Any, ...]]


class IOThread:
    """The one thread of a bus that uses its connection.

    The thread works in turns: it reads frames, runs the commands that other threads have queued
    and the timers that are due, and writes the result. It never blocks and never runs users' code.
    Its ``Reconnector`` goes on taking turns during an outage, so commands and timers are always
    served on time.

    Any thread may read the public attributes. The state belongs to the I/O thread and has no lock.
    """

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        on_crash: Callable[["IOThread"], None],
        *,
        must_connect: bool,
    ) -> None:
        """If the thread dies, it calls ``on_crash`` and then runs the commands that are left."""
        self._settings = settings
        self._metrics = metrics
        self._on_crash = on_crash

        # The open connection, or `None` during an outage.
        self.connection: Connection | None = None
        # The number of connections that have been made.
        self.generation = 0
        # The time at which the latest connection was made.
        self.connected_at = 0.0
        # The functions to call for each new connection. The dict serves as an ordered set.
        self._connect_listeners: dict[Callable[[], None], None] = {}

        # This event is set once the first connection has been made, or has been given up.
        self.started = threading.Event()
        # This flag turns true when the thread is told to stop, or crashes.
        self.stopping = False
        # This flag turns true just before the thread runs its last commands.
        self._ending = False
        # This event is set once the thread has ended.
        self.stopped = threading.Event()
        # The error that the thread died of.
        self.crash: BaseException | None = None

        # The timers that this thread runs.
        self.timers = Timers()
        # The commands for the next turn. Any thread may append to them.
        self._commands: deque[_Command] = deque()
        # The commands that wait until the frames of this turn are written.
        self._after_write: list[_Command] = []
        # The locks that users' threads wait on, and that the end of this turn releases.
        self._to_release: list[threading.Lock] = []
        # For each thread in `wait_for`: the event that wakes it, and the test of whether to do so.
        # Each such thread adds and removes its own entry.
        self._set_up_waits: dict[threading.Event, Callable[[], bool]] = {}
        # The sockets through which other threads end this thread's sleep.
        self._wakeup = Wakeup()
        # Whether a new command must ring the wakeup. This spares a busy thread the system call.
        self._asleep = False

        # The publisher for the default exchange, which routes by the name of a queue.
        self.default_exchange = ConfirmedPublisher(self, "")
        # The publisher behind `send_notice`.
        self._notices = ConfirmedPublisher(self, NOTICES)
        # The publishers that have unsettled messages. The dict serves as an ordered set.
        self._writers: dict[ConfirmedPublisher, None] = {}
        # The time of the last turn with a connection. It is by the wall clock, since the monotonic
        # clock stands still while the machine is suspended.
        self._last_turn_at = 0.0
        # The longest time between two turns that the broker is sure to put up with. An idle thread
        # takes two turns in this time, to send heartbeats.
        self._longest_silence = settings.heartbeat or math.inf
        # The round trip that shows whether the connection has outlived a longer pause.
        self._check_after_freeze: Task | None = None

        # The dialer knows why connecting fails, and has the newest hosts and secrets.
        self.dialer = Dialer(settings, self._wakeup, must_connect=must_connect)
        # The guard's lock is held through each turn, so that a fork falls between two turns.
        self._fork_guard = ForkGuard(self._close_descriptors)

        metrics.connected.add(self, lambda: self.connection is not None)
        metrics.blocked.add(self, lambda: self.blocked)
        metrics.backlog.add(self, self._backlog)
        self.thread = threads.new("io", self._main, does_io=True)
        self.thread.start()

    # For any thread.

    @property
    def inherited(self) -> bool:
        """Whether the thread belongs to the parent of this process."""
        return os.getpid() != self._fork_guard.pid

    @property
    def crash_note(self) -> str:
        """Words to follow "closed" in an error. They are empty unless the thread has died."""
        return f" (the I/O thread died of {self.crash!r})" if self.crash else ""

    @property
    def blocked(self) -> bool:
        """Whether the broker has stopped reading from us, as it does under an alarm."""
        connection = self.connection
        return connection is not None and bool(connection.blocked)

    @property
    def heard_at(self) -> float:
        """When the broker last sent more than a heartbeat; long ago while disconnected."""
        connection = self.connection
        return connection.heard_at if connection else -math.inf

    def why_unsent(self, *troubles: str) -> str:
        """Why nothing is being sent or set up, as a clause for an error.

        ``troubles`` are those of the publishers and supervisors that the work depends on.
        """
        if self.crash:
            return f"the I/O thread died of {self.crash!r}"
        connection = self.connection
        if connection is None:
            return self.dialer.trouble
        return connection.why_unsent(troubles)

    def soon(self, command: Callable[..., object], *args: Any) -> None:
        """Have the I/O thread run a command."""
        self._commands.append((command, args))
        if self._asleep:
            self.wake()

    def enqueue(self, command: Callable[..., object], *args: Any) -> None:
        """Like ``soon``, for a thread that holds a busy lock. Call ``wake`` after releasing it.

        Waking lets other threads run, and they would all pile up behind the lock.
        """
        self._commands.append((command, args))

    def wake(self) -> None:
        """End the thread's sleep, so that it runs the commands that are queued."""
        if self._asleep:
            try:
                self._asleep = False
                self._wakeup.ring()
            except BaseException:
                # Ctrl-C may have come before the ring. With the flag down, nobody else would ring.
                self._wakeup.ring()
                raise

    def pace(self) -> None:
        """In a user's thread that holds no lock, let the I/O thread catch up if it is behind.

        This waits for the processor only, never for the broker.
        """
        while len(self._commands) > self._settings.timings.max_commands:
            # A finalizer can bring the I/O thread here, and that thread cannot wait for itself.
            if threading.current_thread() is self.thread:
                return
            if self.stopped.wait(PACE_POLL):
                return

    def pace_burst(self) -> None:
        """Like ``pace``, for a thread that may queue many messages without waiting for any.

        For speed, it also lets the I/O thread write now and then. The broker can then work on the
        start of a burst while the rest is being made.
        """
        waiting = len(self._commands)
        if waiting and waiting % BURST == 0:
            self.stopped.wait(BURST_PAUSE)
        self.pace()

    def run(self, step: Callable[[Connection], Awaitable[T]]) -> Future[T]:
        """Have the I/O thread run a coroutine on the current connection.

        The future fails with ``Refused`` if there is no connection, if the broker blocks it, or if
        it ends before the step does. A silent broker leaves the future pending until the heartbeat
        ends the connection, so wait with a timeout.
        """
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self.soon(self._start_step, step, future)
        if self._ending:
            # The thread may have run its last commands already.
            self._fail_step(future)
        return future

    @property
    def in_first_dial(self) -> bool:
        """Whether the first attempt to connect has neither succeeded nor failed yet."""
        return not self.started.is_set() and not self.dialer.failed_dials

    def wait_for(self, done: threading.Event, *, through_outage: bool) -> bool:
        """In a user's thread, wait up to ``connect_timeout`` for something to be set up.

        Only the I/O thread may set ``done``, since no other thread's doing so would end the wait.
        """

        def is_over() -> bool:
            in_outage = (self.connection is None or self.blocked) and not self.in_first_dial
            return done.is_set() or self.stopping or (in_outage and not through_outage)

        # Even a lazy bus waits a moment for its first dial, so that the I/O thread is at rest
        # when uWSGI forks. By default it forks without the GIL, and a child hangs if we hold that.
        seconds = self._settings.connect_timeout
        if self.in_first_dial and not through_outage:
            seconds = FIRST_DIAL_WAIT
        over = threading.Event()
        self._set_up_waits[over] = is_over
        try:
            # The I/O thread makes the test after each turn, but it may be asleep or have ended.
            if not is_over():
                over.wait(seconds)
        finally:
            del self._set_up_waits[over]
        return done.is_set()

    def stop(self, abort: bool = False) -> None:
        """Close the connection and end the thread. ``abort`` does not wait for the broker."""
        self.soon(self._stop, abort)

    def _backlog(self) -> int:
        return sum(publisher.backlog for publisher in self._writers.copy())

    # For code that runs on the I/O thread.

    def add_connect_listener(self, listener: Callable[[], None]) -> None:
        """Call the listener each time that a connection has been made, from the next one on."""
        self._connect_listeners[listener] = None

    def remove_connect_listener(self, listener: Callable[[], None]) -> None:
        self._connect_listeners.pop(listener, None)

    def schedule_write(self, publisher: ConfirmedPublisher) -> None:
        """Let the publisher write at the end of each turn, until its backlog is gone."""
        self._writers[publisher] = None

    def after_next_write(self, command: Callable[..., object], *args: Any) -> None:
        """Run a command once the acks and other frames of this turn have been written."""
        self._after_write.append((command, args))

    def release_after_turn(self, lock: threading.Lock) -> None:
        """Wake a waiting thread once this one is about to sleep and let go of the GIL."""
        self._to_release.append(lock)

    def spawn(self, coroutine: Coroutine[Any, None, None]) -> Task:
        """Run a coroutine until it ends or the current connection does."""
        assert self.connection
        return Task(coroutine, self.soon, self.connection.tasks)

    def finish(self, step: Callable[[Connection], Awaitable[None]], done: threading.Event) -> None:
        """Run a step of closing, and set ``done`` whether or not the step succeeds."""

        def on_done(future: Future[None]) -> None:
            done.set()
            error = future.exception()
            if isinstance(error, Refused):
                _log.debug("could not tidy up: %s", error)
            elif error:
                _log.error("a step of the I/O thread failed", exc_info=error)

        self.run(step).add_done_callback(on_done)

    def send_notice(self, key: str, body: bytes) -> Promise[tuple[PublishOutcome, str]]:
        """Send a notice to whoever has bound its key, across reconnects if need be."""
        return self._notices.send(Message(key.encode(), body, mandatory=True, resend=True))

    def _start_step(self, step: Callable[[Connection], Awaitable[T]], future: Future[T]) -> None:
        async def run(connection: Connection) -> None:
            try:
                future.set_result(await step(connection))
            except Exception as error:
                future.set_exception(error)

        if self.connection and not self.blocked:
            task = self.spawn(run(self.connection))
            task.on_cancel = lambda: self._fail_step(future)
        else:
            self._fail_step(future)

    def _fail_step(self, future: Future[Any]) -> None:
        # While the I/O thread is ending, both it and a user's thread may fail the future.
        with contextlib.suppress(InvalidStateError):
            future.set_exception(Refused(LINK_LOST, self.why_unsent()))

    def _stop(self, abort: bool) -> None:
        self.stopping = True
        if self.connection is None:
            return
        if abort:
            self.connection.transport.abort()
        else:
            self.connection.close()

    # For the reconnector.

    def serve(self, connection: Connection) -> None:
        """Make this the current connection, and take turns until it ends."""
        with self._fork_guard.lock:
            if self.generation:
                self._metrics.reconnects.inc()
            self.generation += 1
            self.connected_at = monotonic()
            self._last_turn_at = time.time()
            self.connection = connection
            for listener in self._connect_listeners:
                listener()
        self.started.set()
        if self.stopping:
            connection.close()
        while not connection.transport.ended:
            self.turn()
            connection.transport.poll(self._prepare_to_sleep())
        # The last poll may have read frames just before the end, and those still count.
        self.turn()

    def drop(self, connection: Connection) -> None:
        """Begin an outage, and end the channels and tasks of the connection."""
        with self._fork_guard.lock:
            self.connection = None
            connection.dispose()

    def sleep(self, until: float) -> None:
        """While disconnected, sleep until this time, or until a command or a timer is due."""
        self._wakeup.wait(min(until, self._prepare_to_sleep()))

    def turn(self) -> None:
        """Read, run the commands and timers, and write."""
        guard = self._fork_guard
        if os.getpid() != guard.pid:
            raise LeftInChild
        self._asleep = False
        with guard.lock:
            connection = self.connection
            if connection:
                connection.dispatch(monotonic())
            self._run_commands()
            self.timers.run_due(monotonic())
            if connection and not connection.transport.ended:
                self._write(connection)
            if self._after_write:
                self._commands.extend(self._after_write)
                self._after_write.clear()
            self._release_waiters()

    # The parts of a turn.

    def _run_commands(self) -> None:
        # Commands that are queued meanwhile wait for the next turn, so that each turn ends.
        commands = self._commands
        for _ in range(len(commands)):
            command, args = commands.popleft()
            try:
                command(*args)
            except Exception:
                _log.exception("a step of the I/O thread failed")

    def _write(self, connection: Connection) -> None:
        in_doubt = self._is_in_doubt(connection)
        # Under an alarm one publish would stall our acks and binds too, so messages wait then also.
        if not (in_doubt or connection.blocked or self.stopping):
            now = monotonic()
            for publisher in list(self._writers):
                publisher.write(connection, now)
                if not publisher.backlog:
                    del self._writers[publisher]
        connection.flush()

    def _is_in_doubt(self, connection: Connection) -> bool:
        """Whether the process has been frozen, and the broker has not answered a request since.

        The broker may have hung up meanwhile, without our knowing yet. A message written now would
        have an unknown outcome, while one that waits can go out on the next connection.
        """
        now = time.time()
        if now > self._last_turn_at + self._longest_silence:
            self._check_after_freeze = self.spawn(connection.round_trip())
        self._last_turn_at = now
        return self._check_after_freeze is not None and self._check_after_freeze.active

    def _release_waiters(self) -> None:
        for lock in self._to_release:
            lock.release()
        self._to_release.clear()
        if self._set_up_waits:
            for over, is_over in self._set_up_waits.copy().items():
                if is_over():
                    over.set()

    def _prepare_to_sleep(self) -> float:
        """Ask to be woken by ``soon``, and return when to wake up regardless."""
        self._asleep = True
        return 0 if self._commands else self.timers.due

    # The life of the thread.

    def _main(self) -> None:
        # A green thread goes on in a forked child. There it must leave the parent's state alone.
        try:
            Reconnector(self, self.dialer, self._settings.timings).run()
        except BaseException as error:
            if not self.inherited:
                self._die(error)
        finally:
            if not self.inherited:
                self._end()

    def _die(self, error: BaseException) -> None:
        self.crash = error
        self.stopping = True
        _log.critical("the I/O thread has died, so its bus is closed", exc_info=error)
        try:
            if self.connection:
                self.drop(self.connection)
        finally:
            self._on_crash(self)

    def _end(self) -> None:
        self._ending = True
        try:
            with self._fork_guard.lock:
                self._run_commands()
                self._release_waiters()
                self._metrics.forget(self)
        finally:
            self._fork_guard.remove()
            self._wakeup.close()
            self.started.set()
            self.stopped.set()

    def _close_descriptors(self) -> None:
        """In a forked child, close the copies of the parent's sockets."""
        self._wakeup.close()
        if self.connection:
            self.connection.transport.disown()
