"""What PostgreSQL's catalog says of a server and its tables. No query here locks a table."""

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from pyamqprpc.sql._backend import OUR_TABLES, Fault, parsed
from pyamqprpc.sql._taps import Tap

OLDEST_VERSION = 13

_TABLE_KINDS = {"r", "p"}  # These are ordinary and partitioned tables.
_OTHER_KINDS = {"v": "a view", "m": "a materialized view", "f": "a foreign table"}

# The table `:table`, and all that inherit from it. `pg_partition_tree` would lock each of them.
_TREE = """
    WITH RECURSIVE tree (oid) AS (
        SELECT CAST(to_regclass(:table) AS oid)
        UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)"""


def has_tables(connection: sa.Connection) -> bool:
    # A query of the catalog sees what another installer has just committed; its cache may not.
    text = "SELECT 1 FROM pg_tables WHERE schemaname = 'pyamqprpc' AND tablename = 'version'"
    return bool(_rows(connection, text))


def has_functions(connection: sa.Connection) -> bool:
    text = "SELECT 1 FROM pg_proc WHERE pronamespace = to_regnamespace('pyamqprpc')"
    return bool(_rows(connection, text))


def has_triggers(connection: sa.Connection, table: str, name: str, body: str) -> bool:
    """Whether all the triggers of the function ``name`` exist, with this body, and always fire.

    There is one for ``TRUNCATE``, and one for rows on the table and on each of its partitions.
    ``tgenabled`` is ``A`` after ``ENABLE ALWAYS``.
    """
    text = f"""{_TREE}
        SELECT count(*) = 1 + (SELECT count(*) FROM tree)
        FROM tree JOIN pg_trigger ON tgrelid = tree.oid JOIN pg_proc ON pg_proc.oid = tgfoid
        WHERE proname = :name AND prosrc = :body AND tgenabled = 'A'"""
    [(is_complete,)] = _rows(connection, text, table=table, name=name, body=body)
    return bool(is_complete)


def server_faults(connection: sa.Connection) -> Iterator[Fault]:
    text = """
        SELECT CAST(current_setting('server_version_num') AS integer) / 10000 AS version,
            pg_is_in_recovery() AS is_standby,
            current_setting('default_transaction_read_only') = 'on' AS is_read_only,
            current_setting('server_encoding') AS encoding"""
    [server] = _rows(connection, text)
    if server.version < OLDEST_VERSION:
        yield Fault(f"the server is PostgreSQL {server.version}", f"use {OLDEST_VERSION} or later")
    if server.is_standby:
        yield Fault("the server is a standby, which may lag", "connect to the primary")
    elif server.is_read_only:
        yield Fault("the connection is read-only", "turn default_transaction_read_only off for it")
    if server.encoding != "UTF8":
        yield Fault(f"the database's encoding is {server.encoding}", "use one in UTF8")


def columns_of(connection: sa.Connection, table: str) -> list[str]:
    text = """
        SELECT CAST(attname AS text) FROM pg_attribute
        WHERE attrelid = to_regclass(:table) AND attnum > 0 AND NOT attisdropped"""
    return [name for (name,) in _rows(connection, text, table=table)]


def table_faults(connection: sa.Connection, table: str, tap: Tap) -> Iterator[Fault]:
    text = f"""{_TREE}
        SELECT relname AS name, CAST(relkind AS text) AS kind, relpersistence = 't' AS is_temporary,
            oid <> to_regclass(:table) AND NOT relispartition AS is_inheriting,
            oid = to_regclass(:table) AND relispartition AS is_partition
        FROM tree JOIN pg_class USING (oid)"""
    for each in _rows(connection, text, table=table):
        if each.kind not in _TABLE_KINDS or each.is_temporary:
            kind = _OTHER_KINDS.get(each.kind, "not a lasting table")
            cause = f"{each.name} is {kind}, whose changes fire no trigger of ours"
            yield Fault(cause, "name ordinary or partitioned tables, with joins and where")
        elif each.is_inheriting:
            cause = f"{each.name} inherits from {tap}, and its rows fire none of {tap}'s triggers"
            yield Fault(cause, "use declarative partitions")
        elif each.is_partition:
            cause = f"{tap} is a partition, and some changes through its parent go unseen"
            yield Fault(cause, "name the partitioned table, with where")
    # `attgenerated` is `v` for a virtual column.
    text = """
        SELECT CAST(attname AS text) FROM pg_attribute
        WHERE attrelid = to_regclass(:table) AND attgenerated = 'v'"""
    for (name,) in _rows(connection, text, table=table):
        if name in tap.columns:
            cause = f"{tap}.{name} is a virtual generated column, which a trigger cannot read"
            yield Fault(cause, "make it STORED")


def reader_faults(connection: sa.Connection, tables: Sequence[str]) -> Iterator[Fault]:
    text = """
        SELECT current_user AS role, has_table_privilege(oid, 'SELECT') AS may_read,
            row_security_active(oid) AS has_policy
        FROM pg_class WHERE oid = to_regclass(:table)"""
    for table in dict.fromkeys(tables):
        for each in _rows(connection, text, table=table):
            if not each.may_read:
                cause = f"the role {each.role} has no right to read all of {table}"
                yield Fault(cause, f"GRANT SELECT ON {table} TO {each.role}")
            if each.has_policy:
                cause = f"row security may hide rows of {table} from the role {each.role}"
                yield Fault(cause, "connect as a role with BYPASSRLS")
    text = """
        SELECT current_user AS role, bool_and(has_table_privilege(oid, needed)) AS has_all
        FROM pg_class, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS needed
        WHERE relnamespace = to_regnamespace('pyamqprpc') AND CAST(relname AS text) = ANY (:names)
        HAVING count(*) > 0"""
    for each in _rows(connection, text, names=list(OUR_TABLES)):
        if not each.has_all:
            grant = "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA pyamqprpc"
            cause = f"the role {each.role} lacks rights on the tables of the schema pyamqprpc"
            yield Fault(cause, f"{grant} TO {each.role}")


def storage(connection: sa.Connection, table: str, name: str, tap: Tap) -> str:
    """A fingerprint of a table, each part of which shows a kind of change that fires no trigger.

    The server's start shows a restore, a failover, and the emptying of an unlogged table. The files
    show partitions that come and go, truncations and rewrites. The ``xmin`` of the triggers whose
    names begin with ``name`` shows that one was disabled for a while. The columns show one that was
    replaced. The types within them show an enum's renamed value, and a composite's changed field.
    """
    text = f"""{_TREE},
        used AS (
            SELECT attnum, attname, atttypid FROM pg_attribute
            WHERE attrelid = to_regclass(:table) AND attnum > 0 AND NOT attisdropped
                AND (:is_whole OR CAST(attname AS text) = ANY (:columns))),
        types (oid) AS (
            SELECT atttypid FROM used
            UNION SELECT part FROM types JOIN pg_type USING (oid), unnest(
                ARRAY[typelem, typbasetype]
                || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid)) AS part)
        SELECT concat_ws(' ',
            extract(epoch FROM pg_postmaster_start_time()),
            ARRAY(SELECT concat(oid, '/', relfilenode) FROM tree JOIN pg_class USING (oid)
                ORDER BY oid),
            ARRAY(SELECT CAST(pg_trigger.xmin AS text) FROM tree JOIN pg_trigger
                ON tgrelid = tree.oid WHERE starts_with(tgname, :name)
                ORDER BY pg_trigger.oid),
            ARRAY(SELECT concat(attnum, '/', attname, '/', atttypid) FROM used ORDER BY attnum),
            ARRAY(SELECT enumlabel FROM types JOIN pg_enum ON enumtypid = types.oid
                ORDER BY enumtypid, enumsortorder),
            ARRAY(SELECT attname FROM types JOIN pg_type USING (oid)
                JOIN pg_attribute ON attrelid = typrelid ORDER BY attrelid, attnum))"""
    values = {"is_whole": tap.compared is None, "columns": list(tap.columns)}
    [(found,)] = _rows(connection, text, table=table, name=name, **values)
    return str(found)


def trigger_versions(connection: sa.Connection, tables: Sequence[str], prefix: str) -> object:
    """The ``oid`` and ``xmin`` of those triggers of the tables whose names have this prefix."""
    values = {f"table_{number}": table for number, table in enumerate(tables)}
    oids = ", ".join(f"to_regclass(:{name})" for name in values)
    text = f"""
        SELECT string_agg(concat(oid, '/', xmin), ' ' ORDER BY oid) FROM pg_trigger
        WHERE tgrelid IN ({oids}) AND starts_with(tgname, :prefix)"""
    return connection.scalar(parsed(text), {"prefix": prefix, **values})


def _rows(connection: sa.Connection, text: str, **values: object) -> Sequence[sa.Row[Any]]:
    return connection.execute(sa.text(text), values).all()
