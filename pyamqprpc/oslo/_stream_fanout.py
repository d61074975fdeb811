"""``rabbit_stream_fanout``: all the servers of a topic read its fanout casts from one stream."""

import contextlib
import datetime
from collections.abc import Callable

from pyamqprpc._amqp import frames, rabbitmq
from pyamqprpc._amqp.channel import Channel, Delivery
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import NOT_FOUND, Refused
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.supervisor import Supervisor
from pyamqprpc._base.clock import monotonic
from pyamqprpc._config.settings import Settings
from pyamqprpc._rpc import topology
from pyamqprpc._rpc.declare import declare_exactly
from pyamqprpc._rpc.serving.consumer import MIN_REBIND_GAP, next_rebind


class StreamConsumer:
    """Reads a topic's fanout stream, and after any loss goes on from where it was.

    A stream keeps its messages whoever has read them, so nothing is requeued or has to be drained.
    Any thread may make the consumer, and then only the I/O thread uses it.
    """

    def __init__(
        self,
        io: IOThread,
        settings: Settings,
        topic: str,
        prefetch: int,
        on_request: Callable[[bytes], None],
    ) -> None:
        self._exchange = topology.fanout_exchange(topic, settings.flags)
        self._stream = topology.fanout_stream(topic, settings.flags)
        #: The supervisor sets the stream up on each connection.
        self.supervisor = Supervisor(io, f"the stream {self._stream.name!r}", self._maintain)
        self._topic = topic
        self._prefetch = prefetch
        self._timings = settings.timings
        self._on_request = on_request
        # The channel of the deliveries, while the stream is set up.
        self._channel: Channel | None = None
        # The deliveries that wait, unacked, until the server starts, and ``None`` from then on.
        # The stream is read from the moment that it is set up, so that no later cast is missed.
        self._held: list[Delivery] | None = []
        # The offset that follows the last delivery, while the stream is the same one.
        self._next_offset: int | None = None
        # Every cast from before this time has been read. It stands in for an unknown offset.
        self._read_until: datetime.datetime | None = None
        # The stream was last bound, and will next be bound, at these times.
        self._bound_at = 0.0
        self._bind_at = 0.0

    def start(self) -> None:
        """Begin to hand requests on."""
        held = self._held or []
        self._held = None
        for delivery in held:
            self._deliver(delivery)

    def rebind(self) -> None:
        """Bind the stream again soon, since a caller has found no binding."""
        self._bind_at = min(self._bind_at, self._bound_at + MIN_REBIND_GAP)
        if self._channel:
            self._channel.wake()

    async def _maintain(self, connection: Connection) -> None:
        await declare_exactly(connection, self._stream)
        with connection.channel() as channel:
            self._channel = channel
            try:
                await self._serve(connection, channel)
            except Refused as refusal:
                # The stream may have been deleted, and a new one counts its offsets from 0.
                if refusal.code == NOT_FOUND:
                    self._next_offset = None
                raise
            finally:
                self._channel = None
                if self._held:
                    self._held.clear()

    async def _serve(self, connection: Connection, channel: Channel) -> None:
        # The consume comes before the bind, because RabbitMQ can skip a message that is written to
        # an empty stream while it looks for the consumer's place to start.
        await self._consume(channel)
        await self._bind(connection)
        self.supervisor.up()
        while True:
            await channel.wait(self._bind_at - monotonic())
            if monotonic() >= self._bind_at:
                # A refused bind must not stop the reading. The next bind tries again.
                with contextlib.suppress(Refused):
                    await self._bind(connection)

    async def _bind(self, connection: Connection) -> None:
        self._bound_at = monotonic()
        self._bind_at = next_rebind(self._timings)
        await connection.ensure_shared(self._exchange)
        await declare_exactly(connection, self._stream)
        with await connection.wait_for_channel() as channel:
            await channel.bind(self._stream.name, self._exchange.name, self._topic)

    async def _consume(self, channel: Channel) -> None:
        asked_at = _wall_time()
        channel.set_prefetch(self._prefetch)
        arguments = rabbitmq.stream_offset(self._place_to_start())
        _, consuming = channel.consume(self._stream.name, self._deliver, arguments=arguments)
        await consuming
        self._read_until = self._read_until or asked_at

    def _place_to_start(self) -> int | datetime.datetime | str:
        if self._next_offset is not None:
            return self._next_offset
        # Like a stock server, a new one begins with the batch of casts that was written last.
        return self._read_until or "last"

    def _deliver(self, delivery: Delivery) -> None:
        if self._held is not None:
            self._held.append(delivery)
            return
        # The ack only gives the broker credit to send more.
        delivery.channel.ack(delivery.tag)
        headers = frames.read_properties(delivery.properties).headers
        self._next_offset = int(headers[rabbitmq.STREAM_OFFSET]) + 1
        self._read_until = _wall_time()
        self._on_request(delivery.body)


def _wall_time() -> datetime.datetime:
    return datetime.datetime.now(datetime.timezone.utc)
