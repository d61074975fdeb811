"""Relays on MariaDB and MySQL vouch for each other, so that a start or a gap causes no resync."""

import os

import pytest

from pyamqprpc import ConfigError
from pyamqprpc.sql import _vigil
from pyamqprpc.sql._inspector import Inspection
from pyamqprpc.sql._vigil import CLOSED, SOUND, WAITING, RosterEntry, Sighting, Vigil
from tests.kit import wait_until

from .kit import add, asks_for_resync, data_of, group, on_mariadb
from .models import Group, Rule, groups

QUIET = Sighting(gaps=1, alarms=[0])


def entry(relay, state, *vouched, age=1):
    return RosterEntry(relay, f"token of {relay}", state, vouched, age)


@pytest.mark.parametrize(
    ("others", "must_resync"),
    [
        ([], True),
        ([entry("a", SOUND)], False),
        ([entry("a", SOUND, age=8)], True),
        ([entry("a", SOUND, age=-8)], True),
        ([entry("a", CLOSED)], True),
        ([entry("a", WAITING)], True),
        ([entry("a", WAITING), entry("b", CLOSED, "token of a")], False),
    ],
)
def test_a_new_relay_waits_only_for_one_that_can_vouch(others, must_resync):
    vigil, resyncs = Vigil().after(others, QUIET, "", must_resync=False)
    assert resyncs == vigil.is_sound == must_resync


@pytest.mark.parametrize(
    ("is_sound", "alarms", "vouched"),
    [(True, 0, ["token of b"]), (True, 1, ["token of b"]), (False, 0, [])],
)
def test_only_a_sound_relay_vouches_and_after_an_alarm_only_with_a_resync(
    is_sound, alarms, vouched
):
    before = Vigil("ours", is_sound, [], QUIET)
    others = [entry("a", SOUND), entry("b", WAITING)]
    vigil, resyncs = before.after(others, QUIET._replace(alarms=[alarms]), "", must_resync=False)
    assert (vigil.vouched, resyncs) == (vouched, bool(alarms))


def test_a_word_for_an_earlier_gap_does_not_cover_the_next():
    before = Vigil("ours", True, [], QUIET)
    _, resyncs = before.after([entry("a", CLOSED, "ours")], QUIET._replace(gaps=2), "", False)
    assert resyncs


def test_only_the_first_running_relay_deletes_old_entries():
    others = [entry("a", SOUND, age=601), entry("c", SOUND), entry("e", CLOSED, age=599)]
    assert [_vigil.forgotten(relay, others) for relay in "bd"] == [["a"], []]
    assert _vigil.forgotten("b", [entry("a", CLOSED, age=-601)]) == ["a"]


@pytest.fixture
def start(db):
    """Starts a relay's checks of the groups, which the test then repeats by hand."""

    def start():
        inspection = Inspection(db.transactions(groups))
        inspection.run(takes_over=True)
        return inspection

    db.install().commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    return start


@pytest.fixture
def resynced(db):
    """Says whether a resync has been asked for since it last said."""
    store = db.transactions(groups)
    return lambda: asks_for_resync(store)


@on_mariadb
def test_relays_that_replace_each_other_at_once_cause_no_resync(db, start, resynced):
    old = start()
    assert resynced()
    for _ in range(3):
        new = start()
        old.hand_over()
        old = new
    old.run()
    assert not resynced()
    old.hand_over()
    start()
    assert resynced()


@on_mariadb
@pytest.mark.parametrize("change", ["TRUNCATE rules", "ALTER TABLE rules FORCE"])
def test_a_relay_reports_what_came_before_the_start_of_one_for_which_it_vouches(
    db, start, resynced, change
):
    old = start()
    resynced()
    db.commit(change)
    new = start()
    assert not resynced()
    old.hand_over()
    assert resynced()
    new.run()
    assert not resynced()


@on_mariadb
def test_a_relay_that_dies_before_it_vouches_is_not_waited_for(db, start, resynced):
    start()
    resynced()
    new = start()
    new.run()
    assert not resynced()
    db.commit("UPDATE pyamqprpc_roster SET posted_at = posted_at - 601e6")
    new.run()
    assert resynced()
    assert db.count("roster") == 1


@on_mariadb
def test_a_relay_posts_no_entry_that_a_restore_is_about_to_insert(db, start):
    only = start()
    db.commit("CREATE TABLE dump SELECT * FROM pyamqprpc_roster", "DELETE FROM pyamqprpc_roster")
    only.run()
    db.commit("INSERT INTO pyamqprpc_roster SELECT * FROM dump")
    only.run()
    assert db.count("roster") == 2


@on_mariadb
def test_a_fault_that_ends_with_no_install_causes_a_resync(db, start, resynced):
    only = start()
    resynced()
    db.commit("CREATE TRIGGER later BEFORE DELETE ON groups FOR EACH ROW DO 1")
    with pytest.raises(ConfigError, match="runs after ours"):
        only.run()
    db.commit("DROP TRIGGER later")
    only.run()
    assert resynced()
    only.run()
    assert not resynced()


@on_mariadb
@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
def test_a_fork_of_the_only_relay_causes_a_resync(start, resynced):
    only = start()
    resynced()
    pid = os.fork()
    if not pid:
        os._exit(0)
    os.waitpid(pid, 0)
    only.run()
    assert resynced()


@on_mariadb
def test_lost_connections_and_a_restart_cause_no_resync_beside_another_relay(
    db, fleet, amqp_connect, mariadb, quick_checks
):
    def await_sound_relays(count, other_than=()):
        def tokens():
            rows = db.commit("SELECT token FROM pyamqprpc_roster WHERE state = 'sound'")
            return {token for (token,) in rows}

        wait_until(lambda: len(tokens()) == count and tokens() != other_than)
        return tokens()

    def await_a_post_of_each_relay():
        def posts():
            return set(db.commit("SELECT relay, posted_at FROM pyamqprpc_roster"))

        earlier = posts()
        wait_until(lambda: earlier.isdisjoint(posts()))

    db.commit(add(Group, id=1), add(Rule, port=80, group_id=1))
    first = fleet.relay(groups)
    watch = fleet.watch("groups")
    mariadb.add_user("relay")
    db.url = mariadb.url(user="relay")
    fleet.relay(groups, bus=amqp_connect(), engine=db.new_engine())
    tokens = await_sound_relays(2)
    mariadb.disconnect_clients("relay")
    # Each lost connection may be a gap of its own, and a whole look after the last finds them all.
    for _ in range(2):
        await_a_post_of_each_relay()
    await_sound_relays(2, other_than=tokens)
    first.close()
    fleet.relay(groups)
    await_sound_relays(2)
    db.commit(add(Rule, port=22, group_id=1))
    wait_until(lambda: data_of(watch) == {"1": group(22, 80)})
    assert fleet.resyncs() == 0
    db.commit("TRUNCATE rules")
    wait_until(lambda: data_of(watch) == {"1": group()})
