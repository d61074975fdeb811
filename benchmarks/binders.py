"""Two ways to bind many ids: a watch, and bare AMQP. Each class runs in a worker process."""

import logging
import time

import pyamqprpc

from .fleet.base import make_ids
from .fleet.pushed import TYPE
from .meter import check, wait_for
from .peers.tutorial import open_channel

EXCHANGE = f"pyamqprpc.{TYPE}"


class Bare:
    def __init__(self, url, count):
        self._channel = open_channel(f"{url}?heartbeat=0")
        self._ids = make_ids(count)

    def clear(self):
        """Drop every binding of the exchange, which no watch can notice."""
        self._channel.exchange_delete(EXCHANGE)
        self._channel.exchange_declare(EXCHANGE, "direct", durable=True)

    def bind(self):
        """Bind at the broker's top speed: send all, and wait only for the last."""
        queue = self._channel.queue_declare("", exclusive=True).method.queue
        start = time.monotonic()
        for number, id in enumerate(self._ids[:-1]):
            self._channel._impl.queue_bind(queue, EXCHANGE, id)  # With no callback it is nowait.
            if number % 100 == 0:
                self._channel.connection.process_data_events()
        self._channel.queue_bind(queue, EXCHANGE, self._ids[-1])
        return time.monotonic() - start


class Watcher:
    def __init__(self, url, count):
        self._bus = pyamqprpc.connect(url)
        self._watch = self._bus.watch(TYPE)
        self._ids = make_ids(count)

    def subscribe(self):
        start = time.monotonic()
        self._watch.subscribe(*self._ids)
        check(self._watch.wait_synced(240), "the watch did not sync")
        return time.monotonic() - start

    def resync(self, rows):
        start = time.monotonic()
        self._watch.resync()
        return self._synced_at(rows) - start

    def expect_cut(self, rows):
        logging.disable(logging.WARNING)
        self._rows = rows

    def recover(self):
        """Return the time at which the watch is synced again after a cut."""
        wait_for(lambda: not self._watch.synced, "the cut", pause=0.001)
        return self._synced_at(self._rows)

    def _synced_at(self, rows):
        check(self._watch.wait_synced(240), "the watch did not resync")
        at = time.monotonic()
        held = {id: resource.data for id, resource in self._watch.snapshot().items()}
        check(held == {row["id"]: row for row in rows}, "the cache differs from the source")
        return at
