"""A fleet and its database go from the last release to this one, in the changelog's order."""

import collections
import contextlib
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pyamqprpc._cli import main
from tests.kit import wait_until
from tests.kit.child import ROOT
from tests.kit.postgres import Postgres

from .test_release import released  # noqa: F401

SERVICE = Path(__file__).with_name("service.py")
SERVERS = ["a", "b"]
HOSTS = ["h0", "h1"]

SCHEMA = """
CREATE TABLE ports (id int PRIMARY KEY, host text, mtu int);
CREATE TABLE rules (port int REFERENCES ports ON DELETE CASCADE, number int);
CREATE TABLE runs (job text);
INSERT INTO ports SELECT id, 'h' || id % 2, 1500 FROM generate_series(0, 199) AS id;
"""

WRITES = [
    "UPDATE ports SET mtu = {number} WHERE id = {id}",
    "UPDATE ports SET host = 'h' || {number} % 2 WHERE id = {id}",
    "INSERT INTO rules SELECT id, {number} FROM ports WHERE id = {id}",
    "INSERT INTO ports VALUES ({id}, 'h0', {number}) ON CONFLICT DO NOTHING",
    "DELETE FROM ports WHERE id = {id}",
]


class Fleet:
    """The processes of the service, and what those that have stopped say they sent."""

    def __init__(self, spawn, postgres):
        self.spawn = spawn
        self.postgres = postgres
        self.processes = {}
        self.calls = []
        self.casts = []

    def start(self, name, folder):
        role = "server" if name in SERVERS else "agent"
        arguments = [folder, role, name, self.postgres.url()]
        self.processes[name] = self.spawn(SERVICE, *arguments, env={"PYTHONPATH": str(folder)})
        self.processes[name].expect("ready", timeout=60)

    def stop(self, name):
        process = self.processes.pop(name)
        process.send()
        if name in HOSTS:
            sent = json.loads(process.readline(timeout=90))
            assert sent["faults"] == []
            self.calls += sent["calls"]
            self.casts += sent["casts"]
        assert process.wait(60) == 0

    def runs(self):
        """How often each job has run."""
        return collections.Counter(job for (job,) in self.postgres.execute("SELECT job FROM runs"))

    def is_current(self, host):
        self.processes[host].send("report")
        report = json.loads(self.processes[host].readline())
        rows = self.postgres.execute(f"""
            SELECT id, mtu, ARRAY(SELECT number FROM rules WHERE port = id ORDER BY number)
            FROM ports WHERE host = '{host}'""")
        expected = {str(id): {"mtu": mtu, "open": numbers} for id, mtu, numbers in rows}
        return report == {"synced": True, "cache": expected}


@contextlib.contextmanager
def writing(fleet, chance):
    """Commit changes throughout the block, and then wait until every agent has them all."""

    def write():
        while not done.wait(0.02):
            values = {"id": chance.randrange(200), "number": chance.randrange(9000)}
            fleet.postgres.execute(chance.choice(WRITES).format(**values))

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            yield
        finally:
            done.set()
        writer.result()
    wait_until(lambda: all(map(fleet.is_current, HOSTS)), 60)


@pytest.mark.slow
def test_a_fleet_upgrades_under_traffic_with_no_loss(released, spawn, admin, amqp_url):  # noqa: F811
    def wait_for_messages_in(prefix):
        def holds_some(queue):
            return queue["name"].startswith(prefix) and queue["messages"]

        wait_until(lambda: any(map(holds_some, admin.queues())))

    chance = random.Random(0)
    with Postgres() as postgres:
        postgres.execute(SCHEMA)
        fleet = Fleet(spawn, postgres)
        for name in SERVERS + HOSTS:
            fleet.start(name, released)
        with writing(fleet, chance):
            wait_for_messages_in("jobs_parked")
            wait_for_messages_in("jobs_retry")

        assert main(["doctor", "--url", amqp_url]) == 0

        # The first new server migrates the database. Casts queue up for each one that is down.
        for name in SERVERS:
            with writing(fleet, chance):
                fleet.stop(name)
                wait_for_messages_in(f"jobs.{name}")
                fleet.start(name, ROOT)
        assert postgres.execute("SELECT version FROM pyamqprpc.version") == [(2,)]

        for name in HOSTS:
            with writing(fleet, chance):
                fleet.stop(name)
                fleet.start(name, ROOT)

        for name in HOSTS:
            fleet.stop(name)
        sent = collections.Counter(fleet.calls + fleet.casts)
        assert sent - fleet.runs(), "the parked casts cannot have run yet"
        assert main(["parked", "replay", "jobs", "--url", amqp_url]) == 0
        wait_until(lambda: not sent - fleet.runs(), 60)
        runs = fleet.runs()
        assert runs.keys() == sent.keys()
        assert {runs[job] for job in fleet.calls} == {1}
