"""The demo runs, and does what it says."""

import shutil
import signal

import pytest
import sqlalchemy as sa

from tests.kit import wait_until
from tests.kit.postgres import Postgres
from tests.manual import EXAMPLES

DEMO = EXAMPLES / "control_plane/demo.py"


def check_demo(demo):
    lines = [line.strip() for line in demo.readlines(120)]
    assert (demo.wait(), demo.stderr) == (0, "")
    assert len(lines) <= 30
    assert "a stream lists ['blog', 'orders', 'shop']" in lines
    assert "host-2: orders in db allows [6432]; shop in web allows [80, 443]" in lines
    assert lines[-2:] == [
        "host-1: blog in web allows [80, 443]",
        "host-2: shop in web allows [80, 443]",
    ]


def test_the_demo_keeps_agents_right_through_a_move_a_cut_and_a_restart(spawn, admin):
    check_demo(spawn(DEMO))
    wait_until(lambda: not admin.connections())


@pytest.mark.slow
def test_the_demo_runs_on_postgresql_and_leaves_no_table(spawn):
    with Postgres() as postgres:
        url = postgres.url()
        check_demo(spawn(DEMO, url))
        engine = sa.create_engine(url, poolclass=sa.NullPool)
        assert sa.inspect(engine).get_table_names() == []


@pytest.mark.slow
def test_the_demo_fails_if_an_agent_differs_from_the_database(spawn, tmp_path):
    agent = shutil.copytree(DEMO.parent, tmp_path / "copy") / "agent.py"
    agent.write_text(agent.read_text().replace("open_ports}", "open_ports[:1]}"))
    demo = spawn(agent.with_name("demo.py"))
    assert demo.readlines(120)[-1].startswith("4. ")
    assert (demo.wait(), demo.stderr) == (1, "The agents did not get what they should.\n")


def test_ctrl_c_ends_the_demo_and_all_that_it_started(spawn, admin):
    demo = spawn(DEMO)
    demo.expect("3. ", 90)
    demo.signal(signal.SIGINT)
    assert (demo.wait(), demo.stderr) == (130, "")
    wait_until(lambda: not admin.connections())
