"""Following all that has a label."""

import json
import threading
import tracemalloc
import uuid

import pytest

from pyamqprpc import CallTimeout, Change, ConfigError, EncodeError, NotSubscribed, Resource, rpc
from pyamqprpc._push.labels import Selector
from pyamqprpc._push.resource import Value
from pyamqprpc._push.watching.store import Entry, Store
from tests.kit import wait_until

from .kit import settle, why_get_times_out

H1 = {"host": "h1"}
H2 = {"host": "h2"}


def test_label_values_become_tuples_of_text_and_none_is_no_label():
    id = uuid.UUID(int=1)
    given = {"a": "x", "b": 7, "c": id, "d": ["y", 1, None, "y"], "e": None, "f": [], "g": ""}
    assert Resource("r", 1, None, given).labels == {
        "a": ("x",),
        "b": ("7",),
        "c": (str(id),),
        "d": ("y", "1"),
        "g": ("",),
    }
    assert Resource("r", 1, None).labels == {}


@pytest.mark.parametrize(
    ("labels", "why"),
    [
        ({"load": [0.5]}, "label 'load' must be text, an int, a UUID"),
        ({"a=b": "c"}, "name must be text without '='"),
        (["host"], "labels must be a dict"),
    ],
)
def test_a_label_that_has_no_exact_text_is_refused(labels, why):
    with pytest.raises(EncodeError, match=why):
        Resource("r", 1, None, labels)


def test_a_label_is_followed_through_creation_moves_and_deletion(routed, admin):
    first = routed.source.put("a", **H1)
    watch = routed.watch("", labels=[H1])
    assert watch.snapshot() == {"a": first}
    created = routed.update("d", **H1)
    routed.expect(watch, [Change("d", None, created)], **H1)
    moved_here = routed.update("b", **H1)
    routed.expect(watch, [Change("b", None, moved_here)], **H1)
    routed.update("a", **H2)
    routed.update("b", host=None)
    del routed.source.rows["d"]
    routed.publisher.delete("d")
    gone = [Change(old.id, old, None) for old in (first, moved_here, created)]
    routed.expect(watch, gone, **H1)
    with pytest.raises(NotSubscribed, match="'a' is not subscribed, and has no label that is"):
        watch.get("a")
    wait_until(lambda: len(routed.bound_ids(admin)) == 2)  # the label, and the key for any label
    watch.unsubscribe(**H1)
    wait_until(lambda: routed.bound_ids(admin) == [])
    assert routed.resyncs() == {}
    assert routed.metric("source_contradictions_total") == 0


def test_updates_within_followed_labels_are_single_changes_and_need_no_fetch(routed):
    old = routed.source.put("a", **H1, net=1)
    watch = routed.watch("", labels=[H1, H2, {"net": 1}])
    asked = len(routed.source.asked)
    for host in ("h1", "h2"):
        new = routed.update("a", host=host, net=1)
        routed.expect(watch, [Change("a", old, new)], net="1")
        old = new
    assert len(routed.source.asked) == asked
    assert routed.metric("event_lag_seconds_count") == 2
    assert routed.metric("discarded_messages_total") == 0


def test_a_follower_receives_and_resyncs_only_what_has_its_label(routed):
    odd = ["#", "*", "a.b", "", "x=y", "é" * 300, "\ud800"]
    look_alikes = ["host=#", "pyamqprpc:label:host=#", "pyamqprpc:label:any", "%label.any"]
    watch = routed.watch("", labels=[{"host": value} for value in odd])
    by_id = routed.watch(look_alikes[:1], on_change=None)
    for value in ["h2", "a", "a.b.c", "é" * 299]:
        routed.update("other", host=value)
    for id in look_alikes[1:]:
        routed.update(id)
    wanted = {str(n): routed.update(n, host=value) for n, value in enumerate(odd)}
    wait_until(lambda: watch.snapshot() == wanted)
    assert routed.metric("event_lag_seconds_count") == len(odd)
    assert by_id.snapshot() == {}
    settle(watch)
    routed.source.asked.clear()
    routed.source.listings.clear()
    watch.resync()
    assert watch.wait_synced()
    assert set(routed.source.times_asked()) == set(wanted)
    assert {label["host"] for label in routed.source.listings} == set(odd)


def test_changed_travels_by_its_labels_and_without_them_reaches_every_follower(routed, admin):
    watch = routed.watch("", labels=[H1])
    source = routed.source
    publisher = routed.publisher
    publisher.changed(source.put("a", **H2).id, labels=H2)
    publisher.changed("c", labels={})
    publisher.changed(source.put("b", **H1).id, labels=H1)
    routed.expect(watch, [Change("b", None, source.rows["b"])], **H1)
    assert set(source.times_asked()) == {"b"}
    publisher.changed("a")
    publisher.changed(source.put("d", **H1).id)
    routed.expect(watch, [Change("d", None, source.rows["d"])], **H1)
    assert source.times_asked()["a"] == 1
    assert {"a", "b", "d"} & set(routed.bound_ids(admin)) == {"b", "d"}


def test_an_update_too_large_for_a_message_still_reaches_its_labels_followers(scene):
    watch = scene.watch("", labels=[H1])
    small = scene.connect(max_message_bytes=1024).publisher("groups")
    large = scene.update("a", "x" * 2000, small, **H1)
    many_labels = scene.update("b", None, small, **H1, tags=list(range(500)))
    scene.expect(watch, [Change("a", None, large), Change("b", None, many_labels)], **H1)


def test_a_resync_reports_the_arrivals_and_departures_that_an_outage_hid(routed):
    left = routed.source.put("a", **H1)
    watch = routed.watch("", labels=[H1])
    with routed.link.outage():
        wait_until(lambda: not watch.synced)
        routed.update("a", **H2)
        came = routed.update("b", **H1)
        assert routed.publisher.flush()
    routed.expect(watch, [Change("a", left, None), Change("b", None, came)], **H1)
    routed.update("b", **H2)
    routed.expect(watch, [Change("b", came, None)], **H1)


def test_label_subscriptions_are_counted_and_unsubscribing_causes_no_change(scene):
    for id, hosts in {"a": "h1", "b": ["h1", "h2"], "c": "h1"}.items():
        scene.source.put(id, host=hosts)
    watch = scene.watch("c", labels=[H1, H1, H2])
    for left in ("abc", "bc"):
        watch.unsubscribe(**H1)
        assert sorted(watch.snapshot()) == list(left)
    watch.unsubscribe("c", "b")
    assert sorted(watch.snapshot()) == ["b"]
    assert watch.wait_handled()
    assert scene.changes == []


def test_get_waits_for_a_labels_first_listing(scene):
    scene.source.put("a", **H1)
    answer = threading.Event()
    watch = scene.watch(
        "",
        served=False,
        list_ids=lambda **label: answer.wait(30) and scene.source.list_ids(**label),
    )
    watch.subscribe(**H1)
    with pytest.raises(CallTimeout):
        watch.get("a", timeout=0.05)
    assert not watch.synced
    answer.set()
    assert watch.get("a") == scene.source.rows["a"]


def test_snapshot_has_only_what_has_all_the_labels(scene):
    net = uuid.UUID(int=7)
    for id, host, nets in [("a", "h1", [net, 2]), ("b", "h1", 2), ("c", "h2", net)]:
        scene.source.put(id, host=host, net=nets)
    watch = scene.watch(everything=True)
    assert watch.snapshot(host="h1") == scene.source.having(host="h1")
    assert list(watch.snapshot(host="h1", net=net)) == ["a"]
    assert watch.snapshot(host="h3") == watch.snapshot(colour="red") == {}
    scene.update("a", net=2)
    wait_until(lambda: list(watch.snapshot(host="h1")) == ["b"])
    assert sorted(watch.snapshot(net=2)) == ["a", "b"]


def test_a_label_that_the_source_does_not_know_is_an_error_and_holds_up_no_other(scene):
    scene.source.put("a", **H1)
    functions = {
        "fetch": scene.source.fetch,
        "list_ids": lambda host: scene.source.having(host=host).keys(),
    }
    scene.publisher = scene.connect().publisher("groups", **functions)
    watch = scene.watch("")
    watch.subscribe(hots="h1")
    watch.subscribe(**H1)
    assert watch.get("a") == scene.source.rows["a"]
    wait_until(lambda: "hots" in why_get_times_out(watch, "b", timeout=0))
    assert not watch.synced
    watch.unsubscribe(hots="h1")
    assert watch.wait_synced()


def test_a_subscription_that_cannot_work_is_refused_with_the_reason(scene):
    watch = scene.watch("")
    for value in (["h1", "h2"], None):
        with pytest.raises(EncodeError, match="label 'host' must be text"):
            watch.subscribe(host=value)
    with pytest.raises(ConfigError, match="needs list_ids= too"):
        scene.agent.watch("groups", fetch=scene.source.fetch).subscribe(**H1)


def test_a_listed_id_that_no_routing_key_can_hold_harms_no_other(scene):
    for id in ("a", "x" * 300):
        scene.source.put(id, **H1)
    assert scene.watch("", labels=[H1]).snapshot() == scene.source.having(**H1)


def test_an_event_with_labels_is_one_message_for_each_documented_key(routed, admin):
    keys = {
        "direct": ["pyamqprpc:label:host=h.1", "pyamqprpc:label:any", ""],
        "topic": [f"pyamqprpc.groups.{end}" for end in ("%label.host=h%2E1", "%label.any", "*")],
    }[routed.routing]
    publisher = routed.agent.publisher("groups")
    for queue, key in zip(("label", "any", "all"), keys, strict=True):
        admin.bind(admin.declare_queue(queue), routed.exchange, key)
    publisher.update(Resource("a", 1, None, {"host": "h.1", "net": [1, 2]}))
    publisher.changed("a")
    assert publisher.flush()
    assert [admin.depth(queue) for queue in ("label", "any", "all")] == [1, 1, 2]
    assert json.loads(admin.get("label").body)["labels"] == {"host": ["h.1"], "net": ["1", "2"]}
    assert routed.metric("publishes_total", kind="event") == 2


def test_a_fetched_row_with_no_labels_field_is_a_failed_fetch_and_no_move_away(scene):
    class PublisherWithoutLabels:
        @rpc
        def fetch(self, ids, limit):
            return {"answered": len(ids), "resources": [{"id": "a", "revision": 9, "data": 0}]}

    old = scene.source.put("a", **H1)
    watch = scene.watch("", labels=[H1])
    scene.connect().serve("pyamqprpc.groups.fetch", PublisherWithoutLabels())
    scene.publisher.close()
    scene.connect().publisher("groups").changed("a")
    wait_until(lambda: "labels" in watch._syncer.last_failure)
    assert watch.get("a") == old


@pytest.mark.parametrize("sharing", [1, 2, 50])
def test_a_label_costs_at_most_300_bytes_an_id(sharing):
    ids = [str(uuid.UUID(int=n)) for n in range(3000)]

    def size(labels):
        tracemalloc.start()
        try:
            store = Store(lambda *_: None)
            for n, id in enumerate(ids):
                store.entries[id] = Entry()
                store.put(id, Value(1, "0", labels(n)), 0)
            return tracemalloc.get_traced_memory()[0], store
        finally:
            tracemalloc.stop()

    used, store = size(lambda n: (f"network={ids[n // sharing]}",))
    assert len(store.values([Selector(f"network={ids[0]}")])) == sharing
    assert used - size(lambda n: ())[0] <= 300 * len(ids)
