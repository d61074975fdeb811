"""Who hears of the end of a call: a future, a waiting thread or a waiting asyncio task."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from typing import TYPE_CHECKING, Any

from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._base import logs

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_log = logs.CLIENT


class Recipient:
    """What every kind of future and waiter has. The I/O thread uses it when the call ends."""

    #: Whether the caller waits for the end, and then reads the outcome from the call itself.
    waits = False
    #: Whether that wait holds the caller's thread.
    blocks = False
    #: Whether the caller has given up. A request that has not been written then never is.
    abandoned = False

    def __init__(self, call_id: str) -> None:
        self.call_id = call_id

    def commit(self) -> bool:
        """A cast is about to be written, after which nothing stops it. Returns whether it may."""
        return True

    def wake(self, wakeups: "Wakeups") -> None:
        """Let a caller that waits go on."""

    def settle(self, result: object, error: BaseException | None) -> bool:
        """Keep the outcome for a caller that does not wait. Returns whether callbacks are due."""
        return False

    def run_callbacks(self) -> None:
        """Run users' done-callbacks. This is never called on the I/O thread."""


class CallFuture(Future[Any], Recipient):
    """The future of ``submit``. Its done-callbacks are kept off the I/O thread, which settles it.

    The lock of ``Future`` guards the list of callbacks too.
    """

    def __init__(self, call_id: str, on_cancelled: Callable[[str], None]) -> None:
        Future.__init__(self)
        Recipient.__init__(self, call_id)
        self._on_cancelled = on_cancelled
        # The done-callbacks that have yet to run.
        self._callbacks: list[Callable[[Future[Any]], object]] = []

    def cancel(self) -> bool:
        """Stop waiting. A call that has not started never starts, once its server knows.

        A cast that has been written cannot be stopped, so its future is running and this fails.
        """
        with self._condition:
            if self.abandoned:
                return True
            if not super().cancel():
                return False
            self.abandoned = True
        # Only this tells `concurrent.futures.wait` and `as_completed` of the cancel.
        self.set_running_or_notify_cancel()
        self._on_cancelled(self.call_id)
        self.run_callbacks()
        return True

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        with self._condition:
            if not self.done():
                self._callbacks.append(fn)
                return
        super().add_done_callback(fn)

    def settle(self, result: object, error: BaseException | None) -> bool:
        with self._condition:
            if self.abandoned:
                return False
            if error is None:
                self.set_result(result)
            else:
                self.set_exception(error)
            return bool(self._callbacks)

    def run_callbacks(self) -> None:
        while self._callbacks:
            callback = self._callbacks.pop(0)
            try:
                # Each callback gets empty contextvars, so that it cannot leak into the next one.
                Context().run(callback, self)
            except (Exception, SystemExit):
                _log.exception("a done-callback of a call raised")


class CastFuture(CallFuture):
    """The future of ``submit_cast``. It logs a failure, since programs often drop such a future."""

    def commit(self) -> bool:
        with self._condition:
            if self.abandoned:
                return False
            return self.running() or self.set_running_or_notify_cancel()

    def settle(self, result: object, error: BaseException | None) -> bool:
        if error is not None and not self.abandoned:
            _log.warning("a submitted cast has failed: %s", error)
        return super().settle(result, error)


class Waiter(Recipient):
    """A thread in a blocking call. For speed it has a bare lock, a fifth of a future's cost."""

    waits = True
    blocks = True

    def __init__(self, call_id: str) -> None:
        self.call_id = call_id
        # This lock is held until the call has ended.
        self.done_lock = threading.Lock()
        self.done_lock.acquire()

    def wake(self, wakeups: "Wakeups") -> None:
        wakeups.io.release_after_turn(self.done_lock)


class TaskWaiter(Recipient):
    """An asyncio task that waits for a call, or for the next batch of a stream.

    Any thread may wake it. The thread of its loop runs the rest.
    """

    waits = True

    def __init__(self, call_id: str) -> None:
        # A program that does not use asyncio does not import it for us.
        import asyncio

        self.call_id = call_id
        self.loop = asyncio.get_running_loop()
        # The task awaits this future, which ends at a wake-up or at the timeout.
        self._resumed = self.loop.create_future()
        # The waking thread sets this, so a loop that runs late does not take it for a timeout.
        self._woken = False

    async def wait(self, timeout: float) -> bool:
        """Return whether the waiter was woken within the timeout."""
        timer = self.loop.call_later(timeout, self.resume)
        try:
            await self._resumed
        finally:
            timer.cancel()
        return self._woken

    def wake(self, wakeups: "Wakeups") -> None:
        self._woken = True
        wakeups.wake_task(self)

    def wake_now(self) -> None:
        self._woken = True
        _resume_on(self.loop, [self])

    def resume(self) -> None:
        if not self._resumed.done():
            self._resumed.set_result(None)


class Wakeups:
    """Wakes the callers whose calls have ended in a turn of the I/O thread, which alone uses it.

    They are woken together, for speed. A thread that is woken sooner only goes to sleep again on
    the GIL, and each wake-up of an event loop costs a system call.
    """

    def __init__(self, io: IOThread) -> None:
        self.io = io
        # The tasks that are to be woken, by their loop.
        self._tasks: dict[AbstractEventLoop, list[TaskWaiter]] = {}
        self._timer = Timer(io.timers, self.flush)

    def wake_task(self, waiter: TaskWaiter) -> None:
        self._tasks.setdefault(waiter.loop, []).append(waiter)
        self._timer.set(0)

    def flush(self) -> None:
        """Wake the tasks now."""
        while self._tasks:
            loop, waiters = self._tasks.popitem()
            _resume_on(loop, waiters)


def _resume_on(loop: "AbstractEventLoop", waiters: list[TaskWaiter]) -> None:
    def resume_all() -> None:
        for waiter in waiters:
            waiter.resume()

    # A loop that has been closed raises this, and its tasks will never run again.
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(resume_all)
