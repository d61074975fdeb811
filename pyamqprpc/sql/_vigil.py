"""Whether a relay can rule out that a table was emptied, where only a lookout sees that. No I/O.

A lookout sees nothing from before its snapshot. So a relay has a *gap* at its start, and after it
has lost its snapshot to a fork or with a connection. It then posts a new *token* in the roster.

A relay is *sound* if watchers have been told of all that happened before its last look. One that
reads a token, then looks, and is still sound, has covered that token's gap, and *vouches* for it.
A relay whose gap nobody can cover has watchers resync, which makes it sound too.

The order of those reads and writes is the proof. Clocks only decide how long a relay waits.
"""

import uuid
from collections.abc import Sequence
from typing import NamedTuple

# A relay that has not looked for so many seconds may be dead, and nobody waits for it. With one
# more round of checks, a truncation that it missed still causes a resync within 15 s.
SILENT_AFTER = 7.5
FORGET_AFTER = 600.0  # After so many seconds of silence, a relay's entry is deleted.

SOUND = "sound"
WAITING = "waiting"
CLOSED = "closed"


class Sighting(NamedTuple):
    """What a ``Lookout`` says of some tables."""

    #: How often it has begun to watch anew, with no knowledge of the time before.
    gaps: int
    #: For each table, a number that rises whenever it may have been emptied under watch.
    alarms: list[int]


class RosterEntry(NamedTuple):
    """What another relay of the same source last posted."""

    relay: str
    token: str
    #: ``SOUND``, ``WAITING`` or ``CLOSED``.
    state: str
    #: The tokens for which it vouches.
    vouched: Sequence[str]
    #: The seconds since it was posted. It may be negative if two nodes' clocks differ.
    age: float


class Vigil(NamedTuple):
    """What one relay knows of one source after a look."""

    token: str = ""
    is_sound: bool = False
    #: The tokens for which it vouches.
    vouched: Sequence[str] = ()
    #: What the lookout said. It is ``None`` before the first look.
    sighting: Sighting | None = None
    #: The digest of what ``Backend.storage`` said. Relays cannot compare theirs, since the nodes of
    #: a cluster differ.
    storage: str = ""

    def after(
        self, others: Sequence[RosterEntry], sighting: Sighting, storage: str, must_resync: bool
    ) -> tuple["Vigil", bool]:
        """The next vigil, and whether watchers must resync before it holds.

        ``others`` must have been read before the ``sighting`` and the ``storage``.
        """
        token = self.token
        is_sound = self.is_sound
        if self.sighting is None or sighting.gaps != self.sighting.gaps:
            token = uuid.uuid4().hex
            is_sound = False
        elif sighting.alarms != self.sighting.alarms or storage != self.storage:
            must_resync = True
        is_sound = is_sound or _is_vouched_for(token, others)
        if not is_sound and not any(_can_vouch(other, others) for other in others):
            must_resync = True
        is_sound = is_sound or must_resync
        vouched = self.vouched
        if is_sound:
            vouched = [other.token for other in others if other.state == WAITING]
        return Vigil(token, is_sound, vouched, sighting, storage), must_resync


def forgotten(relay: str, others: Sequence[RosterEntry]) -> list[str]:
    """The relays whose entries this one is to delete.

    Only the first of the running relays deletes any, since two that did would conflict on Galera.
    """
    if any(_is_running(other) and other.relay < relay for other in others):
        return []
    return [other.relay for other in others if abs(other.age) > FORGET_AFTER]


def _is_vouched_for(token: str, entries: Sequence[RosterEntry]) -> bool:
    return any(token in entry.vouched for entry in entries)


def _can_vouch(entry: RosterEntry, entries: Sequence[RosterEntry]) -> bool:
    """A relay that has been vouched for finds that out at its next look."""
    return _is_running(entry) and (entry.state == SOUND or _is_vouched_for(entry.token, entries))


def _is_running(entry: RosterEntry) -> bool:
    return entry.state != CLOSED and abs(entry.age) < SILENT_AFTER
