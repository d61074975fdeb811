"""What a service sees of calls and casts. Where it can, a test asks the stock driver too."""

import datetime
import decimal
import ipaddress
import itertools
import json
import math
import queue
import threading
import time
import uuid

import oslo_messaging
import pytest
from prometheus_client import REGISTRY

import pyamqprpc
from tests.fleet.peers import ALL_QUORUM, DEFAULT, DURABLE, NotFound, Ours, rabbit
from tests.kit import metric, wait_until

from .kit import DRIVER, STOCK, Compute, new_conf, queues

AT_LEAST_ONCE = oslo_messaging.TransportOptions(at_least_once=True)
VALUES = [
    *(None, 0, False, "", [], {}, 2**70, -(2**64), 1e308, math.nan, -math.inf),
    *('é\U0001f407"\\\n\x7f\0', "\ud800", "x" * 300_000, {"__type__": "uuid", "__value__": "x"}),
    datetime.datetime(2020, 1, 2, 3, 4, 5, tzinfo=datetime.timezone(datetime.timedelta(hours=2))),
    *(datetime.date(2020, 1, 2), uuid.UUID(int=7), decimal.Decimal("1.50"), b"bytes"),
    *({7}, (1, (2,)), {1: "a", None: "b"}, {"a": 1}.keys(), ipaddress.ip_address("10.0.0.7")),
    ValueError("as a value"),
]


def outcome(function, *args, **kwargs):
    """All that a caller can tell of a result or an error, but for the frames of a traceback."""
    try:
        return repr(function(*args, **kwargs))
    except Exception as error:
        names = [f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__]
        attributes = {key: value for key, value in vars(error).items() if key != "traceback"}
        text = str(error)
        return names, text.partition("Traceback")[0], "Traceback" in text, repr(attributes)


@pytest.fixture
def same_everywhere(cloud):
    """Runs `observe(client, endpoint)` for all four pairs of drivers, and returns what they saw."""

    def compare(observe, **options):
        endpoints = {scheme: cloud.serve(scheme, scheme, **options) for scheme in (STOCK, DRIVER)}
        clients = {scheme: cloud.client(scheme, **options) for scheme in (STOCK, DRIVER)}
        seen = {
            (caller, server): observe(clients[caller].prepare(server=server), endpoints[server])
            for caller, server in itertools.product(clients, endpoints)
        }
        assert seen == dict.fromkeys(seen, seen[STOCK, STOCK])
        return seen[DRIVER, DRIVER]

    return compare


def test_arguments_results_and_contexts_are_converted_as_by_the_stock_driver(same_everywhere):
    class Context:
        def to_dict(self):
            return {"roles": {"admin"}, "at": VALUES[15], 7: None, "msg_id": "x", "reply_q": "y"}

    def observe(client, endpoint):
        seen = [outcome(client.call, {}, "echo", value=VALUES)]
        for endpoint.result in (VALUES, None, 0):
            seen.append(outcome(client.call, {}, "give"))
        circle = []
        circle.append(circle)
        for unfit in (object(), b"\xff", {uuid.UUID(int=7): 1}, datetime.timedelta(1), circle):
            seen.append(outcome(client.call, {}, "echo", value=unfit)[0])
        return seen, client.prepare(call_monitor_timeout=30).call(Context(), "context")

    seen, context = same_everywhere(observe)
    assert seen[0] == seen[1] and "'2020-01-02T03:04:05.000000'" in seen[0]
    assert context == {
        "roles": ["admin"],
        "at": "2020-01-02T03:04:05.000000",
        "7": None,
        "client_timeout": 30,
    }


def test_errors_have_the_classes_texts_and_attributes_of_the_stock_driver(same_everywhere):
    def observe(client, endpoint):
        capped = client.prepare(version="1.5", version_cap="1.4")
        return {
            **{
                how: outcome(client.call, {}, "fail", how=how)
                for how in ("builtin", "allowed", "other")
            },
            "expected": outcome(client.call, {}, "miss"),
            "arguments": outcome(client.call, {}, "echo", valu=1),
            "unknown": outcome(client.call, {}, "reboot"),
            "private": outcome(client.call, {}, "_private"),
            "ping": outcome(client.call, {}, "oslo_rpc_server_ping"),
            "version": outcome(client.prepare(version="1.6").call, {}, "who"),
            "namespace": outcome(client.prepare(namespace="admin").call, {}, "who"),
            "cap": outcome(capped.call, {}, "who"),
        }

    classes = {
        case: seen[0][0].rpartition(".")[2] for case, seen in same_everywhere(observe).items()
    }
    assert classes == {
        "builtin": "KeyError",
        "allowed": "NotFound_Remote",
        "expected": "NotFound_Remote",
        "arguments": "TypeError",
        "cap": "RPCVersionCapError",
    } | dict.fromkeys(
        ("other", "unknown", "private", "ping", "version", "namespace"), "RemoteError"
    )


def test_serializers_see_every_value_and_context(same_everywhere):
    class Marking(oslo_messaging.Serializer):
        def serialize_entity(self, context, entity):
            return {"sent": entity}

        def deserialize_entity(self, context, entity):
            return ["got", entity]

        def serialize_context(self, context):
            return {"user": context}

        def deserialize_context(self, context):
            return context["user"].upper()

    def observe(client, endpoint):
        return client.call("ann", "echo", value=1), client.call("ann", "context")

    assert same_everywhere(observe, serializer=Marking()) == (
        ["got", {"sent": ["got", {"sent": 1}]}],
        ["got", {"sent": "ANN"}],
    )


def test_a_request_on_the_wire_is_that_of_the_stock_driver(cloud, admin):
    server = cloud.serve().server
    server.stop()
    seen = {}
    for scheme in (STOCK, DRIVER):
        client = cloud.client(scheme).prepare(version="1.1", namespace="admin", timeout=600)
        client.cast({"user": "ann"}, "note", value=1)
        with pytest.raises(oslo_messaging.MessagingTimeout):
            client.prepare(call_monitor_timeout=0.1).call({"user": "ann"}, "who")
        seen[scheme] = []
        for _ in range(2):
            _, properties, body = wait_until(lambda: admin.get(cloud.topic))
            payload = json.loads(json.loads(body)["oslo.message"])
            ids = {key: len(payload.pop(key, "")) for key in ("_unique_id", "_msg_id", "_reply_q")}
            expiration = round(int(properties.expiration or 0), -3)
            seen[scheme].append((payload, ids, properties.delivery_mode, expiration))
    assert seen[DRIVER] == seen[STOCK]


def test_with_no_queue_a_cast_vanishes_and_a_call_times_out_unless_at_least_once(cloud):
    def observe(client):
        strict = client.prepare(transport_options=AT_LEAST_ONCE)
        began = time.monotonic()
        timeout = outcome(client.prepare(timeout=0.3).call, {}, "who")[0]
        assert time.monotonic() - began >= 0.3, "a loop that waits for the server would spin"
        with pytest.raises(oslo_messaging.MessageUndeliverable) as raised:
            strict.call({}, "who")
        return [
            timeout,
            outcome(client.prepare(timeout=3600, call_monitor_timeout=0.1).call, {}, "who")[0],
            (raised.value.exchange, raised.value.routing_key),
            outcome(client.cast, {}, "who"),
            outcome(strict.cast, {}, "who")[0],
            outcome(strict.prepare(fanout=True).cast, {}, "who"),
        ]

    client = cloud.client()
    without_exchange = observe(client)
    assert without_exchange == observe(cloud.client(STOCK)) == observe(client)
    assert without_exchange[0][0].endswith(".MessagingTimeout")


def test_a_call_reaches_a_server_that_starts_within_its_timeout(cloud, background):
    answer = background(cloud.client().call, {}, "who")
    wait_until(lambda: metric(REGISTRY, "client_calls_in_flight"))
    cloud.serve()
    assert answer.result(30) == "host"


def test_a_monitored_call_outlasts_its_monitor_and_needs_no_second_thread(cloud):
    cloud.serve()
    client = cloud.client().prepare(call_monitor_timeout=2)
    assert client.call({}, "hold", seconds=2.5) == "held"
    own, before = cloud.client().call({}, "threads")
    _, during = client.call({}, "threads")
    assert not own.startswith("pyamqprpc")
    assert not [name for name in {*during} - {*before} if "watchdog" in name]
    assert not [name for name in during if name.startswith("pyamqprpc-worker")]


def test_nothing_is_inherited_refused_cancelled_or_parked(cloud, admin, background):
    class Relay(Compute):
        def relay(self, context):
            self.gate.wait(60)
            self.notes.append(inner.call({}, "context"))

    client = cloud.client()
    inner = client.prepare(server="inner")
    cloud.serve(name="inner")
    relay = cloud.serve(name="outer", endpoint=Relay(), pool=1)
    outer = client.prepare(server="outer")
    outer.cast({}, "fail", how="other")
    outer.cast({}, "no_such_method")
    late = [background(outer.prepare(timeout=1).call, {"user": "ann"}, "relay") for _ in range(5)]
    assert {type(each.exception(30)) for each in late} == {oslo_messaging.MessagingTimeout}
    relay.gate.set()
    outer.call({}, "who")
    assert relay.notes == ["other", *[{"client_timeout": None}] * 5]
    assert not [name for name in queues(admin) if "parked" in name]


def test_a_result_that_cannot_be_sent_is_an_error_at_once(cloud, caplog):
    cloud.serve().result = object()
    with pytest.raises(oslo_messaging.RemoteError, match="give has run, but its result cannot"):
        cloud.client().call({}, "give")
    wait_until(lambda: "Can not send reply" in caplog.text)


def test_a_malformed_or_repeated_request_is_dropped_and_the_next_runs(cloud, admin):
    endpoint = cloud.serve(pool=1)
    cast = json.dumps({"method": "note", "args": {"value": 1}, "_unique_id": "a"})
    for body in ("[", "{}", cast, cast, '{"method": "note", "args": null}'):
        admin.publish("nova", cloud.topic, body)
    assert cloud.client().call({}, "who") == "host"
    assert endpoint.notes == [1]


def test_a_name_too_long_for_amqp_is_an_invalid_target(cloud):
    for target in ({"topic": "t" * 211}, {"server": "é" * 125}, {"exchange": "x" * 256}):
        with pytest.raises(oslo_messaging.InvalidTarget, match="bytes at most"):
            cloud.client().prepare(**target).cast({}, "who")


@pytest.mark.parametrize("first", [STOCK, DRIVER])
@pytest.mark.parametrize("options", [DEFAULT, DURABLE, ALL_QUORUM, "amqp_auto_delete=true"])
def test_servers_of_both_drivers_share_a_topic_whoever_starts_first(
    cloud, first, options, refuses_transient_queues
):
    if refuses_transient_queues and options != ALL_QUORUM:
        pytest.skip("the stock driver needs transient queues with these options")
    order = [STOCK, DRIVER] if first == STOCK else [DRIVER, STOCK]
    endpoints = [cloud.serve(scheme, scheme, options=options) for scheme in order]

    def both_have_answered():
        answered.add(client.call({}, "who"))
        return len(answered) == 2

    for scheme in order:
        client = cloud.client(scheme, options=options)
        answered = set()
        wait_until(both_have_answered)
        client.prepare(fanout=True).cast({}, "note", value=scheme)
    wait_until(lambda: all(sorted(each.notes) == sorted(order) for each in endpoints))


def test_the_driver_and_our_own_api_call_each_other(cloud, amqp_connect, amqp_url, usual):
    bus = amqp_connect(rabbit(amqp_url, usual), exchange="nova")
    bus.serve(cloud.topic, Ours(), server="ours")
    cloud.serve()
    client = cloud.client().prepare(server="ours")
    assert client.call({"user": "ann"}, "context") == {"user": "ann"}
    with pytest.raises(NotFound):
        client.call({}, "miss")
    ours = bus.client(cloud.topic, server="host")
    assert ours.call("who") == ours.options(reply_queue="per-call").call("who") == "host"
    with pytest.raises(pyamqprpc.NoSuchMethod):
        ours.call("reboot")


def test_a_caller_older_than_oslo_gets_its_result_and_then_an_ending(cloud, admin):
    cloud.serve()
    admin.declare_queue("old")
    admin.publish("nova", cloud.topic, json.dumps({"method": "who", "_msg_id": "old"}))
    wait_until(lambda: admin.depth("old") == 2)
    replies = [json.loads(admin.get("old").body) for _ in range(2)]
    assert [(each["result"], each["ending"]) for each in replies] == [("host", False), (None, True)]


def test_notifications_go_through_the_stock_driver_and_can_be_requeued(cloud):
    class Ear:
        def info(self, context, publisher, event, payload, metadata):
            heard.put((publisher, event, payload))
            if once.is_set():
                return None
            once.set()
            return "requeue"

    heard = queue.SimpleQueue()
    once = threading.Event()
    transport = oslo_messaging.get_notification_transport(new_conf(), cloud.url())
    targets = [oslo_messaging.Target(topic="news")]
    listener = oslo_messaging.get_notification_listener(
        transport, targets, [Ear()], allow_requeue=True
    )
    listener.start()
    try:
        notifier = oslo_messaging.Notifier(transport, "nova", "messagingv2", topics=["news"])
        notifier.info({}, "vm.created", {"id": 7})
        assert [heard.get(timeout=30) for _ in range(2)] == [("nova", "vm.created", {"id": 7})] * 2
    finally:
        listener.stop()
        listener.wait()
        transport.cleanup()


def test_the_metrics_count_both_sides_by_outcome(cloud):
    def counts(side, *series):
        name = f"{side}_call_duration_seconds_count"
        return [metric(REGISTRY, name, topic=cloud.topic, method=m, outcome=o) for m, o in series]

    endpoint = cloud.serve()
    client = cloud.client()
    casts = metric(REGISTRY, "publishes_total", kind="cast", outcome="confirmed")
    for method in ("who", "miss", "echo", "reboot"):
        outcome(client.call, {}, method)
    outcome(client.prepare(server="nobody", timeout=0.1).call, {}, "who")
    outcome(client.prepare(timeout=0.5).call, {}, "hold")
    client.cast({}, "hold")
    wait_until(lambda: metric(REGISTRY, "server_workers_busy", topic=cloud.topic) == 2)
    assert metric(REGISTRY, "server_workers", topic=cloud.topic) == 64
    assert metric(REGISTRY, "server_longest_running_call_seconds", topic=cloud.topic) > 0
    assert metric(REGISTRY, "publishes_total", kind="cast", outcome="confirmed") == casts + 1
    sent = [("who", "ok"), ("miss", "remote_error"), ("who", "unroutable"), ("hold", "timeout")]
    assert counts("client", *sent) == [1, 1, 1, 1]
    ran = [("who", "ok"), ("miss", "expected"), ("echo", "error"), ("_unknown", "unknown_method")]
    assert counts("server", *ran) == [1, 1, 1, 1]

    endpoint.gate.set()
    endpoint.server.stop()
    endpoint.server.wait()
    assert counts("server", ("hold", "ok")) == [2]
    wait_until(lambda: metric(REGISTRY, "server_workers", topic=cloud.topic) == 0)
