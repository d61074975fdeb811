"""The bus's one event queue."""

import itertools
import math
import uuid
from collections import deque
from collections.abc import Callable

from pyamqprpc._amqp.channel import Delivery
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import NOTICES, RESOURCE_LOCKED, Queue, Refused
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.supervisor import Supervisor
from pyamqprpc._amqp.tasks import Promise
from pyamqprpc._base import logs
from pyamqprpc._base.clock import monotonic
from pyamqprpc._base.metrics import Metrics
from pyamqprpc._config.settings import Settings
from pyamqprpc._errors import ConfigError
from pyamqprpc._push import events

from .bindings import TypeBindings
from .monitor import QueueMonitor
from .syncer import Syncer

_log = logs.WATCH

_NOTICES = NOTICES.encode()

# We ask this often whether the broker has deleted the previous queue.
DELETION_POLL = 0.25


class EventQueue:
    """Receives the events of every watch on a bus, and exists while there is one.

    Events are merged as they arrive, so none waits in this process. When the queue is lost, or we
    are too far behind it, a new one takes its place and every watch resyncs.

    Only the I/O thread uses it, though any thread may ask ``stale_at``.
    """

    def __init__(
        self, io: IOThread, settings: Settings, metrics: Metrics, holds_requests: Callable[[], bool]
    ) -> None:
        self.io = io
        self.bindings_by_type: dict[str, TypeBindings] = {}
        self._settings = settings
        self._metrics = metrics
        self._holds_requests = holds_requests
        # The name of the present queue, which is resolved once the queue is being consumed.
        self._name: Promise[str] = Promise()
        # The monitor of the present queue, while there is one.
        self._monitor: QueueMonitor | None = None
        self._supervisor = Supervisor(io, "the event queue", self._maintain, self._on_refusal)
        # A half-open connection keeps its queue's name locked, so each queue gets a new number.
        self._prefix = f"events_{uuid.uuid4().hex}"
        self._numbers = itertools.count(1)
        # The name of the queue that was lost last, and until when to wait for its deletion.
        self._previous: tuple[str, float] | None = None
        # The body of the last event, if that was an update. On some brokers an event comes once
        # for each of its keys that we have bound, and this lets us skip the further copies.
        self._last_update: bytes | None = None
        # The types that we have stopped watching. Their last events may still arrive.
        self._closed_types: deque[str] = deque(maxlen=100)

    def add(self, syncer: Syncer) -> None:
        type = syncer.route.type
        if type not in self.bindings_by_type:
            self.bindings_by_type[type] = TypeBindings(
                self.io,
                self._metrics,
                syncer.route,
                queue_name=lambda: self._name,
                on_unused=lambda: self._forget(type),
            )
        self.bindings_by_type[type].add(syncer, self.stale_at)
        self._supervisor.start()

    def remove(self, syncer: Syncer) -> None:
        self.bindings_by_type[syncer.route.type].remove(syncer)
        if not any(bindings.syncers for bindings in self.bindings_by_type.values()):
            # Stopping deletes the queue, and all its bindings with it.
            self._supervisor.stop()
            for type in list(self.bindings_by_type):
                self._forget(type)

    def stale_at(self) -> float:
        """From when events count as held back in the queue."""
        monitor = self._monitor
        return monitor.stale_at() if monitor else math.inf

    def _forget(self, type: str) -> None:
        """Drop the bindings of a type, unless it has been watched again."""
        bindings = self.bindings_by_type.get(type)
        if bindings and not bindings.syncers:
            self.bindings_by_type.pop(type).stop()
            self._closed_types.append(type)

    async def _maintain(self, connection: Connection) -> None:
        if self._previous:
            await _wait_until_deleted(connection, *self._previous)
            self._previous = None
        name = f"{self._prefix}_{next(self._numbers)}"
        cause = "queue_lost"
        with connection.channel() as channel:
            monitor = QueueMonitor(
                self.io, self._settings, channel, name, self._on_delivery, self._on_progress
            )
            await monitor.start()
            try:
                self._monitor = monitor
                self._supervisor.up()
                self._name.resolve(name)
                await monitor.run(self._holds_requests)
                cause = "backlog"
                _log.warning("events come faster than we receive them, so watches will resync")
            finally:
                self._on_lost(name, cause)

    def _on_lost(self, name: str, cause: str) -> None:
        count = sum(bindings.count() for bindings in self.bindings_by_type.values())
        seconds_to_bind = count / self._settings.timings.racing_binds
        self._previous = (name, monotonic() + seconds_to_bind)
        self._name = Promise()
        for bindings in self.bindings_by_type.values():
            bindings.queue_lost(cause)
        self._monitor = None

    def _on_refusal(self, error: ConfigError) -> None:
        for bindings in self.bindings_by_type.values():
            bindings.on_refusal(error)

    def _on_progress(self) -> None:
        for bindings in self.bindings_by_type.values():
            for syncer in bindings.syncers:
                syncer.wake_waiters()

    def _on_delivery(self, delivery: Delivery) -> None:
        if delivery.exchange == _NOTICES:
            self._on_notice(delivery.key.decode(errors="replace"), delivery.body)
            return
        if delivery.body in (self._last_update, events.DOWNLEVEL_PROBE):
            return
        try:
            event = events.decode(delivery.body)
        except ValueError as error:
            self._drop_malformed(str(error))
            return
        self._last_update = delivery.body if event.value else None
        bindings = self.bindings_by_type.get(event.type)
        if bindings:
            bindings.on_event(event)
        elif event.type not in self._closed_types:
            self._drop_malformed(f"we do not watch its type, {event.type!r}")

    def _on_notice(self, key: str, body: bytes) -> None:
        for bindings in self.bindings_by_type.values():
            bindings.on_notice(key, body)

    def _drop_malformed(self, reason: str) -> None:
        self._metrics.discarded["malformed"].inc()
        _log.warning("dropped a malformed event: %.200s", reason)


async def _wait_until_deleted(connection: Connection, name: str, until: float) -> None:
    """Binds are many times slower while the broker deletes a queue with many bindings.

    So wait for that, but no longer than racing it would take: after a half-open cut, the broker
    keeps the queue until it misses our heartbeats.
    """
    while monotonic() + DELETION_POLL < until:
        with connection.channel() as channel:
            channel.declare_queue(Queue(name), passive=True)
            try:
                await channel.wait(DELETION_POLL)
            except Refused as refusal:
                # A queue that is locked still exists. Any other refusal says that it is gone.
                if refusal.code != RESOURCE_LOCKED:
                    return
        await connection.timers.sleep(DELETION_POLL)
