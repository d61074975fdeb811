"""One request inside a server, and running it."""

import logging
import math
import time
from typing import Any

from pyamqprpc import _json
from pyamqprpc._amqp import frames, rabbitmq
from pyamqprpc._amqp.channel import Delivery
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._errors import EncodeError
from pyamqprpc._rpc import wire
from pyamqprpc._rpc.request import Request, running

from .consumer import QueueConsumer
from .dispatch import Method
from .policy import HeldRequest, Source

_log = logging.getLogger(__name__)

ATTEMPTS = "x-pyamqprpc-attempts"  # the header that counts the servers lost while holding it
RETURNS = "x-pyamqprpc-returns"  # and the one that counts the busy servers that gave it back


class Job(HeldRequest):
    """A request from its delivery to its ack.

    It belongs to the I/O thread, except that a worker thread calls ``run``, which writes nothing
    that the I/O thread reads meanwhile.
    """

    method: Method

    def __init__(
        self, source: Source, consumer: QueueConsumer, delivery: Delivery, now: float
    ) -> None:
        """Raises ``ValueError`` if the request is malformed."""
        timeout, headers = frames.read_properties(delivery.properties)
        self.source = source
        self.consumer = consumer
        self.delivery = delivery  # the latest, if it has come again
        self.incoming = incoming = wire.read_request(delivery.body)
        self.id = incoming.unique_id
        self.is_cast = incoming.reply_to is None
        self.arrived = now
        self.deadline = math.inf if timeout is None or self.is_cast else now + timeout
        self.redelivered = delivery.redelivered
        if headers:
            self.attempts = _count(headers.get(ATTEMPTS))
            self.returns = _count(headers.get(RETURNS))
            self.deliveries = _count(headers.get(rabbitmq.DELIVERY_COUNT))
        self.heartbeat: Timer | None = None

    @property
    def revoked(self) -> bool:
        return self.delivery.channel.error is not None

    def stop_heartbeat(self) -> None:
        if self.heartbeat:
            self.heartbeat.cancel()

    def run(self, topic: str, limit: int) -> tuple[str, float, list[bytes]]:
        """Returns the outcome, the method's duration, and the replies to send."""
        began = time.monotonic()
        if began >= self.deadline:
            return "expired", 0, []
        token = running.set(Request(self.incoming, self.deadline, self.seen_before))
        try:
            try:
                result = self.method.function(**self.incoming.payload.get("args", {}))
            finally:
                took = time.monotonic() - began
                running.reset(token)
            return "ok", took, [] if self.is_cast else self._encode(result, limit)
        except BaseException as error:  # SystemExit too: the caller must get an answer
            # Nobody else will hear of a cast's error.
            level = logging.ERROR if self.is_cast else logging.DEBUG
            _log.log(level, "%s.%s raised", topic, self.method.name, exc_info=True)
            return "error", took, self.failed(error, limit)

    def failed(self, error: BaseException, limit: int) -> list[bytes]:
        if self.is_cast:
            return []
        try:
            replies = self.incoming.replies(failure=wire.failure(error))
        except Exception:  # reading its attributes runs users' code, which may raise
            error = EncodeError(f"it raised {type(error).__name__}, which cannot be described")
            replies = self.incoming.replies(failure=wire.failure(error))
        if len(replies[0]) > limit:  # three texts, at up to 20 bytes a character once escaped
            replies = self.incoming.replies(failure=wire.failure(error, (limit - 600) // 60))
        return replies

    def _encode(self, result: Any, limit: int) -> list[bytes]:
        replies = self.incoming.replies(_json.dumps(result, "the result"))
        if (size := len(replies[0])) > limit:
            raise EncodeError(f"the reply of {size} bytes is over max_message_bytes of {limit}")
        return replies


def _count(header: object) -> int:
    return header if isinstance(header, int) and 0 < header < 1000 else 0
