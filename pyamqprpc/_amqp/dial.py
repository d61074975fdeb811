"""Opening a pika ``BlockingConnection`` to whichever address answers first."""

import enum
import functools
import ipaddress
import logging
import math
import re
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pika
from pika.adapters.utils.connection_workflow import AMQPConnectorException
from pika.exceptions import AMQPError, AuthenticationError, ConnectionOpenAborted

from pyamqprpc._base import forks, threads
from pyamqprpc._base.clock import monotonic
from pyamqprpc._config.broker_url import Address
from pyamqprpc._config.settings import Settings
from pyamqprpc._version import __version__

from . import dialects, pika_adapter, rabbitmq
from .entities import Queue
from .transport import Transport, Wakeup

# Failures are told apart by their text: pika's classes are guesses, and old releases keep no cause.
_TLS_REFUSAL = re.compile(
    r"\[SSL(?!: (UNEXPECTED_EOF|TLSV1_ALERT_INTERNAL_ERROR|TLSV1_ALERT_USER_CANCELLED))"
)
_BROKERS_REPLY = re.compile(r"""ClosedByBroker: \(\d+\) (?P<quote>['"])(?P<text>.+)(?P=quote)""")
# The advice to add to a failure, by a pattern of its text.
_HINTS = {
    "^AuthenticationError": "the broker does not offer that login method, or only over TLS",
    "WRONG_VERSION_NUMBER|record layer failure": "does that port speak TLS?",
    "CERTIFICATE_REQUIRED|ALERT_UNKNOWN_CA|ALERT_BAD_CERT": "it needs a good client certificate",
    r"^(IncompatibleProtocol|FrameTooLarge)Error(?!.*\[SSL)": "does that port want TLS?",
}


class DialFailure(enum.Enum):
    """Why a broker did not let us in. Of several hosts' reasons, the last one listed counts."""

    UNREACHABLE = "is unreachable"
    FULL = "is at its limit on connections"
    REFUSED = "refuses our credentials, vhost or TLS"


class DialFailed(Exception):
    """No host let us in."""

    def __init__(self, text: str, kind: DialFailure = DialFailure.UNREACHABLE) -> None:
        super().__init__(text)
        self.kind = kind


def dial(
    settings: Settings,
    addresses: Sequence[Address],
    wakeup: Wakeup,
    keep_going: Callable[[], bool],
    first_connect: bool,
) -> tuple[Transport, Address]:
    """Connect, calling ``keep_going`` often meanwhile, and giving up when it returns false."""
    if addresses[0].in_memory:
        # This is imported here so that other programs never load it.
        with forks.importing():
            from .memory import MemoryTransport

        return MemoryTransport(addresses[0].host, wakeup), addresses[0]
    race = _Race(settings, addresses, keep_going, first_connect)
    try:
        blocking = pika_adapter.open_blocking(None, race)
    except ValueError as error:
        # This is how pika reports a reset just after the TCP handshake.
        if not isinstance(error.__context__, OSError):
            raise
        raise DialFailed(_explain(error.__context__)) from None
    assert race.winner
    return pika_adapter.PikaTransport(blocking, wakeup), race.winner.host


def declare_on_own_connection(settings: Settings, address: Address, queue: Queue) -> bool:
    """Try to declare a transient queue, and return whether the broker forbids such queues.

    That refusal ends the whole connection, so this blocks on one of its own.
    """
    if address.in_memory:
        return False
    try:
        with pika_adapter.open_blocking(_parameters(settings, address, address.host)) as connection:
            connection.channel().queue_declare(
                queue.name, auto_delete=queue.auto_delete, arguments=dict(queue.arguments)
            )
    except Exception as error:
        return rabbitmq.forbids_transient_queues(str(error))
    return False


def _parameters(settings: Settings, address: Address, ip: str) -> Any:
    credentials: Any = pika.PlainCredentials(address.user, address.password)
    if address.external:
        credentials = pika.credentials.ExternalCredentials()
    context = settings.ssl_context
    properties = {"product": "pyamqprpc", "version": __version__, "connection_name": settings.name}
    return pika.ConnectionParameters(
        host=ip,
        port=address.port,
        virtual_host=address.vhost,
        credentials=credentials,
        heartbeat=settings.heartbeat,
        ssl_options=pika.SSLOptions(context, address.host) if context else None,
        socket_timeout=5,
        stack_timeout=10,
        client_properties={key: value for key, value in properties.items() if value},
    )


class _Winner(NamedTuple):
    #: pika's open ``SelectConnection``.
    connection: Any
    host: Address


class _Race:
    """Starts an attempt for each address of each host in turn, and keeps the first to succeed.

    The I/O thread runs it on one pika loop. Only ``_look_up`` runs on other threads.
    """

    def __init__(
        self,
        settings: Settings,
        hosts: Sequence[Address],
        keep_going: Callable[[], bool],
        first_connect: bool,
    ) -> None:
        self._settings = settings
        self._timings = settings.timings
        self._keep_going = keep_going
        self._first_connect = first_connect
        # The first attempt to succeed.
        self.winner: _Winner | None = None
        # The hosts that are yet to be tried, each with its name or one of its IP addresses.
        self._waiting = deque((host, host.host) for host in hosts)
        # The number of names that are being looked up.
        self._lookups = 0
        # pika's connections that are being opened.
        self._attempts: set[Any] = set()
        # The reasons why attempts have failed. The dict serves as an ordered set.
        self._failures: dict[str, None] = {}
        # The kinds of those failures.
        self._kinds = {DialFailure.UNREACHABLE}
        # An error that is not the broker's.
        self._fault: Exception | None = None
        # The time at which the next attempt joins those under way.
        self._next_at = 0.0
        # The time at which we stop waiting for other hosts, once one host has refused us.
        self._give_up_at = math.inf
        # Whether the race is decided. It may still wait for the losers to close.
        self._over = False

    def create_connection(self, configs: Any, on_done: Any, custom_ioloop: Any) -> None:
        """pika calls this, and turns the loop until ``on_done`` has a connection or an error."""
        self._on_done = on_done
        self._loop = custom_ioloop
        pika_adapter.LoopTimers(self._loop)
        self._timer = self._loop.call_later(0, self._tick)

    def _tick(self) -> None:
        now = monotonic()
        keep_going = self._keep_going()
        if self.winner or not keep_going or now > self._give_up_at:
            self._end_other_attempts()
        next_is_due = now >= self._next_at or not self._is_busy
        if self._waiting and next_is_due and not self._over:
            self._next_at = now + self._timings.dial_head_start
            self._start(*self._waiting.popleft())
        if self._is_busy:
            self._timer = self._loop.call_later(self._timings.dial_tick, self._tick)
        else:
            self._over = True
            self._on_done(self._result())

    @property
    def _is_busy(self) -> bool:
        return bool(self._attempts or self._lookups)

    def _end_other_attempts(self) -> None:
        if self._over:
            return
        self._over = True
        # A lookup cannot be interrupted, so we only stop waiting for it.
        self._lookups = 0
        for attempt in list(self._attempts):
            pika_adapter.terminate(attempt, "given up")

    def _result(self) -> Any:
        """The winner's connection, or the error for pika to raise."""
        if self.winner:
            return self.winner.connection
        if self._fault:
            return self._fault
        kind = max(self._kinds, key=list(DialFailure).index)
        return DialFailed("; ".join(self._failures) or "no answer", kind)

    def _tick_soon(self) -> None:
        self._loop.remove_timeout(self._timer)
        self._timer = self._loop.call_later(0, self._tick)

    def _start(self, host: Address, place: str) -> None:
        try:
            ipaddress.ip_address(place)
        except ValueError:
            self._lookups += 1
            threads.new("lookup", self._look_up, host).start()
            return
        finished = functools.partial(self._finished, host)
        parameters = _parameters(self._settings, host, place)
        attempt = pika.SelectConnection(
            parameters,
            on_open_callback=finished,
            on_open_error_callback=finished,
            on_close_callback=finished,
            custom_ioloop=self._loop,
        )
        self._attempts.add(attempt)

    def _look_up(self, host: Address) -> None:
        ips = []
        failure = None
        try:
            for *_, found in socket.getaddrinfo(host.host, host.port, type=socket.SOCK_STREAM):
                # An IPv6 address has four fields. The last is its scope, if it is link-local.
                scope = found[3] if len(found) == 4 else 0
                ips.append(f"{found[0]}%{scope}" if scope else str(found[0]))
        except Exception as error:
            failure = error
        self._loop.add_callback_threadsafe(lambda: self._looked_up(host, ips, failure))

    def _looked_up(self, host: Address, ips: list[str], error: Exception | None) -> None:
        if self._over:
            return
        self._lookups -= 1
        # The host's addresses go to the front, each once and in the resolver's order.
        for ip in reversed(dict.fromkeys(ips)):
            self._waiting.appendleft((host, ip))
        self._next_at = 0
        if error:
            self._failed(host, error)
        self._tick_soon()

    def _finished(self, host: Address, connection: Any, error: Exception | None = None) -> None:
        """An attempt has opened, failed or closed."""
        if connection not in self._attempts:
            return
        if error is None and self.winner:
            # A second host has opened. It stays among the attempts, so the next tick ends it.
            return
        self._attempts.remove(connection)
        if error is None:
            self.winner = _Winner(connection, host)
        elif not self._over:
            self._failed(host, error)
        self._tick_soon()

    def _failed(self, host: Address, error: Exception) -> None:
        error = _unwrap(error)
        if not isinstance(error, (AMQPError, AMQPConnectorException, OSError)):
            self._fault = error
        cause = _explain(error)
        self._failures[f"{host}: {_brokers_words(cause)}"] = None
        if dialects.is_full(cause):
            self._kinds.add(DialFailure.FULL)
        elif _is_refusal(error, cause):
            self._kinds.add(DialFailure.REFUSED)
            if self._first_connect:
                patience = self._timings.dial_after_refusal
                self._give_up_at = min(self._give_up_at, monotonic() + patience)


def _unwrap(error: Any) -> Any:
    """The cause inside pika's wrappers."""
    if isinstance(error, AMQPError) and error.args and isinstance(error.args[0], Exception):
        error = error.args[0]
    # A failed workflow has an error for each step that it tried, and a step's error has a cause.
    error = getattr(error, "exceptions", [error])[-1]
    return getattr(error, "exception", error)


def _is_refusal(error: Exception, cause: str) -> bool:
    no_such_login = isinstance(error, AuthenticationError)
    return no_such_login or dialects.refuses_login(cause) or bool(_TLS_REFUSAL.search(cause))


def _explain(error: Exception) -> str:
    if isinstance(error, ConnectionOpenAborted):
        # pika's own timer has ended the attempt.
        return "no answer"
    text = repr(error) if isinstance(error, AMQPError) else f"{type(error).__name__}: {error}"
    # pika nests reprs within reprs, which fills the text with backslashes.
    text = text.replace("\\", "")
    hints = [f" ({hint})" for pattern, hint in _HINTS.items() if re.search(pattern, text)]
    return text + "".join(hints)


def _brokers_words(cause: str) -> str:
    """The broker's own reply, if the cause quotes one, without pika's guesses around it."""
    match = _BROKERS_REPLY.search(cause)
    return match["text"] if match else cause


def _keep_record(record: logging.LogRecord) -> bool:
    """pika logs tracebacks for each failed attempt; for our connections we log one line."""
    return not threads.is_io()


for _name in list(logging.root.manager.loggerDict):
    if _name.startswith("pika."):
        logging.getLogger(_name).addFilter(_keep_record)
