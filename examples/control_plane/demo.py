"""Runs server.py and two copies of agent.py on the broker at $PYAMQPRPC_URL, and narrates.

``make demo`` provides the broker. The database is SQLite, or that of a URL as the argument.
The exit status is 1 if the agents' files do not come to equal the database.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import uuid4

import sqlalchemy as sa
from api import EXCHANGE, Network, PortNotFound, add_token
from server import SOURCE, ports, rules, tables

import pyamqprpc
from pyamqprpc import sql
from pyamqprpc.testing import Proxy

HOSTS = ["host-1", "host-2"]
PATIENCE = 30  # seconds for each step, which takes a few at most


class Demo:
    def __init__(self, cleanup: ExitStack, url: str, database: str | None) -> None:
        self.cleanup = cleanup
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        database = database or f"sqlite:///{self.folder}/network.db"
        os.environ.update(NETWORK_TOKEN=secrets.token_hex(), DATABASE_URL=database)
        self.engine = sa.create_engine(database)
        self.url = url
        self.link = cleanup.enter_context(Proxy(url))
        bus = pyamqprpc.connect(url, exchange=EXCHANGE, client_middleware=[add_token])
        self.network = cleanup.enter_context(bus).client("example-network")

    def run(self) -> None:
        network = self.network
        print(f"1. A server keeps ports and security groups in {self.engine.name}.")
        tables.create_all(self.engine, checkfirst=False)  # never take over a table that is there
        self.cleanup.callback(tables.drop_all, self.engine)
        self.cleanup.callback(sql.uninstall, self.engine, SOURCE)
        self.execute("INSERT INTO example_groups VALUES ('web'), ('db')")
        self.execute("INSERT INTO example_rules VALUES ('web', 80), ('db', 5432)")
        self.start(self.url, "server.py")
        shop = network.call(Network.create_port, "shop", group_id="web")
        blog = network.call(Network.create_port, "blog", group_id="web")
        orders = network.call(Network.create_port, "orders", group_id="db")
        for port, host in (shop, "host-1"), (blog, "host-1"), (orders, "host-2"):
            network.call(Network.bind_port, port.id, host)
        print("     a stream lists", [port.name for port in network.stream(Network.list_ports)])
        try:
            network.call(Network.bind_port, uuid4(), "host-1")
        except PortNotFound as error:
            print(f"     binding a made-up port raises {error!r}")

        print("2. An agent on each host follows that host's ports, with their groups' rules.")
        agents = {host: self.start_agent(host) for host in HOSTS}
        self.show()

        print("3. The port 'shop' moves to host-2.")
        network.call(Network.bind_port, shop.id, "host-2")
        self.show()

        print("4. Somebody adds a rule in raw SQL.")
        self.execute("INSERT INTO example_rules VALUES ('web', 443)")
        self.show()

        print("5. The agents' link is cut. Meanwhile a rule of 'db' changes.")
        with self.link.outage():
            self.execute("UPDATE example_rules SET port = 6432 WHERE group_id = 'db'")
            time.sleep(0.5)  # so that its event finds nobody
        self.show()

        print("6. The agent of host-2 is killed, 'orders' is deleted, and the agent restarts.")
        agents["host-2"].kill()
        network.call(Network.delete_port, orders.id)
        self.start_agent("host-2")
        self.show()

    def execute(self, statement: str) -> None:
        with self.engine.begin() as db:
            db.exec_driver_sql(statement)

    def start_agent(self, host: str) -> "subprocess.Popen[str]":
        (self.folder / host).mkdir(exist_ok=True)
        return self.start(self.link.url, "agent.py", host, str(self.folder / host))

    def start(self, url: str, script: str, *args: str) -> "subprocess.Popen[str]":
        """Start a program, and wait for its first line."""
        # Its warnings about the cut would only repeat the narration.
        log = self.cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [sys.executable, str(Path(__file__).with_name(script)), *args]
        env = os.environ | {"PYAMQPRPC_URL": url}
        process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log, text=True)
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.terminate)
        signal.alarm(PATIENCE)
        if not (process.stdout and process.stdout.readline()):
            log.seek(0)
            sys.exit(f"{script} ended:\n{log.read()}")
        return process

    def show(self) -> None:
        """Wait until each host's files say what the database does, and print them."""
        signal.alarm(PATIENCE)
        for host in HOSTS:
            wanted = self.wanted(host)
            while self.files(host) != wanted:
                time.sleep(0.02)
            print(f"     {host}: {'; '.join(wanted)}")

    def files(self, host: str) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(file.read_text().strip() for file in (self.folder / host).iterdir())
        return []

    def wanted(self, host: str) -> list[str]:
        lines = []
        with self.engine.connect() as db:
            for port in db.execute(ports.select().where(ports.c.host == host)).all():
                query = sa.select(rules.c.port).where(rules.c.group_id == port.group_id)
                lines.append(f"{port.name} in {port.group_id} allows {sorted(db.scalars(query))}")
        return sorted(lines)


def main() -> int | str:
    url = os.environ.get("PYAMQPRPC_URL")
    if not url or not url.startswith("amqp://") or "," in url.rpartition("@")[2]:
        return "Run `make demo`, or set PYAMQPRPC_URL to one amqp:// URL, with no TLS."
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("The agents did not get what they should."))
    try:
        with ExitStack() as cleanup:
            Demo(cleanup, url, next(iter(sys.argv[1:]), None)).run()
            signal.alarm(0)
    except (pyamqprpc.Error, sa.exc.SQLAlchemyError) as error:
        return f"{type(error).__name__}: {error}"
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # from `| head`
        os._exit(141)
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.exit(main())
