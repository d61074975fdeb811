"""Sparing the broker an event's second key while nobody watches the whole type."""

import math
import time

from .._amqp.lane import Lane
from .._amqp.link import Link
from .._amqp.message import Fate, Headers, Message
from .._amqp.tasks import Alarm
from .events import EVERYTHING, PROBE, Route

BUSY = 8  # events that make a probe worth its cost
LEASE = 0.25  # part of the protocol: publishers and watchers must agree on it
REST = 5.0  # after a probe that somebody received


class Audience:
    """For a message with two keys, RabbitMQ 3.10 searches every binding of the exchange.

    So a busy publisher sends probes to the second key. One that comes back shows that nobody had
    bound it, and for ``LEASE`` from its sending events go without. Whoever binds that key waits
    as long before it fetches, and so misses nothing.

    Only the I/O thread uses it.
    """

    def __init__(self, link: Link, route: Route, events: Lane) -> None:
        self._both_keys = route.headers
        self._events = events
        self._lane = Lane(link, route.exchange.name)  # or probes would wait behind slow events
        self._written = 0  # events since the last probe
        self._nobody_until = -math.inf
        self._next_at = 0.0  # never, while a probe is on its way
        self._probing = Alarm(link.clock, self._probe)

    def headers(self, now: float) -> Headers:
        """For an event that is being written."""
        self._written += 1
        if self._written == BUSY and self._both_keys:
            self._probing.set(self._next_at)
        return () if now < self._nobody_until else self._both_keys

    def close(self) -> None:
        self._probing.cancel()
        self._lane.close()

    def _probe(self) -> None:
        if max(self._written, self._events.backlog) >= BUSY:
            sent_at = time.monotonic()
            self._written, self._next_at = 0, math.inf
            probe = Message(EVERYTHING.encode(), PROBE, mandatory=True)
            probe.on_fate = lambda fate, _: self._on_fate(fate, sent_at)
            self._lane.put(probe)

    def _on_fate(self, fate: Fate, sent_at: float) -> None:
        if fate is Fate.RETURNED:
            self._nobody_until = sent_at + LEASE
        self._next_at = sent_at + (REST if fate is Fate.CONFIRMED else LEASE / 2)
        self._probing.set(self._next_at)
