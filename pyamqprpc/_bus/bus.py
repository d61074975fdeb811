"""The bus, from which servers, clients, publishers and watches are made."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._base import forks
from pyamqprpc._config import checks
from pyamqprpc._errors import ConfigError
from pyamqprpc._push.codec import Codec
from pyamqprpc._push.events import MAX_TYPE_BYTES, Route
from pyamqprpc._push.publishing.endpoint import SourceEndpoint
from pyamqprpc._push.publishing.publisher import Publisher
from pyamqprpc._push.resource import Change, Data, Fetch, ListIds
from pyamqprpc._push.source import SourceFunctions
from pyamqprpc._push.watching.group import WatchGroup
from pyamqprpc._push.watching.reader import Reader
from pyamqprpc._push.watching.remote import RemoteSource
from pyamqprpc._push.watching.watch import Watch
from pyamqprpc._push.watching.workers import refuse_if_body_would_not_run
from pyamqprpc._rpc.calling.client import Client, ClientOptions
from pyamqprpc._rpc.contract import error_classes
from pyamqprpc._rpc.serving.dispatch import Dispatcher
from pyamqprpc._rpc.serving.server import Server
from pyamqprpc._rpc.typed import loading

from .lifecycle import Lifecycle

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Bus:
    """One connection to the broker, and all that is served, called, published and watched on it.

    Make one with :func:`connect`; one per process is enough. Any thread may use it. In a forked
    child it connects anew when first used.
    """

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._settings = lifecycle.settings
        self._lifecycle = lifecycle
        # A forked child has an I/O thread of its own, and so gets a group with a new lock.
        self._watch_groups: dict[IOThread, WatchGroup] = {}

    def __repr__(self) -> str:
        return f"<pyamqprpc.Bus {self._settings.exchange!r} on {self._settings.brokers}>"

    def __enter__(self) -> "Bus":
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        self._lifecycle.close(30, clean=exc_type is None)

    async def __aenter__(self) -> "Bus":
        return self

    async def __aexit__(self, exc_type: object, *exc_info: object) -> None:
        """Close the bus on another thread, so that the event loop goes on."""
        # A program that does not use asyncio does not import it for us.
        import asyncio

        # The close goes on even if this task is cancelled before the thread has begun it.
        await asyncio.shield(asyncio.to_thread(self._lifecycle.close, 30, clean=exc_type is None))

    @property
    def connected(self) -> bool:
        """Whether the connection is up right now. Asking does not make a lazy bus connect."""
        return self._lifecycle.connected

    def serve(
        self,
        topic: str,
        *endpoints: object,
        server: str | None = None,
        version: str | None = None,
        namespace: str | None = None,
        exchange: str | None = None,
        workers: int = 32,
        raises: Sequence[type[BaseException]] = (),
    ) -> Server:
        """Run the ``@rpc`` methods of the endpoints for a topic, and return once consuming.

        :param server: A name by which clients can address this server alone.
        :param version: The endpoints' version, unless one has an ``rpc_version`` attribute.
        :param namespace: Their namespace, unless one has an ``rpc_namespace`` attribute.
        :param workers: How many methods may run at once.
        :param raises: Expected errors of every method and of the middleware; see :func:`rpc`.
        """
        # For a contract this builds pydantic's schemas: see `loading.making_schemas`.
        with forks.importing():
            dispatcher = Dispatcher(endpoints, version, namespace, raises)
        return Server(self._lifecycle, topic, dispatcher, server, exchange, workers)

    def client(self, topic: str, **options: "Unpack[ClientOptions]") -> Client:
        """A client of a topic. It costs nothing on the broker.

        :param timeout: Seconds for the whole of a call or cast; 60 by default.
        :param server: Reach only the server of this name.
        :param version: The least version that the endpoint must have, such as ``"1.2"``.
        :param namespace: The endpoint's namespace.
        :param context: A dict of JSON values for ``current_request().context``. Inside a method, a
            client with none passes its caller's on.
        :param inherit: Inside a method, ``False`` takes neither the context nor the deadline from
            its caller. A task or thread with a copy of the method's ``contextvars`` inherits only
            until the method ends.
        :param raises: Error classes that come back as themselves, in place of :class:`RemoteError`.
        :param fanout: Cast to every server of the topic.
        :param exchange: Another exchange than the bus's.
        :param monitor_timeout: Give up after this many seconds with no sign from the server. That
            sends two in this time, but none while the call waits in the broker.
        :param idempotent: Allow a request to be sent, and run, again if it may have been lost.
        :param fail_fast: Raise :class:`Unavailable` at once while the bus is known to be
            disconnected. A request that was made before that was known still waits.
        :param reply_queue: ``"shared"``, or ``"per-call"`` for servers that predate it.
        """
        self._lifecycle.require("open", "draining")
        return Client(self._lifecycle.caller, self._settings, topic, dict(options))

    def publisher(
        self,
        type: str,
        *,
        fetch: Fetch | None = None,
        list_ids: ListIds | None = None,
        model: Any = None,
        id_type: Callable[[str], object] = str,
        workers: int = 8,
        raises: Sequence[type[BaseException]] = (),
    ) -> Publisher:
        """A publisher of one type of resource.

        :param fetch: Answers watchers. Given ids, it returns the :class:`Resource` of each that
            exists, read from committed state.
        :param list_ids: Called with one label, such as ``host="h1"``, it returns the ids that have
            it, and must raise if it does not know the label. With none, it returns every id. It
            gets the label's value as text. Both functions start in a fresh copy of the
            ``contextvars`` of this call.
        :param model: The class of each resource's ``data``, converted as for an :class:`Api`.
        :param id_type: The type in which ``fetch`` gets its ids, such as ``int`` or ``UUID``.
        :param workers: How many fetches may run at once. With few, a fleet that resyncs waits in
            the broker, not in the database.
        :param raises: Expected errors of fetches and of their middleware, such as a token check's.
            No traceback is logged for them.
        """
        checks.functions(fetch=fetch, list_ids=list_ids)
        checks.whole("workers", workers, 1, 10_000)
        raises = error_classes(raises)
        if not callable(id_type):
            raise ConfigError(f"id_type must be a type such as int or UUID, not {id_type!r:.80}")
        if list_ids is not None and fetch is None:
            raise ConfigError("a publisher with list_ids= needs fetch= too")
        route = self._route(type)
        codec = make_codec(type, model)
        if fetch is None:
            return Publisher(self._lifecycle, route, codec, None)
        source = SourceFunctions(codec, fetch, list_ids, id_type)
        endpoint = SourceEndpoint(source, self._settings.max_message_bytes)
        dispatcher = Dispatcher([endpoint], None, None, raises)
        serve_fetches = functools.partial(
            Server, self._lifecycle, route.fetch_topic, dispatcher, None, None, workers
        )
        return Publisher(self._lifecycle, route, codec, serve_fetches)

    def watch(
        self,
        type: str,
        *,
        fetch: Fetch[Data] | None = None,
        list_ids: ListIds | None = None,
        model: type[Data] | None = None,
        on_change: Callable[[Change[Data]], object] | None = None,
        workers: int = 1,
        report_unsubscribed: bool = False,
        everything: bool = False,
        audit: float | None = 900,
    ) -> Watch[Data]:
        """A cache of one type of resource.

        :param fetch: Reads the source directly; by default the type's publishers are asked.
        :param list_ids: The same for listing ids, which labels and ``everything`` need.
        :param model: The class of each resource's ``data``, converted as for an :class:`Api`.
        :param on_change: Called with each :class:`Change`, on the watch's own threads.
        :param workers: For how many ids ``on_change`` may run at once. It never runs twice at once
            for one id.
        :param report_unsubscribed: Tell ``on_change`` of each resource that leaves the cache by
            ``unsubscribe``, as if it had been deleted.
        :param everything: Follow the whole type, with no need to subscribe.
        :param audit: Seconds between checks against the source, or ``None`` for no checks.
        """
        checks.functions(fetch=fetch, list_ids=list_ids, on_change=on_change)
        refuse_if_body_would_not_run(on_change)
        checks.whole("workers", workers, 1, 1000)
        checks.choice("report_unsubscribed", report_unsubscribed, (False, True))
        checks.choice("everything", everything, (False, True))
        if audit is not None:
            checks.seconds("audit", audit)
        route = self._route(type)
        timeout = 4 * self._settings.timings.fetch_timeout
        client = self.client(route.fetch_topic, idempotent=True, timeout=timeout)
        remote = RemoteSource(client, self._settings.max_message_bytes)
        codec = make_codec(type, model, reads_only=fetch is None)
        reader = Reader(SourceFunctions(codec, fetch, list_ids), remote)
        if everything and not reader.can_list:
            raise ConfigError("a watch with everything=True and fetch= needs list_ids= too")
        return Watch(
            self._lifecycle,
            watch_group_of(self),
            self._lifecycle.event_queue,
            route,
            reader,
            on_change=on_change,
            workers=workers,
            report_unsubscribed=report_unsubscribed,
            everything=everything,
            audit=audit,
        )

    def wait(self) -> None:
        """Block until the bus is closed or, in the main thread, until SIGINT or SIGTERM.

        It raises :class:`Closed` if the I/O thread has died.
        """
        self._lifecycle.wait()

    def close(self, timeout: float | None = 30) -> None:
        """Drain the servers, flush the publishers, end every pending call and disconnect.

        It returns within the timeout, if that is not ``None``, and may be repeated. Called from an
        RPC method, it starts all that and returns. In a signal handler it may do the same, after
        waiting for a second.
        """
        self._lifecycle.close(timeout, clean=True)

    def _route(self, type: str) -> Route:
        type = checks.name("type", type, MAX_TYPE_BYTES)
        return Route(self._settings.exchange, type, self._settings.routing)


def make_codec(type: str, model: Any, reads_only: bool = False) -> Codec:
    """A codec, for whose model pydantic is first loaded."""
    if model is None:
        return Codec(type)
    with loading.making_schemas():
        return Codec(type, model, reads_only=reads_only)


def lifecycle_of(bus: Bus) -> Lifecycle:
    """The inside of a bus, for the library's own layers above it. Users have no name for it."""
    return bus._lifecycle


def watch_group_of(bus: Bus) -> WatchGroup:
    """The watches that a bus has in this process, for the library's own layers above it."""
    lifecycle = bus._lifecycle
    return bus._watch_groups.setdefault(lifecycle.io(), WatchGroup(lifecycle.is_closing))
