"""The bindings from one type's exchange to the bus's event queue."""

import time
from collections import OrderedDict
from collections.abc import Callable

from pyamqprpc._amqp.channel import Channel
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import NOTICES
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.supervisor import Supervisor
from pyamqprpc._amqp.tasks import Promise
from pyamqprpc._errors import ConfigError
from pyamqprpc._push import events, exchange
from pyamqprpc._push.events import Route
from pyamqprpc._push.labels import ANY_LABEL, EVERYTHING, Selector, Target

from .schedule import CHUNK
from .syncer import Syncer


class TypeBindings:
    """The bindings of one type, shared by its watches. Only the I/O thread uses it.

    All binds and unbinds go through one channel, so they take effect in the order made.
    """

    def __init__(self, io: IOThread, route: Route, queue: Callable[[], Promise[str]]) -> None:
        self._queue = queue
        self._io = io
        self._route = route
        self._syncers: list[Syncer] = []
        self._dropped: OrderedDict[Target, None] = (
            OrderedDict()
        )  # unbound unless a watch needs them
        self._channel: Channel | None = None
        self._last_closed: Promise[None] | None = None  # done once the last channel has closed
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

    def drop(self, targets: list[Target]) -> None:
        self._dropped.update(dict.fromkeys(targets))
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
        if self._last_closed:
            await self._last_closed  # an unbind of its own could otherwise undo a new bind
        queue = await self._queue()
        await exchange.declare_for_watching(self._io, connection, route)
        with connection.channel() as channel:
            self._last_closed = channel.closed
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
            if targets := syncer.take_unbound():
                if any(isinstance(each, Selector) and each != EVERYTHING for each in targets):
                    targets.append(ANY_LABEL)
                if keys := route.binding_keys(targets):
                    await channel.bind(queue, route.exchange.name, *keys)
                if EVERYTHING in targets and route.headers:  # events may lack its key for this long
                    await self._io.clock.sleep(self._io.timings.probe_lease)
                syncer.on_bound()
                busy = True
        return busy

    async def _unbind_some(self, channel: Channel, queue: str) -> bool:
        route, count = self._route, min(CHUNK, len(self._dropped))
        targets = [self._dropped.popitem(last=False)[0] for _ in range(count)]
        unused = [t for t in targets if not any(s.needs_binding(t) for s in self._syncers)]
        keys = route.binding_keys(unused)
        answers = [channel.unbind(queue, route.exchange.name, key) for key in keys]
        if answers:
            await answers[-1]
        return bool(targets)
