"""One request inside a server."""

import math

from pyamqprpc._amqp import frames, rabbitmq
from pyamqprpc._amqp.channel import Delivery
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._rpc import wire

from .consumer import QueueConsumer
from .method import Method
from .overload import CallerClocks
from .policy import HeldRequest, QueueKind
from .stream_sender import StreamSender

ATTEMPTS = "x-pyamqprpc-attempts"  # This header counts the servers lost while holding a request.
RETURNS = "x-pyamqprpc-returns"  # This header counts the busy servers that gave a request back.
MAX_COUNT = 1000  # No true count is this high.


class Job(HeldRequest):
    """A request from its delivery to its ack. The I/O thread owns it; a worker only reads it."""

    # The method to run. `Service` sets it, unless the request has a `refusal`.
    method: Method
    # The timer that sends signs of life, if the caller has asked for them.
    heartbeat: Timer | None = None
    # The sender of the items, while the method runs for a caller that reads a stream.
    stream: StreamSender | None = None

    def __init__(
        self,
        source: QueueKind,
        consumer: QueueConsumer | None,
        delivery: Delivery,
        clocks: CallerClocks,
        now: float,
    ) -> None:
        """Read the head of a delivery, and work out its deadline.

        The control queue has no ``consumer``. Raises ``ValueError`` if it is malformed.
        """
        expiration, headers = frames.read_properties(delivery.properties)
        self.source = source
        # The consumer through which the delivery is acked.
        self.consumer = consumer
        # The latest delivery of the request, which may have come more than once.
        self.delivery = delivery
        incoming = wire.read_head(delivery.body)
        # The request as read so far. A worker decodes its arguments and its context.
        self.incoming = incoming
        self.id = incoming.unique_id
        self.is_cast = incoming.reply_to is None
        self.arrived = now
        self.redelivered = delivery.redelivered
        # The time at which the broker would drop a copy of the call.
        self.expires = math.inf
        if not self.is_cast:
            if expiration is not None:
                self.expires = now + expiration
            self.deadline = self.expires
            timing = incoming.timing
            if timing:
                bus, sent_at, timeout = timing
                # The caller's clock and the expiration each bound the time that is left.
                left_by_clock = timeout - clocks.waited(bus, sent_at, timeout, now)
                left_by_expiry = (self.expires - now) / wire.EXPIRES_AT
                self.deadline = now + min(left_by_clock, left_by_expiry)
                # For speed, the key is looked for before its value is checked.
                is_stream = "_stream" in incoming.payload and incoming.stream_bytes
                self.timeout = 0 if is_stream else timeout
        if headers:
            self.servers_lost = _count(headers.get(ATTEMPTS))
            self.returns = _count(headers.get(RETURNS))
            self.deliveries = _count(headers.get(rabbitmq.DELIVERY_COUNT))

    @property
    def revoked(self) -> bool:
        return self.delivery.channel.error is not None

    @property
    def yielded_at(self) -> float:
        return self.stream.yielded_at if self.stream else -math.inf

    @property
    def attempt(self) -> int:
        return _count(self.incoming.payload.get("_attempt")) or 1

    def ack(self) -> None:
        if self.consumer:
            self.consumer.ack(self.delivery)

    def stop_heartbeat(self) -> None:
        if self.heartbeat:
            self.heartbeat.cancel()


def _count(value: object) -> int:
    """A count that a peer has sent, or 0 if that is missing or odd."""
    return value if isinstance(value, int) and 0 < value < MAX_COUNT else 0
