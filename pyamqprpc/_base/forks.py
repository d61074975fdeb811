"""All that the library does about ``fork``. No other module registers a hook with Python.

Python's hooks tell us of a fork at once. Some servers, such as uWSGI, fork without them, so every
entry to the library also calls ``check``, which compares the process id.
"""

import contextlib
import enum

# `logging` takes its lock before each fork, and the threads that we pause may need that lock to
# finish their step. Python runs the newest hook first, so ours must be registered after that one.
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable, Iterator

Handler = Callable[[], object]

# The longest that a fork waits for another thread's import.
IMPORT_WAIT = 10.0


class Pause(enum.IntEnum):
    """The threads that a fork pauses, so that the child inherits none of their locks held.

    They are paused in this order, since each may still need those after it to finish its step.
    """

    IMPORTS = enum.auto()
    DATABASES = enum.auto()
    IO_THREADS = enum.auto()
    METRICS = enum.auto()


class _OncePerProcess:
    """Handlers that run once in each new process. None depends on another, so any order will do.

    Any thread may run them. The lock of the process makes other threads wait until they have run.
    """

    def __init__(self) -> None:
        self.handlers: list[Handler] = []
        # The last process in which the handlers have run.
        self.pid = os.getpid()
        # The process in which they are running, since a handler may call `check` itself.
        self._running_in = 0
        # Each process has a lock of its own, since its parent's may have been held at the fork.
        self._locks: dict[int, threading.RLock] = {}

    def run(self) -> None:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.RLock()):
            if pid in (self.pid, self._running_in):
                return
            self._running_in = pid
            try:
                for handler in self.handlers:
                    handler()
            finally:
                self.pid = pid


# The handlers of `on_fork`, `on_first_use`, `in_forking_thread` and `around_fork`, in that order.
_at_fork = _OncePerProcess()
_at_first_use = _OncePerProcess()
_in_forking_thread: list[Handler] = []
_pauses: dict[Pause, tuple[Handler, Handler]] = {}
# For each thread that is forking, the handlers that undo its pauses. Another thread may register
# a pause meanwhile, which must not be undone.
_resumes: dict[int, list[Handler]] = {}
# A thread holds this lock while it is `importing`, and through a fork.
_import_lock = threading.RLock()


def around_fork(what: Pause, pause: Handler, resume: Handler) -> None:
    """Call ``pause`` before each fork, and ``resume`` after it in the parent."""
    _pauses[what] = (pause, resume)


def on_fork(handler: Handler) -> None:
    """Call it in each child as early as possible: at the fork, or else at the first ``check``."""
    _at_fork.handlers.append(handler)


def in_forking_thread(handler: Handler) -> None:
    """Call it in each child at the fork, to undo what the thread that forked was in the middle of.

    A server that forks without Python's hooks does so outside our code, so this is then not called.
    """
    _in_forking_thread.append(handler)


def on_first_use(handler: Handler) -> None:
    """Call it in each child at the first ``check``.

    This is the time to make new locks: gunicorn's workers for gevent and eventlet replace the lock
    classes only after the fork.
    """
    _at_first_use.handlers.append(handler)


def check() -> None:
    """Call it before using any lock or state that a parent may have left."""
    if os.getpid() != _at_first_use.pid:
        _at_fork.run()
        _at_first_use.run()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Make forks wait for this block, which imports modules late.

    A child would otherwise inherit a module's lock held, and hang when it imports that module.
    """
    # A server may have forked without Python's hooks, and left us its lock.
    _at_fork.run()
    with _import_lock:
        yield


def _pause_imports() -> None:
    _import_lock.acquire(timeout=IMPORT_WAIT)


def _resume_imports() -> None:
    # If the wait ran out, this thread does not hold the lock.
    with contextlib.suppress(RuntimeError):
        _import_lock.release()


def _allow_imports_in_child() -> None:
    global _import_lock
    _import_lock = threading.RLock()


def _before_fork() -> None:
    resumes = _resumes.setdefault(threading.get_ident(), [])
    for what in Pause:
        if what in _pauses:
            pause, resume = _pauses[what]
            resumes.append(resume)
            pause()


def _after_fork_in_parent() -> None:
    for resume in reversed(_resumes.pop(threading.get_ident(), [])):
        resume()


def _after_fork_in_child() -> None:
    _resumes.clear()
    for handler in _in_forking_thread:
        handler()
    _at_fork.run()


around_fork(Pause.IMPORTS, _pause_imports, _resume_imports)
on_fork(_allow_imports_in_child)
os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
