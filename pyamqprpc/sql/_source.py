"""A user's description of one type of resource. No I/O."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from pyamqprpc._config import checks
from pyamqprpc._errors import ConfigError
from pyamqprpc._push.events import MAX_TYPE_BYTES

from . import _conditions, _django_orm, _fields, _other_connections
from ._joins import (
    Column,
    Condition,
    Join,
    JoinTree,
    Node,
    as_column,
    as_join,
    is_unique,
    name_of,
    table_of,
)

GivenColumn = sa.SQLColumnExpression[Any]  # an ORM attribute or a Core column
Load = Callable[[sa.Connection, list[Any]], Mapping[Any, Any]]


class Source:
    """Says which rows make up one type of resource. It does not touch the database.

    A column may be given as an ORM attribute or as a Core column, also a reflected one.
    :func:`publish` needs ``columns``, ``model`` or ``load``.

    :param type: The name that watchers use.
    :param id: The table's primary key, or another unique column: text, an integer or a UUID. A
        tuple of such columns is a composite key. Its id is the parts joined by ``/``, with ``%``
        and ``/`` in them as ``%25`` and ``%2F``. A watch also takes it as a tuple, and gives that
        text, whose parts are in ``id_parts``. ``load`` gets tuples. A row is not published if its
        id is empty, is over 255 bytes, or on SQLite has a NUL.
    :param joins: Each brings in one more table by equal columns of those types, as in
        ``Port.network_id == Network.id``, with ``and_`` for several. An alias joins a table twice.
        A join is to-one if the new table's side is unique in its metadata, and otherwise to-many.
        The ``and_`` may also hold conditions on the new table's own columns, of the kinds that
        ``where`` takes, such as ``~Network.deleted``. A row that fails one is not joined.
    :param parts: Columns that hold an id. ``Rule.group_id`` is short for the join
        ``Rule.group_id == Group.id``. They may name a table twice, or the source's own.
    :param columns: The columns that make up the data, under their names in the database.
        ``column.label("name")`` renames one. Values become JSON as in a contract, so a watch with
        no ``model`` gets bytes as URL-safe base64. ``NaN``, infinities and dates beyond Python's
        arrive as PostgreSQL's text. On MariaDB and MySQL, a zero date and a ``TIME`` that is
        negative or from 24 hours arrive as text, and a ``TIMESTAMP`` with no zone, in that of the
        relay's connection. MariaDB's ``JSON`` is reflected as text, and arrives so unless you
        declare the column as ``sqlalchemy.JSON``.
    :param labels: The columns by which watchers can subscribe, exactly as the data spells them.
        They may hold text, integers, UUIDs, booleans, enums or arrays of these. Each label is
        listed by a query, or by a scan if a ``TypeDecorator`` converts its values.
    :param where: A row that fails this condition does not exist for watchers. It may compare the
        columns of the table and of to-one joins with each other and with constants. An attribute
        of an ORM subclass brings that class's condition by itself.
    :param model: The class of the data. With no ``columns`` or ``load``, its fields name the
        table's own columns, as the database calls them. Each column must feed a field, under the
        field's alias or encoded name if it has one.
    :param load: Makes the data instead of ``columns``. ``load(connection, ids)`` gets the ids of
        rows that exist, in the column's type, and returns ``{id: data}``. The data may hold
        dataclasses and pydantic models. An id that it leaves out does not exist. It must not leave
        the connection idle for a minute, and a read through another, or Django's ORM, is refused.
    :param version: Change it whenever ``load`` begins to give other data for the same rows.
    """

    def __init__(
        self,
        type: str,
        id: GivenColumn | Sequence[GivenColumn],
        *,
        joins: Iterable[sa.ColumnElement[bool]] = (),
        parts: Iterable[GivenColumn] = (),
        columns: Iterable[GivenColumn] | None = None,
        labels: Iterable[GivenColumn] = (),
        where: GivenColumn | None = None,
        model: Any = None,
        load: Load | None = None,
        version: str | int = "",
    ) -> None:
        self.type = checks.name("type", type, MAX_TYPE_BYTES)
        checks.functions(load=load)
        try:
            #: The checked form of the arguments, which the rest of ``pyamqprpc.sql`` reads.
            self.definition = Definition(
                type,
                key=list(id) if isinstance(id, _COMPOSITE_KEYS) else [id],
                joins=_as_list("joins", joins),
                parts=_as_list("parts", parts),
                columns=None if columns is None else _as_list("columns", columns),
                labels=_as_list("labels", labels),
                where=where,
                model=model,
                load=load,
                version=version,
            )
        except ConfigError as error:
            raise ConfigError(f"{type}: {error}") from None

    def __repr__(self) -> str:
        key = ", ".join(map(name_of, self.definition.tree.root.columns))
        return f"<pyamqprpc.sql.Source {self.type!r} of {key}>"


_COMPOSITE_KEYS = (tuple, list, sa.PrimaryKeyConstraint)


@dataclasses.dataclass(frozen=True)
class NamedColumn:
    """A column that is published as data or as a label."""

    name: str
    column: Column
    node: Node


class Definition:
    """A source's arguments, checked and resolved. Nothing changes it, so any thread may use it."""

    def __init__(
        self,
        type: str,
        *,
        key: list[Any],
        joins: list[Any],
        parts: list[Any],
        columns: list[Any] | None,
        labels: list[Any],
        where: Any,
        model: Any,
        load: Load | None,
        version: object,
    ) -> None:
        if load and columns is not None:
            raise ConfigError("give columns= or load=, not both: load makes all the data")
        if not isinstance(version, (str, int)):
            raise ConfigError(f'version must be text, such as "2", not {version!r:.80}')
        _fields.refuse_django_model(model)
        self.type = type
        self.model = model
        #: The user's function, which fails if it reads through a connection of its own.
        self.load: Load | None = None
        if load:
            self.load = _other_connections.forbidden(type, _django_orm.forbidden(type)(load))
        self.version = str(version)

        attributes = [*key, *joins, *parts, *(columns or ()), *labels, where]
        subclasses = [each for given in attributes for each in _conditions.subclasses_in(given)]
        implied = [
            pairs for entity, _ in subclasses for pairs in _conditions.inheritance_joins(entity)
        ]
        #: The tables, and how they are joined.
        self.tree = JoinTree(_key_columns(key))
        given_joins = list(map(as_join, joins))
        self.tree.add_joins([join.pairs for join in given_joins], implied)
        for join in given_joins:
            self._add_filters(join)
        for part in dict.fromkeys(as_column("parts", part) for part in parts):
            self.tree.add_part(part)
        self.tree.add_joins([], implied)

        #: What a row must satisfy in order to exist for watchers.
        self.conditions: list[Condition] = []
        if where is not None:
            self._add_condition(_conditions.as_condition("where", where))
        for entity, column in dict.fromkeys(subclasses):
            self._add_class_condition(entity, column)

        if columns is None and model is not None and not load:
            columns = self._columns_of_model()
        #: The columns of the data. It is ``None`` if ``load`` makes the data, or nothing does.
        self.columns = None if columns is None else self._named("columns", columns)
        self.labels = self._named("labels", labels)
        #: The model's fields that a record must name otherwise than their attributes, and how.
        self.renamed_fields: dict[str, str] = {}
        if model is not None:
            fields = _fields.ModelFields(model)
            self.renamed_fields = fields.renamed
            if self.columns is not None:
                fields.refuse_misfit({named.name: named.node.is_many for named in self.columns})

    @property
    def digest(self) -> str:
        """It is the same for two relays if they make the same resources of the same rows."""
        outline = {
            "key": list(map(name_of, self.tree.root.columns)),
            "joins": sorted(_conditions.spelled_out(node.on) for node in self.tree.nodes[1:]),
            "where": sorted(map(_conditions.spelled_out, self.conditions)),
            "columns": self.columns and sorted(map(_outline, self.columns)),
            "labels": sorted(map(_outline, self.labels)),
            "model": self.model and _outline_of_model(self.model),
            "version": self.version,
        }
        return hashlib.sha256(json.dumps(outline).encode()).hexdigest()[:16]

    def _node_of(self, what: str, column: Column) -> Node:
        node = self.tree.node_of(column.table)
        if node is None:
            raise ConfigError(f"{what} names {name_of(column)}, whose table is not in joins")
        return node

    def _named(self, what: str, given: list[Any]) -> list[NamedColumn]:
        named: dict[str, NamedColumn] = {}
        for each in given:
            is_renamed = isinstance(each, sa.Label)
            column = as_column(what, each.element if is_renamed else each)
            name = str(each.name if is_renamed else column.name)
            if name in named and named[name].column is not column:
                raise ConfigError(
                    f"{what} has two columns called {name!r}: {name_of(named[name].column)} and "
                    f'{name_of(column)}. Rename one with .label("other_name")'
                )
            named[name] = NamedColumn(name, column, self._node_of(what, column))
        return list(named.values())

    def _add_condition(self, condition: Condition) -> None:
        for column in _conditions.columns_in(condition):
            if self._node_of("where", column).is_many:
                raise ConfigError(
                    f"where names {name_of(column)}, of which a resource may have many rows. It "
                    "may name only the table's own columns, and those of to-one joins. To leave "
                    "out some of those rows, put the condition in their join, with and_()"
                )
        self.conditions.append(condition)

    def _add_filters(self, join: Join) -> None:
        node = self.tree.node_added_by(join.pairs)
        for given in join.filters:
            condition = _conditions.as_condition("a join", given)
            for column in _conditions.columns_in(condition):
                if column.table is not node.table:
                    raise ConfigError(
                        f"the join that brings in {table_of(node.table)} has a condition on "
                        f"{name_of(column)}. Beside equal columns, a join may hold only conditions "
                        "on its new table"
                    )
            node.filters.append(condition)

    def _add_class_condition(self, entity: Any, column: Column) -> None:
        """On a joined table the condition narrows the join, since no row is lost to a join."""
        condition = _conditions.class_condition(entity, column)
        if condition is None:
            return
        [discriminator] = _conditions.columns_in(condition)
        node = self._node_of(entity.mapper.class_.__name__, column)
        is_root = node is self.tree.root
        if not is_root and discriminator.table is not node.table:
            raise ConfigError(
                f"{name_of(discriminator)} tells which rows of {node.table} are of the class "
                f"{entity.mapper.class_.__name__}, but is in another table. Use Core columns"
            )
        known = self.conditions if is_root else node.filters
        if not any(condition.compare(other) for other in known):
            known.append(condition)

    def _columns_of_model(self) -> list[Any]:
        table = self.tree.root.table
        by_name = {str(column.name): column for column in table.c}
        names = list(_fields.annotations_of(self.model))
        if not names:
            raise ConfigError(f"the model {self.model!r:.80} has no fields: give columns= or load=")
        for name in names:
            if name not in by_name:
                raise ConfigError(
                    f"the model's field {name!r} is no column of {table}: give columns= or load="
                )
        return [by_name[name] for name in names]


def _as_list(what: str, given: object) -> list[Any]:
    if isinstance(given, (str, sa.ClauseElement)) or not isinstance(given, Iterable):
        shown = str(given) if isinstance(given, sa.ClauseElement) else given
        raise ConfigError(f"{what} must be a list, not {shown!r:.80}")
    return list(given)


def _key_columns(given: list[Any]) -> list[Column]:
    columns = [as_column("id", each) for each in given]
    if len({column.table for column in columns}) != 1:
        raise ConfigError("the columns of an id must be of one table")
    if not is_unique(columns):
        names = ", ".join(map(name_of, columns))
        if all(column.primary_key for column in columns):
            raise ConfigError(f"{names} is only part of a composite key; give a tuple of it all")
        raise ConfigError(f"{names} is not unique, as an id must be")
    return columns


def _outline_of_model(model: Any) -> list[str]:
    """An annotation counts by its name alone, since its text may hold an address in memory."""
    fields = _fields.annotations_of(model).items()
    return sorted(f"{name} {getattr(type, '__name__', '')}" for name, type in fields)


def _outline(named: NamedColumn) -> list[str]:
    path = [name_of(column) for node in named.node.path for column in node.parent_columns]
    return [named.name, name_of(named.column), type(named.column.type).__name__, *path]


def definitions_of(sources: Sequence[Source]) -> list[Definition]:
    if not sources:
        raise ConfigError("give at least one sql.Source")
    for source in sources:
        if not isinstance(source, Source):
            raise ConfigError(f"each source must be a sql.Source, not {source!r:.80}")
    [(type, count)] = Counter(source.type for source in sources).most_common(1)
    if count > 1:
        raise ConfigError(f"{count} sources have the type {type!r}")
    return [source.definition for source in sources]
