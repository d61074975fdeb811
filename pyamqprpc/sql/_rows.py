"""Queries of the user's own tables: how rows become resources, and which ones a row touches."""

import contextlib
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from pyamqprpc._errors import ConfigError, EncodeError
from pyamqprpc._push.codec import EncodedData
from pyamqprpc._push.labels import GivenLabels
from pyamqprpc._push.resource import Resource
from pyamqprpc._rpc.typed.convert import Converter

from ._backend import Backend, by_column
from ._joins import Column, Node, name_of, table_of
from ._keys import KeyColumns, Query, joined
from ._source import Definition, NamedColumn
from ._taps import taps_by_node
from ._values import LabelColumn, check_type, encoded, encoded_plain, is_plain, sorted_once, spelled

Values = dict[Column, list[Any]]


class Selection(NamedTuple):
    """The resources that were found. It is laid out by column, which is converted all at once."""

    ids: list[str]
    #: What each resource has in a column, in the order of ``ids``: a list, through a to-many join.
    values: Values


class Found:
    """Resources that have been read and encoded. It can be iterated once.

    For speed, it keeps them as text and makes each ``Resource`` only when that is needed. A batch
    of objects that lived together would set off the garbage collector again and again.
    """

    def __init__(
        self, revisions: Mapping[str, int], labels: Iterator[tuple[str, GivenLabels]]
    ) -> None:
        self._revisions = revisions
        #: The labels of each row, also of one that ``load`` has left out.
        self._labels = labels
        #: The JSON of each resource's data, by its id.
        self.texts: dict[str, str] = {}
        #: The other field of each one's ``EncodedData``.
        self._unset: dict[str, str] = {}

    def add(self, id: str, data: EncodedData) -> None:
        self.texts[id] = data.text
        self._unset[id] = data.unset

    def __iter__(self) -> Iterator[Resource]:
        for id, labels in self._labels:
            if id in self.texts:
                data = EncodedData(self.texts[id], self._unset[id])
                yield Resource(id, self._revisions[id], data, labels)


class SnapshotEnded(ConfigError):
    """A ``load`` has ended the relay's transaction, so nothing more can be read in it."""


class Rows:
    """Reads one source through the connection that it is given. Any thread may use it.

    The ids that it is given must be ones for which ``key.key_of`` has an answer.
    """

    def __init__(self, definition: Definition, dialect: sa.Dialect, backend: Backend) -> None:
        type = definition.type
        self._definition = definition
        self._backend = backend
        self._root = definition.tree.root
        self.key = KeyColumns(f"{type}: an id", self._root.columns, dialect)
        #: A row's key, in the form in which our tables hold it.
        self._packed_key = backend.packed_columns(self._root.columns).label("packed_key")
        self._columns = definition.columns or []
        for named in self._columns:
            check_type(type, named.column, dialect)
        self._labels = {
            named.name: LabelColumn(type, named, dialect, backend.pads_char)
            for named in definition.labels
        }
        self._converter = None
        if definition.model is not None:
            self._converter = Converter(definition.model, f"the model of {type!r}")
        #: For each mark, the joins whose rows are noted behind it, each with its parent's side.
        self._joins: dict[str, list[tuple[Node, KeyColumns]]] = defaultdict(list)
        for node, tap in taps_by_node(definition, dialect).items():
            if not tap.is_direct:
                self._joins[tap.mark].append((node, KeyColumns(type, node.parent_columns, dialect)))
        #: The nodes whose columns the conditions name.
        self._condition_nodes = [
            node
            for node in definition.tree.nodes
            if any(node.table in _tables_in(each) for each in definition.conditions)
        ]
        self._guard = _TableGuard(definition)
        #: The queries that ``_once`` has built.
        self._queries: dict[tuple[object, ...], Query] = {}
        key = [NamedColumn("", column, self._root) for column in self._root.columns]
        #: What ``read`` selects.
        self._wanted = [*key, *definition.labels, *self._columns]

    def read(self, connection: sa.Connection, revisions: Mapping[str, int]) -> Found:
        """Those of the resources that exist, each with its ``EncodedData`` and given revision."""
        ids, stored = self._select(connection, list(revisions), self._wanted)
        values = {column: spelled(each) for column, each in stored.items()}
        typed_ids = self._typed_ids(ids, stored, values)
        data: Iterable[tuple[str, Any]]
        if self._definition.load:
            loaded = self._load(connection, typed_ids)
            data = loaded.items()
            is_json = is_plain([list(loaded.values())])
        else:
            columns = {named.name: values[named.column] for named in self._columns}
            data = _records(ids, columns)
            is_json = is_plain(columns.values())
        found = Found(revisions, self._labels_of(Selection(ids, values)))
        for id, each in data:
            found.add(id, self._encoded(id, each, is_json))
        return found

    def possible(self, connection: sa.Connection, ids: list[str]) -> list[str]:
        """Those of some watchers' ids that the columns' character sets can hold."""
        if all(map(str.isascii, ids)):  # This comes first for speed.
            return ids
        for position, column in enumerate(self._root.columns):
            texts = {id: self.key.texts_of(id)[position] for id in ids}
            foreign = self._backend.foreign_characters(connection, column, "".join(texts.values()))
            ids = [id for id, text in texts.items() if foreign.isdisjoint(text)]
        return ids

    def labels(self, connection: sa.Connection, ids: list[str]) -> dict[str, GivenLabels]:
        return dict(self._labels_of(self._select(connection, ids, self._definition.labels)))

    def stored(self, connection: sa.Connection, ids: list[str]) -> set[str]:
        """Those of the ids that have a row, even one that is hidden."""
        if not ids:  # This is for speed: most batches delete nothing.
            return set()
        query = self._once(self._through, [], [])
        return set(self._find(connection, query, [], ids).ids)

    def list_ids(
        self, connection: sa.Connection, label: Mapping[str, str], limit: int | None = None
    ) -> list[str]:
        """The ids that have a label, or with none all ids."""
        self._backend.plan_as_usual(connection)
        if not label:
            query = self._once(self._visible, [], []).limit(limit)
            return self._ids(connection.scalars(query).all())
        [(name, text)] = label.items()
        if name not in self._labels:
            known = ", ".join(self._labels) or "none"
            raise ConfigError(
                f"{self._definition.type} has no label {name!r:.80}; its labels are: {known}"
            )
        column = self._labels[name]
        query = self._once(self._visible, [column.named.node], [column.named.column])
        if not column.is_converted and self._backend.foreign_characters(
            connection, column.named.column, text
        ):
            return []
        rows: Any = connection.execute(query.where(column.may_have(text))).all()
        # A collation may ignore case or spaces, and a label is exact.
        return self._ids({key for key, value in rows if text in column.texts(value)})

    def reached(self, connection: sa.Connection, mark: str, keys: Sequence[str]) -> set[str]:
        """The packed keys of the resources that are joined to rows with these keys.

        The rows may have gone, so it looks at the other side of their join.
        """
        found: set[str] = set()
        for node, parent_side in self._joins.get(mark, ()):
            assert node.parent is not None
            query = self._once(self._through, [node.parent], [])
            values = [key for key in keys if parent_side.is_value(key)]
            for statement, parameters in parent_side.among(query, values):
                found.update(connection.scalars(statement, parameters).all())
        return {key for key in found if key}

    def _select(
        self, connection: sa.Connection, ids: list[str], wanted: Sequence[NamedColumn]
    ) -> Selection:
        """One query reads the to-one joins. Each to-many join has its own, lest rows multiply."""
        single: list[NamedColumn] = []
        many: dict[Node, list[Column]] = defaultdict(list)
        for named in {named.column: named for named in wanted}.values():
            if named.node.is_many:
                many[named.node].append(named.column)
            else:
                single.append(named)
        columns = [named.column for named in single]
        query = self._once(self._visible, [named.node for named in single], columns)
        found = self._find(connection, query, columns, ids)
        if len(set(found.ids)) < len(found.ids):
            [(id, _)] = Counter(found.ids).most_common(1)
            raise ConfigError(
                f"{self._definition.type}: the id {id!r:.80} has several rows, so the database "
                "lacks a unique key that the table's metadata gives to the id or to a join"
            )
        for node, listed in many.items():
            self._add_lists(connection, found, node, listed)
        return found

    def _add_lists(
        self, connection: sa.Connection, found: Selection, node: Node, columns: list[Column]
    ) -> None:
        query = self._once(self._through, [node], columns)
        owners, items = self._find(connection, query, columns, found.ids)
        for column in columns:
            lists: dict[str, list[Any]] = {id: [] for id in found.ids}
            for id, item in zip(owners, items[column], strict=True):
                lists[id].append(item)
            found.values[column] = list(map(sorted_once, lists.values()))

    def _find(
        self, connection: sa.Connection, query: Query, columns: list[Column], ids: list[str]
    ) -> Selection:
        """The query's rows that belong to these ids. An id comes once for each of its rows."""
        keys = self.key.keys_of(ids)
        asked = dict(zip(map(self._backend.pack, keys), ids, strict=True))
        found_ids: list[str] = []
        values: dict[Column, list[Any]] = {column: [] for column in columns}
        for statement, parameters in self.key.among(query, keys):
            packed_keys, *found = by_column(connection.execute(statement, parameters))
            # A collation that ignores case also finds rows that were not asked for.
            is_asked = [key in asked for key in packed_keys]
            found_ids += [asked[key] for key in itertools.compress(packed_keys, is_asked)]
            for column, more in zip(columns, found, strict=True):
                values[column] += itertools.compress(more, is_asked)
        return Selection(found_ids, values)

    def _once(self, build: Callable[..., Query], nodes: list[Node], columns: list[Column]) -> Query:
        """Build each query only once, for speed."""
        key = (build.__name__, *map(id, nodes), *map(id, columns))
        if key not in self._queries:
            self._queries[key] = build(nodes, columns)
        return self._queries[key]

    def _query(self, columns: list[Column]) -> Query:
        whole = map(self._backend.read_whole, columns)
        selected = [column.label(f"column_{number}") for number, column in enumerate(whole)]
        return sa.select(self._packed_key, *selected)

    def _visible(self, nodes: list[Node], columns: list[Column]) -> Query:
        """A query for these columns of the resources that ``where`` lets through."""
        tables = self._joined([*self._condition_nodes, *nodes], is_outer=True)
        return self._query(columns).select_from(tables).where(*self._definition.conditions)

    def _through(self, nodes: list[Node], columns: list[Column]) -> Query:
        """A query for these columns of the resources that have rows at these nodes, even hidden."""
        return self._query(columns).select_from(self._joined(nodes, is_outer=False))

    def _joined(self, nodes: list[Node], *, is_outer: bool) -> sa.FromClause:
        """The root's table, joined as far as these nodes."""
        tables = self._root.table
        steps = dict.fromkeys(step for node in nodes for step in node.path)
        for step in steps:
            tables = tables.join(step.table, step.on, isouter=is_outer)
        return tables

    def _ids(self, packed_keys: Iterable[str | None]) -> list[str]:
        ids = (self.key.id_of(self._backend.unpack(key)) for key in packed_keys if key)
        return [id for id in ids if id]

    def _labels_of(self, found: Selection) -> Iterator[tuple[str, GivenLabels]]:
        columns = {
            name: label.of_each(found.values[label.named.column])
            for name, label in self._labels.items()
        }
        return _records(found.ids, columns)

    def _typed_ids(self, ids: list[str], stored: Values, as_json: Values) -> dict[str, Any]:
        """Each id as the columns' types read it, which is how ``load`` gets it."""
        columns = [stored[column] for column in self._root.columns]
        # This is for speed. A UUID has been spelled already, and `str` is slow at that.
        if len(columns) == 1 and list(map(str, as_json[self._root.columns[0]])) == ids:
            return dict(zip(ids, columns[0], strict=True))
        rows = zip(ids, *columns, strict=True)
        return {id: self._typed_id(id, parts) for id, *parts in rows}

    def _typed_id(self, id: str, parts: list[Any]) -> Any:
        texts = list(map(str, parts))
        # A char(n) reads with its padding, and its id has none.
        if joined(texts) != id and joined([text.rstrip(" ") for text in texts]) != id:
            names = ", ".join(map(name_of, self._root.columns))
            raise ConfigError(
                f"{self._definition.type}: the type of {names} reads the stored id {id!r:.80} as "
                f"{joined(texts)!r:.80}. An id must read as it is stored, or be a sqlalchemy.Uuid"
            )
        return parts[0] if len(parts) == 1 else tuple(parts)

    def _load(self, connection: sa.Connection, typed_ids: dict[str, Any]) -> dict[str, Any]:
        """An id that is left out means a delete, so any odd answer is an error."""
        assert self._definition.load is not None
        if not typed_ids:
            return {}
        self._backend.plan_as_usual(connection)
        with self._guard.watching(connection):
            answer: object = self._definition.load(connection, list(typed_ids.values()))
        if not isinstance(answer, Mapping):
            raise TypeError(f"load must return a dict from id to data, not {answer!r:.80}")
        asked = {_text_of_id(typed): id for id, typed in typed_ids.items()}
        data = {_text_of_id(typed): each for typed, each in answer.items()}
        if strays := data.keys() - asked.keys():
            raise ValueError(f"load returned the id {min(strays)!r:.80}, which was not asked for")
        return {asked[text]: each for text, each in data.items()}

    def _encoded(self, id: str, data: object, is_json: bool) -> EncodedData:
        """``is_json`` says that the data is known to need no conversion."""
        if is_json and self._converter is None:
            return encoded_plain(data)
        what = f"the data of {id!r:.80}"
        try:
            if self._converter is None:
                return encoded(data, what)
            is_record = not self._definition.load or type(data) is dict
            if not is_record:
                return EncodedData(*self._converter.encode_text(data, what))
            if self._definition.load:
                self._refuse_renamed_fields(data)
            record = encoded_plain(data) if is_json else encoded(data, what)
            instance = self._converter.load_text(record.text, what, record.unset)
            if record.unset and not self._definition.load:
                return record  # It has bytes, which a pydantic model would write as UTF-8 text.
            return EncodedData(*self._converter.encode_text(instance, what))
        except ValueError as error:
            raise EncodeError(f"{what} cannot be sent: {error}") from error

    def _refuse_renamed_fields(self, record: Any) -> None:
        """The model would drop such a value, and might put the field's default in its place."""
        for name, key in self._definition.renamed_fields.items():
            if name in record and key not in record:
                raise ConfigError(
                    f"{self._definition.type}: load gives {name!r}, which the model reads under "
                    f"the name {key!r}. Use that name, or return instances of the model"
                )


def _records(ids: list[str], columns: Mapping[str, Sequence[Any]]) -> Iterator[tuple[str, Any]]:
    """Each id, with a dict of its values in these columns."""
    names = list(map(str, columns))  # SQLAlchemy has its own subclass for names.
    rows = zip(*columns.values(), strict=True) if names else [()] * len(ids)
    for id, row in zip(ids, rows, strict=True):
        yield id, dict(zip(names, row))  # noqa: B905, since `strict` would double the time.


def _text_of_id(typed: object) -> str:
    is_composite = isinstance(typed, (tuple, sa.Row))
    parts: Any = typed if is_composite else [typed]
    return joined([str(part) for part in parts])


def _tables_in(statement: Any) -> set[Any]:
    tables = set()
    for element in visitors.iterate(statement):
        if isinstance(element, sa.ColumnClause) and element.table is not None:
            tables.add(element.table)
        elif isinstance(element, sa.TableClause):
            tables.add(element)
    return tables


class _TableGuard:
    """Fails a ``load`` that reads a table with no trigger for its source, or ends the snapshot."""

    def __init__(self, definition: Definition) -> None:
        self._type = definition.type
        self._joined = [table_of(node.table) for node in definition.tree.nodes]
        #: The statements that have passed. SQLAlchemy reuses them, and a check is slow.
        self._passed: weakref.WeakSet[sa.Compiled] = weakref.WeakSet()

    @contextlib.contextmanager
    def watching(self, connection: sa.Connection) -> Iterator[None]:
        refusals: list[ConfigError] = []

        def check(context: Any, **others: object) -> None:
            if refusal := self._refusal(context.compiled, connection.dialect):
                refusals.append(refusal)
                raise refusal

        def note_commit(connection: sa.Connection) -> None:
            refusals.append(SnapshotEnded(f"{self._type}: load must not commit"))

        sa.event.listen(connection, "before_cursor_execute", check, named=True)
        sa.event.listen(connection, "commit", note_commit)
        try:
            yield
        finally:
            sa.event.remove(connection, "before_cursor_execute", check)
            sa.event.remove(connection, "commit", note_commit)
        if refusals:  # `load` has committed, or has caught the refusal of a table.
            raise refusals[0]
        if connection.closed:
            raise SnapshotEnded(f"{self._type}: load must not close its connection")

    def _refusal(self, compiled: Any, dialect: sa.Dialect) -> ConfigError | None:
        if compiled is None or compiled in self._passed:
            return None
        # For an ORM query, only the compiled state has the tables of its relationships.
        state = getattr(compiled, "compile_state", None)
        statement = getattr(state, "statement", compiled.statement)
        default = dialect.default_schema_name
        joined = {(table.schema or default, table.name) for table in self._joined}
        for table in _tables_in(statement):
            while isinstance(table, sa.Alias):
                table = table.element
            is_table = isinstance(table, sa.TableClause)
            if is_table and (table.schema or default, table.name) not in joined:
                return ConfigError(
                    f"{self._type}: load reads the table {table.name}, whose changes the relay "
                    "would not hear of. Add it to joins"
                )
        self._passed.add(compiled)
        return None
