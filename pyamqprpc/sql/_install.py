"""Making, checking and removing our tables and triggers."""

import contextlib
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError

from ._backend import VERSION, Backend, check_version, run
from ._database import Database, backend_of
from ._ledger import installed
from ._revisions import ALL
from ._rows import Rows
from ._source import Source, check_sources
from ._trouble import is_outage


def ddl(dialect: sa.Dialect, *sources: Source) -> list[str]:
    """The statements that :func:`install` runs, for a migration. Run them in one transaction.

    They may be run again, and then replace the sources' triggers.
    """
    backend = backend_of(dialect)
    check_sources(sources)
    ours = backend.prefix
    statements = [
        *backend.create_tables(),
        f"INSERT INTO {ours}version VALUES ({VERSION}) ON CONFLICT DO NOTHING",
    ]
    for source in sources:
        Rows(source, dialect, backend)  # refuses columns of the wrong types
        type = backend.literal(source.type)
        statements += [
            *backend.create_triggers(source),
            # If it was installed before, its old triggers may have missed changes.
            f"INSERT INTO {ours}notes (type, id) "
            f"SELECT type, '{ALL}' FROM {ours}sources WHERE type = {type}",
            f"INSERT INTO {ours}sources VALUES ({type}, 0, 0) ON CONFLICT DO NOTHING",
        ]
    return statements


def install(engine: sa.Engine | sa.Connection, *sources: Source) -> None:
    """Make our tables and the sources' triggers, or bring them up to date.

    If all is in place, it changes nothing and locks none of your tables, so every process may call
    it as it starts. With an engine it commits. With a connection it joins your transaction.
    """
    check_sources(sources)
    with _installing(engine) as (connection, backend):
        if stale := _stale(connection, backend, sources):
            for source in stale:
                _check_columns(connection, source)
                run(connection, *backend.drop_triggers(connection, source))
            run(connection, *ddl(connection.dialect, *stale))


def uninstall(engine: sa.Engine | sa.Connection, *sources: Source) -> None:
    """Remove the sources' triggers, notes and revisions, and with the last source our tables.

    With an engine it commits. With a connection it joins your transaction.
    """
    check_sources(sources)
    with _installing(engine) as (connection, backend):
        if not _has_tables(connection, backend):
            return
        for source in sources:
            run(connection, *backend.drop_triggers(connection, source))
            type = backend.literal(source.type)
            for table in ("sources", "notes", "revisions"):
                run(connection, f"DELETE FROM {backend.prefix}{table} WHERE type = {type}")
        if not installed(connection, backend):
            run(connection, *backend.drop_tables())


def check_installed(connection: sa.Connection, backend: Backend, source: Source) -> None:
    if _stale(connection, backend, [source]):
        raise ConfigError(
            f"{source.type}: its triggers are missing, disabled or out of date. Run sql.install, "
            "or the statements of sql.ddl in a migration"
        )


@contextlib.contextmanager
def _installing(engine: sa.Engine | sa.Connection) -> Iterator[tuple[sa.Connection, Backend]]:
    if isinstance(engine, sa.Connection):
        backend = backend_of(engine.dialect)
        backend.exclude_installers(engine)
        yield engine, backend
        return
    with contextlib.closing(Database(engine)) as database, database.connect() as connection:
        database.backend.begin_write(connection, patient=True)
        database.backend.exclude_installers(connection)
        yield connection, database.backend
        connection.commit()


def _has_tables(connection: sa.Connection, backend: Backend) -> bool:
    """Raises if they are not of our version."""
    if not backend.has_tables(connection):
        return False
    check_version(connection.scalar(sa.text(f"SELECT max(version) FROM {backend.prefix}version")))
    return True


def _stale(connection: sa.Connection, backend: Backend, sources: Sequence[Source]) -> list[Source]:
    if not _has_tables(connection, backend):
        return list(sources)
    known = installed(connection, backend)
    return [s for s in sources if s.type not in known or not backend.has_triggers(connection, s)]


def _check_columns(connection: sa.Connection, source: Source) -> None:
    """The database would accept a trigger on a missing column, which could note no key."""
    for column in source._watched:
        try:
            connection.execute(sa.select(column).limit(0))
        except (sa.exc.ProgrammingError, sa.exc.OperationalError) as error:
            if is_outage(error):
                raise
            reason = str(error.orig).partition("\n")[0]
            raise ConfigError(f"{source.type}: cannot read {column}: {reason}") from error
