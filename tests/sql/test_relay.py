"""From a commit to a watch, through a real broker, and through the faults of each part."""

import contextvars
import math
import re
import threading
import time

import pytest
import sqlalchemy as sa

from pyamqprpc import Closed, ConfigError, sql
from pyamqprpc.sql import (
    _forwarder,
    _inspector,
    _poller,
    _postgresql,
    _progress,
    _transactions,
    _watchdog,
)
from tests.kit import metric, wait_until

from .kit import add, data_of, group, on, on_each_driver, on_postgresql
from .models import A, B, C, Group, Port, Rule, groups_loaded_by, load_groups, ports

on_sqlite = on("sqlite")
LOGGED = {"options": "-c log_statement=all"}
CONNECTIONS = "SELECT state FROM pg_stat_activity WHERE application_name = 'relay'"


def named_engine(db):
    return db.new_engine(connect_args={"application_name": "relay"})


def relay_threads():
    return [each.name for each in threading.enumerate() if each.name.startswith("pyamqprpc-relay")]


@pytest.fixture
def no_earlier_relay():
    """The threads of a relay that an earlier test closed in a hurry may still be ending."""
    wait_until(lambda: not relay_threads())


@on_each_driver
def test_commits_reach_watches_by_id_by_label_and_of_everything(db, fleet):
    db.commit(add(Port, id=A, host="h1"), add(Port, id=B, host="h2"))
    fleet.relay()
    by_id, mine, all_ports = (
        fleet.watch("groups", 1),
        fleet.watch("ports", host="h1"),
        fleet.watch("ports"),
    )
    assert (by_id.get(1), list(mine.snapshot())) == (None, [str(A)])

    db.commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    db.commit(add(Port, id=C, host="h1", group_id=1))
    db.commit(sa.update(Port).where(Port.id == A).values(host="h2"))
    wait_until(lambda: data_of(by_id) == {"1": group(80)})
    wait_until(lambda: data_of(mine) == {str(C): {"id": str(C), "host": "h1", "group_id": 1}})
    wait_until(lambda: len(all_ports.snapshot(host="h2")) == 2 == len(all_ports.snapshot()) - 1)

    db.commit(sa.delete(Group))
    wait_until(lambda: not by_id.snapshot() and not mine.snapshot())
    wait_until(lambda: (db.count("notes"), db.count("revisions")) == (0, 2))
    assert fleet.resyncs() == 0


def test_a_backlog_of_many_batches_is_relayed_by_two_relays(db, fleet, amqp_connect, monkeypatch):
    monkeypatch.setattr(_transactions, "BATCH", 7)
    fleet.relay(), fleet.relay(bus=amqp_connect())
    watch = fleet.watch("groups")
    db.commit(sa.insert(Group).values([{"id": id} for id in range(100)]))
    db.commit("UPDATE groups SET name = 'new'")
    wait_until(lambda: list(data_of(watch).values()) == [group(name="new")] * 100)
    wait_until(lambda: db.count("notes") == 0)
    assert {each.revision for each in watch.snapshot().values()} == {3}
    assert fleet.resyncs() == 0


@on_postgresql
def test_changes_go_out_while_their_fold_is_put_off(db, fleet, monkeypatch):
    fleet.relay()
    watch = fleet.watch("groups", 1)
    monkeypatch.setattr(_forwarder, "FOLD_EVERY", math.inf)
    db.commit(add(Group, id=1))
    for port in (1, 2, 3):
        db.commit(add(Rule, port=port, group_id=1))
        wait_until(lambda port=port: data_of(watch) == {"1": group(*range(1, port + 1))})
    assert db.count("notes") == 4
    monkeypatch.undo()
    wait_until(lambda: db.count("notes") == 0)
    assert metric(fleet.registry, "publishes_total", kind="event") <= 4


@on_sqlite
def test_a_batch_of_large_rows_does_not_overflow_the_publisher(
    db, fleet, timings, amqp_link, monkeypatch
):
    monkeypatch.setattr(_forwarder, "FLUSH_BYTES", 10_000)
    timings.max_buffer_bytes = 100_000
    fleet.relay()
    watch = fleet.watch("groups", 1)
    with amqp_link.outage():
        db.commit(sa.insert(Group).values([{"id": id, "name": "x" * 9000} for id in range(30)]))
        wait_until(lambda: fleet.gauge("lag_seconds") > 0.2)
    wait_until(lambda: db.count("notes") == 0 and watch.snapshot())
    assert metric(fleet.registry, "publishes_total", outcome="not_sent") == 0


@on_postgresql
def test_notes_wait_until_the_broker_confirms_and_hold_no_transaction(db, fleet, amqp_link):
    fleet.relay(engine=named_engine(db))
    watch = fleet.watch("groups", 1)
    amqp_link.silence()
    db.commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    wait_until(lambda: fleet.gauge("lag_seconds") > 0.3 and fleet.gauge("backlog") > 1)
    assert (db.count("notes"), fleet.gauge("backlog"), fleet.gauge("backlog", "ports")) == (2, 2, 0)
    wait_until(lambda: set(db.commit(CONNECTIONS)) == {("idle",)})
    amqp_link.restore()
    wait_until(lambda: data_of(watch) == {"1": group(80)})
    wait_until(lambda: fleet.gauge("backlog") == fleet.gauge("lag_seconds") == 0)


@on_sqlite
def test_what_a_relay_could_not_send_is_sent_by_the_next(db, fleet, amqp_link, amqp_connect):
    db.commit(add(Group, id=1))
    relay = fleet.relay()
    watch = fleet.watch("groups", 1)
    wait_until(lambda: db.count("notes") == 0)
    amqp_link.silence()
    db.commit(add(Rule, port=80, group_id=1))
    wait_until(lambda: fleet.gauge("lag_seconds") > 0.1)
    relay.close(timeout=0.5)
    assert db.count("notes") == 1
    fleet.relay(bus=amqp_connect())
    wait_until(lambda: data_of(watch) == {"1": group(80)})
    assert fleet.resyncs() == 0


@on_sqlite
@pytest.mark.parametrize("confirmed", [0, 3])
def test_a_backlog_is_folded_only_as_far_as_the_broker_has_confirmed_it(
    db, fleet, amqp_link, amqp_connect, monkeypatch, confirmed
):
    def load(connection, ids):
        if confirmed in ids and not silenced.is_set():
            labels = {"kind": "event", "outcome": "confirmed"}
            wait_until(lambda: metric(fleet.registry, "publishes_total", **labels) == confirmed)
            amqp_link.silence()
            silenced.set()
        return load_groups(connection, ids)

    silenced = threading.Event()
    monkeypatch.setattr(_transactions, "BATCH", 3)
    relay = fleet.relay(groups_loaded_by(load))
    watch = fleet.watch("groups")
    db.commit(sa.insert(Group).values([{"id": id} for id in range(9)]))
    wait_until(lambda: silenced.is_set() and db.count("notes") == 9 - confirmed)
    relay.close(timeout=0.3)
    assert db.count("notes") == 9 - confirmed
    # Otherwise the broker goes on handing the watch's fetches to the silent link.
    amqp_link.cut()
    fleet.relay(groups_loaded_by(load), bus=amqp_connect())
    wait_until(lambda: len(watch.snapshot()) == 9 and db.count("notes") == 0)


@on("psycopg", "psycopg2")
def test_a_crash_of_the_database_shows_as_lag_and_loses_nothing(
    db, fleet, postgres, monkeypatch, caplog
):
    monkeypatch.setattr(_progress, "OVERDUE", 0.1)
    monkeypatch.setattr(_poller, "RETRY_AFTER", 0.02)
    fleet.relay()
    watch = fleet.watch("groups", 1)
    postgres.kill()
    wait_until(lambda: fleet.gauge("lag_seconds") > 0.2)
    postgres.start()
    db.engine.dispose()
    db.commit(add(Group, id=1))
    wait_until(lambda: data_of(watch) == {"1": group()})
    wait_until(lambda: fleet.gauge("lag_seconds") == 0)
    assert "ports, groups: cannot ask the database for changes" in caplog.text
    assert postgres.password not in caplog.text


@on_sqlite
def test_a_bad_row_puts_only_its_own_watchers_out_of_sync_until_it_loads(db, fleet, caplog):
    def load(connection, ids):
        return {id: object() if id in bad else "fine" for id in ids}

    bad = {A}
    source = sql.Source("ports", Port.id, labels=[Port.host], load=load)
    db.install(source)
    fleet.relay(source)
    unlucky, other = fleet.watch("ports", host="h1"), fleet.watch("ports", host="h2")
    db.commit(add(Port, id=A, host="h1"), add(Port, id=B, host="h2"))
    wait_until(lambda: not unlucky.synced)
    wait_until(lambda: other.synced and data_of(other) == {str(B): "fine"})
    wait_until(lambda: db.count("notes") == 0)
    assert f"ports: cannot load ['{A}']" in caplog.text
    assert not any(record.exc_info for record in caplog.records)
    bad.clear()
    wait_until(lambda: data_of(unlucky) == {str(A): "fine"})


@on_sqlite
def test_a_label_may_be_empty_or_long(db, fleet):
    fleet.relay()
    empty, long = fleet.watch("ports", host=""), fleet.watch("ports", host="x" * 999)
    db.commit(add(Port, id=A, host=""), add(Port, id=B, host="x" * 999), add(Port, id=C))
    wait_until(lambda: (list(empty.snapshot()), list(long.snapshot())) == ([str(A)], [str(B)]))


@on_sqlite
def test_an_id_too_long_for_topic_routing_holds_up_no_other(db, memory_connect, caplog):
    names = sa.Table("names", sa.MetaData(), sa.Column("id", sa.Text, primary_key=True))
    source, bus = sql.Source("names", names.c.id, columns=[]), memory_connect(routing="topic")
    db.install(source).commit(add(names, id="x" * 250), add(names, id="short"))
    sql.publish(bus, db.engine, source)
    wait_until(lambda: db.count("notes") == 0)
    assert "names: cannot publish ['xxx" in caplog.text
    assert "cannot load" not in caplog.text


@on_postgresql
def test_a_locked_table_holds_up_only_its_own_source(db, fleet):
    db.commit(add(Group, id=1))
    migration = db.begin("LOCK rules")
    fleet.relay()
    watch = fleet.watch("ports", A)
    db.commit(add(Port, id=A))
    wait_until(watch.snapshot)
    assert fleet.gauge("backlog") >= 1
    migration.commit()
    wait_until(lambda: db.count("notes") == 0)


@on_postgresql
def test_a_relay_that_freezes_in_a_fold_stops_no_other(db, fleet, monkeypatch):
    frozen = db.new_engine().connect()
    # The limit comes last and only here, lest it end a transaction that is merely slow.
    frozen.execute(sa.text("UPDATE pyamqprpc.sources SET folds = folds + 1"))
    with monkeypatch.context() as patch:
        patch.setattr(_postgresql, "FOLD_IDLE_LIMIT", 0.3)
        _postgresql.PostgreSQL().begin_write(frozen, patient=False)
    fleet.relay()
    db.commit(add(Group, id=1))
    wait_until(lambda: db.count("notes") == 0)
    frozen.invalidate()


@on("psycopg", "psycopg2")
def test_an_idle_relay_makes_one_wait_and_one_query_an_interval_for_all_sources(
    db, fleet, postgres, monkeypatch
):
    monkeypatch.setattr(_inspector, "CHECK_EVERY", 3600)

    def statements():
        return re.findall("LOG:  (?:statement|execute [^:]*): (.*)", postgres.log()[start:])

    began = time.monotonic()
    fleet.relay(engine=db.new_engine(pool_pre_ping=True, connect_args=LOGGED))
    fleet.watch("ports"), fleet.watch("groups")
    start = len(postgres.log())
    seen = wait_until(lambda: len(found := statements()) > 20 and found[1:-1])
    polls = [each for each in seen if "type = 'ports'" in each and "type = 'groups'" in each]
    waits = [each for each in seen if each.endswith("DO $$ BEGIN")]
    assert len(polls) + len(waits) == len(seen)
    assert len(polls) < (time.monotonic() - began) / 0.01


@on_postgresql
def test_the_applications_pool_is_neither_needed_nor_touched(db, fleet):
    engine = db.new_engine(pool_size=1, max_overflow=0)
    with engine.connect():
        fleet.relay(engine=engine)
        db.commit(add(Group, id=1))
        assert fleet.watch("groups", 1).get(1).data == group()
    assert engine.pool.checkedin() == 1


@on_sqlite
def test_triggers_that_vanish_under_a_relay_show_as_lag_and_put_watches_out_of_sync(
    db, fleet, monkeypatch, caplog
):
    monkeypatch.setattr(_inspector, "CHECK_EVERY", 0.02)
    monkeypatch.setattr(_watchdog, "LOOK_EVERY", 0.02)
    fleet.relay()
    watch, other = fleet.watch("groups"), fleet.watch("ports")
    db.commit("DROP TABLE rules")
    Rule.__table__.create(db.engine)
    wait_until(lambda: not watch.synced)
    assert (watch.wait_synced(0.3), other.wait_synced()) == (False, True)
    wait_until(
        lambda: fleet.gauge("lag_seconds") > 0.1 and fleet.gauge("lag_seconds", "ports") == 0
    )
    wait_until(lambda: "groups: its triggers are missing" in caplog.text)
    db.install()
    wait_until(lambda: fleet.gauge("lag_seconds") == 0 and watch.synced)


@on_postgresql
def test_a_relay_that_hangs_in_its_poll_puts_watches_out_of_sync(db, fleet, monkeypatch, caplog):
    monkeypatch.setattr(_watchdog, "LOOK_EVERY", 0.02)
    fleet.relay()
    watch = fleet.watch("groups", 1)
    monkeypatch.setattr(_progress, "BLIND_AFTER", 0.2)
    blocker = db.begin("LOCK TABLE pyamqprpc.notes")
    wait_until(lambda: "has not answered the relay" in caplog.text and not watch.synced)
    monkeypatch.undo()
    blocker.rollback()
    assert watch.wait_synced()


def test_a_row_that_went_while_no_relay_or_trigger_saw_it_leaves_the_caches(db, fleet):
    sql.uninstall(db.engine, ports)
    db.commit(add(Port, id=A))  # it has no revision, so our tables know nothing of it
    sql.install(db.engine, ports)
    with fleet.relay(ports):
        watch = fleet.watch("ports")
    assert list(watch.snapshot()) == [str(A)]
    Port.__table__.drop(db.engine)
    db.install(ports)
    fleet.relay(ports)
    wait_until(lambda: not watch.snapshot())


def test_a_source_that_nobody_relays_is_reported(db, fleet, monkeypatch, caplog):
    monkeypatch.setattr(_inspector, "CHECK_EVERY", 0.02)
    monkeypatch.setattr(_inspector, "ABANDONED_AFTER", 0.05)
    fleet.relay(ports)
    db.commit(add(Group, id=1), add(Port, id=A))
    wait_until(lambda: "groups: nobody has relayed its 1 notes" in caplog.text)
    assert "ports: nobody" not in caplog.text


@on_sqlite
def test_a_fetch_that_middleware_refuses_as_expected_logs_no_traceback(db, memory_connect, caplog):
    def check_token(request):
        raise PermissionError("no token")

    bus = memory_connect(server_middleware=[check_token])
    sql.publish(bus, db.install().engine, ports, raises=[PermissionError])
    watch = bus.watch("ports", everything=True)
    wait_until(lambda: "PermissionError: no token" in watch._syncer.last_failure)
    assert not any(record.exc_info for record in caplog.records)


@on_sqlite
def test_publish_refuses_missing_triggers_and_bad_options_and_leaves_nothing(
    db, fleet, no_earlier_relay
):
    with pytest.raises(ConfigError, match="rules: its triggers are missing"):
        fleet.relay(ports, sql.Source("rules", Rule.port, columns=[]))
    with pytest.raises(ConfigError, match="ports: say what to publish with columns=, model= or"):
        fleet.relay(sql.Source("ports", Port.id))
    with pytest.raises(ConfigError, match="interval must be a number of seconds"):
        sql.publish(fleet.bus, db.engine, ports, interval=0)
    with pytest.raises(ConfigError, match="must be a Bus, not this Engine"):
        sql.publish(db.engine, fleet.bus, ports)
    assert (relay_threads(), fleet.gauge("backlog", "ports")) == ([], None)


@on_postgresql
@pytest.mark.parametrize("closed", ["relay", "bus"])
def test_closing_ends_threads_connections_and_gauges(db, fleet, no_earlier_relay, closed):
    relay = fleet.relay(engine=named_engine(db))
    fleet.watch("groups", 1)
    assert len(relay_threads()) == 5
    (relay if closed == "relay" else fleet.bus).close()
    assert (relay_threads(), fleet.gauge("backlog")) == ([], None)
    wait_until(lambda: not db.commit(CONNECTIONS))
    relay.close()
    fleet.bus.close()
    with pytest.raises(Closed):
        fleet.relay()


@on_sqlite
@pytest.mark.parametrize("closed", ["relay", "bus"])
@pytest.mark.parametrize("queues", ["durable", "quorum"])
def test_watches_are_not_synced_from_the_last_relays_close_until_the_next_starts(
    db, fleet, amqp_connect, closed, queues
):
    def start():
        bus = amqp_connect(queues=queues)
        relay = fleet.relay(bus=bus)
        return relay if closed == "relay" else bus

    db.commit(add(Group, id=1))
    first, last = start(), start()
    watch = fleet.watch("groups", 1)
    first.close()
    db.commit(add(Rule, port=80, group_id=1))
    wait_until(lambda: data_of(watch) == {"1": group(80)})
    assert fleet.resyncs() == 0

    last.close()
    wait_until(lambda: fleet.resyncs() == 1)
    db.commit(add(Rule, port=443, group_id=1))
    assert not watch.wait_synced(timeout=0.3)
    start()
    assert watch.wait_synced()
    assert data_of(watch) == {"1": group(80, 443)}


@on_sqlite
def test_each_load_starts_in_the_context_of_publish(db, fleet):
    def load(connection, ids):
        seen.append(variable.get())
        variable.set("left over")
        return load_groups(connection, ids)

    variable, seen = contextvars.ContextVar("variable"), []
    variable.set("of publish")
    fleet.relay(groups_loaded_by(load))
    for id in (1, 2):
        db.commit(add(Group, id=id))
        wait_until(lambda: db.count("notes") == 0)
    assert seen == ["of publish"] * 2


FORKER = """
    import os, sys, threading, time, warnings
    import pyamqprpc, sqlalchemy as sa
    from pyamqprpc import sql
    from tests.sql.models import Group, groups_loaded_by, load_groups

    def load(connection, ids):
        if threading.current_thread() is not threading.main_thread():  # `publish` tries a row too.
            loading.set()
            forking.wait()
            time.sleep(0.1)
        return load_groups(connection, ids)

    def open_files():
        paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        names = [os.readlink(path) for path in paths if os.path.exists(path)]
        if url.port:  # the sockets whose other end is the database
            rows = [line.split() for line in open("/proc/net/tcp")]
            theirs = [f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{url.port:04X}")]
        else:
            theirs = [url.database]
        return sum(name in theirs for name in names)

    warnings.simplefilter("ignore", DeprecationWarning)
    loading, forking, url = threading.Event(), threading.Event(), sa.make_url(sys.argv[1])
    with pyamqprpc.connect() as bus:
        relay = sql.publish(bus, sa.create_engine(url), groups_loaded_by(load), interval=0.01)
        with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
            connection.execute(sa.update(Group).values(name="a"))
            connection.execute(sa.update(Group).values(name=""))
        loading.wait()
        print(open_files() > 0)
        forking.set()
        if not os.fork():
            print(open_files())
            relay.close()
            sys.exit()
        print(os.wait()[1])
        bus.wait()
"""


def test_a_fork_in_the_middle_of_a_batch_hands_the_child_no_connection(db, fleet, spawn):
    db.commit(add(Group, id=1))
    process = spawn(FORKER, db.url)
    assert [process.readline() for _ in range(3)] == ["True", "0", "0"]
    watch = fleet.watch("groups", 1)
    db.commit(add(Rule, port=80, group_id=1))
    wait_until(lambda: data_of(watch) == {"1": group(80)})
    assert process.stderr == ""
