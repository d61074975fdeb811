"""The tables of the section ``joins``, and the processes that relay and watch them."""

import time

import sqlalchemy as sa

import pyamqprpc
from pyamqprpc import sql

from .meter import wait_for

ADDRESSES = 3  # of each port

tables = sa.MetaData()
networks = sa.Table(
    "networks",
    tables,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("mtu", sa.Integer),
)
ports = sa.Table(
    "ports",
    tables,
    sa.Column("id", sa.String(36), primary_key=True),
    sa.Column("network_id", sa.ForeignKey(networks.c.id), index=True),
    sa.Column("host", sa.String(50), index=True),
    sa.Column("written", sa.Double),  # the monotonic time just before the last write
)
addresses = sa.Table(
    "addresses",
    tables,
    sa.Column("address", sa.String(15), primary_key=True),
    sa.Column("port_id", sa.ForeignKey(ports.c.id), index=True),
)
source = sql.Source(
    "ports",
    ports.c.id,
    joins=[ports.c.network_id == networks.c.id, addresses.c.port_id == ports.c.id],
    columns=[ports.c.host, ports.c.written, networks.c.mtu, addresses.c.address],
    labels=[ports.c.host],
)

#: Everything that the source publishes, in a single query.
BARE_QUERY = """
    SELECT ports.id, host, written, mtu, address FROM ports
    JOIN networks ON networks.id = network_id JOIN addresses ON port_id = ports.id"""


def new_engine(url):
    engine = sa.create_engine(url)
    if engine.name == "sqlite":
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
    return engine


class Relay:
    def __init__(self, url, database):
        self._relay = sql.publish(pyamqprpc.connect(url), new_engine(database), source)


class Agent:
    """Follows every port."""

    def __init__(self, url):
        self._bus = pyamqprpc.connect(url)
        self._lags = []

    def follow(self):
        self._watch = self._bus.watch("ports", on_change=self._on_change, everything=True)
        wait_for(self._watch.wait_handled, "the first sync")

    def _on_change(self, change):
        self._lags.append(time.monotonic() - change.new.data["written"])

    def take_lags(self, count):
        wait_for(lambda: len(self._lags) >= count, f"{count} changes", pause=0.005)
        lags = self._lags
        self._lags = []
        return lags
