"""Random schemas, sources and writes, and what a cache of such a source ought to hold.

The expected data is worked out here from plain copies of the tables, with no help from the library.
"""

import dataclasses
import urllib.parse
import uuid
from typing import Any

import sqlalchemy as sa

from pyamqprpc import sql

# Each kind of key has few values, so that rows meet, part and return often.
TEXTS = ["a", "b/c", "%2F", "é'"]
KEYS = {
    "integer": [(sa.Integer, [1, 2, 3, 4, 5])],
    "text": [(sa.String(20), TEXTS)],
    "uuid": [(sa.Uuid, [uuid.UUID(int=number << 100) for number in range(1, 5)])],
    "composite": [(sa.String(20), TEXTS[1:3]), (sa.Integer, [1, 2, 3])],
}
VALUES = {"number": [None, 0, 1, 2], "word": [None, "x", "X", "y"], "heartbeat": [0, 1, 2]}
WORDS = VALUES["word"][1:]


@dataclasses.dataclass(eq=False)
class Joined:
    """A table, and how it hangs in the source. The root has no `above`."""

    table: sa.Table
    kind_of_key: str
    above: "Joined | None" = None
    own_side: list = dataclasses.field(default_factory=list)
    above_side: list = dataclasses.field(default_factory=list)
    is_many: bool = False

    @property
    def key(self):
        return list(self.table.primary_key)


class Schema:
    """A root with parents, children and single children, in any chain. Link tables arise so too."""

    def __init__(self, chance):
        self.metadata = sa.MetaData()
        self._chance = chance
        #: The values that each column may take.
        self._values = {}
        self.tables = []
        self.root = self._add_table()
        for _ in range(chance.randint(1, 4)):
            self._add_join(chance.choice(self.tables), chance.choice(["parent", "child", "single"]))

    def _add_table(self):
        table = sa.Table(f"t{len(self.tables)}", self.metadata)
        joined = Joined(table, self._chance.choice(list(KEYS)))
        for number, (type, values) in enumerate(KEYS[joined.kind_of_key]):
            column = sa.Column(f"key{number}", type, primary_key=True, autoincrement=False)
            self._add_column(table, column, values)
        for name, values in VALUES.items():
            type = sa.String(20) if name == "word" else sa.Integer
            self._add_column(table, sa.Column(name, type), values)
        self.tables.append(joined)
        return joined

    def _add_column(self, table, column, values):
        table.append_column(column)
        self._values[column] = values
        return column

    def _add_join(self, above, kind):
        new = self._add_table()
        new.above = above
        new.is_many = above.is_many or kind == "child"
        if kind == "parent":
            new.own_side = new.key
            new.above_side = self._add_reference(above, new)
        else:
            new.own_side = self._add_reference(new, above)
            new.above_side = above.key
        if kind == "single":
            new.table.append_constraint(sa.UniqueConstraint(*new.own_side))

    def _add_reference(self, holder, target):
        columns = []
        for number, (type, values) in enumerate(KEYS[target.kind_of_key]):
            column = sa.Column(f"{target.table.name}_{number}", type)
            columns.append(self._add_column(holder.table, column, [*values, None]))
        if action := self._chance.choice([None, "CASCADE", "SET NULL"]):
            key = sa.ForeignKeyConstraint(columns, target.key, ondelete=action, onupdate="CASCADE")
            holder.table.append_constraint(key)
        return columns

    def random_write(self, chance):
        table = chance.choice(self.tables).table

        def value_of(column):
            return chance.choice(self._values[column])

        def some_rows():
            columns = list(table.primary_key) if chance.random() < 0.8 else [table.c.heartbeat]
            return sa.and_(*(column == value_of(column) for column in columns))

        draw = chance.random()
        if draw < 0.35:
            return table.insert().values({column: value_of(column) for column in table.c})
        if draw < 0.45:
            return table.delete().where(some_rows())
        column = chance.choice(list(table.c))
        return table.update().where(some_rows()).values({column: value_of(column)})


class View:
    """A random definition of a source on a schema."""

    def __init__(self, schema, chance):
        self._schema = schema
        #: The table and the column behind each name in the data.
        self._fields = {
            f"{joined.table.name}_{name}": (joined, name)
            for joined in schema.tables
            for name in ("number", "word")
            if chance.random() < 0.6
        }
        self._labelled = chance.choice(schema.tables)
        single = [joined for joined in schema.tables if not joined.is_many]
        #: A resource exists unless the number in this table is 0.
        self._filtered = chance.choice([None, *single, *single])
        #: A row of these tables is joined only if its heartbeat is not 0.
        self._narrowed = [joined for joined in schema.tables[1:] if chance.random() < 0.4]
        self.source = self._source(chance)

    def _source(self, chance):
        root = self._schema.root
        options = {"joins": [], "parts": []}
        for joined in self._schema.tables[1:]:
            pairs = list(zip(joined.own_side, joined.above_side, strict=True))
            is_part = len(root.key) == 1 and pairs[0][1] is root.key[0]
            is_leaf = all(other.above is not joined for other in self._schema.tables)
            if is_part and is_leaf and joined not in self._narrowed and chance.random() < 0.5:
                options["parts"].append(joined.own_side[0])
            else:
                sides = [chance.sample(pair, 2) for pair in pairs]
                clauses = [left == right for left, right in sides]
                if joined in self._narrowed:
                    clauses.append(joined.table.c.heartbeat != 0)
                options["joins"].append(sa.and_(*clauses))
        chance.shuffle(options["joins"])
        if self._filtered:
            number = self._filtered.table.c.number
            options["where"] = sa.or_(number.is_(None), number != 0)
        style = chance.choice(["columns", "columns", "model", "load"])
        if style == "load":
            options["load"] = self._load
            options["version"] = " ".join(self._fields)
        else:
            fields = self._fields.items()
            options["columns"] = [each.table.c[name].label(as_) for as_, (each, name) in fields]
        if style == "model":
            options["model"] = dataclasses.make_dataclass("Info", [(n, Any) for n in self._fields])
        labels = [self._labelled.table.c.word.label("tag")]
        return sql.Source("things", tuple(root.key), labels=labels, **options)

    def _load(self, connection, ids):
        copies = self._copies(connection)
        rows = {self._typed_id(row): row for row in copies[self._schema.root]}
        return {id: self._data(copies, rows[id]) for id in ids}

    def _typed_id(self, row):
        parts = tuple(row[column.name] for column in self._schema.root.key)
        return parts if len(parts) > 1 else parts[0]

    def _copies(self, connection):
        tables = self._schema.tables
        return {each: connection.execute(each.table.select()).mappings().all() for each in tables}

    def _rows(self, copies, root_row, joined):
        """The rows of a table that belong to a row of the root."""
        if joined.above is None:
            return [root_row]
        above = self._rows(copies, root_row, joined.above)
        keys = [[row[column.name] for column in joined.above_side] for row in above]
        keys = [key for key in keys if None not in key]
        rows = [row for row in copies[joined] if [row[c.name] for c in joined.own_side] in keys]
        return [row for row in rows if joined not in self._narrowed or row["heartbeat"] != 0]

    def _values(self, copies, root_row, joined, name):
        return sorted({row[name] for row in self._rows(copies, root_row, joined)} - {None})

    def _data(self, copies, root_row):
        data = {}
        for field, (joined, name) in self._fields.items():
            values = self._values(copies, root_row, joined, name)
            data[field] = values if joined.is_many else next(iter(values), None)
        return data

    def expected(self, connection):
        """The data and the tags of each resource, by its id."""
        copies = self._copies(connection)
        resources = {}
        for row in copies[self._schema.root]:
            if self._filtered and self._values(copies, row, self._filtered, "number") == [0]:
                continue
            tags = self._values(copies, row, self._labelled, "word")
            resources[id_text(self._typed_id(row))] = (self._data(copies, row), tags)
        return resources


def id_text(id):
    if not isinstance(id, tuple):
        return str(id)
    return "/".join(urllib.parse.quote(str(part), safe="") for part in id)
