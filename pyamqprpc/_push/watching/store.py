"""What a watch follows, and the values that it holds. No I/O, threads or clock."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import msgspec

from pyamqprpc._push.labels import EVERYTHING, Labels, LabelSet, Selector, Subscription
from pyamqprpc._push.resource import Value, same

# The callback for a change is given the id, its old value, its new value and the time.
OnValue = Callable[[str, Value | None, Value | None, float], None]


class Entry(msgspec.Struct, gc=False):
    """An id that is followed, or that may be. For speed, the garbage collector skips it."""

    # How many subscriptions name this id. With none, a selector or a lookup has brought it.
    subscribers: int = 0
    # Whether the id has a binding of its own, or awaits one.
    bound: bool = False
    # Whether the source has answered for the id.
    known: bool = False
    # The value is also `None` if the resource exists, but nothing that we follow covers it.
    value: Value | None = None


@dataclass(slots=True)
class FollowedSelector:
    """A selector that is followed."""

    # How many subscriptions there are to each set of labels that is routed by this selector.
    subscribers: Counter[frozenset[str]] = field(default_factory=Counter)
    # Whether the source has listed its ids since the latest of those sets was added.
    known: bool = False


class Store:
    """An entry for each id that is or may be followed. The lock of the bus's watches guards it."""

    def __init__(self, on_value: OnValue) -> None:
        self.entries: dict[str, Entry] = {}
        self.selections: dict[Selector, FollowedSelector] = {}
        self._on_value = on_value
        # The ids that have each label. A lone id stands for itself, which saves 200 bytes.
        self._index: dict[str, str | dict[str, None]] = {}

    @property
    def follows_labels(self) -> bool:
        return bool(self.selections) and EVERYTHING not in self.selections

    def selects(self, labels: Labels) -> bool:
        """Whether a selector covers a resource that has these labels."""
        if EVERYTHING in self.selections:
            return True
        for label in labels:
            selection = self.selections.get(Selector(label))
            if selection and any(wanted.issubset(labels) for wanted in selection.subscribers):
                return True
        return False

    def covers(self, entry: Entry, value: Value) -> bool:
        return entry.subscribers > 0 or self.selects(value.labels)

    def selector_of(self, key: LabelSet) -> Selector | None:
        """The selector that routes the subscriptions to these labels, if there are any."""
        for selector in map(Selector, key.labels):
            selection = self.selections.get(selector)
            if selection and key.labels in selection.subscribers:
                return selector
        return None

    def subscribers(self, key: Subscription) -> int:
        if isinstance(key, str):
            entry = self.entries.get(key)
            return entry.subscribers if entry else 0
        selector = self.selector_of(key)
        return self.selections[selector].subscribers[key.labels] if selector else 0

    def value(self, id: str) -> Value | None:
        entry = self.entries.get(id)
        return entry.value if entry else None

    def ids_of(self, selector: Selector) -> Collection[str]:
        if selector == EVERYTHING:
            return self.entries
        ids = self._index.get(selector.label, ())
        return (ids,) if isinstance(ids, str) else ids

    def values(self, selectors: Collection[Selector]) -> dict[str, Value]:
        """What is cached under all of these selectors. Only the smallest of them is read."""
        ids, *others = sorted(map(self.ids_of, selectors or [EVERYTHING]), key=len)
        for other in others:
            ids = [id for id in ids if id in other]
        return {id: value for id in ids if (value := self.entries[id].value)}

    def put(self, id: str, value: Value | None, now: float) -> bool:
        """Set the value of an entry, report it if it differs, and return whether it does."""
        entry = self.entries[id]
        entry.known = True
        old = entry.value
        if same(old, value):
            return False
        self._set(id, entry, value)
        self._on_value(id, old, value, now)
        return True

    def clear(self, id: str) -> None:
        """Make the value of an entry unknown, without reporting it."""
        entry = self.entries[id]
        entry.known = False
        self._set(id, entry, None)

    def _set(self, id: str, entry: Entry, value: Value | None) -> None:
        old_labels = entry.value.labels if entry.value else ()
        new_labels = value.labels if value else ()
        entry.value = value
        # For speed, a first value needs no comparison of sets.
        if not old_labels:
            for label in new_labels:
                self._add_to_index(label, id)
        elif old_labels != new_labels:
            for label in set(old_labels).difference(new_labels):
                self._remove_from_index(label, id)
            for label in set(new_labels).difference(old_labels):
                self._add_to_index(label, id)

    def _add_to_index(self, label: str, id: str) -> None:
        ids = self._index.get(label)
        if ids is None:
            self._index[label] = id
        elif isinstance(ids, str):
            self._index[label] = {ids: None, id: None}
        else:
            ids[id] = None

    def _remove_from_index(self, label: str, id: str) -> None:
        ids = self._index[label]
        if isinstance(ids, dict) and len(ids) > 1:
            del ids[id]
        else:
            del self._index[label]
