"""Each way to lose events, and the resync that follows it. Each begins after the second fetch."""

import sys
import threading
import time
from functools import partial

import pytest
from prometheus_client import CollectorRegistry

from pyamqprpc import Change, Resource
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._base.clock import monotonic
from pyamqprpc._push.events import REBIND_NOTICE
from pyamqprpc._push.publishing.publisher import outbox_of
from pyamqprpc.testing import Proxy
from tests.kit import broker_setting, metric, wait_until

from .kit import settle

both_modes = pytest.mark.parametrize("everything", [False, True], ids=["subscribed", "everything"])

PUBLISHER = """
import sys, pyamqprpc

bus = pyamqprpc.connect(routing=sys.argv[1], heartbeat=int(sys.argv[2]))
publisher = bus.publisher("groups")
print("ready")
exec(input())
"""


def wills_held(publisher):
    """How many wills the publisher has held on its present channel. Nothing public shows this."""
    return outbox_of(publisher)._buffer._will._held_tag or 0


@both_modes
def test_a_reconnect_causes_a_resync_that_reports_what_was_missed(routed, everything):
    watch = routed.watch(everything=everything)
    last_known = watch.get("a")
    with routed.link.outage():
        wait_until(lambda: not watch.synced)
        missed = routed.change_silently()
        assert watch.get("a") == last_known
        assert not watch.wait_synced(0)
        assert routed.metric("cache_stale_seconds") > 0
    assert watch.wait_synced()
    assert watch.snapshot() == routed.source.rows
    routed.expect(watch, missed)
    routed.expect_push(watch)
    assert routed.resyncs() == {"reconnect": 1}
    assert routed.metric("resync_duration_seconds_count") == 1
    assert routed.metric("cache_repairs_total") == routed.metric("cache_stale_seconds") == 0


def test_a_watch_resyncs_while_the_broker_still_holds_its_old_queue(scene):
    watch = scene.watch()
    missed = scene.change_silently()
    scene.link.drop_client_side()
    scene.expect(watch, missed)
    scene.expect_push(watch)


def test_watches_resync_and_get_events_again_after_a_broker_restart(
    scene, own_broker, amqp_connect
):
    by_topic = amqp_connect(routing="topic", exchange="other")
    publishers = [scene.publisher, by_topic.publisher("groups")]
    watch = scene.watch()
    other = by_topic.watch("groups", everything=True, **scene.source.functions)
    settle(other)
    missed = scene.change_silently()
    own_broker.restart()
    scene.expect(watch, missed)
    wait_until(lambda: other.snapshot() == scene.source.rows)
    settle(other)
    pushed = scene.source.put("c")
    for publisher in publishers:
        publisher.update(pushed)
    wait_until(lambda: watch.get("c") == other.get("c") == pushed)


def test_a_deleted_event_queue_is_made_again_and_causes_a_resync(routed, admin):
    watch = routed.watch()
    missed = routed.change_silently()
    admin.delete_queue(*[q["name"] for q in admin.queues() if q["name"].startswith("events_")])
    routed.expect(watch, missed)
    routed.expect_push(watch)
    assert routed.resyncs() == {"queue_lost": 1}


@pytest.mark.parametrize("finder", ["publisher", "subscriber", "new watch", "new publisher"])
def test_a_deleted_exchange_causes_a_resync_whoever_finds_it_missing(routed, admin, finder):
    watch = routed.watch()
    other = routed.connect().watch("groups")
    admin.delete_exchange(routed.exchange)
    missed = routed.change_silently()
    if finder == "publisher":
        routed.publisher.changed("unwatched")
    elif finder == "subscriber":
        other.subscribe("unwatched")
    elif finder == "new watch":
        routed.connect().watch("groups")
    else:
        routed.connect().publisher("groups")
    routed.expect(watch, missed)
    assert set(routed.resyncs()) == {"exchange_lost"}
    assert set(routed.bound_ids(admin)) >= set("abcd")


def test_a_deleted_topic_exchange_resyncs_the_watches_of_every_type(scene, admin):
    scene.connect.keywords["routing"] = "topic"
    watch = scene.watch()
    ports = scene.connect().publisher("ports")
    admin.delete_exchange("pyamqprpc_resources")
    missed = scene.change_silently()
    ports.changed("x")
    scene.expect(watch, missed)


@pytest.mark.parametrize("then", ["it publishes", "it publishes and closes", "another starts"])
def test_an_exchange_deleted_and_made_again_by_hand_causes_a_resync(routed, admin, then, timings):
    timings.will_renewal_busy = 0.1 if then == "it publishes" else 300
    publisher = routed.connect().publisher("groups")
    watch = routed.watch(served=False)
    admin.delete_exchange(routed.exchange)
    admin.declare_exchange(routed.exchange, routed.routing, durable=True)
    missed = routed.change_silently()
    if "publishes" in then:
        publisher.changed("a")
    if then != "it publishes":
        publisher.close()
    if then == "another starts":
        routed.connect().publisher("groups")
    routed.expect(watch, missed)
    assert routed.resyncs() == {"exchange_lost": 1}
    routed.expect_push(watch, routed.connect().publisher("groups"))


def test_an_exchange_that_is_restored_with_its_sentinel_causes_a_resync(routed, admin, timings):
    """An import of the broker's definitions restores both, but no watcher's bindings."""
    timings.will_renewal_busy = 0.1
    publisher = routed.connect().publisher("groups")
    watch = routed.watch(served=False)
    sentinel = f"{routed.exchange}:intact"
    admin.delete_exchange(routed.exchange)
    admin.declare_exchange(routed.exchange, routed.routing, durable=True)
    admin.declare_exchange(sentinel, "fanout", durable=True, auto_delete=True)
    with admin.channel() as channel:
        channel.exchange_bind(destination=routed.exchange, source=sentinel)
    missed = routed.change_silently()
    publisher.changed("a")
    routed.expect(watch, missed)
    assert routed.resyncs() == {"exchange_lost": 1}
    routed.expect_push(watch, publisher)


def test_a_publisher_that_starts_as_the_exchange_is_deleted_does_not_hide_the_loss(
    routed, admin, monkeypatch
):
    watch = routed.watch(served=False)
    bus = routed.connect()
    missed = []
    declare = Connection.declare

    async def delete_first(connection, entity):
        monkeypatch.setattr(Connection, "declare", declare)
        admin.delete_exchange(routed.exchange)
        missed.extend(routed.change_silently())
        await declare(connection, entity)

    # The deletion comes after the publisher has looked for the exchange and for its sentinel.
    monkeypatch.setattr(Connection, "declare", delete_first)
    publisher = bus.publisher("groups")
    publisher.changed("a")
    assert len(missed) == 3
    routed.expect(watch, missed)
    assert routed.resyncs() == {"exchange_lost": 1}
    routed.expect_push(watch, publisher)


def test_watches_catch_up_with_what_changed_between_an_unclean_close_and_the_next_publisher(scene):
    with pytest.raises(SystemExit), scene.connect() as bus:
        scene.publisher = bus.publisher("groups", **scene.source.functions)
        watch = scene.watch()
        sys.exit(0)
    wait_until(lambda: not watch.synced)
    missed = scene.change_silently()
    scene.connect().publisher("groups", **scene.source.functions)
    scene.expect(watch, missed)


@both_modes
def test_a_publisher_killed_between_commit_and_publish_causes_a_resync(routed, spawn, everything):
    child = spawn(PUBLISHER, routed.routing, "60")
    child.expect("ready")
    watch = routed.watch(everything=everything)
    missed = routed.change_silently()
    child.kill()
    routed.expect(watch, missed)
    assert routed.resyncs() == {"publisher_lost": 1}


@pytest.mark.parametrize(
    "last_words",
    [
        "1 / 0",
        "with bus: 1 / 0",
        "with publisher: raise SystemExit",
        r"exec('try: 1 / 0\nfinally: bus.close()')",
        "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)",
    ],
)
def test_a_publisher_that_ends_uncleanly_causes_a_resync(scene, spawn, last_words):
    # Only a stopped process needs a short heartbeat, which a loaded machine could also miss.
    heartbeat = "1" if "SIGSTOP" in last_words else "60"
    child = spawn(PUBLISHER, "direct", heartbeat)
    child.expect("ready")
    watch = scene.watch()
    missed = scene.change_silently()
    child.send(last_words)
    scene.expect(watch, missed)
    assert scene.resyncs() == {"publisher_lost": 1}


def test_a_will_is_still_in_force_after_renewals_and_a_reconnect(scene, amqp_url, admin, timings):
    timings.will_renewal_idle = 0.02
    with Proxy(amqp_url) as link:
        bus = scene.connect(link.url)
        publisher = bus.publisher("groups")
        watch = scene.watch(served=False)
        wait_until(lambda: wills_held(publisher) > 3)
        scene.expect_push(watch, publisher)
        assert scene.resyncs() == {}
        # In the middle of a renewal there are two wills, so this may cause two resyncs.
        link.cut()
        wait_until(lambda: link.accepted == 2 and bus.connected and scene.resyncs())
        assert publisher.flush()
        wait_until(lambda: wills_held(publisher) > 3)
        settle(watch)
        assert set(scene.resyncs()) == {"publisher_lost"}
        missed = scene.change_silently()
        with link.outage():
            scene.expect(watch, missed)
        bus.close()


def test_an_idle_publisher_renews_its_will_within_a_low_consumer_timeout(scene, amqp_broker):
    if amqp_broker.version >= (4, 3):
        pytest.skip("classic queues have no consumer timeout")
    with (
        broker_setting(amqp_broker, "consumer_timeout", 1500),
        broker_setting(amqp_broker, "channel_tick_interval", 100),
    ):
        publisher = scene.connect().publisher("groups")
        # A timeout closes the channel, so this many wills on one were all renewed in time.
        wait_until(lambda: wills_held(publisher) > 3)


def test_publishers_that_start_and_close_cleanly_cause_no_resync(routed, admin):
    watch = routed.watch(served=False)
    for close in ("publisher", "bus"):
        bus = routed.connect()
        publisher = bus.publisher("groups")
        change = Change("a", watch.get("a"), routed.update("a", close, publisher))
        (bus if close == "bus" else publisher).close()
        routed.expect(watch, [change])
    assert not [q for q in admin.queues() if q["name"].startswith("will_")]
    routed.expect_push(watch)
    assert routed.resyncs() == {}


def test_a_publisher_that_closes_without_flushing_causes_a_resync(scene, amqp_broker):
    registry = CollectorRegistry()
    publisher = scene.connect(registry=registry).publisher("groups")
    watch = scene.watch(served=False)
    with amqp_broker.memory_alarm():
        publisher.changed("unwatched")
        wait_until(lambda: metric(registry, "broker_blocked"))
        missed = scene.change_silently()
        publisher.changed("a")
        publisher.close(timeout=0.2)
    scene.expect(watch, missed)
    assert set(scene.resyncs()) == {"publisher_lost"}


def test_events_that_overflow_the_publishers_buffer_are_replaced_by_a_resync(
    routed, amqp_url, timings
):
    """The will has been and gone by then, so only the notice can bring the news."""
    timings.max_buffer_bytes = 10_000
    registry = CollectorRegistry()
    with Proxy(amqp_url) as link, routed.connect(link.url, registry=registry) as bus:
        publisher = bus.publisher("groups")
        watch = routed.watch(served=False)
        with link.outage():
            wait_until(routed.resyncs)
            settle(watch)
            missed = routed.change_silently()
            for id in [*"abd", *range(1000)]:
                publisher.changed(id)
            assert not publisher.flush(0.2)
            wait_until(lambda: metric(registry, "publishes_total", outcome="not_sent") > 950)
        assert publisher.flush()
        routed.expect(watch, missed)
    assert set(routed.resyncs()) == {"publisher_lost"}
    assert metric(registry, "publishes_total", kind="event") == 1003


def test_a_refused_event_is_replaced_by_a_notice_that_is_sent_until_confirmed(
    scene, admin, timings
):
    timings.notice_retry = 0.05
    watch = scene.watch()
    admin.declare_queue("full", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    admin.bind("full", scene.exchange, "unwatched")
    admin.bind("full", "amq.direct", "pyamqprpc.resync.pyamqprpc.groups")
    missed = scene.change_silently()
    scene.publisher.changed("unwatched")
    wait_until(lambda: scene.resyncs().get("publisher_lost", 0) > 1)
    assert not scene.publisher.flush(0)
    admin.delete_queue("full")
    assert scene.publisher.flush()
    scene.expect(watch, missed)


@pytest.mark.parametrize("key", ["a", "", "pyamqprpc:label:host=h1"])
def test_an_event_counts_once_as_refused_whichever_of_its_keys_is(scene, admin, key):
    scene.watch(served=False)
    publisher = scene.agent.publisher("groups")
    admin.declare_queue("full", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    admin.bind("full", scene.exchange, key)
    scene.update("a", publisher=publisher, host="h1")
    assert publisher.flush()
    assert scene.metric("publishes_total", kind="event") == 1
    assert scene.metric("publishes_total", kind="event", outcome="refused") == 1
    wait_until(lambda: scene.resyncs() == {"publisher_lost": 1})


@both_modes
def test_a_manual_resync_binds_and_fetches_everything_again(routed, admin, everything):
    watch = routed.watch(everything=everything)
    admin.delete_exchange(routed.exchange)
    admin.declare_exchange(routed.exchange, routed.routing, durable=True)
    missed = routed.change_silently()
    watch.resync()
    assert watch.wait_synced()
    assert watch.snapshot() == routed.source.rows
    routed.expect(watch, missed)
    assert routed.resyncs() == {"manual": 1}
    assert len(routed.bound_ids(admin)) == (1 if everything else 4)


def test_a_resync_waits_out_its_jitter_unless_asked_for(scene, timings):
    watch = scene.watch(served=False)
    timings.resync_jitter = 1e9
    asked = len(scene.source.asked)
    scene.link.cut()
    wait_until(scene.resyncs)
    assert not watch.wait_synced(0.5)
    assert len(scene.source.asked) == asked
    watch.resync()
    assert watch.wait_synced()


@both_modes
def test_the_audit_repairs_and_counts_what_nobody_published(routed, everything):
    due = []
    missed = []

    def read(answer, *args):
        """The changes come just before an audit, so that this one audit finds them all."""
        if due and (answer == routed.source.list_ids or not everything):
            missed.extend(due.pop()())
        return answer(*args)

    source = {name: partial(read, answer) for name, answer in routed.source.functions.items()}
    watch = routed.watch(served=False, everything=everything, audit=0.3, **source)
    wait_until(lambda: routed.metric("resync_duration_seconds_count"))
    assert routed.metric("cache_repairs_total") == 0
    verified = routed.metric("cache_verified_timestamp_seconds")
    due.append(routed.change_silently)
    wait_until(lambda: routed.metric("cache_repairs_total") and len(routed.changes) == 3)
    assert routed.metric("cache_repairs_total") == 3
    assert sorted(routed.changes, key=lambda change: change.id) == missed
    assert watch.snapshot() == routed.source.rows
    assert routed.metric("cache_verified_timestamp_seconds") > verified
    assert set(routed.resyncs()) == {"audit"}


def test_an_audit_that_repairs_binds_again_even_if_one_id_cannot_be_fetched(scene, admin):
    def fail_on_c(ids):
        if "c" in ids:
            raise OSError("a bad row")

    scene.watch(served=False, audit=0.3)
    scene.source.before_fetch = fail_on_c
    wait_until(lambda: scene.metric("resync_failures_total"))
    admin.delete_exchange(scene.exchange)
    scene.source.put("a", "missed")
    wait_until(lambda: scene.bound_ids(admin) == list("abcd"))
    assert scene.metric("cache_repairs_total") == 1


def test_an_audit_leaves_the_watch_synced_and_does_not_count_what_an_event_explains(scene):
    watch = scene.watch(audit=0.3)
    auditing = threading.Event()
    go_on = threading.Event()
    scene.source.before_fetch = lambda ids: (auditing.set(), go_on.wait(30))
    assert auditing.wait(30)
    assert watch.synced
    scene.publisher.changed(scene.source.put("a").id)
    wait_until(lambda: scene.metric("event_lag_seconds_count"))
    go_on.set()
    audits = scene.resyncs()["audit"]
    wait_until(lambda: scene.resyncs()["audit"] > audits + 5)
    assert watch.snapshot() == scene.source.rows
    assert scene.metric("cache_repairs_total") == 0


def test_a_source_restored_from_a_backup_wins_over_higher_revisions(scene):
    watch = scene.watch()
    for data in ("restored", "the same revision again"):
        old = watch.get("c")
        scene.source.rows["c"] = Resource("c", 1, data)
        scene.publisher.update(scene.source.rows["c"])
        scene.expect(watch, [Change("c", old, scene.source.rows["c"])])


def test_a_rebind_notice_that_crosses_a_refused_bind_still_ends_in_sync(scene):
    """The broker does not always answer our close of a channel that it is closing itself."""
    watch = scene.watch(served=False)
    link = watch._io
    bindings = watch._event_queue.bindings_by_type["groups"]

    def cross():
        """On the I/O thread, so that our close and our answer to the broker's leave together."""
        connection = link.connection
        bindings._channel.bind("no such queue", scene.exchange, "a")
        connection.flush()
        while b"NOT_FOUND" not in b"".join(connection.transport.input):
            connection.transport.poll(time.monotonic() + 1)
        bindings.on_notice(watch._route.rebind_key, REBIND_NOTICE)
        connection.dispatch(time.monotonic())

    for count in range(1, 60):
        link.soon(cross)
        wait_until(lambda: scene.resyncs() == {"exchange_lost": count})  # noqa: B023
    assert watch.wait_synced()


def test_a_publisher_whose_will_died_with_its_node_announces_its_return(scene, amqp_url, admin):
    with Proxy(amqp_url) as link, scene.connect(link.url) as bus:
        bus.publisher("groups")
        watch = scene.watch(served=False)
        link.silence()
        admin.delete_queue(*[q["name"] for q in admin.queues() if q["name"].startswith("will_")])
        missed = scene.change_silently()
        link.cut()
        link.restore()
        scene.expect(watch, missed)
        assert scene.resyncs() == {"publisher_lost": 1}


def test_resync_notices_in_a_row_are_merged_while_the_watch_is_not_synced(scene, admin, timings):
    watch = scene.watch(served=False)

    def announce(count):
        admin.publish("amq.direct", "pyamqprpc.resync.pyamqprpc.groups", {"kind": "resync"})
        wait_until(lambda: scene.resyncs() == {"publisher_lost": count})

    announce(1)
    settle(watch)
    timings.resync_jitter = 1000
    asked = len(scene.source.asked)
    for count in range(2, 6):
        announce(count)
    assert not watch.synced
    assert watch._cache.schedule.due(0) > monotonic() + 900
    assert len(scene.source.asked) == asked


@pytest.mark.parametrize("cause", ["request", "last close", "unclean close"])
def test_only_the_failures_of_publishers_lengthen_the_pause_of_a_resync(scene, timings, cause):
    """A relay asks for a resync after a `TRUNCATE`, and when it closes with no successor."""
    watch = scene.watch(served=False)
    bus = scene.connect()

    def announce(count):
        outbox = outbox_of(bus.publisher("groups"))
        if cause == "request":
            outbox.announce_loss()
        else:
            outbox.announce_close_if_last()
            outbox.close(30, clean=cause == "last close")
        wait_until(lambda: scene.resyncs() == {"publisher_lost": count})

    # Each pause outlasts the test, which ends it by hand. Nothing public shows its length.
    timings.resync_jitter = 1e6
    for count in range(1, 6):
        watch._syncer._pacer._start_at = monotonic()
        announce(count)
    steps = (watch._syncer._pacer._start_at - monotonic()) / timings.resync_jitter
    assert (steps > 3) == (cause == "unclean close")


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b'{"orderly": "no"}'])
def test_a_resync_notice_works_whatever_its_body(scene, admin, body):
    watch = scene.watch(served=False)
    missed = scene.change_silently()
    with admin.channel() as channel:
        channel.basic_publish("amq.direct", "pyamqprpc.resync.pyamqprpc.groups", body)
    scene.expect(watch, missed)


def test_a_large_watch_binds_again_only_once_the_broker_has_deleted_its_old_queue(
    scene, admin, timings
):
    def event_queues():
        return [q["name"] for q in admin.queues() if q["name"].startswith("events_")]

    # At this rate, four ids make a large watch.
    timings.racing_binds = 0.01
    watch = scene.watch(served=False)
    old = event_queues()
    scene.link.drop_client_side()
    wait_until(lambda: scene.metric("reconnects_total"))
    assert not watch.wait_synced(0.6)
    assert event_queues() == old
    admin.delete_queue(*old)
    assert watch.wait_synced()
