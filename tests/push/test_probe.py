"""A busy publisher leaves out the key of the whole type, but only while that loses nothing."""

import time

import pytest

from pyamqprpc._push.publishing import probe
from tests.kit import wait_until

LEASE = 1.0


@pytest.fixture
def has_second_key(scene, admin, timings):
    """Publishes an event, and tells how it reached the broker."""
    timings.probe_lease = LEASE
    assert scene.publisher.flush()
    admin.bind(admin.declare_queue("spy"), scene.exchange, "spied")

    def has_second_key():
        scene.publisher.changed("spied")
        assert scene.publisher.flush()
        return "CC" in (admin.get("spy").properties.headers or {})

    return has_second_key


def test_a_busy_publisher_omits_the_whole_type_key_only_until_its_lease_ends(scene, has_second_key):
    assert all(has_second_key() for _ in range(probe.BUSY))
    wait_until(lambda: not has_second_key())
    scene.publisher._buffer._publisher._probes.put = lambda message: None
    assert scene.publisher.flush()  # so the I/O thread is not in the middle of a probe
    time.sleep(LEASE)
    assert has_second_key()


def test_a_watch_of_everything_that_starts_during_a_lease_misses_nothing(
    scene, has_second_key, timings
):
    timings.second_fetch_after = 1000
    wait_until(lambda: not has_second_key())
    watch = scene.agent.watch("groups", everything=True)
    assert watch.wait_synced()
    scene.update("a")
    scene.update("new")
    del scene.source.rows["b"]
    scene.publisher.delete("b")
    wait_until(lambda: watch.snapshot() == scene.source.rows)
    assert scene.resyncs() == {}


def test_a_watch_of_everything_gets_every_event_of_a_busy_publisher(scene, timings):
    timings.probe_rest = 0
    watch = scene.watch(everything=True)
    for _ in range(20):
        for _ in range(2 * probe.BUSY):
            scene.update("a")
        assert scene.publisher.flush()
    wait_until(lambda: scene.metric("event_lag_seconds_count") == 40 * probe.BUSY)
    assert watch.snapshot() == scene.source.rows
    assert scene.metric("discarded_messages_total") == 0


def test_a_burst_waits_for_a_probe_and_so_goes_without_the_second_key(scene, admin, timings):
    timings.probe_lease = 100
    publisher = scene.agent.publisher("groups")
    admin.bind(admin.declare_queue("spy"), scene.exchange, "spied")
    with scene.link.outage():
        wait_until(lambda: not scene.agent.connected)
        for _ in range(probe.BURST):
            publisher.changed("spied")
    assert publisher.flush()
    assert admin.get("spy").properties.headers is None
