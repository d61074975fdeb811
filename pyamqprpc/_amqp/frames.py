"""AMQP 0-9-1 frames. pika encodes the rare ones; those of every message are packed here."""

import functools
import struct
from typing import Any, NamedTuple

from pika import spec

from .message import Headers

METHOD, HEADER, BODY = 1, 2, 3
DELIVER, RETURN, ACK, NACK = b"\0\x3c\0\x3c", b"\0\x3c\0\x32", b"\0\x3c\0\x50", b"\0\x3c\0\x78"

START = struct.Struct(">BHI")  # type, channel, size
LONG = struct.Struct(">Q")
_END_AND_HEADER = struct.Struct(">BBHIHHQ")
_END_AND_START = struct.Struct(">BBHI")
_ACK = struct.Struct(">BHI4sQBB")
_END = 0xCE


class Properties(NamedTuple):
    timeout: float | None  # the message's expiration, in seconds
    headers: dict[str, Any]


def method(channel: int, call: Any) -> bytes:
    payload = struct.pack(">I", call.INDEX) + b"".join(call.encode())
    return START.pack(METHOD, channel, len(payload)) + payload + b"\xce"


def read_method(payload: bytes) -> Any:
    call = spec.methods[int.from_bytes(payload[:4], "big")]()
    call.decode(payload, 4)
    return call


def reply_text(close: Any) -> str:
    text = close.reply_text  # pika leaves it as bytes if it was cut within a character
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def read_deliver(payload: bytes) -> tuple[bytes, int, bool, bytes, bytes]:
    """The consumer's and the delivery's tag, the redelivered flag, the exchange and the key."""
    at = 5 + payload[4]
    end = at + 10 + payload[at + 9]
    (tag,) = LONG.unpack_from(payload, at)
    return payload[5:at], tag, payload[at + 8] == 1, payload[at + 10 : end], payload[end + 1 :]


def read_returned_key(payload: bytes) -> bytes:
    exchange_at = 7 + payload[6]  # behind the reply's code and text
    return payload[exchange_at + payload[exchange_at] + 2 :]


def ack(channel: int, tag: int, multiple: bool) -> bytes:
    return _ACK.pack(METHOD, channel, 13, ACK, tag, multiple, _END)


def publish(
    channel: int,
    exchange: bytes,
    key: bytes,
    mandatory: bool,
    properties: bytes,
    body: bytes,
    chunk: int,
) -> list[bytes]:
    """The frames of one message, whose body is cut into pieces of ``chunk`` bytes."""
    call = b"\0\x3c\0\x28\0\0%c%b%c%b%c" % (len(exchange), exchange, len(key), key, mandatory)
    parts = [
        START.pack(METHOD, channel, len(call)),
        call,
        _END_AND_HEADER.pack(_END, HEADER, channel, 12 + len(properties), 60, 0, len(body)),
        properties,
    ]
    whole: Any = memoryview(body) if len(body) > chunk else body  # cutting a view copies nothing
    for start in range(0, len(body), chunk):
        piece = whole[start : start + chunk]
        parts += (_END_AND_START.pack(_END, BODY, channel, len(piece)), piece)
    parts.append(b"\xce")
    return parts


def content(channel: int, properties: bytes, body: bytes) -> bytes:
    """The frames that follow a delivery's method, with the body in one piece."""
    header = struct.pack(">HHQ", 60, 0, len(body)) + properties
    frames = [(HEADER, header), (BODY, body)] if body else [(HEADER, header)]
    return b"".join(START.pack(kind, channel, len(data)) + data + b"\xce" for kind, data in frames)


def without_expiration(encoded: bytes) -> bytes:
    decoded = spec.BasicProperties()
    decoded.decode(encoded)
    decoded.expiration = None
    return b"".join(decoded.encode())


@functools.lru_cache(maxsize=256)
def properties(persistent: bool, expiration_ms: int | None, headers: Headers) -> bytes:
    table = {key: list(value) if isinstance(value, tuple) else value for key, value in headers}
    encoded = spec.BasicProperties(
        content_type="application/json",
        content_encoding="utf-8",
        delivery_mode=2 if persistent else None,
        expiration=None if expiration_ms is None else str(expiration_ms),
        headers=table or None,
    ).encode()
    return b"".join(encoded)


@functools.lru_cache(maxsize=64)
def read_properties(encoded: bytes) -> Properties:
    """Raises ``ValueError`` if a peer's properties cannot be read."""
    decoded = spec.BasicProperties()
    try:
        decoded.decode(encoded)
    except Exception as error:
        raise ValueError(f"its properties cannot be read: {error!r}") from error
    timeout = None if decoded.expiration is None else int(decoded.expiration) / 1000
    return Properties(timeout, decoded.headers or {})
