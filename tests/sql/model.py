"""The model test: on a random schema, under writes and upsets, each synced cache must be right."""

import contextlib
import itertools
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from pyamqprpc import sql
from tests.push.kit import settle

from .random_schemas import KEYS, WORDS, Schema, View

CONFLICT = re.compile("[Dd]eadlock|would lead to a duplicate entry")
# Galera's conflicts can break a node's table cache, and one of the writers' nodes has no relay.
BROKEN_CACHE = "has an error in its body"
WRITERS = 3
TRANSACTIONS = 12  # by each writer, in one burst


class Trial(contextlib.ExitStack):
    """One schema with two relays and some watches. `connect` gives a new bus on one broker.

    On a cluster, `writers` and `relays` give the engine for each transaction and each relay.
    """

    def __init__(self, db, connect, seed, patience, *, writers=None, relays=None):
        super().__init__()
        self._writers_engines = writers or itertools.repeat(db.engine)
        self._relays_engines = relays or itertools.repeat(db.engine)
        self._is_cluster = writers is not None
        self.upsets = Counter()
        self._db = db
        self._connect = connect
        self._chance = random.Random(seed)
        self._patience = patience
        self._schema = Schema(self._chance)
        self._view = View(self._schema, self._chance)
        #: The highest revision that each id has had.
        self._revisions = {}
        self._relays = []
        self._names = (f"extra{number}" for number in itertools.count())
        self._schema.metadata.create_all(db.engine)
        self.callback(self._tidy)
        self._write()
        sql.install(db.engine, self._view.source)
        self._relays += [self._start_relay(), self._start_relay()]
        agent = self.enter_context(connect())
        #: Each watch, with a function that says which resources it ought to hold.
        self._watches = [(agent.watch("things", everything=True, audit=None), lambda tags: True)]
        for word in WORDS:
            watch = agent.watch("things", audit=None)
            watch.subscribe(tag=word)
            self._watches.append((watch, lambda tags, word=word: word in tags))
        by_id = agent.watch("things", audit=None)
        parts = [values for _, values in KEYS[self._schema.root.kind_of_key]]
        by_id.subscribe(*itertools.product(*parts))
        self._watches.append((by_id, lambda tags: True))

    def _tidy(self):
        for bus, _ in self._relays:
            bus.close()
        sql.uninstall(self._db.engine, self._view.source)
        self._schema.metadata.drop_all(self._db.engine)

    def _start_relay(self):
        bus = self._connect()
        engine = next(self._relays_engines)
        return bus, sql.publish(bus, engine, self._view.source, interval=0.01)

    def run(self, upsets):
        """Returns the first violation, if there is one.

        An upset causes a resync, which would hide a lost event. So calm rounds come between them.
        """
        for upset in upsets:
            for each in (None, None, upset):
                self._write(each)
                if violation := self._violation():
                    return f"after {each or 'a calm round'}: {violation}"
        return None

    def _write(self, upset=None):
        seeds = [self._chance.random() for _ in range(WRITERS)]
        with ThreadPoolExecutor(WRITERS) as pool:
            writers = [pool.submit(self._transactions, random.Random(seed)) for seed in seeds]
            if upset:
                self.upsets[upset] += 1
                UPSETS[upset](self)
            for writer in writers:
                writer.result()

    def _transactions(self, chance):
        for _ in range(TRANSACTIONS):
            writes = [self._schema.random_write(chance) for _ in range(chance.randint(1, 3))]
            is_kept = chance.random() < 0.9
            with self._as_application() as connection:
                for write in writes:
                    connection.execute(write)
                if is_kept:
                    connection.commit()

    @contextlib.contextmanager
    def _as_application(self):
        """The application's own conflicts roll it back. Any other error fails the test."""
        try:
            with next(self._writers_engines).connect() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            if self._is_cluster and BROKEN_CACHE in str(error):
                return
            is_conflict = isinstance(error, sa.exc.IntegrityError) or CONFLICT.search(str(error))
            if not is_conflict or "pyamqprpc" in str(error):
                raise

    def _violation(self):
        """Once no note is left, every watch must come to be synced and right."""
        with self._db.engine.connect() as connection:
            expected = self._view.expected(connection)
        deadline = time.monotonic() + 60
        while self._db.count("notes") or not all(watch.synced for watch, _ in self._watches):
            if time.monotonic() > deadline:
                return "notes are left, or a watch is not synced"
            time.sleep(0.01)
        deadline = time.monotonic() + self._patience
        while (difference := self._difference(expected)) and time.monotonic() < deadline:
            time.sleep(0.02)
        return difference or self._fallen_revision()

    def _difference(self, expected):
        for watch, selects in self._watches:
            settle(watch)
            wanted = {id: each for id, each in expected.items() if selects(each[1])}
            held = {
                id: (resource.data, sorted(resource.labels.get("tag", ())))
                for id, resource in watch.snapshot().items()
            }
            if held != wanted:
                return f"a synced cache holds {held} instead of {wanted}"
        return None

    def _fallen_revision(self):
        for id, resource in self._watches[0][0].snapshot().items():
            if resource.revision < self._revisions.get(id, 0):
                return (
                    f"the revision of {id} fell from {self._revisions[id]} to {resource.revision}"
                )
            self._revisions[id] = resource.revision
        return None

    def _kill_relay(self):
        """It gets no time to end its batch."""
        bus, _ = self._relays.pop(0)
        bus.close(timeout=0)
        self._relays.append(self._start_relay())

    def _redefine(self):
        """The new relays start one at a time, beside the old."""
        self._view = View(self._schema, self._chance)
        sql.install(self._db.engine, self._view.source)
        for _ in range(2):
            self._relays.append(self._start_relay())
            bus, _ = self._relays.pop(0)
            bus.close()

    def _migrate(self):
        table = self._chance.choice(self._schema.tables).table
        statements = [f"ALTER TABLE {table.name} ADD COLUMN {next(self._names)} integer"]
        integers = [column for column in table.c if isinstance(column.type, sa.Integer)]
        statements += self._db.widening(table.name, self._chance.choice(integers).name)
        for statement in statements:
            self._change_table(statement)

    def _truncate(self):
        table = self._chance.choice(self._schema.tables).table
        self._change_table(self._db.truncation(table.name))

    def _change_table(self, statement):
        """MariaDB does not see the deadlock of DDL with writers of a child and its parent.

        They would wait for 50 s, with or without our triggers. So there the statement gives up on a
        row or a table after a second, and tries again.
        """
        with self._as_application() as connection:
            if self._db.is_mariadb:
                connection.detach()  # No writer gets this setting from the pool.
                connection.exec_driver_sql("SET innodb_lock_wait_timeout = 1")
                connection.exec_driver_sql("SET lock_wait_timeout = 1")
            for tries_left in reversed(range(30)):
                try:
                    connection.exec_driver_sql(statement)
                    break
                except sa.exc.OperationalError as error:
                    if "Lock wait timeout" not in str(error) or not tries_left:
                        raise
            connection.commit()


UPSETS = {
    "a relay's death": Trial._kill_relay,
    "a new definition": Trial._redefine,
    "a migration": Trial._migrate,
    "a truncation": Trial._truncate,
}
