"""A message with several routing keys has one outcome, whether or not it goes as copies."""

from contextlib import contextmanager

import pytest

from pyamqprpc._amqp import rabbitmq
from pyamqprpc._amqp.confirms import ConfirmedPublisher
from pyamqprpc._amqp.entities import Exchange, Queue
from pyamqprpc._amqp.message import Message
from tests.kit import wait_until
from tests.kit.qpid import QpidAdmin
from tests.kit.settings import broker_setting


class WithMoreKeys(Message):
    __slots__ = ("more_keys",)


class Sender:
    """Sends to the exchange "x", where the keys "a", "b" and "c" each lead to a consumed queue."""

    def __init__(self, bus):
        self.io = bus._lifecycle.io()
        self.publisher = ConfirmedPublisher(self.io, "x")
        self.outcomes = []
        self.received = {key: [] for key in "abc"}
        self.io.run(self._set_up).result(30)

    async def _set_up(self, connection):
        channel = await connection.wait_for_channel()
        channel.declare_exchange(Exchange("x", "topic", durable=True))
        for key, bodies in self.received.items():
            channel.declare_queue(Queue(key, durable=True))
            channel.bind(key, "x", key)
            _, started = channel.consume(
                key, lambda delivery, bodies=bodies: bodies.append(delivery.body), auto_ack=True
            )
            await started

    def send(self, *messages):
        """Each message is its keys and its body. All are written in one turn."""

        def put_all():
            for keys, body in messages:
                self._put([key.encode() for key in keys.split()], body)

        self.io.soon(put_all)

    def _put(self, keys, body):
        def on_outcome(outcome, reason):
            self.outcomes.append((body, outcome.name))

        message = WithMoreKeys(keys[0], body, on_outcome, resend=True)
        message.more_keys = keys[1:]
        self.publisher.put(message)

    def settled(self, count):
        """The outcomes by body. There must be just so many, and nothing may be left over."""
        wait_until(lambda: len(self.outcomes) >= count and not self.publisher.backlog)
        assert len(self.outcomes) == count
        assert self.publisher._unconfirmed_bytes == 0
        return dict(self.outcomes)


def test_each_key_gets_each_body_whole_and_in_order(any_connect):
    sender = Sender(any_connect())
    bodies = [b"", b"small", bytes(range(256)) * 2000, b"last"]
    sender.send(*[("a unbound b c", body) for body in bodies])
    assert sender.settled(4) == dict.fromkeys(bodies, "CONFIRMED")
    wait_until(lambda: sender.received == dict.fromkeys("abc", bodies))


@pytest.mark.parametrize("keys", ["full a b", "a full b", "a b full"])
def test_one_full_queue_nacks_the_message_and_none_beside_it(any_connect, keys):
    sender = Sender(any_connect())

    async def add_full_queue(connection):
        with connection.channel() as channel:
            channel.declare_queue(Queue("full", durable=True, arguments=rabbitmq.bounded(0, 0)))
            await channel.bind("full", "x", "full")

    sender.io.run(add_full_queue).result(30)
    sender.send(("a b", b"before"), (keys, b"nacked"), ("a b", b"after"))
    expected = {b"before": "CONFIRMED", b"nacked": "NACKED", b"after": "CONFIRMED"}
    assert sender.settled(3) == expected


def test_a_cut_before_the_confirms_sends_every_key_again(amqp_connect, amqp_link, admin):
    sender = Sender(amqp_connect(amqp_link.url))
    for key in "de":
        admin.declare_queue(key)
        admin.bind(key, "x", key)
    sender.send(("a", b"opens the channel"))
    sender.settled(1)
    amqp_link.silence(to_broker=False)
    sender.send(("d e", b"again"))
    wait_until(lambda: admin.depth("e") == 1)
    amqp_link.cut()
    amqp_link.restore()
    assert sender.settled(2)[b"again"] == "CONFIRMED"
    wait_until(lambda: [admin.depth(key) for key in "de"] == [2, 2])


def test_a_forbidden_key_fails_only_its_own_messages(amqp_connect, admin):
    url = admin.add_user()
    sender = Sender(amqp_connect(url))
    if isinstance(admin, QpidAdmin):
        admin.deny(("PUBLISH", "EXCHANGE", {"ROUTING_KEY": "secret"}))
    else:
        admin.set_topic_permissions(url, "x", write="^[abc]$")
    sender.send(("a b", b"1"), ("a secret b", b"2"), ("a b", b"3"), ("secret a", b"4"))
    sender.send(("a b", b"5"))
    expected = dict.fromkeys([b"1", b"3", b"5"], "CONFIRMED")
    expected |= dict.fromkeys([b"2", b"4"], "FORBIDDEN")
    assert sender.settled(5) == expected


@contextmanager
def size_limit(admin, size):
    broker = admin.broker
    if not isinstance(admin, QpidAdmin):
        with broker_setting(broker, "max_message_size", size):
            yield
        return
    broker.manage("POST", "port/AMQP", {"context": {"qpid.max_message_size": size}})
    try:
        yield
    finally:
        broker.manage("POST", "port/AMQP", {"context": {}})


def test_a_body_over_the_brokers_limit_fails_alone(amqp_connect, admin):
    large = b"x" * 300_000
    with size_limit(admin, 200_000):
        sender = Sender(amqp_connect())
        sender.send(("a b", b"before"), ("a b c", large), ("a b", b"after"))
        outcomes = sender.settled(3)
    assert outcomes == {b"before": "CONFIRMED", large: "TOO_LARGE", b"after": "CONFIRMED"}
    wait_until(lambda: b"after" in sender.received["b"])
    assert large not in sender.received["b"]
