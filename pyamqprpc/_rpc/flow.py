"""The rules of a stream, for both of its ends. No I/O, threads or clock.

Items travel in batches. As in TCP, a batch says which bytes of the stream it holds, which shows any
gap or repeat, and the reader reports the offset that it has reached, which bounds what is on its
way. Each side gives the other up if that is silent for a whole *lease*, a fixed time.
"""

from collections import deque
from typing import NamedTuple

WINDOW = 2**19  # A generator may be this many bytes ahead of its reader.
BATCH_BYTES = 2**16  # A batch of several items is about this large at most.
ITEM_BYTES = 8  # An item counts for this much besides its text.
SIGNS_PER_LEASE = 4  # Each side speaks at least this often in a lease.


class StreamBatch(NamedTuple):
    """The items between two offsets of a stream, as JSON texts."""

    start: int
    end: int
    items: list[bytes]


class SendWindow:
    """The server's end. Its owner provides the lock."""

    def __init__(self, batch_bytes: int, now: float) -> None:
        # The offset that the generator has reached.
        self.produced = 0
        # The offset up to which items have been taken for sending.
        self.sent = 0
        # The offset that the reader last reported.
        self.read = 0
        # The time of the reader's last report.
        self.heard_at = now
        # The most that a batch of several items holds.
        self._batch_bytes = batch_bytes
        # The items between `sent` and `produced`.
        self._unsent: deque[bytes] = deque()

    @property
    def is_full(self) -> bool:
        """Whether the generator must wait before it makes another item."""
        return self.produced - self.read >= WINDOW

    def add(self, item: bytes) -> None:
        self._unsent.append(item)
        self.produced += len(item) + ITEM_BYTES

    def take(self) -> StreamBatch:
        """The next batch to send, which is empty if no item waits."""
        start = self.sent
        end = start
        limit = start + self._batch_bytes
        unsent = self._unsent
        items: list[bytes] = []
        while unsent and (not items or end + len(unsent[0]) <= limit):
            item = unsent.popleft()
            items.append(item)
            end += len(item) + ITEM_BYTES
        self.sent = end
        return StreamBatch(start, end, items)

    def credit(self, offset: int, now: float) -> None:
        """The reader has reported this offset. A report may be late, or claim too much."""
        self.read = max(self.read, min(offset, self.sent))
        self.heard_at = now


class Gap(Exception):
    """Part of the stream was lost on its way."""


class ReceiveWindow:
    """The reader's end."""

    def __init__(self) -> None:
        # The offset up to which batches have arrived.
        self.received = 0
        # The offset up to which the reader is done with the items.
        self.read = 0
        # The offset at which `consumed` last asked for a report.
        self._reported = 0

    def is_next(self, start: int, end: int) -> bool:
        """Whether a batch holds the next items, and is no repeat. Raises ``Gap``."""
        if end <= self.received:
            return False
        if start != self.received:
            raise Gap
        self.received = end
        return True

    def is_complete(self, end: object) -> bool:
        """Whether all has arrived, given the offset in the last message."""
        return end == self.received

    def consumed(self, end: int) -> bool:
        """The reader is done with a batch. Returns whether to report ``read`` to the server now."""
        self.read = end
        if end - self._reported < WINDOW // 4:
            return False
        self._reported = end
        return True
