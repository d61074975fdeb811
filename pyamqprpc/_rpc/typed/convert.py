"""Between the values of an annotated type and JSON text."""

import base64
import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import pydantic

from pyamqprpc._base import exact_json
from pyamqprpc._errors import ConfigError, EncodeError

from . import proof, sameness
from .quick import Json, quick_codec
from .refusals import SchemaInspector
from .schema import CONFIG, Schema
from .unset import OMIT, Tree, UnsetFields, missing_paths

#: A value that is nested more deeply is read back, which applies pydantic's own limit.
_PROVEN_DEPTH = exact_json.MAX_DEPTH // 2
#: pydantic writes this character in place of a lone surrogate in the key of a dict.
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}".encode()
#: See ``load_text``.
_BYTES_PATHS = ".bytes"
#: pydantic's names for a number, a bool or a text of the wrong type.
_SCALAR_ERRORS = {"int_type", "float_type", "bool_type", "string_type"}
#: pydantic ends the path of an error with this if the fault is in the key of a dict.
_KEY_STEP = "[key]"
#: pydantic reports these for a sound instance of a dataclass that has aliases.
_ALIAS_ERRORS = {"missing", "unexpected_keyword_argument"}
#: The built-in classes that may arrive as another, by the kind of their node.
_BUILT_IN: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "int": int}


class Misfit(ValueError):
    """A value does not fit its annotation. The text begins with the path to the faulty part."""


class Converter:
    """Converts the values of one annotation. It never changes.

    Validators are users' code, so the I/O thread must not use it, and it may raise anything. Each
    method takes the ``name`` by which its errors call the value.
    """

    def __init__(self, annotation: Any, what: str, *, reads_only: bool = False) -> None:
        """Raises a ``ConfigError`` that begins with ``what`` if the values cannot survive JSON.

        :param reads_only: The values are never sent, so only the way in must work.
        """
        try:
            schema = Schema(annotation)
            #: pydantic's reader and writer of the whole annotation.
            self._validator, self._serializer = schema.build(schema.root, CONFIG)
            #: The finder of the unset fields of models, which also restores them on arrival.
            self._unset = UnsetFields(schema)
            prover = proof.Prover(schema, self._unset)
            SchemaInspector(schema, prover, reads_only).inspect(schema.root)
            #: The quick check, or ``None`` if every value has to be read back.
            self._check = None if reads_only else prover.prove(schema.root, CONFIG)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"{what} cannot be converted to and from JSON: {reason}") from error
        #: Whether a value may hold a pydantic model with unset fields.
        self.may_have_unset = self._unset.are_possible
        #: The changes of class that a value may undergo, such as that of an int to a float.
        self._tolerance = sameness.usual_tolerance(set(_union_members(schema)))
        #: Whether it has a pydantic model that, as by default, reads its bytes from UTF-8 text.
        self._reads_bytes_as_text = "utf8" in schema.bytes_encodings
        #: A quicker reader and writer than pydantic's, if one suits the annotation.
        self._quick = quick_codec(annotation, schema)

    def encode(self, value: Any, name: str) -> tuple[bytes, Tree]:
        """The JSON of a value, and its unset fields. Raises ``Misfit`` if it would not survive."""
        try:
            text = self._write_if_proven(value)
        except Exception:
            text = None  # Reading the value back will say what is wrong with it.
        if text is None:
            return self._encode_and_read_back(value, name)
        return text, self._unset.find(value)

    def decode(self, text: Json, name: str, unset: object = None) -> Any:
        """The value that this JSON and these unset fields stand for. Raises ``Misfit``."""
        if self._quick:
            try:
                return self._quick.read(text)
            except (ValueError, RecursionError, msgspec.DecodeError):
                pass  # pydantic accepts a few more forms, and its errors are the ones we report.
        if isinstance(text, msgspec.Raw):
            text = bytes(text)  # pydantic takes no buffer of another kind.
        if not unset:
            return self._read(text, name)
        return self._read_with_unset(text, name, unset)

    def encode_text(self, value: Any, name: str) -> tuple[str, str]:
        """Like ``encode``, with both parts as JSON text. The second is empty if all is set."""
        text, unset = self.encode(value, name)
        unset_text = exact_json.dumps(unset, name) if unset else ""
        return text.decode(), unset_text

    def load_text(self, text: str, name: str, unset: str = "") -> Any:
        """The reverse of ``encode_text``.

        A sender that has no model, such as a relay, may instead put in ``unset`` the paths at which
        it has written bytes as base64: ``{".bytes": [["keys", 0]]}``.
        """
        notes = exact_json.loads(unset) if unset else None
        bytes_paths = _paths(notes, _BYTES_PATHS)
        if bytes_paths and self._reads_bytes_as_text:
            return self._read_with_bytes(text, name, bytes_paths)
        return self.decode(text, name, notes)

    def dump(self, value: Any, name: str) -> Any:
        """A value as plain JSON values, without word of its unset fields. Raises ``Misfit``."""
        text, _ = self.encode(value, name)
        return exact_json.loads(text)

    def _write_if_proven(self, value: Any) -> bytes | None:
        """The JSON of a value that passes the quick check. A wrong value may raise anything."""
        if self._check is None:
            return None
        # Writing comes first because it stops at a cycle, which the check would follow.
        if self._quick:
            text = self._quick.write(value)
        else:
            text = self._write(value)
            if not text.isascii() and _REPLACEMENT in text:
                return None
        return text if self._check([value], _PROVEN_DEPTH) else None

    def _write(self, value: Any, **options: Any) -> bytes:
        return self._serializer.to_json(
            value, by_alias=True, round_trip=True, warnings=False, **options
        )

    def _read(self, text: str | bytes, name: str) -> Any:
        try:
            return self._validator.validate_json(text, strict=True)
        except pydantic.ValidationError as error:
            faults = error.errors(include_url=False)
        if not any(map(_is_wrong_scalar, faults)):
            # A model's "before" validator hands on Python values, among which strict mode takes no
            # text for a UUID, a date or an int key. So we try again, as the model's config says.
            try:
                return self._validator.validate_json(text)
            except pydantic.ValidationError as error:
                faults = error.errors(include_url=False)
        raise _misfit(name, faults)

    def _read_with_unset(self, text: str | bytes, name: str, unset: object) -> Any:
        omitted = _paths(unset, OMIT)
        if omitted:
            text = _without(text, name, omitted)
        value = self._read(text, name)
        self._unset.restore(value, unset)
        return value

    def _read_with_bytes(self, text: str, name: str, paths: Any) -> Any:
        """Read JSON whose base64 a model would take for the UTF-8 of the bytes themselves."""
        holder = [exact_json.loads(text)]
        try:
            for path in paths:
                steps = [0, *path]
                parent = functools.reduce(operator.getitem, steps[:-1], holder)
                parent[steps[-1]] = base64.urlsafe_b64decode(parent[steps[-1]])
        except (LookupError, TypeError, ValueError):
            raise Misfit(f"{name} has no base64 where its sender says that it has") from None
        try:
            # Among Python values, strict mode would take no text for a UUID or a date.
            return self._validator.validate_python(holder[0], strict=False)
        except pydantic.ValidationError as error:
            raise _misfit(name, error.errors()) from None

    def _encode_and_read_back(self, value: Any, name: str) -> tuple[bytes, Tree]:
        try:
            self._validate(value, name)
            text = self._write(value, fallback=_as_dict)
            if proof.may_hold_non_finite(text):
                exact_json.dumps(exact_json.loads(text), name)  # It raises with the path.
            unset = self._unset.find(value)
            try:
                self._read_back(value, name, text, unset)
            except Exception:
                # The fault may lie in a default, which its validators were never meant to see.
                defaults = self._unset_defaults(value, text) if unset else []
                if not defaults:
                    raise
                unset[OMIT] = defaults
                self._read_back(value, name, text, unset)
        except Exception as error:
            raise Misfit(self._explain(error, value, name)) from None
        return text, unset

    def _read_back(self, value: Any, name: str, text: bytes, unset: Tree) -> None:
        """Raise unless a receiver would make this very value of the JSON and the unset fields."""
        arrived = self._read_with_unset(text, name, unset)
        difference = sameness.difference(value, arrived, self._tolerance)
        if difference is not None:
            raise Misfit(name + difference)

    def _unset_defaults(self, value: Any, text: bytes) -> list[list[str | int]]:
        """The paths in a value's JSON of the unset fields that equal their defaults."""
        whole = exact_json.loads(text)
        only_set = exact_json.loads(self._write(value, fallback=_as_dict, exclude_unset=True))
        only_changed = exact_json.loads(
            self._write(value, fallback=_as_dict, exclude_defaults=True)
        )
        defaults = set(missing_paths(whole, only_changed))
        return [list(path) for path in missing_paths(whole, only_set) if path in defaults]

    def _explain(self, error: Exception, value: Any, name: str) -> str:
        """Why a value cannot be sent, with the path to the faulty part if that can be found."""
        reason = " ".join(str(error).split())
        # pydantic's own errors hide these two causes: it writes a model's inf as null, and it gives
        # no path for bytes.
        with contextlib.suppress(Exception):
            for path, leaf in _leaves(self._serializer.to_python(value, warnings=False), name):
                if type(leaf) is float and not math.isfinite(leaf) and path in reason:
                    return f"{path} is {leaf}, which JSON cannot hold"
                if type(leaf) is bytes and "utf-8" in reason and not _is_utf8(leaf):
                    return (
                        f"{path} is not UTF-8; set ser_json_bytes and val_json_bytes to 'base64' "
                        "in its model's config"
                    )
        if isinstance(error, (Misfit, EncodeError)):
            return str(error)
        return f"{name} cannot be sent: {type(error).__name__}: {reason:.300}"

    def _validate(self, value: Any, name: str) -> None:
        """Raise ``Misfit`` if the value does not have the annotated type."""
        try:
            self._validator.validate_python(value)
        except pydantic.ValidationError as error:
            # A field that is really missing is found when the value is read back.
            faults = [fault for fault in error.errors() if fault["type"] not in _ALIAS_ERRORS]
            if faults:
                raise _misfit(name, faults) from None


def _is_wrong_scalar(fault: Any) -> bool:
    """Whether a value has the wrong type. That cannot be said of a key, which is always text."""
    return fault["type"] in _SCALAR_ERRORS and fault["loc"][-1:] != (_KEY_STEP,)


def _paths(notes: object, key: str) -> list[Any]:
    """The paths that a sender has listed under this key of a tree of unset fields."""
    paths = notes.get(key) if isinstance(notes, dict) else None
    return paths if type(paths) is list else []


def _without(text: str | bytes, name: str, paths: list[Any]) -> bytes:
    """The JSON without the members at these paths."""
    try:
        plain = exact_json.loads(text)
        for *steps, key in paths:
            functools.reduce(operator.getitem, steps, plain).pop(key)
        return exact_json.dumps_loaded(plain, name)
    except (AttributeError, LookupError, TypeError, ValueError, EncodeError):
        raise Misfit(f"{name} has no default where its sender says that it has") from None


def _as_dict(value: Any) -> dict[Any, Any]:
    """pydantic calls this for a value that it cannot write."""
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}, which is not the annotated class")


def _leaves(part: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each value within nested dicts, lists and tuples, with its path."""
    if isinstance(part, (dict, list, tuple)):
        items = part.items() if isinstance(part, dict) else enumerate(part)
        for key, item in items:
            yield from _leaves(item, path + sameness.step(key))
    else:
        yield path, part


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _union_members(schema: Schema) -> Iterator[type]:
    """The classes that a union names, among those which could arrive as another class."""
    unions = [node for node in schema.walk(schema.root) if node["type"] == "union"]
    for union in unions:
        # The fields of a record are not members, since the record's class tells them apart.
        for node in schema.walk(union, into_records=False):
            if node["type"] in _BUILT_IN:
                yield _BUILT_IN[node["type"]]
            if node["type"] == "literal":
                yield from map(type, node["expected"])
            # A NamedTuple has its class under "function" in some releases of pydantic.
            cls = node.get("cls") or node.get("function")
            if isinstance(cls, type):
                yield cls


def _misfit(name: str, faults: list[Any]) -> Misfit:
    """The error for the first few of pydantic's faults. It quotes no value, which may be secret."""
    texts = []
    for fault in faults[:3]:
        steps = [" (the key)" if key == _KEY_STEP else sameness.step(key) for key in fault["loc"]]
        path = "".join(steps)
        text = f"{name}{path}: {fault['msg']}"
        if fault["type"].endswith("_type"):
            text += f", not {type(fault['input']).__name__}"
        texts.append(text[:300])
    return Misfit("; ".join(texts))
