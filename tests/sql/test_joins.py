"""The forms of a source: joins, conditions, models, composite keys and ORM subclasses."""

import contextlib
import dataclasses
import datetime
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import pydantic
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from pyamqprpc import ConfigError, sql
from tests.kit import wait_until

from .kit import add, asks_for_resync, data_of, on, on_postgresql, relayed, relayed_data

T = TypeVar("T")


class Base(orm.DeclarativeBase):
    pass


class Network(Base):
    __tablename__ = "networks"
    id = orm.mapped_column(sa.String(400), primary_key=True)
    mtu = orm.mapped_column(sa.Integer)
    uplink_id = orm.mapped_column(sa.String(400))


class Nic(Base):
    __tablename__ = "nics"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    mac = orm.mapped_column(sa.Text)
    up = orm.mapped_column(sa.Boolean, default=True)
    seen = orm.mapped_column(sa.DateTime)
    network_id = orm.mapped_column(sa.String(400))
    network = orm.relationship(Network, primaryjoin=orm.foreign(network_id) == Network.id)


class Binding(Base):
    __tablename__ = "bindings"
    nic_id = orm.mapped_column(sa.Integer, primary_key=True, autoincrement=False)
    host = orm.mapped_column(sa.Text)


class Member(Base):
    __tablename__ = "members"
    nic_id = orm.mapped_column(sa.Integer, primary_key=True)
    team = orm.mapped_column(sa.String(20), primary_key=True)


class Job(Base):
    __tablename__ = "jobs"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    kind = orm.mapped_column(sa.Text)
    nic_id = orm.mapped_column(sa.Integer)
    __mapper_args__ = {"polymorphic_on": kind, "polymorphic_identity": "job"}  # noqa: RUF012


class Deploy(Job):
    __mapper_args__ = {"polymorphic_identity": "deploy"}  # noqa: RUF012


class Rollback(Deploy):
    __mapper_args__ = {"polymorphic_identity": "rollback"}  # noqa: RUF012


class Backup(Job):
    __tablename__ = "backups"
    id = orm.mapped_column(sa.ForeignKey(Job.id), primary_key=True)
    size = orm.mapped_column(sa.Integer)
    __mapper_args__ = {"polymorphic_identity": "backup"}  # noqa: RUF012


TO_NETWORK = Nic.network_id == Network.id
nics = sql.Source(
    "nics",
    Nic.id,
    joins=[Binding.nic_id == Nic.id, Member.nic_id == Nic.id, TO_NETWORK],
    columns=[Nic.mac, Network.mtu, Member.team.label("teams")],
    labels=[Binding.host, Member.team],
    where=Nic.up,
)


def store_of(db, source):
    return db.install(source).store(source)


def test_a_resource_has_its_parents_value_and_a_sorted_list_of_its_childrens(db):
    store = store_of(db, nics)
    db.commit(add(Nic, id=1, mac="m", network_id="n"))
    assert relayed_data(store) == {"1": {"mac": "m", "mtu": None, "teams": []}}
    db.commit(add(Member, nic_id=1, team="b"), add(Member, nic_id=1, team="a"))
    db.commit(add(Network, id="n", mtu=1500), add(Binding, nic_id=1, host="h1"))
    [resource] = relayed(store).values()
    assert resource.data == {"mac": "m", "mtu": 1500, "teams": ["a", "b"]}
    assert resource.labels == {"host": ("h1",), "team": ("a", "b")}
    assert store.list_ids(host="h1") == store.list_ids(team="b") == ["1"]
    db.commit(sa.delete(Network))
    assert relayed_data(store)["1"]["mtu"] is None


@on_postgresql
def test_a_child_that_commits_beside_a_change_of_its_parent_gets_the_new_value(db):
    store = store_of(db, nics)
    db.commit(add(Network, id="n", mtu=1500))
    parent = db.begin("UPDATE networks SET mtu = 9000")
    db.commit(add(Nic, id=1, network_id="n"))
    early = relayed(store)["1"]
    parent.commit()
    late = relayed(store)["1"]
    assert (early.data["mtu"], late.data["mtu"]) == (1500, 9000)
    assert early.revision < late.revision


def test_a_row_that_fails_where_is_not_listed_or_loaded_and_keeps_its_revision(db):
    def load(connection, ids):
        loaded.extend(ids)
        return dict.fromkeys(ids, "data")

    loaded = []
    source = sql.Source("nics", Nic.id, joins=[TO_NETWORK], where=Network.mtu > 0, load=load)
    store = store_of(db, source)
    db.commit(add(Network, id="n", mtu=1), add(Nic, id=1, network_id="n"))
    before = relayed(store)["1"]
    loaded.clear()
    db.commit("UPDATE networks SET mtu = 0")
    assert (relayed(store), store.list_ids(), store.fetch(["1"])) == ({"1": None}, [], [])
    assert loaded == []
    db.commit("UPDATE networks SET mtu = 1")
    assert store.fetch(["1"])[0].revision > before.revision


def test_a_row_that_fails_the_condition_of_its_join_is_not_joined(db):
    joins = [(Member.team == Network.id) & (Network.mtu > 0), Member.nic_id == Nic.id]
    teams = Network.id.label("teams")
    store = store_of(db, sql.Source("nics", Nic.id, joins=joins, columns=[teams], labels=[teams]))
    db.commit(add(Nic, id=1), add(Network, id="a", mtu=1), add(Network, id="b", mtu=0))
    db.commit(add(Member, nic_id=1, team="a"), add(Member, nic_id=1, team="b"))
    assert relayed_data(store) == {"1": {"teams": ["a"]}}
    db.commit("UPDATE networks SET mtu = 0")
    assert relayed_data(store) == {"1": {"teams": []}}
    db.commit("UPDATE networks SET mtu = 1 WHERE id = 'b'")
    assert relayed_data(store) == {"1": {"teams": ["b"]}}
    assert (store.list_ids(teams="a"), store.list_ids(teams="b")) == ([], ["1"])


def test_a_join_may_hold_a_boolean_column_and_another_condition_is_another_definition(db):
    def source(condition):
        joins = [sa.and_(condition, TO_NETWORK)]
        return sql.Source("networks", Network.id, joins=joins, columns=[Nic.id])

    store = store_of(db, source(Nic.up))
    db.commit(add(Network, id="n"), add(Nic, id=1, network_id="n"))
    db.commit(add(Nic, id=2, network_id="n", up=False))
    assert relayed_data(store) == {"n": {"id": [1]}}
    conditions = [Nic.up, ~Nic.up, Nic.mac == "a", Nic.mac == "b", Nic.mac == Nic.network_id]
    assert len({source(each).definition.digest for each in conditions}) == len(conditions)


def test_a_table_is_joined_to_itself_through_an_alias(db):
    uplink = orm.aliased(Network)
    source = sql.Source(
        "networks", Network.id, joins=[Network.uplink_id == uplink.id], columns=[uplink.mtu]
    )
    store = store_of(db, source)
    db.commit(add(Network, id="core", mtu=1), add(Network, id="edge", uplink_id="core"))
    relayed(store)
    db.commit("UPDATE networks SET mtu = 2 WHERE id = 'core'")
    assert relayed_data(store) == {"edge": {"mtu": 2}}


def test_a_joined_key_that_is_too_long_to_note_causes_a_resync(db):
    store = store_of(db, nics)
    db.commit(add(Network, id="n" * 400))
    assert asks_for_resync(store)


def test_a_composite_key_has_one_spelling_and_reaches_load_and_watches_as_a_tuple(db, fleet):
    source = sql.Source(
        "members", (Member.team, Member.nic_id), load=lambda _, ids: {id: repr(id) for id in ids}
    )
    store = store_of(db, source)
    db.commit(add(Member, team="a/%", nic_id=7))
    assert relayed_data(store) == {"a%2F%25/7": "('a/%', 7)"}
    assert store.fetch(["a/%/7", "a%2f%25/7", "a%2F%/7", "a%2F%25/07", "a%2F%25"]) == []
    fleet.relay(source)
    assert fleet.watch("members", ("a/%", 7)).get(("a/%", 7)).data == "('a/%', 7)"


def test_a_batch_of_composite_keys_with_nothing_in_common_is_read(db):
    store = store_of(db, sql.Source("members", (Member.nic_id, Member.team), columns=[]))
    db.commit(sa.insert(Member).values([{"nic_id": n, "team": str(n)} for n in range(1000)]))
    assert len(relayed(store)) == 1000


@dataclasses.dataclass
class NicInfo:
    mac: str
    seen: datetime.datetime | None


class NicModel(pydantic.BaseModel):
    mac: str
    seen: datetime.datetime | None


class HasMac(msgspec.Struct):
    address: str = msgspec.field(name="mac")


class NicStruct(HasMac):
    seen: datetime.datetime | None


@pytest.mark.parametrize("model", [NicInfo, NicModel, NicStruct])
def test_a_field_that_the_model_requires_and_columns_lacks_is_refused(model):
    with pytest.raises(ConfigError, match="^nics: the model requires 'mac', which columns lacks"):
        sql.Source("nics", Nic.id, model=model, columns=[Nic.seen, Nic.network_id])
    sql.Source("nics", Nic.id, model=model, columns=[Nic.seen, Nic.network_id.label("mac")])


class CamelStruct(msgspec.Struct, rename="camel"):
    network_id: str = "default"


class CamelModel(pydantic.BaseModel):
    network_id: str = pydantic.Field("default", alias="networkId")


@pydantic.dataclasses.dataclass
class CamelDataclass:
    network_id: str = pydantic.Field("default", alias="networkId")


@on("sqlite")
@pytest.mark.parametrize("model", [CamelStruct, CamelModel, CamelDataclass])
def test_a_renamed_field_gets_its_value_or_is_refused_and_never_takes_its_default(db, model):
    def load(connection, ids):
        return {id: {"network_id": "blue"} for id in ids}

    with pytest.raises(ConfigError, match=r"'network_id' under the .*\.label\('networkId'\)"):
        sql.Source("nics", Nic.id, model=model, columns=[Nic.network_id])
    columns = [Nic.network_id.label("networkId")]
    store = store_of(db, sql.Source("nics", Nic.id, model=model, columns=columns))
    db.commit(add(Nic, id=1, network_id="blue"))
    assert relayed_data(store) == {"1": {"networkId": "blue"}}
    with pytest.raises(ConfigError, match="load gives 'network_id', .* the name 'networkId'"):
        store_of(db, sql.Source("nics", Nic.id, model=model, load=load)).fetch(["1"])


@pytest.mark.parametrize("model", [NicInfo, NicModel, NicStruct])
def test_a_column_that_feeds_no_field_is_refused(model):
    with pytest.raises(ConfigError, match="the column 'up' feeds no field of the model"):
        sql.Source("nics", Nic.id, model=model, columns=[Nic.mac, Nic.seen, Nic.up])


@pytest.mark.parametrize("annotation", [str, str | int | None, list[str], str | list[str], Any])
@pytest.mark.parametrize("make", [dataclasses.make_dataclass, msgspec.defstruct])
def test_a_field_behind_a_to_many_join_must_take_a_list(make, annotation):
    join = (Member.nic_id == Nic.id) & (Member.team == "a")
    model = make("Info", [("team", annotation)])
    refusal = pytest.raises(ConfigError, match="'team' comes through a to-many join")
    with refusal if annotation in (str, str | int | None) else contextlib.nullcontext():
        assert sql.Source("nics", Nic.id, joins=[join], columns=[Member.team], model=model)


class GenericStruct(msgspec.Struct, Generic[T]):
    mac: T


@dataclasses.dataclass
class GenericInfo(Generic[T]):
    mac: T


@on("sqlite")
@pytest.mark.parametrize(
    "model", [GenericStruct[str], GenericInfo[str], Annotated[GenericInfo[str], "note"]]
)
def test_the_fields_of_a_generic_or_annotated_model_name_the_columns(db, model):
    store = store_of(db, sql.Source("nics", Nic.id, model=model))
    db.commit(add(Nic, id=1, mac="m"))
    assert relayed_data(store) == {"1": {"mac": "m"}}


@on("sqlite")
def test_the_alias_of_a_pydantic_dataclass_names_its_column(db):
    @pydantic.dataclasses.dataclass
    class Info:
        address: str = pydantic.Field("", alias="mac")

    store = store_of(db, sql.Source("nics", Nic.id, model=Info))
    db.commit(add(Nic, id=1, mac="m"))
    assert relayed_data(store) == {"1": {"mac": "m"}}


class ByEitherName(pydantic.BaseModel, populate_by_name=True):
    mac: str = pydantic.Field(alias="address")


class Open(pydantic.BaseModel, extra="allow"):
    pass


class Aliased(pydantic.BaseModel):
    address: str = pydantic.Field(validation_alias="mac")
    name: str = pydantic.Field(validation_alias=pydantic.AliasChoices("label", "mac"))
    speed: int = 0


class Completed(pydantic.BaseModel):
    speed: int

    @pydantic.model_validator(mode="before")
    @classmethod
    def add_speed(cls, data):
        return {"speed": 0, **data}


@pytest.mark.parametrize("model", [Aliased, ByEitherName, Open, Completed, dict[str, str]])
def test_a_field_that_the_model_fills_in_another_way_needs_no_column(model):
    source = sql.Source("nics", Nic.id, model=model, columns=[Nic.mac])
    assert [named.name for named in source.definition.columns] == ["mac"]


@pytest.mark.parametrize("model", [NicInfo, NicModel, NicStruct])
def test_a_models_fields_name_the_columns_and_a_row_that_does_not_fit_is_singled_out(db, model):
    store = store_of(db, sql.Source("nics", Nic.id, model=model))
    db.commit(add(Nic, id=1, mac="m", seen=datetime.datetime(2030, 1, 2)), add(Nic, id=2))
    batch = store.read_batch()
    assert [each.data for each in batch.updated] == [{"mac": "m", "seen": "2030-01-02T00:00:00"}]
    assert list(batch.unread) == ["2"]


def test_an_attribute_of_a_subclass_brings_its_condition_and_its_tables(db):
    sources = [
        sql.Source("deploys", Deploy.id, columns=[Deploy.kind]),
        sql.Source("backups", Backup.id, columns=[Backup.kind, Backup.size]),
        sql.Source("nics", Nic.id, joins=[Deploy.nic_id == Nic.id], columns=[Deploy.id]),
    ]
    stores = [db.install(*sources).store(source) for source in sources]
    with orm.Session(db.engine) as session, session.begin():
        session.add_all([Job(id=1, nic_id=1), Deploy(id=2, nic_id=1), Rollback(id=3)])
        session.add_all([Backup(id=4, size=9, nic_id=2), Nic(id=1), Nic(id=2)])
    deploys, backups, nics = map(relayed_data, stores)
    assert deploys == {"1": None, "2": {"kind": "deploy"}, "3": {"kind": "rollback"}, "4": None}
    assert backups["4"] == {"kind": "backup", "size": 9}
    assert stores[1].list_ids() == ["4"]
    assert nics == {"1": {"id": [2]}, "2": {"id": []}}


@pytest.mark.parametrize(
    "statement",
    [
        sa.select(Network.mtu),
        sa.select(Nic.id).join(Nic.network),
        sa.select(Nic).options(orm.joinedload(Nic.network)),
        sa.select(Nic.id).where(Nic.network.has()),
        sa.select(sa.func.count()).select_from(orm.aliased(Network)),
        sa.select(sa.select(Network.mtu).cte()),
    ],
)
@on("sqlite")
def test_a_load_that_reads_a_table_which_is_not_joined_is_refused(db, memory_bus, statement):
    def load(connection, ids):
        with orm.Session(connection) as session:
            session.execute(statement).all()
        return dict.fromkeys(ids)

    source = sql.Source("nics", Nic.id, load=load)
    db.install(source).commit(add(Nic, id=1))
    with pytest.raises(ConfigError, match="load reads the table networks, .* Add it to joins"):
        sql.publish(memory_bus, db.engine, source)
    joined = sql.Source("nics", Nic.id, joins=[TO_NETWORK], load=load)
    sql.publish(memory_bus, db.install(joined).engine, joined)
    watch = memory_bus.watch("nics", everything=True)
    wait_until(lambda: data_of(watch) == {"1": None})


def test_a_join_matches_as_the_database_does_and_ids_and_labels_stay_exact(db):
    def tables(*collations):
        metadata = sa.MetaData()
        name, owner = (sa.String(9, collation=each) for each in collations)
        sites = sa.Table("sites", metadata, sa.Column("name", name, primary_key=True))
        racks = sa.Table("racks", metadata, sa.Column("site", owner))
        metadata.drop_all(db.engine)
        options = {"parts": [racks.c.site], "columns": [racks.c.site], "labels": [sites.c.name]}
        return sql.Source("sites", sites.c.name, **options)

    caseless = db.caseless_collation()
    store = store_of(db, tables(caseless, caseless))
    db.commit("INSERT INTO sites VALUES ('lima')")
    relayed(store)
    db.commit("INSERT INTO racks VALUES ('LIMA')")
    assert relayed_data(store) == {"lima": {"site": ["LIMA"]}}
    assert (store.list_ids(name="lima"), store.list_ids(name="LIMA")) == (["lima"], [])
    message = "has the collation" if db.is_mariadb else "ignores case, and sites.name does not"
    with pytest.raises(ConfigError, match=f"racks.site {message}"):
        store_of(db, tables("utf8mb4_bin" if db.is_mariadb else None, caseless))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"joins": [Nic.id > Member.nic_id]}, "a join must be equal columns"),
        ({"joins": [Member.nic_id]}, "a join must be equal columns"),
        ({"joins": [Member.nic_id == 1]}, "a join must be equal columns"),
        ({"joins": [TO_NETWORK & Nic.up]}, "brings in networks has a condition on nics.up"),
        ({"joins": [TO_NETWORK & (Network.mtu > Nic.id)]}, "has a condition on nics.id"),
        ({"joins": [TO_NETWORK & (Network.mtu == Member.nic_id)]}, "one join for each new table"),
        ({"joins": [TO_NETWORK & sa.text("mtu > 0")]}, "a join holds the SQL text"),
        ({"joins": [TO_NETWORK & (Network.mtu > sa.func.random())]}, "a join holds the function"),
        ({"columns": [(Nic.id + 1).label("next")]}, r"the expression 'nics.id \+ .* in load"),
        ({"joins": TO_NETWORK}, "joins must be a list, not 'nics.network_id = networks.id'"),
        ({"joins": [Nic.id == Nic.id]}, "use an alias"),
        ({"joins": [Member.nic_id == Binding.nic_id]}, "is not tied to nics"),
        ({"joins": [TO_NETWORK, Nic.mac == Network.id]}, "brings in no new table"),
        ({"joins": [TO_NETWORK], "columns": [Nic.id, Network.id]}, "two columns called 'id'"),
        ({"parts": [Member.nic_id], "where": Member.team == "a"}, "may have many rows.* join"),
        ({"where": Network.mtu > 0}, "networks.mtu, whose table is not in joins"),
        ({"where": "up"}, "where takes a condition"),
        ({"where": True}, "where takes a condition"),
        ({"where": sa.text("up")}, "the SQL text 'up'"),
        ({"where": sa.literal_column("up")}, "the SQL text 'up'"),
        ({"where": Nic.id.in_(sa.select(Member.nic_id))}, "a subquery"),
        ({"where": Nic.network.has()}, "a subquery"),
        ({"where": Nic.seen > sa.func.now()}, "the function now"),
        ({"where": Nic.seen > "yesterday"}, "stands for the clock"),
        ({"where": Nic.seen > sa.bindparam("at", callable_=datetime.datetime.now)}, "no fixed"),
        ({"model": dataclasses.make_dataclass("Odd", ["speed"])}, "field 'speed' is no column"),
        ({"version": [2]}, "version must be text"),
    ],
)
def test_a_form_that_no_trigger_can_follow_is_refused_with_the_cause(options, message):
    with pytest.raises(ConfigError, match=f"^nics: .*{message}"):
        sql.Source("nics", Nic.id, **options)


@pytest.mark.parametrize(
    "where",
    [
        ~Nic.up,
        Nic.up.is_(False) | Nic.mac.is_(None),
        Nic.id.between(1, 1) & Nic.id.in_([1, 5]) & Nic.id.not_in([2]),
        sa.func.coalesce(sa.func.lower(Nic.mac), "x").startswith("x"),
        sa.case((Nic.up, 0), else_=1) == sa.cast(Nic.id, sa.Integer),
    ],
)
def test_the_usual_conditions_are_followed(db, where):
    store = store_of(db, sql.Source("nics", Nic.id, columns=[], where=where))
    db.commit(add(Nic, id=1, up=False), add(Nic, id=2, mac="m"))
    assert relayed_data(store) == {"1": {}, "2": None}
