"""Catching SIGINT and SIGTERM for a while, and telling when a handler has cut in."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from itertools import dropwhile
from typing import Any

_displaced: list[tuple[int, Any]] = []  # the program's own handlers; only the main thread writes it


@contextlib.contextmanager
def catching(on_signal: Callable[[], None]) -> Iterator[None]:
    """Handle both signals for the block. Off the main thread, it does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    depth = len(_displaced)
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            _displaced.append((number, signal.getsignal(number)))
            signal.signal(number, lambda *_: on_signal())
        yield
    finally:
        _restore(depth)


def _restore(depth: int = 0) -> None:
    while len(_displaced) > depth:
        number, handler = _displaced.pop()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: set from C


def interrupted() -> list[str]:
    """The library's functions that lie suspended under the user's code that has just called it."""
    if threading.current_thread() is not threading.main_thread():
        return []
    frames = [
        (frame.f_globals.get("__name__", "").startswith(f"{__package__}._"), frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    return [name for ours, name in dropwhile(lambda frame: frame[0], frames) if ours]


# A child forked by another thread is not in the block, and must not be deaf to SIGTERM.
os.register_at_fork(after_in_child=_restore)
