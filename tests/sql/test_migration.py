"""Installing and migrating beside an application that writes."""

import contextlib
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from pyamqprpc import ConfigError, sql
from pyamqprpc.sql._postgresql import locks
from tests.fleet.test_release import released  # noqa: F401
from tests.kit import Child, wait_until

from .kit import (
    add,
    asks_for_resync,
    empty_our_tables,
    not_on_mariadb,
    on,
    on_postgresql,
    relayed,
    relayed_data,
)
from .models import Base, Group, Rule, groups, ports

# The start of a query for the processes that have been waiting for a lock since some time.
WAITERS_SINCE = (
    "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND clock_timestamp() >"
)

# It leaves folded revisions, a floor and pending notes, and prints each group's revision.
RELEASE_0_2_0 = """
import json, sys
sys.path.insert(0, sys.argv[1])
import sqlalchemy as sa
from pyamqprpc import sql
from pyamqprpc.sql._database import Database
from pyamqprpc.sql._store import Store
assert sql.__file__.startswith(sys.argv[1])

engine, tables = sa.create_engine(sys.argv[2]), sa.MetaData()
tables.reflect(engine)
groups, rules = tables.tables["groups"], tables.tables["rules"]
source = sql.Source("groups", groups.c.id, parts=[rules.c.group_id])
sql.install(engine, source, sql.Source("others", groups.c.id))
store = Store(Database(engine), source)

def commit(*statements):
    with engine.begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)

commit("INSERT INTO groups VALUES (1, ''), (2, ''), (3, '')", *["UPDATE groups SET name = 'a'"] * 9)
revisions = {each.id: each.revision for each in store.fetch(["3"])}
commit("DELETE FROM groups WHERE id = 3")
assert store.fold(store.read_batch(None).fold)
commit("INSERT INTO rules VALUES (80, 2)")
print(json.dumps(revisions | {each.id: each.revision for each in store.fetch(["1", "2"])}))
sys.stdin.readline()
try:
    store.fetch(["1"])
except Exception as error:
    print(error)
"""


@contextlib.contextmanager
def writing(db, *transactions):
    """Repeat each in a thread, and give the numbers that were committed. No write may fail."""

    def repeat(transaction):
        while not done.is_set():
            number = next(numbers)
            db.commit(*transaction(number))
            committed.append(number)
            done.wait(0.002)

    done = threading.Event()
    numbers = itertools.count(1000)
    committed = []
    with ThreadPoolExecutor(len(transactions)) as pool:
        writers = [pool.submit(repeat, transaction) for transaction in transactions]
        try:
            wait_until(lambda: len(committed) > 5)
            yield committed
        finally:
            done.set()
        for writer in writers:
            writer.result()


def by_ddl(engine, source):
    with engine.begin() as connection:
        if engine.name == "sqlite":  # Its driver begins no transaction for DDL.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        for statement in sql.ddl(engine.dialect, source):
            connection.execute(sa.text(statement))


@not_on_mariadb
@pytest.mark.parametrize("released", ["db370cf"], indirect=True)
@pytest.mark.parametrize("migrate", [sql.install, by_ddl])
def test_the_tables_of_release_0_2_0_are_migrated_with_nothing_lost(db, released, migrate):  # noqa: F811
    Base.metadata.create_all(db.engine)
    with Child(RELEASE_0_2_0, released, db.url) as old:
        revisions = json.loads(old.readline())
        with pytest.raises(ConfigError, match="out of date .*; run sql.install"):
            db.check(groups)
        with writing(db, lambda number: [add(Group, id=number)]) as committed:
            migrate(db.engine, groups)
        old.send()
        assert "upgrade pyamqprpc" in old.readline()
    store = db.store(groups)
    db.commit(add(Group, id=3))
    events = relayed(store)
    assert events.keys() == {"2", "3", *map(str, committed)}
    assert events["2"].data["ports"] == [80]
    assert all(each.revision > revisions[each.id] for each in store.fetch(["1", "2", "3"]))

    # The old triggers have gone, and those of a source that is yet to be installed work on.
    others = db.count("notes")
    db.commit(add(Group, id=4))
    assert db.count("notes") == others + 2
    sql.uninstall(db.engine, groups, sql.Source("others", Group.id))
    assert sorted(sa.inspect(db.engine).get_table_names()) == ["groups", "ports", "rules"]


@not_on_mariadb
@pytest.mark.parametrize("released", ["db370cf"], indirect=True)
def test_a_copy_of_the_schema_of_release_0_2_0_is_migrated(db, released):  # noqa: F811
    Base.metadata.create_all(db.engine)
    with Child(RELEASE_0_2_0, released, db.url) as old:
        old.readline()
    empty_our_tables(db)
    sql.install(db.engine, groups)
    store = db.store(groups)
    db.commit(add(Group, id=4))
    assert "4" in relayed(store)


@on("psycopg", "psycopg2")
@pytest.mark.parametrize("source", [groups, sql.Source("groups", Group.id, columns=[Group.name])])
def test_an_open_connection_is_still_followed_exactly_after_its_columns_change_type(db, source):
    store = db.install(source).store(source)
    writer = db.begin(add(Group, id=1), "UPDATE groups SET name = 'a'")
    writer.commit()
    relayed(store)
    db.commit("ALTER TABLE groups ALTER id TYPE bigint, ALTER name TYPE text")
    writer.execute(sa.text("UPDATE groups SET name = name; INSERT INTO groups VALUES (2, '')"))
    writer.commit()
    assert db.commit("SELECT id FROM pyamqprpc.notes") == [("2",)]
    writer.execute(sa.text("DELETE FROM groups WHERE id = 1"))
    writer.commit()
    assert relayed_data(store)["1"] is None
    assert not asks_for_resync(store)


@on_postgresql
def test_install_and_uninstall_get_through_writers_that_take_the_tables_in_both_orders(db):
    def downwards(number):
        return [add(Group, id=number), "SELECT pg_sleep(0.01)", add(Rule, port=number, group_id=1)]

    Base.metadata.create_all(db.engine)
    db.commit(add(Group, id=1))
    with writing(db, downwards, downwards, *[lambda number: downwards(number)[::-1]] * 2):
        sql.install(db.engine, groups, ports)
        db.check(groups)
        sql.uninstall(db.engine, groups, ports)


@on_postgresql
@pytest.mark.parametrize("in_transaction", [False, True])
def test_install_gives_way_and_in_the_end_says_what_it_waited_for(db, monkeypatch, in_transaction):
    def install():
        with db.engine.begin() as connection:
            sql.install(connection if in_transaction else db.engine, groups)

    monkeypatch.setattr(locks, "LOCK_PATIENCE", 0.5)
    Base.metadata.create_all(db.engine)
    db.commit(add(Group, id=1))
    db.begin("SET LOCAL application_name = report", add(Rule, port=1, group_id=1))
    # It holds no lock between two statements, so a slow test never keeps the installer waiting.
    options = {"options": "-c lock_timeout=900"}
    engine = db.new_engine(isolation_level="AUTOCOMMIT", connect_args=options)
    with engine.connect() as writer, ThreadPoolExecutor() as pool:
        installing = pool.submit(install)
        while not installing.done():
            writer.exec_driver_sql("UPDATE groups SET name = ''")
            writer.exec_driver_sql("DELETE FROM rules WHERE port = 2")
            time.sleep(0.01)
    with pytest.raises(ConfigError, match=r"on the table rules, .* by process \d+ \(.*report\)"):
        installing.result()


@on_postgresql
def test_ddl_closes_no_circle_for_a_writer_that_has_long_been_waiting(db):
    """The late writer's one look for a deadlock falls into the first 0.4 s of the migration."""
    Base.metadata.create_all(db.engine)
    db.commit(add(Group, id=1), add(Rule, port=1, group_id=1), "CREATE TABLE gate (id int)")
    early = db.begin("LOCK gate")
    late = db.begin("LOCK groups, rules IN ROW EXCLUSIVE MODE")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(late.execute, sa.text("LOCK gate"))
        wait_until(lambda: db.commit(f"{WAITERS_SINCE} query_start + interval '0.7 s'"))
        migrating = pool.submit(by_ddl, db.engine, groups)
        # Until the look has passed, the migration never stands in the queue of a table.
        queued = "SELECT 1 FROM pg_locks WHERE NOT granted AND mode = 'ShareRowExclusiveLock'"
        in_queue = []
        while not db.commit(f"{WAITERS_SINCE} query_start + interval '1.1 s'"):
            in_queue += db.commit(
                f"{queued} AND EXISTS ({WAITERS_SINCE} query_start) AND NOT "
                f"EXISTS ({WAITERS_SINCE} query_start + interval '1.1 s')"
            )
        early.commit()
        waiting.result()
        late.commit()
        migrating.result()
    assert not in_queue
    db.check(groups)


@on_postgresql
def test_a_migration_that_already_holds_up_a_writer_soon_gives_way(db):
    Base.metadata.create_all(db.engine)
    migration = db.begin("ALTER TABLE ports ADD note text")
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(db.commit, add(Group, id=1), "DELETE FROM ports")
        db.await_lock_waiter()
        try:
            with pytest.raises(ConfigError, match="groups, .* that this transaction took earlier"):
                sql.install(migration, groups)
        finally:
            migration.rollback()
        writer.result()


@on_postgresql
def test_a_writer_that_waits_for_an_altered_table_does_not_delay_its_triggers(db, monkeypatch):
    monkeypatch.setattr(locks, "LOCK_PATIENCE", 0.1)
    Base.metadata.create_all(db.engine)
    migration = db.begin("ALTER TABLE groups ADD note text")
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(db.commit, add(Group, id=1))
        try:
            wait_until(lambda: db.commit(f"{WAITERS_SINCE} query_start + interval '0.5 s'"))
            sql.install(migration, groups)
        finally:
            migration.commit()
        writer.result()
    assert db.count("notes") == 1


@on_postgresql
def test_ddl_gets_many_tables_from_slow_writers_that_take_them_in_one_order(db):
    metadata = sa.MetaData()
    tables = [
        sa.Table(f"t{n}", metadata, sa.Column("id", sa.Integer, unique=True)) for n in range(8)
    ]
    metadata.create_all(db.engine)
    source = sql.Source("wide", tables[0].c.id, parts=[table.c.id for table in tables[1:]])

    def in_order(number):
        return [*(add(table, id=number) for table in tables), "SELECT pg_sleep(0.1)"]

    with writing(db, in_order, in_order, in_order):
        by_ddl(db.engine, source)
    db.check(source)


@on_postgresql
def test_an_owner_installs_into_a_schema_that_was_made_for_it_and_grants_nothing(db):
    Base.metadata.create_all(db.engine)
    db.commit("DROP ROLE IF EXISTS keeper", "CREATE ROLE keeper")
    db.commit("GRANT USAGE ON SCHEMA public TO keeper", "ALTER TABLE ports OWNER TO keeper")
    engine = db.new_engine(connect_args={"options": "-c role=keeper"})
    with pytest.raises(ConfigError, match="permission denied .* the right to create the schema"):
        sql.install(engine, ports)
    db.commit("CREATE SCHEMA pyamqprpc AUTHORIZATION keeper")
    for step in (sql.install, sql.uninstall, sql.install):
        step(engine, ports)
    granted = "SELECT has_function_privilege('public', oid, 'EXECUTE') FROM pg_proc WHERE prosecdef"
    assert db.commit(granted) == [(False,)]


@on("sqlite")
def test_ddl_for_a_column_that_is_missing_fails_the_migration_and_not_the_writers(db):
    db.commit("CREATE TABLE ports (id text PRIMARY KEY)")
    with pytest.raises(sa.exc.OperationalError, match="no such column"):
        by_ddl(db.engine, ports)
    db.commit("INSERT INTO ports VALUES ('a')", "UPDATE ports SET id = 'b'")
