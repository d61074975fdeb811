"""The rules of a cache, with no broker, thread or clock."""

import math
import tracemalloc

import pytest

from pyamqprpc._config.timings import Timings
from pyamqprpc._push.labels import EVERYTHING, LabelSet
from pyamqprpc._push.resource import Answer, Value
from pyamqprpc._push.watching.cache import WALK_STEP, Cache
from pyamqprpc._push.watching.rules import WatchRules
from pyamqprpc._push.watching.schedule import CHUNK, NoticePacer
from pyamqprpc._push.watching.store import FollowedSelector


def test_an_update_dropped_as_old_is_not_forgotten_with_its_deleted_entry():
    cache = Cache(Timings(), lambda *_: None)
    cache.store.selections[EVERYTHING] = FollowedSelector(known=True)
    cache.event("a", None, (), 0)
    fill(cache, {"a": Value(9, "9")})
    cache.event("a", None, (), 10)
    cache.schedule.next_query(10)
    restored = Value(3, "3")
    cache.event("a", restored, (), 10)
    cache.fetched(Answer({}), 10)
    fill(cache, {"a": restored}, 10)
    assert cache.store.entries["a"].value == restored


@pytest.mark.parametrize(
    "excuse",
    [lambda cache: cache.unsubscribe("a", 11), lambda cache: cache.resync(11, rebind=False)],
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
    while now < until:
        while cache.schedule.take_unbound():
            cache.schedule.bound(now)
        if query := cache.schedule.next_query(now):
            asked.append((now, query.ids))
            if set(bad).intersection(query.ids):
                cache.schedule.failed(now)
            elif query.selector:
                label = query.selector.label
                cache.listed([id for id, v in source.items() if label in ("", *v.labels)], now)
            else:
                cache.fetched(Answer(source), now)
        else:
            now = cache.schedule.due(now)
    return asked


def subscribed(source):
    cache = Cache(Timings(), lambda *_: None)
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
    cache.event("a", update, (), 10)
    cache.fetched(Answer({"a": answer} if answer else {}), 10)
    assert cache.store.entries["a"].value == kept
    assert bool(cache.schedule.next_query(20)) == asks_again


def test_a_fetch_begun_before_a_loss_does_not_end_the_resync():
    source = {"a": Value(1, "1")}
    cache = subscribed(source)
    fill(cache, source)
    cache.audit()
    cache.schedule.next_query(10)
    cache.resync(11, rebind=False)
    cache.fetched(Answer(source), 12)
    assert cache.schedule.stale_since() == 11


def test_an_event_during_a_slow_fetch_is_overdue_by_its_own_time():
    cache = subscribed("ab")
    fill(cache, {})
    cache.event("a", None, None, 10)
    cache.schedule.next_query(10)
    cache.event("a", None, None, 11)
    cache.event("b", None, None, 14)
    cache.fetched(Answer({}), 15)
    assert cache.schedule.stale_since() == 12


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
    cache.event("a", source["a"], (), 10)
    assert fill(cache, source, 10) == []
    for revision in range(1000):
        assert not cache.event("a", Value(revision, "0"), (), 10)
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


@pytest.mark.parametrize(
    "is_good",
    [lambda n: n % 2, lambda n: n % 10 == 9, lambda n: n >= 400, lambda n: n in (0, 700, 999)],
)
def test_many_ids_that_cannot_be_fetched_hold_up_no_other_and_are_then_seldom_tried(is_good):
    source = {str(n): Value(1, "0") for n in range(2 * CHUNK)}
    good = {id for id in source if is_good(int(id))}
    cache = subscribed(["earlier"])
    fill(cache, {})
    cache.subscribe(source, 10)
    asked = fill(cache, source, 10, bad=source.keys() - good, until=11)
    assert {id for id in source if cache.store.value(id)} == good
    assert len(asked) < 4 * len(source)
    assert len(fill(cache, source, 11, bad=source.keys() - good, until=211)) < 20 * 200
    # An event says that one of them may have been mended.
    mended = min(source.keys() - good)
    cache.event(mended, None, None, 212)
    fill(cache, source, 212, bad=source.keys() - good - {mended}, until=213)
    assert cache.store.value(mended)


def test_a_source_that_fails_for_every_id_is_soon_spared():
    source = {str(n): Value(1, "0") for n in range(CHUNK)}
    cache = subscribed(source)
    fill(cache, source)
    cache.resync(10, rebind=False)
    assert len(fill(cache, source, 10, bad=source, until=70)) < 55
    assert len(fill(cache, source, 75)) < 15
    assert cache.stale_since() == math.inf


def test_notices_that_keep_coming_do_not_put_off_a_resync():
    cache = subscribed("a")
    fill(cache, {})
    for now in (10, 11, 12):
        cache.resync(now, rebind=False)
        cache.schedule.delay_resync(now + 3, now)
        assert not cache.schedule.next_query(now)
    assert cache.schedule.next_query(13)


def test_resyncs_for_notices_in_a_row_wait_ever_longer_until_a_quiet_minute():
    pacer = NoticePacer()
    now = 0
    pauses = []
    for _ in range(7):
        start = pacer.start_at(now, 3, jitter=1)
        assert pacer.start_at(now + 0.5, 3, jitter=2) == start
        pauses.append(start - now - 1)
        now = start
    assert pauses == [0, 3, 6, 12, 24, 30, 30]
    assert pacer.start_at(now + 61, 3, jitter=1) == now + 62


def test_orderly_notices_in_a_row_keep_a_gap_that_does_not_grow():
    pacer = NoticePacer()
    start = pacer.start_at(0, 3, jitter=1, is_orderly=True)
    assert start == 1
    for _ in range(7):
        last = start
        start = pacer.start_at(last + 0.5, 3, jitter=1, is_orderly=True)
        assert start == last + 7
    assert pacer.start_at(start + 6, 3, jitter=1, is_orderly=True) == start + 7
    assert pacer.start_at(start + 8, 3, jitter=1) == start + 9


def test_a_crash_loop_is_paced_although_each_start_sends_an_orderly_notice():
    pacer = NoticePacer()
    now = 0
    pauses = []
    for _ in range(7):
        start = pacer.start_at(now, 3, jitter=1, is_orderly=True)
        assert pacer.start_at(now + 0.25, 3, jitter=0) == start
        assert pacer.start_at(now + 0.5, 3, jitter=0, is_orderly=True) == start
        pauses.append(start - now - 1)
        now = start
    assert pauses == [0, 6, 6, 12, 24, 30, 30]
    # Orderly notices do not keep the failures from being forgotten.
    pacer.start_at(now, 3, jitter=1, is_orderly=True)
    assert pacer.start_at(now + 40, 3, jitter=1, is_orderly=True) == now + 41


def test_neither_listings_nor_fetches_can_starve_the_other():
    cache = subscribed("a")
    fill(cache, {})
    cache.subscribe([LabelSet.of({"net": n}) for n in range(3)], 10)
    cache.schedule.take_unbound()
    cache.schedule.bound(10)
    listings = []
    for _ in range(6):
        cache.event("a", None, (), 10)
        listings.append(cache.schedule.next_query(10).selector is not None)
        cache.listed([], 10) if listings[-1] else cache.fetched(Answer({}), 10)
    assert listings == [True, False] * 3


def test_a_resource_that_leaves_is_forgotten_although_it_keeps_changing():
    cache = subscribed([LabelSet.of({"host": 1})])
    fill(cache, {"a": Value(1, "1", ("host=1",))})
    for revision in (2, 4):
        cache.event("a", Value(revision, "1", ("host=2",)), ("host=2",), 10)
        cache.schedule.next_query(10)
        cache.event("a", Value(revision + 1, "1", ("host=2",)), ("host=2",), 10)
        cache.fetched(Answer({"a": Value(revision, "1", ("host=2",))}), 10)
    assert cache.store.entries == {}
    assert cache.take_dropped() == ["a"]


def test_a_departure_that_the_audit_finds_stays_bound_until_its_event_can_explain_it():
    cache = subscribed([LabelSet.of({"host": 1})])
    fill(cache, {"a": Value(1, "1", ("host=1",))})
    cache.audit()
    moved = Value(2, "2", ("host=2",))
    fill(cache, {"a": moved}, 10, until=10.5)
    assert cache.repaired == {"a"}
    assert cache.needs_binding("a")
    cache.event("a", moved, moved.labels, 10.5)
    assert not cache.repaired


@pytest.mark.parametrize("size", [10, 5000])
def test_memory_stays_within_twice_the_data_and_1_kb_an_id_under_a_flood(size):
    count = 2000

    def value(revision):
        return Value(revision, f'"{revision:0{size}}"')

    tracemalloc.start()
    try:
        rules = WatchRules("ports", Timings(), 0, has_handler=True)
        source = {f"{n:036}": value(1) for n in range(count)}
        cache = rules.cache
        rules.subscribe(source, 0)
        fill(cache, source)
        del source
        while work := rules.take(0):
            rules.succeeded(work, 0)
        used = []
        for revision in range(2, 12):  # and the handler takes nothing more
            for id in cache.store.entries:
                cache.event(id, value(revision), (), 10)
                cache.event(id, value(0), (), 10)
            used.append(tracemalloc.get_traced_memory()[0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < count * (2 * size + 1024)
    assert used[-1] < used[0] + count


def test_a_resync_of_many_ids_goes_in_steps_and_is_stale_until_the_last():
    source = {str(n): Value(1, "0") for n in range(2 * WALK_STEP + 1)}
    cache = subscribed(source)
    fill(cache, source)
    cache.resync(10, rebind=False)
    asked = []
    while cache.walks:
        assert len(cache.schedule.unverified) == WALK_STEP
        asked += fill(cache, source, 10)
        assert cache.stale_since() == 10
        cache.continue_walk()
    asked += fill(cache, source, 10)
    assert [id for _, ids in asked for id in ids] == list(source)
    assert cache.stale_since() == math.inf
