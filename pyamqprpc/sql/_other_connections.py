"""Keeps a source's ``load`` from reading through another of SQLAlchemy's connections.

Such a connection is outside the relay's snapshot, and its tables are not compared with the source's
joins. Either could leave a ``synced`` watch stale.
"""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError

T = TypeVar("T")


@dataclass
class _LoadCall:
    """One call of a ``load``. Only the code that runs in its context uses it."""

    #: The connection that it was given.
    connection: sa.Connection
    #: The last query that it ran on any other.
    stray_query: str = ""


_current: contextvars.ContextVar[_LoadCall] = contextvars.ContextVar("pyamqprpc.sql.load")


def forbidden(
    type: str, load: Callable[[sa.Connection, list[Any]], T]
) -> Callable[[sa.Connection, list[Any]], T]:
    """Wrap ``load``, so that it fails after such a read.

    The listener is on all engines. It is added here and stays, since SQLAlchemy cannot safely
    change listeners beside running queries, and programs make their sources as they start.
    """
    if not sa.event.contains(sa.Engine, "after_cursor_execute", _note_query):
        sa.event.listen(sa.Engine, "after_cursor_execute", _note_query)

    def load_or_refuse(connection: sa.Connection, ids: list[Any]) -> T:
        call = _LoadCall(connection)
        token = _current.set(call)
        try:
            answer = load(connection, ids)
        finally:
            _current.reset(token)
        if call.stray_query:
            raise ConfigError(
                f"{type}: load reads through another connection than the one that it is given, "
                "which the relay cannot follow. Use that one, or a Session(connection). The query "
                f"was: {' '.join(call.stray_query.split()):.200}"
            )
        return answer

    return load_or_refuse


def _note_query(
    connection: sa.Connection,
    cursor: Any,
    statement: str,
    parameters: object,
    context: Any,
    executemany: bool,
) -> None:
    """Note a read on another connection than that of the ``load`` which is running, if one is.

    A write is let through, since a handler of ``logging`` may keep its records in a table.
    """
    call = _current.get(None)
    if call is None or connection is call.connection:
        return
    is_write = context is not None and context.is_crud
    if cursor.description and not is_write:
        call.stray_query = statement
