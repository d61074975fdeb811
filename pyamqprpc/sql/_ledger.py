"""Queries of our own tables. ``_revisions`` has the rules behind them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError

from ._backend import Backend, check_version, run
from ._revisions import ALL, Counts, Fold
from ._source import Source


class Backlog(NamedTuple):
    notes: int
    age: float  # of the oldest, in seconds


def installed(connection: sa.Connection, backend: Backend) -> Sequence[str]:
    """The types of all the database's sources."""
    return connection.scalars(sa.text(f"SELECT type FROM {backend.prefix}sources")).all()


def backlogs(
    connection: sa.Connection, backend: Backend, types: Sequence[str]
) -> dict[str, Backlog]:
    """Of those types that have notes."""
    query = (
        f"SELECT type, count(*), {backend.oldest_age} FROM {backend.prefix}notes "
        f"WHERE type IN ({', '.join(map(backend.literal, types))}) GROUP BY type"
    )
    with backend.autocommit(connection):
        rows = connection.exec_driver_sql(query).all()
    return {type: Backlog(notes, max(0, float(age))) for type, notes, age in rows}


class Ledger:
    """One source's notes and revisions, with keys packed as our tables hold them.

    Any thread may use it, each with a connection of its own.
    """

    def __init__(self, backend: Backend, source: Source) -> None:
        self._backend = backend
        self._source = source
        self._ours = backend.prefix

    def noted(self, connection: sa.Connection, after: str | None, limit: int) -> list[str]:
        """The keys of the next notes, in the order of the index. A key may come many times."""
        onwards = "" if after is None else "AND id > :after"
        query = (
            f"SELECT id FROM {self._ours}notes WHERE type = :type {onwards} "
            "ORDER BY id LIMIT :limit"
        )
        return [key for (key,) in self._execute(connection, query, after=after, limit=limit).all()]

    def counts(self, connection: sa.Connection, keys: Iterable[str]) -> Counts:
        ours = self._ours
        query = f"SELECT version, folds, floor FROM {ours}version, {ours}sources WHERE type = :type"
        if not (state := self._execute(connection, query).first()):
            raise ConfigError(f"{self._source.type}: it has been uninstalled from the database")
        check_version(state.version)
        query = f"""
            SELECT asked.key,
                (SELECT base FROM {ours}revisions WHERE type = :type AND id = asked.key) AS base,
                (SELECT count(*) FROM {ours}notes WHERE type = :type AND id = asked.key) AS notes
            FROM {self._backend.each}(:keys) AS asked"""
        rows = self._execute(connection, query, keys=json.dumps(dict.fromkeys(keys))).all()
        bases = {row.key: row.base for row in rows if row.base is not None}
        return Counts(state.folds, state.floor, bases, {row.key: row.notes for row in rows})

    def fold(self, connection: sa.Connection, fold: Fold) -> bool:
        """Returns false, having changed nothing, if another relay has folded since the snapshot."""
        ours, each = self._ours, self._backend.each
        claim = (
            f"UPDATE {ours}sources SET folds = :number, floor = :floor "
            "WHERE type = :type AND folds = :number - 1"
        )
        if not self._execute(connection, claim, number=fold.number, floor=fold.floor).rowcount:
            return False
        self._execute(connection, self._backend.delete_notes, counts=json.dumps(fold.notes))
        if fold.bases:
            store = f"""
                INSERT INTO {ours}revisions (type, id, base)
                SELECT :type, key, CAST(value AS bigint) FROM {each}(:bases) WHERE true
                ON CONFLICT (type, id) DO UPDATE SET base = excluded.base"""
            self._execute(connection, store, bases=json.dumps(fold.bases))
        if fold.gone:
            forget = sa.text(f"DELETE FROM {ours}revisions WHERE type = :type AND id IN :keys")
            connection.execute(
                forget.bindparams(sa.bindparam("keys", fold.gone, expanding=True)),
                {"type": self._source.type},
            )
        if ALL in fold.notes:
            self._note_all(connection)
        return True

    def _note_all(self, connection: sa.Connection) -> None:
        """Note each row, and each key that had a row when it was last published."""
        backend, id = self._backend, self._source._id
        type = backend.literal(self._source.type)
        run(
            connection,
            backend.note_table(self._source, id, backend.table_of(id)),
            backend.note(self._source, f"SELECT id FROM {self._ours}revisions WHERE type = {type}"),
        )

    def _execute(
        self, connection: sa.Connection, query: str, **values: object
    ) -> sa.CursorResult[Any]:
        return connection.execute(sa.text(query), {"type": self._source.type, **values})
