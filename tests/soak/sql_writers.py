"""Count the deadlocks and lock timeouts of eight writers on MariaDB, with and without triggers.

Run it as `python -m tests.soak.sql_writers`. Each writer has its own tenants, whose ids lie between
those of the others. A transaction adds a site and a rack to one tenant, and deletes another by a
cascade and makes it anew. Half of the writers' runs give the new rows rising ids, and half random.
"""

import collections
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

import pyamqprpc
from pyamqprpc import sql
from pyamqprpc.sql._mysql import errors
from tests.kit.mariadb import MariaDB
from tests.sql.kit import Db
from tests.sql.test_cascades import CHAIN, source_of

WRITERS = 8
TRANSACTIONS = 250  # of each writer in each run
PAUSE = 0.0005  # seconds after each statement, as for a network

CASES = [
    ("REPEATABLE READ", 1000),
    ("REPEATABLE READ", 80),
    ("REPEATABLE READ", 16),
    ("READ COMMITTED", 16),
]
FAILURES = {errors.DEADLOCK: "deadlocks", errors.LOCK_WAIT_TIMEOUT: "timeouts"}


def write(engine, tenants, ids):
    """Returns the failures, by kind."""

    def add_site(tenant):
        id = next(ids)
        return [f"INSERT site VALUES ({id}, {tenant})", f"INSERT rack VALUES ({id}, {id})"]

    def add_tenant(tenant):
        return [f"INSERT tenant VALUES ({tenant})", *add_site(tenant)]

    def commit(statements):
        try:
            with engine.begin() as connection:
                for statement in statements:
                    connection.exec_driver_sql(statement)
                    time.sleep(PAUSE)
        except sa.exc.OperationalError as error:
            failures[FAILURES[errors.number(error)]] += 1

    failures = collections.Counter()
    chance = random.Random(tenants[0])
    for tenant in tenants:
        commit(add_tenant(tenant))
    for _ in range(TRANSACTIONS):
        grown, renewed = chance.sample(tenants, 2)
        halves = [
            add_site(grown),
            [f"DELETE FROM tenant WHERE id = {renewed}", *add_tenant(renewed)],
        ]
        chance.shuffle(halves)
        commit(itertools.chain(*halves))
    return failures


def run(server, isolation, tenants, ids, beside):
    server.clear()
    with Db(server.url("mysqldb")) as db, ThreadPoolExecutor(WRITERS) as pool:
        db.commit(*(statement for statement in CHAIN if statement.startswith("CREATE")))
        source = source_of(db, "rack")
        if beside != "nothing":
            sql.install(db.engine, source)
        if beside == "a relay":
            sql.publish(db.enter_context(pyamqprpc.connect("memory://")), db.engine, source)
        engine = db.new_engine(isolation_level=isolation, pool_size=WRITERS)
        shares = [range(first, tenants, WRITERS) for first in range(WRITERS)]
        failures = pool.map(lambda share: write(engine, share, ids), shares)
        return sum(failures, collections.Counter())


def main():
    print(f"Failures in {2 * WRITERS * TRANSACTIONS} transactions")
    shuffled = random.Random(0).sample(range(10**9), 10**4)
    with MariaDB(innodb_lock_wait_timeout=5) as server:
        for isolation, tenants in CASES:
            for beside in ("nothing", "triggers", "a relay"):
                failures = run(server, isolation, tenants, itertools.count(), beside)
                failures += run(server, isolation, tenants, iter(shuffled), beside)
                counts = ", ".join(f"{failures[kind]} {kind}" for kind in FAILURES.values())
                print(f"{isolation}, {tenants} tenants, beside {beside}: {counts}", flush=True)


if __name__ == "__main__":
    main()
