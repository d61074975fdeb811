"""Between the resources of one type, as users hold them, and values as they are sent and cached."""

import contextlib
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from pyamqprpc._base import exact_json
from pyamqprpc._errors import EncodeError

from . import depth
from .labels import flatten
from .resource import DATA_DEPTH, Resource, Value, undecoded


class EncodedData(NamedTuple):
    """A resource's data that its source has already written, as the fields of a ``Value``."""

    text: str
    unset: str


class Codec:
    """With a model it runs users' validators, so any thread but the I/O thread may use it."""

    def __init__(self, type: str, model: Any = None, *, reads_only: bool = False) -> None:
        """With ``reads_only``, the model need not be one that can be written as JSON."""
        # The converter between data and the model, if there is a model.
        self.converter = None
        if model is not None:
            # This imports pydantic, which a program with no model does not need.
            from pyamqprpc._rpc.typed.convert import Converter

            self.converter = Converter(model, f"the model of {type!r}", reads_only=reads_only)

    def plain_texts(self, resources: Collection[Resource]) -> list[str] | list[None]:
        """For ``to_value``, the text of each resource's data, if all of it is plain JSON.

        This is for speed: one check of them all takes under half the time of a check of each.
        """
        data = [resource.data for resource in resources]
        # `EncodedData` is not plain, and there is no use in encoding it to learn that.
        if data and self.converter is None and not isinstance(data[0], EncodedData):
            # `to_value` will say which data is wrong, and why.
            with contextlib.suppress(Exception):
                # Encoding comes first because it stops at a cycle, which `is_plain` would follow.
                texts = [msgspec.json.encode(each).decode() for each in data]
                if exact_json.is_plain(data, DATA_DEPTH):
                    return texts
        return [None] * len(data)

    def to_value(self, resource: Resource, plain_text: str | None = None) -> Value:
        """Raises ``EncodeError`` if the data does not fit the model, or JSON."""
        labels = flatten(resource.labels) if resource.labels else ()
        if plain_text:
            return Value(resource.revision, plain_text, labels)
        if isinstance(resource.data, EncodedData):
            return Value(resource.revision, resource.data.text, labels, resource.data.unset)
        what = f"the data of {resource.id!r:.80}"
        if self.converter is None:
            text = exact_json.dumps(resource.data, what, DATA_DEPTH)
            return Value(resource.revision, text, labels)
        try:
            text, unset = self.converter.encode_text(resource.data, what)
        except ValueError as misfit:
            raise EncodeError(str(misfit)) from None
        check_depth(text, what)
        return Value(resource.revision, text, labels, unset)

    def decode(self, id: str, value: Value) -> Any:
        """A new copy of the data. Raises ``ValueError`` if it does not fit the model."""
        if self.converter is None:
            return exact_json.loads(value.text)
        return self.converter.load_text(value.text, f"the data of {id!r:.80}", value.unset)

    def to_resource(self, id: str, value: Value) -> Resource:
        """The value must be known to fit the model, since its data is decoded only when read."""
        return undecoded(id, value, self.decode)


def check_depth(text: str, what: str) -> None:
    """Raise ``EncodeError`` if JSON text is nested too deeply to be a resource's data."""
    if depth.exceeds(text, DATA_DEPTH):
        # This raises the same error as for data that has no text yet.
        exact_json.dumps(exact_json.loads(text), what, DATA_DEPTH)
