"""What a watch's fetch threads do: ask the source, and check data against the model."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._base.clock import monotonic
from pyamqprpc._base.pool import Pool
from pyamqprpc._push.events import Event
from pyamqprpc._push.resource import Answer, Value
from pyamqprpc._push.source import SourceFunctions
from pyamqprpc._rpc.request import detached_context

from .remote import RemoteSource
from .schedule import Query

# A function that gives the cached value of an id.
Cached = Callable[[str], Value | None]


class Reader:
    """Uses the watch's own functions where it has them, and otherwise the type's publishers.

    Each method runs in a fresh copy of the ``contextvars`` in which the reader was made.
    """

    def __init__(self, local: SourceFunctions, remote: RemoteSource) -> None:
        self.codec = local.codec
        self.remote = remote
        # A watch that has its own `fetch` may have no publisher to ask for listings.
        self.can_list = local.fetch is None or local.list_ids is not None
        self._local = local
        self._context = detached_context()

    def ask(self, query: Query, cached: Cached) -> Answer | list[str]:
        """The answer to a fetch, or the ids of a listing."""
        return self._context.copy().run(self._ask, query, cached)

    def fits(self, id: str, value: Value) -> bool:
        return self._context.copy().run(self._why_misfit, id, value) is None

    def _ask(self, query: Query, cached: Cached) -> Answer | list[str]:
        if query.selector and self._local.list_ids is not None:
            return self._local.read_ids(query.selector)
        if query.selector:
            return self.remote.list_ids(query.selector)
        if self._local.fetch is not None:
            return self._local.read(query.ids)
        held = {id: value for id in query.ids if (value := cached(id))}
        answer = self.remote.fetch(query.ids, held)
        if self.codec.converter is None:
            return answer
        misfits = dict(answer.misfits)
        for id, value in answer.values.items():
            # For speed, a value that has been cached is not checked again.
            if id in misfits or value == held.get(id):
                continue
            if reason := self._why_misfit(id, value):
                misfits[id] = reason
        return answer._replace(misfits=misfits)

    def _why_misfit(self, id: str, value: Value) -> str | None:
        try:
            self.codec.decode(id, value)
        except BaseException as error:  # A model's validator may raise anything.
            return f"{type(error).__name__}: {error}"
        return None


class UpdateValidator:
    """A model's validators are users' code, so updates make a detour through a fetch thread.

    An update that does not fit goes on as a ``changed``, which leads to a fetch. At most one update
    waits for each id. The I/O thread runs all of this but ``_check``.
    """

    def __init__(
        self,
        io: IOThread,
        pool: Pool,
        reader: Reader,
        deliver: Callable[[Event], None],
        on_progress: Callable[[], None],
    ) -> None:
        # When the oldest of the updates that are being checked arrived.
        self.busy_since = math.inf
        self._io = io
        self._pool = pool
        self._reader = reader
        # `_deliver` is called with each checked event, and `_on_progress` after each batch.
        self._deliver = deliver
        self._on_progress = on_progress
        # The updates for the next batch, by id, and when the first of them arrived.
        self._waiting: dict[str, Event] = {}
        self._waiting_since = math.inf

    def add(self, update: Event) -> None:
        if earlier := self._waiting.get(update.id):
            assert earlier.value and update.value
            if earlier.value.revision >= update.value.revision and earlier.value != update.value:
                # Only the source can say which of the two is right.
                self._deliver(_as_changed(update))
                return
        self._waiting[update.id] = update
        self._waiting_since = min(self._waiting_since, monotonic())
        if self.busy_since == math.inf:
            self._start_batch()

    def stop(self) -> None:
        self._waiting.clear()

    def _start_batch(self) -> None:
        self.busy_since = self._waiting_since
        self._waiting_since = math.inf
        if self._waiting:
            self._pool.submit(self._check, list(self._waiting.values()))
            self._waiting = {}

    def _check(self, updates: list[Event]) -> None:
        checked = []
        for update in updates:
            assert update.value
            fits = self._reader.fits(update.id, update.value)
            checked.append(update if fits else _as_changed(update))
        self._io.soon(self._on_checked, checked)

    def _on_checked(self, events: list[Event]) -> None:
        for event in events:
            self._deliver(event)
        self._start_batch()
        self._on_progress()


def _as_changed(update: Event) -> Event:
    return replace(update, value=None)
