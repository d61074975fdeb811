"""A model of all that can happen around a cache, with no broker, thread or clock."""

import copy
import math
import random
from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from pyamqprpc._config.timings import Timings
from pyamqprpc._push.labels import ANY_LABEL, EVERYTHING, LabelSet, Selector
from pyamqprpc._push.resource import Answer, Value
from pyamqprpc._push.watching import cache
from pyamqprpc._push.watching.rules import WatchRules

IDS = "ab"
KINDS = ["update"] * 4 + ["changed", "bare changed", "delete"]
H1 = Selector("host=1")
H2 = Selector("host=2")
LABELS = [("host=1",), ("host=1",), ("host=2",), ("host=3",), ("host=1", "host=2"), ()]
TARGETS = {"ids": [*IDS], "everything": [], "labels": [H1, H2], "both": [H1, H2, *IDS]}
ids = st.sampled_from(IDS)


def as_subscription(target):
    return target if isinstance(target, str) else LabelSet(frozenset([target.label]), target.label)


class World(RuleBasedStateMachine):
    """A source, a broker that may delay, reorder and repeat events, and a handler that may fail.

    Every state of the source has a place in its history, which a value's text gives away.
    """

    def __init__(self, follows, rollbacks):
        super().__init__()
        self.targets = TARGETS[follows]
        self.rollbacks = rollbacks
        self.now = 1.0
        everything = follows == "everything"
        self.rules = WatchRules("t", Timings(), self.now, has_handler=True, everything=everything)
        self.changes = self.rules.queue
        self.cache = self.rules.cache
        self.store = self.cache.store
        self.schedule = self.cache.schedule
        self.history = {id: [None] for id in IDS}
        self.revisions = dict.fromkeys(IDS, 0)
        self.went_back = set()
        self.reached = dict.fromkeys(IDS, 0)  # the place in the history that the cache has shown
        self.counts = Counter()
        self.bindings = set()
        self.binding = None
        self.unpublished = []  # committed, and not yet routed by the broker
        self.events = []
        self.answer = None  # read from the source, and on its way
        self.listing = None  # the query of the latest listing that was answered
        self.lookups = 0  # how many have no answer yet
        self.handling = None
        self.replayed = {}  # what the handler's calls add up to
        self.unsubscribed = set()  # ids that the handler dropped by itself, on unsubscribing
        self.handling_is_unsubscribed = False
        if follows == "everything":
            self.counts[EVERYTHING] = 1

    @initialize(existing=st.dictionaries(ids, st.sampled_from(LABELS)), warm=st.booleans())
    def start(self, existing, warm):
        for id, labels in sorted(existing.items()):
            self.commit(id, "update", labels, at_once=True)
        if warm:
            for index in range(len(self.targets)):
                self.subscribe(index)
            self.settle()

    def source(self):
        return {id: states[-1] for id, states in self.history.items() if states[-1]}

    def cached(self):
        return self.store.values([])

    def covers(self, id, value):
        targets = [id, EVERYTHING, *map(Selector, value.labels if value else ())]
        return any(self.counts[target] for target in targets)

    def wanted(self):
        return {id: value for id, value in self.source().items() if self.covers(id, value)}

    # The source and the broker

    @rule(
        id=ids, kind=st.sampled_from(KINDS), labels=st.sampled_from(LABELS), at_once=st.booleans()
    )
    def commit(self, id, kind, labels, at_once):
        self.revisions[id] += 1
        value = Value(self.revisions[id], str(len(self.history[id])), labels)
        self.history[id].append(None if kind == "delete" else value)
        given = {"delete": (), "bare changed": None}.get(kind, labels)
        self.unpublished.append((id, value if kind == "update" else None, given))
        if at_once:
            self.publish(-1)

    @precondition(lambda self: self.unpublished)
    @rule(index=st.integers(0, 5))
    def publish(self, index):
        event = self.unpublished.pop(index % len(self.unpublished))
        id, _, labels = event
        keys = {id, EVERYTHING, *([ANY_LABEL] if labels is None else map(Selector, labels))}
        if keys & self.bindings:
            self.events.append(event)

    @precondition(lambda self: self.events)
    @rule(index=st.integers(0, 5), again=st.booleans())
    def deliver(self, index, again):
        index %= len(self.events)
        self.cache.event(*(self.events[index] if again else self.events.pop(index)), self.now)

    def deliver_all(self):
        while self.unpublished:
            self.publish(0)
        while self.events:
            self.deliver(0, again=False)

    @precondition(lambda self: self.rollbacks)
    @rule(id=ids, steps=st.integers(0, 2), labels=st.sampled_from(LABELS), published=st.booleans())
    def roll_back(self, id, steps, labels, published):
        """As a restore from a backup does, which outlasts the events that were on their way."""
        self.deliver_all()
        self.went_back.add(id)
        self.revisions[id] -= steps + 1
        self.commit(id, "update", labels, at_once=True)
        if not published:
            self.lose_events()

    @rule()
    def bind(self):
        """Unbinds take effect at once, which is the worst case. A bind takes two steps."""
        if self.binding:
            self.bindings.update(self.binding)
            if {H1, H2} & set(self.binding):
                self.bindings.add(ANY_LABEL)
            self.schedule.bound(self.now)
            self.binding = None
        else:
            dropped = self.cache.take_dropped()
            self.bindings -= {each for each in dropped if not self.cache.needs_binding(each)}
            self.binding = self.schedule.take_unbound()

    @rule()
    def lose_events(self):
        self.unpublished.clear()
        self.events.clear()
        self.cache.resync(self.now, rebind=False)
        self.schedule.delay_resync(self.now + 2, self.now)

    @rule()
    def lose_bindings(self):
        self.bindings.clear()
        self.binding = None
        self.cache.resync(self.now, rebind=True)

    # The watch

    @precondition(lambda self: self.targets)
    @rule(index=st.integers(0, 3))
    def subscribe(self, index):
        target = self.targets[index % len(self.targets)]
        self.counts[target] += 1
        self.rules.subscribe([as_subscription(target)], self.now)

    @precondition(lambda self: self.targets)
    @rule(index=st.integers(0, 3))
    def unsubscribe(self, index):
        target = self.targets[index % len(self.targets)]
        before = self.cached()
        count = len(self.changes)
        self.counts[target] = max(0, self.counts[target] - 1)
        self.rules.unsubscribe([as_subscription(target)], self.now)
        for id, value in list(self.replayed.items()):
            if not self.covers(id, value):
                del self.replayed[id]
                self.unsubscribed.add(id)
        if self.handling and not self.covers(self.handling.id, self.handling.new):
            self.handling_is_unsubscribed = True
            self.unsubscribed.add(self.handling.id)
        self.unsubscribed.update(before.keys() - self.cached().keys())
        assert self.cached() == {id: v for id, v in before.items() if self.covers(id, v)}
        assert len(self.changes) <= count, "unsubscribing causes no change"

    @rule()
    def audit(self):
        self.cache.audit()

    @rule(steps=st.integers(1, 3), whole=st.booleans())
    def fetch(self, steps, whole=True):
        """Asking, reading and answering are apart, so anything can come between them."""
        for _ in range(steps):
            query = self.schedule.query
            if self.cache.walks and (self.is_walking_a_listing() or steps == 1):
                self.cache.continue_walk()
            elif query is None:
                self.schedule.next_query(self.now)
            elif self.answer is None:
                self.answer = self.source()
            else:
                values = self.answer
                self.answer = None
                if query.selector is None:
                    self.cache.fetched(Answer(values, None if whole else 1), self.now)
                else:
                    label = query.selector.label
                    listed = [id for id, v in values.items() if label in ("", *v.labels)]
                    self.listing = query
                    self.cache.listed(listed, self.now)
                self.never_goes_back()

    def is_walking_a_listing(self):
        return self.listing and self.listing is self.schedule.query

    @rule(id=ids)
    def look_up(self, id):
        """The answer is no older than the question, and the cache never falls behind it."""
        asked_at = len(self.history[id]) - 1

        def on_answer(id, value, now):
            self.lookups -= 1
            if id not in self.went_back:
                assert value in self.history[id][asked_at:]
                self.reached[id] = max(self.reached[id], self.history[id].index(value, asked_at))

        self.lookups += 1
        self.cache.look_up(id, on_answer)

    @precondition(lambda self: self.schedule.query)
    @rule()
    def fail_fetch(self):
        if self.is_walking_a_listing():
            return
        self.schedule.failed(self.now)
        self.answer = None

    @rule(seconds=st.sampled_from([0.1, 1, 5]))
    def wait(self, seconds):
        self.now += seconds

    def take_change(self):
        self.work = self.rules.take(self.now)
        # An unsubscribe changes the work, but not what the handler was given.
        self.handling = copy.copy(self.work)
        self.handling_is_unsubscribed = False

    @rule(fails=st.booleans())
    def handle(self, fails):
        change = self.handling
        self.handling = None
        if change is None:
            self.take_change()
        elif fails:
            self.rules.failed(self.work, self.now)
        else:
            held = self.replayed.pop(change.id, None)
            assert change.old == held or (held is None and change.id in self.unsubscribed)
            assert change.old != change.new or change.raised
            if change.new and not self.handling_is_unsubscribed:
                self.replayed[change.id] = change.new
            self.rules.succeeded(self.work, self.now)

    @rule(seed=st.integers(0, 2**32))
    def scramble(self, seed):
        """Many steps for the price of one, mostly on one id: the races are a dozen steps deep.

        Each round leaves some kinds of step out, since a resync or an audit hides most faults.
        """
        chance = random.Random(seed)
        pick = chance.choice
        id = chance.choice(IDS)

        def often():
            return chance.random() < 0.8

        steps = [
            (6, lambda: self.commit(id, pick(KINDS), pick(LABELS), often())),
            (1, lambda: self.unpublished and self.publish(pick(range(6)))),
            (6, lambda: self.events and self.deliver(pick(range(6)), not often())),
            (10, lambda: self.fetch(1, often())),
            (3, lambda: self.handle(pick([False, True]))),
            (2, lambda: self.wait(pick([0.1, 1]))),
            (4, self.bind),
            (2, self.audit),
            (1, lambda: self.look_up(id)),
            (1, lambda: self.schedule.query and self.fail_fetch()),
            (0.3, lambda: pick([self.lose_events, self.lose_bindings])()),
            (bool(self.targets) * 0.7, lambda: self.subscribe(pick(range(4)))),
            (bool(self.targets) * 1.5, lambda: self.unsubscribe(pick(range(4)))),
            (self.rollbacks, lambda: self.roll_back(id, pick([0, 1, 2]), pick(LABELS), often())),
        ]
        weights, actions = zip(*steps, strict=True)
        for _ in range(10):
            mix = [weight * pick([0, 1, 1, 4]) for weight in weights]
            mix[0] = weights[0]
            for index, target in enumerate(self.targets):
                if not self.counts[target] and pick([False, True]):
                    self.subscribe(index)
            if often():
                self.settle()
            for action in chance.choices(actions, mix, k=chance.randint(5, 25)):
                action()
                self.never_goes_back()
                self.is_right_when_it_has_no_reason_to_doubt()
            self.settle()

    @rule(seed=st.integers(0, 2**32))
    def race(self, seed):
        """A few steps that each take effect at once, around a fetch whose answer is late."""
        chance = random.Random(seed)
        pick = chance.choice

        def change():
            self.commit("a", pick(KINDS), pick(LABELS), at_once=True)
            self.deliver_all()

        def toggle():
            index = pick(range(len(self.targets)))
            (self.unsubscribe if self.counts[self.targets[index]] else self.subscribe)(index)

        def read_source():
            self.bind()
            self.bind()
            self.fetch(2 if self.schedule.query is None else int(self.answer is None))

        def answer():
            if self.answer is not None:
                self.fetch(1)

        def audit_before_the_event():
            self.commit("a", "update", pick(LABELS), at_once=False)
            self.audit()

        steps = [change, change, read_source, read_source, answer, answer, audit_before_the_event]
        steps += [lambda: self.handle(fails=True), *[toggle, toggle] * bool(self.targets)]
        for _ in range(10):
            change()
            for step in chance.choices(steps, k=chance.randint(4, 14)):
                step()
                self.never_goes_back()
                self.is_right_when_it_has_no_reason_to_doubt()
            self.settle()

    # What must hold

    @invariant()
    def never_goes_back(self):
        for id, entry in self.store.entries.items():
            if id not in self.went_back and (entry.value or (entry.known and entry.subscribers)):
                assert entry.value in self.history[id][self.reached[id] :]
                self.reached[id] = self.history[id].index(entry.value, self.reached[id])

    @invariant()
    def is_right_when_it_has_no_reason_to_doubt(self):
        in_transit = self.events or self.unpublished
        if self.cache.stale_since() == math.inf and not in_transit and not self.went_back:
            assert self.cached() == self.wanted()

    @invariant()
    def finds_each_label_by_its_index(self):
        for selector in (H1, H2):
            expected = {id: v for id, v in self.cached().items() if selector.label in v.labels}
            assert self.store.values([selector]) == expected

    @rule()
    def settle(self):
        """Time moves only to when the cache asks to be woken, so a forgotten timer shows."""
        for _ in range(200):
            self.deliver_all()
            if self.binding:
                self.bind()
            self.bind()
            if not self.handling:
                self.take_change()
            timers = self.schedule.due(self.now), self.changes.due, self.cache.contradictions.due
            is_busy = self.binding or self.cache.walks or self.schedule.query
            if is_busy or self.schedule.next_query(self.now):
                self.fetch(1)
            elif self.handling:
                assert not self.changes.all_handled(self.now)
                self.handle(fails=False)
            elif min(timers) < math.inf:
                self.now = max(self.now, min(timers))
                self.cache.contradictions.take(self.now)
            else:
                break
        else:
            raise AssertionError("it never comes to rest")
        wanted = self.wanted()
        assert self.cached() == wanted
        assert self.replayed == wanted
        assert self.changes.all_handled(self.now)
        assert self.cache.stale_since() == math.inf
        assert not self.schedule.unverified
        assert not self.lookups
        assert not self.cache.repaired or self.went_back, "every change was published"
        assert set(self.store.entries) == {*wanted, *filter(self.counts.get, IDS)}
        followed = set(+self.counts)
        if followed & {H1, H2}:
            followed |= {ANY_LABEL, *wanted}
        assert self.bindings == followed, "what has left costs nothing"
        self.unsubscribed = set()

    def teardown(self):
        self.settle()


@pytest.mark.parametrize("rollbacks", [False, True], ids=["rising", "rolled back"])
@pytest.mark.parametrize("follows", TARGETS)
def test_no_order_of_events_fetches_moves_and_losses_leaves_the_cache_wrong(
    follows, rollbacks, monkeypatch
):
    monkeypatch.setattr(cache, "WALK_STEP", 1)
    run_state_machine_as_test(
        lambda: World(follows, rollbacks),
        settings=settings(max_examples=60, stateful_step_count=40, phases=[Phase.generate]),
    )
