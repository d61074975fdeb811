"""What is particular to MariaDB and MySQL: truncations, types, installing, and refusals."""

import contextlib
import datetime as dt
import hashlib
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from pyamqprpc import ConfigError, sql
from pyamqprpc._cli import main
from pyamqprpc.sql import _mysql
from pyamqprpc.sql._backend import VERSION
from pyamqprpc.sql._database import Database
from pyamqprpc.sql._inspector import Inspection
from pyamqprpc.sql._mysql import steps
from pyamqprpc.sql._mysql.cascades import ForeignKey
from pyamqprpc.sql._mysql.triggers import CascadeWriter
from pyamqprpc.sql._taps import Tap
from pyamqprpc.testing._ports import LOOPBACK, reserve_port
from tests.kit import wait_until
from tests.kit.mariadb import MariaDB
from tests.manual import example

from .kit import (
    MYSQL_DRIVERS,
    Db,
    add,
    asks_for_resync,
    data_of,
    group,
    installed,
    on,
    on_mariadb,
    reflected,
    relayed,
    relayed_data,
)
from .models import A, Base, Group, Port, Rule, groups, ports

on_both_drivers = on(*MYSQL_DRIVERS)


def sources_of_tables(**rules):
    """Like those of the models, but the keys to `groups` have these rules."""
    tables = sa.MetaData()
    group = Group.__table__.to_metadata(tables).c
    rule, port = (model.__table__.to_metadata(tables).c for model in (Rule, Port))
    for key in [*rule.group_id.foreign_keys, *port.group_id.foreign_keys]:
        key.constraint.ondelete = rules.get("ondelete")
        key.constraint.onupdate = rules.get("onupdate")
    return [
        sql.Source("ports", port.id, columns=list(port), labels=[port.host, port.group_id]),
        sql.Source("groups", group.id, parts=[rule.group_id]),
        sql.Source("hosts", port.id, columns=[port.host]),
    ]


@pytest.mark.parametrize(
    ("rules", "refused"),
    [
        ({"ondelete": "RESTRICT"}, []),
        ({"ondelete": "cascade"}, ["ports", "groups", "hosts"]),
        ({"ondelete": "SET NULL"}, ["ports", "groups"]),
        ({"onupdate": "CASCADE"}, ["ports", "groups"]),
    ],
)
def test_ddl_refuses_a_cascade_that_the_metadata_shows_if_it_changes_resources(rules, refused):
    message = r"s\.group_id has a cascading key to groups\.id.*call sql\.install"
    for source in sources_of_tables(**rules):
        is_refused = source.type in refused
        with pytest.raises(ConfigError, match=message) if is_refused else contextlib.nullcontext():
            assert sql.ddl(mysql.dialect(), source)


def test_the_statements_of_this_version_stay_as_they_are():
    """Databases hold them. A change needs a new VERSION, and statements that upgrade to it."""
    # These guard against broken copies of tables. Triggers work without them.
    guard = re.compile(r"ALTER TABLE|/\*M!|.* TRIGGER .*_z\b")
    statements = sql.ddl(mysql.dialect(), *sources_of_tables()[:2])
    text = repr([statement for statement in statements if not guard.match(statement)])
    assert (VERSION, hashlib.sha256(text.encode()).hexdigest()[:12]) == (2, "66ed36e82b69")


def test_the_triggers_for_cascades_stay_as_they_are_also_on_a_newer_server():
    """A relay refuses those of another essence, so a change would stop every upgraded relay."""

    def essences(isolation):
        writer = CascadeWriter(_mysql.MySQL(), "things", tap, isolation)
        return [(each.name, each.essence_digest) for each in writer.triggers(keys)]

    tap = Tap(None, "c", noted=("b", "id"), is_direct=True, compared=None)
    keys = [
        ForeignKey("b", ("a",), "to_a", None, "a", ("id",), True, "CASCADE", "CASCADE"),
        ForeignKey("c", ("b",), "to_b", None, "b", ("a",), False, "SET NULL", "CASCADE"),
    ]
    found = essences("@@tx_isolation")
    assert found == essences("@@transaction_isolation")
    assert (VERSION, hashlib.sha256(repr(found).encode()).hexdigest()[:12]) == (2, "8bf0074af8a1")


# What fires no trigger


@pytest.fixture
def resyncs(db):
    """Runs a relay's check of the groups, and says whether it had watchers resync."""
    store = db.install().store(groups)
    inspection = Inspection(store)

    def resyncs():
        inspection.run()
        return asks_for_resync(store)

    db.commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    resyncs()
    return resyncs


@on_both_drivers
@pytest.mark.parametrize(
    "refill", [[], [add(Rule, port=80, group_id=1)]], ids=["empty", "refilled"]
)
def test_a_truncation_causes_one_resync_and_a_delete_none(db, resyncs, refill):
    db.commit("DELETE FROM rules", add(Rule, port=22, group_id=1))
    assert not resyncs()
    db.commit("TRUNCATE rules", *refill)
    assert [resyncs(), resyncs()] == [True, False]


@on_mariadb
def test_a_truncation_behind_a_lock_causes_a_resync(db, resyncs):
    loader = db.begin("LOCK TABLES rules WRITE", "TRUNCATE rules")
    with contextlib.suppress(sa.exc.OperationalError):  # The lock may keep the relay out.
        resyncs()
    loader.exec_driver_sql("UNLOCK TABLES")
    assert [resyncs(), resyncs()] == [True, False]


@on_mariadb
def test_a_truncation_between_two_looks_that_both_meet_a_lock_is_an_alarm(db):
    store = db.install().store(groups)
    loader = db.begin("LOCK TABLES rules WRITE")
    before = store.database.look(store.taps)
    for statement in ("UNLOCK TABLES", "TRUNCATE rules", "LOCK TABLES rules WRITE"):
        loader.exec_driver_sql(statement)
    assert store.database.look(store.taps).alarms != before.alarms


@on_both_drivers
def test_a_snapshot_that_was_rolled_back_hides_no_truncation(db):
    """The server rolls back the victim of a deadlock, and leaves its connection open."""
    connections = []
    engine = db.install().new_engine()
    sa.event.listen(engine, "connect", lambda connection, _: connections.append(connection))
    store = db.store(groups, engine)
    inspection = Inspection(store)
    inspection.run()
    asks_for_resync(store)
    db.commit("TRUNCATE rules")
    for connection in connections:
        connection.rollback()
    inspection.run()
    assert asks_for_resync(store)


@on_mariadb
def test_relays_to_which_the_catalog_gives_other_times_come_to_rest(db, resyncs):
    """It does on two nodes of a cluster, and here in two time zones."""
    engine = db.new_engine(connect_args={"init_command": "SET time_zone = '+05:00'"})
    other = Inspection(db.transactions(groups, engine))
    other.run()
    resyncs()
    other.run()
    assert not resyncs()


@on_mariadb
def test_a_locked_table_causes_no_resync_of_another_source(db):
    source = reflected(db.install(), "CREATE TABLE things (id int PRIMARY KEY)")
    database = installed(db, source).database
    taps = db.store(groups).taps
    before = database.look(taps)
    db.begin("LOCK TABLES things WRITE")
    assert database.look(taps) == database.look(taps) == before


@on_mariadb
def test_a_truncation_reaches_the_caches(db, fleet, quick_checks):
    db.commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    fleet.relay(groups)
    watch = fleet.watch("groups", 1)
    db.commit("TRUNCATE rules")
    wait_until(lambda: data_of(watch) == {"1": group()})


@on_both_drivers
def test_a_relay_outlives_a_crash_and_sees_a_truncation_that_came_before_it_reconnected(
    db, fleet, mariadb, quick_checks
):
    db.commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    fleet.relay(groups)
    watch = fleet.watch("groups")
    mariadb.kill()
    mariadb.start()
    mariadb.execute("TRUNCATE app.rules", "INSERT INTO app.groups VALUES (2, '')")
    wait_until(lambda: watch.synced and data_of(watch) == {"1": group(), "2": group()})


# Writers that lock tables, and dumps


@on_both_drivers
@pytest.mark.parametrize("locks", ["{} WRITE", "`groups` WRITE, rules WRITE, ports WRITE"])
def test_writes_under_lock_tables_succeed_and_are_noted(db, mariadb, locks):
    store = db.install().store(groups)
    for table, write, data in [
        ("`groups`", "INSERT INTO `groups` VALUES (1, '')", group()),
        ("rules", "INSERT INTO rules (port, group_id) VALUES (80, 1)", group(80)),
        ("rules", "UPDATE rules SET port = 22", group(22)),
        ("rules", "DELETE FROM rules", group()),
        ("`groups`", "DELETE FROM `groups`", None),
    ]:
        # The server fails a write only if it reuses a table that a plain statement had opened.
        reads = [f"SELECT * FROM {name}" for name in ("pyamqprpc_notes", "rules", "ports")]
        lock = f"LOCK TABLES {locks.format(table)}"
        mariadb.execute("USE app", "FLUSH TABLES", *reads, lock, write, "UNLOCK TABLES")
        assert relayed_data(store) == {"1": data}


@on_mariadb
def test_a_restore_without_our_procedure_fails_no_writer_and_is_refused_until_an_install(db):
    store = db.install().store(groups)
    db.commit("DROP PROCEDURE pyamqprpc_note")
    db.commit(add(Group, id=1), add(Group, id=2), add(Rule, port=80, group_id=1))
    db.commit("DELETE FROM groups WHERE id = 1", "UPDATE groups SET name = 'new'")
    with pytest.raises(ConfigError, match="triggers are missing.*run sql.install"):
        db.check(groups)
    sql.install(db.engine, groups)
    db.check(groups)
    assert asks_for_resync(store)


@pytest.fixture
def restore(db, mariadb):
    """Dumps the database, empties it, and reads the dump back, with the server's own programs."""

    def run(program, *options, given=None):
        path = mariadb.program.parent.parent / "bin" / program
        login = ["--no-defaults", "--user=root", f"--socket={mariadb.settings['socket']}"]
        command = [path, *login, *options, "app"]
        return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout

    def restore(*options):
        if mariadb.is_mysql:
            dump = run("mysqldump", "--set-gtid-purged=OFF", *options)
        else:
            dump = run("mariadb-dump", *options)
        mariadb.clear()
        db.engine.dispose()
        run("mysql" if mariadb.is_mysql else "mariadb", given=dump)

    return restore


@on_mariadb
def test_a_dump_with_routines_is_followed_with_no_install(db, restore):
    db.install().commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    restore("--routines")
    db.check(ports)
    store = db.store(groups)
    assert relayed_data(store) == {"1": group(80)}
    db.commit("DELETE FROM groups")
    assert relayed_data(store) == {"1": None}


@on_mariadb
@pytest.mark.parametrize("options", [[], ["--routines"]], ids=["plain", "routines"])
def test_install_mends_a_restore_on_a_server_that_lacks_the_triggers_account(
    db, mariadb, restore, options
):
    Base.metadata.create_all(db.engine)
    mariadb.add_user("gone")
    sql.install(sa.create_engine(mariadb.url(user="gone"), poolclass=sa.NullPool), groups, ports)
    restore(*options)
    mariadb.execute("DROP USER gone")
    with pytest.raises(ConfigError, match="run sql.install"):
        db.check(groups)
    sql.install(db.engine, groups, ports)
    store = db.store(groups)
    db.commit(add(Group, id=1), add(Group, id=2), add(Port, id=A, group_id=2))
    db.commit("DELETE FROM groups WHERE id = 2")
    assert relayed_data(store) == {"1": group(), "2": None}


@pytest.fixture
def relays_engine(db, mariadb):
    """It is of a user who has only a relay's rights, and so cannot read the procedure's text."""
    mariadb.add_user("relay", "SELECT, INSERT, UPDATE, DELETE, TRIGGER, EXECUTE")
    return sa.create_engine(mariadb.url(user="relay"), poolclass=sa.NullPool)


@on_mariadb
@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("TRIGGER", "new_key <> ''", "new_key <> '31'"),
        ("TRIGGER", "AFTER INSERT", "BEFORE INSERT"),
        ("PROCEDURE", "(noted_type, noted_key,", "(noted_type, left(noted_key, 8),"),
    ],
)
def test_an_edited_trigger_or_procedure_is_refused_until_an_install(
    db, relays_engine, kind, old, new
):
    def make_anew(text):
        db.commit(f"DROP {kind} {name}", text)

    store = db.install(groups).store(groups)
    name = "pyamqprpc_note"
    if kind == "TRIGGER":
        name = db.commit("SHOW TRIGGERS WHERE event = 'INSERT'")[0][0]
    text = db.commit(f"SHOW CREATE {kind} {name}")[0][2]
    make_anew(text)  # as a restore does
    db.check(groups, relays_engine)
    make_anew(text.replace(old, new))
    with pytest.raises(ConfigError, match=f"{name} .*edited.*run sql.install"):
        db.check(groups, relays_engine)
    sql.install(db.engine, groups)
    db.check(groups, relays_engine)
    assert asks_for_resync(store)


@on_mariadb
def test_a_check_asks_the_catalog_nothing_twice(db, mariadb):
    inspection = Inspection(db.install().store(ports))
    inspection.run()
    db.callback(mariadb.execute, "SET GLOBAL general_log = OFF", "TRUNCATE mysql.general_log")
    mariadb.execute("SET GLOBAL log_output = 'TABLE', GLOBAL general_log = ON")
    inspection.run()
    asked = mariadb.execute(
        "SELECT argument FROM mysql.general_log "
        "WHERE user_host LIKE 'app%' AND argument LIKE '%information_schema%'"
    )
    assert 0 < len(asked) == len(set(asked))


@on_mariadb
def test_a_table_that_ddl_holds_is_not_called_missing(db, mariadb):
    if mariadb.is_mysql:
        pytest.skip("MySQL's catalog does not open the table")
    db.install()
    reader = db.begin("SELECT * FROM rules")
    # The rename takes `groups`, and then waits for `rules`.
    there_and_back = "`groups` TO a, a TO `groups`, rules TO b, b TO rules"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(db.commit, f"RENAME TABLE {there_and_back}")
        try:
            wait_until(lambda: "metadata lock" in str(db.commit("SHOW PROCESSLIST")))
            with pytest.raises(sa.exc.OperationalError, match="Lock wait timeout"):
                db.check(groups)
        finally:
            reader.rollback()


# Values


@on_both_drivers
@pytest.mark.parametrize("collation", ["utf8mb4_general_ci", "utf8mb3_bin", "latin1_swedish_ci"])
def test_ids_and_labels_are_exact_whatever_the_collation(db, collation):
    text = f"varchar(9) COLLATE {collation}"
    db.commit(f"CREATE TABLE things (id {text} PRIMARY KEY, host {text})")
    things = sa.Table("things", sa.MetaData(), autoload_with=db.engine)
    source = sql.Source("things", things.c.id, columns=[], labels=[things.c.host])
    store = installed(db, source)
    db.commit(add(things, id="é", host="h"))
    assert list(relayed(store)) == ["é"]
    db.commit(things.update().values(id="É ", host="H "))
    assert relayed_data(store) == {"é": None, "É ": {}}
    asked = ["é", "É", "É ", "E ", "🙂", "Ж"]
    assert [each.id for each in store.fetch(asked)] == ["É "]
    assert [store.list_ids(host=text) for text in ("h", "H", "🙂", "H ")] == [[], [], [], ["É "]]


@on_both_drivers
def test_each_type_of_column_arrives_and_is_compared(db):
    values = {
        "bigint unsigned": (2**64 - 1, 2**64 - 1),
        "bit(9)": (257, 257),
        "char(5)": ("ab", "ab"),
        "datetime(6)": (dt.datetime(2026, 1, 2, 3, 4, 5, 6), "2026-01-02T03:04:05.000006"),
        "decimal(30, 2)": (Decimal("1.10"), "1.10"),
        "enum('a', 'b')": ("b", "b"),
        "longblob": (b"\xff\0", "_wA="),
        "set('a', 'b')": ({"b", "a"}, ["a", "b"]),
        "text": ("🙂", "🙂"),
        "time": (dt.time(3, 4), "03:04:00"),
        "varbinary(4)": (b"\xfe", "_g=="),
        "year": (2026, 2026),
    }
    columns = ", ".join(f"c{number} {type}" for number, type in enumerate(values))
    source = reflected(db, f"CREATE TABLE things (id int PRIMARY KEY, {columns})")
    sql.install(db.engine, source)
    store = db.store(source, db.new_engine(connect_args={"charset": "latin1"}))
    things = source.definition.tree.root.table
    db.commit(things.insert().values([1, *(given for given, _ in values.values())]))
    assert list(relayed_data(store)["1"].values()) == [1, *(sent for _, sent in values.values())]
    db.commit("UPDATE things SET id = id")
    assert db.count("notes") == 0


@on_both_drivers
@pytest.mark.parametrize(
    ("type", "keys"),
    [("bigint unsigned", [2**63 - 1, 2**63, 2**64 - 1]), ("varchar(9)", ["\0", "a\0b", "c"])],
    ids=["unsigned", "NUL"],
)
def test_every_value_of_a_column_can_be_an_id_a_label_and_a_joined_key(db, type, keys):
    db.commit(
        f"CREATE TABLE things (id {type} PRIMARY KEY, host {type})",
        f"CREATE TABLE hosts (id {type} PRIMARY KEY, rack int)",
    )
    metadata = sa.MetaData()
    metadata.reflect(db.engine)
    things = metadata.tables["things"]
    hosts = metadata.tables["hosts"]
    joins = [things.c.host == hosts.c.id]
    source = sql.Source(
        "things", things.c.id, joins=joins, columns=[hosts.c.rack], labels=[things.c.host]
    )
    store = installed(db, source)
    ids = list(map(str, keys))
    db.commit(*(add(things, id=key, host=key) for key in keys))
    assert relayed_data(store) == {id: {"rack": None} for id in ids}
    db.commit(*(add(hosts, id=key, rack=7) for key in keys))
    assert relayed_data(store) == {id: {"rack": 7} for id in ids}
    assert sorted(store.list_ids()) == sorted(ids)
    assert [store.list_ids(host=id) for id in ids] == [[id] for id in ids]
    assert store.fetch([str(2**64), "-1"]) == []


@on_both_drivers
def test_times_beyond_a_day_and_doubles_arrive_whole(db):
    source = reflected(db, "CREATE TABLE things (id int PRIMARY KEY, span time(1), ratio double)")
    store = installed(db, source)
    rows = [("25:00:00", 1.0000000000000002), ("-30:01:02.500000", 1e-12), ("-00:00:01", 0.0)]
    things = source.definition.tree.root.table
    db.commit(*(add(things, id=id, span=row[0], ratio=row[1]) for id, row in enumerate(rows)))
    assert [(data["span"], data["ratio"]) for data in relayed_data(store).values()] == rows


@on_mariadb
@pytest.mark.parametrize(("type", "value"), [("point", "point(1, 2)"), ("int INVISIBLE", "1")])
def test_a_column_of_an_odd_kind_hides_no_change_from_a_load(db, type, value):
    db.install().commit(add(Group, id=1), f"ALTER TABLE groups ADD later {type}")
    sql.install(db.engine, groups)
    store = db.store(groups)
    relayed(store)
    db.commit(f"UPDATE groups SET later = {value}")
    assert list(relayed(store)) == ["1"]


# Installing and migrating


@on_both_drivers
def test_the_statements_of_ddl_serve_a_table_that_no_cascade_reaches(db):
    source = sql.Source("groups", Group.id, columns=[Group.name])
    Base.metadata.create_all(db.engine)
    ports_with_unknown_cascade = sources_of_tables()[0]
    for _ in range(2):
        db.commit(*sql.ddl(db.engine.dialect, source, ports_with_unknown_cascade))
    store = db.store(source)
    db.commit(add(Group, id=1))
    assert list(relayed(store)) == ["1"]
    with pytest.raises(ConfigError, match=r"on ports \(groups lacks a trigger.*run sql.install"):
        db.check(ports)


@on_mariadb
def test_install_on_a_connection_commits_and_leaves_its_settings_and_no_lock(db):
    Base.metadata.create_all(db.engine)
    migration = db.begin("SET lock_wait_timeout = 77")
    sql.install(migration, groups)
    migration.rollback()
    assert migration.exec_driver_sql("SELECT @@lock_wait_timeout").scalar() == 77
    db.check(groups)
    sql.install(db.engine, ports)


@on_mariadb
def test_install_gives_way_to_an_open_transaction_and_in_the_end_names_the_table(db, monkeypatch):
    Base.metadata.create_all(db.engine)
    slow = db.begin(add(Group, id=1))
    with monkeypatch.context() as patch:
        patch.setattr(steps, "LOCK_PATIENCE", 0.3)
        with pytest.raises(ConfigError, match="no transaction uses the table `(groups|rules)`"):
            sql.install(db.engine, groups)
    slow.commit()
    sql.install(db.engine, groups)
    db.begin(add(Group, id=2))
    sql.install(db.engine, groups)  # With all in place, it needs no lock.


@on("mysqldb")
def test_install_and_uninstall_fail_no_writer(db, mariadb):
    def write(first):
        for id in range(first, first + 10**6):
            db.commit(sa.select(Group).limit(1), add(Group, id=id), add(Rule, port=id, group_id=id))
            if done.wait(0.02):
                return

    if mariadb.is_mysql:
        pytest.skip("MySQL cannot give way at once")
    Base.metadata.create_all(db.engine)
    done = threading.Event()
    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(write, number * 10**6) for number in range(3)]
        try:
            for _ in range(3):
                sql.install(db.engine, groups, ports)
                sql.uninstall(db.engine, groups, ports)
        finally:
            done.set()
    for writer in writers:
        writer.result()


@on_mariadb
@pytest.mark.parametrize(
    "change", ["RENAME COLUMN id TO other", "DROP host", "MODIFY host json", "ADD later int"]
)
def test_no_migration_fails_a_writer_on_an_open_connection(db, change):
    db.install(ports, sql.Source("whole", Port.id)).commit(add(Group, id=1), add(Port, id=A))
    writer = db.begin("UPDATE ports SET group_id = 1", "UPDATE ports SET group_id = 1")
    writer.commit()
    db.commit(f"ALTER TABLE ports {change}")
    for write in ["UPDATE ports SET group_id = NULL"] * 3 + ["DELETE FROM ports"]:
        assert writer.exec_driver_sql(write).rowcount == 1
        assert writer.exec_driver_sql("SHOW WARNINGS").all() == []


# Refusals


@on_mariadb
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("TABLE things (id int) ENGINE = MyISAM", "engine MyISAM.*ALTER TABLE things ENGINE"),
        ("VIEW things AS SELECT 1 AS id", "things is of the kind VIEW"),
        ("TABLE things (id int) PARTITION BY HASH (id) PARTITIONS 2", "things has partitions"),
        ("TABLE things (id int, twice int AS (2 * id))", "things.twice is a virtual column"),
        ("TABLE things (id int(5) ZEROFILL)", "things.id is a int.* zerofill in the database"),
    ],
)
def test_a_table_that_cannot_be_followed_is_refused(db, statement, message):
    source = reflected(db, f"CREATE {statement}")
    with pytest.raises(ConfigError, match=message):
        installed(db, source)


@on_mariadb
def test_a_table_or_a_cascade_from_another_database_is_refused(db, mariadb):
    db.callback(mariadb.execute, "SET foreign_key_checks = 0", "DROP DATABASE other")
    mariadb.execute(
        "CREATE DATABASE other",
        "CREATE TABLE other.owners (id int PRIMARY KEY)",
        "CREATE TABLE app.things "
        "(id int, FOREIGN KEY (id) REFERENCES other.owners (id) ON DELETE CASCADE)",
    )
    for name, schema, message in [
        ("things", None, "a cascading key to other.owners"),
        ("owners", "other", "not in the connection's database"),
    ]:
        id = sa.Column("id", sa.Integer, primary_key=True)
        sa.Table(name, sa.MetaData(), id, schema=schema)
        with pytest.raises(ConfigError, match=message):
            sql.install(db.engine, sql.Source(name, id))


@on_mariadb
def test_a_read_only_server_is_refused_also_by_doctor(db, mariadb, capfd):
    db.install().callback(mariadb.execute, "SET GLOBAL read_only = OFF")
    mariadb.execute("SET GLOBAL read_only = ON")
    with pytest.raises(ConfigError, match="read-only.*; connect to the primary"):
        db.check(groups)
    assert main(["doctor", "--database", db.url]) == 2
    assert "connect to the primary" in capfd.readouterr().out


@pytest.mark.mariadb
def test_a_replica_that_takes_writes_is_refused_until_it_is_promoted(mariadb):
    """It is enough that the replica tries, so its source is a port at which nothing listens."""
    with contextlib.ExitStack() as cleanup:
        db = cleanup.enter_context(Db(mariadb.url())).install()
        port = reserve_port(cleanup)
        cleanup.callback(mariadb.execute, "STOP REPLICA", "RESET REPLICA ALL")
        mariadb.execute("SET GLOBAL server_id = 2")
        source = f"SOURCE_HOST = '{LOOPBACK}', SOURCE_PORT = {port}"
        changes = [f"CHANGE MASTER {name} TO {source}" for name in ("", "'named'")]
        changes = [change.replace("SOURCE_", "MASTER_") for change in changes]
        start = "START ALL SLAVES"
        promote = ["STOP ALL SLAVES", "RESET SLAVE ALL"]
        if mariadb.is_mysql:
            change = f"CHANGE REPLICATION SOURCE TO {source}"
            changes = [change, f"{change} FOR CHANNEL 'named'"]
            start = "START REPLICA"
            promote = ["STOP REPLICA", "RESET REPLICA ALL"]
        else:
            cleanup.callback(mariadb.execute, "STOP ALL SLAVES", "RESET SLAVE 'named' ALL")
        for change in changes:
            mariadb.execute(change, start)
            with pytest.raises(ConfigError, match="asynchronous replica.*connect to the primary"):
                wait_until(lambda: db.check(groups))
            mariadb.execute(*promote)
            db.check(groups)


@pytest.mark.mariadb
def test_group_replication_with_several_primaries_is_refused(mariadb):
    if not mariadb.is_mysql:
        pytest.skip("only MySQL has it")
    with Db(mariadb.url()) as db:
        db.install()
        mariadb.execute("INSTALL PLUGIN group_replication SONAME 'group_replication.so'")
        db.callback(mariadb.execute, "UNINSTALL PLUGIN group_replication")
        mariadb.execute(f"SET GLOBAL group_replication_group_name = '{A}'")
        db.check(groups)
        mariadb.execute("SET GLOBAL group_replication_single_primary_mode = OFF")
        with pytest.raises(ConfigError, match="several primaries.*single-primary mode"):
            db.check(groups)


@on_both_drivers
def test_a_relay_needs_the_rights_that_the_manual_lists_and_a_writer_none(db, mariadb):
    def engine_with(*rights):
        mariadb.add_user("relay", ", ".join(rights))
        return sa.create_engine(mariadb.url(db.engine.driver, "relay"), poolclass=sa.NullPool)

    db.install()
    rights = {"SELECT", "INSERT", "UPDATE", "DELETE", "TRIGGER", "EXECUTE"}
    for missing in sorted(rights):
        with pytest.raises(ConfigError, match=f"(?i)grant.*{missing}|{missing}.*grant"):
            db.check(groups, engine_with(*rights - {missing}))
    with pytest.raises(ConfigError, match="install as a user who has all rights"):
        sql.install(engine_with("SELECT"), sql.Source("other", Group.id))
    store = db.store(groups, engine_with(*rights))
    mariadb.add_user("writer", "SHOW VIEW")
    mariadb.execute("GRANT INSERT, DELETE ON app.groups TO writer")
    with sa.create_engine(mariadb.url(user="writer"), poolclass=sa.NullPool).begin() as writer:
        writer.execute(add(Group, id=1))
        writer.execute(sa.delete(Group))
    assert relayed(store) == {"1": None}


@on_mariadb
def test_the_grants_for_openstack_let_a_relay_work(db, mariadb):
    db.install(groups)
    grants = example("howto/openstack", "CREATE USER").replace("neutron.", "app.")
    grants = grants.replace("PASSWORD", mariadb.password)
    mariadb.execute("DROP USER IF EXISTS relay", *grants.splitlines())
    relay = sa.create_engine(mariadb.url(user="relay"), poolclass=sa.NullPool)
    store = db.store(groups, relay)
    db.commit(add(Group, id=1))
    assert relayed_data(store) == {"1": group()}


@on_mariadb
@pytest.mark.parametrize("more", ["", ", DROP", ", ALTER ROUTINE"])
def test_an_uninstall_that_lacks_a_right_changes_nothing(db, mariadb, more):
    db.install(groups)
    mariadb.add_user("relay", f"SELECT, INSERT, UPDATE, DELETE, TRIGGER, EXECUTE{more}")
    relay = sa.create_engine(mariadb.url(user="relay"), poolclass=sa.NullPool)
    with pytest.raises(ConfigError, match="uninstall as a user who has all rights"):
        sql.uninstall(relay, groups)
    db.check(groups)
    sql.uninstall(db.engine, groups)
    assert db.commit("SELECT 1 FROM information_schema.routines WHERE routine_schema = 'app'") == []


@pytest.mark.mariadb
def test_binary_logging_needs_trust_in_function_creators_and_rows(capfd):
    settings = {"log_bin": "log", "server_id": 1, "log_bin_trust_function_creators": "OFF"}
    with MariaDB(**settings) as server, Db(server.url()) as db:
        with pytest.raises(ConfigError, match="SET GLOBAL log_bin_trust_function_creators = 1"):
            db.install()
        assert main(["doctor", "--database", db.url]) == 2
        assert "log_bin_trust_function_creators = 1" in capfd.readouterr().out
        server.execute("SET GLOBAL log_bin_trust_function_creators = 1")
        store = db.install().store(groups)
        assert main(["doctor", "--database", db.url]) == 0
        db.commit(add(Group, id=1), add(Rule, port=80, group_id=1), "DELETE FROM groups")
        assert relayed(store) == {"1": None}
        server.execute("SET GLOBAL binlog_format = STATEMENT")
        with pytest.raises(ConfigError, match="binlog_format is STATEMENT"):
            db.check(groups)


@on(*MYSQL_DRIVERS)
def test_a_connection_that_dies_after_its_commit_is_replaced_quietly(db, caplog):
    database = Database(db.engine)
    with contextlib.closing(database):
        with database.connect("relaying") as connection:
            number = connection.exec_driver_sql("SELECT connection_id()").scalar()
            connection.commit()
            db.commit(f"KILL {number}")
        with database.connect("relaying") as connection:
            assert connection.exec_driver_sql("SELECT connection_id()").scalar() != number
    assert [record for record in caplog.records if record.exc_info] == []
