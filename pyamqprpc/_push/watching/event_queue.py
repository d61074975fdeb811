"""The bus's one event queue."""

import uuid

from pyamqprpc import _logs
from pyamqprpc._amqp.channel import Delivery
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import NOTICES, Queue
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.supervisor import Supervisor
from pyamqprpc._amqp.tasks import Promise
from pyamqprpc._errors import ConfigError
from pyamqprpc._push import events

from .bindings import TypeBindings
from .syncer import Syncer

_log = _logs.get(__name__)


class EventQueue:
    """Receives the events of every watch on a bus. Only the I/O thread uses it.

    Events are merged as they arrive, so none waits in this process, and none needs an ack: when
    the queue or its connection is lost, every watch resyncs.
    """

    def __init__(self, io: IOThread) -> None:
        self.io = io
        self.queue: Promise[str] = Promise()  # its name, once it is being consumed
        self.bindings_by_type: dict[str, TypeBindings] = {}
        self._supervisor = Supervisor(io, "the event queue", self._maintain, self._on_refusal)
        self._id = uuid.uuid4().hex
        self._last_update: bytes | None = None  # it comes once for each key that we have bound

    def add(self, syncer: Syncer) -> None:
        route = syncer.route
        if route.type not in self.bindings_by_type:
            self.bindings_by_type[route.type] = TypeBindings(self.io, route, lambda: self.queue)
        self.bindings_by_type[route.type].add(syncer)
        self._supervisor.start()

    def remove(self, syncer: Syncer) -> None:
        self.bindings_by_type[syncer.route.type].remove(syncer)

    async def _maintain(self, connection: Connection) -> None:
        # A half-open connection keeps its queue's name locked, so each gets a new one.
        name = f"events_{self._id}_{self.io.generation}"
        with connection.channel() as channel:
            try:
                channel.declare_queue(Queue(name, exclusive=True, auto_delete=True))
                await channel.consume(name, self._on_delivery, auto_ack=True)[1]
                self._supervisor.up()
                self.queue.resolve(name)
                await channel.wait()
            finally:
                if self.queue.done:
                    self.queue = Promise()
                    for bindings in self.bindings_by_type.values():
                        bindings.queue_lost()

    def _on_refusal(self, error: ConfigError) -> None:
        for bindings in self.bindings_by_type.values():
            bindings.on_refusal(error)

    def _on_delivery(self, delivery: Delivery) -> None:
        if delivery.exchange == NOTICES.encode():
            for bindings in self.bindings_by_type.values():
                bindings.on_notice(delivery.key.decode(errors="replace"))
            return
        if delivery.body in (self._last_update, events.PROBE):
            return
        try:
            event = events.decode(delivery.body)
            bindings = self.bindings_by_type[event.type]
        except (ValueError, KeyError) as error:
            self.io.metrics.discarded["malformed"].inc()
            _log.warning("dropped a malformed event: %.200r", error)
        else:
            self._last_update = delivery.body if event.value else None
            bindings.on_event(event)
