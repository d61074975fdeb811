"""The merge rules and the queue of changes, with no broker, thread or clock."""

import math
import random
import tracemalloc

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from pyamqprpc._push.resource import EVERYTHING, Value
from pyamqprpc._push.watching.cache import Cache
from pyamqprpc._push.watching.changes import Changes
from pyamqprpc._push.watching.schedule import CHUNK
from pyamqprpc._push.watching.store import Selection
from pyamqprpc._timings import Timings

IDS = "ab"
KINDS = ["update", "update", "changed", "delete"]
ids = st.sampled_from(IDS)


class World(RuleBasedStateMachine):
    """A source, a broker that may do anything to events, and a handler that may fail.

    Every state of the source has a place in its history, which a value's text gives away.
    """

    def __init__(self, everything, rollbacks):
        super().__init__()
        self.everything = everything
        self.rollbacks = rollbacks
        self.now = 1.0
        self.changes = Changes()
        self.cache = Cache(Timings(), self.changes.note)
        self.history = {id: [None] for id in IDS}
        self.revisions = dict.fromkeys(IDS, 0)
        self.went_back = set()
        self.reached = dict.fromkeys(IDS, 0)  # the place in the history that the cache has shown
        self.counts = dict.fromkeys(IDS, 0)
        self.bindings = set()
        self.binding = None
        self.events = []
        self.answer = None  # read from the source, and on its way
        self.handling = None
        self.replayed = {}
        if everything:
            self.cache.subscribe([EVERYTHING], self.now)

    @initialize(existing=st.sets(ids), warm=st.booleans())
    def start(self, existing, warm):
        for id in sorted(existing):
            self.commit(id, "update")
        if warm:
            for id in IDS:
                self.subscribe(id)
            self.settle()

    def source(self):
        return {id: states[-1] for id, states in self.history.items() if states[-1]}

    def cached(self):
        return {id: entry.value for id, entry in self.cache.store.entries.items() if entry.value}

    def wanted(self):
        return {id: v for id, v in self.source().items() if self.everything or self.counts[id]}

    @rule(id=ids, kind=st.sampled_from(KINDS))
    def commit(self, id, kind):
        self.revisions[id] += 1
        value = None if kind == "delete" else Value(self.revisions[id], str(len(self.history[id])))
        self.history[id].append(value)
        if self.bindings & {id, EVERYTHING}:
            self.events.append((id, value if kind == "update" else None))

    @precondition(lambda self: self.rollbacks)
    @rule(id=ids, steps=st.integers(0, 2), published=st.booleans())
    def roll_back(self, id, steps, published):
        """As a restore from a backup does, which outlasts the events that were on their way."""
        while self.events:
            self.deliver(0, again=False)
        self.went_back.add(id)
        self.revisions[id] -= steps + 1
        self.commit(id, "update")
        if not published:
            self.lose_events()

    @precondition(lambda self: self.events)
    @rule(index=st.integers(0, 5), again=st.booleans())
    def deliver(self, index, again):
        index %= len(self.events)
        self.cache.event(*(self.events[index] if again else self.events.pop(index)), self.now)

    @rule(id=ids)
    def subscribe(self, id):
        if not self.everything:
            self.counts[id] += 1
            self.cache.subscribe([id], self.now)

    @precondition(lambda self: not self.everything)
    @rule(id=ids)
    def unsubscribe(self, id):
        gone = self.cache.unsubscribe([id])
        assert gone == ([id] if self.counts[id] == 1 else [])
        self.counts[id] = max(0, self.counts[id] - 1)
        if gone:
            self.changes.forget(id)
            self.bindings.discard(id)
            self.replayed.pop(id, None)
            if self.handling and self.handling.id == id:
                self.handling = None

    @rule()
    def bind(self):
        if self.binding:
            self.bindings.update(filter(self.cache.needs_binding, self.binding))
            self.cache.schedule.bound(self.now)
            self.binding = None
        else:
            self.binding = self.cache.schedule.take_unbound()

    @rule()
    def lose_events(self):
        self.events.clear()
        self.cache.resync(self.now, rebind=False)
        self.cache.schedule.delay_resync(self.now + 2, self.now)

    @rule()
    def lose_bindings(self):
        self.bindings.clear()
        self.binding = None
        self.cache.resync(self.now, rebind=True)

    @rule()
    def audit(self):
        self.cache.audit()

    @rule(steps=st.integers(1, 3))
    def fetch(self, steps):
        """Asking, reading and answering are apart, so anything can come between them."""
        for _ in range(steps):
            query = self.cache.schedule.query
            if query is None:
                self.cache.schedule.next_query(self.now)
            elif self.answer is None:
                self.answer = self.source()
            else:
                take = self.cache.listed if query.selector else self.cache.fetched
                take(self.answer, self.now)
                self.answer = None
                self.never_goes_back()

    @precondition(lambda self: self.cache.schedule.query)
    @rule()
    def fail_fetch(self):
        self.cache.schedule.failed(self.now)
        self.answer = None

    @rule(seconds=st.sampled_from([0.1, 1, 5]))
    def wait(self, seconds):
        self.now += seconds

    @rule(fails=st.booleans())
    def handle(self, fails):
        change, self.handling = self.handling, None
        if change is None:
            self.handling = self.changes.take(self.now)
        elif fails:
            self.changes.failed(self.now)
        else:
            assert change.old == self.replayed.pop(change.id, None) != change.new
            if change.new:
                self.replayed[change.id] = change.new

    @rule(seed=st.integers(0, 2**32))
    def scramble(self, seed):
        """Many steps for the price of one, mostly on one id: the races are a dozen steps deep."""
        chance = random.Random(seed)
        pick, id = chance.choice, chance.choice(IDS)
        steps = [
            (6, lambda: self.commit(id, pick(KINDS))),
            (6, lambda: self.events and self.deliver(pick(range(6)), chance.random() < 0.2)),
            (10, lambda: self.fetch(1)),
            (3, lambda: self.handle(pick([False, True]))),
            (2, lambda: self.wait(pick([0.1, 1]))),
            (2, self.bind),
            (2, self.audit),
            (1, lambda: self.cache.schedule.query and self.fail_fetch()),
            (0.3, lambda: pick([self.lose_events, self.lose_bindings])()),
            (0.5, lambda: self.everything or pick([self.subscribe, self.unsubscribe])(id)),
            (self.rollbacks, lambda: self.roll_back(id, pick([0, 1, 2]), chance.random() < 0.8)),
        ]
        weights, actions = zip(*steps, strict=True)
        for _ in range(5):
            if not self.counts[id]:
                self.subscribe(id)
            for action in chance.choices(actions, weights, k=chance.randint(5, 25)):
                action()
                self.never_goes_back()
                self.is_right_when_it_has_no_reason_to_doubt()
            self.settle()

    @invariant()
    def never_goes_back(self):
        for id, entry in self.cache.store.entries.items():
            if entry.known and id not in self.went_back:
                assert entry.value in self.history[id][self.reached[id] :]
                self.reached[id] = self.history[id].index(entry.value, self.reached[id])

    @invariant()
    def is_right_when_it_has_no_reason_to_doubt(self):
        if self.cache.schedule.stale_since() == math.inf and not self.events and not self.went_back:
            assert self.cached() == self.wanted()

    @rule()
    def settle(self):
        """Time moves only to when the cache asks to be woken, so a forgotten timer shows."""
        for _ in range(100):
            while self.events:
                self.deliver(0, again=False)
            if self.binding:
                self.bind()
            self.bind()
            self.handling = self.handling or self.changes.take(self.now)
            if (
                self.binding
                or self.cache.schedule.query
                or self.cache.schedule.next_query(self.now)
            ):
                self.fetch(1)
            elif self.handling:
                self.handle(fails=False)
            elif (due := min(self.cache.schedule.due(self.now), self.changes.due)) < math.inf:
                self.now = due
            else:
                break
        else:
            raise AssertionError("it never comes to rest")
        assert self.cached() == self.wanted() == self.replayed
        assert self.cache.schedule.stale_since() == math.inf
        assert not self.cache.schedule.unverified
        assert not self.cache.repaired or self.went_back, "every change was published"
        followed = self.source() if self.everything else filter(self.counts.get, IDS)
        assert set(self.cache.store.entries) == set(followed)

    def teardown(self):
        self.settle()


@pytest.mark.parametrize("rollbacks", [False, True], ids=["rising", "rolled back"])
@pytest.mark.parametrize("everything", [False, True], ids=["subscribed", "everything"])
def test_no_order_of_events_fetches_and_losses_leaves_the_cache_wrong(everything, rollbacks):
    run_state_machine_as_test(
        lambda: World(everything, rollbacks),
        settings=settings(max_examples=120, stateful_step_count=50),
    )


def test_an_update_dropped_as_old_is_not_forgotten_with_its_deleted_entry():
    cache = Cache(Timings(), lambda *_: None)
    cache.store.selections[EVERYTHING] = Selection(1, known=True)
    cache.event("a", None, 0)
    fill(cache, {"a": Value(9, "9")})
    cache.event("a", None, 10)
    cache.schedule.next_query(10)
    restored = Value(3, "3")
    cache.event("a", restored, 10)
    cache.fetched({}, 10)
    fill(cache, {"a": restored}, 10)
    assert cache.store.entries["a"].value == restored


@pytest.mark.parametrize(
    "excuse", [lambda cache: cache.unsubscribe("a"), lambda cache: cache.resync(11, rebind=False)]
)
def test_a_find_of_the_audit_is_no_repair_if_its_event_can_no_longer_come(excuse):
    cache = subscribed("a")
    fill(cache, {"a": Value(1, "1")})
    cache.audit()
    fill(cache, {"a": Value(2, "2")}, 10)
    assert cache.repaired == {"a"}
    excuse(cache)
    assert not cache.repaired


def fill(cache, source, now=0.0, bad=(), until=math.inf):
    """Bind and fetch until nothing is left to do. Returns what was asked for, and when."""
    asked = []
    while cache.schedule.take_unbound():
        cache.schedule.bound(now)
    while now < until:
        if query := cache.schedule.next_query(now):
            asked.append((now, query.ids))
            if set(bad).intersection(query.ids):
                cache.schedule.failed(now)
            else:
                cache.fetched(source, now)
        else:
            now = cache.schedule.due(now)
    return asked


def subscribed(source, on_change=lambda *_: None):
    cache = Cache(Timings(), on_change)
    cache.subscribe(source, 0)
    return cache


@pytest.mark.parametrize(
    ("update", "answer", "kept", "asks_again"),
    [
        (Value(6, "6"), Value(5, "5"), Value(6, "6"), True),
        (Value(6, "6"), Value(6, "6"), Value(6, "6"), False),
        (Value(6, "6"), Value(7, "7"), Value(7, "7"), True),
        (Value(6, "6"), None, Value(6, "6"), True),
        (Value(5, "5"), Value(3, "3"), Value(5, "5"), True),
        (Value(4, "4"), Value(3, "3"), Value(3, "3"), True),
    ],
)
def test_an_update_that_crosses_a_fetch_keeps_the_newer_value_and_checks_any_conflict(
    update, answer, kept, asks_again
):
    source = {"a": Value(5, "5")}
    cache = subscribed(source)
    fill(cache, source)
    cache.audit()
    cache.schedule.next_query(10)
    cache.event("a", update, 10)
    cache.fetched({"a": answer} if answer else {}, 10)
    assert cache.store.entries["a"].value == kept
    assert bool(cache.schedule.next_query(20)) == asks_again


def test_a_fetch_begun_before_a_loss_does_not_end_the_resync():
    source = {"a": Value(1, "1")}
    cache = subscribed(source)
    fill(cache, source)
    cache.audit()
    cache.schedule.next_query(10)
    cache.resync(11, rebind=False)
    cache.fetched(source, 12)
    assert cache.schedule.stale_since() == 11


def test_ids_are_fetched_in_chunks_and_twice():
    source = {str(n): Value(1, "0") for n in range(2 * CHUNK + 1)}
    asked = fill(subscribed(source), source)
    assert [(now, len(ids)) for now, ids in asked] == [
        (now, size) for now in (0, 1) for size in (CHUNK, CHUNK, 1)
    ]


def test_a_flood_of_late_events_costs_one_fetch_and_a_duplicate_none():
    source = {"a": Value(1000, "0")}
    cache = subscribed(source)
    fill(cache, source)
    cache.event("a", source["a"], 10)
    assert fill(cache, source, 10) == []
    for revision in range(1000):
        assert not cache.event("a", Value(revision, "0"), 10)
    assert cache.schedule.stale_since() == math.inf
    assert fill(cache, source, 10) == [(11, ["a"])]


@pytest.mark.parametrize("bad", ["0", "250", "499"])
def test_an_id_that_cannot_be_fetched_is_soon_singled_out_and_then_seldom_tried(bad):
    source = {str(n): Value(1, "0") for n in range(CHUNK)}
    cache = subscribed(source)
    asked = fill(cache, source, bad=[bad], until=100)
    assert [id for id, entry in cache.store.entries.items() if not entry.known] == [bad]
    assert max(now for now, ids in asked if ids != [bad]) < 10
    assert len([now for now, _ in asked if now > 50]) == 10


def test_notices_that_keep_coming_do_not_put_off_a_resync():
    cache = subscribed("a")
    fill(cache, {})
    for now in (10, 11, 12):
        cache.resync(now, rebind=False)
        cache.schedule.delay_resync(now + 3, now)
        assert not cache.schedule.next_query(now)
    assert cache.schedule.next_query(13)


def test_a_failing_handler_is_retried_ever_later_until_a_new_state_comes():
    changes, now, pauses = Changes(), 0, []
    changes.note("a", None, Value(1, "1"))
    for _ in range(11):
        assert changes.take(now).id == "a"
        changes.failed(now)
        assert changes.take(now) is None
        pauses.append(round(changes.due - now, 1))
        now = changes.due
    assert pauses == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30]
    changes.note("a", Value(1, "1"), Value(2, "2"))
    change = changes.take(now - 29)
    assert (change.old, change.new) == (None, Value(2, "2"))


@pytest.mark.parametrize("size", [10, 5000])
def test_memory_stays_within_twice_the_data_and_1_kb_an_id_under_a_flood(size):
    count = 2000

    def value(revision):
        return Value(revision, f'"{revision:0{size}}"')

    tracemalloc.start()
    try:
        changes = Changes()
        source = {f"{n:036}": value(1) for n in range(count)}
        cache = subscribed(source, changes.note)
        fill(cache, source)
        del source
        while changes.take(0):
            pass
        used = []
        for revision in range(2, 12):  # and the handler takes nothing more
            for id in cache.store.entries:
                cache.event(id, value(revision), 10)
                cache.event(id, value(0), 10)
            used.append(tracemalloc.get_traced_memory()[0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < count * (2 * size + 1024)
    assert used[-1] < used[0] + count
