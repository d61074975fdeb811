"""The manual's recipes, run as they are printed."""

from types import SimpleNamespace

from tests.kit import wait_until
from tests.manual import run_example

from .scene import settle


def test_the_watch_that_replaces_a_polling_loop_drives_the_firewall(scene):
    source, applied = scene.source, []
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
    agent.port_removed({"security_groups": ["web"]})
    assert agent.watch.snapshot() == {}
