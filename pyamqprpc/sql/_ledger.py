"""Queries of our own tables. ``_revisions`` has the rules behind them."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError

from . import _taps
from ._backend import VERSION, Backend, Position, by_column, parsed, query
from ._revisions import ALL, Counts, Fold

MAX_KEYS = 5000  # So many keys of the longest kind fit in MariaDB's smallest usual packet, 16 MB.


class NoteCount(NamedTuple):
    notes: int
    age: float  # of the oldest, in seconds


class SourceRow(NamedTuple):
    """A source's row in our table ``sources``."""

    folds: int
    floor: int
    shift: int
    #: The digest of the definition that relays publish. It is empty until one has started.
    definition: str
    #: The digest of what ``Backend.storage`` said when watchers last resynced.
    storage: str
    #: A token from a relay with another definition, which asks whether this one is still in use.
    challenge: str


class Reading(NamedTuple):
    """What one query of our tables gives for some keys."""

    counts: Counts
    #: The digest of the definition that relays publish.
    definition: str
    #: Where the next notes begin. It is ``None`` at the end of the notes, and for given keys.
    resume: Position | None = None


def version(connection: sa.Connection, backend: Backend) -> int | None:
    """That of our tables, if there are any. It raises if they are newer than this release.

    It is 0 if the tables are empty, as in a copy of the schema alone.
    """
    if not backend.has_tables(connection):
        return None
    text = f"SELECT coalesce(max(version), 0) FROM {backend.prefix}version"
    found: int = query(connection, text).scalar_one()
    _refuse_newer(found)
    return found


def _refuse_newer(found: int) -> None:
    if found > VERSION:
        raise ConfigError(
            f"the tables of pyamqprpc.sql in this database are of version {found}, and this "
            f"release knows only version {VERSION}: upgrade pyamqprpc"
        )


def columns_of(connection: sa.Connection, backend: Backend, name: str) -> Collection[str]:
    """The names of the columns of one of our tables. There are none if it does not exist."""
    schema, _, table = (backend.prefix + name).rpartition(".")
    tap = _taps.Tap(schema or None, table, noted=(), is_direct=False, compared=None)
    return backend.columns_of(connection, tap)


def installed_types(connection: sa.Connection, backend: Backend) -> Sequence[str]:
    return connection.scalars(sa.text(f"SELECT type FROM {backend.prefix}sources")).all()


def installed_taps(connection: sa.Connection, backend: Backend, type: str) -> list[_taps.Tap]:
    """The taps that were last installed for a type. An older version kept no record of them."""
    if version(connection, backend) != VERSION:
        return []
    text = f"SELECT taps FROM {backend.prefix}sources WHERE type = :type"
    return _taps.from_json(connection.scalar(sa.text(text), {"type": type}) or "[]")


def count_notes(connection: sa.Connection, backend: Backend, type: str) -> NoteCount:
    text = f"SELECT count(*), {backend.oldest_age} FROM {backend.prefix}notes WHERE type = :type"
    notes, age = connection.execute(sa.text(text), {"type": type}).one()
    return NoteCount(notes, max(0, float(age or 0)))


@functools.lru_cache
def _parsed_select(text: str, width: int) -> sa.Executable:
    """This is for speed: SQLAlchemy reuses what it knows of a result only if it has the columns."""
    return sa.text(text).columns(*(sa.column(f"column_{number}") for number in range(width)))


class Ledger:
    """One source's notes and revisions, with keys packed as our tables hold them.

    Any thread may use it, each with a connection of its own.
    """

    def __init__(self, backend: Backend, type: str) -> None:
        self._backend = backend
        self._type = type
        #: What the names of our tables begin with.
        self._ours = backend.prefix

    def row(self, connection: sa.Connection) -> SourceRow:
        columns = self._with_source(connection, SourceRow._fields)
        return SourceRow(*(value for [value] in columns))

    def read_keys(self, connection: sa.Connection, keys: Iterable[str]) -> Reading:
        object = self._backend.as_json_rows(dict.fromkeys(keys))
        reading, _ = self._read(connection, self._backend.json_rows, [], object=object)
        return reading

    def read_notes(self, connection: sa.Connection, after: Position, limit: int) -> Reading:
        """Read the keys of the next notes."""
        # A busy key has many of these notes, and is counted only once.
        noted = f"""(
            SELECT id AS {self._backend.quote("key")}, max(place) AS place, count(*) AS taken
            FROM ({self._backend.next_notes}) AS next_notes GROUP BY id)"""
        further = ["asked.place", "asked.taken"]
        reading, columns = self._read(connection, noted, further, limit=limit, **after._asdict())
        keys, places, taken = columns
        if keys == [None] or sum(taken) < limit:
            return reading
        return reading._replace(resume=Position(*max(zip(places, keys, strict=True))))

    def _read(
        self, connection: sa.Connection, table: str, further: list[str], **values: object
    ) -> tuple[Reading, list[list[Any]]]:
        """Read the ``key`` column of a table. It also gives that column and the further ones.

        For speed it is a single query, which repeats the source's own figures in each row. If the
        table is empty, there is one row whose key is null.
        """
        ours = self._ours
        selected = [
            "folds",
            "floor",
            "shift",
            "definition",
            f"(SELECT count(*) FROM {ours}notes WHERE type = :type AND id = '{ALL}')",
            f"(SELECT base FROM {ours}revisions WHERE type = :type AND id = asked.key)",
            f"(SELECT count(*) FROM {ours}notes WHERE type = :type AND id = asked.key)",
            "asked.key",
            *further,
        ]
        join = f"LEFT JOIN {table} AS asked ON true"
        columns = self._with_source(connection, selected, join, **values)
        folds, floor, shift, definition, resyncs = (column[0] for column in columns[:5])
        found_bases, counts, keys = columns[5:8]
        bases = {key: base for key, base in zip(keys, found_bases, strict=True) if base is not None}
        notes = dict(zip(keys, counts, strict=True))
        notes.pop(None, None)
        notes[ALL] = resyncs
        return Reading(Counts(folds, floor, shift, bases, notes), definition), columns[7:]

    def _with_source(
        self, connection: sa.Connection, selected: Sequence[str], join: str = "", **values: object
    ) -> list[list[Any]]:
        """Select from the source's row and a join. It raises if our tables are no longer fit."""
        text = f"""
            SELECT version, {", ".join(selected)}
            FROM {self._ours}version CROSS JOIN {self._ours}sources {join}
            WHERE {self._ours}sources.type = :type"""
        statement = _parsed_select(text, 1 + len(selected))
        result = connection.execute(statement, {"type": self._type, **values})
        versions, *columns = by_column(result)
        if not versions:
            raise ConfigError(f"{self._type}: it has been uninstalled from the database")
        _refuse_newer(versions[0])
        return columns

    def fold(self, connection: sa.Connection, fold: Fold) -> bool:
        """Returns false, having changed nothing, if another relay has folded since the snapshot."""
        backend = self._backend
        claim = (
            f"UPDATE {self._ours}sources SET folds = :number, floor = :floor, shift = :shift "
            "WHERE type = :type AND folds = :number - 1"
        )
        values = {"number": fold.number, "floor": fold.floor, "shift": fold.shift}
        if not self._execute(connection, claim, **values).rowcount:
            return False
        backend.delete_notes(connection, self._type, fold.notes)
        if fold.bases:
            store = f"""
                INSERT INTO {self._ours}revisions (type, id, base)
                SELECT :type, given.key, CAST(given.value AS decimal(20))
                FROM {backend.json_rows} AS given WHERE true {backend.or_replace_base}"""
            self._with_object(connection, store, fold.bases)
        if fold.gone:
            forget = sa.text(
                f"DELETE FROM {self._ours}revisions WHERE type = :type AND id IN :keys"
            )
            statement = forget.bindparams(sa.bindparam("keys", expanding=True))
            connection.execute(statement, {"type": self._type, "keys": fold.gone})
        if fold.reached:
            self.add_notes(connection, fold.reached)
        return True

    def renew(
        self, connection: sa.Connection, seen: SourceRow, definition: str, storage: str
    ) -> None:
        """Record what relays now publish, and have watchers resync.

        It counts as a fold, so that a batch which was read before it is read again. It does nothing
        if another relay has renewed the row since it was ``seen``.
        """
        text = f"""
            UPDATE {self._ours}sources
            SET folds = folds + 1, definition = :definition, storage = :storage, challenge = ''
            WHERE type = :type AND definition = :seen_definition AND storage = :seen_storage"""
        values = {"seen_definition": seen.definition, "seen_storage": seen.storage}
        if self._execute(
            connection, text, definition=definition, storage=storage, **values
        ).rowcount:
            self.add_notes(connection, [ALL])

    def set_challenge(self, connection: sa.Connection, token: str) -> None:
        text = f"UPDATE {self._ours}sources SET challenge = :token WHERE type = :type"
        self._execute(connection, text, token=token)

    def add_notes(self, connection: sa.Connection, keys: Sequence[str]) -> None:
        text = (
            f"INSERT INTO {self._ours}notes (type, id) "
            f"SELECT :type, given.key FROM {self._backend.json_rows} AS given"
        )
        for start in range(0, len(keys), MAX_KEYS):
            self._with_object(connection, text, dict.fromkeys(keys[start : start + MAX_KEYS]))

    def _with_object(
        self, connection: sa.Connection, text: str, object: Mapping[str, int | None]
    ) -> Any:
        return self._execute(connection, text, object=self._backend.as_json_rows(object))

    def _execute(self, connection: sa.Connection, text: str, **values: object) -> Any:
        return connection.execute(parsed(text), {"type": self._type, **values})
