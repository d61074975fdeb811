"""Moving a request within the broker: to the end of its own queue, or to the parking queue."""

import logging
import math
from collections.abc import Callable

from pyamqprpc._amqp.confirms import ConfirmedPublisher
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.message import Message, PublishOutcome
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._rpc import topology

from .job import ATTEMPTS, RETURNS, Job
from .policy import drops_if_parking_is_forbidden

_log = logging.getLogger(__name__)

REQUEUE_AFTER = 1.0  # so that a copy that keeps failing does not spin


class Republisher:
    """Publishes a copy of a request, and acks the original once the copy is confirmed.

    A copy is never sent twice. If it is not confirmed, the original is requeued, which marks it as
    redelivered. Only the I/O thread uses it.
    """

    def __init__(self, io: IOThread, topic: str, on_settled: Callable[[], None]) -> None:
        self._io = io
        self._topic = topic
        self._parking = topology.parking_queue(topic, io.settings.flags)
        self._parker = ConfirmedPublisher(
            io, "", lambda connection: connection.ensure(self._parking)
        )
        self._parked = io.metrics.parked.labels(topic)
        self._on_settled = on_settled

    def send_back(self, job: Job) -> None:
        self._io.default_exchange.put(_Copy(self, job, job.consumer.queue.name, job.attempts))

    def park(self, job: Job, why: str) -> None:
        _log.error(
            "%s: parking a cast in the queue %s, as %s", self._topic, self._parking.name, why
        )
        self._parker.put(_Copy(self, job, self._parking.name, 0))

    def close(self) -> None:
        self._parker.close()

    def _settled(self, copy: "_Copy", outcome: PublishOutcome, reason: str) -> None:
        original, parking = copy.job.delivery, copy.key.decode() == self._parking.name
        if outcome is PublishOutcome.CONFIRMED:
            self._parked.inc(parking)
            copy.job.consumer.ack_and_confirm(original, lambda _: self._on_settled())
            return
        if parking and outcome is PublishOutcome.RETURNED:
            self._parker.reopen()  # which declares the queue again
        if outcome is PublishOutcome.FORBIDDEN and drops_if_parking_is_forbidden(copy.job):
            _log.error("%s: dropped a cast, as parking is refused: %s", self._topic, reason)
            copy.job.consumer.ack(original)
        else:
            requeue = Timer(self._io.clock, lambda: original.channel.requeue(original.tag))
            requeue.set_in(REQUEUE_AFTER)
        self._on_settled()


class _Copy(Message):
    __slots__ = ("job", "republisher")

    def __init__(self, republisher: Republisher, job: Job, queue: str, attempts: int) -> None:
        super().__init__(
            queue.encode(),
            job.delivery.body,
            mandatory=True,
            persistent=job.is_cast,
            deadline=job.deadline if job.deadline < math.inf else None,
            headers=((ATTEMPTS, attempts), (RETURNS, job.returns)),
        )
        self.republisher = republisher
        self.job = job

    def writing(self, now: float) -> bool:
        if self.job.revoked:
            self.settled(PublishOutcome.DROPPED, "")
            return False
        return True

    def settled(self, outcome: PublishOutcome, reason: str) -> None:
        self.republisher._settled(self, outcome, reason)
