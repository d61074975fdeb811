"""Usage: python agent.py HOST

Asks server.py for this host's ports, and watches only the security groups that they use.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import generate_latest

import pyamqprpc


class Agent:
    def __init__(self, bus, host):
        self.host = host
        self.network = bus.client("example-network")
        self.groups = bus.watch("securitygroups", on_change=self.reload_firewall)

    def start(self):
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(self.plug, self.network.call("list_ports", host=self.host)))

    def plug(self, port_id):
        port = self.network.call("get_port", port_id=port_id)
        self.groups.subscribe(port["group"])

    def reload_firewall(self, change):
        what = f"allows {', '.join(change.new.data)}" if change.new else "was deleted"
        say(f"{self.host}: {change.id} {what}")

    @pyamqprpc.rpc(idempotent=True)
    def report(self):
        """Lets the demo look inside."""
        self.groups.wait_synced()
        cache = {id: [group.revision, group.data] for id, group in self.groups.snapshot().items()}
        return {"cache": cache, "metrics": generate_latest().decode()}


def say(line):
    print(line + "\n", end="", flush=True)  # one write, so that two threads' lines do not mix


if __name__ == "__main__":
    with pyamqprpc.connect(exchange="example") as bus:
        agent = Agent(bus, host=sys.argv[1])
        agent.start()
        bus.serve("example-agents", agent, server=agent.host)
        say("ready")
        bus.wait()
