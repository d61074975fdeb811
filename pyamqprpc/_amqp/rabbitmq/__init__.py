"""The dialect: all that is particular to RabbitMQ and not part of AMQP 0-9-1.

This module has its error texts, arguments and headers, and does no I/O. ``shielded_cancel`` and
``last_acks`` have the two procedures that it needs.

Any broker but Qpid is taken for RabbitMQ. It needs confirms and returns, cancel and blocked
notices, consumer priorities, a prefetch for each consumer, expiry and length limits with
dead-lettering, and exchanges that are bound to exchanges or auto-deleted.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Arguments = dict[str, object]

# The header in which a quorum queue counts the deliveries of a message.
DELIVERY_COUNT = "x-delivery-count"
# The header that gives a message further routing keys. Unlike `CC` it is not passed on to
# consumers, which spares the broker some work.
MORE_KEYS = "BCC"
# The most routing keys of one message. Its headers must fit in one frame, or the broker hangs up.
# With this many keys of the greatest length, they fit in the smallest frame that AMQP allows.
MAX_KEYS = 16
# The header that holds a delivery's place in its stream.
STREAM_OFFSET = "x-stream-offset"


def is_supported(product: str) -> bool:
    """Whether the library is meant for a broker of this name and version."""
    return _version(product) >= (3, 10)


def needs_persistent_requests(product: str) -> bool:
    """Whether a transient message can keep its queue from ever flagging a redelivery again.

    A durable classic queue flags what lies below a counter, which only steps from one message to
    the next. If a clean restart drops a transient message that was waiting, the counter stays at
    that gap for good. RabbitMQ 3.10 and 4.0 have this fault, and 4.3 does not.
    """
    return (3, 10) <= _version(product) < (4, 3)


def has_unsafe_auto_delete(product: str) -> bool:
    """Whether a bind that crosses an exchange's auto-deletion can ruin that name for good.

    With Khepri, RabbitMQ 4.0 and 4.3 then drop each connection that declares the exchange. A
    broker does not say whether it uses Khepri.
    """
    return _version(product) >= (4, 0)


def routes_more_keys_quickly(product: str) -> bool:
    """Whether one message with ``MORE_KEYS`` costs the broker less than a copy for each key.

    For a message with several keys, RabbitMQ 3.10 searches every binding of the exchange.
    """
    return _version(product) >= (4, 0)


def _version(product: str) -> tuple[int, ...]:
    """The major and minor version. For another broker it is empty, and so below any version."""
    match = re.match(r"RabbitMQ (\d+)\.(\d+)", product)
    if match is None:
        return ()
    return (int(match[1]), int(match[2]))


# Error texts. The reply codes alone do not tell these cases apart.


def refuses_login(text: str) -> bool:
    """Whether the credentials or the vhost were refused, unless ``is_limit`` holds."""
    return bool(re.search("ACCESS_REFUSED|NOT_ALLOWED", text))


def is_limit(text: str) -> bool:
    """Whether a limit on connections or queues was reached, which may pass."""
    return bool(re.search(r"limit[^:]* \(?\d+\)? is reached", text))


def channel_limit(text: str) -> int | None:
    """The limit on the channels of a user or a node, if that closed the connection."""
    match = re.search(r"number of channels opened .* limit of \(?(\d+)", text)
    return int(match[1]) if match else None


def consumer_limit(text: str) -> int | None:
    """The limit on the consumers of one channel, if that closed the connection."""
    match = re.search(r"reached maximum \((\d+)\) of consumers per channel", text)
    return int(match[1]) if match else None


def forbids_key(text: str, key: bytes) -> bool:
    """Whether a channel was closed for this routing key. The broker cuts a long text short."""
    _, found, rest = text.partition("access to topic '")
    quoted = f"{key.decode(errors='replace')}' in exchange '"
    if not found:
        return False
    # A text that was cut ends in dots, perhaps after half a character.
    return rest.startswith(quoted) or quoted.startswith(rest.rstrip(".\ufffd"))


def forbids_transient_queues(text: str) -> bool:
    return "transient_nonexcl_queues" in text


def differs_in_durability(text: str) -> bool:
    """Whether a declare failed because the existing queue or exchange has the other durability."""
    return "inequivalent arg 'durable'" in text


def has_no_type(text: str) -> bool:
    """Whether a declare failed because the existing queue states no type, and so is classic."""
    return bool(re.search("inequivalent arg 'x-queue-type'.* but current is none", text))


def consumer_timeout(text: str) -> float | None:
    """The seconds for which a delivery may be held, if exceeding them closed the channel."""
    match = re.search(r"Timeout value used: (\d+) ms", text)
    return int(match[1]) / 1000 if match else None


def lacks_exchange(text: str) -> bool:
    """Whether a publishing channel was closed because its exchange is gone."""
    return "NOT_FOUND" in text


def refused_size(text: str) -> int | None:
    """The size of the message that was over the broker's limit, if that closed the channel."""
    match = re.search(r"message size (\d+) is larger", text)
    return int(match[1]) if match else None


# Arguments of queues and consumers.


def queue_type(*, quorum: bool) -> Arguments:
    """A queue that states no type gets the vhost's default, which may be either."""
    return {"x-queue-type": "quorum" if quorum else "classic"}


def stream(max_age: int) -> Arguments:
    """A stream drops messages that are older than ``max_age`` seconds, unless that is 0."""
    arguments: Arguments = {"x-queue-type": "stream"}
    if max_age:
        arguments["x-max-age"] = f"{max_age}s"
    return arguments


def stream_offset(start: object) -> Arguments:
    """Where a consumer of a stream starts: at an offset, at a datetime, or at ``"last"``."""
    return {STREAM_OFFSET: start}


def is_quorum(arguments: Mapping[str, object]) -> bool:
    return arguments.get("x-queue-type") == "quorum"


def quorum_limits(deliveries: int, messages_in_memory: int, bytes_in_memory: int) -> Arguments:
    """A limit of 0 is left out."""
    limits = {
        "x-delivery-limit": deliveries,
        "x-max-in-memory-length": messages_in_memory,
        "x-max-in-memory-bytes": bytes_in_memory,
    }
    return {name: limit for name, limit in limits.items() if limit}


def wait_for_lost_node(seconds: float) -> Arguments:
    """How long a quorum queue leaves its deliveries with the consumers of a node that is gone.

    RabbitMQ 4.3 waits 60 s by default. Earlier releases do not wait, and ignore this.
    """
    return {"x-consumer-disconnected-timeout": round(seconds * 1000)}


def mirrored() -> Arguments:
    return {"x-ha-policy": "all"}


def expires(seconds: float) -> Arguments:
    """The broker deletes the queue once it has been unused for this long."""
    return {"x-expires": round(seconds * 1000)}


def message_ttl(seconds: float) -> Arguments:
    return {"x-message-ttl": round(seconds * 1000)}


def max_length(messages: int, size: int) -> Arguments:
    """Past either limit the queue drops its oldest messages."""
    return {"x-max-length": messages, "x-max-length-bytes": size, "x-overflow": "drop-head"}


def bounded(messages: int, size: int) -> Arguments:
    """Past either limit the queue nacks new messages."""
    return max_length(messages, size) | {"x-overflow": "reject-publish"}


def dead_letter(exchange: str, key: str | None = None) -> Arguments:
    """Where the queue's expired messages go. With no key, each keeps its own."""
    arguments: Arguments = {"x-dead-letter-exchange": exchange}
    if key is not None:
        arguments["x-dead-letter-routing-key"] = key
    return arguments


def consumer_priority(priority: int) -> Arguments:
    """A queue delivers to a lower priority only while the higher ones have no room."""
    return {"x-priority": priority} if priority else {}


# The same arguments as a broker reads them, for ``memory://``.


class QueueRules(NamedTuple):
    """Times are in seconds. What the arguments do not limit is infinite."""

    expires: float
    ttl: float
    max_length: float
    max_bytes: float
    rejects_overflow: bool
    dead_letter_exchange: str | None
    dead_letter_key: str | None


def queue_rules(arguments: Mapping[str, Any]) -> QueueRules:
    return QueueRules(
        expires=arguments.get("x-expires", math.inf) / 1000,
        ttl=arguments.get("x-message-ttl", math.inf) / 1000,
        max_length=arguments.get("x-max-length", math.inf),
        max_bytes=arguments.get("x-max-length-bytes", math.inf),
        rejects_overflow=arguments.get("x-overflow") == "reject-publish",
        dead_letter_exchange=arguments.get("x-dead-letter-exchange"),
        dead_letter_key=arguments.get("x-dead-letter-routing-key"),
    )


def priority_of(arguments: Mapping[str, Any]) -> int:
    return int(arguments.get("x-priority", 0))
