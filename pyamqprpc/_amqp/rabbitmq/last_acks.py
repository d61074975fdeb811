"""Getting the last acks of a channel to a quorum queue, before the channel is closed.

RabbitMQ's channel passes at most 32 acks on to such a queue before the queue has committed them.
It keeps the rest, and forgets them if it is closed, so that finished requests are delivered again.
No request that it answers waits for those acks. But a message that is published on the same channel
is committed behind the ones that were passed on, and by its confirm the rest have followed.

The I/O thread runs all of this.
"""

from pyamqprpc._amqp.channel import Channel
from pyamqprpc._amqp.entities import Queue
from pyamqprpc._amqp.message import Message
from pyamqprpc._amqp.tasks import Promise, Timers
from pyamqprpc._base.clock import monotonic

#: So many acks are passed on at once. It is below 32, as a cumulative ack counts for each consumer.
SAFE_ACKS = 16


async def flush(
    timers: Timers, channel: Channel, queue: Queue, filler: bytes, timeout: float
) -> None:
    """Wait until the acks that have been written are with the queue, or ``timeout`` is over.

    The channel must have no consumer, and must never have published. The ``filler`` is the body of
    a harmless message, which expires at once.
    """
    confirmed: Promise[None] = Promise()
    channel.on_confirm = lambda tag, multiple, ack: confirmed.resolve(None)
    channel.on_close = lambda error: confirmed.resolve(None)
    channel.select_confirms()
    now = monotonic()
    channel.publish(b"", Message(queue.name.encode(), filler, deadline=now), now)
    await timers.wait(confirmed, timeout)
