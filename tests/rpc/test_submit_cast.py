"""Casts that return a future, and the order in which calls get room."""

import contextlib
from queue import SimpleQueue

import pytest

from pyamqprpc import Api, Closed, EncodeError, SendTimeout, Unavailable, rpc
from pyamqprpc._rpc.calling.outgoing import CALL_BYTES
from tests.kit import metric, wait_until

from .kit import WAIT, Desk, inside, results


def test_the_future_ends_when_the_broker_has_the_cast(serve, client, admin, amqp_registry):
    serve().server.close()
    futures = [client.submit_cast("note", tag=number) for number in range(500)]
    assert results(futures) == [None] * 500
    assert admin.depth("desk") == 500
    assert metric(amqp_registry, "publishes_total", kind="cast", outcome="confirmed") == 500
    serve().wait_for(*range(500))


def test_a_bad_value_raises_at_once_and_a_later_failure_comes_through_the_future(memory_bus):
    client = memory_bus.client("nobody")
    with pytest.raises(EncodeError, match="argument tag"):
        client.submit_cast("note", tag={1})
    assert type(client.submit_cast("note", tag=1).exception(WAIT)) is Unavailable
    assert client.options(fanout=True).submit_cast("note", tag=1).result(WAIT) is None


def test_a_failure_is_logged_though_its_future_was_dropped(memory_bus, caplog):
    memory_bus.client("nobody").submit_cast("note", tag=1)
    wait_until(lambda: "a submitted cast has failed: nobody.note" in caplog.text)


def test_a_contracts_cast_has_no_result_and_leaves_its_middleware_first(memory_connect):
    seen = SimpleQueue()
    left = []

    class Sums(Api):
        @rpc
        def add(self, numbers: set[int]) -> int: ...

    class Service(Sums):
        def add(self, numbers):
            seen.put(numbers)
            return sum(numbers)

    @contextlib.contextmanager
    def record(request):
        yield
        left.append(request.is_cast)

    bus = memory_connect(client_middleware=[record])
    bus.serve("sums", Service())
    assert bus.client("sums").submit_cast(Sums.add, {1, 2}).result(WAIT) is None
    assert left == [True]
    assert seen.get(timeout=WAIT) == {1, 2}


def test_closing_the_bus_sends_the_casts_that_nobody_waited_for(desk, client, amqp_bus):
    futures = [client.submit_cast("note", tag=number) for number in range(200)]
    amqp_bus.close()
    assert [future.result(0) for future in futures] == [None] * 200
    desk.wait_for(*range(200))


def test_in_an_outage_it_blocks_only_when_the_bus_is_full_and_can_be_cancelled(
    desk, client, amqp_bus, amqp_link, timings, background
):
    timings.max_pending_bytes = 3 * CALL_BYTES
    with amqp_link.outage():
        wait_until(lambda: not amqp_bus.connected)
        kept = client.submit_cast("note", tag="kept")
        cancelled = client.submit_cast("note", tag="cancelled")
        late = client.options(timeout=0.1).submit_cast("note", tag="late")
        assert type(late.exception(WAIT)) is SendTimeout
        blocked = background(client.submit_cast, "note", tag="blocked")
        wait_until(lambda: inside(amqp_bus).room.lines)
        assert not blocked.done()
        assert cancelled.cancel()
        admitted = blocked.result(WAIT)
    assert results([kept, admitted]) == [None, None]
    desk.wait_for("kept", "blocked")


def test_a_cast_that_has_been_sent_cannot_be_cancelled(desk, client, amqp_link):
    client.cast("note", tag="opens the channel")
    amqp_link.silence()
    future = client.submit_cast("note", tag="sent")
    wait_until(future.running)
    assert not future.cancel()
    amqp_link.restore()
    assert future.result(WAIT) is None
    desk.wait_for("opens the channel", "sent")


def test_freed_room_goes_to_a_call_that_can_use_it(memory_bus, timings, background):
    """The call that has waited longest is one of a topic that stays full."""
    timings.max_pending_bytes = CALL_BYTES
    desks = {"stuck": Desk(), "moving": Desk()}
    waiting = {}
    for topic, desk in desks.items():
        memory_bus.serve(topic, desk)
        client = memory_bus.client(topic, timeout=200)
        client.submit("hold", tag="fills the room")
        waiting[topic] = background(client.call, "echo", value=topic)
        wait_until(lambda topic=topic: topic in inside(memory_bus).room.lines)
    desks["moving"].gate.set()
    assert waiting["moving"].result(WAIT) == "moving"
    assert not waiting["stuck"].done()
    desks["stuck"].gate.set()
    assert waiting["stuck"].result(WAIT) == "stuck"


def test_closing_the_bus_refuses_a_submit_that_waits_for_room(memory_connect, timings, background):
    timings.max_pending_bytes = CALL_BYTES
    desk = Desk()
    memory_connect().serve("desk", desk)
    bus = memory_connect()
    bus.client("desk").submit("hold", tag="fills the room")
    blocked = background(bus.client("desk").submit, "note", tag="refused")
    wait_until(lambda: inside(bus).room.lines)
    bus.close()
    desk.gate.set()
    assert type(blocked.exception(WAIT)) is Closed
    desk.wait_for("fills the room")
