"""Right or refused: quiet writes, new definitions, lateness, and changes that fire no trigger."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from pyamqprpc import ConfigError, sql
from pyamqprpc._cli import main
from pyamqprpc.sql import _database, _inspector, _progress
from pyamqprpc.sql._inspector import Inspection
from tests.kit import wait_until

from .kit import (
    add,
    asks_for_resync,
    data_of,
    installed,
    not_on_mariadb,
    on,
    on_postgresql,
    reflected,
    relayed,
    relayed_data,
)
from .models import A, Group, Port, groups, groups_loaded_by, load_groups, ports

# Quiet writes


def test_an_update_of_no_published_column_leaves_no_note(db):
    source = sql.Source("ports", Port.id, columns=[], labels=[Port.host])
    store = db.install(source).store(source)
    db.commit(add(Group, id=1), add(Port, id=A, host="a"))
    relayed(store)
    db.commit("UPDATE ports SET group_id = 1, host = host")
    assert db.count("notes") == 0
    db.commit("UPDATE ports SET host = 'A'")
    assert list(relayed(store)) == [str(A)]


def test_with_load_only_an_update_that_changes_nothing_is_quiet_also_in_a_later_column(db):
    store = db.install().store(groups)
    db.commit(add(Group, id=1))
    relayed(store)
    db.commit("UPDATE groups SET name = name")
    assert db.count("notes") == 0
    db.commit("ALTER TABLE groups ADD COLUMN later integer", "UPDATE groups SET later = 1")
    assert list(relayed(store)) == ["1"]


@pytest.mark.parametrize(
    ("db", "type", "before", "after"),
    [
        ("psycopg", "numeric", "1.0", "1.00"),
        ("psycopg", "json", "'{}'", "'[]'"),
        ("psycopg", "float8", "0", "'-0'"),
        ("sqlite", "text COLLATE NOCASE", "'a'", "'A'"),
        ("sqlite", "", "1", "1.0"),
        ("pymysql", "varchar(9)", "'a'", "'A'"),
        ("pymysql", "varchar(9)", "'a'", "'a '"),
        ("pymysql", "float", "1.0000001", "1.0000002"),
        ("pymysql", "json", "'{}'", "'[]'"),
    ],
    indirect=["db"],
)
def test_a_change_that_equality_would_miss_is_noted(db, type, before, after):
    store = installed(db, reflected(db, f"CREATE TABLE things (id int PRIMARY KEY, value {type})"))
    db.commit(f"INSERT INTO things VALUES (1, {before})")
    relayed(store)
    db.commit(f"UPDATE things SET value = {before}")
    assert relayed(store) == {}
    db.commit(f"UPDATE things SET value = {after}")
    assert list(relayed(store)) == ["1"]


def test_triggers_for_no_columns_serve_any_and_those_for_others_are_refused(db):
    db.install(sql.Source("ports", Port.id)).check(ports)
    sql.install(db.engine, sql.Source("ports", Port.id, columns=[Port.host]))
    with pytest.raises(ConfigError, match="installed for other columns"):
        db.check(ports)


# New definitions


@on("sqlite")
def test_caches_follow_a_new_definition_and_return_to_the_old_if_it_goes(
    db, fleet, amqp_connect, quick_checks, monkeypatch
):
    db.commit(add(Group, id=1))
    fleet.relay(groups)
    watch = fleet.watch("groups", 1)
    old_data = data_of(watch)
    newer = sql.Source("groups", Group.id, load=lambda _, ids: dict.fromkeys(ids, 2), version="2")
    with fleet.relay(newer, bus=amqp_connect()):
        wait_until(lambda: watch.synced and data_of(watch) == {"1": 2})
    monkeypatch.setattr(_inspector, "TAKE_OVER_AFTER", 1)
    wait_until(lambda: watch.synced and data_of(watch) == old_data)


@not_on_mariadb
def test_only_another_definition_asks_for_a_resync(db):
    def renews(**options):
        [(before,)] = db.commit(f"SELECT shift FROM {db.ours}sources")
        db.store(sql.Source("ports", Port.id, **options))
        return db.commit(f"SELECT shift FROM {db.ours}sources") != [(before,)]

    db.install(sql.Source("ports", Port.id))
    usual = {"columns": [Port.host, Port.id], "where": Port.host.in_(["a", "b"])}
    assert renews(**usual)
    assert not renews(columns=[Port.id, Port.host], where=Port.host.in_(["b", "a"]))
    for change in [
        {"columns": [Port.host.label("place"), Port.id]},
        {"where": Port.host.in_(["a"])},
        {"labels": [Port.host]},
        {"version": "2"},
    ]:
        assert renews(**usual | change)
        assert renews(**usual)


# A change that has to wait


def test_watches_are_not_synced_while_a_load_hangs(db, fleet, monkeypatch, quick_checks):
    def load(connection, ids):
        if 2 in ids:
            released.wait(30)
        return load_groups(connection, ids)

    released = threading.Event()
    fleet.relay(groups_loaded_by(load))
    watch = fleet.watch("groups", 1)
    db.commit(add(Group, id=2))
    with monkeypatch.context() as patch:
        patch.setattr(_progress, "BLIND_AFTER", 0.3)
        wait_until(lambda: not watch.wait_synced(0.3))
    released.set()
    assert watch.wait_synced()


@on_postgresql
def test_a_relay_has_a_bounded_number_of_connections_however_many_sources(db, memory_connect):
    def load(connection, ids):
        loading.append(ids)
        released.wait(30)
        return dict.fromkeys(ids)

    loading = []
    released = threading.Event()
    sources = [sql.Source(f"view{number}", Group.id, load=load) for number in range(6)]
    engine = db.install(*sources).new_engine(connect_args={"application_name": "relay"})
    sql.publish(memory_connect(), engine, *sources)
    db.commit(add(Group, id=1))
    agent = memory_connect()
    for source in sources * 2:
        agent.watch(source.type).subscribe(1)
    wait_until(lambda: len(loading) >= 6)
    [(count,)] = db.commit("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'relay'")
    released.set()
    assert count <= sum(_database.CONNECTIONS.values()) == 8


@on_postgresql
def test_polls_begin_behind_the_deleted_notes_that_a_backup_keeps(db):
    def poll(horizon):
        with store.database.connect("polling") as connection:
            return store.database.backend.poll(connection, {"groups": horizon})["groups"]

    store = db.install().store(groups)
    db.begin("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "SELECT 1")
    db.commit(add(Group, id=1))
    [(deleted,)] = db.commit("SELECT xid FROM pyamqprpc.notes")
    relayed(store)
    slow = db.begin(add(Group, id=2))
    db.commit("SELECT txid_current()")
    idle = poll(0)
    assert not idle.has_notes and idle.horizon > deleted
    slow.commit()
    assert poll(idle.horizon).has_notes
    assert [each.id for each in store.read_batch(horizon=idle.horizon).updated] == ["2"]


# What fires no trigger

PARTITIONED = [
    "CREATE TYPE mood AS ENUM ('fine')",
    "CREATE TABLE things (id int PRIMARY KEY, size int, mood mood) PARTITION BY RANGE (id)",
    "CREATE TABLE low PARTITION OF things FOR VALUES FROM (0) TO (9)",
    "CREATE TABLE high (LIKE things, other int)",
    "INSERT INTO things VALUES (1, 1, 'fine')",
]


@on_postgresql
@pytest.mark.parametrize(
    "change",
    [
        "TRUNCATE low",
        "DROP TABLE low",
        "ALTER TABLE things DETACH PARTITION low",
        "ALTER TABLE things ATTACH PARTITION high FOR VALUES FROM (9) TO (99)",
        "ALTER TABLE things ALTER size TYPE int USING size + 1",
        "ALTER TABLE things DROP size, ADD size int DEFAULT 2",
        "ALTER TYPE mood RENAME VALUE 'fine' TO 'well'",
    ],
)
def test_a_change_that_fires_no_trigger_causes_a_resync(db, change):
    store = installed(db, reflected(db, *PARTITIONED))
    inspection = _inspector.Inspection(store)
    db.commit("ANALYZE things", "CREATE INDEX ON things (size)", "ALTER TABLE things ADD other int")
    inspection.run()
    assert not asks_for_resync(store)
    db.commit(change)
    inspection.run()
    assert asks_for_resync(store)


@on_postgresql
def test_a_write_as_a_replica_is_noted(db):
    store = db.install().store(groups)
    db.commit("SET LOCAL session_replication_role = replica", add(Group, id=1))
    assert list(relayed(store)) == ["1"]


@on_postgresql
def test_a_restart_of_the_server_causes_a_resync(db, postgres):
    db.install().store(groups)
    postgres.stop()
    postgres.start()
    db.engine.dispose()
    assert db.store(groups).fetch([]) == []
    assert db.commit("SELECT shift FROM pyamqprpc.sources WHERE type = 'groups'") == [(2,)]


@on("sqlite")
def test_a_database_that_is_restored_under_a_relay_causes_a_resync(db, fleet, quick_checks):
    fleet.relay(groups)
    watch = fleet.watch("groups")
    with closing(sqlite3.connect(":memory:")) as backup:
        with closing(sqlite3.connect(db.engine.url.database)) as live:
            live.backup(backup)
            db.commit(add(Group, id=1))
            wait_until(lambda: watch.snapshot() and db.count("notes") == 0)
            backup.backup(live)
        wait_until(lambda: not watch.snapshot())


@on("sqlite")
@pytest.mark.parametrize(
    "write", ["REPLACE INTO things VALUES (3, 'a')", "UPDATE OR REPLACE things SET name = 'a'"]
)
def test_a_row_that_replace_evicts_is_noted(db, write):
    source = reflected(db, "CREATE TABLE things (id integer PRIMARY KEY, name text UNIQUE)")
    store = installed(db, source)
    db.commit("INSERT INTO things VALUES (1, 'a'), (2, 'b')")
    relayed(store)
    db.commit(write)
    assert relayed_data(store)["1"] is None


@on("sqlite")
@pytest.mark.parametrize("is_added_later", [False, True])
@pytest.mark.parametrize(
    ("key", "write"),
    [
        ("(name COLLATE NOCASE)", "REPLACE INTO things VALUES (4, 'A', 0)"),
        ("(lower(name) DESC)", "REPLACE INTO things VALUES (4, 'A', 0)"),
        ("(trim([name], ',)') /* ( */, gone)", "REPLACE INTO things VALUES (4, 'a,', 0)"),
        ('(gone, lower("name"))', "UPDATE OR REPLACE things SET name = 'A' WHERE id = 2"),
        ("(name) WHERE NOT things.gone -- ,", "UPDATE OR REPLACE things SET gone = 0 WHERE id = 3"),
    ],
)
def test_replace_is_followed_in_any_unique_index(db, key, write, is_added_later):
    table = "CREATE TABLE things (id integer PRIMARY KEY, name text, gone integer)"
    source = reflected(db, table, "INSERT INTO things VALUES (1, 'a', 0), (2, 'b', 0)")
    if is_added_later:
        store = installed(db, source)
    db.commit(f'CREATE UNIQUE INDEX "odd (name" ON things {key}')
    if is_added_later:
        Inspection(store).run()
        assert asks_for_resync(store)
    else:
        db.commit(*sql.ddl(db.engine.dialect, source))
        store = db.store(source)
    db.commit("INSERT OR IGNORE INTO things VALUES (3, 'a', 1)")
    relayed(store)
    db.commit("UPDATE things SET name = name")
    assert not relayed(store)
    db.commit(write)
    assert relayed_data(store)["1"] is None
    Inspection(store).run()
    assert not asks_for_resync(store)


@on("sqlite")
@pytest.mark.parametrize(
    "write",
    [
        "REPLACE INTO things (rowid, id) VALUES (1, 'c')",
        "UPDATE OR REPLACE things SET rowid = 1 WHERE id = 'b'",
    ],
)
def test_replace_is_followed_in_the_hidden_rowid(db, write):
    table = "CREATE TABLE things (id text PRIMARY KEY)"
    store = installed(db, reflected(db, table, "INSERT INTO things VALUES ('a'), ('b')"))
    db.commit(write)
    assert relayed_data(store)["a"] is None


@on("sqlite")
@pytest.mark.parametrize("action", ["ignore", "FAIL, 'no'"])
def test_a_trigger_that_can_skip_ours_is_refused(db, action):
    source = reflected(db, "CREATE TABLE things (id text PRIMARY KEY) WITHOUT ROWID")
    installed(db, source)
    body = f"UPDATE ON THINGS BEGIN SELECT raise ( {action}); END"
    db.commit(f"CREATE TRIGGER early BEFORE {body}")
    db.check(source)
    db.commit(f"CREATE TRIGGER late AFTER {body}")
    with pytest.raises(ConfigError, match="the trigger late on things can keep a write"):
        db.check(source)


@on("sqlite")
def test_a_boolean_label_lists_every_row_that_reads_as_true(db):
    db.commit("CREATE TABLE things (id integer PRIMARY KEY, up boolean)")
    db.commit("INSERT INTO things VALUES (1, 1), (2, -1), (3, 'true'), (4, 0), (5, NULL)")
    things = sa.Table("things", sa.MetaData(), autoload_with=db.engine).c
    store = installed(db, sql.Source("things", things.id, columns=[things.up], labels=[things.up]))
    assert sorted(store.list_ids(up="true")) == ["1", "2", "3"]
    assert store.list_ids(up="false") == ["4"]


@on("psycopg")
def test_a_change_of_a_composite_type_within_a_column_causes_a_resync(db):
    db.commit("CREATE TYPE pair AS (a int, b int)", "CREATE DOMAIN pairs AS pair[]")
    db.commit("CREATE TABLE things (id int PRIMARY KEY, value pairs)")
    things = sa.Table(
        "things", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("value")
    )
    store = installed(db, sql.Source("things", things.c.id, columns=[things.c.value]))
    db.commit("ALTER TYPE pair DROP ATTRIBUTE b")
    Inspection(store).run()
    assert asks_for_resync(store)


@on("psycopg", "sqlite")
def test_a_relay_that_returns_puts_its_own_triggers_back(db, fleet, quick_checks, monkeypatch):
    wide = sql.Source("groups", Group.id, columns=[Group.id, Group.name])
    narrow = sql.Source("groups", Group.id, columns=[Group.id])
    db.commit(add(Group, id=1))
    sql.install(db.engine, wide)
    fleet.relay(wide)
    watch = fleet.watch("groups")
    sql.install(db.engine, narrow)
    with fleet.relay(narrow):
        wait_until(lambda: data_of(watch) == {"1": {"id": 1}})
        db.commit("UPDATE groups SET name = 'unnoted'")
    monkeypatch.setattr(_inspector, "TAKE_OVER_AFTER", 1)
    wait_until(lambda: data_of(watch) == {"1": {"id": 1, "name": "unnoted"}} and watch.synced)
    db.check(wide)


@on("psycopg", "sqlite")
def test_a_dropped_table_of_ours_is_named_and_its_cure_works(db):
    db.install().commit(f"DROP TABLE {db.ours}notes")
    with pytest.raises(ConfigError, match=f"{db.ours}notes has been dropped; .* drop the other"):
        db.check(groups)
    db.commit(*(f"DROP TABLE {db.ours}{name}" for name in ("sources", "revisions", "version")))
    db.engine.dispose()  # SQLite's connection would go by the schema that it last read.
    store = installed(db, groups)
    db.commit(add(Group, id=1))
    assert list(relayed(store)) == ["1"]


@pytest.mark.filterwarnings("error::sqlalchemy.exc.SAWarning")
def test_a_session_that_load_leaves_open_causes_no_warning(db):
    def load(connection, ids):
        return {row.id: row.name for row in orm.Session(connection).scalars(sa.select(Group))}

    source = sql.Source("groups", Group.id, load=load)
    store = db.install(source).store(source)
    db.commit(add(Group, id=1))
    assert relayed_data(store) == {"1": ""}


def test_a_write_between_uninstall_and_install_reaches_the_caches(db, fleet, quick_checks):
    fleet.relay(groups)
    watch = fleet.watch("groups")
    with db.engine.begin() as migration:
        sql.uninstall(migration, groups)
        migration.execute(add(Group, id=1))
        sql.install(migration, groups)
    wait_until(watch.snapshot)


# Refusals


@on("sqlite")
@pytest.mark.parametrize("way", ["connection", "session", "text"])
def test_a_load_that_reads_through_another_connection_is_refused(db, memory_connect, way):
    def load(connection, ids):
        query = sa.text("SELECT host FROM ports") if way == "text" else sa.select(Port.host)
        with orm.Session(db.engine) if way == "session" else opened_earlier as other:
            return dict.fromkeys(ids, other.scalars(query).all())

    db.install().commit(add(Group, id=1))
    opened_earlier = db.begin()
    with pytest.raises(ConfigError, match="groups: load reads through another conn.*FROM ports"):
        sql.publish(memory_connect(), db.engine, groups_loaded_by(load))


@pytest.mark.parametrize("verb", ["commit", "close"])
def test_a_load_that_ends_the_snapshot_is_refused(db, memory_connect, verb):
    def load(connection, ids):
        getattr(connection, verb)()
        return dict.fromkeys(ids, "data")

    db.install().commit(add(Group, id=1))
    with pytest.raises(ConfigError, match=f"groups: load must not {verb}"):
        sql.publish(memory_connect(), db.engine, groups_loaded_by(load))


@on_postgresql
def test_a_load_may_write_elsewhere_and_other_threads_may_read_meanwhile(db):
    def load(connection, ids):
        db.commit(add(Port, id=A).returning(Port.id), "DELETE FROM ports")
        with ThreadPoolExecutor(1) as application:
            application.submit(db.commit, sa.select(Port)).result()
        with orm.Session(connection) as session:
            return {id: session.get(Group, id).name for id in ids}

    store = db.install().store(groups_loaded_by(load))
    db.commit(add(Group, id=1, name="web"))
    assert relayed_data(store) == {"1": "web"}


@pytest.mark.parametrize(
    ("db", "statements", "message"),
    [
        ("psycopg", ["CREATE VIEW things AS SELECT 1 AS id"], "things is a view"),
        (
            "sqlite",
            ["CREATE TABLE a (id int)", "CREATE VIEW things AS SELECT * FROM a"],
            "things is a view",
        ),
        (
            "psycopg",
            ["CREATE TABLE things (id int)", "CREATE TABLE heirs () INHERITS (things)"],
            "heirs inherits from things",
        ),
    ],
    indirect=["db"],
)
def test_a_table_whose_changes_fire_no_trigger_is_refused(db, statements, message):
    with pytest.raises(ConfigError, match=message):
        sql.install(db.engine, reflected(db, *statements))


@on_postgresql
def test_a_virtual_generated_column_is_refused(db):
    if int(db.commit("SHOW server_version_num")[0][0]) < 180000:
        pytest.skip("they came with PostgreSQL 18")
    source = reflected(db, "CREATE TABLE things (id int, twice int GENERATED ALWAYS AS (2 * id))")
    with pytest.raises(ConfigError, match="things.twice is a virtual generated column"):
        sql.install(db.engine, source)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql+pg8000://", "the driver pg8000 is not known to work: use psycopg or psycopg2"),
        ("postgresql+psycopg_async://", "has an async driver"),
    ],
)
def test_a_driver_that_is_not_known_to_work_is_refused(url, message):
    with pytest.raises(ConfigError, match=message):
        sql.ddl(sa.make_url(url).get_dialect()(), ports)


@pytest.fixture
def as_reader(db):
    """An engine for a role that has the rights which the manual lists."""
    db.install().commit(
        "DO $$ BEGIN CREATE ROLE reader; EXCEPTION WHEN duplicate_object THEN END $$",
        "GRANT USAGE ON SCHEMA public, pyamqprpc TO reader",
        "GRANT SELECT ON groups, rules TO reader",
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA pyamqprpc TO reader",
    )
    return db.new_engine(connect_args={"options": "-c role=reader"})


@on_postgresql
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("ALTER TABLE rules ENABLE ROW LEVEL SECURITY", "row security may hide rows"),
        ("REVOKE SELECT ON groups FROM reader", 'no right to read all of "groups"; GRANT SELECT'),
        ("REVOKE DELETE ON pyamqprpc.notes FROM reader", "lacks rights on the tables of the sch"),
        ("REVOKE USAGE ON SCHEMA pyamqprpc FROM reader", "permission denied for schema pyamqprpc"),
    ],
)
def test_a_fault_of_rights_is_refused_at_the_start_and_later_unsyncs_watches_with_no_delete(
    db, fleet, as_reader, quick_checks, change, message
):
    db.commit(add(Group, id=1))
    fleet.relay(groups, engine=as_reader)
    watch = fleet.watch("groups")
    db.commit(change, "UPDATE groups SET name = 'new'")
    wait_until(lambda: not watch.synced)
    assert list(watch.snapshot()) == ["1"]
    with pytest.raises(ConfigError, match=message):
        db.check(groups, as_reader)


@on_postgresql
def test_a_relay_that_is_blind_is_no_successor_for_one_that_closes(
    db, fleet, amqp_connect, as_reader, quick_checks
):
    fleet.relay(groups, engine=as_reader)
    healthy = fleet.relay(groups, bus=amqp_connect())
    watch = fleet.watch("groups")
    db.commit("REVOKE SELECT ON groups FROM reader")
    wait_until(lambda: fleet.resyncs() == 1 and watch.synced)
    healthy.close()
    wait_until(lambda: not watch.synced)
    db.commit("GRANT SELECT ON groups TO reader", add(Group, id=1))
    wait_until(lambda: watch.synced and watch.snapshot())


@on_postgresql
def test_a_read_only_connection_is_refused(db):
    engine = db.new_engine(connect_args={"options": "-c default_transaction_read_only=on"})
    with pytest.raises(ConfigError, match="the connection is read-only"):
        db.install().check(groups, engine)


@on("psycopg", "psycopg2")
@pytest.mark.parametrize("event", ["checkout", "engine_connect", "begin"])
def test_a_relay_reads_the_schema_that_the_applications_listeners_choose(db, event):
    source = reflected(db, "CREATE TABLE things (id int PRIMARY KEY)")
    db.commit("CREATE SCHEMA tenant", "CREATE TABLE tenant.things AS SELECT 7 AS id")
    engine = db.new_engine()

    @sa.event.listens_for(engine, event)
    def choose_tenant(connection, *others):
        cursor = getattr(connection, "connection", connection).cursor()
        cursor.execute("SET LOCAL search_path = tenant")

    sql.install(engine, source)
    assert db.store(source, engine).list_ids() == ["7"]
    with pytest.raises(ConfigError, match="its triggers are missing"):
        db.check(source)


def test_doctor_reports_what_publish_would_refuse(db, capfd):
    def doctor(*options):
        status = main(["doctor", "--database", db.url, *options])
        return status, capfd.readouterr().out

    status, output = doctor()
    assert status == 2 and "no source is installed" in output
    db.install()
    for options in ([], ["--sources", "tests.sql.models:sources"]):
        status, output = doctor(*options)
        assert (status, output.count('"ok"')) == (0, 3)
    db.commit("DROP TABLE rules")
    for options in ([], ["--sources", "tests.sql.models:sources"]):
        status, output = doctor(*options)
        assert status == 2 and "there is no table rules" in output
