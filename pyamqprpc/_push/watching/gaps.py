"""Whether a cache can give a whole answer for an id or for labels. No I/O, threads or clock."""

from collections.abc import Iterable

from pyamqprpc._push.labels import EVERYTHING, Labels, LabelSet, Selector, Subscription

from .schedule import FetchSchedule
from .store import Store


class Gaps:
    """What a cache still lacks, and what it holds but has failed to refresh.

    A resource that is missing from an answer would be taken for a removal, so ``use`` asks here
    first. The lock of the bus's watches guards it.
    """

    def __init__(self, store: Store, schedule: FetchSchedule) -> None:
        # The labels of each followed misfit of which the store has no earlier value.
        self.never_fitted: dict[str, Labels] = {}
        # The labels that an event, a listing or a misfit gives an id, until a fetch settles them.
        self.claimed: dict[str, Labels] = {}
        self._store = store
        self._schedule = schedule
        # For each selector that is still filling, the ids of its first listing that may be unknown.
        self._filling: dict[Selector, dict[str, None]] = {}

    # What the cache tells

    def first_listed(self, selector: Selector, ids: Iterable[str]) -> None:
        self._filling[selector] = dict.fromkeys(ids)
        self.note_filled()

    def note_filled(self) -> None:
        """A selector has filled once every id of its first listing has had an answer."""
        for selector, ids in list(self._filling.items()):
            while ids and not self._is_unanswered(next(reversed(ids))):
                ids.popitem()
            if not ids:
                del self._filling[selector]

    def forget_selector(self, selector: Selector) -> None:
        self._filling.pop(selector, None)

    def forget_id(self, id: str) -> None:
        self.never_fitted.pop(id, None)
        self.claimed.pop(id, None)

    # Questions about something that is followed

    def has_answer(self, key: Subscription) -> bool:
        """Whether the store has had its first answer."""
        store = self._store
        if isinstance(key, str):
            entry = store.entries.get(key)
            return entry.known if entry else store.selections[EVERYTHING].known
        selector = self._selector_of(key)
        is_filled = store.selections[selector].known and selector not in self._filling
        return is_filled and not self._lacks_a_misfit(key)

    def is_outdated(self, key: Subscription) -> bool:
        """Whether the answer needs a fetch or a listing that has failed, or has a misfit."""
        schedule = self._schedule
        # For speed, a cache with no trouble looks no further.
        if not schedule.troubled:
            return False
        if isinstance(key, str):
            return schedule.is_overdue(key) or schedule.is_overdue(EVERYTHING)
        if schedule.is_overdue(self._selector_of(key)) or self._lacks_a_misfit(key):
            return True
        held = self._store.values([Selector(label) for label in key.labels])
        claimants = self.claimed.keys() & schedule.troubled
        joining = (id for id in claimants if key.labels.issubset(self.claimed[id]))
        return any(map(schedule.is_overdue, held)) or any(map(schedule.is_overdue, joining))

    def is_held_up(self, key: Subscription) -> bool:
        """Whether the first answer or a later one has met a failed fetch or a misfit."""
        schedule = self._schedule
        if self.is_outdated(key):
            return True
        if isinstance(key, str):
            return schedule.has_failed(key)
        listed = self._filling.get(self._selector_of(key), {})
        return any(id in listed and self._is_unanswered(id) for id in schedule.failed_ids())

    def _selector_of(self, key: LabelSet) -> Selector:
        return self._store.selector_of(key) or EVERYTHING

    def _lacks_a_misfit(self, key: LabelSet) -> bool:
        """Whether a resource has these labels, and is missing because its data has never fitted."""
        return any(map(key.labels.issubset, self.never_fitted.values()))

    def _is_unanswered(self, id: str) -> bool:
        entry = self._store.entries.get(id)
        return entry is not None and not entry.known and id not in self.never_fitted
