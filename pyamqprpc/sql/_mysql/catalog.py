"""What ``information_schema`` says of a server and its tables.

A query names one table wherever it can, since MariaDB otherwise opens every table of the database.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from pyamqprpc.sql._backend import Fault, query
from pyamqprpc.sql._taps import Tap

from . import errors
from .cascades import ACTIONS, ForeignKey

OLDEST_MARIADB = (10, 6)  # It is the first with JSON_TABLE.
OLDEST_MYSQL = (8, 0, 29)  # It is the first with CREATE TRIGGER IF NOT EXISTS.

UNTRUSTED = Fault(
    "with binary logging or Galera, only SUPER may make or drop triggers",
    "have an administrator SET GLOBAL log_bin_trust_function_creators = 1",
)

# These change what our statements mean, or how a key is spelled.
_UNKNOWN_MODES = ("ORACLE", "EMPTY_STRING_IS_NULL", "PAD_CHAR_TO_FULL_LENGTH")

# The types of column that spell their values as each form of key expects.
_TEXT_TYPES = {"char", "varchar", "tinytext", "text", "mediumtext", "longtext"}
_TYPES_OF_FORM = {
    "integer": {"tinyint", "smallint", "mediumint", "int", "bigint"},
    "text": _TEXT_TYPES | {"uuid"},
    "hex": _TEXT_TYPES,
    "uuid": {"uuid"},
}

_WRITTEN = ("notes", "revisions", "roster", "sources")  # A relay writes to these tables of ours.

_REMEMBERED = "pyamqprpc.catalog"  # It is a key of a connection's `info`.

_THIS_TABLE = "table_schema = database() AND table_name = :table"


class StoredColumn(NamedTuple):
    name: str
    #: Such as ``int``.
    kind: str
    #: Such as ``int(5) unsigned zerofill``.
    type: str
    collation: str | None
    #: Words such as ``VIRTUAL GENERATED`` and ``INVISIBLE``.
    extra: str
    #: The connection's rights on it, such as ``select,insert``.
    rights: str

    def holds(self, form: str) -> bool:
        """Whether its values are spelled as keys of this form are."""
        return self.kind in _TYPES_OF_FORM[form] and "zerofill" not in self.type


class StoredTable(NamedTuple):
    name: str
    #: Such as ``BASE TABLE``.
    kind: str
    engine: str | None
    #: Words such as ``partitioned``.
    options: str
    #: When it was made, or last altered.
    created: object


class StoredTrigger(NamedTuple):
    table: str
    #: Such as ``AFTER INSERT``.
    event: str
    #: Of a table's triggers for one event, those with lower numbers run first.
    order: int
    body: str
    created: object
    #: Whether it runs as the connection's own account.
    is_own: bool


@contextlib.contextmanager
def remembering(connection: sa.Connection) -> Iterator[None]:
    """In the block, each query of this module runs only once. It may lie within another."""
    info = connection.info
    if _REMEMBERED in info:
        yield
        return
    info[_REMEMBERED] = {}
    try:
        yield
    finally:
        info.pop(_REMEMBERED, None)


def is_mariadb(connection: sa.Connection) -> bool:
    dialect: Any = connection.dialect
    return bool(dialect.is_mariadb)


def isolation_variable(connection: sa.Connection) -> str:
    """Later releases of MariaDB also know the old name, so an upgrade outdates no trigger."""
    version = connection.dialect.server_version_info or ()
    is_old = is_mariadb(connection) and version < (11, 1)
    return "@@tx_isolation" if is_old else "@@transaction_isolation"


def is_galera(connection: sa.Connection) -> bool:
    return _cluster_settings(connection).get("wsrep_on") == "ON"


def commits_of_other_nodes(connection: sa.Connection) -> int:
    """It rises with each commit on another node of Galera, and dips while one is under way here."""
    text = "SHOW GLOBAL STATUS WHERE variable_name IN ('wsrep_last_committed', 'wsrep_replicated')"
    counts = {name: int(value) for name, value in _rows(connection, text)}
    return counts["wsrep_last_committed"] - counts["wsrep_replicated"]


def was_written(connection: sa.Connection, seconds: int) -> bool:
    """Whether a table of the application's has changed in the last so many seconds, on any node."""
    text = """
        SELECT EXISTS (
            SELECT 1 FROM information_schema.tables
            WHERE table_schema = database() AND left(table_name, 10) <> 'pyamqprpc_'
                AND update_time > now() - INTERVAL :seconds SECOND)"""
    return bool(_rows(connection, text, seconds=seconds)[0][0])


def _cluster_settings(connection: sa.Connection) -> dict[str, str]:
    """A server has only those of the plugins that it has loaded."""
    text = """
        SHOW GLOBAL VARIABLES WHERE variable_name IN
            ('wsrep_on', 'group_replication_group_name', 'group_replication_single_primary_mode')"""
    return dict(map(tuple, _rows(connection, text)))


def server_faults(connection: sa.Connection) -> Iterator[Fault]:
    name, oldest = (
        ("MariaDB", OLDEST_MARIADB) if is_mariadb(connection) else ("MySQL", OLDEST_MYSQL)
    )
    version = connection.dialect.server_version_info or ()
    if version < oldest:
        yield Fault(f"the server is {name} {_dotted(version)}", f"use {_dotted(oldest)} or later")
    text = """
        SELECT database() AS name, @@read_only AS read_only, @@sql_mode AS modes,
            @@log_bin AND @@binlog_format = 'STATEMENT' AS logs_statements"""
    [server] = _rows(connection, text)
    if server.name is None:
        yield Fault("the connection has no database", "name one in its URL")
    if server.read_only not in (0, "OFF"):
        yield Fault(
            "the server is read-only, as a replica that may lag is", "connect to the primary"
        )
    elif version >= oldest:
        yield from _replica_faults(connection)
    if server.logs_statements:
        cause = "binlog_format is STATEMENT, under which a relay cannot delete its notes"
        yield Fault(cause, "set it to ROW or MIXED")
    for mode in _UNKNOWN_MODES:
        if mode in server.modes.split(","):
            yield Fault(f"sql_mode has {mode}", "take it out for this connection")


def _replica_faults(connection: sa.Connection) -> Iterator[Fault]:
    """What shows that a server which takes writes may lag behind another that does.

    The secondaries of a group with a single primary are read-only, and are refused for that.
    """
    if _applies_a_log(connection):
        cause = "the server is an asynchronous replica, which may lag"
        cure = "connect to the primary, or if this is it, run STOP REPLICA and RESET REPLICA ALL"
        yield Fault(cause, cure)
    settings = _cluster_settings(connection)
    is_in_group = settings.get("group_replication_group_name")
    if is_in_group and settings["group_replication_single_primary_mode"] == "OFF":
        cause = "the server is in a Group Replication with several primaries, where it may lag"
        yield Fault(cause, "use single-primary mode, and connect to the primary")


def _applies_a_log(connection: sa.Connection) -> bool:
    """``SHOW REPLICA STATUS`` needs a global right, and these signs need none.

    A replica that has been stopped gives no sign, and looks like one that has been promoted.
    """
    if is_mariadb(connection):
        status = _rows(connection, "SHOW GLOBAL STATUS LIKE 'Slaves_running'")
        return any(int(running) for _, running in status)
    # This gives null unless the server applies a log of that name, which is most likely its own.
    text = """
        SELECT source_pos_wait(
            concat(coalesce(substring_index(@@log_bin_basename, '/', -1), 'binlog'), '.000001'),
            4, 0.01)"""
    try:
        return _rows(connection, text)[0][0] is not None
    except sa.exc.DBAPIError as error:
        if errors.number(error) != errors.SEVERAL_CHANNELS:
            raise
        return True


def database(connection: sa.Connection) -> str | None:
    name: str | None = _rows(connection, "SELECT database()")[0][0]
    return name


def installer_faults(connection: sa.Connection) -> Iterator[Fault]:
    text = "SELECT @@log_bin, @@log_bin_trust_function_creators"
    [(has_log, trusts)] = _rows(connection, text)
    if not trusts and (has_log or is_galera(connection)):
        yield UNTRUSTED


def _dotted(version: Sequence[object]) -> str:
    return ".".join(map(str, version))


def columns(connection: sa.Connection, table: str) -> list[StoredColumn]:
    text = f"""
        SELECT column_name, data_type, column_type, collation_name, extra, privileges
        FROM information_schema.columns WHERE {_THIS_TABLE} ORDER BY ordinal_position"""
    return [StoredColumn(*row) for row in _rows(connection, text, table=table)]


def _tables(connection: sa.Connection, table: str) -> list[StoredTable]:
    """MariaDB lists a table that DDL holds with no engine, so this counts it as left out."""
    text = f"""
        SELECT table_name, table_type, engine, create_options, create_time
        FROM information_schema.tables
        WHERE {_THIS_TABLE} AND (engine IS NOT NULL OR table_type = 'VIEW')"""
    return [StoredTable(*row) for row in _rows(connection, text, table=table)]


def table_faults(connection: sa.Connection, tap: Tap) -> Iterator[Fault]:
    for name, kind, engine, options, _ in _tables(connection, tap.table):
        if kind != "BASE TABLE":
            cause = f"{tap} is of the kind {kind}, whose changes our triggers cannot follow"
            yield Fault(cause, "name ordinary tables, with joins and where")
        elif engine != "InnoDB":
            cause = f"{tap} uses the storage engine {engine}, which shares no snapshot with InnoDB"
            yield Fault(cause, f"ALTER TABLE {tap} ENGINE = InnoDB")
        elif "partitioned" in options:
            # An older snapshot reads the new rows with no error, and no time in the catalog moves.
            cause = f"{tap} has partitions, and EXCHANGE PARTITION leaves no trace"
            yield Fault(cause, f"ALTER TABLE {tap} REMOVE PARTITIONING")
        elif name != tap.table:
            yield Fault(f"the server spells the table {tap} as {name}", "spell it so too")
    for column in columns(connection, tap.table):
        if column.name in tap.columns and "VIRTUAL" in column.extra:
            cause = f"{tap}.{column.name} is a virtual column, which can change with no write"
            yield Fault(cause, "make it STORED")
    for key in keys_above(connection, tap.table):
        if key.parent_schema:
            cause = (
                f"{key.table} has a cascading key to {key.parent_schema}.{key.parent}, which is in "
                "another database"
            )
            yield Fault(cause, "keep both tables in one database, or make the key RESTRICT")


def reader_faults(connection: sa.Connection, tables: Sequence[str]) -> Iterator[Fault]:
    needs = {table: {"select"} for table in tables}
    needs |= {f"pyamqprpc_{name}": {"select", "insert", "update"} for name in _WRITTEN}
    for table, needed in needs.items():
        if any(needed - set(column.rights.split(",")) for column in columns(connection, table)):
            [(user, database)] = _rows(connection, "SELECT current_user(), database()")
            cure = (
                f"grant it SELECT and TRIGGER on {database}.*, INSERT, UPDATE and DELETE on the "
                "tables whose names begin with pyamqprpc_, and EXECUTE on such routines"
            )
            yield Fault(f"the user {user} lacks rights on {table}", cure)
            return


def keys_above(connection: sa.Connection, table: str) -> list[ForeignKey]:
    """The cascading keys of a table, and of every table from which a cascade can reach it."""
    found: list[ForeignKey] = []
    tables = [table]
    for each in tables:  # The list grows as parents are found.
        for key in _cascading_keys(connection, each):
            found.append(key)
            if not key.parent_schema and key.parent not in tables:
                tables.append(key.parent)
    return sorted(found, key=lambda key: (key.table, key.columns, key.parent, key.parent_columns))


def with_ancestors(connection: sa.Connection, tap: Tap) -> list[str]:
    """The tapped table, and those from which a cascade can reach it."""
    above = {key.parent for key in keys_above(connection, tap.table)}
    return sorted({tap.table, *above})


def _cascading_keys(connection: sa.Connection, table: str) -> Iterator[ForeignKey]:
    text = """
        SELECT constraint_name, delete_rule, update_rule, unique_constraint_name
        FROM information_schema.referential_constraints
        WHERE constraint_schema = database() AND table_name = :table"""
    rules = _rows(connection, text, table=table)
    rules = [rule for rule in rules if rule[1] in ACTIONS or rule[2] in ACTIONS]
    if not rules:
        return
    text = f"""
        SELECT constraint_name AS name, column_name AS own, referenced_column_name AS other,
            referenced_table_name AS parent,
            nullif(referenced_table_schema, database()) AS parent_schema
        FROM information_schema.key_column_usage
        WHERE {_THIS_TABLE} AND referenced_table_name IS NOT NULL ORDER BY ordinal_position"""
    all_parts = _rows(connection, text, table=table)
    indexes = _indexes(connection, table)
    for name, on_delete, on_update, parents_index in rules:
        parts = [part for part in all_parts if part.name == name]
        own = tuple(part.own for part in parts)
        fitting = [index for index, indexed in indexes.items() if indexed[: len(own)] == own]
        if parts and fitting:  # Otherwise a migration is changing the key at this moment.
            yield ForeignKey(
                table=table,
                columns=own,
                index_name=min(fitting),
                parent_schema=parts[0].parent_schema,
                parent=parts[0].parent,
                parent_columns=tuple(part.other for part in parts),
                is_to_primary=parents_index == "PRIMARY",
                on_delete=on_delete,
                on_update=on_update,
            )


def _indexes(connection: sa.Connection, table: str) -> dict[str, tuple[str, ...]]:
    text = f"""
        SELECT index_name, column_name FROM information_schema.statistics
        WHERE {_THIS_TABLE} AND index_type = 'BTREE' ORDER BY seq_in_index"""
    indexes: dict[str, tuple[str, ...]] = {}
    for index, column in _rows(connection, text, table=table):
        indexes[index] = (*indexes.get(index, ()), column)
    return indexes


def triggers(connection: sa.Connection, table: str | None = None) -> dict[str, StoredTrigger]:
    """Those on one table or on any that the user may read, by name."""
    on_table = "AND event_object_table = :table" if table else ""
    text = f"""
        SELECT trigger_name, event_object_table, concat(action_timing, ' ', event_manipulation),
            action_order, action_statement, created, definer = current_user()
        FROM information_schema.triggers
        WHERE event_object_schema = database() {on_table} AND action_statement IS NOT NULL"""
    return {name: StoredTrigger(*rest) for name, *rest in _rows(connection, text, table=table)}


def present_trigger(connection: sa.Connection, name: str) -> object:
    """A trigger's statement, which names its table, and when it was made. ``None`` if it is gone.

    Within a snapshot, MySQL's ``information_schema`` would show the trigger as it once was.
    """
    try:
        return tuple(query(connection, f"SHOW CREATE TRIGGER {name}").one())
    except sa.exc.DBAPIError as error:
        if errors.number(error) not in (errors.NO_SUCH_TRIGGER, errors.NO_SUCH_TABLE):
            raise
        return None


def created(connection: sa.Connection, table: str) -> object:
    """When the table was made, or last altered."""
    return next((each.created for each in _tables(connection, table)), None)


def has_rows(connection: sa.Connection, table: str) -> bool:
    return bool(_rows(connection, f"SELECT EXISTS (SELECT 1 FROM {table})")[0][0])


def procedure_created(connection: sa.Connection, name: str) -> object:
    """It is ``None`` if there is no such procedure, or the user has no right on it."""
    text = """
        SELECT max(created) FROM information_schema.routines
        WHERE routine_schema = database() AND routine_name = :name"""
    return _rows(connection, text, name=name)[0][0]


def result_of(connection: sa.Connection, function: str) -> object:
    """It is ``None`` if the function, or the user who made it, is missing."""
    try:
        return _rows(connection, f"SELECT {function}()")[0][0]
    except sa.exc.DBAPIError as error:
        if errors.number(error) not in (errors.NO_SUCH_ROUTINE, errors.NO_SUCH_DEFINER):
            raise
        return None


def _rows(connection: sa.Connection, text: str, **values: object) -> Sequence[Any]:
    remembered: dict[object, Sequence[Any]] = connection.info.get(_REMEMBERED, {})
    key = (text, *values.items())
    if key not in remembered:
        rows = connection.execute(sa.text(text), values).all()
        if not rows:
            _raise_if_skipped(connection, text)
        remembered[key] = rows
    return remembered[key]


def _raise_if_skipped(connection: sa.Connection, text: str) -> None:
    """MariaDB leaves out a table that DDL holds, with only a warning, as if it did not exist."""
    if not is_mariadb(connection):
        return
    for _, number, message in connection.exec_driver_sql("SHOW WARNINGS").all():
        if number in errors.BUSY:
            error = connection.dialect.loaded_dbapi.OperationalError(number, message)
            raise sa.exc.OperationalError(text, None, error)
