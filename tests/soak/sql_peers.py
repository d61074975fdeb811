"""The processes of the SQL soak. Each obeys lines on its input, and answers each with one.

The rows carry their own evidence, apart from the library's revisions. A ``stamp`` is drawn from a
sequence while its row is locked, and a rule's ``hits`` only grow, so both show a state that goes
back. The ``balance`` of a group and its rules adds up to 0 in any one snapshot.
"""

import contextlib
import json
import random
import sys
import time
import uuid

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from pyamqprpc import sql
from pyamqprpc._config import timings

from .faults import connect
from .watch_peers import orders

HOSTS = [f"host{n}" for n in range(10)]
PORTS = [uuid.UUID(int=n) for n in range(1000)]
FIXED, LOOSE = PORTS[:100], PORTS[100:]  # the first are never deleted, and stay on their hosts
GROUPS, RULES_EACH = range(40), 4
COMMITS_PER_SECOND = 25  # by each writer, at most
STAMPS = sa.Sequence("stamps")


class Base(DeclarativeBase):
    pass


class Port(Base):
    __tablename__ = "ports"
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True)
    host: Mapped[str | None] = mapped_column(sa.String(9), index=True)
    stamp: Mapped[int] = mapped_column(server_default="0")


class Group(Base):
    __tablename__ = "groups"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    host: Mapped[str] = mapped_column(sa.String(9))
    stamp: Mapped[int] = mapped_column(server_default="0")
    balance: Mapped[int] = mapped_column(server_default="0")


class Rule(Base):
    __tablename__ = "rules"
    group_id = mapped_column(sa.ForeignKey(Group.id, ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    hits: Mapped[int] = mapped_column(server_default="0")
    balance: Mapped[int] = mapped_column(server_default="0")


def load_groups(connection, ids):
    groups = connection.execute(sa.select(Group).where(Group.id.in_(ids))).all()
    rules = connection.execute(sa.select(Rule).where(Rule.group_id.in_(ids))).all()
    data = {}
    for group in groups:
        own = [rule for rule in rules if rule.group_id == group.id]
        data[group.id] = {
            "host": group.host,
            "stamp": group.stamp,
            "hits": sum(rule.hits for rule in own),
            "balance": group.balance + sum(rule.balance for rule in own),
        }
    return data


SOURCES = [
    sql.Source("ports", Port.id, columns=Port.__table__.c, labels=[Port.host]),
    sql.Source("groups", Group.id, labels=[Group.host], parts=[Rule.group_id], load=load_groups),
]

# The same data, worked out with no help from the library.
TRUTH = {
    "ports": "SELECT CAST(id AS char(36)) AS id, host, stamp FROM ports",
    "groups": """
        SELECT id, host, stamp, sum(hits) AS hits, groups.balance + sum(rules.balance) AS balance
        FROM groups JOIN rules ON group_id = id GROUP BY id""",
}
DRIVERS = {"postgresql": ["psycopg", "psycopg2"], "mysql": ["pymysql", "mysqldb"]}


def truth_of(connection, type):
    rows = {str(row.id): row._asdict() for row in connection.exec_driver_sql(TRUTH[type])}
    if type == "groups":
        for data in rows.values():
            del data["id"]
    return rows


def engine_of(url, driver=0, **options):
    """`driver` is a position among the database's `DRIVERS`."""
    url = sa.make_url(url)
    name = url.get_backend_name()
    return sa.create_engine(url.set(drivername=f"{name}+{DRIVERS[name][int(driver)]}"), **options)


def create(url):
    engine = engine_of(url)
    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        STAMPS.create(connection)
        ports = [{"id": id, "host": HOSTS[id.int % len(HOSTS)]} for id in PORTS]
        connection.execute(sa.insert(Port), ports)
        for id in GROUPS:
            add_group(connection, id, HOSTS[id % len(HOSTS)])
    sql.install(engine, *SOURCES)
    engine.dispose()


def add_group(connection, id, host):
    connection.execute(sa.insert(Group).values(id=id, host=host))
    connection.execute(sa.update(Group).where(Group.id == id).values(stamp=STAMPS.next_value()))
    connection.execute(sa.insert(Rule), [{"group_id": id, "number": n} for n in range(RULES_EACH)])


class Writer:
    """Each style is a method that makes one transaction's changes."""

    def __init__(self, chance):
        self._chance = chance

    def _port(self):
        """Some are hot, so that they come, move and go faster than events travel."""
        return self._chance.choice(LOOSE[:5] if self._chance.random() < 0.3 else LOOSE)

    def orm(self, connection):
        with Session(connection) as session:
            id, host = self._port(), self._chance.choice([*HOSTS, None])
            if (port := session.get(Port, id, with_for_update=True)) is None:
                session.add(port := Port(id=id))
                session.flush()
            if self._chance.random() < 0.3:
                session.delete(port)
            else:
                port.host, port.stamp = host, STAMPS.next_value()
            session.flush()

    def bulk(self, connection):
        chance, stamped = self._chance, sa.update(Port).values(stamp=STAMPS.next_value())
        draw, some = chance.random(), Port.id.in_([self._port() for _ in range(5)])
        if draw < 0.003 and connection.dialect.name == "postgresql":  # Only there is it atomic.
            connection.exec_driver_sql(
                "LOCK ports; CREATE TEMP TABLE saved ON COMMIT DROP AS TABLE ports; "
                "TRUNCATE ports; INSERT INTO ports TABLE saved"
            )
        elif draw < 0.1:
            connection.execute(stamped.where(Port.host == chance.choice(HOSTS)))
        elif draw < 0.13:
            connection.execute(sa.delete(Port).where(some))
        elif draw < 0.2:
            id = chance.choice(GROUPS)
            connection.execute(sa.delete(Group).where(Group.id == id))
            if draw < 0.19:
                add_group(connection, id, chance.choice(HOSTS))
        else:
            connection.execute(stamped.where(some).values(host=chance.choice(HOSTS)))

    def raw(self, connection):
        """Two of these share a group but no row, and so commit out of order."""
        chance = self._chance
        id, number = chance.choice(GROUPS[: chance.choice([2, None])]), chance.randrange(RULES_EACH)
        rule = f"WHERE group_id = {id} AND number = {number}"
        moved = (
            chance.random() < 0.3
            and connection.exec_driver_sql(
                f"UPDATE groups SET balance = balance - 1 WHERE id = {id}"
            ).rowcount
        )
        connection.exec_driver_sql(
            f"UPDATE rules SET hits = hits + 1, balance = balance + {moved:d} {rule}"
        )
        time.sleep(chance.uniform(0, 0.02))

    def spoil(self, connection):
        """What is then rolled back. No agent may ever see it."""
        id = self._chance.choice(FIXED)
        connection.execute(sa.update(Port).where(Port.id == id).values(stamp=-1))
        time.sleep(self._chance.uniform(0, 0.02))


def writer(url, seed, style):
    chance = random.Random(f"{seed} {time.time()}")  # a new life must not repeat the last
    # The pool's own rollback after a commit would log a traceback if the database had just died.
    engine = engine_of(url, chance.randrange(2), pool_reset_on_return=None)
    styles = Writer(chance)
    writing = True
    for order in orders(1 / COMMITS_PER_SECOND):
        if order:
            writing = order == "write"
            print("ready")
        elif writing:
            # The database may be down, and writers may clash with each other.
            with contextlib.suppress(sa.exc.DBAPIError), engine.connect() as connection:
                if chance.random() < 0.1:
                    styles.spoil(connection)
                    continue
                getattr(styles, style)(connection)
                connection.commit()


def relay(url, driver):
    with connect() as bus:
        while True:
            with contextlib.suppress(sa.exc.OperationalError):
                sql.publish(bus, engine_of(url, driver), *SOURCES)
                break
            time.sleep(0.2)
        bus.wait()


class Follower:
    """One watch of the hosts that an agent follows, and what its ``on_change`` has been told."""

    def __init__(self, name, bus, type, hosts):
        self.name, self.type, self.hosts = f"{name}, {type}", type, set(hosts)
        self.disorder = []
        self.changes = 0
        self._latest = {}  # for each id, the revision and the evidence of its last state
        self._watch = bus.watch(type, on_change=self._on_change, audit=None)
        for host in hosts:
            self._watch.subscribe(host=host)

    def toggle(self, host):
        (self._watch.unsubscribe if host in self.hosts else self._watch.subscribe)(host=host)
        self.hosts ^= {host}

    def _on_change(self, change):
        self.changes += 1
        if fault := self._fault(change.id, change.new):
            self.disorder.append(f"{self.name}: {fault}: {change}")

    def _fault(self, id, new):
        if new is None:
            return self.type == "ports" and uuid.UUID(id) in FIXED and "a delete that never was"
        state = (new.data["stamp"], new.data.get("hits", 0))
        revision, earlier = self._latest.get(id, (-1, (-1, -1)))
        self._latest[id] = new.revision, state
        if new.data["stamp"] < 0:
            return "a state that was rolled back"
        if new.data.get("balance"):
            return "a state from two snapshots"
        if state < earlier:
            return f"the state went back from {earlier}"
        return new.revision < revision + (state > earlier) and f"the revision was {revision}"

    def difference(self, rows):
        if not self._watch.synced:
            return f"{self.name} is not synced"
        cached = {id: each.data for id, each in self._watch.snapshot().items()}
        wanted = {id: data for id, data in rows.items() if data["host"] in self.hosts}
        for id in cached | wanted:
            if cached.get(id) != wanted.get(id):
                return f"{self.name}, {id}: {cached.get(id)} instead of {wanted.get(id)}"
        return None


def agents(url, seed, first, count):
    # The usual pauses for a crash loop would leave little of the run for faults.
    timings.injected.set(timings.Timings(resync_jitter=0.3))
    chance, followers = random.Random(f"{seed} {first}"), []
    for number in range(int(first), int(first) + int(count)):
        bus, hosts = connect(), {HOSTS[number % len(HOSTS)], chance.choice(HOSTS)}
        followers += [Follower(f"agent {number}", bus, type, hosts) for type in TRUTH]
    print("ready")
    churning = True
    for order in orders(0.5):
        if order is None:
            if churning:  # it keeps following between one and three hosts
                follower = chance.choice(followers)
                hosts = follower.hosts
                choices = {1: set(HOSTS) - hosts, 3: hosts}.get(len(hosts), HOSTS)
                follower.toggle(chance.choice(sorted(choices)))
        elif order == "check":
            with engine_of(url, poolclass=sa.NullPool).connect() as connection:
                truth = {type: truth_of(connection, type) for type in TRUTH}
            wrong = [each.difference(truth[each.type]) for each in followers]
            disorder = [line for each in followers for line in each.disorder[:1]]
            disorder += [line for each in followers for line in each.disorder[1:][-1:]]
            print(json.dumps([*disorder, *filter(None, wrong)]))
        elif order == "count":
            print(sum(each.changes for each in followers))
        else:
            churning = order == "write"
            print("ready")


if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    {"writer": writer, "relay": relay, "agents": agents}[role](*arguments)
