"""Resources as users see them, and as a cache stores them."""

import json
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyamqprpc import _json
from pyamqprpc._errors import EncodeError

Id = str | int | uuid.UUID

DATA_DEPTH = _json.MAX_DEPTH - 10  # a fetch's answer wraps the data in a few more levels


def as_id(value: object) -> str:
    if isinstance(value, (uuid.UUID, int)) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise EncodeError(f"an id must be text, an int or a UUID, not {value!r:.80}")
    if not value:
        raise EncodeError("an id must not be empty")
    return str.__str__(value)


@dataclass(frozen=True, slots=True, init=False)
class Resource:
    """One state of one object.

    ``revision`` is an int that rises with each change of this id and never restarts, not even
    after a delete. ``data`` is any JSON value. A UUID or an int as ``id`` becomes its ``str``.
    """

    id: str
    revision: int
    data: Any

    def __init__(self, id: Id, revision: int, data: Any) -> None:
        object.__setattr__(self, "id", as_id(id))
        if not isinstance(revision, int) or isinstance(revision, bool):
            raise EncodeError(
                f"the revision of {self.id!r:.80} must be an int, not {revision!r:.80}"
            )
        object.__setattr__(self, "revision", int(revision))
        object.__setattr__(self, "data", data)


@dataclass(frozen=True, slots=True)
class Change:
    """What ``on_change`` is told. ``old`` is ``None`` for a first value, ``new`` for a delete."""

    id: str
    old: Resource | None
    new: Resource | None


Fetch = Callable[[list[str]], Iterable[Resource]]
ListIds = Callable[[], Iterable[Id]]


class Value(NamedTuple):
    """A resource's state with its data as JSON text: compact, and no reader can modify it."""

    revision: int
    text: str


class Selector(NamedTuple):
    """A set of resources that a watch follows without knowing their ids."""

    label: str


EVERYTHING = Selector("")

Target = str | Selector  # what can be subscribed to, bound and fetched: an id or a selector


def to_value(resource: Resource) -> Value:
    what = f"the data of {resource.id!r:.80}"
    return Value(resource.revision, _json.dumps(resource.data, what, DATA_DEPTH))


def to_resource(id: str, value: Value | None) -> Resource | None:
    return value and Resource(id, value.revision, _json.loads(value.text))


def same(a: Value | None, b: Value | None) -> bool:
    """Whether two values are equal, whatever the order of the keys in their data."""
    if a == b:
        return True
    if a is None or b is None or a.revision != b.revision:
        return False
    return len({json.dumps(json.loads(value.text), sort_keys=True) for value in (a, b)}) == 1
