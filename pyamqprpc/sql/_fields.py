"""The fields of a source's ``model``, under the names that they have in the data. No I/O."""

import contextlib
import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from pyamqprpc._errors import ConfigError
from pyamqprpc._rpc.typed.schema import Node, Schema
from pyamqprpc._rpc.typed.structs import stand_in_of

#: The kinds of pydantic's nodes that hand the JSON object on as it is to the node below them.
_PASSING_ON = ("dataclass", "function-after", "model")
#: The kinds of pydantic's nodes that hold a record's fields.
_HOLDING_FIELDS = ("dataclass-args", "model-fields", "typed-dict")
#: The kinds of pydantic's nodes that take only what a node below them takes.
_AROUND_A_VALUE = ("default", "definition-ref", "function-after", "nullable", "union")
#: The kinds of pydantic's nodes that take no list.
_SCALARS = (
    *("bool", "bytes", "decimal", "enum", "float", "int", "literal", "str", "uuid"),
    *("date", "datetime", "time", "timedelta"),
)


def refuse_django_model(model: object) -> None:
    if any(base.__module__ == "django.db.models.base" for base in getattr(model, "__mro__", ())):
        raise ConfigError(
            "model is the class of the data, such as a dataclass or a pydantic model. A Django "
            "model's instances cannot travel"
        )


def annotations_of(model: Any) -> dict[str, object]:
    if typing.get_origin(model) is typing.Annotated:
        model = typing.get_args(model)[0]
    cls: Any = typing.get_origin(model) or model
    if hasattr(cls, "__pydantic_fields__"):  # pydantic's dataclasses have it too.
        fields = cls.__pydantic_fields__.items()
        return {field.alias or name: field.annotation for name, field in fields}
    if dataclasses.is_dataclass(cls):
        return {field.name: field.type for field in dataclasses.fields(cls)}
    if isinstance(cls, type) and issubclass(cls, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(model)}
    return dict(getattr(cls, "__annotations__", {}))


class ModelField(NamedTuple):
    """How a model reads one of its fields from a record."""

    #: The name of its attribute.
    name: str
    #: The keys of the record that can feed it, with the usual one first.
    keys: list[str]
    is_required: bool
    #: Whether it surely takes no list under those keys.
    is_scalar: bool


class ModelFields:
    """What a model does with a record's keys. Nothing changes it, so any thread may use it.

    No fields are known if the user's code sees the record first, since it may change the keys.
    """

    def __init__(self, model: Any) -> None:
        self._fields: list[ModelField] = []
        #: Whether a key that feeds no field may still be of use.
        self._takes_any_key = True
        with contextlib.suppress(Exception):  # `install` and `publish` say what is wrong with it.
            self._read(Schema(model))
        #: The usual key of each field that the name of its own attribute does not feed.
        self.renamed = {
            field.name: field.keys[0] for field in self._fields if not self._fed_by(field.name)
        }

    def refuse_misfit(self, columns: Mapping[str, bool]) -> None:
        """``columns`` has each column's name in the data, and whether a to-many join lists it."""
        for name in sorted(columns.keys() & self.renamed.keys()):
            key = self.renamed[name]
            raise ConfigError(
                f"the model reads its field {name!r} under the name {key!r}, so the column would "
                f"not reach it. Give it in columns with .label({key!r})"
            )
        for field in self._fields:
            if field.is_required and columns.keys().isdisjoint(field.keys):
                raise ConfigError(
                    f"the model requires {field.keys[0]!r}, which columns lacks. Add a column, or "
                    f"rename one with .label({field.keys[0]!r})"
                )
        for name, is_list in columns.items():
            fed = self._fed_by(name)
            if not fed and not self._takes_any_key:
                raise ConfigError(
                    f"the column {name!r} feeds no field of the model. Rename it with .label(), "
                    "or take it out of columns"
                )
            if is_list and any(field.is_scalar for field in fed):
                raise ConfigError(
                    f"the column {name!r} comes through a to-many join, so the model's field must "
                    "be a list. A join is to-one only if its equal columns alone are unique"
                )

    def _fed_by(self, key: str) -> list[ModelField]:
        return [field for field in self._fields if key in field.keys]

    def _read(self, schema: Schema) -> None:
        node = schema.root
        config: Node = {}
        attributes: dict[str, str] = {}
        while node["type"] not in _HOLDING_FIELDS:
            config = node.get("config", config)
            if stand_in := stand_in_of(node):
                attributes = stand_in.attributes
            if node["type"] == "definition-ref":
                node = schema.definitions[node["schema_ref"]]
            elif node["type"] == "json-or-python":
                node = node["json_schema"]
            elif node["type"] in _PASSING_ON and not node.get("custom_init"):
                node = node["schema"]
            else:
                return
        config = node.get("config", config)
        fields = node["fields"]
        if node["type"] == "dataclass-args":
            fields = {field["name"]: field for field in fields if field.get("init", True)}
        for name, field in fields.items():
            paths = _paths_of(name, field, config)
            has_default = field["schema"]["type"] == "default"
            is_whole = all(len(path) == 1 for path in paths)
            self._fields.append(
                ModelField(
                    name=attributes.get(name, name),
                    keys=[path[0] for path in paths],
                    is_required=field.get("required", True) and not has_default,
                    is_scalar=is_whole and _is_scalar(schema, field["schema"]),
                )
            )
        extra = node.get("extra_behavior") or config.get("extra_fields_behavior")
        self._takes_any_key = extra == "allow"


def _paths_of(name: str, field: Node, config: Node) -> list[list[Any]]:
    """The paths into a record at which pydantic looks for a field."""
    alias = field.get("validation_alias")
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    if isinstance(alias, str):
        alias = [alias]
    paths = alias if isinstance(alias[0], list) else [alias]
    if config.get("validate_by_name") or config.get("populate_by_name"):
        return [*paths, [name]]
    return list(paths)


def _is_scalar(schema: Schema, node: Node) -> bool:
    if node["type"] in _AROUND_A_VALUE:
        return all(_is_scalar(schema, child) for child in schema.children(node))
    return node["type"] in _SCALARS
