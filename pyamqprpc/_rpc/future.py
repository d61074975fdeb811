"""The future of one call."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .caller import Caller

_log = logging.getLogger(__name__)


class CallFuture(Future[Any]):
    """The I/O thread settles it, so its done-callbacks are passed on to other threads.

    The lock of ``Future`` guards the list of callbacks too.
    """

    def __init__(self, caller: "Caller", call_id: str) -> None:
        super().__init__()
        self._caller = caller
        self._call_id = call_id
        self._callbacks: list[Callable[[Future[Any]], object]] = []
        # Where a blocking call waits. The I/O thread opens it last in its turn, when it is about
        # to let go of the GIL; a thread that is woken sooner only goes to sleep again.
        self.gate = threading.Lock()
        self.gate.acquire()
        self.abandoned = False  # read without the lock, just before the request is written

    def cancel(self) -> bool:
        """Stop waiting. An unsent request is never sent; one that was sent may still run."""
        with self._condition:
            if self.abandoned or not super().cancel():
                return self.abandoned
            self.abandoned = True
        self.set_running_or_notify_cancel()  # or `wait` and `as_completed` would not hear of it
        self._caller.cancel(self._call_id)
        self.run_callbacks()
        return True

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        with self._condition:
            if not self.done():
                self._callbacks.append(fn)
                return
        super().add_done_callback(fn)

    def settle(self, result: object, error: BaseException | None) -> bool:
        """Returns whether there are callbacks to run."""
        with self._condition:
            if self.abandoned:
                return False
            self.set_result(result) if error is None else self.set_exception(error)
            return bool(self._callbacks)

    def run_callbacks(self) -> None:
        while self._callbacks:
            try:
                self._callbacks.pop(0)(self)
            except (Exception, SystemExit):  # the other callbacks are still owed
                _log.exception("a done-callback of a call raised")
