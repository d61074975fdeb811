"""Resources as users see them, and as a cache stores them."""

import json
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import msgspec

from pyamqprpc._base import exact_json
from pyamqprpc._errors import EncodeError

from .labels import GivenLabels, Labels, by_name, unflatten

# With a default, a bare `Resource` is a complete annotation.
if TYPE_CHECKING:
    import typing_extensions

    Data = typing_extensions.TypeVar("Data", default=Any)
else:
    Data = TypeVar("Data")

Id = str | int | uuid.UUID | tuple[str | int | uuid.UUID, ...]

# The answer to a fetch wraps the data in a few more levels.
DATA_DEPTH = exact_json.MAX_DEPTH - 10

# This sets a field of a frozen dataclass.
_set_field = object.__setattr__
# The first result for each field that threads are now setting. A lock could be held at a fork.
_being_set: dict[tuple[int, str], object] = {}


def as_id(value: object) -> str:
    """The text of an id. A tuple is a composite key, whose parts are joined by slashes."""
    if type(value) is str:  # The usual case comes first, for speed.
        text = value
    elif isinstance(value, tuple) and len(value) == 1:
        text = _key_text(value[0])
    elif isinstance(value, tuple):
        parts = [_key_text(part).replace("%", "%25").replace("/", "%2F") for part in value]
        text = "/".join(parts)
    else:
        text = _key_text(value)
    if not text:
        raise EncodeError("an id must not be empty")
    return text


def split_id(id: str) -> tuple[str, ...]:
    """The texts of the parts that ``as_id`` has joined."""
    return tuple(part.replace("%2F", "/").replace("%25", "%") for part in id.split("/"))


def _key_text(value: object) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return str(int(value))
    raise EncodeError(
        f"an id must be text, an int or a UUID, or a tuple of those, not {value!r:.80}"
    )


@dataclass(frozen=True, init=False)
class Resource(Generic[Data]):
    """One state of one object.

    ``revision`` is an int that rises with each change of this id and never restarts, not even
    after a delete. ``data`` is any JSON value, or an instance of the type's ``model``. A UUID or an
    int as ``id`` becomes its ``str``, and the parts of a tuple are joined by ``/``, with
    ``%`` and ``/`` in them written as ``%25`` and ``%2F``. ``id_parts`` gives them back.

    ``labels`` are what watches can follow it by. A label's value is text, an int, a UUID, a bool or
    an enum's member, or a list of them, and ``None`` is no label. The attribute maps each name to a
    tuple of text.
    """

    # With slots, an encoder such as orjson reads the attributes, and cannot miss undecoded ones.
    __slots__ = ("__weakref__", "_decode", "_value", "data", "id", "labels", "revision")

    id: str
    revision: int
    data: Data
    labels: Mapping[str, tuple[str, ...]]

    def __init__(
        self, id: Id, revision: int, data: Data, labels: GivenLabels | None = None
    ) -> None:
        id = as_id(id)
        if not isinstance(revision, int) or isinstance(revision, bool):
            raise EncodeError(f"the revision of {id!r:.80} must be an int, not {revision!r:.80}")
        _set_id(self, id)
        _set_revision(self, int(revision))
        _set_data(self, data)
        _set_labels(self, {} if labels is None else by_name(labels))

    @property
    def id_parts(self) -> tuple[str, ...]:
        """The text of each part of a composite key. Use it only for a key of several parts."""
        return split_id(self.id)

    def __hash__(self) -> int:
        return hash((self.id, self.revision, self.data))

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has the decoded fields, and any attributes that a subclass adds."""
        return _fields_of(self) | vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            _set_field(self, name, value)

    # Type checkers must not see these, or they would allow any attribute.
    if not TYPE_CHECKING:

        @property
        def __dict__(self) -> dict[str, Any]:
            """This lets ``vars`` work in spite of the slots."""
            return _fields_of(self)

        def __getattr__(self, name: str) -> Any:
            """Fill in the ``data`` or the ``labels`` of an ``undecoded`` resource."""
            if name == "data":
                return _set_once(self, name, self._decode(self.id, self._value))
            if name == "labels":
                return _set_once(self, name, unflatten(self._value.labels))
            raise AttributeError(f"'Resource' object has no attribute {name!r}")


# For speed these set the slots directly, in half the time of `_set_field`.
_set_id = vars(Resource)["id"].__set__
_set_revision = vars(Resource)["revision"].__set__
_set_data = vars(Resource)["data"].__set__
_set_labels = vars(Resource)["labels"].__set__
_set_value = vars(Resource)["_value"].__set__
_set_decode = vars(Resource)["_decode"].__set__


def _set_once(resource: Resource, name: str, decoded: object) -> object:
    """Set a field and return it. Threads that have decoded it together all get one object."""
    key = (id(resource), name)
    first = _being_set.setdefault(key, decoded)
    try:
        # Another thread may have set the field, and taken its entry out again.
        return object.__getattribute__(resource, name)
    except AttributeError:
        _set_field(resource, name, first)
        return first
    finally:
        _being_set.pop(key, None)


def _fields_of(resource: Resource) -> dict[str, Any]:
    return {name: getattr(resource, name) for name in ("id", "revision", "data", "labels")}


@dataclass(frozen=True)
class Change(Generic[Data]):
    """What ``on_change`` is told.

    ``old`` is ``None`` for a first value. ``new`` is ``None`` for a resource that was deleted, or
    that no longer has a label which the watch follows. Both may be ``None`` after a run that
    raised, or for a revisit. They are equal if the handler runs again for something that it used.
    If the key has several parts, ``id_parts`` gives their texts.
    """

    id: str
    old: Resource[Data] | None
    new: Resource[Data] | None

    @property
    def id_parts(self) -> tuple[str, ...]:
        """The text of each part of a composite key. Use it only for a key of several parts."""
        return split_id(self.id)


Fetch = Callable[[list[Any]], Iterable[Resource[Data]]]
ListIds = Callable[..., Iterable[Id]]


class Value(msgspec.Struct, frozen=True, gc=False):
    """A resource's state with its data as JSON text: compact, and no reader can modify it.

    For speed it is a struct that the garbage collector skips, since a cache holds very many.
    """

    revision: int
    text: str
    labels: Labels = ()
    # JSON text that names the fields which a pydantic model left unset. It is usually empty.
    unset: str = ""


class Answer(NamedTuple):
    """What a fetch found. An id that it answers for and leaves out does not exist."""

    values: Mapping[str, Value]
    # For how many of the first ids it answers, if not for all.
    answered: int | None = None
    # Why the data of some ids does not fit. Only the revision and labels of their values count.
    misfits: Mapping[str, str] = MappingProxyType({})


def undecoded(id: str, value: Value, decode: Callable[[str, Value], Any]) -> Resource:
    """A resource that decodes its data and its labels when they are first read.

    This is for speed, since many readers look at only a few of the resources that they are given.
    """
    resource: Resource = object.__new__(Resource)
    _set_id(resource, id)
    _set_revision(resource, value.revision)
    _set_value(resource, value)
    _set_decode(resource, decode)
    return resource


def same(a: Value | None, b: Value | None) -> bool:
    """Whether two values have the same revision and the same content."""
    if a is None or b is None:
        return a is b
    return a.revision == b.revision and same_content(a, b)


def same_content(a: Value | None, b: Value | None) -> bool:
    """Whether data and labels are equal as JSON, whatever the order of labels and of keys."""
    if a is None or b is None:
        return a is b
    if a.labels != b.labels and set(a.labels) != set(b.labels):
        return False
    return _same_json(a.text, b.text) and _same_json(a.unset or "null", b.unset or "null")


def _same_json(a: str, b: str) -> bool:
    if a == b:
        return True
    first = exact_json.loads(a)
    second = exact_json.loads(b)
    # This quick test settles nearly every case. It takes `true` for `1`, which the next does not.
    if first != second:
        return False
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
