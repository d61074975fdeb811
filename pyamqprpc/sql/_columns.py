"""Between a column's values and the text that ids and labels travel as. No I/O."""

import re
import uuid
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import DOMAIN
from sqlalchemy.types import TypeEngine

from pyamqprpc._errors import ConfigError

from ._source import Column, Source

MAX_ID_BYTES = 255  # of a routing key

_UUID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_INTEGER = re.compile("0|-?[1-9][0-9]{0,18}")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class IdColumn:
    """A source's id column.

    An *id* is the text that watchers use. A *key* is the stored value cast to text, which is what
    triggers note. The two differ only for a UUID that is stored as 32 hexadecimal digits.
    """

    def __init__(self, source: Source, dialect: sa.Dialect) -> None:
        self.column = column = source._id
        self.key = sa.cast(column, sa.Text)
        self._type = _stored_type(column.type, dialect)
        self._form = _form(self._type, dialect)
        if not self._form:
            raise ConfigError(
                f"{source.type}: an id must be text, an integer or a UUID, "
                f"but {column} is of type {column.type!r}"
            )
        for part in source._parts:
            if _form(_stored_type(part.type, dialect), dialect) != self._form:
                raise ConfigError(
                    f"{source.type}: the part {part} must hold ids as {column} does, "
                    f"but it is of type {part.type!r}, not {column.type!r}"
                )

    def key_of(self, id: str) -> str | None:
        """``None`` if no row that can be published has this id."""
        if not _is_value(self._type, id) or not 0 < len(id.encode()) <= MAX_ID_BYTES:
            return None
        return id.replace("-", "") if self._form == "hex" else id

    def id_of(self, key: str) -> str | None:
        """``None`` if a row with this key cannot be published."""
        id = key
        if self._form == "hex":
            id = "-".join([key[:8], key[8:12], key[12:16], key[16:20], key[20:]])
        return id if self.key_of(id) == key else None

    def among(self, ids: list[str]) -> sa.ColumnElement[bool]:
        return sa.type_coerce(self.column, self._type).in_([_parse(self._type, id) for id in ids])


class LabelColumn:
    """A column that is a label. An enum's label is its member's value, as in the data."""

    def __init__(self, source: Source, column: Column, dialect: sa.Dialect) -> None:
        stored = _stored_type(column.type, dialect)
        self._is_array = isinstance(stored, sa.ARRAY)
        self._type = stored
        if isinstance(stored, sa.ARRAY):
            self._type = _stored_type(stored.item_type, dialect)
            stored = sa.ARRAY(self._type)
        self.stored = sa.type_coerce(column, stored)
        self._members: dict[str, object] | None = None
        if isinstance(self._type, sa.Enum):
            members = self._type.enum_class or self._type.enums
            self._members = {_text(member): member for member in members}
        elif not _form(self._type, dialect):
            raise ConfigError(
                f"{source.type}: a label must be text, an integer, a UUID, an enum or an array of "
                f"them, but {column} is of type {column.type!r}"
            )

    def texts(self, value: Any) -> list[str]:
        values = value if isinstance(value, list) else [value]
        return [_text(each) for each in values if each is not None]

    def has(self, text: str) -> sa.ColumnElement[bool]:
        if not (text in self._members if self._members else _is_value(self._type, text)):
            return sa.false()
        value = self._members[text] if self._members else _parse(self._type, text)
        bound = sa.literal(value, self._type)
        return bound == (sa.any_(self.stored) if self._is_array else self.stored)


def _stored_type(type: TypeEngine[Any], dialect: sa.Dialect) -> TypeEngine[Any]:
    """The type as the database has it, without decorators."""
    type = type.dialect_impl(dialect)
    while isinstance(type, (sa.TypeDecorator, DOMAIN)):
        type = type.data_type if isinstance(type, DOMAIN) else type.impl_instance
    if isinstance(type, sa.Integer):
        return sa.BigInteger()  # so that a value beyond the column's range is absent, not an error
    if isinstance(type, sa.Uuid):
        return sa.Uuid(native_uuid=type.native_uuid)
    return type


def _form(type: TypeEngine[Any], dialect: sa.Dialect) -> str | None:
    """What a value looks like when it is cast to text, or ``None`` if that is not known."""
    if isinstance(type, sa.Uuid):
        return "uuid" if type.native_uuid and dialect.supports_native_uuid else "hex"
    if isinstance(type, sa.Integer):
        return "integer"
    return "text" if isinstance(type, sa.String) and not isinstance(type, sa.Enum) else None


def _is_value(type: TypeEngine[Any], text: str) -> bool:
    """Whether the type has a value that is written exactly so."""
    if isinstance(type, sa.Uuid):
        return bool(_UUID.fullmatch(text))
    if isinstance(type, sa.Integer):
        return bool(_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < 2**63
    return not _UNSTORABLE.search(text)


def _parse(type: TypeEngine[Any], text: str) -> object:
    if isinstance(type, sa.Uuid):
        return uuid.UUID(text)
    return int(text) if isinstance(type, sa.Integer) else text


def _text(value: object) -> str:
    return str(getattr(value, "value", value))
