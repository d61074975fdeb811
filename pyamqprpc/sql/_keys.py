"""Between the values of key columns, the text that triggers note, and ids. No I/O.

A *key* is what a trigger notes of a row: the stored value cast to text, or for several columns
those texts, escaped and joined by ``/``. An *id* is the text that watchers use. The two differ only
for a UUID that is stored as 32 hexadecimal digits.
"""

import re
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.mysql import SET
from sqlalchemy.dialects.postgresql import DOMAIN
from sqlalchemy.types import TypeEngine, UserDefinedType

from pyamqprpc._errors import ConfigError
from pyamqprpc._push.resource import split_id

from ._joins import Column, Condition, name_of

MAX_ID_BYTES = 255  # of a routing key
MAX_VALUES = 1000  # in one query
MAX_BRANCHES = 200  # of an OR in one query; SQLite refuses an expression that is 1,000 deep

Query = Any  # A SELECT. The parameters of its type differ between versions of SQLAlchemy.

_UUID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_INTEGER = re.compile("0|-?[1-9][0-9]{0,19}")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Untyped(UserDefinedType[Any]):
    """Sends a value with no cast, so that the database reads it as the type of the column.

    A cast to ``varchar`` would make ``citext`` compare exactly, and keep an index from being used.
    """

    cache_ok = True


class KeyColumn:
    """A column of text, integers or UUIDs, whose values have exactly one spelling each."""

    def __init__(self, what: str, column: Column, dialect: sa.Dialect) -> None:
        self.column = column
        form = form_of(stored_type(column.type, dialect), dialect)
        if form is None:
            raise ConfigError(
                f"{what} must be text, an integer or a UUID, "
                f"but {name_of(column)} is of type {column.type!r}"
            )
        #: What a value looks like when it is cast to text.
        self.form = form
        # This is for speed: its drivers take far longer over many parameters than over one array.
        self._takes_array = dialect.name == "postgresql"

    def is_in(self, parameter: str) -> Condition:
        """A condition with one parameter of this name, whose value ``listed`` gives."""
        is_integer = self.form == "integer"
        # As a bigint, a value beyond the column's range is absent rather than an error.
        type: TypeEngine[Any] = sa.BigInteger() if is_integer else Untyped()
        column = sa.type_coerce(self.column, type)
        if not self._takes_array:
            return column.in_(sa.bindparam(parameter, type_=type, expanding=True))
        array: sa.ColumnElement[Any] = sa.bindparam(parameter, type_=Untyped())
        if is_integer:
            array = sa.cast(array, sa.ARRAY(sa.BigInteger))
        return column.bool_op("=")(sa.func.any(array))

    def listed(self, keys: Sequence[str]) -> object:
        if self._takes_array:
            return array_literal(keys)
        return list(map(int, keys)) if self.form == "integer" else list(keys)


class KeyColumns:
    """The columns of an id, or one side of a join."""

    def __init__(self, what: str, columns: Sequence[Column], dialect: sa.Dialect) -> None:
        self._parts = [KeyColumn(what, column, dialect) for column in columns]
        self.forms = [part.form for part in self._parts]
        self._dialect = dialect
        #: For speed, what ``among`` has made of each query, if there is a single column.
        self._narrowed: weakref.WeakKeyDictionary[Query, Query] = weakref.WeakKeyDictionary()

    def key_of(self, id: str) -> str | None:
        """``None`` if no row that can be published has this id."""
        key = self._stored(id)
        if key is None or not 0 < len(id.encode()) <= MAX_ID_BYTES:
            return None
        return key

    def keys_of(self, ids: list[str]) -> list[str]:
        """The keys of ids for which ``key_of`` has an answer."""
        if "hex" not in self.forms:  # This is for speed.
            return ids
        return [str(self.key_of(id)) for id in ids]

    def id_of(self, key: str) -> str | None:
        """``None`` if a row with this key cannot be published."""
        id = self._spelled(key)
        if id is None or self.key_of(id) != key:
            return None
        return id

    def is_value(self, key: str) -> bool:
        """Whether the columns can hold this key. On SQLite, a trigger may note any junk."""
        spelled = self._spelled(key)
        return spelled is not None and self._stored(spelled) is not None

    def texts_of(self, id: str) -> list[str]:
        """What each column holds of an id for which ``key_of`` has an answer."""
        return self._split(id) or []

    def among(self, query: Query, keys: Sequence[str]) -> Iterator[tuple[Query, dict[str, object]]]:
        """Narrow a query to the rows with these keys, as small statements and their parameters."""
        if len(self._parts) > 1:
            for start in range(0, len(keys), MAX_BRANCHES):
                yield self._among_composite(query, keys[start : start + MAX_BRANCHES])
            return
        [part] = self._parts
        if query not in self._narrowed:
            self._narrowed[query] = query.where(part.is_in("noted_keys"))
        for start in range(0, len(keys), MAX_VALUES):
            values = part.listed(keys[start : start + MAX_VALUES])
            yield self._narrowed[query], {"noted_keys": values}

    def _among_composite(
        self, query: Query, keys: Sequence[str]
    ) -> tuple[Query, dict[str, object]]:
        # Keys that differ only in their last part share a branch, which an index can serve.
        endings = defaultdict(list)
        for key in keys:
            *leading, last = self.texts_of(key)
            endings[tuple(leading)].append(last)
        branches = []
        parameters: dict[str, object] = {}
        for beginning, found in endings.items():
            choices = [*([text] for text in beginning), found]
            tests = []
            for part, texts in zip(self._parts, choices, strict=True):
                name = f"noted_keys_{len(parameters)}"
                parameters[name] = part.listed(texts)
                tests.append(part.is_in(name))
            branches.append(sa.and_(*tests))
        return query.where(sa.or_(*branches)), parameters

    def _stored(self, spelled: str) -> str | None:
        """The key of the values that watchers spell so, if the columns can hold such values."""
        if len(self.forms) == 1:  # This is for speed.
            return stored_text(self.forms[0], spelled, self._dialect)
        texts = self._split(spelled)
        if texts is None:
            return None
        parts = []
        for form, text in zip(self.forms, texts, strict=True):
            part = stored_text(form, text, self._dialect)
            if part is None:
                return None
            parts.append(part)
        return joined(parts)

    def _spelled(self, key: str) -> str | None:
        if "hex" not in self.forms:
            return key
        texts = self._split(key)
        if texts is None:
            return None
        pairs = zip(self.forms, texts, strict=True)
        return joined([_with_dashes(text) if form == "hex" else text for form, text in pairs])

    def _split(self, text: str) -> list[str] | None:
        """The parts of a key or an id, or ``None`` if ``joined`` would not spell them so."""
        if len(self._parts) == 1:
            return [text]
        parts = list(split_id(text))
        if len(parts) != len(self._parts) or joined(parts) != text:
            return None
        return parts


def joined(parts: Sequence[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return "/".join(part.replace("%", "%25").replace("/", "%2F") for part in parts)


def array_literal(texts: Iterable[str]) -> str:
    """An array as PostgreSQL reads it from text, whatever the type of its items."""
    escaped = (text.replace("\\", "\\\\").replace('"', '\\"') for text in texts)
    return '{"' + '","'.join(escaped) + '"}'


def stored_type(type: TypeEngine[Any], dialect: sa.Dialect) -> TypeEngine[Any]:
    """The type as the database has it, without decorators."""
    type = type.dialect_impl(dialect)
    while isinstance(type, (sa.TypeDecorator, DOMAIN)):
        type = type.data_type if isinstance(type, DOMAIN) else type.impl_instance
    return type


def form_of(type: TypeEngine[Any], dialect: sa.Dialect) -> str | None:
    """What a value looks like when it is cast to text, or ``None`` if that is not known."""
    if isinstance(type, sa.Uuid):
        # MariaDB's own type says that it is not native, since the drivers give it as text.
        is_native = type.native_uuid or isinstance(type, sa.UUID)
        return "uuid" if is_native and dialect.supports_native_uuid else "hex"
    if isinstance(type, sa.Integer):
        return "integer"
    if isinstance(type, sa.String) and not isinstance(type, (sa.Enum, SET)):
        return "text"
    return None


def stored_text(form: str, text: str, dialect: sa.Dialect) -> str | None:
    """How the database spells the value that watchers spell so, if there is such a value."""
    # Only MariaDB and MySQL have unsigned integers, and treat NUL as any other character.
    is_mysql = dialect.name in ("mysql", "mariadb")
    if form == "integer":
        limit = 2**64 if is_mysql else 2**63
        is_value = bool(_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < limit
    elif form == "text":
        is_value = not _SURROGATE.search(text) and (is_mysql or "\0" not in text)
    else:
        is_value = bool(_UUID.fullmatch(text))
    if not is_value:
        return None
    return text.replace("-", "") if form == "hex" else text


def _with_dashes(digits: str) -> str:
    return "-".join([digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]])
