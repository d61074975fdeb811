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

#: With this many routing keys tried and none refused, further keys are not held back.
TRUSTED_AFTER = 64
#: How many keys a ``KeyGuard`` remembers.
MAX_KNOWN_KEYS = 2**16
#: How long a new key waits for the confirms before it.
LONGEST_HOLD = 0.5


class Written(NamedTuple):
    """A message that was written and is unconfirmed."""

    message: Message
    #: The size of its body as it was written.
    size: int
    #: Whether the broker has returned it.
    returned: bool


def outcomes(
    written: Sequence[Written], error: Refused, *, confirmed_any: bool
) -> list[PublishOutcome]:
    """As much as can be known of the unconfirmed messages of a channel that has closed."""
    if not written:
        return []
    found = [
        PublishOutcome.RETURNED if each.returned else PublishOutcome.UNKNOWN for each in written
    ]
    text = str(error)
    if error.code == ACCESS_REFUSED:
        is_named = [_names_a_key(text, each.message) for each in written]
        if any(is_named):
            # The broker refused the first message with the key that it names.
            for index in range(is_named.index(True), len(written)):
                if is_named[index]:
                    found[index] = PublishOutcome.FORBIDDEN
                else:
                    found[index] = PublishOutcome.DROPPED
        elif not confirmed_any:
            # The broker refused the exchange, and so the channel's very first message.
            found = [PublishOutcome.FORBIDDEN] * len(written)
        else:
            # The permission was withdrawn on the way. Only the last message surely came later.
            found[-1] = PublishOutcome.FORBIDDEN
    elif error.code == NOT_FOUND:
        # The exchange was deleted on the way. Only the last message surely came later.
        found[-1] = PublishOutcome.DROPPED
    else:
        sizes = [each.size for each in written]
        refused_size = rabbitmq.refused_size(text)
        if refused_size in sizes:
            refused = sizes.index(refused_size)
            found[refused] = PublishOutcome.TOO_LARGE
            for index in range(refused + 1, len(written)):
                found[index] = PublishOutcome.DROPPED
    return found


def _names_a_key(text: str, message: Message) -> bool:
    return any(rabbitmq.forbids_key(text, key) for key in (message.key, *message.more_keys))


class KeyGuard:
    """Keeps a routing key that the broker forbids from costing other messages their confirms.

    The first message with a new key waits until all before it are confirmed. If it is refused,
    nothing is in doubt: those behind it were dropped, and are sent again. That costs a round trip
    for each key, so it ends after ``TRUSTED_AFTER`` keys, unless the broker has refused one.
    """

    def __init__(self) -> None:
        # The keys that have been written, and not refused.
        self.known: set[bytes] = set()
        # Whether the broker has ever refused a key.
        self._has_seen_refusal = False
        # The message that was the oldest unconfirmed one when a key last began to wait.
        self._held_by: Message | None = None
        # The time at which keys stop waiting for that message.
        self._hold_until = math.inf

    def write_at(self, oldest_unconfirmed: Message | None, now: float) -> float:
        """When a message with a key that is not ``known`` may be written."""
        trusts_keys = len(self.known) >= TRUSTED_AFTER and not self._has_seen_refusal
        if trusts_keys or oldest_unconfirmed is None:
            self._held_by = None
            return now
        # The wait starts once for each message, so that a stuck confirm holds keys up only once.
        if oldest_unconfirmed is not self._held_by:
            self._held_by = oldest_unconfirmed
            self._hold_until = now + LONGEST_HOLD
        return max(now, self._hold_until)

    def written(self, key: bytes) -> None:
        if len(self.known) >= MAX_KNOWN_KEYS:
            # Forget most keys, but keep enough for new ones to stay trusted.
            self.known = set(list(self.known)[:TRUSTED_AFTER])
        self.known.add(key)

    def channel_closed(self, written: Sequence[Written], error: Refused) -> None:
        """Forget the keys of the unconfirmed messages, which the broker may not have checked."""
        keys = {each.message.key for each in written}
        self.known -= keys
        if any(rabbitmq.forbids_key(str(error), key) for key in keys):
            self._has_seen_refusal = True
