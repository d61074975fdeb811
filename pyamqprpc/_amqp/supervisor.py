"""Keeping something set up on the broker, whatever is lost."""

import logging
import random
import threading
import time
from collections.abc import Awaitable, Callable

from pyamqprpc._backoff import backoff
from pyamqprpc._errors import ConfigError

from .connection import Connection
from .entities import Refused
from .io_thread import IOThread
from .tasks import Task

_log = logging.getLogger(__name__)

MIN_BACKOFF, MAX_BACKOFF = 0.02, 5.0


class Supervisor:
    """Runs ``maintain`` on each connection, and again with backoff whenever the broker refuses it.

    ``maintain`` sets something up, calls ``up``, and then waits on its channel for as long as the
    thing exists. Only the I/O thread uses it, though others may wait for ``started_or_refused``.
    """

    def __init__(
        self,
        io: IOThread,
        what: str,
        maintain: Callable[[Connection], Awaitable[None]],
        on_refusal: Callable[[ConfigError], None] = lambda error: None,
    ) -> None:
        self.error: ConfigError | None = None  # set while only an operator can help
        self._io = io
        self._what = what
        self._maintain = maintain
        self._on_refusal = on_refusal
        self._task: Task | None = None
        self.started_or_refused = threading.Event()
        self._wanted = False  # between `start` and `stop`
        self._was_up = False
        self._complaint = ""  # the last one logged

    def start(self) -> None:
        """Start. If the broker has refused it, try again now: an operator may have mended that."""
        if not self._wanted or self.error:
            self.error, self._wanted = None, True
            self._io.add_connect_listener(self.restart)
            self.restart()

    def restart(self) -> None:
        if self._task:
            self._task.cancel()
        connection = self._io.connection
        if connection and self._wanted:
            self._task = self._io.spawn(self._run(connection))

    def stop(self) -> None:
        self._wanted = False
        self._io.remove_connect_listener(self.restart)
        self.restart()

    def up(self) -> None:
        if self._complaint:
            _log.warning("%s is back", self._what)
        self.error, self._complaint, self._was_up = None, "", True
        self.started_or_refused.set()

    async def _run(self, connection: Connection) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            try:
                await self._maintain(connection)
            except Refused as refusal:
                self._refused(refusal, connection)
            except Exception:  # or it would stay down for as long as the connection lasts
                _log.exception("%s failed with an internal error; setting it up again", self._what)
            failures = 1 if time.monotonic() - began > 1 else failures + 1
            pause = backoff(failures, MIN_BACKOFF, MAX_BACKOFF)
            await connection.clock.sleep(random.uniform(pause / 2, pause))

    def _refused(self, refusal: Refused, connection: Connection) -> None:
        if self._was_up and not self._complaint:
            self._complaint = str(refusal)
            _log.warning("%s is down (%s); setting it up again", self._what, refusal)
        if refusal.permanent:
            self.error = ConfigError(
                f"the broker at {connection.address} refused {self._what}: {refusal}"
            )
            self.started_or_refused.set()
            self._on_refusal(self.error)
