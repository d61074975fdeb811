"""The manual's pages on calls, run as they are printed."""

import functools
import importlib
import queue
import sys
import threading
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from uuid import uuid4

import pytest
import sqlalchemy
from sqlalchemy.orm import sessionmaker

import pyamqprpc
from pyamqprpc import RemoteError, Resource, current_request, rpc
from pyamqprpc.testing import request
from tests.kit import wait_until
from tests.manual import EXAMPLES, example, run_example

TRACED = """
import pyamqprpc
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

class Printer(SpanProcessor):
    def on_end(self, span):
        print(span.kind.name, span.name)

provider = TracerProvider()
trace.set_tracer_provider(provider)
provider.add_span_processor(Printer())
{recipe}
bus.serve("ports", type("Ports", (), dict(get=pyamqprpc.rpc(lambda self: None)))())
bus.client("ports").call("get")
"""


class Ports:
    @rpc
    def get(self, port_id):
        return {"id": port_id}


@pytest.fixture
def howto(memory_connect):
    library = SimpleNamespace(connect=memory_connect)
    names = {"pyamqprpc": library, "contextmanager": contextmanager}
    return functools.partial(run_example, "howto/middleware", **names)


@pytest.fixture
def control_plane(monkeypatch):
    """Imports a module of that example."""
    monkeypatch.setenv("NETWORK_TOKEN", "s3cret")
    monkeypatch.syspath_prepend(EXAMPLES / "control_plane")
    yield importlib.import_module
    for name in ("api", "server", "agent"):
        sys.modules.pop(name, None)


def test_the_opening_example_of_calls_runs(monkeypatch, memory_url):
    monkeypatch.setenv("PYAMQPRPC_URL", memory_url)
    assert not run_example("topics/calls", "api-1").bus.connected


def test_the_stream_example_reads_every_port(memory_bus):
    names = run_example("topics/long-work", "list_ports", bus=memory_bus, rpc=rpc).names
    assert names == [f"port-{number}" for number in range(200)]


def test_the_long_method_stops_between_disks_when_its_call_is_cancelled(memory_bus):
    copied = []

    def copy(disk):
        copied.append(disk)
        wait_until(lambda: current_request().cancelled)

    names = {"rpc": rpc, "current_request": current_request, "copy": copy}
    page = run_example("topics/long-work", "migrate", **names)
    server = memory_bus.serve("vms", type("Vms", (), {"migrate": page.migrate})())
    future = memory_bus.client("vms").submit("migrate", disks=["a", "b"])
    wait_until(lambda: copied)
    future.cancel()
    server.close()
    assert copied == ["a"]


def test_the_gather_example_prints_each_servers_answer(memory_bus, capsys):
    for host in ("h1", "h2"):
        memory_bus.serve(
            "agents", type("Agent", (), {"status": rpc(lambda _: "up")})(), server=host
        )
    run_example("topics/long-work", "gather", bus=memory_bus)
    assert sorted(capsys.readouterr().out.splitlines()) == ["h1 up", "h2 up"]


def test_the_retry_example_asks_for_a_delay_until_its_device_exists():
    names = {"rpc": rpc, "current_request": current_request, "pyamqprpc": pyamqprpc}
    plug = run_example("topics/calls", "Retry", device_exists={"a"}.__contains__, **names).plug
    with request(is_cast=True):
        plug(None, "a")
        with pytest.raises(pyamqprpc.Retry, match="in 2 s"):
            plug(None, "b")


def test_the_example_of_catching_errors_tells_no_server_from_no_answer(memory_bus):
    released = threading.Event()

    class SlowPorts(Ports):
        @rpc
        def bind(self, port_id, host):
            released.wait(30)

    def call(method, **args):
        timeout = 1 if method == "bind" else 30
        return memory_bus.client("ports", timeout=timeout).call(method, **args)

    names = {"pyamqprpc": pyamqprpc, "ports": SimpleNamespace(call=call), "port_id": 1, "host": "h"}
    assert run_example("topics/failures", "try:", **names).port is None
    memory_bus.serve("ports", SlowPorts())
    assert run_example("topics/failures", "try:", **names).port == {"id": 1}
    released.set()


def test_the_tracing_recipe_makes_a_span_on_both_sides(spawn_alone):
    child = spawn_alone(TRACED.format(recipe=example("howto/middleware", "otel")))
    assert child.readlines() == ["SERVER ports/get", "CLIENT ports/get"]


def test_the_token_check_lets_only_the_token_through(howto, memory_bus, control_plane):
    tokens = {"add_token": control_plane("api").add_token}
    tokens["check_token"] = control_plane("server").check_token
    ports = howto("check_token", Ports=Ports, **tokens).ports
    assert ports.call("get", port_id=1) == {"id": 1}
    for context in ({}, {"token": "wröng\ud800"}, {"token": ["s3cret"]}):
        with pytest.raises(RemoteError, match="PermissionError: bad token"):
            memory_bus.client("ports", context=context).call("get", port_id=1)


def test_the_session_commits_before_the_reply_and_rolls_back_on_an_error(howto, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db")
    page = howto("sessionmaker", engine=engine, sessionmaker=sessionmaker, ContextVar=ContextVar)

    class Database:
        @rpc
        def execute(self, statement, fail=False):
            page.session.get().execute(sqlalchemy.text(statement))
            assert not fail

    page.bus.serve("db", Database())
    client = page.bus.client("db")
    client.call("execute", statement="create table ports (id int)")
    client.call("execute", statement="insert into ports values (1)")
    with pytest.raises(RemoteError):
        client.call("execute", statement="insert into ports values (2)", fail=True)
    with engine.connect() as connection:
        assert connection.exec_driver_sql("select id from ports").all() == [(1,)]
    engine.dispose()


def test_an_agent_keeps_the_group_of_a_port_that_left_and_came_back(
    memory_bus, control_plane, tmp_path
):
    api = control_plane("api")
    turns = threading.Semaphore(2)
    rows = {}
    handled = queue.Queue()

    def apply_slowly(change):
        """Each run waits for a turn when it has done its work."""
        file = tmp_path / f"{change.id}.port"
        if change.new is None:
            file.unlink(missing_ok=True)
        else:
            port = change.new.data
            open_ports = groups.use(port.group_id).data["open_ports"]
            file.write_text(f"{port.name} in {port.group_id} allows {open_ports}\n")
        handled.put(change)
        assert turns.acquire(timeout=30)

    def move(id, host):
        revision = rows[id].revision + 1 if id in rows else 1
        port = api.Port(id, f"port-{revision}", host, "web")
        rows[id] = Resource(id, revision, port, labels={"host": host, "group_id": "web"})
        ports.update(rows[id])
        wait_until(lambda: (str(id) in agent.snapshot()) == (host == "h1"))

    def fetch(ids):
        return [row for row in list(rows.values()) if row.id in ids]

    memory_bus.publisher("groups", fetch=lambda ids: [Resource("web", 1, {"open_ports": [80]})])
    ports = memory_bus.publisher("ports", model=api.Port, fetch=fetch, list_ids=lambda host: [])
    groups = memory_bus.watch("groups")
    agent = memory_bus.watch("ports", model=api.Port, on_change=apply_slowly)
    agent.subscribe(host="h1")
    first = uuid4()
    second = uuid4()
    assert agent.wait_synced()
    move(first, "h1")
    move(second, "h1")
    assert agent.wait_handled()

    move(first, "h1")  # This holds on_change up while both ports leave the cache.
    wait_until(lambda: handled.qsize() == 3)
    move(first, "h2")
    move(second, "h2")
    turns.release()
    wait_until(lambda: handled.qsize() == 4)
    move(second, "h1")
    turns.release(10)
    assert agent.wait_handled()
    assert {file.name for file in tmp_path.iterdir()} == {f"{second}.port"}
    assert (tmp_path / f"{second}.port").read_text().endswith("in web allows [80]\n")
