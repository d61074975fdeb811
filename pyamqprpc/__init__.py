"""Threaded RPC and pushed caches over RabbitMQ. Start with :func:`connect`."""

from ._bus import Bus, connect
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
from ._push.publisher import Publisher
from ._push.resource import Change, Resource
from ._push.watch import Watch
from ._rpc.client import Client
from ._rpc.dispatch import rpc
from ._rpc.request import Request, current_request
from ._rpc.server import Server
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
