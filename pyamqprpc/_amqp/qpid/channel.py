"""A channel to Qpid that behaves as one to RabbitMQ does."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace
from pika import spec

from pyamqprpc._amqp import frames, qpid
from pyamqprpc._amqp.channel import Channel, Delivery
from pyamqprpc._amqp.entities import NOTICES, Exchange, Queue, Refused, notice_key
from pyamqprpc._amqp.message import Message
from pyamqprpc._amqp.tasks import Promise, Timer
from pyamqprpc._base.clock import monotonic

from .clock import BrokerClock

# The body of the message that a will's holder passes on as a notice.
WILL = b'{"pyamqprpc":"will"}'
_RANDOM_PART = re.compile(rb"(reply|events|will|_fanout|_control)_[0-9a-f]{32}(_\d+)?")
# In the first byte of a message's properties, this bit says that it has an expiration.
_HAS_EXPIRATION = spec.BasicProperties.FLAG_EXPIRATION >> 8


class ChannelOwner(Protocol):
    """What a channel needs of its connection."""

    broker_clock: BrokerClock
    # This numbers the requests and publishes of all channels, in the order of sending.
    serials: Iterator[int]

    def on_flow(self, channel: Channel, active: bool) -> None: ...


class _SentRequest(NamedTuple):
    serial: int
    method: Any


class _SentMessage(NamedTuple):
    serial: int
    # The broker confirms the message by this tag.
    tag: int
    exchange: bytes
    key: bytes
    body: bytes
    mandatory: bool


class QpidChannel(Channel):
    """Translates each request and answer, and remembers what is unanswered in case Qpid hangs up.

    Only the I/O thread uses it.
    """

    def __init__(self, owner: ChannelOwner, *args: Any) -> None:
        self._owner = owner
        # The requests that the broker has not answered, oldest first.
        self._requests: dict[Promise[Any], _SentRequest] = {}
        # The messages that the broker has not confirmed, by their tags.
        self._unconfirmed: dict[int, _SentMessage] = {}
        # The source of those tags.
        self._confirm_tags = itertools.count(1)
        # The mandatory messages that the broker has nacked and will now return.
        self._nacked: list[_SentMessage] = []
        # The number of deliveries so far that needed an ack.
        self._deliveries = 0
        # The queues that are being consumed, by the consumer's tag.
        self._queues: dict[str, str] = {}
        # Whether other processes may declare those queues anew.
        self._is_shared = False
        # Whether the channel is about to close for a refusal, and so writes no more messages.
        self._is_refused = False
        # The queue of a last will, if this channel has declared one.
        self._will_queue = ""
        # This comes last, since it already makes the request that opens the channel.
        super().__init__(*args)

    # Declaring

    def declare_exchange(self, exchange: Exchange, passive: bool = False) -> Promise[Any]:
        """Leave the type out of a passive declare.

        Qpid hangs up if even a passive declare names another type than the exchange has.
        """
        if passive:
            exchange = exchange._replace(type="")
        return super().declare_exchange(exchange, passive)

    def declare_queue(self, queue: Queue, passive: bool = False) -> Promise[Any]:
        if passive:
            return self._count(queue.name)
        will_key = qpid.will_key(queue)
        if will_key:
            self._declare_will_holder(queue.name, will_key)
        try:
            queue = qpid.translate(queue)
        except Refused as refusal:
            self._close(refusal)
        return super().declare_queue(queue)

    def _declare_will_holder(self, will_queue: str, key: str) -> None:
        self._will_queue = will_queue
        holder = qpid.will_holder(will_queue)
        super().declare_queue(holder)
        # Qpid takes the name of a queue in place of an exchange's, so the message keeps its key.
        if not self.error:
            super().publish(holder.name.encode(), Message(key.encode(), WILL), monotonic())

    def _count(self, queue: str) -> Promise[Any]:
        """Qpid also counts messages that are delivered and unacked, so take ours off."""
        self.write_acks()
        acked = self._deliveries - len(self._unacked)
        answer = super().declare_queue(Queue(queue), passive=True)

        def correct() -> None:
            if not self.error and queue in self._queues.values():
                held = self._deliveries - acked
                answer.value.message_count = max(0, answer.value.message_count - held)

        answer.waiters.append(correct)
        return answer

    def delete_queue(self, queue: str) -> Promise[Any]:
        self._queues.clear()
        # Revoking a will also empties its holder, or that would still send the notice.
        if queue == self._will_queue:
            self._send(spec.Queue.Purge(0, qpid.will_holder(queue).name, nowait=True))
        return super().delete_queue(queue)

    def bind(self, queue: str, exchange: str, *keys: str) -> Promise[Any]:
        # Qpid's default exchange prefers an exchange to a queue of the same name, and drops the
        # key. So the empty key must lead from such an exchange to the queue.
        if queue == exchange:
            keys = (*keys, "")
        return super().bind(queue, exchange, *keys)

    def unbind(self, queue: str, exchange: str, key: str) -> Promise[Any]:
        """Bind first, since Qpid closes the channel if there is no such binding."""
        super().bind(queue, exchange, key)
        return super().unbind(queue, exchange, key)

    def declare_sentinel(self, sentinel: Exchange, exchange: str) -> Promise[Any]:
        """Qpid binds no exchanges, but refuses to delete one that is the alternate of another."""
        arguments = qpid.alternate(exchange)
        return self._request(
            spec.Exchange.Declare(
                0, sentinel.name, sentinel.type, durable=True, arguments=arguments
            )
        )

    def bind_exchange(self, destination: str, source: str) -> Promise[Any]:
        """Only a sentinel is bound, and its declare has done that. So just check that it exists."""
        return self.declare_exchange(Exchange(source, "fanout"), passive=True)

    # Consuming

    _consumer_arguments = staticmethod(qpid.consumer_priority)

    def consume(
        self, queue: str, on_delivery: Callable[[Delivery], None], **options: Any
    ) -> tuple[str, Promise[Any]]:
        def deliver(delivery: Delivery) -> None:
            if not auto_ack:
                self._deliveries += 1
            on_delivery(self._restate(delivery))

        auto_ack = options.get("auto_ack", False)
        # Only a server asks to hear of a cancel, and servers share their queues.
        if options.get("on_cancel"):
            self._is_shared = True
            self.declare_queue(Queue(queue), passive=True)
        tag, started = super().consume(queue, deliver, **options)
        if not started.done:
            self._queues[tag] = queue
        return tag, started

    def cancel(self, tag: str) -> Promise[Any]:
        self._queues.pop(tag, None)
        return super().cancel(tag)

    def check_queues(self) -> None:
        """Have Qpid close the channel if a consumer's queue is gone, since it cancels nobody.

        Another server may have declared a shared queue anew, so its name proves nothing. A bind
        with no name means the very queue that was last declared on the channel.
        """
        for queue in self._queues.values():
            if self._is_shared:
                self.bind("", NOTICES, notice_key("unused"))
            else:
                super().declare_queue(Queue(queue), passive=True)

    def _restate(self, delivery: Delivery) -> Delivery:
        """The delivery as RabbitMQ would have made it."""
        if delivery.body == WILL:
            return replace(delivery, exchange=NOTICES.encode())
        if delivery.properties[0] & _HAS_EXPIRATION:
            properties: Any = spec.BasicProperties()
            # Properties that cannot be read are passed on. Their reader will say what is wrong.
            with contextlib.suppress(Exception):
                properties.decode(delivery.properties)
                expires_at = int(properties.expiration)
                left = self._owner.broker_clock.millis_until(expires_at, monotonic())
                properties.expiration = str(left)
                return replace(delivery, properties=b"".join(properties.encode()))
        return delivery

    # Publishing

    def publish(self, exchange: bytes, message: Message, now: float) -> None:
        """Queue the frames of a message, and remember it until it is confirmed.

        Qpid takes an expiration as a time on its own clock.
        """
        if self._limits.has_refusals and self._refuses(_publishing(exchange, message.key)):
            return
        expiration = None
        if message.deadline is not None:
            expiration = self._owner.broker_clock.millis_at(message.deadline)
        self._output.frames += frames.publish(
            self.number,
            exchange,
            message.key,
            message.mandatory,
            frames.properties(message.persistent, expiration, message.headers),
            message.body,
            self._output.body_frame_bytes,
        )
        serial = next(self._owner.serials)
        tag = next(self._confirm_tags)
        sent = _SentMessage(serial, tag, exchange, message.key, message.body, message.mandatory)
        self._unconfirmed[tag] = sent

    def publish_to_all_keys(self, exchange: bytes, message: Message) -> int:
        """Each copy is a publish of its own, since Qpid may hang up over any one key."""
        keys = [message.key, *message.more_keys]
        for key in keys:
            self.publish(exchange, Message(key, message.body), monotonic())
        return len(keys)

    def _receive_confirm(self, tag: int, multiple: bool, ack: bool) -> None:
        """Qpid confirms messages singly. It nacks one that no queue takes, and then returns it."""
        sent = self._unconfirmed.pop(tag)
        if not ack and sent.mandatory:
            self._nacked.append(sent)
        else:
            self.on_confirm(tag, False, ack)

    def _receive_message(self, method: bytes, body: bytes) -> None:
        if method[:4] != frames.RETURN:
            super()._receive_message(method, body)
            return
        key = frames.read_returned_key(method)
        sent = next(each for each in self._nacked if each.key == key and each.body == body)
        self._nacked.remove(sent)
        # RabbitMQ returns and acks a message that has no queue, and nacks one whose queue is full.
        reply_code = int.from_bytes(method[4:6], "big")
        has_no_queue = reply_code == qpid.NO_ROUTE
        if has_no_queue:
            self.on_return(key, body)
        self.on_confirm(sent.tag, False, has_no_queue)

    # Refusals

    def _request(self, request: Any) -> Promise[Any]:
        """If Qpid has hung up over such a request, close the channel and do not send it again."""
        if self._limits.has_refusals:
            refusal = self._limits.refusal(_asking(request), monotonic())
            if refusal:
                self._close(refusal)
        answer = super()._request(request)
        if not answer.done:
            self._requests[answer] = _SentRequest(next(self._owner.serials), request)
            answer.waiters.append(lambda: self._forget_request(answer))
        return answer

    def _refuses(self, publishing: bytes) -> bool:
        """If the broker would hang up over a message, close the channel once the sender is done."""
        if self._is_refused:
            return True
        refusal = self._limits.refusal(publishing, monotonic())
        if refusal:
            self._is_refused = True
            Timer(self._timers, lambda: self._close(refusal)).set(0)
        return self._is_refused

    def _forget_request(self, answer: Promise[Any]) -> None:
        del self._requests[answer]

    def oldest_unanswered(self, method: int) -> float:
        """The serial of the first request with this method id that the broker has not answered."""
        if self.error:
            return math.inf
        if method == spec.Basic.Publish.INDEX:
            return next((sent.serial for sent in self._unconfirmed.values()), math.inf)
        request = self._oldest_request(method)
        return request.serial if request else math.inf

    def _oldest_request(self, method: int) -> _SentRequest | None:
        for request in self._requests.values():
            if method == request.method.INDEX:
                return request
        return None

    def refused(self, method: int, code: int, text: str) -> None:
        """The broker is hanging up because of that request. It is not made again for a while."""
        if method == spec.Basic.Publish.INDEX:
            sent = next(iter(self._unconfirmed.values()))
            request = _publishing(sent.exchange, sent.key)
            refusal = qpid.forbidden_publish(text, sent.exchange, sent.key)
        else:
            oldest = self._oldest_request(method)
            assert oldest
            request = _asking(oldest.method)
            refusal = qpid.refusal(code, text)
        self._limits.learn_refusal(request, refusal, monotonic())
        self.release(refusal)

    def _receive_control(self, method: Any) -> None:
        if method.NAME == "Channel.Flow":
            self._send(spec.Channel.FlowOk(method.active))
            self._owner.on_flow(self, method.active)
            return
        if method.NAME == "Channel.Close":
            refusal = qpid.refusal(method.reply_code, frames.reply_text(method))
            method.reply_code = refusal.code
            method.reply_text = str(refusal)
        super()._receive_control(method)


def _publishing(exchange: bytes, key: bytes) -> bytes:
    """What a publish is remembered by, if Qpid hangs up over it."""
    return _likeness(b"%b\0%b" % (exchange, key))


def _asking(request: Any) -> bytes:
    """What any other request is remembered by."""
    return _likeness(frames.method(0, request))


def _likeness(request: bytes) -> bytes:
    """Rights go by patterns of names, so the random part of a private name makes no difference."""
    return _RANDOM_PART.sub(rb"\1", request)
