"""The public face of relaying."""

import contextlib
import threading
from collections.abc import Sequence

import sqlalchemy as sa

from pyamqprpc._amqp.closing import Closing
from pyamqprpc._amqp.parts import Owner, Part, Phase
from pyamqprpc._base.clock import monotonic
from pyamqprpc._bus.bus import Bus, lifecycle_of
from pyamqprpc._config import checks
from pyamqprpc._errors import ConfigError, EncodeError, Error, Unavailable
from pyamqprpc._push.publishing.publisher import Publisher, outbox_of
from pyamqprpc._rpc.contract import error_classes

from ._checks import refuse_without_data
from ._database import CONNECTIONS, Database
from ._forwarder import Forwarder
from ._inspector import Inspection, Inspector, unless_busy
from ._poller import Poller
from ._progress import Progress
from ._source import Definition, Source, definitions_of
from ._transactions import Superseded, Transactions
from ._watchdog import Watchdog, guarded

# With a longer interval, a change could wait so long that its watchers stop being synced.
MAX_INTERVAL = 5.0


def publish(
    bus: Bus,
    engine: sa.Engine,
    *sources: Source,
    interval: float = 0.1,
    raises: Sequence[type[BaseException]] = (),
) -> "Relay":
    """Relay the sources' changes as events, and answer watchers' fetches and listings.

    It returns once it is answering. Any number of processes may do this at once. It raises
    :class:`~pyamqprpc.ConfigError` for a source that it cannot follow, and SQLAlchemy's own error
    if the database is out of reach. Later outages it waits out.

    :param engine: Says how to connect. The relay opens up to eight connections outside its pool,
        and ten on MariaDB and MySQL.
    :param interval: The most seconds between two looks for changes, up to 5.
    :param raises: Expected errors of the bus's middleware, which are logged with no traceback.
    """
    if not isinstance(bus, Bus):
        raise ConfigError(f"the first argument must be a Bus, not this {type(bus).__name__}")
    definitions = definitions_of(sources)
    interval = min(checks.seconds("interval", interval), MAX_INTERVAL)
    for definition in definitions:
        refuse_without_data(definition)
    # A fetch that the relay refuses, or whose row cannot be sent, says why and needs no traceback.
    raises = (*error_classes(raises), ConfigError, EncodeError, Unavailable)
    relay = Relay(lifecycle_of(bus), Database(engine))
    try:
        relay._start(bus, definitions, interval, raises)
    except BaseException:
        relay.close(timeout=2)
        raise
    return relay


class Relay:
    """Carries a database's changes to watchers. Make one with :func:`publish`.

    It closes with its bus, and stays with the parent of a forked process. Any thread may close it.
    """

    def __init__(self, owner: Owner, database: Database) -> None:
        self._owner = owner
        self._database = database
        self._stopping = _Stopping(database)
        #: It wakes the inspector.
        self._inspect_soon = threading.Event()
        #: Each source's progress and publisher, once it has both.
        self._sources: list[tuple[Progress, Publisher]] = []
        #: The threads that have started.
        self._threads: list[threading.Thread] = []
        #: How the bus stops those threads. The bus closes the publishers after that.
        self._part = Part(
            phase=Phase.FEEDERS,
            begin_close=self._begin_close,
            finish_close=self._finish_close,
            waits_for_current_thread=lambda: threading.current_thread() in self._threads,
        )
        #: The inspection and the publisher of each source that has yet to bid farewell.
        self._to_leave: list[tuple[Inspection, Publisher]] = []
        #: How the bus has them do that, once the publishers have closed.
        self._last_part = Part(phase=Phase.CALLS, finish_close=self._bid_farewell)

    def __repr__(self) -> str:
        types = ", ".join(repr(progress.type) for progress, _ in self._sources)
        return f"<pyamqprpc.sql.Relay of {types}>"

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self, timeout: float | None = 30) -> None:
        """Stop relaying and answering. Changes not yet relayed wait for another relay.

        If no other is running, watches resync, and so are not ``synced`` until one starts.
        """
        deadline = monotonic() + checks.close_timeout(timeout)
        if self._database.is_inherited:
            return
        self._owner.close_parts([self._part], timeout)
        for _, publisher in self._sources:
            publisher.close(timeout and max(0, deadline - monotonic()))
        self._owner.close_parts([self._last_part], timeout and max(0, deadline - monotonic()))
        self._database.close()

    def _start(
        self,
        bus: Bus,
        definitions: list[Definition],
        interval: float,
        raises: Sequence[type[BaseException]],
    ) -> None:
        with self._owner.adding():
            self._owner.add(self._part)
            self._owner.add(self._last_part)
        all_transactions = [Transactions(self._database, each) for each in definitions]
        inspections = [Inspection(transactions) for transactions in all_transactions]
        # Every source is checked before any takes over from the relays that are running.
        for inspection, transactions in zip(inspections, all_transactions, strict=True):
            inspection.examine()
            with unless_busy(self._database):
                transactions.try_a_row()
        to_start = []
        for inspection, transactions in zip(inspections, all_transactions, strict=True):
            inspection.run(takes_over=True)
            to_start.append(self._open(bus, transactions, inspection, interval, raises).thread)
        progresses = [progress for progress, _ in self._sources]
        inspected = list(zip(inspections, progresses, strict=True))
        to_start += [
            Poller(self._database, progresses, interval, self._stopping).thread,
            Inspector(self._database, inspected, self._inspect_soon, self._stopping).thread,
            Watchdog(self._sources, self._stopping).thread,
        ]
        with self._owner.adding():
            for progress in progresses:
                self._owner.metrics.relay_backlog.add(progress, progress.backlog, progress.type)
                self._owner.metrics.relay_lag.add(progress, progress.lag, progress.type)
            for thread in to_start:
                thread.start()
                self._threads.append(thread)

    def _open(
        self,
        bus: Bus,
        transactions: Transactions,
        inspection: Inspection,
        interval: float,
        raises: Sequence[type[BaseException]],
    ) -> Forwarder:
        """Begin to answer for one source."""
        progress = Progress(transactions.type, interval)
        publisher = bus.publisher(
            transactions.type,
            fetch=guarded(progress, self._inspect_soon, transactions.fetch),
            list_ids=guarded(progress, self._inspect_soon, transactions.list_ids),
            workers=CONNECTIONS["answering"] - 1,  # One slow source must not take them all.
            raises=raises,
        )
        self._sources.append((progress, publisher))
        self._to_leave.append((inspection, publisher))
        outbox_of(publisher).announce_close_if_last()
        forwarder = Forwarder(transactions, progress, publisher, self._inspect_soon, self._stopping)
        with unless_busy(self._database), contextlib.suppress(Superseded):
            forwarder.announce_first_resync()
        return forwarder

    def _begin_close(self) -> None:
        self._stopping.set()
        self._inspect_soon.set()
        for progress, _ in self._sources:
            progress.wake.set()
            self._owner.metrics.forget(progress)

    def _finish_close(self, closing: Closing) -> None:
        closing.join_workers(self._threads)
        self._database.close()

    def _bid_farewell(self, closing: Closing) -> None:
        """If this fails, relays that stand by take over once their challenge has gone unanswered.

        It happens only once, since by a second close other relays may have started.
        """
        leaving = self._to_leave
        self._to_leave = []
        with contextlib.suppress(sa.exc.SQLAlchemyError, Error):
            for inspection, publisher in leaving:
                if outbox_of(publisher).was_last and closing.work_time:
                    inspection.bid_farewell()


class _Stopping(threading.Event):
    """It also counts as set in a forked child, where green threads live on."""

    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database

    def is_set(self) -> bool:
        return super().is_set() or self._database.is_inherited
