"""A stream of numbered items, in each library. A server and a reader each run in a worker.

The kinds of item are "small", "port" and "bytes". A reader checks the number of each.
"""

import asyncio
import json
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import pika
import pydantic

import pyamqprpc

from ..meter import Growth, check
from ..records import Port, port
from . import grpc_peer
from .tutorial import open_channel

#: The fields that an item has besides its number.
FIELDS = {"small": {}, "port": port(random.Random(0))}
#: What follows the number in an item of bytes.
CHUNK = random.Random(0).randbytes(2**16)


def rows(kind, count):
    return (FIELDS[kind] | {"n": number} for number in range(count))


def chunks(count):
    return (number.to_bytes(4, "big") + CHUNK for number in range(count))


def number_of(chunk):
    return int.from_bytes(chunk[:4], "big")


class Server:
    """A subclass starts to serve before it calls this constructor."""

    def __init__(self):
        self._growth = Growth()

    def growth(self):
        return self._growth.megabytes()


class Reader:
    def __init__(self, url):
        self._client = pyamqprpc.connect(url).client("rows")

    def read(self, kind, count, pause):
        """Read a whole stream, with a pause after 1,000 items that is not counted."""
        self._seen = 0
        self._pause = pause
        growth = Growth()
        began = time.monotonic()
        self.take_all(kind, count)
        seconds = time.monotonic() - began - pause
        check(self._seen == count, f"the stream ended after {self._seen} items")
        return {"rate": count / seconds, "reader_mb": growth.megabytes()}

    def take(self, number):
        if number != self._seen:
            raise AssertionError(f"item {self._seen} was number {number}")
        self._seen += 1
        if self._seen == 1000:
            time.sleep(self._pause)

    def take_all(self, kind, count):
        for row in self._client.stream("rows", kind=kind, count=count):
            self.take(row["n"])


class AsyncReader(Reader):
    def take_all(self, kind, count):
        async def take_all():
            async for row in self._client.aio.stream("rows", kind=kind, count=count):
                self.take(row["n"])

        asyncio.run(take_all())


class Rows(Server):
    def __init__(self, url):
        pyamqprpc.connect(url).serve("rows", self)
        super().__init__()

    @pyamqprpc.rpc
    def rows(self, kind, count):
        return rows(kind, count)


@dataclass
class NumberedPort(Port):
    n: int = 0


class TypedRows(Server, pyamqprpc.Api):
    def __init__(self, url):
        self._port = pydantic.TypeAdapter(NumberedPort).validate_python(FIELDS["port"])
        pyamqprpc.connect(url).serve("rows", self)
        super().__init__()

    @pyamqprpc.rpc
    def ports(self, count: int) -> Iterator[NumberedPort]:
        return (replace(self._port, n=number) for number in range(count))

    @pyamqprpc.rpc
    def chunks(self, count: int) -> Iterator[bytes]:
        return chunks(count)


class TypedReader(Reader):
    def __init__(self, url):
        super().__init__(url)
        # The first use of a contract loads its converters.
        self.take_all("port", 0)

    def take_all(self, kind, count):
        if kind == "bytes":
            for chunk in self._client.stream(TypedRows.chunks, count):
                self.take(number_of(chunk))
        else:
            for item in self._client.stream(TypedRows.ports, count):
                self.take(item.n)


class PikaRows(Server):
    """Publishes a message for each item, with no confirms and no bound on those that wait."""

    def __init__(self, url):
        channel = open_channel(url)
        channel.queue_declare("rows", durable=True)
        channel.basic_consume("rows", self._answer, auto_ack=True)
        threading.Thread(target=channel.start_consuming, daemon=True).start()
        super().__init__()

    def _answer(self, channel, delivery, request, body):
        kind, count = json.loads(body)
        for item in chunks(count) if kind == "bytes" else map(json.dumps, rows(kind, count)):
            channel.basic_publish("", request.reply_to, item)


class PikaReader(Reader):
    def __init__(self, url):
        self._channel = open_channel(url)
        self._queue = self._channel.queue_declare("", exclusive=True).method.queue

    def take_all(self, kind, count):
        request = pika.BasicProperties(reply_to=self._queue)
        self._channel.basic_publish("", "rows", json.dumps([kind, count]), request)
        for _, _, body in islice(self._channel.consume(self._queue, auto_ack=True), count):
            self.take(number_of(body) if kind == "bytes" else json.loads(body)["n"])


class GrpcRows(Server):
    def __init__(self, url):
        self._server = grpc_peer.serve(url)
        super().__init__()


class GrpcReader(Reader):
    def __init__(self, url):
        self._stub = grpc_peer.services.EchoStub(grpc_peer.open_channel(url))

    def take_all(self, kind, count):
        value = grpc_peer.messages.Value()
        if kind == "bytes":
            value.data = CHUNK
        elif kind == "port":
            value.ports.add(**FIELDS["port"])
        for item in self._stub.Repeat(grpc_peer.messages.Item(number=count, value=value)):
            self.take(item.number)
