"""`pyamqprpc.django`. Each test is a process, since Django's settings are global."""

import json

import pytest
import sqlalchemy as sa

from pyamqprpc import sql
from tests.kit import wait_until

from .kit import on, on_postgresql

PROJECT = """
import datetime as dt, gc, json, sys, uuid
from decimal import Decimal
import django, pydantic, sqlalchemy as sa
from django.conf import settings
from django.db import connection, models

import pyamqprpc
from pyamqprpc import sql
from pyamqprpc.django import db_connections, engine, table

url = sa.make_url(sys.argv[1])
if url.get_driver_name() == "pymysql":
    __import__("pymysql").install_as_MySQLdb()
database = {"ENGINE": f"django.db.backends.{url.get_backend_name()}".replace("lite", "lite3")}
database |= dict(NAME=url.database, USER=url.username or "", PASSWORD=url.password or "")
database |= dict(HOST=url.host or "", PORT=url.port or "") | json.loads(sys.argv[2])
memory = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(DATABASES={"default": database, "memory": memory, "none": {}}, USE_TZ=True)
django.setup()
"""


@pytest.fixture
def run(db, spawn_alone):
    """Runs code in a Django project on the test's database, and gives the lines that it prints."""

    def run(code, **database):
        child = spawn_alone(PROJECT + code, db.url, json.dumps(database))
        lines = child.readlines(60)
        assert (child.wait(), child.stderr) == (0, "")
        return lines

    return run


FIELDS = """
class Site(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    class Meta:
        app_label = "fleet"

values = dict(
    name=(models.CharField(max_length=9, db_column="Label"), str, "zürich"),
    count=(models.PositiveSmallIntegerField(), int, 7),
    up=(models.BooleanField(), bool, True),
    load=(models.FloatField(), float, 0.5),
    price=(models.DecimalField(max_digits=6, decimal_places=2), Decimal, Decimal("1.10")),
    options=(models.JSONField(), dict, {"a": [1, None]}),
    day=(models.DateField(), dt.date, dt.date(2026, 1, 2)),
    at=(models.TimeField(), dt.time, dt.time(3, 4)),
    seen=(models.DateTimeField(), dt.datetime, dt.datetime.fromisoformat("2026-01-02 03:04+02:00")),
    drain=(models.DurationField(), dt.timedelta, dt.timedelta(days=1, microseconds=5)),
    never=(models.DurationField(null=True), type(None), None),
    address=(models.GenericIPAddressField(), str, "192.0.2.1"),
    key=(models.BinaryField(), str, b"abc"),
)
Device = type("Device", (models.Model,), {
    "__module__": __name__,
    "Meta": type("Meta", (), {"app_label": "fleet"}),
    "site": models.ForeignKey(Site, models.CASCADE),
    **{name: field for name, (field, _, _) in values.items()},
})
types = {field.column: (type, ...) for field, type, _ in values.values()}
model = pydantic.create_model("Info", site_id=(uuid.UUID, ...), **types)
device_columns = table(Device).c
sources = [
    sql.Source(
        "devices", device_columns.id, columns=device_columns, labels=[device_columns.site_id]
    ),
    sql.Source("sites", table(Site).c.id, columns=table(Site).c, parts=[table(Device).c.site_id]),
]
with connection.schema_editor() as editor:
    editor.create_model(Site), editor.create_model(Device)
sql.install(engine(), *sources)
site = Site.objects.create()
device = Device.objects.create(site=site, **{name: each[2] for name, each in values.items()})

with pyamqprpc.connect() as bus:
    sql.publish(bus, engine(), *sources)
    devices, sites = bus.watch("devices", model=model), bus.watch("sites")
    devices.subscribe(site_id=site.id), sites.subscribe(site.id)
    wanted = {field.column: value for field, _, value in values.values()}
    wanted |= {"site_id": site.id, "key": "YWJj"}
    print({name: got for name, got in devices.get(device.id, 20).data if got != wanted[name]})
    print(sites.get(site.id, 20).data == {"id": str(site.id)})
"""


@on("psycopg", "sqlite", "pymysql", "mysqldb")
def test_a_models_fields_reach_a_watch_as_the_orm_has_them(run):
    assert run(FIELDS) == ["{}", "True"]


@on_postgresql
def test_an_array_and_a_generated_field_can_be_labels(run):
    code = """
from django.contrib.postgres.fields import ArrayField

class Rack(models.Model):
    tags = ArrayField(models.TextField())
    rows = models.IntegerField()
    slots = models.GeneratedField(
        expression=models.F("rows") * 2, output_field=models.IntegerField(), db_persist=True
    )
    class Meta:
        app_label = "fleet"

columns = table(Rack).c
source = sql.Source("racks", columns.id, columns=columns, labels=[columns.tags, columns.slots])
with connection.schema_editor() as editor:
    editor.create_model(Rack)
sql.install(engine(), source)
Rack.objects.create(tags=["a", "b"], rows=4)
with pyamqprpc.connect() as bus:
    sql.publish(bus, engine(), source)
    racks = bus.watch("racks")
    racks.subscribe(tags="b")
    print(racks.get(1, 20).data, racks.get(1).labels, sep="\\n")
"""
    assert run(code) == [
        "{'id': 1, 'tags': ['a', 'b'], 'rows': 4, 'slots': 8}",
        "{'tags': ('a', 'b'), 'slots': ('8',)}",
    ]


@on_postgresql
def test_the_engine_follows_the_options_and_the_role_in_the_settings(run, db):
    db.commit('DROP ROLE IF EXISTS "app owner"', 'CREATE ROLE "app owner"')
    options = {"application_name": "fleet", "assume_role": "app owner", "sslmode": "disable"}
    code = """
with engine().connect() as opened:
    opened.rollback()
    print(*opened.exec_driver_sql("SELECT current_user, current_setting('application_name')").one())
"""
    assert run(code, OPTIONS=options | {"server_side_binding": True}) == ["app owner fleet"]


@on_postgresql
def test_the_engine_asks_djangos_backend_for_each_login(run):
    code = """
made = engine()
for name in ("first", "second"):
    connection.settings_dict["OPTIONS"]["application_name"] = name
    with made.connect() as opened:
        print(opened.exec_driver_sql("SHOW application_name").scalar())
"""
    assert run(code) == ["first", "second"]


@on_postgresql
def test_a_composite_key_a_range_a_link_table_and_another_schema_are_published(run, db):
    db.commit("CREATE SCHEMA fleet")
    code = """
from django.contrib.postgres.fields import IntegerRangeField

class Tag(models.Model):
    name = models.TextField()
    class Meta:
        app_label = "fleet"

class Zone(models.Model):
    tags = models.ManyToManyField(Tag)
    class Meta:
        app_label = "fleet"

class Rule(models.Model):
    pk = models.CompositePrimaryKey("zone_id", "name")
    zone = models.ForeignKey(Zone, models.CASCADE, db_index=False)
    name = models.CharField(max_length=9)
    ports = IntegerRangeField()
    class Meta:
        app_label = "fleet"
        db_table = '"fleet"."rule"'

with connection.schema_editor() as editor:
    for model in (Tag, Zone, Rule):
        editor.create_model(model)
rule, link, tag = (table(model).c for model in (Rule, Zone.tags.through, Tag))
source = sql.Source(
    "rules",
    (rule.zone_id, rule.name),
    joins=[link.zone_id == rule.zone_id, tag.id == link.tag_id],
    columns=[rule.ports, tag.name],
)
sql.install(engine(), source)
zone = Zone.objects.create()
zone.tags.create(name="web")
Rule.objects.create(zone=zone, name="a/b", ports=(80, 90))
with pyamqprpc.connect() as bus:
    sql.publish(bus, engine(), source)
    found = bus.watch("rules", everything=True).get((1, "a/b"), 20)
    print(found.id, found.data["ports"]["lower"], found.data["name"])
"""
    assert run(code) == ["1/a%2Fb 80 ['web']"]


@on("sqlite")
def test_a_database_or_model_that_cannot_be_published_is_refused(run):
    code = """
mistakes = (engine, "memory"), (engine, "none"), (engine, "default"), (table, "fleet.Site")
for function, argument in mistakes:
    try:
        function(argument)
    except pyamqprpc.ConfigError as error:
        print(error)

class Site(models.Model):
    address = models.GenericIPAddressField()
    peers = models.ManyToManyField("self")
    class Meta:
        app_label = "fleet"

site = table(Site).c
for mistake in [
    lambda: sql.Source("sites", Site.id),
    lambda: table(Site.peers),
    lambda: sql.Source("sites", site.id, model=Site),
    lambda: sql.install(sa.create_engine(url), sql.Source("sites", site.id, labels=[site.address])),
]:
    try:
        mistake()
    except pyamqprpc.ConfigError as error:
        print(error)
"""
    memory, other, local_time, text, field, link, model, label = run(
        code, TIME_ZONE="Europe/Zurich"
    )
    assert ".through" in link
    assert "such as a dataclass" in model
    assert label.endswith("fleet_site.address is of type GenericIPAddressField")
    assert "must keep its times in UTC" in local_time
    assert "is in memory" in memory and "not PostgreSQL, MariaDB" in other
    assert "Django model" in text
    assert "not a Django field: write pyamqprpc.django.table(" in field


ORM_IN_LOAD = """
import contextlib, logging, queue

class Site(models.Model):
    class Meta:
        app_label = "fleet"

def through_the_orm(opened, ids):
    return {site.id: "orm" for site in Site.objects.filter(id__in=ids)}

def hiding_the_error(opened, ids):
    with contextlib.suppress(Exception), django.db.connections["memory"].cursor() as cursor:
        cursor.execute("SELECT 1")
    return dict.fromkeys(ids, "hidden")

def source(load):
    return sql.Source("sites", table(Site).c.id, load=load)

class Warnings(logging.Handler):
    texts = queue.Queue()
    def emit(self, record):
        self.texts.put(record.getMessage())

logging.getLogger("pyamqprpc").addHandler(Warnings())
with connection.schema_editor() as editor:
    editor.create_model(Site)
sql.install(engine(), source(None))
with pyamqprpc.connect() as bus:
    # An empty table gives `publish` no row to try, so the refusal comes on the relay's threads.
    with sql.publish(bus, engine(), source(through_the_orm)):
        Site.objects.create()
        sites = bus.watch("sites", everything=True)
        while "through Django" not in Warnings.texts.get(timeout=20):
            pass
        print(sites.wait_synced(0.2), sites.snapshot())
    for load in (through_the_orm, hiding_the_error):
        try:
            sql.publish(bus, engine(), source(load))
        except pyamqprpc.ConfigError as error:
            print(error)
print(Site.objects.count())
"""


@on("sqlite")
def test_a_load_that_runs_a_query_through_django_is_refused(run):
    watch, orm, hidden, count = run(ORM_IN_LOAD)
    assert watch == "False {}"
    assert orm.startswith("sites: load runs a query through Django") and "fleet_site" in orm
    assert hidden.endswith("The query was: SELECT 1")
    assert count == "1"


OUTAGE = """
import logging, queue
logging.getLogger("pyamqprpc").addHandler(logging.NullHandler())
attempts = queue.Queue()

class Backend:
    @pyamqprpc.rpc
    def write(self):
        attempt = pyamqprpc.current_request().attempt
        try:
            with django.db.transaction.atomic(), connection.cursor() as cursor:
                if attempt == 1:
                    cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        finally:
            attempts.put(attempt)

with pyamqprpc.connect(server_middleware=[db_connections]) as bus:
    bus.serve("backend", Backend())
    try:
        bus.client("backend").call("write")
    except pyamqprpc.RemoteError as error:
        print("OperationalError" in str(error), attempts.get(timeout=20))
    bus.client("backend").cast("write")
    print(attempts.get(timeout=20), attempts.get(timeout=20))
print(attempts.empty())

from pyamqprpc.testing import request
try:
    with request(is_cast=True) as cast, db_connections(cast):
        connection.cursor().execute("SELECT 1 / 0")
except django.db.DataError:
    print("a fault of the cast's own is not tried again")
"""


@on_postgresql
def test_a_cast_that_loses_the_database_runs_again_and_a_call_does_not(run):
    assert run(OUTAGE) == ["True 1", "1 2", "True", "a fault of the cast's own is not tried again"]


SHOP = {
    "shop/__init__.py": "",
    "shop/models.py": """
from django.db import models
from pyamqprpc import sql
from pyamqprpc.django import table

class Item(models.Model):
    stock = models.IntegerField()

def load(connection, ids):
    return {id: 1 / id for id in ids}

items = sql.Source("items", table(Item).c.id, load=load)
""",
    "shop_settings.py": """
import os
INSTALLED_APPS = ["shop"]
LOGGING = {"version": 1}
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["SHOP_FILE"]},
    "memory": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
""",
}


@on("sqlite")
def test_the_commands_set_up_a_project_and_take_its_database(db, spawn, amqp_bus, tmp_path):
    def command(*words, settings="shop_settings"):
        env = {"DJANGO_SETTINGS_MODULE": settings, "SHOP_FILE": db.engine.url.database}
        return spawn(["-m", "pyamqprpc", *words], env=env, cwd=tmp_path)

    (tmp_path / "shop").mkdir()
    for name, text in SHOP.items():
        (tmp_path / name).write_text(text)
    db.commit("CREATE TABLE shop_item (id integer PRIMARY KEY, stock integer)")
    item = sa.Table("shop_item", sa.MetaData(), autoload_with=db.engine)
    db.install(sql.Source("items", item.c.id)).commit("INSERT INTO shop_item VALUES (2, 0)")

    relay = command("relay", "shop.models:items")
    doctor = command("doctor", "--sources", "shop.models:items")
    other = command("doctor", "--database", "memory")
    misspelt = command("doctor", "--database", settings="shop_setings")
    assert doctor.wait(60) == 0 and "source items" in doctor.readlines()[-1]
    assert other.wait(60) == 2 and "the database 'memory' is in memory" in other.stderr
    assert misspelt.wait(60) == 2 and "No module named 'shop_setings'" in misspelt.stderr
    relay.expect("relaying", 60)
    assert amqp_bus.watch("items", everything=True).get(2, 20).data == 0.5
    db.commit("INSERT INTO shop_item VALUES (0, 0)")
    wait_until(lambda: "ZeroDivisionError" in relay.stderr)  # LOGGING has not silenced the relay.


CONNECTIONS = """
import time
gc.disable()  # which would close a dead thread's connection sooner or later
OTHERS = "FROM pg_stat_activity WHERE application_name = 'fleet' AND pid <> pg_backend_pid()"

def ask(query):
    with connection.cursor() as cursor:
        return cursor.execute(query).fetchone()[0]

class Backend:
    @pyamqprpc.rpc
    def pid(self):
        return ask("SELECT pg_backend_pid()")

with pyamqprpc.connect(server_middleware=[db_connections]) as bus:
    bus.serve("backend", Backend(), workers=1)
    call = lambda: bus.client("backend").call("pid")
    first = call()
    print("reused", call() == first)
    ask(f"SELECT pg_terminate_backend({first}, 20000)")
    print("renewed", call() != first)
while ask(f"SELECT count(*) {OTHERS}"):
    time.sleep(0.01)
print("closed")
"""


@on_postgresql
def test_a_workers_connection_is_reused_renewed_and_closed_with_its_server(run):
    options = {"application_name": "fleet"}
    lines = run(CONNECTIONS, CONN_MAX_AGE=600, CONN_HEALTH_CHECKS=True, OPTIONS=options)
    assert lines == ["reused True", "renewed True", "closed"]


def test_the_core_does_not_import_django(spawn_alone):
    child = spawn_alone("import sys, pyamqprpc; print('django' in sys.modules)")
    assert child.readlines() == ["False"]
