"""How far a bus is behind its event queue. No I/O, threads or clock."""

from collections.abc import Callable


class QueueBacklog:
    """Follows the queue by its deliveries, and by counts of the messages that wait in it.

    The broker bounds the queue by dropping its oldest messages, and gives no sign of that. But a
    queue that has overflowed is full, and stays nearly so until we have taken much out of it. So
    we ask for a count after each eighth of either bound, and give the queue up well short of them:
    no drop can go unseen. A count does not tell the size, so we add that up as the messages come.

    The I/O thread runs it.
    """

    def __init__(
        self,
        max_messages: int,
        max_bytes: int,
        max_seconds: float,
        now: float,
        on_progress: Callable[[], None],
    ) -> None:
        """``on_progress`` is called whenever ``current_as_of`` has advanced."""
        # All that reached the queue before this time has been received.
        self.current_as_of = now
        # Whether the queue must be given up.
        self.too_large = False
        self._max_messages = max_messages
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._on_progress = on_progress
        # What has been received since the last count.
        self._uncounted_messages = 0
        self._uncounted_bytes = 0
        # The bytes that have been received since we last caught up with a count.
        self._bytes_while_behind = 0
        # How many of the messages of a count have yet to come, and when we asked for that count.
        self._awaited = 0
        self._asked_at = 0.0
        # The time of the first count that we have not caught up with.
        self._behind_since = 0.0

    @property
    def is_draining(self) -> bool:
        """Whether some of the messages that were counted have yet to come."""
        return self._awaited > 0

    @property
    def wants_count(self) -> bool:
        return (
            self._uncounted_messages >= self._max_messages // 8
            or self._uncounted_bytes >= self._max_bytes // 8
        )

    def delivered(self, size: int) -> bool:
        """Note a delivery. Returns whether the queue should now be counted, or given up."""
        self._uncounted_messages += 1
        self._uncounted_bytes += size
        self._bytes_while_behind += size
        if self._bytes_while_behind > self._max_bytes // 3:
            self.too_large = True
        if self._awaited:
            self._awaited -= 1
            if not self._awaited:
                self._caught_up()
        return self.too_large or self.wants_count

    def counted(self, waiting: int, asked_at: float, now: float) -> None:
        """Note the broker's answer that so many messages wait in the queue."""
        self._uncounted_messages = 0
        self._uncounted_bytes = 0
        if not self.is_draining or waiting == 0:
            self._behind_since = now
        # Follow whichever count we will catch up with first.
        if not self.is_draining or waiting <= self._awaited:
            self._awaited = waiting
            self._asked_at = asked_at
        is_nearly_full = waiting > self._max_messages * 3 // 4
        is_too_slow = now > self._behind_since + self._max_seconds
        if is_nearly_full or is_too_slow:
            self.too_large = True
        if waiting == 0:
            self._caught_up()

    def reached(self, time: float) -> None:
        """Note that all that the queue held at this time has been received."""
        if time > self.current_as_of and not self.too_large:
            self.current_as_of = time
            self._on_progress()

    def _caught_up(self) -> None:
        self._bytes_while_behind = 0
        self.reached(self._asked_at)
