"""Keeps a source's ``load`` from reading through Django's ORM.

Django has connections of its own. The relay cannot see which tables they read, so a change to a
table that is not joined would leave a ``synced`` watch stale. They are also outside the relay's
snapshot, and so would pair a revision with the data of another.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from pyamqprpc._errors import ConfigError


@contextlib.contextmanager
def forbidden(type: str) -> Iterator[None]:
    """Fail the block if its thread runs a query on one of Django's connections."""
    refusals: list[ConfigError] = []

    def refuse(execute: Callable[..., object], statement: object, *others: object) -> NoReturn:
        refusal = ConfigError(
            f"{type}: load runs a query through Django, whose tables the relay cannot follow. Run "
            "SQLAlchemy's select() on the connection that load is given, with the columns of "
            f"pyamqprpc.django.table(). The query was: {statement!s:.200}"
        )
        refusals.append(refusal)
        raise refusal

    with contextlib.ExitStack() as wrappers:
        for connection in _connections():
            wrappers.enter_context(connection.execute_wrapper(refuse))
        yield
    if refusals:  # `load` has caught the refusal.
        raise refusals[0]


def _connections() -> Iterator[Any]:
    """This thread's connection for each of Django's databases. Listing them opens none."""
    if "django.db" not in sys.modules:  # A program that has no ORM must not import Django.
        return
    from django import conf, db
    from django.core.exceptions import ImproperlyConfigured

    if not conf.settings.configured:
        return
    for alias in db.connections:
        try:
            connection = db.connections[alias]
        except ImproperlyConfigured:  # Its driver is missing, so `load` cannot use it either.
            continue
        yield connection
