"""Recognising a delivery that is too large for its link. No I/O, threads or clock.

The broker drops a connection on which a write has been stuck for its ``send_timeout``, and then
delivers the same message on the next one, without end.
"""

import math

MIN_BYTES = 2**16  # a smaller delivery that is cut short was only unlucky
REMEMBER = 300.0

ADVICE = "the link is too slow for the broker's tcp_listen_options.send_timeout, 30 s by default"


class CutDeliveries:
    """The connections that ended in the middle of a delivery from one queue."""

    def __init__(self) -> None:
        self.size = math.inf  # of the last such delivery, until one like it has arrived whole
        self._at = -math.inf

    def is_hopeless(self, size: int, now: float) -> bool:
        """Note such an end. One may be chance, but the second in a row is not."""
        if size < MIN_BYTES:
            return False
        is_second = self.size < math.inf and now < self._at + REMEMBER
        self.size, self._at = math.inf if is_second else size, now
        return is_second

    def arrived(self, size: int) -> None:
        if size >= 0.9 * self.size:
            self.size = math.inf
