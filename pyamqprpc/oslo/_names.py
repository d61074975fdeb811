"""The names that an oslo ``Target`` stands for."""

from typing import Any

import oslo_messaging

from pyamqprpc._rpc.topology import MAX_TOPIC_BYTES


def topic_and_address(target: Any, exchange: str) -> tuple[str, str]:
    """The address is a routing key and a queue. oslo allows any text that AMQP can carry."""
    topic = f"{target.topic}"
    address = f"{topic}.{target.server}" if target.server else topic
    if len(topic.encode()) > MAX_TOPIC_BYTES:
        raise oslo_messaging.InvalidTarget(f"A topic has {MAX_TOPIC_BYTES} bytes at most", target)
    if max(len(address.encode()), len(exchange.encode())) > 255:
        raise oslo_messaging.InvalidTarget("AMQP's names have 255 bytes at most", target)
    return topic, address
