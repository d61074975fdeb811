"""Calls, casts and futures while nothing fails."""

import concurrent.futures
import math
import pickle
import sys
import threading
from queue import SimpleQueue

import pytest

import pyamqprpc
from pyamqprpc import (
    Closed,
    ConnectionLost,
    NoSuchMethod,
    RemoteError,
    Unavailable,
    UnsupportedVersion,
    current_request,
    rpc,
)
from pyamqprpc._rpc.calling import caller
from tests.kit import metric, wait_until

from .kit import WAIT, Desk, Peer, confirmed, discarded, inside, payload, results


@pytest.mark.parametrize("reply_queue", ["shared", "per-call"])
def test_values_arrive_exactly_as_sent(desk, client, reply_queue):
    client = client.options(reply_queue=reply_queue)
    values = [
        None,
        False,
        0,
        "",
        [],
        {},
        -0.0,
        0.1,
        2**200,
        '"\\%b\0é😀\ud800',
        {"oslo.message": 1},
    ]
    assert repr(results([client.submit("echo", value=value) for value in values])) == repr(values)
    assert client.call("echo", value=(1, (2,))) == [1, [2]]


def test_a_queue_for_one_call_goes_with_it(desk, client, admin):
    before = admin.queues(), admin.exchanges()
    assert client.options(reply_queue="per-call").call("echo", value=1) == 1
    wait_until(lambda: (len(admin.queues()), len(admin.exchanges())) == tuple(map(len, before)))


def test_every_keyword_goes_to_the_method(amqp_bus):
    class Any:
        @rpc
        def take(this, **args):
            return args

    amqp_bus.serve("any", Any())
    args = {"timeout": 0, "method": "m", "self": 1, "server": "s", "_msg_id": 2}
    assert amqp_bus.client("any").call("take", **args) == args


def test_only_marked_methods_can_be_called(amqp_bus):
    class Mixed(Desk):
        def echo(self, value):
            return "the mark is not inherited by an override"

        @property
        def trap(self):
            raise AssertionError("serve ran a property")

        @rpc
        @staticmethod
        def outside():
            return "static"

        @classmethod
        @rpc
        def inside(cls):
            return cls.__name__

    amqp_bus.serve("mixed", Mixed())
    client = amqp_bus.client("mixed")
    assert [client.call("outside"), client.call("inside")] == ["static", "Mixed"]
    for name in ("echo", "wait_for", "trap", "__init__", "gate.set", "missing"):
        with pytest.raises(NoSuchMethod, match=f"mixed.{name}"):
            client.call(name)


def test_a_named_server_gets_its_own_calls_and_a_share_of_the_rest(serve, client):
    serve("a", server="a")
    serve("b", server="b")
    assert {client.options(server="b").call("note", tag=n) for n in range(10)} == {"b"}
    assert {client.call("note", tag=n) for n in range(10)} == {"a", "b"}
    with pytest.raises(Unavailable, match="desk.note.*'c'"):
        client.options(server="c").call("note", tag=0)


def test_a_fanout_cast_reaches_the_servers_that_are_connected(serve, client):
    everyone = client.options(fanout=True)
    everyone.cast("note", tag="nobody")
    a = serve("a")
    b = serve("b")
    everyone.cast("note", tag="both")
    a.wait_for("both")
    a.server.close()
    everyone.cast("note", tag="one")
    b.wait_for("both", "one")
    b.server.close()
    everyone.cast("note", tag="nobody again")
    assert a.started == ["both"]


def test_versions_and_namespaces_pick_the_endpoint(amqp_bus):
    old = Desk("old")
    new = Desk("new")
    other = Desk("other")
    new.rpc_version = "2.10"
    other.rpc_namespace = "admin"
    amqp_bus.serve("desk", old, new, other, version="1.5")

    def reach(**options):
        return amqp_bus.client("desk", **options).call("note", tag=0)

    assert [reach(), reach(version="1.4.9"), reach(version="1.5")] == ["old"] * 3
    assert [reach(version="2.9"), reach(namespace="admin")] == ["new", "other"]
    for options in ({"version": "1.10"}, {"version": "3.0"}, {"namespace": "none"}):
        with pytest.raises(UnsupportedVersion, match=next(iter(options.values()))):
            reach(**options)


def test_calls_inside_a_method_inherit_its_deadline_and_context(amqp_bus):
    seen = SimpleQueue()

    class Relay:
        @rpc
        def outer(self):
            inner = amqp_bus.client("relay", timeout=3600)
            inner.call("inner")
            inner.cast("inner")

        @rpc
        def inner(self):
            request = current_request()
            seen.put((request.context, request.time_left(), request.redelivered))

    amqp_bus.serve("relay", Relay())
    context = {"user": {"roles": ["a"]}, "hop": 1}
    client = amqp_bus.client("relay", timeout=50, context=context)
    context["user"]["roles"].append("added too late")
    client.options(timeout=40).call("outer")
    expected = {"user": {"roles": ["a"]}, "hop": 1}
    assert seen.get(timeout=WAIT) == (expected, pytest.approx(25, abs=15.01), False)
    assert seen.get(timeout=WAIT) == (expected, math.inf, False)
    with pytest.raises(pyamqprpc.Error, match="only inside"):
        current_request()


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError

    @property
    def kwargs(self):
        raise RuntimeError


def test_whatever_a_method_raises_is_a_remote_error(amqp_bus):
    errors = [ValueError("bad", {1}), NoSuchMethod("inner"), SystemExit(3), Unprintable()]

    class Failing:
        @rpc
        def fail(self, which):
            raise errors[which]

        @rpc
        def unsendable(self):
            return {"ids": {1}}

    amqp_bus.serve("failing", Failing(), workers=1)
    client = amqp_bus.client("failing")
    caught = [client.submit("fail", which=n).exception(WAIT) for n in range(4)]
    assert [type(error) for error in caught] == [RemoteError] * 4
    assert [error.exc_type for error in caught[:3]] == ["ValueError", "NoSuchMethod", "SystemExit"]
    assert str(caught[0]) == "failing.fail raised ValueError: ('bad', {1})"
    assert "raise errors[which]" in caught[0].traceback
    assert "Unprintable" in str(caught[3])
    with pytest.raises(RemoteError, match=r"EncodeError: the result\['ids'\] is of type set"):
        client.call("unsendable")


def test_a_cast_that_raises_is_logged_and_not_run_again(desk, client, admin, caplog):
    client.cast("text", size="many")
    wait_until(lambda: "desk.text raised" in caplog.text)
    desk.server.close()
    assert admin.depth("desk") == 0
    assert metric(desk.registry, "server_call_duration_seconds_count", outcome="error") == 1


ERRORS = {
    "Error": "NotExecuted OutcomeUnknown RemoteError Retry ConfigError NotSubscribed",
    "NotExecuted": "Unavailable NoSuchMethod UnsupportedVersion InvalidArguments "
    "EncodeError Closed",
    "Unavailable": "SendTimeout Overloaded",
    "OutcomeUnknown": "CallTimeout ConnectionLost ServerLost",
}


def test_errors_form_the_documented_tree_and_can_be_pickled():
    for parent, children in ERRORS.items():
        for name in children.split():
            kind = getattr(pyamqprpc, name)
            assert kind.__bases__[0] is getattr(pyamqprpc, parent)
            assert issubclass(kind, TimeoutError) == name.endswith("Timeout")
            arguments = {"RemoteError": ["KeyError", "m", "tb", "t.m"], "Retry": [3]}
            error = kind(*arguments.get(name, ["t.m: why"]))
            copy = pickle.loads(pickle.dumps(error))
            assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))


def test_done_callbacks_run_off_the_io_thread_and_may_call(desk, client, amqp_bus):
    seen = SimpleQueue()

    def call_again(future):
        seen.put((threading.current_thread(), client.call("echo", value=future.result())))

    future = client.submit("hold", tag="a")
    for callback in (lambda _: 1 / 0, lambda _: sys.exit(), call_again):
        future.add_done_callback(callback)
    desk.gate.set()
    thread, value = seen.get(timeout=WAIT)
    assert value == "a"
    assert thread is not inside(amqp_bus).io.thread
    future.add_done_callback(call_again)
    assert seen.get_nowait() == (threading.current_thread(), "a")


def test_a_reply_reaches_only_the_call_that_asked(client, admin, amqp_registry):
    peer = Peer(admin, "desk")
    futures = [client.submit("echo", value=n) for n in range(3)]
    first, second, third = (peer.take() for _ in futures)
    peer.reply(third, result="third")
    peer.reply(third, result="third again")
    peer.reply({**first, "_msg_id": "unknown"}, result="nobody's")
    peer.reply(first, result="first")
    peer.reply(second, result="second")
    assert results(futures) == ["first", "second", "third"]
    assert discarded(amqp_registry, "late_reply") == 2


def test_replies_after_a_timeout_or_a_cancel_are_counted_and_dropped(desk, client, amqp_registry):
    cancelled = client.submit("hold", tag="cancelled")
    told = []
    cancelled.add_done_callback(told.append)
    desk.wait_for("cancelled")
    assert cancelled.cancel() and cancelled.cancel()
    assert concurrent.futures.wait([cancelled], 0).done == {cancelled}
    late = client.options(timeout=1.5).submit("hold", tag="late")
    assert isinstance(late.exception(WAIT), pyamqprpc.CallTimeout)
    assert not late.cancel()
    assert metric(amqp_registry, "client_calls_in_flight") == 0
    desk.gate.set()
    wait_until(lambda: discarded(amqp_registry, "late_reply") == 2)
    assert told == [cancelled]
    assert client.call("echo", value=1) == 1


def test_pending_calls_have_a_bound_and_give_their_room_back(
    desk, client, amqp_bus, timings, background
):
    timings.max_pending_bytes = 5 * caller.CALL_BYTES
    held = [client.submit("hold", tag=n) for n in range(4)]
    held[0].add_done_callback(lambda _: None)
    with pytest.raises(pyamqprpc.SendTimeout):
        client.options(timeout=0.2).call("note", tag=-1)
    waiting = background(client.call, "note", tag=4, padding="x" * 20_000)
    held.pop().cancel()
    desk.gate.set()
    assert results([*held, waiting]) == [0, 1, 2, "desk"]
    assert -1 not in desk.started
    wait_until(lambda: not inside(amqp_bus).room.used)


def test_closing_the_bus_ends_each_call_with_what_is_known(desk, client, amqp_bus, amqp_link):
    sent = client.submit("hold", tag="sent")
    told = SimpleQueue()
    sent.add_done_callback(told.put)
    confirmed(amqp_bus)
    with amqp_link.outage():
        wait_until(lambda: not amqp_bus.connected)
        unsent = client.submit("note", tag="unsent")
        amqp_bus.close(timeout=0.5)
    assert isinstance(sent.exception(WAIT), ConnectionLost)
    assert isinstance(unsent.exception(WAIT), Closed)
    assert told.get(timeout=WAIT) is sent
    for send in (client.call, client.submit, client.cast):
        with pytest.raises(Closed, match="desk.echo"):
            send("echo", value=1)


@pytest.mark.parametrize(
    ("value", "enveloped"),
    [({"type": 1}, False), ({"__type__": 1}, True), ([{"__type__": 1}, "a:b"], True)],
)
def test_only_a_request_that_oslos_parser_could_change_gets_an_envelope(
    client, admin, value, enveloped
):
    peer = Peer(admin, "desk")
    client.cast("echo", value=value)
    message = wait_until(lambda: admin.get(peer.queue))
    assert (b"oslo.message" in message.body, payload(message)["args"]) == (
        enveloped,
        {"value": value},
    )


def test_a_name_that_is_too_long_is_shown_as_cut(any_connect):
    message = r"nnn\.\.\.' is longer than the limit of 250 bytes"
    with pytest.raises(pyamqprpc.ConfigError, match=message):
        any_connect().client("desk", server="n" * 300)
