"""The rules that keep a cache equal to its source. No I/O, threads or clock."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pyamqprpc._config.timings import Timings
from pyamqprpc._push.labels import (
    ANY_LABEL,
    EVERYTHING,
    Labels,
    LabelSet,
    Selector,
    Subscription,
    Target,
)
from pyamqprpc._push.resource import Answer, Value, same

from .contradictions import Contradictions, Update
from .gaps import Gaps
from .schedule import FetchSchedule, Query
from .store import Entry, FollowedSelector, OnValue, Store

# How many ids one step of a walk visits. It takes a few milliseconds.
WALK_STEP = 2000

# The callback of a lookup is given the id, what the source has for that id, and the time.
OnLookedUp = Callable[[str, Value | None, float], None]


class Lookup(NamedTuple):
    """A question about one id, which need not be followed."""

    on_answer: OnLookedUp
    # The query that was under way when the question was asked, whose answer may be older.
    too_early: Query | None
    # If the data does not fit, this is given the reason, in place of an answer. Without it, the
    # asker wants only to learn whether the id is followed, and waits for a followed id to fit.
    on_misfit: Callable[[str], None] | None


class Walk(NamedTuple):
    """A job that visits every id. It goes in steps, so that the I/O thread can do other work."""

    steps: Iterator[None]
    # From when the cache counts as out of sync while steps are left.
    stale_since: float = math.inf


class Cache:
    """Merges events and fetches into a store, and tells a schedule what to bind and to fetch.

    Fetches run one at a time, so an answer is never older than the one before, nor than an event
    that arrived before it was asked for. Only an update can be ordered against a cached value; any
    other event puts its id in doubt, for the source to settle. What is older than the cached value
    is dropped, but the id is checked a moment later, in case it is the source that has gone back.

    An event travels by its id and by its new labels. So we hear by a label of a resource that
    arrives, and bind its id to hear of it leaving. Only ``EVERYTHING`` needs no such bindings,
    since nothing can leave it.

    The lock of the bus's watches guards it.
    """

    def __init__(self, timings: Timings, on_value: OnValue) -> None:
        self.store = Store(on_value)
        self.schedule = FetchSchedule(timings)
        self.gaps = Gaps(self.store, self.schedule)
        self.contradictions = Contradictions(2 * timings.second_fetch_after)
        # The ids that an audit has found wrong, with no event to explain it.
        self.repaired: set[str] = set()
        # The walks that have steps left, in the order in which they began.
        self.walks: deque[Walk] = deque()
        # The bindings that the cache no longer needs.
        self._dropped: list[Target] = []
        # The lookups that have no answer yet, by id.
        self._lookups: dict[str, list[Lookup]] = {}

    def stale_since(self) -> float:
        """From when the cache counts as out of sync, which may be in the future, or never."""
        return min([self.schedule.stale_since(), *(walk.stale_since for walk in self.walks)])

    # Subscriptions

    def follow_everything(self, now: float) -> None:
        self.store.selections[EVERYTHING] = FollowedSelector()
        self.schedule.add(EVERYTHING, now)

    def subscribe(self, keys: Iterable[Subscription], now: float) -> None:
        for key in keys:
            if isinstance(key, str):
                self._subscribe_to_id(key, now)
            else:
                self._subscribe_to_labels(key, now)

    def _subscribe_to_id(self, id: str, now: float) -> None:
        entry = self.store.entries.setdefault(id, Entry())
        # An entry with no value may stand for a resource that exists, but lacks our labels.
        if not (entry.subscribers or entry.value):
            entry.bound = True
            entry.known = False
            self.schedule.add(id, now)
        entry.subscribers += 1

    def _subscribe_to_labels(self, key: LabelSet, now: float) -> None:
        selector = self.store.selector_of(key) or Selector(key.first)
        selection = self.store.selections.setdefault(selector, FollowedSelector())
        if key.labels not in selection.subscribers:
            selection.known = False
            self.schedule.add(selector, now)
        selection.subscribers[key.labels] += 1

    def unsubscribe(self, keys: Iterable[Subscription], now: float) -> list[str]:
        """Returns the ids that are no longer followed. Their values go without being reported."""
        ids: list[str] = []
        for key in keys:
            if not self.store.subscribers(key):
                continue
            if isinstance(key, str):
                self.store.entries[key].subscribers -= 1
                ids.append(key)
            else:
                ids += self._unsubscribe_from_labels(key)
        return [id for id in dict.fromkeys(ids) if self._release(id, now)]

    def _unsubscribe_from_labels(self, key: LabelSet) -> Iterable[str]:
        """Returns the ids that may no longer be covered."""
        store = self.store
        selector = store.selector_of(key)
        assert selector
        subscribers = store.selections[selector].subscribers
        subscribers[key.labels] -= 1
        if subscribers[key.labels]:
            return ()
        del subscribers[key.labels]
        # The events that would explain an audit's repairs may not come now.
        self.repaired.clear()
        if not subscribers:
            del store.selections[selector]
            self.gaps.forget_selector(selector)
            self.schedule.remove(selector)
            self._dropped += [selector, ANY_LABEL]
        # A misfit that has never had a value is in no index.
        never_fitted = self.gaps.never_fitted
        misfits = [id for id, labels in never_fitted.items() if not store.selects(labels)]
        return [*store.ids_of(selector if store.selections else EVERYTHING), *misfits]

    # Bindings

    def bindings(self) -> list[Target]:
        """All that the cache needs bound."""
        targets: list[Target] = list(self.store.selections)
        if self.store.follows_labels:
            targets.append(ANY_LABEL)
        return targets + [id for id, entry in self.store.entries.items() if entry.bound]

    def needs_binding(self, target: Target) -> bool:
        if isinstance(target, str):
            return target in self.store.entries and self.store.entries[target].bound
        if target == ANY_LABEL:
            return self.store.follows_labels
        return target in self.store.selections

    def take_dropped(self) -> list[Target]:
        dropped = self._dropped
        self._dropped = []
        return dropped

    # Lookups

    def look_up(
        self, id: str, on_answer: OnLookedUp, on_misfit: Callable[[str], None] | None = None
    ) -> Lookup:
        """Fetch an id soon, without following it. If it is followed, the cache takes the answer."""
        lookup = Lookup(on_answer, self.schedule.query, on_misfit)
        self._lookups.setdefault(id, []).append(lookup)
        self.store.entries.setdefault(id, Entry())
        self.schedule.hurry(id)
        return lookup

    def cancel_lookup(self, id: str, lookup: Lookup) -> None:
        """Give up on a lookup that has no answer, and on its id if nothing else wants that."""
        self._lookups[id].remove(lookup)
        if self._lookups[id]:
            return
        del self._lookups[id]
        entry = self.store.entries[id]
        may_be_followed = self.schedule.is_stale(id) or id in self.schedule.unverified
        if not (entry.subscribers or entry.value or entry.bound or may_be_followed):
            self._forget(id)

    def _answer_lookups(self, query: Query, id: str, value: Value | None, now: float) -> None:
        for lookup in self._lookups.pop(id):
            if lookup.too_early is query:
                self._lookups.setdefault(id, []).append(lookup)
            else:
                lookup.on_answer(id, value, now)

    def _refuse_lookups(self, query: Query, id: str, reason: str) -> None:
        """Tell those who want the data of an id that it does not fit."""
        for lookup in self._lookups.pop(id, ()):
            if lookup.on_misfit and lookup.too_early is not query:
                lookup.on_misfit(reason)
            else:
                self._lookups.setdefault(id, []).append(lookup)

    # Resyncs and audits

    def resync(self, now: float, *, rebind: bool) -> None:
        """Events may have been lost. Without ``rebind`` the bindings are known to be intact."""
        schedule = self.schedule
        if schedule.query:
            schedule.query.predates_loss = True
        # The lost events may explain what an audit has repaired.
        self.repaired.clear()
        self.contradictions.events_lost()
        for selector, selection in self.store.selections.items():
            schedule.resync(selector, now, rebind=rebind, known=selection.known)

        def resync_id(id: str) -> None:
            if entry := self.store.entries.get(id):
                schedule.resync(id, now, rebind=rebind and entry.bound, known=entry.known)

        self._start_walk(Walk(_in_steps(resync_id, self._ids_to_check()), stale_since=now))

    def audit(self) -> None:
        for selector in self.store.selections:
            self.schedule.audit(selector)

        def audit_id(id: str) -> None:
            if id in self.store.entries:
                self.schedule.audit(id)

        self._start_walk(Walk(_in_steps(audit_id, self._ids_to_check())))

    def _ids_to_check(self) -> list[str]:
        """Under ``EVERYTHING`` there are none, since its entries are fetched after its listing."""
        return [] if EVERYTHING in self.store.selections else list(self.store.entries)

    def _start_walk(self, walk: Walk) -> None:
        self.walks.append(walk)
        self.continue_walk()

    def continue_walk(self) -> None:
        """Take one step of the oldest walk."""
        try:
            next(self.walks[0].steps)
        except StopIteration:
            self.walks.popleft()

    # Events

    def event(self, id: str, value: Value | None, labels: Labels | None, now: float) -> bool:
        """Take an update, or with no value any other event. Returns false for an old revision.

        ``labels`` are those that the event gives the resource, or ``None`` if it does not say.
        """
        schedule = self.schedule
        entry = self.store.entries.get(id)
        self.repaired.discard(id)
        # Whatever has happened to a misfit may have mended it, and only a fetch can confirm that.
        if id in schedule.misfits:
            schedule.doubt(id, now)
        if entry and entry.value and value:
            return self._update(id, entry, entry.value, value, now)
        if value is None and (entry or EVERYTHING in self.store.selections):
            self.contradictions.may_be_deleted(id, now)
        if entry and (entry.value or entry.subscribers):
            self._fetch_for_event(id, entry, value, labels, now)
        elif self.store.selections and (labels is None or self.store.selects(labels)):
            entry = self.store.entries.setdefault(id, Entry())
            self._fetch_for_event(id, entry, value, labels, now)
            # An event that names no labels is probably not ours, so its id is fetched first.
            if labels is not None:
                self._bind(id, entry)
        elif schedule.query and id in schedule.query.wanted:
            schedule.query.may_have_left.add(id)
        return True

    def _fetch_for_event(
        self, id: str, entry: Entry, value: Value | None, labels: Labels | None, now: float
    ) -> None:
        if labels:
            self.gaps.claimed[id] = labels
        if value:
            is_bound = entry.bound and self.schedule.is_bound(id)
            hears_delete = is_bound or EVERYTHING in self.store.selections
            self.contradictions.published(id, Update(value.revision, hears_delete))
        self.schedule.doubt(id, now)

    def _update(self, id: str, entry: Entry, cached: Value, value: Value, now: float) -> bool:
        schedule = self.schedule
        if value.revision > cached.revision:
            # Like a delete, a move away leaves no revision behind to order later events against.
            if value.labels != cached.labels and not self.store.covers(entry, value):
                schedule.doubt(id, now)
                return True
            self.store.put(id, value, now)
        elif not same(value, cached):
            schedule.recheck(id, now)
            return False
        if schedule.query and id in schedule.query.wanted:
            schedule.query.updated.add(id)
        return True

    # Answers

    def fetched(self, answer: Answer, now: float) -> None:
        """The source has answered the fetch that is under way."""
        schedule = self.schedule
        query = schedule.answered(answer.answered)
        wanted = [id for id in query.ids if id in query.wanted]
        settled = [id for id in wanted if self._settle(query, id, answer, now)]
        schedule.verified(query, settled)
        for id in settled:
            entry = self.store.entries[id]
            if not (entry.subscribers or entry.value or schedule.is_pending(id)):
                self._forget(id)
        self.gaps.note_filled()

    def _settle(self, query: Query, id: str, answer: Answer, now: float) -> bool:
        """Take the answer for one id, and return whether the cache is now in sync for that id."""
        schedule = self.schedule
        entry = self.store.entries[id]
        value = answer.values.get(id)
        if value and id in answer.misfits:
            self._refuse_lookups(query, id, answer.misfits[id])
            if self.store.covers(entry, value):
                if not entry.value:
                    self.gaps.never_fitted[id] = value.labels
                if id not in query.doubted:
                    self.gaps.claimed[id] = value.labels
                schedule.misfit(id, now)
                return False
        self.gaps.never_fitted.pop(id, None)
        # What an event has claimed since the fetch began stands until the next fetch.
        if id not in query.doubted:
            self.gaps.claimed.pop(id, None)
        is_merged = self._merge(query, id, entry, value, now)
        if is_merged and id in self._lookups:
            self._answer_lookups(query, id, entry.value or value, now)
        # The fetch that follows a new binding will settle the id.
        if entry.value and self._bind(id, entry):
            return False
        if not is_merged or (entry.value and id in query.may_have_left):
            schedule.doubt(id, now)
            return False
        return not query.predates_loss

    def _merge(self, query: Query, id: str, entry: Entry, value: Value | None, now: float) -> bool:
        """Take the source's value of one id. Returns false if only another fetch can settle it."""
        store = self.store
        schedule = self.schedule
        covered = value if value and store.covers(entry, value) else None
        update = entry.value if id in query.updated else None
        if update is None:
            is_latest = id not in query.doubted
            if is_latest and self.contradictions.answered(id, value, entry.value, now):
                schedule.recheck(id, now)
            if store.put(id, covered, now) and self._is_only_audited(id):
                self.repaired.add(id)
                # The recheck keeps the id bound, so that an event can still explain the change.
                if not (covered or entry.subscribers):
                    schedule.recheck(id, now)
        elif value is None:
            # The delete may have come before the update, or after it.
            return False
        elif not same(value, update):
            # The higher revision wins. The recheck will show if the source has gone back.
            schedule.recheck(id, now)
            if value.revision > update.revision:
                store.put(id, covered, now)
        return True

    def _is_only_audited(self, id: str) -> bool:
        """Whether an audit is our only reason to think that the value of an id may be wrong."""
        schedule = self.schedule
        if id not in schedule.unverified or schedule.is_stale(id):
            return False
        if any(walk.stale_since < math.inf for walk in self.walks):
            return False
        return not any(map(schedule.is_stale, self.store.selections))

    def listed(self, ids: Iterable[str], now: float) -> None:
        """The source has listed a selector's ids. A listing only ever leads to fetches."""
        self._start_walk(Walk(self._take_listing(list(ids), now)))

    def _take_listing(self, ids: list[str], now: float) -> Iterator[None]:
        """The query stays under way until the last step, so it learns of a loss or unsubscribe."""
        store = self.store
        schedule = self.schedule
        query = schedule.query
        assert query and query.selector
        selector = query.selector
        # A resource that has a binding of its own is kept fresh by that, once we know its labels.
        is_known = selector in store.selections and store.selections[selector].known
        skips_held = is_known and selector != EVERYTHING
        possible_labels: Labels = ()
        if skips_held:
            # A listing shows only one label, so a new id may have any that is followed with it.
            possible_labels = tuple(frozenset().union(*store.selections[selector].subscribers))
        else:
            ids = list(dict.fromkeys([*ids, *store.ids_of(selector)]))

        def add_id(id: str) -> None:
            if selector not in query.wanted or (skips_held and id in store.ids_of(selector)):
                return
            entry = store.entries.setdefault(id, Entry())
            if not (entry.subscribers or entry.value):
                entry.known = False
            if skips_held:
                self.gaps.claimed[id] = possible_labels
            self._bind(id, entry)
            schedule.add_listed(id, selector)

        yield from _in_steps(add_id, ids)
        schedule.answered()
        if selector not in query.wanted:
            return
        if not is_known:
            store.selections[selector].known = True
            self.gaps.first_listed(selector, ids)
        if not query.predates_loss:
            schedule.verified(query, [selector])

    # Entries that a selector brings

    def _bind(self, id: str, entry: Entry) -> bool:
        """Bind an id and then fetch it, if it lacks a binding that it needs. Returns whether so."""
        if entry.bound or EVERYTHING in self.store.selections:
            return False
        entry.bound = True
        self.schedule.bind(id)
        return True

    def _release(self, id: str, now: float) -> bool:
        """After an unsubscribe, drop an id unless it is still covered. Returns whether it was."""
        store = self.store
        entry = store.entries[id]
        if entry.subscribers or (entry.value and store.selects(entry.value.labels)):
            return False
        # The event that would explain a repair will not come now.
        self.repaired.discard(id)
        may_have_another_label = store.selections and self.schedule.is_pending(id)
        if may_have_another_label or id in self._lookups:
            store.clear(id)
            self.schedule.withdraw(id)
            self.schedule.doubt(id, now)
        else:
            self._forget(id)
        return True

    def _forget(self, id: str) -> None:
        self.store.clear(id)
        if self.store.entries.pop(id).bound:
            self._dropped.append(id)
        self.schedule.remove(id)
        self.contradictions.forget(id)
        self.gaps.forget_id(id)


def _in_steps(visit: Callable[[str], None], ids: list[str]) -> Iterator[None]:
    for start in range(0, len(ids), WALK_STEP):
        if start:
            yield
        for id in ids[start : start + WALK_STEP]:
            visit(id)
