"""What the library must do differently on Qpid, and what it cannot do there."""

import contextlib
import json
import time

import pytest

from pyamqprpc import (
    CallTimeout,
    ConfigError,
    ConnectionLost,
    EncodeError,
    OutcomeUnknown,
    Retry,
    SendTimeout,
    Unavailable,
    current_request,
    rpc,
)
from pyamqprpc._amqp.qpid.clock import BrokerClock
from pyamqprpc._cli import main
from pyamqprpc.testing import BrokerError, QpidBroker
from tests.kit import wait_until
from tests.push.kit import Source, settle
from tests.rpc.kit import WAIT, Desk, confirmed, inside, queue, results


@pytest.fixture
def serve(amqp_connect):
    desks = []

    def serve(topic="desk", bus=None, **options):
        desk = Desk()
        desks.append(desk)
        desk.server = (bus or amqp_connect()).serve(topic, desk, **options)
        return desk

    yield serve
    for desk in desks:
        desk.gate.set()


def test_a_late_reading_of_the_brokers_clock_makes_nothing_expire_early():
    clock = BrokerClock(wall=0, now=0)
    clock.read(5_000_000, asked_at=10, answered_at=12)
    # This assumes that the clock was read when we asked.
    assert clock.millis_at(13) == 5_003_001
    # This assumes that the clock was read when the answer came.
    assert clock.millis_until(5_003_000, now=13) == 2000


def test_a_slow_reading_spoils_no_earlier_one_but_a_clock_that_was_set_is_followed():
    clock = BrokerClock(wall=0, now=0)
    clock.read(5_000_000, asked_at=10, answered_at=10)
    clock.read(5_061_000, asked_at=70, answered_at=75)
    assert clock.millis_at(80) == pytest.approx(5_070_001, abs=1)
    clock.read(9_000_000, asked_at=130, answered_at=130)
    assert clock.millis_at(131) == pytest.approx(9_001_001, abs=1)


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_calls_expire_on_time_though_our_clock_differs_from_the_brokers(
    serve, amqp_connect, admin, monkeypatch, skew
):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + skew)
    caller = amqp_connect()
    client = caller.client("desk")
    server = serve().server
    assert client.call("echo", value=1) == 1
    server.close()
    wait_until(lambda: inside(caller).io.connection.broker_clock.uncertainty < 0.05)
    with pytest.raises(CallTimeout):
        client.options(timeout=1).call("note", tag="stale")
    desk = serve()
    client.call("note", tag="fresh")
    assert desk.started == ["fresh"]


def test_a_folder_without_qpids_jars_is_named(tmp_path):
    with pytest.raises(BrokerError, match=f"no jars of Qpid Broker-J in {tmp_path}"):
        QpidBroker(lib=str(tmp_path))


def test_quorum_queues_are_refused_with_advice(amqp_connect):
    with pytest.raises(ConfigError, match='no quorum queues; pass queues="durable"'):
        amqp_connect(queues="quorum").serve("desk", Desk())


def test_a_topic_with_a_slash_is_refused(amqp_bus):
    with pytest.raises(ConfigError, match='"/" in its name'):
        amqp_bus.serve("a/b", Desk())


def test_a_topic_named_like_its_exchange_gets_the_copies_of_its_casts(amqp_connect):
    attempts = []

    class Flaky:
        @rpc
        def work(self):
            attempts.append(current_request().attempt)
            if len(attempts) == 1:
                raise Retry(after=0.1)

    bus = amqp_connect(exchange="nova")
    bus.serve("nova", Flaky())
    bus.client("nova").cast("work")
    wait_until(lambda: attempts == [1, 2])


def test_a_resource_is_one_change_to_a_bus_that_watches_its_id_and_its_type(amqp_connect):
    source = Source()
    changes = []
    publisher = amqp_connect().publisher("groups", **source.functions)
    agent = amqp_connect()
    agent.watch("groups").subscribe("a")
    watch = agent.watch("groups", everything=True, on_change=changes.append)
    settle(watch)
    for id in "ab":
        publisher.update(source.put(id))
    wait_until(lambda: len(watch.snapshot()) == 2)
    assert watch.wait_handled() and [change.id for change in changes] == ["a", "b"]


def test_every_server_finds_a_queue_that_another_has_declared_anew(serve, admin, timings):
    timings.queue_check = 1
    serve(), serve()
    admin.delete_queue("desk")
    admin.declare_queue("desk")
    wait_until(lambda: queue(admin, "desk")["consumers"] == 2)


def test_the_fanout_exchange_outlasts_its_last_server(serve, admin):
    """Qpid would confirm, and lose, a new server's bind that crossed the exchange's deletion."""
    serve().server.close()
    assert not queue(admin, "desk_fanout")
    assert "desk_fanout" in [row["name"] for row in admin.exchanges()]


def test_a_crash_keeps_casts_repeats_no_call_and_clears_private_queues(
    own_broker, serve, amqp_connect, amqp_link, amqp_bus, admin, timings
):
    """Qpid flags nothing as redelivered after a restart, so the second server could not tell."""
    timings.lost_reply_wait = 0.1
    timings.max_reconnect_backoff = 0.3
    first = serve(bus=amqp_bus, workers=1)
    caller = amqp_connect()
    client = caller.client("desk", timeout=200)
    running = client.submit("hold", tag="running")
    first.wait_for("running")
    queued = client.submit("note", tag="queued")
    repeatable = client.options(idempotent=True).submit("note", tag="repeatable")
    client.cast("note", tag="cast")
    confirmed(caller)
    abandoned = queue(admin, "desk_fanout_")["name"]
    assert admin.manage("GET", "queue", abandoned)["maximumMessageTtl"] == 30 * 60 * 1000
    amqp_link.refuse()
    own_broker.kill()
    own_broker.start()
    second = serve()
    assert {type(each.exception(WAIT)) for each in (running, queued)} == {ConnectionLost}
    assert results([repeatable]) == ["desk"]
    second.wait_for("cast", "repeatable")
    assert not queue(admin, abandoned)


def test_another_routing_is_refused_and_costs_only_one_reconnect(amqp_connect):
    amqp_connect().publisher("groups")
    other = amqp_connect(routing="topic")
    io = inside(other).io
    for make in (other.watch, other.publisher, other.watch):
        with pytest.raises(ConfigError, match="needs the same routing"):
            make("groups")
        wait_until(lambda: io.generation == 2)
    assert other.watch("ports").synced and io.generation == 2


def test_a_types_exchange_cannot_be_deleted_before_its_sentinel(amqp_bus, admin):
    assert amqp_bus.publisher("groups").flush()
    with pytest.raises(BrokerError, match="failed with 409"):
        admin.manage("DELETE", "exchange", "pyamqprpc.groups")


def test_a_request_over_the_brokers_size_limit_fails_alone(serve, amqp_connect, amqp_broker):
    desk = serve()
    amqp_broker.manage("POST", "port/AMQP", {"context": {"qpid.max_message_size": 200_000}})
    try:
        client = amqp_connect().client("desk")
        beside = client.submit("hold", tag="beside")
        with pytest.raises(EncodeError, match="limit of 200000"):
            client.call("echo", value="x" * 300_000)
    finally:
        amqp_broker.manage("POST", "port/AMQP", {"context": {}})
    desk.gate.set()
    assert results([beside]) == ["beside"]


def test_a_full_queue_is_not_taken_for_a_missing_one(serve, amqp_bus, admin):
    client = amqp_bus.client("desk")
    with pytest.raises(Unavailable, match="no queue takes it"):
        client.cast("note", tag="nobody")
    serve().server.close()
    limit = {"overflowPolicy": "REJECT", "maximumQueueDepthMessages": 1}
    admin.manage("POST", "queue", "desk", limit)
    client.cast("note", tag="fits")
    with pytest.raises(OutcomeUnknown, match="queue is full"):
        client.cast("note", tag="too many")


def test_flow_control_holds_messages_back_as_an_alarm_does(serve, amqp_bus, admin):
    serve().server.close()
    limit = {"overflowPolicy": "PRODUCER_FLOW_CONTROL", "maximumQueueDepthMessages": 1}
    admin.manage("POST", "queue", "desk", limit)
    client = amqp_bus.client("desk")
    for tag in "ab":
        client.cast("note", tag=tag)
    wait_until(lambda: inside(amqp_bus).io.blocked)
    with pytest.raises(SendTimeout, match="blocks publishing"):
        client.options(timeout=0.3).cast("note", tag="held")
    desk = serve()
    client.cast("note", tag="c")
    desk.wait_for("a", "b", "c")


def test_a_forbidden_queue_is_a_config_error(amqp_bus, admin):
    admin.deny(("CREATE", "QUEUE", {"NAME": "desk"}))
    with pytest.raises(ConfigError, match="CREATE is denied for : Queue 'desk'"):
        amqp_bus.serve("desk", Desk())


def test_a_forbidden_routing_key_fails_only_its_own_call(serve, amqp_bus, admin):
    desk = serve()
    _ = serve("secret")
    admin.deny(("PUBLISH", "EXCHANGE", {"ROUTING_KEY": "secret"}))
    beside = amqp_bus.client("desk").submit("hold", tag="beside")
    confirmed(amqp_bus)
    for _ in range(3):
        with pytest.raises(ConfigError, match="topic 'secret'"):
            amqp_bus.client("secret").call("echo", value=1)
    desk.gate.set()
    assert beside.result(WAIT) == "beside"
    assert inside(amqp_bus).io.generation == 2


def test_a_server_works_on_without_the_control_queue_that_it_is_denied(serve, amqp_bus, admin):
    admin.deny(("CREATE", "QUEUE", {"NAME": "desk_control_*"}))
    serve(bus=amqp_bus)
    io = inside(amqp_bus).io
    wait_until(lambda: io.generation == 2)
    assert amqp_bus.client("desk").call("echo", value=1) == 1
    assert io.generation == 2


def test_a_wrong_password_or_vhost_is_a_config_error(amqp_connect, amqp_url):
    with pytest.raises(ConfigError, match="Authentication failed"):
        amqp_connect(amqp_url.replace(":guest@", ":wrong@"))
    with pytest.raises(ConfigError, match="Unknown virtual host"):
        amqp_connect(f"{amqp_url}-missing")


def test_the_doctor_finds_a_vhost_that_expires_or_drops_messages(admin, amqp_broker, capfd):
    def problems(**context):
        context["virtualhost.housekeepingCheckPeriod"] = 30_000
        amqp_broker.manage("POST", path, {"context": context, "desiredState": "STOPPED"})
        amqp_broker.manage("POST", path, {"desiredState": "ACTIVE"})
        main(["doctor", "--url", admin.url, "--seconds", "0.2", "--messages", "50"])
        findings = map(json.loads, capfd.readouterr().out.splitlines())
        return [each["check"] for each in findings if each["status"] != "ok"]

    path = f"virtualhost/{admin.vhost}/{admin.vhost}"
    assert problems(**{"queue.maximumMessageTtl": 50}) == ["lifetimes"]
    ring = {"queue.defaultOverflowPolicy": "RING", "queue.defaultMaximumQueueDepthMessages": 10}
    assert problems(**ring) == ["queue length"]


def test_oslo_services_call_cast_and_fan_out_through_the_driver(amqp_url):
    # The import is here since it takes seconds.
    from tests.oslo.kit import Cloud

    with contextlib.closing(Cloud(amqp_url, "")) as cloud:
        servers = [cloud.serve(name=name) for name in "ab"]
        client = cloud.client()
        wait_until(lambda: {client.call({}, "who") for _ in range(4)} == {"a", "b"})
        with pytest.raises(KeyError, match="vm-7"):
            client.prepare(server="a").call({}, "fail", how="builtin")
        client.prepare(server="b").cast({}, "note", value="b alone")
        client.prepare(fanout=True).cast({}, "note", value="all")
        expected = [["all", "builtin"], ["all", "b alone"]]
        wait_until(lambda: [sorted(each.notes) for each in servers] == expected)


def test_the_doctor_finds_qpid_healthy_and_leaves_nothing(admin, capfd):
    assert main(["doctor", "--url", admin.url, "--seconds", "0.01", "--messages", "50"]) == 0
    findings = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert {each["status"] for each in findings} == {"ok"}
    assert findings[0]["found"].startswith("Apache Qpid Broker-J")
    assert admin.queues() == admin.exchanges() == admin.bindings() == []
