"""A call ends by its deadline, and one that is past it is neither sent nor started."""

import time

import pytest

from pyamqprpc import CallTimeout, Closed, SendTimeout, Unavailable
from tests.kit import metric, wait_until

from .kit import WAIT, Peer, discarded


def test_on_a_silent_link_calls_casts_and_unwatched_futures_end_on_time(
    desk, client, amqp_link, amqp_registry
):
    client.call("echo", value=1)
    amqp_link.silence()
    hasty = client.options(timeout=0.5)
    began = time.monotonic()
    future = hasty.submit("echo", value=1)
    for send in (hasty.call, hasty.cast):
        with pytest.raises(CallTimeout, match="desk.echo.*may still run"):
            send("echo", value=1)
    assert isinstance(future.exception(0), CallTimeout)
    assert 1 <= time.monotonic() - began < 10  # the link is not given up for 15 s
    assert metric(amqp_registry, "client_calls_in_flight") == 0


def test_calls_wait_out_an_outage_unless_they_time_out_or_are_cancelled(
    desk, client, amqp_bus, amqp_link
):
    with amqp_link.outage():
        wait_until(lambda: not amqp_bus.connected)
        assert client.submit("note", tag="cancelled").cancel()
        for send in (client.options(timeout=0.2).call, client.options(timeout=0.2).cast):
            with pytest.raises(SendTimeout, match="desk.note: not sent"):
                send("note", tag="late")
        patient = client.submit("note", tag="patient")
    assert patient.result(WAIT) == "desk"
    client.cast("note", tag="last")
    desk.wait_for("patient", "last")
    assert metric(desk.registry, "discarded_messages_total") == 0


def test_a_client_that_fails_fast_does_so_only_in_a_known_outage(desk, amqp_connect, amqp_link):
    bus = amqp_connect(amqp_link.url, lazy=True)
    client = bus.client("desk", fail_fast=True)
    assert client.call("note", tag="first") == "desk"
    with amqp_link.outage():
        wait_until(lambda: not bus.connected)
        for send in (client.call, client.cast, client.submit, client.stream, client.gather):
            with pytest.raises(Unavailable, match="desk.note: not sent, as the") as caught:
                send("note", tag="refused")
            assert type(caught.value) is Unavailable

        # A bus that has never connected knows of the outage once an attempt has failed.
        newcomer = amqp_connect(amqp_link.url, lazy=True).client("desk", fail_fast=True)

        def fails_at_once():
            with pytest.raises(Unavailable) as caught:
                newcomer.options(timeout=0.05).call("note", tag="refused")
            return type(caught.value) is Unavailable

        wait_until(fails_at_once)
    wait_until(lambda: bus.connected)
    assert client.call("note", tag="last") == "desk"
    desk.wait_for("first", "last")
    bus.close()
    with pytest.raises(Closed):
        client.call("note", tag="closed")


def test_a_call_that_outwaits_its_timeout_in_the_broker_is_not_started(serve, client, admin):
    serve().server.close()
    client.cast("note", tag="cast")
    assert admin.get("desk").properties.expiration is None
    with pytest.raises(TimeoutError):
        client.options(timeout=1).call("note", tag="late")
    wait_until(lambda: admin.depth("desk") == 0)
    desk = serve(workers=1)
    client.call("note", tag="fresh")
    assert desk.started == ["fresh"]


def test_a_call_that_outwaits_its_timeout_in_the_server_is_not_started(serve, client, admin):
    desk = serve(server="a", workers=1)
    busy = client.submit("hold", tag="busy")
    desk.wait_for("busy")
    with pytest.raises(CallTimeout):
        client.options(server="a", timeout=1).call("note", tag="late")
    time.sleep(1.1)  # the server counts from the delivery, which was before the timeout
    desk.gate.set()
    busy.result(WAIT)
    wait_until(lambda: discarded(desk.registry, "expired") == 1)
    assert desk.started == ["busy"]


@pytest.mark.parametrize("has_exchange", [False, True])
def test_a_topic_with_no_queue_fails_at_once(client, amqp_registry, admin, has_exchange):
    if has_exchange:
        admin.declare_exchange("pyamqprpc", "topic")
    client = client.options(timeout=WAIT)
    for send in (client.call, client.cast):
        with pytest.raises(Unavailable, match="desk.note: no queue") as caught:
            send("note", tag=1)
        assert not isinstance(caught.value, SendTimeout)
    assert metric(amqp_registry, "client_call_duration_seconds_count", outcome="unroutable") == 1


def test_after_its_own_reconnect_a_bus_waits_for_servers_to_come_back(
    serve, client, amqp_link, amqp_registry, timings
):
    amqp_link.cut()
    wait_until(lambda: metric(amqp_registry, "reconnects_total"))
    patient = client.submit("note", tag="patient")
    with pytest.raises((SendTimeout, CallTimeout)):  # the latter if a retry is on its way
        client.options(timeout=0.7).call("note", tag="late")
    serve()
    assert patient.result(WAIT) == "desk"
    timings.reconnect_grace = 0
    with pytest.raises(Unavailable, match="no queue takes it"):
        client.options(server="gone").call("note", tag=1)


def test_a_monitored_call_lasts_as_long_as_its_server_shows_signs_of_life(desk, client, admin):
    monitored = client.options(monitor_timeout=3)
    alive = monitored.submit("hold", tag="alive")
    desk.wait_for("alive")
    Peer(admin, "desk.mute")
    with pytest.raises(CallTimeout, match="no sign of life from the server for 3 s"):
        monitored.options(server="mute").call("hold", tag="mute")
    desk.gate.set()
    assert alive.result(WAIT) == "alive"
