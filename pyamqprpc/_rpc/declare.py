"""Making a server's queue, in a way that both the broker and oslo.messaging's servers accept."""

import threading

from .._amqp.channel import PRECONDITION_FAILED, Exchange, Queue, Refused
from .._amqp.connection import Connection
from .._amqp.dial import IO_THREAD, declare_apart
from .._amqp.link import Link
from .._amqp.tasks import Promise


async def ensure_queue(link: Link, connection: Connection, queue: Queue, source: Exchange) -> None:
    """Use the queue as it is if it exists, and else declare it. The I/O thread runs this."""
    if await connection.find(queue):
        return
    if not queue.exclusive and (
        not queue.durable or await _oslo_would_fall_back(connection, queue, source)
    ):
        transient = queue._replace(durable=False)
        if not await _transient_is_forbidden(link, connection, transient):
            queue = transient
        elif not queue.durable:
            advice = 'pass queues="durable" or queues="quorum"'
            raise Refused(PRECONDITION_FAILED, f"it allows no transient queues; {advice}")
    await connection.ensure(queue)


async def _oslo_would_fall_back(connection: Connection, queue: Queue, source: Exchange) -> bool:
    """A durable oslo server that finds its exchange transient insists on transient queues too."""
    if source.durable and queue.arguments.get("x-queue-type") != "quorum":
        try:
            await connection.declare(source)
        except Refused as refusal:
            if not refusal.permanent:
                raise
            return "inequivalent arg 'durable'" in str(refusal)
    return False


def _transient_is_forbidden(link: Link, connection: Connection, queue: Queue) -> Promise[bool]:
    answer: Promise[bool] = Promise()

    def ask() -> None:
        link.soon(answer.resolve, declare_apart(link.settings, connection.address, queue))

    threading.Thread(target=ask, name=IO_THREAD, daemon=True).start()
    return answer
