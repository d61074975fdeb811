"""The broker behind memory:// does what RabbitMQ does. Each test runs on both."""

import queue
from concurrent.futures import Future

import pytest

from pyamqprpc._amqp import frames, rabbitmq
from pyamqprpc._amqp.confirms import ConfirmedPublisher
from pyamqprpc._amqp.entities import Exchange, Queue, Refused
from pyamqprpc._amqp.message import Message, PublishOutcome
from pyamqprpc._amqp.rabbitmq import shielded_cancel
from pyamqprpc._base.clock import monotonic
from tests.kit import wait_until

CONFIRMED = PublishOutcome.CONFIRMED
RETURNED = PublishOutcome.RETURNED


class Peer:
    """A bus's connection and one channel of it, driven from the test's thread."""

    def __init__(self, bus):
        self.bus = bus
        self.io = bus._lifecycle.io()
        self.deliveries = queue.SimpleQueue()
        self.channel = None

    def run(self, step):
        result = Future()

        async def run():
            try:
                if not self.channel or self.channel.error:
                    self.channel = self.io.connection.channel()
                result.set_result(await step(self.channel))
            except Exception as error:
                result.set_exception(error)

        self.io.soon(self.io.spawn, run())
        return result.result(30)

    def __getattr__(self, method):
        return lambda *args: self.run(lambda channel: getattr(channel, method)(*args))

    def queue(self, name, *arguments, **flags):
        merged = {key: value for each in arguments for key, value in each.items()}
        self.declare_queue(Queue(name, not flags.get("exclusive"), arguments=merged, **flags))

    def find(self, entity):
        return self.run(lambda _: self.io.connection.find(entity))

    def depth(self, name):
        return self.find(Queue(name)).message_count

    def publish(self, exchange, key, body=b"", **options):
        outcome = Future()
        publisher = ConfirmedPublisher(self.io, exchange)
        message = Message(key.encode(), body, lambda how, _: outcome.set_result(how), **options)
        message.mandatory = True
        self.io.soon(publisher.put, message)
        return outcome.result(30)

    def consume(self, name, **options):
        return self.run(lambda channel: channel.consume(name, self.deliveries.put, **options)[1])

    def next(self):
        return self.deliveries.get(timeout=30)

    def ack(self, delivery):
        self.io.soon(delivery.channel.ack, delivery.tag)


@pytest.fixture
def peer(any_connect):
    return Peer(any_connect())


def test_a_topic_exchange_matches_words(peer):
    peer.declare_exchange(Exchange("x", "topic"))
    peer.queue("q")
    peer.bind("q", "x", "plain+.key", "one.*", "any.#", "#.end")
    routed = ["plain+.key", "one.a", "any", "any.a.b", "end", "a.b.end"]
    lost = ["plainn.key", "one", "one.a.b", "anything", "a.bend"]
    assert [key for key in routed + lost if peer.publish("x", key) is CONFIRMED] == routed


def test_a_queue_gets_one_copy_by_several_exchanges(peer):
    peer.declare_exchange(Exchange("front", "fanout"))
    peer.declare_exchange(Exchange("back", "direct"))
    peer.bind_exchange("back", "front")
    peer.queue("q")
    peer.bind("q", "back", "a")
    assert (peer.publish("front", "a"), peer.publish("front", "c")) == (CONFIRMED, RETURNED)
    peer.bind("q", "front", "")
    outcomes = [peer.publish("front", key) for key in "ac"]
    assert (outcomes, peer.depth("q")) == ([CONFIRMED] * 2, 3)


def test_a_missing_or_different_entity_is_refused(peer):
    peer.declare_exchange(Exchange("x", "topic"))
    with pytest.raises(Refused) as differs:
        peer.declare_exchange(Exchange("x", "topic", durable=True))
    assert differs.value.permanent and rabbitmq.differs_in_durability(str(differs.value))
    assert peer.find(Queue("absent")) is None
    assert peer.publish("absent", "key") is PublishOutcome.DROPPED


def test_an_exclusive_queue_is_locked_and_ends_with_its_connection(peer, any_connect):
    owner = Peer(any_connect())
    owner.queue("q", exclusive=True)
    with pytest.raises(Refused, match="RESOURCE_LOCKED"):
        peer.consume("q")
    owner.bus.close()
    wait_until(lambda: peer.publish("", "q") is RETURNED)


def test_auto_delete_takes_a_queue_after_its_consumer_and_then_its_exchange(peer):
    exchange = Exchange("x", "direct", auto_delete=True)
    peer.declare_exchange(exchange)
    peer.queue("q", auto_delete=True)
    peer.bind("q", "x", "key")
    peer.cancel(peer.consume("q").consumer_tag)
    wait_until(lambda: not peer.find(Queue("q")) and not peer.find(exchange))


def test_prefetch_holds_deliveries_back_and_a_close_returns_them_to_their_place(peer):
    peer.queue("q")
    for body in (b"1", b"2", b"3", b"4"):
        peer.publish("", "q", body)
    peer.set_prefetch(2)
    peer.consume("q")
    first = peer.next()
    _ = peer.next()
    assert peer.depth("q") == 2
    peer.ack(first)
    assert peer.next().body == b"3"
    peer.close()
    wait_until(lambda: peer.depth("q") == 3)
    peer.consume("q", auto_ack=True)
    again = [peer.next() for _ in range(3)]
    assert [(d.body, d.redelivered) for d in again] == [(b"2", True), (b"3", True), (b"4", False)]


def test_consumers_take_turns_unless_one_has_a_higher_priority(peer, any_connect):
    others = Peer(any_connect()), Peer(any_connect())
    peer.queue("q")
    for other in others:
        other.consume("q")
    peer.set_prefetch(1)
    peer.consume("q", priority=1)
    for body in (b"1", b"2", b"3"):
        peer.publish("", "q", body)
    assert peer.next().body == b"1"
    assert {other.next().body for other in others} == {b"2", b"3"}


def test_an_expired_message_is_dead_lettered_without_its_expiration(peer):
    peer.queue("later")
    peer.queue("waiting", rabbitmq.dead_letter("", "later"))
    peer.consume("later")
    deadline = monotonic() + 0.1
    peer.publish("", "waiting", b"due", deadline=deadline)
    delivery = peer.next()
    assert monotonic() >= deadline
    assert (delivery.body, frames.read_properties(delivery.properties).timeout) == (b"due", None)


def test_a_message_with_no_time_to_live_expires_when_its_holder_goes(peer, any_connect):
    peer.queue("heard")
    peer.consume("heard")
    holder = Peer(any_connect())
    holder.queue("will", rabbitmq.message_ttl(0), rabbitmq.dead_letter("", "heard"))
    holder.consume("will")
    holder.publish("", "will", b"gone")
    assert holder.next().body == b"gone" and peer.deliveries.empty()
    holder.bus.close()
    assert peer.next().body == b"gone"


def test_an_unused_queue_expires(peer):
    peer.queue("q", rabbitmq.expires(0.1))
    wait_until(lambda: peer.publish("", "q") is RETURNED)


@pytest.mark.parametrize("limits", [(2, 100), (100, 2)], ids=["messages", "bytes"])
def test_a_full_queue_drops_its_oldest_message_or_refuses_the_newest(peer, limits):
    peer.queue("drops", rabbitmq.max_length(*limits))
    peer.queue("refuses", rabbitmq.bounded(*limits))
    bodies = (b"1", b"2", b"3")
    assert [peer.publish("", "drops", body) for body in bodies] == [CONFIRMED] * 3
    assert [peer.publish("", "refuses", body) for body in bodies][2] is PublishOutcome.NACKED
    for name, kept in [("drops", bodies[1:]), ("refuses", bodies[:2])]:
        peer.consume(name)
        assert (peer.next().body, peer.next().body) == kept


def test_a_consumer_that_expects_a_cancel_keeps_its_channel(peer, any_connect):
    cancels = []
    peer.queue("q")
    peer.consume("q", on_cancel=lambda: cancels.append(peer.channel.error))
    Peer(any_connect()).delete_queue("q")
    assert wait_until(lambda: cancels) == [None]


@pytest.mark.parametrize(
    "arguments", [{}, rabbitmq.queue_type(quorum=False)], ids=["none", "classic"]
)
def test_a_classic_queue_is_known_to_need_no_shield_whatever_type_it_states(peer, arguments):
    described = Queue("q", durable=True, arguments=arguments)
    peer.queue("q")
    assert not peer.run(lambda _: shielded_cancel.is_needed(peer.io.connection, described))
