"""The quick check that a value will survive JSON, worked out once for each annotation.

Most kinds of node are known to survive whenever the value has exactly the annotated class, so only
the class is checked. Any other node, such as a union or a field with a validator, is checked by
reading just that part back. A check that fails proves nothing: the ``Converter`` then reads the
whole value back, and either sends it or says what is wrong.

For speed, a check takes a column: one field of all the records of a list. That spares calls.
"""

import dataclasses
import datetime
import decimal
import functools
import math
import typing
import uuid
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

from pydantic.fields import FieldInfo
from pydantic_core import SchemaSerializer, SchemaValidator

from pyamqprpc._base import exact_json

from . import sameness, structs
from .schema import CONFIG, Config, Node, RecordField, Schema, record_class, record_fields
from .unset import UnsetFields, has_optional_fields

#: A check takes a column, and how many more levels may nest. It may raise for a wrong value.
Check = Callable[[list[Any], int], bool]

_SCALARS: dict[str, type] = {
    "none": type(None),
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "bytes": bytes,
    "decimal": decimal.Decimal,
    "uuid": uuid.UUID,
    "date": datetime.date,
    "datetime": datetime.datetime,
}
#: The scalars that need meet no condition beyond having their class.
_PLAIN_SCALARS = ("bool", "int", "str", "uuid", "date")
_COLLECTIONS: dict[str, type] = {"list": list, "set": set, "frozenset": frozenset}
_MINUTE = datetime.timedelta(minutes=1)
_fields_set = attrgetter("__pydantic_fields_set__")

# The kinds of node that we know, each with the options that change no value. A node with any other
# option, such as a constraint or one that a later pydantic adds, is read back.
_ANY_NODE = "type ref metadata strict"
_ANY_FIELD = "schema frozen validation_alias serialization_alias"
_HARMLESS_OPTIONS = {
    kind: {*_ANY_NODE.split(), *options.split()}
    for kind, options in {
        **dict.fromkeys(_SCALARS, "allow_inf_nan microseconds_precision"),
        **dict.fromkeys(_COLLECTIONS, "items_schema"),
        "any": "",
        "enum": "cls members sub_type missing",
        "literal": "expected",
        "nullable": "schema",
        "default": "schema default default_factory default_factory_takes_data validate_default",
        "definition-ref": "schema_ref",
        "tuple": "items_schema variadic_item_index",
        "dict": "keys_schema values_schema",
        "typed-dict": "cls fields computed_fields config total extra_behavior",
        "typed-dict-field": f"{_ANY_FIELD} required",
        "dataclass": "cls generic_origin schema fields config frozen slots",
        "dataclass-args": "dataclass_name fields computed_fields",
        "dataclass-field": f"{_ANY_FIELD} name kw_only init",
        "model": "cls generic_origin schema config frozen",
        "model-fields": "model_name fields computed_fields",
        "model-field": _ANY_FIELD,
    }.items()
}
_HARMLESS_CONFIG = {
    *CONFIG,
    "title",
    "extra_fields_behavior",
    "from_attributes",
    "hide_input_in_errors",
    "loc_by_alias",
    "populate_by_name",
    "serialize_by_alias",
    "validate_by_alias",
    "validate_by_name",
    "validate_default",
}


class Prover:
    """Makes the checks for one schema. Any thread may run the checks."""

    def __init__(self, schema: Schema, unset: UnsetFields) -> None:
        self._schema = schema
        self._unset = unset
        #: The check of each record by the id of its node, so that a recursive one can use its own.
        self._records: dict[int, Check] = {}

    def prove(self, node: Node, config: Config) -> Check | None:
        """The check of a node, or ``None`` if only reading its values back can tell."""
        if not _is_known(node):
            return None
        kind = node["type"]
        if kind in ("definition-ref", "default"):
            (inner,) = self._schema.children(node)
            return self.prove(inner, config)
        if kind in _SCALARS:
            return _scalar(kind, config)
        if kind in _COLLECTIONS:
            return self._collection(node, config)
        if kind in ("enum", "literal"):
            return _choice(node)
        if kind == "any":
            return exact_json.is_plain
        if kind == "nullable":
            return self._nullable(node, config)
        if kind == "tuple":
            return self._tuple(node, config)
        if kind == "dict":
            return self._dict(node, config)
        return self._record(node, node.get("config", config))

    def check_by_reading_back(self, node: Node, config: Config) -> Check:
        """The check that writes a column as JSON, reads it back and compares."""

        @functools.cache  # A large annotation has many of these, and may never need most of them.
        def build() -> tuple[SchemaValidator, SchemaSerializer]:
            return self._schema.build({"type": "list", "items_schema": node}, config)

        def check(values: list[Any], depth: int) -> bool:
            if not values:
                return True
            validator, serializer = build()
            try:
                text = serializer.to_json(values, by_alias=True, round_trip=True, warnings=False)
                arrived = validator.validate_json(text, strict=True)
            except (ValueError, TypeError):
                return False
            if may_hold_non_finite(text):
                return False
            self._unset.restore(arrived, self._unset.find(values))
            return sameness.difference(values, arrived, sameness.no_tolerance) is None

        return check

    def _check_of(self, node: Node, config: Config) -> Check:
        return self.prove(node, config) or self.check_by_reading_back(node, config)

    def _nullable(self, node: Node, config: Config) -> Check | None:
        # An inner value that is not proven might be written as null, so it is read back from here.
        check_inner = self.prove(node["schema"], config)
        if check_inner is None:
            return None

        def check(values: list[Any], depth: int) -> bool:
            present = [value for value in values if value is not None]
            return not present or check_inner(present, depth)

        return check

    def _collection(self, node: Node, config: Config) -> Check | None:
        cls = _COLLECTIONS[node["type"]]
        item = node.get("items_schema", {"type": "any"})
        # An item that comes back in another form, such as a time, may then equal another item.
        if cls is not list and not self._is_key(item, ("str", "int", "uuid", "enum", "literal")):
            return None
        return _each_item(cls, self._check_of(item, config))

    def _tuple(self, node: Node, config: Config) -> Check | None:
        checks = [self._check_of(item, config) for item in node["items_schema"]]
        if "variadic_item_index" in node:
            return _each_item(tuple, checks[0]) if len(checks) == 1 else None

        def check(values: list[Any], depth: int) -> bool:
            if not _all_are(tuple, values) or set(map(len, values)) - {len(checks)}:
                return False
            return all(
                check_item([value[index] for value in values], depth - 1)
                for index, check_item in enumerate(checks)
            )

        return check

    def _dict(self, node: Node, config: Config) -> Check | None:
        key = node.get("keys_schema", {"type": "any"})
        if key["type"] == "any":
            key = {"type": "str"}  # Any other key would arrive as text.
        if not self._is_key(key, ("str", "int", "uuid")):
            return None
        check_keys = self._check_of(key, config)
        check_values = self._check_of(node.get("values_schema", {"type": "any"}), config)

        def check(values: list[Any], depth: int) -> bool:
            return (
                _all_are(dict, values)
                and check_keys(_flatten(values), depth - 1)
                and check_values(_flatten(map(dict.values, values)), depth - 1)
            )

        return check

    def _is_key(self, node: Node, kinds: tuple[str, ...]) -> bool:
        if node["type"] == "definition-ref" and _is_known(node):
            (node,) = self._schema.children(node)
        return node["type"] in kinds and _is_known(node)

    def _record(self, node: Node, config: Config) -> Check | None:
        if id(node) in self._records:
            return self._records[id(node)]
        fields = record_fields(node)
        if not self._has_separate_fields(node, fields, config):
            return None
        cls = record_class(node)
        # A model without defaults travels with no unset fields, so it must not have any.
        must_be_all_set = node["type"] == "model" and not has_optional_fields(node)
        # The fields of a TypedDict say for themselves whether they are required.
        required = {name for name, field in fields if field.get("required")}
        # For speed, the fields that need only have their class are checked together.
        plain_classes = self._plain_classes(fields) if cls else {}
        check_plain_fields = _fields_have_classes(plain_classes)
        readers = {name: attrgetter(name) for name, _ in fields}
        checks: dict[str, Check] = {}

        def check_objects(values: list[Any], depth: int) -> bool:
            if not values:
                return True  # A recursive record ends here.
            if depth <= 0 or not _all_are(cls, values) or not check_plain_fields(values):
                return False
            if must_be_all_set and set(map(len, map(_fields_set, values))) != {len(fields)}:
                return False
            for name, check_field in checks.items():
                if not check_field(list(map(readers[name], values)), depth - 1):
                    return False
            return True

        def check_typed_dicts(values: list[Any], depth: int) -> bool:
            if not values:
                return True
            if depth <= 0 or not _all_are(dict, values) or set(_flatten(values)) - checks.keys():
                return False
            for name, check_field in checks.items():
                column = [value[name] for value in values if name in value]
                if name in required and len(column) < len(values):
                    return False
                if not check_field(column, depth - 1):
                    return False
            return True

        check = check_objects if cls else check_typed_dicts
        self._records[id(node)] = check
        for name, field in fields:
            if name not in plain_classes:
                checks[name] = self._check_of(field["schema"], config)
        return check

    def _plain_classes(self, fields: list[RecordField]) -> dict[str, type]:
        """The class of each field whose value survives whenever it has exactly that class."""
        classes = {}
        for name, field in fields:
            node = field["schema"]
            if node["type"] == "default" and _is_known(node):
                node = node["schema"]
            if node["type"] in _PLAIN_SCALARS and _is_known(node):
                classes[name] = _SCALARS[node["type"]]
        # `attrgetter` gives a tuple only for two names or more.
        return classes if len(classes) > 1 else {}

    def _has_separate_fields(self, node: Node, fields: list[RecordField], config: Config) -> bool:
        """Whether each field of a record travels by itself, so that it can be checked by itself."""
        if config.keys() - _HARMLESS_CONFIG or config.get("validate_by_alias") is False:
            return False
        if "allow" in (config.get("extra_fields_behavior"), node.get("extra_behavior")):
            return False
        if node["type"] in ("dataclass", "model") and not _is_known(node["schema"]):
            return False
        keys = set()
        for name, field in fields:
            key = field.get("serialization_alias", name)
            if not _is_known(field) or key in keys or key != field.get("validation_alias", name):
                return False
            below = self._schema.walk(field, into_records=False)
            if field.get("init") is False or any(map(_sees_record, below)):
                return False
            keys.add(key)
        return True


def suits_msgspec(schema: Schema) -> bool:
    """Whether msgspec, which is quicker than pydantic, reads and writes the same JSON for it."""
    nodes = list(schema.walk(schema.root))
    # msgspec does not need the validator that builds a Struct from its stand-in.
    builders = {id(node["json_schema"]) for node in nodes if structs.stand_in_of(node)}
    return all(id(node) in builders or _suits_msgspec(node) for node in nodes)


def _suits_msgspec(node: Node) -> bool:
    kind = node["type"]
    if not _is_known(node) or kind in ("model", "bytes", "decimal"):
        return False
    if "validation_alias" in node or "serialization_alias" in node or node.get("init") is False:
        return False
    if node.get("extra_behavior") == "allow" or node.get("validate_default"):
        return False
    if any(
        CONFIG.get(key) != value for key, value in node.get("config", {}).items() if key != "title"
    ):
        return False
    if kind == "dict":
        return node.get("keys_schema", {"type": "any"})["type"] in ("str", "any")
    if kind in ("enum", "literal"):
        return _choice(node) is not None
    if kind in ("dataclass", "typed-dict") and _has_generic_base(node.get("cls")):
        return False  # msgspec applies the type arguments of a base, and pydantic does not.
    if kind == "dataclass":
        return not any(
            field.name.startswith("_") or isinstance(field.default, FieldInfo)
            for field in dataclasses.fields(node["cls"])
        )
    stand_in = structs.stand_in_of(node)
    if stand_in:
        config = stand_in.cls.__struct_config__
        return not (config.array_like or config.omit_defaults)
    return True


def _has_generic_base(cls: Any) -> bool:
    bases = getattr(cls, "__orig_bases__", ())
    return any(typing.get_origin(base) not in (None, typing.Generic) for base in bases)


def may_hold_non_finite(text: bytes) -> bool:
    """pydantic can write and read these two words, but they are not JSON."""
    return b"NaN" in text or b"Infinity" in text


def _is_known(node: Node) -> bool:
    """Whether the node is of a kind that we know, and has no option that could change a value."""
    stand_in = structs.stand_in_of(node)
    if stand_in:
        return not hasattr(stand_in.cls, "__post_init__")
    harmless = _HARMLESS_OPTIONS.get(node["type"])
    if harmless is None:
        return False
    return all(key in harmless or value is None or value is False for key, value in node.items())


def _sees_record(node: Node) -> bool:
    """Whether the node has a function that is given the other fields of its record."""
    validator = node.get("function", {})
    if isinstance(validator, dict) and validator.get("type") == "with-info":
        return True
    return bool(node.get("serialization", {}).get("is_field_serializer"))


def _scalar(kind: str, config: Config) -> Check | None:
    cls = _SCALARS[kind]
    if cls is bytes and {config.get("ser_json_bytes"), config.get("val_json_bytes")} != {"base64"}:
        return None  # A model sends bytes as UTF-8 by default, which not all bytes are.
    survives = _CONDITIONS.get(cls)
    if survives:
        return lambda values, depth: _all_are(cls, values) and all(map(survives, values))
    return lambda values, depth: _all_are(cls, values)


def _time_survives(time: datetime.datetime) -> bool:
    """JSON has no place for the seconds of an offset, or for the ``fold`` of a naive time."""
    offset = time.utcoffset()
    if offset is None:
        return time.tzinfo is None and not time.fold
    return not offset % _MINUTE


#: What a scalar must meet, beyond having its class.
_CONDITIONS: dict[type, Callable[[Any], bool]] = {
    float: math.isfinite,
    decimal.Decimal: decimal.Decimal.is_finite,
    datetime.datetime: _time_survives,
}


def _choice(node: Node) -> Check | None:
    """The check of an enum or a Literal, if it has only texts or only ints."""
    members = node.get("members", [])
    constants = node.get("expected") or [member.value for member in members]
    classes = set(map(type, constants))
    if classes != {str} and classes != {int}:
        return None
    if members:
        ids = set(map(id, members))
        return lambda values, depth: ids.issuperset(map(id, values))
    allowed = set(constants)
    return lambda values, depth: classes.issuperset(map(type, values)) and allowed >= set(values)


def _fields_have_classes(classes: dict[str, type]) -> Callable[[list[Any]], bool]:
    """The check that these fields, which are none or several, have these classes in all records."""
    if not classes:
        return lambda records: True
    read_fields = attrgetter(*classes)
    expected = list(classes.values())

    def check(records: list[Any]) -> bool:
        values = chain.from_iterable(map(read_fields, records))
        return list(map(type, values)) == expected * len(records)

    return check


def _each_item(cls: type, check_items: Check) -> Check:
    return lambda values, depth: _all_are(cls, values) and check_items(_flatten(values), depth - 1)


def _all_are(cls: type, values: list[Any]) -> bool:
    # For speed this is a plain loop, which starts sooner than `all` or `map` on a short column.
    for value in values:  # noqa: SIM110
        if type(value) is not cls:
            return False
    return True


def _flatten(containers: Iterable[Iterable[Any]]) -> list[Any]:
    items: list[Any] = []
    for container in containers:
        items += container
    return items
