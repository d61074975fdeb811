"""Seeing a ``TRUNCATE``, which fires no trigger and leaves no trace that a plain user may read.

The one sign of it is that a snapshot from before can no longer read the table. So a relay always
keeps a snapshot open, tries it at each check, and gives it up for a newer one.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from pyamqprpc._base.clock import monotonic
from pyamqprpc.sql._backend import Lookout
from pyamqprpc.sql._vigil import Sighting

from .errors import LOCK_WAIT_TIMEOUT

BEGIN_SNAPSHOT = (
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
    "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY",
)
CATCH_UP_PATIENCE = 1.0  # For so many seconds, a look waits for a node of Galera that lags.
CATCH_UP_PAUSE = 0.01

_HAS_SNAPSHOT = "pyamqprpc.has_snapshot"  # It is a key of a connection's `info`.

# A deadlock rolls a snapshot back, and later reads then succeed whatever has been emptied. A
# savepoint goes with the snapshot, so releasing it proves that the snapshot has lasted.
_MARK_SNAPSHOT = "SAVEPOINT pyamqprpc_snapshot"
_PROVE_SNAPSHOT = "RELEASE SAVEPOINT pyamqprpc_snapshot"


class SnapshotLookout(Lookout):
    """Two connections take turns, so that the next snapshot begins before the last is tried.

    A snapshot holds no lock while it waits. If it has been lost, that is a gap.
    Any thread may use this, and ``_lock`` guards the rest.
    """

    def __init__(self, new_pool: Callable[[], sa.Pool], error: type[Exception]) -> None:
        self._lock = threading.Lock()
        #: The first pool's one connection has the snapshot.
        self._pools = [new_pool(), new_pool()]
        #: The driver's base class for errors.
        self._error = error
        #: How many looks have found no snapshot to try.
        self._gaps = 0
        #: For each table, how often it may have been emptied.
        self._alarms: dict[str, int] = {}
        #: The tables that were locked at the last look.
        self._locked: set[str] = set()

    def look(self, tables: Sequence[str]) -> Sighting:
        with self._lock:
            for table in tables:
                self._alarms.setdefault(table, 0)
            old, new = self._pools
            position = self._begin_snapshot(new)
            self._pools = [new, old]
            # A locked table takes a second to try, which only its own sources should pay.
            left_out = self._locked - set(tables)
            errors = self._try_snapshot(old, self._alarms.keys() - left_out, position)
            if errors is None:
                self._gaps += 1
            else:
                self._raise_alarms(errors, left_out)
            return Sighting(self._gaps, [self._alarms[table] for table in tables])

    def _raise_alarms(self, errors: dict[str, object], left_out: set[str]) -> None:
        locked = left_out | {table for table, code in errors.items() if code == LOCK_WAIT_TIMEOUT}
        unread = {table for table, code in errors.items() if code}
        # A locked table cannot be tried, and may have been free and been emptied since the last
        # look. So it is an alarm at every look, up to the one that finds it free.
        for table in unread | self._locked:
            self._alarms[table] += 1
        self._locked = locked

    def _begin_snapshot(self, pool: sa.Pool) -> int:
        """Returns the server's position.

        SQLAlchemy's own ``Connection`` would roll the snapshot back, so this uses the driver's.
        """
        try:
            with self._connection(pool) as connection:
                _execute(connection, *BEGIN_SNAPSHOT, _MARK_SNAPSHOT)
                connection.info[_HAS_SNAPSHOT] = True
                return _position(connection)
        except self._error as error:
            raise sa.exc.OperationalError(None, None, error) from error

    def _try_snapshot(
        self, pool: sa.Pool, tables: set[str], position: int
    ) -> dict[str, object] | None:
        """The error, if any, of reading each table. It is ``None`` if the snapshot is lost."""
        with contextlib.suppress(self._error), self._connection(pool) as connection:
            errors: dict[str, object] | None = None
            if connection.info.pop(_HAS_SNAPSHOT, False) and _reaches(connection, position):
                errors = {}
                if self._error_of_reading(connection, tables):
                    errors = {each: self._error_of_reading(connection, [each]) for each in tables}
                _execute(connection, _PROVE_SNAPSHOT)
            connection.rollback()
            return errors
        return None

    def _error_of_reading(self, connection: Any, tables: Collection[str]) -> object:
        reads = ", ".join(f"(SELECT 1 FROM {table} LIMIT 1)" for table in tables)
        try:
            _execute(connection, f"SELECT {reads}")
        except self._error as error:
            return error.args[0] or error
        return None

    @contextlib.contextmanager
    def _connection(self, pool: sa.Pool) -> Iterator[Any]:
        connection = pool.connect()
        try:
            yield connection
        except BaseException:
            connection.invalidate()
            raise
        finally:
            connection.close()


def _position(connection: Any) -> int:
    """How far a node of Galera has got through the cluster's writes. Elsewhere it never moves."""
    with connection.cursor() as cursor:
        cursor.execute("SHOW GLOBAL STATUS LIKE 'wsrep_last_committed'")
        return next((int(value) for _, value in cursor.fetchall()), 0)


def _reaches(connection: Any, position: int) -> bool:
    """Wait until the old snapshot's server has all that the new snapshot has.

    A balancer may put the two on different nodes, and within a transaction no read waits by itself.
    """
    deadline = monotonic() + CATCH_UP_PATIENCE
    while _position(connection) < position:
        if monotonic() > deadline:
            return False
        time.sleep(CATCH_UP_PAUSE)
    return True


def _execute(connection: Any, *statements: str) -> None:
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
