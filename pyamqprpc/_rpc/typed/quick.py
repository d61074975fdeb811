"""Readers and writers that are quicker than pydantic, for the annotations that they suit.

They are here for speed alone. Each writes the JSON that pydantic would, and reads only what
pydantic would read to the same value. It may raise for anything else, which pydantic then judges.
"""

import contextlib
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import pybase64

from . import proof
from .schema import Schema

Json = str | bytes | msgspec.Raw

#: The URL-safe alphabet has these two characters in place of "+" and "/".
_URL_SAFE = b"-_"
#: This many bytes are encoded at a time. It is a multiple of 3, so only the last piece is padded.
_PIECE_BYTES = 3 * 2**14
_QUOTE = ord('"')


class QuickCodec(NamedTuple):
    write: Callable[[Any], bytes]
    read: Callable[[Json], Any]


def quick_codec(annotation: Any, schema: Schema) -> QuickCodec | None:
    """The codec that suits an annotation, if there is one."""
    if annotation in (bytes, bytes | None):
        return QuickCodec(_write_bytes, _read_bytes)
    if proof.suits_msgspec(schema):
        with contextlib.suppress(Exception):  # msgspec supports fewer annotations than pydantic.
            return QuickCodec(msgspec.json.encode, msgspec.json.Decoder(annotation).decode)
    return None


def _write_bytes(value: bytes | None) -> bytes:
    """Base64 needs no escapes, so no JSON encoder has to look through it.

    It is written in pieces, since the memory for a second whole copy costs more than the encoding.
    """
    if value is None:
        return b"null"
    text = io.BytesIO()
    text.write(b'"')
    for start in range(0, len(value), _PIECE_BYTES):
        text.write(pybase64.b64encode(value[start : start + _PIECE_BYTES], _URL_SAFE))
    text.write(b'"')
    return text.getvalue()


def _read_bytes(text: Json) -> bytes:
    view = memoryview(text.encode() if isinstance(text, str) else text)
    if len(view) < 2 or view[0] != _QUOTE or view[-1] != _QUOTE:
        raise ValueError("it is no JSON string")
    return pybase64.b64decode(view[1:-1], _URL_SAFE, ignorechars=b"", canonical=True)
