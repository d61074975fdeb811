"""The rules that keep a cache equal to its source. No I/O, threads or clock."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from pyamqprpc._backoff import backoff
from pyamqprpc._push.events import EVERYTHING
from pyamqprpc._push.resource import Value, same
from pyamqprpc._push.timings import WatchTimings

CHUNK = 500
DOUBT_GRACE = 1.0  # how long a fetch that an event asked for may take before we are out of sync
MIN_BACKOFF = 0.05

Ids = OrderedDict[str, None]


@dataclass(slots=True)
class Entry:
    subscribers: int = 0
    known: bool = False  # the source has answered for it
    value: Value | None = None


@dataclass(eq=False)
class Flight:
    """The one fetch under way. For ``[EVERYTHING]`` it is a listing of the ids."""

    ids: list[str]
    is_retry: bool
    live: set[str]  # those not unsubscribed since
    void: bool = False  # there was a loss after it began, so it proves nothing
    overtaken: set[str] = field(default_factory=set)  # an update meanwhile gave the cached value


class Cache:
    """Merges events and fetches, and says what to bind and to fetch next.

    An id is bound, then fetched, then fetched once more. Fetches run one at a time, so an answer
    is never older than the one before, nor than an event that arrived before it was asked for.
    Only an update can be ordered against a cached value; any other event puts its id in doubt, for
    the source to settle. What is older than the cached value is dropped, but the id is checked a
    moment later, in case it is the source that has gone back.

    With ``everything``, the one subscription is to ``EVERYTHING``, whose fetch lists the ids.
    """

    def __init__(
        self,
        timings: WatchTimings,
        everything: bool,
        on_change: Callable[[str, Value | None, Value | None], None],
    ) -> None:
        self.everything = everything
        self.entries: dict[str, Entry] = {}
        self.listed = False  # the source has listed its ids at least once
        self.flight: Flight | None = None
        self.unverified: set[str] = set()  # what is left of the current resync or audit
        self.repaired: set[str] = set()  # found wrong by an audit, with no event to explain it
        self._timings = timings
        self._on_change = on_change
        self._stale: OrderedDict[str, float] = OrderedDict()  # awaiting a first fetch or a resync
        self._doubted: OrderedDict[str, float] = OrderedDict()  # both: since when, oldest first
        self._unbound: Ids = OrderedDict()
        self._binding: set[str] = set()
        # What awaits a fetch, by the reason for it.
        self._doubts: Ids = OrderedDict()
        self._first: Ids = OrderedDict()
        self._sweep: Ids = OrderedDict()
        self._second: Ids = OrderedDict()
        self._retry: Ids = OrderedDict()
        self._queues = (self._doubts, self._first, self._sweep, self._second, self._retry)
        self._recheck_at: OrderedDict[str, float] = OrderedDict()  # when each joins ``_second``
        self._sweep_at = self._retry_at = self._rest_until = 0.0
        self._failures = 0
        self._retry_chunk = CHUNK
        self._retried = False  # the last flight was a retry

    def subscribe(self, ids: Iterable[str], now: float) -> None:
        for id in ids:
            if id not in self.entries:
                self._stale[id] = now
                self._unbound[id] = None
            if id != EVERYTHING:
                self.entries.setdefault(id, Entry()).subscribers += 1

    def unsubscribe(self, ids: Iterable[str]) -> list[str]:
        """Returns the ids that are no longer subscribed."""
        gone = []
        for id in ids:
            if entry := self.entries.get(id):
                entry.subscribers -= 1
                if not entry.subscribers:
                    gone.append(id)
                    self.repaired.discard(id)  # the event that explains it will not come now
                    self._forget(id)
        return gone

    def subscriptions(self) -> list[str]:
        return [EVERYTHING] if self.everything else list(self.entries)

    def follows(self, id: str) -> bool:
        return id == EVERYTHING if self.everything else id in self.entries

    def stale_since(self) -> float:
        """From when the cache counts as out of sync, which may be in the future, or never."""
        return min(_earliest(self._stale), _earliest(self._doubted) + DOUBT_GRACE)

    @property
    def swept(self) -> bool:
        """Whether all that is left of a resync or an audit is ids whose fetch has failed."""
        return self.unverified <= self._retry.keys()

    def resync(self, now: float, *, rebind: bool) -> None:
        """Events may have been lost. Without ``rebind`` the bindings are known to be intact."""
        if self.flight:
            self.flight.void = True
        self.repaired.clear()  # this loss may explain them
        if rebind:
            self._binding.clear()
        for id in self.subscriptions():
            self._stale.setdefault(id, now)
            self.unverified.add(id)
            if rebind:
                self._unbound[id] = None
                self._dequeue(id)
            elif self._is_bound(id):
                self._retry.pop(id, None)
                self._sweep[id] = None

    def hold_resync(self, until: float, now: float) -> None:
        """Jitter. A hold that is running is never extended, or a resync might never start."""
        self._sweep_at = until if self._sweep_at <= now else min(self._sweep_at, until)

    def audit(self) -> None:
        for id in self.subscriptions():
            self.unverified.add(id)
            self._enqueue(id, self._sweep)

    def take_unbound(self) -> list[str]:
        ids = [self._unbound.popitem(last=False)[0] for _ in range(min(CHUNK, len(self._unbound)))]
        self._binding = set(ids)
        return ids

    def bound(self, now: float) -> None:
        """The broker has bound what ``take_unbound`` last gave."""
        for id in self._binding:
            known = self.listed if id == EVERYTHING else self.entries[id].known
            (self._sweep if known else self._first)[id] = None
            self._recheck_at.pop(id, None)
            self._recheck(id, now)
        self._binding.clear()

    def event(self, id: str, value: Value | None, now: float) -> bool:
        """Take an update, or with ``None`` any other event. Returns false for an old revision."""
        entry = self.entries.setdefault(id, Entry()) if self.everything else self.entries.get(id)
        if entry is None:
            return True
        self.repaired.discard(id)
        if value is None or entry.value is None:
            self._doubt(id, now)
            return True
        newer = value.revision > entry.value.revision
        if newer:
            self._store(id, entry, value)
        elif not same(value, entry.value):
            self._recheck(id, now)
            return False
        if self.flight and id in self.flight.live:
            self.flight.overtaken.add(id)
        return newer

    def next_fetch(self, now: float) -> Flight | None:
        while _earliest(self._recheck_at) <= now:
            id = self._recheck_at.popitem(last=False)[0]
            if id not in self._sweep:
                self._enqueue(id, self._second)
        if self.flight or now < self._rest_until:
            return None
        sweep = self._sweep if now >= self._sweep_at else ()
        # Doubts go first, but cannot starve the rest; nor can they or the rest starve retries.
        fresh = itertools.chain(
            itertools.islice(self._doubts, CHUNK // 2),
            self._first,
            sweep,
            self._second,
            self._doubts,
        )
        ids = list(dict.fromkeys(itertools.islice(fresh, CHUNK)))
        is_retry = bool(self._retry) and now >= self._retry_at and not (ids and self._retried)
        if is_retry:
            ids = list(itertools.islice(self._retry, self._retry_chunk))
        if not ids:
            return None
        if EVERYTHING in ids:
            ids = [EVERYTHING]
        for id in ids:
            self._dequeue(id)
        self._retried = is_retry
        self.flight = Flight(ids, is_retry, set(ids))
        return self.flight

    def due(self, now: float) -> float:
        """When ``next_fetch``, having given nothing at ``now``, may have something."""
        times = (
            _earliest(self._recheck_at),
            self._sweep_at if self._sweep else 0,
            self._retry_at if self._retry else 0,
            self._rest_until,
        )
        return min((time for time in times if time > now), default=math.inf)

    def fetched(self, values: Mapping[str, Value], now: float) -> None:
        """The source has answered. An id that it left out does not exist."""
        flight = self._land()
        for id in flight.ids:
            if id not in flight.live:
                continue
            entry, value = self.entries[id], values.get(id)
            update = entry.value if id in flight.overtaken else None
            if update is None:
                if self._store(id, entry, value) and self._is_audited(id):
                    self.repaired.add(id)
            elif value is None:
                self._doubt(id, now)  # deleted before the update, or after it?
            elif not same(value, update):
                self._recheck(id, now)  # the higher revision is newer, unless the source went back
                if value.revision > update.revision:
                    self._store(id, entry, value)
            if not flight.void:
                self._verify(id, now)
                if self.everything and entry.value is None and not self._awaits_fetch(id):
                    self._forget(id)

    def fetched_ids(self, ids: Iterable[str], now: float) -> None:
        """The source has listed its ids. A cached id that it left out is fetched, to be sure."""
        flight = self._land()
        for id in ids:
            self.entries.setdefault(id, Entry())
        since, verifying = self._stale.get(EVERYTHING), EVERYTHING in self.unverified
        for id in self.entries:
            self._enqueue(id, self._sweep)
            if since is not None:
                self._stale.setdefault(id, since)
            if verifying:
                self.unverified.add(id)
        self.listed = True
        if not flight.void:
            self._verify(EVERYTHING, now)

    def failed(self, now: float) -> None:
        """Retry apart from other ids, in ever smaller chunks, so one bad id blocks no other."""
        flight, self.flight = self.flight, None
        assert flight
        for id in flight.ids:
            if id in flight.live and self._is_bound(id):
                self._dequeue(id)
                self._retry[id] = None
        self._retry_chunk = max(1, len(flight.ids) // 2)
        self._rest_until = now + MIN_BACKOFF
        if flight.is_retry or self._retry_at <= now:
            self._failures += 1
            self._retry_at = now + backoff(
                self._failures, MIN_BACKOFF, self._timings.max_fetch_backoff
            )

    def _land(self) -> Flight:
        flight, self.flight = self.flight, None
        assert flight
        if flight.is_retry or not self._retry:
            self._failures, self._retry_chunk = 0, min(4 * self._retry_chunk, CHUNK)
        return flight

    def _store(self, id: str, entry: Entry, value: Value | None) -> bool:
        entry.known = True
        if same(entry.value, value):
            return False
        old, entry.value = entry.value, value
        self._on_change(id, old, value)
        return True

    def _doubt(self, id: str, now: float) -> None:
        self._doubted.setdefault(id, now)
        self._enqueue(id, self._doubts)

    def _recheck(self, id: str, now: float) -> None:
        self._recheck_at.setdefault(id, now + self._timings.second_fetch_after)

    def _is_audited(self, id: str) -> bool:
        """Whether an audit is our only reason to think that its value may be wrong."""
        explained = id in self._stale or EVERYTHING in self._stale or id in self._doubted
        return id in self.unverified and not explained

    def _verify(self, id: str, now: float) -> None:
        self._stale.pop(id, None)
        self._doubted.pop(id, None)
        self.unverified.discard(id)
        if id in self._doubts:
            self._doubted[id] = now

    def _awaits_fetch(self, id: str) -> bool:
        return id in self._recheck_at or any(id in queue for queue in self._queues)

    def _is_bound(self, id: str) -> bool:
        return id not in self._unbound and id not in self._binding

    def _enqueue(self, id: str, queue: Ids) -> None:
        """An id that awaits its binding or a retry will be fetched anyway."""
        if self._is_bound(id) and id not in self._retry:
            queue[id] = None

    def _dequeue(self, id: str) -> None:
        for queue in self._queues:
            queue.pop(id, None)

    def _forget(self, id: str) -> None:
        del self.entries[id]
        self._dequeue(id)
        for ids in (self._stale, self._doubted, self._unbound, self._recheck_at):
            ids.pop(id, None)
        for marks in (self._binding, self.unverified):
            marks.discard(id)
        if self.flight:
            self.flight.live.discard(id)


def _earliest(times: OrderedDict[str, float]) -> float:
    return next(iter(times.values()), math.inf)
