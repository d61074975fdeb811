"""The inside of a server: it joins the rules of ``policy`` to queues, workers and metrics."""

import functools
import logging
import threading
import time
from collections.abc import Callable

from pyamqprpc._amqp.channel import Delivery
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import NOTICES
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._errors import EncodeError, Error, NoSuchMethod, Unavailable, UnsupportedVersion
from pyamqprpc._pool import Pool
from pyamqprpc._rpc import topology, wire

from .consumer import QueueConsumer
from .dispatch import Dispatcher
from .job import Job
from .policy import ServerPolicy, Source
from .republisher import Republisher
from .responder import Responder

_log = logging.getLogger(__name__)

UNKNOWN = "_unknown"  # the metrics' label for a method that this server does not have


class Service:
    """The I/O thread runs all of this but the constructor and ``_work``, so it has no lock.

    Closing passes four stages, each of which sets an event: ``consumers_stopped`` (nothing more
    will be delivered), ``idle`` (every method has returned), ``answered`` (every reply is
    confirmed) and ``stopped``.
    """

    def __init__(
        self,
        io: IOThread,
        exchange: str,
        topic: str,
        server: str | None,
        dispatcher: Dispatcher,
        workers: int,
    ) -> None:
        self.pool = Pool(f"worker-{topic}", workers)
        self.consumers_stopped, self.idle = threading.Event(), threading.Event()
        self.answered, self.stopped = threading.Event(), threading.Event()
        self._io = io
        self._exchange = exchange.encode()
        self._topic = topic
        self._dispatcher = dispatcher
        self._workers = workers
        self._limit = io.settings.max_message_bytes
        self._stopping = False
        self._policy: ServerPolicy[Job] = ServerPolicy(
            self, io.timings, workers, can_give_back=not io.settings.flags.auto_delete
        )
        self._timer = Timer(io.clock, self._on_timer)
        self._histograms: dict[tuple[str, str], Callable[[float], None]] = {}
        self._responder = Responder(io, topic, self._report_progress)
        self.consumers = self._make_consumers(exchange, server)
        self._shared, self._fanout = self.consumers[0], self.consumers[-1]

    def _make_consumers(self, exchange: str, server: str | None) -> list[QueueConsumer]:
        io, topic, flags = self._io, self._topic, self._io.settings.flags
        addresses = list(dict.fromkeys([topic, topology.address(topic, server)]))

        def consumer(address: str) -> QueueConsumer:
            source = Source.SHARED if address == topic else Source.NAMED
            queue = topology.server_queue(address, flags, named=source is Source.NAMED)
            return QueueConsumer(
                io,
                topology.topic_exchange(exchange, flags),
                address,
                lambda: queue,
                self._workers,
                functools.partial(self._on_delivery, source),
            )

        fanout = QueueConsumer(
            io,
            topology.fanout_exchange(topic, flags),
            topic,
            lambda: topology.fanout_queue(topic),
            self._workers,
            functools.partial(self._on_delivery, Source.FANOUT),
            tuple(topology.rebind_key(exchange, address) for address in addresses),
        )
        return [*map(consumer, addresses), fanout]

    def prepare(self) -> None:
        """The part of the set-up that touches metrics, which only the I/O thread may do."""
        topic, metrics = self._topic, self._io.metrics
        self._republisher = Republisher(self._io, topic, self._on_copy_settled)
        for consumer in self.consumers:
            consumer.on_stopped = self._report_progress
        metrics.workers.add(self, lambda: self._workers, topic)
        metrics.busy.add(self, lambda: len(self._policy.running), topic)
        metrics.longest.add(self, self._longest, topic)
        for name in self._dispatcher.names:  # `increase` misses a series that is born at 1
            for outcome in ("ok", "error", "bad_request"):
                metrics.server_calls.labels(topic, name, outcome)
        for outcome in ("unknown_method", "bad_request"):
            metrics.server_calls.labels(topic, UNKNOWN, outcome)

    # Closing

    def drain(self) -> None:
        self._policy.draining = True
        for consumer in self.consumers:
            consumer.want(False)
        self._report_progress()

    def stop(self) -> None:
        """Close the channels. The broker requeues whatever has not been acked by now."""
        if self._stopping:
            return
        self._stopping = True
        closed = [consumer.channel.closed for consumer in self.consumers if consumer.channel]
        private = self._fanout.queue.name

        async def tidy(connection: Connection) -> None:
            for promise in closed:
                await promise
            await connection.delete_queue(private)

        for job in self._policy.stop():
            job.stop_heartbeat()
        self._republisher.close()
        for consumer in self.consumers:
            consumer.supervisor.stop()
        self.pool.stop()
        self._io.metrics.forget(self)
        self._io.finish(tidy, self.stopped)

    def _report_progress(self) -> None:
        """While draining, keep the events of the first three stages current."""
        policy = self._policy
        if not policy.draining:
            return
        unconfirmed = self._responder.unconfirmed or policy.unsettled_copies
        for stage, reached in (  # the last first, since the closer goes on once one is set
            (self.answered, policy.idle and not unconfirmed),
            (self.idle, policy.idle),
            (self.consumers_stopped, not any(consumer.consuming for consumer in self.consumers)),
        ):
            stage.set() if reached else stage.clear()

    # What happens, told to the policy

    def _on_delivery(self, source: Source, consumer: QueueConsumer, delivery: Delivery) -> None:
        if delivery.exchange == NOTICES.encode():
            consumer.ack(delivery)
            for each in self.consumers:
                each.rebind()
            return
        now = time.monotonic()
        try:
            job = Job(source, consumer, delivery, now)
        except ValueError as error:
            _log.warning("%s: dropped a malformed request: %s", self._topic, error)
            self._io.metrics.discarded["malformed"].inc()
            consumer.ack(delivery)
            return
        try:
            self._find_method(job)
        except Error as error:
            job.refusal = error
        self._policy.delivered(job, now)
        self._timer.set(self._policy.due)
        self._report_progress()

    def _find_method(self, job: Job) -> None:
        """Raises the reason why this server cannot run the request, if there is one."""
        # Queues and fanout exchanges are named without the exchange, so two can collide.
        sent_to = job.delivery.key if job.source is Source.FANOUT else job.delivery.exchange
        if sent_to not in (self._exchange, b""):
            job.misrouted = True
            raise Unavailable(
                f"it was sent to the exchange {sent_to.decode(errors='replace')!r}, but reached a "
                f"server of {self._exchange.decode()!r}: both use the topic {self._topic!r}"
            )
        payload = job.incoming.payload
        job.method = method = self._dispatcher.find(payload)
        job.name = method.name
        job.repeatable = method.idempotent or payload.get("_idempotent") is True
        method.check(payload.get("args", {}))
        if (size := len(job.delivery.body)) > self._limit:
            raise EncodeError(
                f"the request of {size} bytes is over the server's "
                f"max_message_bytes of {self._limit}"
            )

    def _on_done(self, job: Job, outcome: str, seconds: float, replies: list[bytes]) -> None:
        if outcome == "expired":
            self._io.metrics.discarded["expired"].inc()
        else:
            self._count(job.name, outcome, seconds)
        self._responder.answer(job, replies)
        self._policy.finished(job, time.monotonic())
        self._report_progress()

    def _on_copy_settled(self) -> None:
        self._policy.copy_settled(time.monotonic())
        self._report_progress()

    def _on_timer(self) -> None:
        self._policy.shared_is_stopped = not self._shared.consuming
        self._policy.tick(time.monotonic())
        self._timer.set(self._policy.due)

    # What the policy decides; see ``Effects``

    def accept(self, job: Job) -> None:
        if not job.is_cast and (timeout := job.incoming.monitor_timeout):
            self._responder.monitor(job, timeout)

    def start(self, job: Job) -> None:
        self.pool.submit(self._work, job)

    def _work(self, job: Job) -> None:
        result: tuple[str, float, list[bytes]] = ("error", 0, [])
        try:
            result = job.run(self._topic, self._limit)
        finally:
            self._io.soon(self._on_done, job, *result)

    def replace_delivery(self, held: Job, again: Job) -> None:
        held.source, held.consumer, held.delivery = again.source, again.consumer, again.delivery

    def discard(self, job: Job, reason: str) -> None:
        if reason != "refused":
            self._io.metrics.discarded[reason].inc()
        elif job.misrouted:  # the servers that it was meant for have their own copies
            _log.warning("dropped a fanout cast, as %s", job.refusal)
            self._io.metrics.discarded["malformed"].inc()
        else:
            _log.error("%s: dropped a fanout cast: %r", self._topic, job.refusal)
            self._count_refusal(job)
        job.consumer.ack(job.delivery)

    def refuse(self, job: Job, error: Error) -> None:
        if job.misrouted:
            _log.error("refused a call, as %s", error)
        self._count_refusal(job)
        self._responder.refuse(job, error)

    def fail(self, job: Job, error: Error) -> None:
        self._responder.answer(job, job.incoming.replies(failure=wire.verdict(error)))

    def park(self, job: Job, why: str) -> None:
        if job.refusal and not job.misrouted:
            self._count_refusal(job)
        self._republisher.park(job, why)

    def send_back(self, job: Job) -> None:
        job.stop_heartbeat()
        self._republisher.send_back(job)

    def consume_shared(self, wanted: bool) -> None:
        self._shared.want(wanted)

    # Metrics

    def _count_refusal(self, job: Job) -> None:
        unknown = isinstance(job.refusal, (NoSuchMethod, UnsupportedVersion))
        self._count(job.name or UNKNOWN, "unknown_method" if unknown else "bad_request", 0)

    def _count(self, method: str, outcome: str, seconds: float) -> None:
        observe = self._histograms.get((method, outcome))
        if observe is None:
            histogram = self._io.metrics.server_calls.labels(self._topic, method, outcome)
            observe = self._histograms[method, outcome] = histogram.observe
        observe(seconds)

    def _longest(self) -> float:
        starts = self._policy.running.copy().values()
        return time.monotonic() - min(starts) if starts else 0
