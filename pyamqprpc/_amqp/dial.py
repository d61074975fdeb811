"""Opening a pika ``BlockingConnection`` to whichever host answers first."""

import functools
import logging
import re
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import pika
from pika.exceptions import AMQPError

from .._settings import Settings
from .._url import Address
from .._version import __version__

IO_THREAD = "pyamqprpc-io"
HEAD_START = 0.25  # that each host gets before the next is tried beside it
TICK = 0.02

_HOPELESS = re.compile(r"ACCESS_REFUSED|NOT_ALLOWED - (?!.*limit)|CERTIFICATE|ALERT|WRONG_VERSION")


class DialFailed(Exception):
    """No host let us in. It is ``hopeless`` if the credentials, vhost or TLS were refused."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.hopeless = bool(_HOPELESS.search(text))


def dial(
    settings: Settings,
    addresses: Sequence[Address],
    go_on: Callable[[], bool],
    first_time: bool,
) -> tuple[Any, Address]:
    """Connect, calling ``go_on`` often meanwhile, and giving up when it returns false."""
    warnings.filterwarnings("ignore", "BlockingConnection is deprecated", module=__name__)
    race = _Race(addresses, go_on, first_time)
    parameters = [_parameters(settings, address) for address in addresses]
    # pika asks this "class" to make the connection, and lends it the loop to do so.
    connection = pika.BlockingConnection(parameters, _impl_class=race)  # type: ignore[arg-type]
    assert race.winner
    return connection, race.winner[1]


def refuses_transient_queues(settings: Settings, address: Address) -> bool:
    """Ask on a connection of its own, in any thread: the refusal ends the whole connection."""
    warnings.filterwarnings("ignore", "BlockingConnection is deprecated", module=__name__)
    try:
        with pika.BlockingConnection(_parameters(settings, address)) as connection:
            channel = connection.channel()
            name = f"reply_{uuid.uuid4().hex}"
            channel.queue_declare(name, arguments={"x-expires": 10_000})
            channel.queue_delete(name)
    except Exception as error:
        return getattr(error, "reply_code", None) == 541
    return False


def _parameters(settings: Settings, address: Address) -> Any:
    context = settings.ssl_context
    properties = {"product": "pyamqprpc", "version": __version__, "connection_name": settings.name}
    return pika.ConnectionParameters(
        host=address.host,
        port=address.port,
        virtual_host=address.vhost,
        credentials=pika.PlainCredentials(address.user, address.password),
        heartbeat=settings.heartbeat,
        ssl_options=pika.SSLOptions(context, address.host) if context else None,
        socket_timeout=5,
        stack_timeout=10,
        client_properties={key: value for key, value in properties.items() if value},
    )


class _Race:
    """Starts an attempt for each host in turn, on one loop, and keeps the first to succeed."""

    def __init__(
        self, addresses: Sequence[Address], go_on: Callable[[], bool], first_time: bool
    ) -> None:
        self.winner: tuple[Any, Address] | None = None
        self._addresses = addresses
        self._go_on = go_on
        self._first_time = first_time
        self._attempts: dict[int, Any] = {}  # those under way, by the index of their host
        self._failures: list[str] = []
        self._started = 0
        self._next_at = 0.0
        self._over = False

    def create_connection(self, configs: Any, on_done: Any, custom_ioloop: Any) -> None:
        self._configs, self._on_done, self._loop = configs, on_done, custom_ioloop
        self._timer = self._loop.call_later(0, self._tick)

    def _tick(self) -> None:
        if not self._go_on():
            self._end()
        if not self._over and self._started < len(self._configs):  # noqa: SIM102
            if not self._attempts or time.monotonic() >= self._next_at:
                self._start(self._started)
        if self._attempts:
            self._timer = self._loop.call_later(TICK, self._tick)
        elif self.winner:
            self._on_done(self.winner[0])
        else:
            self._on_done(DialFailed("; ".join(self._failures) or "no answer"))

    def _start(self, index: int) -> None:
        self._started += 1
        self._next_at = time.monotonic() + HEAD_START
        self._attempts[index] = pika.SelectConnection.create_connection(
            [self._configs[index]], functools.partial(self._finished, index), self._loop
        )

    def _finished(self, index: int, outcome: Any) -> None:
        del self._attempts[index]
        address = self._addresses[index]
        if not isinstance(outcome, BaseException):
            self.winner = (outcome, address)
            self._end()
        elif not self._over:
            self._failures.append(f"{address}: {_explain(outcome)}")
            if self._first_time and _HOPELESS.search(self._failures[-1]):
                self._end()
        self._loop.remove_timeout(self._timer)
        self._timer = self._loop.call_later(0, self._tick)

    def _end(self) -> None:
        if not self._over:
            self._over = True
            for attempt in list(self._attempts.values()):
                attempt.abort()


def _explain(error: Any) -> str:
    """The cause inside pika's wrappers."""
    error = getattr(error, "exceptions", [error])[-1]
    error = getattr(error, "exception", error)
    return repr(error) if isinstance(error, AMQPError) else f"{type(error).__name__}: {error}"


def _keep_record(record: logging.LogRecord) -> bool:
    """pika logs tracebacks for each failed attempt; for our connections we log one line."""
    return record.threadName != IO_THREAD


for _name in list(logging.root.manager.loggerDict):
    if _name.startswith("pika."):
        logging.getLogger(_name).addFilter(_keep_record)
