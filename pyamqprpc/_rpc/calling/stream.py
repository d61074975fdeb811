"""The reader's end of a stream: it joins the rules of ``flow`` to the broker and to a reader."""

import enum
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Final, Generic, TypeVar

from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._base.clock import monotonic
from pyamqprpc._errors import CallTimeout, Closed, ConnectionLost, RemoteError
from pyamqprpc._rpc import topology
from pyamqprpc._rpc.flow import SIGNS_PER_LEASE, Gap, ReceiveWindow

from .caller import OVERDUE, Caller
from .calls import PendingCalls, State
from .future import Recipient
from .outgoing import Outgoing

T = TypeVar("T")


class Inbox(Recipient):
    """What has arrived for the reader of a stream.

    The I/O thread adds the batches, and after the last of them a thread of the pool adds the
    outcome. Each step on a deque is atomic, so there is no lock.
    """

    def __init__(self, call_id: str) -> None:
        super().__init__(call_id)
        # Each unread batch, as the offset of its end and its items.
        self.batches: deque[tuple[int, list[Any]]] = deque()
        # The outcome is the items of the last reply, or an error.
        self.last_items: Any = None
        self.error: BaseException | None = None
        self.ended = False
        # Each of these functions wakes a reader that waits.
        self._wakers: deque[Callable[[], None]] = deque()

    def add(self, end: int, items: list[Any]) -> None:
        self.batches.append((end, items))
        self._wake_readers()

    def settle(self, result: object, error: BaseException | None) -> bool:
        self.last_items = result
        self.error = error
        self.ended = True
        self._wake_readers()
        return False

    def when_ready(self, wake: Callable[[], None]) -> None:
        """Have ``wake`` called, perhaps twice, as soon as there is something to read."""
        self._wakers.append(wake)
        if self.batches or self.ended:
            wake()

    def _wake_readers(self) -> None:
        while self._wakers:
            wake = self._wakers.popleft()
            wake()


class StreamCall(Outgoing):
    """The call behind a stream. The I/O thread runs it, and its recipient is an ``Inbox``."""

    def prepare(self, caller: Caller) -> None:
        self.idempotent = False
        self.finishes_on_pool = True
        self._caller = caller
        self._window = ReceiveWindow()
        # The routing key of the server that runs the generator, once its first batch has come.
        self._credit_key = ""
        self._keep_alive = Timer(caller.io.timers, self._send_credit)

    def on_reply(self, pending: PendingCalls[Any], payload: dict[str, Any], now: float) -> None:
        try:
            if "_items" in payload:
                self._on_batch(payload)
            elif payload.get("ending") and not payload.get("failure"):
                self._on_last_reply(payload)
        except Gap:
            error = ConnectionLost(f"{self.where}: part of the stream was lost on the way")
            pending.end(self, "connection_lost", error)
        else:
            pending.reply(self, payload, now)
            self._caller.schedule_sweep()

    def _on_batch(self, payload: dict[str, Any]) -> None:
        start = payload.get("_start")
        end = payload.get("_end")
        items = payload["_items"]
        if type(start) is not int or type(end) is not int or type(items) is not list:
            raise Gap
        if not self._credit_key:
            self._on_started(payload.get("_server"))
        if self._window.is_next(start, end):
            self.recipient.add(end, items)

    def _on_started(self, server_id: object) -> None:
        """From now on the stream has no deadline, and only its server's silence ends it."""
        self._credit_key = topology.server_key(f"{server_id!s:.64}")
        self.deadline = math.inf
        self.monitor = self._caller.timings.stream_lease
        self._keep_alive.set_in(self.monitor / SIGNS_PER_LEASE)

    def _on_last_reply(self, payload: dict[str, Any]) -> None:
        # A server that knows no streams sends no offset, and all the items as its result.
        if not self._window.is_complete(payload.get("_end", 0)):
            raise Gap

    def consumed(self, end: int) -> None:
        """The reader is done with the batch that ends at this offset."""
        if self._window.consumed(end):
            self._send_credit()

    def _send_credit(self) -> None:
        if self.state is not State.ENDED:
            self._caller.notices.credit(self._credit_key, self, self._window.read)
            self._keep_alive.set_in(self.monitor / SIGNS_PER_LEASE)

    def on_ended(self) -> None:
        self._keep_alive.cancel()

    def outcome(self) -> Any:
        """The items that came in the last reply."""
        if self.error is None and not self.invocation.is_list(self.result):
            why = "it neither yields nor returns a list"
            self.error = RemoteError("TypeError", why, "", self.where)
        return super().outcome()


class NoItem(enum.Enum):
    """What a reader finds in place of an item."""

    NOT_YET = enum.auto()
    ENDED = enum.auto()


# These are for speed, as looking a member up in its enum takes longer than reading an item.
NOT_YET: Final = NoItem.NOT_YET
ENDED: Final = NoItem.ENDED


class StreamReader:
    """All of reading a stream but the waiting, which a thread and a task each do in their way.

    Only the user refers to a reader, so dropping it ends the stream at once.
    """

    def __init__(self, caller: Caller, call: StreamCall, timeout: float) -> None:
        self._caller = caller
        self._call = call
        self._inbox: Inbox = call.recipient
        self._timeout = timeout
        self._items = _read_inbox(caller, call)
        # The item that has been waited for but not yet read, if there is one.
        self._put_back: list[Any] = []
        # Once this is set, every read raises it, so that a second try does not look like the end.
        self._error: BaseException | None = None

    def __del__(self) -> None:
        self._caller.cancel(self._call.id)

    def _take(self) -> Any:
        """The next item or a ``NoItem``, without waiting."""
        if self._error is not None:
            raise self._error
        if self._put_back:
            return self._put_back.pop()
        return next(self._items, ENDED)

    def _patience(self) -> float:
        """How long to wait for the next item."""
        # A request that does not start ends by its deadline, with an error that says more than
        # ours. A stream that has started has no deadline.
        if self._call.deadline == math.inf:
            return self._timeout
        return max(self._timeout, self._call.began + self._timeout + OVERDUE - monotonic())

    def _timed_out(self) -> CallTimeout:
        return CallTimeout(f"{self._call.where}: no item within {self._timeout:g} s")

    def _stop(self, error: BaseException | None = None, why: str = "") -> None:
        """End the stream. Unless it has failed with an ``Exception``, it counts as closed.

        ``why`` follows the word "closed" in the error of a later read.
        """
        if self._error is None:
            closed = Closed(f"{self._call.where}: the stream is closed{why}")
            self._error = error if isinstance(error, Exception) else closed
            self._caller.cancel(self._call.id, error)


def _read_inbox(caller: Caller, call: StreamCall) -> Iterator[Any]:
    """Yield each item, and ``NOT_YET`` whenever the inbox is empty."""
    inbox: Inbox = call.recipient
    # `ended` is read first, since a last batch may arrive between the two looks.
    while not inbox.ended or inbox.batches:
        if not inbox.batches:
            yield NOT_YET
            continue
        end, items = inbox.batches.popleft()
        yield from call.invocation.read_items(items)
        caller.io.soon(call.consumed, end)
    if inbox.error is not None:
        raise inbox.error
    yield from inbox.last_items


class Stream(StreamReader, Generic[T]):
    """The items that a method yields. Make one with :meth:`Client.stream`.

    It is an iterator and a context manager, for one thread at a time. Items arrive once and in
    order, or it raises. Leaving its ``with`` block, closing it or dropping it ends the generator.
    """

    def __iter__(self) -> "Stream[T]":
        return self

    def __next__(self) -> T:
        try:
            item: T | NoItem = self._take()
            while item is NOT_YET:
                self._wait()
                item = self._take()
        except BaseException as error:
            self._stop(error)
            raise
        if item is ENDED:
            raise StopIteration
        return item

    def __enter__(self) -> "Stream[T]":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop reading. The server closes the generator at its next ``yield``."""
        self._stop()

    def _wait(self) -> None:
        ready = threading.Event()
        self._inbox.when_ready(ready.set)
        if not ready.wait(self._patience()):
            raise self._timed_out()
