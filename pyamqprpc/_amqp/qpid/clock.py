"""What a connection knows of its broker's clock. No I/O, threads or clock."""

import math


class BrokerClock:
    """Qpid takes an expiration as a time on its own clock, which need not agree with ours.

    A reading is taken at some moment between our question and its answer. Each conversion assumes
    the end of that span by which nothing happens too early.
    """

    def __init__(self, wall: float, now: float) -> None:
        """Until the first reading, it goes by this host's ``wall`` clock."""
        self._least = self._most = wall - now  # by how much it is ahead of monotonic time
        self.uncertainty = math.inf

    def read(self, millis: int, asked_at: float, answered_at: float) -> None:
        """A reading narrows the earlier ones. If it contradicts them, the clock has been set."""
        least, most = millis / 1000 - answered_at, (millis + 1) / 1000 - asked_at
        if self.uncertainty < math.inf and least <= self._most and most >= self._least:
            least, most = max(least, self._least), min(most, self._most)
        self._least, self._most, self.uncertainty = least, most, most - least

    def millis_at(self, at: float) -> int:
        """The broker's time at this monotonic time, or a little later."""
        return math.ceil((at + self._most) * 1000)

    def millis_until(self, millis: int, now: float) -> int:
        return max(0, math.ceil(millis - (now + self._least) * 1000))
