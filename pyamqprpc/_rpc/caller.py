"""The calling side of a bus: it joins the rules for pending calls to threads and the broker."""

import itertools
import math
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .._amqp.closing import Closing
from .._amqp.connection import Connection
from .._amqp.lane import WINDOW_MESSAGES, Lane
from .._amqp.link import Link
from .._amqp.message import Fate, Message
from .._amqp.tasks import Alarm
from .._errors import Closed, Error
from .._pool import Pool
from . import topology, wire
from .calls import Call, PendingCalls, State
from .future import CallFuture
from .replies import PerCallReplies, Replies, SharedReplies

GRACE = 30.0  # after our own reconnect, servers may be on their way back too
MAX_PENDING_BYTES = 64 * 2**20
CALL_BYTES = 2048  # what a pending call costs besides its request
MAX_IDLE_LANES = 64
SAFE_BYTES = 2**16  # no broker's own limit is taken to be lower
CALLBACK_THREADS = 16
SWEEP_GAP = 0.01  # between two searches of all pending calls for those that are due

_CAST_OUTCOMES = {"ok": "confirmed", "unroutable": "refused", "not_sent": "not_sent"}


@dataclass(frozen=True)
class Target:
    """Where and how a client sends."""

    topic: str
    exchange: str
    key: bytes
    fanout: bool
    per_call: bool
    idempotent: bool
    monitor: float


class Outgoing(Call):
    """A call with its request and its future. Once handed over, it belongs to the I/O thread."""

    lane: Lane

    def __init__(
        self,
        caller: "Caller",
        target: Target,
        method: str,
        where: str,
        tail: bytes,
        began: float,
        deadline: float,
        is_cast: bool,
    ) -> None:
        monitor = math.inf if is_cast else target.monitor
        super().__init__(caller.new_id(), where, deadline, target.idempotent, is_cast, monitor)
        self.caller = caller
        self.target = target
        self.method = method
        self.tail = tail
        self.began = began
        self.cost = 0  # its share of the bound on pending calls
        self.future = CallFuture(caller, self.id)
        self.copy: Copy | None = None  # the one that the lane has
        self.replies: Replies | None = None
        if not is_cast:
            self.replies = caller.per_call if target.per_call else caller.shared

    def queue(self) -> None:
        self.copy = Copy(self)
        self.lane = self.caller.lane(self.target, len(self.tail))
        self.lane.put(self.copy)

    def resume(self, lost: bool) -> None:
        """Replies are heard again, though earlier ones may be ``lost``."""
        pending = self.caller.pending
        if lost:
            if self.state is State.WRITTEN:
                self.copy = None  # whatever the broker says of it, its reply has nowhere to go
            pending.replies_lost(self)
        pending.listening(self, time.monotonic())
        self.caller.arm()


class Copy(Message):
    """One sending of a request. Each gets a new unique id, or oslo would drop it as a repeat."""

    __slots__ = ("call",)

    def __init__(self, call: Outgoing) -> None:
        self.call = call
        self.key = call.target.key
        self.mandatory = True
        self.persistent = call.is_cast
        self.deadline = None if call.is_cast else call.deadline
        self.headers = ()

    def writing(self, now: float) -> bool:
        call = self.call
        if now >= call.deadline or call.future.abandoned:
            return False
        address = call.replies.address(call) if call.replies else ()
        if address is None:
            return False
        caller, unique_id = call.caller, call.caller.new_id().encode()
        self.body = wire.request(call.tail, not call.target.per_call, unique_id, *address)
        caller.pending.written(call, now)
        if call.monitor < math.inf:
            caller.arm()
        return True

    def settled(self, fate: Fate, reason: str) -> None:
        call = self.call
        if call.copy is self:
            call.copy = None
            call.caller.on_fate(call, fate, reason)


class Caller:
    """All the calls and casts of one bus.

    Callers' threads run ``submit``, ``cancel`` and ``close``; the I/O thread runs the rest.
    ``_lock`` guards ``_taken``, ``_waiters`` and ``_closed``. The I/O thread alone writes
    ``_freed``.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self.pending = PendingCalls(self)
        self.shared = SharedReplies(link, self.pending)
        self.per_call = PerCallReplies(link, self.pending)
        self._lanes: dict[tuple[str, bool, bool], Lane] = {}
        self._proven_bytes = SAFE_BYTES  # the largest request that the broker has confirmed
        self._nudged: dict[str, list[Outgoing]] = {}
        self._sweep = Alarm(link.clock, self._on_sweep)
        self._swept_at = 0.0
        self._callbacks = Pool("callback", CALLBACK_THREADS)
        self._histograms: dict[tuple[str, str, str], Callable[[float], None]] = {}
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._taken = self._freed = self._waiters = 0
        self._closed = False
        self.new_id: Callable[[], str] = map(
            f"{secrets.token_hex(10)}%012x".__mod__, itertools.count()
        ).__next__
        link.metrics.in_flight.add(self, self._calls_in_flight)

    def submit(self, call: Outgoing) -> None:
        """Hand a call over, after waiting for room if need be, but not past its deadline."""
        cost = len(call.tail) + CALL_BYTES
        with self._lock:
            while not self._closed and 0 < self._taken - self._freed > MAX_PENDING_BYTES - cost:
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
            self.link.enqueue(self._add, call)
        self.link.wake()

    def cancel(self, call_id: str) -> None:
        self.link.soon(self._cancel, call_id)

    def close(self, closing: Closing) -> None:
        """Send what can still be sent, end every call, and delete the reply queue."""
        flushed, deleted = threading.Event(), threading.Event()
        with self._lock:
            self._closed = True
            self._room.notify_all()
        self.link.soon(self._flush, flushed)
        closing.wait_for_broker(flushed)
        flushed.set()
        self.link.soon(self._end_all, deleted)
        closing.wait_for_broker(deleted)

    def join(self, closing: Closing) -> None:
        self._callbacks.join(max(closing.left, closing.reserve))

    def _add(self, call: Outgoing) -> None:
        self.pending.add(call)
        if self.pending.due < self._sweep.at:
            self.arm()

    def _cancel(self, call_id: str) -> None:
        if call := self.pending.calls.get(call_id):
            self.pending.end(call, "cancelled")

    def arm(self) -> None:
        self._sweep.set(max(self.pending.due, self._swept_at + SWEEP_GAP))

    def _on_sweep(self) -> None:
        self.pending.tick(time.monotonic())
        self._swept_at = time.monotonic()
        self.arm()

    def lane(self, target: Target, size: int) -> Lane:
        """A request of a size that the broker has yet to accept goes alone, in a lane apart.

        The broker does not tell its limit, and a refusal loses the confirms of those ahead.
        """
        on_trial = size > self._proven_bytes
        key = (target.topic if target.fanout else target.exchange, target.fanout, on_trial)
        if key not in self._lanes:
            if len(self._lanes) >= MAX_IDLE_LANES:
                for idle in [key for key, lane in self._lanes.items() if not lane.backlog]:
                    self._lanes.pop(idle).close()
            describe = topology.fanout_exchange if target.fanout else topology.topic_exchange
            exchange = describe(key[0], self.link.settings.flags)

            async def exists(connection: Connection) -> bool:
                """Only servers declare it: with other flags than theirs, oslo's cannot start."""
                return bool(await connection.find(exchange))

            window = 1 if on_trial else WINDOW_MESSAGES
            self._lanes[key] = Lane(self.link, exchange.name, exists, window)
        return self._lanes[key]

    def on_fate(self, call: Outgoing, fate: Fate, reason: str) -> None:
        if fate is Fate.UNKNOWN and call.target.fanout and "NOT_FOUND" in reason:
            # The exchange goes with its last server, and that must not fail the cast.
            fate, call.may_have_run = Fate.DROPPED, True
        elif fate is Fate.CONFIRMED and len(call.tail) > self._proven_bytes:
            self._proven_bytes = len(call.tail)
        self.pending.settled(call, fate, reason, time.monotonic())
        if fate is not Fate.CONFIRMED:
            if call.replies:
                call.replies.in_doubt(call)
            self.arm()
        elif not call.idempotent and len(call.tail) > CALL_BYTES:
            self._free(call, call.cost - CALL_BYTES)
            call.tail = b""

    def send(self, call: Outgoing) -> None:
        call.queue()

    def no_queue(self, call: Outgoing) -> None:
        """A binding can be lost without its server knowing, so ask the servers to bind again.

        If that notice finds no listener either, there is no server.
        """
        target = call.target
        address = target.topic if target.fanout else target.key.decode()
        key = topology.nudge_key(target.exchange, address)
        if key not in self._nudged:
            self._nudged[key] = []
            notice = self.link.notify(key, b"")
            notice.waiters.append(lambda: self._on_nudged(key, notice.value[0] is Fate.CONFIRMED))
        self._nudged[key].append(call)

    def _on_nudged(self, key: str, heard: bool) -> None:
        now = time.monotonic()
        in_grace = self.link.generation > 1 and now < self.link.connected_at + GRACE
        for call in self._nudged.pop(key):
            if call.target.fanout and not heard:
                self.pending.end(call, "ok")  # it has reached every server there is
            else:
                self.pending.unroutable(call, now, retry=heard or in_grace)
        self.arm()

    def end(self, call: Outgoing, outcome: str, error: Error | None) -> None:
        if call.copy:
            call.lane.withdraw(call.copy)
            call.copy = None
        if call.replies:
            call.replies.forget(call)
        waited = time.monotonic() - call.began
        self.count(call.target.topic, call.method, call.is_cast, outcome, waited)
        call.tail = b""
        self.link.gates.append(call.future.gate)
        if call.future.settle(call.result, error):
            self._callbacks.submit(self._run_callbacks, call)
        else:
            self._free(call, call.cost)

    def count(self, topic: str, method: str, is_cast: bool, outcome: str, seconds: float) -> None:
        metrics = self.link.metrics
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
            self.link.soon(self._free, call, call.cost)

    def _free(self, call: Outgoing, amount: int) -> None:
        call.cost -= amount
        self._freed += amount
        if self._waiters:
            with self._lock:
                self._room.notify()

    def _calls_in_flight(self) -> int:
        return sum(not call.is_cast for call in self.pending.calls.copy().values())

    def _flush(self, flushed: threading.Event) -> None:
        unconfirmed = (State.UNSENT, State.WRITTEN)
        if flushed.is_set() or not any(
            call.state in unconfirmed and not call.unroutable
            for call in self.pending.calls.values()
        ):
            flushed.set()
        else:
            Alarm(self.link.clock, lambda: self._flush(flushed)).set_in(0.005)

    def _end_all(self, deleted: threading.Event) -> None:
        self.pending.close()
        self._callbacks.stop()
        self.link.metrics.forget(self)
        self.link.finish(self.shared.delete, deleted)
