"""The library's own threads. They are recognised by a mark, since users may rename a thread."""

import threading
from collections.abc import Callable
from typing import Any

_current = threading.local()


def new(
    name: str, target: Callable[..., object], *args: Any, daemon: bool = True
) -> threading.Thread:
    """A thread called ``pyamqprpc-<name>``, which has not been started."""

    def run() -> None:
        _current.name = name
        target(*args)

    return threading.Thread(target=run, name=f"pyamqprpc-{name}", daemon=daemon)


def is_ours() -> bool:
    """Whether the library started the current thread."""
    return hasattr(_current, "name")


def is_io() -> bool:
    """Whether the current thread is the I/O thread of some bus."""
    return getattr(_current, "name", None) == "io"


def holds(lock: Any) -> bool:
    """Whether the current thread holds this ``RLock``, or this ``Condition`` made of one."""
    return bool(lock._is_owned())
