"""Servers that are busy, closing or crashing."""

import json
import threading
import time
from collections import Counter

import pika
import pytest

from pyamqprpc import ServerLost, rpc
from pyamqprpc._rpc.serving import consumer, job, policy
from pyamqprpc._rpc.serving.consumer import RESTORE_AFTER, Prefetch
from pyamqprpc._rpc.wire import PING
from tests.kit import metric, wait_until

from .kit import WAIT, Desk, confirmed, discarded, payload, queue, results


def test_a_method_outlasts_ten_heartbeats_the_last_of_them_in_a_drain(
    serve, client, admin, background
):
    desk = serve(bus={"heartbeat": 1})
    future = client.submit("hold", tag=1)
    desk.wait_for(1)
    time.sleep(5)
    closing = background(desk.bus.close)
    time.sleep(5)
    desk.gate.set()
    assert results([future, closing]) == [1, None]
    assert (desk.started, admin.depth("desk")) == ([1], 0)
    assert metric(desk.registry, "reconnects_total") == 0


def test_a_method_outlasts_the_brokers_consumer_timeout(
    amqp_broker, broker_setting, serve, client, caplog
):
    if amqp_broker.version >= (4, 3):
        pytest.skip("classic queues have no consumer timeout from RabbitMQ 4.3")
    broker_setting("consumer_timeout", 300)
    broker_setting("channel_tick_interval", 100)
    desk = serve()
    future = client.submit("hold", tag=1)
    for what in ("queue 'desk'", "reply queue"):
        wait_until(lambda: f"{what} is back" in caplog.text)  # noqa: B023
    desk.gate.set()
    assert (future.result(WAIT), desk.started) == (1, [1])


def test_a_closing_server_finishes_what_it_holds_and_takes_no_more(
    serve, client, amqp_bus, admin, background
):
    old = serve("old", server="old", workers=1)
    held = client.submit("hold", tag="running")
    old.wait_for("running")
    waiting = client.options(server="old").submit("note", tag="waiting")
    wait_until(lambda: queue(admin, "desk.old")["messages_unacknowledged"])
    closing = background(old.server.close)
    wait_until(lambda: not queue(admin, "desk")["consumers"])
    later = client.submit("note", tag="later")
    confirmed(amqp_bus)
    assert not closing.done()
    old.gate.set()
    assert results([held, waiting, closing]) == ["running", "old", None]
    serve("new")
    assert later.result(WAIT) == "new"
    assert not queue(admin, "desk.old")["messages"]


def test_what_outlasts_the_drain_is_as_if_the_server_had_died(serve, client, amqp_registry):
    old = serve(server="old", workers=1)
    future = client.submit("hold", tag=1)
    old.wait_for(1)
    new = serve()
    old.server.close(timeout=0.3)
    assert isinstance(future.exception(WAIT), ServerLost)
    assert new.started == []


def test_a_close_loses_none_of_a_burst_of_acks_to_a_quorum_queue(
    amqp_connect, amqp_link, admin, background, timings
):
    """The broker gets the acks one by one, and whatever the close sends next in the same read."""
    timings.close_silence = WAIT
    oldest_gate, others_gate = threading.Event(), threading.Event()

    class Holder:
        @rpc
        def hold(self, is_oldest):
            assert (oldest_gate if is_oldest else others_gate).wait(WAIT)

    bus = amqp_connect(amqp_link.url, queues="quorum")
    service = bus.serve("desk", Holder(), workers=200)._service
    client = amqp_connect().client("desk")
    # While the oldest request is running, no ack can be cumulative.
    for tag in range(200):
        client.cast("hold", is_oldest=tag == 0)
    wait_until(lambda: len(service.policy.running) == 200)
    closing = background(bus.close)
    assert service.consumers_stopped.wait(WAIT)
    amqp_link.silence()
    others_gate.set()
    wait_until(lambda: len(service.policy.running) == 1)
    oldest_gate.set()
    wait_until(lambda: service._stopping)
    amqp_link.restore()
    closing.result(WAIT)
    assert admin.get("desk") is None


def test_a_method_may_close_its_own_server(amqp_bus, admin):
    class Quitter:
        @rpc
        def quit(self):
            server.close()
            return "bye"

    server = amqp_bus.serve("quitter", Quitter())
    assert amqp_bus.client("quitter", timeout=20).call("quit") == "bye"
    wait_until(lambda: not queue(admin, "quitter_fanout"))


def test_servers_may_start_while_the_last_one_closes(serve, client, background):
    """Each close can auto-delete the fanout exchange just as another server binds to it."""

    def restart(desk):
        for _ in range(25):
            desk.server.close()
            desk.server = desk.bus.serve("desk", desk)

    desks = [serve(name) for name in "abc"]
    results([background(restart, desk) for desk in desks])
    client.options(fanout=True).cast("note", tag="all")
    for desk in desks:
        desk.wait_for("all")
        assert metric(desk.registry, "reconnects_total") == 0


@pytest.mark.parametrize("queues", ["durable", "quorum"])
@pytest.mark.parametrize("size", [4, 32], ids=["a backlog", "workers to spare"])
def test_a_rolling_restart_fails_no_call_and_repeats_nothing(
    serve, client, background, queues, size
):
    desks = [serve(bus={"queues": queues}, workers=size)]
    sent = []
    stop = threading.Event()

    def work(thread):
        while not stop.is_set():
            tag = f"{thread}-{len(sent)}"
            sent.append(tag)
            (client.call if thread else client.cast)("note", tag=tag)

    workers = [background(work, thread) for thread in range(12)]
    try:
        for round in range(6):
            wait_until(lambda: len(desks[-1].started) > 30)
            old = desks[-1]
            if round % 2:  # Every second restart leaves a gap with no server.
                old.bus.close()
            desks.append(serve(workers=size))  # It takes the queue as it finds it.
            old.bus.close()
    finally:
        stop.set()
    results(workers)
    wait_until(lambda: sum(len(desk.started) for desk in desks) >= len(sent))
    assert Counter(tag for desk in desks for tag in desk.started) == Counter(sent)


def test_a_busy_server_leaves_requests_in_the_queue(serve, client, amqp_bus, admin, timings):
    timings.give_back_after = 600
    busy = serve("busy", workers=2)
    held = [client.submit("hold", tag=n) for n in range(2)]
    busy.wait_for(0, 1)
    rest = [client.submit("note", tag=n) for n in range(10)]
    confirmed(amqp_bus)
    serve("idle")
    assert results(rest) == ["idle"] * 10
    busy.gate.set()
    assert results(held) == [0, 1]


def test_a_server_busy_with_its_own_calls_gives_the_topics_back(serve, client, admin):
    busy = serve("busy", server="busy", workers=1)
    held = client.options(server="busy").submit("hold", tag=0)
    busy.wait_for(0)
    stuck = client.submit("note", tag=1)
    wait_until(lambda: queue(admin, "desk")["messages"])
    idle = serve("idle")
    assert stuck.result(WAIT) == "idle"
    idle.server.close()
    busy.gate.set()
    assert (held.result(WAIT), client.call("note", tag=2)) == (0, "busy")


def test_always_busy_servers_do_not_pass_a_request_round_for_ever(serve, client, admin):
    desk = serve(server="a", workers=2)
    for tag in range(2):
        client.options(server="a").cast("hold", tag=tag)
    desk.wait_for(0, 1)
    for returns in (policy.MAX_RETURNS, policy.MAX_RETURNS - 1):
        cast = {"method": "note", "args": {"tag": 10 + returns}}
        admin.publish("", "desk", cast, headers={job.RETURNS: returns})
    given_back = wait_until(lambda: admin.get("desk"))
    assert given_back.properties.headers[job.RETURNS] == policy.MAX_RETURNS
    desk.gate.set()
    desk.wait_for(0, 1, 10 + policy.MAX_RETURNS)


def test_a_caller_that_dies_with_100_calls_open_holds_up_nobody(desk, client, spawn, admin):
    child = spawn("""
        import pyamqprpc
        client = pyamqprpc.connect().client("desk", timeout=200)
        futures = [client.submit("hold", tag=n) for n in range(100)]
        input()
    """)
    wait_until(lambda: queue(admin, "desk")["messages"] == 100)
    child.kill()
    admin.delete_queue(queue(admin, "reply_")["name"])  # Its expiry would do the same.
    desk.gate.set()
    assert client.call("echo", value=1) == 1
    wait_until(lambda: discarded(desk.registry, "unroutable_reply") == 100)
    wait_until(lambda: queue(admin, "desk")["messages"] == 0)


# Forks a new server whenever the last has died, as a supervisor would start one.
CRASHING = """
import os, signal, sys, time
import pyamqprpc

class Fragile:
    @pyamqprpc.rpc
    def crash(self, tag):
        os.write(1, f"crash {tag}\\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)

    @pyamqprpc.rpc(idempotent=True)
    def slow(self, tag):
        time.sleep(0.4)
        os.write(1, f"done {tag}\\n".encode())
        return tag

while os.fork():
    os.wait()
bus = pyamqprpc.connect()
bus.serve("desk", Fragile())
bus.wait()
"""


@pytest.mark.parametrize("queues", ["durable", "quorum"])
def test_a_request_that_crashes_each_server_is_stopped_and_bystanders_run(
    serve, client, amqp_bus, spawn, admin, queues
):
    serve(bus={"queues": queues}).bus.close()
    client.cast("slow", tag="before")
    once = client.submit("crash", tag="once")
    client.cast("crash", tag="cast")
    again = client.options(idempotent=True).submit("crash", tag="again")
    bystander = client.submit("slow", tag="call")
    client.cast("slow", tag="behind")
    confirmed(amqp_bus)
    servers = spawn(CRASHING)
    assert isinstance(once.exception(WAIT), ServerLost)
    with pytest.raises(ServerLost, match="5 servers were lost"):
        again.result(2 * WAIT)
    assert bystander.result(WAIT) == "call"
    parked = wait_until(lambda: queue(admin, "desk_parked") and admin.get("desk_parked"))
    assert payload(parked)["args"] == {"tag": "cast"}
    assert client.call("slow", tag="last") == "last"
    lines = Counter(iter(servers.readline, "done last"))
    assert lines["done before"] and lines["done behind"]
    assert lines["crash once"] <= 1
    assert 3 <= lines["crash cast"] <= policy.MAX_SERVERS_LOST >= lines["crash again"] >= 3
    assert (admin.depth("desk"), admin.depth("desk_parked")) == (0, 0)


def test_a_backlog_that_is_flagged_as_a_whole_is_not_paced(serve, admin, timings):
    """As after two crashes of the broker. At one suspect a tick, this would take 50 s."""
    timings.suspect_gap = 0.025
    serve().bus.close()
    tags = list(range(2000))
    with admin.channel() as channel:
        for tag in tags:
            cast = json.dumps({"method": "note", "args": {"tag": tag}})
            channel.basic_publish("", "desk", cast, pika.BasicProperties(headers={job.ATTEMPTS: 1}))
        for _ in tags:
            wait_until(lambda: channel.basic_get("desk")[0])
    wait_until(lambda: admin.depth("desk") == len(tags))
    serve().wait_for(*tags)


def test_a_suspect_cast_skips_pacing_before_a_quorum_queue_would_drop_it(serve, admin):
    serve(bus={"queues": "quorum"}).bus.close()
    for tag in ("waited long", "has its turn"):
        cast = {"method": "hold", "args": {"tag": tag}, "_unique_id": tag}
        admin.publish("", "desk", cast, headers={job.ATTEMPTS: 1})
        for _ in range(policy.MAX_DELIVERIES if tag == "waited long" else 0):
            with admin.channel() as channel:  # This acts like a server that crashes.
                wait_until(lambda: channel.basic_get("desk")[0])
    wait_until(lambda: admin.depth("desk") == 2)
    serve().wait_for("waited long", "has its turn")


class LargeDesk(Desk):
    @rpc
    def hold(self, tag, padding=""):
        return super().hold(tag)


def test_a_server_takes_fewer_requests_during_a_flood_of_large_ones_and_then_uses_every_worker(
    memory_connect, monkeypatch
):
    monkeypatch.setattr(consumer, "RESTORE_AFTER", 600)
    desk = LargeDesk()
    server = memory_connect().serve("desk", desk, workers=20)
    client = memory_connect().client("desk")
    shared = server._service.queues.shared
    futures = [client.submit("hold", tag=n, padding="x" * 15_000_000) for n in range(5)]
    wait_until(lambda: shared._tag == "1")  # The second consumer has the lower prefetch.
    wait_until(lambda: len(shared.channel._consumers) == 1)
    for tag in range(5, 20):
        client.cast("hold", tag=tag)
    assert client.options(timeout=0.3).submit("echo", value=1).exception(WAIT)
    desk.wait_for(*range(5 + 4))

    shared._prefetch.due = 0  # The flood is over, though its requests are still running.
    shared._io.soon(shared.channel.wake)
    desk.wait_for(*range(20))
    desk.gate.set()
    assert results(futures) == [*range(5)]


def flood(prefetch, tags, now=0):
    for tag in tags:
        prefetch.delivered(tag, 15_000_000, now)


def test_the_prefetch_is_restored_as_workers_are_free_of_large_requests():
    prefetch = Prefetch(32)
    flood(prefetch, range(4))
    assert prefetch.count == 32
    flood(prefetch, [4])
    assert prefetch.count == 4
    prefetch.tick(RESTORE_AFTER)
    assert prefetch.count == 32 - 5
    prefetch.large.clear()
    prefetch.tick(prefetch.due)
    assert prefetch.count == 32


def test_the_prefetch_stays_low_while_large_requests_keep_coming_or_fill_the_workers():
    prefetch = Prefetch(32)
    for tag in range(32):
        flood(prefetch, [tag], now=tag)
        prefetch.tick(tag + 0.5)
    assert prefetch.count == 4
    prefetch.tick(1000)
    assert prefetch.count == 4


def test_the_prefetch_stays_low_while_a_flood_is_being_worked_off():
    prefetch = Prefetch(32)
    flood(prefetch, range(20))
    for tag in range(20):
        prefetch.acked(tag, now=tag)
        prefetch.tick(tag + 0.5)
        assert prefetch.count == 4
    prefetch.tick(prefetch.due)
    assert prefetch.count == 32


def test_large_requests_among_many_small_ones_do_not_lower_the_prefetch():
    prefetch = Prefetch(32)
    flood(prefetch, range(0, 100, 10))
    assert prefetch.count == 32


def test_a_ping_passes_the_calls_that_wait_for_a_busy_named_server(any_connect):
    desk = Desk()
    any_connect().serve("desk", desk, server="one", workers=2)
    client = any_connect().client("desk", server="one", timeout=200)
    futures = [client.submit("hold", tag=tag) for tag in range(6)]
    wait_until(lambda: len(desk.started) == 2)  # Calls come in no guaranteed order.
    try:
        assert client.options(timeout=10).call(PING) == "pong"
    finally:
        desk.gate.set()
    assert results(futures) == [*range(6)]
