"""Stops, crashes and outages."""

import json
import time
from concurrent.futures import wait

import oslo_messaging
import pytest
from prometheus_client import REGISTRY

from tests.kit import broker_setting, metric, wait_until

from .kit import DRIVER, STOCK, queues

SERVER = """
    import os, sys, time
    import oslo_messaging
    from tests.oslo.kit import new_conf

    class Doomed:
        def note(self, context, value):
            os._exit(9)

    transport = oslo_messaging.get_rpc_transport(new_conf(), sys.argv[1])
    target = oslo_messaging.Target("nova", sys.argv[2], server="doomed")
    oslo_messaging.get_rpc_server(transport, target, [Doomed()]).start()
    print("serving")
    time.sleep(60)
"""


def still_waits(future):
    return not wait([future], 0.5).done


@pytest.fixture(autouse=True)
def _quick(timings):
    timings.max_reconnect_backoff = 0.1
    timings.lost_reply_wait = 0.1


def test_a_cast_that_kills_its_server_does_not_run_again(cloud, spawn):
    doomed = spawn(SERVER, cloud.url(), cloud.topic)
    doomed.expect("serving")
    client = cloud.client()
    client.cast({}, "note", value="fatal")
    assert doomed.wait() == 9
    heir = cloud.serve(pool=1)
    client.call({}, "note", value="next")
    assert heir.notes == ["next"]


def test_what_runs_through_a_servers_outage_runs_once_and_is_answered(cloud, amqp_link, background):
    endpoint = cloud.serve(url=amqp_link.url)
    client = cloud.client()
    client.cast({}, "hold", value="cast")
    answer = background(client.call, {}, "hold", value="call")
    wait_until(lambda: len(endpoint.notes) == 2)
    other = cloud.serve(name="other")
    with amqp_link.outage():
        endpoint.gate.set()
        client.prepare(fanout=True).cast({}, "note", value="fanout")
        client.call({}, "who")
    assert answer.result(30) == "call"
    wait_until(lambda: "fanout" in endpoint.notes and other.notes)
    assert (sorted(endpoint.notes), other.notes) == (["call", "cast", "fanout"], ["fanout"])


def test_a_cast_whose_confirmation_is_lost_is_sent_again_and_runs_once(
    cloud, amqp_link, background
):
    endpoint = cloud.serve(pool=1)
    client = cloud.client(url=amqp_link.url)
    client.cast({}, "note", value="first")
    duplicates = metric(REGISTRY, "discarded_messages_total", reason="duplicate")
    amqp_link.silence(to_broker=False)
    patient = background(client.cast, {}, "note", value="patient")
    hasty = background(client.prepare(retry=0).cast, {}, "note", value="hasty")
    wait_until(lambda: len(endpoint.notes) == 3)
    amqp_link.cut()
    amqp_link.restore()
    assert patient.result(30) is None
    assert type(hasty.exception(30)) is oslo_messaging.MessageDeliveryFailure
    client.call({}, "who")
    assert sorted(endpoint.notes) == ["first", "hasty", "patient"]
    assert metric(REGISTRY, "discarded_messages_total", reason="duplicate") == duplicates + 1


def test_retry_bounds_the_wait_for_the_broker_and_the_timeout_starts_after_it(
    cloud, amqp_link, background
):
    cloud.serve()
    with amqp_link.outage():
        client = cloud.client(url=amqp_link.url, more="kombu_reconnect_delay=0.5")
        began = time.monotonic()
        patient = background(client.prepare(timeout=2).call, {}, "who")
        for send in (client.prepare(retry=0).call, client.prepare(retry=1).cast):
            with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="unreachable"):
                send({}, "note", value=1)
        assert time.monotonic() - began >= 1.5
        assert still_waits(patient)
    assert patient.result(30) == "host"
    assert client.prepare(retry=0).call({}, "who") == "host"


def test_a_monitored_call_times_out_once_its_server_falls_silent(cloud, amqp_link, background):
    endpoint = cloud.serve(url=amqp_link.url)
    answer = background(cloud.client().prepare(call_monitor_timeout=1).call, {}, "hold")
    wait_until(lambda: endpoint.notes)
    amqp_link.silence()
    assert type(answer.exception(30)) is oslo_messaging.MessagingTimeout


def test_a_reply_waits_for_its_callers_queue_to_come_back(cloud, admin, caplog):
    endpoint = cloud.serve(more="kombu_missing_consumer_retry_timeout=2")
    client = cloud.client()
    client.call({}, "who")  # The client's set-up must not count against those 2 s.
    for queue in ("late", "never"):
        call = {"method": "note", "args": {"value": 1}, "_msg_id": queue, "_reply_q": queue}
        admin.publish("nova", cloud.topic, json.dumps(call | {"_timeout": None}))
    wait_until(lambda: len(endpoint.notes) == 2)
    # The reply to this call is sent behind those two.
    client.call({}, "who")
    admin.declare_queue("late")
    wait_until(lambda: admin.depth("late") == 1)
    wait_until(lambda: "gave up a reply" in caplog.text)


def test_wait_returns_only_once_all_that_was_taken_has_run_and_been_answered(
    cloud, amqp_link, admin, background
):
    endpoint = cloud.serve(url=amqp_link.url, pool=1)
    client = cloud.client()
    answer = background(client.call, {}, "hold")
    wait_until(lambda: endpoint.notes)
    client.cast({}, "note", value="taken")
    wait_until(lambda: admin.depth(cloud.topic) == 0)
    endpoint.server.stop()
    client.cast({}, "note", value="left")
    assert admin.depth(cloud.topic) == 1
    assert not [name for name in queues(admin) if "fanout" in name]
    waited = background(endpoint.server.wait)
    with amqp_link.outage():
        endpoint.gate.set()
        wait_until(lambda: endpoint.notes == ["held", "taken"])
        assert still_waits(waited)
    waited.result(30)
    assert answer.result(30) == "held"

    endpoint.server.start()
    wait_until(lambda: endpoint.notes == ["held", "taken", "left"])


def test_servers_that_restart_under_load_lose_and_repeat_nothing(cloud, background):
    def send(numbers):
        for number in numbers:
            client.cast({}, "note", value=number)

    endpoints = [cloud.serve(name=name) for name in "ab"]
    client = cloud.client()
    senders = [background(send, range(start, 1000, 4)) for start in range(4)]
    while not all(sender.done() for sender in senders):
        for endpoint in endpoints:
            endpoint.server.stop()
            endpoint.server.wait()
            endpoint.server.start()
    wait_until(lambda: sum(len(each.notes) for each in endpoints) >= 1000)
    assert sorted(endpoints[0].notes + endpoints[1].notes) == list(range(1000))


def test_a_server_starts_and_stops_while_the_broker_is_away(cloud, amqp_link, background):
    with amqp_link.outage():
        starting = background(cloud.serve, url=amqp_link.url)
        assert still_waits(starting)
    server = starting.result(30).server
    assert cloud.client().call({}, "who") == "host"
    with amqp_link.outage():
        server.stop()
        server.wait()


def test_cleanup_ends_pending_calls_and_servers_and_may_be_repeated(cloud, admin, background):
    endpoint = cloud.serve()
    client = cloud.client()
    answer = background(client.call, {}, "hold")
    wait_until(lambda: endpoint.notes)
    for transport in (client.transport, endpoint.server.transport) * 2:
        transport.cleanup()
    assert type(answer.exception(30)) is oslo_messaging.MessageDeliveryFailure
    with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="closed"):
        client.cast({}, "who")
    wait_until(lambda: not admin.consumers())
    assert set(queues(admin)) == {cloud.topic, f"{cloud.topic}.host"}


def test_refused_credentials_and_permissions_are_errors_that_say_so(cloud, admin, amqp_url):
    stranger = amqp_url.replace("guest:guest", "guest:wrong")
    cloud.serve()
    for url in (stranger, admin.add_user(write="^$")):
        with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="ACCESS_REFUSED"):
            cloud.client(url=url).cast({}, "who")
        with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="ACCESS_REFUSED"):
            cloud.serve(url=url)


def test_a_message_over_the_brokers_limit_is_an_error_at_once(cloud, amqp_broker):
    with broker_setting(amqp_broker, "max_message_size", 100_000):
        cloud.serve().result = "x" * 200_000
        client = cloud.client()
        with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="larger than"):
            client.call({}, "echo", value="x" * 200_000)
        with pytest.raises(oslo_messaging.RemoteError, match="larger than"):
            client.call({}, "give")
        assert client.call({}, "who") == "host"


@pytest.mark.slow
def test_long_calls_outlast_a_restart_of_the_broker(cloud, own_broker, background):
    endpoints = {scheme: cloud.serve(scheme, scheme) for scheme in (STOCK, DRIVER)}
    answers = [
        background(cloud.client(caller).prepare(server=server, timeout=120).call, {}, "hold")
        for caller, server in [(STOCK, DRIVER), (DRIVER, STOCK), (DRIVER, DRIVER)]
    ]
    wait_until(lambda: sum(len(each.notes) for each in endpoints.values()) == 3)
    own_broker.restart()
    assert cloud.client().prepare(server=DRIVER).call({}, "who") == DRIVER
    for endpoint in endpoints.values():
        endpoint.gate.set()
    assert [answer.result(100) for answer in answers] == ["held"] * 3
    assert sum(len(each.notes) for each in endpoints.values()) == 3
