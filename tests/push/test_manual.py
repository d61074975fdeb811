"""The manual's recipes, run as they are printed."""

import io
import logging
from dataclasses import make_dataclass
from types import SimpleNamespace

import pyamqprpc
from pyamqprpc.testing import FakeSource
from tests.kit import wait_until
from tests.manual import run_example

from .kit import settle, wait_for_rest


def test_the_watch_that_replaces_a_polling_loop_drives_the_firewall(scene):
    source = scene.source
    applied = []
    publisher = scene.connect().publisher("securitygroups", fetch=source.fetch)
    source.put("web", [80])
    firewall = SimpleNamespace(apply=lambda id, rules: applied.append(rules))
    agent = run_example("howto/publish", "port_added", bus=scene.agent, firewall=firewall)
    agent.port_added({"security_groups": ["web"]})
    settle(agent.watch)
    wait_until(lambda: applied == [[80]])
    publisher.update(source.put("web", [443]))
    wait_until(lambda: applied == [[80], [443]])
    del source.rows["web"]
    publisher.delete("web")
    wait_until(lambda: applied == [[80], [443], []])
    publisher.update(source.put("web", [22]))
    wait_until(lambda: applied[3:] == [[22]])
    agent.port_removed({"security_groups": ["web"]})
    wait_until(lambda: applied[3:] == [[22], []])
    assert agent.watch.snapshot() == {}


def test_the_opening_example_of_watches_plugs_its_hosts_ports_and_unplugs_leftovers(memory_bus):
    groups = FakeSource(memory_bus, "groups")
    ports = FakeSource(memory_bus, "ports")
    groups.put("web", {"port": 80})
    for host in ("h1", "h2"):
        ports.put(f"on {host}", {"group_ids": ["web"]}, host=host)
    plugged = {"on h2": [], "deleted": []}

    def plug(port, groups):
        plugged[port.id] = [group.data.port for group in groups]

    run_example(
        "topics/watches",
        "plugged_ports",
        bus=memory_bus,
        Group=make_dataclass("Group", [("port", int)]),
        Port=make_dataclass("Port", [("group_ids", list[str])]),
        plug=plug,
        unplug=plugged.pop,
        plugged_ports=lambda: ["on h2", "deleted"],
    )
    wait_for_rest(memory_bus)
    assert plugged == {"on h1": [80]}


def test_the_manuals_filter_names_the_resource_in_a_handlers_log_lines(memory_bus, monkeypatch):
    lines = io.StringIO()
    handler = logging.StreamHandler(lines)
    handler.setFormatter(logging.Formatter("%(resource)s %(message)s"))
    log = logging.getLogger("agent")
    monkeypatch.setattr(log, "handlers", [handler])
    run_example("topics/watches", "name_resource", pyamqprpc=pyamqprpc, log_handler=handler)
    FakeSource(memory_bus, "ports").put(7, None)
    memory_bus.watch("ports", on_change=lambda change: log.warning("plugged"), everything=True)
    wait_for_rest(memory_bus)
    log.warning("done")
    assert lines.getvalue() == "ports/7 plugged\n- done\n"
