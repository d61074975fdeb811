"""Driving a cache: its fetches, resyncs and audits."""

import math
import random
import threading
import time
from collections.abc import Callable, Mapping

from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._base import logs
from pyamqprpc._base.clock import monotonic
from pyamqprpc._base.metrics import RESYNC_REASONS, Metrics
from pyamqprpc._base.pool import Pool
from pyamqprpc._config.timings import Timings
from pyamqprpc._errors import ConfigError, Error, RemoteError
from pyamqprpc._push.events import Event, Route
from pyamqprpc._push.labels import Target
from pyamqprpc._push.resource import Answer

from .reader import Reader, UpdateValidator
from .rules import WatchRules
from .schedule import DOUBT_GRACE, NoticePacer, Query

_log = logs.WATCH

MAX_FETCH_TIMEOUT = 240.0
# One thread fetches, and the rest stand in for those that hang.
FETCH_THREADS = 8
# The pause between two steps of a walk, in which the I/O thread reads and writes its socket.
WALK_PAUSE = 0.001


class Syncer:
    """Carries out what a watch's cache wants: it runs the queries, and feeds in events and answers.

    A pass is one resync or audit, from its start until every id has been checked. A walk is a job
    of the cache that visits every id, in steps.

    The I/O thread runs all of this but ``_fetch``, which the pool's threads run. ``lock`` is that
    of the bus's watches, and guards the cache. Each fetch notifies ``progress``, their condition.
    """

    def __init__(
        self,
        io: IOThread,
        timings: Timings,
        metrics: Metrics,
        route: Route,
        rules: WatchRules,
        lock: "threading.RLock",
        progress: threading.Condition,
        reader: Reader,
        audit: float | None,
    ) -> None:
        self.route = route
        self.pool = Pool(f"fetch-{route.type}", FETCH_THREADS)
        # This event is set once the watch can bind, or has been refused for good.
        self.started_or_refused = threading.Event()
        # Why the broker refuses the watch, while it does.
        self.refusal: ConfigError | None = None
        # Why fetches are failing, while they are.
        self.last_failure = ""
        # Since when no event can reach the watch, while that is so.
        self.down_since: float | None = monotonic()
        self._io = io
        self._timings = timings
        self._metrics = metrics
        self._rules = rules
        self._cache = rules.cache
        self._lock = lock
        self._progress = progress
        self._reader = reader
        # With a model, the validator checks each update before the cache takes it.
        self._validator = None
        if reader.codec.converter:
            self._validator = UpdateValidator(
                io, self.pool, reader, self._take_event, self.wake_waiters
            )
        # The seconds between audits, if there are any.
        self._audit_every = audit
        # `start` replaces these three callbacks. The first two have the type's bindings bind and
        # unbind, and the third says from when the event queue counts as holding events back.
        self._wake: Callable[[], None] = lambda: None
        self._drop: Callable[[list[Target]], None] = lambda targets: None
        self._queue_stale_at: Callable[[], float] = lambda: math.inf
        self._pacer = NoticePacer()
        self._stopped = False
        # Whether the watch has ever been able to bind, so that it has had something to lose.
        self._was_up = False
        # How long a query may take. It is longer after a query that ran out of time.
        self._timeout = timings.fetch_timeout
        # When the latest query began.
        self._asked_at = 0.0
        # When the resync or audit that is under way began.
        self._pass_began: float | None = None
        # The Unix time at which the last resync or audit ended.
        self._verified_at = time.time()
        self._advance_timer = Timer(io.timers, self.advance)
        self._walk_timer = Timer(io.timers, self._continue_walk)
        self._timeout_timer = Timer(io.timers, self._on_timeout)
        self._audit_timer = Timer(io.timers, self._audit)
        self._repair_timer = Timer(io.timers, self._count_repairs)

    def start(
        self,
        wake: Callable[[], None],
        drop: Callable[[list[Target]], None],
        queue_stale_at: Callable[[], float],
    ) -> None:
        """``wake`` asks the type's bindings to bind what is unbound, and ``drop`` to unbind."""
        self._wake = wake
        self._drop = drop
        self._queue_stale_at = queue_stale_at
        self._start_metrics()
        self._schedule_audit()

    def _start_metrics(self) -> None:
        """Each series starts at 0, since Prometheus's ``increase`` misses one that is born at 1."""
        metrics = self._metrics
        type = self.route.type
        for reason in RESYNC_REASONS:
            metrics.resyncs.labels(type, reason)
        metrics.resync_duration.labels(type)
        metrics.repairs.labels(type)
        metrics.fetch_failures.labels(type)
        metrics.contradictions.labels(type)
        metrics.subscriptions.add(self, lambda: len(self._cache.store.entries), type)
        metrics.stale.add(self, self.stale_for, type)
        if self._audit_every:
            metrics.verified.add(self, lambda: self._verified_at, type)

    def stop(self) -> list[Target]:
        """Returns the bindings that the watch leaves behind."""
        self._stopped = True
        for timer in (
            self._advance_timer,
            self._walk_timer,
            self._timeout_timer,
            self._audit_timer,
            self._repair_timer,
        ):
            timer.cancel()
            # A cancelled timer is kept until its time. It must not keep the cache alive.
            timer.callback = lambda: None
        if self._validator:
            self._validator.stop()
        self.pool.stop()
        self._metrics.forget(self)
        with self._lock:
            return self._cache.bindings() + self._cache.take_dropped()

    # What other threads ask

    def stale_for(self) -> float:
        """For how many seconds the cache has been out of sync, or 0."""
        # This looks in the order in which trouble is handed on, so none slips between two looks.
        since = self._queue_stale_at()
        if self._validator:
            since = min(since, self._validator.busy_since + DOUBT_GRACE)
        with self._lock:
            since = min(since, self._cache.stale_since(), self.down_since or math.inf)
        return max(0, monotonic() - since)

    def why_no_answer(self) -> str:
        if self.down_since:
            return "the broker is out of reach"
        return self.last_failure or "the fetch is still under way"

    def wake_waiters(self) -> None:
        with self._lock:
            self._progress.notify_all()

    # What the type's bindings ask and tell

    def bindings(self) -> list[Target]:
        with self._lock:
            return self._cache.bindings()

    def needs_binding(self, target: Target) -> bool:
        with self._lock:
            return self._cache.needs_binding(target)

    def take_unbound(self) -> list[Target]:
        with self._lock:
            return self._cache.schedule.take_unbound()

    def on_bound(self) -> None:
        with self._lock:
            self._cache.schedule.bound(monotonic())
        self.advance()

    def on_up(self, cause: str | None) -> None:
        if self._was_up and cause:
            self.resync_begun(cause, monotonic() + self._jitter())
        self._was_up = True
        with self._lock:
            self.refusal = None
            self.down_since = None
            self._progress.notify_all()
        self.started_or_refused.set()

    def on_down(self) -> None:
        with self._lock:
            self.down_since = monotonic()
            self._cache.resync(self.down_since, rebind=True)
            self._progress.notify_all()
        self._schedule_walk()

    def on_refusal(self, error: ConfigError) -> None:
        with self._lock:
            self.refusal = error
            self._progress.notify_all()
        self.started_or_refused.set()

    def on_event(self, event: Event) -> None:
        # An update of an id that the cache lacks only causes a fetch, so it needs no check.
        if self._validator and event.value and self._cache.store.value(event.id):
            self._validator.add(event)
        else:
            self._take_event(event)

    def _take_event(self, event: Event) -> None:
        if self._stopped:
            return
        with self._lock:
            is_current = self._cache.event(event.id, event.value, event.labels, monotonic())
        if not is_current:
            self._metrics.discarded["old_revision"].inc()
        # The timer makes it advance once, after all the events that have been read.
        self._advance_timer.set(0)

    # Resyncs and audits

    def on_resync_notice(self, is_orderly: bool) -> None:
        now = monotonic()
        step = self._timings.resync_jitter
        start_at = self._pacer.start_at(now, step, self._jitter(), is_orderly)
        _log.info(
            "%s: a publisher says that events may be missing, so a resync starts within %.1f s",
            self.route.type,
            start_at - now,
        )
        with self._lock:
            self._cache.resync(now, rebind=False)
        self.resync_begun("publisher_lost", start_at)

    def resync_begun(self, reason: str, start_at: float | None) -> None:
        """Count a resync or an audit that the cache has taken up, and set when it starts.

        An audit gives no time, since its timer has a jitter of its own.
        """
        if self._stopped:
            return
        now = monotonic()
        self._metrics.resyncs.labels(self.route.type, reason).inc()
        self._pass_began = self._pass_began or now
        if start_at is not None:
            with self._lock:
                self._cache.schedule.delay_resync(start_at, now)
        self.advance()

    def _jitter(self) -> float:
        return random.uniform(0, self._timings.resync_jitter)

    def _end_pass(self, now: float) -> None:
        assert self._pass_began
        self._metrics.resync_duration.labels(self.route.type).observe(now - self._pass_began)
        self._pass_began = None
        self._verified_at = time.time()

    def _schedule_audit(self) -> None:
        if self._audit_every:
            self._audit_timer.set_in(self._audit_every * random.uniform(0.75, 1))

    def _audit(self) -> None:
        self._schedule_audit()
        if not self.down_since:
            with self._lock:
                self._cache.audit()
            self.resync_begun("audit", start_at=None)

    def _count_repairs(self) -> None:
        with self._lock:
            count = len(self._cache.repaired)
            self._cache.repaired.clear()
        if count:
            _log.warning("%s: an audit repaired %d entries", self.route.type, count)
            self._metrics.repairs.labels(self.route.type).inc(count)
            # Lost bindings would explain the wrong entries, so the resync binds again.
            with self._lock:
                self._cache.resync(monotonic(), rebind=True)
            self.resync_begun("audit", start_at=None)

    def _schedule_walk(self) -> None:
        if self._cache.walks:
            self._walk_timer.set_in(WALK_PAUSE)

    def _continue_walk(self) -> None:
        with self._lock:
            if self._cache.walks:
                self._cache.continue_walk()
            self._report_progress(monotonic())

    # Queries

    def advance(self) -> None:
        """Act on what the cache wants: bind, unbind, start the next query, and report."""
        if self._stopped:
            return
        cache = self._cache
        schedule = cache.schedule
        now = monotonic()
        with self._lock:
            query = schedule.next_query(now)
            dropped = cache.take_dropped()
            contradictions = cache.contradictions.take(now)
            self._advance_timer.set(min(schedule.due(now), cache.contradictions.due))
            is_verified = not (schedule.unverified or cache.walks or self.down_since)
            # Repairs are counted only in a moment, since an event may yet explain them.
            if cache.repaired and not cache.walks and schedule.only_failures_remain:
                self._repair_timer.set_in(self._timings.second_fetch_after)
        self._schedule_walk()
        if dropped:
            self._drop(dropped)
        if schedule.has_unbound:
            self._wake()
        if contradictions:
            self._log_contradictions(contradictions)
        if self._pass_began and is_verified:
            self._end_pass(now)
        if query:
            self._start_query(query, now)

    def _start_query(self, query: Query, now: float) -> None:
        if self.pool.unfinished >= FETCH_THREADS:
            self._on_failure(query, TimeoutError(f"{FETCH_THREADS} fetches have not returned"))
            return
        self._asked_at = now
        self._timeout_timer.set(now + self._timeout)
        self.pool.submit(self._fetch, query)

    def _fetch(self, query: Query) -> None:
        try:
            answer = self._reader.ask(query, self._cache.store.value)
        except BaseException as error:
            self._io.soon(self._on_failure, query, error)
        else:
            self._io.soon(self._on_answer, query, answer)

    def _on_timeout(self) -> None:
        # The pages of a long listing, or the parts of a resource, may still be coming.
        until = self._reader.remote.answered_at + self._timeout
        if until > monotonic():
            self._timeout_timer.set(until)
            return
        error = TimeoutError(f"no answer within {self._timeout:g} s")
        self._timeout = min(2 * self._timeout, MAX_FETCH_TIMEOUT)
        assert self._cache.schedule.query
        self._on_failure(self._cache.schedule.query, error)

    def _is_awaited(self, query: Query) -> bool:
        """It is not if it has timed out. Later answers may then have come in."""
        return query is self._cache.schedule.query and not self._stopped

    def _on_answer(self, query: Query, answer: Answer | list[str]) -> None:
        if not self._is_awaited(query):
            return
        now = monotonic()
        self._timeout_timer.cancel()
        if now < self._asked_at + self._timings.fetch_timeout / 2:
            self._timeout = self._timings.fetch_timeout
        with self._lock:
            if isinstance(answer, Answer):
                self._cache.fetched(answer, now)
                self._log_misfits(answer.misfits)
            else:
                self._cache.listed(answer, now)
            if not self._cache.schedule.misfits:
                self.last_failure = ""
            self._report_progress(now)

    def _on_failure(self, query: Query, error: BaseException) -> None:
        if not self._is_awaited(query):
            return
        now = monotonic()
        self._timeout_timer.cancel()
        self._log_failure(query, error)
        # The source's own error comes as a `RemoteError`, or as it is from a watch's `fetch=`.
        raised = isinstance(error, RemoteError) or not isinstance(error, (Error, TimeoutError))
        with self._lock:
            self._cache.schedule.failed(now, raised=raised)
            self._report_progress(now)

    def _report_progress(self, now: float) -> None:
        """The caller holds the lock, so the metrics agree with what the waiters will see."""
        self._rules.on_answer(now)
        self.advance()
        self._progress.notify_all()

    # Logging

    def _log_failure(self, query: Query, error: BaseException) -> None:
        self.last_failure = f"{type(error).__name__}: {error}"
        self._metrics.fetch_failures.labels(self.route.type).inc()
        what = f"fetching {query.ids[:3]}"
        if query.selector:
            what = f"listing the ids of {query.selector.arguments or 'the whole type'}"
        _log.warning(
            "%s: %s failed, and will be retried: %s",
            self.route.type,
            what,
            self.last_failure,
            exc_info=None if isinstance(error, (Error, TimeoutError)) else error,
        )

    def _log_misfits(self, reasons: Mapping[str, str]) -> None:
        """Only the misfits that the cache wants are a failure."""
        ids = [id for id in reasons if id in self._cache.schedule.misfits]
        if not ids:
            return
        self.last_failure = reasons[ids[0]]
        self._metrics.fetch_failures.labels(self.route.type).inc()
        _log.warning(
            "%s: the data of these ids does not fit, and will be fetched again: %s (%s)",
            self.route.type,
            ", ".join(f"{id!r:.80}" for id in ids),
            self.last_failure,
        )

    def _log_contradictions(self, found: list[str]) -> None:
        self._metrics.contradictions.labels(self.route.type).inc(len(found))
        _log.warning(
            "%s: a fetch %s, and the cache follows the fetch. Likely causes: fetch reads a "
            "replica that lags or an old snapshot, events are published before their commit, "
            "a revision has restarted, or the source was restored from a backup",
            self.route.type,
            found[0],
        )
