"""``Watch``, through which users read a cache and say what it follows."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic, overload

from pyamqprpc._amqp.closing import Closing
from pyamqprpc._amqp.parts import Owner, Part, Phase
from pyamqprpc._base.clock import monotonic
from pyamqprpc._config import checks
from pyamqprpc._errors import CallTimeout, Closed, ConfigError, Error, NotSubscribed
from pyamqprpc._push.events import Route
from pyamqprpc._push.labels import LabelSet, LabelValue, Selector, Subscription, as_label
from pyamqprpc._push.resource import Change, Data, Id, Resource, Value, as_id, undecoded
from pyamqprpc._push.yielding_lock import YieldingLock

from .event_queue import EventQueue
from .group import OpenWatch, WatchGroup
from .reader import Reader
from .rules import WatchRules, WatchUsage
from .syncer import Syncer
from .workers import NoAnswerYet, RunState, Workers, run_under_way

# How often a wait looks for the end of a broker's alarm, which nothing announces.
POLL = 0.1


class Watch(Generic[Data]):
    """A local cache of the resources that this process uses. Make one with :meth:`Bus.watch`.

    Once changes stop and the connection is up, the cache equals the source. While it may not,
    ``synced`` is false and ``get`` gives the last known value. Each id's states arrive in order,
    though some may be skipped; different ids have no common order.

    Any thread may use it, ``on_change`` included.
    """

    def __init__(
        self,
        owner: Owner,
        group: WatchGroup,
        event_queue: Callable[[], EventQueue],
        route: Route,
        reader: Reader,
        *,
        on_change: Callable[[Change[Data]], object] | None,
        workers: int,
        report_unsubscribed: bool,
        everything: bool,
        audit: float | None,
    ) -> None:
        self._owner = owner
        self._group = group
        self._lock = YieldingLock(group.lock)
        self._main_thread = threading.main_thread().ident
        self._progress = group.progress
        self._route = route
        self._reader = reader
        self._everything = everything
        self._timings = owner.settings.timings
        self._rules = WatchRules(
            route.type,
            self._timings,
            monotonic(),
            has_handler=on_change is not None,
            report_unsubscribed=report_unsubscribed,
            everything=everything,
        )
        self._cache = self._rules.cache
        # The threads that run `on_change`, if there is one.
        self._workers: Workers | None = None
        # This event is set once the I/O thread has let go of the closed watch.
        self._stopped = threading.Event()
        self._part = Part(
            phase=Phase.WATCHES,
            begin_close=self._begin_close,
            finish_close=self._finish_close,
            lock=group.lock,
        )
        with owner.adding() as io:
            self._io = io
            self._event_queue = event_queue()
            self._syncer = Syncer(
                io,
                self._timings,
                owner.metrics,
                route,
                self._rules,
                group.lock,
                group.progress,
                reader,
                audit,
            )
            self._rules.wake_syncer = functools.partial(io.soon, self._syncer.advance)
            if on_change is not None:
                self._workers = Workers(
                    io,
                    owner.metrics,
                    self._rules,
                    reader.codec,
                    group.lock,
                    group.progress,
                    on_change,
                    group.is_bus_closing,
                )
                self._rules.wake_workers = self._workers.wake
            group.watches[self._rules] = OpenWatch(self._rules, self._syncer, self._workers)
            io.soon(self._event_queue.add, self._syncer)
            owner.add(self._part)
        with owner.starting(self._part):
            io.wait_for(self._syncer.started_or_refused, through_outage=False)
            if self._syncer.refusal:
                raise self._syncer.refusal
            if self._workers:
                self._workers.start(workers)

    def __repr__(self) -> str:
        return f"<pyamqprpc.Watch of {self._route.type!r}>"

    def __enter__(self) -> "Watch[Data]":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    # Subscribing

    def subscribe(self, /, *ids: Id, **labels: LabelValue) -> None:
        """Follow these ids, and all that has every one of these labels. It returns at once.

        Subscriptions are counted: each needs as many unsubscribes as subscribes. One with several
        labels, such as ``host="h1", up=True``, is routed and listed by the first.
        """
        if labels.get("everything") is True and len(labels) == 1:
            raise ConfigError(
                f"{self._route.type}: to follow the whole type, pass everything=True to bus.watch; "
                'for a label of that name, write everything="true"'
            )
        keys = self._checked_keys(ids, labels)
        with self._open():
            self._rules.subscribe(keys, monotonic())
        self._io.pace()

    def unsubscribe(self, /, *ids: Id, **labels: LabelValue) -> None:
        """Undo one subscribe of each id, and one of just these labels, if there is one.

        What nothing covers any more leaves the cache. ``on_change`` is told of that only if the
        watch has ``report_unsubscribed``.
        """
        keys: list[Subscription] = [as_id(id) for id in ids]
        if labels:
            keys.append(LabelSet.of(labels))
        with self._open():
            self._rules.unsubscribe(keys, monotonic())
            self._progress.notify_all()
        self._io.pace()

    def _checked_keys(self, ids: Iterable[Id], labels: Mapping[str, object]) -> list[Subscription]:
        keys: list[Subscription] = [self._route.checked_id(id) for id in ids]
        if labels:
            keys.append(LabelSet.of(labels))
        if labels and not self._reader.can_list:
            raise ConfigError(
                f"{self._route.type}: to follow a label, a watch with fetch= needs list_ids= too"
            )
        return keys

    # Reading

    def get(self, id: Id, timeout: float = 60, *, fresh: bool = False) -> Resource[Data] | None:
        """The cached resource, as a copy. ``None`` always means that it does not exist.

        It waits only for an id's first fetch and for each label's first listing, and raises
        :class:`CallTimeout` if that takes too long. It raises :class:`NotSubscribed` for an id
        that is not subscribed and has no label that is.

        :param fresh: Ask the source, and so see every commit from before this call. The id need not
            be followed, and the cache never afterwards gives an older state. If the source's data
            does not fit the model, the ``CallTimeout`` comes at once.
        """
        key = as_id(id)
        deadline = _deadline(timeout)
        with self._open():
            read = self._look_up if fresh else self._read_cached
            is_answered, value = read(key, deadline)
        if not is_answered:
            raise CallTimeout(
                f"{self._route.type}: no answer for {key!r:.80} within {timeout:g} s "
                f"({self._syncer.why_no_answer()})"
            )
        return self._reader.codec.to_resource(key, value) if value else None

    def _read_cached(self, id: str, deadline: float) -> tuple[bool, Value | None]:
        store = self._cache.store
        # The usual case comes first, for speed.
        if value := store.value(id):
            return True, value

        def is_answered() -> bool:
            entry = store.entries.get(id)
            if entry and (entry.subscribers or entry.value):
                return entry.known
            # A selector may yet bring the id.
            if entry and not entry.known and store.selections:
                return False
            if not all(selection.known for selection in store.selections.values()):
                return False
            if not self._everything:
                labels = ", and has no label that is" if store.selections else ""
                raise NotSubscribed(f"{self._route.type}: {id!r:.80} is not subscribed{labels}")
            return True

        return self._wait(is_answered, deadline), store.value(id)

    def _look_up(self, id: str, deadline: float) -> tuple[bool, Value | None]:
        answers: list[Value | None] = []
        misfits: list[str] = []
        lookup = self._cache.look_up(
            id, on_answer=lambda id, value, now: answers.append(value), on_misfit=misfits.append
        )
        self._rules.wake_syncer()
        try:
            self._wait(lambda: bool(answers or misfits), deadline)
        finally:
            if not (answers or misfits):
                self._cache.cancel_lookup(id, lookup)
        if misfits:
            raise CallTimeout(f"{self._route.type}: no answer for {id!r:.80} fits ({misfits[0]})")
        return (True, answers[0]) if answers else (False, None)

    def snapshot(self, /, **labels: LabelValue) -> dict[str, Resource[Data]]:
        """A copy of every cached resource that exists, by id, as of one moment. It never waits.

        With labels, it has only those that have all of them, and finds them by an index.
        """
        selectors = [Selector(as_label(name, value)) for name, value in labels.items()]
        with self._open():
            values = self._cache.store.values(selectors)
        return self._as_resources(values)

    def _as_resources(self, values: dict[str, Value]) -> dict[str, Resource[Data]]:
        # For speed, all the resources share one bound method.
        decode = self._reader.codec.decode
        return {id: undecoded(id, value, decode) for id, value in values.items()}

    # For handlers

    @overload
    def use(self, id: Id, /) -> Resource[Data] | None: ...
    @overload
    def use(self, /, **labels: LabelValue) -> dict[str, Resource[Data]]: ...
    def use(self, /, *ids: Id, **labels: LabelValue) -> Any:
        """Inside another watch's ``on_change``, follow and read an id, or all with these labels.

        It returns what ``get`` or ``snapshot`` would, once the source has first answered. When that
        answer changes, the handler runs again for the id that used it. The subscription lasts until
        a run for that id returns without having used it, or that id goes.

        If the answer cannot be had for now, this raises a :class:`Retry`. So it does if the cached
        answer needs a refresh, and that has failed or does not fit the model. Let it pass: the
        handler then runs again when the answer comes.
        """
        run = self._run_that_uses()
        if len(ids) + bool(labels) != 1:
            raise ConfigError(f"{self._route.type}: use takes either one id, or labels")
        (key,) = self._checked_keys(ids, labels)
        # When a bus closes, this watch may close before its user. So one `Closed` is no news.
        run.expects_closed = self._rules.is_closed and not run.work.failures
        with self._open():
            _require_open(run)
            usage = run.rules.use(run.work, self._rules, key, monotonic())
            if not self._rules.is_answered(usage):
                self._await_answer(run, usage)
            if not run.rules.read(run.work, usage):
                what = key if isinstance(key, str) else labels
                why = self._syncer.why_no_answer()
                raise NoAnswerYet(f"{self._route.type}: no answer yet for {what!r:.80} ({why})")
            if isinstance(key, str):
                value = self._cache.store.value(key)
                return self._reader.codec.to_resource(key, value) if value else None
            values = self._cache.store.values([Selector(label) for label in key.labels])
        return self._as_resources(values)

    def _run_that_uses(self) -> RunState:
        run = run_under_way()
        if run is None:
            raise Error(
                f"{self._route.type}: use works only inside on_change; elsewhere, subscribe and get"
            )
        # A watch that closes leaves its group, so the check for that must come second.
        is_on_this_bus = run.rules in self._group.watches
        _require_open(run)
        if not is_on_this_bus:
            raise ConfigError(
                f"the watch of {run.rules.type!r} cannot use that of {self._route.type!r}, "
                "which is on another bus"
            )
        return run

    def _await_answer(self, run: RunState, usage: WatchUsage) -> None:
        """Wait while the answer is on its way. A worker must not be held by trouble."""

        def is_over() -> bool:
            _require_open(run)
            if self._rules.is_answered(usage) or self._syncer.down_since or self._io.blocked:
                return True
            return self._cache.gaps.is_held_up(usage.key)

        try:
            self._wait(is_over, monotonic() + self._timings.fetch_timeout)
        except Closed:
            run.expects_closed = True
            raise

    def revisit(self, *ids: Id, after: float = 0) -> None:
        """Run ``on_change`` for these ids again, ``after`` this many seconds. It returns at once.

        An id that the cache lacks is fetched first. If it does not exist or is not followed,
        ``old`` and ``new`` are both ``None``. So such ids wait for the watch's first subscription
        or ``wait_handled``, or until the handlers that use it have caught up. An id has one pending
        revisit, the earliest, until it is removed or unsubscribed.
        """
        keys = [as_id(id) for id in ids]
        checks.seconds("after", after, zero=True)
        if self._workers is None:
            raise ConfigError(f"{self._route.type}: revisit needs a watch with on_change=")
        with self._open():
            self._rules.revisit(keys, monotonic(), after)
        self._io.pace()

    # Waiting

    @property
    def synced(self) -> bool:
        """Whether all that it follows has been fetched since the last loss, and events get through.

        It is false within three heartbeats of anything that holds events back.
        """
        self._refuse_in_child()
        return not self._rules.is_closed and not self._syncer.stale_for()

    def wait_synced(self, timeout: float = 60) -> bool:
        """Wait until ``synced``, and return whether it is."""
        with self._open():
            return self._wait(lambda: self.synced, _deadline(timeout))

    def wait_handled(self, timeout: float = 60) -> bool:
        """Wait until ``synced``, and until ``on_change`` has handled all that was due by then.

        It returns whether both hold. The watches that the handler uses must be synced too, which a
        closed one never is. A change, a removal too, is handled once ``on_change`` has returned
        from it without raising. So inside ``on_change`` this returns false at once.
        """
        deadline = _deadline(timeout)
        run = run_under_way()
        with self._open():
            if run and run.rules is self._rules:
                return False
            self._rules.allow_lookups()
            while self._wait(self._is_synced_with_used, deadline):
                if self._workers is None:
                    return True
                now = monotonic()
                self._rules.advance(now)
                is_handled = functools.partial(self._workers.is_handled, now)
                if not self._wait(is_handled, deadline):
                    break
                if self._is_synced_with_used():
                    return True
        return False

    def _is_synced_with_used(self) -> bool:
        watches = self._group.watches
        used = [watches.get(rules) for rules in self._rules.used]
        return self.synced and all(watch and not watch.syncer.stale_for() for watch in used)

    def _wait(self, is_done: Callable[[], bool], deadline: float) -> bool:
        """The caller holds the lock."""
        while not is_done():
            if self._syncer.refusal:
                raise ConfigError(*self._syncer.refusal.args)
            left = deadline - monotonic()
            if left <= 0:
                return False
            self._open()
            self._progress.wait(min(left, POLL) if self._io.blocked else left)
        return True

    def resync(self) -> None:
        """Bind and fetch all that it follows again, starting now. ``wait_synced`` waits for it."""
        with self._open():
            self._cache.resync(monotonic(), rebind=True)
            self._io.soon(self._syncer.resync_begun, "manual", monotonic())
        self._io.pace()

    # Closing

    def close(self, timeout: float | None = 30) -> None:
        """Drop every subscription and use, and wait for the runs of ``on_change`` under way.

        It reports nothing of its own resources to ``on_change``. Called from one of those runs, it
        waits for none of them. Otherwise it logs the ids of those that outlast the timeout.
        """
        self._refuse_in_child()
        self._owner.close_parts([self._part], timeout)

    def _begin_close(self) -> None:
        with self._progress:
            if not self._rules.is_closed:
                self._rules.is_closed = True
                del self._group.watches[self._rules]
                self._progress.notify_all()
                if self._workers:
                    self._workers.stop()
                self._io.soon(self._event_queue.remove, self._syncer)
                self._io.soon(self._stopped.set)
        self._reader.remote.close()

    def _finish_close(self, closing: Closing) -> None:
        if self._workers:
            self._workers.finish_close(closing)
        # Uses end only now. When a whole bus closes, the used watches have then closed too, so they
        # do not report what they held as unsubscribed.
        with self._progress:
            self._rules.end_all_uses(monotonic())
            self._progress.notify_all()
        closing.wait_for_work(self._stopped)
        closing.join_idle(self._syncer.pool.threads)

    def _refuse_in_child(self) -> None:
        if self._io.inherited:
            raise Closed(f"the watch of {self._route.type!r} stayed with the parent process")

    def _open(self) -> AbstractContextManager[object]:
        """The lock, if the watch may be used."""
        self._refuse_in_child()
        if self._rules.is_closed:
            raise Closed(f"the watch of {self._route.type!r} is closed{self._io.crash_note}")
        # Ctrl-C can stop the main thread inside a lock's Python methods, and leave the lock taken.
        # The plain lock has none, though Python 3.14 can leave any lock so.
        if threading.get_ident() == self._main_thread:
            return self._group.lock
        return self._lock


def _require_open(run: RunState) -> None:
    if run.rules.is_closed:
        raise Closed(f"the watch of {run.rules.type!r} is closed")


def _deadline(timeout: float) -> float:
    return monotonic() + checks.seconds("timeout", timeout, zero=True)
