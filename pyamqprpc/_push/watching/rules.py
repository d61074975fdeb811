"""What ties a watch's cache to its handler, and to other watches. No I/O, threads or clock."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pyamqprpc._config.timings import Timings
from pyamqprpc._errors import ConfigError
from pyamqprpc._push.labels import Subscription
from pyamqprpc._push.resource import Value, same_content

from .cache import Cache
from .work import Work, WorkQueue

# A watch, and an id whose handler reads a usage.
Reading = tuple["WatchRules", str]


@dataclass(slots=True, eq=False)
class WatchUsage:
    """An id or a set of labels that handlers use. It holds one subscription for all of them."""

    # The watch that is used, and what is used of it.
    watch: "WatchRules"
    key: Subscription
    # How many ids hold it, of all watches together.
    holders: int = 0
    # Whether the source has given its first answer.
    is_answered: bool = False
    # The watches and ids that have read the present answer or have given up waiting for one, each
    # with whether it gave up. A change sends them to their queues and takes them out of this, so
    # further changes cost nothing until they run.
    readers: dict[Reading, bool] = field(default_factory=dict)


class WatchRules:
    """One watch without its threads: a cache, a queue of work, and its uses in both directions.

    A change reaches from a used watch into the queue of its user, and the end of a run reaches back
    to unsubscribe. So one lock guards the rules of all the watches of a bus.
    """

    def __init__(
        self,
        type: str,
        timings: Timings,
        now: float,
        *,
        has_handler: bool,
        report_unsubscribed: bool = False,
        everything: bool = False,
    ) -> None:
        self.type = type
        self.cache = Cache(timings, self._on_value)
        self.queue = WorkQueue(self.cache.store.value)
        # Once this is true, nothing is subscribed or run any more.
        self.is_closed = False
        # The callbacks for when the queue, or the cache's schedule, may have something new.
        self.wake_workers: Callable[[], None] = lambda: None
        self.wake_syncer: Callable[[], None] = lambda: None
        # For each other watch, how many uses of it our ids hold.
        self.used: Counter[WatchRules] = Counter()
        self._has_handler = has_handler
        self._report_unsubscribed = report_unsubscribed
        self._everything = everything
        # Until this is true, no lookup can tell whether the id of a revisit is followed.
        self._knows_what_to_follow = everything
        # The watches that have used this one while that was not known.
        self._early_users: set[WatchRules] = set()
        # The reverse: the watches among whose early users this one is.
        self._used_early: set[WatchRules] = set()
        # What each of our ids holds of other watches, and what the runs under way have used so far.
        self._held: dict[str, dict[WatchUsage, None]] = {}
        self._used_by_run: dict[str, set[WatchUsage]] = {}
        # What other watches use of this one.
        self._usages: dict[Subscription, WatchUsage] = {}
        # Those of the usages that are sets of labels, each under one of its labels.
        self._usages_by_label: dict[str, dict[frozenset[str], WatchUsage]] = {}
        # The usages for whose answer some run has given up waiting.
        self._given_up: dict[WatchUsage, None] = {}
        if everything:
            self.cache.follow_everything(now)

    # The program's own subscriptions and revisits

    def subscribe(self, keys: Iterable[Subscription], now: float) -> None:
        self._subscribe(keys, now)
        self.allow_lookups()

    def _subscribe(self, keys: Iterable[Subscription], now: float) -> None:
        if not self._everything:
            self.cache.subscribe(keys, now)
        self.wake_syncer()

    def unsubscribe(self, keys: Iterable[Subscription], now: float) -> None:
        """Undo the program's subscriptions. The one that a usage holds is not among them."""
        for key in keys:
            held_by_usage = int(key in self._usages)
            if self.cache.store.subscribers(key) > held_by_usage:
                self._unsubscribe(key, now)
        self.wake_syncer()

    def _unsubscribe(self, key: Subscription, now: float) -> None:
        if self._everything or self.is_closed:
            return
        gone = self.cache.unsubscribe([key], now)
        if not self._has_handler:
            return
        for id in gone:
            if self._report_unsubscribed:
                self.queue.end_revisit(id)
                self.queue.changed(id, now)
            elif self.queue.forget(id, self.cache.store.selects):
                self._end_uses_of(id, now)
        self.wake_workers()

    def revisit(self, ids: Iterable[str], now: float, after: float) -> None:
        for id in ids:
            self.queue.revisit(id, now + after)
        self.advance(now)
        self.wake_workers()

    def allow_lookups(self) -> None:
        """The program has said what it follows, so revisits of ids that are not cached go ahead."""
        self._knows_what_to_follow = True
        self._early_users.clear()
        self._start_lookups()

    def _allow_lookups_of_used(self) -> None:
        """One use says nothing of the next. What is used is known once the users have caught up."""
        for other in list(self._used_early):
            if all(user._has_caught_up() for user in other._early_users):
                self._used_early.remove(other)
                other.allow_lookups()

    def _has_caught_up(self) -> bool:
        """Whether the handler has had its turn at all that is followed, and at what it uses."""
        if self.is_closed:
            return True
        if self.queue.has_ready or self.queue.running or self.cache.stale_since() < math.inf:
            return False
        return not any(other._given_up for other in self.used)

    def advance(self, now: float, skip: float = 0) -> None:
        self.queue.advance(now, skip)
        self._start_lookups()

    def _start_lookups(self) -> None:
        if self.queue.lookups and self._knows_what_to_follow:
            for id in self.queue.lookups:
                self.cache.look_up(id, self._on_looked_up)
            self.queue.lookups.clear()
            self.wake_syncer()

    def _on_looked_up(self, id: str, value: Value | None, now: float) -> None:
        self.queue.looked_up(id, now)
        self.wake_workers()

    def end_all_uses(self, now: float) -> None:
        """The watch has closed. The ids that are still running end their uses afterwards."""
        for id in list(self._held):
            self._end_uses_of(id, now)
        self._allow_lookups_of_used()
        # No answer will come for these, so their users run again and learn why.
        for usage in self._given_up:
            _run_again(usage, _waiting_for(usage), now)

    # Runs of our handler

    def take(self, now: float) -> Work | None:
        work = self.queue.take(now)
        self._start_lookups()
        if work is None:
            self._allow_lookups_of_used()
        # What changes before the run uses it is no reason for a further run.
        if work and work.id in self._held:
            self._stop_reading(work.id)
        return work

    def use(self, work: Work, other: "WatchRules", key: Subscription, now: float) -> WatchUsage:
        """Have a run hold an id or some labels of another watch. Call ``read`` after this."""
        if other not in self.used and other._depends_on(self):
            raise ConfigError(
                f"the watch of {self.type!r} cannot use that of {other.type!r}: "
                "watches must not use each other in a circle"
            )
        if not other._knows_what_to_follow:
            other._early_users.add(self)
            self._used_early.add(other)
        usage = other._usages.get(key) or other._add_usage(key, now)
        held = self._held.setdefault(work.id, {})
        if usage not in held:
            held[usage] = None
            usage.holders += 1
            self.used[other] += 1
        self._used_by_run.setdefault(work.id, set()).add(usage)
        return usage

    def read(self, work: Work, usage: WatchUsage) -> bool:
        """The run takes the present answer, or gives up if this says that there is none for now.

        Either way, the next answer causes another run.
        """
        gives_up = not usage.watch.is_answered(usage)
        if gives_up:
            usage.watch._given_up[usage] = None
        if work.id not in self.queue.dropped:
            usage.readers[self, work.id] = gives_up
        return not gives_up

    def succeeded(self, work: Work, now: float) -> None:
        self.queue.succeeded(work)
        if work.id in self._held:
            used = self._used_by_run.pop(work.id, set())
            is_followed = work.new is not None and not self.is_closed
            self._release(work.id, now, keep=used if is_followed else set())

    def failed(self, work: Work, now: float, retry_after: float | None = None) -> None:
        """The id keeps its old uses and those of this run, and a change to any ends its rest."""
        is_dropped = work.id in self.queue.dropped
        self.queue.failed(work, now, retry_after)
        self._used_by_run.pop(work.id, None)
        if is_dropped or self.is_closed:
            self._release(work.id, now, keep=set())
        for usage in self._held.get(work.id, ()):
            usage.readers.setdefault((self, work.id), False)

    def _end_uses_of(self, id: str, now: float) -> None:
        """A run under way may be waiting for an answer, so it keeps its uses until it ends."""
        self._stop_reading(id)
        if id not in self.queue.running:
            self._release(id, now, keep=set())

    def _stop_reading(self, id: str) -> None:
        for usage in self._held.get(id, ()):
            usage.readers.pop((self, id), None)

    def _release(self, id: str, now: float, keep: set[WatchUsage]) -> None:
        held = self._held.get(id, {})
        for usage in [usage for usage in held if usage not in keep]:
            del held[usage]
            usage.readers.pop((self, id), None)
            usage.holders -= 1
            if not usage.holders:
                usage.watch._remove_usage(usage, now)
            self.used[usage.watch] -= 1
            if not self.used[usage.watch]:
                del self.used[usage.watch]
        if not held:
            self._held.pop(id, None)

    def _depends_on(self, other: "WatchRules") -> bool:
        return self is other or any(used._depends_on(other) for used in self.used)

    # Being used by other watches

    def is_answered(self, usage: WatchUsage) -> bool:
        """Whether a use can be given a whole answer, which is not known to be outdated."""
        if not usage.is_answered:
            usage.is_answered = self.cache.gaps.has_answer(usage.key)
        return usage.is_answered and not self.cache.gaps.is_outdated(usage.key)

    def on_answer(self, now: float) -> None:
        """The cache has taken an answer, for which some runs may have given up waiting."""
        for usage in list(filter(self.is_answered, self._given_up)):
            del self._given_up[usage]
            _run_again(usage, _waiting_for(usage), now)
        self._allow_lookups_of_used()

    def _add_usage(self, key: Subscription, now: float) -> WatchUsage:
        usage = WatchUsage(self, key)
        self._usages[key] = usage
        if not isinstance(key, str):
            self._usages_by_label.setdefault(min(key.labels), {})[key.labels] = usage
        self._subscribe([key], now)
        return usage

    def _remove_usage(self, usage: WatchUsage, now: float) -> None:
        key = usage.key
        del self._usages[key]
        self._given_up.pop(usage, None)
        if not isinstance(key, str):
            label = min(key.labels)
            del self._usages_by_label[label][key.labels]
            if not self._usages_by_label[label]:
                del self._usages_by_label[label]
        self._unsubscribe(key, now)
        self.wake_syncer()

    def _on_value(self, id: str, old: Value | None, new: Value | None, now: float) -> None:
        """The cache has a new state of an id."""
        # This quick test finds most changes of the revision alone. `same_content` finds the rest.
        if old and new and (old.text, old.labels, old.unset) == (new.text, new.labels, new.unset):
            return
        if self._has_handler:
            self.queue.changed(id, now)
            self.wake_workers()
        if self._usages:
            usages = [each for each in self._usages_of(id, old, new) if each.readers]
            if usages and not same_content(old, new):
                for usage in usages:
                    if usage.is_answered:
                        _run_again(usage, list(usage.readers), now)

    def _usages_of(self, id: str, *states: Value | None) -> Iterable[WatchUsage]:
        """The usages whose answer includes one of these states of an id."""
        if id in self._usages:
            yield self._usages[id]
        for state in filter(None, states):
            for label in state.labels:
                for labels, usage in self._usages_by_label.get(label, {}).items():
                    if labels.issubset(state.labels):
                        yield usage


def _waiting_for(usage: WatchUsage) -> list[Reading]:
    return [reading for reading, gave_up in usage.readers.items() if gave_up]


def _run_again(usage: WatchUsage, readings: list[Reading], now: float) -> None:
    for watch, id in readings:
        del usage.readers[watch, id]
        watch.queue.run_again(id, now)
    for watch in {watch for watch, _ in readings}:
        watch.wake_workers()
