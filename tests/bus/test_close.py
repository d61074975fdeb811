"""Close returns in time, ends every future and leaves nothing behind, whoever calls it."""

import gc
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest
from prometheus_client import CollectorRegistry

import pyamqprpc
from pyamqprpc import Closed, ConfigError, OutcomeUnknown, Resource, rpc
from pyamqprpc._amqp.closing import Closing
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.parts import Part, Phase
from pyamqprpc._base import logs
from pyamqprpc._base.clock import monotonic
from tests.kit import metric, wait_until

from .kit import Service, library_threads, queue_names, within


def use_everything(bus):
    bus.serve("own", Service(), server="one")
    bus.publisher("things", fetch=lambda ids: [Resource(id, 1, {}) for id in ids]).changed("a")
    watch = bus.watch("things", on_change=lambda change: None)
    watch.subscribe("a")
    assert watch.get("a").revision == 1
    called = threading.Event()
    bus.client("own").submit("echo").add_done_callback(lambda future: called.set())
    assert called.wait(30)
    assert bus.client("own", reply_queue="per-call").call("echo", value=1) == 1


@pytest.mark.parametrize("timeout", [30, 0])
def test_close_leaves_no_thread_connection_or_private_queue(amqp_connect, admin, patient, timeout):
    before = library_threads()
    bus = amqp_connect()
    use_everything(bus)
    bus.close(timeout)
    assert not bus.connected
    wait_until(lambda: library_threads() <= before, 3)
    wait_until(lambda: not admin.connections())
    shared = ["own", "own.one", "pyamqprpc.things.fetch"]
    wait_until(lambda: len(queue_names(admin)) == len(shared), 5)
    assert queue_names(admin)[:2] == shared[:2]


def test_all_is_refused_after_close(amqp_bus):
    client, publisher = amqp_bus.client("svc"), amqp_bus.publisher("things")
    watch = amqp_bus.watch("things")
    for _ in range(2):
        amqp_bus.close()
    for use in [
        lambda: client.call("echo"),
        lambda: client.submit("echo"),
        lambda: client.cast("echo"),
        lambda: publisher.changed("a"),
        publisher.flush,
        lambda: watch.subscribe("a"),
        lambda: amqp_bus.client("svc"),
        lambda: amqp_bus.serve("svc", Service()),
        lambda: amqp_bus.publisher("things"),
        lambda: amqp_bus.watch("things"),
    ]:
        with pytest.raises(Closed):
            use()
    with within(0):
        amqp_bus.wait()
        publisher.close()
        watch.close()


@pytest.mark.parametrize("timeout", [-1, "5", float("nan")])
def test_a_bad_timeout_is_named_and_closes_nothing(amqp_bus, timeout):
    with pytest.raises(ConfigError, match="timeout"):
        amqp_bus.close(timeout)
    assert amqp_bus.connected


@pytest.mark.parametrize("timeout", [30, 0])
def test_close_ends_a_call_in_flight_as_unknown(amqp_bus, service, timeout):
    future = amqp_bus.client("svc").submit("hold")
    assert service.entered.wait(30)
    with within(0):
        amqp_bus.close(timeout)
    assert isinstance(future.exception(1), OutcomeUnknown)


def test_close_ends_an_unsent_call_as_not_executed(amqp_bus, amqp_link, service):
    with amqp_link.outage():
        wait_until(lambda: not amqp_bus.connected)
        future = amqp_bus.client("svc").submit("echo")
        with within(1.25):
            amqp_bus.close()
    assert isinstance(future.exception(1), Closed)


def test_close_sends_what_was_submitted_just_before(amqp_bus, service, patient):
    for value in range(50):
        amqp_bus.client("svc").submit("note", value=value)
    amqp_bus.close()
    wait_until(lambda: len(service.seen) == 50)


def test_each_concurrent_close_returns_only_after_the_drain(amqp_bus, amqp_connect, patient):
    service = Service()
    server = amqp_bus.serve("svc", service)
    future = amqp_connect().client("svc").submit("hold")
    assert service.entered.wait(30)

    def close(_):
        amqp_bus.close()
        return service.release.is_set(), amqp_bus.connected

    with ThreadPoolExecutor(10) as pool:
        waiter, server_closed = pool.submit(amqp_bus.wait), pool.submit(server.close)
        threading.Timer(0.3, service.release.set).start()
        assert set(pool.map(close, range(8))) == {(True, False)}
        waiter.result(10), server_closed.result(10)
    assert future.result() == "released"


def test_close_flushes_and_deletes_queues_despite_a_stuck_method(
    amqp_bus, amqp_connect, admin, listener, patient
):
    service = Service()
    amqp_bus.serve("svc", service)
    publisher = amqp_bus.publisher("things")
    amqp_bus.client("svc").submit("hold")
    assert service.entered.wait(30)
    publisher.changed("a")
    with within(1):
        amqp_bus.close(timeout=1)
    service.release.set()
    assert listener.events == 1
    wait_until(lambda: listener.resyncs)  # the method may have been between commit and publish
    assert not [name for name in queue_names(admin) if name.startswith(("reply_", "will_"))]


def test_close_waits_for_a_silent_link_once_however_many_parts(amqp_bus, amqp_link):
    before = library_threads()
    for number in range(6):
        amqp_bus.serve(f"svc{number}", Service())
        amqp_bus.watch(f"type{number}")
    amqp_link.silence()
    with within(1.25):
        amqp_bus.close()
    wait_until(lambda: library_threads() <= before, 3)


def test_close_waits_through_an_outage_for_events(amqp_bus, amqp_link, listener, timings):
    publisher = amqp_bus.publisher("things")
    with ThreadPoolExecutor(1) as pool, amqp_link.outage():
        wait_until(lambda: not amqp_bus.connected)
        publisher.changed("a")
        assert not wait([pool.submit(amqp_bus.close)], timings.close_silence + 0.3).done
    assert listener.events == 1


def test_close_waits_for_events_no_longer_than_its_timeout(amqp_bus, amqp_link):
    publisher = amqp_bus.publisher("things")
    with amqp_link.outage():
        publisher.changed("a")
        with within(0.5):
            amqp_bus.close(timeout=0.5)


def test_close_from_a_method_still_answers_it(amqp_bus, amqp_connect, patient):
    class Stoppable:
        @rpc
        def stop(self):
            amqp_bus.close()
            amqp_bus.close()
            return "bye"

    amqp_bus.serve("svc", Stoppable())
    with within(0):
        assert amqp_connect().client("svc", timeout=10).call("stop") == "bye"
        amqp_bus.wait()
    assert not amqp_bus.connected


@pytest.mark.parametrize("where", ["done-callback", "on_change", "fetch"])
def test_close_from_a_callback_ends_the_bus_and_its_threads(amqp_connect, service, where):
    before, closed = library_threads(), queue.Queue()
    bus = amqp_connect()

    def close(*_):
        bus.close()
        bus.close()
        closed.put(bus.connected)
        return []

    if where == "done-callback":
        bus.client("svc").submit("hold").add_done_callback(close)
        service.release.set()
    else:
        options = {"fetch": lambda ids: [Resource("a", 1, {})], where: close}
        bus.watch("things", **options).subscribe("a")
    assert closed.get(timeout=10) is False
    wait_until(lambda: all("svc" in thread.name for thread in library_threads() - before), 5)


def open_part(bus, kind):
    parts = {
        "bus": lambda: bus,
        "server": lambda: bus.serve("other", Service()),
        "publisher": lambda: bus.publisher("things", fetch=lambda ids: []),
        "watch": lambda: bus.watch("things", fetch=lambda ids: [], on_change=print),
    }
    return parts[kind]()


@pytest.mark.parametrize("kind", ["bus", "server", "publisher", "watch"])
def test_a_close_on_the_io_thread_does_not_stop_that_thread(memory_connect, kind):
    """The garbage collector may run a finalizer there."""
    before = library_threads()
    bus = memory_connect()
    part = open_part(bus, kind)
    went_on = threading.Event()
    bus._lifecycle.io().soon(part.close, 60)
    bus._lifecycle.io().soon(went_on.set)
    assert went_on.wait(30)
    bus.close()
    wait_until(lambda: library_threads() <= before)


@pytest.mark.parametrize("kind", ["bus", "server", "publisher", "watch"])
def test_a_close_gives_way_when_the_io_thread_waits_for_its_caller(memory_bus, kind):
    """A finalizer may interrupt a thread that holds any lock, such as that of a metric."""
    part = open_part(memory_bus, kind)
    held = threading.Lock()
    with held, within(5):
        memory_bus._lifecycle.io().soon(held.acquire)
        part.close(None)
    if kind != "bus":
        memory_bus.serve("svc", Service())
        assert memory_bus.client("svc").call("echo", value=1) == 1


def test_concurrent_closes_do_not_take_a_short_hitch_for_a_stall(memory_bus):
    service = Service()
    memory_bus.serve("svc", service)
    memory_bus.client("svc").cast("hold")
    assert service.entered.wait(30)
    hitch_ended = threading.Event()
    with ThreadPoolExecutor(24) as pool:
        closes = [pool.submit(memory_bus.close) for _ in range(24)]
        wait_until(lambda: all(close.running() for close in closes))
        memory_bus._lifecycle.io().soon(time.sleep, 0.3)
        memory_bus._lifecycle.io().soon(hitch_ended.set)
        assert hitch_ended.wait(30)
        returned_early = [close for close in closes if close.done()]
        service.release.set()
    assert not returned_early


def test_a_close_gives_way_when_it_has_interrupted_the_logging_of_a_warning(memory_connect):
    bus = memory_connect()

    def close_under_the_lock():
        with logs.lock():
            bus.close(None)

    thread = threading.Thread(target=close_under_the_lock, daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()
    bus.wait()
    assert not bus.connected


def test_a_part_that_fails_to_close_leaves_no_call_pending(memory_connect, caplog):
    bus = memory_connect()
    service = Service()
    memory_connect().serve("svc", service)
    future = bus.client("svc").submit("hold")
    assert service.entered.wait(30)
    bus._lifecycle.add(Part(phase=Phase.FEEDERS, finish_close=lambda closing: 1 / 0))
    bus.close()
    service.release.set()
    assert isinstance(future.exception(1), OutcomeUnknown)
    assert "a step of closing failed" in caplog.text


def test_serve_raises_closed_if_the_bus_closes_meanwhile(amqp_bus, amqp_link):
    with amqp_link.outage(), ThreadPoolExecutor(1) as pool:
        wait_until(lambda: not amqp_bus.connected)
        serving = pool.submit(amqp_bus.serve, "svc", Service())
        wait_until(lambda: len(amqp_bus._lifecycle._parts) > 1)
        amqp_bus.close(timeout=0)
        assert isinstance(serving.exception(10), Closed)


@pytest.mark.parametrize(
    ("error", "clean"),
    [(None, True), (SystemExit(0), True), (SystemExit(1), False), (ValueError(), False)],
    ids=repr,
)
def test_watchers_resync_after_a_close_under_an_exception(
    amqp_bus, admin, listener, patient, error, clean
):
    amqp_bus.publisher("things").changed("a")
    with suppress(SystemExit, ValueError):
        try:
            if error:
                raise error
        finally:
            amqp_bus.close()
    wait_until(lambda: not admin.connections())
    wait_until(lambda: (listener.events, bool(listener.resyncs)) == (1, not clean), 5)


def test_a_failed_connect_leaves_nothing(amqp_link):
    before, registry = library_threads(), CollectorRegistry()
    gc.collect()
    links = {id(each) for each in gc.get_objects() if type(each) is IOThread}
    with amqp_link.outage(), pytest.raises(pyamqprpc.Unavailable):
        pyamqprpc.connect(amqp_link.url, connect_timeout=0.1, registry=registry)
    wait_until(lambda: library_threads() <= before, 3)
    gc.collect()
    assert {id(each) for each in gc.get_objects() if type(each) is IOThread} <= links
    assert metric(registry, "client_calls_in_flight") == 0


@pytest.mark.parametrize("closed", ["bus", "server"])
def test_a_close_with_no_timeout_waits_for_a_method_however_long_it_takes(
    memory_connect, monkeypatch, closed
):
    bus, service, later = memory_connect(), Service(), []
    server = bus.serve("svc", service)
    answer = memory_connect().client("svc").submit("hold")
    assert service.entered.wait(30)

    def clock():  # a day passes each time that the close looks
        later.append(None)
        return monotonic() + len(later) * 24 * 3600

    wait_for_work = Closing.wait_for_work

    def wait_for_days(self, done):
        with monkeypatch.context() as patch:
            patch.setattr("pyamqprpc._amqp.closing.monotonic", clock)
            return wait_for_work(self, done)

    monkeypatch.setattr(Closing, "wait_for_work", wait_for_days)
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit((bus if closed == "bus" else server).close, timeout=None)
        wait_until(lambda: len(later) > 6 or closing.done())
        assert not closing.done()
        service.release.set()
        closing.result(30)
    assert answer.result() == "released"


def test_watches_and_publishers_close_with_no_timeout(memory_bus):
    things = memory_bus.publisher("things", fetch=lambda ids: [])
    watch = memory_bus.watch("things", on_change=print)
    watch.close(timeout=None)
    things.close(timeout=None)
    for use in (things.flush, lambda: watch.subscribe("a")):
        with pytest.raises(Closed):
            use()


def test_what_feeds_a_publisher_stops_while_it_can_still_publish(amqp_bus, listener):
    things = amqp_bus.publisher("things")
    feeder = Part(phase=Phase.FEEDERS, finish_close=lambda closing: things.changed("a"))
    amqp_bus._lifecycle.add(feeder)
    amqp_bus.close()
    assert listener.events == 1


def test_a_close_fails_no_call_where_queues_are_quorum_by_default(
    amqp_broker, amqp_connect, amqp_url, admin, broker_major, patient
):
    if broker_major < 4:
        pytest.skip("this broker has no default queue type")
    amqp_broker.ctl("update_vhost_metadata", admin.vhost, "--default-queue-type", "quorum")
    url = amqp_url.replace("amqp://", "rabbit://") + "?amqp_durable_queues=true"
    amqp_connect(url).serve("svc", Service())
    assert {each["type"] for each in admin.queues() if each["name"] == "svc"} == {"quorum"}
    bus, client, done = amqp_connect(url), amqp_connect(url).client("svc"), threading.Event()

    def keep_calling():
        while not done.is_set():
            client.call("echo")

    with ThreadPoolExecutor(16) as pool:
        callers = [pool.submit(keep_calling) for _ in range(16)]
        try:
            for _ in range(10):
                bus.serve("svc", Service()).close()
        finally:
            done.set()
    assert [caller.exception() for caller in callers] == [None] * 16
