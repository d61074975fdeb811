"""What a publisher sends, refuses and holds back."""

import json
import time
from datetime import date

import pytest

from pyamqprpc import Closed, ConfigError, EncodeError, Resource
from pyamqprpc.testing import Broker
from tests.kit import wait_until

from .kit import settle


def test_each_change_reaches_its_id_and_its_type_in_the_documented_format(routed, admin):
    publisher = routed.connect(max_message_bytes=1024).publisher("groups")
    key, every = {
        "direct": ("a.b", ""),
        "topic": ("pyamqprpc.groups.a%2Eb", "pyamqprpc.groups.*"),
    }[routed.routing]
    admin.bind(admin.declare_queue("one"), routed.exchange, key)
    admin.bind(admin.declare_queue("all"), routed.exchange, every)
    publisher.update(Resource("a.b", 7, {"x": None}))
    publisher.delete("a.b")
    publisher.changed("a.b")
    publisher.update(Resource("a.b", 8, "x" * 1024))
    assert publisher.flush()
    assert [admin.depth("one"), admin.depth("all")] == [4, 4]
    subject = {"type": "groups", "id": "a.b", "time": pytest.approx(time.time(), abs=200)}
    assert [json.loads(admin.get("one").body) for _ in range(4)] == [
        {**subject, "kind": "update", "revision": 7, "data": {"x": None}},
        {**subject, "kind": "delete"},
        {**subject, "kind": "changed"},
        {**subject, "kind": "changed", "labels": {}},
    ]


@pytest.mark.parametrize("data", [None, "x" * 200_000], ids=["small", "large"])
def test_an_event_is_one_message_only_where_the_broker_routes_that_quickly(
    scene, amqp_broker, admin, data
):
    publisher = scene.publisher
    keys = ["a", "", "pyamqprpc:label:host=h1"]
    admin.declare_queue("all keys")
    for key in keys:
        admin.bind("all keys", scene.exchange, key)
    publisher.update(Resource("a", 1, data, {"host": "h1"}))
    assert publisher.flush()
    joins_keys = isinstance(amqp_broker, Broker) and amqp_broker.version >= (4, 0)
    assert admin.depth("all keys") == (1 if joins_keys else len(keys))


def test_an_event_reaches_more_labels_than_one_frame_could_name(scene, admin):
    publisher = scene.agent.publisher("groups")
    hosts = [f"{number:0230}" for number in range(700)]
    for host in (hosts[0], hosts[14], hosts[15], hosts[-1]):
        admin.bind(admin.declare_queue(host), scene.exchange, f"pyamqprpc:label:host={host}")
    publisher.update(Resource("a", 1, None, {"host": hosts}))
    assert publisher.flush()
    assert [admin.depth(hosts[index]) for index in (0, 14, 15, -1)] == [1, 1, 1, 1]
    assert scene.metric("publishes_total", kind="event", outcome="confirmed") == 1
    assert scene.metric("reconnects_total") == 0


def test_a_watch_that_binds_several_keys_of_an_update_takes_it_once(scene):
    watch = scene.watch(everything=True)
    other = scene.watch("a", on_change=None)
    asked = len(scene.source.asked)
    for _ in range(50):
        last = scene.update("a")
    wait_until(lambda: watch.get("a") == other.get("a") == last)
    assert scene.metric("event_lag_seconds_count") == 50
    assert len(scene.source.asked) == asked


def test_a_watch_ignores_the_probe_of_a_downlevel_publisher(scene, admin):
    watch = scene.watch(everything=True)
    admin.publish(scene.exchange, "", b'{"kind":"probe"}')
    scene.expect_push(watch)
    assert scene.metric("discarded_messages_total") == 0


def test_the_type_may_be_a_subclass_of_text(memory_bus):
    class Name(str):
        pass

    watch = memory_bus.watch("groups", fetch=lambda ids: [Resource("a", 1, "old")])
    watch.subscribe("a")
    settle(watch)
    memory_bus.publisher(Name("groups")).update(Resource("a", 2, "new"))
    wait_until(lambda: watch.get("a").data == "new")


def test_the_first_flush_waits_for_the_last_will(scene, admin):
    with scene.link.outage():
        publisher = scene.connect(scene.link.url, lazy=True).publisher("groups")
        assert not publisher.flush(0.1)
    assert publisher.flush()
    assert any(queue["name"].startswith("will_") for queue in admin.queues())


def test_publishing_declares_nothing(routed, amqp_broker, admin, timings):
    """The broker traces its own handling of each AMQP method, and counts the declares."""
    timings.will_renewal_busy = 300
    publisher = routed.publisher
    publisher.changed("opens the channel")
    assert publisher.flush()
    # This function handles only declares, binds and deletes.
    function = "{rabbit_channel, handle_method, 6}"

    def count():
        return amqp_broker.eval(f"element(2, erlang:trace_info({function}, call_count))")

    amqp_broker.eval(f"erlang:trace_pattern({function}, true, [call_count])")
    try:
        for n in range(500):
            publisher.update(Resource(n, 1, None))
        assert publisher.flush()
        assert count() == 0
        admin.declare_exchange("seen")
        assert count() == 1
    finally:
        amqp_broker.eval(f"erlang:trace_pattern({function}, false, [call_count])")


def test_what_an_outage_lost_or_held_back_is_sent_after_it_in_order(scene, admin):
    publisher = scene.agent.publisher("groups")
    admin.declare_queue("all")
    admin.bind("all", scene.exchange, "")
    publisher.changed(1)
    assert publisher.flush()
    scene.link.silence()
    publisher.changed(2)
    assert not publisher.flush(0.1)
    with scene.link.outage():
        wait_until(lambda: not scene.agent.connected)
        publisher.delete(3)
        publisher.update(Resource(4, 1, None))
        assert not publisher.flush(0.1)
    assert publisher.flush()
    assert [json.loads(admin.get("all").body)["id"] for _ in range(4)] == list("1234")
    assert scene.metric("publishes_total", kind="event", outcome="confirmed") == 4


def test_a_memory_alarm_delays_events_but_not_the_publisher(scene, amqp_broker):
    watch = scene.watch()
    with amqp_broker.memory_alarm():
        for _ in range(200):
            last = scene.update("a", "x" * 50_000)
        assert not scene.publisher.flush(0.1)
    assert scene.publisher.flush()
    wait_until(lambda: watch.get("a") == last)


def test_bad_ids_revisions_and_data_are_refused_with_the_reason(routed):
    publisher = routed.publisher
    for publish in (publisher.delete, publisher.changed, lambda id: routed.update(id)):
        for id, why in [
            ("", "must not be empty"),
            ("x" * 256, "the limit is 255"),
            ("\ud800", "not valid Unicode"),
            (None, "must be text"),
            (True, "must be text"),
            (b"a", "must be text"),
        ]:
            with pytest.raises(EncodeError, match=why):
                publish(id)
    for revision in ("1", 1.0, None, True):
        with pytest.raises(EncodeError, match="revision of 'a' must be an int"):
            Resource("a", revision, None)
    with pytest.raises(EncodeError, match=r"data of 'a'\['at'\] is of type date"):
        publisher.update(Resource("a", 1, {"at": date.min}))
    with pytest.raises(EncodeError, match="needs a Resource"):
        publisher.update({"id": "a"})
    publisher.changed("x" * (255 if routed.routing == "direct" else 238))
    assert publisher.flush()


def test_a_publisher_that_may_not_publish_raises_a_config_error_at_once(scene, admin):
    with pytest.raises(ConfigError, match="pyamqprpc.groups"):
        scene.connect(admin.add_user(write=r"^(will_|amq\.)")).publisher("groups")


def test_a_closed_publisher_refuses_events_and_leaves_no_channel(scene, admin):
    def cycle():
        with scene.agent.publisher("groups") as publisher:
            publisher.changed("a")
        return publisher

    cycle()
    channels = len(admin.channels())
    for _ in range(5):
        publisher = cycle()
    wait_until(lambda: len(admin.channels()) <= channels)
    publisher.close()
    with pytest.raises(Closed):
        publisher.changed("a")


def test_an_expected_error_of_a_fetch_is_logged_by_the_watcher_alone(memory_connect, caplog):
    def refuse(request):
        raise PermissionError("bad token")

    server = memory_connect(server_middleware=[refuse])
    server.publisher("groups", fetch=lambda ids: [], raises=[PermissionError])
    memory_connect().watch("groups").subscribe("a")
    wait_until(lambda: "bad token" in caplog.text)
    assert {record.levelname for record in caplog.records} == {"WARNING"}
    with pytest.raises(ConfigError, match="raises"):
        server.publisher("ports", raises=["PermissionError"])
