"""The calling side of a bus: it joins the rules for pending calls to threads and the broker."""

import itertools
import math
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

from pyamqprpc._amqp.closing import Closing
from pyamqprpc._amqp.entities import Queue
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.parts import Part, Phase
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._base import threads
from pyamqprpc._base.clock import monotonic
from pyamqprpc._base.metrics import Metrics
from pyamqprpc._base.pool import Pool
from pyamqprpc._config.settings import Settings
from pyamqprpc._errors import CallTimeout, Closed, Unavailable
from pyamqprpc._rpc import wire

from .calls import PendingCalls, State
from .future import Wakeups
from .notices import Notices
from .outgoing import CALL_BYTES, Outgoing
from .replies import PerCallReplies, Replies, SharedReplies
from .room import Room
from .sending import CallSender

# The most threads of each of the two pools, for done-callbacks and for finishing futures.
POOL_THREADS = 16
# The I/O thread ends calls on time. A caller waits this much longer for one that is stalled.
OVERDUE = 0.5
# The shortest time between two searches of all pending calls for those that are due.
SWEEP_GAP = 0.01
# How often a closing bus looks whether its requests have been confirmed.
FLUSH_GAP = 0.005

# The label that the metric of publishes has for each outcome of a cast.
_CAST_OUTCOMES = {"ok": "confirmed", "unroutable": "refused", "not_sent": "not_sent"}


def time_to_wait(call: Outgoing) -> float:
    """For how long a caller trusts the I/O thread to end its call."""
    return max(0.0, call.deadline + OVERDUE - monotonic())


class Caller:
    """All the calls and casts of one bus, from their submission to their end.

    The headings below say which thread runs each method. ``room.lock`` guards the taking of room
    and ``_closed``. All other state belongs to the I/O thread.
    """

    def __init__(self, io: IOThread, settings: Settings, metrics: Metrics) -> None:
        self.io = io
        self.settings = settings
        self.timings = settings.timings
        self._metrics = metrics
        # Each id is the id of the bus and a number. That tells servers what calls share a clock.
        self._bus_id = secrets.token_hex(wire.BUS_ID_CHARS // 2)
        self._numbers = itertools.count()
        # Whether the bus has begun to close, and so takes no more calls.
        self._closed = False

        self.pending: PendingCalls[Outgoing] = PendingCalls(self, self.timings)
        self.room: Room[Outgoing] = Room(self.timings)
        self.notices = Notices(io, self._bus_id, self.pending.calls)
        self.shared = SharedReplies(io, settings, metrics, self)
        self._per_call = PerCallReplies(io, settings, metrics, self)
        self._sender = CallSender(io, settings, self)

        self._wakeups = Wakeups(io)
        # These threads run the done-callbacks of futures.
        self._callbacks = Pool("callback", POOL_THREADS)
        # These threads read the outcomes that need users' code. A callback may wait for such an
        # outcome, so the two pools must be apart.
        self._finishers = Pool("finish", POOL_THREADS)
        # This timer lets the calls that wait for room go on, once in a turn.
        self._admission = Timer(io.timers, self._admit)
        # This timer ends or resends the calls that are due.
        self._sweep = Timer(io.timers, self._on_sweep)
        self._swept_at = 0.0
        # The function that records a duration, by topic, method and outcome. It is kept for speed.
        self._histograms: dict[tuple[str, str, str], Callable[[float], None]] = {}

        self.part = Part(
            phase=Phase.CALLS,
            begin_close=self._begin_close,
            finish_close=self._finish_close,
            lock=self.room.lock,
        )
        metrics.in_flight.add(self, self._calls_in_flight)

    # Any thread runs these.

    def new_id(self) -> str:
        return f"{self._bus_id}{next(self._numbers):012x}"

    @property
    def is_in_outage(self) -> bool:
        """Whether the connection is lost or could not be made. The first attempt gets its time."""
        io = self.io
        return not io.in_first_dial and io.connection is None and not self._closed

    def submit(self, call: Outgoing) -> None:
        """Hand a call to the I/O thread. This never waits: a call with no room waits there."""
        if call.recipient.blocks and threads.is_io():
            # A finalizer may make a call there, and the thread would be waiting for itself.
            raise Unavailable(f"{call.where}: the library's I/O thread cannot wait for a request")
        address = call.target.address
        room = self.room
        call.cost = len(call.tail) + CALL_BYTES
        with room.lock:
            if self._closed:
                raise self._closed_error(call)
            # A small call does not overtake a large one that waits in the line.
            has_room = address not in room.lines and room.take(address, call.cost)
            if not has_room and self._must_not_wait(call):
                room.take(address, call.cost, force=True)
            elif not has_room:
                call.waits_for_room = True
                call.left_line = threading.Event()
            self.io.enqueue(self._add, call)
        self.io.wake()

    def _must_not_wait(self, call: Outgoing) -> bool:
        """Whether this thread frees room itself, so that waiting for room could deadlock."""
        if threads.is_io() or self._callbacks.is_current or self._finishers.is_current:
            return True
        return call.recipient.waits and threads.is_ours()

    def _closed_error(self, call: Outgoing) -> Closed:
        return Closed(f"{call.where}: the bus is closed{self.io.crash_note}")

    def wait_for_room(self, call: Outgoing) -> None:
        """Block until a submitted call has room or has ended. This slows a caller that is ahead."""
        if call.left_line is None:
            return
        try:
            call.left_line.wait(time_to_wait(call))
        except BaseException:
            self.abandon(call)
            raise
        if call.waits_for_room and self._closed:
            raise self._closed_error(call)

    def cancel(self, call_id: str, error: BaseException | None = None) -> None:
        """End a call, if it is still pending. It takes no lock, so a ``__del__`` may use it."""
        self.io.soon(self._cancel, call_id, error)

    def abandon(self, call: Outgoing, error: BaseException | None = None) -> None:
        """Cancel a call whose caller has stopped waiting. If it is unwritten, it stays so."""
        call.recipient.abandoned = True
        self.cancel(call.id, error)

    def abandon_overdue(self, call: Outgoing) -> None:
        """Time a call out in its caller's thread, since the I/O thread has not done so."""
        call.error = CallTimeout(f"{call.where}: no answer by the deadline; it may still run")
        self.abandon(call, call.error)

    def _calls_in_flight(self) -> int:
        return sum(not call.is_cast for call in self.pending.calls.copy().values())

    # The I/O thread runs these, on a call's way in.

    def keep_reply_queue(self, queue: Queue) -> None:
        """Use this reply queue, and leave it for a later process. Call it before the first call."""
        self.shared.keep(queue)

    def _add(self, call: Outgoing) -> None:
        if call.origin and not call.is_cast:
            control_key = call.target.control_key
            call.own_call = call.origin.call_begins(self.io, control_key, call.recipient.blocks)
            if call.own_call and not call.via:
                call.via = call.own_call.via
        # A pending call must not keep the request of its method alive.
        call.origin = None
        self.pending.add(call)
        if self.pending.due < self._sweep.at:
            self.schedule_sweep()

    def send(self, call: Outgoing) -> None:
        if call.waits_for_room:
            self.room.join_line(call.target.address, call, call.cost)
            # Room may have been freed since the call was submitted.
            self._admission.set(0)
        else:
            self._sender.send(call)

    def _admit(self) -> None:
        for call in self.room.admit():
            call.waits_for_room = False
            self._sender.send(call)
            assert call.left_line
            call.left_line.set()

    def no_queue(self, call: Outgoing) -> None:
        self._sender.no_queue(call)

    def why_unsent(self, call: Outgoing) -> str:
        return self.io.why_unsent(call.publisher.trouble, self.replies(call).supervisor.trouble)

    def replies(self, call: Outgoing) -> Replies:
        """Where the replies to this call are heard."""
        return self._per_call if call.target.per_call else self.shared

    def forget_request(self, call: Outgoing) -> None:
        """The call will not be sent again, so its request need not be kept."""
        self._free(call, call.cost - CALL_BYTES)
        call.tail = b""

    def schedule_sweep(self) -> None:
        """Wake up when the next call is due. Call it after any rule that may change that time."""
        self._sweep.set(max(self.pending.due, self._swept_at + SWEEP_GAP))

    def _on_sweep(self) -> None:
        self.pending.tick(monotonic())
        self._swept_at = monotonic()
        self.schedule_sweep()

    # The I/O thread runs these, at a call's end.

    def _cancel(self, call_id: str, error: BaseException | None) -> None:
        call = self.pending.calls.get(call_id)
        if call:
            outcome = "timeout" if isinstance(error, CallTimeout) else "cancelled"
            self.pending.end(call, outcome, error or CancelledError())

    def end(self, call: Outgoing, outcome: str, error: BaseException | None) -> None:
        """Let go of all that an ended call holds, and tell its recipient. See ``CallEffects``."""
        if call.waits_for_room:
            self._leave_line(call)
        if call.message:
            self._sender.withdraw(call)
        if not call.is_cast:
            self.replies(call).forget(call)
            if outcome != "ok":
                self._tell_servers(call, outcome)
        if call.own_call:
            call.own_call.on_ended()
        self.count(call.target.topic, call.method, call.is_cast, outcome, monotonic() - call.began)
        call.tail = b""
        call.on_ended()
        if error is not None:
            call.error = error
        if call.recipient.waits:
            call.recipient.wake(self._wakeups)
            self._free(call, call.cost)
        else:
            self._settle(call)

    def _leave_line(self, call: Outgoing) -> None:
        self.room.leave_line(call.target.address, call)
        # The call has taken no room, so its end must free none.
        call.cost = 0
        # A smaller call behind this one may fit.
        self._admission.set(0)
        assert call.left_line
        call.left_line.set()

    def _tell_servers(self, call: Outgoing, outcome: str) -> None:
        """Cancel a call that a server may still hold. What a closing bus has sent still runs."""
        was_written = call.sent_at < math.inf
        # A stream that has started has no deadline, and runs only for its reader.
        is_stream = call.deadline == math.inf
        if was_written and (is_stream or outcome in ("cancelled", "timeout")):
            self.notices.cancel(call, expired=monotonic() >= call.deadline)

    def _settle(self, call: Outgoing) -> None:
        """Give the outcome to a future or a stream, whose caller is not waiting to read it."""
        if call.finishes_on_pool:
            self._finishers.submit(self._finish, call)
        elif call.recipient.settle(call.result, call.error):
            self._callbacks.submit(self._run_callbacks, call)
        else:
            self._free(call, call.cost)

    def count(self, topic: str, method: str, is_cast: bool, outcome: str, seconds: float) -> None:
        """Record the end of a call or cast in the metrics."""
        metrics = self._metrics
        if is_cast:
            metrics.published["cast", _CAST_OUTCOMES.get(outcome, "unknown")].inc()
            return
        observe = self._histograms.get((topic, method, outcome))
        if observe is None:
            labels = metrics.client_labels(topic, method)
            observe = metrics.client_calls.labels(*labels, outcome).observe
            self._histograms[(*labels, outcome)] = observe
        observe(seconds)

    def _free(self, call: Outgoing, amount: int) -> None:
        if amount:
            call.cost -= amount
            self.room.free(call.target.address, amount)
            if self.room.lines:
                self._admission.set(0)

    # The pools run these.

    def _finish(self, call: Outgoing) -> None:
        """Convert the outcome and leave the middleware, for a caller that does not wait."""
        try:
            result = call.conclude()
        except BaseException as error:
            has_callbacks = call.recipient.settle(None, error)
        else:
            has_callbacks = call.recipient.settle(result, None)
        call.result = None
        if not has_callbacks:
            self.io.soon(self._free, call, call.cost)
            return
        with self.room.lock:
            # Once the bus is closing, the pool of callbacks may have stopped.
            if not self._closed:
                self.io.soon(self._callbacks.submit, self._run_callbacks, call)
                return
        call.recipient.run_callbacks()

    def _run_callbacks(self, call: Outgoing) -> None:
        try:
            call.recipient.run_callbacks()
        finally:
            # The room is freed only now, so that slow callbacks slow the callers and never pile up.
            self.io.soon(self._free, call, call.cost)

    # The closing thread runs these.

    def _begin_close(self) -> None:
        with self.room.lock:
            self._closed = True
        self.io.soon(self._refuse_waiting_calls)

    def _finish_close(self, closing: Closing) -> None:
        """Send the requests that are still unsent, end every call, and delete the reply queue."""
        flushed = threading.Event()
        self.io.soon(self._flush, flushed)
        closing.wait_for_broker(flushed)
        # This stops `_flush`, if the time has run out.
        flushed.set()
        deleted = threading.Event()
        self.io.soon(self._end_all, deleted)
        closing.wait_for_broker(deleted)

    def join(self, closing: Closing) -> None:
        """Wait for the users' code that the calls have left to run."""
        for pool in (self._finishers, self._callbacks):
            closing.join_workers(pool.threads)
            closing.join_idle(pool.threads)

    # The I/O thread runs these, for the closing thread.

    def _refuse_waiting_calls(self) -> None:
        waiting = [call for call in self.pending.calls.values() if call.waits_for_room]
        for call in waiting:
            self.pending.end(call, "not_sent", self._closed_error(call))

    def _flush(self, flushed: threading.Event) -> None:
        """Set ``flushed`` once the broker has confirmed every request that has a queue to go to."""
        if flushed.is_set():
            return
        for call in self.pending.calls.values():
            if call.state in (State.UNSENT, State.WRITTEN) and not call.unroutable:
                Timer(self.io.timers, lambda: self._flush(flushed)).set_in(FLUSH_GAP)
                return
        flushed.set()

    def _end_all(self, deleted: threading.Event) -> None:
        """End every call, and set ``deleted`` once the reply queue is gone."""
        self.pending.close(self.io.crash_note)
        # An I/O thread that is ending runs no more timers, so the tasks are woken here.
        self._wakeups.flush()
        self._finishers.stop()
        self._callbacks.stop()
        self._metrics.forget(self)
        self.notices.close()
        self.io.finish(self.shared.delete, deleted)
