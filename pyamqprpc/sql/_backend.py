"""What differs between the databases."""

import abc
import hashlib
import re
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError

from ._source import Column, Source

VERSION = 1  # of our tables and triggers. Any change to their statements needs a new one.

# A later version replaces this constraint, so that our statements fail with its name.
VERSION_COLUMN = (
    "version integer PRIMARY KEY "
    f'CONSTRAINT "these tables need a newer pyamqprpc" CHECK (version = {VERSION})'
)


class Backend(abc.ABC):
    """The SQL of one database. It has no state, so any thread may use it.

    Our tables are ``notes``, ``revisions``, ``sources`` and ``version``, each behind ``prefix``.
    """

    prefix: str
    each: str  # the function that turns a JSON object into rows of ``key`` and ``value``
    oldest_age: str  # the seconds since the least ``noted_at``, as an aggregate
    delete_notes: str  # of ``:type``, the oldest of each key, as many as the JSON ``:counts`` says

    @abc.abstractmethod
    def create_tables(self) -> list[str]:
        """Each statement does nothing if its object exists."""

    @abc.abstractmethod
    def drop_tables(self) -> list[str]: ...

    @abc.abstractmethod
    def has_tables(self, connection: sa.Connection) -> bool: ...

    @abc.abstractmethod
    def create_triggers(self, source: Source) -> list[str]:
        """They replace the source's earlier triggers."""

    @abc.abstractmethod
    def drop_triggers(self, connection: sa.Connection, source: Source) -> list[str]:
        """All that the source has, also from an earlier definition of it."""

    @abc.abstractmethod
    def has_triggers(self, connection: sa.Connection, source: Source) -> bool:
        """Whether all that ``create_triggers`` makes is in place and enabled."""

    @abc.abstractmethod
    def exclude_installers(self, connection: sa.Connection) -> None:
        """Wait for other installers, and keep them out until the transaction ends."""

    @abc.abstractmethod
    def begin_snapshot(self, connection: sa.Connection, source: Source) -> None: ...

    @abc.abstractmethod
    def begin_write(self, connection: sa.Connection, *, patient: bool) -> None:
        """Unless it is ``patient``, the transaction soon gives up waiting for a lock."""

    @abc.abstractmethod
    def autocommit(self, connection: sa.Connection) -> AbstractContextManager[object]:
        """A block in which a query runs with no statement before or after it."""

    @abc.abstractmethod
    def by_index(self, connection: sa.Connection) -> AbstractContextManager[object]:
        """A block of a transaction in which queries use indexes, whatever the statistics say."""

    @abc.abstractmethod
    def is_busy(self, error: BaseException) -> bool:
        """Whether a statement gave up waiting for a lock."""

    @abc.abstractmethod
    def prepare(self, driver_connection: Any) -> None:
        """Set up a new connection of our own."""

    @abc.abstractmethod
    def literal(self, text: str) -> str:
        """It holds no ``%`` or ``:``, which drivers and migration tools take for parameters."""

    @abc.abstractmethod
    def packed(self, value: str) -> str:
        """SQL for the key of this SQL value, in the form in which our tables hold it."""

    @abc.abstractmethod
    def packed_column(self, column: Column) -> sa.ColumnElement[str]:
        """The same for a query that SQLAlchemy builds."""

    @abc.abstractmethod
    def pack(self, key: str) -> str: ...

    @abc.abstractmethod
    def unpack(self, packed: str) -> str: ...

    def quote(self, name: str) -> str:
        return '"{}"'.format(name.replace('"', '""'))

    def table_of(self, column: Column) -> str:
        names = filter(None, (column.table.schema, column.table.name))
        return ".".join(map(self.quote, names))

    def note(self, source: Source, keys: str) -> str:
        """The statement that notes what the query ``keys`` gives in its column ``id``."""
        return (
            f"INSERT INTO {self.prefix}notes (type, id) "
            f"SELECT {self.literal(source.type)}, id FROM ({keys}) AS changed WHERE id <> ''"
        )

    def note_table(self, source: Source, column: Column, table: str) -> str:
        key = self.packed(self.quote(column.name))
        return self.note(source, f"SELECT DISTINCT {key} AS id FROM {table}")


def object_name(source: Source) -> str:
    """What the names of a source's triggers begin with. It needs no quotes, and is short."""
    readable = re.sub("[^a-z0-9]", "_", source.type.lower())[:24]
    return f"pyamqprpc_{readable}_{hashlib.sha256(source.type.encode()).hexdigest()[:8]}"


def check_version(version: int) -> None:
    if version != VERSION:
        raise ConfigError(
            f"the tables of pyamqprpc.sql in this database are of version {version}, and this "
            f"release knows only version {VERSION}: upgrade pyamqprpc"
        )


def run(connection: sa.Connection, *statements: str) -> None:
    """Execute statements that have no parameters, exactly as they are written."""
    for statement in statements:
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
