"""Relays of one definition stand by for those of another, and take over when those have gone."""

import pytest

from pyamqprpc import ConfigError, sql
from pyamqprpc.sql import _inspector
from pyamqprpc.sql._inspector import Inspection
from pyamqprpc.sql._transactions import Superseded
from tests.kit import wait_until

from .kit import add, data_of, on
from .models import Group

WIDE = sql.Source("groups", Group.id, columns=[Group.id, Group.name])
NARROW = sql.Source("groups", Group.id, columns=[Group.id])


@pytest.mark.parametrize("closes_bus", [False, True])
@on("sqlite", "pymysql")
def test_a_clean_close_of_the_last_relay_hands_over_at_once_and_is_logged(
    db, fleet, amqp_connect, quick_checks, caplog, closes_bus
):
    db.commit(add(Group, id=1))
    fleet.relay(WIDE)
    watch = fleet.watch("groups")
    bus = amqp_connect()
    relay = fleet.relay(NARROW, bus=bus)
    wait_until(lambda: "answers no watcher" in caplog.text)
    wait_until(lambda: watch.synced and data_of(watch) == {"1": {"id": 1}})
    (bus if closes_bus else relay).close()
    wait_until(lambda: watch.synced and data_of(watch) == {"1": {"id": 1, "name": ""}})
    assert "groups: taking over" in caplog.text
    wait_until(lambda: "groups: this relay answers its watchers again" in caplog.text)


@on("sqlite")
def test_a_relay_that_leaves_a_successor_hands_nothing_over_even_at_a_second_close(
    db, fleet, amqp_connect
):
    standby = Inspection(db.store(WIDE))
    first = fleet.relay(NARROW)
    first.close()
    second = fleet.relay(NARROW)
    fleet.relay(NARROW, bus=amqp_connect())
    first.close()
    second.close()
    with pytest.raises(Superseded):
        standby.run()


def test_a_challenge_does_not_replace_a_farewell_that_has_just_come(db, monkeypatch):
    def read_just_before_the_farewell(connection):
        row = read(connection)
        connection.rollback()
        leaving.bid_farewell()
        return row

    store = db.install(WIDE).store(WIDE)
    standby = Inspection(store)
    leaving = Inspection(db.store(NARROW))
    read = store.ledger.row
    with monkeypatch.context() as patch, pytest.raises(Superseded):
        patch.setattr(store.ledger, "row", read_just_before_the_farewell)
        standby.run()
    standby.run()
    assert store.list_ids() == []


def test_a_displaced_relay_does_not_advise_undoing_the_deployment(db):
    old = Inspection(db.install(WIDE).store(WIDE))
    sql.install(db.engine, NARROW)
    with pytest.raises(ConfigError, match="unless relays with a new definition are starting, run"):
        old.run()
    db.store(NARROW)
    with pytest.raises(Superseded, match="have taken over$"):
        old.run()


@pytest.mark.parametrize(
    ("times", "is_unanswered"),
    [(range(13), False), (range(14), True), ([0, 1, 2, 3, 4, 60, 61], False)],
    ids=["young", "old", "outage"],
)
def test_a_challenge_does_not_age_while_the_database_is_out_of_reach(times, is_unanswered):
    challenge = _inspector._Challenge()
    answers = [challenge.is_unanswered("token", now) for now in times]
    assert answers[-1] == is_unanswered
