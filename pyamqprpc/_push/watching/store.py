"""What a watch follows, and the values that it holds. No I/O, threads or clock."""

from collections.abc import Callable
from dataclasses import dataclass

from pyamqprpc._push.resource import Selector, Value, same

OnChange = Callable[[str, Value | None, Value | None], None]  # an id, its old value and its new


@dataclass(slots=True)
class Entry:
    subscribers: int = 0  # to this id; with none, it is here because of a selector
    known: bool = False  # the source has answered for it
    value: Value | None = None


@dataclass(slots=True)
class Selection:
    """A selector that is followed."""

    subscribers: int = 0
    known: bool = False  # the source has listed its ids


class Store:
    """An entry for each id that is followed. The watch's lock guards it."""

    def __init__(self, on_change: OnChange) -> None:
        self.entries: dict[str, Entry] = {}
        self.selections: dict[Selector, Selection] = {}
        self._on_change = on_change

    def put(self, id: str, value: Value | None) -> bool:
        """Set the value of an entry, report it if it differs, and return whether it does."""
        entry = self.entries[id]
        entry.known = True
        if same(entry.value, value):
            return False
        old, entry.value = entry.value, value
        self._on_change(id, old, value)
        return True
