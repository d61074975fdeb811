"""A message that the broker refuses fails alone, and one that is cut short is reported."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyamqprpc import ConfigError
from pyamqprpc._amqp import refusals
from pyamqprpc._amqp.entities import Refused
from pyamqprpc._amqp.message import Message, PublishOutcome
from pyamqprpc._amqp.refusals import LONGEST_HOLD, TRUSTED_AFTER, KeyGuard, Written
from tests.kit import wait_until

from .kit import Service

NO_KEY = "ACCESS_REFUSED - access to topic 'b' in exchange 'x' in vhost '/' refused for user 'u'"
NO_EXCHANGE = "ACCESS_REFUSED - access to exchange 'x' in vhost '/' refused for user 'u'"


def written(*keys):
    return [Written(Message(key.encode(), b""), 0, returned=False) for key in keys]


@pytest.mark.parametrize(
    ("text", "confirmed_any", "expected"),
    [
        (NO_KEY, False, "UNKNOWN FORBIDDEN DROPPED FORBIDDEN"),
        (NO_EXCHANGE, False, "FORBIDDEN FORBIDDEN FORBIDDEN FORBIDDEN"),
        (NO_EXCHANGE, True, "UNKNOWN UNKNOWN UNKNOWN FORBIDDEN"),
    ],
    ids=["a key", "the exchange", "the exchange, from some point on"],
)
def test_a_message_before_a_refused_one_is_never_said_to_be_unsent(text, confirmed_any, expected):
    messages = written("bb", "b", "c", "b")
    error = Refused(403, text)
    outcomes = refusals.outcomes(messages, error, confirmed_any=confirmed_any)
    assert outcomes == [PublishOutcome[name] for name in expected.split()]


def test_a_message_is_forbidden_if_any_of_its_keys_is():
    class WithMoreKeys(Message):
        more_keys = (b"b",)

    messages = [*written("a"), Written(WithMoreKeys(b"a", b""), 0, returned=False), *written("c")]
    outcomes = refusals.outcomes(messages, Refused(403, NO_KEY), confirmed_any=True)
    assert [each.name for each in outcomes] == ["UNKNOWN", "FORBIDDEN", "DROPPED"]


def test_a_stuck_confirm_holds_new_keys_up_only_once():
    guard = KeyGuard()
    stuck = Message(b"a", b"")
    assert guard.write_at(None, now=0) == 0
    assert guard.write_at(stuck, now=1) == 1 + LONGEST_HOLD
    assert [guard.write_at(stuck, now) for now in (2, 3)] == [2, 3]


def test_many_allowed_keys_end_the_holding_and_a_refused_one_brings_it_back():
    guard = KeyGuard()
    unconfirmed = Message(b"a", b"")
    for key in (b"b", *(b"%d" % n for n in range(TRUSTED_AFTER))):
        guard.written(key)
    assert guard.write_at(unconfirmed, now=0) == 0
    guard.channel_closed(written("b"), Refused(403, NO_KEY))
    assert b"b" not in guard.known and guard.write_at(unconfirmed, now=0) > 0


@pytest.mark.parametrize("forbidden", ["plain", "l'été", "k" * 210], ids=["plain", "odd", "long"])
def test_a_forbidden_topic_fails_no_call_or_cast_beside_it(
    amqp_connect, admin, monkeypatch, forbidden
):
    monkeypatch.setattr(refusals, "LONGEST_HOLD", 30)  # confirms are slow on a busy machine
    service = Service()
    amqp_connect().serve("allowed", service)
    url = admin.add_user()
    admin.set_topic_permissions(url, "pyamqprpc", write="^allowed$")
    bus = amqp_connect(url)

    def send(n):
        client = bus.client(forbidden if n % 20 == 10 else "allowed")
        (client.call if n % 3 else client.cast)("note", value=n)

    with ThreadPoolExecutor(16) as pool:
        futures = [pool.submit(send, n) for n in range(200)]
    errors = {n: type(each.exception()) for n, each in enumerate(futures) if each.exception()}
    assert errors == dict.fromkeys(range(10, 200, 20), ConfigError)
    wait_until(lambda: sorted(service.seen) == [n for n in range(200) if n not in errors])


def test_a_consumer_hears_of_a_delivery_that_the_connection_ends_in(amqp_connect, amqp_link, admin):
    admin.declare_queue("q")
    body = bytes(range(256)) * 2**13
    admin.publish("", "q", body)
    io = amqp_connect(amqp_link.url)._lifecycle.io()
    cuts = queue.SimpleQueue()
    amqp_link.throttle(50_000)
    io.soon(lambda: io.connection.channel().consume("q", cuts.put, on_cut=cuts.put))
    wait_until(lambda: len(io.connection._partial_frame) > 5000)
    amqp_link.cut()
    cut = cuts.get(timeout=30)
    assert (cut.size, cut.head, cut.key, cut.redelivered) == (len(body), body[:4096], b"q", False)
    assert 4096 < cut.received < len(body)
