"""Tables that are made anew or swapped between two of a relay's checks."""

import re
import subprocess

import pytest
import sqlalchemy as sa

from pyamqprpc import ConfigError, Unavailable, sql
from pyamqprpc.sql._inspector import Inspection
from pyamqprpc.sql._rows import Rows
from tests.kit import wait_until

from .kit import (
    add,
    asks_for_resync,
    data_of,
    empty_our_tables,
    group,
    installed,
    on,
    on_mariadb,
    on_postgresql,
    reflected,
    relayed,
    relayed_data,
)
from .models import Group, Rule, groups, groups_loaded_by

COLUMNS = "(id integer PRIMARY KEY, size integer)"

# A restore fills a table before it adds the triggers, and so do tools that alter a copy.
REPLACEMENTS = {
    "made anew": ["DROP TABLE things", f"CREATE TABLE things {COLUMNS}"],
    "swapped": ["ALTER TABLE things RENAME TO former", "ALTER TABLE spare RENAME TO things"],
}


@pytest.fixture
def things(db):
    tables = [f"CREATE TABLE {name} {COLUMNS}" for name in ("things", "spare")]
    return reflected(db, *tables, "INSERT INTO things VALUES (1, 1)")


def refused():
    return pytest.raises(ConfigError, match="triggers are missing")


@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_a_row_is_not_absent_for_being_absent_from_a_table_with_no_triggers(
    db, things, replacement
):
    store = installed(db, things)
    db.commit("UPDATE things SET size = 2")
    db.commit(*REPLACEMENTS[replacement])
    for read in (store.list_ids, lambda: store.fetch(["1"]), store.read_batch):
        with refused():
            read()
    db.commit("INSERT INTO things VALUES (1, 3)")
    sql.install(db.engine, things)
    assert store.list_ids() == ["1"]
    assert relayed_data(store) == {"1": {"id": 1, "size": 3}}


def test_a_joined_table_with_no_triggers_empties_no_resource(db):
    store = db.install().store(groups)
    db.commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    db.commit("DROP TABLE rules")
    Rule.__table__.create(db.engine)
    for read in (lambda: store.fetch(["1"]), store.read_batch):
        with refused():
            read()


def test_a_copy_of_the_schema_alone_is_refused_until_it_is_installed(db, things, memory_connect):
    sql.install(db.engine, things)
    empty_our_tables(db)
    with refused():
        sql.publish(memory_connect(), db.engine, things)
    store = installed(db, things)
    db.commit("UPDATE things SET size = 2")
    assert relayed_data(store) == {"1": {"id": 1, "size": 2}}


def test_a_copy_of_the_schema_alone_can_be_uninstalled(db, things):
    sql.install(db.engine, things)
    empty_our_tables(db)
    sql.uninstall(db.engine, things)
    db.commit("UPDATE things SET size = 2")
    with pytest.raises(sa.exc.DBAPIError):
        db.count("notes")


def before_the_next_listing(monkeypatch, action):
    """Run it between the start of the snapshot and its first read of the source's table."""

    def list_ids(*args):
        monkeypatch.setattr(Rows, "list_ids", usual)
        action()
        return usual(*args)

    usual = Rows.list_ids
    monkeypatch.setattr(Rows, "list_ids", list_ids)


@on_mariadb
def test_a_table_that_is_swapped_in_after_a_snapshot_began_is_not_believed(db, things, monkeypatch):
    store = installed(db, things)
    before_the_next_listing(monkeypatch, lambda: db.commit(*REPLACEMENTS["swapped"]))
    with refused():
        store.list_ids()


@on_mariadb
def test_a_snapshot_from_before_a_table_got_its_rows_and_triggers_is_read_again(
    db, things, monkeypatch
):
    def end_the_restore():
        db.commit("INSERT INTO things VALUES (1, 1)")
        sql.install(db.engine, things)

    store = installed(db, things)
    db.commit(*REPLACEMENTS["made anew"])
    before_the_next_listing(monkeypatch, end_the_restore)
    assert store.list_ids() == ["1"]


@on("sqlite")
def test_a_table_that_is_made_anew_with_the_same_triggers_causes_a_resync(db, things):
    store = installed(db, things)
    schema = db.commit("SELECT sql FROM sqlite_master WHERE tbl_name = 'things'")
    db.commit("DROP TABLE things", *(statement for (statement,) in schema))
    Inspection(store).run()
    assert asks_for_resync(store)


@pytest.mark.parametrize(
    ("db", "statement"),
    [("sqlite", "CREATE TABLE scratch (a)"), ("psycopg", "SET LOCAL search_path = pg_catalog")],
    indirect=["db"],
)
def test_a_load_that_makes_the_tables_seem_replaced_is_not_run_for_ever(db, statement):
    def load(connection, ids):
        connection.exec_driver_sql(statement)
        return dict.fromkeys(ids, "data")

    store = db.install().store(groups_loaded_by(load))
    db.commit(add(Group, id=1))
    for read in (lambda: store.fetch(["1"]), store.read_batch):
        with pytest.raises(Unavailable, match="replaced during each read"):
            read()


@on("sqlite")
def test_a_watch_that_asks_during_a_restore_is_not_synced_and_sees_no_removal(db, fleet):
    db.commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    fleet.relay(groups)
    watch = fleet.watch("groups", 1)
    db.commit("DROP TABLE rules", "DROP TABLE groups")
    Group.metadata.create_all(db.engine)
    watch.subscribe(2)
    watch.resync()
    assert not watch.wait_synced(0.3)
    assert data_of(watch) == {"1": group(80)}
    db.commit(add(Group, id=1))
    sql.install(db.engine, groups)
    wait_until(lambda: watch.synced and data_of(watch) == {"1": group()})


@on_postgresql
def test_a_relay_neither_misleads_nor_fails_a_restore_at_any_of_its_statements(db, postgres):
    """The dump has notes that wait, and at each pause the relay does all that it would."""

    def work():
        for step in (list_and_fetch, relay_notes, inspection.run):
            try:
                step()
            except (ConfigError, Unavailable, sa.exc.DBAPIError):
                refusals.append(step)

    def list_and_fetch():
        assert store.list_ids() == ["1"]
        assert [each.data for each in store.fetch(["1"])] == [group(80)]

    def relay_notes():
        assert relayed_data(store) in ({}, {"1": group(80)})

    store = db.install(groups).store(groups)
    inspection = Inspection(store)
    db.commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    relayed(store)
    db.commit("INSERT INTO pyamqprpc.notes (type, id) VALUES ('groups', '1')")
    command = [postgres.programs / "pg_dump", "--clean", "--inserts", postgres.url(driver=None)]
    dump = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    refusals = []
    restorer = db.enter_context(db.new_engine(isolation_level="AUTOCOMMIT").connect())
    for statement in statements_of(dump):
        restorer.exec_driver_sql(statement)
        work()
    assert list_and_fetch in refusals
    list_and_fetch()


def statements_of(dump):
    """A statement ends with its line, unless that is within a function's quoted body."""
    statement = ""
    for line in dump.splitlines(keepends=True):
        if not line.startswith(("--", "\\")):
            statement += line
        if statement.endswith(";\n") and len(re.findall(r"\$\w*\$", statement)) % 2 == 0:
            yield statement
            statement = ""


@on_postgresql
def test_a_relay_makes_no_triggers_that_the_restore_of_an_older_definition_is_about_to(db, things):
    older = sql.Source("things", things.definition.tree.root.columns[0], columns=[])
    newer = installed(db, things)
    Inspection(installed(db, older)).bid_farewell()
    db.commit(*REPLACEMENTS["made anew"])
    with refused():
        Inspection(newer).run()
    assert not db.commit("SELECT 1 FROM pg_trigger WHERE starts_with(tgname, 'pyamqprpc')")
