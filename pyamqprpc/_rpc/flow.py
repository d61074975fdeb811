"""The rules of a stream, for both of its ends. No I/O, threads or clock.

Items travel in batches. As in TCP, a batch says which bytes of the stream it holds, which shows any
gap or repeat, and the reader reports the offset that it has reached, which bounds what is on its
way. Each side speaks at least four times in a lease, and gives the other up after a silent one.
"""

from collections import deque
from typing import NamedTuple

WINDOW = 2**19  # how many bytes a generator may be ahead of its reader
BATCH_BYTES = 2**16
ITEM_BYTES = 8  # what an item counts for besides its text


class Batch(NamedTuple):
    start: int
    end: int
    items: list[str]  # as JSON texts


class SendWindow:
    """The server's end."""

    def __init__(self, batch_bytes: int, now: float) -> None:
        self.produced = self.sent = self.read = 0  # offsets
        self.heard_at = now
        self._batch_bytes = batch_bytes
        self._unsent: deque[str] = deque()

    @property
    def is_full(self) -> bool:
        """Whether the generator must wait before it makes another item."""
        return self.produced - self.read >= WINDOW

    def add(self, item: str) -> None:
        self._unsent.append(item)
        self.produced += len(item) + ITEM_BYTES

    def take(self) -> Batch:
        """The next batch to send, which is empty if no item waits."""
        start, items, unsent = self.sent, list[str](), self._unsent
        end, limit = start, start + self._batch_bytes
        while unsent and (not items or end + len(unsent[0]) <= limit):
            items.append(unsent.popleft())
            end += len(items[-1]) + ITEM_BYTES
        self.sent = end
        return Batch(start, end, items)

    def credit(self, offset: int, now: float) -> None:
        self.read, self.heard_at = max(self.read, min(offset, self.sent)), now


class Gap(Exception):
    """Part of the stream was lost on its way."""


class ReceiveWindow:
    """The reader's end."""

    def __init__(self) -> None:
        self.received = self.read = self._reported = 0  # offsets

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
