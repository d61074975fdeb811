"""What an annotation lets through, and what it refuses."""

import collections
import datetime
import enum
import ipaddress
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass, field, make_dataclass
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
from typing_extensions import TypedDict

from pyamqprpc import Api, ConfigError, EncodeError, InvalidArguments, RemoteError, rpc
from pyamqprpc._base import exact_json
from pyamqprpc._rpc import contract
from pyamqprpc._rpc.typed.signature import signature_of

from .kit import echo_api


class State(enum.Enum):
    UP = "up"


class Level(enum.IntEnum):
    HIGH = 2


@dataclass
class Port:
    id: UUID
    mtu: int = 1500
    key: bytes = b""
    extra: Any = None


@dataclass
class TrunkPort(Port):
    vlan: int = 0


@dataclass
class Exact:
    """Nothing in it can change on the way, so it takes the short cut."""

    id: UUID
    states: dict[int, set[State]]
    name: str = ""
    load: float = 0.5


@dataclass
class Larger(Exact):
    more: int = 0


class Rule(TypedDict):
    port: int
    since: datetime.date


class Group(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    group_id: UUID = pydantic.Field(alias="groupId")
    size: int = 0


class Tidy(pydantic.BaseModel):
    id: UUID

    @pydantic.model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, values):
        return {key: value for key, value in dict(values).items() if value is not None}


class Colour(str, enum.Enum):
    RED = "red"


class Cached(pydantic.BaseModel):
    size: int = pydantic.Field(0, ge=0)
    note: str = pydantic.Field("", exclude=True)
    _token: str = ""


class Revealed(pydantic.BaseModel):
    token: pydantic.SecretStr

    @pydantic.field_serializer("token")
    def reveal(self, token):
        return token.get_secret_value()


class Range(pydantic.BaseModel):
    low: int
    high: int

    @pydantic.field_validator("high")
    @classmethod
    def check_order(cls, high, info):
        assert high >= info.data["low"]
        return high


class Family(pydantic.BaseModel):
    children: "list[Family]" = []
    _parent: Any = None

    def model_post_init(self, context):
        for child in self.children:
            child._parent = self


@dataclass
class Aliased:
    max_size: Annotated[int, pydantic.Field(alias="maxSize")]

    def __post_init__(self):
        assert self.max_size > 0


@dataclass
class Tree:
    children: "list[Tree]"


ID = uuid4()
GOOD = [
    (Port, Port(ID, 9000, bytes(range(256)))),
    (Group, Group(groupId=ID)),
    (Tidy, Tidy(id=ID)),
    (Rule, {"port": 80, "since": datetime.date(2026, 1, 2)}),
    (State, State.UP),
    (Level, Level.HIGH),
    (UUID, ID),
    (Exact, Exact(ID, {1: {State.UP}}, "NaN")),
    (datetime.datetime, datetime.datetime(2026, 1, 2, 3, 4, 5, 6)),
    (datetime.datetime, datetime.datetime.fromisoformat("2026-01-02T03:04:05+05:30")),
    (datetime.timedelta, datetime.timedelta(days=-1, microseconds=1)),
    (Decimal, Decimal("0.10000000000000000000000000000001")),
    (bytes, b"\xff\xfe\x00"),
    (ipaddress.IPv6Address, ipaddress.IPv6Address("::1")),
    (ipaddress.IPv4Network, ipaddress.IPv4Network("10.0.0.0/8")),
    (set[UUID], {ID, uuid4()}),
    (frozenset[int], frozenset({1, 2})),
    (tuple[int, str], (1, "a")),
    (dict[int, list[Port]], {7: [Port(ID)]}),
    (list[Port | None], [None, Port(ID)]),
    (int | str, "5"),
    (int, 2**200),
    (Literal["a", "b"], "b"),
    (Annotated[int, pydantic.Field(gt=0)], 1),
    (Cached, Cached(size=1)),
    (Revealed, Revealed(token="real")),
    (Range, Range(low=1, high=2)),
    (Aliased, Aliased(9)),
    (Tree, Tree([Tree([]), Tree([Tree([])])])),
    (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1])),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
    (Sequence[Port], [Port(ID)]),
    (Hashable, 1),
    (dict[State, int], {State.UP: 1}),
    (dict[str, Any], {"a": [1.5, None, {"b": True}]}),
]


@pytest.fixture
def serve(memory_bus):
    def serve(api):
        endpoint = api()
        memory_bus.serve("echo", endpoint)
        return endpoint, memory_bus.client("echo")

    return serve


@pytest.mark.parametrize(("annotation", "value"), GOOD, ids=range(len(GOOD)))
def test_a_value_arrives_equal_and_as_its_annotated_type(serve, annotation, value):
    api = echo_api(annotation)
    endpoint, client = serve(api)
    result = client.call(api.echo, value)
    assert (result, type(result)) == (endpoint.seen, type(endpoint.seen)) == (value, type(value))


def test_the_wire_is_plain_json_and_an_unknown_field_is_ignored(serve):
    endpoint, client = serve(echo_api(Port))
    sent = {"id": str(ID), "key": "-_8=", "of_the_next_release": 1}
    assert client.call("echo", value=sent) == {
        "id": str(ID),
        "mtu": 1500,
        "key": "-_8=",
        "extra": None,
    }
    assert endpoint.seen == Port(ID, key=b"\xfb\xff")


def test_a_model_keeps_its_own_config(serve):
    _, client = serve(echo_api(Group))
    assert client.call("echo", value={"groupId": str(ID)}) == {"groupId": str(ID), "size": 0}
    with pytest.raises(InvalidArguments, match=r"value\.more: Extra inputs"):
        client.call("echo", value={"groupId": str(ID), "more": 1})


@pytest.mark.parametrize("annotation", [datetime.datetime, datetime.datetime | int], ids=str)
def test_a_time_in_the_hour_that_a_change_of_clocks_repeats_arrives(serve, annotation):
    api = echo_api(annotation)
    _, client = serve(api)
    time = datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    assert client.call(api.echo, time).isoformat() == "2026-10-25T02:30:00+01:00"


def test_under_any_a_tuple_arrives_as_a_list(serve):
    api = echo_api(Port)
    _, client = serve(api)
    assert client.call(api.echo, Port(ID, extra={"a": (1, 2)})).extra == {"a": [1, 2]}


@pytest.mark.parametrize(
    ("annotation", "plain", "path"),
    [
        *((int, wrong, "value: ") for wrong in ("5", 5.5, True, None)),
        (str, 5, "value: "),
        (bool, 1, "value: "),
        (UUID, "p1", "value: "),
        (State, "down", "value: "),
        (list[Port], [{"id": str(ID)}, {"id": str(ID), "mtu": "9000"}], r"value\[1\]\.mtu: "),
        (Port, {}, r"value\.id: "),
        (Group, {"groupId": str(ID), "size": "5"}, r"value\.size: "),
    ],
)
def test_the_server_refuses_an_argument_that_does_not_fit(serve, annotation, plain, path):
    endpoint, client = serve(echo_api(annotation))
    with pytest.raises(InvalidArguments, match=path):
        client.call("echo", value=plain)
    assert not hasattr(endpoint, "seen")


@pydantic.dataclasses.dataclass(config={"ser_json_inf_nan": "null"})
class Reading:
    value: float | None


@dataclass
class Rounded:
    load: Annotated[float, pydantic.PlainSerializer(round)] = field(compare=False)


def with_token(model):
    model._token = "real"
    return model


def tree_of_depth(depth):
    return Tree([tree_of_depth(depth - 1)] if depth else [])


UNSENDABLE = [
    (int, True, ""),
    (int, "5", ""),
    (Port, Port(ID, mtu=True), r"\.mtu"),
    (Port, Port("p1"), r"\.id"),
    (Port, TrunkPort(ID, vlan=5), ""),
    (Port, Port(ID, extra={"at": datetime.date.min}), r"\.extra\.at"),
    (Port, Port(ID, extra={1: 2}), r"\.extra"),
    (list[Any], [{1}], r"\[0\]"),
    (UUID | str, str(ID), ""),
    (float, math.nan, ""),
    (Exact, Exact(ID, {True: set()}), r"\.states"),
    (Exact, Larger(ID, {}), ""),
    (Exact, Exact(ID, {}, load=math.nan), r"\W+load"),
    (Rule, {"port": 80, "since": datetime.date.min, "more": 1}, ""),
    (list[float], [math.inf], r"\[0\]"),
    (Annotated[float, pydantic.Field(allow_inf_nan=True)], math.inf, ""),
    (Reading, Reading(math.inf), r"\W+value"),
    (list[int], (1, 2), ""),
    (list[int] | tuple[int, ...], (1, 2), " is of type tuple, and would arrive as list"),
    (dict[str, Decimal], {"\ud800": Decimal(1)}, ""),
    (str | Colour, Colour.RED, " is of type Colour, and would arrive as str"),
    (float, 2**53 + 1, ""),
    (datetime.date, datetime.datetime(2026, 1, 2), ""),
    (datetime.datetime, datetime.datetime(1971, 6, 1, tzinfo=ZoneInfo("Africa/Monrovia")), ""),
    (datetime.datetime, datetime.datetime(2026, 10, 25, 2, 30, fold=1), ""),
    (datetime.time, datetime.time(12, tzinfo=ZoneInfo("Europe/Paris")), ""),
    (Rounded, Rounded(1.5), r"\.load"),
    (Cached, Cached(note="mine"), r"\.note"),
    (Cached, with_token(Cached()), r"\._token"),
    (Cached, Cached.model_construct(size=True), r"\.size"),
    (Cached, Cached.model_construct(size=-1), r"\.size"),
    (Tree, tree_of_depth(150), ""),
]


@pytest.mark.parametrize(("annotation", "value", "path"), UNSENDABLE, ids=range(len(UNSENDABLE)))
def test_an_argument_that_would_arrive_changed_is_refused(serve, annotation, value, path):
    api = echo_api(annotation)
    endpoint, client = serve(api)
    with pytest.raises((InvalidArguments, EncodeError), match=f"value{path}"):
        client.call(api.echo, value)
    assert not hasattr(endpoint, "seen")


@pytest.mark.parametrize(("annotation", "value", "path"), UNSENDABLE, ids=range(len(UNSENDABLE)))
def test_a_result_that_would_arrive_changed_is_a_remote_error(memory_bus, annotation, value, path):
    class Source(Api):
        @rpc
        def get(self) -> annotation:
            return value

    memory_bus.serve("source", Source())
    with pytest.raises(RemoteError, match=f"the result{path}"):
        memory_bus.client("source").call(Source.get)


def test_a_result_from_an_untyped_server_is_checked_by_the_caller(memory_bus):
    class Untyped:
        @rpc
        def echo(self, value):
            return str(value)

    memory_bus.serve("echo", Untyped())
    client = memory_bus.client("echo")
    api = echo_api(int)
    with pytest.raises(RemoteError, match="the result: Input should be a valid integer, not str"):
        client.call(api.echo, 5)
    assert isinstance(client.submit(api.echo, 5).exception(30), RemoteError)


@pytest.mark.parametrize(
    ("annotation", "value", "arrival"),
    [
        (float, 5, 5.0),
        (int, Level.HIGH, 2),
        (str, Colour.RED, "red"),
        (dict[str, int], collections.defaultdict(int, a=1), {"a": 1}),
        (Sequence[int], (1, 2), [1, 2]),
    ],
)
def test_what_a_type_checker_takes_for_the_annotated_class_arrives_as_that(
    serve, annotation, value, arrival
):
    api = echo_api(annotation)
    _, client = serve(api)
    assert repr(client.call(api.echo, value)) == repr(arrival)


def test_the_deepest_value_and_one_with_private_back_references_arrive(memory_bus):
    for topic, value in [("tree", tree_of_depth(95)), ("family", Family(children=[{}, {}]))]:
        api = echo_api(type(value))
        memory_bus.serve(topic, api())
        assert repr(memory_bus.client(topic).call(api.echo, value)) == repr(value)


def test_a_field_of_a_generic_base_is_read_as_it_was_checked(serve):
    T = TypeVar("T")

    @dataclass
    class Box(Generic[T]):
        content: T

    class IdBox(Box[UUID]):
        pass

    api = echo_api(IdBox)
    _, client = serve(api)
    assert client.call(api.echo, IdBox(str(ID))).content == str(ID)


def test_a_cycle_is_refused(serve):
    api = echo_api(Tree)
    _, client = serve(api)
    tree = Tree([])
    tree.children += [tree, tree]
    with pytest.raises(InvalidArguments, match="value"):
        client.call(api.echo, tree)


class Mode(enum.Enum):
    OFF = None
    ON = "on"


class Flavor(enum.Enum):
    SMALL = (1, 512)


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr | None = None


class OneWay(pydantic.BaseModel):
    size: int = pydantic.Field(0, validation_alias="Size")


def dataclass_of(annotation):
    return make_dataclass("Holder", [("held", annotation)])


@pytest.mark.parametrize(
    ("annotation", "reason"),
    [
        (pydantic.SecretBytes, "it is a Secret"),
        (pydantic.Secret[int], "it is a Secret"),
        (dict[str, list[Login]], "Login.password is a Secret"),
        (dataclass_of(pydantic.SecretStr), "Holder.held is a Secret"),
        (dataclass_of(Mode | None), "Holder.held may be <Mode.OFF"),
        (dataclass_of(Flavor), "Holder.held may be <Flavor.SMALL"),
        (dataclass_of(Iterable[int]), "Holder.held is an iterator"),
        (dataclass_of(type[int]), "Holder.held has the type"),
        (dataclass_of(InitVar[int]), "Holder.held is a required InitVar"),
        (dataclass_of(Annotated[int, pydantic.Field(exclude=True)]), "Holder.held is required"),
        (
            dataclass_of(Annotated[int, pydantic.Field(serialization_alias="Held")]),
            "Holder.held is sent as 'Held'",
        ),
        (OneWay, "OneWay.size is sent as 'size'"),
    ],
    ids=itertools.count(),
)
def test_an_annotation_that_cannot_survive_is_refused_with_its_field(
    memory_bus, annotation, reason
):
    api = echo_api(annotation)
    with pytest.raises(ConfigError, match=reason):
        memory_bus.serve("echo", api())
    with pytest.raises(ConfigError, match=reason):
        memory_bus.client("echo").call(api.echo, None)
    with pytest.raises(ConfigError, match=reason):
        memory_bus.publisher("things", model=annotation, fetch=list)


class Opaque:
    pass


@dataclass
class Dangling:
    other: "Undefined"  # noqa: F821


@pytest.mark.parametrize(
    "annotation", ["Undefined", 5, Opaque, Dangling, Iterator[Opaque]], ids=str
)
def test_an_annotation_that_cannot_be_used_is_named_at_serve_and_at_the_call(
    memory_bus, annotation
):
    api = echo_api(annotation)
    with pytest.raises(ConfigError, match=r"Echo\.echo"):
        memory_bus.serve("echo", api())
    with pytest.raises(ConfigError, match=r"Echo\.echo"):
        memory_bus.client("echo").call(api.echo, 1)


@pytest.mark.parametrize("text", ["NaN", "-Infinity", "1e999"])
def test_a_number_that_only_oslo_sends_is_refused_and_not_taken_for_none(text):
    signature = signature_of(contract.mark_of(echo_api(list[float | None]).echo))
    with pytest.raises(InvalidArguments, match="value.* which JSON cannot hold"):
        signature.load_arguments({"value": exact_json.loads(f"[1.5, {text}]")})
