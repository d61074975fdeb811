"""``connect``, which makes a bus."""

import ssl
from collections.abc import Callable, Sequence
from typing import Literal

from prometheus_client import REGISTRY, CollectorRegistry

from pyamqprpc._base import forks, metrics
from pyamqprpc._config import checks, settings
from pyamqprpc._errors import ConfigError
from pyamqprpc._rpc.middleware import Middleware

from .bus import Bus
from .lifecycle import Lifecycle


def connect(
    url: str | Sequence[str] | Callable[[], str | Sequence[str]] | None = None,
    *,
    exchange: str = "pyamqprpc",
    routing: Literal["direct", "topic"] = "direct",
    queues: Literal["durable", "quorum", "transient"] | None = None,
    heartbeat: int = 10,
    connect_timeout: float = 30,
    lazy: bool = False,
    max_message_bytes: int = 16 * 2**20,
    ssl_context: ssl.SSLContext | None = None,
    registry: CollectorRegistry = REGISTRY,
    name: str | None = None,
    server_middleware: Sequence[Middleware] = (),
    client_middleware: Sequence[Middleware] = (),
) -> Bus:
    """Connect to a broker, and stay connected until the bus is closed.

    :param url: One URL, a list of them, or oslo's multi-host form. ``"memory://name"`` needs
        no broker, and reaches the buses of this process that have the same URL. The default is
        ``$PYAMQPRPC_URL``, and then localhost. A function that returns one of these is asked
        again before each attempt to connect, so that a password can change. One slip cannot be
        detected: an unencoded password with ``@``, ``,`` and ``:`` in that order spells two hosts.
    :param exchange: The RPC exchange, and the prefix of the exchanges for events.
    :param routing: ``"direct"`` for an exchange per type, or ``"topic"`` for one exchange.
    :param queues: ``"durable"``, ``"quorum"`` or ``"transient"``, for the queues that servers
        declare. The default is durable, or with a ``rabbit://`` URL what oslo would use.
    :param heartbeat: In seconds. A silent link is noticed within twice this, plus 10.
    :param connect_timeout: How long to try before raising :class:`Unavailable`. Refused
        credentials, vhosts and certificates raise :class:`ConfigError` at once.
    :param lazy: Only check the options, and connect when the bus is first used. Making a client is
        no such use. A refused login is then logged and retried like an outage.
    :param max_message_bytes: The largest request, reply or event. Keep it within the broker's.
    :param ssl_context: For a private CA or a client certificate.
    :param registry: Where the Prometheus metrics go.
    :param name: The connection's name in the broker's tools.
    :param server_middleware: Wraps every request that this bus serves; the first is outermost.
    :param client_middleware: Wraps every request that it sends.
    """
    forks.check()
    checks.choice("lazy", lazy, (False, True))
    if not isinstance(registry, CollectorRegistry):
        raise ConfigError(f"registry must be a CollectorRegistry, not {registry!r:.80}")
    checked = settings.read(
        url,
        exchange=exchange,
        routing=routing,
        queues=queues,
        heartbeat=heartbeat,
        connect_timeout=connect_timeout,
        max_message_bytes=max_message_bytes,
        ssl_context=ssl_context,
        name=name,
        server_middleware=server_middleware,
        client_middleware=client_middleware,
    )
    lifecycle = Lifecycle(checked, metrics.of(registry))
    bus = Bus(lifecycle)
    if lazy:
        return bus
    try:
        io = lifecycle.start(must_connect=True).io
        io.started.wait()
        if io.dialer.failure:
            raise io.dialer.failure
        lifecycle.require("open")
    except BaseException:
        bus.close(timeout=1)
        raise
    return bus
