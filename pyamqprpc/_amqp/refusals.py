"""What a refused publish does to the messages beside it. No I/O, threads or clock.

The broker refuses a message by closing its channel. It drops that message and all behind it, and
never confirms those before it, though it has routed them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from . import rabbitmq
from .entities import ACCESS_REFUSED, NOT_FOUND, Refused
from .message import Message, PublishOutcome

TRUSTED_AFTER = 64  # with this many keys tried and none refused, further ones are not held back
MAX_KNOWN_KEYS = 2**16
LONGEST_HOLD = 0.5  # how long a new key waits for the confirms before it


class Written(NamedTuple):
    message: Message
    size: int
    returned: bool


def outcomes(
    written: Sequence[Written], error: Refused, *, confirmed_any: bool
) -> list[PublishOutcome]:
    """As much as can be known of the unconfirmed messages of a channel that has closed."""
    found = [PublishOutcome.RETURNED if w.returned else PublishOutcome.UNKNOWN for w in written]
    text, last = str(error), len(written) - 1
    if error.code == ACCESS_REFUSED:
        named = [rabbitmq.forbids_key(text, each.message.key) for each in written]
        if any(named):
            first = named.index(True)
            found[first:] = [
                PublishOutcome.FORBIDDEN if is_named else PublishOutcome.DROPPED
                for is_named in named[first:]
            ]
        elif not confirmed_any:
            found = [PublishOutcome.FORBIDDEN] * len(written)
        elif written:  # the permission was withdrawn on the way, and we cannot tell when
            found[last] = PublishOutcome.FORBIDDEN
    elif error.code == NOT_FOUND and written:
        found[last] = PublishOutcome.DROPPED
    elif (size := rabbitmq.refused_size(text)) in (sizes := [each.size for each in written]):
        first = sizes.index(size)
        found[first:] = [PublishOutcome.TOO_LARGE] + [PublishOutcome.DROPPED] * (last - first)
    return found


class KeyGuard:
    """Keeps a routing key that the broker forbids from costing other messages their confirms.

    The first message with a new key waits until all before it are confirmed. If it is refused,
    nothing is in doubt: those behind it were dropped, and are sent again. That costs a round trip
    for each key, so it ends after ``TRUSTED_AFTER`` keys, unless the broker has refused one.
    """

    def __init__(self) -> None:
        self.known: set[bytes] = set()  # keys that have been written, and not refused
        self._wary = False  # the broker has refused a key
        self._held_by: Message | None = None  # the oldest unconfirmed one, when a key last waited
        self._hold_until = math.inf

    def write_at(self, oldest_unconfirmed: Message | None, now: float) -> float:
        """When a message with a key that is not ``known`` may be written."""
        if oldest_unconfirmed and (self._wary or len(self.known) < TRUSTED_AFTER):
            if oldest_unconfirmed is not self._held_by:  # a stuck confirm holds keys up only once
                self._held_by, self._hold_until = oldest_unconfirmed, now + LONGEST_HOLD
            if now < self._hold_until:
                return self._hold_until
        else:
            self._held_by = None
        return now

    def written(self, key: bytes) -> None:
        if len(self.known) >= MAX_KNOWN_KEYS:
            self.known = set(list(self.known)[:TRUSTED_AFTER])
        self.known.add(key)

    def channel_closed(self, written: Sequence[Written], error: Refused) -> None:
        """The keys of the unconfirmed messages may not have been put to the test."""
        keys = {each.message.key for each in written}
        self.known -= keys
        self._wary |= any(rabbitmq.forbids_key(str(error), key) for key in keys)
