"""Threaded RPC and pushed caches over RabbitMQ. Start with :func:`connect`."""

from typing import TYPE_CHECKING

from ._errors import (
    CallTimeout,
    Closed,
    ConfigError,
    ConnectionLost,
    EncodeError,
    Error,
    InvalidArguments,
    NoSuchMethod,
    NotExecuted,
    NotSubscribed,
    OutcomeUnknown,
    Overloaded,
    RemoteError,
    Retry,
    SendTimeout,
    ServerLost,
    Unavailable,
    UnsupportedVersion,
)
from ._version import __version__

if TYPE_CHECKING:
    from ._bus.bus import Bus
    from ._bus.connect import connect
    from ._push.publishing.publisher import Publisher
    from ._push.resource import Change, Resource
    from ._push.watching.watch import Watch
    from ._push.watching.workers import ResourceName, current_resource
    from ._rpc.calling.aio import AsyncClient, AsyncStream
    from ._rpc.calling.client import Client
    from ._rpc.calling.stream import Stream
    from ._rpc.contract import Api, rpc
    from ._rpc.request import Request, current_request
    from ._rpc.serving.server import Server

__all__ = [
    "Api",
    "AsyncClient",
    "AsyncStream",
    "Bus",
    "CallTimeout",
    "Change",
    "Client",
    "Closed",
    "ConfigError",
    "ConnectionLost",
    "EncodeError",
    "Error",
    "InvalidArguments",
    "NoSuchMethod",
    "NotExecuted",
    "NotSubscribed",
    "OutcomeUnknown",
    "Overloaded",
    "Publisher",
    "RemoteError",
    "Request",
    "Resource",
    "ResourceName",
    "Retry",
    "SendTimeout",
    "Server",
    "ServerLost",
    "Stream",
    "Unavailable",
    "UnsupportedVersion",
    "Watch",
    "__version__",
    "connect",
    "current_request",
    "current_resource",
    "rpc",
]

# A type checker that saw `__getattr__` would accept any misspelt name.
if not TYPE_CHECKING:

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    def __getattr__(name: str) -> object:
        """Import a public name at its first use, so that a program loads only what it uses."""
        match name:
            case "Bus":
                from ._bus import bus as module
            case "connect":
                from ._bus import connect as module
            case "Publisher":
                from ._push.publishing import publisher as module
            case "Change" | "Resource":
                from ._push import resource as module
            case "Watch":
                from ._push.watching import watch as module
            case "ResourceName" | "current_resource":
                from ._push.watching import workers as module
            case "AsyncClient" | "AsyncStream":
                from ._rpc.calling import aio as module
            case "Client":
                from ._rpc.calling import client as module
            case "Stream":
                from ._rpc.calling import stream as module
            case "Api" | "rpc":
                from ._rpc import contract as module
            case "Request" | "current_request":
                from ._rpc import request as module
            case "Server":
                from ._rpc.serving import server as module
            case _:
                raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(module, name)
        return globals()[name]
