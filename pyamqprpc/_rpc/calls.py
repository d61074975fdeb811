"""The rules for calls that await an answer. No I/O, threads or clock."""

import enum
import math
from typing import Any, Protocol

from .._amqp.message import Fate
from .._errors import (
    CallTimeout,
    Closed,
    ConfigError,
    ConnectionLost,
    EncodeError,
    Error,
    NotExecuted,
    RemoteError,
    SendTimeout,
    ServerLost,
    Unavailable,
)
from . import wire

RETRY_AFTER = 0.2  # for a request that found no queue, or that a queue would not take
LAST_CHANCE = 2.0  # for the reply to a request that may have been lost


class State(enum.Enum):
    UNSENT = enum.auto()  # no copy is on its way, though an earlier one may have been
    WRITTEN = enum.auto()
    CONFIRMED = enum.auto()
    IN_DOUBT = enum.auto()  # it or its reply may be lost, and it must not be sent again
    ENDED = enum.auto()


class Call:
    """What the rules know about one call or cast."""

    def __init__(
        self, id: str, where: str, deadline: float, idempotent: bool, is_cast: bool, monitor: float
    ) -> None:
        self.id = id
        self.where = where  # "topic.method", for errors
        self.deadline = deadline
        self.idempotent = idempotent
        self.is_cast = is_cast
        self.monitor = monitor  # the longest silence allowed of its server; may be infinite
        self.state = State.UNSENT
        self.wake_at = math.inf  # to be sent again if unsent, and else to be given up
        self.may_have_run = False  # through an earlier copy
        self.unroutable = False
        self.result: Any = None


class Effects(Protocol):
    def send(self, call: Any) -> None:
        """Queue a copy for writing."""

    def no_queue(self, call: Any) -> None:
        """Find out whether a queue is to be expected, and answer with ``unroutable``."""

    def end(self, call: Any, outcome: str, error: Error | None) -> None:
        """Called exactly once for each call."""


class PendingCalls:
    """Replies, broker news and deadlines compete to end each call, and the first one wins.

    A copy is sent only while no other is on its way, and after one that may have arrived only if
    the call is idempotent. ``NotExecuted`` is given only if no copy can have started.
    """

    def __init__(self, effects: Effects) -> None:
        self.calls: dict[str, Call] = {}
        self.due = math.inf  # call ``tick`` no later than this
        self._effects = effects

    def add(self, call: Call) -> None:
        self.calls[call.id] = call
        if call.deadline < self.due:
            self.due = call.deadline
        self._effects.send(call)

    def written(self, call: Call, now: float) -> None:
        call.state, call.unroutable = State.WRITTEN, False
        if call.monitor < math.inf:
            self._wake(call, now + call.monitor)

    def settled(self, call: Call, fate: Fate, reason: str, now: float) -> None:
        """The broker's word on the copy that was last queued."""
        if call.state in (State.ENDED, State.IN_DOUBT):
            return
        if fate is Fate.CONFIRMED:
            call.state = State.CONFIRMED
            if call.is_cast:
                self.end(call, "ok")
        elif fate is Fate.RETURNED:
            call.state, call.wake_at, call.unroutable = State.UNSENT, math.inf, True
            self._effects.no_queue(call)
        elif fate is Fate.DROPPED:
            self._send_again(call)
        elif fate is Fate.FORBIDDEN:
            self.end(call, "not_sent", ConfigError(f"{call.where}: {reason}"))
        elif fate is Fate.TOO_LARGE:
            self._fail_unsent(call, EncodeError, f"the broker refused it: {reason}")
        elif fate is Fate.NACKED and call.idempotent:
            call.state, call.may_have_run = State.UNSENT, True
            self._wake(call, now + RETRY_AFTER)
        elif fate is Fate.NACKED:
            self._lose(call, "the broker did not accept it, as its queue is full or has failed")
        else:
            self.doubt(call)

    def unroutable(self, call: Call, now: float, *, retry: bool) -> None:
        if call.state is State.UNSENT:
            if retry:
                self._wake(call, now + RETRY_AFTER)
            else:
                why = "no queue takes it; is its server running, with the same exchange?"
                self._fail_unsent(call, Unavailable, why)

    def doubt(self, call: Call) -> None:
        """The copy that was written, or its reply, may have been lost."""
        if call.idempotent:
            call.may_have_run = True
            self._send_again(call)
        elif call.is_cast:
            self._lose(call, "the broker's confirmation was lost")
        else:
            call.state = State.IN_DOUBT

    def replies_lost(self, call: Call) -> None:
        """The broker may have lost what it had confirmed, or the queue for the reply."""
        if call.state in (State.WRITTEN, State.CONFIRMED):
            self.doubt(call)

    def listening(self, call: Call, now: float) -> None:
        """Its reply would be heard now, if one were coming."""
        if call.state is State.IN_DOUBT:
            self._wake(call, min(call.wake_at, now + LAST_CHANCE))

    def reply(self, call: Call, payload: dict[str, Any], now: float) -> None:
        """A call ends at a failure or an ending message, with the last result that was not null."""
        if failure := payload.get("failure"):
            error = wire.read_failure(failure, call.where)
            if isinstance(error, NotExecuted) and call.may_have_run:
                self._lose(call, f"it was sent again, and then refused ({error})")
            else:
                lost = isinstance(error, ServerLost)
                self.end(call, "connection_lost" if lost else "remote_error", error)
            return
        if (result := payload.get("result")) is not None:
            call.result = result
        if payload.get("ending"):
            self.end(call, "ok")
        elif call.state is not State.UNSENT:  # a sign of life, so it did arrive
            if call.state is State.IN_DOUBT:
                call.state = State.CONFIRMED
            self._wake(call, now + call.monitor)

    def reply_too_large(self, call: Call, size: int, limit: int) -> None:
        text = f"its reply of {size} bytes is over the caller's max_message_bytes of {limit}"
        self.end(call, "remote_error", RemoteError("EncodeError", text, "", call.where))

    def tick(self, now: float) -> None:
        for call in [c for c in self.calls.values() if c.deadline <= now or c.wake_at <= now]:
            if call.deadline <= now:
                self._time_out(call)
            elif call.state is State.UNSENT:
                self._send_again(call)
            elif call.state is State.IN_DOUBT:
                self._lose(call, "it or its reply was lost on the way")
            else:
                text = f"{call.where}: no sign of life from the server for {call.monitor:g} s"
                self.end(call, "timeout", CallTimeout(f"{text}; it may still run"))
        self.due = min((min(c.deadline, c.wake_at) for c in self.calls.values()), default=math.inf)

    def close(self) -> None:
        for call in list(self.calls.values()):
            if call.state is State.UNSENT:
                self._fail_unsent(call, Closed, "the bus was closed before it was sent")
            else:
                self._lose(call, "the bus was closed before the answer came")

    def end(self, call: Call, outcome: str, error: Error | None = None) -> None:
        if call.state is not State.ENDED:
            del self.calls[call.id]
            call.state = State.ENDED
            self._effects.end(call, outcome, error)

    def _time_out(self, call: Call) -> None:
        if call.state is not State.UNSENT or call.may_have_run:
            missing = "confirmation" if call.is_cast else "reply"
            text = f"{call.where}: no {missing} by the deadline; the server may still run it"
            self.end(call, "timeout", CallTimeout(text))
        elif call.unroutable:
            self._fail_unsent(call, SendTimeout, "the topic had no queue up to the deadline")
        else:
            text = "not sent by the deadline, as the broker was unreachable, blocked or behind"
            self._fail_unsent(call, SendTimeout, text)

    def _send_again(self, call: Call) -> None:
        call.state, call.wake_at = State.UNSENT, math.inf
        self._effects.send(call)

    def _wake(self, call: Call, at: float) -> None:
        call.wake_at = at
        self.due = min(self.due, at)

    def _fail_unsent(self, call: Call, kind: type[NotExecuted], why: str) -> None:
        if call.may_have_run:
            self._lose(call, f"its connection was lost, and then {why}")
        else:
            outcome = "unroutable" if call.unroutable else "not_sent"
            self.end(call, outcome, kind(f"{call.where}: {why}"))

    def _lose(self, call: Call, why: str) -> None:
        self.end(call, "connection_lost", ConnectionLost(f"{call.where}: {why}; it may have run"))
