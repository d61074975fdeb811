"""The calling side of a bus: it joins the rules for pending calls to threads and the broker."""

import itertools
import math
import secrets
import threading
import time
from collections.abc import Callable

from pyamqprpc._amqp import rabbitmq
from pyamqprpc._amqp.confirms import WINDOW_MESSAGES, ConfirmedPublisher
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.message import Message, PublishOutcome
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._errors import Closed, Error
from pyamqprpc._pool import Pool
from pyamqprpc._rpc import topology, wire

from .calls import PendingCalls, State
from .future import CallFuture
from .outgoing import Outgoing, Target
from .replies import PerCallReplies, Replies, SharedReplies

CALL_BYTES = 2048  # what a pending call costs besides its request
MAX_IDLE_PUBLISHERS = 64
SAFE_BYTES = 2**16  # we assume that every broker accepts a message of this size
CALLBACK_THREADS = 16
SWEEP_GAP = 0.01  # between two searches of all pending calls for those that are due

_CAST_OUTCOMES = {"ok": "confirmed", "unroutable": "refused", "not_sent": "not_sent"}


class _Copy(Message):
    """One sending of a request. Each gets a new unique id, or oslo would drop it as a repeat."""

    __slots__ = ("call", "caller")

    def __init__(self, caller: "Caller", call: Outgoing) -> None:
        self.caller = caller
        self.call = call
        self.key = call.target.key
        self.mandatory = True
        self.persistent = call.is_cast
        self.deadline = None if call.is_cast else call.deadline
        self.headers = ()

    def writing(self, now: float) -> bool:
        caller, call = self.caller, self.call
        if now >= call.deadline or call.future.abandoned:
            return False
        address = () if call.is_cast else caller.replies(call).address(call)
        if address is None:
            return False
        unique_id = caller.new_id().encode()
        self.body = wire.request(call.tail, not call.target.per_call, unique_id, *address)
        caller.pending.written(call, now)
        if call.monitor < math.inf:
            caller.schedule_sweep()
        return True

    def settled(self, outcome: PublishOutcome, reason: str) -> None:
        call = self.call
        if call.message is self:
            call.message = None
            self.caller.on_outcome(call, outcome, reason)


class Caller:
    """All the calls and casts of one bus.

    Users' threads run the methods up to ``refuse_new_calls``; the I/O thread runs the rest.
    ``lock`` guards ``_taken``, ``_waiters`` and ``_closed``. Only the I/O thread writes ``_freed``.
    """

    def __init__(self, io: IOThread) -> None:
        self.io = io
        self.pending: PendingCalls[Outgoing] = PendingCalls(self, io.timings)
        self.shared = SharedReplies(io, self.pending, self.send, self.schedule_sweep)
        self.per_call = PerCallReplies(io, self.pending, self.send, self.schedule_sweep)
        self._publishers: dict[tuple[str, bool, bool], ConfirmedPublisher] = {}
        self._proven_bytes = SAFE_BYTES  # the largest request that the broker has confirmed
        self._awaiting_rebind: dict[str, list[Outgoing]] = {}
        self._sweep = Timer(io.clock, self._on_sweep)
        self._swept_at = 0.0
        self.callbacks = Pool("callback", CALLBACK_THREADS)
        self._histograms: dict[tuple[str, str, str], Callable[[float], None]] = {}
        self.lock = threading.RLock()
        self._room = threading.Condition(self.lock)
        self._taken = self._freed = 0  # bytes of the bound on pending calls, since the start
        self._waiters = 0
        self._closed = False
        self.new_id: Callable[[], str] = map(
            f"{secrets.token_hex(10)}%012x".__mod__, itertools.count()
        ).__next__
        io.metrics.in_flight.add(self, self._calls_in_flight)

    def submit(self, call: Outgoing) -> None:
        """Hand a call over, after waiting for room if need be, but not past its deadline."""
        cost, bound = len(call.tail) + CALL_BYTES, self.io.timings.max_pending_bytes
        with self.lock:
            while not self._closed and 0 < self._taken - self._freed > bound - cost:
                left = call.deadline - time.monotonic()
                if left <= 0:
                    call.tail, cost = b"", 0  # it goes on only to be timed out and counted
                    break
                self._waiters += 1
                try:
                    self._room.wait(min(left, 0.1))
                finally:
                    self._waiters -= 1
            if self._closed:
                raise Closed(f"{call.where}: the bus is closed")
            self._taken += cost
            call.cost = cost
            self.io.enqueue(self._add, call)
        self.io.wake()

    def new_future(self) -> CallFuture:
        return CallFuture(self.new_id(), self._on_cancelled)

    def _on_cancelled(self, call_id: str) -> None:
        self.io.soon(self._cancel, call_id)

    def refuse_new_calls(self) -> None:
        with self.lock:
            self._closed = True
            self._room.notify_all()

    def _add(self, call: Outgoing) -> None:
        self.pending.add(call)
        if self.pending.due < self._sweep.at:
            self.schedule_sweep()

    def _cancel(self, call_id: str) -> None:
        if call := self.pending.calls.get(call_id):
            self.pending.end(call, "cancelled")

    def schedule_sweep(self) -> None:
        """Wake up when the next call is due. Call it after any rule that may change that time."""
        self._sweep.set(max(self.pending.due, self._swept_at + SWEEP_GAP))

    def _on_sweep(self) -> None:
        self.pending.tick(time.monotonic())
        self._swept_at = time.monotonic()
        self.schedule_sweep()

    def replies(self, call: Outgoing) -> Replies:
        return self.per_call if call.target.per_call else self.shared

    def _publisher(self, target: Target, size: int) -> ConfirmedPublisher:
        """A request larger than any that the broker has accepted is sent alone, on its own channel.

        The broker does not announce its limit. Exceeding it closes the channel, which loses the
        confirms of the other messages on it.
        """
        size_unproven = size > self._proven_bytes
        key = (target.topic if target.fanout else target.exchange, target.fanout, size_unproven)
        if key not in self._publishers:
            if len(self._publishers) >= MAX_IDLE_PUBLISHERS:
                for idle in [
                    key for key, publisher in self._publishers.items() if not publisher.backlog
                ]:
                    self._publishers.pop(idle).close()
            describe = topology.fanout_exchange if target.fanout else topology.topic_exchange
            exchange = describe(key[0], self.io.settings.flags)

            async def exists(connection: Connection) -> bool:
                """Callers never declare it, since other flags would keep oslo's servers out."""
                return bool(await connection.find(exchange))

            window = 1 if size_unproven else WINDOW_MESSAGES
            self._publishers[key] = ConfirmedPublisher(self.io, exchange.name, exists, window)
        return self._publishers[key]

    def on_outcome(self, call: Outgoing, outcome: PublishOutcome, reason: str) -> None:
        if (
            outcome is PublishOutcome.UNKNOWN
            and call.target.fanout
            and rabbitmq.lacks_exchange(reason)
        ):
            # A fanout exchange is deleted when its last server stops, and that is no failure.
            outcome, call.may_have_run = PublishOutcome.DROPPED, True
        elif outcome is PublishOutcome.CONFIRMED and len(call.tail) > self._proven_bytes:
            self._proven_bytes = len(call.tail)
        self.pending.settled(call, outcome, reason, time.monotonic())
        if outcome is not PublishOutcome.CONFIRMED:
            if not call.is_cast:
                self.replies(call).in_doubt(call)
            self.schedule_sweep()
        elif not call.idempotent and len(call.tail) > CALL_BYTES:
            self._free(call, call.cost - CALL_BYTES)
            call.tail = b""

    def send(self, call: Outgoing) -> None:
        call.message = _Copy(self, call)
        call.publisher = self._publisher(call.target, len(call.tail))
        call.publisher.put(call.message)

    def no_queue(self, call: Outgoing) -> None:
        """A binding can be lost without its server knowing, so ask the servers to bind again.

        If that notice finds no listener either, there is no server.
        """
        target = call.target
        address = target.topic if target.fanout else target.key.decode()
        key = topology.rebind_key(target.exchange, address)
        if key not in self._awaiting_rebind:
            self._awaiting_rebind[key] = []
            notice = self.io.send_notice(key, b"")
            notice.waiters.append(
                lambda: self._on_rebind_notice_settled(
                    key, notice.value[0] is PublishOutcome.CONFIRMED
                )
            )
        self._awaiting_rebind[key].append(call)

    def _on_rebind_notice_settled(self, key: str, heard: bool) -> None:
        now = time.monotonic()
        in_grace = (
            self.io.generation > 1 and now < self.io.connected_at + self.io.timings.reconnect_grace
        )
        for call in self._awaiting_rebind.pop(key):
            if call.target.fanout and not heard:
                self.pending.end(call, "ok")  # it has reached every server there is
            else:
                self.pending.unroutable(call, now, retry=heard or in_grace)
        self.schedule_sweep()

    def end(self, call: Outgoing, outcome: str, error: Error | None) -> None:
        if call.message:
            call.publisher.withdraw(call.message)
            call.message = None
        if not call.is_cast:
            self.replies(call).forget(call)
        waited = time.monotonic() - call.began
        self.count(call.target.topic, call.method, call.is_cast, outcome, waited)
        call.tail = b""
        self.io.release_after_turn(call.future.done_lock)
        if call.future.settle(call.result, error):
            self.callbacks.submit(self._run_callbacks, call)
        else:
            self._free(call, call.cost)

    def count(self, topic: str, method: str, is_cast: bool, outcome: str, seconds: float) -> None:
        metrics = self.io.metrics
        if is_cast:
            metrics.published["cast", _CAST_OUTCOMES.get(outcome, "unknown")].inc()
            return
        observe = self._histograms.get((topic, method, outcome))
        if observe is None:
            labels = metrics.client_labels(topic, method)
            observe = metrics.client_calls.labels(*labels, outcome).observe
            self._histograms[(*labels, outcome)] = observe
        observe(seconds)

    def _run_callbacks(self, call: Outgoing) -> None:
        try:
            call.future.run_callbacks()
        finally:  # only now, so that slow callbacks slow the callers instead of piling up
            self.io.soon(self._free, call, call.cost)

    def _free(self, call: Outgoing, amount: int) -> None:
        call.cost -= amount
        self._freed += amount
        if self._waiters:
            with self.lock:
                self._room.notify()

    def _calls_in_flight(self) -> int:
        return sum(not call.is_cast for call in self.pending.calls.copy().values())

    def flush(self, flushed: threading.Event) -> None:
        """Set ``flushed`` once the broker has confirmed every request that has a queue to go to."""
        unconfirmed = (State.UNSENT, State.WRITTEN)
        if flushed.is_set() or not any(
            call.state in unconfirmed and not call.unroutable
            for call in self.pending.calls.values()
        ):
            flushed.set()
        else:
            Timer(self.io.clock, lambda: self.flush(flushed)).set_in(0.005)

    def end_all(self, deleted: threading.Event) -> None:
        """End every call, and set ``deleted`` once the reply queue is gone."""
        self.pending.close()
        self.callbacks.stop()
        self.io.metrics.forget(self)
        self.io.finish(self.shared.delete, deleted)
