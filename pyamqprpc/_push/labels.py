"""Labels, and the selectors by which a watch follows them. No I/O, threads or clock."""

import enum
import uuid
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from pyamqprpc._errors import EncodeError

LabelValue = str | int | uuid.UUID | enum.Enum
GivenLabel = LabelValue | Sequence[LabelValue | None] | Set[LabelValue] | None
GivenLabels = Mapping[str, GivenLabel]

#: Inside the library a label is the text ``name=value``, and a resource has a tuple of them.
Labels = tuple[str, ...]


class Selector(NamedTuple):
    """A set of resources that a watch follows without knowing their ids: those with a label."""

    label: str

    @property
    def arguments(self) -> dict[str, str]:
        """What ``list_ids`` is called with."""
        name, _, value = self.label.partition("=")
        return {name: value} if name else {}


EVERYTHING = Selector("")
# This is only ever bound, to hear of changes whose labels are not given.
ANY_LABEL = Selector("any")

#: What can be bound and fetched: an id or a selector.
Target = str | Selector


@dataclass(frozen=True, slots=True)
class LabelSet:
    """The resources that have every one of some labels."""

    labels: frozenset[str]
    # The label by which they are routed and listed. Their order means nothing else.
    first: str = field(compare=False)

    @classmethod
    def of(cls, given: Mapping[str, object]) -> "LabelSet":
        labels = [as_label(name, value) for name, value in given.items()]
        return cls(frozenset(labels), labels[0])


#: What a watch can follow: an id or some labels.
Subscription = str | LabelSet


def as_label(name: object, value: object) -> str:
    return f"{checked_name(name)}={_text(name, value)}"


def by_name(given: object) -> dict[str, tuple[str, ...]]:
    """Check labels as users give them, and return the texts of each name that has any."""
    # `dict` is named for speed, since a check against `Mapping` is slow.
    if not isinstance(given, (dict, Mapping)):
        raise EncodeError(f"labels must be a dict from names to values, not {given!r:.80}")
    labels: dict[str, tuple[str, ...]] = {}
    for name, values in given.items():
        # For speed, a plain name with one plain text or int needs no further check.
        if type(values) in (str, int) and type(name) is str and name and "=" not in name:
            labels[name] = (str(values),)
        elif isinstance(values, (list, tuple, set, frozenset)):
            texts = [_text(name, value) for value in values if value is not None]
            if isinstance(values, (set, frozenset)):
                texts.sort()
            if texts:
                labels[checked_name(name)] = tuple(dict.fromkeys(texts))
        elif values is not None:
            labels[checked_name(name)] = (_text(name, values),)
    return labels


def flatten(labels: Mapping[str, Iterable[str]]) -> Labels:
    flat = []
    for name, values in labels.items():
        for value in values:
            flat.append(f"{name}={value}")
    return tuple(flat)


def unflatten(labels: Labels) -> dict[str, tuple[str, ...]]:
    grouped: dict[str, list[str]] = {}
    for label in labels:
        name, _, value = label.partition("=")
        grouped.setdefault(name, []).append(value)
    return {name: tuple(values) for name, values in grouped.items()}


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name or "=" in name:
        raise EncodeError(f"a label's name must be text without '=', not {name!r:.80}")
    return name if type(name) is str else str.__str__(name)


def _text(name: object, value: object) -> str:
    if isinstance(value, str):
        return value if type(value) is str else str.__str__(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, enum.Enum):
        return _text(name, value.value)
    raise EncodeError(
        f"a value of the label {name!r:.80} must be text, an int, a UUID, a bool or an enum's "
        f"member, not {value!r:.80}"
    )
