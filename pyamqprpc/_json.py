"""JSON that arrives exactly as it was sent, or is refused."""

import json
import math
import re
from typing import Any

from ._errors import EncodeError

MAX_DEPTH = 200  # far enough below Python's recursion limit for any peer to decode it

_PLAIN: frozenset[type] = frozenset({str, int, bool, type(None)})
_SPLIT_CHARACTER = re.compile("[\ud800-\udbff][\udc00-\udfff]")  # would be read back as one
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode
_decode = json.JSONDecoder().raw_decode


class _Unfit(Exception):
    """JSON cannot hold a value. The arguments are the reason and the path to the value."""


def dumps(value: Any, what: str, depth: int = MAX_DEPTH) -> str:
    """Encode as ASCII, or raise an ``EncodeError`` that begins with ``what``."""
    try:
        if type(value) not in _PLAIN:
            _check(value, depth, _PLAIN)
        text = _encode(value)
        if "\\" in text and "\\ud" in text:  # the first search is far faster, and mostly enough
            _check(value, depth, _PLAIN - {str})
        return text
    except _Unfit as unfit:
        reason, path = unfit.args
        raise EncodeError(f"{what}{path:.120} {reason}") from None
    except RecursionError:
        raise EncodeError(f"{what} is nested more than {depth} deep, the limit") from None
    except ValueError as error:  # an int with more digits than Python will convert
        raise EncodeError(f"{what} cannot be sent: {error}") from None


def _check(value: Any, depth: int, plain: frozenset[type]) -> None:
    """Raise ``_Unfit`` for a value that JSON would change. Types in ``plain`` are not checked."""
    items: Any
    if isinstance(value, dict):
        items = value.items()
        for key in value:
            if not isinstance(key, str):
                raise _Unfit(f"has the key {key!r:.60}, and JSON keys must be text", "")
        if str not in plain:
            for key in value:
                _check(key, depth, plain)
    elif isinstance(value, (list, tuple)):
        items = enumerate(value)
    elif isinstance(value, float) and not math.isfinite(value):
        raise _Unfit(f"is {value}, which JSON cannot hold", "")
    elif isinstance(value, str) and _SPLIT_CHARACTER.search(value):
        raise _Unfit("holds a pair of surrogates, which JSON would join into one character", "")
    elif isinstance(value, (str, int, float)):
        return
    else:
        raise _Unfit(f"is of type {type(value).__name__}, which JSON cannot hold", "")
    if not depth:
        raise RecursionError
    for key, item in items:
        if type(item) not in plain:
            try:
                _check(item, depth - 1, plain)
            except _Unfit as unfit:
                reason, path = unfit.args
                raise _Unfit(reason, f"[{key!r}]{path}") from None


def loads(text: str) -> Any:
    """Decode, raising nothing but ``ValueError`` whatever a peer has sent."""
    try:
        value, end = _decode(text := text.strip())  # twice as fast as `decode`
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if end < len(text):
        raise ValueError("it has more text after its JSON value")
    return value
