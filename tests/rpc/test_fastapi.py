"""The FastAPI how-to under a real uvicorn, with clients that hang up."""

import json
import socket
import threading
import time
from contextlib import ExitStack

import httpx
import pytest

from pyamqprpc import Resource, rpc
from pyamqprpc.testing._ports import LOOPBACK, reserve_port
from tests.kit import wait_until
from tests.manual import EXAMPLES

from .kit import WAIT

# The garbage collector is off, so that a stream must end when it is dropped, and not later.
SERVER = """
    import gc, runpy, sys, uvicorn

    path, port, loop, middleware = sys.argv[1:]
    app = runpy.run_path(path)["app"]
    if middleware == "yes":
        @app.middleware("http")
        async def pass_on(request, call_next):
            return await call_next(request)

    gc.disable()
    uvicorn.run(app, host="127.0.0.1", port=int(port), loop=loop, log_level="warning")
"""


class Ports:
    def __init__(self):
        self.count = 3
        self.padding = ""
        self.pause = 0
        self.made = 0
        self.closed = threading.Event()

    @rpc
    def get(self, port_id):
        return {"id": port_id}

    @rpc
    def list_ports(self):
        try:
            for number in range(self.count):
                self.made += 1
                yield {"id": number, "padding": self.padding}
                time.sleep(self.pause)
        finally:
            self.closed.set()


@pytest.fixture
def ports(amqp_connect):
    ports = Ports()
    amqp_connect().serve("ports", ports, workers=1)
    return ports


@pytest.fixture
def start_web(spawn, amqp_link):
    """Starts the example behind `amqp_link`, and returns an HTTP client with its `process`."""

    def is_listening(port):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0

    def start(loop, middleware="no"):
        port = reserve_port(cleanup)
        env = {"PYAMQPRPC_URL": amqp_link.url}
        process = spawn(SERVER, EXAMPLES / "fastapi_app.py", port, loop, middleware, env=env)
        wait_until(lambda: is_listening(port))
        web = httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=WAIT, trust_env=False)
        web.process = process
        return cleanup.enter_context(web)

    with ExitStack() as cleanup:
        yield start


def test_the_routes_call_stream_and_read_the_cache_also_during_an_outage(
    ports, start_web, amqp_connect, amqp_link, background
):
    web = start_web("asyncio")
    assert web.get("/ports/p1").json() == {"id": "p1"}
    lines = web.get("/ports").text.splitlines()
    assert [json.loads(line)["id"] for line in lines] == [0, 1, 2]
    assert web.get("/networks/n1").status_code == 503

    def fetch(ids):
        return [Resource("n1", 1, {"mtu": 1500})] if "n1" in ids else []

    amqp_connect().publisher("networks", fetch=fetch, list_ids=lambda: ["n1"])
    wait_until(lambda: web.get("/networks/n1").json() == {"mtu": 1500})
    assert web.get("/networks/n2").status_code == 404

    with amqp_link.outage():
        # A call that is written before the bus knows of the outage may be lost.
        wait_until(lambda: "lost the connection" in web.process.stderr)
        assert web.get("/networks/n1").json() == {"mtu": 1500}
        waiting = background(web.get, "/ports/p2")
        assert web.get("/networks/n1").json() == {"mtu": 1500}
        assert not waiting.done()
    assert waiting.result(WAIT).json() == {"id": "p2"}


def test_a_call_or_a_stream_with_no_server_gives_503(start_web):
    web = start_web("asyncio")
    assert web.get("/ports/p1").status_code == 503
    assert web.get("/ports").status_code == 503


@pytest.mark.parametrize(("loop", "middleware"), [("asyncio", "no"), ("uvloop", "yes")])
def test_a_browser_that_hangs_up_frees_the_servers_only_worker(ports, start_web, loop, middleware):
    web = start_web(loop, middleware)
    ports.count = 10**9

    def is_held_back():
        before = ports.made
        time.sleep(0.1)
        return ports.made == before

    for route_waits_for in ("an item", "the browser"):
        ports.closed.clear()
        ports.pause = 0.05 if route_waits_for == "an item" else 0
        ports.padding = "x" * 50_000
        with web.stream("GET", "/ports") as response:
            lines = response.iter_lines()
            assert json.loads(next(lines))["id"] == 0
            if route_waits_for == "the browser":
                wait_until(is_held_back)
        assert ports.closed.wait(10), route_waits_for
        assert web.get("/ports/p1").json() == {"id": "p1"}
