"""Our tables, triggers and transactions on PostgreSQL."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from ._backend import VERSION_COLUMN, Backend, object_name, run
from ._columns import MAX_ID_BYTES
from ._revisions import ALL
from ._source import Column, Source

INSTALL_LOCK = int.from_bytes(b"amqp.sql", "big")
LOCK_NOT_AVAILABLE = "55P03"

# We give way long before the server would look for a deadlock, and pick a writer as its victim.
LOCK_TIMEOUT = 0.05

# After so many seconds of silence, the server ends the transaction of a relay that is frozen or cut
# off, and so frees its locks.
SNAPSHOT_IDLE_LIMIT = 60.0
FOLD_IDLE_LIMIT = 10.0

# The notes go from none to millions faster than their statistics follow.
_BY_INDEX = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",  # a scan that has no index to use now looks costly enough for it
}


class _Trigger(NamedTuple):
    name: str
    when: str
    table: str
    column: str
    level: str
    argument: int


class PostgreSQL(Backend):
    prefix = "pyamqprpc."
    each = "json_each_text"
    oldest_age = "extract(epoch FROM clock_timestamp() - min(noted_at))"
    delete_notes = """
        DELETE FROM pyamqprpc.notes WHERE ctid = ANY (ARRAY(
            SELECT oldest.ctid FROM json_each_text(:counts) AS seen, LATERAL (
                SELECT ctid FROM pyamqprpc.notes WHERE type = :type AND id = seen.key
                ORDER BY noted_at LIMIT CAST(seen.value AS bigint)) AS oldest))"""

    def create_tables(self) -> list[str]:
        key = 'type text COLLATE "C" NOT NULL, id text COLLATE "C" NOT NULL'
        # One block, because IF NOT EXISTS and ALTER would lock the notes against every writer.
        # Without a replica identity, a publication of all tables would forbid deleting notes.
        return [
            f"""DO $$ BEGIN
IF to_regclass('pyamqprpc.version') IS NULL THEN
    CREATE SCHEMA IF NOT EXISTS pyamqprpc;
    CREATE TABLE pyamqprpc.version ({VERSION_COLUMN});
    CREATE TABLE pyamqprpc.sources (
        type text COLLATE "C" PRIMARY KEY, folds bigint NOT NULL, floor bigint NOT NULL);
    CREATE TABLE pyamqprpc.revisions ({key}, base bigint NOT NULL, PRIMARY KEY (type, id));
    CREATE TABLE pyamqprpc.notes ({key}, noted_at timestamptz NOT NULL DEFAULT clock_timestamp());
    CREATE INDEX notes_by_id ON pyamqprpc.notes (type, id);
    ALTER TABLE pyamqprpc.notes REPLICA IDENTITY FULL;
END IF;
END $$"""
        ]

    def drop_tables(self) -> list[str]:
        tables = ", ".join(f"pyamqprpc.{n}" for n in ("notes", "revisions", "sources", "version"))
        return [f"DROP TABLE {tables}", "DROP SCHEMA pyamqprpc"]

    def has_tables(self, connection: sa.Connection) -> bool:
        # A query of the catalog sees what another installer has just committed; its cache may not.
        query = "SELECT 1 FROM pg_tables WHERE schemaname = 'pyamqprpc' AND tablename = 'version'"
        return bool(connection.scalar(sa.text(query)))

    def create_triggers(self, source: Source) -> list[str]:
        function, body, tag = f"pyamqprpc.{object_name(source)}", self._body(source), "$body$"
        while tag in body:
            tag = f"{tag[:-1]}_$"
        return [
            self._drop_function(source),
            f"CREATE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql\n"
            f"SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {tag}{body}{tag}",
            *(
                f"CREATE TRIGGER {name} {when} ON {table} FOR EACH {level} "
                f"EXECUTE FUNCTION {function}('{argument}')"
                for name, when, table, _, level, argument in self._triggers(source)
            ),
        ]

    def drop_triggers(self, connection: sa.Connection, source: Source) -> list[str]:
        return [self._drop_function(source)]

    def has_triggers(self, connection: sa.Connection, source: Source) -> bool:
        query = sa.text("""
            SELECT count(*) FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid
            JOIN unnest(CAST(:names AS text[]), CAST(:tables AS text[]), CAST(:columns AS text[]))
                AS wanted (name, place, key)
                ON tgname = wanted.name AND tgrelid = to_regclass(wanted.place)
            JOIN pg_attribute ON attrelid = tgrelid AND attname = CAST(wanted.key AS name)
            WHERE tgenabled IN ('O', 'A') AND prosrc = :body""")
        triggers = list(self._triggers(source))
        wanted = {
            "names": [each.name for each in triggers],
            "tables": [each.table for each in triggers],
            "columns": [each.column for each in triggers],
            "body": self._body(source),
        }
        return bool(connection.scalar(query, wanted) == len(triggers))

    def _drop_function(self, source: Source) -> str:
        return f"DROP FUNCTION IF EXISTS pyamqprpc.{object_name(source)}() CASCADE"

    def _triggers(self, source: Source) -> Iterator[_Trigger]:
        for number, column in enumerate(source._watched):
            name, place = f"{object_name(source)}_{number}", (self.table_of(column), column.name)
            yield _Trigger(f"{name}_row", "AFTER INSERT OR UPDATE OR DELETE", *place, "ROW", number)
            yield _Trigger(f"{name}_truncate", "BEFORE TRUNCATE", *place, "STATEMENT", number)

    def _body(self, source: Source) -> str:
        """The function of all a source's triggers. Its argument says which column is meant.

        A truncation reads the rows that it is about to remove. Above READ COMMITTED it may not see
        the newest, so it also leaves a note for the relay to go through all that it knows. So does
        a trigger whose column a migration has dropped or renamed, rather than fail the writer.
        """
        type, branches = self.literal(source.type), []
        for number, column in enumerate(source._watched):
            old, new = (self.packed(f"{row}.{self.quote(column.name)}") for row in ("OLD", "NEW"))
            before, after = self.note_table(source, column, "\0").split("\0")
            branches.append(f"""
    WHEN '{number}' THEN
        IF TG_LEVEL = 'ROW' THEN
            old_key = {old};
            new_key = {new};
        ELSE
            EXECUTE {self.literal(before)} || CAST(TG_RELID AS regclass) || {self.literal(after)};
        END IF;""")
        note = f"INSERT INTO pyamqprpc.notes (type, id) VALUES ({type}, "
        return f"""
DECLARE
    old_key text;
    new_key text;
BEGIN
    BEGIN CASE TG_ARGV[0]{"".join(branches)}
    END CASE; EXCEPTION WHEN undefined_column THEN
        {note}'{ALL}');
    END;
    IF new_key <> '' THEN
        {note}new_key);
    END IF;
    IF old_key <> '' AND old_key IS DISTINCT FROM new_key THEN
        {note}old_key);
    END IF;
    IF TG_LEVEL <> 'ROW' AND current_setting('transaction_isolation') <> 'read committed' THEN
        {note}'{ALL}');
    END IF;
    RETURN NULL;
END
"""

    def exclude_installers(self, connection: sa.Connection) -> None:
        run(connection, f"SELECT pg_advisory_xact_lock({INSTALL_LOCK})")

    def begin_snapshot(self, connection: sa.Connection, source: Source) -> None:
        # The locks come before the snapshot, to which a table that was truncated or rewritten
        # after it would look empty. They hold up no write but such a one.
        tables = ", ".join(map(self.table_of, source._watched))
        mode = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        lock = f"LOCK TABLE {tables} IN ACCESS SHARE MODE"
        run(connection, f"{mode}; {_limits(SNAPSHOT_IDLE_LIMIT)}; {lock}")

    def begin_write(self, connection: sa.Connection, *, patient: bool) -> None:
        mode = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
        run(connection, mode if patient else f"{mode}; {_limits(FOLD_IDLE_LIMIT)}")

    @contextlib.contextmanager
    def autocommit(self, connection: sa.Connection) -> Iterator[None]:
        # SQLAlchemy's own option has psycopg2 send further statements each time.
        driver_connection: Any = connection.connection.dbapi_connection
        driver_connection.autocommit = True
        try:
            yield
        finally:
            if not driver_connection.closed:
                driver_connection.autocommit = False

    @contextlib.contextmanager
    def by_index(self, connection: sa.Connection) -> Iterator[None]:
        run(connection, "; ".join(f"SET LOCAL {name} = {to}" for name, to in _BY_INDEX.items()))
        yield
        run(connection, "; ".join(f"SET LOCAL {name} = DEFAULT" for name in _BY_INDEX))

    def is_busy(self, error: BaseException) -> bool:
        details = getattr(getattr(error, "orig", None), "diag", None)
        return getattr(details, "sqlstate", None) == LOCK_NOT_AVAILABLE

    def prepare(self, driver_connection: Any) -> None:
        driver_connection.rollback()
        driver_connection.autocommit = False
        driver_connection.isolation_level = None
        if hasattr(driver_connection, "prepare_threshold"):
            # psycopg 3 would have the server keep a plan that was made for an empty table.
            driver_connection.prepare_threshold = None

    def literal(self, text: str) -> str:
        quoted = "'{}'".format(text.replace("'", "''"))
        escaped = re.sub(r"[\\%:]", lambda odd: f"\\u{ord(odd[0]):04x}", quoted)
        return quoted if escaped == quoted else f"E{escaped}"

    def packed(self, value: str) -> str:
        # A longer one is no id anyway, and must not fail the writer by overflowing our index.
        return f'left(CAST({value} AS text), {MAX_ID_BYTES + 1}) COLLATE "C"'

    def packed_column(self, column: Column) -> sa.ColumnElement[str]:
        return sa.cast(column, sa.Text)

    def pack(self, key: str) -> str:
        return key

    def unpack(self, packed: str) -> str:
        return packed


def _limits(idle: float) -> str:
    return (
        f"SET LOCAL lock_timeout = {1000 * LOCK_TIMEOUT:.0f}; "
        f"SET LOCAL idle_in_transaction_session_timeout = {1000 * idle:.0f}"
    )
