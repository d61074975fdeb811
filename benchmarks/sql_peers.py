"""The table of the section ``relay``, and the processes that relay and watch it."""

import time

import sqlalchemy as sa

import pyamqprpc
from pyamqprpc import sql

from .meter import wait_for

HOSTS = 100

ports = sa.Table(
    "ports",
    sa.MetaData(),
    sa.Column("id", sa.Uuid, primary_key=True),
    sa.Column("number", sa.Integer, unique=True),
    sa.Column("host", sa.Text, index=True),
    sa.Column("network_id", sa.Uuid),
    sa.Column("name", sa.Text),
    sa.Column("addresses", sa.JSON),
    sa.Column("created", sa.DateTime(timezone=True)),
    sa.Column("written", sa.Double),  # the monotonic time just before the last write
)
source = sql.Source("ports", ports.c.id, columns=ports.c, labels=[ports.c.host, ports.c.network_id])

FILL = f"""
    INSERT INTO ports SELECT gen_random_uuid(), n, 'host' || n % {HOSTS}, md5((n % 50)::text)::uuid,
        'port ' || n, json_build_array('10.0.' || n / 250 % 250 || '.' || n % 250), now(), 0
    FROM generate_series(1, {{rows}}) AS n"""


class Relay:
    def __init__(self, url, database):
        self._bus = pyamqprpc.connect(url)
        self._engine = sa.create_engine(database)

    def install(self):
        sql.install(self._engine, source)

    def start(self):
        sql.publish(self._bus, self._engine, source)


class Agent:
    """Follows some hosts, or with none every port."""

    def __init__(self, url, hosts):
        self._lags = []
        bus = pyamqprpc.connect(url)
        self._watch = bus.watch("ports", on_change=self._on_change, everything=not hosts)
        for number in range(hosts):
            self._watch.subscribe(host=f"host{number}")
        wait_for(self._watch.wait_handled, "the first sync")
        self._lags.clear()

    def _on_change(self, change):
        self._lags.append(time.monotonic() - change.new.data["written"])

    def take_lags(self, count):
        wait_for(lambda: len(self._lags) >= count, f"{count} changes")
        lags = self._lags
        self._lags = []
        return lags
