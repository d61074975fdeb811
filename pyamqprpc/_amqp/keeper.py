"""Keeping something set up on the broker, whatever is lost."""

import logging
import random
import threading
import time
from collections.abc import Awaitable, Callable

from .._errors import ConfigError
from .channel import Refused
from .connection import Connection
from .link import Link
from .tasks import Task

_log = logging.getLogger(__name__)

MAX_BACKOFF = 5.0


class Keeper:
    """Runs ``keep`` on each connection, and again with backoff whenever the broker refuses it.

    ``keep`` sets something up, calls ``up``, and then waits on its channel for as long as the
    thing exists. Only the I/O thread uses it, though others may wait for ``tried``.
    """

    def __init__(
        self,
        link: Link,
        what: str,
        keep: Callable[[Connection], Awaitable[None]],
        on_refusal: Callable[[ConfigError], None] = lambda error: None,
    ) -> None:
        self.error: ConfigError | None = None  # while only an operator can help
        self._link = link
        self._what = what
        self._keep = keep
        self._on_refusal = on_refusal
        self._task: Task | None = None
        self.tried = threading.Event()  # it has come up, or has been refused for good
        self._was_up = False
        self._complaint = ""  # the last one logged

    def start(self) -> None:
        """If it has started but was refused, try again now: an operator may have mended it."""
        if self not in self._link.keepers or self.error:
            self.error = None
            self._link.keepers[self] = None
            self.restart()

    def restart(self) -> None:
        if self._task:
            self._task.cancel()
        connection = self._link.connection
        if connection and self in self._link.keepers:
            self._task = self._link.spawn(self._run(connection))

    def stop(self) -> None:
        self._link.keepers.pop(self, None)
        self.restart()

    def up(self) -> None:
        if self._complaint:
            _log.warning("%s is back", self._what)
        self.error, self._complaint, self._was_up = None, "", True
        self.tried.set()

    async def _run(self, connection: Connection) -> None:
        backoff = 0.0
        while True:
            began = time.monotonic()
            try:
                await self._keep(connection)
            except Refused as refusal:
                self._refused(refusal, connection)
            except Exception:  # or it would stay down for as long as the connection lasts
                _log.exception("%s failed with an internal error; setting it up again", self._what)
            lasted = time.monotonic() - began > 1
            backoff = 0.02 if lasted else min(2 * backoff + 0.02, MAX_BACKOFF)
            await connection.clock.sleep(random.uniform(backoff / 2, backoff))

    def _refused(self, refusal: Refused, connection: Connection) -> None:
        if self._was_up and not self._complaint:
            self._complaint = str(refusal)
            _log.warning("%s is down (%s); setting it up again", self._what, refusal)
        if refusal.permanent:
            self.error = ConfigError(
                f"the broker at {connection.address} refused {self._what}: {refusal}"
            )
            self.tried.set()
            self._on_refusal(self.error)
