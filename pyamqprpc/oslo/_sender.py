"""Calls and casts, with the stock driver's rules for waiting, retrying and failing."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import oslo_messaging
from oslo_messaging._drivers.common import deserialize_remote_exception

from pyamqprpc._amqp.connection import Connection
from pyamqprpc._amqp.message import Message, PublishOutcome
from pyamqprpc._base.clock import monotonic
from pyamqprpc._bus.lifecycle import Lifecycle
from pyamqprpc._config.checks import MAX_SECONDS
from pyamqprpc._errors import CallTimeout, Error, SendTimeout, Unavailable
from pyamqprpc._rpc import topology, wire
from pyamqprpc._rpc.calling.caller import Caller
from pyamqprpc._rpc.calling.calls import PendingCalls, State
from pyamqprpc._rpc.calling.future import Waiter
from pyamqprpc._rpc.calling.outgoing import Outgoing, Target

from . import _options
from ._conventions import CONTEXT_PREFIX, encode, next_managed_queue, topic_and_address

# A sending thread looks at its request this often until the broker has confirmed it.
CHECK_UNCONFIRMED_EVERY = 0.25
# From then on it sleeps until the timeout, but for at most this long at a time.
CHECK_CONFIRMED_EVERY = 60.0
# It never sleeps for less than this, so that it does not spin while the I/O thread ends a request.
MIN_CHECK_PAUSE = 0.005
# A call that finds no queue is sent again at least this often.
MAX_RESEND_PAUSE = 5.0
# A request that does not wait for a server to start waits this many times for one to bind again.
MAX_REBIND_WAITS = 10
# A request fails once the broker has neither confirmed nor returned this many copies in a row. A
# queue that elects a leader nacks copies for a moment, but a full one may do so for good.
MAX_COPIES = 150
# Like the stock driver, we put every request in an envelope.
_IS_ENVELOPED = True


class _NoQueue(Unavailable):
    """The broker has returned the request."""


class _Outage(NamedTuple):
    """The start of a request's wait for a connection."""

    began: float
    failed_dials: int  # The number of attempts to connect that had failed by then.


class _OsloCall(Outgoing):
    """A call or cast that waits for the broker as ``retry`` says, and only then for its timeout.

    So it has no deadline in the table of pending calls. Its sending thread has ``check`` run
    whenever one of the two waits may be over. The I/O thread runs all its methods.
    """

    trusts_confirm = True
    #: The caller that it is submitted to.
    caller: Caller
    #: Returns how many seconds it may wait for a connection, or ``None`` for no limit.
    retry_seconds: Callable[[], float | None]
    #: Whether it fails if no queue takes it, which is oslo's ``at_least_once``.
    mandatory = False
    #: How many seconds it waits for a reply once it has reached the broker.
    timeout = math.inf
    #: When that wait ends. The sending thread reads this too.
    times_out_at = math.inf
    #: The failure in its reply, as the server sent it.
    failure: object = None
    # The time at which the broker first confirmed or returned the request.
    _reached_broker_at = math.inf
    # The present wait for a connection, if there is one.
    _outage: _Outage | None = None
    # The number of times that the request has waited for a server to bind again.
    _rebind_waits = 0
    # The number of copies that have been written since the broker last returned one.
    _copies = 0

    def is_persistent(self, connection: Connection) -> bool:
        return not self.target.fanout or self.caller.settings.flags.durable_fanout

    def fill(
        self, copy: Message, new_id: str, reply_address: tuple[bytes, ...], now: float
    ) -> None:
        """Give every copy the same unique id, by which a server drops a copy that it has had."""
        self.unique_id = self.id
        self._copies += 1
        if self._copies >= MAX_COPIES:
            self.idempotent = False
        if self.timeout < MAX_SECONDS:
            copy.deadline = min(now + self.timeout, self.times_out_at)
        copy.body = wire.request(self.tail, _IS_ENVELOPED, self.id.encode(), *reply_address)

    def on_confirmed(self) -> None:
        # The stock driver never sends a confirmed request again.
        self.idempotent = False
        self._time_out_after(self.timeout)

    def on_returned(self) -> bool:
        """Ask the servers of the address to bind again, since the broker can lose a binding."""
        self._copies = 0
        key = topology.rebind_key(self.target.exchange, self.target.address)
        notice = self.caller.io.send_notice(key, b"")
        if self.is_cast or self.mandatory:
            notice.waiters.append(lambda: self._on_notice_settled(notice.value[0]))
        else:
            self._wait_for_server()
        return True

    def _on_notice_settled(self, outcome: PublishOutcome) -> None:
        """Send the request again if a server has heard the notice, and else end it."""
        if self.state is not State.UNSENT:
            return
        pending = self.caller.pending
        if outcome is PublishOutcome.CONFIRMED and self._rebind_waits < MAX_REBIND_WAITS:
            self._rebind_waits += 1
            self._send_after(self.caller.timings.resend_after)
        elif self.target.fanout:
            pending.end(self, "ok")
        else:
            pending.end(self, "unroutable", _NoQueue(f"{self.where}: no queue takes it"))

    def _wait_for_server(self) -> None:
        """Send a call again until its timeout. Failing at once would make callers' loops spin."""
        # No sign of life can come meanwhile, so the monitor's timeout applies too.
        self._time_out_after(min(self.timeout, self.monitor))
        waited = monotonic() - self.began
        # The pause is an eighth of the wait so far, within its bounds.
        pause = max(self.caller.timings.resend_after, waited / 8)
        self._send_after(min(pause, MAX_RESEND_PAUSE))

    def _send_after(self, seconds: float) -> None:
        self.caller.pending.send_later(self, monotonic() + seconds)
        self.caller.schedule_sweep()

    def _time_out_after(self, seconds: float) -> None:
        self._reached_broker_at = min(self._reached_broker_at, monotonic())
        self.times_out_at = self._reached_broker_at + seconds

    def on_reply(self, pending: PendingCalls[Any], payload: dict[str, Any], now: float) -> None:
        if payload.get("failure"):
            self.failure = payload["failure"]
            pending.end(self, "remote_error")
        else:
            pending.reply(self, payload, now)

    def check(self, failed_dials: int) -> None:
        """End the request if it is overdue. ``failed_dials`` is the count at the previous check."""
        io = self.caller.io
        now = monotonic()
        if now >= self.times_out_at:
            self._time_out()
        elif io.connection or self.state is not State.UNSENT:
            self._outage = None
        else:
            self._outage = self._outage or _Outage(now, failed_dials)
            if self._retries_are_over(self._outage, now):
                error = Unavailable(f"{self.where}: {io.why_unsent()}")
                self.caller.pending.end(self, "not_sent", error)

    def _time_out(self) -> None:
        if self.state is State.CONFIRMED:
            text = f"{self.where}: no reply within {self.timeout:g} s; it may still run"
            self.caller.pending.end(self, "timeout", CallTimeout(text))
        else:
            text = f"{self.where}: no queue took it in time, as it has no server or no binding"
            self.caller.pending.end(self, "unroutable", SendTimeout(text))

    def _retries_are_over(self, outage: _Outage, now: float) -> bool:
        io = self.caller.io
        # Even with no retries, a request waits for one attempt to connect.
        if io.dialer.failed_dials == outage.failed_dials:
            return False
        # If the very first login is refused, the configuration is wrong and waiting will not help.
        if io.dialer.login_refused and not io.generation:
            return True
        seconds = self.retry_seconds()
        return seconds is not None and now >= outage.began + seconds


class DriverSender:
    """Sends a driver's calls and casts.

    Any thread may use it. Values are converted, and errors rebuilt, in the thread that sends.
    """

    def __init__(self, lifecycle: Lifecycle, options: Any, allowed_modules: list[str]) -> None:
        self._lifecycle = lifecycle
        # The options of [oslo_messaging_rabbit].
        self._options = options
        # The modules whose remote exceptions oslo rebuilds.
        self._allowed_modules = allowed_modules
        self._uses_queue_manager = options.use_queue_manager
        # The queue manager has named the reply queue of this caller. A forked child has another.
        self._named_caller: Caller | None = None
        # Each caller has its own lock for the naming, since a fork may leave the parent's one held.
        self._naming_locks: dict[Caller, threading.Lock] = {}

    def send(
        self,
        target: Any,
        exchange: str,
        context: Any,
        message: dict[str, Any],
        *,
        is_cast: bool,
        timeout: float | None,
        monitor_timeout: float | None,
        retry: int | None,
        mandatory: bool,
    ) -> Any:
        """Return a call's result, or ``None`` once a cast is confirmed. Raises oslo's errors."""
        began = monotonic()
        method = str(message.get("method"))
        topic, address = topic_and_address(target, exchange)
        route = _route(exchange, topic, address, bool(target.fanout), retry != 0, monitor_timeout)
        fields = message if is_cast else message | {"_timeout": monitor_timeout}
        tail = _encode_request(context, fields)
        where = f"{address}.{method}"
        try:
            caller = self._lifecycle.caller()
            if self._uses_queue_manager and not is_cast:
                self._name_reply_queue(caller)
            waiter = Waiter(caller.new_id())
            request = _OsloCall(waiter, route, method, where, tail, began, math.inf, is_cast)
            request.caller = caller
            request.mandatory = mandatory
            request.retry_seconds = functools.partial(_options.retry_seconds, self._options, retry)
            if timeout is not None:
                request.timeout = max(0, timeout)
            result = _send_and_wait(caller, request)
        except _NoQueue as error:
            if not mandatory:
                return None
            raise oslo_messaging.MessageUndeliverable(error, exchange, address, message) from None
        except (CallTimeout, SendTimeout) as error:
            text = f"Timed out waiting for a reply to message ID {request.id} ({error})"
            raise oslo_messaging.MessagingTimeout(text) from None
        except Error as error:
            raise oslo_messaging.MessageDeliveryFailure(str(error)) from error
        if request.failure:
            raise deserialize_remote_exception(request.failure, self._allowed_modules)
        return result

    def _name_reply_queue(self, caller: Caller) -> None:
        """Have the queue manager name the reply queue, before this process's first call."""
        if self._named_caller is caller:
            return
        with self._naming_locks.setdefault(caller, threading.Lock()):
            if self._named_caller is not caller:
                queue = next_managed_queue("reply", self._options, caller.settings.flags)
                caller.io.soon(caller.keep_reply_queue, queue)
                self._named_caller = caller


# The cache is there for speed, since a service sends to the same few targets again and again.
@functools.lru_cache(maxsize=1024)
def _route(
    exchange: str, topic: str, address: str, fanout: bool, resend: bool, monitor: float | None
) -> Target:
    return Target(
        topic=topic,
        exchange=exchange,
        address=address,
        key=b"" if fanout else address.encode(),
        control_key="",  # The driver sends no cancels and no readings of its clock.
        fanout=fanout,
        per_call=False,
        idempotent=resend,  # This allows an unconfirmed request to be sent again.
        monitor=monitor or math.inf,
    )


def _encode_request(context: Any, fields: dict[str, Any]) -> bytes:
    """Return the part of a request that is the same in each copy."""
    entries = context if isinstance(context, dict) else context.to_dict()
    payload = fields | {f"{CONTEXT_PREFIX}{key}": value for key, value in entries.items()}
    # The opening brace is left out, because the ids of each copy go in front.
    return wire.enveloped_tail(encode(payload)[1:])


def _send_and_wait(caller: Caller, request: _OsloCall) -> Any:
    io = caller.io
    waiter = request.recipient
    failed_dials = io.dialer.failed_dials
    pause = min(request.timeout, CHECK_UNCONFIRMED_EVERY)
    caller.submit(request)
    try:
        while not waiter.done_lock.acquire(timeout=max(pause, MIN_CHECK_PAUSE)):
            left = request.times_out_at - monotonic()
            is_confirmed = request.state is State.CONFIRMED
            if left <= 0 or not is_confirmed:
                io.soon(request.check, failed_dials)
            failed_dials = io.dialer.failed_dials
            pause = min(left, CHECK_CONFIRMED_EVERY if is_confirmed else CHECK_UNCONFIRMED_EVERY)
    except BaseException:
        # Ctrl-C or eventlet's ``Timeout`` ends the wait. A request that has been sent still runs.
        caller.abandon(request)
        raise
    if request.error:
        raise request.take_error()
    return request.result
