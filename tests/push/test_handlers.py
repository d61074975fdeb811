"""Handlers that reconcile: workers, uses, revisits, retries and fresh reads."""

import dataclasses
import enum
import functools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyamqprpc import (
    CallTimeout,
    Change,
    Closed,
    ConfigError,
    Error,
    NotSubscribed,
    Retry,
    current_run,
    rpc,
)
from pyamqprpc.testing import FakeSource
from tests.kit import metric, wait_until

from .kit import Source, wait_for_rest, why_get_times_out


@dataclasses.dataclass
class Rule:
    port: int


# The tests in which bindings, events and fetches meet also run on a real broker.
on_both = pytest.mark.parametrize("bus", ["memory", "amqp"], indirect=True)


@pytest.fixture
def bus(request, short_waits, amqp_registry):
    kind = getattr(request, "param", "memory")
    return request.getfixturevalue(f"{kind}_connect")(registry=amqp_registry)


class Agent:
    """Each port's data lists the groups that it uses. `plugged` has what each last run saw."""

    def __init__(self, bus, group_options=None, **options):
        self.bus = bus
        self.port_rows = FakeSource(bus, "ports")
        self.group_rows = FakeSource(bus, "groups")
        self.runs = []
        self.plugged = {}
        self.groups = bus.watch("groups", **group_options or {})
        self.ports = bus.watch("ports", on_change=self.apply, **options)

    def apply(self, change):
        self.runs.append(change)
        if change.new:
            groups = [self.groups.use(id) for id in change.new.data]
            self.plugged[change.id] = [group and group.data for group in groups]
        else:
            self.plugged.pop(change.id, None)

    def rest(self):
        """Returns the runs since the last call."""
        wait_for_rest(self.bus)
        runs = self.runs
        self.runs = []
        return runs


def test_a_use_is_followed_for_as_long_as_a_run_repeats_it(short_waits, amqp_bus, admin):
    def bound_groups():
        bindings = [each for each in admin.bindings() if each["source_name"] == "pyamqprpc.groups"]
        return {each["routing_key"] for each in bindings} & {"web", "db"}

    agent = Agent(amqp_bus, workers=8)
    agent.group_rows.put("web", 80)
    port = agent.port_rows.put("p", ["web", "db"], host="h1")
    agent.ports.subscribe(host="h1")
    assert agent.ports.wait_handled()
    assert agent.runs == [Change("p", None, port)]
    assert agent.plugged == {"p": [80, None]}
    agent.group_rows.put("db", 5432)
    wait_until(lambda: agent.plugged == {"p": [80, 5432]})
    assert agent.rest()[1:] == [Change("p", port, port)]
    agent.group_rows.put("db", 5432)
    assert agent.rest() == []
    agent.port_rows.put("p", ["db"], host="h1")
    wait_until(lambda: bound_groups() == {"db"})
    agent.port_rows.delete("p")
    wait_until(lambda: not bound_groups())


@on_both
def test_uses_and_the_programs_own_subscriptions_never_undo_each_other(bus):
    agent = Agent(bus)
    agent.group_rows.put("web", 80)
    agent.port_rows.put("p", ["web"])
    agent.ports.subscribe("p")
    agent.rest()
    agent.groups.unsubscribe("web", "web")
    assert agent.groups.get("web").data == 80
    agent.groups.subscribe("web")
    agent.ports.unsubscribe("p")
    assert agent.groups.get("web").data == 80
    agent.groups.unsubscribe("web")
    assert agent.groups.snapshot() == {}


@pytest.mark.parametrize("closing", ["watch", "bus"])
@on_both
def test_a_close_ends_the_uses_but_that_of_the_bus_reports_nothing(bus, closing):
    group_runs = []
    agent = Agent(bus, {"on_change": group_runs.append, "report_unsubscribed": True})
    web = agent.group_rows.put("web", 80)
    agent.port_rows.put("p", ["web"])
    agent.ports.subscribe("p")
    agent.rest()
    if closing == "bus":
        bus.close()
        assert group_runs == [Change("web", None, web)]
    else:
        agent.ports.close()
        assert agent.groups.wait_handled()
        assert group_runs == [Change("web", None, web), Change("web", web, None)]


@pytest.mark.parametrize("everything", [False, True])
def test_a_use_of_labels_gives_all_that_has_them_whatever_their_names(bus, everything):
    rows = FakeSource(bus, "rules", model=Rule)
    for number in range(1200):
        rows.put(number, Rule(number), id="web", timeout=number % 2 == 0)
    rules = bus.watch("rules", model=Rule, everything=everything)
    sizes = []
    FakeSource(bus, "ports").put("p", None)

    def use(change):
        sizes.append(len(rules.use(id="web", timeout=True)))

    bus.watch("ports", on_change=use, everything=True)
    wait_for_rest(bus)
    rows.put(1, Rule(0), id="web", timeout=False)
    wait_for_rest(bus)
    rows.put(0, Rule(0), id="web", timeout=False)
    wait_for_rest(bus)
    assert sizes == [600, 599]


def test_a_use_that_cannot_work_says_why(bus, memory_connect):
    errors = []

    def apply(change):
        for attempt in [
            lambda: ports.use("p"),
            lambda: elsewhere.use("web"),
            lambda: closed.use("web"),
            lambda: groups.use(),
            lambda: groups.use("web", host="h1"),
        ]:
            try:
                attempt()
            except Error as error:
                errors.append(error)

    groups = bus.watch("groups")
    closed = bus.watch("groups")
    closed.close()
    elsewhere = memory_connect().watch("groups")
    FakeSource(bus, "ports").put("p", None)
    ports = bus.watch("ports", on_change=apply)
    ports.subscribe("p")
    assert ports.wait_handled()
    reasons = ["circle", "another bus", "is closed", "one id, or labels", "one id, or labels"]
    assert all(reason in str(error) for reason, error in zip(reasons, errors, strict=True))
    with pytest.raises(Error, match="only inside on_change"):
        groups.use("web")


@pytest.mark.parametrize("by", ["id", "label"])
@on_both
def test_a_use_that_meets_a_misfit_gives_up_its_worker_until_the_answer_comes(
    bus, caplog, timings, by
):
    # A use also gives up after this time, which must not explain the result.
    timings.fetch_timeout = 1000

    def apply(change):
        name = change.id
        rule = rules.use(name) if by == "id" else rules.use(name=name).get(name)
        seen[name] = rule.data

    rows = FakeSource(bus, "rules")
    ports = FakeSource(bus, "ports")
    for name, port in {"bad": "eighty", "good": 22}.items():
        rows.put(name, {"port": port}, name=name)
        ports.put(name, None)
    seen = {}
    rules = bus.watch("rules", model=Rule)
    watch = bus.watch("ports", on_change=apply)
    watch.subscribe("bad", "good")
    wait_until(lambda: seen == {"good": Rule(22)})
    assert not watch.wait_handled(0.05)
    rows.put("bad", {"port": 80}, name="bad")
    assert watch.wait_handled()
    assert seen["bad"] == Rule(80)
    assert "Traceback" not in caplog.text


@on_both
def test_a_use_whose_source_starts_later_runs_again_then(bus):
    seen = []
    groups = bus.watch("groups")
    FakeSource(bus, "ports").put("p", None)

    def apply(change):
        try:
            seen.append(groups.use("web"))
        except Retry as retry:
            seen.append(str(retry))
            raise

    watch = bus.watch("ports", on_change=apply, everything=True)
    wait_until(lambda: seen)
    FakeSource(bus, "groups")
    assert watch.wait_handled()
    assert "groups: no answer yet for 'web' (Unavailable" in seen[0]
    assert seen[1:] == [None]


@pytest.mark.parametrize("closing", ["user", "used", "bus"])
@on_both
def test_closing_ends_a_use_that_waits_quietly(bus, caplog, timings, closing):
    timings.fetch_timeout = 1000
    asked = threading.Event()
    release = threading.Event()
    errors = queue.Queue()

    def fetch(ids):
        asked.set()
        release.wait(120)
        return []

    def apply(change):
        try:
            groups.use("web")
        except Closed as error:
            errors.put(error)
            if errors.qsize() == 1:
                raise

    FakeSource(bus, "ports").put("p", None)
    groups = bus.watch("groups", fetch=fetch)
    ports = bus.watch("ports", on_change=apply, everything=True)
    assert asked.wait(30)
    {"user": ports, "used": groups, "bus": bus}[closing].close()
    wait_until(errors.qsize)
    release.set()
    bus.close()
    assert "Traceback" not in caplog.text


def test_workers_run_side_by_side_and_one_that_closes_waits_for_no_other(bus):
    together = threading.Barrier(4)
    closed = threading.Barrier(5)

    def apply(change):
        together.wait(30)
        watch.close(timeout=None)
        closed.wait(30)

    rows = FakeSource(bus, "ports")
    for id in range(4):
        rows.put(id, None)
    watch = bus.watch("ports", on_change=apply, workers=4)
    watch.subscribe(*range(4))
    closed.wait(30)


def test_close_waits_for_every_worker(bus):
    started = threading.Barrier(4)
    ended = []

    def apply(change):
        started.wait(30)
        time.sleep(0.05 * int(change.id))
        ended.append(change.id)

    rows = FakeSource(bus, "ports")
    for id in range(3):
        rows.put(id, None)
    watch = bus.watch("ports", on_change=apply, workers=3, everything=True)
    started.wait(30)
    watch.close()
    assert len(ended) == 3


@on_both
def test_a_revisit_waits_for_the_first_subscription_and_never_takes_trouble_for_a_removal(bus):
    rows = FakeSource(bus, "rules")
    here = rows.put("here", {"port": 1}, host="h1")
    rows.put("away", {"port": "odd"}, host="h2")
    rows.put("misfit", {"port": "odd"}, host="h1")
    runs = []
    watch = bus.watch("rules", model=Rule, on_change=runs.append)
    watch.revisit("here", "away", "gone", "misfit")
    assert watch.get("here", fresh=True).revision == here.revision
    assert runs == []
    watch.subscribe(host="h1")
    wait_until(lambda: len(runs) == 3)
    assert not watch.wait_handled(0.3)
    assert {run.id: bool(run.new) for run in runs} == {"here": True, "away": False, "gone": False}
    rows.put("misfit", {"port": 2}, host="h1")
    assert watch.wait_handled()
    assert [(run.id, run.old, run.new.data) for run in runs[3:]] == [("misfit", None, Rule(2))]


def test_wait_handled_waits_for_a_revisit_that_is_due_and_not_for_a_later_one(bus):
    FakeSource(bus, "ports")
    runs = []
    watch = bus.watch("ports", on_change=runs.append)
    watch.revisit("now")
    watch.revisit("soon", after=0.3)
    watch.revisit("later", after=1000)
    assert watch.wait_handled()
    assert runs[0] == Change("now", None, None)
    wait_until(lambda: runs[1:] == [Change("soon", None, None)])
    wait_for_rest(bus, skip=1000)
    assert runs[2:] == [Change("later", None, None)]
    with pytest.raises(ConfigError, match="needs a watch with on_change"):
        bus.watch("ports").revisit("a")


def test_a_retry_is_quiet_and_outlasts_a_new_revision_but_not_a_change(bus, amqp_registry, caplog):
    def apply(change):
        runs.append(change.new.data)
        raise Retry(after=1000)

    runs = []
    rows = FakeSource(bus, "jobs")
    watch = bus.watch("jobs", on_change=apply, everything=True)
    for data in (1, 1, 2):
        rows.put("j", data)
        wait_for_rest(bus)
    assert runs == [1, 2]
    wait_for_rest(bus, skip=1000)
    assert runs == [1, 2, 2]
    assert not watch.wait_handled(0)
    wait_until(lambda: metric(amqp_registry, "watch_handler_retries_total") == 3)
    assert metric(amqp_registry, "watch_handler_errors_total") == 0
    assert not caplog.text


@on_both
def test_a_removal_follows_a_first_run_that_failed_halfway(bus):
    def apply(change):
        runs.append(change)
        if change.new:
            raise OSError("it is half done")

    runs = []
    rows = FakeSource(bus, "jobs")
    rows.put("j", None)
    bus.watch("jobs", on_change=apply, everything=True)
    with pytest.raises(TimeoutError, match=r"jobs has not handled \['j'\]: OSError: it is half"):
        wait_until(lambda: len(runs) > 1)
        wait_for_rest(bus, timeout=0.05)
    rows.delete("j")
    wait_for_rest(bus)
    assert runs[-1] == Change("j", None, None)


@on_both
def test_rest_comes_after_all_that_handlers_write_and_a_write_of_no_change_is_the_last(bus):
    def count_down(change):
        runs.append(change.new.data)
        rows.put("j", max(0, change.new.data - 1))

    runs = []
    rows = FakeSource(bus, "jobs")
    rows.put("j", 5)
    bus.watch("jobs", on_change=count_down, everything=True)
    wait_for_rest(bus)
    assert runs == [5, 4, 3, 2, 1, 0]


async def coroutine(change):
    pass


def generator(change):
    yield


class AsyncCallable:
    async def __call__(self, change):
        pass


@pytest.mark.parametrize(
    "handler", [coroutine, functools.partial(coroutine), AsyncCallable(), generator]
)
def test_a_handler_whose_body_would_never_run_is_refused(bus, handler):
    with pytest.raises(ConfigError, match="must not (be async|yield)"):
        bus.watch("jobs", on_change=handler)


def test_a_handler_that_returns_a_coroutine_has_handled_nothing(bus, caplog):
    FakeSource(bus, "jobs").put("j", None)
    watch = bus.watch("jobs", on_change=lambda change: coroutine(change), everything=True)
    wait_until(lambda: "returned a coroutine" in caplog.text)
    assert not watch.wait_handled(0)


def test_a_fresh_get_sees_each_commit_even_while_an_older_fetch_is_under_way(bus):
    source = Source()
    source.put("a")
    has_read = threading.Event()
    release = threading.Event()

    def fetch(ids):
        rows = source.fetch(ids)
        has_read.set()
        release.wait(30)
        return rows

    watch = bus.watch("groups", fetch=fetch)
    watch.subscribe("a")
    assert has_read.wait(30)
    written = source.put("a")
    with ThreadPoolExecutor(1) as pool:
        fresh = pool.submit(watch.get, "a", fresh=True)
        wait_until(lambda: watch._cache._lookups)
        release.set()
        assert fresh.result() == written
    assert watch.get("a") == written
    del source.rows["a"]
    assert watch.get("a", fresh=True) is None
    assert watch.snapshot() == {}


def test_a_fresh_get_follows_nothing_and_times_out_with_the_reason(bus, amqp_registry):
    source = Source()
    watch = bus.watch("groups", fetch=source.fetch)

    def write_and_read(id):
        return all(source.put(id) == watch.get(id, fresh=True) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, "abcd"))
    with pytest.raises(NotSubscribed):
        watch.get("a")
    source.before_fetch = lambda ids: 1 / 0
    why = functools.partial(why_get_times_out, watch, "a", timeout=0.1, fresh=True)
    wait_until(lambda: "ZeroDivisionError" in why())
    assert watch.synced
    assert metric(amqp_registry, "subscriptions") == 0


@pytest.mark.parametrize("is_followed", [False, True])
@on_both
def test_a_fresh_get_of_a_misfit_says_so_at_once(bus, amqp_registry, is_followed):
    rows = FakeSource(bus, "rules")
    rows.put("r", {"port": "eighty"})
    watch = bus.watch("rules", model=Rule, everything=is_followed)
    with pytest.raises(CallTimeout, match="no answer for 'r' fits .*port"):
        watch.get("r", fresh=True)
    assert watch.synced != is_followed
    assert metric(amqp_registry, "subscriptions") == is_followed
    rows.put("r", {"port": 80})
    assert watch.get("r", fresh=True).data == Rule(80)


@on_both
def test_many_ids_whose_fetch_raises_hold_up_no_use_of_another(bus):
    def fail_on_odd(ids):
        if any(int(id) % 2 for id in ids):
            raise OSError("a bad row")

    source = Source()
    source.before_fetch = fail_on_odd
    bus.publisher("groups", **source.functions)
    ports = FakeSource(bus, "ports")
    for number in range(100):
        source.put(number)
        ports.put(number, None)
    seen = {}

    def apply(change):
        seen[int(change.id)] = groups.use(change.id)

    groups = bus.watch("groups", everything=True)
    bus.watch("ports", on_change=apply, everything=True)
    wait_until(lambda: len(seen) == 50)
    assert seen == {number: source.rows[str(number)] for number in range(0, 100, 2)}
    assert not groups.synced


@on_both
def test_several_labels_are_listed_by_the_first_and_unsubscribed_in_any_order(bus):
    class Host(enum.Enum):
        ONE = "h1"

    source = Source()
    publisher = bus.publisher("ports", **source.functions)
    for id, host, up in [("a", "h1", True), ("b", "h1", False), ("c", "h2", True)]:
        source.put(id, host=host, up=up)
    watch = bus.watch("ports")
    watch.subscribe(host=Host.ONE, up=True)
    assert watch.wait_synced()
    assert list(watch.snapshot()) == ["a"]
    publisher.update(source.put("a", host="h1", up=False))
    publisher.update(source.put("b", host="h1", up="true"))
    wait_until(lambda: list(watch.snapshot()) == ["b"])
    watch.subscribe(host="h1", up=False)
    assert watch.wait_synced()
    watch.unsubscribe(host="h1")
    watch.unsubscribe(up=True, host="h1")
    assert list(watch.snapshot()) == ["a"]
    assert all(label == {"host": "h1"} for label in source.listings)


def test_the_metrics_show_a_stuck_handler_and_the_changes_behind_it(bus, amqp_registry):
    value = functools.partial(metric, amqp_registry, type="ports")
    release = threading.Event()
    rows = FakeSource(bus, "ports")
    rows.put("a", None)
    rows.put("b", None)
    bus.watch("ports", on_change=lambda change: release.wait(30), everything=True)
    running_for = functools.partial(value, "watch_longest_running_handler_seconds")
    wait_until(lambda: running_for() and value("watch_queue_depth") == 1)
    both_came_by = running_for()
    wait_until(lambda: running_for() > both_came_by + 0.1)
    assert value("watch_oldest_unhandled_seconds") > 0.1
    assert value("watch_queue_depth") == 1
    release.set()
    wait_until(lambda: value("watch_handler_duration_seconds_count") == 2)
    assert value("watch_handler_duration_seconds_sum") > 0.1
    assert value("watch_handler_wait_seconds_sum") > 0.1
    assert value("watch_oldest_unhandled_seconds") == 0


TRACED_AGENT = """
import pyamqprpc
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pyamqprpc import otel
from pyamqprpc.testing import FakeSource

exporter = InMemorySpanExporter()
trace.set_tracer_provider(TracerProvider())
trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(exporter))

@otel.handler
def apply(change):
    try:
        groups.use("web")
    except pyamqprpc.Retry:
        FakeSource(bus, "groups")
        raise
    if len(exporter.get_finished_spans()) == 1:
        raise OSError("the firewall is busy")

with pyamqprpc.connect("memory://") as bus:
    FakeSource(bus, "ports").put(7, None)
    groups = bus.watch("groups")
    assert bus.watch("ports", on_change=apply, everything=True).wait_handled()
for span in exporter.get_finished_spans():
    print(span.name, span.attributes["pyamqprpc.resource.id"], span.status.status_code.name)
"""


def test_a_span_names_the_resource_and_a_use_that_gives_up_is_no_error(spawn):
    statuses = ["UNSET", "ERROR", "UNSET"]
    assert spawn(TRACED_AGENT).readlines() == [f"ports/on_change 7 {each}" for each in statuses]


@pytest.mark.parametrize("waits_for_rest", [False, True])
def test_a_revisit_on_a_used_watch_removes_only_what_no_first_run_uses(bus, waits_for_rest):
    images = FakeSource(bus, "images")
    jobs = FakeSource(bus, "jobs")
    for name in ("py", "go", "old"):
        images.put(name, None)
    for name in ("py", "go"):
        jobs.put(name, None)

    def start_job(change):
        time.sleep(0.1)  # This gives a verdict that is too early the time to show.
        used.use(change.id)

    runs = []
    used = bus.watch("images", on_change=runs.append, report_unsubscribed=True)
    used.revisit("py", "go", "old")
    bus.watch("jobs", on_change=start_job).subscribe("py", "go")
    if waits_for_rest:
        wait_for_rest(bus)
    wait_until(lambda: len(runs) >= 3)
    # Different ids have no common order.
    verdicts = sorted((run.id, bool(run.new)) for run in runs)
    assert verdicts == [("go", True), ("old", False), ("py", True)]


@on_both
def test_a_use_of_labels_never_leaves_out_a_misfit_that_came_after_the_first_answer(bus, caplog):
    rows = FakeSource(bus, "rules")
    ports = FakeSource(bus, "ports")
    rows.put("good", {"port": 22}, group="web")
    ports.put("first", None)
    seen = {}

    def apply(change):
        seen[change.id] = "gave up"
        seen[change.id] = sorted(rules.use(group="web"))

    rules = bus.watch("rules", model=Rule)
    watch = bus.watch("ports", on_change=apply, everything=True)
    wait_for_rest(bus)
    rows.put("late", {"port": "eighty"}, group="web")
    wait_until(lambda: "does not fit" in caplog.text)
    assert not rules.synced
    ports.put("second", None)
    wait_until(lambda: "second" in seen)
    assert not watch.wait_handled(0.05)
    assert seen == {"first": ["good"], "second": "gave up"}
    rows.put("late", {"port": 80}, group="web")
    wait_for_rest(bus)
    assert seen == {"first": ["good", "late"], "second": ["good", "late"]}


def test_a_misfit_is_no_trouble_once_its_label_is_unsubscribed(bus, timings, caplog):
    timings.max_fetch_backoff = 1000
    timings.second_fetch_after = 1000
    FakeSource(bus, "rules").put("bad", {"port": "eighty"}, group="web")
    watch = bus.watch("rules", model=Rule)
    watch.subscribe(group="db")
    watch.subscribe(group="web")
    wait_until(lambda: "does not fit" in caplog.text)
    watch.unsubscribe(group="web")
    assert watch.wait_synced()


def test_everything_is_not_taken_for_a_label(bus):
    with pytest.raises(ConfigError, match=r"pass everything=True to bus\.watch"):
        bus.watch("rules").subscribe(everything=True)


def test_a_watch_whose_used_watch_has_closed_is_not_handled(bus):
    agent = Agent(bus)
    agent.port_rows.put("p", ["web"])
    agent.ports.subscribe("p")
    agent.rest()
    agent.groups.close()
    assert not agent.ports.wait_handled(0.05)
    with pytest.raises(TimeoutError, match="uses the watch of groups, which is closed"):
        wait_for_rest(bus, timeout=0.05)


class Groups:
    """The ports "early" and "late" use the group "web", whose source can be made to fail."""

    def __init__(self, bus, by, everything=False):
        self.source = Source()
        self.source.put("web", {"port": 80}, site="s1")
        self.source.put("far", {"port": 1}, site="s2")
        self.publisher = bus.publisher("groups", **self.source.functions)
        self.ports = FakeSource(bus, "ports")
        self.ports.put("early", None)
        self.seen = []
        self.by = by
        self.watch = bus.watch("groups", model=Rule, everything=everything)
        self.watch.subscribe(site="s2")
        self.user = bus.watch("ports", on_change=self.apply, everything=True)
        wait_for_rest(bus)
        assert self.seen.pop() == ("early", [80])

    def apply(self, change):
        try:
            found = (
                [self.watch.use("web")] if self.by == "id" else self.watch.use(site="s1").values()
            )
        except Retry:
            self.seen.append((change.id, "gave up"))
            raise
        self.seen.append((change.id, sorted(group.data.port for group in found)))

    def spoil(self, id, trouble, site="s1"):
        def fail(ids):
            if id in ids:
                raise OSError("a bad row")

        if trouble == "failure":
            self.source.before_fetch = fail
        self.publisher.update(self.source.put(id, {"port": "odd"}, site=site))
        wait_until(lambda: self.watch._cache.schedule.is_overdue(id))

    def mend(self, id, port):
        resource = self.source.put(id, {"port": port}, site="s1")
        self.source.before_fetch = lambda ids: None
        self.publisher.update(resource)
        assert self.user.wait_handled()

    def first_run_of_a_new_port(self):
        self.ports.put("late", None)
        wait_until(lambda: self.seen)
        return self.seen.pop(0)[1]


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("by", ["id", "label"])
@pytest.mark.parametrize("trouble", ["misfit", "failure"])
def test_a_use_never_gives_a_value_whose_refresh_has_failed(bus, trouble, by, everything):
    groups = Groups(bus, by, everything)
    groups.spoil("web", trouble)
    assert groups.first_run_of_a_new_port() == "gave up"
    assert groups.watch.get("web").data == Rule(80)
    groups.mend("web", 80)
    # The port that read the same answer before the trouble does not run again.
    assert groups.seen == [("late", [80])]


@pytest.mark.parametrize("trouble", ["misfit", "failure"])
@pytest.mark.parametrize("id", ["new", "far"])
def test_a_use_of_labels_never_leaves_out_one_that_fails_to_join(bus, id, trouble):
    groups = Groups(bus, "label")
    groups.spoil(id, trouble)
    assert groups.first_run_of_a_new_port() == "gave up"
    groups.mend(id, 22)
    assert dict(groups.seen) == {"early": [22, 80], "late": [22, 80]}


def test_a_use_of_labels_never_leaves_out_one_that_only_a_listing_has_found(bus):
    groups = Groups(bus, "label")
    groups.source.before_fetch = lambda ids: "new" in ids and 1 / 0
    groups.source.put("new", {"port": 22}, site="s1")
    groups.watch.resync()
    # Wait until the bad id has been singled out, so that no other id explains the result.
    wait_until(lambda: groups.watch._cache.schedule.troubled == {"new"})
    assert groups.first_run_of_a_new_port() == "gave up"
    groups.mend("new", 22)
    assert dict(groups.seen) == {"early": [22, 80], "late": [22, 80]}


@pytest.mark.parametrize("by", ["id", "label"])
@pytest.mark.parametrize("id", ["new", "far"])
def test_a_failed_refresh_holds_up_no_use_of_something_else(bus, id, by):
    groups = Groups(bus, by)
    groups.spoil(id, "failure", site="s2")
    assert groups.first_run_of_a_new_port() == [80]


def test_a_run_knows_its_attempt_and_a_use_that_gave_up_is_none(bus):
    def apply(change):
        try:
            groups.use("web")
        except Retry:
            gave_up.set()
            raise
        attempts.append(current_run().attempt)
        if current_run().attempt == 1:
            raise Retry(0)
        if current_run().attempt == 2:
            raise OSError("the firewall is busy")

    attempts = []
    gave_up = threading.Event()
    groups = bus.watch("groups")
    rows = FakeSource(bus, "jobs")
    rows.put("j", 1)
    watch = bus.watch("jobs", on_change=apply, everything=True)
    assert gave_up.wait(30)
    FakeSource(bus, "groups")
    assert watch.wait_handled()
    rows.put("j", 2)
    wait_until(lambda: attempts == [1, 2, 3, 1, 2, 3])
    with pytest.raises(Error, match="only inside on_change"):
        current_run()


@pytest.mark.parametrize("how", ["deleted", "moved", "unsubscribed", "back again"])
def test_a_run_can_learn_that_its_resource_has_left(bus, how):
    def apply(change):
        runs.put(current_run())
        changes.append(change)
        release.wait(30)

    runs = queue.Queue()
    changes = []
    release = threading.Event()
    rows = FakeSource(bus, "jobs")
    first = rows.put("j", 1, runner="r1")
    watch = bus.watch("jobs", on_change=apply)
    watch.subscribe(runner="r1")
    run = runs.get(timeout=30)
    rows.put("j", 2, runner="r1")
    wait_until(lambda: watch.get("j").data == 2)
    assert not run.cancelled
    if how == "unsubscribed":
        watch.unsubscribe(runner="r1")
    elif how == "moved":
        rows.put("j", 1, runner="r2")
    else:
        rows.delete("j")
    wait_until(lambda: run.cancelled)
    expected = [] if how == "unsubscribed" else [Change("j", first, None)]
    if how == "back again":
        again = rows.put("j", 1, runner="r1")
        wait_until(watch.snapshot)
        assert run.cancelled
        expected = [Change("j", again, again)]
    release.set()
    wait_for_rest(bus)
    assert changes[1:] == expected
    assert run.cancelled


def test_the_attempt_starts_again_for_each_new_state(bus):
    def apply(change):
        attempts.append((change.new and change.new.data, current_run().attempt))
        raise Retry(1000)

    attempts = []
    rows = FakeSource(bus, "jobs")
    bus.watch("jobs", on_change=apply, everything=True)
    for data in ("broken", "broken", "mended"):
        rows.put("j", data)
        wait_for_rest(bus)
        wait_for_rest(bus, skip=1000)
    rows.delete("j")
    wait_for_rest(bus)
    assert attempts == [
        ("broken", 1),
        ("broken", 2),
        ("broken", 3),
        ("mended", 1),
        ("mended", 2),
        (None, 1),
    ]


def test_a_run_is_draining_while_its_bus_still_waits_for_a_method(bus):
    class Farm:
        @rpc
        def probe(self):
            probing.set()
            results.append(checkpoint_saved.wait(30))
            results.append(watch.get("j").data)

    def encode(change):
        run = current_run()
        encoding.set()
        wait_until(lambda: run.draining, timeout=60)
        checkpoint_saved.set()

    results = []
    probing = threading.Event()
    encoding = threading.Event()
    checkpoint_saved = threading.Event()
    FakeSource(bus, "jobs").put("j", "film")
    watch = bus.watch("jobs", on_change=encode, everything=True)
    bus.serve("farm", Farm())
    bus.client("farm").cast("probe")
    assert probing.wait(30) and encoding.wait(30)
    bus.close(timeout=None)
    assert results == [True, "film"]


@pytest.mark.parametrize("labels", ["worker", 5, [object()], ["a=b"], [""]])
def test_a_fake_source_refuses_labels_that_are_no_list_of_names(bus, labels):
    with pytest.raises(ConfigError, match="labels"):
        FakeSource(bus, "jobs", labels=labels)


def test_a_run_learns_of_a_close_and_one_that_outlasts_it_is_named_and_causes_a_resync(
    short_waits, memory_connect, amqp_registry, caplog
):
    runs = queue.Queue()
    release = threading.Event()
    bus = memory_connect()
    FakeSource(bus, "jobs").put("slow", None)
    other = memory_connect(registry=amqp_registry).watch("jobs", everything=True)
    assert other.wait_synced()

    def apply(change):
        runs.put(current_run())
        release.wait(30)

    bus.watch("jobs", on_change=apply, everything=True)
    run = runs.get(timeout=30)
    assert not run.draining
    bus.close(timeout=1)
    assert run.draining
    release.set()
    wait_until(lambda: "jobs: closed while on_change was still running for 'slow'" in caplog.text)
    wait_until(lambda: metric(amqp_registry, "resyncs_total", reason="publisher_lost"))
