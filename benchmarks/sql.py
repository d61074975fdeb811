"""The sections on a database as the source, with a private PostgreSQL that waits for the disk."""

import random
import re
import subprocess
import tempfile
import time
from functools import partial

import psycopg
import sqlalchemy as sa

from pyamqprpc import sql
from tests.kit import resident_bytes
from tests.kit.postgres import Postgres

from .from_folder import ROOT, unpack
from .meter import CpuMeter, check, latency_figures, wait_for
from .peers import OURS, RELEASED
from .results import middle, ratios, spread
from .rig import SECOND_PASS
from .sql_peers import FILL, HOSTS, ports, source

ROWS = 20_000
COMMIT_RATE = 100
FOLLOWED = {"a tenth is followed": HOSTS // 10, "all is followed": 0}
SINGLE = "single commits"
BACKLOG_ROWS = 200_000
BACKLOG_NOTES = 1_000_000
WRITERS = {"1 writer": 1, "16 writers": 16}
BARE = "no triggers"
TRIGGERS = "triggers"
RELAYED = "triggers and a relay"
ANY_NOTE = "SELECT 1 FROM pyamqprpc.notes LIMIT 1"


class Database:
    """A server with one table of ports, and the workers of one release that use it."""

    def __init__(self, rig, rows, peer=OURS):
        self._rig = rig
        self._folder = str(ROOT)
        if peer == RELEASED:
            self._folder = unpack(rig.keep(tempfile.TemporaryDirectory()))
        self.server = rig.keep(Postgres(fsync="on"))
        self.engine = sa.create_engine(self.server.url(), poolclass=sa.NullPool)
        ports.create(self.engine)
        self.server.execute(FILL.format(rows=rows))
        self.server.execute("VACUUM ANALYZE")
        self._observer = rig.keep(psycopg.connect(self.server.url(None), autocommit=True))

    def start(self, factory, *args):
        return self._rig.start("from_folder:start", self._folder, factory, *args)

    def relay(self, url):
        worker = self.start("sql_peers:Relay", url, self.server.url())
        worker.call("install")
        worker.call("start")
        return worker

    def pids(self):
        """The server's processes, but for those of autovacuum, which come and go."""
        pids = "SELECT pid FROM pg_stat_activity WHERE backend_type <> 'autovacuum worker'"
        return {pid for (pid,) in self._observer.execute(pids)}

    def has_notes(self):
        return bool(self._observer.execute(ANY_NOTE, prepare=False).fetchone())

    def drain(self):
        wait_for(lambda: not self.has_notes(), "the notes to go")


def relay(rig):
    """From commit to on_change, and rows a second through one relay, beside release 0.2.0."""
    databases = {peer: Database(rig, ROWS, peer) for peer in rig.chosen([OURS, RELEASED])}
    for case, hosts in FOLLOWED.items():
        with rig.scope():
            cells = {}
            for peer, database in databases.items():
                url = rig.vhost()
                worker = database.relay(url)
                agent = database.start("sql_peers:Agent", url, hosts)
                pids = [worker.pid, agent.pid, rig.broker_pid]
                cells[case, peer] = partial(_bulk, database, agent, hosts or HOSTS, pids)
                if hosts:
                    seconds = 3 * rig.options.seconds
                    cells[SINGLE, peer] = partial(_trickle, database, agent, hosts, seconds)
            time.sleep(SECOND_PASS)
            rig.interleave(dict(sorted(cells.items())))


def _bulk(database, agent, hosts, pids):
    """From the commit of an update of every row, until the agent has all and no note is left."""
    with psycopg.connect(database.server.url(None)) as writer:
        writer.execute("UPDATE ports SET written = %s", [time.monotonic()])
        meter = CpuMeter({"all": [*pids, *database.pids()]})
        writer.commit()
        agent.call("take_lags", ROWS * hosts // HOSTS)
        database.drain()
        elapsed, used = meter.read()
    return {"rate": ROWS / elapsed, "cpu_us": 1e6 * used["all"] / ROWS}


def _trickle(database, agent, hosts, seconds):
    followed = [number for number in range(1, ROWS + 1) if number % HOSTS < hosts]
    random.shuffle(followed)
    commits = 0
    with psycopg.connect(database.server.url(None), autocommit=True) as connection:
        for number, _ in zip(followed, poisson(COMMIT_RATE, seconds), strict=False):
            update = "UPDATE ports SET written = %s WHERE number = %s"
            connection.execute(update, [time.monotonic(), number])
            commits += 1
    return latency_figures(agent.call("take_lags", commits))


def poisson(rate, seconds):
    """Yield at random moments, ``rate`` times a second however long the caller takes."""
    due = time.monotonic()
    end = due + seconds
    while due < end:
        yield
        due += random.expovariate(rate)
        time.sleep(max(0, due - time.monotonic()))


def writers(rig):
    """What the triggers cost pgbench, which commits updates of one row."""
    if not rig.chosen([OURS]):
        return
    database = Database(rig, ROWS)

    def measure(clients, setup):
        with rig.scope():
            if setup != BARE:
                sql.install(database.engine, source)
            if setup == RELAYED:
                database.relay(rig.vhost())
            rate = _pgbench(database.server, clients, rig.options.seconds)
        check(setup != TRIGGERS or database.has_notes(), "the triggers noted nothing")
        sql.uninstall(database.engine, source)
        database.server.execute("VACUUM ports")
        return {"rate": rate}

    rig.interleave(
        {
            (case, setup): partial(measure, clients, setup)
            for case, clients in WRITERS.items()
            for setup in (BARE, TRIGGERS, RELAYED)
        }
    )


def _pgbench(server, clients, seconds):
    options = f"-n -M prepared -f - -c {clients} -T {max(1, round(seconds))}"
    script = (
        f"\\set number random(1, {ROWS})\n"
        "UPDATE ports SET written = written + 1 WHERE number = :number;"
    )
    command = [server.programs / "pgbench", *options.split(), server.url(None)]
    output = subprocess.check_output(command, input=script, text=True)
    return float(re.search(r"tps = ([\d.]+)", output)[1])


def backlog(rig):
    """A relay's time and memory for a million notes. It runs once."""
    if not rig.chosen([OURS]):
        return
    database = Database(rig, BACKLOG_ROWS)
    sql.install(database.engine, source)
    database.server.execute("VACUUM ANALYZE")  # The statistics then say that there are no notes.
    for _ in range(BACKLOG_NOTES // BACKLOG_ROWS):
        database.server.execute("UPDATE ports SET written = written + 1")
    worker = database.relay(rig.vhost())
    began = time.monotonic()
    memory = []
    while database.has_notes():
        check(time.monotonic() < began + 600, "the backlog did not drain")
        time.sleep(0.5)
        memory.append(resident_bytes(worker.pid) / 2**20)
    figures = {
        "seconds": time.monotonic() - began,
        "early_mib": memory[len(memory) // 10],
        "peak_mib": max(memory),
    }
    rig.record("1,000,000 notes", OURS, figures)


SECTIONS = [relay, writers, backlog]

TABLES = {
    "relay": ("relay", [("Rows/s", "rate", spread), ("CPU µs a row", "cpu_us", middle)]),
    "relay_lag": ("relay", [("p50 ms", "p50_ms", middle), ("p99 ms", "p99_ms", spread)]),
    "writers": ("writers", [("Commits/s", "rate", spread)]),
    "backlog": (
        "backlog",
        [
            ("Seconds", "seconds", middle),
            ("MiB after a tenth", "early_mib", middle),
            ("Peak MiB", "peak_mib", middle),
        ],
    ),
}


def targets(series):
    lag = series("relay", SINGLE, OURS, "p99_ms")
    yield "Commit to on_change through a relay, p99 in ms", lag, "≤ 25", "≤ 10"
    for case in FOLLOWED:
        gain = ratios(*(series("relay", case, peer, "rate") for peer in (OURS, RELEASED)))
        yield f"Rows/s through a relay, times {RELEASED}: {case}", gain, "≥ 1.5", "≥ 3"
    for case in WRITERS:
        kept = ratios(*(series("writers", case, setup, "rate") for setup in (TRIGGERS, BARE)))
        yield f"Commits/s of {case} with triggers, times without", kept, "≥ 0.6", ""
    memory = (series("backlog", "1,000,000 notes", OURS, f"{at}_mib") for at in ("peak", "early"))
    yield "A relay's peak memory in a backlog, times its early", ratios(*memory), "≤ 1.1", ""
