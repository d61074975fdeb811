"""The command ``relay``."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pyamqprpc._bus.bus import Bus
from pyamqprpc._config import checks
from pyamqprpc._errors import ConfigError, Unavailable

from . import django_project
from .common import (
    CLOSE_TIMEOUT,
    AddCommand,
    add_metrics_options,
    load,
    print_json,
    serve_metrics,
    until_signal,
)

if TYPE_CHECKING:
    import sqlalchemy

    from pyamqprpc import sql

#: How a command's help names the database that it takes by default.
DEFAULT_HELP = f"default: $PYAMQPRPC_DATABASE, then that of ${django_project.VARIABLE}"


def add_commands(command: AddCommand) -> None:
    relay = command("relay", _relay, "publish a database's changes, until SIGINT or SIGTERM")
    relay("words", metavar="module:sources", nargs="+", help="a sql.Source, or a list of them")
    relay("--database", metavar="URL", help=f"SQLAlchemy's URL, or Django's alias ({DEFAULT_HELP})")
    relay("--interval", type=float, default=0.1, help="most seconds between polls (default: 0.1)")
    relay("--routing", choices=["direct", "topic"], default="direct", help="as the watchers'")
    relay("--queues", choices=["durable", "quorum", "transient"], help="the kind to declare")
    add_metrics_options(relay)


def _relay(args: argparse.Namespace) -> None:
    checks.seconds("--interval", args.interval)
    engine, sources = engine_and_sources(args.database, args.words)
    serve_metrics(args)

    def start(bus: Bus) -> None:
        from pyamqprpc import sql

        with database_errors():
            sql.publish(bus, engine, *sources, interval=args.interval)
        print_json({"relaying": [source.type for source in sources]})

    until_signal(args, start, CLOSE_TIMEOUT, routing=args.routing, queues=args.queues)


@contextlib.contextmanager
def database_errors() -> Iterator[None]:
    """Turn SQLAlchemy's errors into the library's, which a command prints on one line."""
    from sqlalchemy import exc

    from pyamqprpc.sql._trouble import describe

    try:
        yield
    except exc.SQLAlchemyError as error:
        kind = Unavailable if isinstance(error, exc.OperationalError) else ConfigError
        raise kind(f"cannot use the database: {describe(error)}") from error


def engine_and_sources(
    database: str | None, names: list[str]
) -> tuple[sqlalchemy.Engine, list[sql.Source]]:
    try:
        import sqlalchemy  # noqa: F401
    except ImportError:
        raise ConfigError("a database needs SQLAlchemy: pip install 'pyamqprpc[sql]'") from None

    aliases = django_project.set_up()
    database = (database or os.environ.get("PYAMQPRPC_DATABASE", "")).strip()
    if aliases and not database:
        database = "default"
    engine = django_project.engine(database) if database in aliases else _engine_at(database)
    return engine, [source for name in names for source in _sources(name)]


def _engine_at(text: str) -> sqlalchemy.Engine:
    """No error quotes the URL, or a piece of it that may be a password."""
    import sqlalchemy
    from sqlalchemy import exc

    if not text:
        raise ConfigError(
            "name the database with --database URL or in $PYAMQPRPC_DATABASE, or a Django project "
            f"in ${django_project.VARIABLE}"
        )
    try:
        url = sqlalchemy.make_url(text)
    except (exc.ArgumentError, ValueError):
        raise ConfigError(
            "the database's URL must look like postgresql+psycopg://user:password@host/name or "
            "sqlite:///path, with special characters in a password written as %XX"
        ) from None
    if url.drivername == "postgres":  # Hosting services hand out this other spelling of libpq's.
        url = url.set(drivername="postgresql")
    try:
        return sqlalchemy.create_engine(url)
    except (ImportError, exc.NoSuchModuleError) as error:
        raise ConfigError(f"there is no driver for {url.drivername}: {error}") from None
    except (exc.ArgumentError, ValueError, TypeError):
        raise ConfigError(f"the database's URL is not one that {url.drivername} takes") from None


def _sources(name: str) -> list[sql.Source]:
    from pyamqprpc import sql

    found = load(name, "the sources", "app:sources")
    sources: list[Any] = list(found) if isinstance(found, (list, tuple)) else [found]
    if not all(isinstance(source, sql.Source) for source in sources):
        raise ConfigError(f"{name} must be a sql.Source or a list of them")
    return sources
