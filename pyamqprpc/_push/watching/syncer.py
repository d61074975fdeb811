"""Driving a cache: its fetches, resyncs and audits."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from typing import Any

from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._clock import monotonic
from pyamqprpc._errors import ConfigError, Error
from pyamqprpc._metrics import RESYNC_REASONS
from pyamqprpc._pool import Pool
from pyamqprpc._push import source
from pyamqprpc._push.events import Event, Route
from pyamqprpc._push.resource import Fetch, ListIds, Target

from .cache import Cache
from .schedule import Query

_log = logging.getLogger(__name__)

MAX_FETCH_TIMEOUT = 240.0
FETCH_THREADS = 8  # one fetches; the rest stand in for those that hang


class Syncer:
    """The I/O thread runs all of this but ``_fetch``, which its own threads run.

    ``progress`` is the watch's condition. It guards the cache, and is notified after each fetch.
    """

    def __init__(
        self,
        io: IOThread,
        route: Route,
        cache: Cache,
        progress: threading.Condition,
        source: tuple[Fetch, ListIds],
        audit: float | None,
    ) -> None:
        self.route = route
        self.pool = Pool(f"fetch-{route.type}", FETCH_THREADS)
        self.started_or_refused = threading.Event()  # it can bind, or has been refused for good
        self.refusal: ConfigError | None = None
        self.last_failure = ""  # why fetches are failing, while they are
        self.down_since: float | None = monotonic()  # while no event can reach it
        self._io = io
        self._timings = io.timings
        self._cache = cache
        self._progress = progress
        self._fetch_values, self._list_ids = source
        self._audit_every = audit
        self._stopped = False
        self._was_up = False
        self._timeout = self._timings.fetch_timeout
        self._pass_began: float | None = None  # of the current resync or audit
        self._verified_at = time.time()
        self._logged_at = -math.inf
        self._fetch_timer = Timer(io.clock, self.fetch_next)
        self._timeout_timer = Timer(io.clock, self._on_timeout)
        self._audit_timer = Timer(io.clock, self._audit)
        self._repair_timer = Timer(io.clock, self._count_repairs)

    def start(self, wake: Callable[[], None], drop: Callable[[list[Target]], None]) -> None:
        """``wake`` asks the type's bindings to bind what is unbound, and ``drop`` to unbind."""
        self._wake, self._drop = wake, drop
        metrics, type = self._io.metrics, self.route.type
        for reason in RESYNC_REASONS:  # `increase` misses a series that is born at 1
            metrics.resyncs.labels(type, reason)
        for metric in (metrics.resync_duration, metrics.repairs, metrics.fetch_failures):
            metric.labels(type)
        metrics.subscriptions.add(self, lambda: len(self._cache.store.entries), type)
        metrics.stale.add(self, self.stale_for, type)
        if self._audit_every:
            metrics.verified.add(self, lambda: self._verified_at, type)
        self._schedule_audit()

    def stop(self) -> list[Target]:
        """Returns what it had subscribed to."""
        self._stopped = True
        for timer in (
            self._fetch_timer,
            self._timeout_timer,
            self._audit_timer,
            self._repair_timer,
        ):
            timer.cancel()
            timer.callback = lambda: None  # the clock keeps it until its time, but need not keep us
        self.pool.stop()
        self._io.metrics.forget(self)
        with self._progress:
            return list(self._cache.subscriptions())

    def stale_for(self) -> float:
        """For how many seconds the cache has been out of sync, or 0. Any thread may ask."""
        with self._progress:
            since = min(self._cache.schedule.stale_since(), self.down_since or math.inf)
        return max(0, monotonic() - since)

    def needs_binding(self, target: Target) -> bool:
        return self._cache.needs_binding(target)

    def on_subscribed(self) -> None:
        self._wake()

    def on_unsubscribed(self, ids: list[str]) -> None:
        self._drop(list(ids))
        self.fetch_next()

    def take_unbound(self) -> list[Target]:
        with self._progress:
            return self._cache.schedule.take_unbound()

    def on_bound(self) -> None:
        with self._progress:
            self._cache.schedule.bound(monotonic())
        self.fetch_next()

    def on_up(self, cause: str | None) -> None:
        if self._was_up and cause:
            self._begin(cause)
        self._was_up = True
        with self._progress:
            self.refusal = self.down_since = None
            self._progress.notify_all()
        self.started_or_refused.set()

    def on_down(self) -> None:
        with self._progress:
            self.down_since = monotonic()
            self._cache.resync(self.down_since, rebind=True)

    def on_refusal(self, error: ConfigError) -> None:
        with self._progress:
            self.refusal = error
            self._progress.notify_all()
        self.started_or_refused.set()

    def on_event(self, event: Event) -> None:
        with self._progress:
            current = self._cache.event(event.id, event.value, monotonic())
        if not current:
            self._io.metrics.discarded["old_revision"].inc()
        self._fetch_timer.set(0)  # once, after all the events that have been read

    def resync(self, reason: str, *, rebind: bool) -> None:
        with self._progress:
            self._cache.resync(monotonic(), rebind=rebind)
        self.resync_begun(reason)

    def resync_begun(self, reason: str) -> None:
        if not self._stopped:
            self._begin(reason)
            self._wake()

    def _begin(self, reason: str) -> None:
        now = monotonic()
        self._io.metrics.resyncs.labels(self.route.type, reason).inc()
        self._pass_began = self._pass_began or now
        if reason != "audit":  # whose start is jittered already
            with self._progress:
                jitter = 0 if reason == "manual" else random.uniform(0, self._timings.resync_jitter)
                self._cache.schedule.delay_resync(now + jitter, now)
        self.fetch_next()

    def fetch_next(self) -> None:
        """Start the next fetch, if one is due."""
        if self._stopped:
            return
        cache, now = self._cache, monotonic()
        with self._progress:
            query = cache.schedule.next_query(now)
            self._fetch_timer.set(cache.schedule.due(now))
            passed = self._pass_began and not cache.schedule.unverified and not self.down_since
            if cache.repaired and cache.schedule.only_failures_remain:
                # Count them only in a moment, since an event may yet explain them.
                self._repair_timer.set_in(self._timings.second_fetch_after)
        if passed:
            self._end_pass(now)
        if query and self.pool.unfinished >= FETCH_THREADS:
            self._on_answer(query, None, TimeoutError(f"{FETCH_THREADS} fetches have not returned"))
        elif query:
            self._timeout_timer.set(now + self._timeout)
            self.pool.submit(self._fetch, query)

    def _fetch(self, query: Query) -> None:
        answer: Any = None
        try:
            if query.selector:
                answer = source.read_ids(self._list_ids)
            else:
                answer = source.read(self._fetch_values, query.ids)
        except BaseException as error:
            self._io.soon(self._on_answer, query, None, error)
        else:
            self._io.soon(self._on_answer, query, answer, None)

    def _on_timeout(self) -> None:
        error = TimeoutError(f"no answer within {self._timeout:g} s")
        self._timeout = min(2 * self._timeout, MAX_FETCH_TIMEOUT)
        self._on_answer(self._cache.schedule.query, None, error)

    def _on_answer(self, query: Query | None, answer: Any, error: BaseException | None) -> None:
        cache, now = self._cache, monotonic()
        if self._stopped or query is None or query is not cache.schedule.query:
            return  # we gave up on it, and later answers may have come in
        if (
            self._timeout_timer.at - now > self._timeout - self._timings.fetch_timeout / 2
            and not error
        ):
            self._timeout = self._timings.fetch_timeout
        self._timeout_timer.cancel()
        if error:
            self._log_failure(query, error, now)
        else:
            self.last_failure = ""
        with self._progress:
            if error:
                cache.schedule.failed(now)
            elif query.selector:
                cache.listed(answer, now)
            else:
                cache.fetched(answer, now)
            # Before anyone is woken, so that the metrics agree with what they see.
            self.fetch_next()
            self._progress.notify_all()

    def _log_failure(self, query: Query, error: BaseException, now: float) -> None:
        self._io.metrics.fetch_failures.labels(self.route.type).inc()
        self.last_failure = f"{type(error).__name__}: {error}"
        if now > self._logged_at + 30:
            self._logged_at = now
            what = "listing the ids" if query.selector else f"fetching {query.ids[:3]}"
            _log.warning(
                "%s: %s failed, and will be retried: %s",
                self.route.type,
                what,
                self.last_failure,
                exc_info=None if isinstance(error, (Error, TimeoutError)) else error,
            )

    def _end_pass(self, now: float) -> None:
        assert self._pass_began
        self._io.metrics.resync_duration.labels(self.route.type).observe(now - self._pass_began)
        self._pass_began, self._verified_at = None, time.time()

    def _schedule_audit(self) -> None:
        if self._audit_every:
            self._audit_timer.set_in(self._audit_every * random.uniform(0.75, 1))

    def _audit(self) -> None:
        self._schedule_audit()
        if not self.down_since:
            with self._progress:
                self._cache.audit()
            self._begin("audit")

    def _count_repairs(self) -> None:
        with self._progress:
            repaired, self._cache.repaired = self._cache.repaired, set()
        if repaired:
            _log.warning("%s: an audit repaired %d entries", self.route.type, len(repaired))
            self._io.metrics.repairs.labels(self.route.type).inc(len(repaired))
            self.resync("audit", rebind=True)  # lost bindings would explain it
