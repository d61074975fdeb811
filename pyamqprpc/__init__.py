"""Threaded RPC and pushed caches over RabbitMQ. Start with :func:`connect`."""

# Every feature is imported now, and not at its first use. A later import could be cut short by a
# fork or a signal, or read the files of another release.
from ._bus.bus import Bus
from ._bus.connect import connect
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
from ._push.publishing.publisher import Publisher
from ._push.resource import Change, Resource
from ._push.watching.watch import Watch
from ._push.watching.workers import HandlerRun, ResourceName, current_resource, current_run
from ._rpc.api import Api
from ._rpc.calling.aio import AsyncClient, AsyncStream
from ._rpc.calling.client import Client
from ._rpc.calling.stream import Stream
from ._rpc.contract import rpc
from ._rpc.request import Request, current_request
from ._rpc.serving.server import Server
from ._version import __version__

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
    "HandlerRun",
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
    "current_run",
    "rpc",
]
