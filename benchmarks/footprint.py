"""What a bus costs while it waits. Each class runs in a fresh worker process."""

import itertools
import time

import psutil

import pyamqprpc

from .callers import check_echo, values
from .meter import check
from .peers.ours import Echo


class Pending:
    def __init__(self, url):
        self._bus = pyamqprpc.connect(url)

    def run(self, count, size):
        """Weigh `count` calls that wait in a queue with no server, and then let them finish."""
        client = self._bus.client("echo")
        server = self._bus.serve("echo", Echo())
        check_echo(client.submit("echo", value="first").result(), "first")
        server.close()

        process = psutil.Process()
        before = process.memory_info().rss
        futures = [client.submit("echo", value=v) for v in itertools.islice(values(size), count)]
        time.sleep(0.5)
        grown = process.memory_info().rss - before
        check(not any(future.done() for future in futures), "a call ended with no server")

        self._bus.serve("echo", Echo())
        for future, value in zip(futures, values(size), strict=False):
            check_echo(future.result(), value)
        return {"pending_bytes": grown / count}


class Idle:
    """A bus with a server, a client, a publisher and a watch, each of which has been used."""

    def __init__(self, url):
        self._bus = bus = pyamqprpc.connect(url)
        bus.serve("echo", Echo())
        check_echo(bus.client("echo").call("echo", value="first"), "first")
        bus.publisher("things", fetch=lambda ids: [pyamqprpc.Resource(id, 1, id) for id in ids])
        self._watch = bus.watch("things")
        self._watch.subscribe("one")
        check_echo(self._watch.get("one").data, "one")

    def run(self, settle, seconds):
        time.sleep(settle)
        before = time.process_time()
        time.sleep(seconds)
        used = time.process_time() - before
        check(self._bus.connected and self._watch.synced, "the idle bus lost its connection")
        return {"core_percent": 100 * used / seconds}
