"""MariaDB keeps a broken copy of a table if a statement is killed while it parses the triggers."""

import contextlib
import random

import pytest
import sqlalchemy as sa

from pyamqprpc import sql
from pyamqprpc._cli import main
from pyamqprpc.sql import _inspector
from pyamqprpc.sql._inspector import Inspection
from tests.kit import wait_until

from .kit import add, asks_for_resync, data_of, group, on_mariadb, relayed
from .models import Base, Group, Rule, groups

pytestmark = on_mariadb

OWN_TRIGGER = "CREATE TRIGGER own AFTER DELETE ON `groups` FOR EACH ROW SET @deleted = OLD.id"
MAX_TRIES = 10_000


def error_of_writing(db, table):
    row = {"groups": add(Group, id=2), "rules": add(Rule, port=80, group_id=1)}[table]
    try:
        with db.engine.connect() as connection:
            connection.execute(row)
    except sa.exc.ProgrammingError as error:
        return str(error.orig)
    return ""


def break_copy(db, mariadb, table, trigger):
    """Kill reads at random moments, until one dies in a trigger whose name ends so."""
    if mariadb.is_mysql:
        pytest.skip("only MariaDB has this fault")
    chance = random.Random(1)
    has_fault = False
    for tries in range(MAX_TRIES):
        mariadb.execute("FLUSH TABLES")
        limit = chance.uniform(0.00001, 0.0005)
        with contextlib.suppress(sa.exc.DBAPIError):
            db.commit(f"SET STATEMENT max_statement_time = {limit:f} FOR SELECT * FROM {table}")
        error = error_of_writing(db, table)
        if f"{trigger}' has an error in its body" in error:
            return
        has_fault = has_fault or bool(error)
        if not has_fault and tries > MAX_TRIES / 10:
            pytest.skip("this release of MariaDB does not show the fault")
    pytest.fail(f"no read died in the trigger {trigger}")


def triggers(db):
    return {row[0] for row in db.commit("SHOW TRIGGERS")}


@pytest.fixture
def store(db):
    Base.metadata.create_all(db.engine)
    db.commit(add(Group, id=1))
    return db.install(groups).store(groups)


@pytest.mark.parametrize(
    ("table", "trigger"), [("rules", "_insert"), ("rules", "_delete"), ("groups", "_d")]
)
def test_a_relay_mends_a_broken_copy_with_no_resync(db, mariadb, store, caplog, table, trigger):
    inspection = Inspection(store)
    inspection.run()
    assert asks_for_resync(store)
    break_copy(db, mariadb, table, trigger)
    inspection.mend_tables()
    assert error_of_writing(db, table) == ""
    assert f"broke the triggers of {table} in MariaDB's cache" in caplog.text
    inspection.run()
    assert not asks_for_resync(store)


@pytest.mark.parametrize("table", ["groups", "rules"])
def test_a_relay_starts_on_a_broken_copy_and_mends_it_before_its_next_check(
    db, mariadb, store, memory_bus, monkeypatch, table
):
    monkeypatch.setattr(_inspector, "CHECK_EVERY", 3600)
    break_copy(db, mariadb, table, "_insert")
    sql.publish(memory_bus, db.engine, groups)
    wait_until(lambda: error_of_writing(db, table) == "")
    watch = memory_bus.watch("groups", everything=True, audit=None)
    wait_until(lambda: data_of(watch) == {"1": group()})


@pytest.mark.parametrize("options", [[], ["--sources", "tests.sql.models:groups"]])
def test_doctor_finds_a_broken_copy_and_names_the_cure(db, mariadb, store, capfd, options):
    doctor = ["doctor", "--database", db.url, *options]
    break_copy(db, mariadb, "rules", "_delete")
    assert main(doctor) != 0
    assert "run FLUSH TABLES on that server" in capfd.readouterr().out
    mariadb.execute("FLUSH TABLES")
    assert main(doctor) == 0


def test_a_table_in_use_is_left_until_the_next_check(db, mariadb, store, caplog):
    inspection = Inspection(store)
    inspection.run()
    break_copy(db, mariadb, "rules", "_insert")
    reader = db.begin(sa.select(Rule))
    inspection.mend_tables()
    inspection.mend_tables()
    assert caplog.text.count("the table stays in use") == 1
    reader.rollback()
    inspection.run()
    inspection.mend_tables()
    assert error_of_writing(db, "rules") == ""


def test_a_probe_that_fails_stops_neither_the_relay_nor_the_other_probes(db, mariadb, store):
    inspection = Inspection(store)
    inspection.run()
    on_groups = [row[0] for row in db.commit("SHOW TRIGGERS LIKE 'groups'")]
    db.commit(*(f"DROP TRIGGER {name}" for name in on_groups))
    break_copy(db, mariadb, "rules", "_insert")
    inspection.mend_tables()
    inspection.mend_tables()
    assert error_of_writing(db, "rules") == ""


def test_no_table_is_copied_although_the_servers_default_is_to(db, mariadb, store):
    if mariadb.is_mysql:
        pytest.skip("only MariaDB has this setting")
    migration = db.begin("SET alter_algorithm = COPY")
    table_ids = (
        "SELECT table_id FROM information_schema.innodb_sys_tables WHERE name = 'app/groups'"
    )
    before = mariadb.execute(table_ids)
    sql.uninstall(migration, groups)
    assert before
    assert mariadb.execute(table_ids) == before


def test_a_relay_that_may_not_alter_the_table_names_the_cure(db, mariadb, store, caplog):
    mariadb.add_user("relay", "SELECT, INSERT, UPDATE, DELETE, TRIGGER, EXECUTE")
    relay = sa.create_engine(mariadb.url(user="relay"), poolclass=sa.NullPool)
    inspection = Inspection(db.transactions(groups, relay))
    break_copy(db, mariadb, "rules", "_delete")
    inspection.run()
    inspection.mend_tables()
    assert "run FLUSH TABLES" in caplog.text
    assert "ALTER command denied" in caplog.text
    mariadb.execute("FLUSH TABLES")
    assert error_of_writing(db, "rules") == ""


def test_an_uninstall_from_a_broken_copy_keeps_the_applications_trigger(db, mariadb, store):
    db.commit(OWN_TRIGGER)
    break_copy(db, mariadb, "groups", "_d")
    sql.uninstall(db.engine, groups)
    assert triggers(db) == {"own"}


def test_an_install_on_a_broken_copy_keeps_the_other_sources_triggers(db, mariadb, store):
    names = sql.Source("names", Group.id, columns=[Group.name])
    before = triggers(db)
    break_copy(db, mariadb, "groups", "_update")
    sql.install(db.engine, names)
    assert triggers(db) > before
    store = db.store(names)
    db.commit(add(Group, id=3))
    assert list(relayed(store)) == ["3"]


def test_triggers_without_their_end_markers_work_and_an_install_adds_those(db, mariadb, store):
    if mariadb.is_mysql:
        pytest.skip("only MariaDB has them")
    before = triggers(db)
    markers = [name for name in before if name.endswith("_z")]
    assert markers
    db.commit(*(f"DROP TRIGGER {name}" for name in markers))
    db.check(groups)
    sql.install(db.engine, groups)
    assert triggers(db) == before
