"""Queries of the user's own tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_jsonable_python

from pyamqprpc._errors import ConfigError, EncodeError

from ._backend import Backend
from ._columns import IdColumn, LabelColumn
from ._source import Source

Labels = Mapping[str, Sequence[str]]


class Rows:
    """Reads one source through the connection that it is given. Any thread may use it.

    The ids that it is given must be ones for which ``id.key_of`` has an answer.
    """

    def __init__(self, source: Source, dialect: sa.Dialect, backend: Backend) -> None:
        self.id = IdColumn(source, dialect)
        self._backend = backend
        self._type = source.type
        self._load = source._load
        self._columns = [] if source._load else source._columns
        self._names = [str(column.name) for column in self._columns]
        self._labels = {str(c.name): LabelColumn(source, c, dialect) for c in source._labels}

    def read(self, connection: sa.Connection, ids: list[str]) -> dict[str, tuple[Any, Labels]]:
        """The data, as JSON values, and the labels of each of these ids that exists."""
        rows = self._select(connection, ids, self.id.column, *self._columns)
        for id, (_, (value, *_)) in rows.items():
            if str(value) != id:
                raise ConfigError(
                    f"{self._type}: the type of {self.id.column} reads the stored id {id!r:.80} as "
                    f"{value!r:.80}. An id must read as it is stored, or be a sqlalchemy.Uuid"
                )
        if self._load and rows:
            data = self._loaded(self._load(connection, [row[0] for _, row in rows.values()]), rows)
        else:
            data = {
                id: dict(zip(self._names, row[1:], strict=True)) for id, (_, row) in rows.items()
            }
        return {id: (self._as_json(id, each), rows[id][0]) for id, each in data.items()}

    def labels(self, connection: sa.Connection, ids: list[str]) -> dict[str, Labels]:
        return {id: labels for id, (labels, _) in self._select(connection, ids).items()}

    def list_ids(self, connection: sa.Connection, label: Mapping[str, str]) -> list[str]:
        backend, column = self._backend, self.id.column
        query = sa.select(backend.packed_column(column)).where(column.is_not(None))
        for name, value in label.items():
            if name not in self._labels:
                known = ", ".join(self._labels) or "none"
                raise ConfigError(
                    f"{self._type} has no label {name!r:.80}; its labels are: {known}"
                )
            query = query.where(self._labels[name].has(value))
        keys = map(backend.unpack, connection.scalars(query).all())
        return [id for key in keys if (id := self.id.id_of(key))]

    def _select(
        self, connection: sa.Connection, ids: list[str], *columns: sa.ColumnElement[Any]
    ) -> dict[str, tuple[Labels, tuple[Any, ...]]]:
        """The labels of each row, and its values of these columns."""
        selected: list[sa.ColumnElement[Any]] = [self.id.key]
        selected += [*(label.stored for label in self._labels.values()), *columns]
        query = sa.select(*(each.label(f"c{n}") for n, each in enumerate(selected)))
        # By key, since a collation that ignores case also finds rows that were not asked for.
        asked = {self.id.key_of(id): id for id in ids}
        found: dict[str, tuple[Labels, tuple[Any, ...]]] = {}
        labels = list(enumerate(self._labels.items(), 1))
        for row in connection.execute(query.where(self.id.among(ids))).all():
            if id := asked.get(row[0]):
                texts = {name: label.texts(row[n]) for n, (name, label) in labels}
                found[id] = (texts, row[1 + len(labels) :])
        return found

    def _loaded(self, answer: object, asked: Mapping[str, object]) -> dict[str, Any]:
        """An id left out means a delete, so an answer that is odd in any way is an error."""
        if not isinstance(answer, Mapping):
            raise TypeError(f"load must return a dict from id to data, not {answer!r:.80}")
        data = {str(id): each for id, each in answer.items()}
        if strays := data.keys() - asked.keys():
            raise ValueError(f"load returned the id {min(strays)!r:.80}, which was not asked for")
        return data

    def _as_json(self, id: str, data: object) -> Any:
        try:
            return to_jsonable_python(data, bytes_mode="base64")
        except ValueError as error:
            raise EncodeError(f"the data of {id!r:.80} cannot be sent as JSON: {error}") from error
