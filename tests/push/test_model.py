"""Publishers and watches whose data is an instance of a model."""

import threading
import uuid
from dataclasses import dataclass
from datetime import datetime

import pydantic
import pytest

from pyamqprpc import Change, EncodeError, Resource
from tests.kit import metric, wait_until

from .kit import Source, settle


@dataclass
class Port:
    id: uuid.UUID
    created: datetime


PORT = Port(uuid.UUID(int=1), datetime(2026, 1, 2))
PLAIN = {"id": str(PORT.id), "created": "2026-01-02T00:00:00"}


@pytest.fixture
def source(short_waits):
    return Source()


@pytest.mark.parametrize("served", [False, True], ids=["own fetch", "publisher's fetch"])
def test_data_arrives_as_the_model_and_travels_as_plain_json(memory_bus, source, served):
    first = source.put("a", PORT, host="h1")
    changes = []
    publisher = memory_bus.publisher("ports", model=Port, **source.functions)
    own = {} if served else source.functions
    watch = memory_bus.watch("ports", model=Port, on_change=changes.append, **own)
    plain = memory_bus.watch("ports", everything=True)
    watch.subscribe(host="h1")
    assert watch.get("a") == first
    assert plain.get("a").data == PLAIN
    settle(watch)
    settle(plain)
    asked = len(source.asked)
    second = source.put("a", Port(PORT.id, datetime.max), host="h1")
    publisher.update(second)
    wait_until(lambda: changes == [Change("a", None, first), Change("a", first, second)])
    assert watch.snapshot(host="h1") == {"a": second}
    assert len(source.asked) == asked


def test_publishing_data_that_does_not_fit_the_model_is_refused_with_its_path(memory_bus):
    publisher = memory_bus.publisher("ports", model=Port)
    with pytest.raises(EncodeError, match="the data of 'a'.created"):
        publisher.update(Resource("a", 1, Port(PORT.id, "yesterday")))


def test_data_that_does_not_fit_is_a_failed_fetch_and_never_enters_the_cache(
    memory_connect, amqp_registry, source
):
    publisher = memory_connect().publisher("ports", **source.functions)
    source.put("a", PLAIN)
    watch = memory_connect(registry=amqp_registry).watch("ports", model=Port)
    watch.subscribe("a", "b", "c")
    settle(watch)
    for id, data in {"a": {"id": 5}, "b": {"id": 5}, "c": PLAIN}.items():
        publisher.update(source.put(id, data))
    wait_until(lambda: metric(amqp_registry, "resync_failures_total"))
    assert not watch.synced
    wait_until(lambda: {id: r.data for id, r in watch.snapshot().items()} == {"a": PORT, "c": PORT})
    source.put("d", None)
    watch.subscribe("d")
    wait_until(lambda: "d" in watch._cache.schedule.misfits)
    for id in "abd":
        publisher.update(source.put(id, PLAIN))
    assert watch.wait_synced()
    assert len(watch.snapshot()) == 4


def test_a_slow_validator_holds_up_no_call_and_ends_synced(memory_bus, source):
    threads = set()
    go_on = threading.Event()

    class Checked(pydantic.BaseModel):
        slow: bool

        @pydantic.field_validator("slow")
        def check(cls, slow):
            threads.add(threading.current_thread().name)
            assert not slow or go_on.wait(30)
            return slow

    source.put("a", {"slow": False})
    publisher = memory_bus.publisher("ports", **source.functions)
    watch = memory_bus.watch("ports", model=Checked)
    watch.subscribe("a")
    settle(watch)
    for _ in range(100):
        last = source.put("a", {"slow": True})
        publisher.update(last)
    assert memory_bus.client("pyamqprpc.ports.fetch").call("fetch", ids=["a"])["answered"]
    wait_until(lambda: not watch.synced)
    go_on.set()
    assert watch.wait_synced()
    wait_until(lambda: watch.get("a").revision == last.revision)
    assert "pyamqprpc-io" not in threads


def test_resources_and_changes_can_be_parametrised_at_run_time():
    assert Change[Port]("a", None, Resource[Port]("a", 1, PORT)).new.data == PORT


@pytest.mark.parametrize("model_of", ["watch", "publisher", "watch with its own fetch"])
def test_many_misfits_are_named_and_hold_up_no_other(memory_bus, timings, caplog, model_of):
    timings.max_fetch_backoff = 1000
    source = Source()
    good = PLAIN if model_of == "watch" else PORT
    for number in range(1200):
        source.put(number, good if number % 3 else {"id": 5}, host="h1")
    model = Port if model_of == "publisher" else None
    publisher = memory_bus.publisher("ports", model=model, **source.functions)
    own = source.functions if "own" in model_of else {}
    watch = memory_bus.watch("ports", model=Port, **own)
    watch.subscribe(host="h1")
    wait_until(lambda: len(watch.snapshot()) == 800)
    wait_until(lambda: "'1197'" in caplog.text)
    assert not watch.synced
    for id in range(0, 1200, 3):
        del source.rows[str(id)]
        publisher.delete(id)
    assert watch.wait_synced()


@pytest.mark.parametrize("odd", [float("nan"), {1: 2}, {"a": {1}}, object()])
def test_data_that_json_would_change_is_a_misfit_among_plain_data(memory_bus, source, odd):
    plain = source.put("plain", ["é", '"', "\n"])
    source.put("odd", odd)
    memory_bus.publisher("rows", **source.functions)
    watch = memory_bus.watch("rows", everything=True)
    wait_until(watch.snapshot)
    assert watch.snapshot() == {"plain": plain}
    assert not watch.synced


def test_data_is_decoded_for_each_reader(memory_bus, source):
    row = source.put("a", PORT, host="h1")
    watch = memory_bus.watch("ports", model=Port, everything=True, **source.functions)
    changed = watch.get("a")
    changed.data.id = None
    assert changed.data.id is None
    assert watch.get("a") == row
