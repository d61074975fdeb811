"""Usage: python long_running_agent.py HOST FOLDER METRICS_PORT

An agent for server.py as a service manager would run it. It keeps a file in FOLDER for each
security group that its ports use. It may start before the server, outlives any outage, and stops
on SIGTERM. To probe it, and to give it another port:

    pyamqprpc --exchange example ping example-hosts --server HOST
    pyamqprpc --exchange example call example-hosts plug port_id=PORT --server HOST
"""

import logging
import sys
import threading
from pathlib import Path
from urllib.parse import quote

import tenacity
from prometheus_client import start_http_server

import pyamqprpc
from pyamqprpc import rpc

log = logging.getLogger("agent")


class Agent:
    def __init__(self, bus, host, folder):
        self.host = host
        self.folder = folder
        self.network = bus.client("example-network", idempotent=True, timeout=10)
        self.lock = threading.Lock()  # guards `ports` and the files
        self.ports = {}  # the group of each
        self.groups = bus.watch("securitygroups", on_change=self.on_change)

    @tenacity.retry(
        wait=tenacity.wait_random_exponential(max=10),
        retry=tenacity.retry_if_not_exception_type(pyamqprpc.Closed),
        before_sleep=tenacity.before_sleep_log(log, logging.WARNING),
    )
    def start(self):
        for port_id in self.network.call("list_ports", host=self.host):
            self.plug(port_id)
        while not self.groups.wait_handled():
            log.warning("the security groups are not yet all applied")
        with self.lock:  # on_change knows nothing of what an earlier run left behind
            wanted = {self.file(group) for group in self.groups.snapshot()}
            for file in set(self.folder.glob("*.rules")) - wanted:
                file.unlink()
        log.info("in sync")

    @rpc(idempotent=True)
    def plug(self, port_id):
        group = self.network.call("get_port", port_id=port_id)["group"]
        with self.lock:
            if port_id not in self.ports:
                self.ports[port_id] = group
                self.groups.subscribe(group)  # subscriptions are counted: one for each port

    @rpc(idempotent=True)
    def unplug(self, port_id):
        with self.lock:
            if group := self.ports.pop(port_id, None):
                self.groups.unsubscribe(group)
                if group not in self.ports.values():
                    self.file(group).unlink(missing_ok=True)

    def on_change(self, change):
        """If this raises, say for a full disk, it is logged and tried again."""
        with self.lock:
            if change.new and change.id in self.ports.values():
                draft = self.folder / "draft"
                draft.write_text("".join(f"allow {rule}\n" for rule in change.new.data))
                draft.replace(self.file(change.id))
            else:
                self.file(change.id).unlink(missing_ok=True)

    def file(self, group):
        return self.folder / f"{quote(group, safe='')}.rules"


if __name__ == "__main__":
    host, folder, metrics_port = sys.argv[1:]
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    log.setLevel(logging.INFO)
    start_http_server(int(metrics_port), "127.0.0.1")
    with pyamqprpc.connect(exchange="example", name=host) as bus:
        agent = Agent(bus, host, Path(folder))
        bus.serve("example-hosts", agent, server=host)
        threading.Thread(target=agent.start, daemon=True).start()
        bus.wait()
