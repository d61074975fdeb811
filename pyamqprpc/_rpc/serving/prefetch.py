"""How many requests to take from a queue at once. No I/O, threads or clock."""

import math

LARGE = 2**20  # smaller requests are not counted
MAX_BYTES = 64 * 2**20
RESTORE_AFTER = 5.0


class Prefetch:
    """AMQP bounds unacked deliveries only by their number, so lower that while they are large."""

    def __init__(self, workers: int) -> None:
        self.count = workers
        self.due = math.inf  # call ``tick`` then
        self.large: dict[int, int] = {}  # the sizes of unacked large deliveries, by tag
        self._workers = workers

    def delivered(self, tag: int, size: int, now: float) -> None:
        """Call it for each delivery of at least ``LARGE`` bytes."""
        self.large[tag] = size
        if self.count < self._workers or sum(self.large.values()) > MAX_BYTES:
            self.count = min(self.count, max(1, MAX_BYTES // size))
            self.due = now + RESTORE_AFTER

    def tick(self, now: float) -> None:
        """Restore the count once few large requests are held, and none has come for a while."""
        if now >= self.due:
            if sum(self.large.values()) <= MAX_BYTES // 2:
                self.count, self.due = self._workers, math.inf
            else:
                self.due = now + RESTORE_AFTER
