"""Serving: requests go from the I/O thread straight to the threads of oslo's executor.

A server sends signs of life even for a ``call_monitor_timeout`` below 2 s, which a stock server
does not.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

from oslo_messaging._drivers import base

from pyamqprpc._amqp.closing import Closing
from pyamqprpc._amqp.parts import Part, Phase
from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._base import logs, metrics
from pyamqprpc._base.clock import monotonic
from pyamqprpc._base.recent import Recent
from pyamqprpc._bus.lifecycle import Lifecycle
from pyamqprpc._errors import ConfigError
from pyamqprpc._rpc import wire
from pyamqprpc._rpc.serving.meter import UNKNOWN, ServerMeter
from pyamqprpc._rpc.serving.reply_sender import ReplySender

from . import _options
from ._conventions import topic_and_address
from ._incoming import IncomingRequest
from ._queues import ListenerQueues

_log = logs.OSLO

# A server remembers this many unique ids, to recognise a request that comes again.
REMEMBERED_IDS = 8192
# The metrics name this many methods at most, since an endpoint with ``__getattr__`` has any number.
MAX_METHOD_LABELS = 500
MAX_METHOD_LENGTH = 200
# ``stop`` waits this many seconds for a broker that does not answer.
STOP_TIMEOUT = 5.0
# ``cleanup`` waits this many seconds for the last metrics to be written.
METRICS_WAIT = 0.5
# A thread that waits for the I/O thread checks this often that the I/O thread is still running.
POLL = 0.05
# While acks are kept back, the I/O thread checks this often whether they have been written.
HELD_ACKS_POLL = 0.01


class Listener(base.Listener):
    """The driver's side of one oslo server, from the server's ``start`` to its ``wait``.

    As with the stock driver, a request is acked before it runs, and none is refused.

    The headings below say which thread runs each method. The I/O thread owns the state, so there is
    no lock. Workers only add their requests to ``_running``.
    """

    #: The function through which oslo's server takes requests, from ``start`` to ``stop``.
    on_incoming_callback: Any

    def __init__(self, lifecycle: Lifecycle, conf: Any, exchange: str, target: Any) -> None:
        """Declare the queues, and return once they exist, however long the broker is down."""
        super().__init__(batch_size=1, batch_timeout=None)
        options = conf.oslo_messaging_rabbit
        topic, address = topic_and_address(target, exchange)
        io = lifecycle.io()
        self._topic = topic
        self._lifecycle = lifecycle
        self._io = io
        self._queues = ListenerQueues(
            io,
            lifecycle.settings,
            options,
            exchange=exchange,
            topic=topic,
            address=address,
            on_request=self._on_request,
            on_stopped=self._report_progress,
        )
        retry_seconds = _options.reply_retry_seconds(options)
        self._replies = ReplySender(
            io, lifecycle.metrics, topic, self._report_progress, retry_seconds
        )
        # The unique ids of the latest requests.
        self._seen: Recent[str, None] = Recent(REMEMBERED_IDS)
        # The requests to hand to oslo once their acks have been written.
        self._acked: list[IncomingRequest] = []
        # The time at which each running request started.
        self._running: dict[IncomingRequest, float] = {}
        # The methods that have series of their own in the metrics.
        self._labelled_methods: set[str] = set()
        # Whether ``stop`` has been called.
        self._draining = False
        # This event is set once no queue can deliver any more.
        self._drained = threading.Event()
        # This event is set once the broker has closed the queues' channels.
        self._closed = threading.Event()
        # These events are set once no reply is unconfirmed.
        self._flushes: list[threading.Event] = []
        # The steps by which the transport's ``cleanup`` and the process's exit close the listener.
        self._part = Part(phase=Phase.SERVERS, finish_close=self._finish_close)
        with lifecycle.adding():
            lifecycle.add(self._part)
            io.soon(self._start_metering, getattr(conf, "executor_thread_pool_size", 64))
        with lifecycle.starting(self._part):
            self._declare_queues()

    # The threads that start, stop and close the server run these.

    def start(self, on_incoming_callback: Callable[[list[IncomingRequest]], None]) -> None:
        super().start(on_incoming_callback)
        self._io.soon(self._start_consuming)

    def stop(self) -> None:
        """Take no more requests. Those that were taken have been handed over when this returns."""
        if not self._io.inherited:
            self._stop(STOP_TIMEOUT)

    def cleanup(self) -> None:
        """Wait until every reply has been sent. oslo calls this once every method has returned."""
        if not self._io.inherited:
            self._flush(math.inf)
            self._lifecycle.close_parts([self._part], STOP_TIMEOUT)
            # A worker of oslo.service now ends with ``os._exit``, and never closes the transport.
            metrics.flush(METRICS_WAIT)

    def _declare_queues(self) -> None:
        io = self._io
        for supervisor in self._queues.supervisors:
            io.soon(supervisor.start)
            while not supervisor.started_or_refused.wait(POLL):
                self._lifecycle.require("open")
                if io.dialer.login_refused and not io.generation:
                    raise ConfigError(f"cannot serve {self._topic!r}, as {io.why_unsent()}")
            if supervisor.error:
                raise supervisor.error

    def _finish_close(self, closing: Closing) -> None:
        # There are three waits: for the cancels, for the closing of channels, and for the replies.
        timeout = min(closing.work_time / 3, self._lifecycle.settings.timings.close_silence)
        self._stop(timeout)
        self._flush(timeout)
        self._io.soon(self._stop_metering)

    def _stop(self, timeout: float) -> None:
        if self._closed.is_set():
            return
        self._io.soon(self._drain)
        self._wait(self._drained, timeout)
        handed_over = threading.Event()
        self._io.soon(self._close_queues, handed_over)
        self._wait(handed_over, math.inf)
        # A broker that has not answered the cancels would not answer the closes either.
        if self._drained.is_set():
            self._wait(self._closed, timeout)

    def _flush(self, timeout: float) -> None:
        flushed = threading.Event()
        self._io.soon(self._begin_flush, flushed)
        self._wait(flushed, timeout)

    def _wait(self, done: threading.Event, timeout: float) -> None:
        """Wait until the I/O thread sets the event or ends, or the timeout is over."""
        deadline = monotonic() + timeout
        while not self._io.stopped.is_set() and monotonic() < deadline:
            if done.wait(POLL):
                return

    # The workers of oslo's executor run these.

    def _on_started(self, request: IncomingRequest) -> None:
        self._running[request] = monotonic()
        timeout = request.incoming.monitor_timeout
        if timeout and request.incoming.reply_to:
            self._io.soon(self._start_monitor, request, timeout)

    def _on_finished(self, request: IncomingRequest, outcome: str, replies: list[bytes]) -> None:
        self._io.soon(self._answer, request, outcome, replies)

    # The I/O thread runs the rest.

    def _start_metering(self, workers: int) -> None:
        self._meter = ServerMeter(self._lifecycle.metrics, self._topic, (), workers, self._running)

    def _stop_metering(self) -> None:
        self._meter.close()

    def _start_consuming(self) -> None:
        if not self._draining:
            self._queues.start()

    def _drain(self) -> None:
        self._draining = True
        self._queues.drain()
        self._report_progress()

    def _begin_flush(self, flushed: threading.Event) -> None:
        self._flushes.append(flushed)
        self._report_progress()

    def _report_progress(self) -> None:
        """Wake the threads whose waits are over."""
        if self._draining and not self._queues.consuming:
            self._drained.set()
        while self._flushes and not self._replies.unconfirmed:
            self._flushes.pop().set()

    def _close_queues(self, handed_over: threading.Event) -> None:
        self._queues.close(self._closed)
        self._io.after_next_write(self._hand_over_for_the_last_time, handed_over)

    def _hand_over_for_the_last_time(self, handed_over: threading.Event) -> None:
        self._hand_over()
        self.on_incoming_callback = None
        handed_over.set()

    def _on_request(self, body: bytes) -> None:
        """Take a request that has just been acked."""
        try:
            incoming = wire.read_request(body)
        except ValueError as error:
            _log.warning("%s: dropped a malformed request: %s", self._topic, error)
            self._meter.discarded("malformed")
            return
        if incoming.unique_id:
            if incoming.unique_id in self._seen:
                self._meter.discarded("duplicate")
                return
            self._seen.put(incoming.unique_id, None)
        if not self._acked:
            self._hand_over_after_acks()
        self._acked.append(IncomingRequest(incoming, self._on_started, self._on_finished))

    def _hand_over_after_acks(self) -> None:
        """Have the requests handed to oslo once their acks are written.

        A request must not start before its ack is written, or a crash would run it twice.
        """
        if self._queues.holds_acks:
            Timer(self._io.timers, self._hand_over_after_acks).set_in(HELD_ACKS_POLL)
        else:
            self._io.after_next_write(self._hand_over)

    def _hand_over(self) -> None:
        requests = self._acked
        self._acked = []
        for request in requests:
            try:
                # This only puts the request into the executor's queue, so it does not block.
                self.on_incoming_callback([request])
            except Exception:
                # One cause is a process that can start no more threads.
                _log.exception("%s: oslo's executor did not take a request", self._topic)

    def _start_monitor(self, request: IncomingRequest, timeout: float) -> None:
        request.monitor = self._replies.monitor(request.incoming, timeout)

    def _answer(self, request: IncomingRequest, outcome: str, replies: list[bytes]) -> None:
        if request.monitor:
            request.monitor.cancel()
        self._replies.answer(request, replies)
        now = monotonic()
        started = self._running.pop(request, now)
        label = UNKNOWN if outcome == "unknown_method" else self._label(request.method)
        self._meter.ran(label, outcome, now - started)

    def _label(self, method: str) -> str:
        """Return the name under which the metrics count a method."""
        if method in self._labelled_methods:
            return method
        is_readable = len(method) <= MAX_METHOD_LENGTH and method.isprintable()
        if not is_readable or len(self._labelled_methods) >= MAX_METHOD_LABELS:
            return "_other"
        self._labelled_methods.add(method)
        self._meter.expect(method)
        return method
