"""A resource from a watch decodes its data late, and still behaves as a plain dataclass."""

import copy
import dataclasses
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pydantic
import pytest

from pyamqprpc import Resource
from pyamqprpc.testing import FakeSource

from .kit import wait_for_rest


@dataclasses.dataclass(frozen=True)
class Rule:
    port: int


@dataclasses.dataclass(frozen=True)
class Noted(Resource):
    note: str = ""


def matched(resource):
    match resource:
        case Resource(id, revision, Rule(port), labels):
            return id, revision, port, labels
    raise AssertionError("the pattern does not match")


@pytest.mark.parametrize(
    "use",
    [
        lambda resource: resource,
        lambda resource: dataclasses.replace(resource, revision=7),
        lambda resource: pickle.loads(pickle.dumps(resource)),
        lambda resource: pydantic.TypeAdapter(Resource[Rule]).dump_json(resource),
        dataclasses.asdict,
        copy.copy,
        copy.deepcopy,
        msgspec.json.encode,
        matched,
        repr,
        hash,
        vars,
    ],
)
def test_a_resource_that_is_not_yet_decoded_acts_as_one_that_was_made(memory_bus, use):
    made = FakeSource(memory_bus, "rules", model=Rule).put("r", Rule(80), host="h1")
    watch = memory_bus.watch("rules", model=Rule, everything=True)
    assert use(watch.get("r")) == use(made)


def test_a_pickle_from_release_0_2_0_opens():
    stored = b"\x80\x02cpyamqprpc\nResource\n)\x81}(Vid\nVr\nVrevision\nK\x01Vdata\nKPVlabels\n}ub."
    assert pickle.loads(stored) == Resource("r", 1, 80)


def test_a_copy_of_a_subclass_keeps_its_own_fields():
    noted = Noted("r", 1, 80, {}, "mine")
    assert copy.copy(noted) == pickle.loads(pickle.dumps(noted)) == noted


def test_threads_that_first_read_the_data_together_get_one_object(memory_bus):
    together = None

    class Slow(pydantic.BaseModel):
        @pydantic.model_validator(mode="after")
        def meet(self):
            if together:
                together.wait(30)
            return self

    FakeSource(memory_bus, "rules").put("r", {})
    with memory_bus.watch("rules", model=Slow, everything=True) as watch:
        resource = watch.get("r")
    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: resource.data, range(2))
    assert first is second is resource.data


@pytest.mark.parametrize("key", [("ber", 7), ("a/b", "%2F", "%25/", "%41"), ("", "ü +")])
def test_a_change_and_a_resource_give_the_parts_of_a_composite_id(memory_bus, key):
    source = FakeSource(memory_bus, "devices")
    source.put(key, "on")
    changes = []
    watch = memory_bus.watch("devices", everything=True, on_change=changes.append)
    wait_for_rest(memory_bus)
    parts = tuple(map(str, key))
    assert watch.get(parts).id_parts == parts
    source.delete(key)
    wait_for_rest(memory_bus)
    assert [change.id_parts for change in changes] == [parts, parts]
