"""Keeping watches from counting as synced while their relay may be missing changes."""

import threading
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from pyamqprpc._base import threads
from pyamqprpc._errors import Unavailable
from pyamqprpc._push.publishing.outbox import Outbox
from pyamqprpc._push.publishing.publisher import Publisher, outbox_of

from ._progress import Progress
from ._transactions import Superseded
from ._trouble import warn

LOOK_EVERY = 0.25  # seconds
STOP_PATIENCE = 0.1  # For so many seconds, the fetches in hand may still end.

P = ParamSpec("P")
R = TypeVar("R")


def guarded(
    progress: Progress, inspect_soon: threading.Event, answer: Callable[P, R]
) -> Callable[P, R]:
    """Refuse watchers' fetches and listings in the moment before the watchdog stops them."""

    def answer_unless_blind(*args: P.args, **kwargs: P.kwargs) -> R:
        if why := progress.why_blind():
            raise Unavailable(why)
        try:
            return answer(*args, **kwargs)
        except Superseded:
            inspect_soon.set()  # Until the next check, it would take fetches only to refuse them.
            raise

    return answer_unless_blind


class Watchdog:
    """While the relay is blind to a source, it stops answering for it, and has its watchers resync.

    They then stay out of sync until another relay answers them, or this one can see again. A relay
    that closes counts those that answer, so it does not take a blind one for its successor.

    It has its own ``thread``, since the others may be stuck in a query.
    """

    def __init__(
        self, sources: Sequence[tuple[Progress, Publisher]], stopping: threading.Event
    ) -> None:
        self.thread = threads.new("relay-watchdog", self._run)
        self._sources = sources
        self._stopping = stopping
        #: The types for which the relay has stopped answering.
        self._silent: set[str] = set()

    def _run(self) -> None:
        # In a forked child, only `is_set` says that the relay is stopping.
        while not self._stopping.wait(LOOK_EVERY) and not self._stopping.is_set():
            for progress, publisher in self._sources:
                try:
                    self._look(progress, outbox_of(publisher))
                except Exception as error:
                    if not self._stopping.is_set():
                        warn(
                            "%s: cannot answer watchers, and will retry", progress.type, error=error
                        )

    def _look(self, progress: Progress, outbox: Outbox) -> None:
        why = progress.why_blind()
        if why and progress.type not in self._silent:
            self._silent.add(progress.type)
            outbox.stop_answering(STOP_PATIENCE)
            warn("%s. This relay answers no watcher of it meanwhile", why)
            outbox.announce_loss()
        elif not why and progress.type in self._silent:
            outbox.resume_answering()
            self._silent.remove(progress.type)
            warn("%s: this relay answers its watchers again", progress.type)
