"""Our tables, triggers and transactions on SQLite."""

import contextlib
import re
import sqlite3
from typing import Any

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError

from ._backend import VERSION_COLUMN, Backend, object_name, run
from ._source import Column, Source

_ROWS = {"insert": ["NEW"], "update": ["OLD", "NEW"], "delete": ["OLD"]}


class SQLite(Backend):
    """Any column can hold any bytes here, so our tables hold keys in hexadecimal."""

    prefix = "pyamqprpc_"
    each = "json_each"
    oldest_age = "(julianday('now') - min(noted_at)) * 86400"
    delete_notes = """
        DELETE FROM pyamqprpc_notes WHERE rowid IN (SELECT note FROM (
            SELECT notes.rowid AS note, seen.value AS seen,
                row_number() OVER (PARTITION BY notes.id ORDER BY notes.rowid) AS place
            FROM json_each(:counts) AS seen CROSS JOIN pyamqprpc_notes AS notes
                INDEXED BY pyamqprpc_notes_by_id ON notes.type = :type AND notes.id = seen.key
        ) WHERE place <= seen)"""

    def create_tables(self) -> list[str]:
        key, create = "type text NOT NULL, id text NOT NULL", "CREATE TABLE IF NOT EXISTS"
        return [
            f"{create} pyamqprpc_version ({VERSION_COLUMN})",
            f"{create} pyamqprpc_sources "
            "(type text PRIMARY KEY, folds integer NOT NULL, floor integer NOT NULL)",
            f"{create} pyamqprpc_revisions "
            f"({key}, base integer NOT NULL, PRIMARY KEY (type, id)) WITHOUT ROWID",
            f"{create} pyamqprpc_notes ({key}, noted_at real NOT NULL DEFAULT (julianday('now')))",
            "CREATE INDEX IF NOT EXISTS pyamqprpc_notes_by_id ON pyamqprpc_notes (type, id)",
        ]

    def drop_tables(self) -> list[str]:
        return [f"DROP TABLE pyamqprpc_{n}" for n in ("notes", "revisions", "sources", "version")]

    def has_tables(self, connection: sa.Connection) -> bool:
        query = "SELECT 1 FROM sqlite_master WHERE name = 'pyamqprpc_version'"
        return bool(connection.scalar(sa.text(query)))

    def create_triggers(self, source: Source) -> list[str]:
        triggers = self._triggers(source)
        return [*(f"DROP TRIGGER IF EXISTS {name}" for name in triggers), *triggers.values()]

    def drop_triggers(self, connection: sa.Connection, source: Source) -> list[str]:
        return [f"DROP TRIGGER {self.quote(name)}" for name in self._installed(connection, source)]

    def has_triggers(self, connection: sa.Connection, source: Source) -> bool:
        return self._triggers(source).items() <= self._installed(connection, source).items()

    def _installed(self, connection: sa.Connection, source: Source) -> dict[str, str]:
        query = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND name GLOB :names"
        found = connection.execute(sa.text(query), {"names": f"{object_name(source)}_*"})
        return {row.name: row.sql for row in found}

    def _triggers(self, source: Source) -> dict[str, str]:
        triggers = {}
        for number, column in enumerate(source._watched):
            for action, rows in _ROWS.items():
                name = f"{object_name(source)}_{number}_{action}"
                keys = (self.packed(f"{row}.{self.quote(column.name)}") for row in rows)
                query = " UNION ".join(f"SELECT {key} AS id" for key in keys)
                triggers[name] = (
                    f"CREATE TRIGGER {name} AFTER {action.upper()} ON {self.table_of(column)} "
                    f"BEGIN {self.note(source, query)}; END"
                )
        return triggers

    def exclude_installers(self, connection: sa.Connection) -> None:
        if not connection.connection.in_transaction:  # the driver begins none for DDL
            run(connection, "BEGIN IMMEDIATE")

    def begin_snapshot(self, connection: sa.Connection, source: Source) -> None:
        run(connection, "BEGIN")

    def begin_write(self, connection: sa.Connection, *, patient: bool) -> None:
        run(connection, "BEGIN IMMEDIATE")

    def autocommit(self, connection: sa.Connection) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()  # the driver begins no transaction for a query

    def by_index(self, connection: sa.Connection) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def is_busy(self, error: BaseException) -> bool:
        return "database is locked" in str(getattr(error, "orig", ""))

    def prepare(self, driver_connection: Any) -> None:
        # Whatever the application has chosen, we begin our own transactions.
        if hasattr(sqlite3, "LEGACY_TRANSACTION_CONTROL"):
            driver_connection.autocommit = sqlite3.LEGACY_TRANSACTION_CONTROL
        driver_connection.isolation_level = "DEFERRED"
        driver_connection.rollback()
        file, encoding = driver_connection.execute(
            "SELECT file, encoding FROM pragma_database_list, pragma_encoding WHERE name = 'main'"
        ).fetchone()
        if not file or encoding != "UTF-8":
            driver_connection.close()
            raise ConfigError(
                "a SQLite database must be a file in UTF-8, for a relay to open connections of its "
                f"own to it, and this one is in {encoding if file else 'memory'}"
            )

    def literal(self, text: str) -> str:
        quoted = "'{}'".format(text.replace("'", "''"))
        return re.sub("[%:]", lambda odd: f"' || char({ord(odd[0])}) || '", quoted)

    def table_of(self, column: Column) -> str:
        if column.table.schema not in (None, "main"):
            raise ConfigError(
                f"{column.table} is in an attached database, out of a trigger's reach"
            )
        return self.quote(column.table.name)

    def packed(self, value: str) -> str:
        return f"hex({value})"

    def packed_column(self, column: Column) -> sa.ColumnElement[str]:
        return sa.func.hex(column)

    def pack(self, key: str) -> str:
        return key.encode().hex().upper()

    def unpack(self, packed: str) -> str:
        return bytes.fromhex(packed).decode(errors="surrogateescape")
