"""The thread that calls ``on_change``."""

import logging
import math
import threading
from collections.abc import Callable

from pyamqprpc import _threads
from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._clock import monotonic
from pyamqprpc._push.resource import Change, Value, to_resource

from .changes import Changes, Pending

_log = logging.getLogger(__name__)


class Notifier:
    """Its thread runs ``_run``. Others hold the watch's lock, which guards ``_changes``."""

    def __init__(
        self,
        io: IOThread,
        type: str,
        lock: "threading.RLock",
        on_change: Callable[[Change], object],
    ) -> None:
        self._io = io
        self._type = type
        self._on_change = on_change
        self._work = threading.Condition(lock)
        self._changes = Changes()
        self._stopped = False
        self._thread = _threads.new(f"watch-{type}", self._run)
        io.metrics.unreported.add(self, self._changes.__len__, type)
        io.soon(self._count_errors, 0)
        self._thread.start()

    def note(self, id: str, old: Value | None, new: Value | None) -> None:
        self._changes.note(id, old, new)
        self._work.notify()

    def forget(self, id: str) -> None:
        self._changes.forget(id)

    def stop(self) -> None:
        self._stopped = True
        self._work.notify()
        self._io.soon(self._io.metrics.forget, self)

    def join(self, timeout: float) -> None:
        """The caller must not hold the watch's lock."""
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _run(self) -> None:
        while pending := self._next():
            id = pending.id
            try:
                self._on_change(
                    Change(id, to_resource(id, pending.old), to_resource(id, pending.new))
                )
            except BaseException:
                _log.exception("%s: on_change raised for %r, and will be retried", self._type, id)
                self._io.soon(self._count_errors, 1)
                with self._work:
                    self._changes.failed(monotonic())

    def _next(self) -> Pending | None:
        with self._work:
            while not self._stopped:
                now = monotonic()
                if pending := self._changes.take(now):
                    return pending
                due = self._changes.due
                self._work.wait(None if due == math.inf else due - now)
        return None

    def _count_errors(self, count: int) -> None:
        self._io.metrics.handler_errors.labels(self._type).inc(count)
