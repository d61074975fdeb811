"""Connections of our own to the user's database, none of which survives into a forked child."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from pyamqprpc._base import forks
from pyamqprpc._errors import Closed, ConfigError, Unavailable

from ._backend import Backend
from ._mysql import MySQL
from ._postgresql import PostgreSQL
from ._sqlite import SQLite
from ._taps import Tap
from ._vigil import Sighting

# How many connections each kind of work may have at once, however many sources there are. No kind
# can starve another.
CONNECTIONS = {"polling": 1, "checking": 1, "relaying": 2, "answering": 4}
CONNECTION_PATIENCE = 10.0  # For so many seconds, work waits for a connection of its kind.
FORK_PATIENCE = 5.0  # For so many seconds, a fork waits for the transactions that are under way.

_BACKENDS: dict[str, Backend] = {
    "mariadb": MySQL(),
    "mysql": MySQL(),
    "postgresql": PostgreSQL(),
    "sqlite": SQLite(),
}


def backend_of(dialect: sa.Dialect) -> Backend:
    if not isinstance(dialect, sa.Dialect):
        raise ConfigError(f"give a dialect, such as engine.dialect, not a {type(dialect).__name__}")
    if dialect.name not in _BACKENDS:
        known = "PostgreSQL, MariaDB, MySQL and SQLite"
        raise ConfigError(f"pyamqprpc.sql works on {known}, not on {dialect.name}")
    backend = _BACKENDS[dialect.name]
    if dialect.is_async:
        raise ConfigError(
            "this engine has an async driver, and a relay works in threads. Make another with "
            "sqlalchemy.create_engine"
        )
    if dialect.driver not in backend.drivers:
        known = " or ".join(backend.drivers)
        raise ConfigError(f"the driver {dialect.driver} is not known to work: use {known}")
    return backend


class Database:
    """A pool that connects as the user's engine does, but shares no connection with it.

    So the application cannot starve a relay, nor a relay the application, and a relay leaves
    nothing in the application's pool for a child to inherit. Any thread may use it.
    """

    def __init__(self, engine: sa.Engine) -> None:
        _check(engine)
        self.dialect = engine.dialect
        self.backend = backend_of(engine.dialect)
        #: The user's engine, which says how to connect.
        self._theirs = engine
        #: The process that the connections belong to.
        self._pid = os.getpid()
        self._closed = False
        #: For each kind of work, the connections that it may still take.
        self._shares = {work: threading.Semaphore(count) for work, count in CONNECTIONS.items()}
        self._pool = sa.QueuePool(
            self._dial,
            pool_size=sum(CONNECTIONS.values()),
            max_overflow=-1,  # The shares bound it.
            use_lifo=True,
            recycle=self.backend.recycle_after,
            reset_on_return=None,
            dialect=engine.dialect,
        )
        sa.event.listen(self._pool, "reset", _roll_back)
        self._engine = sa.Engine(self._pool, engine.dialect, engine.url, hide_parameters=True)
        #: That pool, and any that the lookout has.
        self._pools: list[sa.Pool] = [self._pool]
        forks.check()
        _gate.add(self._pool)
        self._lookout = self.backend.lookout(engine.dialect, self._new_lasting_pool)
        if self.backend.types_depend_on_server and not engine.dialect.server_version_info:
            with self.connect("checking"):
                pass

    def _new_lasting_pool(self) -> sa.Pool:
        pool = sa.QueuePool(self._dial, pool_size=1, reset_on_return=None, dialect=self.dialect)
        self._pools.append(pool)
        _gate.add(pool)
        return pool

    def look(self, taps: Sequence[Tap]) -> Sighting | None:
        """What the backend's ``Lookout`` says of the tapped tables."""
        if self.is_inherited:
            raise Closed("the relay stayed with the parent process")
        try:
            with _gate.passing():
                return self._lookout.look([self.backend.table_of(tap) for tap in taps])
        finally:
            if self._closed:
                self.close()

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    @contextlib.contextmanager
    def connect(self, work: str) -> Iterator[sa.Connection]:
        """A connection for a kind of work. What the block does not commit is rolled back."""
        if self.is_inherited:
            raise Closed("the relay stayed with the parent process")
        if not self._shares[work].acquire(timeout=CONNECTION_PATIENCE):
            raise Unavailable(f"all of the relay's connections for {work} are busy")
        try:
            with _gate.passing(), self._connection() as connection:
                yield connection
        finally:
            self._shares[work].release()

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        finally:
            if self._closed:
                self._pool.dispose()

    def close(self) -> None:
        """Close the idle connections now, and each of the others when its block ends."""
        self._closed = True
        for pool in self._pools:
            pool.dispose()

    def _dial(self) -> Any:
        """A copy of the user's pool, under their engine, runs their ``creator`` and listeners."""
        pooled = self._theirs.pool.recreate().connect()
        connection = sa.Connection(self._theirs, pooled)
        try:
            self.backend.adopt(connection)
        except BaseException:
            connection.invalidate()
            raise
        driver_connection = pooled.dbapi_connection
        pooled.detach()
        return driver_connection


def _roll_back(
    driver_connection: Any, entry: sa.pool.ConnectionPoolEntry, state: sa.PoolResetState
) -> None:
    """Reset a connection as the pool would, but drop a dead one without logging a traceback."""
    if state.transaction_was_reset:
        return
    try:
        driver_connection.rollback()
    except Exception as error:
        entry.invalidate(error)


def _check(engine: sa.Engine) -> None:
    if not isinstance(engine, sa.Engine):
        # Only its class is named, since it may be a URL with a password.
        raise ConfigError(f"give a synchronous SQLAlchemy Engine, not this {type(engine).__name__}")
    if engine.get_execution_options().get("schema_translate_map"):
        raise ConfigError("triggers cannot follow a schema_translate_map: give tables their schema")
    # A driver would quote the rest of such a password in its error, as the name of a host.
    url = engine.url
    if url.password and "@" in f"{url.host}{url.database}":
        raise ConfigError("the database's URL has a second @: write one in a password as %40")


class _ForkGate:
    """Has a fork wait until no connection is in use, and closes them all before it.

    A child's copy of a socket would keep a dead parent's transaction open. And SQLite keeps the
    state of its locks in the process, so a child would inherit locks that it does not hold.

    ``_changed`` guards the rest, and the forking thread holds it across the fork.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        #: The pools whose connections are closed before a fork.
        self._pools: weakref.WeakSet[sa.Pool] = weakref.WeakSet()
        #: How many connections are in use.
        self._in_use = 0
        #: How many threads are about to fork.
        self._forks = 0

    def add(self, pool: sa.Pool) -> None:
        with self._changed:
            self._pools.add(pool)

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._in_use += 1
        try:
            yield
        finally:
            with self._changed:
                self._in_use -= 1
                self._changed.notify_all()

    def shut(self) -> None:
        self._changed.acquire()
        self._forks += 1
        self._changed.wait_for(lambda: not self._in_use, FORK_PATIENCE)
        for pool in self._pools:
            pool.dispose()

    def open(self) -> None:
        self._forks -= 1
        self._changed.notify_all()
        self._changed.release()


_gate = _ForkGate()
forks.around_fork(forks.Pause.DATABASES, _gate.shut, _gate.open)
forks.on_fork(_gate.reset)
