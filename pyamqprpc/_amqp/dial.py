"""Opening a pika ``BlockingConnection`` to whichever host answers first."""

import functools
import logging
import math
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import pika
from pika.exceptions import AMQPError, ConnectionOpenAborted

from pyamqprpc import _threads
from pyamqprpc._settings import Settings
from pyamqprpc._url import Address
from pyamqprpc._version import __version__

from . import pika_adapter, rabbitmq
from .entities import Queue
from .timings import ConnectionTimings

# Failures are told apart by their text: pika's classes are guesses, and old releases keep no cause.
_TLS_REFUSAL = re.compile(
    r"\[SSL(?!: (UNEXPECTED_EOF|TLSV1_ALERT_INTERNAL_ERROR|TLSV1_ALERT_USER_CANCELLED))"
)
_HINTS = {
    "WRONG_VERSION_NUMBER|record layer failure": "does that port speak TLS?",
    "CERTIFICATE_REQUIRED|ALERT_UNKNOWN_CA|ALERT_BAD_CERT": "it needs a good client certificate",
    r"^(IncompatibleProtocol|FrameTooLarge)Error(?!.*\[SSL)": "does that port want TLS?",
}


class DialFailed(Exception):
    """No host let us in. ``refused`` says that one turned down the credentials, vhost or TLS."""

    def __init__(self, text: str, refused: bool = False) -> None:
        super().__init__(text)
        self.refused = refused


def dial(
    settings: Settings,
    addresses: Sequence[Address],
    keep_going: Callable[[], bool],
    first_connect: bool,
) -> tuple[Any, Address]:
    """Connect, calling ``keep_going`` often meanwhile, and giving up when it returns false."""
    race = _Race(addresses, settings.timings, keep_going, first_connect)
    parameters = [_parameters(settings, address) for address in addresses]
    connection = pika_adapter.open_blocking(parameters, race)
    assert race.winner
    return connection, race.winner[1]


def declare_on_own_connection(settings: Settings, address: Address, queue: Queue) -> bool:
    """Try to declare a transient queue, and return whether the broker forbids such queues.

    That refusal ends the whole connection, so this blocks on one of its own.
    """
    try:
        with pika_adapter.open_blocking(_parameters(settings, address)) as connection:
            connection.channel().queue_declare(
                queue.name, auto_delete=queue.auto_delete, arguments=dict(queue.arguments)
            )
    except Exception as error:
        return rabbitmq.forbids_transient_queues(str(error))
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
    """Starts an attempt for each host in turn, on one loop, and keeps the first to succeed.

    Only the I/O thread uses it.
    """

    def __init__(
        self,
        addresses: Sequence[Address],
        timings: ConnectionTimings,
        keep_going: Callable[[], bool],
        first_connect: bool,
    ) -> None:
        self.winner: tuple[Any, Address] | None = None
        self._addresses = addresses
        self._timings = timings
        self._keep_going = keep_going
        self._first_connect = first_connect
        self._attempts: dict[int, Any] = {}  # those under way, by the index of their host
        self._failures: list[str] = []
        self._refused = False
        self._started = 0
        self._next_at = 0.0
        self._give_up_at = math.inf
        self._over = False

    def create_connection(self, configs: Any, on_done: Any, custom_ioloop: Any) -> None:
        """pika calls this, and turns the loop until ``on_done`` has a connection or an error."""
        self._configs, self._on_done, self._loop = configs, on_done, custom_ioloop
        self._timer = self._loop.call_later(0, self._tick)

    def _tick(self) -> None:
        now = time.monotonic()
        enough = not self._keep_going() or self.winner or now > self._give_up_at
        if enough and not self._over:
            self._over = True
            for attempt in list(self._attempts.values()):
                pika_adapter.terminate(attempt, "given up")
        due = not self._attempts or now >= self._next_at
        if due and not self._over and self._started < len(self._configs):
            self._start(self._started)
        if self._attempts:
            self._timer = self._loop.call_later(self._timings.dial_tick, self._tick)
        elif self.winner:
            self._on_done(self.winner[0])
        else:
            self._on_done(DialFailed("; ".join(self._failures) or "no answer", self._refused))

    def _start(self, index: int) -> None:
        self._started += 1
        self._next_at = time.monotonic() + self._timings.dial_head_start
        finished = functools.partial(self._finished, index)
        self._attempts[index] = pika.SelectConnection(
            self._configs[index], finished, finished, finished, self._loop
        )

    def _finished(self, index: int, connection: Any, error: BaseException | None = None) -> None:
        """An attempt has opened, failed or closed."""
        if index not in self._attempts or (error is None and self.winner):
            return  # a second host that opens stays among the attempts, and the next tick ends it
        del self._attempts[index]
        if error is None:
            self.winner = (connection, self._addresses[index])
        elif not self._over:
            cause = _explain(error)
            self._failures.append(f"{self._addresses[index]}: {cause}")
            self._refused |= rabbitmq.refuses_login(cause) or bool(_TLS_REFUSAL.search(cause))
            if self._refused and self._first_connect:
                self._give_up_at = min(
                    self._give_up_at, time.monotonic() + self._timings.dial_after_refusal
                )
        self._loop.remove_timeout(self._timer)
        self._timer = self._loop.call_later(0, self._tick)


def _explain(error: Any) -> str:
    """The cause inside pika's wrappers."""
    if isinstance(error, ConnectionOpenAborted):  # by pika's own timer
        return "no answer"
    if isinstance(error, AMQPError) and error.args and isinstance(error.args[0], Exception):
        error = error.args[0]
    error = getattr(error, "exceptions", [error])[-1]
    error = getattr(error, "exception", error)
    text = repr(error) if isinstance(error, AMQPError) else f"{type(error).__name__}: {error}"
    text = text.replace("\\", "")  # of reprs within reprs
    return text + "".join(f" ({hint})" for sign, hint in _HINTS.items() if re.search(sign, text))


def _keep_record(record: logging.LogRecord) -> bool:
    """pika logs tracebacks for each failed attempt; for our connections we log one line."""
    return not _threads.is_io()


for _name in list(logging.root.manager.loggerDict):
    if _name.startswith("pika."):
        logging.getLogger(_name).addFilter(_keep_record)
