"""Which writes to other tables reach a tapped table through foreign keys. No I/O.

InnoDB fires no trigger for a row that a cascade deletes or updates. So each table at which a
cascade can begin gets a trigger that looks down the keys beforehand. This module says where it must
look.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pyamqprpc.sql._taps import Tap

ACTIONS = ("CASCADE", "SET NULL")  # The other rules of a key write nothing.
MAX_DEPTH = 15  # InnoDB fails a cascade that goes deeper.
MAX_EFFECTS = 60  # In one trigger. Keys that form several circles would otherwise lead to millions.


class ForeignKey(NamedTuple):
    table: str
    columns: tuple[str, ...]
    #: An index of ``table`` that begins with ``columns``.
    index_name: str
    #: It is ``None`` for the connection's own database.
    parent_schema: str | None
    parent: str
    parent_columns: tuple[str, ...]
    #: Whether those are the parent's primary key.
    is_to_primary: bool
    on_delete: str
    on_update: str


#: The columns that an update sets. Each takes the new value of the column of the first table that
#: is named here, or else null.
Assigned = Mapping[str, str | None]


@dataclass
class Effect:
    """What a cascade does to the rows of one table."""

    #: The keys that lead from the first table down to these rows.
    path: tuple[ForeignKey, ...]
    #: It is ``None`` if the rows are deleted.
    assigned: Assigned | None
    #: Whether the tap must note the rows.
    is_noted: bool = False
    #: What this does in turn, as far as it matters to the tap.
    below: list["Effect"] = field(default_factory=list)
    #: Whether the cascade goes on from here, beyond the depth that the trigger follows.
    is_cut_off: bool = False


def effects(tap: Tap, keys: Sequence[ForeignKey], table: str, verb: str) -> list[Effect]:
    """What a ``DELETE`` or an ``UPDATE`` of ``table`` does that the tap must hear of.

    ``keys`` are the cascading keys of the tapped table and of all the tables above it.
    """
    assigned = None
    if verb == "UPDATE":
        own_keys = [key for key in keys if key.parent == table]
        assigned = {name: name for key in own_keys for name in key.parent_columns}
    found: list[Effect] = []
    for depth in range(1, MAX_DEPTH + 1):
        deeper = _below(tap, keys, table, Effect((), assigned), depth)
        everything = list(walk(deeper))
        if found and len(everything) > MAX_EFFECTS:
            break
        found = deeper
        if not any(effect.is_cut_off for effect in everything):
            break
    return found


def reaches(tap: Tap, column: str, on_delete: str | None, on_update: str | None) -> bool:
    """Whether a foreign key with these rules, on this column of the tap, can change a resource."""
    on_delete = (on_delete or "").upper()
    on_update = (on_update or "").upper()
    if on_delete == "CASCADE":
        return True
    is_assigned = on_delete in ACTIONS or on_update in ACTIONS
    return is_assigned and _shows({column: None}, tap.compared)


def walk(effects: Sequence[Effect]) -> Iterator[Effect]:
    for effect in effects:
        yield effect
        yield from walk(effect.below)


def _below(
    tap: Tap, keys: Sequence[ForeignKey], table: str, cause: Effect, depth: int
) -> list[Effect]:
    found = []
    for effect in _next_effects(keys, table, cause):
        reached = effect.path[-1].table
        effect.is_noted = reached == tap.table and _shows(effect.assigned, tap.compared)
        if depth > 1:
            effect.below = _below(tap, keys, reached, effect, depth - 1)
        else:
            effect.is_cut_off = any(_next_effects(keys, reached, effect))
        if effect.is_noted or effect.below or effect.is_cut_off:
            found.append(effect)
    return found


def _next_effects(keys: Sequence[ForeignKey], table: str, cause: Effect) -> Iterator[Effect]:
    for key in keys:
        if key.parent != table:
            continue
        path = (*cause.path, key)
        if cause.assigned is None:
            if key.on_delete == "CASCADE":
                yield Effect(path, None)
            elif key.on_delete == "SET NULL":
                yield Effect(path, dict.fromkeys(key.columns))
            continue
        pairs = zip(key.columns, key.parent_columns, strict=True)
        copied = {own: cause.assigned[other] for own, other in pairs if other in cause.assigned}
        if copied and key.on_update == "CASCADE":
            yield Effect(path, copied)
        elif copied and key.on_update == "SET NULL":
            yield Effect(path, dict.fromkeys(key.columns))


def _shows(assigned: Assigned | None, compared: Collection[str] | None) -> bool:
    """Whether a write can change a resource."""
    if assigned is None or compared is None:
        return True
    return any(name in compared for name in assigned)
