"""Reading notes and folding them: revisions, snapshots, rival relays and bad rows."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from pyamqprpc import Unavailable, sql
from pyamqprpc.sql import _ledger, _postgresql, _transactions

from .kit import add, on_each_driver, on_mariadb, on_postgresql, relayed, relayed_data
from .models import A, Group, Port, Rule, groups, groups_loaded_by, load_groups, ports


def revision(store, id="1"):
    [resource] = store.fetch([id])
    return resource.revision


def add_groups(count):
    return sa.insert(Group).values([{"id": id} for id in range(count)])


@on_each_driver
def test_a_revision_rises_with_each_commit_and_survives_a_delete(db):
    store, revisions = db.install().store(groups), []
    for statement in [add(Group, id=1), add(Rule, port=80, group_id=1), "DELETE FROM rules"] * 2:
        db.commit(statement)
        revisions.append(revision(store))
        assert relayed(store)["1"].revision == revision(store) == revisions[-1]
        if len(revisions) == 3:
            db.commit(sa.delete(Group))
            relayed(store)
            assert (db.count("notes"), db.count("revisions")) == (0, 0)
    assert revisions == sorted(set(revisions))


def test_the_delete_of_one_id_changes_the_revision_of_no_other(db):
    Group.metadata.create_all(db.engine)
    db.commit(add(Group, id=1))
    store = db.install().store(groups)
    db.commit(add(Group, id=2), add(Group, id=3))
    relayed(store)
    before = store.fetch(["1", "2"])
    db.commit("DELETE FROM groups WHERE id = 3")
    relayed(store)
    assert store.fetch(["1", "2"]) == before


@on_postgresql
def test_a_transaction_that_commits_after_a_later_one_is_not_skipped(db):
    store = db.install().store(groups)
    db.commit(add(Group, id=1))
    slow = db.begin(add(Rule, port=1, group_id=1))
    db.commit(add(Rule, port=2, group_id=1))
    batch = store.read_batch(None)
    slow.commit()
    assert store.fold(batch.fold)
    [early], late = batch.updated, relayed(store)["1"]
    assert (early.data["ports"], late.data["ports"]) == ([2], [1, 2])
    assert early.revision < late.revision


@on_each_driver
def test_a_resource_its_parts_and_its_revision_come_from_one_snapshot(db):
    def load(connection, ids):
        db.commit("UPDATE groups SET name = 'late'", add(Rule, port=next(numbers), group_id=1))
        return load_groups(connection, ids)

    numbers = iter([1, 2])
    store = db.install().store(groups_loaded_by(load))
    db.commit(add(Group, id=1))
    batch = store.read_batch(None)
    store.fold(batch.fold)
    [sent], [fetched] = batch.updated, store.fetch(["1"])
    assert (sent.revision, sent.data) == (2, {"name": "", "ports": []})
    assert (fetched.revision, fetched.data) == (4, {"name": "late", "ports": [1]})


@on_postgresql
def test_a_truncate_and_reload_under_way_does_not_look_like_deletes(db, monkeypatch):
    monkeypatch.setattr(_postgresql, "LOCK_TIMEOUT", 60)
    store = db.install().store(groups)
    db.commit(add(Group, id=1))
    reloader = db.begin("TRUNCATE groups CASCADE", add(Group, id=1, name="reloaded"))
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(store.read_batch, None)
        db.await_lock_waiter()
        reloader.commit()
    assert [each.data["name"] for each in reading.result().updated] == ["reloaded"]


def test_of_two_relays_with_the_same_notes_only_one_folds_them(db):
    one, other = db.install().store(groups), db.store(groups)
    db.commit(add(Group, id=1))
    batches = one.read_batch(None), other.read_batch(None)
    db.commit("UPDATE groups SET name = 'next'")
    assert (one.fold(batches[0].fold), other.fold(batches[1].fold)) == (True, False)
    assert relayed(other)["1"].revision == 3 + db.start_shift


def test_a_busy_id_is_sent_once_and_keeps_no_other_waiting(db, monkeypatch):
    monkeypatch.setattr(_transactions, "BATCH", 3)
    store = db.install().store(groups)
    busy = [sa.update(Group).where(Group.id == 0).values(name=Group.name + "x")] * 10
    db.commit(add_groups(4), *busy)
    first = store.read_batch(None)
    store.fold(first.fold)
    db.commit(*busy)
    second = store.read_batch(first.resume)
    assert [(each.id, each.revision) for each in first.updated] == [("0", 12)]
    assert sorted(each.id for each in second.updated) == ["1", "2", "3"]


@on_each_driver
def test_batches_that_share_a_fold_send_each_change_once(db):
    store = db.install().store(groups)
    db.commit(add_groups(4))
    db.commit("DELETE FROM groups WHERE id = 3")
    first = store.read_batch()
    db.commit("UPDATE groups SET name = 'new' WHERE id = 1", "DELETE FROM groups WHERE id = 2")
    db.commit(add(Group, id=3))
    second = store.read_batch(unfolded=first.fold)
    third = store.read_batch(unfolded=second.fold)
    assert (sorted(each.id for each in second.updated), second.deleted) == (["1", "3"], ["2"])
    assert (third.updated, third.deleted) == ([], [])

    before = store.fetch(list("0123"))
    assert store.fold(third.fold)
    assert (db.count("notes"), db.count("revisions")) == (0, 3)
    assert store.fetch(list("0123")) == before


@on_each_driver
def test_an_earlier_batch_may_be_folded_once_the_next_has_been_read(db):
    store = db.install().store(groups)
    db.commit(add_groups(3))
    first = store.read_batch()
    db.commit("UPDATE groups SET name = 'new' WHERE id = 1", "DELETE FROM groups WHERE id = 2")
    rest = store.read_batch(unfolded=first.fold).fold.rest_after(first.fold)
    before = store.fetch(list("012"))

    assert store.fold(first.fold)
    assert (db.count("notes"), store.fetch(list("012"))) == (2, before)
    again = store.read_batch(unfolded=rest)
    assert (again.updated, again.deleted) == ([], [])
    assert store.fold(again.fold)
    assert (db.count("notes"), db.count("revisions"), store.fetch(list("012"))) == (0, 2, before)


def test_a_fold_that_was_put_off_is_dropped_once_another_relay_has_folded(db):
    one = db.install().store(groups)
    other = db.store(groups)
    db.commit(add(Group, id=1))
    put_off = one.read_batch().fold
    relayed(other)
    db.commit("UPDATE groups SET name = 'next'")  # The id again has exactly one note.
    batch = one.read_batch(unfolded=put_off)
    assert [each.data["name"] for each in batch.updated] == ["next"]
    assert one.fold(batch.fold)


@on_postgresql
def test_a_row_that_fails_its_query_is_singled_out_in_the_same_snapshot(db):
    class Inverse(sa.TypeDecorator):
        impl = sa.Integer
        cache_ok = True

        def column_expression(self, column):
            return sa.literal_column("60") // sa.cast(column, sa.Integer)

    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("part", Inverse)
    shares = sa.Table("shares", sa.MetaData(), *columns)
    source = sql.Source("shares", shares.c.id, columns=[shares.c.part])
    store = db.install(source).store(source)
    db.commit("INSERT INTO shares SELECT n, n FROM generate_series(0, 3) AS n")
    batch = store.read_batch()
    assert sorted(each.data["part"] for each in batch.updated) == [20, 30, 60]
    assert (list(batch.unread), batch.deleted) == (["0"], [])


@on_mariadb
def test_a_parent_may_have_more_children_than_one_statement_can_name(db, mariadb, monkeypatch):
    monkeypatch.setattr(_ledger, "MAX_KEYS", 50)
    joins = [Port.group_id == Group.id]
    source = sql.Source("ports", Port.id, joins=joins, columns=[Group.name])
    Group.metadata.create_all(db.engine)
    children = [{"id": uuid.uuid4(), "group_id": 1} for _ in range(1000)]
    db.commit(add(Group, id=1), sa.insert(Port).values(children))
    db.install(source)
    [(usual,)] = mariadb.execute("SELECT @@global.max_allowed_packet")
    db.callback(mariadb.execute, f"SET GLOBAL max_allowed_packet = {usual}")
    mariadb.execute("SET GLOBAL max_allowed_packet = 32768")
    store = db.store(source, db.new_engine())
    db.commit("UPDATE groups SET name = 'new'")
    assert store.fold(store.read_batch().fold)
    assert db.count("notes") == 1000


def test_sources_of_the_same_table_keep_their_own_notes(db):
    names = sql.Source("names", Group.id, columns=[Group.name])
    db.install(groups, names).commit(add(Group, id=1, name="web"))
    assert list(relayed(db.store(groups))) == ["1"]
    assert relayed_data(db.store(names)) == {"1": {"name": "web"}}


def test_load_may_use_a_session_and_leave_out_a_row_that_is_there(db):
    def load(connection, ids):
        with Session(connection) as session:
            rows = session.scalars(sa.select(Port).where(Port.id.in_(ids)))
            return {port.id: port.host for port in rows if port.host}

    source = sql.Source("ports", Port.id, load=load)
    store = db.install(source).store(source)
    db.commit(add(Port, id=A, host="h1"))
    first = relayed(store)[str(A)]
    db.commit(sa.update(Port).values(host=None))
    assert (relayed(store), store.fetch([str(A)])) == ({str(A): None}, [])
    db.commit(sa.update(Port).values(host="h1"))
    assert relayed(store)[str(A)].revision > first.revision


@on_each_driver
@pytest.mark.parametrize("fault", ["raises", "bad statement", "not JSON", "stray id", "no dict"])
def test_a_row_that_cannot_be_loaded_is_singled_out(db, fault):
    def load(connection, ids):
        data = load_groups(connection, ids)
        if 5 not in ids:
            return data
        if fault == "raises":
            raise RuntimeError
        if fault == "bad statement":
            connection.execute(sa.text("SELECT * FROM nowhere"))
        return {"not JSON": data | {5: object()}, "stray id": {99: 1}, "no dict": None}[fault]

    source = sql.Source("groups", Group.id, parts=[Rule.group_id], labels=[Group.name], load=load)
    store = db.install(source).store(source)
    db.commit(add_groups(9), "UPDATE groups SET name = 'web'")
    batch = store.read_batch(None)
    assert sorted(each.id for each in batch.updated) == list("01234678")
    assert (batch.unread, batch.deleted) == ({"5": {"name": "web"}}, [])
    with pytest.raises(type(batch.error)):
        store.fetch(["5"])


def test_a_load_that_always_fails_is_not_tried_for_every_row(db):
    calls = []
    store = db.install().store(groups_loaded_by(lambda connection, ids: calls.append(ids)))
    db.commit(add_groups(200))
    batch = store.read_batch(None)
    assert (len(calls), len(batch.unread), batch.deleted) == (_transactions.MAX_FAILURES, 200, [])


@on_postgresql
def test_a_connection_lost_in_load_blames_no_row(db):
    def load(connection, ids):
        connection.execute(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))

    db.install().commit(add_groups(2))
    with pytest.raises(sa.exc.OperationalError):
        db.store(groups_loaded_by(load)).read_batch(None)
    with pytest.raises(Unavailable, match="groups: the database is out of reach: .*terminating"):
        db.store(groups_loaded_by(load)).fetch(["1"])


def test_a_watcher_hears_in_one_line_that_our_tables_have_gone(db):
    store = db.install().store(groups)
    db.commit(f"DROP TABLE {db.ours}revisions")
    for answer in (lambda: store.fetch(["1"]), store.list_ids):
        with pytest.raises(
            Unavailable, match="groups: cannot read the tables: .*revisions"
        ) as told:
            answer()
        assert "\n" not in str(told.value)


@on_postgresql
def test_load_cannot_write_and_runs_with_the_usual_planner(db):
    def load(connection, ids):
        names = ("transaction_read_only", "enable_seqscan", "enable_bitmapscan")
        return {1: [connection.scalar(sa.text(f"SHOW {name}")) for name in names]}

    db.install().commit(add(Group, id=1))
    assert relayed_data(db.store(groups_loaded_by(load))) == {"1": ["on"] * 3}


@on_each_driver
@pytest.mark.parametrize("isolation", ["AUTOCOMMIT", "SERIALIZABLE"])
def test_the_isolation_level_of_the_engine_does_not_matter(db, isolation):
    def load(connection, ids):
        db.commit(add(Rule, port=80, group_id=1))
        return load_groups(connection, ids)

    engine = db.new_engine(isolation_level=isolation)
    Group.metadata.create_all(db.engine)
    sql.install(engine, ports, groups)
    store = db.store(groups_loaded_by(load), engine)
    db.commit(add(Group, id=1))
    batch = store.read_batch(None)
    assert (batch.updated[0].data["ports"], store.fold(batch.fold)) == ([], True)
