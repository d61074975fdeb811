"""The queues from which one server takes its requests."""

import functools
import threading
from collections.abc import Callable

from pyamqprpc._amqp.channel import Delivery
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._rpc import topology

from .consumer import FanoutConsumer, QueueConsumer
from .held import Source


class ServerQueues:
    """The topic's queue, that of the server's name if it has one, and its private fanout queue.

    It hands on every delivery as it is, whatever its method. Any thread may make it, and then only
    the I/O thread changes it.
    """

    def __init__(
        self,
        io: IOThread,
        exchange: str,
        topic: str,
        address: str,
        prefetch: int,
        on_delivery: Callable[[Source, QueueConsumer, Delivery], None],
        on_stopped: Callable[[], None],
    ) -> None:
        """``on_stopped`` is called each time that one of the queues stops delivering."""

        def consumer(name: str, source: Source) -> QueueConsumer:
            return QueueConsumer(
                io,
                topology.topic_exchange(exchange, io.settings.flags),
                name,
                topology.server_queue(name, io.settings.flags, named=source is Source.NAMED),
                prefetch,
                functools.partial(on_delivery, source),
            )

        self._io = io
        self.shared = consumer(topic, Source.SHARED)
        named = [consumer(address, Source.NAMED)] if address != topic else []
        on_fanout = functools.partial(on_delivery, Source.FANOUT)
        self._fanout = FanoutConsumer(io, exchange, topic, prefetch, on_fanout)
        #: In the order in which to start them. With the private queue first, a missing permission
        #: shows before a request is taken.
        self.consumers = [self._fanout, *named, self.shared]
        for each in self.consumers:
            each.on_stopped = on_stopped

    @property
    def consuming(self) -> bool:
        return any(consumer.consuming for consumer in self.consumers)

    def want(self, wanted: bool) -> None:
        for consumer in self.consumers:
            consumer.want(wanted)

    def close(self, done: threading.Event) -> None:
        """Close the channels and delete the private queue. The broker requeues what is unacked."""
        closed = [consumer.channel.closed for consumer in self.consumers if consumer.channel]
        private = self._fanout.queue.name

        async def tidy(connection: Connection) -> None:
            for promise in closed:
                await promise
            await connection.delete_queue(private)

        for consumer in self.consumers:
            consumer.stop()
        self._io.finish(tidy, done)
