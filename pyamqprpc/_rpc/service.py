"""What a server does with each request: run it, refuse it, or hand it back."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable

from .._amqp.channel import Delivery
from .._amqp.connection import Connection
from .._amqp.link import NOTICES, Link
from .._amqp.tasks import Alarm
from .._errors import EncodeError, Error, NoSuchMethod, ServerLost, Unavailable, UnsupportedVersion
from .._pool import Pool
from . import topology, wire
from .dispatch import Dispatcher
from .handoff import MAX_ATTEMPTS, MAX_RETURNS, Handoff
from .intake import Intake
from .job import Job
from .responder import Responder

_log = logging.getLogger(__name__)

REMEMBERED = 4096  # ids of finished requests, to know them if they come again
STUCK = 0.25  # how long a request may wait here for a worker before it is offered to others
UNKNOWN = "_unknown"


class Service:
    """The inside of a ``Server``. The I/O thread runs it all but ``_work``; it has no lock.

    Closing passes three stages, each of which sets an event: ``deaf`` (nothing more will be
    delivered), ``idle`` (every method has returned) and ``answered`` (every reply is confirmed).
    """

    def __init__(
        self,
        link: Link,
        exchange: str,
        topic: str,
        server: str | None,
        dispatcher: Dispatcher,
        workers: int,
    ) -> None:
        self.pool = Pool(f"worker-{topic}", workers)
        self.deaf, self.idle, self.answered = (threading.Event() for _ in range(3))
        self._link = link
        self._exchange = exchange.encode()
        self._topic = topic
        self._dispatcher = dispatcher
        self._workers = workers
        self._limit = link.settings.max_message_bytes
        self._draining = False
        self._running: dict[Job, float] = {}  # since when, oldest first
        self._backlog: deque[Job] = deque()
        self._held: dict[str, Job] = {}  # running or in the backlog, by unique id
        self._finished: OrderedDict[str, None] = OrderedDict()
        self._stuck = Alarm(link.clock, self._share_backlog)
        self._histograms: dict[tuple[str, str], Callable[[float], None]] = {}
        self._responder = Responder(link, topic, self._advance)
        self.intakes = self._make_intakes(exchange, server)
        self._fanout = self.intakes[-1]

    def _make_intakes(self, exchange: str, server: str | None) -> list[Intake]:
        link, topic, flags = self._link, self._topic, self._link.settings.flags
        addresses = list(dict.fromkeys([topic, topology.address(topic, server)]))

        def intake(address: str) -> Intake:
            queue = topology.server_queue(address, flags, named=address != topic)
            source = topology.topic_exchange(exchange, flags)
            return Intake(link, source, address, lambda: queue, self._workers, self._on_delivery)

        fanout = Intake(
            link,
            topology.fanout_exchange(topic, flags),
            topic,
            lambda: topology.fanout_queue(topic),
            self._workers,
            self._on_delivery,
            tuple(topology.nudge_key(exchange, address) for address in addresses),
        )
        return [*map(intake, addresses), fanout]

    def prepare(self) -> None:
        link, topic, metrics = self._link, self._topic, self._link.metrics
        self._handoff = Handoff(
            link, topic, lambda: any(job.attempts for job in self._held.values()), self._advance
        )
        for intake in self.intakes:
            intake.on_stopped = self._advance
        metrics.workers.add(self, lambda: self._workers, topic)
        metrics.busy.add(self, lambda: len(self._running), topic)
        metrics.longest.add(self, self._longest, topic)
        for name in self._dispatcher.names:  # `increase` misses a series that is born at 1
            for outcome in ("ok", "error", "bad_request"):
                metrics.server_calls.labels(topic, name, outcome)
        for outcome in ("unknown_method", "bad_request"):
            metrics.server_calls.labels(topic, UNKNOWN, outcome)

    def drain(self) -> None:
        self._draining = True
        for intake in self.intakes:
            intake.want(False)
        self._advance()

    def stop(self, done: threading.Event) -> None:
        """The broker requeues whatever has not been acked by now."""
        closed = [intake.channel.closed for intake in self.intakes if intake.channel]
        private = self._fanout.queue.name

        async def tidy(connection: Connection) -> None:
            for promise in closed:
                await promise
            await connection.delete_queue(private)

        while self._backlog:
            self._backlog.pop().stop_heartbeat()
        self._handoff.close()
        for intake in self.intakes:
            intake.keeper.stop()
        self.pool.stop()
        self._link.metrics.forget(self)
        self._link.finish(tidy, done)

    def _advance(self) -> None:
        """Start what can be started, and then ask for more, or else get on with closing."""
        while self._backlog and self._can_start(self._backlog[0]):
            self._start(self._backlog.popleft())
        if not self._draining:
            if len(self._running) < self._workers:
                self.intakes[0].want(True)
            return
        idle = not self._running and not self._backlog
        unconfirmed = self._responder.unconfirmed or self._handoff.unconfirmed
        for stage, reached in (  # the last first, since the closer goes on once one is set
            (self.answered, idle and not unconfirmed),
            (self.idle, idle),
            (self.deaf, not any(intake.consuming for intake in self.intakes)),
        ):
            stage.set() if reached else stage.clear()

    def _can_start(self, job: Job) -> bool:
        is_early = job.attempts and self._handoff.unconfirmed
        return len(self._running) < self._workers and not is_early

    def _on_delivery(self, intake: Intake, delivery: Delivery) -> None:
        if delivery.exchange == NOTICES.encode():
            intake.ack(delivery)
            for each in self.intakes:
                each.rebind()
            return
        try:
            job = Job(intake, delivery, time.monotonic())
        except ValueError as error:
            _log.warning("%s: dropped a malformed request: %s", self._topic, error)
            self._discard(intake, delivery, "malformed")
            return
        if not self._is_repeat(job) and not self._is_foreign(job):
            self._admit(job)
        if self._draining:
            self._advance()

    def _is_repeat(self, job: Job) -> bool:
        """After our own reconnect, the broker hands us again what we hold or have answered."""
        unique_id = job.incoming.unique_id
        held = self._held.get(unique_id) if unique_id else None
        if held and held.delivery.channel.error:
            held.intake, held.delivery = job.intake, job.delivery
        elif held or unique_id in self._finished:
            self._discard(job.intake, job.delivery, "duplicate")
        else:
            return False
        return True

    def _is_foreign(self, job: Job) -> bool:
        """Queues and fanout exchanges are named without the exchange, so two can collide."""
        is_fanout = job.intake is self._fanout
        source = job.delivery.key if is_fanout else job.delivery.exchange
        if source in (self._exchange, b""):
            return False
        why = (
            f"it was sent to the exchange {source.decode(errors='replace')!r}, but reached a "
            f"server of {self._exchange.decode()!r}: both use the topic {self._topic!r}"
        )
        if is_fanout:  # its own servers have their own copies
            _log.warning("dropped a fanout cast, as %s", why)
            self._discard(job.intake, job.delivery, "malformed")
        elif job.is_cast:
            self._handoff.park(job, why)
        else:
            _log.error("refused a call, as %s", why)
            self._refuse(job, UNKNOWN, Unavailable(why))
        return True

    def _admit(self, job: Job) -> None:
        payload, name = job.incoming.payload, UNKNOWN
        try:
            job.method = self._dispatcher.find(payload)
            name = job.method.name
            job.method.check(payload.get("args", {}))
            if (size := len(job.delivery.body)) > self._limit:
                raise EncodeError(
                    f"the request of {size} bytes is over the server's "
                    f"max_message_bytes of {self._limit}"
                )
        except Error as error:
            self._refuse(job, name, error)
            return
        if job.delivery.redelivered:
            self._on_redelivered(job)
            return
        if job.incoming.unique_id:
            self._held[job.incoming.unique_id] = job
        if not job.is_cast and (timeout := job.incoming.monitor_timeout):
            self._responder.monitor(job, timeout)
        if self._can_start(job):
            self._start(job)
        else:
            self._backlog.append(job)
            self._stuck.set_in(STUCK)

    def _on_redelivered(self, job: Job) -> None:
        lost = job.attempts + 1
        repeatable = job.method.idempotent or job.incoming.payload.get("_idempotent") is True
        if (job.is_cast or repeatable) and lost < MAX_ATTEMPTS:
            self._handoff.try_again(job)
        elif job.is_cast:
            self._handoff.park(job, f"{lost} servers were lost while running {job.method.name}")
        else:
            who = "a server was" if lost == 1 else f"{lost} servers were"
            error = ServerLost(f"{who} lost while holding it; it may have run")
            self._responder.answer(job, job.incoming.replies(failure=wire.verdict(error)))

    def _refuse(self, job: Job, name: str, error: Error) -> None:
        unknown = isinstance(error, (NoSuchMethod, UnsupportedVersion))
        self._count(name, "unknown_method" if unknown else "bad_request", 0)
        if not job.is_cast:
            self._responder.refuse(job, error)
        elif job.intake is self._fanout:  # it was for this server alone, so it has no later use
            _log.error("%s: dropped a fanout cast: %r", self._topic, error)
            self._responder.answer(job, [])
        else:
            job.refused = True
            self._handoff.park(job, f"it cannot run here: {error!r}")

    def _discard(self, intake: Intake, delivery: Delivery, reason: str) -> None:
        self._link.metrics.discarded[reason].inc()
        intake.ack(delivery)

    def _start(self, job: Job) -> None:
        self._running[job] = time.monotonic()
        self.pool.submit(self._work, job)

    def _work(self, job: Job) -> None:
        result: tuple[str, float, list[bytes]] = ("error", 0, [])
        try:
            result = job.run(self._topic, self._limit)
        finally:
            self._link.soon(self._on_done, job, *result)

    def _on_done(self, job: Job, outcome: str, seconds: float, replies: list[bytes]) -> None:
        del self._running[job]
        if outcome == "expired":
            self._link.metrics.discarded["expired"].inc()
        else:
            self._count(job.method.name, outcome, seconds)
        if unique_id := job.incoming.unique_id:
            del self._held[unique_id]
            self._finished[unique_id] = None
            if len(self._finished) > REMEMBERED:
                self._finished.popitem(last=False)
        self._responder.answer(job, replies)
        self._advance()

    def _share_backlog(self) -> None:
        """Give the topic's requests back while addressed or fanout ones occupy every worker.

        Each queue has its own prefetch, so together they can deliver more than can run.
        """
        shared, overdue = self.intakes[0], time.monotonic() - STUCK
        waiting = [
            job
            for job in self._backlog
            if job.delivery.channel is shared.channel and job.returns < MAX_RETURNS
        ]
        is_full = len(self._running) == self._workers
        if is_full and waiting and waiting[0].arrived <= overdue and not shared.queue.auto_delete:
            shared.want(False)
            if not shared.consuming:
                for job in waiting:
                    self._backlog.remove(job)
                    self._held.pop(job.incoming.unique_id or "", None)
                    job.stop_heartbeat()
                    self._handoff.give_back(job)
        if self._backlog:
            self._stuck.set_in(STUCK / 5)

    def _count(self, method: str, outcome: str, seconds: float) -> None:
        observe = self._histograms.get((method, outcome))
        if observe is None:
            histogram = self._link.metrics.server_calls.labels(self._topic, method, outcome)
            observe = self._histograms[method, outcome] = histogram.observe
        observe(seconds)

    def _longest(self) -> float:
        starts = self._running.copy().values()
        return time.monotonic() - min(starts) if starts else 0
