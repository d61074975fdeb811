"""The changes that ``on_change`` has yet to hear of. No I/O, threads or clock."""

import heapq
import math
from collections import OrderedDict
from dataclasses import dataclass

from pyamqprpc._backoff import backoff
from pyamqprpc._push.resource import Value, same

MIN_BACKOFF, MAX_BACKOFF = 0.1, 30.0


@dataclass(slots=True)
class Pending:
    id: str
    old: Value | None  # as last reported
    new: Value | None
    failures: int = 0
    retry_at: float = 0


class Changes:
    """Holds one change for each id, from the state last reported to the newest."""

    def __init__(self) -> None:
        self._ready: OrderedDict[str, Pending] = OrderedDict()
        self._failed: dict[str, Pending] = {}
        self._retries: list[tuple[float, str]] = []  # a heap; items whose time differs are obsolete
        self._taken: Pending | None = None

    def __len__(self) -> int:
        return len(self._ready) + len(self._failed)

    @property
    def due(self) -> float:
        return self._retries[0][0] if self._retries else math.inf

    def note(self, id: str, old: Value | None, new: Value | None) -> None:
        """A new state is reported without waiting for a retry, since it may mend the failure."""
        pending = self._ready.get(id) or self._failed.pop(id, None) or Pending(id, old, new)
        pending.new = new
        self._ready[id] = pending

    def forget(self, id: str) -> None:
        self._ready.pop(id, None)
        self._failed.pop(id, None)
        if self._taken and self._taken.id == id:
            self._taken = None

    def take(self, now: float) -> Pending | None:
        while self.due <= now:
            at, id = heapq.heappop(self._retries)
            if id in self._failed and self._failed[id].retry_at == at:
                self._ready[id] = self._failed.pop(id)
        self._taken = None
        while self._ready and not self._taken:
            pending = self._ready.popitem(last=False)[1]
            self._taken = None if same(pending.old, pending.new) else pending
        return self._taken

    def failed(self, now: float) -> None:
        """The change last taken was not handled, so its old state is still the one reported."""
        pending = self._taken
        if pending is None:
            return
        pending.failures += 1
        if newer := self._ready.get(pending.id):
            newer.old, newer.failures = pending.old, pending.failures
            return
        pending.retry_at = now + backoff(pending.failures, MIN_BACKOFF, MAX_BACKOFF)
        self._failed[pending.id] = pending
        heapq.heappush(self._retries, (pending.retry_at, pending.id))
        if len(self._retries) > 64 + 2 * len(self._failed):
            self._retries = sorted((each.retry_at, id) for id, each in self._failed.items())
