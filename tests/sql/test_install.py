"""Installing, migrating and removing our tables and triggers."""

import hashlib
import textwrap
from concurrent.futures import ThreadPoolExecutor

import alembic.command
import alembic.config
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy.dialects import mssql, postgresql, sqlite

from pyamqprpc import ConfigError, sql
from pyamqprpc.sql._backend import VERSION
from tests.kit import Child
from tests.manual import example

from .kit import (
    add,
    asks_for_resync,
    installed,
    not_on_mariadb,
    on,
    on_postgresql,
    relayed,
    relayed_data,
)
from .models import A, Base, Group, Port, Rule, groups, ports

bare_groups = sql.Source("groups", Group.id, load=lambda connection, ids: dict.fromkeys(ids))


def assert_stale(db, source):
    with pytest.raises(ConfigError, match="triggers are missing, disabled or out of date"):
        db.check(source)


def test_the_statements_of_this_version_stay_as_they_are():
    """Databases hold them. A change needs a new VERSION, and statements that upgrade to it."""
    text = repr([sql.ddl(module.dialect(), ports, groups) for module in (postgresql, sqlite)])
    assert (VERSION, hashlib.sha256(text.encode()).hexdigest()[:12]) == (2, "13b2687c42a1")


def test_processes_may_install_at_the_same_time(db):
    Base.metadata.create_all(db.engine)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: sql.install(db.engine, ports, groups), range(4)))
    db.commit(add(Group, id=1))
    assert db.count("notes") == 1


@on_postgresql
def test_installing_again_or_another_source_does_not_wait_for_writers(db):
    db.install(groups).begin(add(Group, id=1))
    impatient = db.new_engine(connect_args={"options": "-c lock_timeout=1"})
    sql.install(impatient, groups, ports)
    db.check(ports)


def test_install_leaves_no_connection_in_the_applications_pool(db):
    Base.metadata.create_all(db.engine)
    engine = db.new_engine()
    sql.install(engine, ports)
    assert engine.pool.checkedin() == engine.pool.checkedout() == 0


@not_on_mariadb
def test_with_a_connection_install_joins_the_transaction(db):
    Base.metadata.create_all(db.engine)
    with db.engine.connect() as connection:
        sql.install(connection, ports)
        connection.rollback()
        assert_stale(db, ports)
        sql.install(connection, ports)
        connection.commit()
    db.check(ports)


def test_a_new_part_needs_an_install_which_raises_every_revision(db):
    db.install(bare_groups).commit(add(Group, id=1), add(Group, id=2))
    before = relayed(db.store(bare_groups))
    assert_stale(db, groups)
    sql.install(db.engine, groups)
    after = {each.id: each for each in db.store(groups).fetch(["1", "2"])}
    assert all(after[id].revision > before[id].revision for id in "12")


def test_what_changed_while_the_triggers_were_gone_causes_a_resync_after_an_install(db):
    store = db.install().store(ports)
    db.commit(add(Port, id=A))
    relayed(store)
    Port.__table__.drop(db.engine)
    Port.__table__.create(db.engine)
    assert_stale(db, ports)
    sql.install(db.engine, ports)
    assert asks_for_resync(store)


@on_postgresql
def test_a_disabled_trigger_is_found_and_mended(db):
    db.install().commit("ALTER TABLE rules DISABLE TRIGGER USER")
    assert_stale(db, groups)
    sql.install(db.engine, groups)
    db.check(groups)


@pytest.mark.parametrize("missing", ["table", "column"])
def test_a_table_or_column_that_is_missing_is_refused_and_nothing_is_installed(db, missing):
    Group.__table__.create(db.engine)
    if missing == "column":
        db.commit("CREATE TABLE rules (port integer)")
    with pytest.raises(ConfigError, match=f"groups: there is no {missing} rules"):
        sql.install(db.engine, groups)
    db.commit(add(Group, id=1))
    assert_stale(db, bare_groups)


def test_uninstall_removes_one_source_and_with_the_last_everything(db):
    store = db.install().store(groups)
    db.commit(add(Group, id=1), add(Port, id=A))
    sql.uninstall(db.engine, bare_groups)  # also the triggers of parts that it no longer names
    db.commit(add(Rule, port=80, group_id=1))
    assert db.count("notes") == 1
    with pytest.raises(ConfigError, match="groups: it has been uninstalled"):
        store.fetch(["1"])
    for _ in range(2):
        sql.uninstall(db.engine, ports)
    db.commit(sa.delete(Group))
    inspector = sa.inspect(db.engine)
    assert sorted(inspector.get_table_names()) == ["groups", "ports", "rules"]
    assert "pyamqprpc" not in inspector.get_schema_names()


def test_revisions_do_not_fall_across_an_uninstall_and_an_install(db):
    Base.metadata.create_all(db.engine)
    db.commit(add(Group, id=1))
    revisions = []
    for _ in range(2):
        store = installed(db, groups)
        revisions += [each.revision for each in store.fetch(["1"])]
        db.commit(*[sa.update(Group).values(name=str(number)) for number in range(9)])
        revisions.append(relayed(store)["1"].revision)
        sql.uninstall(db.engine, groups)
    assert revisions == sorted(set(revisions))
    assert revisions[-1] < 2**53  # Any reader of JSON holds it exactly.


def test_a_batch_from_before_an_uninstall_is_not_folded_after_the_next_install(db):
    Base.metadata.create_all(db.engine)
    store = installed(db, groups)
    db.commit(add(Group, id=1))
    stale = store.read_batch().fold
    sql.uninstall(db.engine, groups)
    installed(db, groups)
    assert not store.fold(stale)


def test_tables_of_a_newer_version_are_refused_by_every_way_in(db):
    store = db.install().store(groups)
    name = db.engine.dialect.identifier_preparer.quote("these tables need a newer pyamqprpc")
    db.commit(
        add(Group, id=1),
        f"DROP TABLE {db.ours}version",
        f"CREATE TABLE {db.ours}version (version integer PRIMARY KEY, "
        f"CONSTRAINT {name} CHECK (version = 3))",
        f"INSERT INTO {db.ours}version VALUES (3)",
    )
    for attempt in [
        lambda: sql.install(db.engine, groups),
        lambda: sql.uninstall(db.engine, groups),
        lambda: store.fetch(["1"]),
        lambda: store.read_batch(None),
        lambda: db.check(groups),
    ]:
        with pytest.raises(ConfigError, match="of version 3, .* only version 2: upgrade pyamqprpc"):
            attempt()
    with pytest.raises(sa.exc.DBAPIError, match="these tables need a newer pyamqprpc"):
        db.commit(*sql.ddl(db.engine.dialect, sql.Source("groups", Group.id)))


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (lambda: "sqlite://", "Engine, not this str$"),
        (lambda: sa.create_engine("sqlite://"), "must be a file .* in memory"),
        (lambda: sa.create_engine("sqlite://", poolclass=sa.StaticPool), "in memory"),
        (
            lambda: sa.create_engine("sqlite://").execution_options(
                schema_translate_map={None: "tenant"}
            ),
            "schema_translate_map",
        ),
    ],
)
def test_an_engine_that_cannot_work_is_refused_with_the_cause(engine, message):
    with pytest.raises(ConfigError, match=message):
        sql.install(engine(), ports)


def test_another_dialect_is_refused():
    with pytest.raises(ConfigError, match="MySQL and SQLite, not on mssql"):
        sql.ddl(mssql.dialect(), ports)


@on("psycopg", "psycopg2", "sqlite")
def test_an_alembic_migration_made_from_ddl_goes_up_and_down(db, tmp_path):
    files = {
        "env.py": """
            from alembic import context
            context.configure(connection=context.config.attributes["connection"])
            context.run_migrations()
        """,
        "versions/first.py": """
            from alembic import op
            from pyamqprpc import sql
            from tests.sql.models import groups, ports

            revision, down_revision, sources = "first", None, [ports, groups]
        """,
    }
    (tmp_path / "versions").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    with (tmp_path / "versions/first.py").open("a") as file:
        file.write(example("howto/migrations", "def upgrade"))
    config = alembic.config.Config()
    config.set_main_option("script_location", str(tmp_path))

    def migrate(command, target):
        with db.engine.begin() as config.attributes["connection"]:
            command(config, target)

    Base.metadata.create_all(db.engine)
    migrate(alembic.command.upgrade, "head")
    store = db.store(groups)
    db.commit(add(Group, id=1))
    assert list(relayed(store)) == ["1"]
    migrate(alembic.command.downgrade, "base")
    assert_stale(db, groups)


@on_postgresql
def test_alembic_does_not_offer_to_drop_our_tables(db):
    with db.install().engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


DJANGO = """
    import sys, uuid
    import django, sqlalchemy as sa
    from django.conf import settings
    from django.db import connection, migrations, models
    from pyamqprpc import sql

    url = sa.make_url(sys.argv[1])
    database = {"ENGINE": f"django.db.backends.{url.get_backend_name()}".replace("lite", "lite3")}
    database |= dict(NAME=url.database, USER=url.username, PASSWORD=url.password)
    settings.configure(DATABASES={"default": database | dict(HOST=url.host, PORT=url.port)})
    django.setup()

    class Site(models.Model):
        id = models.UUIDField(primary_key=True)
        region = models.CharField(max_length=20)
        class Meta:
            app_label = "fleet"

    class Rack(models.Model):
        id = models.BigAutoField(primary_key=True)
        site = models.ForeignKey(Site, models.CASCADE)
        class Meta:
            app_label = "fleet"

    with connection.schema_editor() as editor:
        editor.create_model(Site), editor.create_model(Rack)
    engine, tables = sa.create_engine(url), sa.MetaData()
    tables.reflect(engine)
    site, rack = tables.tables["fleet_site"], tables.tables["fleet_rack"]
    source = sql.Source("sites", site.c.id, parts=[rack.c.site_id])
    with connection.schema_editor() as editor:
        migrations.RunSQL(sql.ddl(engine.dialect, source)).database_forwards("", editor, None, None)
    for line in sys.stdin:
        exec(line)
        print("done")
"""


@on("psycopg", "sqlite")
def test_tables_that_django_made_and_writes_are_served_through_reflection(db):
    with Child(DJANGO, db.url) as django:

        def run(line):
            django.send(line)
            django.expect("done")

        run(f"site = Site.objects.create(id=uuid.UUID('{A}'), region='north')")
        tables = sa.MetaData()
        id = sa.Column("id", sa.Uuid, primary_key=True)  # on SQLite it reflects as text
        site = sa.Table("fleet_site", tables, id, autoload_with=db.engine)
        rack = sa.Table(
            "fleet_rack", tables, sa.Column("site_id", sa.Uuid), autoload_with=db.engine
        )
        source = sql.Source(
            "sites", site.c.id, columns=list(site.c), labels=[site.c.region], parts=[rack.c.site_id]
        )
        sql.install(db.engine, source)
        store = db.store(source)
        assert relayed_data(store) == {str(A): {"id": str(A), "region": "north"}}
        run("Rack.objects.bulk_create([Rack(site=site)])")
        assert list(relayed(store)) == store.list_ids(region="north") == [str(A)]
        run("Rack.objects.all().delete(); site.delete()")
        assert relayed(store) == {str(A): None}
