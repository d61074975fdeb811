"""`synced` is false while anything holds events back, and a watcher that falls behind recovers."""

import json
import threading

import pytest

from pyamqprpc import rpc
from tests.kit import Echo, wait_until
from tests.kit.cluster import forget_queue

from .kit import settle


@pytest.fixture
def agent(scene):
    scene.agent = scene.connect(scene.link.url, registry=scene.registry, heartbeat=1)
    return scene.agent


def event_queue(admin):
    (queue,) = [q for q in admin.queues() if q["name"].startswith("events_")]
    return queue


class Worker:
    """`work` runs only when it is given a turn."""

    def __init__(self):
        self.turns = threading.Semaphore(0)
        self.started = []

    @rpc
    def work(self, n):
        self.started.append(n)
        self.turns.acquire(timeout=60)


@pytest.fixture
def busy_agent(scene, agent):
    """The agent also has a server, which holds the first of three casts."""
    worker = Worker()
    agent.serve("work", worker, workers=1)
    client = scene.connect().client("work")
    for n in range(3):
        client.cast("work", n=n)
    wait_until(lambda: worker.started)
    yield worker
    worker.turns.release(3)


def test_an_alarm_ends_synced_until_it_is_over_and_causes_no_fetch(scene, agent, amqp_broker):
    watch = scene.watch()
    asked = len(scene.source.asked)
    with amqp_broker.memory_alarm():
        wait_until(lambda: not watch.synced)
        new = scene.update("a")
        assert not watch.wait_synced(0.3)
        assert scene.metric("cache_stale_seconds") > 0
    assert watch.wait_synced()
    wait_until(lambda: watch.get("a") == new)
    assert len(scene.source.asked) == asked


def test_a_silent_link_ends_synced_before_the_connection_is_given_up(scene, agent):
    watch = scene.watch(served=False)
    scene.link.silence(to_broker=False)
    wait_until(lambda: not watch.synced)
    assert scene.metric("reconnects_total") == 0
    assert agent.connected
    scene.link.restore()
    assert watch.wait_synced()


def test_a_server_drains_its_queue_under_an_alarm_although_its_bus_watches(
    scene, busy_agent, amqp_broker, admin
):
    watch = scene.watch(served=False)
    stale_at = watch._event_queue.stale_at
    with amqp_broker.memory_alarm():
        began = stale_at()
        # Wait until the bus has checked its queue at least twice.
        wait_until(lambda: stale_at() > began + 1.5)
        busy_agent.turns.release(3)
        wait_until(lambda: busy_agent.started == [0, 1, 2])
        wait_until(lambda: not watch.synced)


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "holding requests"])
def test_a_queue_that_the_broker_has_forgotten_is_replaced(scene, agent, admin, request, busy):
    if busy:
        request.getfixturevalue("busy_agent")
    watch = scene.watch()
    forget_queue(admin, event_queue(admin)["name"])
    scene.expect(watch, scene.change_silently())
    scene.expect_push(watch)
    assert "queue_lost" in scene.resyncs()


def test_markers_need_only_the_permissions_of_the_event_queue_and_are_one_a_heartbeat(scene, admin):
    own = r"^(events_\w+|pyamqprpc\.groups)$"
    url = admin.add_user(configure=own, write=r"^events_\w+$", read=own + r"|^amq\.direct$")
    scene.connect().publisher("groups")
    scene.agent = scene.connect(url, registry=scene.registry, heartbeat=1)
    scene.watch(served=False)
    scene.agent.watch("groups", fetch=scene.source.fetch)
    admin.bind(admin.declare_queue("spy"), event_queue(admin)["name"], "")
    wait_until(lambda: admin.depth("spy") >= 2)
    first, second = (json.loads(admin.get("spy").body)["time"] for _ in range(2))
    assert second - first >= 0.99


@pytest.mark.parametrize("bound", ["events", "bytes"])
def test_the_queue_of_a_stalled_watcher_is_bounded_and_its_drops_cause_a_resync(
    scene, admin, timings, bound
):
    if bound == "events":
        timings.max_backlog_events = 1000
    else:
        timings.max_backlog_bytes = 1000 * 1000
    options = {"registry": scene.registry, "heartbeat": 60, "max_message_bytes": 2**16}
    scene.agent = scene.connect(scene.link.url, **options)
    watch = scene.watch(on_change=None)
    scene.link.silence()
    # The queue will drop the one event of b.
    for id in "a" * 200 + "b" + "a" * 2000:
        scene.update(id, "x" * 1000)
    assert scene.publisher.flush()
    assert event_queue(admin)["messages_ready"] <= 1000
    scene.link.restore()
    wait_until(lambda: watch.snapshot() == scene.source.rows)
    settle(watch)
    assert scene.resyncs() == {"backlog": 1}
    assert scene.metric("event_lag_seconds_count") < 1000


def test_a_watcher_behind_a_slow_link_drops_its_backlog_and_its_calls_go_on(scene, agent):
    scene.connect().serve("echo", Echo())
    watch = scene.watch(on_change=None)
    # However slowly this test runs, no resync can end before the test has looked.
    has_looked = threading.Event()
    scene.source.before_fetch = lambda ids: has_looked.wait(60)
    scene.link.throttle(100_000)
    # These events would take half a minute to arrive.
    for _ in range(6000):
        last = scene.update("a", "x" * 400)
    assert scene.publisher.flush()
    assert agent.client("echo", idempotent=True).call("echo", value="here") == "here"
    assert scene.metric("event_lag_seconds_count") < 3000
    wait_until(lambda: not watch.synced)
    has_looked.set()
    assert watch.wait_synced()
    assert watch.get("a") == last
    assert scene.metric("event_lag_seconds_count") < 3000
