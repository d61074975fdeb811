"""Users' threads and the I/O thread wake each other, whatever comes between."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyamqprpc._amqp import transport
from tests.kit import wait_until


def test_ctrl_c_just_before_the_ring_leaves_the_bus_usable(memory_connect, monkeypatch):
    monkeypatch.setattr(transport, "LONGEST_SLEEP", 600)
    io = memory_connect()._lifecycle.io()

    def interrupted():
        del io._wakeup.ring
        raise KeyboardInterrupt

    def wake_is_interrupted():
        """A thread that is awake is not rung."""
        try:
            io.wake()
        except KeyboardInterrupt:
            return True
        return False

    io._wakeup.ring = interrupted
    wait_until(wake_is_interrupted)
    ran = threading.Event()
    io.soon(ran.set)
    try:
        assert ran.wait(10)
    finally:
        io._wakeup.ring()


@pytest.mark.parametrize("end", ["set-up", "outage", "close", "crash"])
def test_a_wait_for_a_set_up_ends_long_before_its_timeout(amqp_connect, amqp_link, end):
    bus = amqp_connect(amqp_link.url, connect_timeout=60)
    io = bus._lifecycle.io()
    done = threading.Event()

    def crash():
        raise SystemExit

    ends = {
        "set-up": lambda: io.soon(done.set),
        "outage": amqp_link.cut,
        "close": bus.close,
        "crash": lambda: io.soon(crash),
    }
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(io.wait_for, done, through_outage=end != "outage")
        wait_until(lambda: io._set_up_waits)
        ends[end]()
        assert waiting.result(20) is (end == "set-up")
    assert not io._set_up_waits
