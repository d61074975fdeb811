"""gRPC with typed messages, straight from caller to server. The broker's URL only names a file."""

import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import grpc

THREAD_SAFE = True
OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]

messages, services = grpc.protos_and_services("benchmarks/peers/echo.proto")


class Echo(services.EchoServicer):
    def Echo(self, request, context):
        return request.value

    def Repeat(self, request, context):
        for number in range(request.number):
            yield messages.Item(number=number, value=request.value)


def convert(value):
    return messages.Value(text=value) if isinstance(value, str) else messages.Value(ports=value)


def _port_file(url):
    return Path(tempfile.gettempdir(), f"grpc-{url.rpartition('/')[2]}")


def serve(url):
    server = grpc.server(ThreadPoolExecutor(32), options=OPTIONS)
    services.add_EchoServicer_to_server(Echo(), server)
    _port_file(url).write_text(str(server.add_insecure_port("127.0.0.1:0")))
    server.start()
    return server


@functools.cache
def _address(url):
    port = _port_file(url).read_text()
    _port_file(url).unlink()
    return f"127.0.0.1:{port}"


def open_channel(url):
    return grpc.insecure_channel(_address(url), OPTIONS)


@contextmanager
def connect(url, context=None):
    texts = {k: str(v) for k, v in (context or {}).items()}
    with open_channel(url) as channel:
        echo = services.EchoStub(channel).Echo
        yield lambda value: echo(messages.Request(value=value, context=texts))


@asynccontextmanager
async def connect_async(url):
    async with grpc.aio.insecure_channel(_address(url), OPTIONS) as channel:
        echo = services.EchoStub(channel).Echo
        yield lambda value: echo(messages.Request(value=value))
