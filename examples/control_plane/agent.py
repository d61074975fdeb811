"""Usage: NETWORK_TOKEN=... python agent.py HOST FOLDER

Keeps a file in FOLDER for each port on its host, and for each security group of those ports. It may
start before the server, and outlives any outage.
"""

import sys
from pathlib import Path
from urllib.parse import quote

from api import EXCHANGE, Group, Port, add_token

import pyamqprpc
from pyamqprpc import Change


class Agent:
    def __init__(self, bus: pyamqprpc.Bus, host: str, folder: Path) -> None:
        self.folder = folder
        self.groups = bus.watch(
            "groups", model=Group, on_change=self.apply_group, report_unsubscribed=True
        )
        self.ports = bus.watch("ports", model=Port, on_change=self.apply_port)
        self.ports.subscribe(host=host)  # also ports that are made or moved here later

    def apply_port(self, change: Change[Port]) -> None:
        """If this raises, say for a full disk, it is logged and tried again."""
        if change.new:
            port = change.new.data
            self.file(change.id, "port").write_text(f"{port.name} in {port.group_id}\n")
            self.groups.subscribe(port.group_id)  # subscriptions are counted: one for each port
        else:
            self.file(change.id, "port").unlink(missing_ok=True)
        if change.old:
            self.groups.unsubscribe(change.old.data.group_id)

    def apply_group(self, change: Change[Group]) -> None:
        if change.new:
            rules = f"{change.id} allows {change.new.data.open_ports}\n"
            self.file(change.id, "group").write_text(rules)
        else:  # it was deleted, or its last port has gone
            self.file(change.id, "group").unlink(missing_ok=True)

    def remove_leftovers(self) -> None:
        """Remove the files of what vanished while no agent was running."""
        found = set(self.folder.iterdir())  # first, so that no file of a new port is among them
        while not (self.ports.wait_handled() and self.groups.wait_handled()):
            print("waiting for the server", file=sys.stderr)
        found -= {self.file(id, "port") for id in self.ports.snapshot()}
        found -= {self.file(id, "group") for id in self.groups.snapshot()}
        for file in found:
            file.unlink(missing_ok=True)

    def file(self, id: str, kind: str) -> Path:
        return self.folder / f"{quote(id, safe='')}.{kind}"


if __name__ == "__main__":
    with pyamqprpc.connect(exchange=EXCHANGE, client_middleware=[add_token]) as bus:
        Agent(bus, sys.argv[1], Path(sys.argv[2])).remove_leftovers()
        print("in sync", flush=True)
        bus.wait()
