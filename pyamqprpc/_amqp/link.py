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
from typing import TYPE_CHECKING, Any

import tenacity

from .._errors import ConfigError, Error, Unavailable
from .._metrics import MULTIPROCESS, Metrics
from .._settings import Settings
from .channel import Refused
from .connection import Connection
from .dial import IO_THREAD, DialFailed, dial
from .lane import Lane
from .message import INTERRUPTED, Fate, Message
from .tasks import Alarm, Clock, Promise, Task

if TYPE_CHECKING:
    from .keeper import Keeper

_log = logging.getLogger(__name__)

NOTICES = "amq.direct"  # every broker has it, and nobody can delete it
MAX_BACKOFF = 5.0
MAX_COMMANDS = 2000  # beyond which `pace` slows their producers
STABLE = 1.0  # a connection that ends sooner counts as a failed attempt


def notice_key(*words: str) -> str:
    """Cut to fit; two keys that then collide only cause a needless check."""
    return ".".join(("pyamqprpc", *words)).encode()[:255].decode(errors="ignore")


class Link:
    """One I/O thread and its succession of connections.

    Other threads call the methods from ``pace`` to ``wait_for``, and may read attributes. All
    else belongs to the I/O thread and needs no lock. That thread never blocks and never runs users'
    code, so commands and alarms are served on time whether it is connected, dialling or pausing.
    """

    def __init__(self, settings: Settings, metrics: Metrics, *, must_connect: bool) -> None:
        self.settings = settings
        self.metrics = metrics
        self.clock = Clock()
        self.connection: Connection | None = None
        self.generation = 0  # how many connections there have been
        self.connected_at = 0.0
        self.keepers: dict[Keeper, None] = {}
        self.busy_lanes: dict[Lane, None] = {}
        self.gates: list[threading.Lock] = []  # to be released at the end of this turn
        self.queues = Lane(self, "")  # the default exchange routes by queue name
        self._notices = Lane(self, NOTICES)
        self.started = threading.Event()  # connected once, or given up
        self.stopped = threading.Event()
        self.failure: Error | None = None  # why it gave up
        self.inherited = False  # it belongs to the parent of this process

        self._must_connect = must_connect
        self._give_up_at = time.monotonic() + settings.connect_timeout
        self._addresses = deque(settings.addresses)
        self._stopping = False
        self._trouble = ""  # the last reason logged for being disconnected
        self._commands: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._asleep = False
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._working = threading.Lock()  # held through each turn; fork waits for it
        self._export = Alarm(self.clock, self._export_metrics)
        self.thread = threading.Thread(target=self._run, name=IO_THREAD, daemon=True)

        metrics.connected.add(self, lambda: self.connection is not None)
        metrics.blocked.add(self, lambda: self.blocked)
        metrics.backlog.add(self, lambda: sum(lane.backlog for lane in self.busy_lanes.copy()))
        if MULTIPROCESS:
            self._export.set(0)
        _links.add(self)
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

    def pace(self) -> None:
        """In a user's thread that holds no lock, let the I/O thread catch up if it is behind.

        This waits for the processor only, never for the broker.
        """
        while len(self._commands) > MAX_COMMANDS and not self.stopped.wait(0.001):
            if threading.current_thread() is self.thread:  # from a log handler
                return

    def soon(self, command: Callable[..., object], *args: Any) -> None:
        """Have the I/O thread run a command."""
        self._commands.append((command, args))
        if self._asleep:
            self.wake()

    def enqueue(self, command: Callable[..., object], *args: Any) -> None:
        """The half of ``soon`` for under a busy lock; ``wake`` follows once that is released.

        Waking lets other threads run, and they would all pile up behind the lock.
        """
        self._commands.append((command, args))

    def wake(self) -> None:
        if self._asleep:
            self._asleep = False
            try:  # noqa: SIM105 (this is the hot path)
                self._bell_push.send(b"!")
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

    def spawn(self, coroutine: Coroutine[Any, None, None]) -> Task:
        """Run a coroutine until it ends or the current connection does."""
        assert self.connection
        return Task(coroutine, self.soon, self.connection.tasks)

    def finish(self, step: Callable[[Connection], Awaitable[None]], done: threading.Event) -> None:
        """Take a last step of closing if the broker is there to hear it, and then set ``done``."""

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

    def notify(self, key: str, body: bytes) -> Promise[tuple[Fate, str]]:
        """Send a notice to whoever has bound its key, across reconnects if need be."""
        promise: Promise[tuple[Fate, str]] = Promise()

        def on_fate(fate: Fate, reason: str) -> None:
            if fate in INTERRUPTED:
                self._notices.put(message)
            else:
                promise.resolve((fate, reason))

        message = Message(key.encode(), body, on_fate, mandatory=True)
        self._notices.put(message)
        return promise

    def _run(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=MAX_BACKOFF),
            sleep=self._pause,
        )
        try:
            while not self._stopping:
                retrying(self._attempt)  # after a failure it only pauses, until it is stopped
                self._pause(random.uniform(0, 0.1))
        finally:
            with self._working:
                self._run_commands()
                self._open_gates()
                self.metrics.forget(self)
            _links.discard(self)
            self._bell.close()
            self._bell_push.close()
            self.started.set()
            self.stopped.set()

    def _attempt(self) -> None:
        """Connect, and serve the connection until it ends. Raises if tenacity is to back off."""
        if not self._go_on():
            return
        try:
            blocking, address = dial(self.settings, self._addresses, self._go_on, self._on_trial)
        except Exception as error:
            self._on_dial_failed(error)
            if not self._go_on():
                return
            raise
        connection = Connection(blocking, address, self.clock, self._bell)
        try:
            self._on_connected(connection)
            while not connection.ended:
                self._turn()
                connection.poll(self._doze())
            self._turn()  # what was read just before the end still counts
        except Exception:
            _log.exception("dropping the connection to %s after an internal error", address)
        finally:
            self._on_disconnected(connection)
        if not self._stopping and time.monotonic() < self.connected_at + STABLE:
            raise DialFailed(connection.reason)

    @property
    def _on_trial(self) -> bool:
        """Whether ``connect`` is still waiting to hear of success or failure."""
        return self._must_connect and not self.generation

    def _go_on(self) -> bool:
        self._turn()
        if self._on_trial and time.monotonic() > self._give_up_at:
            brokers, seconds = self.settings.brokers, self.settings.connect_timeout
            why = self._trouble or "no answer"
            self._fail(Unavailable(f"no broker at {brokers} within {seconds:g} s ({why})"))
        return not self._stopping and not self.failure

    def _fail(self, error: Error) -> None:
        self.failure = self.failure or error
        self.started.set()

    def _on_dial_failed(self, error: Exception) -> None:
        hopeless = isinstance(error, DialFailed) and error.hopeless
        if self._on_trial and hopeless:
            self._fail(ConfigError(f"cannot connect to the broker at {error}"))
        elif not self._on_trial and not self._stopping and str(error) != self._trouble:
            # A refusal is news even during an outage, since waiting will not mend it.
            level = logging.WARNING if hopeless or not self._trouble else logging.DEBUG
            _log.log(level, "cannot connect, and will keep trying: %s", error)
        self._trouble = str(error)

    def _on_connected(self, connection: Connection) -> None:
        with self._working:
            if self.generation:
                self.metrics.reconnects.inc()
                _log.warning("reconnected to the broker at %s", connection.address)
            elif self._trouble and not self._on_trial:
                _log.warning("connected to the broker at %s", connection.address)
            self.generation += 1
            self.connected_at = time.monotonic()
            self.connection = connection
            for keeper in self.keepers:
                keeper.restart()
            self.metrics.export()
        self.started.set()
        if self._stopping:
            connection.close()

    def _on_disconnected(self, connection: Connection) -> None:
        with self._working:
            self.connection = None
            connection.dispose()
        self._trouble = connection.reason
        self._addresses.rotate(-1 - self._addresses.index(connection.address))
        if not self._stopping:
            _log.warning(
                "lost the connection to the broker at %s (%s); reconnecting",
                connection.address,
                connection.reason,
            )

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        poller = select.poll()
        poller.register(self._bell, select.POLLIN)
        while (now := time.monotonic()) < until:
            self._go_on()
            if self._stopping:
                return
            timed = self._on_trial and not self.failure
            wake_at = min(until, self._doze(), self._give_up_at if timed else until)
            if poller.poll(max(0, wake_at - now) * 1000):
                self._bell.recv(4096)

    def _doze(self) -> float:
        """Ask to be woken by ``soon``, and return when to wake up regardless."""
        self._asleep = True
        return 0 if self._commands else self.clock.due

    def _turn(self) -> None:
        self._asleep = False
        with self._working:
            connection = self.connection
            if connection:
                connection.dispatch(time.monotonic())
            self._run_commands()
            now = time.monotonic()
            self.clock.ring(now)
            if connection and not connection.ended:
                # One publish under an alarm would stall acks and binds too, so hold them back.
                if not connection.blocked and not self._stopping:
                    for lane in list(self.busy_lanes):
                        lane.write(connection, now)
                        if not lane.backlog:
                            del self.busy_lanes[lane]
                connection.flush()
            self._open_gates()

    def _open_gates(self) -> None:
        for gate in self.gates:
            gate.release()
        self.gates.clear()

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
            self.connection.abort() if abort else self.connection.close()

    def _export_metrics(self) -> None:
        self.metrics.export()
        self._export.set_in(1)

    def _disown(self) -> None:
        self.inherited = True
        self._bell.close()
        self._bell_push.close()
        if self.connection:
            self.connection.disown()


_links: set[Link] = set()  # those whose thread is running
_forking = threading.local()
_inherited: list[Link] = []  # kept for good, so that no finalizer of theirs runs in a child


def _before_fork() -> None:
    """Wait for each I/O thread to finish its turn, so that it holds no lock of a metric."""
    locks = [link._working for link in sorted(_links.copy(), key=id)]
    _forking.held = [lock for lock in locks if lock.acquire(timeout=1)]


def _after_fork_in_parent() -> None:
    for lock in _forking.held:
        lock.release()


def _after_fork_in_child() -> None:
    for link in _links:
        link._disown()
        _inherited.append(link)
    _links.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
