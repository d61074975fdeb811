"""Making, migrating and removing our tables and triggers.

The work is cut into steps, each of which locks one table. Given an engine, each step is a
transaction of its own, so we never wait for one table while we hold another. A source's new
triggers come before its old ones go, so no change is missed in between.
"""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator, Sequence

import sqlalchemy as sa

from pyamqprpc._base.clock import monotonic
from pyamqprpc._errors import ConfigError

from . import _checks, _ledger, _taps
from ._backend import VERSION, Backend, Step
from ._database import Database, backend_of
from ._joins import table_of
from ._revisions import ALL
from ._rows import Rows
from ._source import Definition, Source, definitions_of
from ._taps import Tap

#: Gives the next step that a database needs, or ``None`` once it needs none.
Planner = Callable[[sa.Connection, Backend], Step | None]

MAX_STEPS = 1000  # for one source. More are a sign that two installers undo each other's work.
CATALOG_PATIENCE = 30.0  # For so many seconds, an installer outwaits the DDL of other sessions.
MAX_PAUSE = 0.1  # seconds between its tries


def ddl(dialect: sa.Dialect, *sources: Source) -> list[str]:
    """The statements that :func:`install` runs, for a migration. Run them in one transaction.

    They may be run again, and then replace the sources' triggers. They give way as ``install``
    does, but need all their tables at once. So they fail if writers keep taking those tables in
    both orders, or if one waits for a table that the migration has already altered.

    On MariaDB and MySQL they serve only tables that no cascade reaches, since a cascade's trigger
    needs the rules and the indexes' names from the database itself. A cascade that the metadata
    shows is a :class:`~pyamqprpc.ConfigError`, and ``publish`` refuses any other. There they also
    note every update, unless the source has ``columns`` or a ``model``. On Galera they raise an
    error, since only ``install`` can keep the nodes alike.
    """
    backend = backend_of(dialect)
    definitions = definitions_of(sources)
    taps = _taps_by_type(definitions, dialect)
    for definition in definitions:
        for node, tap in _taps.taps_by_node(definition, dialect).items():
            _checks.refuse(definition.type, backend.ddl_faults(table_of(node.table), tap))
    statements = [*backend.lock_all(taps, ours=False), *backend.create_tables()]
    for type, wanted in taps.items():
        for tap in wanted:
            statements += backend.create_tap(type, tap, None)
        statements += _record(backend, type, wanted)
        for step in backend.drop_other_taps(type, wanted, None):
            statements += step
    return statements


def install(engine: sa.Engine | sa.Connection, *sources: Source) -> None:
    """Make our tables and the sources' triggers, or bring them up to date.

    If all is in place, it changes nothing and locks none of your tables, so every process may call
    it as it starts. With an engine it commits. With a connection it joins your transaction, which
    on MariaDB and MySQL it commits if it changes anything.

    It locks one table at a time. On PostgreSQL it waits 0.4 s for each, lets your traffic pass, and
    tries again. On MariaDB it never waits, but needs a moment at which no transaction uses the
    table. On MySQL it waits a second at a time. On Galera it aborts the transactions in its way,
    and needs a moment at which the database is not written to, or no other node commits.

    It raises :class:`~pyamqprpc.ConfigError` for a table that it cannot follow, for lack of a
    right, and for a table that has stayed in use for 30 s.
    """
    definitions = definitions_of(sources)
    with _installer(engine) as installer:
        installer.install(_taps_by_type(definitions, engine.dialect))


def install_taps(database: Database, type: str, taps: list[Tap]) -> None:
    """Do what ``install`` does, on a relay's own connections."""
    with _installer(database) as installer:
        installer.install({type: taps})


def uninstall(engine: sa.Engine | sa.Connection, *sources: Source) -> None:
    """Remove the sources' triggers, notes and revisions, and with the last source our tables.

    With an engine it commits. With a connection it joins your transaction.
    """
    types = [definition.type for definition in definitions_of(sources)]
    with _installer(engine) as installer:
        planners = [functools.partial(_next_to_uninstall, type) for type in types]
        locks = installer.backend.lock_all({type: [] for type in types}, ours=True)
        installer.carry_out(planners, locks)


def _taps_by_type(definitions: list[Definition], dialect: sa.Dialect) -> dict[str, list[Tap]]:
    for definition in definitions:
        Rows(definition, dialect, backend_of(dialect))  # It refuses columns of the wrong types.
    return {definition.type: _taps.taps_of(definition, dialect) for definition in definitions}


def _refuse_faults(type: str, taps: list[Tap], connection: sa.Connection, backend: Backend) -> None:
    _checks.refuse(type, _checks.install_faults(connection, backend, taps))


def _next_to_install(
    type: str, taps: list[Tap], connection: sa.Connection, backend: Backend
) -> Step | None:
    version = _ledger.version(connection, backend)
    # A copy of the schema alone has no row with the version, so its columns must tell. Tables of
    # version 1 get that row back, and are then migrated. For later ones, `create_tables` adds it.
    if version == 0 and "taps" not in _ledger.columns_of(connection, backend, "sources"):
        return [f"INSERT INTO {backend.prefix}version VALUES (1)"]
    if version != VERSION:
        return backend.create_tables()
    for tap in taps:
        is_in_place = backend.has_tap(connection, type, tap)
        if not is_in_place or backend.can_improve_tap(connection, type, tap):
            return [*backend.create_tap(type, tap, connection), _resync(backend, type)]
    if _ledger.installed_taps(connection, backend, type) != taps:
        return _record(backend, type, taps)
    return next(iter(backend.drop_other_taps(type, taps, connection)), None)


def _next_to_uninstall(type: str, connection: sa.Connection, backend: Backend) -> Step | None:
    if _ledger.version(connection, backend) is None:
        return None
    for step in backend.drop_other_taps(type, [], connection):
        return step
    installed = _ledger.installed_types(connection, backend)
    if type in installed:
        condition = f"type = {backend.literal(type)}"
        tables = [table for table in backend.our_tables if table != "version"]
        tables.sort(key=lambda table: table != "sources")  # A fold also locks that row first.
        return [f"DELETE FROM {backend.prefix}{table} WHERE {condition}" for table in tables]
    if installed or backend.has_any_tap(connection):
        return None
    return backend.drop_tables()


def _resync(backend: Backend, type: str) -> str:
    """If the source was installed before, its old triggers may have missed changes."""
    ours = backend.prefix
    return (
        f"INSERT INTO {ours}notes (type, id) "
        f"SELECT type, '{ALL}' FROM {ours}sources WHERE type = {backend.literal(type)}"
    )


def _record(backend: Backend, type: str, taps: list[Tap]) -> Step:
    """Say in ``sources`` which taps a type has. From then on it counts as installed.

    Its counters begin at the clock, which runs faster than they can. So they begin above those of
    any earlier install, of which ``uninstall`` has left no trace.
    """
    now = backend.clock_microseconds
    sources = f"{backend.prefix}sources"
    name = backend.literal(type)
    return [
        *backend.migrate_notes(type),
        _resync(backend, type),
        f"INSERT INTO {sources} (type, folds, floor, shift) SELECT {name}, {now}, 0, {now} "
        f"FROM {backend.prefix}version "
        f"WHERE NOT EXISTS (SELECT 1 FROM {sources} WHERE type = {name})",
        f"UPDATE {sources} SET taps = {backend.literal(_taps.to_json(taps))} WHERE type = {name}",
    ]


class _Installer:
    """Runs steps, in transactions of its own or in the user's. The calling thread runs it."""

    def __init__(self, target: Database | sa.Connection) -> None:
        self.backend = backend_of(target.dialect)
        self._target = target

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        if isinstance(self._target, sa.Connection):
            with self.backend.excluding_installers(self._target):
                yield self._target
            return
        with self._target.connect("checking") as connection:
            self.backend.begin_write(connection, patient=True)
            with self.backend.excluding_installers(connection):
                yield connection
            connection.commit()

    def install(self, taps: dict[str, list[Tap]]) -> None:
        checks = [functools.partial(_refuse_faults, *item) for item in taps.items()]
        planners = [functools.partial(_next_to_install, *item) for item in taps.items()]
        self.carry_out([*checks, *planners], self.backend.lock_all(taps, ours=False))

    def carry_out(self, planners: Sequence[Planner], all_locks: Step) -> None:
        """Each step is planned in its own transaction, since another installer may have done it."""
        # The user's transaction keeps each lock to its end, so there the first step takes them all.
        first_locks = all_locks if isinstance(self._target, sa.Connection) else []
        for plan in planners:
            for _ in range(MAX_STEPS):
                if not self._take_step_when_free(plan, first_locks):
                    break
                first_locks = []
            else:
                raise ConfigError("another installer keeps changing the triggers")

    def _take_step_when_free(self, plan: Planner, locks: Step) -> bool:
        """On Galera, DDL on any node aborts the transactions that are reading its table's catalog.

        Only a transaction of our own is tried again, since the user's has lost its work.
        """
        may_retry = self.backend.ddl_disturbs_catalog and isinstance(self._target, Database)
        deadline = monotonic() + CATALOG_PATIENCE
        while True:
            try:
                return self._take_step(plan, locks)
            except sa.exc.DBAPIError as error:
                if not (may_retry and self.backend.is_busy(error)) or monotonic() > deadline:
                    raise
            time.sleep(random.uniform(0, MAX_PAUSE))

    def _take_step(self, plan: Planner, locks: Step) -> bool:
        """Returns false if the plan needs no further step."""
        with self.transaction() as connection:
            with self.backend.examining(connection):
                step = plan(connection, self.backend)
            if step is not None:
                self.backend.run_step(connection, [*locks, *step])
        return step is not None


@contextlib.contextmanager
def _installer(engine: sa.Engine | sa.Connection | Database) -> Iterator[_Installer]:
    with contextlib.ExitStack() as cleanup:
        if isinstance(engine, (sa.Connection, Database)):
            installer = _Installer(engine)
        else:
            installer = _Installer(cleanup.enter_context(contextlib.closing(Database(engine))))
        try:
            yield installer
        except sa.exc.DBAPIError as error:
            reason = str(error.orig).partition("\n")[0]
            if installer.backend.is_busy(error):
                raise ConfigError(f"{reason}; try again once that work has ended") from error
            if installer.backend.is_denied(error):
                raise ConfigError(f"{reason}; {installer.backend.install_rights}") from error
            raise
