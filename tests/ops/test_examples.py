"""Everything in examples/ runs, and does what it says."""

import json
import os
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request

import pytest
import sqlalchemy as sa

from tests.kit import metric, wait_until
from tests.kit.child import ROOT
from tests.kit.postgres import Postgres

from .scrape import Scrape, fetch

EXAMPLES = ROOT / "examples"
DEMO = EXAMPLES / "control_plane/demo.py"


def check_demo(demo):
    lines = [line.strip() for line in demo.readlines(120)]
    assert (demo.wait(), demo.stderr) == (0, "")
    assert len(lines) <= 30
    assert "a stream lists ['blog', 'orders', 'shop']" in lines
    assert "host-2: db allows [6432]; orders in db; shop in web; web allows [80, 443]" in lines
    assert lines[-2:] == [
        "host-1: blog in web; web allows [80, 443]",
        "host-2: shop in web; web allows [80, 443]",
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
    agent.write_text(agent.read_text().replace("{open_ports}", "{open_ports[:1]}"))
    demo = spawn(agent.with_name("demo.py"))
    assert demo.readlines(120)[-1].startswith("4. ")
    assert (demo.wait(), demo.stderr) == (1, "The agents did not get what they should.\n")


def test_ctrl_c_ends_the_demo_and_all_that_it_started(spawn, admin):
    demo = spawn(DEMO)
    demo.expect("3. ", 90)
    demo.signal(signal.SIGINT)
    assert (demo.wait(), demo.stderr) == (130, "")
    wait_until(lambda: not admin.connections())


@pytest.fixture
def start_server(spawn, tmp_path):
    def start():
        database = tmp_path / "network.db"
        with closing(sqlite3.connect(database)) as db:
            db.executescript("""
                CREATE TABLE groups (id, revision, rules);
                INSERT INTO groups VALUES ('web', 1, '["tcp/80"]'), ('db', 1, '["tcp/5432"]');
                CREATE TABLE ports (id, host, group_id);
                INSERT INTO ports VALUES ('a', 'h1', 'web'), ('b', 'h1', 'web'), ('c', 'h2', 'db');
            """)
        spawn(EXAMPLES / "server.py", database).expect("serving")

    return start


def test_the_long_running_agent_keeps_its_files_right(
    spawn, start_server, amqp_connect, amqp_link, tmp_path, port
):
    folder = tmp_path / "rules"
    folder.mkdir()
    (folder / "left-behind.rules").touch()

    def files_become(**wanted):
        def files():
            try:
                return {file.stem: file.read_text() for file in folder.glob("*.rules")}
            except FileNotFoundError:
                return None

        wait_until(lambda: files() == wanted)

    script = EXAMPLES / "long_running_agent.py"
    process = spawn(script, "h1", folder, port, env={"PYAMQPRPC_URL": amqp_link.url})
    wait_until(lambda: "Unavailable" in process.stderr)
    start_server()
    files_become(web="allow tcp/80\n")

    bus = amqp_connect(exchange="example")
    agent, network = bus.client("example-hosts", server="h1"), bus.client("example-network")
    agent.call("plug", port_id="c")
    agent.call("unplug", port_id="a")
    files_become(web="allow tcp/80\n", db="allow tcp/5432\n")
    with amqp_link.outage():
        network.call("set_rules", group_id="web", rules=["tcp/443"])
        network.call("delete_group", group_id="db")
    files_become(web="allow tcp/443\n")
    agent.call("unplug", port_id="b")
    files_become()
    assert metric(Scrape(port), "resyncs_total", reason="reconnect") == 1

    process.terminate()
    assert process.wait() == 0
    assert "Traceback" not in process.stderr


def http(port, path, body=None):
    request = Request(
        f"http://127.0.0.1:{port}{path}",
        data=body and json.dumps(body).encode(),
        headers={"Content-Type": "application/json"},
        method="PUT" if body else "GET",
    )
    try:
        response = fetch(request, timeout=30)
    except HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


@pytest.fixture
def start_gunicorn(spawn, tmp_path, port):
    def start(database, **env):
        env |= {"DATABASE_URL": database}
        assert spawn(EXAMPLES / "flask_app.py", env={"DATABASE_URL": database}).wait() == 0
        env["HOME"] = env["XDG_RUNTIME_DIR"] = str(tmp_path)  # for gunicorn's control socket
        command = ["-m", "gunicorn", "-b", f"127.0.0.1:{port}", "flask_app:app"]
        return spawn(command, env=env, cwd=EXAMPLES)

    return start


def booted_workers(gunicorn):
    lines = gunicorn.stderr.splitlines()
    return [int(line.split()[-1]) for line in lines if "Booting worker" in line]


def database_sockets(pid, port):
    """The process's connections to this port."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{port:04X}")}
    try:
        return sockets & {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    except FileNotFoundError:  # it has ended, or has just closed a file
        return None


def test_preloaded_gunicorn_shares_no_database_connection_and_its_workers_relay(
    start_gunicorn, amqp_connect, port
):
    def put(number):
        return http(port, f"/hosts/h{number}", {"rack": f"r{number % 2}"})

    def put_all():
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(put, range(60)))
        assert answers == [(200, {"name": f"h{n}", "rack": f"r{n % 2}"}) for n in range(60)]

    with Postgres() as postgres:
        gunicorn = start_gunicorn(postgres.url())
        watch = amqp_connect(exchange="example").watch("hosts")
        watch.subscribe(rack="r0")
        assert watch.wait_synced()
        put_all()
        wait_until(lambda: len(watch.snapshot()) == 30)

        # Workers that are forked after fetches were answered, the first while the database is down.
        first = booted_workers(gunicorn)
        postgres.stop()
        gunicorn.signal(signal.SIGHUP)
        wait_until(lambda: "the database is out of reach" in gunicorn.stderr)
        wait_until(lambda: all(f"exiting (pid: {pid})" in gunicorn.stderr for pid in first))
        postgres.start()
        before = watch.snapshot()
        put_all()
        wait_until(lambda: all(watch.get(id).revision > before[id].revision for id in before))
        wait_until(lambda: database_sockets(gunicorn.pid, postgres.port) == set())
        wait_until(
            lambda: all(database_sockets(p, postgres.port) for p in booted_workers(gunicorn)[-2:])
        )
        gunicorn.terminate()
        assert gunicorn.wait(60) == 0


def test_flask_under_preloaded_gunicorn_answers_and_sums_its_workers_metrics(
    start_gunicorn, start_server, admin, amqp_link, tmp_path, port
):
    shared = tmp_path / "metrics"
    shared.mkdir()
    env = {"PYAMQPRPC_URL": amqp_link.url, "PROMETHEUS_MULTIPROC_DIR": str(shared)}
    gunicorn = start_gunicorn(f"sqlite:///{tmp_path}/hosts.db", **env)

    def workers():
        return booted_workers(gunicorn)

    def reply_queues():
        return [queue for queue in admin.queues() if queue["name"].startswith("reply_")]

    def calls(outcome):
        return metric(Scrape(port), "client_call_duration_seconds_count", outcome=outcome)

    wait_until(lambda: len(workers()) == 2)
    wait_until(lambda: len(admin.connections()) == 3)
    wait_until(lambda: metric(Scrape(port), "connected") == 1)
    wait_until(lambda: 'pyamqprpc_relay_backlog{type="hosts"} 0' in Scrape(port).text)
    assert http(port, "/ports/a")[0] == 503
    start_server()
    assert http(port, "/ports/nowhere") == (404, {"error": "there is no port nowhere"})
    assert http(port, "/groups/web", ["tcp/443"]) == (200, {"revision": 2})

    # With one worker stopped, the other takes every request.
    for idle in workers():
        os.kill(idle, signal.SIGSTOP)
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda id: http(port, f"/ports/{id}")[1]["id"], "abc" * 20)
            assert "".join(answers) == "abc" * 20
        os.kill(idle, signal.SIGCONT)
    assert (calls("ok"), calls("remote_error"), calls("unroutable")) == (121, 1, 1)
    assert len(reply_queues()) == 2
    assert metric(Scrape(port), "build_info") == 1

    with amqp_link.outage():
        wait_until(lambda: metric(Scrape(port), "connected") == 0)
        wait_until(lambda: gunicorn.stderr.count("lost the connection") == 3)
        # It dies disconnected, and must not keep the gauge down, nor take its counts along.
        victim = workers()[0]
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: len(workers()) == 3)
    wait_until(lambda: metric(Scrape(port), "reconnects_total") == 2)
    wait_until(lambda: metric(Scrape(port), "connected") == 1)
    assert not list(shared.glob(f"gauge_*_{victim}.db"))
    assert calls("ok") == 121

    gunicorn.terminate()
    assert gunicorn.wait(60) == 0
    assert "Traceback" not in gunicorn.stderr
    assert len(reply_queues()) == 1  # the killed worker's, which expires
