"""pyamqprpc's publisher and watch, with their defaults."""

import itertools
import time

import pyamqprpc

from ..meter import check
from .base import Copy, Table

TYPE = "groups"
BURST = 500


class Source(Table):
    def __init__(self, url, count, routing="direct", everything=False):
        super().__init__(count)
        self._bus = pyamqprpc.connect(url, routing=routing)
        self._publisher = self._bus.publisher(TYPE, fetch=self._fetch, list_ids=self.list_ids)

    def labels(self, id):
        return None

    def list_ids(self):
        return list(self._rows)

    def _resource(self, row):
        return pyamqprpc.Resource(row["id"], row["revision"], row, self.labels(row["id"]))

    def _fetch(self, ids):
        return [self._resource(row) for row in self.query(ids)]

    def announce(self, row):
        self._publisher.update(self._resource(row))

    def flood(self, ids, seconds):
        """Change `ids` in turn, as fast as the broker confirms. Return the count and the rows."""
        turns = itertools.cycle(ids)
        deadline = time.monotonic() + seconds
        sent = 0
        while time.monotonic() < deadline:
            for id in itertools.islice(turns, BURST):
                self.announce(self.commit(id))
            # `update` never waits: unchecked, the backlog would give way to a notice to resync.
            check(self._publisher.flush(), "the broker did not confirm a burst")
            sent += BURST
        return sent, self.rows(ids)


class Agent(Copy):
    def __init__(self, url, ids, routing="direct", everything=False):
        super().__init__(ids)
        self._bus = pyamqprpc.connect(url, routing=routing)
        self.watch = self._bus.watch(TYPE, on_change=lambda change: self.learn(change.new.data))
        self.watch.subscribe(*ids)
        if everything:
            check(self._bus.watch(TYPE, everything=True).wait_synced(), "no first listing")


class IdleBuses:
    """Buses with a heartbeat of a second, which do nothing but hold a watch, or not even that."""

    def __init__(self, url, count):
        self._buses = [pyamqprpc.connect(url, heartbeat=1) for _ in range(count)]
        self._watches = []

    def watch(self, wanted):
        while self._watches:
            self._watches.pop().close()
        self._watches = [bus.watch(TYPE) for bus in self._buses if wanted]
