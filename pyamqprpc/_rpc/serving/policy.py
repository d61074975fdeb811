"""What a server does with each request: run, refuse, retry, park or give it back.

These are rules alone, with no I/O, threads or clock.
"""

import enum
import math
from collections import Counter, deque
from typing import Generic, NamedTuple, Protocol, TypeVar

from pyamqprpc._base.recent import Recent
from pyamqprpc._config.timings import Timings
from pyamqprpc._errors import CallTimeout, Error, Overloaded, ServerLost

from .overload import Shedder

MAX_SERVERS_LOST = 5  # A request is given up once it may have crashed this many servers.
MAX_RETURNS = 3  # A request is given back at most this often, or busy servers might never run it.
MAX_DELIVERIES = 15  # A suspect is not paced beyond this, as quorum queues drop a message at 20.
MIN_REPLAY = 64  # Fewer redeliveries in a row than this are never taken for a broker's replay.
MAX_RETRIES = 10  # A cast is parked when it has raised `Retry` this often.
MAX_CANCELLED = 100_000  # At most this many cancelled calls are awaited at once.
MAX_BORROWED = 100  # This many threads beyond `workers` may run calls to a method's own topic.
REMEMBERED = 4096  # This many ended requests are recognised if they are delivered again.


class QueueKind(enum.Enum):
    """The queue that a request came from."""

    SHARED = enum.auto()  # All the servers of the topic consume this queue.
    NAMED = enum.auto()  # This queue has the server's name.
    FANOUT = enum.auto()  # This queue is private to the server.
    CONTROL = enum.auto()  # The bus's control queue has no prefetch and no acks.


class HeldRequest:
    """What the rules know about a request, from its delivery to its ack."""

    id: str | None = None  # The id that each delivery of one sending has.
    source: QueueKind  # The queue that the request came from.
    is_cast: bool  # Whether it is a cast, for which nobody waits.
    arrived: float  # The time of the delivery.
    deadline = math.inf  # The time by which the caller has given up.
    timeout = 0.0  # The caller's timeout, or 0 unless the call may be refused for overload.
    name = ""  # The name of the method.
    is_ping = False  # Whether it is a ping, which the server answers without a worker.
    cancelled = False  # Whether the caller cancelled the call while it was running.
    repeatable = False  # Whether the method or the caller allows the call to run twice.
    refusal: Error | None = None  # The reason why this server will never run the request.
    misrouted = False  # Whether it was meant for another exchange, whose servers can run it.
    redelivered = False  # Whether the broker says that a server was lost with this copy.
    servers_lost = 0  # The number of servers that were lost with earlier copies.
    returns = 0  # The number of busy servers that have given the request back.
    deliveries = 0  # The broker's own count of deliveries, which only quorum queues keep.

    @property
    def revoked(self) -> bool:
        """Whether its channel has closed, so that the broker has taken it back."""
        raise NotImplementedError

    @property
    def yielded_at(self) -> float:
        """When its generator last yielded an item."""
        return -math.inf

    @property
    def attempt(self) -> int:
        """1 at first, and one more after each ``Retry``."""
        return 1

    @property
    def seen_before(self) -> bool:
        """Whether another server has had it, and so may have run it."""
        return self.redelivered or self.servers_lost > 0


def final_refusal(request: HeldRequest, error: Error, *, acked: bool) -> Error:
    """A refusal promises that the call never runs, which holds only if no other server has it."""
    if request.seen_before or not acked:
        return ServerLost(f"a server was lost while holding it, and one said: {error}")
    return error


class _OwnCalls(NamedTuple):
    """The pending calls that a running method has made to its own server."""

    pending: int = 0  # The number of such calls.
    waits_from: float = math.inf  # The time from which the method counts as waiting for them.


R = TypeVar("R", bound=HeldRequest)
R_contra = TypeVar("R_contra", bound=HeldRequest, contravariant=True)


class ServerEffects(Protocol[R_contra]):
    """What the policy has the server do with a request."""

    def accept(self, request: R_contra) -> None:
        """The request will run here, unless it is sent back first."""

    def start(self, request: R_contra) -> None:
        """Run the request on a worker, answer it, and report ``finished``."""

    def answer_ping(self, request: R_contra) -> None:
        """Tell the caller that this server is alive."""

    def interrupt(self, request: R_contra) -> None:
        """The call was cancelled while its method was running."""

    def replace_delivery(self, held: R_contra, again: R_contra) -> None:
        """From now on, the ack that ends ``held`` is that of the delivery ``again``."""

    def discard(self, request: R_contra, reason: str) -> None:
        """Ack the request without an answer."""

    def refuse(self, request: R_contra, error: Error) -> None:
        """Ack a call, and then tell its caller what ``final_refusal`` says."""

    def fail(self, request: R_contra, error: Error) -> None:
        """Answer a call with this error."""

    def park(self, request: R_contra, why: str, has_run: bool) -> None:
        """Move a cast to a parking queue, and report ``copy_settled``."""

    def delay(self, request: R_contra, seconds: float) -> None:
        """Have a cast delivered again after this long, and report ``copy_settled``."""

    def send_back(self, request: R_contra) -> None:
        """Move the request to the end of its queue with new counts, and report ``copy_settled``."""

    def consume_shared(self, wanted: bool) -> None:
        """Start or stop consuming the topic's queue, and keep ``shared_is_stopped`` current."""


class ServerPolicy(Generic[R]):
    """Decides what becomes of each request that is delivered to one server.

    Each delivery ends in exactly one way, and at most ``workers`` requests are active at once.

    A request that a lost server held is never run as it is. A call that must not run twice fails.
    Anything else is sent back as a copy that counts the loss, since classic queues count nothing,
    and is given up after ``MAX_SERVERS_LOST``.

    A crash also takes down the requests beside the guilty one. Those that have been through two
    crashes are suspects, and are sent back one at a time, so that the next crash is counted
    against the guilty one alone.

    If every worker called the server's own topic, none would be left to run those calls. So the
    last one's call is sent to this server alone, and runs on a borrowed thread while all wait.

    The I/O thread runs all of this. Workers only read ``draining``.
    """

    def __init__(
        self, effects: ServerEffects[R], timings: Timings, workers: int, *, can_give_back: bool
    ) -> None:
        # The time at which each running request began, oldest first.
        self.running: dict[R, float] = {}
        # The number of copies whose originals the broker may still hold.
        self.unsettled_copies = 0
        # Whether nothing more will arrive from the topic's queue.
        self.shared_is_stopped = False
        # Whether the server is closing.
        self.draining = False
        self._effects = effects
        self._timings = timings
        self._workers = workers
        # Whether the topic's queue outlives its consumers.
        self._can_give_back = can_give_back
        # The accepted requests that wait for a worker.
        self._backlog: deque[R] = deque()
        # The running requests and the backlog, by id.
        self._held: dict[str, R] = {}
        # The ids of requests that have ended here, each with the reason to discard a repeat.
        self._ended: Recent[str, str] = Recent(REMEMBERED)
        # The ids of cancelled calls that may yet arrive, each with the last time at which it can.
        self._cancelled: Recent[str, float] = Recent(MAX_CANCELLED)
        # The judge of whether a call could still finish in time.
        self._shedder = Shedder()
        # The running requests that are calling this server.
        self._calling: dict[R, _OwnCalls] = {}
        # The requests that are running on threads beyond `workers`.
        self._borrowed: set[R] = set()
        # The suspects that wait for their turn to be sent back.
        self._suspects: deque[R] = deque()
        # The number of redeliveries in a row from each queue. For speed, it is usually empty.
        self._redeliveries: Counter[QueueKind] = Counter()
        # The time at which the backlog is next looked at.
        self._give_back_at = math.inf
        # The time at which the next suspect is sent back.
        self._suspect_at = math.inf
        # The time at which cancelled calls that can no longer arrive are next forgotten.
        self._forget_at = math.inf

    @property
    def due(self) -> float:
        """Call ``tick`` no later than this."""
        return min(self._give_back_at, self._suspect_at, self._forget_at)

    @property
    def idle(self) -> bool:
        return not self.running and not self._backlog

    @property
    def holds_requests(self) -> bool:
        return bool(self.running or self._backlog or self._suspects or self.unsettled_copies)

    @property
    def _is_full(self) -> bool:
        return len(self.running) - len(self._borrowed) >= self._workers

    def delivered(self, request: R, now: float) -> None:
        """The broker has delivered a request."""
        if request.redelivered:
            self._redeliveries[request.source] += 1
        elif self._redeliveries:
            del self._redeliveries[request.source]
        id = request.id
        held = self._held.get(id) if id else None
        # After our own reconnect, the broker delivers again what we hold or have answered.
        if held and held.revoked:
            self._effects.replace_delivery(held, request)
        elif held:
            self._effects.discard(request, "duplicate")
        elif id and id in self._ended:
            self._effects.discard(request, self._ended[id])
        elif id and id in self._cancelled and not request.is_cast:
            del self._cancelled[id]
            self._ended.put(id, "cancelled")
            self._effects.discard(request, "cancelled")
        elif request.refusal:
            self._turn_away(request, request.refusal)
        elif request.is_ping:
            self._answer_ping(request, now)
        elif request.redelivered:
            self._count_lost_server(request, now)
        else:
            self._accept(request, now)

    def finished(self, request: R, now: float) -> None:
        """The method has run, and the request has been answered."""
        began = self._release(request)
        if request.timeout:
            self._shedder.finished(request.name, request.timeout, request.deadline, began, now)
        if request.id:
            self._ended.put(request.id, "duplicate")
        self._start_waiting(now)

    # The next two methods do not remember the request as ended. If it is delivered again, its copy
    # may not have been made, so it must be handled again.

    def cast_raised(self, request: R, why: str, retry_after: float | None, now: float) -> None:
        """The method of a cast has raised. If it raised ``Retry``, there is a ``retry_after``."""
        self._release(request)
        if retry_after is None or request.attempt >= MAX_RETRIES:
            self._park(request, why, has_run=True)
        else:
            self.unsettled_copies += 1
            self._effects.delay(request, retry_after)
        self._start_waiting(now)

    def did_not_fit(self, request: R, error: Error, now: float) -> None:
        """A worker has found that the method cannot take its arguments."""
        self._release(request)
        request.refusal = error
        self._turn_away(request, error)
        self._start_waiting(now)

    def _release(self, request: R) -> float:
        """Take the request off its worker, and return when it began."""
        if request.id:
            del self._held[request.id]
        if self._calling or self._borrowed:
            self._calling.pop(request, None)
            self._borrowed.discard(request)
        return self.running.pop(request)

    def held(self, id: str) -> R | None:
        """The request with this id, if it is running or waiting for a worker."""
        return self._held.get(id)

    def cancel(self, id: str, *, may_arrive_until: float | None) -> None:
        """The caller has given a call up.

        Every server of the topic hears of that, and most will never see the call. So its id is kept
        only until the broker would drop the call. For a call that has expired, that is ``None``.
        """
        expired = may_arrive_until is None
        request = self._held.get(id)
        if request is None:
            if may_arrive_until is not None and id not in self._ended:
                self._cancelled.put(id, may_arrive_until)
                self._forget_at = min(self._forget_at, may_arrive_until)
            return
        if not request.is_cast and not expired:
            self._ended.put(id, "cancelled")
        if request in self.running:
            request.cancelled = True
            self._effects.interrupt(request)
        elif not request.is_cast:
            self._withdraw(request, "expired" if expired else "cancelled")

    def own_call_begins(self, request: R, blocking: bool, now: float) -> bool:
        """A method calls this server's own topic. Returns whether only this server may run that."""
        if request not in self.running:
            return False
        # A method that holds a future may not wait for it at all, so give it time to return.
        waits_from = now if blocking else now + self._timings.give_back_after
        earlier = self._calling.get(request, _OwnCalls())
        self._calling[request] = _OwnCalls(earlier.pending + 1, min(earlier.waits_from, waits_from))
        all_call = all(each in self._calling or each in self._borrowed for each in self.running)
        return self.draining or (self._is_full and all_call)

    def own_call_ended(self, request: R) -> None:
        """A call that was reported to ``own_call_begins`` has ended."""
        calls = self._calling.pop(request, _OwnCalls())
        if calls.pending > 1:
            self._calling[request] = _OwnCalls(calls.pending - 1, calls.waits_from)

    def copy_settled(self, now: float) -> None:
        """The broker has confirmed a copy and the ack of its original, or that has failed."""
        self.unsettled_copies -= 1
        self._start_waiting(now)

    def tick(self, now: float) -> None:
        """Do what is due."""
        if self._forget_at <= now:
            self._forget_cancelled(now)
        if self._suspect_at <= now:
            self._send_back_a_suspect()
            self._suspect_at = now + self._timings.suspect_gap if self._suspects else math.inf
        if self._give_back_at <= now:
            for request in [each for each in self._backlog if each.deadline <= now]:
                self._withdraw(request, "expired")
            self._lend_a_thread(now)
            self._give_back(now)
            again = now + self._timings.give_back_after / 5
            self._give_back_at = again if self._backlog else math.inf

    def stop(self) -> list[R]:
        """Start nothing more, and return the accepted requests that will now never start."""
        waiting = list(self._backlog)
        self._backlog.clear()
        self._suspects.clear()
        return waiting

    def _forget_cancelled(self, now: float) -> None:
        for id in [id for id, until in self._cancelled.items() if until <= now]:
            del self._cancelled[id]
        # The search takes time, so the next one waits at least a second.
        earliest = min(self._cancelled.values(), default=math.inf)
        self._forget_at = max(earliest, now + 1)

    def _turn_away(self, request: R, error: Error) -> None:
        if not request.is_cast:
            self._effects.refuse(request, error)
        elif request.source is QueueKind.FANOUT:
            # This copy was for this server alone, so it has no later use.
            self._effects.discard(request, "refused")
        elif request.misrouted:
            self._park(request, str(error))
        else:
            self._park(request, f"it cannot run here: {error!r}")

    def _count_lost_server(self, request: R, now: float) -> None:
        lost = request.servers_lost + 1
        if lost >= MAX_SERVERS_LOST and request.is_cast:
            self._park(request, f"{lost} servers were lost while running {request.name}")
        elif lost >= MAX_SERVERS_LOST or not (request.is_cast or request.repeatable):
            who = "a server was" if lost == 1 else f"{lost} servers were"
            self._effects.fail(request, ServerLost(f"{who} lost while holding it; it may have run"))
        elif self._redeliveries[request.source] > max(2 * self._workers, MIN_REPLAY):
            # A broker that has crashed flags a queue's whole backlog. That is no request's fault,
            # and pacing them all would take hours.
            self._send_back(request, request.servers_lost or 1)
        elif request.servers_lost and request.deliveries < MAX_DELIVERIES:
            self._suspects.append(request)
            self._suspect_at = min(self._suspect_at, now + self._timings.suspect_gap)
        else:
            self._send_back(request, lost)

    def _send_back_a_suspect(self) -> None:
        """Send back the oldest suspect, unless a request that has seen a crash is held here."""
        while self._suspects and self._suspects[0].revoked:
            self._suspects.popleft()
        if self._suspects and not any(held.servers_lost for held in self._held.values()):
            suspect = self._suspects.popleft()
            self._send_back(suspect, suspect.servers_lost + 1)

    def _accept(self, request: R, now: float) -> None:
        if request.id:
            self._held[request.id] = request
        self._effects.accept(request)
        if self._can_start(request):
            self._start(request, now)
        else:
            self._backlog.append(request)
            self._give_back_at = min(self._give_back_at, now + self._timings.give_back_after)
            self._lend_a_thread(now)

    def _withdraw(self, request: R, reason: str) -> None:
        self._backlog.remove(request)
        self._held.pop(request.id or "", None)
        self._effects.discard(request, reason)

    def _answer_ping(self, request: R, now: float) -> None:
        """A ping needs no worker. It fails only if all of them seem to be stuck."""
        limit = self._timings.stuck_after
        progress = (max(began, each.yielded_at) for each, began in self.running.items())
        if self._is_full and max(progress) < now - limit:
            text = f"all {self._workers} workers are busy, and none has finished for {limit:g} s"
            self._effects.fail(request, CallTimeout(text))
        else:
            self._effects.answer_ping(request)

    def _lend_a_thread(self, now: float) -> None:
        """If every running method waits for this server, start a call that was sent to it alone."""
        if not self._calling or not self._is_full or len(self._borrowed) >= MAX_BORROWED:
            return
        if any(self._calling.get(each, _OwnCalls()).waits_from > now for each in self.running):
            return
        for request in self._backlog:
            if request.source is QueueKind.CONTROL:
                self._backlog.remove(request)
                self._borrowed.add(request)
                self.running[request] = now
                self._effects.start(request)
                return

    def _can_start(self, request: R) -> bool:
        # A copy can be delivered before its original is acked. If it crashed this server then, the
        # original would come back with the old count. So counted requests wait for those acks.
        must_wait = request.servers_lost and self.unsettled_copies
        return not self._is_full and not must_wait

    def _start(self, request: R, now: float) -> None:
        """Give the request a worker, unless it is a call that could not finish in time."""
        if (
            request.timeout
            and not request.seen_before
            and self._shedder.refuses(request.name, request.timeout, request.deadline, now)
        ):
            self._held.pop(request.id or "", None)
            left = max(0, request.deadline - now)
            request.refusal = Overloaded(
                f"the servers are behind, and it could not finish in the {left:.3f} s left"
            )
            self._effects.refuse(request, request.refusal)
        else:
            self.running[request] = now
            self._effects.start(request)

    def _start_waiting(self, now: float) -> None:
        while self._backlog and self._can_start(self._backlog[0]):
            self._start(self._backlog.popleft(), now)
        self._lend_a_thread(now)
        if not self.draining and not self._is_full:
            self._effects.consume_shared(True)

    def _give_back(self, now: float) -> None:
        """Let other servers have the topic's requests while every worker here is busy.

        Each queue has its own prefetch, so together they can deliver more than can run.
        """
        waiting = [
            request
            for request in self._backlog
            if request.source is QueueKind.SHARED
            and not request.revoked
            and request.returns < MAX_RETURNS
        ]
        is_stuck = waiting and waiting[0].arrived <= now - self._timings.give_back_after
        if not (is_stuck and self._is_full and self._can_give_back):
            return
        self._effects.consume_shared(False)
        # The copies wait until the consumer has stopped, or they might come straight back here.
        if self.shared_is_stopped:
            for request in waiting:
                self._backlog.remove(request)
                self._held.pop(request.id or "", None)
                request.returns += 1
                self._send_back(request, request.servers_lost)

    def _send_back(self, request: R, servers_lost: int) -> None:
        request.servers_lost = servers_lost
        self.unsettled_copies += 1
        self._effects.send_back(request)

    def _park(self, request: R, why: str, has_run: bool = False) -> None:
        self.unsettled_copies += 1
        self._effects.park(request, why, has_run)
