"""A small service as a user of release 0.2.0 wrote it, for either release to run.

Usage: service.py FOLDER server|agent NAME DATABASE_URL

It prints "ready", answers each line of its input with a report, and closes at an empty line.
"""

import itertools
import json
import sys
import threading
import uuid

import sqlalchemy as sa

import pyamqprpc
from pyamqprpc import Retry, rpc, sql

FOLDER, ROLE, NAME, DATABASE_URL = sys.argv[1:]
assert pyamqprpc.__file__.startswith(FOLDER)
IS_OLD = pyamqprpc.__version__ == "0.2.0"

engine = sa.create_engine(DATABASE_URL)
tables = sa.MetaData()
tables.reflect(engine, only=["ports", "rules", "runs"])
ports = tables.tables["ports"]
rules = tables.tables["rules"]
runs = tables.tables["runs"]


def load(connection, ids):
    query = sa.select(ports).where(ports.c.id.in_(ids))
    found = {port.id: {"mtu": port.mtu, "open": []} for port in connection.execute(query)}
    query = sa.select(rules).where(rules.c.port.in_(ids)).order_by(rules.c.number)
    for rule in connection.execute(query):
        found[rule.port]["open"].append(rule.number)
    return found


source = sql.Source("ports", ports.c.id, labels=[ports.c.host], parts=[rules.c.port], load=load)


class Jobs:
    @rpc
    def run(self, job):
        with engine.begin() as connection:
            connection.execute(runs.insert().values(job=job))
        return job

    @rpc
    def fail_if_old(self, job):
        if IS_OLD:
            raise RuntimeError("only the new release can do this")
        self.run(job)

    @rpc
    def retry_if_old(self, job):
        if IS_OLD:
            raise Retry(after=2)
        self.run(job)


def answer(report):
    print("ready")
    while sys.stdin.readline().strip():
        print(json.dumps(report()))


def serve(bus):
    sql.install(engine, source)
    bus.serve("jobs", Jobs(), server=NAME)
    sql.publish(bus, engine, source)
    answer(lambda: None)


def be_agent(bus):
    sent = {"calls": [], "casts": []}
    faults = []
    is_stopping = threading.Event()

    def on_change(change):
        if change.old and change.new and change.new.revision < change.old.revision:
            faults.append(f"the revision of {change.id} fell")

    def send():
        shared = bus.client("jobs", timeout=60)
        requests = [
            ("calls", shared.call, "run"),
            ("casts", shared.cast, "run"),
            ("casts", shared.options(server="a").cast, "run"),
            ("casts", shared.options(server="b").cast, "run"),
            ("casts", shared.cast, "fail_if_old"),
            ("casts", shared.cast, "retry_if_old"),
        ]
        for kind, request, method in itertools.cycle(requests):
            if is_stopping.wait(0.02):
                return
            job = uuid.uuid4().hex
            try:
                request(method, job=job)
            except pyamqprpc.Error as error:
                faults.append(repr(error))
            sent[kind].append(job)

    def report():
        cache = {id: port.data for id, port in watch.snapshot().items()}
        return {"synced": watch.synced, "cache": cache}

    watch = bus.watch("ports", on_change=on_change)
    watch.subscribe(host=NAME)
    sender = threading.Thread(target=send)
    sender.start()
    answer(report)
    is_stopping.set()
    sender.join()
    print(json.dumps({"faults": faults, **sent}))


with pyamqprpc.connect() as bus:
    {"server": serve, "agent": be_agent}[ROLE](bus)
