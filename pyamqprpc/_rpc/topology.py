"""The exchanges and queues of a topic, named as oslo.messaging names them."""

import uuid

from pyamqprpc import _checks
from pyamqprpc._amqp import rabbitmq
from pyamqprpc._amqp.entities import Exchange, Queue, notice_key
from pyamqprpc._settings import Flags

MAX_TOPIC_BYTES = 210  # leaves room for the suffixes below, within AMQP's 255
WEEK = 7 * 24 * 3600


def address(topic: str, server: str | None) -> str:
    """The routing key, and the queue, of a topic or of one of its servers."""
    if server is None:
        return topic
    return f"{topic}.{_checks.name('server', server, 254 - len(topic.encode()))}"


def topic_exchange(name: str, flags: Flags) -> Exchange:
    return Exchange(name, "topic", flags.durable_exchange, flags.auto_delete)


def fanout_exchange(topic: str, flags: Flags) -> Exchange:
    return Exchange(f"{topic}_fanout", "fanout", flags.durable_fanout, auto_delete=True)


def server_queue(name: str, flags: Flags, *, named: bool) -> Queue:
    expiry = rabbitmq.expires(WEEK) if named and flags.expire_named else {}
    return Queue(
        name, flags.durable_queues, False, flags.auto_delete, flags.queue_arguments | expiry
    )


def fanout_queue(topic: str) -> Queue:
    """A server's private queue, for fanout casts and notices.

    Nothing is ever dead-lettered from it. That argument only has the broker check that the user may
    write to the default exchange, as replying requires.
    """
    name = f"{topic}_fanout_{uuid.uuid4().hex}"
    return Queue(name, exclusive=True, auto_delete=True, arguments=rabbitmq.dead_letter(""))


def parking_queue(topic: str, flags: Flags) -> Queue:
    arguments = rabbitmq.queue_type(quorum=rabbitmq.is_quorum(flags.queue_arguments))
    return Queue(f"{topic}_parked", durable=True, arguments=arguments)


def reply_exchange(queue: str) -> Exchange:
    """Servers before oslo.messaging 9.2 reply through this, and declare it with these flags."""
    return Exchange(queue, "direct", auto_delete=True)


def rebind_key(exchange: str, address: str) -> str:
    """Where a caller that finds no queue asks the servers of an address to bind again."""
    return notice_key("bind", exchange, address)
