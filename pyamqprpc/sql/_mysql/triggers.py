"""The text of our triggers on MariaDB and MySQL. No I/O.

A tap has three triggers on its own table. It also has up to two on each table from which a cascade
can reach that one. All of them add their notes through one procedure.
"""

import hashlib
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pyamqprpc._push.events import MAX_TYPE_BYTES
from pyamqprpc.sql._backend import Backend
from pyamqprpc.sql._revisions import ALL
from pyamqprpc.sql._taps import MAX_NOTE_CHARS, Tap

from . import cascades
from .cascades import Effect, ForeignKey
from .catalog import StoredColumn, StoredTrigger

KEY_TYPE = f"varchar({8 * MAX_NOTE_CHARS}) CHARACTER SET ascii COLLATE ascii_bin"
TYPE_TYPE = f"varchar({MAX_TYPE_BYTES}) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"

# With an AUTO_INCREMENT in its place, an INSERT ... SELECT would lock the notes against others.
NEW_NOTE = "unhex(replace(uuid(), '-', ''))"

# No trigger may name the table of notes itself. LOCK TABLES opens a table once for each trigger or
# procedure that names it, and MariaDB takes a spare copy for one in use and fails the write (1442).
PROCEDURE = "pyamqprpc_note"
PROCEDURE_TEXT = (
    f"INSERT INTO pyamqprpc_notes (type, id, note) VALUES (noted_type, noted_key, {NEW_NOTE})"
)

# The catalog shows a procedure's text only to the user who made it. This function shows it to a
# relay with another user.
TEXT_FUNCTION = "pyamqprpc_note_text"

DROP_ROUTINES = (
    f"DROP FUNCTION IF EXISTS {TEXT_FUNCTION}",
    f"DROP PROCEDURE IF EXISTS {PROCEDURE}",
)
CREATE_ROUTINES = (
    f"CREATE PROCEDURE IF NOT EXISTS {PROCEDURE} (noted_type {TYPE_TYPE}, noted_key {KEY_TYPE}) "
    f"MODIFIES SQL DATA SQL SECURITY INVOKER {PROCEDURE_TEXT}",
    f"CREATE FUNCTION IF NOT EXISTS {TEXT_FUNCTION} () RETURNS longtext CHARACTER SET utf8mb4 "
    "READS SQL DATA SQL SECURITY DEFINER "
    "RETURN (SELECT max(routine_definition) FROM information_schema.routines "
    f"WHERE routine_schema = database() AND routine_name = '{PROCEDURE}')",
)

PARSED_LAST = "AFTER DELETE"  # MariaDB parses the triggers of a table in the order of their events.

# A dump has the triggers, but by default no procedures. Without ours, a write goes through with no
# note, and relays refuse the source until the next install.
_WITHOUT_PROCEDURE = "DECLARE EXIT HANDLER FOR 1305 BEGIN END;"

# The errors that a migration, or a temporary table that hides a real one, can bring about in a
# trigger: a missing column, table or index, a column too many, collations that do not mix, and a
# type that cannot be compared or cast.
_OUTDATED = "1054, 1146, 1176, 1241, 1267, 1270, 1271, 4078, 4079"

# A table that the writer's own statement uses cannot be read FOR UPDATE.
_CANNOT_LOCK = "1442"

_INDEX_HINT = re.compile(r" FORCE INDEX \(`(?:[^`]|``)*`\)")

# A trigger begins with the digests of its essence and of the rest of its own text.
_SIGNED = re.compile(
    r"BEGIN\s+DECLARE signature char\(33\) DEFAULT '(\w+) (\w+)';(.*)END", re.DOTALL
)

# The catalog gives a text back without the character sets of its literals, and may quote otherwise.
_NOT_KEPT = re.compile(r"_utf8mb4|[`\\]")


class Trigger(NamedTuple):
    name: str
    table: str
    #: Such as ``AFTER INSERT``.
    event: str
    #: Its declarations and statements.
    code: str
    #: The same without what only makes it quicker or quieter, and may be out of date.
    essence: str

    @property
    def essence_digest(self) -> str:
        return _digest(f"{self.event} {self.essence}")

    @property
    def body(self) -> str:
        rest = _indented([_WITHOUT_PROCEDURE, _block([self.code])])
        signature = f"{self.essence_digest} {_text_digest(self.event, rest)}"
        return f"BEGIN\n  DECLARE signature char(33) DEFAULT '{signature}';\n{rest}\nEND"

    def defect(self, on_table: Mapping[str, StoredTrigger]) -> str:
        """Why the table's triggers do not do this one's job. It is empty if they do."""
        stored = on_table.get(self.name)
        if stored is None:
            return f"{self.table} lacks a trigger {self.event}"
        signed = _SIGNED.fullmatch(stored.body.strip())
        if not signed or signed[2] != _text_digest(stored.event, signed[3]):
            return f"the trigger {self.name} on {self.table} has been edited"
        if signed[1] != self.essence_digest:
            return f"columns or cascading keys have changed at or below {self.table}"
        # What a later trigger changes in the row, or moves below it, would cascade unseen.
        for name, other in on_table.items():
            is_later = other.event == self.event and other.order > stored.order
            if is_later and self.event.startswith("BEFORE") and not name.startswith("pyamqprpc_"):
                return f"your trigger {name} on {self.table} runs after ours, which must be last"
        return ""

    def is_best(self, on_table: Mapping[str, StoredTrigger]) -> bool:
        """Whether the table has this very trigger, and not only one that does its job."""
        if self.defect(on_table):
            return False
        return _as_kept(on_table[self.name].body) == _as_kept(self.body)


class EndMarker(NamedTuple):
    """A trigger that does nothing, and that MariaDB parses after the table's others of ours.

    So a cached copy of the table that has it has those too. ``table_cache`` explains the fault.
    """

    name: str
    table: str
    event: str = PARSED_LAST
    body: str = "BEGIN END"


def end_markers(type: str, tap: Tap, triggers: Sequence[Trigger]) -> list[EndMarker]:
    """One for each table that has any of the tap's ``triggers``."""
    tables = sorted({trigger.table for trigger in triggers})
    return [EndMarker(f"{tap.name(type)}_{_digest(table)[:8]}_z", table) for table in tables]


class _TapSql:
    """The pieces of SQL that all the triggers of a tap share."""

    def __init__(self, backend: Backend, type: str, tap: Tap) -> None:
        self._backend = backend
        self._quote = backend.quote
        self._tap = tap
        self._name = tap.name(type)
        self._type = backend.literal(type)
        #: Whatever a migration has done, the write goes through, and watchers resync.
        self._survival = f"DECLARE EXIT HANDLER FOR {_OUTDATED} {self._note(repr(ALL))}"

    def _are_unchanged(self, names: Sequence[str]) -> str:
        """A collation may ignore case and spaces, and a cast rounds a FLOAT. So it takes both."""
        tests = []
        for name in map(self._quote, names):
            tests.append(f"OLD.{name} <=> NEW.{name}")
            tests.append(f"CAST(OLD.{name} AS binary) <=> CAST(NEW.{name} AS binary)")
        return f"({' AND '.join(tests)})"

    def _key(self, row: str) -> str:
        return _packed(self._backend.noted_key(self._tap, row))

    def _note(self, key: str) -> str:
        return f"CALL {PROCEDURE}({self._type}, {key});"


class TableWriter(_TapSql):
    """Writes a tap's triggers on its own table."""

    def triggers(self, columns: Sequence[StoredColumn] | None) -> list[Trigger]:
        """Without the table's ``columns``, a tap that compares whole rows notes every update."""
        start = [f"DECLARE old_key, new_key {KEY_TYPE};", self._survival]
        old = [f"SET old_key = {self._key('OLD')};", *_when("old_key <> ''", self._note("old_key"))]
        new = [
            f"SET new_key = {self._key('NEW')};",
            *_when("new_key <> '' AND NOT new_key <=> old_key", self._note("new_key")),
        ]
        inserted = "\n".join([*start, *new])
        deleted = "\n".join([*start, *old])
        updated = "\n".join(
            [
                "DECLARE is_quiet boolean DEFAULT false;",
                *start,
                *self._comparison(columns),
                *_when("NOT is_quiet", *old, *new),
            ]
        )
        # A trigger finds out by itself that there are more columns, unless they are invisible.
        has_invisible = any("INVISIBLE" in column.extra for column in columns or ())
        adapts = self._tap.compared is None and not has_invisible
        table = self._tap.table
        return [
            Trigger(f"{self._name}_insert", table, "AFTER INSERT", inserted, inserted),
            Trigger(f"{self._name}_delete", table, "AFTER DELETE", deleted, deleted),
            Trigger(
                f"{self._name}_update",
                table,
                "AFTER UPDATE",
                updated,
                deleted if adapts else updated,
            ),
        ]

    def _comparison(self, columns: Sequence[StoredColumn] | None) -> list[str]:
        """Statements that set ``is_quiet``. If they fail, the update counts as a change."""
        if self._tap.compared is not None:
            steps = [f"SET is_quiet = {self._are_unchanged(self._tap.compared)};"]
        elif not columns:  # The catalog also gives none while another node alters the table.
            return []
        else:
            stored = [column.name for column in columns if "VIRTUAL" not in column.extra]
            nulls = ", ".join("NULL" for column in columns if "INVISIBLE" not in column.extra)
            table = self._quote(self._tap.table)
            # This reads no row. It fails once the table has a column that is not compared.
            count_columns = f"DO ({nulls}) = (SELECT * FROM {table} WHERE false);"
            steps = _when(self._are_unchanged(stored), count_columns, "SET is_quiet = true;")
        return [_block([f"DECLARE EXIT HANDLER FOR {_OUTDATED} BEGIN END;", *steps])]


class CascadeWriter(_TapSql):
    """Writes a tap's triggers on the tables above its own.

    Such a trigger locks the rows that the cascade is about to change, so that no other row can slip
    in between the two. A row's lock keeps out new children only if it is exclusive, and if they
    refer to the primary key. Otherwise it takes the locks on gaps, and below ``REPEATABLE READ``,
    which has none, a resync.

    At ``REPEATABLE READ`` these reads also lock the gap before their rows, which the cascade does
    not. A plain read would lock none, but would miss rows that are newer than the writer's
    snapshot, and a trigger cannot change the level of isolation.
    """

    def __init__(self, backend: Backend, type: str, tap: Tap, isolation: str) -> None:
        """``isolation`` is the server's variable for the writer's level."""
        super().__init__(backend, type, tap)
        self._isolation = isolation
        self._resync_if_racy = _when(f"{isolation} LIKE 'READ-%'", self._note(repr(ALL)))

    def triggers(self, keys: Sequence[ForeignKey]) -> Iterator[Trigger]:
        for table in sorted({key.parent for key in keys if not key.parent_schema}):
            for verb in ("DELETE", "UPDATE"):
                if effects := cascades.effects(self._tap, keys, table, verb):
                    yield self._trigger(table, verb, effects)

    def _trigger(self, table: str, verb: str, effects: list[Effect]) -> Trigger:
        """The first try locks exclusively, since two writers that share a lock then deadlock."""
        # All cursors are declared at the top, since a handler mixes up those of inner blocks.
        cursors: list[str] = []

        def look(*, is_first_try: bool) -> list[str]:
            lines = []
            for effect in effects:
                steps = self._look_at(effect, is_first_try, cursors)
                if verb == "UPDATE":
                    referenced = effect.path[0].parent_columns
                    steps = _when(f"NOT {self._are_unchanged(referenced)}", *steps)
                lines += steps
            return lines

        second_try = _block(look(is_first_try=False))
        both = [f"DECLARE EXIT HANDLER FOR {_CANNOT_LOCK} {second_try}", *look(is_first_try=True)]
        variables = ["DECLARE reached bigint;", f"DECLARE found_key {KEY_TYPE};"]
        code = "\n".join([*variables, *cursors, self._survival, _block(both)])
        name = f"{self._name}_{_digest(table)[:8]}_{verb[0].lower()}"
        essence = _INDEX_HINT.sub("", code).replace(self._isolation, "")
        return Trigger(name, table, f"BEFORE {verb}", code, essence)

    def _look_at(self, effect: Effect, is_first_try: bool, cursors: list[str]) -> list[str]:
        """Statements that note what an effect, and all below it, will change.

        It adds to ``cursors`` the declarations that they need.
        """
        *above, last = effect.path
        rows = self._rows_of(effect.path)
        is_exclusive = is_first_try and not _returns(effect.path)
        lock = "FOR UPDATE" if is_exclusive else "LOCK IN SHARE MODE"
        # The writer's own statement has locked the first row.
        is_parent_exclusive = not above or (is_first_try and not _returns(above))
        lines = []
        if not (is_parent_exclusive and last.is_to_primary):
            lines += self._resync_if_racy
        if effect.is_noted:
            for key in self._keys_of(effect):
                cursor = f"keys_{len(cursors)}"
                query = f"SELECT {key} {rows} AND {key} <> '' {lock}"
                cursors.append(f"DECLARE {cursor} CURSOR FOR {query};")
                lines += self._note_each(cursor)
        further = []
        for each in effect.below:
            further += self._look_at(each, is_first_try, cursors)
        if effect.is_cut_off:
            further.append(self._note(repr(ALL)))
        if further:
            lines.append(f"SELECT count(*) INTO reached {rows} {lock};")
            lines += _when("reached", *further)
        return lines

    def _note_each(self, cursor: str) -> list[str]:
        """Statements that note every key which a cursor gives."""
        step = [f"FETCH {cursor} INTO found_key;", self._note("found_key")]
        until_end = "DECLARE EXIT HANDLER FOR NOT FOUND BEGIN END;"
        loop = _block([until_end, "LOOP", _indented(step), "END LOOP;"])
        return [f"OPEN {cursor};", loop, f"CLOSE {cursor};"]

    def _rows_of(self, path: Sequence[ForeignKey]) -> str:
        """A ``FROM`` and a ``WHERE``. Any plan but the keys' indexes would lock other rows too.

        A temporary table that hides the real one seldom has that index, and then causes a resync.
        Nothing else tells the two apart: the catalog shows only the real one, even to the writer.
        """
        tables = []
        conditions = []
        above = "OLD"
        for level, key in enumerate(path, 1):
            alias = f"level_{level}"
            index = self._quote(key.index_name)
            tables.append(f"{self._quote(key.table)} AS {alias} FORCE INDEX ({index})")
            for own, other in zip(key.columns, key.parent_columns, strict=True):
                conditions.append(f"{alias}.{self._quote(own)} = {above}.{self._quote(other)}")
            above = alias
        return f"FROM {' STRAIGHT_JOIN '.join(tables)} WHERE {' AND '.join(conditions)}"

    def _keys_of(self, effect: Effect) -> list[str]:
        """The key that the rows have now, and any other that the cascade may give them.

        A child may spell a column otherwise than its parent does. InnoDB then overwrites only the
        columns that change, while MySQL 9.6 copies the whole foreign key.
        """
        level = len(effect.path)
        row = f"level_{level}"
        assigned = effect.assigned or {}
        origins = [assigned[name] for name in self._tap.noted if name in assigned]
        if not origins or None in origins:
            return [self._key(row)]
        last = effect.path[-1]
        referenced = dict(zip(last.columns, last.parent_columns, strict=True))
        changed = []
        copied = []
        for name in self._tap.noted:
            own = self._text(row, name)
            if origin := assigned.get(name):
                new = self._text("NEW", origin)
                changed.append(f"if({self._are_unchanged([origin])}, {own}, {new})")
                copied.append(new)
            elif name in referenced:
                changed.append(own)
                copied.append(self._text(f"level_{level - 1}", referenced[name]))
            else:
                changed.append(own)
                copied.append(own)
        is_composite = any(len(key.columns) > 1 for key in effect.path)
        spellings = [changed, copied] if is_composite else [copied]
        new_keys = [_packed(self._backend.key_of_texts(self._tap, each)) for each in spellings]
        return [self._key(row), *new_keys]

    def _text(self, row: str, column: str) -> str:
        return self._backend.as_text(f"{row}.{self._quote(column)}")


def literal(text: str) -> str:
    """What a backslash means depends on ``sql_mode``, so odd text goes in hexadecimal."""
    if re.fullmatch(r'[\w ,./~"\[\]-]*', text, re.ASCII):
        return f"'{text}'"
    return f"_utf8mb4 X'{text.encode().hex()}'"


def quote(name: str) -> str:
    return "`{}`".format(name.replace("`", "``"))


def _returns(path: Sequence[ForeignKey]) -> bool:
    """Whether it leads back to the trigger's own table, which cannot be read ``FOR UPDATE``."""
    return any(key.table == path[0].parent for key in path)


def _packed(key: str) -> str:
    return f"hex(left({key}, {MAX_NOTE_CHARS}))"


def _when(condition: str, *lines: str) -> list[str]:
    return [f"IF {condition} THEN", _indented(lines), "END IF;"]


def _block(lines: Sequence[str]) -> str:
    return f"BEGIN\n{_indented(lines)}\nEND;"


def _indented(lines: Sequence[str]) -> str:
    return textwrap.indent("\n".join(lines), "  ")


def _as_kept(text: str) -> str:
    return _NOT_KEPT.sub("", text).strip()


def _text_digest(event: str, text: str) -> str:
    return _digest(f"{event} {_as_kept(text)}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
