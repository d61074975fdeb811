"""Sending a request back to the broker: to be tried again, run elsewhere, or parked."""

import logging
import math
from collections import deque
from collections.abc import Callable

from .._amqp.lane import Lane
from .._amqp.link import Link
from .._amqp.message import Fate, Message
from .._amqp.tasks import Alarm
from . import topology
from .job import ATTEMPTS, RETURNS, Job

_log = logging.getLogger(__name__)

MAX_ATTEMPTS = 5
MAX_RETURNS = 3  # then it keeps its place, or a server that is always busy would never run it
MAX_DELIVERIES = 15  # then it waits its turn no longer, as a quorum queue would drop it at 20
PACE = 0.25


class Handoff:
    """Publishes a copy of a request, and acks the original once the copy is confirmed.

    Classic queues do not count deliveries, so the copy carries the count. A copy is never sent
    twice: if in doubt the original is requeued, which marks it as redelivered.

    A copy can be delivered before it is confirmed. Should it crash this server then, the original
    would come back uncounted, so no counted request may start while any is ``unconfirmed``.

    Only the I/O thread uses it.
    """

    def __init__(
        self,
        link: Link,
        topic: str,
        suspect_running: Callable[[], bool],
        on_settled: Callable[[], None],
    ) -> None:
        self._link = link
        self._topic = topic
        self._suspect_running = suspect_running
        self._suspects: deque[Job] = deque()
        self._pace = Alarm(link.clock, self._release_one)
        self._parking = topology.parking_queue(topic, link.settings.flags)
        self._parking_lane = Lane(link, "", lambda connection: connection.ensure(self._parking))
        self._parked = link.metrics.parked.labels(topic)
        self._on_settled = on_settled
        self.unconfirmed = 0  # copies whose originals the broker may still hold

    def give_back(self, job: Job) -> None:
        job.returns += 1
        self._send_back(job, job.attempts)

    def try_again(self, job: Job) -> None:
        """Count a lost server against it.

        A crash takes the requests beside the guilty one down too. Those that have been through
        two go back one at a time, so that the next crash is counted against the guilty one alone.
        """
        if job.intake.replaying:  # it is no suspect, and pacing a whole backlog would take hours
            self._send_back(job, job.attempts or 1)
        elif job.attempts and job.deliveries < MAX_DELIVERIES:
            self._suspects.append(job)
            self._pace.set_in(PACE)
        else:
            self._send_back(job, job.attempts + 1)

    def park(self, job: Job, why: str) -> None:
        _log.error(
            "%s: parking a cast in the queue %s, as %s", self._topic, self._parking.name, why
        )
        self._send(self._parking_lane, job, self._parking.name, 0)

    def close(self) -> None:
        self._suspects.clear()
        self._parking_lane.close()

    def _release_one(self) -> None:
        while self._suspects and self._suspects[0].delivery.channel.error:
            self._suspects.popleft()  # the broker has taken it back
        if self._suspects and not self._suspect_running():
            job = self._suspects.popleft()
            self._send_back(job, job.attempts + 1)
        if self._suspects:
            self._pace.set_in(PACE)

    def _send_back(self, job: Job, attempts: int) -> None:
        self._send(self._link.queues, job, job.intake.queue.name, attempts)

    def _send(self, lane: Lane, job: Job, queue: str, attempts: int) -> None:
        self.unconfirmed += 1
        lane.put(_Copy(self, job, queue, attempts))

    def _settled(self, copy: "_Copy", fate: Fate, reason: str) -> None:
        original, parking = copy.job.delivery, copy.key.decode() == self._parking.name
        if fate is Fate.CONFIRMED:
            self._parked.inc(parking)
            copy.job.intake.ack_for_sure(original, lambda _: self._done())
            return
        if parking and fate is Fate.RETURNED:
            self._parking_lane.reopen()  # which declares the queue again
        if fate is Fate.FORBIDDEN and copy.job.refused:  # it would block its queue for good
            _log.error("%s: dropped a cast, as parking is refused: %s", self._topic, reason)
            copy.job.intake.ack(original)
        else:
            Alarm(self._link.clock, lambda: original.channel.requeue(original.tag)).set_in(1)
        self._done()

    def _done(self) -> None:
        self.unconfirmed -= 1
        self._on_settled()


class _Copy(Message):
    __slots__ = ("handoff", "job")

    def __init__(self, handoff: Handoff, job: Job, queue: str, attempts: int) -> None:
        super().__init__(
            queue.encode(),
            job.delivery.body,
            mandatory=True,
            persistent=job.is_cast,
            deadline=job.deadline if job.deadline < math.inf else None,
            headers=((ATTEMPTS, attempts), (RETURNS, job.returns)),
        )
        self.handoff = handoff
        self.job = job

    def writing(self, now: float) -> bool:
        if self.job.delivery.channel.error:  # the broker has requeued the original
            self.settled(Fate.DROPPED, "")
            return False
        return True

    def settled(self, fate: Fate, reason: str) -> None:
        self.handoff._settled(self, fate, reason)
