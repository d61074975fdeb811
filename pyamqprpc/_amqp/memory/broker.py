"""The exchanges and queues of a ``memory://`` broker, which behave as RabbitMQ's classic ones do.

One lock guards all of it, and the time is handed in.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pyamqprpc._amqp import entities, frames, rabbitmq
from pyamqprpc._amqp.entities import NOT_FOUND, NOTICES, PRECONDITION_FAILED, Refused


class PublishedMessage(NamedTuple):
    exchange: str
    key: str
    properties: bytes
    body: bytes


@dataclass
class QueuedMessage:
    """A message in one queue."""

    message: PublishedMessage
    # The message's place in the queue, to which it returns when it is requeued.
    number: int
    expires_at: float
    redelivered: bool = False


@dataclass(eq=False)
class MemoryConsumer:
    queue: "MemoryQueue"
    priority: int
    # The number of further deliveries that the consumer's prefetch allows.
    room: float
    deliver: Callable[["MemoryConsumer", QueuedMessage], None]
    on_queue_deleted: Callable[[], None]


@dataclass(eq=False)
class _Destination:
    """What can be bound to an exchange: a queue, or another exchange."""

    # The exchange and the key of each binding that leads here.
    sources: set[tuple["MemoryExchange", str]] = field(default_factory=set, init=False)


@dataclass(eq=False)
class MemoryExchange(_Destination):
    declared: entities.Exchange
    # The destinations of each binding key, in the order of binding.
    bindings: dict[str, dict[_Destination, None]] = field(default_factory=dict)
    # A topic exchange has a pattern for each binding key with a wildcard.
    wildcards: dict[str, re.Pattern[str]] = field(default_factory=dict)

    def matching(self, key: str) -> Iterator[_Destination]:
        """The destinations of a message with this routing key."""
        binding_keys = list(self.bindings) if self.declared.type == "fanout" else [key]
        for binding_key, pattern in self.wildcards.items():
            if pattern.fullmatch(f".{key}"):
                binding_keys.append(binding_key)
        for binding_key in binding_keys:
            yield from self.bindings.get(binding_key, ())


@dataclass(eq=False)
class MemoryQueue(_Destination):
    declared: entities.Queue
    rules: rabbitmq.QueueRules
    # The session to which the queue is exclusive, or None.
    owner: object
    # The time of the last use, from which a queue without consumers expires.
    used_at: float
    # The messages that wait for a consumer, and the sum of their bodies' sizes.
    ready: deque[QueuedMessage] = field(default_factory=deque)
    ready_bytes: int = 0
    # The number of messages that the queue has taken in all.
    published: int = 0
    # Consumers take turns, so the one that was served last moves to the end.
    consumers: list[MemoryConsumer] = field(default_factory=list)

    @property
    def due(self) -> float:
        """When it or its first message expires. Other messages expire once they are first."""
        unused_until = math.inf if self.consumers else self.used_at + self.rules.expires
        if not self.ready:
            return unused_until
        return min(unused_until, self.ready[0].expires_at)

    def take(self) -> QueuedMessage:
        entry = self.ready.popleft()
        self.ready_bytes -= len(entry.message.body)
        return entry


class MemoryBroker:
    """The exchanges, queues and bindings of one broker, and the routing between them.

    Its methods raise ``Refused`` where RabbitMQ would close the channel.
    """

    def __init__(self) -> None:
        # `advance` must be called no later than this.
        self.due = math.inf
        # The time that `advance` was last given.
        self._now = 0.0
        self._queues: dict[str, MemoryQueue] = {}
        self._exchanges: dict[str, MemoryExchange] = {}
        for name in ("", NOTICES):
            self.declare_exchange(entities.Exchange(name, "direct", durable=True))

    def advance(self, now: float) -> None:
        """Set the time, and let what is due expire. Call it before any other method."""
        self._now = now
        if now >= self.due:
            self.due = math.inf
            for queue in list(self._queues.values()):
                if not queue.consumers and now >= queue.used_at + queue.rules.expires:
                    self.delete_queue(queue)
                else:
                    self.dispatch(queue)

    # Exchanges, queues and bindings

    def exchange(self, name: str) -> MemoryExchange:
        """The exchange of this name. Raises ``Refused`` if there is none."""
        if name not in self._exchanges:
            raise Refused(NOT_FOUND, f"NOT_FOUND - no exchange '{name}'")
        return self._exchanges[name]

    def queue(self, name: str, session: object) -> MemoryQueue:
        """The queue of this name, which now counts as used. Raises ``Refused`` like a declare."""
        queue = self._queues.get(name)
        if queue is None:
            raise Refused(NOT_FOUND, f"NOT_FOUND - no queue '{name}'")
        if queue.owner not in (None, session):
            raise Refused(entities.RESOURCE_LOCKED, f"RESOURCE_LOCKED - '{name}' is exclusive")
        queue.used_at = self._now
        return queue

    def declare_exchange(self, wanted: entities.Exchange) -> None:
        exchange = self._exchanges.setdefault(wanted.name, MemoryExchange(wanted))
        _require_same(exchange.declared, wanted)

    def declare_queue(self, wanted: entities.Queue, session: object) -> MemoryQueue:
        # A queue that states no type is classic.
        arguments = rabbitmq.queue_type(quorum=False) | dict(wanted.arguments)
        wanted = wanted._replace(arguments=arguments)
        if wanted.name not in self._queues:
            rules = rabbitmq.queue_rules(wanted.arguments)
            owner = session if wanted.exclusive else None
            self._queues[wanted.name] = MemoryQueue(wanted, rules, owner, self._now)
        queue = self.queue(wanted.name, session)
        _require_same(queue.declared, wanted)
        self.due = min(self.due, queue.due)
        return queue

    def delete_queue(self, queue: MemoryQueue) -> None:
        if self._queues.get(queue.declared.name) is queue:
            del self._queues[queue.declared.name]
            while queue.consumers:
                queue.consumers.pop().on_queue_deleted()
            self._unbind_all(queue)

    def delete_exchange(self, name: str) -> None:
        exchange = self._exchanges.pop(name, None)
        if exchange:
            for key, destinations in list(exchange.bindings.items()):
                for destination in list(destinations):
                    self.unbind(destination, exchange, key)
            self._unbind_all(exchange)

    def delete_queues_of(self, session: object) -> None:
        for queue in list(self._queues.values()):
            if queue.owner is session:
                self.delete_queue(queue)

    def bind(self, destination: _Destination, source: MemoryExchange, key: str) -> None:
        source.bindings.setdefault(key, {})[destination] = None
        destination.sources.add((source, key))
        words = key.split(".")
        if source.declared.type == "topic" and ("*" in words or "#" in words):
            source.wildcards[key] = re.compile("".join(map(_word_pattern, words)))

    def unbind(self, destination: _Destination, source: MemoryExchange, key: str) -> None:
        if (source, key) not in destination.sources:
            return
        destination.sources.remove((source, key))
        del source.bindings[key][destination]
        if not source.bindings[key]:
            del source.bindings[key]
            source.wildcards.pop(key, None)
        if source.declared.auto_delete and not source.bindings:
            self.delete_exchange(source.declared.name)

    def _unbind_all(self, destination: _Destination) -> None:
        for source, key in list(destination.sources):
            self.unbind(destination, source, key)

    # Messages

    def publish(self, message: PublishedMessage) -> list[bool]:
        """Route a message, and return for each queue that it reached whether that took it."""
        timeout = frames.read_properties(message.properties).timeout
        ttl = math.inf if timeout is None else timeout
        taken = []
        for queue in self._route(message.exchange, message.key):
            taken.append(self._enqueue(queue, message, ttl))
        return taken

    def _route(self, exchange_name: str, key: str) -> list[MemoryQueue]:
        """The queues that a routing key leads to, each of them once."""
        reached: dict[_Destination, None] = {}
        # The default exchange routes by the names of the queues.
        if exchange_name == "" and key in self._queues:
            reached[self._queues[key]] = None
        # This list grows as we go through it, since exchanges may be bound to exchanges.
        exchanges = [self.exchange(exchange_name)]
        for exchange in exchanges:
            for destination in exchange.matching(key):
                reached[destination] = None
                if isinstance(destination, MemoryExchange) and destination not in exchanges:
                    exchanges.append(destination)
        return [destination for destination in reached if isinstance(destination, MemoryQueue)]

    def _enqueue(self, queue: MemoryQueue, message: PublishedMessage, ttl: float) -> bool:
        rules = queue.rules
        size = len(message.body)
        is_full = len(queue.ready) >= rules.max_length or queue.ready_bytes + size > rules.max_bytes
        if rules.rejects_overflow and is_full:
            return False
        queue.published += 1
        expires_at = self._now + min(ttl, rules.ttl)
        queue.ready.append(QueuedMessage(message, queue.published, expires_at))
        queue.ready_bytes += size
        self.dispatch(queue)
        while len(queue.ready) > rules.max_length or queue.ready_bytes > rules.max_bytes:
            self._dead_letter(queue, queue.take().message)
        return True

    def requeue(self, queue: MemoryQueue, entries: list[QueuedMessage]) -> None:
        for entry in entries:
            entry.redelivered = True
            queue.ready_bytes += len(entry.message.body)
        queue.ready = deque(sorted([*entries, *queue.ready], key=lambda entry: entry.number))
        self.dispatch(queue)

    def dispatch(self, queue: MemoryQueue) -> None:
        """Deliver all that the queue's consumers have room for."""
        if self._queues.get(queue.declared.name) is not queue:
            return
        while queue.ready:
            if queue.ready[0].expires_at < self._now:
                self._dead_letter(queue, queue.take().message)
                continue
            willing = [consumer for consumer in queue.consumers if consumer.room > 0]
            if not willing:
                break
            consumer = max(willing, key=lambda consumer: consumer.priority)
            queue.consumers.remove(consumer)
            queue.consumers.append(consumer)
            consumer.deliver(consumer, queue.take())
        self.due = min(self.due, queue.due)

    def _dead_letter(self, queue: MemoryQueue, message: PublishedMessage) -> None:
        exchange = queue.rules.dead_letter_exchange
        key = queue.rules.dead_letter_key or message.key
        if exchange is not None and exchange in self._exchanges:
            properties = frames.without_expiration(message.properties)
            self.publish(PublishedMessage(exchange, key, properties, message.body))

    def cancel(self, consumer: MemoryConsumer) -> None:
        queue = consumer.queue
        if consumer in queue.consumers:
            queue.consumers.remove(consumer)
            queue.used_at = self._now
            self.due = min(self.due, queue.due)
            if queue.declared.auto_delete and not queue.consumers:
                self.delete_queue(queue)


def _word_pattern(word: str) -> str:
    """A regex for one word of a topic's binding key. It matches the dot before each word too."""
    if word == "*":
        return r"\.[^.]*"
    if word == "#":
        return r"(\.[^.]*)*"
    return re.escape(f".{word}")


def _require_same(
    existing: entities.Exchange | entities.Queue, wanted: entities.Exchange | entities.Queue
) -> None:
    for name, old, new in zip(wanted._fields, existing, wanted, strict=True):
        if old != new:
            raise Refused(
                PRECONDITION_FAILED,
                f"PRECONDITION_FAILED - inequivalent arg '{name}' for '{wanted.name}'",
            )
