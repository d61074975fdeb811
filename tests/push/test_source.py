"""How users' functions are called: their ids, threads, contexts, and the size of their answers."""

import contextlib
import contextvars
import itertools
import threading
import uuid

import pytest

from pyamqprpc import ConfigError, Error, Resource, current_request, rpc
from pyamqprpc._push.codec import Codec
from pyamqprpc._push.publishing.endpoint import SourceEndpoint
from pyamqprpc._push.source import SourceFunctions

tenant = contextvars.ContextVar("tenant", default="nobody")
KEY = uuid.UUID(int=0xABC)


@pytest.mark.parametrize(
    ("key", "impossible"),
    [(7, ["seven", "07", " 7", "7.0", "٧"]), (KEY, ["7", KEY.hex, str(KEY).upper()])],
    ids=["int", "UUID"],
)
def test_fetch_gets_its_ids_as_the_id_type_and_others_do_not_exist(memory_bus, key, impossible):
    asked = []

    def fetch(ids):
        asked.extend(ids)
        return [Resource(id, 1, None) for id in ids]

    memory_bus.publisher("ports", fetch=fetch, id_type=type(key))
    watch = memory_bus.watch("ports")
    watch.subscribe(key, *impossible)
    assert watch.wait_synced()
    assert list(watch.snapshot()) == [str(key)]
    assert set(asked) == {key}


@pytest.mark.parametrize(
    "option", [{"id_type": "int"}, {"workers": 0}, {"model": threading.Lock()}]
)
def test_a_publisher_with_a_bad_option_is_refused(memory_bus, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        memory_bus.publisher("ports", **option)


def test_as_many_fetches_run_at_once_as_there_are_workers(memory_connect, amqp_registry):
    together = threading.Barrier(12)
    bus = memory_connect(registry=amqp_registry)
    bus.publisher("ports", fetch=lambda ids: (together.wait(30), [])[1], workers=12)
    client = bus.client("pyamqprpc.ports.fetch")
    futures = [client.submit("fetch", ids=["a"]) for _ in range(12)]
    assert [future.result()["answered"] for future in futures] == [1] * 12


@pytest.mark.parametrize("served", [False, True], ids=["own functions", "publisher's"])
def test_each_function_starts_in_a_fresh_copy_of_the_context_that_registered_it(memory_bus, served):
    seen = {"fetch": [], "list_ids": [], "on_change": []}

    def note(name):
        seen[name].append(tenant.get())
        tenant.set("left over")

    def fetch(ids):
        note("fetch")
        yield from (Resource(id, 1, None) for id in ids)

    functions = {"fetch": fetch, "list_ids": lambda: (note("list_ids"), ["a", "b"])[1]}

    def register():
        tenant.set("source")
        if served:
            memory_bus.publisher("ports", workers=1, **functions)
            tenant.set("agent")
        own = {} if served else functions
        return memory_bus.watch(
            "ports", everything=True, on_change=lambda _: note("on_change"), **own
        )

    watch = contextvars.copy_context().run(register)
    assert watch.wait_handled()
    watch.resync()
    assert watch.wait_handled()
    assert set(seen["fetch"]) == set(seen["list_ids"]) == {"source"}
    assert seen["on_change"] == ["agent" if served else "source"] * 2


def test_a_watch_made_inside_a_method_is_no_part_of_that_request(memory_bus):
    errors = []
    watches = []

    def on_change(change):
        try:
            current_request()
        except Error as error:
            errors.append(error)

    class Starter:
        @rpc
        def start(self):
            watches.append(memory_bus.watch("ports", on_change=on_change))

    contexts = []
    memory_bus.publisher(
        "ports",
        fetch=lambda ids: contexts.append(current_request().context) or [Resource("a", 1, None)],
    )
    memory_bus.serve("starter", Starter())
    memory_bus.client("starter", context={"user": "ann"}).call("start")
    watches[0].subscribe("a")
    assert watches[0].wait_handled()
    assert len(errors) == 1
    assert "user" not in contexts[0]


def test_middleware_on_both_sides_wraps_a_watchs_fetches(memory_connect):
    seen = []

    @contextlib.contextmanager
    def add_tenant(request):
        request.context["tenant"] = tenant.get()
        yield

    @contextlib.contextmanager
    def check_tenant(request):
        seen.append((request.method, request.context["tenant"]))
        yield

    server = memory_connect(server_middleware=[check_tenant])
    server.publisher("ports", fetch=lambda ids: [], list_ids=lambda: ["a"])
    agent = memory_connect(client_middleware=[add_tenant])
    context = contextvars.copy_context()
    context.run(tenant.set, "ann")
    assert context.run(agent.watch, "ports", everything=True).wait_synced()
    assert set(seen) == {("list_ids", "ann"), ("fetch", "ann")}


def test_each_publisher_reads_a_listing_once_however_many_pages_it_has(memory_connect, timings):
    timings.second_fetch_after = 1000
    ids = [f"{n:040}" for n in range(300)]
    reads = []
    for name in ("first", "second"):
        memory_connect(max_message_bytes=1024).publisher(
            "ports",
            fetch=lambda ids: [Resource(id, 1, None) for id in ids],
            list_ids=lambda name=name: reads.append(name) or ids,
        )
    watch = memory_connect().watch("ports", everything=True)
    assert watch.wait_synced()
    assert sorted(watch.snapshot()) == ids
    assert sorted(reads) == ["first", "second"]


def test_a_new_listing_never_uses_a_read_that_began_before_it():
    ids = [f"{n:0200}" for n in range(10)]
    endpoint = SourceEndpoint(SourceFunctions(Codec("ports"), None, lambda: ids), 1024)
    earlier = endpoint.list_ids()
    assert earlier["more"]
    ids.append("new")
    for cursor in (None, "one from another publisher"):
        assert endpoint.list_ids(after=ids[-2], cursor=cursor)["ids"] == ["new"]
    assert not endpoint.list_ids(after=ids[-2], cursor=earlier["cursor"])["more"]
    assert not endpoint._listings._kept


def test_a_large_cache_fills_over_a_slow_link_in_small_answers(scene, timings):
    timings.second_fetch_after = 1000
    for n in range(60):
        scene.source.put(n, "x" * 20_000)
    assert scene.publisher.flush()
    watch = scene.agent.watch("groups")
    scene.link.throttle(800_000)
    sizes = []
    scene.source.before_fetch = lambda ids: sizes.append(len(watch.snapshot()))
    watch.subscribe(*range(60))
    assert watch.wait_synced()
    assert 0 < sizes[1] < 60
    assert len(watch.snapshot()) == 60
    assert len(scene.source.asked) >= 5
    assert sum(map(len, scene.source.asked)) < 3 * 60
    assert scene.metric("resync_failures_total") == 0


def test_many_listings_at_once_are_each_read_once():
    reads = []

    def list_ids(host):
        reads.append(host)
        return [f"{n:0200}" for n in range(10)]

    endpoint = SourceEndpoint(SourceFunctions(Codec("ports"), None, list_ids), 1024)
    pages = {host: endpoint.list_ids(label={"host": host}) for host in map(str, range(100))}
    for host, page in pages.items():
        endpoint.list_ids(after=page["ids"][-1], label={"host": host}, cursor=page["cursor"])
    assert reads == list(pages)


@pytest.mark.parametrize("limit", [1024, 2**20])
def test_a_large_resource_that_changes_at_each_read_still_arrives(memory_connect, limit):
    revisions = itertools.count(1)
    data = '"é' * (limit // 2)

    def fetch(ids):
        return [Resource("a", next(revisions), data)]

    for _ in range(3):
        memory_connect().publisher("groups", fetch=fetch)
    watch = memory_connect(max_message_bytes=limit).watch("groups")
    watch.subscribe("a")
    assert watch.get("a", timeout=30).data == data


def test_a_resync_sends_only_what_differs_even_under_an_equal_revision(memory_connect, timings):
    timings.second_fetch_after = 1000
    answers = []
    contexts = []

    @contextlib.contextmanager
    def note_answer(request):
        yield
        answers.append(request.method)

    rows = {id: Resource(id, 1, "x" * 100_000, {"host": "h1"}) for id in "abcdefgh"}

    def fetch(ids):
        contexts.append(current_request().context)
        return map(rows.get, ids)

    memory_connect().publisher("groups", fetch=fetch)
    watch = memory_connect(client_middleware=[note_answer]).watch("groups")
    watch.subscribe(*rows)
    assert watch.wait_synced()
    rows["a"] = Resource("a", 1, "restored", {"host": "h1"})
    rows["b"] = Resource("b", 1, rows["b"].data, {"host": "h2"})
    answers.clear()
    watch.resync()
    assert watch.wait_synced()
    assert watch.snapshot() == rows
    assert answers == ["fetch"]
    assert not any(contexts)


def test_a_tuple_is_the_id_of_a_composite_key(memory_bus):
    row = Resource(("a/b", 7, "50%", ""), 1, None)
    assert row.id == "a%2Fb/7/50%25/"
    watch = memory_bus.watch("ports", fetch=lambda ids: [row])
    watch.subscribe(("a/b", "7", "50%", ""))
    assert watch.get(("a/b", 7, "50%", "")) == row
