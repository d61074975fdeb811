"""The transactions of one source: answers to watchers, and a relay's batches."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import sqlalchemy as sa

from pyamqprpc._base.clock import monotonic
from pyamqprpc._errors import ConfigError, Unavailable
from pyamqprpc._push.labels import GivenLabels
from pyamqprpc._push.resource import Resource

from . import _checks
from ._backend import Fault, Position
from ._database import Database
from ._ledger import Ledger, Reading, SourceRow
from ._revisions import ALL, Counts, Fold
from ._rows import Found, Rows, SnapshotEnded
from ._source import Definition
from ._taps import MAX_NOTE_CHARS, split_mark, taps_of
from ._trouble import describe, is_outage

BATCH = 1000  # notes
LOCK_PATIENCE = 10.0  # For so many seconds, an answer to a watcher waits for a locked table.
LOCK_PAUSE = 0.05
MAX_SNAPSHOTS = 20  # for one answer or batch, while each finds that the tables have been replaced
MAX_FAILURES = 40  # of reads in one batch, which is enough to single out a few bad rows

T = TypeVar("T")


class Superseded(Unavailable):
    """The database says that relays now publish another definition of the source."""


class _ReadAgain(Exception):
    """The tables pass their check, but may not have done so when the snapshot began."""


@dataclass
class NotedBatch:
    """The state of some noted ids in one snapshot, and the fold that is due once it is sent."""

    #: It can be iterated once.
    updated: Iterable[Resource] = ()
    deleted: list[str] = field(default_factory=list)
    #: The ids whose rows could not be read, each with its labels if those could.
    unread: dict[str, GivenLabels | None] = field(default_factory=dict)
    #: Why the last of those could not be read.
    error: Exception | None = None
    #: The keys that are no ids.
    unfit: list[str] = field(default_factory=list)
    #: It also covers the earlier batches that await theirs. It is ``None`` if there were no notes.
    fold: Fold | None = None
    #: Where the next batch begins. It is ``None`` at the end of the notes.
    resume: Position | None = None


class Transactions:
    """Each method is one transaction, on a connection of its own. Any thread may use it.

    Between two inspections a table may be made anew, as by a restore, which fills it before it adds
    the triggers. So what a snapshot does *not* find is believed only if the tables have the stamp
    under which they had passed their check before the snapshot began.
    """

    def __init__(self, database: Database, definition: Definition) -> None:
        self.type = definition.type
        self.database = database
        self.definition = definition
        self.digest = definition.digest
        self.taps = taps_of(definition, database.dialect)
        self.ledger = Ledger(database.backend, self.type)
        #: Whether the database has shown fewer folds than before, as it does after a restore.
        self.went_back = False
        #: The number of the last fold that this relay committed.
        self._last_fold = 0
        #: The backend's stamp under which the tables last passed their check. At first it is a
        #: value that equals no stamp.
        self._checked_stamp = object()
        #: With joins, rows may be absent even from a resource that is found.
        self._has_joins = len(definition.tree.nodes) > 1
        self._backend = database.backend
        self._rows = Rows(definition, database.dialect, database.backend)

    def check(self, connection: sa.Connection) -> None:
        """Raise a ``ConfigError`` if the source cannot be followed."""
        _checks.refuse(self.type, self.faults(connection))

    def faults(self, connection: sa.Connection) -> Iterator[Fault]:
        return _checks.relay_faults(connection, self._backend, self.type, self.taps)

    def learn_stamp(self) -> None:
        """Do ahead of time what would otherwise make a snapshot read twice."""
        with self.database.connect("checking") as connection, contextlib.suppress(_ReadAgain):
            self._confirm_tables(connection, self._checked_stamp)

    def check_joins(self) -> None:
        with self._snapshot("checking") as connection:
            self._backend.plan_as_usual(connection)
            nodes = self.definition.tree.nodes
            _checks.refuse(self.type, self._backend.join_faults(connection, nodes))

    def try_a_row(self) -> None:
        """Read one resource, so that a ``ConfigError`` which every row would meet comes at once."""
        with self._snapshot("checking") as connection:
            ids = self._rows.list_ids(connection, {}, limit=1)
            trial = NotedBatch()
            with self._attempt(connection, trial):
                self._rows.read(connection, dict.fromkeys(ids, 0))
        if isinstance(trial.error, ConfigError):
            raise trial.error

    def fetch(self, ids: list[str]) -> list[Resource]:
        keys = {}
        for id in ids:
            if key := self._rows.key.key_of(id):
                keys[id] = self._backend.pack(key)

        def read(connection: sa.Connection, counts: Counts) -> list[Resource]:
            possible = self._rows.possible(connection, list(keys))
            revisions = {id: counts.revision(keys[id]) for id in possible}
            return list(self._rows.read(connection, revisions))

        def may_lack_rows(found: list[Resource]) -> bool:
            return self._has_joins or len(found) < len(keys)

        return self._until_confirmed(lambda: self._answer(keys.values(), read, may_lack_rows))

    def list_ids(self, /, **label: str) -> list[str]:
        def read(connection: sa.Connection, counts: Counts) -> list[str]:
            return self._rows.list_ids(connection, label)

        return self._until_confirmed(lambda: self._answer([], read, may_lack_rows=lambda ids: True))

    def read_batch(
        self,
        after: Position | None = None,
        horizon: int = 0,
        limit: int | None = None,
        unfolded: Fold | None = None,
    ) -> NotedBatch:
        """Read the next notes, and in any case those that ask for a resync.

        ``unfolded`` is the fold of the last batch, if that has been sent and the fold put off.
        """
        limit = BATCH if limit is None else limit
        after = after or Position(horizon - 1, ALL)
        return self._until_confirmed(lambda: self._read_batch(after, limit, unfolded))

    def _read_batch(self, after: Position, limit: int, unfolded: Fold | None) -> NotedBatch:
        checked_stamp = self._checked_stamp
        with self._snapshot("relaying") as connection:
            counts, _, resume = self._ours(self.ledger.read_notes, connection, after, limit)
            batch = NotedBatch(resume=resume)
            if unfolded and counts.is_before(unfolded):
                batch.fold = unfolded
                counts = counts.since(unfolded)
            self._check_if_in_doubt(connection, counts)
            if any(counts.notes.values()):
                fold = self._fill(connection, batch, counts)
                batch.fold = batch.fold.followed_by(fold) if batch.fold else fold
                if batch.deleted or self._has_joins:
                    self._confirm_tables(connection, checked_stamp)
        return batch

    def fold(self, fold: Fold) -> bool:
        """Returns false if another relay was first. What it has left is read again."""
        with self.database.connect("relaying") as connection:
            self._backend.begin_write(connection, patient=False)
            folded = self.ledger.fold(connection, fold)
            connection.commit()
        if folded:
            self._last_fold = fold.number
        return folded

    def current_row(self, connection: sa.Connection) -> SourceRow:
        """The source's row. The connection must have no snapshot from before this call."""
        last_fold = self._last_fold
        row = self.ledger.row(connection)
        self._compare_folds(row.folds, last_fold)
        return row

    def _ours(self, read: Callable[..., Reading], *args: object) -> Reading:
        """Make a snapshot's first query, and raise unless relays publish our definition."""
        last_fold = self._last_fold
        reading = read(*args)
        self._compare_folds(reading.counts.folds, last_fold)
        if reading.definition != self.digest:
            raise Superseded(f"{self.type}: relays with another definition of it have taken over")
        return reading

    def _check_if_in_doubt(self, connection: sa.Connection, counts: Counts) -> None:
        """A note for ``ALL`` may come from a trigger whose column has gone."""
        if counts.notes[ALL]:
            self._backend.plan_as_usual(connection)
            self.check(connection)

    def _until_confirmed(self, read_snapshot: Callable[[], T]) -> T:
        """Read again while ``_confirm_tables`` asks for that, but not for ever."""
        for _ in range(MAX_SNAPSHOTS):
            with contextlib.suppress(_ReadAgain):
                return read_snapshot()
        raise Unavailable(
            f"{self.type}: its tables seem to be replaced during each read. Either a migration is "
            "running, or load changes the schema or the search_path"
        )

    def _confirm_tables(self, connection: sa.Connection, checked_stamp: object) -> None:
        """Raise unless the tables that the snapshot has read are the checked ones.

        Other tables are checked now, which raises their fault, or ``_ReadAgain`` if they have none.
        Call it after the reads, since on MariaDB only a read keeps a table from being replaced.
        """
        stamp = self._backend.stamp(connection, self.type, self.taps)
        if stamp == checked_stamp:
            return
        connection.rollback()  # The snapshot's own catalog may be out of date.
        self.check(connection)
        if stamp == self._backend.stamp(connection, self.type, self.taps):
            self._checked_stamp = stamp
        raise _ReadAgain

    def _compare_folds(self, found: int, expected: int) -> None:
        if found < expected:
            self.went_back = True
            self._last_fold = 0

    @contextlib.contextmanager
    def _snapshot(self, work: str) -> Iterator[sa.Connection]:
        with self.database.connect(work) as connection:
            self._backend.begin_snapshot(connection, self.taps)
            yield connection

    def _answer(
        self,
        keys: Collection[str],
        read: Callable[[sa.Connection, Counts], T],
        may_lack_rows: Callable[[T], bool],
    ) -> T:
        """Run ``read`` in a snapshot, with the counts of these keys.

        A snapshot gives up on a lock almost at once, so it waits here, holding none.
        """
        deadline = monotonic() + LOCK_PATIENCE
        while True:
            counts = None
            checked_stamp = self._checked_stamp
            try:
                with self._snapshot("answering") as connection:
                    counts = self._ours(self.ledger.read_keys, connection, keys).counts
                    self._check_if_in_doubt(connection, counts)
                    answer = read(connection, counts)
                    if may_lack_rows(answer):
                        self._confirm_tables(connection, checked_stamp)
                    return answer
            except sa.exc.DBAPIError as error:
                if is_outage(error):
                    reason = f"{self.type}: the database is out of reach: {describe(error)}"
                    raise Unavailable(reason) from None
                if not self._backend.is_busy(error) or monotonic() > deadline:
                    if counts is None:  # The statement was our own, so its text helps nobody.
                        reason = f"{self.type}: cannot read the tables: {describe(error)}"
                        raise Unavailable(reason) from None
                    raise
            time.sleep(LOCK_PAUSE)

    def _fill(self, connection: sa.Connection, batch: NotedBatch, counts: Counts) -> Fold:
        """Put the noted resources into the batch, and give their fold."""
        packed_keys = {}  # of the noted resources, by id
        joined_keys = defaultdict(list)  # of the noted rows of joined tables, by mark
        for packed in counts.notes.keys() - {ALL}:
            mark, key = split_mark(self._backend.unpack(packed))
            if mark:
                joined_keys[mark].append(key)
            elif id := self._rows.key.id_of(key):
                packed_keys[id] = packed
            else:
                batch.unfit.append(key)
        revisions = {id: counts.revision(packed) for id, packed in packed_keys.items()}
        found = self._read(connection, batch, revisions) if revisions else []
        batch.updated = itertools.chain(*found)
        present = set(batch.unread).union(*(each.texts for each in found))
        batch.deleted = [id for id in packed_keys if id not in present]
        existing = present | self._rows.stored(connection, batch.deleted)
        return counts.fold(
            existing=[packed_keys[id] for id in existing],
            gone=[packed for id, packed in packed_keys.items() if id not in existing],
            reached=self._reached(connection, joined_keys),
        )

    def _reached(self, connection: sa.Connection, joined_keys: dict[str, list[str]]) -> list[str]:
        reached: set[str] = set()
        for mark, keys in joined_keys.items():
            reached |= self._rows.reached(connection, mark, keys)
            if any(len(mark + key) >= MAX_NOTE_CHARS for key in keys):
                reached.add(ALL)  # The trigger may have cut the key short.
        # A key that is too long to be an id must not overflow our index.
        return sorted(key for key in reached if len(self._backend.unpack(key)) < MAX_NOTE_CHARS)

    def _read(
        self, connection: sa.Connection, batch: NotedBatch, revisions: dict[str, int]
    ) -> list[Found]:
        """What fails is halved until the bad rows stand alone. Those become the batch's unread."""
        found = []
        pending = [list(revisions)]
        failures = 0
        while pending and failures < MAX_FAILURES:
            ids = pending.pop()
            with self._attempt(connection, batch):
                found.append(self._rows.read(connection, {id: revisions[id] for id in ids}))
                continue
            failures += 1
            half = len(ids) // 2
            if half:
                pending += [ids[half:], ids[:half]]
            else:
                batch.unread |= dict.fromkeys(ids)
        batch.unread |= {id: None for ids in pending for id in ids}
        if batch.unread:
            with self._attempt(connection, batch):
                batch.unread = {**self._rows.labels(connection, list(batch.unread))}
        return found

    @contextlib.contextmanager
    def _attempt(self, connection: sa.Connection, batch: NotedBatch) -> Iterator[None]:
        """Keep in the batch an error that a row may have caused, and keep the snapshot usable."""
        try:
            with _savepoint(connection) if self.definition.load else contextlib.nullcontext():
                yield
        except SnapshotEnded:
            raise
        except Exception as error:
            if connection.invalidated or self._backend.is_busy(error):
                raise
            batch.error = error
            self._backend.rewind(connection)


@contextlib.contextmanager
def _savepoint(connection: sa.Connection) -> Iterator[None]:
    """Within a savepoint, a ``Session`` that ``load`` rolls back does not end the snapshot."""
    savepoint = connection.begin_nested()
    try:
        yield
    except Exception:
        if not connection.invalidated:
            _end_savepoints_within(connection, savepoint)
            savepoint.rollback()
        raise
    _end_savepoints_within(connection, savepoint)
    savepoint.commit()


def _end_savepoints_within(connection: sa.Connection, outer: sa.NestedTransaction) -> None:
    """A ``Session`` that ``load`` has not closed leaves a savepoint open."""
    inner = connection.get_nested_transaction()
    while inner is not None and inner is not outer and outer.is_active:
        inner.rollback()
        inner = connection.get_nested_transaction()
