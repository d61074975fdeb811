"""A table whose rows have a host and a network, and agents that each follow one host."""

import itertools
import time
import tracemalloc

import pyamqprpc

from ..meter import check, wait_for
from . import pushed
from .base import make_ids

NETWORKS = 500


class Source(pushed.Source):
    def __init__(self, url, count, hosts, routing="direct"):
        self._hosts = hosts
        self._host_of = {id: n % hosts for n, id in enumerate(make_ids(count))}
        networks = itertools.cycle(make_ids(NETWORKS))
        self._network_of = {id: next(networks) for id in self._host_of}
        super().__init__(url, count, routing)

    def labels(self, id):
        return {"host": f"compute-{self._host_of[id]}", "network": self._network_of[id]}

    def list_ids(self, host=None):
        number = host and int(host.removeprefix("compute-"))
        return [id for id, at in self._host_of.items() if number in (None, at)]

    def move(self, ids, rate):
        """Like `change`, but each row moves to the next host."""
        start = time.monotonic()
        for number, id in enumerate(ids):
            time.sleep(max(0, start + number / rate - time.monotonic()))
            self._host_of[id] = (self._host_of[id] + 1) % self._hosts
            self.announce(self.commit(id))

    def flood_revisions(self, ids, seconds):
        """Like `flood`, but return only the revisions that its last burst left."""
        sent, rows = self.flood(ids, seconds)
        last_burst = [rows[number % len(rows)] for number in range(sent - pushed.BURST, sent)]
        return sent, {row["id"]: row["revision"] for row in last_burst}

    def revisions(self):
        """Return the revision of each row, by host."""
        hosts = [{} for _ in range(self._hosts)]
        for row in self.rows():
            hosts[self._host_of[row["id"]]][row["id"]] = row["revision"]
        return hosts


class Agents:
    """A process with an agent, on its own connection, for each of these hosts."""

    def __init__(self, url, hosts, routing="direct"):
        self._lags = []
        self._held = {host: {} for host in hosts}
        for host, held in self._held.items():
            watch = pyamqprpc.connect(url, routing=routing).watch(
                pushed.TYPE, on_change=lambda change, held=held: self._learn(held, change)
            )
            watch.subscribe(host=f"compute-{host}")
            check(watch.wait_handled(240), "the watch did not sync")

    def _learn(self, held, change):
        if change.new:
            self._lags.append(time.monotonic() - change.new.data["at"])
            held[change.id] = change.new.revision
        else:
            del held[change.id]

    def converge(self, revisions):
        """Wait until each agent holds these revisions of its host's rows, and no other row."""
        wanted = {host: revisions[host] for host in self._held}
        wait_for(lambda: self._held == wanted, "the agents to equal the source", pause=0.01)

    def reach(self, revisions):
        """Wait until the one agent has handled these revisions, and so all that came before."""
        (held,) = self._held.values()
        wait_for(lambda: revisions.items() <= held.items(), "the last events", pause=0.002)

    def take_lags(self):
        lags = self._lags
        self._lags = []
        return lags


class WholeCache:
    """A watch of everything, which reads its own rows. Each host has `size` of them."""

    def __init__(self, url, count, size):
        self._bus = pyamqprpc.connect(url)
        self._numbers = {id: n for n, id in enumerate(make_ids(count))}
        self._size = size

    def _watch(self, labelled):
        def fetch(ids):
            for id in ids:
                host = f"compute-{self._numbers[id] // self._size}" if labelled else None
                yield pyamqprpc.Resource(id, 1, {"id": id, "rules": "0" * 140}, {"host": host})

        options = {"fetch": fetch, "list_ids": self._numbers.keys, "everything": True}
        watch = self._bus.watch("whole", **options)
        check(watch.wait_synced(240), "the watch did not sync")
        wait_for(lambda: watch._cache.schedule.due(0) == float("inf"), "the second listing")
        wait_for(lambda: not any(watch._cache.schedule._queues), "the second fetch")
        return watch

    def bytes_per_id(self, labelled):
        tracemalloc.start()
        with self._watch(labelled):
            used = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
        return used / len(self._numbers)

    def snapshot_seconds(self, times):
        seconds = []
        with self._watch(True) as watch:
            for host in range(times):
                start = time.perf_counter()
                found = watch.snapshot(host=f"compute-{host}")
                seconds.append(time.perf_counter() - start)
                check(len(found) == self._size, f"the snapshot has {len(found)} resources")
        return seconds
