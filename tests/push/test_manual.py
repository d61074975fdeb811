"""The manual's recipes, run as they are printed."""

import re
import textwrap
from pathlib import Path
from types import SimpleNamespace

import sqlalchemy

from tests.kit import wait_until

from .scene import settle

PAGE = Path(__file__).parents[2] / "docs" / "watches.rst"


def run_example(containing, **names):
    blocks = re.findall(r"code-block:: python\n((?:\n|    .*\n)+)", PAGE.read_text())
    (block,) = [block for block in blocks if containing in block]
    exec(textwrap.dedent(block), names)
    return SimpleNamespace(**names)


def test_sqlalchemy_commits_reach_the_firewall_and_rollbacks_do_not(scene, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db")
    server = run_example("sessionmaker", bus=scene.connect(), engine=engine, __name__=__name__)
    server.Base.metadata.create_all(engine)
    applied = []
    firewall = SimpleNamespace(apply=lambda id, rules: applied.append(rules))
    agent = run_example("port_added", bus=scene.agent, firewall=firewall)
    agent.port_added({"security_groups": ["web"]})
    settle(agent.watch)

    with server.Session.begin() as session:
        session.add(server.Group(id="web", rules=[80]))
    wait_until(lambda: applied == [[80]])
    with server.Session() as session:
        session.get(server.Group, "web").rules = ["rolled back"]
        session.flush()
    with server.Session.begin() as session:
        group = session.get(server.Group, "web")
        group.rules = [443]
        savepoint = session.begin_nested()
        group.rules = ["rolled back"]
        session.flush()
        savepoint.rollback()
    wait_until(lambda: applied == [[80], [443]])
    with server.Session.begin() as session:
        session.delete(session.get(server.Group, "web"))
    wait_until(lambda: applied == [[80], [443], []])
    engine.dispose()
