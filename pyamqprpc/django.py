"""What a Django project needs in order to serve calls and publish its tables.

This module needs the extra ``django``.
"""

import datetime
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from django import conf, db
from django.db.models import Model
from django.db.models.fields.related_descriptors import ManyToManyDescriptor
from sqlalchemy.dialects import postgresql
from sqlalchemy.types import NullType, TypeEngine

from ._base import logs, threads
from ._errors import ConfigError, Retry
from ._rpc import failures
from ._rpc.request import Request

__all__ = ["db_connections", "engine", "table"]

_NAIVE = ("mariadb", "mysql", "sqlite")  # These have no type for a duration, or a time with a zone.
_RANGES: dict[str, Callable[[], TypeEngine[Any]]] = {
    "BigIntegerRangeField": postgresql.INT8RANGE,
    "DateRangeField": postgresql.DATERANGE,
    "DateTimeRangeField": postgresql.TSTZRANGE,
    "DecimalRangeField": postgresql.NUMRANGE,
    "IntegerRangeField": postgresql.INT4RANGE,
}


@contextmanager
def db_connections(request: Request | None = None) -> Iterator[None]:
    """Server middleware that renews Django's database connections, as around a web request.

    It also closes a worker's connections when its server closes. Write ``@db_connections()`` above
    an ``on_change`` that uses the ORM.

    A cast that raises Django's ``OperationalError`` or ``InterfaceError``, as in an outage or a
    deadlock, runs again from its start, as with :class:`~pyamqprpc.Retry`. It waits 2 s at first
    and then twice as long each time, so it is parked after 17 minutes at the soonest. A call is
    never run again.
    """
    threads.at_end(db.connections.close_all)
    db.close_old_connections()
    try:
        yield
    except (db.OperationalError, db.InterfaceError) as error:
        if request is None or not request.is_cast:
            raise
        logs.SERVER.warning(
            "%s.%s: attempt %d of a cast failed in the database with %s",
            request.topic,
            request.method,
            request.attempt,
            failures.summary(error),
        )
        raise Retry(after=2**request.attempt) from error
    finally:
        db.close_old_connections()


def engine(alias: str = "default") -> sa.Engine:
    """An engine for :mod:`pyamqprpc.sql` that connects as this entry of ``DATABASES`` does.

    It keeps no connection open. In a test, call it once the test database has been made.
    """
    connection: Any = db.connections[alias]
    if connection.vendor == "postgresql":
        return _postgresql_engine(connection)
    if connection.vendor not in ("mysql", "sqlite"):
        known = "PostgreSQL, MariaDB, MySQL or SQLite"
        raise ConfigError(f"the database {alias!r} is {connection.vendor}, not {known}")
    if conf.settings.USE_TZ and connection.timezone_name != "UTC":  # `_datetime` assumes UTC.
        raise ConfigError(f"the database {alias!r} must keep its times in UTC: drop its TIME_ZONE")
    if connection.vendor == "mysql":
        return _mysql_engine(connection)
    if connection.is_in_memory_db():
        raise ConfigError(
            f"the database {alias!r} is in memory, and must be a file; for tests, set its "
            '"TEST": {"NAME": "test.sqlite3"}'
        )
    url = sa.URL.create("sqlite", database=str(connection.settings_dict["NAME"]))
    timeout = connection.settings_dict["OPTIONS"].get("timeout", 5)
    return sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timeout": timeout})


def _server_engine(connection: Any, dialect: str) -> sa.Engine:
    driver = connection.Database.__name__.lower()
    made = sa.create_engine(f"{dialect}+{driver}://", poolclass=sa.NullPool)

    @sa.event.listens_for(made, "do_connect")
    def log_in_as_django(
        dialect: object, record: object, args: object, parameters: dict[str, Any]
    ) -> None:
        """Django's backend is asked each time, since its passwords may be short-lived."""
        current = connection.get_connection_params()
        for name in ("context", "conv", "cursor_factory"):  # They adapt values for Django's ORM.
            current.pop(name, None)
        parameters.update(current)

    return made


def _mysql_engine(connection: Any) -> sa.Engine:
    """In SQLAlchemy 2.0, only the dialect ``mariadb`` uses MariaDB's own type for UUIDs."""
    has_uuids = connection.features.has_native_uuid_field
    return _server_engine(connection, "mariadb" if has_uuids else "mysql")


def _postgresql_engine(connection: Any) -> sa.Engine:
    made = _server_engine(connection, "postgresql")
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):

        @sa.event.listens_for(made, "connect")
        def assume_role(opened: Any, record: object) -> None:
            with opened.cursor() as cursor:
                cursor.execute("SELECT set_config('role', %s, false)", [role])
            opened.commit()

    return made


def table(model: type[Model]) -> sa.Table:
    """A model's table, for :class:`pyamqprpc.sql.Source`. It does not touch the database.

    Columns have their database names, so the foreign key ``site`` is ``table(Device).c.site_id``.
    Fields that a concrete parent model holds are in the parent's table.
    """
    if isinstance(model, ManyToManyDescriptor):
        raise ConfigError(
            "a many-to-many field is no model: write table(Device.tags.through) for its link table"
        )
    if not (isinstance(model, type) and issubclass(model, Model)) or model._meta.abstract:
        raise ConfigError(f"give the class of a Django model that has a table, not {model!r:.80}")
    return _table((model._meta.concrete_model or model)._meta)


@functools.cache
def _table(options: Any) -> sa.Table:
    """A model and its proxies get the same object, so that one source can name both."""
    columns = [
        sa.Column(
            field.column, _type(field), primary_key=field in options.pk_fields, unique=field.unique
        )
        for field in options.local_concrete_fields
    ]
    # A constraint with a condition or on expressions does not make its fields unique.
    unique_fields = [constraint.fields for constraint in options.total_unique_constraints]
    keys = [
        sa.UniqueConstraint(*(options.get_field(name).column for name in names))
        for names in [*options.unique_together, *unique_fields]
    ]
    schema, name = _schema_and_name(options.db_table)
    return sa.Table(name, sa.MetaData(), *columns, *keys, schema=schema)


def _schema_and_name(db_table: str) -> tuple[str | None, str]:
    """Django puts quotes around a name that has none, so ``a"."b`` also names a schema."""
    if db_table.startswith('"') and db_table.endswith('"'):
        db_table = db_table[1:-1]
    schema, _, name = db_table.rpartition('"."')
    return schema or None, name


class _Converted(sa.TypeDecorator[Any]):
    """A type whose values Django stores in another form."""

    impl = NullType
    cache_ok = True

    def __init__(self, convert: Callable[[Any], object]) -> None:
        super().__init__()
        self.convert = convert

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> object:
        return None if value is None else self.convert(value)


class _Unconverted(NullType):
    """The type of any other field. It gives the driver's own value."""

    def __init__(self, field_class: str) -> None:
        #: The name of the field's class, by which a refusal calls this type.
        self.field_class = field_class

    def __repr__(self) -> str:
        return self.field_class


def _datetime(stored: str | datetime.datetime) -> datetime.datetime:
    zone = datetime.timezone.utc if conf.settings.USE_TZ else None
    return datetime.datetime.fromisoformat(str(stored)).replace(tzinfo=zone)


def _duration(microseconds: int) -> datetime.timedelta:
    return datetime.timedelta(microseconds=microseconds)


def _type(field: Any) -> TypeEngine[Any]:
    field = getattr(field, "output_field", field)  # A `GeneratedField` has one.
    match field.get_internal_type():
        case "ForeignKey" | "OneToOneField":
            return _type(field.target_field)
        case "ArrayField":
            return sa.ARRAY(_type(field.base_field))
        case name if name.endswith(("BigIntegerField", "BigAutoField")):
            return sa.BigInteger()
        case name if name.endswith(("SmallIntegerField", "SmallAutoField")):
            return sa.SmallInteger()
        case name if name.endswith(("IntegerField", "AutoField")):
            return sa.Integer()
        case name if name in _RANGES:
            return _RANGES[name]()
        case "CharField" | "TextField" | "SlugField" | "FileField" | "FilePathField":
            return sa.Text()
        case "UUIDField":
            return sa.Uuid()
        case "BooleanField":
            return sa.Boolean()
        case "DecimalField":
            return sa.Numeric(field.max_digits, field.decimal_places)
        case "JSONField":
            return sa.JSON()
        case "DateField":
            return sa.Date()
        case "TimeField":
            return sa.Time()
        case "DateTimeField":
            return sa.DateTime(timezone=True).with_variant(_Converted(_datetime), *_NAIVE)
        case "DurationField":
            return sa.Interval().with_variant(_Converted(_duration), *_NAIVE)
        case _:
            return _Unconverted(type(field).__name__)
