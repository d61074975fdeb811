"""The thread that turns one source's notes into events."""

import contextvars
import math
import threading

from pyamqprpc._base import threads
from pyamqprpc._base.backoff import backoff
from pyamqprpc._base.clock import monotonic
from pyamqprpc._errors import Closed, EncodeError
from pyamqprpc._push.publishing.publisher import Publisher, outbox_of

from ._ledger import MAX_KEYS
from ._progress import Progress
from ._revisions import ALL, Fold
from ._transactions import BATCH, NotedBatch, Superseded, Transactions
from ._trouble import warn

MIN_BACKOFF = 0.05
MAX_BACKOFF = 2.0
# After about so many bytes of data, a batch waits for the broker, since a publisher with too much
# unconfirmed has watchers resync.
FLUSH_BYTES = 2**20
FLUSH_STEP = 0.1  # After so many seconds, a wait for the broker notices that the relay is closing.
START_PATIENCE = 5.0  # For so many seconds, `publish` waits for the broker to confirm a resync.
# This is for speed: a fold costs more than a small batch, so the batches of so many seconds share
# one.
FOLD_EVERY = 0.2
MAX_UNFOLDED = 100  # A sweep leaves no more keys unfolded, since the next counts their notes again.


class Forwarder:
    """Reads batches, publishes them, waits until the broker has confirmed them, and folds them.

    Until the fold the notes stay in the database, so it may die at any point, and any number of
    relays may do the same at once: at worst an event is sent again. It holds no connection while
    it waits for the broker. ``thread`` runs all of this.
    """

    def __init__(
        self,
        transactions: Transactions,
        progress: Progress,
        publisher: Publisher,
        inspect_soon: threading.Event,
        stopping: threading.Event,
    ) -> None:
        self.thread = threads.new(f"relay-{transactions.type}", self._run)
        self._transactions = transactions
        self._progress = progress
        self._publisher = publisher
        self._inspect_soon = inspect_soon
        self._stopping = stopping
        #: The context of ``publish``, in which each ``load`` starts.
        self._context = contextvars.copy_context()
        #: The fold of the batches that have been published since the last one, if there are any.
        self._unfolded: Fold | None = None
        #: When the last fold ended.
        self._folded_at = -math.inf
        #: About how many bytes of data have been published since the last wait for the broker.
        self._unconfirmed = 0
        #: When the last sweep that was completed began. Its events may not be confirmed yet.
        self._sent_at = progress.swept_at

    def announce_first_resync(self) -> None:
        """``publish`` calls this, so that watches which begin after it need not resync."""
        batch = self._transactions.read_batch(limit=0)
        if batch.fold:
            outbox_of(self._publisher).announce_loss()
            if self._publisher.flush(START_PATIENCE):
                self._transactions.fold(batch.fold)

    def _run(self) -> None:
        failures = 0
        while self._await_notes():
            try:
                self._sweep()
            except Exception as error:
                self._unfolded = None  # The next server may be another.
                if self._stopping.is_set():
                    return
                failures += 1
                pause = backoff(failures, MIN_BACKOFF, MAX_BACKOFF)
                self._report(error, is_lasting=pause == MAX_BACKOFF)
                self._stopping.wait(pause)
            else:
                failures = 0

    def _report(self, error: Exception, is_lasting: bool) -> None:
        # A lock that soon goes is no news, since autovacuum and other relays take them.
        if self._transactions.database.backend.is_busy(error) and not is_lasting:
            return
        self._inspect_soon.set()
        if not isinstance(error, Superseded):  # The watchdog reports that, once.
            warn("%s: relaying failed, and will be retried", self._progress.type, error=error)

    def _await_notes(self) -> bool:
        """Wait until a sweep is due. Returns false once the relay is stopping."""
        progress = self._progress
        self._stopping.wait(max(0, self._sent_at + progress.spacing - monotonic()))
        while not self._stopping.is_set():
            if progress.has_notes and not progress.fault:
                return True
            progress.wake.wait()
            progress.wake.clear()
        return False

    def _sweep(self) -> None:
        """Publish every change that has been committed by now."""
        began = monotonic()
        if self._go_through_notes():
            self._go_through_notes()
        self._sent_at = began
        if not self._unfolded:
            self._flush()

    def _go_through_notes(self) -> bool:
        """Returns whether notes of joined rows have led to new notes, which it may have passed."""
        has_added_notes = False
        position = None
        while not self._stopping.is_set():
            batch = self._context.copy().run(
                self._transactions.read_batch,
                after=position,
                horizon=self._progress.horizon,
                unfolded=self._unfolded,
            )
            if batch.fold and batch.fold.reached:
                has_added_notes = True
            if not self._forward(batch, is_first=position is None):
                continue
            if batch.resume is None:
                return has_added_notes
            position = batch.resume
        raise Closed("the relay is closing")

    def _forward(self, batch: NotedBatch, is_first: bool) -> bool:
        """Publish a batch, and fold what is due. Returns false if another relay folded first."""
        earlier = self._unfolded
        fold = batch.fold
        self._unfolded = None
        if fold is None:
            return True
        if earlier and not is_first and earlier.number == fold.number and earlier.keeps_revisions:
            # This order is for speed. In a backlog, the broker works on the earlier batch while we
            # read this one, and on this one while we fold the earlier.
            self._flush()
            self._publish(batch)
            if not self._fold(earlier):
                return False
            fold = fold.rest_after(earlier)
        else:
            self._publish(batch)
        if not fold.notes:
            return True
        if self._is_due(fold, is_last=batch.resume is None):
            self._flush()
            return self._fold(fold)
        self._unfolded = fold
        return True

    def _is_due(self, fold: Fold, is_last: bool) -> bool:
        # Only the fold adds the notes that a joined row leads to, and ends a call for a resync.
        if fold.reached or ALL in fold.notes:
            return True
        if fold.keeps_revisions and not is_last:  # It is made after the next batch.
            return False
        if len(fold.notes) > (MAX_UNFOLDED if is_last else MAX_KEYS - BATCH):
            return True
        return monotonic() > self._folded_at + FOLD_EVERY

    def _fold(self, fold: Fold) -> bool:
        """The broker must have confirmed its events. Returns false if another relay was first."""
        is_folded = self._transactions.fold(fold)
        self._folded_at = monotonic()
        return is_folded

    def _flush(self) -> None:
        while not self._publisher.flush(FLUSH_STEP):
            if self._stopping.is_set():
                raise Closed("the relay is closing")
        self._unconfirmed = 0
        self._progress.swept_at = self._sent_at

    def _publish(self, batch: NotedBatch) -> None:
        if batch.fold and ALL in batch.fold.notes:
            outbox_of(self._publisher).announce_loss()
        for resource in batch.updated:
            try:
                self._publisher.update(resource)
            except EncodeError as error:
                batch.unread[resource.id] = resource.labels
                batch.error = error
            self._unconfirmed += len(resource.data.text)
            if self._unconfirmed > FLUSH_BYTES:
                self._flush()
        # An id whose row could not be read goes as `changed`. Its watchers then fetch it until
        # that works, and are out of sync meanwhile.
        for id in [*batch.unread, *batch.deleted]:
            try:
                if id in batch.unread:
                    self._publisher.changed(id, labels=batch.unread[id])
                else:
                    self._publisher.delete(id)
            except EncodeError:  # Topic routing leaves less room for an id.
                batch.unread.pop(id, None)
                batch.unfit.append(id)

        type = self._progress.type
        if batch.unread:
            ids = list(batch.unread)[:3]
            warn("%s: cannot load %r, so their watchers keep asking", type, ids, error=batch.error)
        if batch.unfit:
            ids = batch.unfit[:3]
            warn("%s: cannot publish %.200r, since an id is too long or malformed", type, ids)
