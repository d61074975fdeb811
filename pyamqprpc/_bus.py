"""``connect``, and the bus that it returns."""

import contextlib
import multiprocessing.util
import os
import signal
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from prometheus_client import REGISTRY, CollectorRegistry

from . import _checks, _metrics, _settings
from ._amqp.closing import Closing
from ._amqp.link import Link
from ._errors import Closed, ConfigError
from ._push.events import MAX_TYPE_BYTES, Route
from ._push.inbox import Inbox
from ._push.publisher import Publisher
from ._push.resource import Change, Fetch, ListIds
from ._push.source import RemoteSource, SourceEndpoint
from ._push.syncer import MIN_PATIENCE
from ._push.watch import Watch
from ._rpc.caller import Caller
from ._rpc.client import Client
from ._rpc.dispatch import Dispatcher
from ._rpc.server import Server

FETCH_WORKERS = 8  # few, so that a fleet that resyncs waits in the broker, not in the database
EXIT_TIMEOUT = 30

Part = TypeVar("Part", Server, Publisher, Watch)


def connect(
    url: str | Sequence[str] | None = None,
    *,
    exchange: str = "pyamqprpc",
    routing: str = "direct",
    queues: str | None = None,
    heartbeat: int = 10,
    connect_timeout: float = 30,
    max_message_bytes: int = 16 * 2**20,
    ssl_context: ssl.SSLContext | None = None,
    registry: CollectorRegistry = REGISTRY,
    name: str | None = None,
) -> "Bus":
    """Connect to a broker, and stay connected until the bus is closed.

    :param url: One URL, a list of them, or oslo's multi-host form. The default is
        ``$PYAMQPRPC_URL``, and then localhost.
    :param exchange: The RPC exchange, and the prefix of the exchanges for events.
    :param routing: ``"direct"`` for an exchange per type, or ``"topic"`` for one exchange.
    :param queues: ``"durable"``, ``"quorum"`` or ``"transient"``, for the queues that servers
        declare. The default is durable, or with a ``rabbit://`` URL what oslo would use.
    :param heartbeat: In seconds. A silent link is noticed within twice this, plus 10.
    :param connect_timeout: How long to try before raising :class:`Unavailable`. Refused
        credentials, vhosts and certificates raise :class:`ConfigError` at once.
    :param max_message_bytes: The largest request, reply or event. Keep it within the broker's.
    :param ssl_context: For a private CA or a client certificate.
    :param registry: Where the Prometheus metrics go.
    :param name: The connection's name in the broker's tools.
    """
    if not isinstance(registry, CollectorRegistry):
        raise ConfigError(f"registry must be a CollectorRegistry, not {registry!r:.80}")
    settings = _settings.read(
        url,
        exchange=exchange,
        routing=routing,
        queues=queues,
        heartbeat=heartbeat,
        connect_timeout=connect_timeout,
        max_message_bytes=max_message_bytes,
        ssl_context=ssl_context,
        name=name,
    )
    bus = Bus(settings, _metrics.of(registry))
    try:
        link = bus._use(must_connect=True).link
        link.started.wait()
        if link.failure:
            raise link.failure
    except BaseException:
        bus.close(timeout=1)
        raise
    return bus


class Bus:
    """One connection to the broker, and all that is served, called, published and watched on it.

    Make one with :func:`connect`; one per process is enough. Any thread may use it. In a forked
    child it connects anew when first used. ``_lock`` guards ``_state``, ``_caller`` and ``_parts``.
    """

    def __init__(self, settings: _settings.Settings, metrics: _metrics.Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._state = "open"  # then "draining", while methods may still call and publish; "closed"
        self._parts: dict[Server | Publisher | Watch, None] = {}
        self._reset()
        _buses.add(self)

    def _reset(self) -> None:
        """At first, and again in a forked child."""
        self._lock = threading.RLock()  # a signal handler may close the bus
        self._caller: Caller | None = None
        self._signalled = False
        self._waiters: set[SimpleQueue[None]] = set()
        self._done = threading.Event()
        self._parts = {part: None for part in self._parts if isinstance(part, Publisher)}
        for publisher in self._of(Publisher):
            publisher._reset()

    def __repr__(self) -> str:
        return f"<pyamqprpc.Bus {self._settings.exchange!r} on {self._settings.brokers}>"

    def __enter__(self) -> "Bus":
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        self._close(30, clean=exc_type is None)

    @property
    def connected(self) -> bool:
        """Whether the connection is up right now."""
        return self._caller is not None and self._caller.link.connection is not None

    def serve(
        self,
        topic: str,
        *endpoints: object,
        server: str | None = None,
        version: str | None = None,
        namespace: str | None = None,
        exchange: str | None = None,
        workers: int = 32,
    ) -> Server:
        """Run the ``@rpc`` methods of the endpoints for a topic, and return once consuming.

        :param server: A name by which clients can address this server alone.
        :param version: The endpoints' version, unless one has an ``rpc_version`` attribute.
        :param namespace: Their namespace, unless one has an ``rpc_namespace`` attribute.
        :param workers: How many methods may run at once.
        """
        dispatcher = Dispatcher(endpoints, version, namespace)
        with self._adding() as link:
            part = Server(link, topic, dispatcher, server, exchange, workers, self._forget)
            self._parts[part] = None
        with _or_close(part):
            part._start()
        return part

    def client(self, topic: str, **options: Any) -> Client:
        """A client of a topic. It costs nothing on the broker.

        :param timeout: Seconds for the whole of a call or cast; 60 by default.
        :param server: Reach only the server of this name.
        :param version: The least version that the endpoint must have, such as ``"1.2"``.
        :param namespace: The endpoint's namespace.
        :param context: A dict of JSON values for ``current_request().context``.
        :param fanout: Cast to every connected server of the topic.
        :param exchange: Another exchange than the bus's.
        :param monitor_timeout: Give up after this many seconds with no sign from the server.
        :param idempotent: Allow a request to be sent, and run, again if it may have been lost.
        :param reply_queue: ``"shared"``, or ``"per-call"`` for servers that predate it.
        """
        if self._state == "closed":
            raise Closed(f"{self!r} is closed")
        return Client(self._use, self._settings, topic, options)

    def publisher(
        self, type: str, *, fetch: Fetch | None = None, list_ids: ListIds | None = None
    ) -> Publisher:
        """A publisher of one type of resource.

        :param fetch: Answers watchers. Given ids, it returns the :class:`Resource` of each that
            exists, read from committed state.
        :param list_ids: Returns every id, for watches with ``everything=True``.
        """
        _checks.functions(fetch=fetch, list_ids=list_ids)
        if list_ids and not fetch:
            raise ConfigError("a publisher with list_ids= needs fetch= too")
        route = self._route(type)
        with self._adding():
            part = Publisher(lambda: self._use().link, route, self._forget)
            self._parts[part] = None
        with _or_close(part):
            part._start()
            if fetch:
                endpoint = SourceEndpoint(fetch, list_ids, self._settings.max_message_bytes)
                part._server = self.serve(route.fetch_topic, endpoint, workers=FETCH_WORKERS)
        return part

    def watch(
        self,
        type: str,
        *,
        fetch: Fetch | None = None,
        list_ids: ListIds | None = None,
        on_change: Callable[[Change], object] | None = None,
        everything: bool = False,
        audit: float | None = 900,
    ) -> Watch:
        """A cache of one type of resource.

        :param fetch: Reads the source directly; by default the type's publishers are asked.
        :param list_ids: The same for listing the ids, which only ``everything`` needs.
        :param on_change: Called with each :class:`Change`, one at a time, on a thread of its own.
        :param everything: Follow the whole type, with no need to subscribe.
        :param audit: Seconds between checks against the source, or ``None`` for no checks.
        """
        _checks.functions(fetch=fetch, list_ids=list_ids, on_change=on_change)
        _checks.choice("everything", everything, (False, True))
        if audit is not None:
            _checks.seconds("audit", audit)
        if everything and fetch and not list_ids:
            raise ConfigError("a watch with everything=True and fetch= needs list_ids= too")
        route = self._route(type)
        client = self.client(route.fetch_topic, idempotent=True, timeout=4 * MIN_PATIENCE)
        remote = RemoteSource(client, self._settings.max_message_bytes)
        with self._adding():
            part = Watch(
                self._inbox,
                route,
                remote,
                fetch,
                list_ids,
                on_change,
                everything,
                audit,
                self._forget,
            )
            self._parts[part] = None
        with _or_close(part):
            part._start()
        return part

    def wait(self) -> None:
        """Block until the bus is closed or, in the main thread, until SIGINT or SIGTERM."""
        wake: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe in a signal handler

        def on_signal(*_: object) -> None:
            self._signalled = True
            wake.put(None)

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, on_signal))
            self._waiters.add(wake)
            stack.callback(self._waiters.discard, wake)
            while not self._done.is_set():
                # The kernel may hand a signal to another thread, which would not wake this one.
                with contextlib.suppress(Empty):
                    wake.get(timeout=0.25)
                    break

    def close(self, timeout: float = 30) -> None:
        """Drain the servers, flush the publishers, end every pending call and disconnect.

        It returns within the timeout, and may be repeated. Called from an RPC method, it starts
        all that and returns.
        """
        self._close(timeout, clean=True)

    def _route(self, type: str) -> Route:
        type = _checks.name("type", type, MAX_TYPE_BYTES)
        return Route(self._settings.exchange, type, self._settings.routing)

    def _use(self, must_connect: bool = False) -> Caller:
        """This process's caller, and through it its link, which is started if need be."""
        if self._caller is None:
            with self._lock:
                if self._caller is None and self._state != "open":
                    raise Closed(f"{self!r} is closed")
                if self._caller is None:
                    link = Link(self._settings, self._metrics, must_connect=must_connect)
                    self._inbox = Inbox(link)
                    # Unlike atexit, this also runs when a multiprocessing child exits.
                    self._at_exit = multiprocessing.util.Finalize(
                        None, self._close, (EXIT_TIMEOUT, False, True), exitpriority=20
                    )
                    self._caller = Caller(link)
        return self._caller

    @contextlib.contextmanager
    def _adding(self) -> Iterator[Link]:
        with self._lock:
            if self._state != "open":
                raise Closed(f"{self!r} is closed")
            yield self._use().link

    def _forget(self, part: Server | Publisher | Watch) -> None:
        with self._lock:
            self._parts.pop(part, None)

    def _of(self, kind: type[Part]) -> list[Part]:
        with self._lock:
            return [part for part in self._parts if isinstance(part, kind)]

    def _close(self, timeout: float, clean: bool, hurry: bool = False) -> None:
        _checks.seconds("timeout", timeout, zero=True)
        in_method = any(server._in_method for server in self._of(Server))
        with self._lock:
            first, caller = self._state == "open", self._caller
            self._state = "draining" if first else self._state
        if not first:
            ours = threading.current_thread().name.startswith("pyamqprpc-")
            self._done.wait(0 if ours else timeout)  # the first closer may be waiting for us
        elif caller is None:
            self._finished()
        else:
            closing = Closing(caller.link, timeout, hurry=hurry or self._signalled)
            closing.clean &= clean
            if in_method:
                closer = threading.Thread(
                    target=self._shut_down,
                    args=(caller, closing),
                    name="pyamqprpc-close",
                    daemon=False,
                )
                closer.start()
            else:
                self._shut_down(caller, closing)

    def _shut_down(self, caller: Caller, closing: Closing) -> None:
        """Each step may still need those after it: a method may watch, publish and call."""
        link = caller.link
        try:
            for server in self._of(Server):
                server._drain()
            for server in self._of(Server):
                server._close(closing)
            for watch in self._of(Watch):
                watch._stop()
            for watch in self._of(Watch):
                watch._join(closing)
            for publisher in self._of(Publisher):
                publisher._finish(closing)
            caller.close(closing)
            link.stop()
            closing.wait_for_broker(link.stopped)
        finally:
            link.stop(abort=True)
            link.thread.join(closing.reserve)
            self._at_exit.cancel()
            self._finished()
        caller.join(closing)

    def _finished(self) -> None:
        self._state = "closed"
        self._parts = {}
        _buses.discard(self)
        self._done.set()
        for wake in self._waiters.copy():
            wake.put(None)


@contextlib.contextmanager
def _or_close(part: Server | Publisher | Watch) -> Iterator[None]:
    try:
        yield
    except BaseException:
        part.close(timeout=2)
        raise


_buses: set[Bus] = set()  # those not yet closed


def _after_fork() -> None:
    for bus in _buses:
        bus._reset()


os.register_at_fork(after_in_child=_after_fork)
