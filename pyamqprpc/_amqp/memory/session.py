"""The broker's end of one ``memory://`` connection: it turns frames into calls of the ``Broker``.

It understands what ``Channel`` and ``ConfirmedPublisher`` send, and no more. The broker's lock
guards all of it.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pika import spec

from pyamqprpc._amqp import entities, frames, rabbitmq
from pyamqprpc._amqp.entities import NOT_FOUND, Refused

from .broker import Broker, Consumer, Entry, Published, Queue

NO_ROUTE = 312


class Session:
    def __init__(self, broker: Broker, send: Callable[[bytes], None]) -> None:
        self.broker = broker
        self.send = send
        self._channels: dict[int, _Channel] = {}

    def receive(self, data: bytes) -> None:
        """Take whole frames."""
        at = 0
        while at < len(data):
            kind, number, length = frames.START.unpack_from(data, at)
            payload = data[at + 7 : at + 7 + length]
            at += length + 8
            request = frames.read_method(payload) if kind == frames.METHOD else None
            if isinstance(request, spec.Channel.Open):
                self._channels[number] = _Channel(self, number)
            if channel := self._channels.get(number):  # a closed one ignores all else
                try:
                    channel.run(request) if request else channel.take_content(kind, payload)
                except Refused as refusal:
                    text = str(refusal).encode()[:255].decode(errors="ignore")
                    channel.close()
                    channel.answer(spec.Channel.Close(refusal.code, text, 0, 0))
                if channel.closed:
                    del self._channels[number]

    def close(self) -> None:
        for channel in self._channels.values():  # or one would get what another gives back
            channel.stop_consuming()
        while self._channels:
            self._channels.popitem()[1].close()
        self.broker.delete_queues_of(self)


class _Channel:
    def __init__(self, session: Session, number: int) -> None:
        self.closed = False
        self._session = session
        self._broker = session.broker
        self._number = number
        self._prefetch = math.inf  # for each consumer that is started from now on
        self._consumers: dict[str, Consumer] = {}
        self._delivery_tags = itertools.count(1)
        self._unacked: dict[int, tuple[Consumer, Entry]] = {}
        self._confirm_tags: itertools.count[int] | None = None  # set in confirm mode
        self._publish: Any = None  # the method whose content is to follow
        self._properties = b""

    def answer(self, method: Any) -> None:
        self._session.send(frames.method(self._number, method))

    def run(self, request: Any) -> None:
        """Carry out a method, and answer it if it has an answer."""
        broker = self._broker
        fields: tuple[object, ...] = ()  # of the answer
        match request.NAME:
            case "Basic.Publish":
                self._publish = request
            case "Basic.Ack":
                last = request.delivery_tag
                tags = [tag for tag in self._unacked if tag <= last] if request.multiple else [last]
                self._settle(tags, requeue=False)
            case "Basic.Reject":
                self._settle([request.delivery_tag], requeue=True)
            case "Basic.Qos":
                self._prefetch = request.prefetch_count or math.inf
            case "Basic.Consume":
                self._consume(request)
                return
            case "Basic.Cancel":
                if consumer := self._consumers.pop(request.consumer_tag, None):
                    broker.cancel(consumer)
                fields = (request.consumer_tag,)
            case "Confirm.Select":
                self._confirm_tags = itertools.count(1)
            case "Exchange.Declare" if request.passive:
                broker.exchange(request.exchange)
            case "Exchange.Declare":
                flags = (request.type, request.durable, request.auto_delete)
                broker.declare_exchange(entities.Exchange(request.exchange, *flags))
            case "Exchange.Delete":
                broker.delete_exchange(request.exchange)
            case "Exchange.Bind":
                source = broker.exchange(request.source)
                broker.bind(broker.exchange(request.destination), source, request.routing_key)
            case "Queue.Declare":
                queue = self._declare_queue(request)
                fields = (request.queue, len(queue.ready), len(queue.consumers))
            case "Queue.Bind":
                queue = self._queue(request)
                broker.bind(queue, broker.exchange(request.exchange), request.routing_key)
            case "Queue.Unbind":
                with contextlib.suppress(Refused):  # what is not there is not bound
                    queue = self._queue(request)
                    broker.unbind(queue, broker.exchange(request.exchange), request.routing_key)
            case "Queue.Delete":
                fields = (self._delete_queue(request),)
            case "Channel.Close":
                self.close()
            case "Channel.Open" | "Channel.CloseOk":
                pass
            case name:
                raise NotImplementedError(f"memory:// does not know {name}")
        if request.synchronous and not getattr(request, "nowait", False):
            self.answer(spec.methods[request.INDEX + 1](*fields))  # an answer has the next id

    def take_content(self, kind: int, payload: bytes) -> None:
        """A body comes in one frame, or in none if it is empty."""
        if kind == frames.HEADER:
            self._properties = payload[12:]
            if frames.LONG.unpack_from(payload, 4)[0]:
                return
        publish, body = self._publish, payload if kind == frames.BODY else b""
        message = Published(publish.exchange, publish.routing_key, self._properties, body)
        taken = self._broker.publish(message)
        if publish.mandatory and not taken:
            self._send(spec.Basic.Return(NO_ROUTE, "NO_ROUTE", *message[:2]), message)
        if self._confirm_tags:
            confirm = spec.Basic.Ack if all(taken) else spec.Basic.Nack
            self.answer(confirm(next(self._confirm_tags)))

    def stop_consuming(self) -> None:
        while self._consumers:
            self._broker.cancel(self._consumers.popitem()[1])

    def close(self) -> None:
        self.closed = True
        self.stop_consuming()
        self._settle(list(self._unacked), requeue=True)

    def _queue(self, request: Any) -> Queue:
        return self._broker.queue(request.queue, self._session)

    def _declare_queue(self, request: Any) -> Queue:
        if request.passive:
            return self._queue(request)
        flags = (request.durable, request.exclusive, request.auto_delete, request.arguments)
        return self._broker.declare_queue(entities.Queue(request.queue, *flags), self._session)

    def _delete_queue(self, request: Any) -> int:
        """Returns how many messages it had. Deleting a queue that is not there succeeds."""
        try:
            queue = self._queue(request)
        except Refused as refusal:
            if refusal.code != NOT_FOUND:
                raise
            return 0
        self._broker.delete_queue(queue)
        return len(queue.ready)

    def _consume(self, request: Any) -> None:
        queue, name = self._queue(request), request.consumer_tag

        def deliver(consumer: Consumer, entry: Entry) -> None:
            tag, message = next(self._delivery_tags), entry.message
            if not request.no_ack:
                consumer.room -= 1
                self._unacked[tag] = (consumer, entry)
            self._send(spec.Basic.Deliver(name, tag, entry.redelivered, *message[:2]), message)

        def on_queue_deleted() -> None:
            del self._consumers[name]
            self.answer(spec.Basic.Cancel(name, nowait=True))

        priority = rabbitmq.priority_of(request.arguments)
        consumer = Consumer(queue, priority, self._prefetch, deliver, on_queue_deleted)
        self._consumers[name] = consumer
        queue.consumers.append(consumer)
        self.answer(spec.Basic.ConsumeOk(name))
        self._broker.dispatch(queue)

    def _settle(self, tags: list[int], *, requeue: bool) -> None:
        entries: defaultdict[Queue, list[Entry]] = defaultdict(list)
        for consumer, entry in map(self._unacked.pop, tags):
            consumer.room += 1
            entries[consumer.queue].append(entry)
        for queue, its_entries in entries.items():
            self._broker.requeue(queue, its_entries) if requeue else self._broker.dispatch(queue)

    def _send(self, method: Any, message: Published) -> None:
        content = frames.content(self._number, message.properties, message.body)
        self._session.send(frames.method(self._number, method) + content)
