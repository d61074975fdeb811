"""Usage: NETWORK_TOKEN=... DATABASE_URL=... python server.py

The methods only commit. Triggers and a relay bring every commit to the agents, whoever made it.
"""

import hmac
import os
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID, uuid4

import sqlalchemy as sa
from api import EXCHANGE, Network, Port, PortNotFound

import pyamqprpc
from pyamqprpc import sql

tables = sa.MetaData()
ports = sa.Table(
    "example_ports",
    tables,
    sa.Column("id", sa.Uuid, primary_key=True, default=uuid4),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("host", sa.Text, index=True),
    sa.Column("group_id", sa.Text, nullable=False, index=True),
)
groups = sa.Table("example_groups", tables, sa.Column("id", sa.Text, primary_key=True))
rules = sa.Table(
    "example_rules",
    tables,
    sa.Column("group_id", sa.ForeignKey(groups.c.id), primary_key=True),
    sa.Column("port", sa.Integer, primary_key=True),
)


class NetworkService(Network):
    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine

    def create_port(self, name: str, group_id: str) -> Port:
        return self.change(ports.insert().values(name=name, group_id=group_id))

    def bind_port(self, port_id: UUID, host: str) -> Port:
        return self.change(ports.update().where(ports.c.id == port_id).values(host=host))

    def delete_port(self, port_id: UUID) -> None:
        self.change(ports.delete().where(ports.c.id == port_id))

    def list_ports(self) -> Iterator[Port]:
        with self.engine.connect() as db:
            yield from (Port(*row) for row in db.execute(ports.select().order_by(ports.c.name)))

    def change(self, statement: sa.Insert | sa.Update | sa.Delete) -> Port:
        with self.engine.begin() as db:
            row = db.execute(statement.returning(ports)).first()
        if row is None:
            raise PortNotFound("there is no such port")
        return Port(*row)


SOURCE = sql.Source(
    "ports",
    ports.c.id,
    joins=[ports.c.group_id == groups.c.id, rules.c.group_id == groups.c.id],
    columns=[ports.c.name, groups.c.id.label("group"), rules.c.port.label("open_ports")],
    labels=[ports.c.host],
)


@contextmanager
def check_token(request: pyamqprpc.Request) -> Iterator[None]:
    token = str(request.context.get("token")).encode(errors="replace")
    if not hmac.compare_digest(token, os.environ["NETWORK_TOKEN"].encode()):
        raise PermissionError("bad token")
    yield


if __name__ == "__main__":
    engine = sa.create_engine(os.environ["DATABASE_URL"])
    tables.create_all(engine)
    sql.install(engine, SOURCE)
    with pyamqprpc.connect(exchange=EXCHANGE, server_middleware=[check_token]) as bus:
        sql.publish(bus, engine, SOURCE)
        bus.serve("example-network", NetworkService(engine), raises=[PermissionError])
        print("serving", flush=True)
        bus.wait()
