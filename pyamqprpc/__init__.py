"""Threaded RPC and pushed caches over RabbitMQ. Start with :func:`connect`."""

from ._bus import Bus
from ._connect import connect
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
    RemoteError,
    SendTimeout,
    ServerLost,
    Unavailable,
    UnsupportedVersion,
)
from ._push.publishing.publisher import Publisher
from ._push.resource import Change, Resource
from ._push.watching.watch import Watch
from ._rpc.calling.client import Client
from ._rpc.request import Request, current_request
from ._rpc.serving.dispatch import rpc
from ._rpc.serving.server import Server
from ._version import __version__

__all__ = [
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
    "Publisher",
    "RemoteError",
    "Request",
    "Resource",
    "SendTimeout",
    "Server",
    "ServerLost",
    "Unavailable",
    "UnsupportedVersion",
    "Watch",
    "__version__",
    "connect",
    "current_request",
    "rpc",
]
