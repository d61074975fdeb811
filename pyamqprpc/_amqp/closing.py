"""The waits of one ``close``, which share its timeout."""

import sys
import threading
import time

from .. import _checks
from .link import Link

PATIENCE = 1.25  # with a silent broker; short enough for a process to exit within 2 s
RESERVE = 0.2  # of the timeout, for dropping the connection and joining threads


class Closing:
    """Used by the one thread that is closing something.

    ``clean`` turns false when work may have been cut short, between a commit and its publish.
    """

    def __init__(self, link: Link, timeout: float, *, hurry: bool = False) -> None:
        timeout = _checks.seconds("timeout", timeout, zero=True)
        self.clean = not isinstance(sys.exc_info()[1], (Exception, KeyboardInterrupt))
        self._link = link
        self._hurry = hurry
        self._end = time.monotonic() + timeout
        self._deadline = self._end - min(RESERVE, timeout / 2)
        self._silent_since: float | None = None

    @property
    def left(self) -> float:
        return max(0, self._deadline - time.monotonic())

    @property
    def reserve(self) -> float:
        """How long to wait for a thread that should be ending already."""
        return min(RESERVE, max(0.01, self._end - time.monotonic()))

    def wait_for_work(self, done: threading.Event) -> bool:
        """Wait for users' code, up to the timeout."""
        deadline = self._deadline
        while not done.wait(min(0.1, self.left)):
            if time.monotonic() >= deadline or self._link.stopped.is_set():
                return False
        return True

    def wait_for_delivery(self, done: threading.Event) -> bool:
        """Wait for messages that matter: through an outage, unless a signal said to exit."""
        return self.wait_for_broker(done) if self._hurry else self.wait_for_work(done)

    def wait_for_broker(self, done: threading.Event) -> bool:
        """Wait for the broker to answer, but only while it shows signs of life."""
        since = self._silent_since or time.monotonic()
        while not done.wait(min(0.02, self.left)):
            if connection := self._link.connection:
                since = max(since, connection.heard_at)
            if not self.left or time.monotonic() > since + PATIENCE or self._link.stopped.is_set():
                self._silent_since = since  # do not wait that long again for each later step
                return False
        return True
