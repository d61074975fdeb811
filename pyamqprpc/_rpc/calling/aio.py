"""The face of calling for asyncio. Only its way of waiting differs from that of ``client``."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from pyamqprpc._base.clock import monotonic

from .caller import Caller, time_to_wait
from .future import TaskWaiter
from .outgoing import Outgoing
from .requester import Requester
from .stream import ENDED, NOT_YET, NoItem, StreamCall, StreamReader

if TYPE_CHECKING:
    from asyncio import Task

# A reader that always finds an item ready lets other tasks run after this many seconds.
TIME_SLICE = 0.001

P = ParamSpec("P")
R = TypeVar("R")


class AsyncClient:
    """A client's methods for asyncio, which :attr:`Client.aio` gives. Any loop may use them.

    They have the options, results and errors of the blocking ones. They wait without blocking the
    loop or holding a thread, but they convert values and run middleware on the loop. Cancelling the
    task cancels the call.
    """

    def __init__(self, caller: Callable[[], Caller], requester: Requester) -> None:
        self._caller = caller
        self._requester = requester

    @overload
    async def call(self, method: str, /, **kwargs: Any) -> Any: ...
    @overload
    async def call(
        self,
        method: Callable[Concatenate[Any, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]: ...
    @overload
    async def call(
        self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    async def call(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method and return its result, like :meth:`Client.call`."""
        caller = self._caller()
        call = self._requester.call(caller, TaskWaiter(caller.new_id()), method, args, kwargs)
        return await _outcome(caller, call)

    @overload
    async def cast(self, method: str, /, **kwargs: Any) -> None: ...
    @overload
    async def cast(
        self, method: Callable[Concatenate[Any, P], object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    async def cast(self, method: Any, /, *args: Any, **kwargs: Any) -> None:
        """Return once the broker has confirmed the request, like :meth:`Client.cast`.

        Cancelling the task stops only a cast that has not been sent.
        """
        caller = self._caller()
        call = self._requester.cast(caller, TaskWaiter(caller.new_id()), method, args, kwargs)
        await _outcome(caller, call)

    @overload
    def stream(self, method: str, /, **kwargs: Any) -> "AsyncStream[Any]": ...
    @overload
    def stream(
        self,
        method: Callable[Concatenate[Any, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> "AsyncStream[R]": ...
    def stream(self, method: Any, /, *args: Any, **kwargs: Any) -> "AsyncStream[Any]":
        """Run a method that yields, like :meth:`Client.stream`. Do not await this, but iterate."""
        caller = self._caller()
        call = self._requester.stream(caller, method, args, kwargs)
        return AsyncStream(caller, call, self._requester.timeout)

    @overload
    async def gather(self, method: str, /, **kwargs: Any) -> dict[str, Future[Any]]: ...
    @overload
    async def gather(
        self,
        method: Callable[Concatenate[Any, P], Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> dict[str, Future[list[R]]]: ...
    @overload
    async def gather(
        self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> dict[str, Future[R]]: ...
    async def gather(self, method: Any, /, *args: Any, **kwargs: Any) -> dict[str, Future[Any]]:
        """Call every server, like :meth:`Client.gather`. The futures are finished ones."""
        caller = self._caller()
        call = self._requester.gather(caller, TaskWaiter(caller.new_id()), method, args, kwargs)
        futures: dict[str, Future[Any]] = await _outcome(caller, call)
        return futures


async def _outcome(caller: Caller, call: Outgoing) -> Any:
    """Wait for the end of a call, and return or raise what its caller is to see."""
    waiter: TaskWaiter = call.recipient
    try:
        if not await waiter.wait(time_to_wait(call)):
            caller.abandon_overdue(call)
    except BaseException:
        caller.abandon(call)
        # Middleware sees the same error as when the future of a `submit` is cancelled.
        call.invocation.leave(CancelledError())
        raise
    return call.conclude()


class AsyncStream(StreamReader, Generic[R]):
    """The items that a method yields. Make one with :meth:`AsyncClient.stream`.

    It is an async iterator and an async context manager. Items arrive once and in order, or it
    raises. Leaving its ``async with`` block, closing it, dropping it or cancelling the task that
    last read it ends the generator.
    """

    def __init__(self, caller: Caller, call: StreamCall, timeout: float) -> None:
        super().__init__(caller, call, timeout)
        # When the reader must next let other tasks run.
        self._slice_ends_at = 0.0
        # The task that last asked for an item.
        self._reader: weakref.ref[Task[Any]] | None = None

    def __aiter__(self) -> "AsyncStream[R]":
        return self

    async def __anext__(self) -> R:
        # A program that does not use asyncio does not import it for us.
        import asyncio

        task = asyncio.current_task()
        if task and not self._is_read_by(task):
            self._follow(task)
        try:
            if monotonic() >= self._slice_ends_at:
                await asyncio.sleep(0)
                self._slice_ends_at = monotonic() + TIME_SLICE
            item: R | NoItem = self._take()
            while item is NOT_YET:
                await self._wait()
                item = self._take()
        except StopAsyncIteration as error:
            # A method may raise this as an expected error, which must not look like the end.
            self._stop(error)
            raise RuntimeError(f"{self._call.where} raised StopAsyncIteration") from error
        except Exception as error:
            self._stop(error)
            raise
        except BaseException:
            self._stop(why=", as a wait for an item was cancelled")
            raise
        if item is ENDED:
            raise StopAsyncIteration
        return item

    async def __aenter__(self) -> "AsyncStream[R]":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._stop()

    async def ready(self) -> None:
        """Wait for the next item or the end, and leave it to be read. Raises what a read would.

        A web route awaits this before it responds, while an error can still set the status.
        Cancelling it, as a timeout does, closes the stream. To send keep-alives meanwhile, make it
        a task and use ``asyncio.wait``.
        """
        with contextlib.suppress(StopAsyncIteration):
            self._put_back.append(await anext(self))

    async def aclose(self) -> None:
        """Stop reading. The server closes the generator at its next ``yield``."""
        self._stop()

    def _is_read_by(self, task: "Task[Any]") -> bool:
        return self._reader is not None and self._reader() is task

    def _follow(self, task: "Task[Any]") -> None:
        """Close the stream if its reader is cancelled between two reads.

        The traceback of such a task often keeps the stream in a reference cycle, as under
        Starlette's middleware. The server's worker would then wait for the garbage collector.
        """
        self._reader = weakref.ref(task)
        if task not in _streams_by_task:
            _streams_by_task[task] = weakref.WeakSet()
            task.add_done_callback(self._on_reader_done)
        _streams_by_task[task].add(self)

    @staticmethod
    def _on_reader_done(task: "Task[Any]") -> None:
        for stream in _streams_by_task.pop(task):
            if task.cancelled() and stream._is_read_by(task):
                stream._stop(why=", as the task that last read it was cancelled")

    async def _wait(self) -> None:
        waiter = TaskWaiter(self._call.id)
        self._inbox.when_ready(waiter.wake_now)
        if not await waiter.wait(self._patience()):
            raise self._timed_out()
        self._slice_ends_at = monotonic() + TIME_SLICE


# The streams that each task has read. A task may read millions, so one done-callback serves them
# all. Only the thread of a task's loop uses its entry.
_streams_by_task: "weakref.WeakKeyDictionary[Task[Any], weakref.WeakSet[AsyncStream[Any]]]"
_streams_by_task = weakref.WeakKeyDictionary()
