"""The command line. What involves no signal or pipe runs in this process, to save time."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

import pyamqprpc
from pyamqprpc import Resource, rpc
from pyamqprpc._cli import main
from tests.kit import metric, wait_until
from tests.kit.child import ROOT

from .scrape import Scrape

CLI = ["-m", "pyamqprpc"]


class Tools:
    def __init__(self, name):
        self.name = name
        self.notes = queue.Queue()
        self.release = threading.Event()

    @rpc
    def echo(self, **args):
        return args

    @rpc
    def who(self):
        return self.name

    @rpc
    def note(self, text):
        self.notes.put(text)

    @rpc
    def fail(self):
        raise ValueError("two\nlines \x1b[2J")

    @rpc
    def hang(self):
        self.notes.put("hanging")
        self.release.wait(60)


@pytest.fixture
def tools(amqp_connect):
    tools = Tools("a")
    amqp_connect().serve("tools", tools, server="a", version="1.2")
    yield tools
    tools.release.set()


@pytest.fixture
def run(amqp_url, monkeypatch, capfd):
    """Gives the exit status, and the JSON printed or else the one line of error."""
    monkeypatch.setenv("PYAMQPRPC_URL", amqp_url)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)

    def run(line, *words):
        status = main([*line.split(), *words])
        out, err = capfd.readouterr()
        if status == 0:
            assert err == ""
            return status, json.loads(out) if out else None
        assert out == ""
        assert err.startswith("pyamqprpc: ")
        assert err.removesuffix("\n").isprintable()
        return status, err

    return run


def test_a_value_is_json_if_it_parses_and_text_otherwise(tools, run):
    typed = {
        "1": 1,
        "-1.5": -1.5,
        "true": True,
        "null": None,
        '"7"': "7",
        '{"a": [1, "b"]}': {"a": [1, "b"]},
        "12345678901234567890123": 12345678901234567890123,
    }
    text = ["", "web", "a=b", "007", "10.0.0.1", "NaN", "-Infinity", "123e4567", "[1,", "zoë ☃"]
    typed |= {each: each for each in text}
    words = [f"v{n}={each}" for n, each in enumerate(typed)]
    status, result = run("call tools echo", *words)
    assert status == 0
    assert [(type(v), v) for v in result.values()] == [(type(v), v) for v in typed.values()]


def test_options_go_anywhere_and_never_clash_with_arguments(amqp_connect, amqp_url, run):
    amqp_connect(exchange="other").serve("tools", Tools("a"), namespace="n", version="2.1")
    assert run(
        f"--exchange other call tools --url {amqp_url} echo method=1 --version 2.1 timeout=2 "
        "--namespace n self_=3"
    ) == (0, {"method": 1, "timeout": 2, "self_": 3})


def test_the_command_addresses_one_server_or_casts_to_all(tools, amqp_connect, run):
    other = Tools("b")
    amqp_connect().serve("tools", other, server="b")
    assert [run(f"call tools who --server {name}")[1] for name in "bbaa"] == list("bbaa")
    assert run("cast tools note text=one --server b") == (0, None)
    assert other.notes.get(timeout=30) == "one"
    assert run("cast tools note text=all --fanout") == (0, None)
    assert [each.notes.get(timeout=30) for each in (tools, other)] == ["all", "all"]


def test_each_kind_of_error_has_its_status_and_one_line(tools, run, amqp_url, port):
    secret = amqp_url.replace("guest:guest", "guest:hunter2")
    for line, status, text in [
        ("call tools fail", 1, "ValueError: two lines"),
        ("call tools", 2, "METHOD"),
        ("call tools echo oops", 2, "name=value, not 'oops'"),
        ("call tools echo a=1 a=2", 2, "'a' is given twice"),
        ("call tools echo --timeout soon", 2, "--timeout"),
        ("call tools echo --timeout -1", 2, "--timeout"),
        ("call tools echo --version one", 2, "version"),
        ("call tools echo --fanout", 2, "cast"),
        ("call tools echo --bogus", 2, "does not take --bogus"),
        ("ping tools extra", 2, "does not take extra"),
        ("dance", 2, "dance"),
        (f"ping tools --url {secret}", 2, "ConfigError"),
        (f"ping tools --uri={secret}", 2, "--uri"),
        (f"{secret} ping tools", 2, "invalid choice"),
        (f"call tools echo {secret}", 2, "name=value"),
        ("ping tools --url http://127.0.0.1", 2, "amqp"),
        (f"ping tools --url amqp://127.0.0.1:{port} --timeout 0.3", 3, f"127.0.0.1:{port}"),
        ("call nobody echo", 3, "nobody"),
        ("cast nobody echo", 3, "nobody"),
        ("ping tools --server nobody", 3, "Unavailable"),
        ("call tools nothing", 4, "NoSuchMethod"),
        ("call tools note", 4, "missing the argument 'text'"),
        ("call tools echo --version 1.3", 4, "UnsupportedVersion"),
        ("call tools hang --timeout 3", 5, "CallTimeout"),
    ]:
        outcome = run(line)
        assert outcome[0] == status and text in outcome[1], (line, outcome)
        assert "hunter2" not in outcome[1]


def test_ping_fails_once_the_server_is_gone_though_its_queue_remains(amqp_connect, run):
    with amqp_connect().serve("tools", Tools("a"), server="a", version="3.0", namespace="n"):
        status, answer = run("ping tools --server a")
    assert (status, answer["topic"], answer["server"]) == (0, "tools", "a")
    assert run("ping tools --server a --timeout 3")[0] == 5


OSLO_SERVER = """
import os, sys
import oslo_messaging as om
from oslo_config import cfg

class Old:
    def add(self, context, a, b):
        return a + b
    def note(self, context, text):
        print(text)

class New(Old):
    target = om.Target(version="2.3")

transport = om.get_rpc_transport(cfg.ConfigOpts(), sys.argv[1])
for topic, endpoint in ("old", Old()), ("new", New()):
    target = om.Target(exchange="nova", topic=topic, server="a")
    om.get_rpc_server(transport, target, [endpoint], executor="threading").start()
print("serving")
sys.stdin.read()
"""


def test_the_command_works_against_a_real_oslo_server(spawn, amqp_url, run):
    url = amqp_url.replace("amqp://", "rabbit://")
    url += "?rabbit_quorum_queue=true&rabbit_transient_quorum_queue=true"
    oslo = spawn(OSLO_SERVER, url)
    oslo.expect("serving", 90)
    prefix = f"--url {url} --exchange nova"
    assert run(f"{prefix} call old add a=1 b=2") == (0, 3)
    assert run(f"{prefix} call new add a=x b=y --server a --version 2.1") == (0, "xy")
    assert run(f"{prefix} cast old note text=one") == (0, None)
    oslo.expect("one")
    assert run(f"{prefix} cast old note text=all --fanout") == (0, None)
    oslo.expect("all")
    # One answers NoSuchMethod and the other UnsupportedVersion.
    assert [run(f"{prefix} ping {topic} --timeout 30")[0] for topic in ("old", "new")] == [0, 0]
    assert run(f"{prefix} call old add a=1 b=x")[0] == 1
    assert run(f"{prefix} call old nothing")[0] == 4


@pytest.fixture
def groups(amqp_connect):
    """Gives a function that changes or deletes a group and publishes that."""
    rows = {id: Resource(id, 1, [id]) for id in ("a", "b")}
    publisher = amqp_connect().publisher(
        "groups", fetch=lambda ids: filter(None, map(rows.get, ids)), list_ids=lambda: list(rows)
    )

    def change(id, revision, data=None):
        rows[id] = revision and Resource(id, revision, data)
        publisher.changed(id)

    return change


def test_watch_prints_the_changes_of_its_ids_or_of_the_whole_type(spawn, groups):
    def brief(line):
        change = json.loads(line)
        return change["id"], *(change[key] and change[key]["revision"] for key in ("old", "new"))

    one = spawn(CLI, "watch", "groups", "a")
    whole = spawn(CLI, "watch", "groups")
    first = {"id": "a", "old": None, "new": {"id": "a", "revision": 1, "data": ["a"]}}
    assert json.loads(one.readline()) == first
    assert {brief(whole.readline()) for _ in "ab"} == {("a", None, 1), ("b", None, 1)}
    groups("c", 5)
    assert brief(whole.readline()) == ("c", None, 5)
    groups("a", None)
    for watcher, number in ((one, signal.SIGINT), (whole, signal.SIGTERM)):
        assert brief(watcher.readline()) == ("a", 1, None)
        watcher.signal(number)
        assert (watcher.wait(), watcher.readlines(), watcher.stderr) == (0, [], "")


def test_watch_follows_a_label_until_the_resource_moves_away(spawn, amqp_connect):
    rows = {id: Resource(id, 1, {}, labels={"host": id}) for id in ("h1", "h2")}
    publisher = amqp_connect().publisher(
        "ports",
        fetch=lambda ids: map(rows.get, ids),
        list_ids=lambda host: [id for id, row in rows.items() if host in row.labels["host"]],
    )
    watcher = spawn(CLI, "watch", "ports", "--label", "host=h1")
    new = json.loads(watcher.readline())["new"]
    assert (new["id"], new["labels"]) == ("h1", {"host": ["h1"]})
    rows["h1"] = Resource("h1", 2, {}, labels={"host": "h3"})
    publisher.update(rows["h1"])
    assert json.loads(watcher.readline()) == {"id": "h1", "old": new, "new": None}


def test_watch_says_which_ids_and_labels_match_nothing(spawn, amqp_connect):
    row = Resource("a", 1, None, {"host": "h1"})
    amqp_connect().publisher(
        "ports",
        fetch=lambda ids: [row] * ("a" in ids),
        list_ids=lambda host: ["a"] * (host == "h1"),
    )
    watcher = spawn(CLI, "watch", "ports", "a", "A", "--label", "host=h1", "--label", "host=h2")
    wait_until(lambda: "host=h2" in watcher.stderr)
    watcher.terminate()
    assert (watcher.wait(), len(watcher.readlines())) == (0, 1)
    assert watcher.stderr.splitlines() == [
        "pyamqprpc: ports: the id 'A' does not exist so far",
        "pyamqprpc: ports: nothing has the label host=h2 so far",
    ]


def test_watch_names_a_routing_that_differs_from_the_publishers(groups, run):
    status, line = run("watch groups a --routing topic")
    assert status == 2 and "routing" in line


@pytest.fixture
def start(amqp_url):
    """Starts the command with a standard output of the test's choice."""
    processes = []

    def start(line, stdout):
        command = [sys.executable, *CLI, "--url", amqp_url, *line.split()]
        processes.append(subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, cwd=ROOT))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def ending(process):
    return process.wait(30), process.stderr.read().decode()


@pytest.mark.parametrize("line", ["call tools who", "watch groups"])
def test_a_closed_pipe_ends_the_command_quietly_and_a_full_disk_with_one_line(
    tools, groups, start, line
):
    piped = start(line, subprocess.PIPE)
    piped.stdout.close()
    assert ending(piped) == (141, "")
    with open("/dev/full", "wb") as full:
        status, error = ending(start(line, full))
    assert (status, error) == (6, "pyamqprpc: OSError: [Errno 28] No space left on device\n")


def test_ctrl_c_ends_a_watch_whose_reader_has_stalled(groups, start):
    groups("a", 2, "x" * 1_000_000)
    watcher = start("watch groups a", subprocess.PIPE)
    os.read(watcher.stdout.fileno(), 1)
    watcher.send_signal(signal.SIGINT)
    status, error = ending(watcher)
    assert status == 0
    [line] = error.splitlines()
    assert line.endswith("groups: closed while on_change was still running for 'a'")


def test_ctrl_c_ends_a_waiting_call(tools, spawn):
    caller = spawn(CLI, "call", "tools", "hang")
    assert tools.notes.get(timeout=30) == "hanging"
    caller.signal(signal.SIGINT)
    assert (caller.wait(), caller.stderr) == (130, "")


def test_a_signal_ends_a_command_that_is_still_connecting(spawn, amqp_link):
    amqp_link.silence()
    watcher = spawn(CLI, "watch", "groups", "--url", amqp_link.url)
    wait_until(lambda: amqp_link.accepted)
    watcher.terminate()
    assert (watcher.wait(), watcher.stderr) == (0, "")


APP = """
import sys
from pyamqprpc import rpc

class Slow:
    @rpc
    def wait(self):
        print("waiting")
        return input()

class Fast:
    @rpc
    def answer(self):
        return 42

class Needy(Fast):
    def __init__(self, database): ...

fast = Fast()
"""


def test_serve_exports_metrics_and_drains_on_sigterm(spawn, amqp_bus, admin, tmp_path, port):
    (tmp_path / "app.py").write_text(APP)
    line = f"serve tools app:Slow --server a app:fast --workers 3 --metrics-port {port}"
    # Keep the working folder off the path, as the installed script does.
    server = spawn(CLI, *line.split(), cwd=tmp_path, env={"PYTHONSAFEPATH": "1"})
    assert json.loads(server.readline()) == {"serving": "tools", "server": "a"}
    client = amqp_bus.client("tools", server="a")
    assert client.call("answer") == 42
    slow = client.submit("wait")
    server.expect("waiting")
    scrape = Scrape(port)
    assert metric(scrape, "server_call_duration_seconds_count", method="answer", outcome="ok") == 1
    assert (metric(scrape, "server_workers"), metric(scrape, "server_workers_busy")) == (3, 1)

    server.terminate()
    wait_until(lambda: not {"tools", "tools.a"} & {row["queue_name"] for row in admin.consumers()})
    server.terminate()  # an impatient supervisor
    server.send("finished")
    assert slow.result(30) == "finished"
    assert (server.wait(), server.stderr) == (0, "")


def test_serve_says_what_it_cannot_load(run, tmp_path, monkeypatch, port):
    (tmp_path / "cli_app.py").write_text(APP)
    (tmp_path / "cli_broken.py").write_text("\n1 / 0\n")
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", port)):
        for words, text in [
            ("cli_app", "module:object"),
            ("src/cli_app.py:Fast", "module:object"),
            ("cli_missing:App", "No module named 'cli_missing'\n"),
            ("cli_app:Missing", "no attribute 'Missing'\n"),
            ("cli_app:Needy", "database"),
            ("cli_app:sys", "@rpc"),
            ("cli_broken:App", "cli_broken.py, line 2"),
            ("cli_app:fast --workers 0", "workers"),
            ("cli_app:fast --metrics-port 70000", "--metrics-port"),
            (f"cli_app:fast --metrics-port {port}", "in use"),
        ]:
            status, line = run(f"serve tools {words}")
            assert status == 2 and text in line, (words, line)


def test_the_command_prints_its_help_and_version(capsys):
    for argv, status, text in [
        ([], 2, "Exit status"),
        (["--version"], 0, pyamqprpc.__version__),
        *(([name, "--help"], 0, "--url") for name in ("call", "cast", "ping", "watch", "serve")),
    ]:
        with pytest.raises(SystemExit) as exit:
            main(argv)
        assert exit.value.code == status
        assert text in "".join(capsys.readouterr())


def test_context_reaches_a_service_that_checks_tokens(amqp_connect, run, spawn):
    @contextmanager
    def check_token(request):
        if (request.context.get("token"), request.context.get("roles")) != ("t1", ["admin"]):
            raise PermissionError("no token")
        yield

    bus = amqp_connect(server_middleware=[check_token])
    bus.serve("tools", Tools("a"))
    bus.publisher("groups", fetch=lambda ids: [Resource(id, 1, None) for id in ids])
    context = ["--context", "token=t1", "--context", 'roles=["admin"]']
    assert run("call tools who", *context) == (0, "a")
    assert run("call tools who")[0] == 1
    assert "name=value" in run("call tools who --context token")[1]
    assert json.loads(spawn(CLI, "watch", "groups", "web", *context).readline())["id"] == "web"


def test_call_prints_a_line_for_each_item_or_each_server(tools, amqp_connect, run, capfd):
    class Listing:
        @rpc
        def rows(self):
            yield from ({"row": number} for number in range(3))

        @rpc
        def who(self):
            raise LookupError("nameless")

    def lines(command):
        status = main(command.split())
        return status, [json.loads(line) for line in capfd.readouterr().out.splitlines()]

    assert lines("call tools who --all") == (0, [{"server": "a", "result": "a"}])
    amqp_connect().serve("tools", Listing(), server="b")
    assert lines("call tools rows --stream --server b") == (0, [{"row": n} for n in range(3)])
    status, (first, second) = lines("call tools who --all")
    assert (status, first["result"], second["server"], second["error"]) == (
        1,
        "a",
        "b",
        "RemoteError",
    )
    assert run("call tools who --all --stream")[0] == 2
