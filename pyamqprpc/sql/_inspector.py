"""The thread that finds what no trigger reports.

It looks for a fault that keeps a source from being followed, a change of the tables' storage, a
unique key that the triggers do not know, and relays that publish another definition of the source.

Relays of two definitions must not work side by side, or caches would end up with a mixture. The one
that started last takes over, and the others stand by. To learn whether they are needed again, they
leave a *challenge* in the source's row, which any working relay clears. The last working relay to
close puts a *farewell* in its place, so that they need not wait.
"""

import contextlib
import hashlib
import math
import threading
import uuid
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from pyamqprpc._base import threads
from pyamqprpc._base.clock import monotonic
from pyamqprpc._errors import ConfigError, Error

from . import _checks, _ledger
from ._database import Database
from ._install import install_taps
from ._ledger import SourceRow
from ._progress import Progress
from ._revisions import ALL
from ._roster import Roster
from ._transactions import Superseded, Transactions
from ._trouble import warn
from ._vigil import RosterEntry, Vigil

CHECK_EVERY = 5.0  # seconds
RETRY_AFTER = 0.5  # seconds between checks while a source has a fault, or cannot be checked
MEND_EVERY = 0.5  # seconds. A probe meets a wrongly cached table only as often as a writer does.
TAKE_OVER_AFTER = 12.0  # A challenge that has stood for so many seconds has found no working relay.
ABANDONED_AFTER = 600.0  # A source whose notes have waited for so many seconds has no relay.


class Inspection:
    """The checks of one source. ``publish`` runs the first, and the inspector's thread the rest."""

    def __init__(self, transactions: Transactions) -> None:
        self._transactions = transactions
        self._database = transactions.database
        #: The storage under which the joins last passed their check.
        self._joins_checked_under = ""
        self._challenge = _Challenge()
        backend = self._database.backend
        #: It is ``None`` where the database needs no lookout.
        self._roster = (
            Roster(backend, transactions.type) if "roster" in backend.our_tables else None
        )
        #: What the last look has settled.
        self._vigil = Vigil()
        #: Whether a check has found a fault since watchers last resynced.
        self._had_fault = False
        #: What the last check has found for `mend_tables` to try.
        self._probes: dict[str, str] = {}

    def run(self, *, takes_over: bool = False, is_last: bool = False) -> None:
        """Raises ``ConfigError`` for a fault, and ``Superseded`` while the relay is to stand by."""
        transactions = self._transactions
        others = self._other_relays()
        sighting = self._database.look(transactions.taps)
        if not takes_over:
            self._yield_to_other_definition()
        row, storage = self.examine()
        is_ours = row.definition == transactions.digest
        if not is_ours and not takes_over:
            self._stand_by_unless_vacant(row)
        if self._catch_up():
            _, storage = self.examine()  # The new triggers have changed the storage.
        must_resync = not is_ours or transactions.went_back
        vigil = self._vigil
        if sighting:
            # Some faults, such as a user's trigger after ours, hide changes and leave no trace.
            must_resync = must_resync or self._had_fault
            vigil, must_resync = vigil.after(others, sighting, storage, must_resync)
            storage = ""  # The vigil has compared it.
        if must_resync or storage != row.storage:
            with self._writing() as connection:
                transactions.ledger.renew(connection, row, transactions.digest, storage)
            transactions.went_back = False
            self._had_fault = False
            if row.definition and not is_ours and not takes_over:
                warn("%s: taking over, since no relay has the other definition", transactions.type)
        elif row.challenge:
            with self._writing() as connection:
                transactions.ledger.set_challenge(connection, "")
        self._vigil = vigil
        self._post(others, is_last)

    def mend_tables(self) -> None:
        """Keep the server from failing writers with triggers that it has cached wrongly.

        A table that cannot be mended is left alone until the next check. That check also reports
        whatever is raised here, such as an outage or a missing trigger.
        """
        if not self._probes:
            return
        backend = self._database.backend
        with contextlib.suppress(Exception), self._database.connect("checking") as connection:
            for table in list(self._probes):
                probe = self._probes.pop(table)
                if backend.mend_table(connection, table, probe):
                    self._probes[table] = probe

    def hand_over(self) -> None:
        """As the relay closes, vouch for those that have just started, and tell later ones so."""
        if self._roster:
            self.run(is_last=True)

    def bid_farewell(self) -> None:
        """The last relay that answered has closed, so those that stand by may take over at once."""
        transactions = self._transactions
        with self._database.connect("checking") as connection:
            self._database.backend.begin_write(connection, patient=False)
            if transactions.ledger.row(connection).definition == transactions.digest:
                transactions.ledger.set_challenge(connection, _farewell(transactions.digest))
            connection.commit()

    def _other_relays(self) -> list[RosterEntry]:
        if not self._roster:
            return []
        try:
            with self._database.connect("checking") as connection:
                return self._roster.others(connection)
        except sa.exc.DBAPIError:
            self.examine()  # It names the cause, such as a missing table or right.
            raise

    def _post(self, others: Sequence[RosterEntry], is_last: bool) -> None:
        """A backup may keep out all writers. Other relays then at worst resync needlessly."""
        if not self._roster:
            return
        with unless_busy(self._database), self._writing() as connection:
            self._roster.post(connection, self._vigil, is_last=is_last)
            self._roster.tidy(connection, others)

    def examine(self) -> tuple[SourceRow, str]:
        """Check the source, changing nothing, and give its row and the digest of its storage."""
        transactions = self._transactions
        backend = self._database.backend
        with self._database.connect("checking") as connection, backend.examining(connection):
            try:
                transactions.check(connection)
            except ConfigError:
                self._had_fault = True
                raise
            self._probes = backend.probes(connection, transactions.taps)
            connection.rollback()
            # The row is read first, so that it is never newer than the storage.
            row = transactions.current_row(connection)
            parts = [
                backend.storage(connection, transactions.type, tap) for tap in transactions.taps
            ]
        storage = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
        if storage != self._joins_checked_under:
            with unless_busy(self._database):
                transactions.check_joins()
                transactions.learn_stamp()
                self._joins_checked_under = storage
        return row, storage

    def _catch_up(self) -> bool:
        """Add the triggers that the tables have come to need, after which watchers resync.

        Returns whether any were missing.
        """
        with self._database.connect("checking") as connection:
            if not self._missing_statements(connection):
                return False
        with self._writing() as connection:
            statements = self._missing_statements(connection)  # Another relay may have been first.
            if statements:
                self._database.backend.run_step(connection, statements)
                self._transactions.ledger.add_notes(connection, [ALL])
        return True

    def _missing_statements(self, connection: sa.Connection) -> list[str]:
        statements = []
        for tap in self._transactions.taps:
            statements += self._database.backend.catch_up(connection, self._transactions.type, tap)
        return statements

    def _yield_to_other_definition(self) -> None:
        """Its relays may have replaced our triggers, which is no fault until they have gone."""
        transactions = self._transactions
        try:
            with self._database.connect("checking") as connection:
                row = transactions.ledger.row(connection)
        except sa.exc.DBAPIError:
            return  # `examine` names the cause, such as a missing table or right.
        if row.definition in ("", transactions.digest):
            return
        self._stand_by_unless_vacant(row)
        if self._database.backend.relay_may_install and self._has_only_other_triggers():
            install_taps(self._database, transactions.type, transactions.taps)

    def _has_only_other_triggers(self) -> bool:
        """Whether our check fails while the triggers that the database records are intact.

        If those are missing too, a restore may be about to make them, and would fail on ours.
        """
        type = self._transactions.type
        backend = self._database.backend
        with self._database.connect("checking") as connection:
            if not any(self._transactions.faults(connection)):
                return False
            theirs = _ledger.installed_taps(connection, backend, type)
            return not any(_checks.trigger_faults(connection, backend, type, theirs))

    def _stand_by_unless_vacant(self, row: SourceRow) -> None:
        if self._is_vacant(row):
            return
        type = self._transactions.type
        if not row.challenge:
            # A farewell may have come since the row was read, and must stay.
            challenge = f"""
                UPDATE {self._database.backend.prefix}sources SET challenge = :token
                WHERE type = :type AND challenge = ''"""
            with self._writing() as connection:
                connection.execute(sa.text(challenge), {"type": type, "token": uuid.uuid4().hex})
        raise Superseded(f"{type}: relays with another definition of it have taken over")

    def _is_vacant(self, row: SourceRow) -> bool:
        """Whether no relay works with the definition that the row has."""
        if not row.definition or row.challenge == _farewell(row.definition):
            return True
        return self._challenge.is_unanswered(row.challenge, monotonic())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sa.Connection]:
        with self._database.connect("checking") as connection:
            # A fold holds the source's row only briefly, and may do so nearly all the time.
            self._database.backend.begin_write(connection, patient=True)
            yield connection
            connection.commit()


def _farewell(digest: str) -> str:
    """It names the definition, so that it means nothing once another has taken over."""
    return f"farewell from {digest}"


class _Challenge:
    """Times a challenge, but only while the database is in reach, since none can answer otherwise.

    The thread that runs the checks uses it.
    """

    def __init__(self) -> None:
        #: The challenge that was last seen, and when.
        self._token = ""
        self._seen_at = -math.inf
        #: For how many seconds it has been seen to stand.
        self._stood = 0.0

    def is_unanswered(self, token: str, now: float) -> bool:
        if token and token == self._token:
            # A long time between two sightings may have been an outage, so it counts for little.
            self._stood += min(now - self._seen_at, TAKE_OVER_AFTER / 4)
        else:
            self._stood = 0
        self._token = token
        self._seen_at = now
        return self._stood > TAKE_OVER_AFTER


@contextlib.contextmanager
def unless_busy(database: Database) -> Iterator[None]:
    """Give up on the block if it meets a table that is locked."""
    try:
        yield
    except sa.exc.DBAPIError as error:
        if not database.backend.is_busy(error):
            raise


class Inspector:
    """Repeats the inspection of each source. ``thread`` runs all of it."""

    def __init__(
        self,
        database: Database,
        sources: Sequence[tuple[Inspection, Progress]],
        wake: threading.Event,
        stopping: threading.Event,
    ) -> None:
        self.thread = threads.new("relay-inspector", self._run)
        self._database = database
        self._sources = sources
        #: It is set when a forwarder or an answer has failed, and when the relay is stopping.
        self._wake = wake
        self._stopping = stopping
        #: When it last looked for sources that nobody relays.
        self._searched_at = -math.inf
        #: Whether the last round failed to check a source, as when it met a lost connection.
        self._has_failed = False

    def _run(self) -> None:
        while self._rest():
            self._has_failed = False
            try:
                for inspection, progress in self._sources:
                    self._inspect(inspection, progress)
                if monotonic() > self._searched_at + ABANDONED_AFTER:
                    self._warn_of_abandoned_sources()
            except Exception as error:
                if not self._stopping.is_set():
                    warn("cannot look for sources that nobody relays", error=error)
        for inspection, progress in self._sources:
            if not progress.fault and not self._has_failed:
                # If this fails, other relays soon find this one silent, and have watchers resync.
                with contextlib.suppress(sa.exc.SQLAlchemyError, Error):
                    inspection.hand_over()

    def _rest(self) -> bool:
        """Mend tables until the next check is due. Returns false once the relay is stopping."""
        has_fault = self._has_failed or any(progress.fault for _, progress in self._sources)
        due = monotonic() + (0 if has_fault else CHECK_EVERY)
        self._stopping.wait(min(RETRY_AFTER, CHECK_EVERY))
        while not self._stopping.is_set():
            for inspection, _ in self._sources:
                inspection.mend_tables()
            left = due - monotonic()
            if left <= 0 or self._wake.wait(min(MEND_EVERY, left)):
                break
        self._wake.clear()
        return not self._stopping.is_set()

    def _inspect(self, inspection: Inspection, progress: Progress) -> None:
        began = monotonic()
        try:
            inspection.run()
        except (ConfigError, Superseded) as error:
            if progress.fault not in ("", str(error)):  # The watchdog reports the first fault.
                warn("%s", error)
            progress.fault = str(error)
        except Exception as error:
            self._has_failed = True
            if not self._stopping.is_set():
                warn("%s: cannot check its tables, and will retry", progress.type, error=error)
        else:
            progress.checked_at = began
            progress.fault = ""

    def _warn_of_abandoned_sources(self) -> None:
        """A source that was deleted from the program keeps its triggers, and its notes pile up."""
        self._searched_at = monotonic()
        backend = self._database.backend
        ours = {progress.type for _, progress in self._sources}
        with self._database.connect("checking") as connection:
            for type in set(_ledger.installed_types(connection, backend)) - ours:
                notes, age = _ledger.count_notes(connection, backend, type)
                if age > ABANDONED_AFTER:
                    advice = "publish it, or sql.uninstall it"
                    warn(
                        "%s: nobody has relayed its %d notes for %d s; %s", type, notes, age, advice
                    )
