"""The bindings from one type's exchange to the bus's event queue."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable

from pyamqprpc._amqp.channel import Channel
from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.entities import NOTICES
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.supervisor import Supervisor
from pyamqprpc._amqp.tasks import Promise
from pyamqprpc._base.metrics import Metrics
from pyamqprpc._errors import ConfigError
from pyamqprpc._push import events, exchange
from pyamqprpc._push.events import Route
from pyamqprpc._push.labels import ANY_LABEL, EVERYTHING, Selector, Target

from .schedule import CHUNK
from .syncer import Syncer


class TypeBindings:
    """The bindings of one type, shared by its watches. Only the I/O thread uses it.

    All binds and unbinds go through one channel, so they take effect in the order made. Once the
    last watch has gone and its bindings are undone, it calls ``on_unused``.
    """

    def __init__(
        self,
        io: IOThread,
        metrics: Metrics,
        route: Route,
        queue_name: Callable[[], Promise[str]],
        on_unused: Callable[[], None],
    ) -> None:
        # Each watch of the type has one syncer.
        self.syncers: list[Syncer] = []
        self._io = io
        self._route = route
        self._queue_name = queue_name
        self._on_unused = on_unused
        # The targets that a watch has dropped. They are unbound unless another watch needs them.
        self._dropped: OrderedDict[Target, None] = OrderedDict()
        # The channel for binds, while the watches are up.
        self._channel: Channel | None = None
        # This is resolved once the broker has closed the latest channel.
        self._last_closed: Promise[None] | None = None
        # Why the watches will resync if they next come up on the same connection.
        self._resync_cause = ""
        # The number of the connection on which the watches were last up.
        self._generation = 0
        self._lag = metrics.event_lag.labels(route.type)
        self._supervisor = Supervisor(
            io, f"watching {route.type!r}", self._maintain, self.on_refusal
        )

    def add(self, syncer: Syncer, stale_at: Callable[[], float]) -> None:
        self.syncers.append(syncer)
        syncer.start(self._wake, self._drop, stale_at)
        if self._channel:
            syncer.on_up(None)
        self._supervisor.start()
        self._wake()

    def remove(self, syncer: Syncer) -> None:
        self.syncers.remove(syncer)
        self._drop(syncer.stop())
        if self._supervisor.error:
            self._io.soon(self._on_unused)

    def stop(self) -> None:
        self._supervisor.stop()

    def count(self) -> int:
        """About how many bindings there are."""
        return len(self._dropped) + sum(len(syncer.bindings()) for syncer in self.syncers)

    def queue_lost(self, cause: str) -> None:
        self._resync_cause = cause
        self._dropped.clear()
        self._supervisor.restart()

    def on_event(self, event: events.Event) -> None:
        if event.time:
            self._lag.observe(max(0, time.time() - event.time))
        for syncer in self.syncers:
            syncer.on_event(event)

    def on_notice(self, key: str, body: bytes) -> None:
        if key == self._route.resync_key:
            for syncer in self.syncers:
                syncer.on_resync_notice(events.is_orderly(body))
        elif key == self._route.rebind_key:
            self._supervisor.restart()

    def on_refusal(self, error: ConfigError) -> None:
        for syncer in self.syncers:
            syncer.on_refusal(error)
        self._io.soon(self._on_unused)

    def _drop(self, targets: list[Target]) -> None:
        self._dropped.update(dict.fromkeys(targets))
        self._wake()

    def _wake(self) -> None:
        if self._channel:
            self._channel.wake()

    async def _maintain(self, connection: Connection) -> None:
        route = self._route
        # Wait for the last channel to close, or one of its unbinds could undo a new bind.
        if self._last_closed:
            await self._last_closed
        queue = await self._queue_name()
        await exchange.declare_for_watching(self._io, connection, route)
        with connection.channel() as channel:
            self._last_closed = channel.closed
            # Check now that we may bind to the exchange, so that `watch` can say if not.
            channel.bind(queue, route.exchange.name, queue)
            channel.unbind(queue, route.exchange.name, queue)
            await channel.bind(queue, NOTICES, route.resync_key, route.rebind_key)
            try:
                self._on_up(channel)
                while self.syncers or self._dropped:
                    has_bound = await self._bind_some(channel, queue)
                    has_unbound = await self._unbind_some(channel, queue)
                    if not has_bound and not has_unbound:
                        await channel.wait()
            finally:
                self._on_down()
            # Under topic routing all types share the rebind key, so it stays bound.
            if route.routing == "direct":
                channel.unbind(queue, NOTICES, route.rebind_key)
            await channel.unbind(queue, NOTICES, route.resync_key)
        # If a watch has come meanwhile, this does nothing and the supervisor runs us again.
        self._io.soon(self._on_unused)

    def _on_up(self, channel: Channel) -> None:
        is_same_connection = self._generation == self._io.generation
        cause = self._resync_cause if is_same_connection else "reconnect"
        self._channel = channel
        self._generation = self._io.generation
        # Unless `queue_lost` names another cause, only the exchange can bring us down again.
        self._resync_cause = "exchange_lost"
        self._supervisor.up()
        for syncer in self.syncers:
            syncer.on_up(cause)

    def _on_down(self) -> None:
        self._channel = None
        for syncer in self.syncers:
            syncer.on_down()

    async def _bind_some(self, channel: Channel, queue: str) -> bool:
        """Bind one batch for each watch. Returns whether there was anything to bind."""
        has_bound = False
        for syncer in list(self.syncers):
            targets = syncer.take_unbound()
            if not targets:
                continue
            # The follower of a label must also hear of changes whose labels are not given.
            if any(map(_is_label, targets)):
                targets.append(ANY_LABEL)
            keys = self._route.binding_keys(targets)
            if keys:
                await channel.bind(queue, self._route.exchange.name, *keys)
            syncer.on_bound()
            has_bound = True
        return has_bound

    async def _unbind_some(self, channel: Channel, queue: str) -> bool:
        """Unbind one batch of the dropped targets. Returns whether there were any."""
        if not self._dropped:
            return False
        unused = []
        for target in list(itertools.islice(self._dropped, CHUNK)):
            del self._dropped[target]
            if not any(syncer.needs_binding(target) for syncer in self.syncers):
                unused.append(target)
        last_answer = None
        for key in self._route.binding_keys(unused):
            last_answer = channel.unbind(queue, self._route.exchange.name, key)
        if last_answer:
            await last_answer
        return True


def _is_label(target: Target) -> bool:
    return isinstance(target, Selector) and target != EVERYTHING
