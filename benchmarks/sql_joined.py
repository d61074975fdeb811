"""The section on a source with a to-one and a to-many join, on each database."""

import random
import tempfile
import time
import uuid
from functools import partial

import sqlalchemy as sa

from pyamqprpc import sql
from tests.kit.mariadb import MariaDB
from tests.kit.postgres import Postgres

from .meter import check, latency_figures
from .peers import OURS
from .results import middle, ratios
from .rig import SECOND_PASS
from .sql import COMMIT_RATE, poisson
from .sql_joined_peers import (
    ADDRESSES,
    BARE_QUERY,
    addresses,
    networks,
    new_engine,
    ports,
    source,
    tables,
)

PORTS = 5000
CASE = f"{PORTS:,} ports"
DATABASES = ["SQLite", "PostgreSQL", "MariaDB"]


def joins(rig):
    """A joined source on each database: first sync, bulk updates and single commits."""
    if not rig.chosen([OURS]):
        return
    folder = rig.keep(tempfile.TemporaryDirectory())
    urls = [f"sqlite:///{folder}/db", rig.keep(Postgres()).url(), rig.keep(MariaDB()).url()]
    cells = {}
    for name, url in zip(DATABASES, urls, strict=True):
        engine = new_engine(url)
        _fill(engine)
        cells[CASE, name] = partial(_measure, rig, engine, url)
    rig.interleave(cells)


def _fill(engine):
    ids = [str(uuid.uuid4()) for _ in range(PORTS)]
    port_rows = [{"id": id, "host": f"host{number % 100}"} for number, id in enumerate(ids)]
    address_rows = [
        {"address": f"10.{number // 65536}.{number // 256 % 256}.{number % 256}", "port_id": id}
        for number, id in enumerate(ids * ADDRESSES)
    ]
    tables.create_all(engine)
    with engine.begin() as connection:
        connection.execute(networks.insert().values(id=1, mtu=1500))
        connection.execute(ports.insert().values(network_id=1, written=0), port_rows)
        connection.execute(addresses.insert(), address_rows)
        analyze = "ANALYZE TABLE ports, addresses" if engine.name == "mysql" else "ANALYZE"
        connection.exec_driver_sql(analyze)
    sql.install(engine, source)


def _measure(rig, engine, url):
    with rig.scope(), engine.connect() as writer:
        vhost = rig.vhost()

        rig.start("sql_joined_peers:Relay", vhost, url)
        agent = rig.start("sql_joined_peers:Agent", vhost)

        def until_handled(statement):
            writer.execute(statement)
            writer.commit()
            return _milliseconds(agent.call, "take_lags", PORTS)

        figures = {"query_ms": _milliseconds(_read_bare, writer)}
        figures["sync_ms"] = _milliseconds(agent.call, "follow")
        agent.call("take_lags", PORTS)
        time.sleep(SECOND_PASS)
        figures["bulk_ms"] = until_handled(ports.update().values(written=time.monotonic()))
        figures["parent_ms"] = until_handled(networks.update().values(mtu=networks.c.mtu + 1))
        return figures | _trickle(writer, agent, rig.options.seconds)


def _milliseconds(function, *args):
    began = time.monotonic()
    function(*args)
    return 1000 * (time.monotonic() - began)


def _read_bare(connection):
    cursor = connection.connection.cursor()
    cursor.execute(BARE_QUERY)
    check(len(cursor.fetchall()) == PORTS * ADDRESSES, "the query lacks some rows")


def _trickle(writer, agent, seconds):
    ids = writer.scalars(sa.select(ports.c.id)).all()
    random.shuffle(ids)
    time.sleep(0.3)  # The relay is still deleting the notes of the last update.
    commits = 0
    for id, _ in zip(ids, poisson(COMMIT_RATE, seconds), strict=False):
        writer.execute(ports.update().where(ports.c.id == id).values(written=time.monotonic()))
        writer.commit()
        commits += 1
    return latency_figures(agent.call("take_lags", commits))


SECTIONS = [joins]
TABLES = {
    "joins": (
        "joins",
        [
            ("Bare query ms", "query_ms", middle),
            ("First sync ms", "sync_ms", middle),
            ("Bulk update ms", "bulk_ms", middle),
            ("Parent ms", "parent_ms", middle),
            ("Commit p50 ms", "p50_ms", middle),
            ("p99 ms", "p99_ms", middle),
        ],
    )
}


def targets(series):
    for name in DATABASES:
        times = (series("joins", CASE, name, figure) for figure in ("parent_ms", "bulk_ms"))
        yield (
            f"Time for a parent's change on {name}, times a bulk update",
            ratios(*times),
            "≤ 2",
            "",
        )
