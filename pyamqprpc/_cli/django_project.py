"""The Django project that ``$DJANGO_SETTINGS_MODULE`` names, for commands that load its code."""

from __future__ import annotations

import logging
import os
import sys
from typing import TYPE_CHECKING

from pyamqprpc._errors import ConfigError, Unavailable
from pyamqprpc._rpc.middleware import Middleware

if TYPE_CHECKING:
    import sqlalchemy

VARIABLE = "DJANGO_SETTINGS_MODULE"


def set_up() -> list[str]:
    """Load the project's apps, if there is a project, and return the aliases of its databases."""
    if not os.environ.get(VARIABLE):
        return []
    sys.path.insert(0, os.getcwd())
    try:
        import django
        from django import db

        django.setup()
        aliases = list(db.connections)
    except Exception as error:
        raise ConfigError(
            f"cannot set up the Django project of {VARIABLE}={os.environ[VARIABLE]}: "
            f"{type(error).__name__}: {error}"
        ) from error
    # By default a project's LOGGING disables the loggers that exist, and here ours already do.
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] == "pyamqprpc":
            logging.getLogger(name).disabled = False
    return aliases


def server_middleware() -> list[Middleware]:
    """What a server needs if its methods use the project's databases."""
    try:
        from pyamqprpc.django import db_connections
    except ImportError:
        raise ConfigError(f"{VARIABLE} needs an extra: pip install 'pyamqprpc[django]'") from None
    return [db_connections]


def engine(alias: str) -> sqlalchemy.Engine:
    """For MariaDB and MySQL this connects, since Django must ask which of them it has."""
    from django import db
    from django.core.exceptions import ImproperlyConfigured

    import pyamqprpc.django

    try:
        return pyamqprpc.django.engine(alias)
    except (db.Error, ImproperlyConfigured) as error:
        kind = Unavailable if isinstance(error, db.OperationalError) else ConfigError
        raise kind(f"cannot use the database: {type(error).__name__}: {error}") from error
