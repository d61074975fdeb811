"""What the triggers cost a writer's statement, and what a relay costs the machine."""

import contextlib
import random
from functools import partial
from pathlib import Path

import psycopg
import sqlalchemy as sa

from pyamqprpc import sql
from tests.kit.mariadb import MariaDB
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
    """PostgreSQL's CPU time for a statement and its commit, with no relay and no fsync."""
    if rig.chosen([OURS]):
        _compare_writes(rig, rig.keep(Postgres(autovacuum="off")), "pyamqprpc.notes")


def mariadb_triggers(rig):
    """The same on MariaDB."""
    if rig.chosen([OURS]):
        _compare_writes(rig, rig.keep(MariaDB()), "pyamqprpc_notes")


def _compare_writes(rig, server, notes_table):
    engine = sa.create_engine(server.url(), poolclass=sa.NullPool)
    rows = [{"id": number} for number in range(1, CHILDREN + 1)]

    def measure(case, setup):
        statement, repeats, notes = WRITES[case]
        server.clear()
        _tables.create_all(engine)
        with engine.begin() as connection:
            connection.execute(networks.insert().values(id=1, mtu=1500))
            connection.execute(nics.insert().values(network_id=1, speed=0, heartbeat=0), rows)
        if setup == TRIGGERS:
            sql.install(engine, joined)
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            pid = server.pid
            if engine.name == "postgresql":
                pid = connection.scalar(sa.func.pg_backend_pid().select())
            used = _cpu_seconds(pid, connection.connection.cursor(), statement, repeats)
            if setup == TRIGGERS:
                left = connection.scalar(sa.text(f"SELECT count(*) FROM {notes_table}"))
                check(left == notes * (repeats + 1), f"{case} left {left} notes")
        return {"cpu_ms": 1000 * used / repeats}

    setups = (BARE, TRIGGERS)
    rig.interleave({(case, to): partial(measure, case, to) for case in WRITES for to in setups})


def _cpu_seconds(pid, cursor, statement, repeats):
    """What the statements cost the busiest thread of a process, which is the connection's own."""
    cursor.execute(statement)
    before = _thread_times(pid)
    for _ in range(repeats):
        cursor.execute(statement)
    return max(seconds - before.get(thread, 0) for thread, seconds in _thread_times(pid).items())


def _thread_times(pid):
    """The scheduler's own counts, since psutil's are in steps of 10 ms."""
    times = {}
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread may have ended.
            times[path] = int(path.read_text().split()[0]) / 1e9
    return times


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


SECTIONS = [triggers, mariadb_triggers, guest]
TABLES = {
    "triggers": ("triggers", [("CPU ms", "cpu_ms", spread)]),
    "mariadb_triggers": ("mariadb_triggers", [("CPU ms", "cpu_ms", spread)]),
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
