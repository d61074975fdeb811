"""Whether a database is one that we know how to follow.

``install``, ``publish``, a running relay and ``pyamqprpc doctor`` all ask here. What is known to
work is listed in each backend; this module says which lists apply to whom.
"""

from collections.abc import Iterable, Iterator, Sequence

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError

from . import _ledger
from ._backend import Backend, Fault
from ._source import Definition
from ._taps import Tap


def refuse(type: str, faults: Iterable[Fault]) -> None:
    """Raise a ``ConfigError`` for the first fault, if there is one."""
    for fault in faults:
        raise ConfigError(f"{type}: {fault.cause}; {fault.cure}")


def refuse_without_data(definition: Definition) -> None:
    if definition.columns is None and not definition.load:
        raise ConfigError(
            f"{definition.type}: say what to publish with columns=, model= or load=. No column is "
            "published by default, lest a secret one be"
        )


def install_faults(
    connection: sa.Connection, backend: Backend, taps: Sequence[Tap]
) -> Iterator[Fault]:
    """What keeps triggers from noting every change."""
    yield from backend.server_faults(connection)
    for tap in taps:
        columns = backend.columns_of(connection, tap)
        if not columns:
            cure = "create it first, or give it its schema if that is not the default one"
            yield Fault(f"there is no table {tap}", cure)
            continue
        for name in tap.columns:
            if name not in columns:
                cure = "add it first, or take it out of the source"
                yield Fault(f"there is no column {tap}.{name}", cure)
        yield from backend.table_faults(connection, tap)


def relay_faults(
    connection: sa.Connection, backend: Backend, type: str, taps: Sequence[Tap]
) -> Iterator[Fault]:
    """What keeps a relay on this connection from following a source that needs these taps."""
    try:
        with backend.examining(connection):
            faults = [
                *install_faults(connection, backend, taps),
                *backend.reader_faults(connection, taps),
            ]
            faults = faults or list(_ledger_faults(connection, backend))
            faults = faults or list(trigger_faults(connection, backend, type, taps))
        yield from faults
    except sa.exc.DBAPIError as error:
        if not backend.is_denied(error):
            raise
        connection.rollback()
        reason = str(error.orig).partition("\n")[0]
        yield Fault(reason, "grant the relay's role the rights that the manual lists")


def _ledger_faults(connection: sa.Connection, backend: Backend) -> Iterator[Fault]:
    if _ledger.version(connection, backend) is None:
        return
    for name in backend.our_tables:
        if not _ledger.columns_of(connection, backend, name):
            cure = (
                "unless a restore is running, drop the other tables of pyamqprpc.sql too, and run "
                "sql.install"
            )
            yield Fault(f"the table {backend.prefix}{name} has been dropped", cure)


def trigger_faults(
    connection: sa.Connection, backend: Backend, type: str, taps: Sequence[Tap]
) -> Iterator[Fault]:
    """Unlike a lack of rights, these hinder every relay of the definition."""
    installed = _ledger.installed_taps(connection, backend, type)
    # In a deployment the new triggers come first, and an install of the old ones would undo it.
    cure_for_others = f"unless relays with a new definition are starting, {backend.how_to_install}"
    for tap in taps:
        found = next((each for each in installed if each.name(type) == tap.name(type)), None)
        if found is None or not backend.has_tap(connection, type, found):
            cause = f"its triggers are missing, disabled or out of date on {tap}"
            if defect := found and backend.tap_defect(connection, type, found):
                cause += f" ({defect})"
            is_for_others = bool(installed) and found is None
            yield Fault(cause, cure_for_others if is_for_others else backend.how_to_install)
        elif not found.covers(tap):
            cause = f"its triggers on {tap} were installed for other columns, and hide changes"
            yield Fault(cause, cure_for_others)
