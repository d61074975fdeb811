"""The waits of one ``close``, which share its timeout."""

import math
import sys
import threading
import time

from .. import _checks
from .link import Link

PATIENCE = 1.25  # with a silent broker; short enough for a process to exit within 2 s
RESERVE = 0.3  # the end of the timeout, and the least that it is: for the last words to the broker
JOIN = 0.2  # for a thread that should be ending already
MARGIN = 0.05  # the very end, for dropping the connection


class Closing:
    """Used by the one thread that is closing something.

    ``clean`` turns false when work may have been cut short, between a commit and its publish.
    """

    def __init__(self, link: Link, timeout: float, *, hurry: bool = False) -> None:
        self.clean = not _failing()
        self._link = link
        self._hurry = hurry
        self._gave_up_at = -math.inf  # on a silent broker
        self._allow(_checks.seconds("timeout", timeout, zero=True))

    def _allow(self, timeout: float) -> None:
        now = time.monotonic()
        self._work_until = now + max(timeout - RESERVE, timeout / 2)
        self._end = now + max(timeout, RESERVE) - MARGIN

    def give_up(self) -> None:
        """Go on as if the timeout had been 0."""
        self.clean = False
        self._allow(0)

    @property
    def left(self) -> float:
        """How long users' code may still take."""
        return max(0, self._work_until - time.monotonic())

    @property
    def reserve(self) -> float:
        """How long to wait for a thread that should be ending already."""
        return min(JOIN, max(0.01, self._end - time.monotonic()))

    def wait_for_work(self, done: threading.Event) -> bool:
        """Wait for users' code, up to the timeout."""
        while not done.wait(min(0.1, self.left)):
            if not self.left or self._link.stopped.is_set():
                return False
        return True

    def wait_for_delivery(self, done: threading.Event) -> bool:
        """Wait for messages that matter: through an outage, unless the process is to exit."""
        return (not self._hurry and self.wait_for_work(done)) or self.wait_for_broker(done)

    def wait_for_broker(self, done: threading.Event) -> bool:
        """Wait for the broker to answer, but only while it shows signs of life."""
        link, began = self._link, time.monotonic()
        if link.heard_at < self._gave_up_at:  # one silence is waited out once, not at each step
            return done.is_set()
        until = max(self._work_until, (began + self._end) / 2)  # later steps need time too
        while not done.wait(min(0.02, max(0, until - time.monotonic()))):
            now = time.monotonic()
            if now > max(began, link.heard_at) + PATIENCE:
                self._gave_up_at = now
                break
            if now >= until or link.stopped.is_set():
                break
        return done.is_set()


def _failing() -> bool:
    """Whether an exception is under way, other than an exit with success."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return bool(error.code)
    return isinstance(error, (Exception, KeyboardInterrupt))
