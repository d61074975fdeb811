"""Whether a relay keeps up with one source, and so whether its watchers may count as synced."""

import threading

from pyamqprpc._base.clock import monotonic

from ._ledger import NoteCount

# Watchers must not count as synced once a change has waited 15 s. The rest is for telling them.
BLIND_AFTER = 13.0
OVERDUE = 1.0  # When a poll is this many seconds late, changes may be waiting unseen.

NO_NOTES = NoteCount(0, 0)


class Progress:
    """What a relay's threads know of one source.

    Each attribute is only ever replaced whole, by the thread that its comment names, so any thread
    may read it with no lock.
    """

    def __init__(self, type: str, interval: float) -> None:
        self.type = type
        self._interval = interval
        #: The poller sets it when there are notes, and the forwarder waits for it.
        self.wake = threading.Event()
        #: Whether the last poll found notes (the poller).
        self.has_notes = False
        #: The seconds from one sweep to the next while there are notes (the poller).
        self.spacing = interval
        #: Where queries of the notes may begin (the poller).
        self.horizon = 0
        #: The size of a backlog that has lasted long enough to be counted (the poller).
        self.counted = NO_NOTES
        #: When the last poll that found no notes began (the poller).
        self.empty_at = monotonic()
        #: When the last sweep began whose events have all been confirmed (the forwarder).
        self.swept_at = self.empty_at
        #: When the source last passed its checks (the inspector).
        self.checked_at = self.empty_at
        #: Why it failed its last checks, if it did (the inspector).
        self.fault = ""

    @property
    def behind(self) -> float:
        """Every change that was committed more than so many seconds ago has been relayed."""
        return monotonic() - max(self.empty_at, self.swept_at)

    def backlog(self) -> int:
        return max(1, self.counted.notes) if self.has_notes else 0

    def lag(self) -> float:
        """For how long a change has been waiting, or may have been for all that we can tell."""
        if self.fault:
            return monotonic() - self.checked_at
        if self.has_notes or self.behind > self._interval + OVERDUE:
            return max(self.behind, self.counted.age)
        return 0

    def why_blind(self) -> str:
        """Why watchers may be missing changes, if they may."""
        if self.fault:
            return self.fault
        if self.behind > BLIND_AFTER and self.has_notes:
            return f"{self.type}: changes have waited for over {BLIND_AFTER:g} s to be relayed"
        if max(self.behind, monotonic() - self.checked_at) > BLIND_AFTER:
            return f"{self.type}: the database has not answered the relay for {BLIND_AFTER:g} s"
        return ""
