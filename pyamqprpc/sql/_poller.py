"""The thread that looks for notes."""

import collections
import math
import threading
from collections.abc import Sequence

import sqlalchemy as sa

from pyamqprpc._base import threads
from pyamqprpc._base.clock import monotonic

from . import _ledger
from ._database import Database
from ._progress import NO_NOTES, Progress
from ._trouble import warn

RETRY_AFTER = 0.5
LOOKS = 20  # in one interval, where the database can wait for notes by itself
MAX_WAIT = 0.25  # Seconds in one such wait. A close or a fork has to wait for its end.
COUNT_AFTER = 0.1  # A backlog is counted for its gauge once it has lasted so many seconds.
COUNT_EVERY = 10  # intervals
REST = 20  # After a query, the poller rests so many times as long, so that none becomes a burden.
MAX_REST = 1.0  # seconds
SPACING = 0.19  # of an interval, from one sweep to the next while a source has notes

# Horizons are dropped this often, since notes that a restore brings back may lie below them.
FORGET_EVERY = 60.0


class Poller:
    """Makes one query for all sources, and wakes the forwarders of those that have notes.

    Such a forwarder then sweeps at a steady pace by itself, until a poll finds no notes. Meanwhile
    its source is left out of the wait for notes. ``thread`` runs all of it.
    """

    def __init__(
        self,
        database: Database,
        sources: Sequence[Progress],
        interval: float,
        stopping: threading.Event,
    ) -> None:
        self.thread = threads.new("relay", self._run)
        self._database = database
        self._backend = database.backend
        self._sources = sources
        self._interval = interval
        self._stopping = stopping
        #: When the last poll began.
        self._polled_at = -math.inf
        #: How long the last few polls took. One alone may have been slow by chance.
        self._poll_times = collections.deque([0.0], maxlen=5)
        #: When backlogs may next be counted.
        self._count_at = -math.inf
        #: When the horizons are next dropped.
        self._forget_at = -math.inf

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._poll()
                self._wait()
            except Exception as error:
                if self._stopping.is_set():
                    return
                types = ", ".join(source.type for source in self._sources)
                warn("%s: cannot ask the database for changes, and will retry", types, error=error)
                self._forget_at = -math.inf  # The next server may be another.
                self._stopping.wait(max(self._interval, RETRY_AFTER))

    def _poll(self) -> None:
        began = monotonic()
        horizons = {source.type: source.horizon for source in self._sources}
        if began > self._forget_at:
            horizons = dict.fromkeys(horizons, 0)
            self._forget_at = began + FORGET_EVERY
        with self._database.connect("polling") as connection, self._backend.autocommit(connection):
            found = self._backend.poll(connection, horizons)
            self._polled_at = began
            self._poll_times.append(monotonic() - began)
            for source in self._sources:
                source.spacing = max(SPACING * self._interval, self._rest())
                source.has_notes = found[source.type].has_notes
                source.horizon = found[source.type].horizon
                if source.has_notes:
                    source.wake.set()
                else:
                    source.empty_at = began
                if source.behind < COUNT_AFTER or not source.has_notes:
                    source.counted = NO_NOTES
            self._count_backlogs(connection)

    def _count_backlogs(self, connection: sa.Connection) -> None:
        began = monotonic()
        # The first change after a quiet spell may look as old as the wait that it ended.
        lasting = 2 * self._interval + COUNT_AFTER
        late = [each for each in self._sources if each.has_notes and each.behind > lasting]
        if late and began > self._count_at:
            for source in late:
                source.counted = _ledger.count_notes(connection, self._backend, source.type)
            pause = max(COUNT_EVERY * self._interval, REST * (monotonic() - began))
            self._count_at = monotonic() + pause

    def _rest(self) -> float:
        """For how many seconds to leave the notes alone, if queries of them are slow.

        They are while an old transaction keeps deleted notes, unless a horizon lies behind those.
        """
        poll_took = min(self._poll_times)
        if poll_took <= self._interval / LOOKS:
            return 0
        return min(REST * poll_took, MAX_REST)

    def _wait(self) -> None:
        quiet = {each.type: each.horizon for each in self._sources if not each.has_notes}
        is_idle = len(quiet) == len(self._sources)
        rest = self._rest()
        if quiet and not rest:
            # A note ends the wait in the database, so a longer one costs an idle source no delay.
            seconds = 2 * self._interval if is_idle else self._interval
            if self._wait_in_database(quiet, min(seconds, MAX_WAIT)):
                return
        pause = max(self._interval, rest)
        self._stopping.wait(max(0, self._polled_at + pause - monotonic()))

    def _wait_in_database(self, horizons: dict[str, int], seconds: float) -> bool:
        step = self._interval / LOOKS
        with self._database.connect("polling") as connection, self._backend.autocommit(connection):
            return self._backend.wait_for_notes(connection, horizons, seconds, step)
