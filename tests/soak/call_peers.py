"""The processes of the soak for calls: ``server LEDGER`` and ``callers LEDGER SEED``.

Each appends a line to the ledger, with one system call, as a method starts or a call ends.
"""

import functools
import itertools
import json
import logging
import os
import random
import sys
import threading
import time

import pyamqprpc
from pyamqprpc import rpc

from .faults import HEARTBEAT

THREADS = 64
PAUSE = 0.2  # between a thread's calls, on average
KINDS = {"once": 5, "submitted": 1, "repeatable": 1, "resendable": 1, "failing": 1, "cast": 2}
KINDS |= {"cancelled": 1, "stream": 1, "abandoned stream": 0.5}
ITEMS = 300
FLOOD_RATE = 500  # calls a second, which is twice what the servers can run


def note(**entry):
    os.write(ledger, json.dumps(entry).encode() + b"\n")


class Work:
    def __init__(self):
        self.generators = set()

    @rpc
    def rows(self, id, seconds, padding):
        note(ran=id)
        self.generators.add(id)
        try:
            for number in range(ITEMS):
                if number % 100 == 50:
                    time.sleep(seconds)
                yield [number, padding[:4000]]
        finally:
            self.generators.remove(id)

    @rpc
    def open_generators(self):
        return len(self.generators)

    @rpc
    def once(self, id, seconds, padding):
        note(ran=id)
        time.sleep(seconds)
        return f"{id}:{len(padding)}"

    @rpc(idempotent=True)
    def repeatable(self, **args):
        return self.once(**args)

    @rpc
    def failing(self, **args):
        raise ValueError(self.once(**args))


def serve():
    with pyamqprpc.connect(heartbeat=HEARTBEAT, connect_timeout=300) as bus:
        bus.serve("soak", Work(), workers=16)
        print("ready")
        bus.wait()


def read(client, args, most, runs):
    """Notes the numbers that arrive in `runs`, as the first and last of each unbroken run."""
    with client.stream("rows", **args) as stream:
        for number, _ in itertools.islice(stream, most):
            if runs and number == runs[-1][1] + 1:
                runs[-1][1] = number
            else:
                runs.append([number, number])


def send(client, kind, args, runs):
    if kind.endswith("stream"):
        return read(client, args, None if kind == "stream" else 20, runs)
    if kind == "cancelled":
        future = client.submit("once", **args)
        time.sleep(args["seconds"] / 2)
        future.cancel()
        return future.result()
    if kind == "cast":
        return client.cast("once", **args)
    if kind == "submitted":
        return client.submit("once", **args).result()
    if kind == "resendable":
        return client.options(idempotent=True).call("once", **args)
    return client.call(kind, **args)


def call_until(stop, bus, name):
    dice = random.Random(name)
    for number in itertools.count():
        if stop.wait(dice.uniform(0, 2 * PAUSE)):
            return
        id, [kind] = f"{name}-{number}", dice.choices(list(KINDS), list(KINDS.values()))
        timeout, size = dice.choice([0.3, 2, 5, 10]), dice.choice([0] * 20 + [2000, 200_000])
        args = {"id": id, "seconds": dice.choice([0, 0, 0.01, 0.05, 0.2]), "padding": "x" * size}
        began, runs = time.monotonic(), []
        try:
            answer, outcome = send(bus.client("soak", timeout=timeout), kind, args, runs), "ok"
        except Exception as error:
            answer, outcome = getattr(error, "message", str(error)), type(error).__name__
        late = time.monotonic() - began - timeout * (ITEMS if kind.endswith("stream") else 1)
        note(id=id, kind=kind, size=size, outcome=outcome, answer=answer, late=late, items=runs)


def flood(client, seconds, ids):
    def ended(id, began, future):
        error = future.exception()
        outcome, answer = (type(error).__name__, str(error)) if error else ("ok", future.result())
        late = time.monotonic() - began - 1
        note(id=id, kind="flood", size=0, outcome=outcome, answer=answer, late=late)

    began = time.monotonic()
    for number, id in zip(range(int(seconds * FLOOD_RATE)), ids, strict=False):
        time.sleep(max(0, began + number / FLOOD_RATE - time.monotonic()))
        future = client.submit("once", id=id, seconds=0.2, padding="")
        future.add_done_callback(functools.partial(ended, id, time.monotonic()))


def call(seed):
    stop = threading.Event()
    with pyamqprpc.connect(heartbeat=HEARTBEAT, connect_timeout=300) as bus:
        threads = [
            threading.Thread(target=call_until, args=(stop, bus, f"{seed}-{number}"), daemon=True)
            for number in range(THREADS)
        ]
        for thread in threads:
            thread.start()
        print("ready")
        ids = map("flood-{}".format, itertools.count())
        while seconds := input():  # for which to overload the servers
            flood(bus.client("soak", timeout=1), float(seconds), ids)
        stop.set()
        deadline = time.monotonic() + 30
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        print(sum(thread.is_alive() for thread in threads))


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s %(name)s %(message)s")
    role, path, *rest = sys.argv[1:]
    ledger = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    {"server": serve, "callers": call}[role](*rest)
