"""Keeping a fault of MariaDB's table cache away from triggers.

The server caches a *copy* of a table for each statement that uses it at one time, and parses the
triggers as it opens each copy. If that statement is killed just then, the copy stays in the cache
*broken*: it lacks the triggers from that point on. A write that gets it fails with error 1064, and
so does ``CREATE TRIGGER``. ``DROP TRIGGER`` saves what the copy has, so the others are lost.

On Galera, DDL kills the writers in its way on every node, and may then fail on one node unnoticed.
It also empties the cache, so the next statement of an install would kill writers as they parse.
"""

from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError
from pyamqprpc.sql._backend import Fault, Step, run
from pyamqprpc.sql._trouble import warn

from . import catalog, errors, steps
from .triggers import PARSED_LAST, quote

SPARE_COPIES = 32  # So many statements can use a table at once before one of them opens a copy.
SETTLE = 0.1  # In so many seconds, writers finish the copies that they have begun to open.
MEND_PATIENCE = 0.5  # For so many seconds at a time, a relay tries to get a table's lock.

# Only MariaDB reads what is in this kind of comment.
REFUSE_GALERA = """/*M!
    IF EXISTS (
        SELECT 1 FROM information_schema.global_variables
        WHERE variable_name = 'wsrep_on' AND variable_value = 'ON')
    THEN
        SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT =
            'on Galera, sql.ddl can leave a node without triggers; call sql.install instead';
    END IF */"""

_OPENER = "pyamqprpc_spare_copies"  # It names both a view and a function.


class TriggerChange(NamedTuple):
    """A statement that makes or drops a trigger on a table."""

    table: str
    statement: str


def on_sound_copies(changes: Iterable[TriggerChange], *, is_galera: bool) -> Step:
    """The changes' statements, among others that keep them from getting a broken copy."""
    by_table: dict[str, Step] = {}
    for table, statement in changes:
        by_table.setdefault(table, [_discard_copies(table)]).append(statement)
    step: Step = []
    for table, statements in by_table.items():
        step += _with_spare_copies(table, statements) if is_galera else statements
    return step


def last_triggers(connection: sa.Connection, tables: Iterable[str]) -> dict[str, str]:
    """The trigger that the server parses last, for each table. It is usually an ``EndMarker``."""
    found = {}
    for table in tables:
        stored = catalog.triggers(connection, table)
        orders = {stored[name].order: name for name in stored if stored[name].event == PARSED_LAST}
        if orders:
            found[table] = orders[max(orders)]
    return found


def is_cached(connection: sa.Connection, trigger: str) -> bool:
    """This statement asks the copy that the next writer would get. The catalog reads the disk."""
    try:
        run(connection, f"SHOW CREATE TRIGGER {quote(trigger)}")
    except sa.exc.DBAPIError as error:
        if errors.number(error) == errors.TRIGGER_NOT_LOADED:
            return False
        raise
    return True


def fault_of(table: str) -> Fault:
    return Fault(
        f"a killed statement broke the triggers of {table} in MariaDB's cache, so writes fail",
        "have an administrator run FLUSH TABLES on that server",
    )


def mend(connection: sa.Connection, table: str) -> bool:
    """Try to discard the copies of a table that has a broken one, and log how that went."""
    cause, cure = fault_of(table)
    try:
        is_mended = steps.run_step(connection, [_discard_copies(table)], MEND_PATIENCE)
    except ConfigError:
        warn("%s; the table stays in use, so %s", cause, cure)
        return False
    except sa.exc.DBAPIError as error:
        warn("%s; %s, since this relay cannot reload them", cause, cure, error=error)
        return False
    if is_mended:
        warn("%s; this relay has now reloaded them", cause)
    return is_mended


def _discard_copies(table: str) -> str:
    """This changes nothing in InnoDB. ``FLUSH TABLES`` would do too, but needs a global right.

    It names an algorithm, since the server's default may be to copy all the rows.
    """
    return f"ALTER TABLE {quote(table)} ENABLE KEYS, ALGORITHM = INPLACE"


def _with_spare_copies(table: str, statements: Step) -> Step:
    """Fill the cache of every node after each statement, so that no writer has to open a copy.

    Every node runs ``REPAIR VIEW``. It changes nothing, but opens all that the view may read. The
    view reads the table only through a function that is filled in later, since a ``CREATE VIEW``
    that opens a table hangs the cluster if it meets other DDL on that table.
    """
    function = f"CREATE OR REPLACE FUNCTION {_OPENER} () RETURNS integer READS SQL DATA RETURN"
    reads = [f"SELECT 1 FROM {quote(table)} AS copy_{number}" for number in range(SPARE_COPIES)]
    step = [
        f"{function} 1",
        f"CREATE OR REPLACE VIEW {_OPENER} AS SELECT {_OPENER}()",
        f"{function} ({' UNION '.join(reads)})",
    ]
    for statement in statements:
        step += [statement, f"REPAIR VIEW {_OPENER}", f"DO sleep({SETTLE})"]
    return [*step, f"DROP VIEW IF EXISTS {_OPENER}", f"DROP FUNCTION IF EXISTS {_OPENER}"]
