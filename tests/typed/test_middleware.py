"""Middleware on both sides, on memory:// and on RabbitMQ."""

import contextvars
import threading
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from queue import SimpleQueue

import pytest

from pyamqprpc import Api, ConnectionLost, EncodeError, RemoteError, Resource, current_request, rpc
from tests.kit import wait_until

from .kit import echo_api


class Tools(Api):
    def __init__(self, log=None):
        self.log = [] if log is None else log
        self.gate = threading.Event()

    @rpc
    def work(self, number: int = 0) -> dict:
        self.log.append("method")
        return {"context": current_request().context, "thread": threading.get_ident()}

    @rpc
    def fail(self) -> None:
        raise ValueError("boom")

    @rpc
    def hold(self) -> None:
        self.log.append("held")
        self.gate.wait(30)

    @rpc
    def count(self):
        self.log.append("method")
        yield 1


def noting(log, name):
    @contextmanager
    def middleware(request):
        log.append(f"{name} enters")
        try:
            yield
        except BaseException as error:
            log.append(f"{name} sees {type(error).__name__}")
            raise
        log.append(f"{name} leaves")

    return middleware


SENDS = {
    "call": lambda client: client.call("work"),
    "submit": lambda client: client.submit("work").result(30),
    "cast": lambda client: client.cast("work"),
    "stream": lambda client: list(client.stream("count")),
    "gather": lambda client: client.gather("work"),
}


@pytest.mark.parametrize("send", SENDS)
def test_middleware_wraps_every_kind_of_request_with_the_first_outermost(any_connect, send):
    served = []
    sent = []
    server = any_connect(server_middleware=[noting(served, "a"), noting(served, "b")])
    server.serve("tools", Tools(served))
    client = any_connect(client_middleware=[noting(sent, "a"), noting(sent, "b")]).client("tools")
    SENDS[send](client)
    assert sent == ["a enters", "b enters", "b leaves", "a leaves"]
    wait_until(lambda: len(served) == 5)
    assert served == ["a enters", "b enters", "method", "b leaves", "a leaves"]


def test_a_servers_middleware_gets_the_request_unconverted_on_the_methods_thread(any_connect):
    seen = SimpleQueue()

    @contextmanager
    def look(request):
        facts = (request.topic, request.method, request.args, request.context, request.is_cast)
        seen.put((facts, request is current_request(), threading.get_ident()))
        yield

    bus = any_connect(server_middleware=[look])
    bus.serve("tools", Tools())
    client = bus.client("tools", context={"user": "ann"})
    assert client.call("oslo_rpc_server_ping") == "pong"
    thread = client.call(Tools.work, 5)["thread"]
    assert seen.get_nowait() == (
        ("tools", "work", {"number": 5}, {"user": "ann"}, False),
        True,
        thread,
    )
    client.cast("work", number="five")
    assert seen.get(timeout=30)[0][2:] == ({"number": "five"}, {"user": "ann"}, True)


def test_a_servers_middleware_may_refuse_or_replace_an_error_but_not_suppress_one(any_connect):
    @contextmanager
    def guard(request):
        if request.args.get("number"):
            raise PermissionError("no token")
        try:
            yield
        except ValueError:
            if request.context:
                raise KeyError("replaced") from None

    tools = Tools()
    bus = any_connect(server_middleware=[guard])
    bus.serve("tools", tools, raises=[PermissionError])
    client = bus.client("tools", raises=[PermissionError])
    with pytest.raises(PermissionError, match="no token"):
        client.call("work", number=1)
    assert tools.log == []
    with pytest.raises(RemoteError, match="ValueError: boom"):
        client.call("fail")
    with pytest.raises(RemoteError, match="KeyError: 'replaced'"):
        client.options(context={"replace": True}).call("fail")


@pytest.mark.parametrize("send", ["call", "submit"])
def test_a_clients_middleware_changes_a_copy_of_the_context_in_a_copy_of_the_contextvars(
    any_connect, send
):
    token = contextvars.ContextVar("token")
    seen = []

    @contextmanager
    def add_token(request):
        seen.append(threading.current_thread())
        request.context["roles"].append(token.get())
        undo = token.set("inside")
        yield
        seen.append(token.get())
        token.reset(undo)  # This would raise in any other context.

    bus = any_connect(client_middleware=[add_token])
    bus.serve("tools", Tools())
    client = bus.client("tools", context={"roles": []})
    token.set("t1")
    for _ in range(2):
        assert SENDS[send](client)["context"] == {"roles": ["t1"]}
    assert (seen, token.get()) == ([threading.current_thread(), "inside"] * 2, "t1")


def test_a_clients_middleware_sees_and_changes_a_contracts_arguments_as_json(memory_connect):
    seen = []

    def double(request):
        seen.append(dict(request.args))
        request.args["value"] *= 2
        return nullcontext()

    api = echo_api(bytes)
    bus = memory_connect(client_middleware=[double])
    bus.serve("echo", api())
    assert bus.client("echo").call(api.echo, b"abc") == b"abcabc"
    assert seen == [{"value": "YWJj"}]


def test_a_clients_middleware_is_left_however_the_call_ends(any_connect):
    log = []
    tools = Tools()
    any_connect().serve("tools", tools)
    bus = any_connect(client_middleware=[noting(log, "m"), lambda request: suppress(BaseException)])
    client = bus.client("tools", raises=[ValueError])
    with pytest.raises(ValueError):
        client.call("fail")
    assert isinstance(client.submit("fail").exception(30), ValueError)
    with pytest.raises(EncodeError):
        client.submit("work", number={1})
    client.submit("hold").cancel()
    wait_until(lambda: len(log) == 8)
    tools.log.clear()
    pending = client.submit("hold")
    wait_until(lambda: tools.log)
    bus.close()
    tools.gate.set()
    assert isinstance(pending.exception(30), ConnectionLost)
    endings = [ValueError, ValueError, EncodeError, CancelledError, ConnectionLost]
    assert log[1::2] == [f"m sees {kind.__name__}" for kind in endings]


def test_middleware_wraps_a_watchs_fetches_on_both_sides(any_connect):
    @contextmanager
    def add_token(request):
        request.context["token"] = "t1"
        yield

    @contextmanager
    def check_token(request):
        if request.context.get("token") != "t1":
            refused.set()
            raise PermissionError
        yield

    refused = threading.Event()
    source = any_connect(server_middleware=[check_token])
    source.publisher("ports", fetch=lambda ids: [Resource(id, 1, "data") for id in ids])
    allowed, denied = (
        any_connect(client_middleware=each).watch("ports") for each in ([add_token], [])
    )
    for watch in (allowed, denied):
        watch.subscribe("a")
    assert allowed.get("a").data == "data"
    assert refused.wait(30) and not denied.snapshot()


def test_a_cast_that_middleware_refuses_with_an_expected_error_is_logged(memory_connect, caplog):
    def check_token(request):
        if request.method == "work":
            raise PermissionError("a wrong token")
        return nullcontext()

    bus = memory_connect(server_middleware=[check_token])
    bus.serve("tools", Tools(), raises=[PermissionError, ValueError], workers=1)
    bus.client("tools").cast("fail")  # Its method runs, so its error is not logged.
    bus.client("tools").cast("work")
    [record] = wait_until(lambda: caplog.records)
    assert record.getMessage() == (
        "tools.work: middleware refused a cast with PermissionError: a wrong token"
    )
    assert (record.levelname, record.exc_info) == ("WARNING", None)
