"""Usage: NETWORK_TOKEN=... python agent.py HOST FOLDER

Keeps a file in FOLDER for each port on its host, with what the port's security group allows. It may
start before the server, and outlives any outage.
"""

import sys
from pathlib import Path
from urllib.parse import quote, unquote

from api import EXCHANGE, PortConfig, add_token

import pyamqprpc


def start(bus: pyamqprpc.Bus, host: str, folder: Path) -> pyamqprpc.Watch[PortConfig]:
    def apply(change: pyamqprpc.Change[PortConfig]) -> None:
        """If this raises, say for a full disk, it is logged and run again."""
        file = folder / f"{quote(change.id, safe='')}.port"
        if change.new is None:
            file.unlink(missing_ok=True)
            return
        port = change.new.data
        file.write_text(f"{port.name} in {port.group} allows {port.open_ports}\n")

    ports = bus.watch("ports", model=PortConfig, on_change=apply, workers=8)
    ports.subscribe(host=host)  # This includes ports that are made or moved here later.
    left_by_an_earlier_run = [unquote(file.stem) for file in folder.glob("*.port")]
    ports.revisit(*left_by_an_earlier_run)
    return ports


if __name__ == "__main__":
    with pyamqprpc.connect(exchange=EXCHANGE, client_middleware=[add_token]) as bus:
        ports = start(bus, sys.argv[1], Path(sys.argv[2]))
        while not ports.wait_handled():
            print("waiting for the server", file=sys.stderr)
        print("in sync", flush=True)
        bus.wait()
