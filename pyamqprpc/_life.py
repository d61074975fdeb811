"""The life of a bus: its start in each process, its parts, and its close."""

import contextlib
import multiprocessing.util
import os
import threading
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import TypeVar

from . import _checks, _signals
from ._amqp.closing import JOIN, Closing
from ._amqp.link import Link
from ._errors import Closed
from ._metrics import Metrics
from ._push.inbox import Inbox
from ._push.publisher import Publisher
from ._push.watch import Watch
from ._rpc.caller import Caller
from ._rpc.server import Server
from ._settings import Settings

EXIT_TIMEOUT = 30
HANDLER_PATIENCE = 1.0  # of a signal handler, under which the closing may find a lock held

Part = TypeVar("Part", Server, Publisher, Watch)


class Life:
    """Any thread may use it. ``_lock`` guards ``_state``, ``_caller`` and ``_parts``."""

    inbox: Inbox  # once there is a link

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._state = "open"  # then "draining", while methods may still call and publish; "closed"
        self._parts: dict[Server | Publisher | Watch, None] = {}
        self._reset()
        _living.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # a signal handler may close the bus
        self._caller: Caller | None = None
        self._signalled = False
        self._waiters: set[SimpleQueue[None]] = set()
        self._done = threading.Event()

    def _on_fork(self) -> None:
        """In the child, keep only what can start again on a link of its own."""
        self._reset()
        self._parts = dict.fromkeys(self._of(Publisher))
        for publisher in self._of(Publisher):
            publisher._reset()
        if self._state != "open":  # the thread that was closing it has not come along
            self._finished()

    @property
    def connected(self) -> bool:
        return self._caller is not None and self._caller.link.connection is not None

    def require(self, *states: str) -> None:
        if self._state not in states:
            raise Closed(f"the bus on {self._settings.brokers} is closed")

    def caller(self, must_connect: bool = False) -> Caller:
        """This process's caller, and through it its link, which is started if need be."""
        if self._caller is None:
            with self._lock:
                if self._caller is None:
                    self.require("open")
                    link = Link(self._settings, self._metrics, must_connect=must_connect)
                    self.inbox = Inbox(link)
                    # Unlike atexit, this also runs when a multiprocessing child exits.
                    self._at_exit = multiprocessing.util.Finalize(
                        None, self.close, (EXIT_TIMEOUT, False, True), exitpriority=20
                    )
                    self._caller = Caller(link)
        return self._caller

    @contextlib.contextmanager
    def adding(self) -> Iterator[Link]:
        """Make a part and ``add`` it in this block, and no close can miss it."""
        with self._lock:
            self.require("open")
            yield self.caller().link

    def add(self, part: Part) -> Part:
        self._parts[part] = None
        return part

    @contextlib.contextmanager
    def starting(self, part: Server | Publisher | Watch) -> Iterator[None]:
        """Close the part again if the block fails."""
        try:
            yield
        except BaseException as error:
            part.close(timeout=2)
            if isinstance(error, Exception):
                self.require("open")  # if not, that is the true cause
            raise

    def forget(self, part: Server | Publisher | Watch) -> None:
        with self._lock:
            self._parts.pop(part, None)

    def _of(self, kind: type[Part]) -> list[Part]:
        with self._lock:
            return [part for part in self._parts if isinstance(part, kind)]

    def wait(self) -> None:
        wake: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe in a signal handler

        def on_signal() -> None:
            self._signalled = True
            wake.put(None)

        self._waiters.add(wake)
        try:
            with _signals.catching(on_signal):
                while not self._done.is_set():
                    # The kernel may hand a signal to another thread, which would not wake this one.
                    with contextlib.suppress(Empty):
                        return wake.get(timeout=0.1)
        finally:
            self._waiters.discard(wake)

    def close(self, timeout: float, clean: bool, hurry: bool = False) -> None:
        """The first call does the work, on another thread if it would wait for its own."""
        _checks.seconds("timeout", timeout, zero=True)
        ours = threading.current_thread().name.startswith("pyamqprpc-")
        in_method = any(server._in_method for server in self._of(Server))
        in_handler = not ours and bool(set(_signals.interrupted()) - {"wait"})
        with self._lock:
            first, caller = self._state == "open", self._caller
            self._state = "draining" if first else self._state
        if first and caller is None:
            self._finished()
        elif first and caller:
            closing = Closing(caller.link, timeout, hurry=hurry or self._signalled)
            closing.clean &= clean
            if in_method or in_handler:
                threading.Thread(
                    target=self._shut_down,
                    args=(caller, closing),
                    name="pyamqprpc-close",
                    daemon=False,
                ).start()
            else:
                self._shut_down(caller, closing)
        if not ours:  # else the closer may be waiting for this very thread
            self._done.wait(min(timeout, HANDLER_PATIENCE) if in_handler else timeout)

    def _shut_down(self, caller: Caller, closing: Closing) -> None:
        link = caller.link
        try:
            self._close_parts(caller, closing)
        except BaseException:  # Ctrl-C ends the waiting, but futures and threads must still end
            closing.give_up()
            self._close_parts(caller, closing)
            raise
        finally:
            link.stop(abort=True)
            link.thread.join(JOIN)
            self._at_exit.cancel()
            self._finished()
        caller.join(closing)

    def _close_parts(self, caller: Caller, closing: Closing) -> None:
        """Each step may still need those after it: a method may watch, publish and call."""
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
        caller.link.stop()
        closing.wait_for_broker(caller.link.stopped)

    def _finished(self) -> None:
        self._state = "closed"
        self._parts = {}
        _living.discard(self)
        self._done.set()
        for wake in self._waiters.copy():
            wake.put(None)


_living: set[Life] = set()  # not yet closed


def _after_fork() -> None:
    for life in _living.copy():
        life._on_fork()


os.register_at_fork(after_in_child=_after_fork)
