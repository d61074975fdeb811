"""Checks of users' options, made in the caller's thread so that nothing fails later."""

from collections.abc import Collection
from typing import Any

from pyamqprpc._errors import ConfigError

MAX_SECONDS = 30 * 24 * 3600  # RabbitMQ refuses an expiration that is much longer than this.
FOR_GOOD = 50 * 365 * 24 * 3600  # This stands for infinity, which the waits of threading refuse.


def name(what: str, value: object, limit: int) -> str:
    """Check text that becomes part of a queue name, an exchange name or a binding key."""
    if not isinstance(value, str) or not value:
        problem = "must be text that is not empty"
    elif value != value.strip() or not value.isprintable():
        problem = "has a space at one end, or a character that cannot be printed"
    elif len(value.encode()) > limit:
        problem = f"is longer than the limit of {limit} bytes"
    elif {"*", "#"} & set(value.split(".")):
        problem = "has * or # as a word, which the broker would take for a wildcard"
    else:
        return value
    shown = repr(value)
    if len(shown) > 80:
        shown = f"{shown[:76]}...{shown[-1]}"
    raise ConfigError(f"{what} {shown} {problem}")


def seconds(what: str, value: object, *, zero: bool = False) -> float:
    """Check a duration. It may be 0 only with ``zero``."""
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        is_long_enough = value >= 0 if zero else value > 0
        if is_long_enough and value <= MAX_SECONDS:
            return value
    least = "from 0" if zero else "above 0"
    raise ConfigError(f"{what} must be a number of seconds {least} up to 30 days, not {value!r}")


def close_timeout(value: object) -> float:
    """Check the timeout of a ``close``, for which ``None`` means no limit."""
    return FOR_GOOD if value is None else seconds("timeout", value, zero=True)


def whole(what: str, value: object, least: int, most: int) -> int:
    """Check a whole number. Python counts a bool as one, but this check does not."""
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise ConfigError(f"{what} must be a whole number from {least} to {most}, not {value!r}")
    return value


def choice(what: str, value: Any, choices: Collection[object]) -> None:
    if value not in choices:
        raise ConfigError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def functions(**options: object) -> None:
    """Check that each of these options is a function or ``None``."""
    for what, value in options.items():
        if value is not None and not callable(value):
            raise ConfigError(f"{what} must be a function, not {value!r:.80}")
