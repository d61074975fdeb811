"""How revisions follow from notes. No I/O, threads or clock.

A trigger adds a note for each changed row, in the writer's transaction, and does nothing else. An
id's revision is a base plus the number of its notes that a snapshot sees. It therefore rises with
each commit, in whatever order transactions commit, and a snapshot's revisions fit its rows.

Once the broker has confirmed an id's event, a relay *folds* its notes: it deletes as many as it
saw, and stores the revision that it sent as the new base. That changes no revision.

A deleted resource keeps no base. Instead the source's *floor* rises to its last revision, and an
id that has notes but no base counts from the floor. So a revision never falls, and it changes only
while a note waits, which means that an event will tell of it.
"""

from collections.abc import Collection
from dataclasses import dataclass

ALL = ""  # the key of a note that says that any resource may have changed; no id is empty


@dataclass(frozen=True)
class Fold:
    """The changes to our tables that end a batch. They are valid only if made all together."""

    number: int  # the folds of a source are counted; it is void if another has taken its number
    floor: int
    notes: dict[str, int]  # how many of each key's to delete
    bases: dict[str, int]  # to store
    gone: list[str]  # the keys whose bases to delete


@dataclass(frozen=True)
class Counts:
    """What one snapshot of our tables says of some keys."""

    folds: int
    floor: int
    bases: dict[str, int]  # of those that have one
    notes: dict[str, int]  # of them all

    def revision(self, key: str) -> int:
        """It is 0 for a row that has not changed since the triggers were installed."""
        notes = self.notes[key]
        return self.bases.get(key, self.floor if notes else 0) + notes

    def fold(self, existing: Collection[str]) -> Fold:
        gone = [key for key in self.notes if key not in existing]
        return Fold(
            number=self.folds + 1,
            floor=max([self.floor, *map(self.revision, gone)]),
            notes=self.notes,
            bases={key: self.revision(key) for key in existing},
            gone=gone,
        )
