"""Sparing the broker an event's second key while nobody watches the whole type."""

import math

from pyamqprpc._amqp.confirms import ConfirmedPublisher
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.message import Headers, Message, PublishOutcome
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._clock import monotonic
from pyamqprpc._push.events import PROBE, Route
from pyamqprpc._push.labels import EVERYTHING

BUSY = 8  # a probe is sent only after this many events


class WholeTypeProbe:
    """For a message with two keys, RabbitMQ 3.10 searches every binding of the exchange.

    So a busy publisher sends probes to the second key. One that comes back shows that nobody had
    bound it, and events go without that key for ``probe_lease``. Whoever binds the key waits
    as long before it fetches, and so misses nothing.

    Only the I/O thread uses it.
    """

    def __init__(self, io: IOThread, route: Route, events: ConfirmedPublisher) -> None:
        self._both_keys = route.headers
        self._timings = io.timings
        self._events = events
        self._key = route.key(EVERYTHING).encode()
        # Probes have their own channel, so that they do not wait behind slow events.
        self._publisher = ConfirmedPublisher(io, route.exchange.name)
        self._written = 0  # events since the last probe
        self._nobody_until = -math.inf
        self._next_at = 0.0  # of the next probe; infinite while one is on its way
        self._probing = Timer(io.clock, self._send_probe)

    def headers(self, now: float) -> Headers:
        """Count an event that is being written, and return the headers that it needs."""
        self._written += 1
        if self._written == BUSY and self._both_keys:
            self._probing.set(self._next_at)
        return () if now < self._nobody_until else self._both_keys

    def close(self) -> None:
        self._probing.cancel()
        self._publisher.close()

    def _send_probe(self) -> None:
        if max(self._written, self._events.backlog) >= BUSY:
            sent_at = monotonic()
            self._written, self._next_at = 0, math.inf
            probe = Message(self._key, PROBE, mandatory=True)
            probe.on_outcome = lambda outcome, _: self._on_outcome(outcome, sent_at)
            self._publisher.put(probe)

    def _on_outcome(self, outcome: PublishOutcome, sent_at: float) -> None:
        if outcome is PublishOutcome.RETURNED:
            self._nobody_until = sent_at + self._timings.probe_lease
        self._next_at = sent_at + (
            self._timings.probe_rest
            if outcome is PublishOutcome.CONFIRMED
            else self._timings.probe_lease / 2
        )
        self._probing.set(self._next_at)
