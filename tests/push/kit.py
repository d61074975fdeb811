"""What the tests of watches share."""

import functools
import itertools
from collections import Counter

import pytest

from pyamqprpc import CallTimeout, Change, Resource, testing
from pyamqprpc._base.metrics import RESYNC_REASONS
from tests.kit import metric, wait_until

# A loaded machine may need more than the time that users get by default.
wait_for_rest = functools.partial(testing.wait_for_rest, timeout=30)


class Source:
    """Stands for a database. `asked` has the ids of each fetch, and `listings` the labels."""

    def __init__(self):
        self.rows = {}
        self.asked = []
        self.listings = []
        self.before_fetch = lambda ids: None
        self._revisions = itertools.count(1)

    def put(self, id, data=..., **labels):
        """By default the data is the revision, so that each put is a change."""
        revision = next(self._revisions)
        resource = Resource(id, revision, revision if data is ... else data, labels)
        self.rows[resource.id] = resource
        return resource

    def fetch(self, ids):
        self.asked.append(ids)
        self.before_fetch(ids)
        return [row for id in ids if (row := self.rows.get(id))]

    def list_ids(self, **label):
        self.listings.append(label)
        return list(self.having(**label))

    def having(self, **labels):
        return {
            id: row
            for id, row in self.rows.copy().items()
            if all(value in row.labels.get(name, ()) for name, value in labels.items())
        }

    @property
    def functions(self):
        return {"fetch": self.fetch, "list_ids": self.list_ids}

    def times_asked(self):
        return Counter(id for ids in self.asked for id in ids)


def settle(watch):
    """Wait until no bind or fetch is under way or planned, so only a new cause can start one."""

    def at_rest():
        schedule = watch._cache.schedule
        with watch._progress:
            return watch.synced and not (
                schedule.query
                or schedule._unbound
                or schedule._binding
                or any(schedule._queues)
                or any(schedule._retries)
                or schedule._recheck_at
                or watch._cache.walks
            )

    wait_until(at_rest)


def why_get_times_out(watch, id, **options):
    """A watch names a failure only from the failed fetch until the next answer, so poll this."""
    with pytest.raises(CallTimeout) as caught:
        watch.get(id, **options)
    return str(caught.value)


class Scene:
    """The source starts with the ids a, b and c. Each part is made when it is first used."""

    def __init__(self, connect, link, registry, routing):
        self.connect = functools.partial(connect, routing=routing)
        self.link = link
        self.registry = registry
        self.routing = routing
        self.exchange = "pyamqprpc.groups" if routing == "direct" else "pyamqprpc_resources"
        self.changes = []
        self.source = Source()
        for id in "abc":
            self.source.put(id)

    @functools.cached_property
    def agent(self):
        return self.connect(self.link.url, registry=self.registry)

    @functools.cached_property
    def publisher(self):
        return self.connect().publisher("groups", **self.source.functions)

    def watch(self, ids="abcd", *, served=True, labels=(), **options):
        """A watch that is past its second fetch. Unless `served`, it reads the source itself."""
        if served:
            assert self.publisher.flush()
        else:
            options = self.source.functions | options
        watch = self.agent.watch("groups", **{"on_change": self.changes.append} | options)
        watch.subscribe(*ids)
        for label in labels:
            watch.subscribe(**label)
        settle(watch)
        if "on_change" not in options:
            assert watch.wait_handled()
            assert len(self.changes) == len(watch.snapshot())
            self.changes.clear()
        return watch

    def update(self, id, data=..., publisher=None, **labels):
        """Commit and publish."""
        resource = self.source.put(id, data, **labels)
        (publisher or self.publisher).update(resource)
        return resource

    def change_silently(self):
        """Update a, delete b and create d. Returns the changes that a watch should report."""
        rows = self.source.rows
        return [
            Change("a", rows["a"], self.source.put("a")),
            Change("b", rows.pop("b"), None),
            Change("d", None, self.source.put("d")),
        ]

    def expect(self, watch, changes, **label):
        """The watch reports these changes and no others, and then holds all that has the label."""
        __tracebackhide__ = True
        wait_until(lambda: len(self.changes) >= len(changes))
        settle(watch)
        assert sorted(self.changes, key=lambda change: change.id) == changes
        assert watch.snapshot() == self.source.having(**label)
        self.changes.clear()

    def expect_push(self, watch, publisher=None):
        """An update of c arrives as an event. It also shows that all sent before it has."""
        __tracebackhide__ = True
        asked = len(self.source.asked)
        change = Change("c", self.source.rows["c"], self.update("c", publisher=publisher))
        self.expect(watch, [change])
        assert len(self.source.asked) == asked

    def metric(self, name, **labels):
        return metric(self.registry, name, **labels)

    def resyncs(self):
        counts = {why: self.metric("resyncs_total", reason=why) for why in RESYNC_REASONS}
        return {why: count for why, count in counts.items() if count}

    def bound_ids(self, admin):
        return sorted(
            binding["routing_key"].removeprefix("pyamqprpc.groups.")
            for binding in admin.bindings()
            if binding["source_name"] == self.exchange
            and binding["destination_name"].startswith("events_")
        )
