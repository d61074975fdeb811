"""The broker's limits on channels and consumers. No I/O, threads or clock."""

import math

from . import rabbitmq

REMEMBERED = 300.0  # seconds, after which we may find out whether a limit has been lifted
FEWEST_CHANNELS = 4  # what a caller or one queue of a server needs


class Limits:
    """What a bus has learnt of the limits that its broker enforces by hanging up.

    The broker does not announce them. Later connections keep within them, so that what does not
    fit is refused by us, and the rest of the bus goes on.
    """

    def __init__(self) -> None:
        self.reason = ""  # the broker's words
        self._channels = self._consumers = math.inf
        self._until = -math.inf

    def channels(self, now: float) -> float:
        """How many one connection may have."""
        return self._channels if now < self._until else math.inf

    def consumers(self, now: float) -> float:
        """How many one channel may have."""
        return self._consumers if now < self._until else math.inf

    def learn(self, reason: str, channels_open: int, now: float) -> bool:
        """A connection has ended for this reason. Returns whether that was a limit."""
        channels, consumers = rabbitmq.channel_limit(reason), rabbitmq.consumer_limit(reason)
        if channels is None and consumers is None:
            return False
        self._channels, self._consumers = self.channels(now), self.consumers(now)
        if channels is not None:
            # Other connections count towards that limit too, so we may get fewer than it says.
            most = min(channels, self._channels - 1, channels_open)
            self._channels = max(most, min(channels, FEWEST_CHANNELS))
        if consumers is not None:
            self._consumers = consumers
        self.reason, self._until = reason, now + REMEMBERED
        return True
