"""The processes of the watch soak. Each obeys lines on its input, and answers each with one."""

import json
import os
import random
import select
import signal
import sqlite3
import sys
import threading
import time
from contextlib import closing

import pyamqprpc
from pyamqprpc import Resource

from .faults import HEARTBEAT

IDS = [f"id.{n}" for n in range(1000)]
STEADY, PASSING = IDS[:900], IDS[900:]  # agents keep the first, and take up and drop the others
ROUTINGS = ("direct", "topic")  # each on an exchange of that name
COMMITS_PER_SECOND = 20  # by each publisher


class Database:
    """A deleted row keeps its revision, with no data. Any thread may use it."""

    def __init__(self, path):
        self._path = path

    def query(self, sql, *args):
        with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as db:
            db.execute("PRAGMA synchronous = OFF")
            return db.execute(sql, args).fetchall()

    def create(self):
        self.query("CREATE TABLE rows (id PRIMARY KEY, revision, data)")
        self.query("INSERT INTO rows SELECT value, 1, 0 FROM json_each(?)", json.dumps(IDS))

    def commit(self, id, data):
        sql = "UPDATE rows SET revision = revision + 1, data = ? WHERE id = ? RETURNING *"
        return Resource(*self.query(sql, data, id)[0])

    def fetch(self, ids):
        sql = "SELECT * FROM rows WHERE data NOT NULL AND id IN (SELECT value FROM json_each(?))"
        return [Resource(*row) for row in self.query(sql, json.dumps(ids))]

    def list_ids(self):
        return [id for (id,) in self.query("SELECT id FROM rows WHERE data NOT NULL")]


def connect(routing):
    return pyamqprpc.connect(
        exchange=routing, routing=routing, heartbeat=HEARTBEAT, connect_timeout=600
    )


def orders(pause):
    """Yields each line of input, or None after a pause. No line comes before the last's answer."""
    while True:
        if not select.select([sys.stdin], [], [], pause)[0]:
            yield None
        elif line := sys.stdin.readline():
            yield line.strip()
        else:
            return


def publisher(database, seed):
    chance, buses, publishers = random.Random(seed), [], []

    def start():
        for routing in ROUTINGS:
            buses.append(bus := connect(routing))
            publishers.append(
                bus.publisher("rows", fetch=database.fetch, list_ids=database.list_ids)
            )

    def write():
        # Some ids are hot, so that the events of the two publishers cross.
        id = chance.choice(IDS[:5] if chance.random() < 0.2 else IDS)
        kind = chance.choice(["update"] * 4 + ["changed", "delete"])
        row = database.commit(id, None if kind == "delete" else chance.random())
        time.sleep(chance.uniform(0, 0.01))
        for each in publishers:
            getattr(each, kind)(row if kind == "update" else id)

    def wills_in_force():
        """A flush with something to send succeeds only on a live connection that holds a will."""
        for each in publishers:
            each.changed(IDS[0])
        return all(each.flush(0.5) for each in publishers)

    starting, writing = threading.Thread(target=start, daemon=True), True
    starting.start()
    for order in orders(1 / COMMITS_PER_SECOND):
        if order is None:
            if writing and not starting.is_alive():
                write()
        elif order in ("write", "rest"):
            writing = order == "write"
            print("starting" if starting.is_alive() else "ready")
        elif starting.is_alive() or not wills_in_force():
            print("spared")
        elif order == "die":
            database.commit(chance.choice(STEADY), chance.random())
            print("dying")
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            for bus in buses:
                bus.close()
            print("closed")
            return


class Agent:
    def __init__(self, number, chance):
        self.name = f"agent {number}"
        self.everything = number % 10 == 0 or number % 20 == 5
        self.steady = IDS if self.everything else chance.sample(STEADY, 100)
        self.passing = set()
        self.replayed = {}
        self.disorder = []
        self._revisions = {}
        self._chance = chance
        self.watch = connect(ROUTINGS[number % 2]).watch(
            "rows", on_change=self._on_change, everything=self.everything, audit=None
        )
        self.watch.subscribe(*self.steady)

    def _on_change(self, change):
        id, new = change.id, change.new
        if id in self.steady:
            went_back = new and new.revision <= self._revisions.get(id, 0)
            if went_back or change.old != self.replayed.get(id):
                self.disorder.append(f"{self.name} heard {change} after {self.replayed.get(id)}")
            self.replayed[id] = new
            if new:
                self._revisions[id] = new.revision

    def churn(self):
        id = self._chance.choice(PASSING)
        (self.watch.unsubscribe if id in self.passing else self.watch.subscribe)(id)
        self.passing ^= {id}

    def differences(self, source):
        if not self.watch.synced:
            syncer, link = self.watch._syncer, self.watch._io
            state = {
                "connected": link.connection is not None,
                "blocked": link.blocked,
                "bound": not syncer.down_since,
                "fetching": self.watch._cache.schedule.query is not None,
                "trouble": syncer.last_failure,
            }
            yield f"{self.name} is not synced: {state}"
            return
        cached = self.watch.snapshot()
        for what, copy, ids in [
            ("cache", cached, {*self.steady, *self.passing, *cached}),
            ("replayed changes", self.replayed, self.steady),
        ]:
            for id in ids:
                if copy.get(id) != source.get(id):
                    yield f"{self.name}, {what}: {copy.get(id)} instead of {source.get(id)}"


def agents(database, seed, first, count):
    chance = random.Random(seed + first)
    crowd = [Agent(number, chance) for number in range(first, first + count)]
    print("ready")
    for order in orders(0.3):
        if order is None:
            chance.choice(crowd).churn()
        else:
            source = {row.id: row for row in database.fetch(IDS)}
            wrong = [next(agent.differences(source), None) for agent in crowd]
            disorder = [each for agent in crowd for each in agent.disorder[:1]]
            print(json.dumps([*filter(None, wrong), *disorder]))


if __name__ == "__main__":
    role, path, *numbers = sys.argv[1:]
    {"publisher": publisher, "agents": agents}[role](Database(path), *map(int, numbers))
