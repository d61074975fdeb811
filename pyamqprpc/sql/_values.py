"""Between the values of columns and the JSON and labels that they travel as. No I/O."""

import base64
import dataclasses
import datetime
import decimal
import enum
import functools
import json
import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import pydantic
import sqlalchemy as sa
from pydantic_core import to_jsonable_python
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.dialects.postgresql import ranges
from sqlalchemy.types import NullType, TypeEngine

from pyamqprpc._base import exact_json
from pyamqprpc._errors import ConfigError
from pyamqprpc._push.codec import EncodedData
from pyamqprpc._push.labels import GivenLabel
from pyamqprpc._push.resource import DATA_DEPTH
from pyamqprpc._rpc.typed.convert import Converter

from ._joins import Column, Condition, name_of
from ._keys import Untyped, array_literal, form_of, stored_text, stored_type
from ._source import NamedColumn

Path = tuple[str | int, ...]  # The keys and indexes that lead to a value inside the data.

#: The types of column whose values are known to arrive whole, beside arrays of them.
_KNOWN_TYPES = (
    NullType,  # The driver's own value, which is text for a type that the driver does not know.
    sa.BINARY,
    sa.Boolean,
    sa.Date,
    sa.DateTime,
    sa.Float,
    sa.Integer,
    sa.JSON,
    sa.LargeBinary,
    sa.Numeric,
    sa.String,
    sa.Time,
    sa.Uuid,
    sa.VARBINARY,
    ranges.AbstractRange,
    mysql.BIT,
    mysql.LONGBLOB,
    mysql.MEDIUMBLOB,
    mysql.TINYBLOB,
    mysql.YEAR,
    postgresql.BIT,
    postgresql.CIDR,
    postgresql.HSTORE,
    postgresql.INET,
    postgresql.INTERVAL,
    postgresql.MACADDR,
    postgresql.MACADDR8,
    postgresql.MONEY,
    postgresql.OID,
    postgresql.REGCLASS,
    postgresql.REGCONFIG,
    postgresql.TSQUERY,
    postgresql.TSVECTOR,
)
_SECRETS = (pydantic.Secret, pydantic.SecretStr, pydantic.SecretBytes)
_ALREADY_JSON = {str, int, bool, type(None)}
_SPELLED_AS_TEXT = {uuid.UUID, datetime.datetime, datetime.date, decimal.Decimal}
_SORTED_AS_THEY_ARE = ({str}, {int}, {uuid.UUID})


def check_type(type: str, column: Column, dialect: sa.Dialect) -> None:
    stored = stored_type(column.type, dialect)
    if isinstance(stored, sa.ARRAY):
        stored = stored_type(stored.item_type, dialect)
    if isinstance(column.type, sa.PickleType) or not isinstance(stored, _KNOWN_TYPES):
        raise ConfigError(
            f"{type}: {name_of(column)} is of type {column.type.__class__.__name__}, which is not "
            "known to arrive whole. Leave it out, or convert it in load"
        )


def encoded(value: Any, what: str) -> EncodedData:
    """The JSON of data that has no model. It says where it holds bytes, for a reader with one."""
    bytes_paths: list[Path] = []
    text = exact_json.dumps(_as_json(value, (), bytes_paths), what, DATA_DEPTH)
    return EncodedData(text, json.dumps({".bytes": bytes_paths}) if bytes_paths else "")


def is_plain(columns: Iterable[Sequence[Any]]) -> bool:
    """Whether records of these columns are JSON as they are, so that ``encoded_plain`` will do.

    This is for speed: one check of a whole batch takes a fraction of the time of one for each row.
    """
    for values in columns:
        try:
            msgspec.json.encode(values)  # It stops at a cycle, which the check below would follow.
        except Exception:
            return False
        if not exact_json.is_plain(values, DATA_DEPTH - 1):
            return False
    return True


def encoded_plain(value: Any) -> EncodedData:
    return EncodedData(msgspec.json.encode(value).decode(), "")


def spelled(values: list[Any]) -> list[Any]:
    """Turn a column of UUIDs, dates, decimals or enums, or of lists of them, into JSON.

    This is for speed. Any other column stays as it is, and is left to ``encoded``.
    """
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        kinds = {type(item) for each in values for item in each or ()}
    if kinds <= _SPELLED_AS_TEXT:
        texts: list[Any] = to_jsonable_python(values)
        return texts
    if all(issubclass(kind, enum.Enum) for kind in kinds):
        return list(map(as_json, values))
    return values


def as_json(value: Any) -> Any:
    """The value as plain JSON values. Raises ``ValueError`` if it would not arrive whole."""
    return _as_json(value, (), [])


def _as_json(value: Any, path: Path, bytes_paths: list[Path]) -> Any:
    # The usual types come first, for speed.
    if type(value) in _ALREADY_JSON:
        return value
    if type(value) in _SPELLED_AS_TEXT:
        return to_jsonable_python(value)
    if isinstance(value, float):
        return _as_number(value)
    if isinstance(value, (list, tuple)):
        if _ALREADY_JSON.issuperset(map(type, value)):
            return list(value)
        return [_as_json(item, (*path, index), bytes_paths) for index, item in enumerate(value)]
    if isinstance(value, (dict, Mapping)):
        plain = {}
        for key, item in value.items():
            name = key if type(key) is str else _as_key(key)
            is_json = type(item) in _ALREADY_JSON
            plain[name] = item if is_json else _as_json(item, (*path, name), bytes_paths)
        return plain
    if isinstance(value, (set, frozenset)):
        nulls = [None] if None in value else []
        return _as_json([*sorted_once(list(value)), *nulls], path, bytes_paths)
    if isinstance(value, (bytes, bytearray, memoryview)):
        bytes_paths.append(path)
        return base64.urlsafe_b64encode(value).decode()
    if isinstance(value, _SECRETS):
        raise ValueError(f"a {type(value).__name__} would arrive as asterisks; unwrap it")
    if isinstance(value, pydantic.BaseModel):
        return _converter(type(value)).dump(value, type(value).__name__)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _as_json(fields, path, bytes_paths)
    return to_jsonable_python(value)


def _as_key(key: object) -> str:
    [text] = to_jsonable_python({key: None})
    return str(text)


def _as_number(value: float) -> float | str:
    """JSON has no infinities and no NaN, so these go as the text that ``to_jsonb`` gives."""
    if math.isfinite(value):
        return value
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"


@functools.lru_cache(maxsize=256)
def _converter(model: type) -> Converter:
    return Converter(model, model.__name__)


def sorted_once(values: list[Any]) -> list[Any]:
    """The values in order, without nulls or repeats.

    Python sorts them, so the order is the same under any collation. Values that have no order, such
    as JSON objects, are sorted by their text.
    """
    values = [value for value in values if value is not None]
    if set(map(type, values)) in _SORTED_AS_THEY_ARE:  # The usual case comes first, for speed.
        return sorted(set(values))
    by_text = {repr(as_json(value)): value for value in values}
    ordered = [by_text[text] for text in sorted(by_text)]
    try:
        return sorted(ordered, key=_underlying)
    except (TypeError, ArithmeticError):  # The second is what a Decimal's NaN raises.
        return ordered


def _underlying(value: Any) -> Any:
    return value.value if isinstance(value, enum.Enum) else value


class LabelColumn:
    """A column that is a label. A label's text is the value as the data spells it."""

    def __init__(self, type: str, named: NamedColumn, dialect: sa.Dialect, pads: bool) -> None:
        """``pads`` says whether the database pads a ``char(n)`` with spaces."""
        self.named = named
        self._dialect = dialect
        declared = named.column.type
        stored = stored_type(declared, dialect)
        self._is_array = isinstance(stored, sa.ARRAY)
        #: Whether a decorator may give other values than the database holds.
        self.is_converted = _converts(declared, dialect)
        if isinstance(stored, sa.ARRAY):
            self.is_converted |= _converts(stored.item_type, dialect)
            declared = stored.item_type
            stored = stored_type(declared, dialect)
        self._is_padded = pads and isinstance(declared, (sa.CHAR, sa.NCHAR))
        self._form = form_of(stored, dialect)
        self._is_boolean = isinstance(stored, sa.Boolean)
        #: For integers, the largest that the column surely can hold.
        self._largest = _largest_integer(declared)
        #: For an enum or a boolean, what the database holds for each label.
        self._stored_names: dict[str, str] | None = None
        if isinstance(stored, sa.Enum):
            enum_type: TypeEngine[Any] = stored
            store = enum_type.bind_processor(dialect) or str
            members = stored.enum_class or stored.enums
            self._stored_names = {_text(member): store(member) for member in members}
        elif isinstance(stored, sa.Boolean):
            # Every database reads these as booleans, or as the integers that it has instead.
            self._stored_names = {"true": "1", "false": "0"}
        elif not self._form:
            raise ConfigError(
                f"{type}: a label must be text, an integer, a UUID, a boolean, an enum or an array "
                f"of them, but {name_of(named.column)} is of type {named.column.type!r}"
            )

    def of_each(self, values: Sequence[Any]) -> Sequence[GivenLabel]:
        """The label or labels that each of these values of the column gives."""
        if not self._is_padded and {str, type(None)}.issuperset(map(type, values)):
            return values  # The usual case comes first, for speed.
        return list(map(self.texts, values))

    def texts(self, value: Any) -> list[str]:
        """The labels that a value of the column gives, or a list of such values."""
        if type(value) is str and not self._is_padded:  # The usual case comes first, for speed.
            return [value]
        if value is None:
            return []
        if isinstance(value, (list, tuple)):
            return [text for item in value for text in self.texts(item)]
        text = _text(value)
        if self._is_padded and text.endswith(" "):
            return [text, text.rstrip(" ")]
        return [text]

    def may_have(self, text: str) -> Condition:
        """A condition that every row with this label meets. ``texts`` has the last word."""
        column = self.named.column
        if self.is_converted:  # Nothing says which stored values the decorator reads so.
            return column.is_not(None)
        if self._stored_names is not None:
            stored = self._stored_names.get(text)
        else:
            stored = stored_text(str(self._form), text, self._dialect)
        if stored is None:
            return sa.false()
        if self._is_boolean and text == "true" and not self._is_array:
            # Where a boolean is an integer, any but 0 reads as true.
            return sa.type_coerce(column, Untyped) != "0"
        if self._is_array and self._form == "integer" and abs(int(stored)) > self._largest:
            # The array's literal below would be an error for a value beyond the items' range.
            return sa.literal(int(stored), sa.BigInteger) == sa.any_(column)
        if self._is_array:
            # A GIN index serves this operator, and does not serve `= ANY`.
            return sa.type_coerce(column, Untyped).bool_op("@>")(array_literal([stored]))
        if self._form == "integer":
            return sa.type_coerce(column, sa.BigInteger) == int(stored)
        return sa.type_coerce(column, Untyped) == stored


def _largest_integer(type: TypeEngine[Any]) -> int:
    if isinstance(type, sa.BigInteger):
        return 2**63 - 1
    return 2**15 - 1 if isinstance(type, sa.SmallInteger) else 2**31 - 1


def _converts(type: TypeEngine[Any], dialect: sa.Dialect) -> bool:
    """Whether it is a decorator that changes what it reads. One over a UUID spells it the same."""
    if not isinstance(type, sa.TypeDecorator) or isinstance(stored_type(type, dialect), sa.Uuid):
        return False
    hooks = ("process_result_value", "result_processor")
    own = type.__class__
    return any(getattr(own, hook) is not getattr(sa.TypeDecorator, hook) for hook in hooks)


def _text(value: object) -> str:
    plain = value if type(value) in _ALREADY_JSON else as_json(value)
    if isinstance(plain, bool):
        return "true" if plain else "false"
    return str(plain)
