"""JSON that arrives exactly as it was sent, or is refused.

msgspec does the work. What it would change or cannot handle, such as a subclass or a lone
surrogate, is rare, and goes through a full check and the standard library.
"""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from pyamqprpc._errors import EncodeError

#: How deeply a value may be nested. It is far enough below Python's recursion limit for any peer.
MAX_DEPTH = 200

#: JSON text within a value, which ``dumps`` passes on as it is.
Raw = msgspec.Raw

_SCALARS = frozenset({str, int, bool, type(None), Raw})
#: Two surrogates in a row, which a reader of JSON would join into one character.
_SPLIT_CHARACTER = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_encode = msgspec.json.Encoder().encode
_encode_into = msgspec.json.Encoder().encode_into
_decode = msgspec.json.Decoder().decode


def dumps(value: Any, what: str, depth: int = MAX_DEPTH) -> str:
    """Like ``encode``, but the result is text."""
    return encode(value, what, depth).decode()


def encode(value: Any, what: str, depth: int = MAX_DEPTH) -> bytes:
    """The JSON of a value, as UTF-8. ``what`` names the value in an ``EncodeError``."""
    return encode_if_plain(value, depth) or _check_and_encode(value, what, depth)


def encode_if_plain(value: Any, depth: int = MAX_DEPTH) -> bytes | None:
    """The JSON of a value that msgspec writes exactly, and ``None`` for any other."""
    try:
        # Encoding comes first because it stops at a cycle, which `is_plain` would follow.
        encoded = _encode(value)
        return encoded if type(value) is str or is_plain((value,), depth) else None
    except Exception:
        return None


def append_object(text: bytearray, members: dict[str, Any], what: str) -> None:
    """Like ``encode`` for a dict of users' values, but the JSON is added to a text.

    This is for speed. It spares a copy of a large value, and for flat values most of the check.
    """
    start = len(text)
    try:
        _encode_into(members, text, start)
        "".join(members)  # This raises unless every key is text.
        values = members.values()
        if _SCALARS.issuperset(map(type, values)) or is_plain(values, MAX_DEPTH):
            return
    except Exception:
        pass  # The full check will say what is wrong.
    text[start:] = _check_and_encode(members, what, MAX_DEPTH + 1)


def _check_and_encode(value: Any, what: str, depth: int) -> bytes:
    try:
        _check(value, depth, "")
        # The only value that the standard library cannot write here is a `Raw`, so decode that.
        return json.dumps(value, separators=(",", ":"), default=loads).encode()
    except RecursionError:
        raise EncodeError(f"{what} is nested more than {depth} deep, the limit") from None
    except TypeError as path_and_reason:
        raise EncodeError(f"{what}{path_and_reason}") from None
    except ValueError as error:  # An int has more digits than Python will convert.
        raise EncodeError(f"{what} cannot be sent: {error}") from None


def dumps_loaded(value: Any, what: str) -> bytes:
    """Like ``encode``, also as bytes, but far quicker since it does not check the value.

    The value must be known to be JSON, as one is that is ``Raw`` or has come from ``loads``.
    """
    try:
        return _encode(value)
    except Exception:
        # The further level is for an object that holds users' values, as that of arguments does.
        return encode(value, what, MAX_DEPTH + 1)


def is_plain(values: Iterable[Any], depth: int) -> bool:
    """Whether these values are made of JSON's own types alone, and nested at most this deeply.

    For speed it goes level by level and checks each distinct key once, which takes a third of the
    time of recursion.
    """
    level = [values]
    keys: set[Any] = set()
    while level:
        below: list[Iterable[Any]] = []
        for items in level:
            for each in items:
                if type(each) in _SCALARS:
                    continue
                kind = type(each)
                if kind is dict and depth > 0:
                    keys.update(each)
                    below.append(each.values())
                elif (kind is list or kind is tuple) and depth > 0:
                    below.append(each)
                elif kind is not float or not math.isfinite(each):
                    return False
        level = below
        depth -= 1
    try:
        "".join(keys)  # This is the quickest way to see that every key is text.
    except TypeError:
        return False
    return True


def _check(value: Any, depth: int, path: str) -> None:
    """Raise a ``TypeError`` with the path and the reason, for a value that JSON would change."""
    if isinstance(value, (dict, list, tuple)) and not depth:
        # `encode` reports our limit and Python's own in the same words.
        raise RecursionError
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise TypeError(f"{path:.120} has the key {key!r:.60}, and JSON keys must be text")
            _check(key, depth, path)
            _check(item, depth - 1, f"{path}[{key!r}]")
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            _check(item, depth - 1, f"{path}[{index}]")
    else:
        fault = _fault_of_scalar(value)
        if fault:
            raise TypeError(f"{path:.120} {fault}")


def _fault_of_scalar(value: Any) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"is {value}, which JSON cannot hold"
    if isinstance(value, str) and _SPLIT_CHARACTER.search(value):
        return "holds a pair of surrogates, which JSON would join into one character"
    if not isinstance(value, (str, int, float, type(None), Raw)):
        return f"is of type {type(value).__name__}, which JSON cannot hold"
    return None


def loads(text: str | bytes | Raw) -> Any:
    """Decode, raising nothing but ``ValueError`` whatever a peer has sent."""
    try:
        try:
            return _decode(text)
        except (msgspec.DecodeError, ValueError):
            # The standard library also reads a lone surrogate, and the NaN that oslo may send.
            if not isinstance(text, str):
                text = str(memoryview(text), "utf-8")
            return json.loads(text, parse_float=_read_float, parse_constant=_read_float)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class _NotFinite(float):
    """NaN or an infinity that a peer has sent.

    msgspec refuses to encode a subclass of float, whereas it would write a plain NaN as null.
    """


def _read_float(text: str) -> float:
    number = float(text)
    return number if math.isfinite(number) else _NotFinite(number)
