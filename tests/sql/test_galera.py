"""Writers on two nodes of a Galera cluster, and relays on the third or on several."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from pyamqprpc import ConfigError, sql
from pyamqprpc.sql import _inspector, _progress
from pyamqprpc.sql._mysql import steps
from tests.kit import wait_until
from tests.kit.galera import Galera

from .kit import Db, add, asks_for_resync, data_of, group
from .model import UPSETS, Trial
from .models import Group, Rule, groups
from .test_cascades import CHAIN, source_of
from .test_table_cache import break_copy, error_of_writing

pytestmark = pytest.mark.galera


@pytest.fixture(scope="module")
def cluster():
    with Galera() as cluster:
        for node in cluster.nodes[:2]:  # The tests' own reads must not lag. The third is as usual.
            node.execute("SET GLOBAL wsrep_sync_wait = 1")
        yield cluster


@pytest.fixture
def nodes(cluster, timings):
    timings.second_fetch_after = 0.01
    timings.resync_jitter = 0.01
    timings.max_fetch_backoff = 0.05
    first, second, third = (node.url() for node in cluster.nodes)
    with Db(first) as one, Db(second) as two, Db(third) as three:
        yield one, two, three
    for node in cluster.nodes:
        node.disconnect_clients()
    cluster.nodes[0].execute("DROP DATABASE app", "CREATE DATABASE app")


def test_a_fetch_on_one_node_sees_what_has_just_been_committed_on_another(nodes):
    writer, _, reader = nodes
    writer.install().commit(add(Group, id=1))
    store = reader.store(groups)
    for name in map(str, range(300)):
        writer.commit(sa.update(Group).values(name=name))
        assert store.fetch(["1"])[0].data["name"] == name


@pytest.mark.parametrize(
    ("isolation", "cascades"), [("REPEATABLE READ", False), ("READ COMMITTED", True)]
)
def test_writers_of_one_resource_on_two_nodes_never_conflict_beside_three_relays(
    nodes, memory_connect, isolation, cascades
):
    """At REPEATABLE READ a cascade locks gaps, so it can lose to another node's insert."""

    def write(node, first_port):
        node.engine = node.new_engine(isolation_level=isolation)
        for port in range(first_port, first_port + 300):
            node.commit(add(Rule, port=port, group_id=1))
            if cascades:
                node.commit(add(Group, id=port), add(Rule, port=-port, group_id=port))
                node.commit(sa.delete(Group).where(Group.id == port))

    nodes[0].install().commit(add(Group, id=1))
    for node in nodes:
        sql.publish(memory_connect(), node.engine, groups, interval=0.01)
    watch = memory_connect().watch("groups", everything=True, audit=None)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, nodes[:2], [1000, 2000]))
    ports = [*range(1000, 1300), *range(2000, 2300)]
    wait_until(lambda: data_of(watch) == {"1": group(*ports)} and nodes[0].count("notes") == 0)


@pytest.mark.parametrize("trouble", ["lags", "is cut off"])
def test_watches_are_not_synced_while_the_relays_node(
    cluster, nodes, memory_connect, monkeypatch, trouble
):
    writer, _, reader = nodes
    writer.install().commit(add(Group, id=1))
    sql.publish(memory_connect(), reader.engine, groups)
    watch = memory_connect().watch("groups", everything=True, audit=None)
    assert watch.wait_synced()
    node = cluster.nodes[2]
    # A node applies nothing while a backup holds this lock.
    backup = node.session("FLUSH TABLES WITH READ LOCK")
    with backup if trouble == "lags" else cluster.cut_off(node):
        writer.commit("UPDATE groups SET name = 'new'")
        wait_until(lambda: not watch.synced, _progress.BLIND_AFTER + 2)
        assert not watch.wait_synced(2)
        assert data_of(watch) == {"1": group()}
    wait_until(lambda: watch.synced and data_of(watch) == {"1": group(name="new")}, 60)


def test_a_truncation_on_another_node_empties_the_caches(nodes, memory_connect):
    writer, _, reader = nodes
    writer.install().commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    sql.publish(memory_connect(), reader.engine, groups)
    watch = memory_connect().watch("groups", everything=True, audit=None)
    wait_until(lambda: data_of(watch) == {"1": group(80)} and writer.count("notes") == 0)
    writer.commit("TRUNCATE rules")
    wait_until(lambda: data_of(watch) == {"1": group()})


def test_relays_on_every_node_vouch_for_each_other_with_no_conflict(cluster, nodes):
    def conflicts():
        names = "('wsrep_local_cert_failures', 'wsrep_local_bf_aborts')"
        return [
            node.execute(f"SHOW STATUS WHERE variable_name IN {names}") for node in cluster.nodes
        ]

    def restart_again_and_again(node):
        for _ in range(10):
            inspection = _inspector.Inspection(node.transactions(groups))
            inspection.run(takes_over=True)
            if node is nodes[0]:
                steady.run()
            inspection.hand_over()

    store = nodes[0].install().store(groups)
    steady = _inspector.Inspection(store)
    steady.run()
    assert asks_for_resync(store)
    before = conflicts()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(restart_again_and_again, nodes))
    assert not asks_for_resync(store)
    assert conflicts() == before
    nodes[1].commit("TRUNCATE rules")
    _inspector.Inspection(nodes[2].transactions(groups)).run(takes_over=True)
    steady.run()
    assert asks_for_resync(store)


def test_a_lookout_that_a_balancer_spreads_over_nodes_misses_no_truncation(cluster, nodes):
    engine = nodes[0].install().new_engine()
    store = nodes[0].transactions(groups, engine)
    ports = iter([cluster.nodes[2].port, cluster.nodes[0].port])

    @sa.event.listens_for(engine, "do_connect")
    def balance(dialect, record, args, options):
        options["port"] = next(ports)

    before = store.database.look(store.taps)
    with cluster.nodes[2].session("FLUSH TABLES WITH READ LOCK"):
        nodes[0].commit("TRUNCATE rules")
        store.database.look(store.taps)
    assert store.database.look(store.taps) != before


def test_a_cascade_on_one_node_misses_no_row_that_another_inserts_beside_it(nodes):
    def attempt(node, statement):
        together.wait()
        with contextlib.suppress(sa.exc.IntegrityError, sa.exc.OperationalError):
            node.commit(statement)

    first, second, reader = nodes
    first.commit(*CHAIN)
    source = source_of(first, "rack")
    sql.install(first.engine, source)
    store = reader.store(source)
    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        for id in range(10, 310):
            first.commit(
                f"INSERT INTO tenant VALUES ({id})", f"INSERT INTO site VALUES ({id}, {id})"
            )
            second.commit("SELECT * FROM site LIMIT 1")
            writes = [
                f"DELETE FROM tenant WHERE id = {id}",
                f"INSERT INTO rack VALUES ({id}, {id})",
            ]
            list(pool.map(attempt, [first, second], writes))
    # A row that is there has the note of its insert, and one that has gone that of its delete too.
    notes = dict(first.commit("SELECT unhex(id), count(*) FROM pyamqprpc_notes GROUP BY id"))
    assert notes
    there = set(store.list_ids())
    assert notes == {id: 1 if id.decode() in there else 2 for id in notes}


def test_installers_on_every_node_at_once_do_not_hang_the_cluster(nodes):
    Group.metadata.create_all(nodes[0].engine)
    with ThreadPoolExecutor(3) as pool:
        for _ in range(5):
            list(pool.map(lambda node: sql.install(node.engine, groups), nodes))
            nodes[2].check(groups)
            sql.uninstall(nodes[0].engine, groups)


@contextlib.contextmanager
def writing_on(*nodes):
    """In the block, each of these nodes has a writer who keeps updating rows of its own."""

    def write(node, id):
        for number in itertools.count():
            rename = sa.update(Group).where(Group.id == id).values(name=str(number))
            touch = sa.update(Rule).where(Rule.port == id).values(group_id=id)
            try:
                node.commit(rename, touch)
            except sa.exc.OperationalError as error:
                assert "Deadlock" in str(error)  # DDL aborts the writers in its way.
            if done.wait(0.002):
                return

    Group.metadata.create_all(nodes[0].engine)
    for id in range(len(nodes)):
        nodes[0].commit(add(Group, id=id), add(Rule, port=id, group_id=id))
    done = threading.Event()
    with ThreadPoolExecutor(len(nodes)) as pool:
        writers = [pool.submit(write, node, id) for id, node in enumerate(nodes)]
        try:
            yield
        finally:
            done.set()
    for writer in writers:
        writer.result()


def triggers_by_node(cluster):
    names = "SELECT trigger_name FROM information_schema.triggers WHERE trigger_schema = 'app'"
    return [set(node.execute("SET wsrep_sync_wait = 15", names)) for node in cluster.nodes]


def test_installing_beside_writers_on_its_node_loses_no_trigger_on_any(cluster, nodes):
    node = nodes[0]
    with writing_on(*[node] * 6):
        node.commit("CREATE TRIGGER own AFTER DELETE ON groups FOR EACH ROW SET @id = OLD.id")
        for _ in range(3):
            sql.install(node.engine, groups)
            first, second, third = triggers_by_node(cluster)
            assert first == second == third
            sql.uninstall(node.engine, groups)
            assert triggers_by_node(cluster) == [{("own",)}] * 3


@pytest.mark.parametrize("installer", [0, 2])
def test_installing_is_refused_while_writers_use_other_nodes(
    cluster, nodes, monkeypatch, installer
):
    monkeypatch.setattr(steps, "LOCK_PATIENCE", 2)
    with writing_on(*nodes[:2]), pytest.raises(ConfigError, match="pause its writers"):
        sql.install(nodes[installer].engine, groups)
    assert triggers_by_node(cluster) == [set()] * 3
    sql.install(nodes[installer].engine, groups)
    nodes[1].check(groups)


def test_installing_beside_a_migration_does_not_hang_the_cluster(cluster, nodes):
    def migrate():
        while not done.wait(0.05):
            cluster.nodes[1].execute("ALTER TABLE app.rules COMMENT 'migrated'")

    Group.metadata.create_all(nodes[0].engine)
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        migration = pool.submit(migrate)
        try:
            sql.install(nodes[0].engine, groups)
        finally:
            done.set()
    migration.result()
    nodes[2].check(groups)


def test_a_relay_mends_the_broken_copy_on_its_node(cluster, nodes, memory_bus):
    nodes[0].install().commit(add(Group, id=1))
    break_copy(nodes[1], cluster.nodes[1], "rules", "_insert")
    sql.publish(memory_bus, nodes[1].engine, groups)
    wait_until(lambda: error_of_writing(nodes[1], "rules") == "")


def test_the_statements_of_ddl_refuse_galera_before_they_make_a_trigger(cluster, nodes):
    Group.metadata.create_all(nodes[0].engine)
    statements = sql.ddl(nodes[0].engine.dialect, sql.Source("groups", Group.id))
    with pytest.raises(sa.exc.DBAPIError, match="call sql.install instead"):
        nodes[0].commit(*statements)
    assert triggers_by_node(cluster) == [set()] * 3


@pytest.mark.parametrize("seed", range(1, 5))
def test_every_synced_cache_equals_the_cluster_on_a_random_schema(
    nodes, memory_connect, monkeypatch, seed
):
    monkeypatch.setattr(_inspector, "CHECK_EVERY", 0.5)
    writers = itertools.cycle([nodes[0].engine, nodes[1].engine])
    relays = itertools.cycle([nodes[2].engine, nodes[2].engine, nodes[1].engine])
    with Trial(nodes[0], memory_connect, seed, 30, writers=writers, relays=relays) as trial:
        assert trial.run(UPSETS) is None
