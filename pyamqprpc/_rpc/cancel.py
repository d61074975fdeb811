"""Cancelling a consumer of a quorum queue without marking any request as redelivered.

The broker takes back what such a queue has handed out while the cancel was on its way, and flags
it just as it would after a crash, so the next server would have to answer ``ServerLost``. Nothing
is on its way to a consumer that has no room, or that is outranked by one that has. So a shield
outranks the consumer while that is cancelled, and is then filled up and cancelled in turn.
"""

from collections.abc import Callable

from .._amqp.channel import Channel, Delivery, Queue, Refused
from .._amqp.link import Link
from .._amqp.message import Message
from .._amqp.tasks import Promise
from .wire import PING

FILLER = f'{{"method":"{PING}"}}'.encode()  # a cast that does no harm, whoever gets it
TOP_PRIORITY = 2**30
ROOM = 64  # for what arrives while the consumer is being cancelled
FILL_ROUNDS, FILL_WAIT = 4, 0.5


async def may_be_quorum(channel: Channel, queue: Queue) -> bool:
    """An existing queue is used as it is, and only a declare shows whether it is what we meant."""
    if queue.arguments.get("x-queue-type") == "quorum":
        return True
    try:
        if queue.durable:
            await channel.connection.declare(queue)
    except Refused as refusal:
        return "arg 'durable'" not in str(refusal)  # a quorum queue is always durable
    return False


async def cancel_shielded(
    link: Link, channel: Channel, queue: Queue, tag: str, deliver: Callable[[Delivery], None]
) -> None:
    """The I/O thread runs this. Nothing may be acked meanwhile, since that would make room."""
    tags, room = [tag], 0
    filled: Promise[None] = Promise()

    def catch(delivery: Delivery) -> None:
        nonlocal room
        room -= 1
        deliver(delivery)
        if not room:
            filled.resolve(None)

    # The first shield only waits out earlier acks; if requests are then left over, all are full.
    for size in (1, ROOM):
        room += size
        channel.set_prefetch(size)
        tag, started = channel.consume(queue.name, catch, priority=TOP_PRIORITY + size)
        tags.append(tag)
        await started
        if (await channel.declare_queue(queue, passive=True)).message_count:
            break
    await channel.cancel(tags[0])
    for _ in range(FILL_ROUNDS):
        if not room or channel.error or link.blocked:
            break
        filled = Promise()
        for _ in range(room):
            link.queues.put(Message(queue.name.encode(), FILLER))
        await link.clock.wait(filled, FILL_WAIT)
    for tag in tags[1:]:
        await channel.cancel(tag)
