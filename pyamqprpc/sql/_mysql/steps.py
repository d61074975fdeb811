"""Running DDL on MariaDB and MySQL so that writers and other installers come to no harm."""

import contextlib
import random
import re
import time
from collections.abc import Iterator

import sqlalchemy as sa

from pyamqprpc._base.clock import monotonic
from pyamqprpc._errors import ConfigError
from pyamqprpc.sql._backend import Step, query, run

from . import catalog, errors

LOCK_PATIENCE = 30.0  # For so many seconds, an installer tries again to get a table's lock.
LEASE = 120  # After so many seconds, the lease of an installer on Galera counts as abandoned.
LEASE_PAUSE = 0.1  # Tries to take or end the lease are at most so many seconds apart.
QUIET = 2  # A database is at rest after so many seconds with no write. Its times are in seconds.

CLOCK_MICROSECONDS = "timestampdiff(microsecond, '1970-01-01', utc_timestamp(6))"

_TAKE_LEASE = f"INSERT INTO pyamqprpc_revisions VALUES ('', '', {CLOCK_MICROSECONDS})"
_END_LEASE = "DELETE FROM pyamqprpc_revisions WHERE type = ''"
_END_ABANDONED_LEASE = f"{_END_LEASE} AND base < {CLOCK_MICROSECONDS} - {LEASE} * 1e6"

_CHANGES_TRIGGER = re.compile(r"(CREATE|DROP) TRIGGER ")
_NEEDS_LEASE = re.compile(r"(CREATE|DROP) TRIGGER |CREATE (PROCEDURE|FUNCTION) |ALTER TABLE ")
_TABLE = re.compile(r"(?: ON|^ALTER TABLE) (`.*`) (?:FOR EACH ROW\n|ENABLE KEYS)")
_TRIGGER = re.compile(r"DROP TRIGGER IF EXISTS (\S+)")


def run_step(connection: sa.Connection, step: Step, patience: float) -> bool:
    """DDL commits by itself, so here every statement does, and each is tried again alone.

    DDL that waits for a table makes the table's writers fail with deadlocks. So it does not wait at
    all on MariaDB, and on MySQL for the least that can be set.

    It returns false, and runs nothing, if an installer on another node of Galera came first. The
    step is then out of date, and running it would undo that installer's work.
    """
    usual = query(connection, "SELECT @@lock_wait_timeout").scalar_one()
    least = 0 if catalog.is_mariadb(connection) else 1
    run(connection, "COMMIT", f"SET lock_wait_timeout = {least}")
    try:
        with _turn_in_cluster(connection, step, patience) as has_waited:
            if has_waited:
                return False
            for statement in step:
                _run_when_free(connection, statement, patience, pause=least or 0.005)
            return True
    finally:
        if not connection.invalidated:
            run(connection, f"SET lock_wait_timeout = {usual:d}")


@contextlib.contextmanager
def _turn_in_cluster(connection: sa.Connection, step: Step, patience: float) -> Iterator[bool]:
    """Galera hangs for good if two nodes make or drop one trigger at once.

    So an installer first takes a lease: a row of ``revisions`` with no type, which says when it
    began. Only one node can commit that row. This gives whether it had to wait for the lease.
    If not, the step will run, and one that changes triggers also waits for the writers.
    """
    if not (any(map(_NEEDS_LEASE.match, step)) and catalog.is_galera(connection)):
        yield False
        return
    _run_when_free(connection, _END_ABANDONED_LEASE, patience, LEASE_PAUSE)
    failures = _run_when_free(connection, _TAKE_LEASE, patience, LEASE_PAUSE)
    try:
        if not failures and any(map(_CHANGES_TRIGGER.match, step)):
            _await_one_writing_node(connection, patience)
        yield failures > 0
    finally:
        if not connection.invalidated:
            _run_when_free(connection, _END_LEASE, LOCK_PATIENCE, LEASE_PAUSE)


def _await_one_writing_node(connection: sa.Connection, patience: float) -> None:
    """Wait until the database is at rest, or no other node commits.

    Writers on two nodes kill each other when they conflict. That can make a node miss a trigger's
    DDL, as ``table_cache`` explains, and no connection to another node could find that out.
    """
    deadline = monotonic() + patience
    while catalog.was_written(connection, QUIET):
        before = catalog.commits_of_other_nodes(connection)
        time.sleep(QUIET / 2)
        if catalog.commits_of_other_nodes(connection) <= before:
            return
        if monotonic() > deadline:
            raise ConfigError(
                f"for {patience:g} s the database has been written to while other nodes of Galera "
                "commit, which can leave a node without a trigger; pause its writers, or send all "
                "the cluster's writers and relays to this node, and run this again to finish it"
            )


def _run_when_free(connection: sa.Connection, statement: str, patience: float, pause: float) -> int:
    """Returns how many tries failed."""
    deadline = monotonic() + patience
    failures = 0
    while True:
        try:
            run(connection, statement, "COMMIT")
            return failures
        except sa.exc.DBAPIError as error:
            if errors.number(error) == errors.UNTRUSTED_CREATOR:
                raise ConfigError("; ".join(catalog.UNTRUSTED)) from error
            if errors.number(error) not in (*errors.BUSY, errors.DUPLICATE_KEY):
                raise
            run(connection, "ROLLBACK")
            if monotonic() > deadline:
                raise ConfigError(
                    f"waited {patience:g} s for {_awaited_by(statement)}; "
                    "try again once that work has ended or paused"
                ) from error
        failures += 1
        time.sleep(random.uniform(0, pause))


def _awaited_by(statement: str) -> str:
    if statement == _TAKE_LEASE:
        return "another installer on the cluster"
    return f"a moment at which no transaction uses {_table_behind(statement)}"


def _table_behind(statement: str) -> str:
    if match := _TABLE.search(statement):
        return f"the table {match[1]}"
    if match := _TRIGGER.match(statement):
        return f"the table of the trigger {match[1]}"
    return "the tables of pyamqprpc"
