"""How far a bus is behind its event queue. No I/O, threads or clock."""

from collections.abc import Callable


class Backlog:
    """Follows the queue by its deliveries, and by counts of the messages that wait in it.

    The broker bounds the queue by dropping its oldest messages, and gives no sign of that. But a
    queue that has overflowed is full, and stays nearly so until we have taken much out of it. So
    we ask for a count after each eighth of either bound, and give the queue up well short of them:
    no drop can go unseen. A count does not tell the size, so we add that up as the messages come.
    """

    def __init__(
        self,
        max_messages: int,
        max_bytes: int,
        max_seconds: float,
        now: float,
        on_progress: Callable[[], None],
    ) -> None:
        self.current_as_of = now  # all that reached the queue before this time has been received
        self.too_large = False
        self._max_messages = max_messages
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._on_progress = on_progress
        self._uncounted_messages = self._uncounted_bytes = 0  # received since the last count
        self._bytes = 0  # received since the messages of a count had last all come
        self._awaited = 0  # how many of those that were counted have yet to come
        self._asked_at = 0.0  # of that count
        self._behind_since = 0.0  # the first count whose messages have not all come

    @property
    def is_draining(self) -> bool:
        return self._awaited > 0

    def delivered(self, size: int) -> bool:
        """Returns whether the queue should be counted, or given up."""
        self._uncounted_messages += 1
        self._uncounted_bytes += size
        self._bytes += size
        if self._bytes > self._max_bytes // 3:
            self.too_large = True
        if self._awaited:
            self._awaited -= 1
            if not self._awaited:
                self._drained()
        return self.too_large or self.wants_count

    @property
    def wants_count(self) -> bool:
        return (
            self._uncounted_messages >= self._max_messages // 8
            or self._uncounted_bytes >= self._max_bytes // 8
        )

    def counted(self, waiting: int, asked_at: float, now: float) -> None:
        self._uncounted_messages = self._uncounted_bytes = 0
        if not self._awaited or not waiting:
            self._behind_since = now
        if not self._awaited or waiting <= self._awaited:
            self._awaited, self._asked_at = waiting, asked_at
        if waiting > self._max_messages * 3 // 4 or now > self._behind_since + self._max_seconds:
            self.too_large = True
        if not waiting:
            self._drained()

    def reached(self, time: float) -> None:
        """All that the queue held at this time has been received."""
        if time > self.current_as_of and not self.too_large:
            self.current_as_of = time
            self._on_progress()

    def _drained(self) -> None:
        self._bytes = 0
        self.reached(self._asked_at)
