"""What the triggers cost a writer's statement, and what a relay costs the machine."""

import contextlib
import random
from functools import partial

import psycopg
import sqlalchemy as sa

from pyamqprpc import sql
from tests.kit.postgres import Postgres

from .meter import CpuMeter, check
from .peers import OURS, RELEASED
from .results import ratios, spread
from .sql import BARE, COMMIT_RATE, ROWS, TRIGGERS, Database, poisson

CHILDREN = 10_000
BUSY = f"{COMMIT_RATE} commits/s"

_tables = sa.MetaData()
networks = sa.Table(
    "networks",
    _tables,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("mtu", sa.Integer),
)
nics = sa.Table(
    "nics",
    _tables,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("network_id", sa.ForeignKey(networks.c.id), index=True),
    sa.Column("speed", sa.Integer),
    sa.Column("heartbeat", sa.Integer),
)
joined = sql.Source(
    "nics",
    nics.c.id,
    joins=[nics.c.network_id == networks.c.id],
    columns=[nics.c.speed, networks.c.mtu],
)

# Each statement, how often it is repeated, and how many notes it must leave each time.
WRITES = {
    "one row": ("UPDATE nics SET speed = speed + 1 WHERE id = 1", 3000, 1),
    "one row, quiet": ("UPDATE nics SET heartbeat = heartbeat + 1 WHERE id = 1", 3000, 0),
    "10,000 rows": ("UPDATE nics SET speed = speed + 1", 3, CHILDREN),
    "10,000 rows, quiet": ("UPDATE nics SET heartbeat = heartbeat + 1", 3, 0),
    "a parent of 10,000": ("UPDATE networks SET mtu = mtu + 1", 3000, 1),
}


def triggers(rig):
    """The server's CPU time for a statement and its commit, with no relay and no fsync."""
    if not rig.chosen([OURS]):
        return
    server = rig.keep(Postgres(autovacuum="off"))
    engine = sa.create_engine(server.url(), poolclass=sa.NullPool)

    def measure(case, setup):
        statement, repeats, notes = WRITES[case]
        server.clear()
        _tables.create_all(engine)
        server.execute("INSERT INTO networks VALUES (1, 1500)")
        server.execute(f"INSERT INTO nics SELECT generate_series(1, {CHILDREN}), 1, 0, 0")
        if setup == TRIGGERS:
            sql.install(engine, joined)
        with psycopg.connect(server.url(None), autocommit=True) as connection:
            connection.execute(statement)
            before = _cpu_seconds(connection.info.backend_pid)
            for _ in range(repeats):
                connection.execute(statement)
            used = _cpu_seconds(connection.info.backend_pid) - before
        if setup == TRIGGERS:
            [(left,)] = server.execute("SELECT count(*) FROM pyamqprpc.notes")
            check(left == notes * (repeats + 1), f"{case} left {left} notes")
        return {"cpu_ms": 1000 * used / repeats}

    setups = (BARE, TRIGGERS)
    rig.interleave({(case, to): partial(measure, case, to) for case in WRITES for to in setups})


def _cpu_seconds(pid):
    """The scheduler's own count, since psutil's is in steps of 10 ms."""
    with open(f"/proc/{pid}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9


def guest(rig):
    """The share of a core that a relay and its server processes take, beside release 0.2.0."""
    cells = {}
    for peer in rig.chosen([OURS, RELEASED]):
        guest = _Guest(rig, peer)
        cells["idle", peer] = partial(guest.measure, 0)
        cells[BUSY, peer] = partial(guest.measure, COMMIT_RATE)
        if peer == OURS:
            ours = guest
    rig.interleave(dict(sorted(cells.items())))
    if rig.chosen([OURS]):
        with ours.backup():
            rig.interleave({("idle, beside a backup", OURS): partial(ours.measure, 0)})


class _Guest:
    """One release's relay, with a database of its own."""

    def __init__(self, rig, peer):
        self._seconds = 3 * rig.options.seconds
        self._database = Database(rig, ROWS, peer)
        self._relay = self._database.relay(rig.vhost())
        self._url = self._database.server.url(None)
        self._writer = rig.keep(psycopg.connect(self._url, autocommit=True))

    def measure(self, rate):
        servers = self._database.pids() - {self._writer.info.backend_pid}
        meter = CpuMeter({"both": [self._relay.pid, *servers]})
        for _ in poisson(rate or 10, self._seconds):
            if rate:
                update = "UPDATE ports SET written = written + 1 WHERE number = %s"
                self._writer.execute(update, [random.randint(1, ROWS)])
        elapsed, used = meter.read()
        return {"core_percent": 100 * used["both"] / elapsed}

    @contextlib.contextmanager
    def backup(self):
        """In the block, an old snapshot keeps many deleted notes from being vacuumed."""
        with psycopg.connect(self._url) as backup:
            backup.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            for _ in range(5):
                self._writer.execute("UPDATE ports SET written = written + 1")
            self._database.drain()
            yield


SECTIONS = [triggers, guest]
TABLES = {
    "triggers": ("triggers", [("CPU ms", "cpu_ms", spread)]),
    "guest": ("guest", [("% of a core", "core_percent", spread)]),
}


def targets(series):
    quiet = (series("triggers", "one row, quiet", setup, "cpu_ms") for setup in (TRIGGERS, BARE))
    yield "CPU time of a quiet write with triggers, times without", ratios(*quiet), "≤ 1.5", ""
    busy = (series("guest", BUSY, peer, "core_percent") for peer in (OURS, RELEASED))
    yield f"CPU time of a relay at {BUSY}, times {RELEASED}", ratios(*busy), "≤ 2", ""
    for case in ("idle", "idle, beside a backup"):
        yield (
            f"Percent of a core for a relay, {case}",
            series("guest", case, OURS, "core_percent"),
            "< 3",
            "",
        )
