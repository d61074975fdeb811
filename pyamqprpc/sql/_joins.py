"""The tree of tables that make up a resource. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.sql import operators

from pyamqprpc._errors import ConfigError

Column = sa.Column[Any]
Condition = sa.ColumnElement[bool]
Pair = tuple[Column, Column]


class Join(NamedTuple):
    """One of a source's ``joins``, taken apart."""

    #: The columns that it says are equal. Each pair has one of each of the two tables.
    pairs: list[Pair]
    #: Its other clauses, which are yet to be checked.
    filters: list[object]


@dataclass(eq=False)
class Node:
    """One use of a table in a source. The root is the table that holds the ids."""

    #: A table, or an alias of one.
    table: sa.FromClause
    #: The node that this one is tied to. The root has none.
    parent: "Node | None"
    #: This table's side of the join. For the root, the columns of the id.
    columns: list[Column]
    #: The parent's side of the join, in the same order.
    parent_columns: list[Column] = field(default_factory=list)
    #: The user's own equalities, whose order decides the collation on SQLite.
    equalities: list[Condition] = field(default_factory=list)
    #: What a row must also satisfy to be joined, by the user's join or by an ORM subclass.
    filters: list[Condition] = field(default_factory=list)

    @property
    def is_many(self) -> bool:
        """Whether one resource may have several rows here."""
        if self.parent is None:
            return False
        return self.parent.is_many or not is_unique(self.columns)

    @property
    def path(self) -> "list[Node]":
        """The nodes that lead from the root to this one, without the root."""
        if self.parent is None:
            return []
        return [*self.parent.path, self]

    @property
    def on(self) -> Condition:
        return sa.and_(*self.equalities, *self.filters)


class JoinTree:
    """A source's tables. Nothing changes it once its source has been made."""

    def __init__(self, key: list[Column]) -> None:
        self.root = Node(key[0].table, None, key)
        #: Each node comes after its parent.
        self.nodes = [self.root]

    def node_of(self, table: sa.FromClause) -> Node | None:
        return next((node for node in self.nodes if node.table is table), None)

    def node_added_by(self, pairs: list[Pair]) -> Node:
        """Of the two nodes that a join ties, the one that it brought in, which is the later."""
        tables = [column.table for column in pairs[0]]
        return next(node for node in reversed(self.nodes) if node.table in tables)

    def add_part(self, column: Column) -> None:
        """Join a column that holds ids. Its table may be in the tree already."""
        if len(self.root.columns) > 1:
            raise ConfigError("a column in parts cannot hold a composite key: use joins")
        if self.node_of(column.table):
            column = as_column("parts", table_of(column.table).alias().c[column.key])
        self._add([(column, self.root.columns[0])])

    def add_joins(self, joins: Iterable[list[Pair]], implied: Iterable[list[Pair]]) -> None:
        """Add the joins in any order that works.

        An ``implied`` join comes from the ORM's inheritance, and is left out if it adds no table.
        """
        waiting = list(joins)
        optional = list(implied)
        while True:
            ready = [pairs for pairs in [*waiting, *optional] if self._tables_present(pairs) == 1]
            if not ready:
                break
            self._add(ready[0])
            waiting = [pairs for pairs in waiting if pairs is not ready[0]]
        for pairs in waiting:
            left, right = pairs[0]
            if self._tables_present(pairs):
                raise ConfigError(
                    f"the join {left} = {right} brings in no new table. Put the equalities of one "
                    "join in and_(), and use an alias to join a table twice"
                )
            raise ConfigError(f"the join {left} = {right} is not tied to {self.root.table}")

    def _tables_present(self, pairs: list[Pair]) -> int:
        return sum(self.node_of(column.table) is not None for column in pairs[0])

    def _add(self, pairs: list[Pair]) -> None:
        own_side = []
        parent_side = []
        for left, right in pairs:
            is_left_new = self.node_of(left.table) is None
            own_side.append(left if is_left_new else right)
            parent_side.append(right if is_left_new else left)
        parent = self.node_of(parent_side[0].table)
        equalities = [left == right for left, right in pairs]
        self.nodes.append(Node(own_side[0].table, parent, own_side, parent_side, equalities))


def as_join(given: object) -> Join:
    join = Join([], [])
    for clause in _clauses(given):
        pair = _equal_columns(clause)
        if pair and pair[0].table is not pair[1].table:
            join.pairs.append(pair)
        else:
            join.filters.append(clause)
    if not any(map(_equal_columns, _clauses(given))):
        raise ConfigError(
            "a join must be equal columns, such as Rule.group_id == Group.id, or an and_() of "
            f"them and of conditions on the new table, not {str(given)!r:.80}"
        )
    if len({column.table for pair in join.pairs for column in pair}) != 2:
        raise ConfigError(
            f"the join {given} must tie exactly two tables. Make one join for each new table, and "
            "use an alias to join a table to itself"
        )
    return join


def _clauses(join: object) -> Iterator[object]:
    if isinstance(join, sa.BooleanClauseList) and join.operator is operators.and_:
        for clause in join.clauses:
            yield from _clauses(clause)
    else:
        yield join


def _equal_columns(clause: object) -> Pair | None:
    if not isinstance(clause, sa.BinaryExpression) or clause.operator is not operators.eq:
        return None
    if not isinstance(clause.left, sa.Column) or not isinstance(clause.right, sa.Column):
        return None
    what = "each side of a join"
    return as_column(what, clause.left), as_column(what, clause.right)


def as_column(what: str, given: object) -> Column:
    """The plain column behind an ORM attribute or a Core column. ``what`` begins its refusal."""
    if type(given).__module__.startswith("django."):
        raise ConfigError(
            f"{what} takes a table's column, not a Django field: write "
            "pyamqprpc.django.table(Device).c.id for Device.id"
        )
    found = getattr(given, "expression", given)
    if isinstance(found, sa.ColumnElement) and not isinstance(found, sa.Column):
        raise ConfigError(
            f"{what} takes a table's column, not the expression {str(found)!r:.80}. Compute data "
            "in load, and anything else in a stored generated column"
        )
    if not isinstance(found, sa.Column) or not _is_table(found.table):
        raise ConfigError(
            f"{what} takes a table's column, such as Port.id or ports.c.id, not {given!r:.80}"
        )
    # The ORM hands out annotated copies of a column. The table has the original.
    column: Any = found.table.c[found.key]
    return column  # type: ignore[no-any-return]


def _is_table(table: object) -> bool:
    if isinstance(table, sa.Alias):
        table = table.element
    return isinstance(table, sa.Table)


def table_of(table: sa.FromClause) -> sa.Table:
    """The table itself, or the one behind an alias."""
    found = table.element if isinstance(table, sa.Alias) else table
    assert isinstance(found, sa.Table)
    return found


def name_of(column: Column) -> str:
    """How messages name a column. An alias's own name would tell the user nothing."""
    return f"{table_of(column.table)}.{column.name}"


def is_unique(columns: Sequence[Column]) -> bool:
    """Whether the table's metadata says that no two rows agree in all of these columns."""
    table = table_of(columns[0].table)
    kinds = (sa.PrimaryKeyConstraint, sa.UniqueConstraint)
    keys: list[list[Any]] = [list(key) for key in table.constraints if isinstance(key, kinds)]
    keys += [list(index.expressions) for index in table.indexes if _is_whole_and_unique(index)]
    given = {table.c[column.key] for column in columns}
    return any(key and given.issuperset(key) for key in keys)


def _is_whole_and_unique(index: sa.Index) -> bool:
    conditions = (index.dialect_options[name]["where"] for name in ("postgresql", "sqlite"))
    return index.unique and all(condition is None for condition in conditions)
