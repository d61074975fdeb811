"""The statements that make and remove our tables and triggers on PostgreSQL.

None of them holds a ``%`` or a ``:``, which migration tools would take for parameters.
"""

import re
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from pyamqprpc.sql._backend import OUR_TABLES, VERSION, VERSION_CHECK, Backend, Step, query
from pyamqprpc.sql._revisions import ALL
from pyamqprpc.sql._taps import MAX_NOTE_CHARS, Tap, object_name

from . import locks

_OUR_TABLES = [f"pyamqprpc.{name}" for name in OUR_TABLES]
_IS_OURS = "pronamespace = to_regnamespace('pyamqprpc')"  # A condition on pg_proc.


def literal(text: str) -> str:
    """It holds no ``$`` either, so it may stand inside a ``DO $$`` block."""
    quoted = "'{}'".format(text.replace("'", "''"))
    escaped = re.sub(r"[\\%:$]", lambda odd: f"\\u{ord(odd[0]):04x}", quoted)
    return quoted if escaped == quoted else f"E{escaped}"


def create_tables() -> Step:
    """New tables are made as version 1 had them, and then migrated like any others.

    They are altered and not replaced, so that what has been granted on them stays. Only notes with
    an ``xid`` are in its index, so that building it holds writers up for no more than one scan.
    """
    key = 'type text COLLATE "C" NOT NULL, id text COLLATE "C" NOT NULL'
    # Each is one block, because IF NOT EXISTS and ALTER would lock the notes against every writer.
    # Without a replica identity, a publication of all tables would forbid deleting notes.
    create = f"""DO $$ BEGIN
IF to_regnamespace('pyamqprpc') IS NULL THEN
    CREATE SCHEMA pyamqprpc;
END IF;
IF to_regclass('pyamqprpc.version') IS NULL THEN
    CREATE TABLE pyamqprpc.version (
        version integer PRIMARY KEY
        CONSTRAINT "these tables need a newer pyamqprpc" CHECK (version = 1));
    INSERT INTO pyamqprpc.version VALUES (1);
    CREATE TABLE pyamqprpc.sources (
        type text COLLATE "C" PRIMARY KEY, folds bigint NOT NULL, floor bigint NOT NULL);
    CREATE TABLE pyamqprpc.revisions ({key}, base bigint NOT NULL, PRIMARY KEY (type, id));
    CREATE TABLE pyamqprpc.notes ({key}, noted_at timestamptz NOT NULL DEFAULT clock_timestamp());
    CREATE INDEX notes_by_id ON pyamqprpc.notes (type, id);
    ALTER TABLE pyamqprpc.notes REPLICA IDENTITY FULL;
END IF;
END $$"""
    migrate = f"""DO $$ BEGIN
IF EXISTS (SELECT FROM pyamqprpc.version WHERE version = 1) THEN
    {_locking([], _regclasses(_OUR_TABLES))};
    ALTER TABLE pyamqprpc.notes ADD xid bigint;
    ALTER TABLE pyamqprpc.notes ALTER xid SET DEFAULT txid_current();
    CREATE INDEX notes_by_xid ON pyamqprpc.notes (type, xid, id) WHERE xid IS NOT NULL;
    ALTER TABLE pyamqprpc.sources
        ADD shift bigint NOT NULL DEFAULT 0,
        ADD taps text NOT NULL DEFAULT '',
        ADD definition text NOT NULL DEFAULT '',
        ADD storage text NOT NULL DEFAULT '',
        ADD challenge text NOT NULL DEFAULT '';
    ALTER TABLE pyamqprpc.version DROP CONSTRAINT "these tables need a newer pyamqprpc";
    UPDATE pyamqprpc.version SET version = {VERSION};
    ALTER TABLE pyamqprpc.version ADD {VERSION_CHECK};
END IF;
END $$"""
    refuse_newer = f"INSERT INTO pyamqprpc.version VALUES ({VERSION}) ON CONFLICT DO NOTHING"
    return [create, migrate, refuse_newer]


def migrate_notes(type: str) -> Step:
    return [
        "UPDATE pyamqprpc.notes SET xid = txid_current() "
        f"WHERE type = {literal(type)} AND xid IS NULL"
    ]


def drop_tables() -> Step:
    """A schema that an administrator has made stays, since we could not make it again."""
    return [
        f"""DO $$ BEGIN
{_locking([], _regclasses(_OUR_TABLES))};
DROP TABLE {", ".join(_OUR_TABLES)};
IF has_database_privilege(current_database(), 'CREATE') THEN
    BEGIN
        DROP SCHEMA pyamqprpc;
    EXCEPTION WHEN insufficient_privilege OR dependent_objects_still_exist THEN
    END;
END IF;
END $$"""
    ]


def create_tap(backend: Backend, type: str, tap: Tap) -> Step:
    """The triggers have no ``WHEN`` or ``UPDATE OF``, which would forbid altering their columns."""
    name = tap.name(type)
    function = f"pyamqprpc.{name}()"
    table = backend.table_of(tap)
    body = function_body(backend, type, tap)
    tag = "$body$"
    while tag in body:
        tag = f"{tag[:-1]}_$"
    # Only the table's owner needs the right to execute it, in order to add a partition.
    owner = f"(SELECT relowner FROM pg_class WHERE oid = to_regclass({literal(table)}))"
    grant = f"'GRANT EXECUTE ON FUNCTION {function} TO ' || CAST({owner} AS regrole)"
    locking = _locking([table], _tables_with_triggers(f"proname = '{name}'"))
    return [
        f"DO $$ BEGIN {locking}; END $$",
        f"DROP FUNCTION IF EXISTS {function} CASCADE",
        f"CREATE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql\n"
        f"SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {tag}{body}{tag}",
        f"REVOKE ALL ON FUNCTION {function} FROM PUBLIC",
        f"DO $$ BEGIN EXECUTE {grant}; END $$",
        f"CREATE TRIGGER {name}_row AFTER INSERT OR UPDATE OR DELETE ON {table} "
        f"FOR EACH ROW EXECUTE FUNCTION {function}",
        f"CREATE TRIGGER {name}_truncate AFTER TRUNCATE ON {table} EXECUTE FUNCTION {function}",
        # They then also fire for logical replication, which writes as a replica.
        f"ALTER TABLE {table} "
        f"ENABLE ALWAYS TRIGGER {name}_row, ENABLE ALWAYS TRIGGER {name}_truncate",
    ]


def function_body(backend: Backend, type: str, tap: Tap) -> str:
    """It never fails a write, whatever a migration has done to the table.

    A connection keeps its plans, and they fail once a column has another type. ``EXECUTE`` plans
    anew. If that fails too, a column has gone, and any resource may have changed.
    """

    def key(row: str) -> str:
        return f"left({backend.noted_key(tap, row)}, {MAX_NOTE_CHARS})"

    def compared(row: str) -> str:
        if tap.compared is None:
            return row
        return f"ROW({', '.join(f'{row}.{backend.quote(name)}' for name in tap.compared)})"

    def is_same(old: str, new: str) -> str:
        # It compares stored bytes, so it works for any type, and tells 1.0 from 1.00.
        return f"record_image_eq({compared(old)}, {compared(new)})"

    replanned = f"SELECT $3 AND {is_same('($1)', '($2)')}, {key('($1)')}, {key('($2)')}"
    note = f"INSERT INTO pyamqprpc.notes (type, id) VALUES ({literal(type)}"
    return f"""
DECLARE
    is_quiet boolean;
    old_key text;
    new_key text;
BEGIN
    IF TG_LEVEL = 'STATEMENT' THEN
        {note}, '{ALL}');
        RETURN NULL;
    END IF;
    BEGIN
        IF TG_OP = 'UPDATE' THEN
            IF {is_same("OLD", "NEW")} THEN
                RETURN NULL;
            END IF;
        END IF;
        old_key = {key("OLD")};
        new_key = {key("NEW")};
    EXCEPTION WHEN OTHERS THEN
        BEGIN
            EXECUTE {literal(replanned)}
                INTO is_quiet, old_key, new_key USING OLD, NEW, TG_OP = 'UPDATE';
        EXCEPTION WHEN OTHERS THEN
            {note}, '{ALL}');
        END;
        IF is_quiet THEN
            RETURN NULL;
        END IF;
    END;
    IF new_key <> '' THEN
        {note}, new_key);
    END IF;
    IF old_key <> '' AND old_key IS DISTINCT FROM new_key THEN
        {note}, old_key);
    END IF;
    RETURN NULL;
END
"""


def drop_other_taps(type: str, kept: Sequence[Tap], connection: sa.Connection | None) -> list[Step]:
    """With a connection each table gets its own step, since one function may serve several."""
    names = ", ".join(f"'{tap.name(type)}'" for tap in kept) or "''"
    is_other = f"{_is_function_of(type)} AND proname NOT IN ({names})"
    functions = f"SELECT proname FROM pg_proc WHERE {_IS_OURS} AND {is_other}"
    drop_functions = f"""DO $$ DECLARE other name; BEGIN
FOR other IN {functions} LOOP
    EXECUTE 'DROP FUNCTION pyamqprpc.' || quote_ident(other) || '() CASCADE';
END LOOP;
END $$"""
    if connection is None:
        return [[drop_functions]]
    if not query(connection, functions).all():
        return []
    triggers = f"""
        SELECT CAST(CAST(tgrelid AS regclass) AS text), array_agg(quote_ident(tgname))
        FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid
        WHERE {_IS_OURS} AND {is_other} AND tgparentid = 0 GROUP BY tgrelid"""
    steps = []
    for table, trigger_names in query(connection, triggers).all():
        lock = f"DO $$ BEGIN {_locking([], _regclasses([table]))}; END $$"
        steps.append([lock, *(f"DROP TRIGGER {name} ON {table}" for name in trigger_names)])
    return [*steps, [drop_functions]]


def lock_all(backend: Backend, taps: Mapping[str, Sequence[Tap]], ours: bool) -> str:
    to_tap = [backend.table_of(tap) for each in taps.values() for tap in each]
    exclusive = _tables_with_triggers(" OR ".join(map(_is_function_of, taps)))
    # Our tables are about to be migrated if the notes have no xid.
    is_old = (
        "NOT EXISTS (SELECT FROM pg_attribute "
        "WHERE attrelid = to_regclass('pyamqprpc.notes') AND attname = 'xid')"
    )
    exclusive += f" || CASE WHEN {'true' if ours else is_old} THEN {_regclasses(_OUR_TABLES)} END"
    return f"DO $$ BEGIN {_locking(to_tap, exclusive)}; END $$"


def _is_function_of(type: str) -> str:
    """A condition on ``pg_proc``. Version 1 had one function, with just the type's name."""
    return f"starts_with(proname, '{object_name(type)}')"


def _regclasses(tables: Sequence[str]) -> str:
    items = ", ".join(f"to_regclass({literal(table)})" for table in dict.fromkeys(tables))
    return f"CAST(ARRAY[{items}] AS regclass[])"


def _tables_with_triggers(condition: str) -> str:
    return (
        "ARRAY(SELECT DISTINCT CAST(tgrelid AS regclass) FROM pg_trigger JOIN pg_proc "
        f"ON pg_proc.oid = tgfoid WHERE {_IS_OURS} AND tgparentid = 0 AND ({condition}))"
    )


def _locking(to_tap: Sequence[str], exclusive: str) -> str:
    return locks.locking(_regclasses(to_tap), exclusive)
