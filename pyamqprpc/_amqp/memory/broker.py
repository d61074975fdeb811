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


class Published(NamedTuple):
    exchange: str
    key: str
    properties: bytes
    body: bytes


@dataclass
class Entry:
    """A message in one queue."""

    message: Published
    number: int  # its place, to which it returns when it is requeued
    expires_at: float
    redelivered: bool = False


@dataclass(eq=False)
class Consumer:
    queue: "Queue"
    priority: int
    room: float  # how many more deliveries its prefetch allows
    deliver: Callable[["Consumer", Entry], None]
    on_queue_deleted: Callable[[], None]


@dataclass(eq=False)
class _Destination:
    sources: set[tuple["Exchange", str]] = field(default_factory=set, init=False)  # with the keys


@dataclass(eq=False)
class Exchange(_Destination):
    declared: entities.Exchange
    bindings: dict[str, dict[_Destination, None]] = field(default_factory=dict)  # by key
    wildcards: dict[str, re.Pattern[str]] = field(default_factory=dict)  # of a topic exchange

    def matching(self, key: str) -> Iterator[_Destination]:
        keys = list(self.bindings) if self.declared.type == "fanout" else [key]
        keys += [each for each, pattern in self.wildcards.items() if pattern.fullmatch(f".{key}")]
        for each in keys:
            yield from self.bindings.get(each, ())


@dataclass(eq=False)
class Queue(_Destination):
    declared: entities.Queue
    rules: rabbitmq.QueueRules
    owner: object  # the session that it is exclusive to, or None
    used_at: float
    ready: deque[Entry] = field(default_factory=deque)
    ready_bytes: int = 0
    published: int = 0  # how many messages it has ever taken
    consumers: list[Consumer] = field(default_factory=list)  # the one that was served last is last

    @property
    def due(self) -> float:
        """When it or its first message expires. Other messages expire once they are first."""
        unused_until = math.inf if self.consumers else self.used_at + self.rules.expires
        return min(unused_until, self.ready[0].expires_at if self.ready else math.inf)

    def take(self) -> Entry:
        entry = self.ready.popleft()
        self.ready_bytes -= len(entry.message.body)
        return entry


class Broker:
    """Its methods raise ``Refused`` where RabbitMQ would close the channel."""

    def __init__(self) -> None:
        self.due = math.inf  # call `advance` no later than this
        self._now = 0.0
        self._queues: dict[str, Queue] = {}
        self._exchanges: dict[str, Exchange] = {}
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

    def exchange(self, name: str) -> Exchange:
        if name not in self._exchanges:
            raise Refused(NOT_FOUND, f"NOT_FOUND - no exchange '{name}'")
        return self._exchanges[name]

    def queue(self, name: str, session: object) -> Queue:
        queue = self._queues.get(name)
        if queue is None:
            raise Refused(NOT_FOUND, f"NOT_FOUND - no queue '{name}'")
        if queue.owner not in (None, session):
            raise Refused(entities.RESOURCE_LOCKED, f"RESOURCE_LOCKED - '{name}' is exclusive")
        queue.used_at = self._now
        return queue

    def declare_exchange(self, wanted: entities.Exchange) -> None:
        _require_same(self._exchanges.setdefault(wanted.name, Exchange(wanted)).declared, wanted)

    def declare_queue(self, wanted: entities.Queue, session: object) -> Queue:
        wanted = wanted._replace(arguments=rabbitmq.queue_type(quorum=False) | {**wanted.arguments})
        if wanted.name not in self._queues:
            rules, owner = rabbitmq.queue_rules(wanted.arguments), wanted.exclusive and session
            self._queues[wanted.name] = Queue(wanted, rules, owner or None, self._now)
        queue = self.queue(wanted.name, session)
        _require_same(queue.declared, wanted)
        self.due = min(self.due, queue.due)
        return queue

    def delete_queue(self, queue: Queue) -> None:
        if self._queues.get(queue.declared.name) is queue:
            del self._queues[queue.declared.name]
            while queue.consumers:
                queue.consumers.pop().on_queue_deleted()
            self._unbind_all(queue)

    def delete_exchange(self, name: str) -> None:
        if exchange := self._exchanges.pop(name, None):
            for key, destinations in list(exchange.bindings.items()):
                for destination in list(destinations):
                    self.unbind(destination, exchange, key)
            self._unbind_all(exchange)

    def delete_queues_of(self, session: object) -> None:
        for queue in [queue for queue in self._queues.values() if queue.owner is session]:
            self.delete_queue(queue)

    def bind(self, destination: _Destination, source: Exchange, key: str) -> None:
        source.bindings.setdefault(key, {})[destination] = None
        destination.sources.add((source, key))
        words = key.split(".")
        if source.declared.type == "topic" and {"*", "#"} & set(words):
            wild = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
            pattern = "".join(wild.get(word) or re.escape(f".{word}") for word in words)
            source.wildcards[key] = re.compile(pattern)

    def unbind(self, destination: _Destination, source: Exchange, key: str) -> None:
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

    def publish(self, message: Published) -> list[bool]:
        """Route a message, and return for each queue that it reached whether that took it."""
        timeout, headers = frames.read_properties(message.properties)
        keys = [message.key, *headers.get(rabbitmq.MORE_KEYS, ())]
        reached: dict[_Destination, None] = {}
        if not message.exchange:
            reached = {self._queues[key]: None for key in keys if key in self._queues}
        exchanges = [self.exchange(message.exchange)]
        for exchange in exchanges:  # it grows, as exchanges may be bound to exchanges
            for destination in (each for key in keys for each in exchange.matching(key)):
                if isinstance(destination, Exchange) and destination not in exchanges:
                    exchanges.append(destination)
                reached[destination] = None
        ttl = math.inf if timeout is None else timeout
        return [self._enqueue(each, message, ttl) for each in reached if isinstance(each, Queue)]

    def _enqueue(self, queue: Queue, message: Published, ttl: float) -> bool:
        rules, size = queue.rules, len(message.body)
        is_full = len(queue.ready) >= rules.max_length or queue.ready_bytes + size > rules.max_bytes
        if rules.rejects_overflow and is_full:
            return False
        queue.published += 1
        queue.ready.append(Entry(message, queue.published, self._now + min(ttl, rules.ttl)))
        queue.ready_bytes += size
        self.dispatch(queue)
        while len(queue.ready) > rules.max_length or queue.ready_bytes > rules.max_bytes:
            self._dead_letter(queue, queue.take().message)
        return True

    def requeue(self, queue: Queue, entries: list[Entry]) -> None:
        for entry in entries:
            entry.redelivered = True
            queue.ready_bytes += len(entry.message.body)
        queue.ready = deque(sorted([*entries, *queue.ready], key=lambda entry: entry.number))
        self.dispatch(queue)

    def dispatch(self, queue: Queue) -> None:
        """Deliver all that the queue's consumers have room for."""
        if self._queues.get(queue.declared.name) is not queue:
            return
        while queue.ready:
            if queue.ready[0].expires_at < self._now:
                self._dead_letter(queue, queue.take().message)
            elif willing := [consumer for consumer in queue.consumers if consumer.room > 0]:
                consumer = max(willing, key=lambda consumer: consumer.priority)
                queue.consumers.remove(consumer)
                queue.consumers.append(consumer)
                consumer.deliver(consumer, queue.take())
            else:
                break
        self.due = min(self.due, queue.due)

    def _dead_letter(self, queue: Queue, message: Published) -> None:
        exchange, key = queue.rules.dead_letter_exchange, queue.rules.dead_letter_key
        if exchange is not None and exchange in self._exchanges:
            properties = frames.without_expiration(message.properties)
            self.publish(Published(exchange, key or message.key, properties, message.body))

    def cancel(self, consumer: Consumer) -> None:
        queue = consumer.queue
        if consumer in queue.consumers:
            queue.consumers.remove(consumer)
            queue.used_at = self._now
            self.due = min(self.due, queue.due)
            if queue.declared.auto_delete and not queue.consumers:
                self.delete_queue(queue)


def _require_same(
    existing: entities.Exchange | entities.Queue, wanted: entities.Exchange | entities.Queue
) -> None:
    for name, old, new in zip(wanted._fields, existing, wanted, strict=True):
        if old != new:
            raise Refused(
                PRECONDITION_FAILED,
                f"PRECONDITION_FAILED - inequivalent arg '{name}' for '{wanted.name}'",
            )
