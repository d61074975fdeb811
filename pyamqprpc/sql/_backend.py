"""What differs between the databases. Each has one module with a subclass of ``Backend``."""

import abc
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from ._joins import Column, Node, name_of
from ._keys import Untyped, form_of, stored_type
from ._taps import Tap
from ._vigil import Sighting

VERSION = 2  # of our tables and triggers. Any change to their statements needs a new one.

# A later version replaces this constraint, so that our statements fail with its name.
VERSION_CHECK = f'CONSTRAINT "these tables need a newer pyamqprpc" CHECK (version = {VERSION})'

OUR_TABLES = ("notes", "revisions", "sources", "version")

# A comparison that takes one of these for "a" is loose in that respect.
_LOOKALIKES = {"case": "A", "trailing spaces": "a ", "accents": "á"}

#: Statements that belong in one transaction.
Step = list[str]


class Position(NamedTuple):
    """Where a note lies in a walk through a source's notes."""

    #: What the backend orders notes by before their keys. It may be 0 for all of them.
    place: int
    key: str


class Fault(NamedTuple):
    """Something about a database that keeps a relay from following it."""

    cause: str
    cure: str


class Waiting(NamedTuple):
    """What a poll found of one source."""

    has_notes: bool
    #: No note lies below this, now or later, so queries need not wade through deleted notes there.
    #: A database that removes deleted rows at once leaves it at 0.
    horizon: int


class Lookout:
    """Sees tables being emptied, where that shows only to a relay that has watched all along.

    This one is for the databases in which a trigger or ``Backend.storage`` shows it.
    """

    def look(self, tables: Sequence[str]) -> Sighting | None:
        return None


class Backend(abc.ABC):
    """The SQL of one database. It has no state, so any thread may use it."""

    #: The drivers that are known to work, as SQLAlchemy names them.
    drivers: tuple[str, ...]
    #: What the names of ``OUR_TABLES`` begin with.
    prefix: str
    #: Those tables, and ``roster`` where relays have a ``Lookout`` that sees anything.
    our_tables: tuple[str, ...] = OUR_TABLES
    #: Whether another session's DDL can make a look at the catalog fail as busy.
    ddl_disturbs_catalog = False
    #: Whether a ``char(n)`` is read with its padding.
    pads_char: bool
    #: For how many seconds a connection is reused.
    recycle_after: int
    #: Whether the dialect knows how it stores each type only once it has connected.
    types_depend_on_server = False
    #: Whether an install by a relay's user either fails whole or makes triggers that work.
    relay_may_install = False
    #: The cure for triggers that are missing.
    how_to_install = "run sql.install, or the statements of sql.ddl in a migration"
    #: The cure for an install that was denied.
    install_rights = "install as the tables' owner, with the right to create the schema pyamqprpc"
    #: A table with the columns ``key`` and ``value``, made of ``:object`` from ``as_json_rows``.
    json_rows: str
    #: A query for the ``place`` and ``id`` of ``:limit`` notes, after ``:place`` and ``:key``.
    next_notes = (
        "SELECT 0 AS place, id FROM pyamqprpc_notes WHERE type = :type AND id > :key "
        "ORDER BY id LIMIT :limit"
    )
    #: An aggregate for the seconds since the least ``noted_at``.
    oldest_age: str
    #: The Unix time, as a whole number of microseconds.
    clock_microseconds: str
    #: What makes an ``INSERT`` into ``revisions`` replace the ``base`` of a row that exists.
    or_replace_base = "ON CONFLICT (type, id) DO UPDATE SET base = excluded.base"

    # Connections and transactions

    @abc.abstractmethod
    def adopt(self, connection: sa.Connection) -> None:
        """Set up a new connection of the user's engine, which is about to become ours."""

    @abc.abstractmethod
    def begin_snapshot(self, connection: sa.Connection, taps: Sequence[Tap]) -> None:
        """Begin to read one state of the tapped tables and ours. It soon gives up on a lock.

        Its queries use indexes whatever the statistics say, which suits lookups of a batch's keys.
        """

    def plan_as_usual(self, connection: sa.Connection) -> None:  # noqa: B027
        """Let the snapshot's further queries scan tables again."""

    def rewind(self, connection: sa.Connection) -> None:  # noqa: B027
        """Make the snapshot usable again after a query has failed."""

    @abc.abstractmethod
    def begin_write(self, connection: sa.Connection, *, patient: bool) -> None:
        """Unless it is ``patient``, the transaction soon gives up waiting for a lock."""

    def autocommit(self, connection: sa.Connection) -> AbstractContextManager[object]:
        """A block in which a query runs with no statement before or after it."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def is_busy(self, error: BaseException) -> bool:
        """Whether a statement gave up waiting for a lock."""

    @abc.abstractmethod
    def is_denied(self, error: BaseException) -> bool:
        """Whether a statement failed for lack of a right."""

    # Installing. Every step may be run again.

    @abc.abstractmethod
    def excluding_installers(self, connection: sa.Connection) -> AbstractContextManager[None]:
        """Wait for other installers, and keep them out until the block's work is committed."""

    def run_step(self, connection: sa.Connection, step: Step) -> None:
        run(connection, *step)

    def lock_all(self, taps: Mapping[str, Sequence[Tap]], *, ours: bool) -> Step:
        """For steps that share a transaction, take at once the locks that they will need.

        These are on the tables that each type taps or is to tap, and with ``ours`` on our tables.
        """
        return []

    @abc.abstractmethod
    def has_tables(self, connection: sa.Connection) -> bool: ...

    @abc.abstractmethod
    def create_tables(self) -> Step:
        """Make our tables, or migrate older ones. It fails on those of a newer version."""

    def migrate_notes(self, type: str) -> Step:
        """Bring up to date the notes that a source has from an older version."""
        return []

    @abc.abstractmethod
    def drop_tables(self) -> Step: ...

    @abc.abstractmethod
    def create_tap(self, type: str, tap: Tap, connection: sa.Connection | None) -> Step:
        """Make a tap's triggers, in place of any of that name. ``ddl`` has no connection."""

    @abc.abstractmethod
    def has_tap(self, connection: sa.Connection, type: str, tap: Tap) -> bool:
        """Whether its triggers are in place, unchanged and enabled."""

    def tap_defect(self, connection: sa.Connection, type: str, tap: Tap) -> str:
        """Why ``has_tap`` is false, if the backend can tell more than that."""
        return ""

    @abc.abstractmethod
    def has_any_tap(self, connection: sa.Connection) -> bool:
        """Whether any trigger writes to our tables, also one of an install that has not ended."""

    def can_improve_tap(self, connection: sa.Connection, type: str, tap: Tap) -> bool:
        """Whether ``create_tap`` would now make better triggers than those that are in place."""
        return False

    def probes(self, connection: sa.Connection, taps: Sequence[Tap]) -> dict[str, str]:
        """For each table whose triggers the server may cache wrongly, one that would show it."""
        return {}

    def cache_faults(self, connection: sa.Connection, taps: Sequence[Tap]) -> Iterator[Fault]:
        """What those probes show now. Writers suffer from it, but a relay can work."""
        return iter(())

    def mend_table(self, connection: sa.Connection, table: str, probe: str) -> bool:
        """Have the server reload the table if its probe fails. Returns whether it is now sound."""
        return True

    def catch_up(self, connection: sa.Connection, type: str, tap: Tap) -> Step:
        """What a relay must run for an installed tap to keep up with its table, if anything."""
        return []

    @abc.abstractmethod
    def drop_other_taps(
        self, type: str, kept: Sequence[Tap], connection: sa.Connection | None
    ) -> list[Step]:
        """Remove the type's other triggers, also an older version's. It is empty if it has none."""

    # Examining. None of this waits for a lock on the user's tables.

    def examining(self, connection: sa.Connection) -> AbstractContextManager[object]:
        """A block that changes nothing, so that what it reads of the catalog may be reused."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def server_faults(self, connection: sa.Connection) -> Iterator[Fault]: ...

    def installer_faults(self, connection: sa.Connection) -> Iterator[Fault]:
        """What keeps an ordinary user from making triggers here. It does not hinder a relay."""
        yield from ()

    def ddl_faults(self, table: sa.Table, tap: Tap) -> Iterator[Fault]:
        """What the table's metadata shows that triggers made with no connection would miss."""
        yield from ()

    @abc.abstractmethod
    def columns_of(self, connection: sa.Connection, tap: Tap) -> Collection[str]:
        """The names of the columns of the tap's table. There are none if it does not exist."""

    @abc.abstractmethod
    def table_faults(self, connection: sa.Connection, tap: Tap) -> Iterator[Fault]:
        """What keeps triggers from seeing every change of a table that exists."""

    def reader_faults(self, connection: sa.Connection, taps: Sequence[Tap]) -> Iterator[Fault]:
        """What keeps this connection from reading all the tapped rows, or from folding notes."""
        yield from ()

    def join_faults(self, connection: sa.Connection, nodes: Sequence[Node]) -> Iterator[Fault]:
        """A noted key is looked up on the parent's side, which must match all that the join does.

        Unlike the other checks, this one may wait for a table that is locked.
        """
        dialect = connection.dialect
        for node in nodes[1:]:
            for own, other in zip(node.columns, node.parent_columns, strict=True):
                if form_of(stored_type(own.type, dialect), dialect) != "text":
                    continue
                if ignored := _ignored_by(connection, own) - _ignored_by(connection, other):
                    cause = f"{name_of(own)} ignores {min(ignored)}, and {name_of(other)} does not"
                    yield Fault(cause, "give both sides of the join the same type and collation")

    @abc.abstractmethod
    def storage(self, connection: sa.Connection, type: str, tap: Tap) -> str:
        """Text that changes whenever the tapped rows may have changed with no trigger firing."""

    @abc.abstractmethod
    def stamp(self, connection: sa.Connection, type: str, taps: Sequence[Tap]) -> object:
        """A value that changes whenever a tapped table is replaced.

        It speaks of the tables that the snapshot has read, and unlike ``storage`` it is quick.
        """

    def lookout(self, dialect: sa.Dialect, new_pool: Callable[[], sa.Pool]) -> Lookout:
        """``new_pool`` gives a pool of one connection, which keeps its transaction between uses."""
        return Lookout()

    # Finding and deleting notes

    def wait_for_notes(
        self, connection: sa.Connection, horizons: Mapping[str, int], seconds: float, step: float
    ) -> bool:
        """Wait inside the database until one of these types has a note, looking at each ``step``.

        Returns false at once if the database cannot wait so.
        """
        return False

    def poll(self, connection: sa.Connection, horizons: Mapping[str, int]) -> dict[str, Waiting]:
        tests = [
            f"EXISTS (SELECT 1 FROM {self.prefix}notes WHERE type = {self.literal(type)})"
            for type in horizons
        ]
        row = query(connection, f"SELECT {', '.join(tests)}").one()
        return {type: Waiting(bool(found), 0) for type, found in zip(horizons, row, strict=True)}

    def as_json_rows(self, object: Mapping[str, int | None]) -> str:
        return msgspec.json.encode(object).decode()

    @abc.abstractmethod
    def delete_notes(self, connection: sa.Connection, type: str, counts: Mapping[str, int]) -> None:
        """Delete the oldest notes of a type, as many of each key as ``counts`` says."""

    # Names and keys

    @abc.abstractmethod
    def literal(self, text: str) -> str:
        """It holds no ``%`` or ``:``, which drivers and migration tools take for parameters."""

    def quote(self, name: str) -> str:
        return '"{}"'.format(name.replace('"', '""'))

    def table_of(self, tap: Tap) -> str:
        names = filter(None, (tap.schema, tap.table))
        return ".".join(map(self.quote, names))

    @abc.abstractmethod
    def as_text(self, value: str) -> str:
        """SQL that casts a value to text that is compared exactly."""

    def concat(self, texts: Sequence[str]) -> str:
        """SQL that joins texts, and is null if one of them is."""
        return " || ".join(texts)

    def noted_key(self, tap: Tap, row: str) -> str:
        """SQL for the key that a tap notes of a row, as ``_keys.joined`` spells it, unpacked."""
        parts = [self.as_text(f"{row}.{self.quote(name)}") for name in tap.noted]
        return self.key_of_texts(tap, parts)

    def key_of_texts(self, tap: Tap, parts: list[str]) -> str:
        if len(parts) > 1:
            for character, escape in ("%", "%25"), ("/", "%2F"):
                arguments = f"{self.literal(character)}, {self.literal(escape)}"
                parts = [f"replace({part}, {arguments})" for part in parts]
        texts = [self.literal(tap.mark)] if tap.mark else []
        for part in parts:
            texts += [part, "'/'"]
        return self.concat(texts[:-1])

    def foreign_characters(self, connection: sa.Connection, column: Column, text: str) -> set[str]:
        """Those of the text's characters that a column cannot hold, nor be compared with."""
        return set()

    def packed_columns(self, columns: Sequence[Column]) -> sa.ColumnElement[str]:
        """The key of a direct tap, for a query that SQLAlchemy builds."""
        parts: list[sa.ColumnElement[str]] = [self.column_as_text(column) for column in columns]
        if len(parts) > 1:
            for character, escape in ("%", "%25"), ("/", "%2F"):
                parts = [sa.func.replace(part, character, escape, type_=sa.Text) for part in parts]
        key = parts[0]
        for part in parts[1:]:
            key = key + "/" + part
        return key

    def read_whole(self, column: Column) -> sa.ColumnElement[Any]:
        """The column, with another type if SQLAlchemy's own would change some of its values."""
        return column

    def column_as_text(self, column: Column) -> sa.ColumnElement[str]:
        return sa.cast(column, sa.Text)

    def pack(self, key: str) -> str:
        """A key in the form in which our tables hold it."""
        return key

    def unpack(self, packed: str) -> str:
        return packed


class HexKeys(Backend):
    """A backend whose tables hold keys in hexadecimal."""

    def packed_columns(self, columns: Sequence[Column]) -> sa.ColumnElement[str]:
        return sa.func.hex(super().packed_columns(columns))

    def pack(self, key: str) -> str:
        return key.encode().hex().upper()

    def unpack(self, packed: str) -> str:
        return bytes.fromhex(packed).decode(errors="surrogateescape")


def _ignored_by(connection: sa.Connection, column: Column) -> set[str]:
    """In a union with the column, a constant takes on the column's type and collation."""
    no_rows = sa.select(sa.type_coerce(column, Untyped).label("sample")).where(sa.false())
    sample = sa.union_all(no_rows, sa.select(sa.literal_column("'a'"))).subquery().c.sample
    tests = sa.select(*(sample == text for text in _LOOKALIKES.values()))
    results = connection.execute(tests).one()
    return {respect for respect, is_equal in zip(_LOOKALIKES, results, strict=True) if is_equal}


#: This is ``sa.text`` for speed: a statement that each batch runs is parsed only once.
parsed = functools.lru_cache(maxsize=128)(sa.text)


def query(connection: sa.Connection, statement: str) -> Any:
    """Execute a statement that has no parameters, exactly as it is written."""
    return connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def by_column(result: sa.Result[Any]) -> list[list[Any]]:
    """The values of each column of a result.

    For speed it fetches few rows at a time, since many at once set off the garbage collector.
    """
    columns: list[list[Any]] = [[] for _ in result.keys()]  # noqa: SIM118, since it is no dict.
    for rows in result.partitions(100):
        for column, values in zip(columns, zip(*rows, strict=True), strict=True):
            column.extend(values)
    return columns


def run(connection: sa.Connection, *statements: str) -> None:
    for statement in statements:
        query(connection, statement).close()
