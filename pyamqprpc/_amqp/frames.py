"""AMQP 0-9-1 frames. pika encodes the rare ones; those of every message are packed here."""

import functools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from pika import spec

from . import rabbitmq
from .message import Headers

# The kinds of frame.
METHOD = 1
HEADER = 2
BODY = 3

# The ids that begin the payloads of the methods that we read and write ourselves.
PUBLISH = spec.Basic.Publish.INDEX.to_bytes(4, "big")
DELIVER = spec.Basic.Deliver.INDEX.to_bytes(4, "big")
RETURN = spec.Basic.Return.INDEX.to_bytes(4, "big")
ACK = spec.Basic.Ack.INDEX.to_bytes(4, "big")
NACK = spec.Basic.Nack.INDEX.to_bytes(4, "big")

#: The start of a frame: its kind, its channel, and the size of its payload.
START = struct.Struct(">BHI")
#: A delivery tag, or the size of a body.
LONG = struct.Struct(">Q")
#: How many bytes a frame has besides its payload: the start, and one end byte.
OVERHEAD = START.size + 1

#: Where the payload of a header frame has the body's size. A class and a weight come before it.
BODY_SIZE_AT = 4
#: Where that payload has the properties, which take up the rest of it.
PROPERTIES_AT = BODY_SIZE_AT + LONG.size

# The byte that ends every frame.
_END = 0xCE
_END_BYTE = bytes([_END])
# The id of the class Basic, which begins the payload of each header frame.
_BASIC = 60
# The delivery mode of a message that the broker writes to disk.
_PERSISTENT = 2

# For speed, these layouts each pack several neighbouring fields in one call.
# The end of a frame, the start of a header frame, and its class, weight and body size.
_END_AND_HEADER = struct.Struct(">BBHIHHQ")
# The end of a frame, and the start of the next.
_END_AND_START = struct.Struct(">BBHI")
# A whole frame with an ack: the start, the method id, the tag, the flags, and the end.
_ACK = struct.Struct(">BHI4sQBB")
_ACK_PAYLOAD_BYTES = _ACK.size - OVERHEAD
# The start of a table that has only `MORE_KEYS`: the table's size, the length and the text of that
# name, the mark of an array, and the array's size.
_MORE_KEYS = rabbitmq.MORE_KEYS.encode()
_KEYS_TABLE = struct.Struct(f">IB{len(_MORE_KEYS)}scI")

# The payload of a publish: the method id, two unused bytes, two strings with their lengths, and
# the flags.
_PUBLISH_PAYLOAD = PUBLISH + b"\0\0%c%b%c%b%c"


class Properties(NamedTuple):
    """The properties of a delivery that we use."""

    #: The message's expiration, in seconds.
    timeout: float | None
    headers: dict[str, Any]


def _frame(kind: int, channel: int, payload: bytes) -> bytes:
    return START.pack(kind, channel, len(payload)) + payload + _END_BYTE


def method(channel: int, amqp_method: Any) -> bytes:
    """The frame for a method object of ``pika.spec``."""
    payload = struct.pack(">I", amqp_method.INDEX) + b"".join(amqp_method.encode())
    return _frame(METHOD, channel, payload)


def read_method(payload: bytes) -> Any:
    """The method object of ``pika.spec`` that a frame's payload holds."""
    method_id = int.from_bytes(payload[:4], "big")
    amqp_method = spec.methods[method_id]()
    amqp_method.decode(payload, 4)
    return amqp_method


def reply_text(close: Any) -> str:
    """The broker's reason for a close. pika leaves it as bytes if it was cut within a character."""
    text = close.reply_text
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def read_deliver(payload: bytes) -> tuple[bytes, int, bool, bytes, bytes]:
    """The consumer's and the delivery's tag, the redelivered flag, the exchange and the key.

    They follow the method id in that order. Each string has one byte of length in front. Every
    delivery passes through here, so the sizes are literals, for speed.
    """
    # The method id takes 4 bytes, and the length of the consumer's tag takes 1.
    tag_at = 5 + payload[4]
    # The delivery's tag takes 8 bytes, the flag 1, and the length of the exchange 1.
    exchange_at = tag_at + 10
    exchange_end = exchange_at + payload[exchange_at - 1]
    consumer_tag = payload[5:tag_at]
    (tag,) = LONG.unpack_from(payload, tag_at)
    redelivered = payload[tag_at + 8] == 1
    exchange = payload[exchange_at:exchange_end]
    key = payload[exchange_end + 1 :]
    return consumer_tag, tag, redelivered, exchange, key


def read_returned_key(payload: bytes) -> bytes:
    """The routing key of a returned message.

    A return has the method id, a code of 2 bytes, and three strings: text, exchange and key.
    """
    text_end = 7 + payload[6]
    exchange_end = text_end + 1 + payload[text_end]
    return payload[exchange_end + 1 :]


def ack(channel: int, tag: int, multiple: bool) -> bytes:
    """The whole frame of an ack."""
    return _ACK.pack(METHOD, channel, _ACK_PAYLOAD_BYTES, ACK, tag, multiple, _END)


def publish(
    channel: int,
    exchange: bytes,
    key: bytes,
    mandatory: bool,
    properties: bytes,
    body: bytes,
    piece_bytes: int,
) -> list[bytes]:
    """The frames of one message, whose body is cut into pieces of ``piece_bytes`` bytes."""
    payload = _PUBLISH_PAYLOAD % (len(exchange), exchange, len(key), key, mandatory)
    header_size = PROPERTIES_AT + len(properties)
    parts = [
        START.pack(METHOD, channel, len(payload)),
        payload,
        _END_AND_HEADER.pack(_END, HEADER, channel, header_size, _BASIC, 0, len(body)),
        properties,
    ]
    if 0 < len(body) <= piece_bytes:
        # The usual case needs no loop, for speed.
        parts += (_END_AND_START.pack(_END, BODY, channel, len(body)), body, _END_BYTE)
        return parts
    # A large body is cut through a view, since that copies nothing.
    whole: Any = memoryview(body)
    for start in range(0, len(body), piece_bytes):
        piece = whole[start : start + piece_bytes]
        parts.append(_END_AND_START.pack(_END, BODY, channel, len(piece)))
        parts.append(piece)
    parts.append(_END_BYTE)
    return parts


def copies(
    channel: int, exchange: bytes, keys: Iterable[bytes], original: list[bytes]
) -> list[bytes]:
    """The frames that send again, to each of these keys, what ``publish`` has returned."""
    # Only the start and the payload of the first frame differ between the copies.
    rest = b"".join(original[2:])
    parts: list[bytes] = []
    for key in keys:
        payload = _PUBLISH_PAYLOAD % (len(exchange), exchange, len(key), key, False)
        parts += (START.pack(METHOD, channel, len(payload)), payload, rest)
    return parts


def content(channel: int, properties: bytes, body: bytes) -> bytes:
    """The frames that follow a delivery's method, with the body in one piece."""
    header = _frame(HEADER, channel, struct.pack(">HHQ", _BASIC, 0, len(body)) + properties)
    if not body:
        return header
    return header + _frame(BODY, channel, body)


def without_expiration(encoded: bytes) -> bytes:
    """These encoded properties less their expiration, as a dead letter has them."""
    decoded = spec.BasicProperties()
    decoded.decode(encoded)
    decoded.expiration = None
    return b"".join(decoded.encode())


@functools.lru_cache(maxsize=256)
def properties(persistent: bool, expiration_ms: int | None, headers: Headers) -> bytes:
    """The encoded properties of one of our messages. Few differ, so they are cached for speed."""
    encoded = spec.BasicProperties(
        content_type="application/json",
        content_encoding="utf-8",
        delivery_mode=_PERSISTENT if persistent else None,
        expiration=None if expiration_ms is None else str(expiration_ms),
        headers=dict(headers) or None,
    ).encode()
    return b"".join(encoded)


#: The properties of a transient message with no expiration and no headers.
PLAIN_PROPERTIES = properties(False, None, ())
# The same up to a table of headers, which would come last. Two bytes of flags say what follows.
_FLAGS = int.from_bytes(PLAIN_PROPERTIES[:2], "big") | spec.BasicProperties.FLAG_HEADERS
_BEFORE_HEADERS = _FLAGS.to_bytes(2, "big") + PLAIN_PROPERTIES[2:]


def properties_with_keys(keys: Iterable[bytes]) -> bytes:
    """``PLAIN_PROPERTIES`` with further routing keys. These seldom repeat, and pika is slow."""
    array = b""
    for key in keys:
        # A string has its mark and four bytes of length, of which a routing key needs only one.
        array += b"S\0\0\0%c%b" % (len(key), key)
    # The table's size does not count the four bytes that hold it.
    table_size = _KEYS_TABLE.size - 4 + len(array)
    start = _KEYS_TABLE.pack(table_size, len(_MORE_KEYS), _MORE_KEYS, b"A", len(array))
    return _BEFORE_HEADERS + start + array


@functools.lru_cache(maxsize=64)
def read_properties(encoded: bytes) -> Properties:
    """Decode a delivery's properties. Few differ, so they are cached for speed.

    Raises ``ValueError`` if a peer's properties cannot be read.
    """
    decoded = spec.BasicProperties()
    try:
        decoded.decode(encoded)
    except Exception as error:
        raise ValueError(f"its properties cannot be read: {error!r}") from error
    timeout = None if decoded.expiration is None else int(decoded.expiration) / 1000
    return Properties(timeout, decoded.headers or {})
