"""A seeded model of handlers that use other watches, with no broker, thread or clock.

Ports use groups, and groups use networks. Each step does one random thing: it changes a source,
lets a fetch end or fail, subscribes, closes, or starts, advances or ends a run.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

import msgspec
import pytest

from pyamqprpc import ConfigError
from pyamqprpc._config.timings import Timings
from pyamqprpc._push.labels import ANY_LABEL, LabelSet, Selector
from pyamqprpc._push.resource import Answer, Value
from pyamqprpc._push.watching.rules import WatchRules

IDS = "abc"
MISFIT = '"misfit"'
KEYS = [
    *IDS,
    LabelSet.of({"host": 1}),
    LabelSet.of({"host": 1, "up": True}),
    LabelSet.of({"up": True, "host": 2}),
]


def content(value):
    return value and (value.text, value.labels)


def matching(values, key):
    """What a use of this key should give, if these were the cached values."""
    if isinstance(key, str):
        return {id: content(value) for id, value in values.items() if id == key}
    return {id: content(value) for id, value in values.items() if key.labels <= set(value.labels)}


@dataclass
class Run:
    work: object
    old: Value | None
    new: Value | None
    # The first answer that the run has had for each key.
    seen: dict = field(default_factory=dict)
    # The use in which the run waits.
    usage: object = None


class Layer:
    """One type: its source, the broker's bindings, a watch, and what the handler has done."""

    def __init__(self, name, chance, used):
        self.chance = chance
        self.used = used
        self.reports = chance.random() < 0.5
        self.everything = chance.random() < 0.15
        self.rules = WatchRules(
            name,
            Timings(),
            0,
            has_handler=True,
            report_unsubscribed=self.reports,
            everything=self.everything,
        )
        self.cache = self.rules.cache
        self.rows = {}
        self.revision = 0
        self.bindings = set()
        self.answer = None
        self.own = Counter()
        self.runs = {}
        # The last run that returned for each id, and the ids whose last run raised.
        self.last = {}
        self.half_done = set()

    def cached(self):
        return self.cache.store.values([])

    def commit(self, now, id=None, text=None):
        pick = self.chance.choice
        id = id or pick(IDS)
        self.revision += 1
        labels = (pick(["host=1", "host=2"]), pick(["up=true", "up=false"]))
        kind = "put" if text else pick(["put", "put", "put", "delete", "touch", "misfit"])
        if kind == "delete":
            self.rows.pop(id, None)
        elif kind == "touch" and id in self.rows:
            self.rows[id] = msgspec.structs.replace(self.rows[id], revision=self.revision)
        else:
            text = MISFIT if kind == "misfit" else pick("12")
            self.rows[id] = Value(self.revision, text, labels)
        row = self.rows.get(id)
        labels = row.labels if row else ()
        if self.everything or self.bindings & {id, *map(Selector, labels)}:
            self.cache.event(id, row if row and row.text != MISFIT else None, labels, now)

    def sync(self, now, fails=False):
        """Bind, and take the next step of a query. Returns whether there was one."""
        schedule = self.cache.schedule
        dropped = self.cache.take_dropped()
        self.bindings -= {each for each in dropped if not self.cache.needs_binding(each)}
        self.bindings.update(schedule.take_unbound())
        schedule.bound(now)
        self.cache.contradictions.take(now)
        query = schedule.query
        if query is None:
            self.answer = dict(self.rows)
            return bool(schedule.next_query(now))
        if fails:
            schedule.failed(now)
        elif query.selector:
            label = query.selector.label
            self.cache.listed([i for i, v in self.answer.items() if label in ("", *v.labels)], now)
        else:
            misfits = {id: "odd" for id, value in self.answer.items() if value.text == MISFIT}
            self.cache.fetched(Answer(self.answer, misfits=misfits), now)
        self.rules.on_answer(now)
        return True

    def subscribe(self, now):
        key = self.chance.choice(KEYS)
        self.own[key] += 1
        self.rules.subscribe([key], now)

    def unsubscribe(self, now):
        key = self.chance.choice(KEYS)
        self.own[key] = max(0, self.own[key] - 1)
        self.rules.unsubscribe([key], now)

    def revisit(self, now):
        self.rules.revisit([self.chance.choice(IDS)], now, self.chance.choice([0, 3]))

    def close(self, now):
        self.rules.is_closed = True
        self.rules.end_all_uses(now)

    def start_run(self, now):
        if self.rules.is_closed or len(self.runs) == 3:
            return
        work = self.rules.take(now)
        if work is None:
            return
        assert work.id not in self.runs, "an id runs twice at once"
        assert work.new == self.cached().get(work.id)
        assert not work.new or work.new.text != MISFIT
        if self.reports:
            last = self.last.get(work.id)
            assert content(work.old) == content(last and last.new)
        self.runs[work.id] = Run(work, work.old, work.new)

    def use(self, now, run):
        """Begin a use, or go on with the one in which the run waits."""
        used = self.used.rules
        if used.is_closed or self.rules.is_closed:
            self.end_run(now, run, "raises" if self.rules.is_closed else "returns")
            return
        run.usage = run.usage or self.rules.use(run.work, used, self.chance.choice(KEYS), now)
        key = run.usage.key
        if not (used.is_answered(run.usage) or used.cache.gaps.is_held_up(key)):
            return
        if self.rules.read(run.work, run.usage):
            run.seen.setdefault(key, matching(self.used.cached(), key))
            run.usage = None
        else:
            self.end_run(now, run, "gives up")

    def end_run(self, now, run, outcome):
        id = run.work.id
        del self.runs[id]
        if outcome == "returns":
            self.rules.succeeded(run.work, now)
            self.last[id] = run
            self.half_done.discard(id)
        else:
            delay = {"raises": None, "retries": 2, "gives up": math.inf}[outcome]
            self.rules.failed(run.work, now, delay)
            self.half_done.add(id)

    def advance_run(self, now, outcomes):
        if not self.runs:
            return
        run = self.chance.choice(list(self.runs.values()))
        if self.used and (run.usage or self.chance.random() < 0.6):
            self.use(now, run)
        else:
            self.end_run(now, run, self.chance.choice(outcomes))

    def check_at_rest(self, user):
        """`user` is the layer that uses this one."""
        if self.rules.is_closed:
            assert not self.rules.used
            return
        keys = set(+self.own)
        if user and not user.rules.is_closed:
            keys.update(key for id in user.cached() for key in user.last[id].seen)
        wanted = {id for key in keys for id in matching(self.rows, key)}
        if self.everything:
            wanted = set(self.rows)
        assert self.cached() == {id: self.rows[id] for id in wanted}
        assert self.cache.stale_since() == math.inf
        assert self.rules.queue.oldest is None
        for id in wanted:
            run = self.last[id]
            assert content(run.new) == content(self.rows[id])
            assert id not in self.half_done
            for key, answer in run.seen.items():
                assert self.used.rules.is_closed or answer == matching(self.used.rows, key)
        if self.reports:
            assert not self.half_done
            assert {id for id, run in self.last.items() if run.new} == wanted
        if not self.everything:
            self.check_bindings(keys, wanted)

    def check_bindings(self, keys, wanted):
        ids = {key for key in keys if isinstance(key, str)}
        assert {each for each in self.bindings if isinstance(each, str)} == ids | wanted
        selectors = {each.label for each in self.bindings - {ANY_LABEL} - ids - wanted}
        assert all(selectors & key.labels for key in keys - ids)
        assert all(any(label in key.labels for key in keys - ids) for label in selectors)


def come_to_rest(layers, now):
    """Idle time passes only until something asks to be woken, so a forgotten timer shows."""
    for layer in layers:
        layer.rules.allow_lookups()
        for id, row in list(layer.rows.items()):
            if row.text == MISFIT:
                layer.commit(now, id, text="1")
    for _ in range(5000):
        open_layers = [layer for layer in layers if not layer.rules.is_closed]
        for layer in layers:
            layer.advance_run(now, ["returns"])
        for layer in layers:
            layer.start_run(now)
        queries = [layer for layer in open_layers if layer.sync(now)]
        if queries or any(layer.runs for layer in layers):
            now += 0.01
            continue
        times = [layer.cache.schedule.due(now) for layer in open_layers]
        times += [layer.rules.queue.due for layer in open_layers]
        if min(times, default=math.inf) == math.inf:
            return now
        now = max(now, min(times))
    raise AssertionError("it never comes to rest")


def play(seed):
    chance = random.Random(seed)
    networks = Layer("networks", chance, None)
    groups = Layer("groups", chance, networks)
    ports = Layer("ports", chance, groups)
    layers = [ports, groups, networks]
    steps = {
        Layer.commit: 4,
        Layer.sync: 10,
        lambda layer, now: layer.sync(now, fails=True): 1,
        Layer.subscribe: 1,
        Layer.unsubscribe: 2,
        Layer.revisit: 0.5,
        Layer.start_run: 6,
        lambda layer, now: layer.advance_run(now, ["returns", "returns", "raises", "retries"]): 10,
        Layer.close: 0.02,
    }
    now = 0
    for _ in range(8):
        if not ports.rules.is_closed:
            ports.subscribe(now)
        for step in chance.choices(list(steps), list(steps.values()), k=chance.randint(10, 150)):
            layer = chance.choice(layers)
            if not layer.rules.is_closed:
                step(layer, now)
            now += chance.choice([0, 0, 0.1, 1])
        now = come_to_rest(layers, now)
        for layer, user in zip(layers, [None, *layers], strict=False):
            layer.check_at_rest(user)


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_each_last_run_saw_the_present_and_nothing_unused_stays_bound(first_seed):
    for seed in range(first_seed, first_seed + 100):
        try:
            play(seed)
        except Exception as error:
            raise AssertionError(f"it fails with the seed {seed}") from error


def test_a_circle_of_uses_is_refused_for_as_long_as_it_would_be_one():
    watches = [WatchRules(name, Timings(), 0, has_handler=True) for name in "abc"]
    a, b, c = watches
    runs = {}
    for watch in watches:
        watch.queue.run_again("x", 0)
        runs[watch] = watch.take(0)
    a.use(runs[a], b, "x", 0)
    b.use(runs[b], c, "x", 0)
    for used in (a, c):
        with pytest.raises(ConfigError, match="circle"):
            c.use(runs[c], used, "x", 0)
    a.succeeded(runs[a], 0)
    c.use(runs[c], a, "x", 0)
    assert list(c.used) == [a]
