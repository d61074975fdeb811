"""The rules of a stream, driven against a link that repeats, delays and loses messages."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pyamqprpc._rpc.flow import ITEM_BYTES, WINDOW, Gap, ReceiveWindow, SendWindow

BATCH = WINDOW // 8
SIZES = [1, BATCH // 3, WINDOW // 3, 2 * WINDOW]


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sender = SendWindow(BATCH, 0)
        self.receiver = ReceiveWindow()
        self.made = []  # The generator has made these items.
        self.read = []  # The reader has seen these items.
        self.link = []  # These batches are on their way.
        self.buffered = []  # These batches have arrived, and are unread.
        self.credits = []  # These offsets are on their way back.
        self.was_disturbed = False
        self.has_failed = False

    @precondition(lambda self: not self.sender.is_full)
    @rule(size=st.sampled_from(SIZES))
    def generate(self, size):
        self.made.append((b"%d" % len(self.made)).ljust(size))
        self.sender.add(self.made[-1])

    @rule()
    def send(self):
        """With no item waiting, this is a sign of life."""
        batch = self.sender.take()
        assert len(batch.items) == 1 or sum(map(len, batch.items)) <= BATCH
        self.link.append(batch)

    @precondition(lambda self: self.link)
    @rule(fault=st.sampled_from([None] * 8 + ["repeat", "repeat", "lose", "overtake"]))
    def deliver(self, fault=None):
        batch = self.link.pop(-1 if fault == "overtake" else 0)
        self.was_disturbed |= fault in ("lose", "overtake")
        if fault == "repeat":
            self.link.append(batch)
        if fault != "lose" and not self.has_failed:
            try:
                if self.receiver.is_next(batch.start, batch.end):
                    self.buffered.append(batch)
            except Gap:
                assert self.was_disturbed
                self.has_failed = True

    @precondition(lambda self: self.buffered)
    @rule()
    def consume(self):
        batch = self.buffered.pop(0)
        self.read += batch.items
        if self.receiver.consumed(batch.end):
            self.credits.append(self.receiver.read)

    @precondition(lambda self: self.credits)
    @rule(newest_first=st.booleans())
    def give_credit(self, newest_first=False):
        self.sender.credit(self.credits.pop(-1 if newest_first else 0), 0)

    @invariant()
    def items_are_read_once_and_in_order(self):
        assert self.read == self.made[: len(self.read)]

    @invariant()
    def the_generator_is_at_most_a_window_and_an_item_ahead(self):
        ahead = self.made[len(self.read) : -1]
        assert sum(len(item) + ITEM_BYTES for item in ahead) < WINDOW

    def teardown(self):
        while self.sender.sent < self.sender.produced:
            self.send()
        for queue, step in [
            (self.link, self.deliver),
            (self.buffered, self.consume),
            (self.credits, self.give_credit),
        ]:
            while queue:
                step()
        is_complete = not self.has_failed and self.receiver.is_complete(self.sender.produced)
        if is_complete:
            assert self.read == self.made
        else:
            assert self.was_disturbed
        assert not (is_complete and self.sender.is_full), "the generator would wait for ever"


TestStreamRules = World.TestCase
TestStreamRules.settings = settings(max_examples=200, stateful_step_count=40)


def test_a_sign_of_life_shows_that_the_batch_before_it_was_lost():
    with pytest.raises(Gap):
        ReceiveWindow().is_next(10, 10)


def test_credit_beyond_what_was_sent_does_not_open_the_window():
    sender = SendWindow(BATCH, 0)
    sender.add(b"x" * WINDOW)
    sender.credit(10 * WINDOW, 0)
    assert sender.is_full
