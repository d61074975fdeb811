"""Cascades, which fire no trigger on MariaDB and MySQL, and what following them costs writers."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from pyamqprpc import ConfigError, sql
from pyamqprpc.sql._mysql import cascades
from pyamqprpc.sql._taps import Tap
from tests.kit import wait_until

from .kit import asks_for_resync, data_of, on, on_mariadb, relayed, relayed_data


def table(name, columns="", **parents):
    """A table with an id, and a column for each of its parents, named after that."""
    parts = ["id int PRIMARY KEY", *([columns] if columns else [])]
    for parent, rules in parents.items():
        parts.append(f"{parent} int, FOREIGN KEY ({parent}) REFERENCES {parent} (id) {rules}")
    return f"CREATE TABLE {name} ({', '.join(parts)})"


def source_of(db, name, *columns):
    found = sa.Table(name, sa.MetaData(), autoload_with=db.engine)
    return sql.Source(name, tuple(found.primary_key), columns=[found.c[each] for each in columns])


def store_of(db, name, *columns):
    source = source_of(db, name, *columns)
    sql.install(db.engine, source)
    return db.store(source)


DELETES = "ON DELETE CASCADE"
CHAIN = [
    table("tenant"),
    table("site", tenant=DELETES),
    table("rack", site=DELETES),
    "INSERT INTO tenant VALUES (1), (2)",
    "INSERT INTO site VALUES (1, 1), (2, 2)",
    "INSERT INTO rack VALUES (1, 1), (2, 1), (3, 2)",
]


@on_mariadb
@pytest.mark.parametrize(
    "write",
    [
        "DELETE FROM tenant WHERE id = 1",
        "REPLACE INTO tenant VALUES (1)",
        "DELETE FROM tenant WHERE id IN (SELECT site FROM rack WHERE id = 1)",
        "DELETE tenant FROM tenant JOIN site ON site.tenant = tenant.id WHERE site.id = 1",
    ],
)
def test_a_cascade_from_tables_that_the_source_does_not_name_is_noted(db, write):
    db.commit(*CHAIN)
    store = store_of(db, "rack")
    db.commit(write)
    events = relayed(store)
    assert events.keys() == {"1", "2"}
    # On MySQL 9.6, not every one of these statements cascades.
    assert {id for id in events if events[id]} == set(store.list_ids()) - {"3"}


@on_mariadb
@pytest.mark.parametrize("locks", ["", ", site READ", ", site WRITE, rack WRITE"])
def test_a_cascade_under_lock_tables_is_noted(db, mariadb, locks):
    db.commit(*CHAIN)
    store = store_of(db, "rack")
    reads = [f"SELECT * FROM {name}" for name in ("pyamqprpc_notes", "site", "rack")]
    write = [f"LOCK TABLES tenant WRITE{locks}", "DELETE FROM tenant WHERE id = 1"]
    mariadb.execute("USE app", "FLUSH TABLES", *reads, *write)
    assert relayed(store) == {"1": None, "2": None}


@on_mariadb
@pytest.mark.parametrize("hidden", ["site", "rack"])
@pytest.mark.parametrize("condition", ["id = 1", "id IN (SELECT site FROM {} WHERE id = 1)"])
def test_a_cascade_behind_a_temporary_table_causes_a_resync(db, mariadb, hidden, condition):
    if mariadb.is_mysql:
        pytest.skip("MySQL may fail the write before any trigger runs")
    db.commit(*CHAIN)
    store = store_of(db, "rack")
    mariadb.execute(
        "USE app",
        f"CREATE TEMPORARY TABLE {hidden} (id int PRIMARY KEY, tenant int, site int)",
        f"INSERT INTO {hidden} VALUES (1, 1, 1)",
        f"DELETE FROM tenant WHERE {condition.format(hidden)}",
    )
    assert asks_for_resync(store)


@on_mariadb
def test_a_cascade_notes_a_row_that_is_newer_than_the_writers_snapshot(db):
    db.commit(*CHAIN)
    store = store_of(db, "rack")
    writer = db.begin("SELECT * FROM rack")
    db.commit("INSERT INTO rack VALUES (4, 2)")
    relayed(store)
    writer.exec_driver_sql("DELETE FROM tenant WHERE id = 2")
    writer.commit()
    assert relayed(store) == {"3": None, "4": None}


@on_mariadb
@pytest.mark.parametrize(
    ("rule", "write", "site"),
    [
        ("ON DELETE SET NULL", "DELETE FROM site", None),
        ("ON UPDATE SET NULL", "UPDATE site SET id = 7", None),
        ("ON UPDATE CASCADE", "UPDATE site SET id = 7", 7),
    ],
)
def test_a_cascade_that_updates_is_noted_only_if_its_column_is_published(db, rule, write, site):
    db.commit(table("site", "name int"), table("rack", site=rule))
    db.commit("INSERT INTO site VALUES (1, 1)", "INSERT INTO rack VALUES (1, 1)")
    store = store_of(db, "rack", "site")
    sql.install(db.engine, sql.Source("bare", store.definition.tree.root.columns[0], columns=[]))
    db.commit("UPDATE site SET name = 2")
    assert db.count("notes") == 0
    db.commit(write)
    assert relayed_data(store) == {"1": {"site": site}}
    assert db.count("notes") == 0


@on_mariadb
def test_an_update_that_cascades_into_an_id_deletes_one_resource_and_makes_another(db):
    updates = "ON UPDATE CASCADE"
    db.commit(
        "CREATE TABLE zone (name varchar(9) PRIMARY KEY)",
        "CREATE TABLE site (zone varchar(9), id int, PRIMARY KEY (zone, id), "
        f"FOREIGN KEY (zone) REFERENCES zone (name) {updates})",
        "CREATE TABLE rack (zone varchar(9), site int, id int, PRIMARY KEY (zone, site, id), "
        f"FOREIGN KEY (zone, site) REFERENCES site (zone, id) {updates})",
        "INSERT INTO zone VALUES ('a/b')",
        "INSERT INTO site VALUES ('a/b', 1)",
        "INSERT INTO rack VALUES ('a/B', 1, 5)",
    )
    store = store_of(db, "rack")
    before = "a%2FB/1/5"
    for write in ["UPDATE site SET id = 2", "UPDATE zone SET name = 'c'"]:
        db.commit(write)
        [after] = store.list_ids()
        events = relayed_data(store)
        assert (events[before], events[after]) == (None, {})
        before = after
    assert after == "c/2/5"


@on_mariadb
def test_a_table_that_refers_to_itself_is_followed_as_deep_as_the_database_goes(db):
    db.commit(table("node", node=DELETES), "INSERT INTO node VALUES (0, NULL), (99, NULL)")
    db.commit(*(f"INSERT INTO node VALUES ({id}, {id - 1})" for id in range(1, 14)))
    store = store_of(db, "node")
    db.commit("DELETE FROM node WHERE id = 0")
    assert db.count("notes") == 14
    assert relayed(store) == dict.fromkeys(map(str, range(14)))


@on_mariadb
def test_a_cascade_too_tangled_to_follow_causes_a_resync(db):
    keys = (f"{name} int, FOREIGN KEY ({name}) REFERENCES node (id) {DELETES}" for name in "abc")
    db.commit(table("node", ", ".join(keys)), "INSERT INTO node (id) VALUES (0)")
    db.commit(*(f"INSERT INTO node (id, b) VALUES ({id}, {id - 1})" for id in range(1, 9)))
    store = store_of(db, "node")
    db.commit("DELETE FROM node WHERE id = 7")
    assert not asks_for_resync(store)
    db.commit("DELETE FROM node WHERE id = 0")
    assert asks_for_resync(store)


@on_mariadb
@pytest.mark.parametrize("isolation", ["REPEATABLE READ", "READ COMMITTED"])
@pytest.mark.parametrize("parent", ["site (id)", "site (code)", "rack (id)"])
def test_a_row_that_is_inserted_between_our_trigger_and_the_cascade_is_not_missed(
    db, isolation, parent
):
    name = parent.split()[0]
    db.commit(
        table("site", "code int UNIQUE"),
        table("rack", f"up int, FOREIGN KEY (up) REFERENCES {parent} {DELETES}"),
        "INSERT INTO site VALUES (1, 1)",
        "INSERT INTO rack VALUES (1, NULL), (2, 1)",
    )
    store = store_of(db, "rack")
    # It runs after ours, as its name allows, and holds the delete up while the test has the gate.
    pause = f"pyamqprpc_pause BEFORE DELETE ON {name} FOR EACH ROW DO get_lock('gate', 30)"
    db.commit(f"CREATE TRIGGER {pause}")
    gate = db.begin("DO get_lock('gate', 0)")
    deleter = db.begin(f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation}", "COMMIT")
    with ThreadPoolExecutor(1) as pool:
        delete = pool.submit(deleter.exec_driver_sql, f"DELETE FROM {name} WHERE id = 1")
        wait_until(lambda: "User lock" in str(db.commit("SHOW PROCESSLIST")))
        insert = f"INSERT INTO rack VALUES (3, {2 if name == 'rack' else 1})"
        with contextlib.suppress(sa.exc.OperationalError):  # It may wait in vain for our locks.
            db.commit("SET innodb_lock_wait_timeout = 1", insert)
        has_slipped_in = "3" in relayed(store)
        gate.exec_driver_sql("DO release_lock('gate')")
        delete.result()
    deleter.commit()
    assert has_slipped_in == (isolation == "READ COMMITTED" and parent != "site (id)")
    assert asks_for_resync(store) == has_slipped_in


def test_a_trigger_stays_small_however_many_circles_the_keys_form():
    keys = [
        cascades.ForeignKey("node", (name,), name, None, "node", ("id",), True, "CASCADE", "")
        for name in "abcdef"
    ]
    effects = cascades.effects(Tap(None, "node", ("id",), True, None), keys, "node", "DELETE")
    found = list(cascades.walk(effects))
    assert len(found) == 6 + 36
    assert all(effect.is_cut_off != bool(effect.below) for effect in found)


@on_mariadb
def test_a_key_that_is_added_later_unsyncs_watches_until_an_install(
    db, memory_connect, quick_checks
):
    db.commit(table("site"), table("rack", "site int"))
    db.commit("INSERT INTO site VALUES (1), (2)", "INSERT INTO rack VALUES (1, 1), (2, 2)")
    source = source_of(db, "rack")
    sql.install(db.engine, source)
    sql.publish(memory_connect(), db.engine, source)
    watch = memory_connect().watch("rack", everything=True, audit=None)
    assert watch.wait_synced()
    db.commit(f"ALTER TABLE rack ADD FOREIGN KEY (site) REFERENCES site (id) {DELETES}")
    db.commit("DELETE FROM site WHERE id = 1")
    with pytest.raises(ConfigError, match="after each migration that changes a cascading key"):
        db.check(source)
    wait_until(lambda: not watch.synced)
    sql.install(db.engine, source)
    wait_until(lambda: watch.synced and data_of(watch) == {"2": {}})
    db.commit("DELETE FROM site")
    wait_until(lambda: not watch.snapshot())


@on_mariadb
def test_a_trigger_that_runs_after_ours_is_refused_until_an_install_puts_ours_last(db):
    db.commit(table("site", "name int"), table("rack", site="ON UPDATE CASCADE"))
    db.commit("INSERT INTO site VALUES (1, 1)", "INSERT INTO rack VALUES (1, 1)")
    source = source_of(db, "rack", "site")
    sql.install(db.engine, source)
    db.commit("CREATE TRIGGER harmless BEFORE UPDATE ON rack FOR EACH ROW SET NEW.id = NEW.id")
    db.check(source)
    db.commit("CREATE TRIGGER renumber BEFORE UPDATE ON site FOR EACH ROW SET NEW.id = NEW.name")
    with pytest.raises(ConfigError, match="renumber on site runs after ours.*run sql.install"):
        db.check(source)
    store = store_of(db, "rack", "site")
    db.commit("UPDATE site SET name = 7")
    [(site,)] = db.commit("SELECT site FROM rack")
    assert relayed_data(store) == {"1": {"site": site}}


@on_mariadb
def test_a_refusal_names_the_table_above_whose_trigger_is_out_of_date(db):
    db.commit(*CHAIN)
    store_of(db, "rack")
    db.commit("ALTER TABLE tenant RENAME COLUMN id TO code")
    with pytest.raises(ConfigError, match="keys have changed at or below tenant"):
        db.check(source_of(db, "rack"))


@on_mariadb
@pytest.mark.parametrize(
    "migration",
    [
        "DROP TABLE rack",
        "RENAME TABLE site TO place",
        "ALTER TABLE site RENAME COLUMN tenant TO owner",
        "ALTER TABLE rack RENAME COLUMN id TO number",
        "ALTER TABLE rack RENAME INDEX site TO by_site",
    ],
)
def test_no_migration_below_a_table_fails_its_writers(db, migration):
    db.commit(*CHAIN)
    store_of(db, "rack")
    writer = db.begin("DELETE FROM tenant WHERE id = 2")
    writer.commit()
    before = db.count("notes")
    db.commit(migration)
    assert writer.exec_driver_sql("DELETE FROM tenant").rowcount == 1
    writer.commit()
    assert db.count("notes") > before


@on_mariadb
def test_uninstall_removes_the_triggers_of_tables_that_the_source_does_not_name(db):
    db.commit(*CHAIN)
    store_of(db, "rack")
    sql.uninstall(db.engine, source_of(db, "rack"))
    assert db.commit("SHOW TRIGGERS") == []


@on("mysqldb")
@pytest.mark.parametrize("isolation", ["REPEATABLE READ", "READ COMMITTED"])
def test_eight_writers_of_their_own_rows_meet_no_deadlock_beside_a_relay(
    db, memory_connect, isolation
):
    def write(writer):
        chance = random.Random(writer)
        for id in range(1000 * writer, 1000 * writer + 60):
            rows = [
                f"tenant VALUES ({id})",
                f"site VALUES ({id}, {id})",
                f"rack VALUES ({id}, {id})",
            ]
            transactions = [[f"INSERT INTO {each}" for each in rows]]
            if chance.random() < 0.7:
                transactions.append([f"DELETE FROM tenant WHERE id = {id}"])
            for statements in transactions:
                with engine.begin() as connection:
                    for statement in statements:
                        connection.exec_driver_sql(statement)

    db.commit(*CHAIN)
    engine = db.new_engine(isolation_level=isolation, pool_size=8)
    source = source_of(db, "rack")
    sql.install(db.engine, source)
    sql.publish(memory_connect(), db.engine, source, interval=0.01)
    watch = memory_connect().watch("rack", everything=True, audit=None)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(1, 9)))
    left = {str(id) for (id,) in db.commit("SELECT id FROM rack")}
    wait_until(lambda: watch.snapshot().keys() == left)


@on_mariadb
def test_an_open_transaction_and_a_relay_never_wait_for_each_other(db):
    db.commit(*CHAIN)
    store = store_of(db, "rack", "site")
    db.commit("UPDATE rack SET site = 3 - site")
    slow = db.begin("UPDATE rack SET site = 3 - site", "INSERT INTO rack VALUES (0, 1)")
    assert sorted(relayed(store)) == ["1", "2", "3"]
    slow.commit()
    assert sorted(relayed(store)) == ["0", "1", "2", "3"]
