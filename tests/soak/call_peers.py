"""The processes of the soak for calls: ``server LEDGER`` and ``callers LEDGER SEED``.

Each appends a line to the ledger, with one system call, as a method starts or a call ends.
"""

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


def note(**entry):
    os.write(ledger, json.dumps(entry).encode() + b"\n")


class Work:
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


def send(client, kind, args):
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
        began = time.monotonic()
        try:
            answer, outcome = send(bus.client("soak", timeout=timeout), kind, args), "ok"
        except Exception as error:
            answer, outcome = getattr(error, "message", str(error)), type(error).__name__
        late = time.monotonic() - began - timeout
        note(id=id, kind=kind, size=size, outcome=outcome, answer=answer, late=late)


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
        input()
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
