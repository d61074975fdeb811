"""The fields of a source's ``model``, under the names that they have in the data. No I/O."""

import dataclasses
import typing
from collections.abc import Collection
from typing import Any

import msgspec

from pyamqprpc._errors import ConfigError
from pyamqprpc._rpc.typed.schema import Node, Schema

#: The kinds of pydantic's nodes that hand the JSON object on as it is to the node below them.
_PASSING_ON = ("dataclass", "function-after", "model")
#: The kinds of pydantic's nodes that hold a record's fields.
_HOLDING_FIELDS = ("dataclass-args", "model-fields", "typed-dict")


def refuse_django_model(model: object) -> None:
    if any(base.__module__ == "django.db.models.base" for base in getattr(model, "__mro__", ())):
        raise ConfigError(
            "model is the class of the data, such as a dataclass or a pydantic model. A Django "
            "model's instances cannot travel"
        )


def annotations_of(model: Any) -> dict[str, object]:
    if hasattr(model, "model_fields"):
        fields = model.model_fields.items()
        return {field.alias or name: field.annotation for name, field in fields}
    if dataclasses.is_dataclass(model):
        return {field.name: field.type for field in dataclasses.fields(model)}
    if typing.get_origin(model):
        return {}
    if isinstance(model, type) and issubclass(model, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(model)}
    return dict(getattr(model, "__annotations__", {}))


def missing_from(names: Collection[str], model: Any) -> list[str]:
    """The fields that the model surely requires, and that a record with these names lacks."""
    try:
        schema = Schema(model)
    except Exception:  # `install` and `publish` refuse such a model, and say why.
        return []
    missing = []
    for name, field in _fields_as_read(schema).items():
        has_default = field["schema"]["type"] == "default"
        is_required = field.get("required", True) and field.get("init", True) and not has_default
        alias = field.get("validation_alias", name)  # Choices and paths come as a list.
        if is_required and isinstance(alias, str) and name not in names and alias not in names:
            missing.append(alias)
    return missing


def _fields_as_read(schema: Schema) -> dict[str, Node]:
    """None are known if the user's code sees the record first, since it may add to it."""
    node = schema.root
    while node["type"] not in _HOLDING_FIELDS:
        if node["type"] == "definition-ref":
            node = schema.definitions[node["schema_ref"]]
        elif node["type"] == "json-or-python":
            node = node["json_schema"]
        elif node["type"] in _PASSING_ON and not node.get("custom_init"):
            node = node["schema"]
        else:
            return {}
    if node["type"] == "dataclass-args":
        return {field["name"]: field for field in node["fields"]}
    return dict(node["fields"])
