"""The watches of one bus together: their lock, and the wait until all are at rest."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from pyamqprpc._base.clock import monotonic
from pyamqprpc._config import checks

from .rules import WatchRules
from .syncer import Syncer
from .workers import Workers

# How often a wait looks for rest, which nothing announces.
REST_POLL = 0.002


class OpenWatch(NamedTuple):
    """The parts of a watch that is open."""

    rules: WatchRules
    syncer: Syncer
    workers: Workers | None


class WatchGroup:
    """The watches of one bus in one process. Any thread may use it.

    ``lock`` guards the rules of all of them. It is never held while users' code runs.
    """

    def __init__(self, is_bus_closing: Callable[[], bool]) -> None:
        # It tells whether the bus has begun to close, which it does before its watches do.
        self.is_bus_closing = is_bus_closing
        self.lock = threading.RLock()
        # The condition for a cache's new answer, for work that is handled, and for a close.
        self.progress = threading.Condition(self.lock)
        # The open watches, by their rules.
        self.watches: dict[WatchRules, OpenWatch] = {}


def wait_for_rest(group: WatchGroup, timeout: float, skip: float) -> None:
    """Wait until no handler has anything left to do about the present state of the sources.

    Nothing shows whether an event is still on its way. So each round resyncs every watch, and the
    watches are at rest after a round in which no handler ran, and so none wrote to a source.
    """
    deadline = monotonic() + checks.seconds("timeout", timeout, zero=True)
    checks.seconds("skip", skip, zero=True)

    def finish_round() -> None:
        while True:
            found = [_why_restless(watch) for watch in group.watches.values()]
            reasons = [reason for reason in found if reason]
            if not reasons:
                return
            if monotonic() > deadline:
                reasons.append(f"handlers ran {count_runs() - runs_at_start} times meanwhile")
                raise TimeoutError(f"no rest within {timeout:g} s: {'; '.join(reasons)}")
            group.progress.wait(REST_POLL)

    def count_runs() -> int:
        return sum(rules.queue.runs for rules in group.watches)

    with group.lock:
        runs_at_start = count_runs()
        for rules in group.watches:
            rules.advance(monotonic(), skip)
            rules.wake_workers()
        while True:
            finish_round()
            runs = count_runs()
            for rules in group.watches:
                rules.allow_lookups()
                rules.cache.resync(monotonic(), rebind=False)
                rules.wake_syncer()
            finish_round()
            if count_runs() == runs:
                return
            if monotonic() > deadline:
                raise TimeoutError(f"no rest within {timeout:g} s: the handlers keep running")


def _why_restless(watch: OpenWatch) -> str | None:
    """What keeps a watch from being at rest, if anything does. The caller holds the lock."""
    type = watch.rules.type
    if watch.syncer.stale_for():
        return f"{type} is not synced: {watch.syncer.why_no_answer()}"
    for used in watch.rules.used:
        if used.is_closed:
            return f"{type} uses the watch of {used.type}, which is closed"
    ids = watch.rules.queue.restless()
    if ids and watch.workers:
        why = watch.workers.last_failure or "it has raised no error"
        return f"on_change of {type} has not handled {ids[:10]}: {why}"
    return None
