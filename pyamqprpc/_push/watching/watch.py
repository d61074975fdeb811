"""``Watch``, through which users read a cache and say what it follows."""

import threading
from collections.abc import Callable

from pyamqprpc import _checks
from pyamqprpc._clock import monotonic
from pyamqprpc._errors import CallTimeout, Closed, ConfigError, NotSubscribed
from pyamqprpc._push.events import Route
from pyamqprpc._push.resource import (
    EVERYTHING,
    Change,
    Fetch,
    Id,
    ListIds,
    Resource,
    as_id,
    to_resource,
)
from pyamqprpc._push.source import RemoteSource

from .cache import Cache
from .event_queue import EventQueue
from .notifier import Notifier
from .syncer import Syncer


class Watch:
    """A local cache of the resources that this process uses. Make one with :meth:`Bus.watch`.

    Once changes stop and the connection is up, the cache equals the source. While it may not,
    ``synced`` is false and ``get`` gives the last known value. Each id's states arrive in order,
    though some may be skipped; different ids have no common order.

    Any thread may use it, ``on_change`` included.
    """

    # `_lock`, which `_progress` is made of, guards the cache and `_closed`. It is never held while
    # users' code runs.

    def __init__(
        self,
        event_queue: EventQueue,
        route: Route,
        remote: RemoteSource,
        fetch: Fetch | None,
        list_ids: ListIds | None,
        on_change: Callable[[Change], object] | None,
        everything: bool,
        audit: float | None,
        close: Callable[["Watch", float], None],
    ) -> None:
        self._lock = lock = threading.RLock()
        self._event_queue = event_queue
        self._io = io = event_queue.io
        self._route = route
        self._remote = remote
        self._close = close
        self._progress = threading.Condition(lock)
        self._closed = False
        self._stopped = threading.Event()
        self._notifier = Notifier(io, route.type, lock, on_change) if on_change else None
        self._cache = Cache(io.timings, self._notifier.note if self._notifier else lambda *_: None)
        self._everything = everything
        if everything:
            self._cache.subscribe([EVERYTHING], monotonic())
        source = (fetch or remote.fetch, list_ids or remote.list_ids)
        self._syncer = Syncer(io, route, self._cache, self._progress, source, audit)
        io.soon(event_queue.add, self._syncer)

    def __repr__(self) -> str:
        return f"<pyamqprpc.Watch of {self._route.type!r}>"

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def subscribe(self, *ids: Id) -> None:
        """Follow these ids, and return at once. Each needs as many unsubscribes as subscribes."""
        checked = [self._route.checked_id(id) for id in ids]
        with self._open():
            if not self._everything:
                self._cache.subscribe(checked, monotonic())
                self._io.soon(self._syncer.on_subscribed)
        self._io.pace()

    def unsubscribe(self, *ids: Id) -> None:
        """Undo one subscribe of each id. After its last, ``on_change`` hears no more of it."""
        checked = [as_id(id) for id in ids]
        with self._open():
            gone = [] if self._everything else self._cache.unsubscribe(checked)
            if self._notifier:
                for id in gone:
                    self._notifier.forget(id)
            self._progress.notify_all()
            self._io.soon(self._syncer.on_unsubscribed, gone)
        self._io.pace()

    def get(self, id: Id, timeout: float = 60) -> Resource | None:
        """The cached resource, as a copy. ``None`` always means that it does not exist.

        It waits only for an id's first fetch, and raises :class:`CallTimeout` if that takes too
        long, or :class:`NotSubscribed`.
        """
        key, cache = as_id(id), self._cache

        def answered() -> bool:
            if entry := cache.store.entries.get(key):
                return entry.known
            if not self._everything:
                raise NotSubscribed(f"{self._route.type}: {key!r:.80} is not subscribed")
            return cache.store.selections[EVERYTHING].known

        with self._open():
            if not self._wait(answered, timeout):
                why = "the broker is out of reach" if self._syncer.down_since else ""
                raise CallTimeout(
                    f"{self._route.type}: no answer for {key!r:.80} within {timeout:g} s "
                    f"({why or self._syncer.last_failure or 'the fetch is still under way'})"
                )
            entry = cache.store.entries.get(key)
            value = entry.value if entry else None
        return to_resource(key, value)

    def snapshot(self) -> dict[str, Resource]:
        """A copy of every cached resource that exists, by id, as of one moment. It never waits."""
        with self._open():
            values = [(id, entry.value) for id, entry in self._cache.store.entries.items()]
        return {id: resource for id, value in values if (resource := to_resource(id, value))}

    @property
    def synced(self) -> bool:
        """Whether every subscribed id has been fetched since the last possible loss."""
        self._refuse_in_child()
        return not self._closed and not self._syncer.stale_for()

    def wait_synced(self, timeout: float = 60) -> bool:
        """Wait until ``synced``, and return whether it is."""
        with self._open():
            return self._wait(lambda: self.synced, timeout)

    def resync(self) -> None:
        """Bind and fetch every id again, starting now. ``wait_synced`` waits for the end."""
        with self._open():
            self._cache.resync(monotonic(), rebind=True)
            self._io.soon(self._syncer.resync_begun, "manual")
        self._io.pace()

    def close(self, timeout: float = 30) -> None:
        """Drop every subscription, and wait for an ``on_change`` that is running."""
        self._refuse_in_child()
        self._close(self, timeout)

    def _start(self) -> None:
        self._io.wait_for(self._syncer.started_or_refused, through_outage=False)
        if self._syncer.refusal:
            raise self._syncer.refusal

    def _stop(self) -> None:
        with self._progress:
            if not self._closed:
                self._closed = True
                self._progress.notify_all()
                if self._notifier:
                    self._notifier.stop()
                self._io.soon(self._event_queue.remove, self._syncer)
                self._io.soon(self._stopped.set)
        self._remote.close()

    def _refuse_in_child(self) -> None:
        if self._io.inherited:
            raise Closed(f"the watch of {self._route.type!r} stayed with the parent process")

    def _open(self) -> threading.Condition:
        """The lock, if the watch may be used."""
        self._refuse_in_child()
        if self._closed:
            raise Closed(f"the watch of {self._route.type!r} is closed")
        return self._progress

    def _wait(self, condition: Callable[[], bool], timeout: float) -> bool:
        deadline = monotonic() + _checks.seconds("timeout", timeout, zero=True)
        while not condition():
            if self._syncer.refusal:
                raise ConfigError(*self._syncer.refusal.args)
            left = deadline - monotonic()
            if left <= 0:
                return False
            self._open().wait(left)
        return True
