"""What a watch follows, and the values that it holds. No I/O, threads or clock."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from pyamqprpc._push.labels import EVERYTHING, Labels, Selector
from pyamqprpc._push.resource import Value, same

OnChange = Callable[[str, Value | None, Value | None], None]  # an id, its old value and its new


@dataclass(slots=True)
class Entry:
    subscribers: int = 0  # to this id; with none, it is here because of a selector
    bound: bool = False  # it has a binding of its own, or awaits one
    known: bool = False  # the source has answered for it
    value: Value | None = None  # also `None` if it exists, but nothing that we follow covers it


@dataclass(slots=True)
class Selection:
    """A selector that is followed."""

    subscribers: int = 0
    known: bool = False  # the source has listed its ids


class Store:
    """An entry for each id that is or may be followed. The watch's lock guards it."""

    def __init__(self, on_change: OnChange) -> None:
        self.entries: dict[str, Entry] = {}
        self.selections: dict[Selector, Selection] = {}
        self._on_change = on_change
        # The ids that have each label. A lone id stands for itself, which saves 200 bytes.
        self._index: dict[str, str | dict[str, None]] = {}

    @property
    def follows_labels(self) -> bool:
        return bool(self.selections) and EVERYTHING not in self.selections

    def selects(self, labels: Labels) -> bool:
        """Whether a selector covers a resource that has these labels."""
        selections = self.selections
        return EVERYTHING in selections or any(Selector(label) in selections for label in labels)

    def covers(self, entry: Entry, value: Value) -> bool:
        return entry.subscribers > 0 or self.selects(value.labels)

    def ids_of(self, selector: Selector) -> Collection[str]:
        if selector == EVERYTHING:
            return self.entries
        ids = self._index.get(selector.label, ())
        return (ids,) if isinstance(ids, str) else ids

    def values(self, selectors: Collection[Selector]) -> list[tuple[str, Value]]:
        """What is cached under all of these selectors. Only the smallest of them is read."""
        ids, *others = sorted(map(self.ids_of, selectors or [EVERYTHING]), key=len)
        for other in others:
            ids = [id for id in ids if id in other]
        return [(id, value) for id in ids if (value := self.entries[id].value)]

    def put(self, id: str, value: Value | None) -> bool:
        """Set the value of an entry, report it if it differs, and return whether it does."""
        entry = self.entries[id]
        entry.known, old = True, entry.value
        if same(old, value):
            return False
        self._set(id, entry, value)
        self._on_change(id, old, value)
        return True

    def clear(self, id: str) -> None:
        """Make the value of an entry unknown, without reporting it."""
        entry = self.entries[id]
        entry.known = False
        self._set(id, entry, None)

    def _set(self, id: str, entry: Entry, value: Value | None) -> None:
        old, new = entry.value.labels if entry.value else (), value.labels if value else ()
        entry.value = value
        if old != new:
            for label in set(old).difference(new):
                self._unindex(label, id)
            for label in set(new).difference(old):
                ids = self._index.get(label)
                if isinstance(ids, dict):
                    ids[id] = None
                else:
                    self._index[label] = id if ids is None else {ids: None, id: None}

    def _unindex(self, label: str, id: str) -> None:
        ids = self._index[label]
        if isinstance(ids, dict) and len(ids) > 1:
            del ids[id]
        else:
            del self._index[label]
