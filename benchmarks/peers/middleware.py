"""pyamqprpc with an empty middleware on each side."""

from contextlib import contextmanager

import pyamqprpc

from .ours import Echo

THREAD_SAFE = True


@contextmanager
def empty(request):
    yield


def serve(url, layer=empty):
    bus = pyamqprpc.connect(url, server_middleware=[layer])
    return bus, bus.serve("echo", Echo())


@contextmanager
def connect(url, context=None, layer=empty):
    with pyamqprpc.connect(url, client_middleware=[layer]) as bus:
        client = bus.client("echo", context=context)
        yield lambda value: client.call("echo", value=value)
