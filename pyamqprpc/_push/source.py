"""The source of truth, as users' ``fetch`` and ``list_ids`` functions give it."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from typing import Any

from pyamqprpc._errors import ConfigError, EncodeError

from .codec import Codec
from .labels import Selector, flatten
from .resource import Answer, Fetch, ListIds, Resource, Value, as_id

# The bytes that a request or a reply needs around what we put in it.
OVERHEAD = 500
# The key in a fetch's context under which a watcher gives the digest of each value that it holds.
# A publisher that does not know the key ignores it.
DIGESTS = "pyamqprpc.digests"
DIGEST_LENGTH = 32


@dataclass(frozen=True)
class SourceFunctions:
    """Calls users' functions and checks their answers, on any thread but the I/O thread."""

    codec: Codec
    fetch: Fetch | None
    list_ids: ListIds | None
    # The function that turns the text of an id into what `fetch` takes.
    id_type: Callable[[str], Any] = str

    def read(self, ids: list[str]) -> Answer:
        """An id that is left out counts as deleted, so any odd answer is an error."""
        return self.encode(self.read_resources(ids))

    def encode(self, resources: Mapping[str, Resource]) -> Answer:
        values: dict[str, Value] = {}
        misfits: dict[str, str] = {}
        texts = self.codec.plain_texts(resources.values())
        for (id, resource), text in zip(resources.items(), texts, strict=True):
            try:
                values[id] = self.codec.to_value(resource, text)
            except EncodeError as error:
                values[id] = Value(resource.revision, "null", flatten(resource.labels))
                misfits[id] = str(error)
        return Answer(values, misfits=misfits)

    def read_ids(self, selector: Selector) -> list[str]:
        if self.list_ids is None:
            raise ConfigError(
                "this publisher was made without list_ids=, which labels and everything=True need"
            )
        return [as_id(id) for id in items("list_ids", self.list_ids(**selector.arguments))]

    def read_resources(self, ids: list[str]) -> dict[str, Resource]:
        """If ``fetch`` returns an id twice, the higher revision counts."""
        assert self.fetch is not None
        asked = self._parse(ids)
        found: dict[str, Resource] = {}
        if not asked:
            return found
        for resource in items("fetch", self.fetch(list(asked.values()))):
            if not isinstance(resource, Resource):
                raise TypeError(f"fetch must return Resource objects, not {resource!r:.80}")
            id = resource.id
            if id not in asked:
                raise ValueError(f"fetch returned the id {id!r:.80}, which was not asked for")
            if id not in found or found[id].revision < resource.revision:
                found[id] = resource
        return found

    def _parse(self, ids: list[str]) -> dict[str, Any]:
        """Each id as ``fetch`` takes it. One that is no text of that type cannot exist."""
        # For speed, ids that stay text are not parsed.
        if self.id_type is str:
            return dict(zip(ids, ids, strict=True))
        parsed = {}
        for id in ids:
            try:
                value = self.id_type(id)
            except (ValueError, ArithmeticError):  # `Decimal` raises the second.
                continue
            text = as_id(value) if isinstance(value, tuple) else str(value)
            if text == id:
                parsed[id] = value
        return parsed


def items(what: str, answer: object) -> Iterable[object]:
    if not isinstance(answer, Iterable) or isinstance(answer, (str, bytes, Mapping)):
        raise TypeError(f"{what} must return a list or another iterable, not {answer!r:.80}")
    return answer


def digest(value: Value) -> str:
    """It covers the whole value, since a restore can change the data under an equal revision."""
    text = f"{value.revision} {value.labels!a} {len(value.unset)} {value.unset} {value.text}"
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:DIGEST_LENGTH]


def fitting(texts: Iterable[str], room: int) -> int:
    """How many of these JSON texts fit into a message, even if an envelope escapes them."""
    count = 0
    for text in texts:
        # For speed, a text that is too long as it stands is not escaped.
        if len(text) > room:
            break
        # A comma follows each text.
        room -= _escaped_size(text) + 1
        if room < 0:
            break
        count += 1
    return count


def _escaped_size(text: str) -> int:
    """At most how many bytes a JSON text takes between the quotes of a JSON string."""
    # For speed, ASCII text is not escaped to find out. Only two of its characters grow.
    if text.isascii():
        return len(text) + text.count('"') + text.count("\\")
    return len(encode_basestring_ascii(text)) - 2
