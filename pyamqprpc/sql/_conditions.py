"""A source's conditions: in its ``where``, in its joins, and for an ORM subclass's rows. No I/O.

A condition can be followed if only a write to one of its columns can change its result. So it may
hold only what is listed here.
"""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.sql import elements, functions, operators, visitors

from pyamqprpc._errors import ConfigError

from ._joins import Column, Condition, Pair, as_column, as_join

_PLAIN_ELEMENTS = (
    sa.BinaryExpression,
    sa.BindParameter,
    sa.Case,
    sa.Cast,
    sa.ClauseList,
    sa.False_,
    sa.Grouping,
    sa.Null,
    sa.True_,
    sa.Tuple,
    sa.TypeCoerce,
    sa.UnaryExpression,
    elements.CollationClause,
    elements.ExpressionClauseList,
    elements.TypeClause,
)
_PLAIN_FUNCTIONS = {"abs", "coalesce", "length", "lower", "nullif", "trim", "upper"}
_PLAIN_OPERATORS = {"@>", "<@", "&&", "?", "?|", "?&", "->", "->>", "#>", "#>>", "&", "|"}

# PostgreSQL reads the clock when it takes one of these words for a date or a time.
_CLOCK_WORDS = {"now", "today", "tomorrow", "yesterday"}
_TIME_TYPES = (sa.Date, sa.DateTime, sa.Time)


def as_condition(what: str, given: Any) -> Condition:
    """Check a condition, or a boolean column by itself. ``what`` begins its refusal."""
    condition = getattr(given, "expression", given)
    if not isinstance(condition, sa.ClauseElement):
        raise ConfigError(
            f"{what} takes a condition, such as Port.deleted_at.is_(None), not {given!r:.80}"
        )
    for element in visitors.iterate(condition):
        if fault := _fault(element):
            raise ConfigError(
                f"{what} holds {fault}, which no trigger can follow. Compare the table's columns "
                "with each other or with constants, or hide the rows in load"
            )
    return _without_orm(sa.and_(sa.true(), given))  # `and_` makes a boolean column a condition.


def _fault(element: object) -> str:
    """What keeps this part of a condition from being followed, if anything does."""
    if isinstance(element, sa.Column):
        return ""
    if isinstance(element, (sa.TextClause, sa.ColumnClause)):
        return f"the SQL text {str(element)!r:.80}"
    if isinstance(element, (sa.ScalarSelect, sa.SelectBase, sa.Exists)):
        return "a subquery"
    if isinstance(element, functions.Function):
        if element.name.lower() in _PLAIN_FUNCTIONS and not element.packagenames:
            return ""
        return f"the function {element.name}(), whose result may depend on the clock or on tables"
    if not isinstance(element, _PLAIN_ELEMENTS):
        return f"a {type(element).__name__}"
    if isinstance(element, sa.BindParameter) and (element.callable or element.required):
        return "a parameter with no fixed value"
    operator = getattr(element, "operator", None)
    if isinstance(operator, operators.custom_op) and operator.opstring not in _PLAIN_OPERATORS:
        return f"the operator {operator.opstring}"
    if isinstance(element, sa.BinaryExpression) and _reads_clock(element):
        return "a word that stands for the clock"
    return ""


def _reads_clock(comparison: sa.BinaryExpression[Any]) -> bool:
    parts = list(visitors.iterate(comparison))
    has_time = any(isinstance(getattr(part, "type", None), _TIME_TYPES) for part in parts)
    values = {str(part.value).lower() for part in parts if isinstance(part, sa.BindParameter)}
    return has_time and bool(values & _CLOCK_WORDS)


def columns_in(condition: Condition) -> list[Column]:
    found = (each for each in visitors.iterate(condition) if isinstance(each, sa.Column))
    return [as_column("a condition", each) for each in found]


def _without_orm(condition: Condition) -> Condition:
    """The same condition on plain columns, so that the ORM adds nothing to a query that has it."""

    def plain(element: Any, **options: Any) -> Any:
        return as_column("a condition", element) if isinstance(element, sa.Column) else None

    replaced: Condition = visitors.replacement_traverse(condition, {}, plain)
    return replaced


def spelled_out(condition: Condition) -> list[str]:
    """A condition's text and constants, for a definition's digest. Every process gets the same."""
    compiled = condition.compile()
    texts = [str(compiled)]
    for value in (compiled.params or {}).values():
        # The values of an IN may come from a set, whose order differs between processes.
        values = value if isinstance(value, (list, tuple)) else [value]
        texts += sorted(map(str, values))
    return texts


def subclasses_in(given: Any) -> Iterator[tuple[Any, Column]]:
    """Each ORM subclass, or alias of one, that an expression names, with the column it names."""
    expression = getattr(given, "expression", given)
    if not isinstance(expression, sa.ClauseElement):
        return
    for element in visitors.iterate(expression):
        if isinstance(element, sa.Column):
            entity = sa.select(element).column_descriptions[0].get("entity")
            if entity is not None and sa.inspect(entity).mapper.inherits:
                yield sa.inspect(entity), as_column("a source", element)


def inheritance_joins(entity: Any) -> list[list[Pair]]:
    """The joins between the tables over which a subclass's rows are spread."""
    if entity.is_aliased_class:
        return []
    mappers: Iterator[orm.Mapper[Any]] = entity.iterate_to_root()
    conditions = [mapper.inherit_condition for mapper in mappers if not mapper.single]
    return [as_join(condition).pairs for condition in conditions if condition is not None]


def class_condition(entity: Any, column: Column) -> Condition | None:
    """What tells a subclass's rows from the others in the table of this column."""
    mapper = entity.mapper
    has_own_table = not mapper.single and column.table.is_derived_from(mapper.local_table)
    if has_own_table or mapper.concrete:
        return None
    if not isinstance(mapper.polymorphic_on, sa.Column):
        raise ConfigError(
            f"{mapper.class_.__name__} shares its table, and its polymorphic_on is not a column. "
            "Name the table's own columns, and give where="
        )
    discriminator = column.table.corresponding_column(mapper.polymorphic_on)
    if discriminator is None:
        discriminator = mapper.polymorphic_on
    identities = [each.polymorphic_identity for each in mapper.self_and_descendants]
    return discriminator.in_([identity for identity in identities if identity is not None])
