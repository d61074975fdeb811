"""The rules that keep a cache equal to its source. No I/O, threads or clock."""

from collections.abc import Iterable, Mapping

from pyamqprpc._push.resource import Selector, Target, Value, same
from pyamqprpc._push.timings import WatchTimings

from .schedule import FetchSchedule
from .store import Entry, OnChange, Selection, Store


class Cache:
    """Merges events and fetches into a store, and tells a schedule what to bind and to fetch.

    Fetches run one at a time, so an answer is never older than the one before, nor than an event
    that arrived before it was asked for. Only an update can be ordered against a cached value; any
    other event puts its id in doubt, for the source to settle. What is older than the cached value
    is dropped, but the id is checked a moment later, in case it is the source that has gone back.

    The watch's lock guards it.
    """

    def __init__(self, timings: WatchTimings, on_change: OnChange) -> None:
        self.store = Store(on_change)
        self.schedule = FetchSchedule(timings)
        self.repaired: set[str] = set()  # found wrong by an audit, with no event to explain it

    def subscribe(self, targets: Iterable[Target], now: float) -> None:
        for target in targets:
            if not self.needs_binding(target):
                self.schedule.add(target, now)
            if isinstance(target, Selector):
                self.store.selections.setdefault(target, Selection()).subscribers += 1
            else:
                self.store.entries.setdefault(target, Entry()).subscribers += 1

    def unsubscribe(self, ids: Iterable[str]) -> list[str]:
        """Returns the ids that are no longer subscribed."""
        gone = []
        for id in ids:
            if entry := self.store.entries.get(id):
                entry.subscribers -= 1
                if not entry.subscribers:
                    gone.append(id)
                    self.repaired.discard(id)  # the event that explains it will not come now
                    self._forget(id)
        return gone

    def subscriptions(self) -> dict[Target, Entry | Selection]:
        by_id = {id: entry for id, entry in self.store.entries.items() if entry.subscribers}
        return {**self.store.selections, **by_id}  # type: ignore[dict-item]

    def needs_binding(self, target: Target) -> bool:
        if isinstance(target, Selector):
            return target in self.store.selections
        entry = self.store.entries.get(target)
        return bool(entry and entry.subscribers)

    def resync(self, now: float, *, rebind: bool) -> None:
        """Events may have been lost. Without ``rebind`` the bindings are known to be intact."""
        if self.schedule.query:
            self.schedule.query.predates_loss = True
        self.repaired.clear()  # this loss may explain them
        for target, state in self.subscriptions().items():
            self.schedule.resync(target, now, rebind=rebind, known=state.known)

    def audit(self) -> None:
        for target in self.subscriptions():
            self.schedule.audit(target)

    def event(self, id: str, value: Value | None, now: float) -> bool:
        """Take an update, or with ``None`` any other event. Returns false for an old revision."""
        store, schedule = self.store, self.schedule
        entry = store.entries.setdefault(id, Entry()) if store.selections else store.entries.get(id)
        if entry is None:
            return True
        self.repaired.discard(id)
        if value is None or entry.value is None:
            schedule.doubt(id, now)
            return True
        newer = value.revision > entry.value.revision
        if newer:
            store.put(id, value)
        elif not same(value, entry.value):
            schedule.recheck(id, now)
            return False
        if schedule.query and id in schedule.query.wanted:
            schedule.query.updated.add(id)
        return newer

    def fetched(self, values: Mapping[str, Value], now: float) -> None:
        """The source has answered. An id that it left out does not exist."""
        store, schedule = self.store, self.schedule
        query = schedule.answered()
        for id in query.ids:
            if id not in query.wanted:
                continue
            entry, value = store.entries[id], values.get(id)
            update = entry.value if id in query.updated else None
            if update is None:
                if store.put(id, value) and self._is_only_audited(id):
                    self.repaired.add(id)
            elif value is None:
                schedule.doubt(id, now)  # the delete may have come before the update, or after it
            elif not same(value, update):
                schedule.recheck(id, now)  # the higher revision wins, unless the source went back
                if value.revision > update.revision:
                    store.put(id, value)
            if not query.predates_loss:
                schedule.verified(id, now)
                if not (entry.subscribers or entry.value or schedule.awaits_fetch(id)):
                    self._forget(id)

    def listed(self, ids: Iterable[str], now: float) -> None:
        """The source has listed a selector's ids. A cached id that it left out is fetched too."""
        query = self.schedule.answered()
        assert query.selector
        for id in ids:
            self.store.entries.setdefault(id, Entry())
        for id in self.store.entries:
            self.schedule.add_listed(id, query.selector)
        self.store.selections[query.selector].known = True
        if not query.predates_loss:
            self.schedule.verified(query.selector, now)

    def _is_only_audited(self, id: str) -> bool:
        """Whether an audit is our only reason to think that its value may be wrong."""
        reasons: list[Target] = [id, *self.store.selections]
        return id in self.schedule.unverified and not any(map(self.schedule.is_stale, reasons))

    def _forget(self, id: str) -> None:
        del self.store.entries[id]
        self.schedule.remove(id)
