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

CLOCK_MICROSECONDS = "timestampdiff(microsecond, '1970-01-01', utc_timestamp(6))"

_TARGET = re.compile(r" ON (`.*`) FOR EACH ROW\n|^DROP TRIGGER IF EXISTS (\S+)")
_NEEDS_LEASE = re.compile(r"(CREATE|DROP) TRIGGER |CREATE (PROCEDURE|FUNCTION) ")


def run_step(connection: sa.Connection, step: Step) -> None:
    """DDL commits by itself, so here every statement does, and each is tried again alone.

    DDL that waits for a table makes the table's writers fail with deadlocks. So it does not wait at
    all on MariaDB, and on MySQL for the least that can be set.
    """
    usual = query(connection, "SELECT @@lock_wait_timeout").scalar_one()
    least = 0 if catalog.is_mariadb(connection) else 1
    run(connection, "COMMIT", f"SET lock_wait_timeout = {least}")
    try:
        with _turn_in_cluster(connection, step):
            for statement in step:
                _run_when_free(connection, statement, pause=least or 0.005)
    finally:
        if not connection.invalidated:
            run(connection, f"SET lock_wait_timeout = {usual:d}")


@contextlib.contextmanager
def _turn_in_cluster(connection: sa.Connection, step: Step) -> Iterator[None]:
    """Galera hangs for good if two nodes make or drop one trigger at once.

    So an installer first takes a lease: a row of ``revisions`` with no type, which says when it
    began. Only one node can commit that row.
    """
    if not (any(map(_NEEDS_LEASE.match, step)) and catalog.is_galera(connection)):
        yield
        return
    now = CLOCK_MICROSECONDS
    release = "DELETE FROM pyamqprpc_revisions WHERE type = ''"
    _run_when_free(connection, f"{release} AND base < {now} - {LEASE} * 1e6", pause=0.1)
    take = f"INSERT INTO pyamqprpc_revisions VALUES ('', '', {now})"
    _run_when_free(connection, take, pause=0.1)
    try:
        yield
    finally:
        if not connection.invalidated:
            _run_when_free(connection, release, pause=0.1)


def _run_when_free(connection: sa.Connection, statement: str, pause: float) -> None:
    deadline = monotonic() + LOCK_PATIENCE
    while True:
        try:
            return run(connection, statement, "COMMIT")
        except sa.exc.DBAPIError as error:
            if errors.number(error) == errors.UNTRUSTED_CREATOR:
                raise ConfigError("; ".join(catalog.UNTRUSTED)) from error
            if errors.number(error) not in (*errors.BUSY, errors.DUPLICATE_KEY):
                raise
            run(connection, "ROLLBACK")
            if monotonic() > deadline:
                raise ConfigError(
                    f"waited {LOCK_PATIENCE:g} s for a moment at which no transaction uses "
                    f"{_table_behind(statement)}; try again once that work has ended or paused"
                ) from error
        time.sleep(random.uniform(0, pause))


def _table_behind(statement: str) -> str:
    match = _TARGET.search(statement)
    if match is None:
        return "the tables of pyamqprpc"
    return f"the table {match[1]}" if match[1] else f"the table of the trigger {match[2]}"
