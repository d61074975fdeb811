"""A publisher's events, from ``update`` until the broker has confirmed them."""

import logging
import threading
from collections import OrderedDict

from .._amqp.connection import Connection
from .._amqp.lane import Lane
from .._amqp.link import Link
from .._amqp.message import INTERRUPTED, Fate, Message
from .._amqp.tasks import Alarm
from . import exchange
from .audience import Audience
from .events import Route
from .will import RESYNC, Will

_log = logging.getLogger(__name__)

MAX_BYTES = 32 * 2**20
NOTICE_RETRY = 5.0
EVENT_BYTES = 400  # what a waiting event costs besides its body


class Outbox:
    """Sends each event until it is confirmed, or else a notice to resync in its place.

    Events are numbered, so a flush waits only for those before it. Only the I/O thread uses it.
    """

    def __init__(self, link: Link, route: Route) -> None:
        self.link = link
        self._route = route
        self._lane = Lane(link, route.exchange.name, self._prepare)
        self._audience = Audience(link, route, self._lane)
        self.will = Will(link, route, self._lane, self._wake_flushers)
        self._count = 0
        self._events: OrderedDict[_Event, None] = OrderedDict()  # unconfirmed, oldest first
        self._bytes = 0
        self._owed: int | None = None  # the first event given up since the last notice was sent
        self._noticing: int | None = None  # the same for the notice that is on its way
        self._flushers: dict[threading.Event, tuple[int, bool]] = {}
        self._retry = Alarm(link.clock, self._send_notice)
        self._published = link.metrics.published

    def add(self, key: bytes, body: bytes) -> None:
        if self._bytes > MAX_BYTES:
            self._overflow()
        self._count += 1
        event = _Event(self, self._count, key, body)
        self._events[event] = None
        self._bytes += len(body) + EVENT_BYTES
        self._lane.put(event)
        self.will.renew_soon()

    def flush(self, done: threading.Event, armed: bool = True) -> None:
        """Waiting for the will to be ``armed`` makes sure that a crash afterwards is noticed."""
        self._flushers[done] = (self._count, armed)
        self._wake_flushers()

    def abandon_flush(self, done: threading.Event) -> None:
        self._flushers.pop(done, None)

    def close(self, clean: bool, done: threading.Event) -> None:
        if self._events:
            _log.warning(
                "%s: closed with %d events unconfirmed", self._route.type, len(self._events)
            )
            self._published["event", "unknown"].inc(len(self._events))
        self._events.clear()
        self._lane.close()
        self._audience.close()
        self._retry.cancel()
        if self.link.connection and not self.link.blocked:
            self.link.finish(lambda connection: self.will.dispose(connection, clean), done)
        else:
            self.will.keeper.stop()
            done.set()

    async def _prepare(self, connection: Connection) -> None:
        if await exchange.for_publishing(self.link, connection, self._route):
            await self.will.bind()

    def _overflow(self) -> None:
        unsent = [event for event in self._events if self._lane.withdraw(event)]
        if unsent and self._noticing is None:
            _log.warning("%s: the outbox is full, so watchers will resync", self._route.type)
        for event in unsent:
            self._give_up(event, "not_sent")

    def _settled(self, event: "_Event", fate: Fate, reason: str) -> None:
        if fate is Fate.CONFIRMED:
            self._remove(event, "confirmed")
            if self._flushers:
                self._wake_flushers()
        elif fate in INTERRUPTED:
            self._lane.put(event)
        else:
            if self._noticing is None:
                _log.warning(
                    "%s: the broker refused an event (%s), so watchers will resync",
                    self._route.type,
                    reason or "a watcher's queue is full or has failed",
                )
            self._give_up(event, "refused")

    def _remove(self, event: "_Event", outcome: str) -> None:
        del self._events[event]
        self._bytes -= len(event.body) + EVENT_BYTES
        self._published["event", outcome].inc()

    def _give_up(self, event: "_Event", outcome: str) -> None:
        self._remove(event, outcome)
        self._owed = min(event.number, self._owed or event.number)
        self._retry.set(0)

    def _send_notice(self) -> None:
        if self._owed and self._noticing is None:
            self._noticing, self._owed = self._owed, None
            notice = self.link.notify(self._route.resync_key, RESYNC)
            notice.waiters.append(lambda: self._on_noticed(notice.value[0]))

    def _on_noticed(self, fate: Fate) -> None:
        assert self._noticing
        refused = fate in (Fate.FORBIDDEN, Fate.NACKED)
        if refused:
            self._owed = min(self._noticing, self._owed or self._noticing)
        self._noticing = None
        self._retry.set_in(NOTICE_RETRY if refused else 0)
        self._wake_flushers()

    def _wake_flushers(self) -> None:
        arming = self.link.connection is not None and not self.will.armed
        first = next(iter(self._events), None)
        waiting = (first.number if first else None, self._owed, self._noticing)
        oldest = min(filter(None, waiting), default=self._count + 1)
        for done, (last, armed) in list(self._flushers.items()):
            if last < oldest and not (armed and arming):
                del self._flushers[done]
                done.set()


class _Event(Message):
    __slots__ = ("number", "outbox")

    def __init__(self, outbox: Outbox, number: int, key: bytes, body: bytes) -> None:
        super().__init__(key, body)
        self.outbox = outbox
        self.number = number

    def writing(self, now: float) -> bool:
        self.headers = self.outbox._audience.headers(now)
        return True

    def settled(self, fate: Fate, reason: str) -> None:
        self.outbox._settled(self, fate, reason)
