"""More calls than the servers can run: the rules against a simulated queue, and then for real."""

import random
import threading
import time
from collections import Counter, deque
from concurrent.futures import wait

import pytest

from pyamqprpc import CallTimeout, Overloaded, current_request, rpc
from pyamqprpc._rpc import wire
from pyamqprpc._rpc.serving.overload import CallerClocks, Shedder
from tests.kit import metric, wait_until

from .kit import WAIT, Peer


def simulate(arrivals, duration, timeout, workers=8):
    """The outcomes of calls that wait in one queue, which expires them as the broker does."""
    shedder = Shedder()
    outcomes = Counter()
    running = []
    queue = deque(arrivals)
    now = 0
    while queue or running:
        if running and (len(running) == workers or not queue or running[0][0] <= queue[0]):
            now, began, deadline = running.pop(0)
            shedder.finished("m", timeout, deadline, began, now)
            outcomes["ok" if now <= deadline else "late"] += 1
            continue
        sent = queue.popleft()
        now = max(now, sent)
        if now > sent + wire.EXPIRES_AT * timeout:
            outcomes["expired"] += 1
        elif shedder.refuses("m", timeout, sent + timeout, now):
            outcomes["refused"] += 1
        else:
            running = sorted([*running, (now + duration(), now, sent + timeout)])
    return outcomes


@pytest.mark.parametrize("factor", [2, 10])
@pytest.mark.parametrize("mean", [0.02, 0.1, 0.25])
@pytest.mark.parametrize("spread", ["constant", "uniform", "exponential"])
def test_an_overloaded_server_completes_most_of_its_capacity_in_time(factor, mean, spread):
    dice = random.Random(1)
    seconds = 30
    capacity = 8 / mean
    duration = {
        "constant": lambda: mean,
        "uniform": lambda: dice.uniform(0, 2 * mean),
        "exponential": lambda: dice.expovariate(1 / mean),
    }[spread]
    arrivals = [n / (factor * capacity) for n in range(int(factor * capacity * seconds))]
    assert simulate(arrivals, duration, timeout=1.5)["ok"] >= 0.85 * capacity * seconds


@pytest.mark.parametrize("duration", [0.01, 0.3, 2])
def test_a_burst_that_fits_into_nine_tenths_of_its_timeout_loses_nothing(duration):
    count = 8 * int(0.9 * 10 / duration)
    assert simulate([0] * count, lambda: duration, timeout=10) == {"ok": count}


def test_a_call_that_has_not_waited_is_never_refused():
    shedder = Shedder()
    shedder.finished("m", 1, deadline=1, began=0.5, now=30)
    assert shedder.refuses("m", 1, deadline=30.5, now=30)
    assert not shedder.refuses("m", 1, deadline=31, now=30)
    assert not shedder.refuses("another method", 1, deadline=30.5, now=30)
    assert not shedder.refuses("m", 1, deadline=1000.5, now=1000)


@pytest.mark.parametrize("offset", [-3600, 0, 3600])
def test_a_wait_is_dated_whatever_the_callers_clock_reads(offset):
    clocks = CallerClocks()
    assert clocks.waited("bus", 5000 + offset, 60, now=5010) == 0
    clocks.note("bus", 5008 + offset, now=5008)
    assert clocks.waited("bus", 5000 + offset, 60, now=5010) == 10
    assert clocks.waited("bus", 5009 + offset, 60, now=5010) == 1
    assert clocks.waited("other bus", 5000 + offset, 60, now=5010) == 0


def test_a_caller_whose_clock_stood_still_does_not_seem_to_have_waited():
    clocks = CallerClocks()
    clocks.note("bus", 100, now=100)
    assert clocks.waited("bus", 101, 60, now=4000) == 0


class Work:
    def __init__(self):
        self.ran = []

    @rpc
    def work(self, seconds, tag=None):
        self.ran.append(tag)
        time.sleep(seconds)

    @rpc
    def time_left(self):
        return current_request().time_left()


def test_an_overloaded_server_refuses_calls_but_not_casts_or_older_callers(
    amqp_connect, amqp_registry, admin
):
    work = Work()
    bus = amqp_connect()
    amqp_connect(registry=amqp_registry).serve("work", work, workers=2)
    bus.client("work").call("time_left")  # No later timeout then includes the set-up.
    client = bus.client("work", timeout=1)
    older = Peer(admin, "answers")
    futures = {}

    def refused():
        return [tag for tag, f in futures.items() if f.done() and type(f.exception()) is Overloaded]

    def offer_more():
        for _ in range(2):
            futures[len(futures)] = client.submit("work", seconds=0.3, tag=len(futures))
        return len(refused()) >= 5

    wait_until(offer_more)
    client.cast("work", seconds=0.3, tag="cast")
    older.ask("work", "m", method="work", args={"seconds": 0.3, "tag": "older"})
    wait(futures.values())
    assert older.take()["failure"] is None
    assert "cast" in work.ran and not set(refused()) & set(work.ran)
    assert {type(f.exception()) for f in futures.values()} <= {type(None), Overloaded, CallTimeout}
    counted = metric(amqp_registry, "server_call_duration_seconds_count", outcome="overloaded")
    assert counted >= len(refused())


def test_time_left_deducts_the_wait_in_the_broker(any_connect):
    gate = threading.Event()

    class Busy(Work):
        @rpc
        def hold(self):
            gate.wait(WAIT)

    server = any_connect().serve("work", Busy(), workers=1)
    client = any_connect().client("work", timeout=8)
    client.cast("hold")
    future = client.submit("time_left")
    wait_until(lambda: server._service._clocks._readings)  # That takes an eighth of 8 s.
    gate.set()
    assert future.result(WAIT) < 7.01
