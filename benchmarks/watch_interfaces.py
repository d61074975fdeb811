"""Each interface of a watch, beside the plainest code that does the same work.

Both ends of each case are in one process, and each method returns the seconds of one operation.
"""

import json
import queue
import random
import threading
import time
from functools import partial

import pika

import pyamqprpc
from pyamqprpc import Resource

from . import records
from .meter import check, wait_for
from .peers import OURS
from .results import spread

ROWS = 20_000
BINDS = 2_000
ROUND_TRIPS = 300
# Each sender waits for the broker after about so many bytes.
BURST_BYTES = 2**21

# For each case: the method that runs it, its arguments, and the name of the plain code.
CASES = {
    "get": ("get", [], "a dict of JSON texts"),
    f"snapshot of 10 of {ROWS:,} by label": ("snapshot", [10], "a dict of JSON texts"),
    f"snapshot of 5,000 of {ROWS:,} by label": ("snapshot", [5_000], "a dict of JSON texts"),
    "get(fresh=True)": ("ask", [], "bare pika"),
    "revisit, 1 worker": ("revisit", [1], "queue.Queue"),
    "revisit, 8 workers": ("revisit", [8], "queue.Queue"),
    f"subscribe to {BINDS:,} ids, for each": ("subscribe", [], "bare pika"),
    "600 bytes to on_change": ("send", [1, 2_000], "bare pika"),
    "60 KB to on_change": ("send", [100, 200], "bare pika"),
    "1 MB to on_change": ("send", [1_700, 16], "bare pika"),
}


def _time_each(action, items):
    start = time.perf_counter()
    for item in items:
        action(item)
    return (time.perf_counter() - start) / len(items)


def _data(id):
    return {"id": id, "rules": "0" * 100}


def _large_data(ports):
    dice = random.Random(0)
    return [records.port(dice) for _ in range(ports)]


class Ours:
    """Every reader decodes the data that it is given, as the plain code must."""

    def __init__(self, url):
        self._ids = [str(number) for number in range(ROWS)]
        self._source = pyamqprpc.connect(url)
        self._source.publisher("rows", fetch=partial(map, self._row), list_ids=self._ids.copy)
        self._bus = pyamqprpc.connect(url)
        # The second fetch of one case would run during the next.
        self._bus._settings.timings.second_fetch_after = 1000
        self._watch = self._follow_everything("rows")

    def _row(self, id):
        labels = {f"share_of_{size}": int(id) // size for size in (10, 5_000)}
        return Resource(id, 1, _data(id), labels)

    def _follow_everything(self, type, **options):
        watch = self._bus.watch(type, everything=True, **options)
        check(watch.wait_handled(), "the watch did not sync")
        return watch

    def get(self):
        return _time_each(lambda id: self._watch.get(id).data, self._ids)

    def snapshot(self, size):
        def read(share):
            found = self._watch.snapshot(**{f"share_of_{size}": share})
            check(len([each.data for each in found.values()]) == size, "the snapshot is wrong")

        return _time_each(read, range(ROWS // size))

    def ask(self):
        return _time_each(lambda id: self._watch.get(id, fresh=True).data, self._ids[:ROUND_TRIPS])

    def revisit(self, workers):
        seen = []

        def on_change(change):
            seen.append(change.new.data["id"])

        with self._follow_everything("rows", on_change=on_change, workers=workers) as watch:
            start = time.perf_counter()
            watch.revisit(*self._ids)
            check(watch.wait_handled() and len(seen) == 2 * ROWS, "not each id ran again")
            return (time.perf_counter() - start) / ROWS

    def subscribe(self):
        """This includes the first fetch, which the plain code does not make."""
        with self._bus.watch("rows") as watch:
            start = time.perf_counter()
            watch.subscribe(*self._ids[:BINDS])
            check(watch.wait_synced(), "the watch did not sync")
            return (time.perf_counter() - start) / BINDS

    def send(self, ports, count):
        data = _large_data(ports)
        burst = max(1, BURST_BYTES // len(json.dumps(data)))
        ids = self._ids[:count]
        seen = []
        with (
            self._source.publisher(
                "large", fetch=lambda ids: [Resource(id, 1, []) for id in ids], list_ids=ids.copy
            ) as publisher,
            self._follow_everything("large", on_change=lambda c: seen.append(len(c.new.data))),
        ):
            start = time.perf_counter()
            for number, id in enumerate(ids, 1):
                publisher.update(Resource(id, 2, data))
                if number % burst == 0:
                    check(publisher.flush(), "the broker did not confirm the events")
            wait_for(lambda: len(seen) == 2 * count, "the events", pause=0.001)
            seconds = time.perf_counter() - start
        check(seen[count:] == [ports] * count, "the handler got other data")
        return seconds / count


class Plain:
    """pika sends without confirms and receives without acks, and JSON is the standard library's."""

    def __init__(self, url):
        self._url = url
        self._ids = [str(number) for number in range(ROWS)]
        self._texts = {id: json.dumps(_data(id)) for id in self._ids}

    def _connect(self):
        return pika.BlockingConnection(pika.URLParameters(self._url))

    def _consume(self, count, on_message):
        """Returns the name of a new queue, and a thread that takes so many messages from it."""
        connection = self._connect()
        channel = connection.channel()
        name = channel.queue_declare("", exclusive=True).method.queue

        def run():
            with connection:
                messages = channel.consume(name, auto_ack=True)
                for _ in range(count):
                    on_message(channel, next(messages)[2])

        thread = threading.Thread(target=run)
        thread.start()
        return name, thread

    def get(self):
        return _time_each(lambda id: json.loads(self._texts[id]), self._ids)

    def snapshot(self, size):
        shares = [self._ids[start : start + size] for start in range(0, ROWS, size)]
        return _time_each(lambda ids: {id: json.loads(self._texts[id]) for id in ids}, shares)

    def ask(self):
        with self._connect() as connection:
            channel = connection.channel()
            replies = channel.queue_declare("", exclusive=True).method.queue
            requests, thread = self._consume(
                ROUND_TRIPS,
                lambda server, id: server.basic_publish("", replies, self._texts[id.decode()]),
            )
            answers = channel.consume(replies, auto_ack=True)

            def ask(id):
                channel.basic_publish("", requests, id)
                json.loads(next(answers)[2])

            seconds = _time_each(ask, self._ids[:ROUND_TRIPS])
        thread.join()
        return seconds

    def revisit(self, workers):
        work = queue.Queue()

        def serve():
            for id in iter(work.get, None):
                json.loads(self._texts[id])

        threads = [threading.Thread(target=serve) for _ in range(workers)]
        start = time.perf_counter()
        for thread in threads:
            thread.start()
        for id in self._ids + [None] * workers:
            work.put(id)
        for thread in threads:
            thread.join()
        return (time.perf_counter() - start) / ROWS

    def subscribe(self):
        with self._connect() as connection:
            channel = connection.channel()
            channel.exchange_declare("plain", durable=True)
            name = channel.queue_declare("", exclusive=True).method.queue
            return _time_each(partial(channel.queue_bind, name, "plain"), self._ids[:BINDS])

    def send(self, ports, count):
        data = _large_data(ports)
        name, thread = self._consume(count, lambda channel, body: json.loads(body))
        with self._connect() as connection:
            channel = connection.channel()
            start = time.perf_counter()
            for _ in range(count):
                channel.basic_publish("", name, json.dumps(data))
            thread.join()
            return (time.perf_counter() - start) / count


def measure(rig):
    """This is part of the section on handlers."""
    with rig.scope():
        ours = rig.start("watch_interfaces:Ours", rig.vhost())
        plain = rig.start("watch_interfaces:Plain", rig.vhost())

        def run(worker, method, arguments):
            return {"operation_us": 1e6 * worker.call(method, *arguments)}

        cells = {}
        for case, (method, arguments, plain_name) in CASES.items():
            cells[case, OURS] = partial(run, ours, method, arguments)
            cells[case, plain_name] = partial(run, plain, method, arguments)
        rig.interleave(cells)


COLUMNS = [("µs", "operation_us", spread)]
