"""What a watch has yet to bind and to fetch, and when. No I/O, threads or clock."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter

from pyamqprpc._base.backoff import backoff
from pyamqprpc._config.timings import Timings
from pyamqprpc._push.labels import Selector, Target

from .retries import MIN_BACKOFF, Retries

# The most targets that are bound, or fetched, in one go.
CHUNK = 500
# How long a fetch that an event asked for may take before the cache is out of sync.
DOUBT_GRACE = 1.0
# Counted in steps: the longest pause of a `NoticePacer`, and the quiet after which it starts anew.
LONGEST_PAUSE = 10
QUIET_TO_FORGET = 20
# An orderly notice starts a resync at least so many steps after the last. With the jitter and the
# 5 s between a relay's checks, a resync still follows a `TRUNCATE` within 15 s.
ORDERLY_GAP = 2

Queue = OrderedDict[Target, None]
# A time for each target, the earliest first.
Times = OrderedDict[Target, float]


@dataclass(eq=False)
class Query:
    """One question to the source: a fetch of ``ids``, or a listing of the ids of a ``selector``."""

    ids: list[str]
    selector: Selector | None
    # Whether an earlier query for its targets has failed.
    is_retry: bool
    # What was asked for, less what has been withdrawn since.
    wanted: set[Target] = field(default_factory=set)
    # Whether events were lost after it began, so that its answer cannot end a resync.
    predates_loss: bool = False
    # The ids whose cached value an update has given or repeated since it began.
    updated: set[str] = field(default_factory=set)
    # The ids that an event has put in doubt since it began, and when the first such event came.
    doubted: dict[Target, float] = field(default_factory=dict)
    # The ids that have had an event without our labels since it began.
    may_have_left: set[str] = field(default_factory=set)

    @property
    def targets(self) -> list[Target]:
        return list(self.ids) if self.selector is None else [self.selector]


class FetchSchedule:
    """A target is bound, then fetched, then fetched once more. One query runs at a time.

    To fetch a selector is to list its ids. The lock of the bus's watches guards all of this.
    """

    def __init__(self, timings: Timings) -> None:
        # The query that is under way.
        self.query: Query | None = None
        # What is left of the current resync or audit.
        self.unverified: set[Target] = set()
        # The ids whose data did not fit the model, and when each joins `_rechecks`.
        self.misfits: Times = OrderedDict()
        # The targets whose latest query failed or gave a misfit, also while they are tried again.
        self.troubled: set[Target] = set()
        self._timings = timings

        # Since when each target awaits its first fetch, or that of a resync.
        self._stale: Times = OrderedDict()
        # Since when each id awaits a fetch because of an event.
        self._doubted: Times = OrderedDict()
        # When each target joins `_rechecks`.
        self._recheck_at: Times = OrderedDict()

        # What awaits its binding, and the queue that it joins once it is bound.
        self._unbound: OrderedDict[Target, Queue] = OrderedDict()
        # The same, for the bindings that the broker has been asked for and has yet to confirm.
        self._binding: dict[Target, Queue] = {}

        # What awaits a fetch stands in the queue for its reason. The most urgent reason is first.
        # The ids that an event has put in doubt, or for whose lookup a caller waits.
        self._urgent: Queue = OrderedDict()
        # The targets that have never been fetched.
        self._first: Queue = OrderedDict()
        # The targets that a resync or an audit covers.
        self._resync: Queue = OrderedDict()
        # The targets that are probably right, and are fetched only to make sure.
        self._rechecks: Queue = OrderedDict()
        self._queues = (self._urgent, self._first, self._resync, self._rechecks)
        # A target whose last fetch failed stands here, and in none of the queues.
        self._retries = Retries(timings, CHUNK)

        # Before these times nothing is taken from `_resync`, and no query begins at all.
        self._resync_at = 0.0
        self._paused_until = 0.0
        # What the last query was, so that the kinds of query can take turns.
        self._last_was_retry = False
        self._last_was_listing = False

    # What is known

    def stale_since(self) -> float:
        """From when the cache counts as out of sync, which may be in the future, or never."""
        return min(_earliest(self._stale), _earliest(self._doubted) + DOUBT_GRACE)

    def is_stale(self, target: Target) -> bool:
        """Whether a target awaits a fetch for a reason that would explain a wrong value."""
        return target in self._stale or target in self._doubted

    def is_overdue(self, target: Target) -> bool:
        """Whether a target is stale and its fetch has failed. A failed audit makes nothing so."""
        return target in self.troubled and self.is_stale(target)

    def is_bound(self, target: Target) -> bool:
        return target not in self._unbound and target not in self._binding

    def is_pending(self, target: Target) -> bool:
        """Whether a fetch of a target is under way or planned."""
        if self.query and target in self.query.wanted:
            return True
        waiting = (self._unbound, self._binding, self._recheck_at, *self._queues)
        return self.has_failed(target) or any(target in each for each in waiting)

    def has_failed(self, target: Target) -> bool:
        """Whether a target waits to be tried again, after a failed fetch or as a misfit."""
        return target in self._retries or target in self.misfits

    def failed_ids(self) -> Iterable[str]:
        """The ids whose last fetch failed."""
        return (target for target in self._retries if isinstance(target, str))

    @property
    def has_unbound(self) -> bool:
        return bool(self._unbound)

    @property
    def only_failures_remain(self) -> bool:
        """Whether all that is left of a resync or an audit is targets whose fetch has failed."""
        return all(map(self.has_failed, self.unverified))

    # Reasons to fetch

    def add(self, target: Target, now: float) -> None:
        """Take up a new subscription."""
        self._stale.setdefault(target, now)
        self.bind(target)

    def bind(self, target: Target) -> None:
        """Bind a target and then fetch it, in place of any fetch before the binding."""
        self.withdraw(target)
        self._dequeue(target)
        self._binding.pop(target, None)
        self._unbound[target] = self._first

    def withdraw(self, target: Target) -> None:
        """Ignore what the query under way says of a target."""
        if self.query:
            self.query.wanted.discard(target)

    def add_listed(self, id: str, selector: Selector) -> None:
        """Fetch an id because of a listing. What that listing was to verify now waits for it."""
        self._enqueue(id, self._resync)
        if selector in self._stale:
            self._stale.setdefault(id, self._stale[selector])
        if selector in self.unverified:
            self.unverified.add(id)

    def doubt(self, id: str, now: float) -> None:
        """Fetch an id because of an event. The cache is out of sync if that takes too long."""
        self._doubted.setdefault(id, now)
        if self.query and id in self.query.wanted:
            self.query.doubted.setdefault(id, now)
        self._retries.may_be_mended(id)
        self._enqueue(id, self._urgent)

    def hurry(self, id: str) -> None:
        """Fetch an id for a caller who waits, even if its last fetch failed."""
        self._retries.discard(id)
        self._enqueue(id, self._urgent)

    def recheck(self, target: Target, now: float) -> None:
        """Fetch a target in a moment. The cache stays in sync meanwhile."""
        self._recheck_at.setdefault(target, now + self._timings.second_fetch_after)

    def misfit(self, id: str, now: float) -> None:
        """Fetch an id again later. Its fetch has not failed, so no other id waits with it."""
        self.misfits[id] = now + self._timings.max_fetch_backoff
        self.troubled.add(id)
        self._stale.setdefault(id, now)

    def audit(self, target: Target) -> None:
        self.unverified.add(target)
        self._enqueue(target, self._resync)

    def resync(self, target: Target, now: float, *, rebind: bool, known: bool) -> None:
        """A target that is not ``known`` yet is fetched as soon as it is bound, with no jitter."""
        self._stale.setdefault(target, now)
        self.unverified.add(target)
        if rebind:
            self._binding.pop(target, None)
            self._unbound[target] = self._resync if known else self._first
            self._dequeue(target)
        elif self.is_bound(target):
            self._retries.discard(target)
            self._resync[target] = None

    def delay_resync(self, until: float, now: float) -> None:
        """A delay that is running is never extended, or a resync might never start."""
        is_running = self._resync_at > now
        self._resync_at = min(self._resync_at, until) if is_running else until

    def remove(self, target: Target) -> None:
        self._dequeue(target)
        for each in (self._stale, self._doubted, self._recheck_at, self.misfits):
            each.pop(target, None)
        self._unbound.pop(target, None)
        self._binding.pop(target, None)
        self.unverified.discard(target)
        self.troubled.discard(target)
        self.withdraw(target)

    # Binding

    def take_unbound(self) -> list[Target]:
        count = min(CHUNK, len(self._unbound))
        self._binding = dict(self._unbound.popitem(last=False) for _ in range(count))
        return list(self._binding)

    def bound(self, now: float) -> None:
        """The broker has bound what ``take_unbound`` last gave."""
        for target, queue in self._binding.items():
            queue[target] = None
            self._recheck_at.pop(target, None)
            self.recheck(target, now)
        self._binding.clear()

    # Fetching

    def next_query(self, now: float) -> Query | None:
        self._queue_rechecks(now)
        if self.query or now < self._paused_until:
            return None
        targets = self._next_targets(now)
        # Retries take turns with the other queues, so that neither can starve.
        is_retry = now >= self._retries.due and not (targets and self._last_was_retry)
        if is_retry and (witness := self._retries.take_witness()):
            # Only whether this query succeeds matters, so nothing in its answer is wanted.
            self.query = Query([witness], None, is_retry=False)
            return self.query
        if is_retry:
            targets = self._retries.next_targets()
        if not targets:
            return None
        query = self._query_for(targets, is_retry)
        for target in query.targets:
            query.wanted.add(target)
            self._dequeue(target)
        self._last_was_retry = is_retry
        if not is_retry:
            self._last_was_listing = query.selector is not None
        self.query = query
        return query

    def _queue_rechecks(self, now: float) -> None:
        for times in (self._recheck_at, self.misfits):
            while _earliest(times) <= now:
                target, _ = times.popitem(last=False)
                if target not in self._resync:
                    self._enqueue(target, self._rechecks)

    def _next_targets(self, now: float) -> list[Target]:
        """Urgent ids go first, but take only half of the chunk if other targets wait."""
        waiting = itertools.chain(
            itertools.islice(self._urgent, CHUNK // 2),
            self._first,
            self._resync if now >= self._resync_at else (),
            self._rechecks,
            self._urgent,
        )
        return list(dict.fromkeys(itertools.islice(waiting, CHUNK)))

    def _query_for(self, targets: list[Target], is_retry: bool) -> Query:
        """Either a fetch of all the ids among the targets, or a listing of the first selector."""
        ids = [each for each in targets if isinstance(each, str)]
        selectors = [each for each in targets if isinstance(each, Selector)]
        # Retries go in their order. Otherwise fetches and listings take turns.
        is_turn_of_ids = isinstance(targets[0], str) if is_retry else self._last_was_listing
        if not selectors or (ids and is_turn_of_ids):
            return Query(ids, None, is_retry)
        return Query([], selectors[0], is_retry)

    def due(self, now: float) -> float:
        """When ``next_query``, having given nothing at ``now``, may have something."""
        times = [_earliest(self._recheck_at), _earliest(self.misfits), self._paused_until]
        if self._resync:
            times.append(self._resync_at)
        times.append(self._retries.due)
        return min((time for time in times if time > now), default=math.inf)

    def answered(self, count: int | None = None) -> Query:
        """End the query under way. Tell ``verified`` which targets its answer settles.

        If it answers for only the first ``count`` ids, the others go next.
        """
        query = self._end_query()
        if count is not None:
            for id in reversed(query.ids[count:]):
                if id in query.wanted and self.is_bound(id):
                    self._first[id] = None
                    self._first.move_to_end(id, last=False)
            del query.ids[count:]
        if self.troubled:
            for target in query.wanted.intersection(query.targets):
                self.troubled.discard(target)
                self.misfits.pop(target, None)
        self._retries.answered(query.ids, was_retry=query.is_retry)
        return query

    def verified(self, query: Query, targets: Iterable[Target]) -> None:
        """The answer to the query has settled these, but for doubts that came while it ran."""
        for target in targets:
            self._stale.pop(target, None)
            self.unverified.discard(target)
            if target in query.doubted:
                self._doubted[target] = query.doubted[target]
            else:
                self._doubted.pop(target, None)
        if query.doubted:
            self._doubted = OrderedDict(sorted(self._doubted.items(), key=itemgetter(1)))

    def failed(self, now: float, *, raised: bool = True) -> None:
        """The query under way has failed. Unless the source ``raised``, it gave no answer."""
        query = self._end_query()
        targets = [each for each in query.targets if each in query.wanted and self.is_bound(each)]
        for target in targets:
            self._dequeue(target)
        self.troubled.update(targets)
        self._retries.failed(targets, now, was_retry=query.is_retry, raised=raised)
        if not (query.is_retry and self._retries.is_quick):
            self._paused_until = now + MIN_BACKOFF

    def _end_query(self) -> Query:
        query = self.query
        assert query
        self.query = None
        return query

    def _enqueue(self, target: Target, queue: Queue) -> None:
        """A target that awaits its binding or a retry will be fetched anyway."""
        if self.is_bound(target) and target not in self._retries:
            queue[target] = None

    def _dequeue(self, target: Target) -> None:
        for queue in self._queues:
            if target in queue:
                del queue[target]
        self._retries.discard(target)


def _earliest(times: Times) -> float:
    return next(iter(times.values()), math.inf)


class NoticePacer:
    """Says how long a resync waits after a publisher's notice, so a crash loop spares the source.

    A resync waits for one ``step`` if a publisher's failure has lately caused another, and twice as
    long for each further one. Notices that come during the wait are merged into its resync.

    An orderly notice is no failure, so it makes no later wait longer. It does not shorten one
    either, since a relay in a crash loop may send such a notice at each start.
    """

    def __init__(self) -> None:
        # How many resyncs have followed a failure since the last long quiet.
        self._in_a_row = 0
        # When the last notice of a failure came.
        self._last_failure = -math.inf
        # When the latest resync starts, and whether `_in_a_row` includes it.
        self._start_at = -math.inf
        self._is_counted = False

    def start_at(self, now: float, step: float, jitter: float, is_orderly: bool = False) -> float:
        """Take a notice, and return when its resync is to start."""
        if now > self._last_failure + QUIET_TO_FORGET * step:
            self._in_a_row = 0
        if now >= self._start_at:
            earliest = now
            if self._in_a_row:
                earliest += backoff(self._in_a_row, step, LONGEST_PAUSE * step)
            if is_orderly:
                earliest = max(earliest, self._start_at + ORDERLY_GAP * step)
            self._start_at = earliest + jitter
            self._is_counted = False
        if not is_orderly:
            self._last_failure = now
            if not self._is_counted:
                self._in_a_row += 1
                self._is_counted = True
        return self._start_at
