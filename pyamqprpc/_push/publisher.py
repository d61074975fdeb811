"""The public face of publishing."""

import threading
import time
from collections.abc import Callable

from .. import _checks
from .._amqp.closing import Closing
from .._amqp.link import Link
from .._errors import Closed, EncodeError
from .._rpc.server import Server
from . import events
from .events import Route
from .outbox import Outbox
from .resource import Id, Resource, Value, freeze


class Publisher:
    """Tells watchers of each change to one type. Make one with :meth:`Bus.publisher`.

    Call ``update``, ``delete`` or ``changed`` after the commit. They never wait for the broker
    and never fail for an outage: an event is sent after the reconnect, or watchers are told to
    resync. They are also told so if this process dies, or closes with an exception under way.

    Any thread may use it, as may a forked child. ``_lock`` guards ``_closed`` and ``_outbox``.
    """

    def __init__(
        self, link: Callable[[], Link], route: Route, on_closed: Callable[["Publisher"], None]
    ) -> None:
        self._link = link
        self._route = route
        self._on_closed = on_closed
        self._closed = False
        self._reset()

    def _reset(self) -> None:
        """At first, and again in a forked child."""
        self._lock = threading.Lock()
        self._outbox: Outbox | None = None
        self._server: Server | None = None  # answers watchers' fetches
        self._done = threading.Event()

    def __repr__(self) -> str:
        return f"<pyamqprpc.Publisher of {self._route.type!r}>"

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        self._close(30, clean=exc_type is None)

    def update(self, resource: Resource) -> None:
        """Publish a new or changed resource. One too large for a message goes as ``changed``."""
        if not isinstance(resource, Resource):
            raise EncodeError(f"{self._route.type}: update needs a Resource, not {resource!r:.80}")
        self._publish(resource.id, "update", freeze(resource))

    def delete(self, id: Id) -> None:
        """Say that a resource is gone. Watchers confirm it with the source."""
        self._publish(id, "delete")

    def changed(self, id: Id) -> None:
        """Say that a resource has changed, and leave it to watchers to fetch it."""
        self._publish(id, "changed")

    def flush(self, timeout: float = 60) -> bool:
        """Wait until the broker has confirmed all published so far, and return whether it has."""
        timeout, done = _checks.seconds("timeout", timeout, zero=True), threading.Event()
        with self._lock:
            outbox = self._open()
            outbox.link.soon(outbox.flush, done)
        try:
            return done.wait(max(timeout, 0.05))  # long enough for the I/O thread to look
        finally:
            outbox.link.soon(outbox.abandon_flush, done)

    def close(self, timeout: float = 30) -> None:
        """Stop answering fetches, and flush. If that succeeds, watchers do not resync."""
        self._close(timeout, clean=True)

    def _publish(self, given_id: Id, kind: str, value: Value | None = None) -> None:
        route = self._route
        id = route.checked_id(given_id)
        body = events.encode(route.type, id, kind, time.time(), value)
        with self._lock:
            outbox = self._open()
            if len(body) > outbox.link.settings.max_message_bytes:
                body = events.encode(route.type, id, "changed", time.time())
            outbox.link.enqueue(outbox.add, route.key(id).encode(), body)
        outbox.link.wake()
        outbox.link.pace()

    def _open(self) -> Outbox:
        """Call it with the lock."""
        if self._closed:
            raise Closed(f"the publisher of {self._route.type!r} is closed")
        if self._outbox is None:
            self._outbox = Outbox(self._link(), self._route)
            self._outbox.link.soon(self._outbox.will.keeper.start)
        return self._outbox

    def _start(self) -> None:
        with self._lock:
            outbox = self._open()
        keeper = outbox.will.keeper
        outbox.link.wait_for(keeper.tried, through_outage=False)
        if keeper.error:
            raise keeper.error

    def _close(self, timeout: float, clean: bool) -> None:
        with self._lock:
            self._closed |= self._outbox is None
        if self._outbox:
            closing = Closing(self._outbox.link, timeout)
            closing.clean &= clean
            if self._server:
                self._server._drain()
                self._server._close(closing)
            self._finish(closing)
        self._on_closed(self)

    def _finish(self, closing: Closing) -> None:
        with self._lock:
            first, self._closed = not self._closed, True
        outbox, flushed = self._outbox, threading.Event()
        if outbox and first:
            outbox.link.soon(outbox.flush, flushed, False)
            clean = closing.wait_for_delivery(flushed) and closing.clean
            outbox.link.soon(outbox.close, clean, self._done)
        if outbox:
            closing.wait_for_broker(self._done)
