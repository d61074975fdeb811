"""Our tables and transactions on MariaDB and MySQL. Triggers and the catalog are beside this."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy as sa

from pyamqprpc._errors import ConfigError
from pyamqprpc.sql._backend import (
    OUR_TABLES,
    VERSION,
    VERSION_CHECK,
    Fault,
    HexKeys,
    Lookout,
    Step,
    query,
    run,
)
from pyamqprpc.sql._joins import Column, Node, name_of, table_of
from pyamqprpc.sql._keys import KeyColumns
from pyamqprpc.sql._taps import Tap, object_name

from . import cascades, catalog, errors, steps, table_cache, triggers, values
from .lookout import BEGIN_SNAPSHOT, SnapshotLookout
from .table_cache import TriggerChange
from .triggers import (
    KEY_TYPE,
    NEW_NOTE,
    PROCEDURE,
    TYPE_TYPE,
    CascadeWriter,
    EndMarker,
    TableWriter,
    Trigger,
)

DELETE_AT_ONCE = 2000  # So many notes of the longest kind fit in the smallest usual packet, 16 MB.

# After so many seconds of silence, the server drops the connection of a relay that is frozen or cut
# off, and so frees its locks and snapshots. Only MariaDB has a shorter limit for a write.
IDLE_LIMIT = 60
FOLD_IDLE_LIMIT = 10

_INSTALL_LOCK = "left(concat('pyamqprpc ', database()), 64)"  # Locks belong to the whole server.

# These drop nothing, but fail for a user who could not end an uninstall. DDL cannot be rolled back.
_TRY_RIGHTS_TO_DROP = (
    "DROP TABLE IF EXISTS pyamqprpc_test_of_rights",
    "DROP PROCEDURE IF EXISTS pyamqprpc_test_of_rights",
)


class MySQL(HexKeys):
    """Keys are held in hexadecimal, so that no collation or character set can bend them.

    Our connections are at ``READ COMMITTED`` outside snapshots. At any higher level they would lock
    the gaps between notes, into which writers insert.
    """

    drivers = ("pymysql", "mysqldb")
    prefix = "pyamqprpc_"
    our_tables = (*OUR_TABLES, "roster")
    ddl_disturbs_catalog = True
    pads_char = False
    recycle_after = IDLE_LIMIT // 2
    types_depend_on_server = True  # MariaDB has a type for UUIDs since 10.7.
    how_to_install = "run sql.install, as after each migration that changes a cascading key"
    install_rights = "install and uninstall as a user who has all rights on the database"
    json_rows = (
        f"JSON_TABLE(:object, '$[*]' COLUMNS (`key` {KEY_TYPE} PATH '$[0]', "
        "value bigint PATH '$[1]'))"
    )
    oldest_age = "timestampdiff(microsecond, min(noted_at), utc_timestamp(6)) / 1e6"
    or_replace_base = "ON DUPLICATE KEY UPDATE base = given.value"
    clock_microseconds = steps.CLOCK_MICROSECONDS

    def adopt(self, connection: sa.Connection) -> None:
        driver_connection: Any = connection.connection.dbapi_connection
        driver_connection.rollback()
        driver_connection.autocommit(False)
        driver_connection.set_character_set("utf8mb4")  # Any other would turn some text into "?".
        settings = {
            "wait_timeout": IDLE_LIMIT,
            "lock_wait_timeout": 1,
            "completion_type": 0,
            "sql_safe_updates": 0,
            "sql_select_limit": 2**64 - 1,
        }
        if catalog.is_mariadb(connection):
            settings["idle_write_transaction_timeout"] = FOLD_IDLE_LIMIT
        if catalog.is_galera(connection):
            # A read then waits until its node has all that the cluster had committed, or it fails.
            settings["wsrep_sync_wait"] = 1
            settings["wsrep_dirty_reads"] = 0
        connection.rollback()
        # The driver's own cursor runs none of the application's listeners.
        with driver_connection.cursor() as cursor:
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            cursor.execute("SET " + ", ".join(f"{name} = {to}" for name, to in settings.items()))

    def begin_snapshot(self, connection: sa.Connection, taps: Sequence[Tap]) -> None:
        run(connection, *BEGIN_SNAPSHOT)

    def begin_write(self, connection: sa.Connection, *, patient: bool) -> None:
        seconds = IDLE_LIMIT if patient else 1
        run(connection, f"SET innodb_lock_wait_timeout = {seconds}", "START TRANSACTION")

    def is_busy(self, error: BaseException) -> bool:
        return errors.number(error) in errors.BUSY

    def is_denied(self, error: BaseException) -> bool:
        return errors.number(error) in errors.DENIED

    @contextlib.contextmanager
    def excluding_installers(self, connection: sa.Connection) -> Iterator[None]:
        """The lock does not reach Galera's other nodes. There, installers also take a lease."""
        while not query(connection, f"SELECT get_lock({_INSTALL_LOCK}, {IDLE_LIMIT})").scalar():
            if not query(connection, "SELECT database()").scalar():
                break  # The checks refuse such a connection.
        try:
            yield
        finally:
            if not connection.invalidated:
                run(connection, f"DO release_lock({_INSTALL_LOCK})")

    def run_step(self, connection: sa.Connection, step: Step) -> None:
        steps.run_step(connection, step, steps.LOCK_PATIENCE)

    def has_tables(self, connection: sa.Connection) -> bool:
        if not catalog.created(connection, "pyamqprpc_version"):
            return False
        if catalog.has_rows(connection, "pyamqprpc_version"):
            return True
        # With no version, either an install stopped halfway or this is a copy of the schema alone.
        return all(catalog.created(connection, self.prefix + name) for name in self.our_tables)

    def create_tables(self) -> Step:
        """Galera needs a primary key in each. No two writers' notes share one, so none conflict."""
        key = f"type {TYPE_TYPE} NOT NULL, id {KEY_TYPE} NOT NULL"
        digest = "varchar(64) NOT NULL DEFAULT ''"
        check = VERSION_CHECK.replace('"', "`")
        tables = [
            f"version (version integer PRIMARY KEY, {check})",
            f"sources (type {TYPE_TYPE} PRIMARY KEY, folds bigint NOT NULL, "
            "floor bigint NOT NULL, shift bigint NOT NULL DEFAULT 0, taps mediumtext, "
            f"definition {digest}, storage {digest}, challenge {digest})",
            f"revisions ({key}, base bigint NOT NULL, PRIMARY KEY (type, id))",
            f"notes ({key}, note binary(16) NOT NULL DEFAULT ({NEW_NOTE}), "
            "noted_at datetime(6) NOT NULL DEFAULT (utc_timestamp(6)), "
            "PRIMARY KEY (type, id, note))",
            f"roster (type {TYPE_TYPE} NOT NULL, relay varchar(32) NOT NULL, "
            "token varchar(32) NOT NULL, state varchar(8) NOT NULL, vouched mediumtext NOT NULL, "
            "posted_at bigint NOT NULL, PRIMARY KEY (type, relay))",
        ]
        options = "ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET ascii"
        return [
            *(f"CREATE TABLE IF NOT EXISTS pyamqprpc_{table} {options}" for table in tables),
            # On the tables of a newer version, this fails with the name of their constraint.
            f"INSERT INTO pyamqprpc_version VALUES ({VERSION}) "
            "ON DUPLICATE KEY UPDATE version = version",
        ]

    def drop_tables(self) -> Step:
        tables = ", ".join(self.prefix + name for name in self.our_tables)
        return [*triggers.DROP_ROUTINES, f"DROP TABLE IF EXISTS {tables}"]

    def create_tap(self, type: str, tap: Tap, connection: sa.Connection | None) -> Step:
        """Only a connection can tell which cascades there are. It leaves good triggers alone."""
        if connection is None:
            own = TableWriter(self, type, tap).triggers(None)
            changes = _replacements([*own, *triggers.end_markers(type, tap, own)])
            guarded = table_cache.on_sound_copies(changes, is_galera=False)
            return [table_cache.REFUSE_GALERA, *triggers.CREATE_ROUTINES, *guarded]
        step: Step = []
        if not _has_routines(connection):
            step += triggers.DROP_ROUTINES
            step += self._drop_triggers_of_other_accounts(connection)
            step += triggers.CREATE_ROUTINES
        changes = _replacements(self._triggers_to_make(connection, type, tap))
        return [*step, *_guarded(connection, changes)]

    def _triggers_to_make(
        self, connection: sa.Connection, type: str, tap: Tap
    ) -> list[Trigger | EndMarker]:
        """A table's marker is made again after any other trigger, so that it stays the last."""
        wanted = self._triggers(connection, type, tap)
        due: list[Trigger | EndMarker] = []
        for trigger in wanted:
            if not trigger.is_best(catalog.triggers(connection, trigger.table)):
                due.append(trigger)
        if catalog.is_mariadb(connection):
            changed = {trigger.table for trigger in due}
            for marker in triggers.end_markers(type, tap, wanted):
                is_missing = marker.name not in catalog.triggers(connection, marker.table)
                if is_missing or marker.table in changed:
                    due.append(marker)
        return due

    def _drop_triggers_of_other_accounts(self, connection: sa.Connection) -> Step:
        """After a restore on another server their account may be missing, which fails every write.

        Nothing shows whether it is. But with no working routines, they note nothing anyway.
        """
        tables = {
            name: stored.table
            for name, stored in catalog.triggers(connection).items()
            if name.startswith(self.prefix) and not stored.is_own
        }
        return _drop_triggers(connection, tables)

    def has_tap(self, connection: sa.Connection, type: str, tap: Tap) -> bool:
        return not self.tap_defect(connection, type, tap)

    def tap_defect(self, connection: sa.Connection, type: str, tap: Tap) -> str:
        """The catalog hides triggers and routines from a user with no right, so it probes too."""
        for trigger in self._triggers(connection, type, tap):
            if defect := trigger.defect(catalog.triggers(connection, trigger.table)):
                _probe(connection, f"SHOW CREATE TRIGGER {trigger.name}")
                return defect
        if not _has_routines(connection):
            _probe(connection, f"CALL {PROCEDURE}()")  # With no arguments, it cannot run.
            return f"the routine {PROCEDURE} or {triggers.TEXT_FUNCTION} is missing or edited"
        return ""

    def has_any_tap(self, connection: sa.Connection) -> bool:
        return any(name.startswith(self.prefix) for name in catalog.triggers(connection))

    def can_improve_tap(self, connection: sa.Connection, type: str, tap: Tap) -> bool:
        return bool(self.create_tap(type, tap, connection))

    def drop_other_taps(
        self, type: str, kept: Sequence[Tap], connection: sa.Connection | None
    ) -> list[Step]:
        if connection is None:  # No statement finds triggers by a pattern. They only cost time.
            return []
        prefix = f"{object_name(type)}_"
        stored = catalog.triggers(connection)
        others = {name for name in stored if name.startswith(prefix)}
        for tap in kept:
            wanted = self._triggers(connection, type, tap)
            others -= {trigger.name for trigger in wanted}
            others -= {marker.name for marker in triggers.end_markers(type, tap, wanted)}
        step = _drop_triggers(connection, {name: stored[name].table for name in others})
        if not step:
            return []
        is_uninstall = not kept
        return [[*_TRY_RIGHTS_TO_DROP, *step]] if is_uninstall else [step]

    def _triggers(self, connection: sa.Connection, type: str, tap: Tap) -> list[Trigger]:
        """The triggers that the tap needs as the tables are now."""
        above = CascadeWriter(self, type, tap, catalog.isolation_variable(connection))
        return [
            *TableWriter(self, type, tap).triggers(catalog.columns(connection, tap.table)),
            *above.triggers(catalog.keys_above(connection, tap.table)),
        ]

    def probes(self, connection: sa.Connection, taps: Sequence[Tap]) -> dict[str, str]:
        if not catalog.is_mariadb(connection):
            return {}
        tables = {table for tap in taps for table in catalog.with_ancestors(connection, tap)}
        return table_cache.last_triggers(connection, tables)

    def cache_faults(self, connection: sa.Connection, taps: Sequence[Tap]) -> Iterator[Fault]:
        for table, probe in self.probes(connection, taps).items():
            if not table_cache.is_cached(connection, probe):
                yield table_cache.fault_of(table)

    def mend_table(self, connection: sa.Connection, table: str, probe: str) -> bool:
        return table_cache.is_cached(connection, probe) or table_cache.mend(connection, table)

    def examining(self, connection: sa.Connection) -> AbstractContextManager[None]:
        return catalog.remembering(connection)

    def server_faults(self, connection: sa.Connection) -> Iterator[Fault]:
        return catalog.server_faults(connection)

    def installer_faults(self, connection: sa.Connection) -> Iterator[Fault]:
        return catalog.installer_faults(connection)

    def ddl_faults(self, table: sa.Table, tap: Tap) -> Iterator[Fault]:
        for key in table.foreign_key_constraints:
            for part in key.elements:
                if cascades.reaches(tap, part.parent.name, key.ondelete, key.onupdate):
                    cause = (
                        f"{name_of(part.parent)} has a cascading key to {part.target_fullname}, "
                        "whose triggers sql.ddl cannot write without the database"
                    )
                    yield Fault(cause, "call sql.install(connection, *sources) instead")

    def columns_of(self, connection: sa.Connection, tap: Tap) -> Collection[str]:
        if tap.schema and tap.schema != catalog.database(connection):
            raise ConfigError(f"{tap} is not in the connection's database: connect to {tap.schema}")
        return [column.name for column in catalog.columns(connection, tap.table)]

    def table_faults(self, connection: sa.Connection, tap: Tap) -> Iterator[Fault]:
        return catalog.table_faults(connection, tap)

    def reader_faults(self, connection: sa.Connection, taps: Sequence[Tap]) -> Iterator[Fault]:
        yield from catalog.reader_faults(connection, [tap.table for tap in taps])
        if self.has_tables(connection):  # The catalog does not show the right to delete.
            for table in ("notes", "revisions", "roster"):
                _probe(connection, f"EXPLAIN DELETE FROM pyamqprpc_{table} WHERE false")

    def join_faults(self, connection: sa.Connection, nodes: Sequence[Node]) -> Iterator[Fault]:
        """The catalog also shows a key that is not stored as its metadata says, as of a UUID."""
        stored = functools.cache(functools.partial(_stored, connection))
        for node in nodes:
            columns = [*node.columns, *node.parent_columns]
            forms = KeyColumns("a key", columns, connection.dialect).forms
            for column, form in zip(columns, forms, strict=True):
                if not stored(column).holds(form):
                    cause = (
                        f"{name_of(column)} is a {stored(column).type} in the database, which does "
                        f"not spell its values as a {column.type!r} does here"
                    )
                    yield Fault(cause, "declare the type that it has, or alter it")
            for own, other in zip(node.columns, node.parent_columns, strict=False):
                if stored(own).collation != stored(other).collation:
                    cause = (
                        f"{name_of(own)} has the collation {stored(own).collation}, and "
                        f"{name_of(other)} has {stored(other).collation}"
                    )
                    yield Fault(cause, "give both sides of the join the same type and collation")

    def storage(self, connection: sa.Connection, type: str, tap: Tap) -> str:
        """A trigger's age shows that it was gone for a while, and a table's that a key was there.

        The lookout sees truncations, rebuilds, restores and failovers.
        """
        parts: list[object] = [str(catalog.procedure_created(connection, PROCEDURE))]
        for table in catalog.with_ancestors(connection, tap):
            found = catalog.triggers(connection, table)
            ours = sorted(name for name in found if name.startswith(tap.name(type)))
            parts.append([(name, str(found[name].created)) for name in ours])
            parts.append(str(catalog.created(connection, table)))
        parts += [column[:4] for column in catalog.columns(connection, tap.table)]
        return repr(parts)

    def stamp(self, connection: sa.Connection, type: str, taps: Sequence[Tap]) -> object:
        """A table's triggers go with it, so one of them stands for all."""
        return [catalog.present_trigger(connection, f"{tap.name(type)}_insert") for tap in taps]

    def lookout(self, dialect: sa.Dialect, new_pool: Callable[[], sa.Pool]) -> Lookout:
        return SnapshotLookout(new_pool, dialect.loaded_dbapi.Error)

    def as_json_rows(self, object: Mapping[str, int | None]) -> str:
        return json.dumps(list(object.items()))

    def delete_notes(self, connection: sa.Connection, type: str, counts: Mapping[str, int]) -> None:
        """A ``DELETE`` would wait for any uncommitted note that it passed, so it names each one."""
        find = f"""
            SELECT notes.id, hex(notes.note) FROM {self.json_rows} AS seen
            STRAIGHT_JOIN pyamqprpc_notes AS notes FORCE INDEX (PRIMARY)
                ON notes.type = :type AND notes.id = seen.key
            ORDER BY notes.noted_at"""
        parameters = {"type": type, "object": self.as_json_rows(counts)}
        left = dict(counts)
        doomed = []
        for key, note in connection.execute(sa.text(find), parameters).all():
            if left[key]:
                left[key] -= 1
                doomed.append((key, note))
        delete = f"""
            DELETE notes FROM JSON_TABLE(:object, '$[*]' COLUMNS (
                id {KEY_TYPE} PATH '$[0]', note char(32) PATH '$[1]')) AS doomed
            STRAIGHT_JOIN pyamqprpc_notes AS notes FORCE INDEX (PRIMARY)
                ON notes.type = :type AND notes.id = doomed.id
                AND notes.note = unhex(doomed.note)"""
        for start in range(0, len(doomed), DELETE_AT_ONCE):
            some = json.dumps(doomed[start : start + DELETE_AT_ONCE])
            connection.execute(sa.text(delete), {"type": type, "object": some})

    def foreign_characters(self, connection: sa.Connection, column: Column, text: str) -> set[str]:
        if text.isascii():
            return set()
        collation = _stored(connection, column).collation or "utf8mb4"
        character_set = collation.partition("_")[0]
        round_trip = f"SELECT convert(convert(:text USING {character_set}) USING utf8mb4)"
        kept = connection.scalar(sa.text(round_trip), {"text": "".join(set(text))})
        return set(text) - set(kept)

    def read_whole(self, column: Column) -> sa.ColumnElement[Any]:
        return values.read_whole(column)

    def literal(self, text: str) -> str:
        return triggers.literal(text)

    def quote(self, name: str) -> str:
        return triggers.quote(name)

    def as_text(self, value: str) -> str:
        return f"convert({value} USING utf8mb4)"

    def concat(self, texts: Sequence[str]) -> str:
        return f"concat({', '.join(texts)})"


def _replacements(wanted: Sequence[Trigger | EndMarker]) -> list[TriggerChange]:
    changes = []
    for trigger in wanted:
        create = (
            f"CREATE TRIGGER IF NOT EXISTS {trigger.name} {trigger.event} "
            f"ON {triggers.quote(trigger.table)} FOR EACH ROW\n{trigger.body}"
        )
        changes.append(TriggerChange(trigger.table, f"DROP TRIGGER IF EXISTS {trigger.name}"))
        changes.append(TriggerChange(trigger.table, create))
    return changes


def _drop_triggers(connection: sa.Connection, tables: Mapping[str, str]) -> Step:
    """``tables`` has the table of each trigger, by the trigger's name."""
    changes = [
        TriggerChange(table, f"DROP TRIGGER IF EXISTS {triggers.quote(name)}")
        for name, table in sorted(tables.items())
    ]
    return _guarded(connection, changes)


def _guarded(connection: sa.Connection, changes: Sequence[TriggerChange]) -> Step:
    if not catalog.is_mariadb(connection):
        return [change.statement for change in changes]
    return table_cache.on_sound_copies(changes, is_galera=catalog.is_galera(connection))


def _has_routines(connection: sa.Connection) -> bool:
    if not catalog.procedure_created(connection, PROCEDURE):
        return False
    text = catalog.result_of(connection, triggers.TEXT_FUNCTION)
    return str(text).strip() == triggers.PROCEDURE_TEXT


def _probe(connection: sa.Connection, statement: str) -> None:
    """Raise only if the user has no right to the statement."""
    try:
        run(connection, statement)
    except sa.exc.DBAPIError as error:
        if errors.number(error) in errors.DENIED or error.connection_invalidated:
            raise


def _stored(connection: sa.Connection, column: Column) -> catalog.StoredColumn:
    for each in catalog.columns(connection, table_of(column.table).name):
        if each.name == column.name:
            return each
    raise ConfigError(f"there is no column {name_of(column)}")
