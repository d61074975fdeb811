"""What ``pyamqprpc doctor`` reports of a database: what fails ``publish``, or writers."""

import contextlib
from collections.abc import Sequence

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError

from . import _checks, _ledger
from ._backend import Fault
from ._database import Database
from ._inspector import unless_busy
from ._source import Definition, Source
from ._transactions import Transactions


def diagnose(engine: sa.Engine, sources: Sequence[Source]) -> dict[str, list[Fault]]:
    """The faults of the server, and of each source. It changes nothing.

    With no sources, it takes those that are installed, as far as their triggers describe them.
    """
    with contextlib.closing(Database(engine)) as database:
        backend = database.backend
        with database.connect("checking") as connection:
            found = {"server": list(backend.server_faults(connection))}
            if found["server"]:
                return found
            if faults := list(backend.installer_faults(connection)):
                found["installing"] = faults
            if not sources:
                return found | _installed_faults(connection, database)
        for source in sources:
            found[f"source {source.type}"] = _source_faults(database, source.definition)
        return found


def _installed_faults(connection: sa.Connection, database: Database) -> dict[str, list[Fault]]:
    backend = database.backend
    if not backend.has_tables(connection):
        return {"sources": [Fault("no source is installed", backend.how_to_install)]}
    found = {}
    for type in sorted(_ledger.installed_types(connection, backend)):
        taps = _ledger.installed_taps(connection, backend, type)
        faults = list(_checks.relay_faults(connection, backend, type, taps))
        faults = faults or list(backend.cache_faults(connection, taps))
        if not taps:
            faults.append(Fault("its triggers are of an older release", backend.how_to_install))
        found[f"source {type}"] = faults
    return found


def _source_faults(database: Database, definition: Definition) -> list[Fault]:
    try:
        _checks.refuse_without_data(definition)
        transactions = Transactions(database, definition)
        with database.connect("checking") as connection:
            faults = list(transactions.faults(connection))
            faults = faults or list(database.backend.cache_faults(connection, transactions.taps))
        if not faults:
            with unless_busy(database):
                transactions.check_joins()
                transactions.try_a_row()
    except ConfigError as error:  # Its text holds the cure too.
        return [Fault(str(error).removeprefix(f"{definition.type}: "), "")]
    return faults
