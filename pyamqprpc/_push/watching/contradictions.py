"""Noticing a source whose answers contradict its own events. No I/O, threads or clock."""

import math
from collections import OrderedDict
from typing import NamedTuple

from pyamqprpc._push.resource import Value

REMEMBERED_DELETES, REMEMBERED_FOR = 2000, 60.0


class Update(NamedTuple):
    revision: int
    hears_delete: bool  # the id was bound when the update came, so a later delete will reach us


class Contradictions:
    """A fetch contradicts an event if it gives a lower revision, or denies what was just published.

    A denial is normal if the resource has been deleted meanwhile, and the event of that delete may
    come before the update or after the denial. So a denial counts only once ``grace`` has passed
    with no such event, or when the published revision turns up after all. The watch's lock guards
    all of this.
    """

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._found: list[str] = []
        self._unconfirmed: dict[str, Update] = {}  # updates of ids that the cache lacks
        self._denied: OrderedDict[str, tuple[float, Update]] = OrderedDict()  # and when each counts
        self._deletes: OrderedDict[str, float] = OrderedDict()  # and other events with no value

    @property
    def due(self) -> float:
        """When ``take`` may next have something because time has passed."""
        return next(iter(self._denied.values()), (math.inf,))[0]

    def published(self, id: str, update: Update) -> None:
        self._unconfirmed[id] = update

    def may_be_deleted(self, id: str, now: float) -> None:
        self.forget(id)
        self._deletes[id] = now
        self._deletes.move_to_end(id)
        if len(self._deletes) > REMEMBERED_DELETES:
            self._deletes.popitem(last=False)

    def answered(self, id: str, answer: Value | None, cached: Value | None, now: float) -> bool:
        """Take the answer to a fetch that began after every event of the id.

        Returns whether the answer is suspect, so that the id should be fetched again.
        """
        update = self._unconfirmed.pop(id, None)
        if answer is None:
            if update and now > self._deletes.get(id, -math.inf) + REMEMBERED_FOR:
                self._denied.setdefault(id, (now + self._grace, update))
            return id in self._denied
        denied = self._denied.pop(id, None)
        newest = cached or update
        if newest and answer.revision < newest.revision:
            self._found.append(
                f"gave revision {answer.revision} of {id!r:.80} after revision {newest.revision}"
            )
            return True
        if denied and answer.revision <= denied[1].revision:
            self._found.append(f"found {id!r:.80} only some time after it was published")
        return False

    def take(self, now: float) -> list[str]:
        """What fetches have done wrong since the last call, in words."""
        while self.due <= now:
            id, (_, update) = self._denied.popitem(last=False)
            if update.hears_delete:
                self._found.append(f"did not find {id!r:.80}, which had just been published")
        found, self._found = self._found, []
        return found

    def forget(self, id: str) -> None:
        self._unconfirmed.pop(id, None)
        self._denied.pop(id, None)

    def events_lost(self) -> None:
        """The delete that would explain a denial may be among them."""
        self._unconfirmed.clear()
        self._denied.clear()
