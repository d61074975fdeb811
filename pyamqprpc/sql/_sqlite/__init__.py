"""Our tables, triggers and transactions on SQLite."""

import contextlib
import re
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError
from pyamqprpc.sql._backend import (
    OUR_TABLES,
    VERSION,
    VERSION_CHECK,
    Fault,
    HexKeys,
    Step,
    query,
    run,
)
from pyamqprpc.sql._taps import Tap, object_name

from .catalog import KeyPart, UniqueKey, primary_key, skips_later_triggers, unique_keys

_ROWS = {"insert": ["NEW"], "update": ["OLD", "NEW"], "delete": ["OLD"]}

# The line of a trigger that compares whole rows. It depends on the columns at the time of install.
_WHOLE_ROW_LINE = re.compile(r"\nWHEN /\* any column \*/ .*\n(?=BEGIN)", re.DOTALL)


class SQLite(HexKeys):
    """Any column can hold any bytes here, so our tables hold keys in hexadecimal."""

    drivers = ("pysqlite",)
    prefix = "pyamqprpc_"
    pads_char = False
    relay_may_install = True
    recycle_after = 3  # An open connection would go on reading a file that has been replaced.
    json_rows = "json_each(:object)"
    oldest_age = "(julianday('now') - min(noted_at)) * 86400"
    clock_microseconds = "CAST((julianday('now') - 2440587.5) * 86400000000 AS integer)"

    def adopt(self, connection: sa.Connection) -> None:
        driver_connection: Any = connection.connection.dbapi_connection
        # Whatever the application has chosen, we begin our own transactions.
        if hasattr(sqlite3, "LEGACY_TRANSACTION_CONTROL"):
            driver_connection.autocommit = sqlite3.LEGACY_TRANSACTION_CONTROL
        driver_connection.isolation_level = "DEFERRED"
        driver_connection.rollback()
        file, encoding = driver_connection.execute(
            "SELECT file, encoding FROM pragma_database_list, pragma_encoding WHERE name = 'main'"
        ).fetchone()
        if not file or encoding != "UTF-8":
            raise ConfigError(
                "a SQLite database must be a file in UTF-8, for a relay to open connections of its "
                f"own to it, and this one is in {encoding if file else 'memory'}"
            )

    def begin_snapshot(self, connection: sa.Connection, taps: Sequence[Tap]) -> None:
        run(connection, "BEGIN")

    def begin_write(self, connection: sa.Connection, *, patient: bool) -> None:
        run(connection, "BEGIN IMMEDIATE")

    def is_busy(self, error: BaseException) -> bool:
        return "database is locked" in str(getattr(error, "orig", ""))

    def is_denied(self, error: BaseException) -> bool:
        return "readonly database" in str(getattr(error, "orig", ""))

    @contextlib.contextmanager
    def excluding_installers(self, connection: sa.Connection) -> Iterator[None]:
        if not connection.connection.in_transaction:  # The driver begins none for DDL.
            run(connection, "BEGIN IMMEDIATE")
        yield

    def has_tables(self, connection: sa.Connection) -> bool:
        text = "SELECT 1 FROM sqlite_master WHERE name = 'pyamqprpc_version'"
        return bool(query(connection, text).all())

    def create_tables(self) -> Step:
        """No statement adds a column only if it is missing, so the small tables are made anew."""
        key = "type text NOT NULL, id text NOT NULL"
        version = f"pyamqprpc_version (version integer PRIMARY KEY {VERSION_CHECK})"
        sources = (
            "pyamqprpc_sources (type text PRIMARY KEY, folds integer NOT NULL, "
            "floor integer NOT NULL, shift integer DEFAULT 0, taps text DEFAULT '', "
            "definition text DEFAULT '', storage text DEFAULT '', challenge text DEFAULT '')"
        )
        return [
            f"CREATE TABLE IF NOT EXISTS {version}",
            # On the tables of a newer version, this fails with the name of their constraint.
            f"INSERT INTO pyamqprpc_version SELECT {VERSION} FROM pyamqprpc_version "
            f"WHERE version > {VERSION}",
            "DROP TABLE pyamqprpc_version",
            f"CREATE TABLE {version}",
            f"INSERT INTO pyamqprpc_version VALUES ({VERSION})",
            f"CREATE TABLE IF NOT EXISTS {sources}",
            # The natural join adds just those columns that the table does not have.
            "CREATE TABLE pyamqprpc_kept AS SELECT * FROM pyamqprpc_sources NATURAL LEFT JOIN "
            "(SELECT 0 AS shift, '' AS taps, '' AS definition, '' AS storage, '' AS challenge)",
            "DROP TABLE pyamqprpc_sources",
            f"CREATE TABLE {sources}",
            "INSERT INTO pyamqprpc_sources SELECT * FROM pyamqprpc_kept",
            "DROP TABLE pyamqprpc_kept",
            "CREATE TABLE IF NOT EXISTS pyamqprpc_revisions "
            f"({key}, base integer NOT NULL, PRIMARY KEY (type, id)) WITHOUT ROWID",
            "CREATE TABLE IF NOT EXISTS pyamqprpc_notes "
            f"({key}, noted_at real NOT NULL DEFAULT (julianday('now')))",
            "CREATE INDEX IF NOT EXISTS pyamqprpc_notes_by_id ON pyamqprpc_notes (type, id)",
        ]

    def drop_tables(self) -> Step:
        return [f"DROP TABLE pyamqprpc_{name}" for name in OUR_TABLES]

    def create_tap(self, type: str, tap: Tap, connection: sa.Connection | None) -> Step:
        table = self.table_of(tap)
        columns = ", ".join(f"{table}.{self.quote(name)}" for name in tap.columns)
        return [
            # SQLite would accept a trigger that names a missing column, and then fail each write.
            f"UPDATE pyamqprpc_version SET version = version WHERE version < 0 AND EXISTS "
            f"(SELECT {columns} FROM {table})",
            *(f"DROP TRIGGER IF EXISTS {name}" for name in _trigger_names(type, tap)),
            *self._triggers(type, tap, connection).values(),
        ]

    def has_tap(self, connection: sa.Connection, type: str, tap: Tap) -> bool:
        found = self._installed(connection, tap.name(type))
        return all(
            _WHOLE_ROW_LINE.sub("\n", found.get(name, "")) == text
            for name, text in self._triggers(type, tap, None).items()
        )

    def has_any_tap(self, connection: sa.Connection) -> bool:
        return bool(self._installed(connection, "pyamqprpc"))

    def can_improve_tap(self, connection: sa.Connection, type: str, tap: Tap) -> bool:
        return self._installed(connection, tap.name(type)) != self._triggers(type, tap, connection)

    def catch_up(self, connection: sa.Connection, type: str, tap: Tap) -> Step:
        """``ddl`` knows no unique keys, and a migration may add some after ``install``."""
        wanted = self._eviction_triggers(type, tap, connection)
        installed = self._installed(connection, tap.name(type))
        names = _eviction_names(type, tap)
        is_current = all(installed.get(name) == wanted.get(name) for name in names)
        if is_current or not installed:  # The source may just have been uninstalled.
            return []
        return [*(f"DROP TRIGGER IF EXISTS {name}" for name in names), *wanted.values()]

    def drop_other_taps(
        self, type: str, kept: Sequence[Tap], connection: sa.Connection | None
    ) -> list[Step]:
        prefix = object_name(type)
        if connection is None:  # Version 1 numbered a source's tables, so its names are known.
            others = [f"{prefix}_{number}_{verb}" for number in range(len(kept)) for verb in _ROWS]
        else:
            wanted = {name for tap in kept for name in _trigger_names(type, tap)}
            others = sorted(self._installed(connection, prefix).keys() - wanted)
        step = [f"DROP TRIGGER IF EXISTS {self.quote(name)}" for name in others]
        return [step] if step else []

    def _installed(self, connection: sa.Connection, prefix: str) -> dict[str, str]:
        text = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND name GLOB :names"
        found = connection.execute(sa.text(text), {"names": f"{prefix}_*"})
        return {row.name: row.sql for row in found}

    def _triggers(self, type: str, tap: Tap, connection: sa.Connection | None) -> dict[str, str]:
        """The statement of each trigger, by its name."""
        triggers = {}
        for verb, rows in _ROWS.items():
            name = f"{tap.name(type)}_{verb}"
            when = self._when_changed(tap, connection) if verb == "update" else ""
            keys = " UNION ".join(f"SELECT hex({self.noted_key(tap, row)}) AS id" for row in rows)
            triggers[name] = (
                f"CREATE TRIGGER {name} AFTER {verb.upper()} ON {self.table_of(tap)}\n"
                f"{when}BEGIN {self._note(type, keys)}; END"
            )
        if connection is not None:
            triggers |= self._eviction_triggers(type, tap, connection)
        return triggers

    def _note(self, type: str, keys: str) -> str:
        return (
            "INSERT INTO pyamqprpc_notes (type, id) "
            f"SELECT {self.literal(type)}, id FROM ({keys}) WHERE id <> ''"
        )

    def _when_changed(self, tap: Tap, connection: sa.Connection | None) -> str:
        if tap.compared is not None:
            return f"WHEN {self._any_differs(tap.compared)}\n"
        if connection is None:  # Nothing says which columns there are, so every update is noted.
            return ""
        # A trigger cannot name a column that is added later. It notes every update from then on.
        size = f"(SELECT length(sql) FROM sqlite_master WHERE {self._is_table(tap)})"
        [(present_size,)] = query(connection, f"SELECT {size}").all()
        differs = self._any_differs(self.columns_of(connection, tap))
        return f"WHEN /* any column */ {differs} OR {size} IS NOT {present_size}\n"

    def _any_differs(self, names: Collection[str]) -> str:
        """The column's own comparison may ignore case, and takes 1 and 1.0 for equal."""
        rows = []
        for row in ("OLD", "NEW"):
            columns = [f"{row}.{self.quote(name)}" for name in names]
            rows.append(", ".join(f"{each} COLLATE BINARY, typeof({each})" for each in columns))
        return "({}) IS NOT ({})".format(*rows)

    def _eviction_triggers(self, type: str, tap: Tap, connection: sa.Connection) -> dict[str, str]:
        """A REPLACE deletes the rows that it conflicts with, and fires no trigger for them.

        So before each write, these note the other rows that share a unique key with the new one.
        """
        table = self.table_of(tap)
        # A row that is evicted for the noted key itself shares the note of the new row.
        own_parts = [KeyPart(name, "", "BINARY") for name in tap.noted]
        keys = unique_keys(connection, tap.table, self.columns_of(connection, tap))
        keys = [key for key in keys if key.parts != own_parts]
        if not keys:
            return {}
        identity = map(self.quote, primary_key(connection, tap.table) or ["_rowid_"])
        is_other_row = " OR ".join(f"{table}.{name} IS NOT OLD.{name}" for name in identity)
        select = f"SELECT hex({self.noted_key(tap, table)}) AS id FROM {table} WHERE"
        inserted = []
        updated = []
        for key in keys:
            rivals = f"{select} {self._shares_with_new_row(table, key)}"
            inserted.append(rivals)
            if key.columns:  # An index on a constant has none.
                updated.append(
                    f"{rivals} AND {self._any_differs(key.columns)} AND ({is_other_row})"
                )
        triggers = {}
        events = [("INSERT", inserted), ("UPDATE", updated)]
        for name, (verb, queries) in zip(_eviction_names(type, tap), events, strict=True):
            if queries:
                note = self._note(type, " UNION ".join(queries))
                triggers[name] = (
                    f"CREATE TRIGGER {name} BEFORE {verb} ON {table}\nBEGIN {note}; END"
                )
        return triggers

    def _shares_with_new_row(self, table: str, key: UniqueKey) -> str:
        """A condition on the table's rows, spelled so that the key's own index serves it."""
        new_columns = [f"NEW.{name} AS {name}" for name in map(self.quote, key.columns)]
        new_row = f"(SELECT {', '.join(new_columns) or 1})"
        tests = [f"({key.condition})"] if key.condition else []
        for part in key.parts:
            if part.column is None:
                equal = f"({part.expression}) = (SELECT {part.expression} FROM {new_row})"
            else:
                equal = f"{table}.{self.quote(part.column)} = NEW.{self.quote(part.column)}"
            tests.append(f"{equal} COLLATE {self.quote(part.collation)}")
        return " AND ".join(tests)

    def server_faults(self, connection: sa.Connection) -> Iterator[Fault]:
        if query(connection, "PRAGMA query_only").scalar():
            yield Fault("the connection is read-only", "turn PRAGMA query_only off for it")

    def columns_of(self, connection: sa.Connection, tap: Tap) -> Collection[str]:
        self.table_of(tap)  # It refuses a table of an attached database.
        text = "SELECT name FROM pragma_table_xinfo(:table)"
        return connection.scalars(sa.text(text), {"table": tap.table}).all()

    def table_faults(self, connection: sa.Connection, tap: Tap) -> Iterator[Fault]:
        text = f"SELECT rootpage FROM sqlite_master WHERE {self._is_table(tap)}"
        if not query(connection, text).scalar():
            cause = f"{tap} is a view, or a virtual or temporary table, and so fires no trigger"
            yield Fault(cause, "name ordinary tables, with joins and where")
        text = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND tbl_name = :table"
        triggers = connection.execute(sa.text(f"{text} COLLATE NOCASE"), {"table": tap.table})
        for name, statement in triggers.all():
            if skips_later_triggers(statement):
                cause = f"the trigger {name} on {tap} can keep a write and skip our triggers"
                yield Fault(cause, "use RAISE(ABORT), or RAISE(IGNORE) in a BEFORE trigger")

    def storage(self, connection: sa.Connection, type: str, tap: Tap) -> str:
        """Only the schema's version shows a table that was made anew with the same triggers.

        The table's statement tells apart two files that happen to have one version.
        """
        text = f"SELECT sql FROM sqlite_master WHERE {self._is_table(tap)}"
        return f"{self.stamp(connection, type, [tap])} {query(connection, text).scalar()}"

    def stamp(self, connection: sa.Connection, type: str, taps: Sequence[Tap]) -> object:
        return query(connection, "PRAGMA schema_version").scalar()

    def _is_table(self, tap: Tap) -> str:
        return f"type = 'table' AND name = ({self.literal(tap.table)}) COLLATE NOCASE"

    def delete_notes(self, connection: sa.Connection, type: str, counts: Mapping[str, int]) -> None:
        text = """
            DELETE FROM pyamqprpc_notes WHERE rowid IN (SELECT note FROM (
                SELECT notes.rowid AS note, seen.value AS seen,
                    row_number() OVER (PARTITION BY notes.id ORDER BY notes.rowid) AS place
                FROM json_each(:object) AS seen CROSS JOIN pyamqprpc_notes AS notes
                    INDEXED BY pyamqprpc_notes_by_id ON notes.type = :type AND notes.id = seen.key
            ) WHERE place <= seen)"""
        connection.execute(sa.text(text), {"type": type, "object": self.as_json_rows(counts)})

    def literal(self, text: str) -> str:
        quoted = "'{}'".format(text.replace("'", "''"))
        return re.sub("[%:]", lambda odd: f"' || char({ord(odd[0])}) || '", quoted)

    def table_of(self, tap: Tap) -> str:
        if tap.schema not in (None, "main"):
            raise ConfigError(f"{tap} is in an attached database, out of a trigger's reach")
        return self.quote(tap.table)

    def as_text(self, value: str) -> str:
        return value  # `hex` and `||` take any value as its text.


def _trigger_names(type: str, tap: Tap) -> list[str]:
    return [*(f"{tap.name(type)}_{verb}" for verb in _ROWS), *_eviction_names(type, tap)]


def _eviction_names(type: str, tap: Tap) -> list[str]:
    return [f"{tap.name(type)}_insert_evicts", f"{tap.name(type)}_update_evicts"]
