"""What the driver's two sides take from oslo.messaging: its JSON, and its names for queues."""

import json
from typing import Any

import oslo_messaging
from oslo_messaging._drivers import amqpdriver
from oslo_serialization import jsonutils

from pyamqprpc._amqp.entities import Queue
from pyamqprpc._base import exact_json
from pyamqprpc._config.flags import Flags
from pyamqprpc._errors import ConfigError
from pyamqprpc._rpc import topology

MAX_NAME_BYTES = 255  # This is AMQP's limit for queues, exchanges and routing keys.
CONTEXT_PREFIX = "_context_"  # Each entry of a context travels under a key with this prefix.

_convert_and_encode = json.JSONEncoder(separators=(",", ":"), default=jsonutils.to_primitive).encode


def encode(value: Any) -> bytes:
    """Return a value as JSON, with oslo's own conversions of datetimes, sets and the rest."""
    # For speed, a value that needs no conversion is spared the standard library's encoder.
    return exact_json.encode_if_plain(value) or _convert_and_encode(value).encode()


def topic_and_address(target: Any, exchange: str) -> tuple[str, str]:
    """Return the names that an oslo ``Target`` stands for.

    The address is both a routing key and a queue's name. oslo allows any text that AMQP can carry.
    """
    topic = f"{target.topic}"
    address = f"{topic}.{target.server}" if target.server else topic
    if len(topic.encode()) > topology.MAX_TOPIC_BYTES:
        text = f"A topic has {topology.MAX_TOPIC_BYTES} bytes at most"
        raise oslo_messaging.InvalidTarget(text, target)
    if max(len(address.encode()), len(exchange.encode())) > MAX_NAME_BYTES:
        text = f"AMQP's names have {MAX_NAME_BYTES} bytes at most"
        raise oslo_messaging.InvalidTarget(text, target)
    return topic, address


def next_managed_queue(prefix: str, options: Any, flags: Flags) -> Queue:
    """Return the next reply or fanout queue of this service, as ``use_queue_manager`` names them.

    oslo's queue manager numbers the queues of a service's processes, and starts again from 1 after
    a restart. It waits for a file lock, so the I/O thread must not call this.
    """
    manager = amqpdriver.QManager(hostname=options.hostname, processname=options.processname)
    name = f"{prefix}_{manager.get()}"
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ConfigError(
            f"use_queue_manager gives the name {name!r}, which is over AMQP's limit of "
            f"{MAX_NAME_BYTES} bytes: shorten hostname or processname"
        )
    return topology.managed_queue(name, flags)
