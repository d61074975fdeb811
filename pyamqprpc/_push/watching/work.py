"""The keyed queue that says for which id ``on_change`` runs next. No I/O, threads or clock."""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

from pyamqprpc._base.backoff import backoff
from pyamqprpc._push.labels import Labels
from pyamqprpc._push.resource import Value, same_content

# The pause after a run that raised doubles from the first of these to the second.
MIN_BACKOFF = 0.1
MAX_BACKOFF = 30.0
# The shortest pause after a `Retry`. With none, `Retry(0)` would keep a core busy.
MIN_RETRY_PAUSE = 0.01
# A collection that keeps obsolete items is rebuilt only when it has at least this many.
SLACK = 64


@dataclass(slots=True, eq=False)
class Work:
    """The reasons to run ``on_change`` for one id, merged, until a run has handled them."""

    id: str
    # The time at which the first of its reasons arose.
    since: float
    # Whether to run even if the resource equals what was last handled.
    is_forced: bool = False
    # The states that its latest run was given.
    old: Value | None = None
    new: Value | None = None
    # How many of its runs have raised, and how many of those raised anything but `Retry`.
    raised: int = 0
    failures: int = 0
    # The number of the next try at the state in `new`. A run whose `use` gave up was no try.
    attempt: int = 1
    # The time of the next run, while the work rests after a run that raised.
    retry_at: float | None = None
    # Whether it has been handled, skipped or dropped.
    is_done: bool = False


class WorkQueue:
    """Holds at most one waiting and one running ``Work`` for each id.

    Waiting work is ready, or rests until its retry, or awaits a lookup. Ready work stands in one of
    two lanes, which are served in turn: one for the ids that have changed, and one for those that
    only run again. So a flood in either lane cannot starve the other.

    A run gets the state that was last handled, and the state that is cached when it starts. Work
    that ``take`` has given is passed to either ``succeeded`` or ``failed``.

    The lock of the bus's watches guards it.
    """

    def __init__(self, cached: Callable[[str], Value | None]) -> None:
        # How many runs have ever begun.
        self.runs = 0
        # The ids that await a lookup which nobody has yet been asked for.
        self.lookups: list[str] = []
        # The work whose run is under way, by id.
        self.running: dict[str, Work] = {}
        # The ids that were unsubscribed during their run, so that nothing follows from that run.
        self.dropped: set[str] = set()
        self._cached = cached
        # For each id, the `new` of the last run that returned, unless that was a removal.
        self._handled: dict[str, Value] = {}
        # The work that rests or awaits a lookup, by id.
        self._parked: dict[str, Work] = {}
        # All waiting and running work, the oldest first. Work that is done may linger behind the
        # first, which costs far less memory than an ordered set would.
        self._by_age: deque[Work] = deque()
        # The two lanes of ready work, by id, and which of them was served last.
        self._changed: OrderedDict[str, Work] = OrderedDict()
        self._again: OrderedDict[str, Work] = OrderedDict()
        self._served_changed = False
        # The time of each id's pending revisit. It is -inf from when it is due until it runs.
        self._revisit_at: dict[str, float] = {}
        # A heap of the times of retries and revisits. It also holds times that no longer apply.
        self._timers: list[tuple[float, str]] = []

    # What is known

    def __len__(self) -> int:
        """How many ids wait for a run."""
        return len(self._changed) + len(self._again) + len(self._parked)

    @property
    def due(self) -> float:
        """When a retry or a revisit may next become ready."""
        return self._timers[0][0] if self._timers else math.inf

    @property
    def has_ready(self) -> bool:
        return bool(self._changed or self._again)

    @property
    def oldest(self) -> Work | None:
        """The work that has been unhandled for the longest time."""
        return self._by_age[0] if self._by_age else None

    def all_handled(self, time: float) -> bool:
        """Whether all work that had arisen by this time has been handled, skipped or dropped."""
        oldest = self.oldest
        return oldest is None or oldest.since > time

    def restless(self) -> list[str]:
        """The ids of unhandled work, but for rests after ``Retry`` and lookups not yet begun."""
        held_back = set(self.lookups)
        unhandled = (work for work in self._by_age if not (work.is_done or work.id in held_back))
        return [work.id for work in unhandled if work.retry_at is None or work.failures]

    # Reasons to run

    def changed(self, id: str, now: float) -> None:
        """The cached state of an id has changed, though perhaps only in its spelling."""
        state = self._cached(id)
        if state is None:
            self._revisit_at.pop(id, None)
        work = self._waiting(id) or self._add(id, now)
        # A new state ends the rest after a failure, since it may mend the failure.
        if work.retry_at is not None and same_content(work.new, state):
            return
        work.retry_at = None
        self._parked.pop(id, None)
        self._again.pop(id, None)
        self._changed[id] = work

    def run_again(self, id: str, now: float) -> None:
        """Run for an id whether or not it has changed."""
        work = self._waiting(id) or self._add(id, now)
        work.is_forced = True
        work.retry_at = None
        self._parked.pop(id, None)
        if id not in self._changed:
            self._again[id] = work

    def revisit(self, id: str, at: float) -> None:
        """Run for an id at this time, unless an earlier revisit of it is pending."""
        if at < self._revisit_at.get(id, math.inf):
            self._revisit_at[id] = at
            self._set_timer(id, at)

    def looked_up(self, id: str, now: float) -> None:
        """The source has answered for an id that was among ``lookups``."""
        if self._awaits_lookup(id):
            self.run_again(id, now)

    def advance(self, now: float, skip: float = 0) -> None:
        """Take up the retries and revisits that are due, or that will be within ``skip``."""
        while self._timers and self._timers[0][0] <= now + skip:
            at, id = heapq.heappop(self._timers)
            work = self._waiting(id)
            if work and work.retry_at == at:
                self.run_again(id, now)
            if self._revisit_at.get(id) == at:
                self._start_revisit(id, now)

    def _start_revisit(self, id: str, now: float) -> None:
        self._revisit_at[id] = -math.inf
        if self._cached(id) or self._waiting(id):
            self.run_again(id, now)
            return
        work = self._add(id, now)
        work.is_forced = True
        self._parked[id] = work
        self.lookups.append(id)

    # Unsubscribing

    def end_revisit(self, id: str) -> None:
        self._revisit_at.pop(id, None)
        if self._awaits_lookup(id):
            self._drop_waiting(id)

    def forget(self, id: str, is_followed: Callable[[Labels], bool]) -> bool:
        """Report no more of an id that has been unsubscribed, and return true.

        But the handler may know the id under another label, which is still followed. It is then
        owed the news that the resource has left that label, and this returns false.
        """
        self.end_revisit(id)
        running = self.running.get(id)
        waiting = self._waiting(id)
        if running and running.new and is_followed(running.new.labels):
            return False
        seen = [self._handled.get(id), waiting.new if waiting else None]
        is_owed = any(state and is_followed(state.labels) for state in seen)
        if running:
            # If the run succeeds, the last that the handler knows has been unsubscribed.
            running.new = None
        if running and not is_owed:
            self.dropped.add(id)
        if running or not is_owed:
            self._drop_waiting(id)
        if not is_owed:
            self._handled.pop(id, None)
        return not is_owed

    # Runs

    def take(self, now: float) -> Work | None:
        """The work to run next, with its ``old`` and ``new`` filled in."""
        if self._timers:
            self.advance(now)
        while work := self._next_ready():
            id = work.id
            state = self._cached(id)
            if work.raised and not same_content(work.new, state):
                work.attempt = 1
            work.old = self._handled.get(id)
            work.new = state
            is_unchanged = same_content(work.old, work.new)
            if is_unchanged and not work.is_forced:
                self._mark_done(work)
                continue
            if is_unchanged and not work.raised:
                work.old = work.new
            is_removal = work.old and not work.new
            if is_removal or self._revisit_at.get(id) == -math.inf:
                self._revisit_at.pop(id, None)
            self.running[id] = work
            self.runs += 1
            return work
        return None

    def has_left(self, work: Work, now: float) -> bool:
        """Whether the cache lacks the resource of a run under way, which was given one.

        A run that learns this may stop halfway. So another follows, even if the resource returns.
        """
        # A run loses its `new` when its id is unsubscribed, and nothing follows from it then.
        if work.new is None:
            return True
        if self._cached(work.id):
            return False
        self.run_again(work.id, now)
        return True

    def succeeded(self, work: Work) -> None:
        del self.running[work.id]
        self.dropped.discard(work.id)
        self._mark_done(work)
        if work.new:
            self._handled[work.id] = work.new
        else:
            self._handled.pop(work.id, None)

    def failed(self, work: Work, now: float, retry_after: float | None = None) -> None:
        """The run raised ``Retry``, or with no ``retry_after`` any other error.

        It may have done half of its job, so another run follows whatever becomes of the resource.
        """
        id = work.id
        del self.running[id]
        if id in self.dropped:
            self.dropped.remove(id)
            self._mark_done(work)
            return
        work.raised += 1
        work.is_forced = True
        if retry_after != math.inf:
            work.attempt += 1
        if retry_after is None:
            work.failures += 1
            retry_after = backoff(work.failures, MIN_BACKOFF, MAX_BACKOFF)
        # This work takes the place of any that has arisen during the run, since it is the older.
        newer = self._waiting(id)
        self._drop_waiting(id)
        self._parked[id] = work
        work.retry_at = now + max(retry_after, MIN_RETRY_PAUSE)
        self._set_timer(id, work.retry_at)
        if newer and not same_content(work.new, self._cached(id)):
            self.changed(id, now)
        elif newer and newer.is_forced:
            self.run_again(id, now)

    def _next_ready(self) -> Work | None:
        lanes = (self._changed, self._again)
        if self._served_changed and self._again:
            lanes = (self._again, self._changed)
        for lane in lanes:
            for id in lane:
                if id not in self.running:
                    self._served_changed = lane is self._changed
                    return lane.pop(id)
        return None

    def _waiting(self, id: str) -> Work | None:
        return self._changed.get(id) or self._again.get(id) or self._parked.get(id)

    def _awaits_lookup(self, id: str) -> bool:
        """Whether a revisit waits for the source to answer for an id that is not cached."""
        return id in self._parked and self._parked[id].retry_at is None

    def _add(self, id: str, now: float) -> Work:
        work = Work(id, now)
        self._by_age.append(work)
        return work

    def _drop_waiting(self, id: str) -> None:
        for place in (self._changed, self._again, self._parked):
            if id in place:
                self._mark_done(place.pop(id))

    def _mark_done(self, work: Work) -> None:
        work.is_done = True
        while self._by_age and self._by_age[0].is_done:
            self._by_age.popleft()
        if len(self._by_age) > SLACK + 2 * (len(self) + len(self.running)):
            self._by_age = deque(each for each in self._by_age if not each.is_done)

    def _set_timer(self, id: str, at: float) -> None:
        if at == math.inf:
            return
        heapq.heappush(self._timers, (at, id))
        # Once most of the times no longer apply, the heap is rebuilt, so that it stays bounded.
        most_that_apply = len(self._parked) + len(self._revisit_at)
        if len(self._timers) > SLACK + 2 * most_that_apply:
            self._timers = sorted(set(filter(self._applies, self._timers)))

    def _applies(self, timer: tuple[float, str]) -> bool:
        at, id = timer
        work = self._waiting(id)
        return self._revisit_at.get(id) == at or (work is not None and work.retry_at == at)
