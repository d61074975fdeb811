"""One AMQP channel, on which nothing waits: requests are pipelined."""

import io
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
from pika import spec

from pyamqprpc._base import logs
from pyamqprpc._base.clock import monotonic

from . import frames, rabbitmq
from .entities import AT_LIMIT, LINK_LOST, NOT_FOUND, Exchange, Queue, Refused
from .limits import Limits
from .message import Message
from .tasks import Promise, Timer, Timers

_log = logs.AMQP

#: How long a channel's number stays taken while the broker may still answer our close.
LINGER = 30.0
#: How much of its body a ``PartialDelivery`` has.
HEAD_BYTES = 4096

# The ids of the methods that a message follows, and of those that answer a publish.
_WITH_CONTENT = (frames.DELIVER, frames.RETURN)
_CONFIRMS = (frames.ACK, frames.NACK)


class Output:
    """What the channels of one connection have to write at the end of this turn."""

    def __init__(self, frame_max: int, joins_keys: bool) -> None:
        # Whether one message takes all of its routing keys. If not, each key gets a copy.
        self.joins_keys = joins_keys
        # The most of a body that fits one frame.
        self.body_frame_bytes = frame_max - frames.OVERHEAD
        # The encoded frames, in pieces that are joined at the write.
        self.frames: list[bytes] = []
        # Whether those hold a body of several frames.
        self.has_large_body = False
        # The channels with acks that are not yet among the frames.
        self.acking: set[Channel] = set()


class Delivery(msgspec.Struct, frozen=True):
    """A message that a consumer has received. It is a struct for speed."""

    channel: "Channel"
    tag: int
    redelivered: bool
    exchange: bytes
    key: bytes
    #: The properties are still encoded, since few deliveries need ``frames.read_properties``.
    properties: bytes
    body: bytes


class PartialDelivery(NamedTuple):
    """A delivery in the middle of which the connection ended."""

    #: The size of the whole body.
    size: int
    #: How many bytes of the body had arrived.
    received: int
    #: The first bytes of the body.
    head: bytes
    redelivered: bool
    exchange: bytes
    key: bytes
    properties: bytes


class _Consumer(NamedTuple):
    """The arguments of one ``Channel.consume``."""

    on_delivery: Callable[[Delivery], None]
    auto_ack: bool
    on_cancel: Callable[[], None] | None
    on_cut: Callable[[PartialDelivery], None] | None


class Channel:
    """An open channel: its requests, its consumers, and the frames that arrive on it.

    Only the I/O thread uses it. Leaving its ``with`` block closes it.

    A request on a closed channel does nothing and its promise fails, so of several requests in a
    row only the last need be awaited.
    """

    def __init__(
        self,
        number: int,
        output: Output,
        timers: Timers,
        limits: Limits,
        on_released: Callable[["Channel"], None],
    ) -> None:
        self._output = output
        self._timers = timers
        self._limits = limits
        self._on_released = on_released
        self.number = number
        # The reason why the channel is closed, or `None` while it is open.
        self.error: Refused | None = None
        # This function hears that the channel has closed, whichever side closed it.
        self.on_close: Callable[[Refused], None] = lambda error: None
        # This function hears the broker's ack or nack of what was published.
        self.on_confirm: Callable[[int, bool, bool], None] = lambda tag, multiple, ack: None
        # This function gets each mandatory message that no queue took.
        self.on_return: Callable[[bytes, bytes], None] = lambda key, body: None
        # This promise is resolved once the broker has closed the channel too.
        self.closed: Promise[None] = Promise()
        # The awaited answers, by their method id. The queue, not the channel, answers a consume or
        # a cancel, so the answers to later requests of other kinds can overtake those.
        self._answers: defaultdict[int, deque[Promise[Any]]] = defaultdict(deque)
        # The consumers, by their tags.
        self._consumers: dict[bytes, _Consumer] = {}
        # The source of those tags.
        self._consumer_numbers = itertools.count()
        # The promise that `wait` awaits and `wake` resolves.
        self._woken: Promise[None] = Promise()
        # The tags of the unacked deliveries, oldest first. The dict serves as an ordered set.
        self._unacked: dict[int, None] = {}
        # The tags whose acks are yet to be written.
        self._acks: list[int] = []
        # The number of ack and reject frames that have been written. The owner may reset it.
        self.acks_written = 0

        # A message arrives as a method frame, a header frame and any number of body frames. These
        # attributes hold the payloads so far, and the number of body bytes that are yet to come.
        self._method = b""
        self._properties = b""
        self._missing = 0
        # A body of several frames grows in place here. Joining its pieces would keep two copies
        # alive, and the allocator would then give up and fault in that memory for each message.
        self._large_body: io.BytesIO | None = None

        # This promise is resolved once the broker has opened the channel.
        self.opened = self._request(spec.Channel.Open())

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    # Declaring and binding

    def declare_exchange(self, exchange: Exchange, passive: bool = False) -> Promise[Any]:
        request = spec.Exchange.Declare(
            exchange=exchange.name,
            type=exchange.type,
            passive=passive,
            durable=exchange.durable,
            auto_delete=exchange.auto_delete,
        )
        return self._request(request)

    def declare_queue(self, queue: Queue, passive: bool = False) -> Promise[Any]:
        """The answer has ``message_count`` and ``consumer_count``."""
        request = spec.Queue.Declare(
            queue=queue.name,
            passive=passive,
            durable=queue.durable,
            exclusive=queue.exclusive,
            auto_delete=queue.auto_delete,
            arguments=dict(queue.arguments),
        )
        return self._request(request)

    def delete_queue(self, queue: str) -> Promise[Any]:
        # Forget the consumers, so that the broker's cancel of them does not close the channel.
        self._consumers.clear()
        return self._request(spec.Queue.Delete(queue=queue))

    def delete_exchange(self, exchange: str) -> Promise[Any]:
        return self._request(spec.Exchange.Delete(exchange=exchange))

    def bind(self, queue: str, exchange: str, *keys: str) -> Promise[Any]:
        """Only the last key's bind is answered. If another is refused, the promise fails too."""
        *others, last = keys
        for key in others:
            self._send(
                spec.Queue.Bind(queue=queue, exchange=exchange, routing_key=key, nowait=True)
            )
        return self._request(spec.Queue.Bind(queue=queue, exchange=exchange, routing_key=last))

    def declare_sentinel(self, sentinel: Exchange, exchange: str) -> Promise[Any]:
        """Declare an auto-delete exchange that cannot outlive another."""
        self.declare_exchange(sentinel)
        return self.bind_exchange(exchange, sentinel.name)

    def bind_exchange(self, destination: str, source: str) -> Promise[Any]:
        return self._request(spec.Exchange.Bind(destination=destination, source=source))

    def unbind(self, queue: str, exchange: str, key: str) -> Promise[Any]:
        return self._request(spec.Queue.Unbind(queue=queue, exchange=exchange, routing_key=key))

    # Publishing

    def select_confirms(self) -> Promise[Any]:
        return self._request(spec.Confirm.Select())

    def publish(self, exchange: bytes, message: Message, now: float) -> None:
        """Queue the frames of a message. What is left of its deadline becomes its expiration."""
        expiration_ms = None
        if message.deadline is not None:
            expiration_ms = max(0, math.ceil((message.deadline - now) * 1000))
        output = self._output
        if len(message.body) > output.body_frame_bytes:
            output.has_large_body = True
        output.frames += frames.publish(
            self.number,
            exchange,
            message.key,
            message.mandatory,
            frames.properties(message.persistent, expiration_ms, message.headers),
            message.body,
            output.body_frame_bytes,
        )

    def publish_to_all_keys(self, exchange: bytes, message: Message) -> int:
        """Queue the frames of a message with ``more_keys``. Returns how many copies that took."""
        output = self._output
        more_keys = message.more_keys
        properties = frames.PLAIN_PROPERTIES
        if output.joins_keys:
            properties = frames.properties_with_keys(more_keys)
        piece_bytes = output.body_frame_bytes
        if len(message.body) > piece_bytes:
            output.has_large_body = True
        original = frames.publish(
            self.number, exchange, message.key, False, properties, message.body, piece_bytes
        )
        output.frames += original
        if output.joins_keys:
            return 1
        output.frames += frames.copies(self.number, exchange, more_keys, original)
        return 1 + len(more_keys)

    # Consuming

    def set_prefetch(self, count: int) -> Promise[Any]:
        return self._request(spec.Basic.Qos(prefetch_count=count))

    def consume(
        self,
        queue: str,
        on_delivery: Callable[[Delivery], None],
        *,
        auto_ack: bool = False,
        priority: int = 0,
        arguments: Mapping[str, object] = {},
        on_cancel: Callable[[], None] | None = None,
        on_cut: Callable[[PartialDelivery], None] | None = None,
    ) -> tuple[str, Promise[Any]]:
        """Returns the consumer's tag, and the promise of the broker's answer.

        The broker cancels a consumer whose queue is deleted, or, from RabbitMQ 4.3, that has held a
        delivery for too long. That closes the channel, unless there is an ``on_cancel``; then what
        was delivered can still be acked. ``on_cut`` hears of a connection that ends in the middle
        of a delivery, before the channel is closed.
        """
        tag = str(next(self._consumer_numbers))
        most = self._limits.consumers(monotonic())
        if len(self._consumers) >= most:
            refused: Promise[Any] = Promise()
            refused.fail(Refused(AT_LIMIT, f"the broker's limit is {most} consumers per channel"))
            return tag, refused
        self._consumers[tag.encode()] = _Consumer(on_delivery, auto_ack, on_cancel, on_cut)
        for_priority = self._consumer_arguments(priority) or {}
        request = spec.Basic.Consume(
            queue=queue, consumer_tag=tag, no_ack=auto_ack, arguments={**for_priority, **arguments}
        )
        return tag, self._request(request)

    # This gives the arguments that ask for a priority. Another broker's dialect replaces it.
    _consumer_arguments = staticmethod(rabbitmq.consumer_priority)

    def cancel(self, tag: str) -> Promise[Any]:
        """Deliveries that are on their way still reach the consumer, before the answer.

        The consume must have been answered, or RabbitMQ may drop the whole connection.
        """
        answer = self._request(spec.Basic.Cancel(tag))
        answer.waiters.append(lambda: self._forget(tag))
        return answer

    def _forget(self, tag: str) -> None:
        self._consumers.pop(tag.encode(), None)

    def ack(self, tag: int) -> None:
        """The ack is written at the end of this turn, behind what the turn published."""
        if tag in self._unacked:
            del self._unacked[tag]
            self._acks.append(tag)
            self._output.acking.add(self)

    def ack_all(self) -> None:
        """Like ``ack``, for every delivery so far."""
        if self._unacked:
            # The ack of the last delivery will be cumulative, since none is left before it.
            self.ack(next(reversed(self._unacked)))
            self._unacked.clear()

    def requeue(self, tag: int) -> None:
        if tag in self._unacked:
            del self._unacked[tag]
            self._send(spec.Basic.Reject(tag, requeue=True))
            self.acks_written += 1

    def write_acks(self) -> None:
        """Write one cumulative ack up to the oldest unacked delivery, and single acks beyond it."""
        acks = self._acks
        self._acks = []
        if self.error:
            return
        oldest_unacked = next(iter(self._unacked), math.inf)
        before = [tag for tag in acks if tag < oldest_unacked]
        if before:
            self._output.frames.append(frames.ack(self.number, max(before), multiple=True))
            self.acks_written += 1
        for tag in acks:
            if tag > oldest_unacked:
                self._output.frames.append(frames.ack(self.number, tag, multiple=False))
                self.acks_written += 1

    # Waiting and closing

    def wake(self) -> None:
        """End the current ``wait``, or the next one."""
        self._woken.resolve(None)

    async def wait(self, timeout: float = math.inf) -> None:
        """Wait for ``wake``. Raises ``Refused`` if the channel or one of its consumers is lost."""
        await self._timers.wait(self._woken, timeout)
        self._woken = Promise()
        if self.error:
            raise self.error

    def close(self) -> Promise[None]:
        self._close(Refused(LINK_LOST, "the channel was closed"))
        return self.closed

    def _close(self, error: Refused) -> None:
        self.write_acks()
        self._send(spec.Channel.Close(reply_code=200, reply_text="", class_id=0, method_id=0))
        self._mark_closed(error)

    def _mark_closed(self, error: Refused) -> None:
        if self.error:
            return
        self.error = error
        self._consumers.clear()
        self._unacked.clear()
        while self._answers:
            _, answers = self._answers.popitem()
            for answer in answers:
                answer.fail(error)
        self.wake()
        self.on_close(error)

    def release(self, error: Refused) -> None:
        """The broker will send nothing more on this channel."""
        self._on_released(self)
        self._mark_closed(error)
        self.closed.resolve(None)

    def cut(self, unfinished: bytes) -> None:
        """The connection has ended, with this much of a further body frame received."""
        if not self._missing or self._method[:4] != frames.DELIVER:
            return
        consumer_tag, _, redelivered, exchange, key = frames.read_deliver(self._method)
        consumer = self._consumers.get(consumer_tag)
        if consumer is None or consumer.on_cut is None:
            return
        in_whole_frames = self._large_body.getvalue() if self._large_body else b""
        last_piece = unfinished[: self._missing]
        partial = PartialDelivery(
            size=len(in_whole_frames) + self._missing,
            received=len(in_whole_frames) + len(last_piece),
            head=(in_whole_frames[:HEAD_BYTES] + last_piece)[:HEAD_BYTES],
            redelivered=redelivered,
            exchange=exchange,
            key=key,
            properties=self._properties,
        )
        try:
            consumer.on_cut(partial)
        except Exception:
            _log.exception("could not handle a delivery that was cut short")

    # Frames

    def _send(self, request: Any) -> None:
        if not self.error:
            self._output.frames.append(frames.method(self.number, request))

    def _request(self, request: Any) -> Promise[Any]:
        answer: Promise[Any] = Promise()
        if self.error:
            answer.fail(self.error)
        else:
            self._send(request)
            # In AMQP, the method id of an answer follows that of its request.
            self._answers[request.INDEX + 1].append(answer)
        return answer

    def receive(self, kind: int, payload: bytes) -> None:
        """Take one frame."""
        if kind == frames.METHOD:
            # The methods that come with every message are read here, since pika is slower at it.
            method_id = payload[:4]
            if method_id in _WITH_CONTENT:
                self._method = payload
            elif method_id not in _CONFIRMS:
                self._receive_control(frames.read_method(payload))
            elif not self.error:
                # The method id is followed by the tag, and then by the flags.
                (tag,) = frames.LONG.unpack_from(payload, 4)
                self._receive_confirm(tag, payload[12] & 1 == 1, method_id == frames.ACK)
            return
        if kind == frames.HEADER:
            # For speed, 4 and 12 stand for `frames.BODY_SIZE_AT` and `frames.PROPERTIES_AT`.
            (self._missing,) = frames.LONG.unpack_from(payload, 4)
            self._properties = payload[12:]
            body = b""
        else:
            self._missing -= len(payload)
            body = self._gather(payload) if self._missing or self._large_body else payload
        if not (self._missing or self.error):
            self._receive_message(self._method, body)

    def _gather(self, piece: bytes) -> bytes:
        """Take a piece of a body that has several. Returns the whole body after the last."""
        if self._large_body is None:
            self._large_body = io.BytesIO()
        self._large_body.write(piece)
        if self._missing:
            return b""
        body = self._large_body.getvalue()
        self._large_body = None
        return body

    def _receive_confirm(self, tag: int, multiple: bool, ack: bool) -> None:
        """Another broker's dialect replaces this."""
        self.on_confirm(tag, multiple, ack)

    def _receive_control(self, method: Any) -> None:
        if method.NAME == "Channel.Close":
            self._on_closed_by_broker(method)
        elif method.NAME == "Channel.CloseOk":
            # If this channel is open, the answer is for an earlier channel of the same number.
            if self.error:
                self.release(self.error)
        elif method.NAME == "Basic.Cancel":
            self._on_cancelled_by_broker(method.consumer_tag)
        elif self._answers.get(method.INDEX):
            self._answers[method.INDEX].popleft().resolve(method)

    def _on_closed_by_broker(self, close: Any) -> None:
        answer = spec.Channel.CloseOk()  # type: ignore[no-untyped-call, unused-ignore]
        self._output.frames.append(frames.method(self.number, answer))
        text = frames.reply_text(close)
        code = AT_LIMIT if rabbitmq.is_limit(text) else close.reply_code
        refusal = Refused(code, text)
        if self.error:
            # The broker's close crossed ours. It may yet answer ours, so the number stays taken.
            self.closed.resolve(None)
            Timer(self._timers, lambda: self.release(refusal)).set_in(LINGER)
        else:
            self.release(refusal)

    def _on_cancelled_by_broker(self, tag: str) -> None:
        consumer = self._consumers.pop(tag.encode(), None)
        if consumer is None:
            return
        if consumer.on_cancel:
            consumer.on_cancel()
        else:
            self._close(Refused(NOT_FOUND, "the broker deleted its queue, or cancelled it"))

    def _receive_message(self, method: bytes, body: bytes) -> None:
        if method[:4] == frames.RETURN:
            self.on_return(frames.read_returned_key(method), body)
            return
        consumer_tag, tag, redelivered, exchange, key = frames.read_deliver(method)
        consumer = self._consumers.get(consumer_tag)
        if consumer is None:
            return
        if not consumer.auto_ack:
            self._unacked[tag] = None
        delivery = Delivery(self, tag, redelivered, exchange, key, self._properties, body)
        try:
            consumer.on_delivery(delivery)
        except Exception:
            _log.exception("dropped a message that could not be handled")
            self.ack(tag)
