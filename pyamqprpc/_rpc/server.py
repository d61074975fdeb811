"""The public face of serving."""

import threading
from collections.abc import Callable

from .. import _checks
from .._amqp.closing import Closing
from .._amqp.link import Link
from .._errors import Closed, Unavailable
from .._settings import MAX_EXCHANGE_BYTES
from . import topology
from .dispatch import Dispatcher
from .service import Service


class Server:
    """Runs the methods of its endpoints for one topic. Make one with :meth:`Bus.serve`.

    Any thread may close it. Methods run on its worker threads.
    """

    def __init__(
        self,
        link: Link,
        topic: str,
        dispatcher: Dispatcher,
        server: str | None,
        exchange: str | None,
        workers: int,
        on_closed: Callable[["Server"], None],
    ) -> None:
        exchange = link.settings.exchange if exchange is None else exchange
        self._link = link
        self._topic = _checks.name("topic", topic, topology.MAX_TOPIC_BYTES)
        self._on_closed = on_closed
        self._first_close = threading.Lock()  # taken for good by the thread that stops the service
        self._stopped = threading.Event()
        self._service = Service(
            link,
            _checks.name("exchange", exchange, MAX_EXCHANGE_BYTES),
            topic,
            server,
            dispatcher,
            _checks.whole("workers", workers, 1, 10_000),
        )
        link.soon(self._service.prepare)

    def __repr__(self) -> str:
        return f"<pyamqprpc.Server of {self._topic!r}>"

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self, timeout: float = 30) -> None:
        """Take no new requests, and finish those in hand.

        What is still running at the timeout goes back to the broker, as if the server had died.
        Called from one of the server's own methods, it starts the drain and returns.
        """
        if self._link.inherited:
            raise Closed(f"the server of {self._topic!r} stayed with the parent process")
        closing = Closing(self._link, timeout)
        self._drain()
        if self._in_method:
            threading.Thread(target=self._close, args=(closing,), name="pyamqprpc-close").start()
        else:
            self._close(closing)

    def _start(self) -> None:
        link, settings = self._link, self._link.settings
        # The private queue goes first: a missing permission then shows before a request is taken.
        for intake in reversed(self._service.intakes):
            link.soon(intake.keeper.start)
            if not link.wait_for(intake.keeper.tried, through_outage=True):
                raise Unavailable(
                    f"could not start serving {self._topic!r} on {settings.brokers} "
                    f"within {settings.connect_timeout:g} s"
                )
            if intake.keeper.error:
                raise intake.keeper.error

    @property
    def _in_method(self) -> bool:
        return self._service.pool.is_current

    def _drain(self) -> None:
        self._link.soon(self._service.drain)

    def _close(self, closing: Closing) -> None:
        service = self._service
        if not self._stopped.is_set():
            closing.wait_for_broker(service.deaf)
            drained = closing.wait_for_work(service.idle)
            closing.clean &= drained
            closing.wait_for_delivery(service.answered)
            if self._first_close.acquire(blocking=False):
                self._link.soon(service.stop, self._stopped)
            closing.wait_for_broker(self._stopped)
            if drained:
                service.pool.join(closing.reserve)
            self._on_closed(self)
