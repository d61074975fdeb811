"""A server's replies, and the acks that follow them."""

from collections.abc import Callable, Sequence

from pyamqprpc import _logs
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.message import INTERRUPTED, Message, PublishOutcome
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._errors import EncodeError, Error
from pyamqprpc._rpc import failures

from .held import final_refusal
from .job import Job
from .runner import failure_replies

_log = _logs.get(__name__)


class Responder:
    """Sends a server's replies. Only the I/O thread uses it.

    A request is acked in the same write as its reply, just behind it, and the reply is sent again
    until it is confirmed. Unwritten replies thus hold their requests' share of the prefetch, which
    bounds them.
    """

    def __init__(self, io: IOThread, topic: str, on_idle: Callable[[], None]) -> None:
        self.unconfirmed = 0
        self._io = io
        self._topic = topic
        self._on_idle = on_idle

    def acknowledge(self, job: Job) -> None:
        """Tell the caller that this server has taken its call."""
        assert job.incoming.reply_to
        self._io.default_exchange.put(Message(job.incoming.reply_to, job.incoming.heartbeat()))

    def monitor(self, job: Job, timeout: float) -> None:
        """Tell the caller that its call is alive, twice per timeout, until it is answered."""
        assert job.incoming.reply_to
        beat = Message(job.incoming.reply_to, job.incoming.heartbeat())

        def send() -> None:
            self._io.default_exchange.put(beat)  # one object, so an outage does not pile them up
            timer.set_in(max(timeout / 2, 0.05))

        timer = job.heartbeat = Timer(self._io.clock, send)
        timer.set_in(timeout / 2)

    def answer(self, job: Job, replies: Sequence[bytes]) -> None:
        job.stop_heartbeat()
        if not replies:
            job.ack()
        for body in replies:
            self.unconfirmed += 1
            self._io.default_exchange.put(_Reply(self, job, body, last=body is replies[-1]))

    def refuse(self, job: Job, error: Error) -> None:
        """Ack the call, so that no other server can get it, and then say that it never ran."""

        def tell(acked: bool) -> None:
            verdict = final_refusal(job, error, acked=acked)
            self.answer(job, job.incoming.replies(failure=failures.verdict(verdict)))
            self.unconfirmed -= 1

        self.unconfirmed += 1
        if job.consumer:
            job.consumer.ack_and_confirm(job.delivery, tell)
        else:
            tell(True)

    def _settled(self, reply: "_Reply", outcome: PublishOutcome, reason: str) -> None:
        if outcome is not PublishOutcome.CONFIRMED:
            if outcome in INTERRUPTED:
                self._io.default_exchange.put(reply)
                return
            if outcome is PublishOutcome.TOO_LARGE:
                error = EncodeError(f"the broker refused the reply: {reason}")
                self.answer(reply.job, failure_replies(reply.job, error, len(reply.body) - 1))
            elif reply.last:
                self._io.metrics.discarded["unroutable_reply"].inc()
                if outcome is PublishOutcome.FORBIDDEN:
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
            self.job.ack()
        return True

    def settled(self, outcome: PublishOutcome, reason: str) -> None:
        self.responder._settled(self, outcome, reason)
