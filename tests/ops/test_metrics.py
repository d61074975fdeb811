"""Counts are exact, labels are bounded and ours, and gauges tell the truth when scraped."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import pyamqprpc
from pyamqprpc import Resource, rpc
from pyamqprpc._base import metrics
from tests.kit import Echo, metric, wait_until

CLIENT_CALLS = "client_call_duration_seconds_count"
SERVER_CALLS = "server_call_duration_seconds_count"


class Tools(Echo):
    def __init__(self):
        self.release = threading.Event()

    @rpc
    def fail(self):
        raise ValueError("no")

    @rpc
    def hang(self):
        self.release.wait(60)


@pytest.fixture
def served():
    """The registry of the bus that serves and publishes."""
    return CollectorRegistry()


@pytest.fixture
def tools(amqp_connect, served):
    tools = Tools()
    amqp_connect(registry=served).serve("tools", tools, server="a", workers=4)
    yield tools
    tools.release.set()


def series(registry, name):
    """Each value, by its label values in the order of their names."""
    return {
        tuple(value for _, value in sorted(sample.labels.items())): sample.value
        for family in registry.collect()
        for sample in family.samples
        if sample.name == f"pyamqprpc_{name}"
    }


def counts(registry, name):
    return {labels: value for labels, value in series(registry, name).items() if value}


def test_every_call_is_counted_once_under_its_outcome(
    tools, served, amqp_bus, amqp_registry, amqp_link
):
    client = amqp_bus.client("tools", server="a")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: client.call("echo", value=n), range(500)))
    wait([client.submit("fail") for _ in range(3)])
    wait([client.submit("nothing"), client.submit("echo", wrong=1)])
    wait([amqp_bus.client("nobody").submit("echo")])
    with pytest.raises(pyamqprpc.EncodeError):
        client.call("echo", value={1})
    cancelled = client.submit("hang")
    wait([client.options(timeout=2).submit("hang")])
    wait_until(lambda: metric(served, "server_workers_busy") == 2)
    cancelled.cancel()
    client.cast("echo")
    tools.release.set()
    wait_until(lambda: counts(amqp_registry, "discarded_messages_total") == {("late_reply",): 2})

    amqp_link.silence()
    lost = client.submit("echo")
    wait_until(lambda: metric(amqp_registry, "client_calls_in_flight") == 1)
    with amqp_link.outage():
        wait_until(lambda: not amqp_bus.connected)
        wait([client.options(timeout=0.1).submit("hang")])
    assert isinstance(lost.exception(), pyamqprpc.ConnectionLost)

    assert counts(amqp_registry, CLIENT_CALLS) == {
        ("echo", "ok", "tools"): 500,
        ("fail", "remote_error", "tools"): 3,
        ("nothing", "remote_error", "tools"): 1,
        ("echo", "remote_error", "tools"): 1,
        ("echo", "unroutable", "nobody"): 1,
        ("echo", "not_sent", "tools"): 1,
        ("hang", "cancelled", "tools"): 1,
        ("hang", "timeout", "tools"): 1,
        ("echo", "connection_lost", "tools"): 1,
        ("hang", "not_sent", "tools"): 1,
    }
    assert counts(served, SERVER_CALLS) == {
        ("echo", "ok", "tools"): 501,
        ("fail", "error", "tools"): 3,
        ("_unknown", "unknown_method", "tools"): 1,
        ("echo", "bad_request", "tools"): 1,
        ("hang", "ok", "tools"): 2,
    }
    assert metric(amqp_registry, "client_call_duration_seconds_sum", outcome="timeout") >= 2
    assert counts(amqp_registry, "publishes_total") == {("cast", "confirmed"): 1}
    assert metric(amqp_registry, "reconnects_total") == 1
    assert metric(amqp_registry, "client_calls_in_flight") == 0


def test_a_stuck_method_shows_while_it_runs(tools, served, amqp_bus, amqp_registry):
    calls = [amqp_bus.client("tools").submit("hang") for _ in range(6)]
    wait_until(lambda: series(served, "server_workers_busy") == {("tools",): 4})
    assert series(served, "server_workers") == {("tools",): 4}
    wait_until(lambda: metric(amqp_registry, "client_calls_in_flight") == 6)
    wait_until(lambda: metric(served, "server_longest_running_call_seconds") > 0.2)
    tools.release.set()
    wait(calls)
    for name in ("server_workers_busy", "server_longest_running_call_seconds"):
        assert series(served, name) == {("tools",): 0}


def test_a_peer_cannot_make_up_a_label_value(tools, served, amqp_bus, admin):
    before = set(series(served, SERVER_CALLS))
    client = amqp_bus.client("tools")
    wait([client.submit(f"invented_{n}") for n in range(1000)])
    wait([client.options(namespace="invented").submit("echo")])
    admin.publish("pyamqprpc", "tools", {"method": ["invented"]})
    admin.publish("pyamqprpc", "tools", b"invented")
    admin.declare_exchange("invented", "topic")
    admin.bind("tools", "invented", "tools")
    wait([client.options(exchange="invented").submit("echo")])
    assert metric(served, SERVER_CALLS, method="_unknown") >= 1002
    assert len(set(series(served, SERVER_CALLS)) - before) <= 1
    assert b"invented" not in generate_latest(served)


def test_past_a_cap_a_clients_new_topics_and_methods_share_a_label(tools, amqp_bus, amqp_registry):
    client = amqp_bus.client("tools")
    client.call("echo")
    wait([client.submit("x" * 300), client.submit("lone \ud800")])
    wait([client.submit(f"method_{n}") for n in range(300)])
    wait([amqp_bus.client(f"topic_{n}").submit("echo") for n in range(20)])
    client.call("echo")
    pairs = {(method, topic) for method, _, topic in series(amqp_registry, CLIENT_CALLS)}
    assert len(pairs) <= metrics.MAX_CLIENT_METHODS + 1
    assert metric(amqp_registry, CLIENT_CALLS) == 324
    assert metric(amqp_registry, CLIENT_CALLS, method="echo") == 2
    assert metric(amqp_registry, CLIENT_CALLS, method="_other", topic="_other") == 224
    assert b"xxxx" not in generate_latest(amqp_registry)


def test_label_sets_exist_at_zero_before_their_first_event(amqp_bus, amqp_registry):
    def zeros(*values):
        return {(value,) if isinstance(value, str) else value: 0 for value in values}

    amqp_bus.serve("tools", Tools())
    amqp_bus.watch("groups", fetch=lambda ids: [], on_change=print)
    reasons = (
        "reconnect",
        "queue_lost",
        "exchange_lost",
        "publisher_lost",
        "backlog",
        "audit",
        "manual",
    )
    fates = ("confirmed", "refused", "not_sent", "unknown")
    for name, wanted in {
        "reconnects_total": zeros(()),
        "parked_casts_total": zeros("tools"),
        "cache_repairs_total": zeros("groups"),
        "resync_failures_total": zeros("groups"),
        "watch_handler_errors_total": zeros("groups"),
        "resync_duration_seconds_count": zeros("groups"),
        "event_lag_seconds_count": zeros("groups"),
        "resyncs_total": zeros(*((reason, "groups") for reason in reasons)),
        "publishes_total": zeros(*((kind, fate) for kind in ("cast", "event") for fate in fates)),
        "discarded_messages_total": zeros(*metrics.DISCARD_REASONS),
    }.items():
        assert series(amqp_registry, name) == wanted, name
    for outcome in ("ok", "error", "bad_request"):
        assert series(amqp_registry, SERVER_CALLS)["fail", outcome, "tools"] == 0
    assert series(amqp_registry, SERVER_CALLS)["_unknown", "unknown_method", "tools"] == 0

    amqp_bus.client("tools").call("echo")
    unseen = (
        "remote_error",
        "overloaded",
        "timeout",
        "unroutable",
        "not_sent",
        "connection_lost",
        "cancelled",
    )
    assert series(amqp_registry, CLIENT_CALLS) == {
        ("echo", "ok", "tools"): 1,
        **zeros(*(("echo", outcome, "tools") for outcome in unseen)),
    }


def test_two_buses_share_a_registry_and_connected_goes_with_the_last(
    amqp_connect, amqp_bus, amqp_link, amqp_registry
):
    other = amqp_connect(registry=amqp_registry)
    for bus, workers in ((amqp_bus, 2), (other, 3)):
        bus.serve("tools", Tools(), workers=workers)
    for bus in (amqp_bus, other):
        bus.client("tools").call("echo")
    assert counts(amqp_registry, CLIENT_CALLS) == {("echo", "ok", "tools"): 2}
    assert series(amqp_registry, "server_workers") == {("tools",): 5}
    assert series(amqp_registry, "build_info") == {(pyamqprpc.__version__,): 1}
    assert series(amqp_registry, "connected") == {(): 1}

    with amqp_link.outage():
        wait_until(lambda: series(amqp_registry, "connected") == {(): 0})
        amqp_bus.close(timeout=1)
    wait_until(lambda: series(amqp_registry, "connected") == {(): 1})
    assert series(amqp_registry, "server_workers") == {("tools",): 3}
    other.close()
    assert series(amqp_registry, "connected") == {}
    assert series(amqp_registry, "server_workers") == {("tools",): 0}
    assert metric(amqp_registry, CLIENT_CALLS) == 2


def test_a_failed_connect_leaves_nothing_to_page_on(amqp_link, amqp_connect, amqp_registry):
    amqp_link.refuse()
    with pytest.raises(pyamqprpc.Unavailable):
        amqp_connect(amqp_link.url, registry=amqp_registry, connect_timeout=0.2)
    wait_until(lambda: series(amqp_registry, "connected") == {})


def test_a_memory_alarm_shows_as_blocked_with_a_backlog(own_broker, amqp_bus, amqp_registry):
    publisher = amqp_bus.publisher("groups")
    with own_broker.memory_alarm():
        for n in range(3):
            publisher.changed(n)
        wait_until(lambda: metric(amqp_registry, "broker_blocked") == 1)
        publisher.changed(3)
        wait_until(lambda: metric(amqp_registry, "publish_backlog_messages") >= 1)
    assert publisher.flush()
    assert counts(amqp_registry, "publishes_total") == {("event", "confirmed"): 4}
    for name in ("broker_blocked", "publish_backlog_messages"):
        wait_until(lambda name=name: metric(amqp_registry, name) == 0)


def test_a_caches_metrics_say_when_it_is_stale_and_why_it_resynced(
    amqp_connect, amqp_bus, amqp_link, amqp_registry, timings
):
    timings.resync_jitter = 0
    rows = {id: Resource(id, 1, None) for id in "abc"}
    failures, release = [OSError("once")], threading.Event()

    def fetch(ids):
        if failures:
            raise failures.pop()
        return [rows[id] for id in ids]

    def on_change(change):
        if not release.is_set():
            release.wait(60)
            raise OSError("once")

    def read(name):
        return metric(amqp_registry, name, type="groups")

    watch = amqp_bus.watch("groups", fetch=fetch, on_change=on_change)
    watch.subscribe("a", "a", "b", "c")
    assert watch.wait_synced()
    assert (read("subscriptions"), read("cache_stale_seconds")) == (3, 0)
    assert read("resync_failures_total") == 1
    wait_until(lambda: read("watch_queue_depth") == 2)
    release.set()
    wait_until(lambda: read("watch_handler_errors_total") == 1 and not read("watch_queue_depth"))

    publisher = amqp_connect().publisher("groups")
    for revision in range(2, 12):
        rows["a"] = Resource("a", revision, None)
        publisher.update(rows["a"])
    wait_until(lambda: read("event_lag_seconds_count") == 10)

    verified = read("cache_verified_timestamp_seconds")
    with amqp_link.outage():
        wait_until(lambda: read("cache_stale_seconds") > 0.2)
    assert watch.wait_synced()
    watch.resync()
    assert watch.wait_synced()
    wanted = {("reconnect", "groups"): 1, ("manual", "groups"): 1}
    assert counts(amqp_registry, "resyncs_total") == wanted
    assert (read("resync_duration_seconds_count"), read("cache_stale_seconds")) == (2, 0)
    assert read("cache_verified_timestamp_seconds") > verified

    watch.close()
    assert (read("subscriptions"), read("cache_stale_seconds")) == (0, 0)
    assert series(amqp_registry, "cache_verified_timestamp_seconds") == {}


MULTIPROCESS = """
import os, threading, time, warnings
import pyamqprpc
from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from pyamqprpc._base.metrics.multiprocess import writer
from tests.kit import metric, wait_until

# prometheus-client makes each file empty at first, and its collector fails on an empty file.
class BetweenWrites(MultiProcessCollector):
    def collect(self):
        with writer._write_lock:
            return super().collect()

warnings.simplefilter("ignore")  # about forking with threads
everyone = CollectorRegistry()
BetweenWrites(everyone)
bus = pyamqprpc.connect()
"""


def test_in_multiprocess_mode_ages_still_grow_and_a_close_pages_nobody(spawn, tmp_path):
    code = """
class Stuck:
    @pyamqprpc.rpc
    def hang(self):
        release.wait()

release = threading.Event()
bus.serve("tools", Stuck())
call = bus.client("tools").submit("hang")
wait_until(lambda: b"server_longest" in generate_latest(everyone))
wait_until(lambda: metric(everyone, "server_longest_running_call_seconds") > 0.1)
print(metric(everyone, "client_calls_in_flight"), metric(everyone, "server_workers_busy"))
release.set()
call.result()
bus.close()
print(metric(everyone, "connected"), metric(everyone, "server_workers"))
"""
    child = spawn(MULTIPROCESS + code, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})
    assert child.readlines() == ["1.0 1.0", "1.0 0.0"]


def test_in_multiprocess_mode_a_fork_beside_busy_metrics_works(amqp_connect, spawn, tmp_path):
    code = """
theirs = Counter("theirs", "The application's own.")

def count():
    while True:
        theirs.inc()

threading.Thread(target=count, daemon=True).start()
for _ in range(15):
    time.sleep(0.001)
    if not (pid := os.fork()):
        bus.client("echo").call("echo")
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
print("no child hung")
"""
    amqp_connect().serve("echo", Echo())
    child = spawn(MULTIPROCESS + code, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})
    assert child.readline(120) == "no child hung"


def test_in_multiprocess_mode_a_child_that_never_uses_the_bus_pages_nobody(spawn, tmp_path):
    code = """
theirs = Counter("theirs", "The application's own.")
wait_until(lambda: b"pyamqprpc_connected 1" in generate_latest(everyone))
if not (pid := os.fork()):
    theirs.inc()
    print(wait_until(lambda: metric(everyone, "connected")))
    os._exit(0)
os.waitpid(pid, 0)
"""
    child = spawn(MULTIPROCESS + code, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})
    assert child.readline() == "1.0"


@pytest.mark.parametrize("removed", ["before connecting", "after connecting", "much later"])
def test_a_removed_folder_costs_only_metrics_and_is_logged_once(spawn_alone, tmp_path, removed):
    code = """
import os, shutil, sys
import pyamqprpc
from tests.kit import Echo, wait_until

def remove_folder(when):
    if when == sys.argv[1]:
        shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"], ignore_errors=True)

remove_folder("before connecting")
with pyamqprpc.connect() as bus:
    remove_folder("after connecting")
    bus.serve("echo", Echo())
    bus.publisher("things", fetch=lambda ids: [pyamqprpc.Resource("a", 1, "data")])
    watch = bus.watch("things")
    watch.subscribe("a")
    print(bus.client("echo").call("echo", value="answer"), watch.get("a").data)
    if sys.argv[1] == "much later":
        # There are files for counters, histograms and three kinds of gauge, and all are open.
        wait_until(lambda: len(os.listdir(os.environ["PROMETHEUS_MULTIPROC_DIR"])) == 5)
        remove_folder("much later")
"""
    child = spawn_alone(code, removed, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})
    assert (child.readline(), child.wait()) == ("answer data", 0)
    assert child.stderr.count("metrics are being lost") == 1


def test_many_methods_give_few_series_on_either_end(memory_connect, served, amqp_registry):
    methods = {f"method_{number}": rpc(lambda self: None) for number in range(100)}
    memory_connect(registry=served).serve("wide", type("Wide", (), methods)())
    client = memory_connect(registry=amqp_registry).client("wide")
    for name in methods:
        client.call(name)
    for registry, calls in ((amqp_registry, CLIENT_CALLS), (served, SERVER_CALLS)):
        wait_until(lambda: len(counts(registry, calls)) == 100)  # noqa: B023
        assert sum(len(family.samples) for family in registry.collect()) < 4000
