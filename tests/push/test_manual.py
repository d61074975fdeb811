"""The manual's recipes, run as they are printed."""

import re
import textwrap
from pathlib import Path
from types import SimpleNamespace

from tests.kit import wait_until

from .scene import settle

DOCS = Path(__file__).parents[2] / "docs"


def printed(page, containing):
    """The page's one block of code that contains this text."""
    blocks = re.findall(r"code-block:: \w+\n((?:\n|    .*\n)+)", (DOCS / f"{page}.rst").read_text())
    (block,) = [block for block in blocks if containing in block]
    return textwrap.dedent(block)


def run_example(page, containing, **names):
    exec(printed(page, containing), names)
    return SimpleNamespace(**names)


def test_the_watch_that_replaces_a_polling_loop_drives_the_firewall(scene):
    source, applied = scene.source, []
    publisher = scene.connect().publisher("securitygroups", fetch=source.fetch)
    source.put("web", [80])
    firewall = SimpleNamespace(apply=lambda id, rules: applied.append(rules))
    agent = run_example("watches", "port_added", bus=scene.agent, firewall=firewall)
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
