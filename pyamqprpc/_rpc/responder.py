"""A server's replies, and the acks that follow them."""

import logging
from collections.abc import Callable

from .._amqp.link import Link
from .._amqp.message import INTERRUPTED, Fate, Message
from .._amqp.tasks import Alarm
from .._errors import EncodeError, Error, ServerLost
from . import wire
from .job import Job

_log = logging.getLogger(__name__)


class Responder:
    """Only the I/O thread uses it.

    A request is acked in the same write as its reply, just behind it, and the reply is sent again
    until it is confirmed. Unwritten replies thus hold their requests' share of the prefetch, which
    bounds them.
    """

    def __init__(self, link: Link, topic: str, on_idle: Callable[[], None]) -> None:
        self.unconfirmed = 0
        self._link = link
        self._topic = topic
        self._on_idle = on_idle

    def monitor(self, job: Job, timeout: float) -> None:
        """Tell the caller that its call is alive, twice per timeout, until it is answered."""
        assert job.incoming.reply_to
        beat = Message(job.incoming.reply_to, job.incoming.heartbeat())

        def send() -> None:
            self._link.queues.put(beat)  # one object, so an outage does not pile them up
            alarm.set_in(max(timeout / 2, 0.05))

        alarm = job.heartbeat = Alarm(self._link.clock, send)
        alarm.set_in(timeout / 2)

    def answer(self, job: Job, replies: list[bytes]) -> None:
        job.stop_heartbeat()
        if not replies:
            job.intake.ack(job.delivery)
        for body in replies:
            self.unconfirmed += 1
            self._link.queues.put(_Reply(self, job, body, last=body is replies[-1]))

    def refuse(self, job: Job, error: Error) -> None:
        """Say that a call has not run and never will, once no other server can get it."""

        def tell(acked: bool) -> None:
            verdict = error
            if job.seen_before or not acked:
                verdict = ServerLost(f"a server was lost while holding it, and one said: {error}")
            self.answer(job, job.incoming.replies(failure=wire.verdict(verdict)))
            self.unconfirmed -= 1

        self.unconfirmed += 1
        job.intake.ack_for_sure(job.delivery, tell)

    def _settled(self, reply: "_Reply", fate: Fate, reason: str) -> None:
        if fate is not Fate.CONFIRMED:
            if fate in INTERRUPTED:
                self._link.queues.put(reply)
                return
            if fate is Fate.TOO_LARGE:
                error = EncodeError(f"the broker refused the reply: {reason}")
                self.answer(reply.job, reply.job.failed(error, len(reply.body) - 1))
            elif reply.last:
                self._link.metrics.discarded["unroutable_reply"].inc()
                if fate is Fate.FORBIDDEN:
                    _log.error("%s: the broker refused a reply: %s", self._topic, reason)
        self.unconfirmed -= 1
        if not self.unconfirmed:
            self._on_idle()


class _Reply(Message):
    __slots__ = ("job", "last", "responder")

    def __init__(self, responder: Responder, job: Job, body: bytes, last: bool) -> None:
        super().__init__(job.incoming.reply_to or b"", body, mandatory=True)
        self.responder = responder
        self.job = job
        self.last = last

    def writing(self, now: float) -> bool:
        if self.last:
            self.job.intake.ack(self.job.delivery)
        return True

    def settled(self, fate: Fate, reason: str) -> None:
        self.responder._settled(self, fate, reason)
