"""The threads that run ``on_change``, and what a handler can learn of its own run."""

import inspect
import math
import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from pyamqprpc._amqp.closing import Closing
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._base import logs, threads
from pyamqprpc._base.clock import monotonic
from pyamqprpc._base.metrics import Metrics
from pyamqprpc._errors import Closed, ConfigError, Error, Retry
from pyamqprpc._push.codec import Codec
from pyamqprpc._push.resource import Change
from pyamqprpc._push.yielding_lock import YieldingLock
from pyamqprpc._rpc.request import detached_context

from .rules import WatchRules
from .work import Work

_log = logs.WATCH

# For speed, the I/O thread records the metrics of all the runs of this many seconds at once.
RECORD_EVERY = 0.05


class NoAnswerYet(Retry):
    """A ``use`` has given up waiting. The run is repeated when the answer comes, and not before."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.after = math.inf
        self.args = (reason,)

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(slots=True, eq=False, repr=False)
class RunState:
    """One call of ``on_change``, as the watches see it."""

    # The lock of the bus's watches, which guards the rules, the work and `was_cancelled`.
    lock: YieldingLock
    rules: WatchRules
    work: Work
    change: Change
    began: float
    # The work's attempt when this run began.
    attempt: int
    is_bus_closing: Callable[[], bool]
    # Whether a close explains a `Closed` that the run raises, so that this is not worth logging.
    expects_closed: bool = False
    # Whether the handler has been told that its resource has left.
    was_cancelled: bool = False
    # A copy of the run's context may outlive the run.
    is_over: bool = False


class HandlerRun:
    """One call of ``on_change``, which gets it from :func:`current_run`. Any thread may read it."""

    def __init__(self, state: RunState) -> None:
        self._state = state

    @property
    def attempt(self) -> int:
        """1, plus the runs just before this one that raised for the same data and labels.

        So it starts again when a run returns, and when the resource changes or goes. A
        :class:`Retry` counts, unless ``use`` raised it.
        """
        return self._state.attempt

    @property
    def cancelled(self) -> bool:
        """Whether the resource has left the watch, or has been unsubscribed.

        Once it has been read as true it stays so, even if the resource comes back. The handler may
        then just return. Unless the id is unsubscribed, another run follows.
        """
        run = self._state
        with run.lock:
            if run.change.new and not (run.was_cancelled or run.is_over):
                run.was_cancelled = run.rules.queue.has_left(run.work, monotonic())
            return run.was_cancelled

    @property
    def draining(self) -> bool:
        """Whether the watch or its bus has begun to close.

        A bus first waits for its servers, and further runs may start meanwhile.
        """
        return self._state.rules.is_closed or self._state.is_bus_closing()


_current_run: ContextVar[RunState | None] = ContextVar("pyamqprpc.run", default=None)


def run_under_way() -> RunState | None:
    run = _current_run.get()
    return None if run is None or run.is_over else run


def current_run() -> HandlerRun:
    """The run of this ``on_change``. Raises :class:`Error` outside one."""
    run = run_under_way()
    if run is None:
        raise Error("current_run works only inside on_change")
    return HandlerRun(run)


class ResourceName(NamedTuple):
    """The type and the id of a resource. As text it is ``type/id``."""

    type: str
    id: str

    def __str__(self) -> str:
        return f"{self.type}/{self.id}"


def current_resource() -> ResourceName | None:
    """Inside ``on_change``, the resource that it runs for, as for a log filter. Else ``None``."""
    run = run_under_way()
    return ResourceName(run.rules.type, run.change.id) if run else None


def refuse_if_body_would_not_run(on_change: object) -> None:
    """A call of such a function only makes an object, so each change would count as handled."""
    for function in (on_change, type(on_change).__call__):
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(
                "on_change must not be async def, since it runs on a thread; "
                "call asyncio.run inside a plain function"
            )
        if inspect.isgeneratorfunction(function):
            raise ConfigError("on_change must not yield, since nothing would read its items")


class Workers:
    """Runs the work of one watch's queue, each run in a fresh copy of the creator's context.

    Its own threads run ``_serve``, and the I/O thread records the metrics. ``lock`` is that of the
    bus's watches, and guards the rest. ``progress`` is their condition.
    """

    def __init__(
        self,
        io: IOThread,
        metrics: Metrics,
        rules: WatchRules,
        codec: Codec,
        lock: "threading.RLock",
        progress: threading.Condition,
        on_change: Callable[[Change], object],
        is_bus_closing: Callable[[], bool],
    ) -> None:
        self.threads: list[threading.Thread] = []
        # The latest error other than `Retry`, in words.
        self.last_failure = ""
        self._io = io
        self._metrics = metrics
        self._rules = rules
        self._queue = rules.queue
        self._codec = codec
        self._on_change = on_change
        self._is_bus_closing = is_bus_closing
        self._context = detached_context()
        self._progress = progress
        self._lock = YieldingLock(lock)
        # Idle workers wait on this for work.
        self._has_work = threading.Condition(lock)
        # At most this many of them have yet to be notified. It spares a busy watch that, for speed.
        self._idle = 0
        # `progress` is notified once all work that had arisen by this time is handled.
        self._awaited: float | None = None
        # The runs that are under way, as an ordered set with the oldest first.
        self._runs: dict[RunState, None] = {}
        # For each run that the metrics lack: how long it waited, how long it took, and its error.
        self._unrecorded: deque[tuple[float | None, float, type[BaseException] | None]] = deque()
        # Whether the I/O thread has been asked to record them.
        self._will_record = False
        self._record_timer = Timer(io.timers, self._record)
        # This starts the series at zero.
        io.soon(self._record)

    def start(self, count: int) -> None:
        type = self._rules.type
        self._metrics.unreported.add(self, self._queue.__len__, type)
        self._metrics.oldest_unhandled.add(self, self._age_of_oldest_work, type)
        self._metrics.longest_run.add(self, self._age_of_oldest_run, type)
        for number in range(count):
            thread = threads.new(f"watch-{type}-{number}", self._serve)
            self.threads.append(thread)
            thread.start()

    def stop(self) -> None:
        """Let the threads end, now that the rules are closed. The caller holds the lock."""
        self._has_work.notify_all()
        self._io.soon(self._metrics.forget, self)

    def finish_close(self, closing: Closing) -> None:
        """Wait for the runs under way, unless it is one of them that closes."""
        is_closed_by_a_run = closing.requester in self.threads
        if not is_closed_by_a_run:
            closing.join_workers(self.threads)
        with self._lock:
            ids = [run.work.id for run in self._runs]
        # Like an RPC method, a run may now be between a commit and its publish.
        if len(ids) > int(is_closed_by_a_run):
            closing.clean = False
        if ids and not is_closed_by_a_run:
            _log.warning(
                "%s: closed while on_change was still running for %s",
                self._rules.type,
                ", ".join(f"{id!r:.80}" for id in ids),
            )

    def wake(self) -> None:
        """Work has been added or dropped. The caller holds the lock."""
        if self._idle:
            self._idle -= 1
            self._has_work.notify()
        self._notify_if_handled()

    def is_handled(self, time: float) -> bool:
        """Whether the work up to this time is handled. If not, ``progress`` will say when."""
        if self._queue.all_handled(time):
            return True
        if self._awaited is None or time < self._awaited:
            self._awaited = time
        return False

    def _notify_if_handled(self) -> None:
        if self._awaited is not None and self._queue.all_handled(self._awaited):
            self._awaited = None
            self._progress.notify_all()

    # The workers' threads

    def _serve(self) -> None:
        while run := self._next_run():
            # Green threads live on in a forked child, and must not work there.
            if self._io.inherited:
                return
            error_class, retry_after = self._context.copy().run(self._call_handler, run)
            self._end_run(run, error_class, retry_after)
            # An idle thread must not keep a large resource alive.
            del run

    def _next_run(self) -> RunState | None:
        queue = self._queue
        with self._lock:
            while not self._rules.is_closed:
                now = monotonic()
                work = self._rules.take(now)
                self._notify_if_handled()
                if work:
                    # Another worker takes over the rest of the work, or the wait for it.
                    if self._idle and (queue.has_ready or queue.due < math.inf):
                        self.wake()
                    return self._begin_run(work, now)
                self._idle += 1
                self._has_work.wait(None if queue.due == math.inf else queue.due - now)
        return None

    def _begin_run(self, work: Work, now: float) -> RunState:
        old = self._codec.to_resource(work.id, work.old) if work.old else None
        new = self._codec.to_resource(work.id, work.new) if work.new else None
        change = Change(work.id, old, new)
        run = RunState(
            self._lock, self._rules, work, change, now, work.attempt, self._is_bus_closing
        )
        self._runs[run] = None
        return run

    def _call_handler(self, run: RunState) -> tuple[type[BaseException] | None, float | None]:
        """Returns the class of any error that the handler raised, and the delay of a ``Retry``."""
        _current_run.set(run)
        try:
            result = self._on_change(run.change)
            # A lambda or a decorator can hide an `async def` from the check in `Bus.watch`.
            if result is not None and inspect.iscoroutine(result):
                result.close()
                raise ConfigError("on_change returned a coroutine, which nothing awaits")
        except Retry as retry:
            return Retry, retry.after
        except BaseException as error:
            if isinstance(error, Closed) and (run.expects_closed or self._rules.is_closed):
                return Retry, None
            type_name = self._rules.type
            _log.exception(
                "%s: on_change raised for %r, and will be retried", type_name, run.work.id
            )
            self.last_failure = f"{type(error).__name__}: {error}"
            return type(error), None
        return None, None

    def _end_run(
        self, run: RunState, error_class: type[BaseException] | None, retry_after: float | None
    ) -> None:
        work = run.work
        now = monotonic()
        # A repeated run has waited because of its own failure, not because of the queue.
        waited = None if work.raised else run.began - work.since
        self._unrecorded.append((waited, now - run.began, error_class))
        with self._lock:
            run.is_over = True
            del self._runs[run]
            if error_class:
                self._rules.failed(work, now, retry_after)
            else:
                self._rules.succeeded(work, now)
        if not self._will_record:
            self._will_record = True
            self._io.soon(self._record_timer.set_in, RECORD_EVERY)

    # Metrics

    def _record(self) -> None:
        self._will_record = False
        type = self._rules.type
        waits = self._metrics.handler_wait.labels(type)
        durations = self._metrics.handler_runs.labels(type)
        retries = self._metrics.handler_retries.labels(type)
        errors = self._metrics.handler_errors.labels(type)
        for _ in range(len(self._unrecorded)):
            waited, took, error_class = self._unrecorded.popleft()
            if waited is not None:
                waits.observe(waited)
            durations.observe(took)
            if error_class is Retry:
                retries.inc()
            elif error_class:
                errors.inc()

    def _age_of_oldest_work(self) -> float:
        with self._lock:
            oldest = self._queue.oldest
            return monotonic() - oldest.since if oldest else 0

    def _age_of_oldest_run(self) -> float:
        with self._lock:
            oldest = next(iter(self._runs), None)
            return monotonic() - oldest.began if oldest else 0
