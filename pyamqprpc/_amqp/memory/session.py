"""The broker's end of one ``memory://`` connection: it turns frames into calls of the broker.

It understands what ``Channel`` and ``ConfirmedPublisher`` send, and no more. The broker has no
thread: the I/O thread whose write causes the work runs it, holding the broker's lock.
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

from .broker import MemoryBroker, MemoryConsumer, MemoryQueue, PublishedMessage, QueuedMessage

# AMQP's reply code for a mandatory message that no queue took.
NO_ROUTE = 312


class Session:
    """One connection. ``send`` takes the frames for its client."""

    def __init__(self, broker: MemoryBroker, send: Callable[[bytes], None]) -> None:
        self.broker = broker
        self.send = send
        # The open channels, by number.
        self._channels: dict[int, _SessionChannel] = {}
        # The start of a frame whose end has yet to arrive.
        self._partial_frame = b""

    def receive(self, data: bytes) -> None:
        """Take what the client has written."""
        data = self._partial_frame + data
        at = 0
        while at + frames.OVERHEAD <= len(data):
            kind, number, length = frames.START.unpack_from(data, at)
            start = at + frames.START.size
            end = start + length
            if end >= len(data):
                break
            self._receive_frame(kind, number, data[start:end])
            # One more byte ends each frame.
            at = end + 1
        self._partial_frame = data[at:]

    def _receive_frame(self, kind: int, number: int, payload: bytes) -> None:
        """Hand one frame to the channel of this ``number``. A refusal closes that channel."""
        request = frames.read_method(payload) if kind == frames.METHOD else None
        if isinstance(request, spec.Channel.Open):
            self._channels[number] = _SessionChannel(self, number)
        channel = self._channels.get(number)
        # A channel that is closed ignores all frames.
        if channel is None:
            return
        try:
            if request:
                channel.run(request)
            else:
                channel.take_content(kind, payload)
        except Refused as refusal:
            # A reply text holds at most 255 bytes.
            text = str(refusal).encode()[:255].decode(errors="ignore")
            channel.close()
            channel.answer(spec.Channel.Close(refusal.code, text, 0, 0))
        if channel.closed:
            del self._channels[number]

    def close(self) -> None:
        # Stop all consumers first, or one channel would get the messages that another gives back.
        for channel in self._channels.values():
            channel.stop_consuming()
        while self._channels:
            _, channel = self._channels.popitem()
            channel.close()
        self.broker.delete_queues_of(self)


class _SessionChannel:
    """The broker's end of one channel: its consumers, unacked deliveries and confirms."""

    def __init__(self, session: Session, number: int) -> None:
        self.closed = False
        self._session = session
        self._broker = session.broker
        self._number = number
        # The prefetch of each consumer that is started from now on.
        self._prefetch = math.inf
        # The consumers, by their tags.
        self._consumers: dict[str, MemoryConsumer] = {}
        self._delivery_tags = itertools.count(1)
        # The deliveries that await an ack, by their tags.
        self._unacked: dict[int, tuple[MemoryConsumer, QueuedMessage]] = {}
        # The source of tags for published messages, once the channel is in confirm mode.
        self._confirm_tags: itertools.count[int] | None = None
        # The method and the properties of the message whose body is to follow.
        self._publish: Any = None
        self._properties = b""

    def answer(self, method: Any) -> None:
        self._session.send(frames.method(self._number, method))

    def run(self, request: Any) -> None:
        """Carry out a method, and answer it if it has an answer."""
        broker = self._broker
        answer_fields: tuple[object, ...] = ()
        match request.NAME:
            case "Basic.Publish":
                self._publish = request
            case "Basic.Ack":
                tags = [request.delivery_tag]
                if request.multiple:
                    tags = [tag for tag in self._unacked if tag <= request.delivery_tag]
                self._settle(tags, requeue=False)
            case "Basic.Reject":
                self._settle([request.delivery_tag], requeue=True)
            case "Basic.Qos":
                self._prefetch = request.prefetch_count or math.inf
            case "Basic.Consume":
                self._consume(request)
                return
            case "Basic.Cancel":
                consumer = self._consumers.pop(request.consumer_tag, None)
                if consumer:
                    broker.cancel(consumer)
                answer_fields = (request.consumer_tag,)
            case "Confirm.Select":
                self._confirm_tags = itertools.count(1)
            case "Exchange.Declare" if request.passive:
                # The look-up raises `Refused` if there is no such exchange.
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
                answer_fields = (request.queue, len(queue.ready), len(queue.consumers))
            case "Queue.Bind":
                queue = self._queue(request)
                broker.bind(queue, broker.exchange(request.exchange), request.routing_key)
            case "Queue.Unbind":
                # Unbinding succeeds even if the queue or the exchange does not exist.
                with contextlib.suppress(Refused):
                    queue = self._queue(request)
                    broker.unbind(queue, broker.exchange(request.exchange), request.routing_key)
            case "Queue.Delete":
                answer_fields = (self._delete_queue(request),)
            case "Channel.Close":
                self.close()
            case "Channel.Open" | "Channel.CloseOk":
                pass
            case name:
                raise NotImplementedError(f"memory:// does not know {name}")
        if request.synchronous and not getattr(request, "nowait", False):
            # In AMQP, the method that answers a request has the next id.
            answer_class = spec.methods[request.INDEX + 1]
            self.answer(answer_class(*answer_fields))

    def take_content(self, kind: int, payload: bytes) -> None:
        """Take a header or a body frame, and publish the message once it is whole.

        A body comes in one frame, or in none if it is empty.
        """
        if kind == frames.HEADER:
            (body_size,) = frames.LONG.unpack_from(payload, frames.BODY_SIZE_AT)
            self._properties = payload[frames.PROPERTIES_AT :]
            if body_size:
                return
        publish = self._publish
        body = payload if kind == frames.BODY else b""
        message = PublishedMessage(publish.exchange, publish.routing_key, self._properties, body)
        # The list has a flag for each queue that was reached, which is false if that was full.
        taken_by_queue = self._broker.publish(message)
        if publish.mandatory and not taken_by_queue:
            method = spec.Basic.Return(NO_ROUTE, "NO_ROUTE", message.exchange, message.key)
            self._send_message(method, message)
        if self._confirm_tags:
            confirm = spec.Basic.Ack if all(taken_by_queue) else spec.Basic.Nack
            self.answer(confirm(next(self._confirm_tags)))

    def stop_consuming(self) -> None:
        while self._consumers:
            _, consumer = self._consumers.popitem()
            self._broker.cancel(consumer)

    def close(self) -> None:
        self.closed = True
        self.stop_consuming()
        self._settle(list(self._unacked), requeue=True)

    def _queue(self, request: Any) -> MemoryQueue:
        return self._broker.queue(request.queue, self._session)

    def _declare_queue(self, request: Any) -> MemoryQueue:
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
        queue = self._queue(request)
        consumer_tag = request.consumer_tag

        def deliver(consumer: MemoryConsumer, queued: QueuedMessage) -> None:
            tag = next(self._delivery_tags)
            message = queued.message
            if not request.no_ack:
                consumer.room -= 1
                self._unacked[tag] = (consumer, queued)
            method = spec.Basic.Deliver(
                consumer_tag, tag, queued.redelivered, message.exchange, message.key
            )
            self._send_message(method, message)

        def on_queue_deleted() -> None:
            del self._consumers[consumer_tag]
            self.answer(spec.Basic.Cancel(consumer_tag, nowait=True))

        priority = rabbitmq.priority_of(request.arguments)
        consumer = MemoryConsumer(queue, priority, self._prefetch, deliver, on_queue_deleted)
        self._consumers[consumer_tag] = consumer
        queue.consumers.append(consumer)
        self.answer(spec.Basic.ConsumeOk(consumer_tag))
        self._broker.dispatch(queue)

    def _settle(self, tags: list[int], *, requeue: bool) -> None:
        """End these deliveries, which makes room in the prefetch of their consumers."""
        by_queue: defaultdict[MemoryQueue, list[QueuedMessage]] = defaultdict(list)
        for tag in tags:
            consumer, queued = self._unacked.pop(tag)
            consumer.room += 1
            by_queue[consumer.queue].append(queued)
        for queue, messages in by_queue.items():
            if requeue:
                self._broker.requeue(queue, messages)
            else:
                self._broker.dispatch(queue)

    def _send_message(self, method: Any, message: PublishedMessage) -> None:
        content = frames.content(self._number, message.properties, message.body)
        self._session.send(frames.method(self._number, method) + content)
