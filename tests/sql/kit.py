"""What the tests of a database as the source share."""

import contextlib
import json
import re

import pytest
import sqlalchemy as sa
from prometheus_client import CollectorRegistry

from pyamqprpc import Resource, sql
from pyamqprpc.sql._backend import OUR_TABLES
from pyamqprpc.sql._database import Database
from pyamqprpc.sql._inspector import Inspection
from pyamqprpc.sql._revisions import ALL
from pyamqprpc.sql._transactions import Transactions
from tests.kit import metric, wait_until
from tests.push.kit import settle

from . import models

#: A test that takes `db` runs on each of these, unless it is marked with `on`.
DATABASES = ["psycopg", "sqlite", "pymysql"]
MYSQL_DRIVERS = ["pymysql", "mysqldb"]


def on(*drivers):
    """Run a test with these drivers, in place of those of `DATABASES`."""
    return pytest.mark.parametrize("db", drivers, indirect=True)


on_postgresql = on("psycopg")
not_on_mariadb = on("psycopg", "sqlite")
on_each_driver = on("psycopg", "psycopg2", "sqlite", *MYSQL_DRIVERS)
on_mariadb = on("pymysql")


class Decoding(Transactions):
    """Gives data as a watch with no model has it, where a relay has JSON text."""

    def fetch(self, ids):
        return list(map(decoded, super().fetch(ids)))

    def read_batch(self, *args, **options):
        batch = super().read_batch(*args, **options)
        batch.updated = list(map(decoded, batch.updated))
        return batch


def decoded(resource):
    return Resource(resource.id, resource.revision, json.loads(resource.data.text), resource.labels)


class Db(contextlib.ExitStack):
    """An application's view of a database, and a relay's steps with no broker behind them."""

    def __init__(self, url):
        super().__init__()
        self.url = url
        self.is_sqlite = url.startswith("sqlite")
        self.is_postgresql = url.startswith("postgresql")
        self.is_mariadb = url.startswith(("mysql", "mariadb"))
        self.ours = "pyamqprpc." if self.is_postgresql else "pyamqprpc_"
        #: Only there does a relay that starts alone raise all revisions, as it has watchers resync.
        self.start_shift = 1 if self.is_mariadb else 0
        self.engine = self.new_engine()

    def new_engine(self, **options):
        engine = sa.create_engine(self.url, **options)
        self.callback(engine.dispose)
        if self.is_sqlite:

            @sa.event.listens_for(engine, "connect")
            def set_up(connection, record):
                connection.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF"
                )

        return engine

    def install(self, *sources):
        """Make the sources' tables, by default those of the models, and install the sources."""
        sources = sources or models.sources
        sources[0].definition.tree.root.table.metadata.create_all(self.engine)
        sql.install(self.engine, *sources)
        # Revisions begin at the clock, and tests that count them want them to begin at 0.
        self.commit(f"UPDATE {self.ours}sources SET shift = 0 WHERE definition = ''")
        return self

    def commit(self, *statements):
        """Run them in one transaction, and return the rows of the last."""
        with self.engine.begin() as connection:
            for statement in statements:
                result = connection.execute(self._as_statement(statement))
            return result.all() if result.returns_rows else None

    def begin(self, *statements):
        """Run them, and return the connection with its transaction still open."""
        connection = self.enter_context(self.engine.connect())
        for statement in statements:
            connection.execute(self._as_statement(statement))
        return connection

    def _as_statement(self, statement):
        if not isinstance(statement, str):
            return statement
        if self.is_mariadb:  # MySQL has reserved this word.
            statement = re.sub(r"(?<= )groups\b", "`groups`", statement)
        return sa.text(statement)

    def count(self, table):
        """The rows of one of the library's tables."""
        return self.commit(f"SELECT count(*) FROM {self.ours}{table}")[0][0]

    def widening(self, table, column):
        """The statements that make an integer column a bigint."""
        if self.is_mariadb:  # It cannot widen one side of a foreign key.
            return [f"ALTER TABLE {table} MODIFY number bigint"]
        return [] if self.is_sqlite else [f"ALTER TABLE {table} ALTER {column} TYPE bigint"]

    def truncation(self, table):
        if self.is_mariadb:  # It refuses to truncate a table that a foreign key refers to.
            keys = sa.inspect(self.engine).get_multi_foreign_keys().values()
            is_parent = any(key["referred_table"] == table for each in keys for key in each)
            return f"DELETE FROM {table}" if is_parent else f"TRUNCATE {table}"
        return f"DELETE FROM {table}" if self.is_sqlite else f"TRUNCATE {table} CASCADE"

    def caseless_collation(self):
        """The name of a collation that ignores case."""
        if self.is_sqlite:
            return "NOCASE"
        if self.is_mariadb:
            return "utf8mb4_general_ci"
        if not self.commit("SELECT 1 FROM pg_collation WHERE collprovider = 'i' LIMIT 1"):
            pytest.skip("this PostgreSQL was built without ICU")
        options = "provider = icu, locale = 'und-u-ks-level2', deterministic = false"
        self.commit(f"CREATE COLLATION caseless ({options})")
        return "caseless"

    def await_lock_waiter(self):
        wait_until(lambda: self.commit("SELECT 1 FROM pg_locks WHERE NOT granted"))

    def store(self, source, engine=None):
        """A relay's transactions, once it has taken over. The revisions of new rows begin at 2.

        Its checks end there, so it vouches for no other relay.
        """
        store = self.transactions(source, engine)
        Inspection(store).run(takes_over=True, is_last=True)
        if fold := store.read_batch(limit=0).fold:
            assert store.fold(fold)
        return store

    def check(self, source, engine=None):
        """Raise if a relay would refuse the source."""
        Inspection(self.transactions(source, engine)).examine()

    def transactions(self, source, engine=None):
        database = Database(engine or self.engine)
        self.callback(database.close)
        return Decoding(database, source.definition)


class Fleet:
    """A relay's bus, on a link that can be cut, and an agent's bus with a registry of its own."""

    def __init__(self, db, connect, bus, registry):
        self.bus = bus
        self._db = db
        self.registry = registry
        self._agent_registry = CollectorRegistry()
        self._agent = connect(registry=self._agent_registry)

    def relay(self, *sources, bus=None, engine=None):
        sources, engine = sources or models.sources, engine or self._db.engine
        return sql.publish(bus or self.bus, engine, *sources, interval=0.01)

    def watch(self, type, *ids, **label):
        """A watch that is past its second fetch, so that only an event can tell it more."""
        watch = self._agent.watch(type, everything=not (ids or label), audit=None)
        watch.subscribe(*ids, **label)
        settle(watch)
        return watch

    def gauge(self, name, type="groups"):
        return self.registry.get_sample_value(f"pyamqprpc_relay_{name}", {"type": type})

    def resyncs(self):
        return metric(self._agent_registry, "resyncs_total")


def add(model, **values):
    return sa.insert(model).values(**values)


def relayed(store):
    """Fold all notes, and return what would be published: each id's resource, or None."""
    events = {}
    while (batch := store.read_batch()).fold:
        assert not batch.unread, batch.error
        events |= {each.id: each for each in batch.updated} | dict.fromkeys(batch.deleted)
        assert store.fold(batch.fold)
    return events


def relayed_data(store):
    return {id: resource and resource.data for id, resource in relayed(store).items()}


def data_of(watch):
    return {id: resource.data for id, resource in watch.snapshot().items()}


def group(*ports, name=""):
    """The data of a group."""
    return {"name": name, "ports": list(ports)}


def asks_for_resync(store):
    """Fold all notes, and return whether they would have had watchers resync."""
    asks = False
    while fold := store.read_batch().fold:
        asks |= ALL in fold.notes
        assert store.fold(fold)
    return asks


def reflected(db, *statements, **options):
    """Make the table `things`, and give a source of it that is not yet installed."""
    db.commit(*statements)
    things = sa.Table("things", sa.MetaData(), autoload_with=db.engine)
    if "id" not in things.primary_key.columns:
        things.append_constraint(sa.UniqueConstraint("id"))
    return sql.Source("things", things.c.id, **(options or {"columns": list(things.c)}))


def installed(db, source):
    sql.install(db.engine, source)
    return db.store(source)


def empty_our_tables(db):
    """Leave them as in a database that was made from a dump of the schema alone."""
    db.commit(*(f"DELETE FROM {db.ours}{table}" for table in OUR_TABLES))
