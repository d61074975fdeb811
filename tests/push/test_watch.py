"""Subscribing, reading and fetching."""

import gc
import json
import threading
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyamqprpc import (
    CallTimeout,
    Change,
    Closed,
    ConfigError,
    EncodeError,
    NotSubscribed,
    Resource,
    rpc,
)
from tests.kit import Echo, wait_until

from .kit import settle


@pytest.mark.parametrize("everything", [False, True], ids=["subscribed", "everything"])
def test_a_watch_follows_an_id_through_updates_a_delete_and_its_recreation(routed, everything):
    watch = routed.watch(everything=everything)
    source = routed.source
    publisher = routed.publisher
    assert watch.get("d") is None
    created = routed.update("d", {"big": 2**70, "text": "é\U0001f407"})
    routed.expect(watch, [Change("d", None, created)])
    for data in ({"big": -(2**70), "text": "é\U0001f407"}, ["\ud800", 1.0, 1e300], None):
        old = created
        created = routed.update("d", data)
        routed.expect(watch, [Change("d", old, created)])
    changed = source.put("d", [1])
    publisher.changed("d")
    routed.expect(watch, [Change("d", created, changed)])
    del source.rows["d"]
    publisher.delete("d")
    routed.expect(watch, [Change("d", changed, None)])
    assert watch.get("d") is None
    routed.expect(watch, [Change("d", None, routed.update("d"))])
    routed.expect_push(watch)
    assert routed.resyncs() == {}


def test_late_events_from_a_second_publisher_change_nothing(routed):
    watch = routed.watch()
    source = routed.source
    late = routed.connect().publisher("groups", **source.functions)
    old_a = source.rows["a"]
    old_b = source.rows.pop("b")
    routed.publisher.delete("b")
    routed.expect(watch, [Change("a", old_a, routed.update("a")), Change("b", old_b, None)])
    late.update(old_a)
    late.update(old_b)
    late.delete("c")
    wait_until(lambda: routed.metric("event_lag_seconds_count") == 5)
    routed.expect(watch, [])
    assert routed.metric("discarded_messages_total", reason="old_revision") == 1


def test_modifying_the_data_that_a_watch_returned_leaves_its_cache_alone(scene):
    scene.source.put("a", {"rules": [22]})
    seen = []
    watch = scene.watch("a", on_change=lambda change: seen.append(change.new.data["rules"].pop()))
    wait_until(lambda: seen)
    watch.get("a").data["rules"].clear()
    watch.snapshot()["a"].data.clear()
    assert watch.get("a").data == {"rules": [22]}


def test_subscribing_binds_then_fetches_and_then_fetches_once_more(routed, admin, timings):
    timings.second_fetch_after = 1
    bound = []

    def fetch(ids):
        bound.append(routed.bound_ids(admin))
        answer = routed.source.fetch(ids)
        if len(bound) == 1:
            routed.source.put("a", "its event missed the new binding")
        return answer

    watch = routed.watch("a", served=False, fetch=fetch, on_change=None)
    assert bound == [["a"], ["a"]]
    assert watch.get("a") == routed.source.rows["a"]


def test_get_and_synced_wait_for_the_first_fetch_only(scene, timings):
    timings.second_fetch_after = 1000
    answer = threading.Event()
    scene.source.before_fetch = lambda ids: answer.wait(30)
    watch = scene.watch("", served=False)
    watch.subscribe("a")
    assert not watch.synced
    assert watch.snapshot() == {}
    with pytest.raises(CallTimeout, match="groups: no answer for 'a' within 0.1 s"):
        watch.get("a", timeout=0.1)
    with pytest.raises(NotSubscribed, match="'b' is not subscribed"):
        watch.get("b")
    answer.set()
    assert watch.get("a") == scene.source.rows["a"]
    assert watch.synced
    assert scene.source.asked == [["a"]]


def test_a_delete_that_cannot_be_confirmed_keeps_the_value_and_ends_synced(scene):
    watch = scene.watch()
    scene.source.before_fetch = lambda ids: 1 / 0
    old = scene.source.rows.pop("a")
    scene.publisher.delete("a")
    wait_until(lambda: not watch.synced)
    assert watch.get("a") == old
    scene.source.before_fetch = lambda ids: None
    scene.expect(watch, [Change("a", old, None)])


@pytest.mark.parametrize("everything", [False, True], ids=["subscribed", "everything"])
def test_an_agent_may_start_before_its_server(scene, everything):
    watch = scene.agent.watch("groups", everything=everything)
    watch.subscribe("a")
    wait_until(lambda: scene.metric("resync_failures_total"))
    with pytest.raises(CallTimeout, match="Unavailable"):
        watch.get("a", timeout=0)
    assert scene.publisher.flush()
    assert watch.get("a") == scene.source.rows["a"]


def test_a_watch_may_be_made_during_an_outage(scene):
    assert scene.publisher.flush()
    assert scene.agent.connected
    with scene.link.outage():
        wait_until(lambda: not scene.agent.connected)
        watch = scene.agent.watch("groups")
        watch.subscribe("a")
        with pytest.raises(CallTimeout, match="out of reach"):
            watch.get("a", timeout=0)
    assert watch.get("a") == scene.source.rows["a"]


def test_an_agent_receives_only_its_own_ids_whatever_they_look_like(routed):
    wanted = ["#", "*", "a.b", "%2E", "é", str(uuid.UUID(int=1)), "7"]
    for id in wanted:
        routed.source.put(id)
    watch = routed.watch([*wanted[:5], uuid.UUID(int=1), 7])
    asked = len(routed.source.asked)
    for id in ["a", "b", ".", "a.b.c", "a%2Eb", *wanted]:
        routed.update(id, "new")
    wait_until(lambda: [change.id for change in routed.changes] == wanted)
    assert routed.metric("event_lag_seconds_count") == len(wanted)
    assert len(routed.source.asked) == asked
    assert watch.get(7) == routed.source.rows["7"]


def test_a_watch_of_everything_gets_no_event_of_another_type(routed):
    watch = routed.watch(everything=True)
    bus = routed.connect()
    for type in ("groups.x", "group"):
        other = bus.publisher(type)
        other.update(Resource("a", 99, None))
        assert other.flush()
    routed.expect_push(watch)
    assert routed.metric("discarded_messages_total") == 0


def test_subscriptions_are_counted_across_the_watches_of_a_bus(routed, admin):
    first = routed.watch("aabcd")
    second = routed.watch("bc", on_change=None)
    first.unsubscribe(*"abd", "never subscribed")
    wait_until(lambda: routed.bound_ids(admin) == list("abc"))
    assert set(first.snapshot()) == set("ac")
    assert routed.metric("subscriptions") == 4
    for id, watches in {"b": [second], "c": [first, second]}.items():
        new = routed.update(id)
        wait_until(lambda: all(watch.get(id) == new for watch in watches))  # noqa: B023
    assert routed.metric("event_lag_seconds_count") == 2
    second.close()
    wait_until(lambda: routed.bound_ids(admin) == list("ac"))
    first.unsubscribe(*"ac")
    wait_until(lambda: routed.bound_ids(admin) == [])
    assert routed.metric("subscriptions") == 0


def test_threads_that_subscribe_and_unsubscribe_leave_the_right_bindings(scene, admin):
    watches = [scene.watch("", on_change=None) for _ in range(2)]

    def churn(watch):
        for _ in range(50):
            watch.subscribe(*"abc")
            assert watch.get("a") == scene.source.rows["a"]
            watch.unsubscribe(*"abc")
        watch.subscribe("c")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, watches * 2))
    for watch in watches:
        settle(watch)
    wait_until(lambda: scene.bound_ids(admin) == ["c"])


def test_an_idle_watch_asks_nothing(scene):
    scene.watch(audit=None)
    asked = len(scene.source.asked)
    time.sleep(1)
    assert len(scene.source.asked) == asked


def test_five_types_share_one_event_queue(routed, admin):
    for type in "vwxyz":
        watch = routed.agent.watch(type, fetch=routed.source.fetch)
        watch.subscribe("a")
        assert watch.wait_synced()
    (queue,) = [q for q in admin.queues() if not q["name"].startswith("reply_")]
    assert queue["exclusive"] and queue["auto_delete"]
    routed.agent.close()
    wait_until(lambda: admin.queues() == [])


@pytest.mark.parametrize("served", [False, True], ids=["own fetch", "publisher's fetch"])
def test_a_fetch_that_fails_or_talks_nonsense_is_never_taken_for_a_delete(scene, served, caplog):
    rows = scene.source.rows

    def breaks_off():
        yield rows["a"]
        raise OSError("the database went away")

    nonsense = [
        breaks_off(),
        None,
        {},
        "",
        [{"id": "a"}],
        [Resource("not asked for", 1, None)],
        [Resource(id, 9, {1, 2}) for id in "abc"],
    ]
    answers = []

    def fetch(ids):
        return answers.pop() if answers else scene.source.fetch(ids)

    if served:
        scene.publisher = scene.connect().publisher("groups", fetch=fetch)
    watch = scene.watch("abc", served=served, **({} if served else {"fetch": fetch}))
    answers += nonsense
    watch.resync()
    scene.expect(watch, [])
    assert scene.metric("resync_failures_total") == len(nonsense)
    assert "failed, and will be retried" in caplog.text


def test_a_listing_that_leaves_ids_out_deletes_nothing(scene):
    listed = list("abc")
    watch = scene.watch(served=False, everything=True, list_ids=lambda: listed)
    listed.clear()
    watch.resync()
    scene.expect(watch, [])


def test_a_listing_that_never_advances_is_an_error(scene):
    class Stuck:
        @rpc
        def list_ids(self, after, limit, cursor=None):
            return {"ids": ["a"], "more": True, "cursor": "c"}

    scene.connect().serve("pyamqprpc.groups.fetch", Stuck())
    watch = scene.agent.watch("groups", everything=True)
    wait_until(lambda: scene.metric("resync_failures_total"))
    with pytest.raises(CallTimeout, match="does not get past 'a'"):
        watch.get("a", timeout=0)


def test_a_fetch_that_hangs_is_replaced_and_its_late_answer_ignored(scene, timings):
    timings.fetch_timeout = 0.2
    release = threading.Event()
    hung = []

    def fetch(ids):
        if hung:
            return scene.source.fetch(ids)
        hung.append(ids)
        release.wait(30)
        return []

    watch = scene.watch(served=False, fetch=fetch)
    assert scene.metric("resync_failures_total") >= 1
    release.set()
    wait_until(lambda: not watch._syncer.pool.unfinished)
    scene.expect_push(watch)


def test_one_id_whose_fetch_always_raises_holds_up_no_other(scene):
    def fail_on_13(ids):
        if "13" in ids:
            raise OSError("a bad row")

    good = {str(n): scene.source.put(n) for n in range(40) if n != 13}
    scene.source.before_fetch = fail_on_13
    watch = scene.watch("", on_change=None)
    watch.subscribe(*range(40))
    wait_until(lambda: watch.snapshot() == good)
    scene.publisher.changed(scene.source.put(14).id)
    wait_until(lambda: watch.get(14) == scene.source.rows["14"])
    assert not watch.synced
    with pytest.raises(CallTimeout):
        watch.get(13, timeout=0)
    watch.unsubscribe(13)
    assert watch.wait_synced()


@pytest.mark.parametrize("small", ["agent", "publisher"])
def test_a_resource_of_any_size_is_fetched_through_the_smallest_message_limit(scene, small):
    limits = {"agent": 2**20, "publisher": 2**20, small: 1024}
    scene.agent = scene.connect(registry=scene.registry, max_message_bytes=limits["agent"])
    bus = scene.connect(max_message_bytes=limits["publisher"])
    scene.publisher = bus.publisher("groups", **scene.source.functions)
    for n in range(60):
        scene.source.put(f'"{n:040}\\', '"\\é' * n)
    watch = scene.watch(everything=True)
    assert watch.snapshot() == scene.source.rows
    scene.expect(watch, [Change("a", watch.get("a"), scene.update("a", '\\"' * 2000))])
    assert scene.metric("resync_failures_total") == 0


def test_many_ids_are_fetched_in_chunks_while_calls_go_on(scene):
    for n in range(1200):
        scene.source.put(n)
    scene.connect().serve("echo", Echo())
    watch = scene.watch("", on_change=None)
    called = []
    echo = scene.agent.client("echo")
    scene.source.before_fetch = lambda ids: called.append(echo.call("echo"))
    watch.subscribe(*scene.source.rows)
    assert watch.wait_synced()
    assert watch.snapshot() == scene.source.rows
    assert max(map(len, scene.source.asked)) == 500
    assert 3 <= len(called) <= 12


def test_events_written_by_hand_are_taken_and_malformed_ones_are_counted(scene, admin):
    watch = scene.watch()

    def send(body):
        admin.publish(scene.exchange, "a", body)

    for junk in (b"\xff", "[]", {"type": "groups"}, {"type": "other", "id": "a"}):
        send(junk)
    old = watch.get("a")
    new = scene.source.put("a", {"x": 1})
    send({"type": "groups", "id": "a", "kind": "update", "revision": 4, "data": {"x": 1}})
    scene.expect(watch, [Change("a", old, new)])
    assert scene.metric("discarded_messages_total", reason="malformed") == 4
    deep = {"kind": "update", "time": 1, "revision": 99, "data": json.loads("[" * 300 + "]" * 300)}
    for odd in ({"kind": "renamed"}, {"kind": "update", "revision": "9", "data": 1}, deep):
        change = Change("a", watch.get("a"), scene.source.put("a"))
        send(json.dumps({"type": "groups", "id": "a", **odd}))
        scene.expect(watch, [change])


@pytest.mark.parametrize("first", ["publisher", "watch"])
def test_a_publisher_or_watch_with_another_routing_than_its_peers_is_refused(routed, first):
    second = {"publisher": "watch", "watch": "publisher"}[first]
    getattr(routed.connect(), first)("groups")
    other = routed.connect(routing={"direct": "topic", "topic": "direct"}[routed.routing])
    for _ in range(2):
        with pytest.raises(ConfigError, match="needs the same routing"):
            getattr(other, second)("groups")
    assert other.watch("ports").synced


def test_a_watch_that_may_not_bind_raises_a_config_error(scene, admin):
    assert scene.publisher.flush()
    with pytest.raises(ConfigError, match="pyamqprpc.groups"):
        scene.connect(admin.add_user(read="^(events_|reply_|amq)")).watch("groups")


def test_a_watch_needs_no_right_to_publish_events(scene, admin):
    scene.agent = scene.connect(admin.add_user(write=r"^(events_|amq\.)"), registry=scene.registry)
    watch = scene.watch(served=False)
    scene.connect().publisher("groups").close()
    scene.update("a")
    wait_until(lambda: watch.snapshot() == scene.source.rows)


def test_a_bad_id_subscribes_to_nothing(scene):
    watch = scene.watch("")
    for bad, why in [("", "empty"), ("é" * 128, "256 bytes"), (["b"], "must be text")]:
        with pytest.raises(EncodeError, match=why):
            watch.subscribe("a", bad)
    assert scene.metric("subscriptions") == 0


def test_closing_ends_waits_and_threads_and_frees_the_cache(scene, timings):
    # A cancelled timer must not keep the cache until its time comes.
    timings.fetch_timeout = 1000
    scene.source.before_fetch = lambda ids: 1 / 0
    watch = scene.watch("")
    watch.subscribe("a")
    freed = weakref.ref(watch._cache)
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(watch.get, "a"), pool.submit(watch.wait_synced)]
        wait_until(lambda: scene.metric("resync_failures_total"))
        watch.close()
        assert [type(wait.exception()) for wait in waits] == [Closed, Closed]
    watch.close()
    assert not watch.synced
    ours = ("pyamqprpc-watch-groups", "pyamqprpc-fetch-groups")
    wait_until(lambda: not [t for t in threading.enumerate() if t.name.startswith(ours)])
    del watch, waits
    wait_until(lambda: (gc.collect(), freed() is None)[1])


def test_closed_watches_of_many_types_leave_no_channel_or_binding(routed, admin):
    def watch_and_close(type):
        with routed.agent.watch(type, fetch=lambda ids: [], list_ids=lambda host: []) as watch:
            watch.subscribe("a", host="h1")
            assert watch.wait_synced()

    def held():
        queues = [b for b in admin.bindings() if b["destination_name"].startswith("events_")]
        return len(admin.channels()), len(queues)

    def steadily_held():
        first = held()
        return first if first == held() else None

    # The first marker opens a channel, so it must not come while the test counts them.
    routed.agent = routed.connect(registry=routed.registry, heartbeat=600)
    kept = routed.watch(served=False)
    before = wait_until(steadily_held)
    for type in [*"abcdefgh", *"aaaa", "groups"]:
        watch_and_close(type)
    wait_until(lambda: held() == before)
    routed.expect_push(kept, routed.connect().publisher("groups"))
    kept.close()
    wait_until(lambda: not [q for q in admin.queues() if q["name"].startswith("events_")])
    wait_until(lambda: not [e for e in admin.exchanges() if e["name"].startswith("events_")])
    routed.expect_push(routed.watch())


INTERRUPTED_READER = """
import signal, threading, pyamqprpc
from pyamqprpc.testing import FakeSource

bus = pyamqprpc.connect("memory://")
FakeSource(bus, "ports").put("p", None)
watch = bus.watch("ports", everything=True)
assert watch.wait_synced()
signal.signal(signal.SIGALRM, signal.default_int_handler)
lock = threading.RLock()

def take_a_bare_lock():
    with lock:
        pass

def is_free_after_interrupts(read, patience):
    for _ in range(200):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0005)
            while True:
                read()
        except KeyboardInterrupt:
            pass
    other = threading.Thread(target=read, daemon=True)
    other.start()
    other.join(patience)
    return not other.is_alive()

if not is_free_after_interrupts(take_a_bare_lock, patience=2):
    print("unsafe interpreter")
elif is_free_after_interrupts(lambda: watch.get("p"), patience=10):
    print("free")
else:
    print("blocked")
"""


def test_ctrl_c_during_a_read_leaves_the_watch_usable(spawn):
    outcome = spawn(INTERRUPTED_READER).readline()
    if outcome == "unsafe interpreter":
        pytest.skip("in this Python, as in 3.14, Ctrl-C can leave the lock of any `with` taken")
    assert outcome == "free"
