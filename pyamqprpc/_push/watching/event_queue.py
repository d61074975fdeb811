"""The bus's one event queue, and its bindings."""

import logging
import time
import uuid
from collections import OrderedDict

from pyamqprpc._amqp.channel import Channel, Delivery
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import NOTICES, Queue
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.supervisor import Supervisor
from pyamqprpc._amqp.tasks import Promise
from pyamqprpc._errors import ConfigError
from pyamqprpc._push import events, exchange
from pyamqprpc._push.events import EVERYTHING, Route

from .cache import CHUNK
from .syncer import Syncer

_log = logging.getLogger(__name__)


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

    def add(self, syncer: Syncer) -> None:
        route = syncer.route
        if route.type not in self.bindings_by_type:
            self.bindings_by_type[route.type] = TypeBindings(self, route)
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
        if delivery.body == events.PROBE:
            return
        try:
            event = events.decode(delivery.body)
            bindings = self.bindings_by_type[event.type]
        except (ValueError, KeyError) as error:
            self.io.metrics.discarded["malformed"].inc()
            _log.warning("dropped a malformed event: %.200r", error)
        else:
            bindings.on_event(event)


class TypeBindings:
    """The bindings of one type, shared by its watches. Only the I/O thread uses it.

    All binds and unbinds go through one channel, so they take effect in the order made.
    """

    def __init__(self, event_queue: EventQueue, route: Route) -> None:
        self._event_queue = event_queue
        self._io = event_queue.io
        self._route = route
        self._syncers: list[Syncer] = []
        self._dropped: OrderedDict[str, None] = OrderedDict()  # by some watch; maybe not by all
        self._channel: Channel | None = None
        self._retired: Promise[None] | None = None  # the last channel's requests have all run
        self._cause = ""  # of the loss that the watches are yet to recover from
        self._generation = 0  # of the connection on which it was last up
        self._lag = self._io.metrics.event_lag.labels(route.type)
        self._supervisor = Supervisor(
            self._io, f"watching {route.type!r}", self._maintain, self.on_refusal
        )

    def add(self, syncer: Syncer) -> None:
        self._syncers.append(syncer)
        syncer.start(self.wake, self.drop)
        if self._channel:
            syncer.on_up(None)
        self._supervisor.start()
        self.wake()

    def remove(self, syncer: Syncer) -> None:
        self._syncers.remove(syncer)
        self.drop(syncer.stop())
        if not self._syncers and self._supervisor.error:
            self._supervisor.stop()

    def drop(self, ids: list[str]) -> None:
        self._dropped.update(dict.fromkeys(ids))
        self.wake()

    def wake(self) -> None:
        if self._channel:
            self._channel.wake()

    def queue_lost(self) -> None:
        self._cause = "queue_lost"
        self._dropped.clear()
        self._supervisor.restart()

    def on_event(self, event: events.Event) -> None:
        if event.time:
            self._lag.observe(max(0, time.time() - event.time))
        for syncer in self._syncers:
            syncer.on_event(event)

    def on_notice(self, key: str) -> None:
        if key == self._route.resync_key:
            for syncer in self._syncers:
                syncer.resync("publisher_lost", rebind=False)
        elif key == self._route.rebind_key:
            self._supervisor.restart()

    def on_refusal(self, error: ConfigError) -> None:
        for syncer in self._syncers:
            syncer.on_refusal(error)

    async def _maintain(self, connection: Connection) -> None:
        route = self._route
        if self._retired:
            await self._retired  # or one of its unbinds could undo a bind on the next
        queue = await self._event_queue.queue
        await exchange.for_watching(self._io, connection, route)
        with connection.channel() as channel:
            self._retired = channel.closed
            await channel.bind(queue, NOTICES, route.resync_key, route.rebind_key)
            # Check now that we may bind to it, so that `watch` can say if not.
            channel.bind(queue, route.exchange.name, queue)
            await channel.unbind(queue, route.exchange.name, queue)
            try:
                self._on_up(channel)
                while True:
                    bound = await self._bind_some(channel, queue)
                    if not await self._unbind_some(channel, queue) and not bound:
                        await channel.wait()
            finally:
                self._on_down()

    def _on_up(self, channel: Channel) -> None:
        cause = self._cause if self._generation == self._io.generation else "reconnect"
        self._channel, self._cause = channel, "exchange_lost"
        self._generation = self._io.generation
        self._supervisor.up()
        for syncer in self._syncers:
            syncer.on_up(cause)

    def _on_down(self) -> None:
        self._channel = None
        for syncer in self._syncers:
            syncer.on_down()

    async def _bind_some(self, channel: Channel, queue: str) -> bool:
        route, busy = self._route, False
        for syncer in list(self._syncers):
            if ids := syncer.take_unbound():
                await channel.bind(queue, route.exchange.name, *map(route.key, ids))
                if EVERYTHING in ids and route.headers:  # events may lack its key for this long
                    await self._io.clock.sleep(self._io.timings.probe_lease)
                syncer.on_bound()
                busy = True
        return busy

    async def _unbind_some(self, channel: Channel, queue: str) -> bool:
        route, count = self._route, min(CHUNK, len(self._dropped))
        ids = [self._dropped.popitem(last=False)[0] for _ in range(count)]
        answers = [
            channel.unbind(queue, route.exchange.name, route.key(id))
            for id in ids
            if not any(syncer.follows(id) for syncer in self._syncers)
        ]
        if answers:
            await answers[-1]
        return bool(ids)
