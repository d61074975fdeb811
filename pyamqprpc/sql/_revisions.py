"""How revisions follow from notes. No I/O, threads or clock.

A trigger adds a note for each changed row, in the writer's transaction, and does nothing else. An
id's revision is a base plus the number of its notes that a snapshot sees. It therefore rises with
each commit, in whatever order transactions commit, and a snapshot's revisions fit its rows.

Once the broker has confirmed an id's event, a relay *folds* its notes: it deletes as many as it
saw, and stores their sum with the old base as the new base. That changes no revision, so several
batches can share one fold. Between two folds, an id whose number of notes stays has not changed.

A deleted resource keeps no base. Instead the source's *floor* rises to its last base, and an id
that has notes but no base counts from the floor. So a revision never falls.

A note with the key ``ALL`` raises every revision by one, and has watchers resync. Such notes are
folded into the source's *shift*. So a revision changes only while a note waits, which means that
watchers will be told of it. The shift begins at the time of the install, in microseconds.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

ALL = ""  # the key of a note that says that any resource may have changed; no id is empty


@dataclass(frozen=True)
class Fold:
    """The changes to our tables that end a batch. They are valid only if made all together."""

    #: The folds of a source are counted. This one is void if another has taken its number.
    number: int
    floor: int
    shift: int
    #: How many notes of each key to delete.
    notes: dict[str, int]
    #: The bases to store.
    bases: dict[str, int]
    #: The keys whose bases to delete.
    gone: list[str]
    #: The keys of the resources that notes of joined rows have led to. Each gets a note.
    reached: Sequence[str]
    #: Whether it surely leaves the floor and the shift alone, and adds no notes. An empty ``gone``
    #: does not show that, since a resource may have gone and come back.
    keeps_revisions: bool

    def followed_by(self, later: "Fold") -> "Fold":
        """One fold in place of two with the same number. For a key in both, the later counts."""
        bases = self.bases | later.bases
        for key in later.gone:
            bases.pop(key, None)
        gone = [key for key in self.gone if key not in later.notes]
        return Fold(
            number=self.number,
            floor=max(self.floor, later.floor),
            shift=later.shift,
            notes=self.notes | later.notes,
            bases=bases,
            gone=gone + later.gone,
            reached=[*self.reached, *later.reached],
            keeps_revisions=self.keeps_revisions and later.keeps_revisions,
        )

    def rest_after(self, earlier: "Fold") -> "Fold":
        """What is left of ``earlier.followed_by(...)`` once ``earlier`` has been made alone.

        That one must change no revision, or the bases here could be lower than a fetch has shown.
        """
        assert earlier.keeps_revisions
        notes = {
            key: left
            for key, count in self.notes.items()
            if (left := count - earlier.notes.get(key, 0))
        }
        bases = {key: self.bases[key] for key in notes if key in self.bases}
        return replace(self, number=self.number + 1, notes=notes, bases=bases)


@dataclass(frozen=True)
class Counts:
    """What one snapshot of our tables says of some keys."""

    folds: int
    floor: int
    shift: int
    #: The base of each key that has one.
    bases: dict[str, int]
    #: How many notes each key has. ``ALL`` is always among the keys.
    notes: dict[str, int]

    def revision(self, key: str) -> int:
        return self.shift + self.notes[ALL] + self._next_base(key)

    def is_before(self, fold: Fold) -> bool:
        """Whether the fold can still be made, since no other has taken its number."""
        return fold.number == self.folds + 1

    def since(self, earlier: Fold) -> "Counts":
        """These counts without the keys that have had no further note since an earlier batch."""
        notes = {key: count for key, count in self.notes.items() if count != earlier.notes.get(key)}
        notes[ALL] = self.notes[ALL]
        return Counts(self.folds, self.floor, self.shift, self.bases, notes)

    def fold(
        self, existing: Collection[str], gone: Collection[str], reached: Sequence[str] = ()
    ) -> Fold:
        """A row that ``where`` or ``load`` hides counts as existing, so that it keeps its base."""
        return Fold(
            number=self.folds + 1,
            floor=max([self.floor, *map(self._next_base, gone)]),
            shift=self.shift + self.notes[ALL],
            notes={key: count for key, count in self.notes.items() if count},
            bases={key: self._next_base(key) for key in existing},
            gone=list(gone),
            reached=reached,
            keeps_revisions=not (gone or reached or self.notes[ALL]),
        )

    def _next_base(self, key: str) -> int:
        notes = self.notes[key]
        return self.bases.get(key, self.floor if notes else 0) + notes
