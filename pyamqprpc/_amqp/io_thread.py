"""The I/O thread: it connects, reconnects, and runs everything that touches the broker."""

import logging
import math
import os
import random
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import tenacity

from pyamqprpc import _threads
from pyamqprpc._errors import ConfigError, Error, Unavailable
from pyamqprpc._metrics import MULTIPROCESS, Metrics
from pyamqprpc._settings import Settings

from .confirms import ConfirmedPublisher
from .connection import Connection
from .dial import DialFailed, dial
from .entities import NOTICES, Refused
from .message import INTERRUPTED, Message, PublishOutcome
from .tasks import Clock, Promise, Task, Timer

_log = logging.getLogger(__name__)


class IOThread:
    """One I/O thread and its succession of connections.

    The thread works in turns: it reads frames, runs the commands that other threads have queued
    and the timers that are due, and writes the result. It never blocks and never runs users' code,
    so commands and timers are served on time whether it is connected, dialling or pausing.

    Any thread may read the public attributes. The state belongs to the I/O thread and has no lock.
    """

    def __init__(self, settings: Settings, metrics: Metrics, *, must_connect: bool) -> None:
        self.settings = settings
        self.timings = settings.timings
        self.metrics = metrics
        self.clock = Clock()
        self.connection: Connection | None = None
        self.generation = 0  # how many connections there have been
        self.connected_at = 0.0
        self._connect_listeners: dict[Callable[[], None], None] = {}
        self._writers: dict[ConfirmedPublisher, None] = {}  # those with unsettled messages
        self._to_release: list[threading.Lock] = []  # at the end of this turn
        self.default_exchange = ConfirmedPublisher(self, "")  # it routes by queue name
        self._notices = ConfirmedPublisher(self, NOTICES)
        self.started = threading.Event()  # connected once, or given up
        self.stopped = threading.Event()
        self.failure: Error | None = None  # why it gave up
        self.inherited = False  # it belongs to the parent of this process

        self._must_connect = must_connect
        self._give_up_at = time.monotonic() + settings.connect_timeout
        self._addresses = deque(settings.addresses)
        self._stopping = False
        self._last_error = ""  # the last reason logged for being disconnected
        self._commands: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._asleep = False
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._turn_lock = threading.Lock()  # held through each turn; fork waits for it
        self._export = Timer(self.clock, self._export_metrics)
        self.thread = _threads.new("io", self._run)

        metrics.connected.add(self, lambda: self.connection is not None)
        metrics.blocked.add(self, lambda: self.blocked)
        metrics.backlog.add(
            self, lambda: sum(publisher.backlog for publisher in self._writers.copy())
        )
        if MULTIPROCESS:
            self._export.set(0)
        _running.add(self)
        self.thread.start()

    @property
    def blocked(self) -> bool:
        connection = self.connection
        return connection is not None and connection.blocked

    @property
    def heard_at(self) -> float:
        """When the broker last sent more than a heartbeat; long ago while disconnected."""
        connection = self.connection
        return connection.heard_at if connection else -math.inf

    # For any thread.

    def pace(self) -> None:
        """In a user's thread that holds no lock, let the I/O thread catch up if it is behind.

        This waits for the processor only, never for the broker.
        """
        while len(self._commands) > self.timings.max_commands and not self.stopped.wait(0.001):
            if threading.current_thread() is self.thread:  # from a log handler
                return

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
        if self._asleep:
            self._asleep = False
            try:  # noqa: SIM105 (this is the hot path)
                self._wakeup_writer.send(b"!")
            except OSError:
                pass  # it has stopped

    def stop(self, abort: bool = False) -> None:
        self.soon(self._stop, abort)

    def wait_for(self, done: threading.Event, *, through_outage: bool) -> bool:
        """In a user's thread, wait up to ``connect_timeout`` for something to be set up."""
        deadline = time.monotonic() + self.settings.connect_timeout
        while not done.wait(0.02):
            outage = self.connection is None or self.blocked
            if time.monotonic() > deadline or self._stopping or (outage and not through_outage):
                return False
        return True

    # For code that runs on the I/O thread.

    def add_connect_listener(self, listener: Callable[[], None]) -> None:
        """Call it each time that a connection has been made, from the next one on."""
        self._connect_listeners[listener] = None

    def remove_connect_listener(self, listener: Callable[[], None]) -> None:
        self._connect_listeners.pop(listener, None)

    def schedule_write(self, publisher: ConfirmedPublisher) -> None:
        """Let the publisher write at the end of each turn, until its backlog is gone."""
        self._writers[publisher] = None

    def release_after_turn(self, lock: threading.Lock) -> None:
        """Wake a waiting thread once this one is about to sleep and let go of the GIL."""
        self._to_release.append(lock)

    def spawn(self, coroutine: Coroutine[Any, None, None]) -> Task:
        """Run a coroutine until it ends or the current connection does."""
        assert self.connection
        return Task(coroutine, self.soon, self.connection.tasks)

    def finish(self, step: Callable[[Connection], Awaitable[None]], done: threading.Event) -> None:
        """Run a step of closing, unless we are disconnected or blocked, and then set ``done``."""

        async def run(connection: Connection) -> None:
            try:
                await step(connection)
            except Refused as refusal:
                _log.debug("could not tidy up: %s", refusal)
            finally:
                done.set()

        if self.connection and not self.connection.blocked:
            self.spawn(run(self.connection))
        else:
            done.set()

    def send_notice(self, key: str, body: bytes) -> Promise[tuple[PublishOutcome, str]]:
        """Send a notice to whoever has bound its key, across reconnects if need be."""
        promise: Promise[tuple[PublishOutcome, str]] = Promise()

        def on_outcome(outcome: PublishOutcome, reason: str) -> None:
            if outcome in INTERRUPTED:
                self._notices.put(message)
            else:
                promise.resolve((outcome, reason))

        message = Message(key.encode(), body, on_outcome, mandatory=True)
        self._notices.put(message)
        return promise

    # The thread itself.

    def _run(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(),
            wait=tenacity.wait_random_exponential(
                multiplier=0.1, max=self.timings.max_reconnect_backoff
            ),
            sleep=self._pause,
        )
        try:
            while not self._stopping:
                retrying(self._attempt)  # once `connect` has failed, this only pauses until `stop`
                self._pause(random.uniform(0, 0.1))
        finally:
            with self._turn_lock:
                self._run_commands()
                self._release_waiters()
                self.metrics.forget(self)
            _running.discard(self)
            self._wakeup.close()
            self._wakeup_writer.close()
            self.started.set()
            self.stopped.set()

    def _attempt(self) -> None:
        """Connect, and serve the connection until it ends. Raises if tenacity is to back off."""
        if not self._keep_going():
            return
        try:
            blocking, address = dial(
                self.settings, self._addresses, self._keep_going, self._first_connect
            )
        except Exception as error:
            self._on_dial_failed(error)
            if not self._keep_going():
                return
            raise
        connection = Connection(blocking, address, self.clock, self._wakeup)
        try:
            self._on_connected(connection)
            while not connection.transport.ended:
                self._turn()
                connection.transport.poll(self._prepare_to_sleep())
            self._turn()  # what was read just before the end still counts
        except Exception:
            _log.exception("dropping the connection to %s after an internal error", address)
        finally:
            self._on_disconnected(connection)
        if (
            not self._stopping
            and time.monotonic() < self.connected_at + self.timings.stable_connection
        ):
            raise DialFailed(connection.transport.reason)

    @property
    def _first_connect(self) -> bool:
        """Whether ``connect`` is still waiting to hear of success or failure."""
        return self._must_connect and not self.generation

    def _keep_going(self) -> bool:
        """Take a turn while disconnected, and return whether to go on trying to connect."""
        self._turn()
        if self._first_connect and time.monotonic() > self._give_up_at:
            brokers, seconds = self.settings.brokers, self.settings.connect_timeout
            why = self._last_error or "no answer"
            self._fail(Unavailable(f"no broker at {brokers} within {seconds:g} s ({why})"))
        return not self._stopping and not self.failure

    def _fail(self, error: Error) -> None:
        self.failure = self.failure or error
        self.started.set()

    def _on_dial_failed(self, error: Exception) -> None:
        refused = isinstance(error, DialFailed) and error.refused
        if self._first_connect and refused:
            self._fail(ConfigError(f"cannot connect to the broker at {error}"))
        elif not self._first_connect and not self._stopping and str(error) != self._last_error:
            # Log a refusal even during an outage, since waiting will not mend it.
            level = logging.WARNING if refused or not self._last_error else logging.DEBUG
            _log.log(level, "cannot connect, and will keep trying: %s", error)
        self._last_error = str(error)

    def _on_connected(self, connection: Connection) -> None:
        with self._turn_lock:
            if self.generation:
                self.metrics.reconnects.inc()
                _log.warning("reconnected to the broker at %s", connection.address)
            elif self._last_error and not self._first_connect:
                _log.warning("connected to the broker at %s", connection.address)
            self.generation += 1
            self.connected_at = time.monotonic()
            self.connection = connection
            for listener in self._connect_listeners:
                listener()
            self.metrics.export()
        self.started.set()
        if self._stopping:
            connection.close()

    def _on_disconnected(self, connection: Connection) -> None:
        with self._turn_lock:
            self.connection = None
            connection.dispose()
        self._last_error = connection.transport.reason
        self._addresses.rotate(-1 - self._addresses.index(connection.address))
        if not self._stopping:
            _log.warning(
                "lost the connection to the broker at %s (%s); reconnecting",
                connection.address,
                connection.transport.reason,
            )

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        while (now := time.monotonic()) < until:
            self._keep_going()
            if self._stopping:
                return
            timed = self._first_connect and not self.failure
            wake_at = min(until, self._prepare_to_sleep(), self._give_up_at if timed else until)
            if poller.poll(max(0, wake_at - now) * 1000):
                self._wakeup.recv(4096)

    def _prepare_to_sleep(self) -> float:
        """Ask to be woken by ``soon``, and return when to wake up regardless."""
        self._asleep = True
        return 0 if self._commands else self.clock.due

    def _turn(self) -> None:
        self._asleep = False
        with self._turn_lock:
            connection = self.connection
            if connection:
                connection.dispatch(time.monotonic())
            self._run_commands()
            now = time.monotonic()
            self.clock.run_due(now)
            if connection and not connection.transport.ended:
                # One publish under an alarm would stall acks and binds too, so hold them back.
                if not connection.blocked and not self._stopping:
                    for publisher in list(self._writers):
                        publisher.write(connection, now)
                        if not publisher.backlog:
                            del self._writers[publisher]
                connection.flush()
            self._release_waiters()

    def _release_waiters(self) -> None:
        for lock in self._to_release:
            lock.release()
        self._to_release.clear()

    def _run_commands(self) -> None:
        commands = self._commands
        for _ in range(len(commands)):
            command, args = commands.popleft()
            try:
                command(*args)
            except Exception:
                _log.exception("a step of the I/O thread failed")

    def _stop(self, abort: bool) -> None:
        self._stopping = True
        if self.connection:
            self.connection.transport.abort() if abort else self.connection.close()

    def _export_metrics(self) -> None:
        self.metrics.export()
        self._export.set_in(1)

    def _disown(self) -> None:
        self.inherited = True
        self._wakeup.close()
        self._wakeup_writer.close()
        if self.connection:
            self.connection.transport.disown()


_running: set[IOThread] = set()  # those whose thread is running
_forking = threading.local()
_inherited: list[IOThread] = []  # kept for good, so that no finalizer of theirs runs in a child


def _before_fork() -> None:
    """Wait for each I/O thread to finish its turn, so that it holds no lock of a metric."""
    locks = [io._turn_lock for io in sorted(_running.copy(), key=id)]
    _forking.held = [lock for lock in locks if lock.acquire(timeout=1)]


def _after_fork_in_parent() -> None:
    for lock in _forking.held:
        lock.release()


def _after_fork_in_child() -> None:
    for io in _running:
        io._disown()
        _inherited.append(io)
    _running.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
