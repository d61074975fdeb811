"""PostgreSQL's transactions and polls. Its DDL, locks, catalog and drivers are beside this."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from pyamqprpc.sql._backend import Backend, Fault, Step, Waiting, parsed, query, run
from pyamqprpc.sql._joins import Column
from pyamqprpc.sql._taps import Tap, object_name

from . import catalog, ddl, drivers

INSTALL_LOCK = int.from_bytes(b"amqp.sql", "big")
LOCK_NOT_AVAILABLE = "55P03"
INSUFFICIENT_PRIVILEGE = "42501"

# We give way long before the server would look for a deadlock, and pick a writer as its victim.
LOCK_TIMEOUT = 0.05

# After so many seconds of silence, the server ends the transaction of a relay that is frozen or cut
# off, and so frees its locks.
SNAPSHOT_IDLE_LIMIT = 60.0
FOLD_IDLE_LIMIT = 10.0

# The notes go from none to millions faster than their statistics follow. And for a batch's keys,
# the planner would scan all of a table of some 100,000 rows, which takes ten times as long.
_BY_INDEX = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",  # A scan that has no index to use now looks costly enough to be compiled.
}
_USE_INDEXES = "; ".join(f"SET LOCAL {name} = {value}" for name, value in _BY_INDEX.items())
_PLAN_AS_USUAL = "; ".join(f"SET LOCAL {name} = DEFAULT" for name in _BY_INDEX)


class PostgreSQL(Backend):
    """Each note here has the id of its writer's transaction, ``xid``, and horizons are such ids.

    A backup keeps deleted notes from being vacuumed, and a horizon lets a query begin behind them.
    """

    drivers = ("psycopg", "psycopg2")
    prefix = "pyamqprpc."
    pads_char = True
    relay_may_install = True
    recycle_after = 300  # A firewall may silently drop a connection that is idle for longer.
    json_rows = "json_each_text(:object)"
    next_notes = (
        "SELECT xid AS place, id FROM pyamqprpc.notes WHERE type = :type AND xid IS NOT NULL "
        "AND (xid, id) > (CAST(:place AS bigint), :key) ORDER BY xid, id LIMIT :limit"
    )
    oldest_age = "extract(epoch FROM clock_timestamp() - min(noted_at))"
    clock_microseconds = "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)"

    def adopt(self, connection: sa.Connection) -> None:
        drivers.adopt(connection)

    def begin_snapshot(self, connection: sa.Connection, taps: Sequence[Tap]) -> None:
        # The locks come before the snapshot, to which a table that was truncated or rewritten
        # after it would look empty. They hold up no write but such a one.
        tables = ", ".join(map(self.table_of, taps))
        statements = [
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
            "SET LOCAL row_security = off",  # A policy then fails a query, and hides no row.
            _limits(SNAPSHOT_IDLE_LIMIT),
            f"LOCK TABLE {tables} IN ACCESS SHARE MODE",
            _USE_INDEXES,
            "SAVEPOINT pyamqprpc_snapshot",
        ]
        run(connection, "; ".join(statements))

    def plan_as_usual(self, connection: sa.Connection) -> None:
        run(connection, _PLAN_AS_USUAL)

    def rewind(self, connection: sa.Connection) -> None:
        # This keeps the snapshot, the locks and the savepoint itself.
        run(connection, "ROLLBACK TO pyamqprpc_snapshot")

    def begin_write(self, connection: sa.Connection, *, patient: bool) -> None:
        mode = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
        if patient:
            run(connection, mode)
        else:
            run(connection, f"{mode}; {_limits(FOLD_IDLE_LIMIT)}; {_USE_INDEXES}")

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

    def is_busy(self, error: BaseException) -> bool:
        return _sqlstate(error) == LOCK_NOT_AVAILABLE

    def is_denied(self, error: BaseException) -> bool:
        return _sqlstate(error) == INSUFFICIENT_PRIVILEGE

    @contextlib.contextmanager
    def excluding_installers(self, connection: sa.Connection) -> Iterator[None]:
        run(connection, f"SELECT pg_advisory_xact_lock({INSTALL_LOCK})")
        yield

    def lock_all(self, taps: Mapping[str, Sequence[Tap]], *, ours: bool) -> Step:
        return [ddl.lock_all(self, taps, ours)]

    def has_tables(self, connection: sa.Connection) -> bool:
        return catalog.has_tables(connection)

    def create_tables(self) -> Step:
        return ddl.create_tables()

    def migrate_notes(self, type: str) -> Step:
        return ddl.migrate_notes(type)

    def drop_tables(self) -> Step:
        return ddl.drop_tables()

    def create_tap(self, type: str, tap: Tap, connection: sa.Connection | None) -> Step:
        return ddl.create_tap(self, type, tap)

    def has_tap(self, connection: sa.Connection, type: str, tap: Tap) -> bool:
        body = ddl.function_body(self, type, tap)
        return catalog.has_triggers(connection, self.table_of(tap), tap.name(type), body)

    def has_any_tap(self, connection: sa.Connection) -> bool:
        return catalog.has_functions(connection)

    def drop_other_taps(
        self, type: str, kept: Sequence[Tap], connection: sa.Connection | None
    ) -> list[Step]:
        return ddl.drop_other_taps(type, kept, connection)

    def server_faults(self, connection: sa.Connection) -> Iterator[Fault]:
        return catalog.server_faults(connection)

    def columns_of(self, connection: sa.Connection, tap: Tap) -> Collection[str]:
        return catalog.columns_of(connection, self.table_of(tap))

    def table_faults(self, connection: sa.Connection, tap: Tap) -> Iterator[Fault]:
        return catalog.table_faults(connection, self.table_of(tap), tap)

    def reader_faults(self, connection: sa.Connection, taps: Sequence[Tap]) -> Iterator[Fault]:
        return catalog.reader_faults(connection, [self.table_of(tap) for tap in taps])

    def storage(self, connection: sa.Connection, type: str, tap: Tap) -> str:
        return catalog.storage(connection, self.table_of(tap), tap.name(type), tap)

    def stamp(self, connection: sa.Connection, type: str, taps: Sequence[Tap]) -> object:
        tables = [self.table_of(tap) for tap in taps]
        return catalog.trigger_versions(connection, tables, object_name(type))

    def wait_for_notes(
        self, connection: sa.Connection, horizons: Mapping[str, int], seconds: float, step: float
    ) -> bool:
        # This is for speed: a look costs a tenth here of what it costs as a query from Python.
        firsts = ", ".join(self._first_xid(type, horizon) for type, horizon in horizons.items())
        loop = f"""DO $$ BEGIN
            {_USE_INDEXES};
            FOR look IN 1..{max(1, round(seconds / step))} LOOP
                EXIT WHEN coalesce({firsts}) IS NOT NULL;
                PERFORM pg_sleep({step:f});
            END LOOP;
        END $$"""
        # Above READ COMMITTED, every look would see the same snapshot.
        run(connection, f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {loop}")
        return True

    def poll(self, connection: sa.Connection, horizons: Mapping[str, int]) -> dict[str, Waiting]:
        firsts = ", ".join(self._first_xid(type, horizon) for type, horizon in horizons.items())
        text = f"SELECT txid_snapshot_xmin(txid_current_snapshot()), {firsts}"
        oldest_open, *first_xids = query(connection, text).one()
        found = {}
        for type, first_xid in zip(horizons, first_xids, strict=True):
            # A note that is yet to commit belongs to a transaction that is open, or to a later one.
            horizon = oldest_open if first_xid is None else min(oldest_open, first_xid)
            found[type] = Waiting(first_xid is not None, horizon)
        return found

    def _first_xid(self, type: str, horizon: int) -> str:
        return (
            f"(SELECT xid FROM pyamqprpc.notes WHERE type = {self.literal(type)} "
            f"AND xid >= {horizon:d} ORDER BY xid LIMIT 1)"
        )

    def delete_notes(self, connection: sa.Connection, type: str, counts: Mapping[str, int]) -> None:
        text = """
            DELETE FROM pyamqprpc.notes WHERE ctid = ANY (ARRAY(
                SELECT oldest.ctid FROM json_each_text(:object) AS seen, LATERAL (
                    SELECT ctid FROM pyamqprpc.notes WHERE type = :type AND id = seen.key
                    ORDER BY noted_at LIMIT CAST(seen.value AS bigint)) AS oldest))"""
        connection.execute(parsed(text), {"type": type, "object": self.as_json_rows(counts)})

    def literal(self, text: str) -> str:
        return ddl.literal(text)

    def as_text(self, value: str) -> str:
        return f'(CAST({value} AS text) COLLATE "C")'

    def column_as_text(self, column: Column) -> sa.ColumnElement[str]:
        return sa.cast(column, sa.Text).collate("C")


def _limits(idle: float) -> str:
    return (
        f"SET LOCAL lock_timeout = {1000 * LOCK_TIMEOUT:.0f}; "
        f"SET LOCAL idle_in_transaction_session_timeout = {1000 * idle:.0f}"
    )


def _sqlstate(error: BaseException) -> str | None:
    details = getattr(getattr(error, "orig", None), "diag", None)
    return getattr(details, "sqlstate", None)
