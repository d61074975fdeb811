"""The headers of a parked cast. No I/O, threads or clock."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from pyamqprpc._amqp.message import Headers

from . import wire

_PREFIX = "x-pyamqprpc-parked-"


class Record(NamedTuple):
    """Where a cast was sent, and why and when it was parked. Release 0.1.0 recorded nothing."""

    exchange: str = ""
    key: str = ""
    why: str = ""
    at: str = ""  # in ISO 8601

    @classmethod
    def read(cls, headers: Mapping[str, Any]) -> "Record":
        values = (headers.get(_PREFIX + name) for name in cls._fields)
        return cls(*(value if isinstance(value, str) else "" for value in values))

    @property
    def headers(self) -> Headers:
        """Headers must fit one frame and be UTF-8, and the reason may quote any text."""
        texts = (text[:1000].encode(errors="backslashreplace").decode() for text in self)
        return tuple((_PREFIX + name, text) for name, text in zip(self._fields, texts, strict=True))


def cast_id(body: bytes) -> str:
    """A short name for a parked cast. The copies that many servers park of one fanout share it."""
    try:
        unique_id = wire.read_request(body).unique_id
    except ValueError:
        unique_id = None
    return hashlib.sha256(ascii(unique_id).encode() if unique_id else body).hexdigest()[:16]
