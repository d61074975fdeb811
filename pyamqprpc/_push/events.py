"""The format of events, and where they travel. No I/O, threads or clock."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as quote
from typing import Annotated, Any, Literal

import msgspec

from pyamqprpc._amqp.entities import Exchange, notice_key
from pyamqprpc._base import exact_json
from pyamqprpc._errors import EncodeError

from . import depth
from .labels import EVERYTHING, Labels, Target, by_name, flatten, unflatten
from .resource import DATA_DEPTH, Value, as_id

MAX_TYPE_BYTES = 100
MAX_KEY_BYTES = 255
# An event's `time` is ignored from this value on, since it may be in milliseconds.
MAX_TIME = 1e12
# Under direct routing, this prefix sets the key of a label apart from the ids.
LABEL_PREFIX = "pyamqprpc:label:"
# Under direct routing, a watch of the whole type binds this key. No id is empty.
WHOLE_TYPE_KEY = ""

RESYNC_NOTICE = b'{"kind":"resync"}'
# This asks for a resync although the publisher has not failed, as a relay does after a `TRUNCATE`.
ORDERLY_RESYNC_NOTICE = b'{"kind":"resync","orderly":true}'
REBIND_NOTICE = b'{"kind":"rebind"}'
# Publishers of release 0.2.0 send this to the key of the whole type. It is no event.
DOWNLEVEL_PROBE = b'{"kind":"probe"}'

# Labels as a `Resource` holds them, and as an event has them on the wire.
LabelsByName = Mapping[str, tuple[str, ...]]


class Event(msgspec.Struct, frozen=True, gc=False):
    """An event as a watch reads it. It is a struct for speed."""

    type: str
    id: str
    # Only an update has a value.
    value: Value | None
    # The labels are None for a `changed` that does not give them.
    labels: Labels | None
    # The Unix time at the publisher, if it gave a plausible one.
    time: float | None


class _OutgoingEvent(msgspec.Struct, omit_defaults=True, gc=False):
    """The fields of an event. Those of the type ``Raw`` are JSON text already."""

    type: str
    id: str
    kind: str
    time: float
    revision: int | None = None
    data: msgspec.Raw | None = None
    unset: msgspec.Raw | None = None
    labels: msgspec.Raw | None = None


_encode_event = msgspec.json.Encoder().encode


def encode(
    type: str, id: str, kind: str, time: float, value: Value | None, labels: LabelsByName | None
) -> bytes:
    """The body of an event."""
    event = _OutgoingEvent(type, id, kind, time)
    if value:
        event.revision = value.revision
        event.data = msgspec.Raw(value.text)
        if value.unset:
            event.unset = msgspec.Raw(value.unset)
    # A `changed` without the field may have any labels, so it must say that it has none.
    if labels or (labels is not None and kind == "changed"):
        event.labels = msgspec.Raw(exact_json.dumps_loaded(labels, "a label"))
    return _encode_event(event)


def encode_labels(labels: Labels) -> str:
    """The JSON object that has a list of texts for each name, in ASCII."""
    if not labels:
        return "{}"
    fields = []
    for name, values in unflatten(labels).items():
        texts = ",".join(map(quote, values))
        fields.append(f"{quote(name)}:[{texts}]")
    return "{" + ",".join(fields) + "}"


class _UpdateEvent(msgspec.Struct, gc=False):
    """An update as we write it. Its data is kept as text, which is how a cache stores it."""

    type: str
    id: Annotated[str, msgspec.Meta(min_length=1)]
    kind: Literal["update"]
    time: Annotated[float, msgspec.Meta(gt=0, lt=MAX_TIME)]
    revision: int
    data: msgspec.Raw
    labels: dict[str, list[str]] | None = None
    unset: msgspec.Raw = msgspec.Raw()


_decode_update = msgspec.json.Decoder(_UpdateEvent).decode


def decode(body: bytes) -> Event:
    """The event in a body.

    Raises ``ValueError``. Any event but a complete update or a delete counts as ``changed``.
    """
    # For speed, first try to read it as an update of our own, without parsing its data.
    try:
        update = _decode_update(body)
        text = str(update.data, "utf-8")
        unset = str(update.unset, "utf-8") if update.unset else ""
    except (msgspec.DecodeError, ValueError, RecursionError):
        return _decode_any(body)
    if depth.exceeds(text, DATA_DEPTH):
        return _decode_any(body)
    labels = flatten(update.labels) if update.labels else ()
    value = Value(update.revision, text, labels, unset)
    return Event(update.type, update.id, value, labels, update.time)


def _decode_any(body: bytes) -> Event:
    fields = exact_json.loads(body)
    if type(fields) is not dict or type(fields.get("type")) is not str:
        raise ValueError("it is not a JSON object with a type")
    try:
        id = as_id(fields.get("id"))
    except EncodeError as error:
        raise ValueError(error) from None
    labels: Labels | None = () if fields.get("kind") == "delete" else None
    value = None
    try:
        if "labels" in fields:
            labels = flatten(by_name(fields["labels"]))
        if _is_complete_update(fields):
            text = exact_json.dumps(fields["data"], "", DATA_DEPTH)
            unset = exact_json.dumps(fields["unset"], "") if "unset" in fields else ""
            labels = labels or ()
            value = Value(fields["revision"], text, labels, unset)
    except EncodeError:
        # With labels or data that we cannot hold, the event counts as `changed`.
        pass
    return Event(fields["type"], id, value, labels, _plausible_time(fields.get("time")))


def _is_complete_update(fields: dict[str, Any]) -> bool:
    is_update = fields.get("kind") == "update"
    return is_update and type(fields.get("revision")) is int and "data" in fields


def _plausible_time(time: object) -> float | None:
    if isinstance(time, (int, float)) and 0 < time < MAX_TIME:
        return time
    return None


def is_orderly(notice: bytes) -> bool:
    """Whether the body of a resync notice says that its publisher has not failed."""
    try:
        fields = exact_json.loads(notice)
    except ValueError:
        return False
    return type(fields) is dict and fields.get("orderly") is True


@dataclass(frozen=True)
class Route:
    """The names on the broker for one type."""

    bus_exchange: str
    type: str
    # The type of the exchange for events, "direct" or "topic".
    routing: str

    @property
    def type_exchange(self) -> Exchange:
        """The exchange that is named after the type.

        Topic routing declares it too, so that the broker refuses a peer with direct routing.
        """
        return Exchange(f"{self.bus_exchange}.{self.type}", self.routing, durable=True)

    @property
    def exchange(self) -> Exchange:
        """The exchange through which the events travel."""
        if self.routing == "direct":
            return self.type_exchange
        return Exchange(f"{self.bus_exchange}_resources", "topic", durable=True)

    @property
    def sentinel(self) -> Exchange:
        """This auto-delete exchange is bound to ``exchange``, and so goes with its bindings."""
        return Exchange(f"{self.exchange.name}:intact", "fanout", durable=True, auto_delete=True)

    @property
    def fetch_topic(self) -> str:
        return f"{self.bus_exchange}.{self.type}.fetch"

    @property
    def resync_key(self) -> str:
        """The key of the notice that events of this type may not have been published."""
        return notice_key("resync", self.bus_exchange, self.type)

    @property
    def rebind_key(self) -> str:
        """The key of the notice that the exchange has lost its bindings."""
        return notice_key("rebind", self.exchange.name)

    def key(self, target: Target) -> str:
        """The key that a watch binds in order to follow this id or selector."""
        if isinstance(target, str):
            return self._id_key(target)
        if target != EVERYTHING:
            return self._label_key(target.label)
        if self.routing == "direct":
            return WHOLE_TYPE_KEY
        return f"{self.bus_exchange}.{self.type}.*"

    def binding_keys(self, targets: Iterable[Target]) -> list[str]:
        """The keys to bind for these targets, less those that are too long.

        A listing may give an id that no key can hold. No event can have that id either.
        """
        return [key for key in map(self.key, targets) if _fits(key)]

    def event_keys(self, id: str, labels: Labels) -> tuple[bytes, ...]:
        """The routing keys of an event. Raises ``EncodeError`` if none can hold the id."""
        keys = [self._checked_key(id)]
        # A direct exchange has no wildcard, so the whole type needs a key of its own.
        if self.routing == "direct":
            keys.append(WHOLE_TYPE_KEY.encode())
        for label in labels:
            keys.append(self._label_key(label).encode())
        return tuple(keys)

    def checked_id(self, value: object) -> str:
        """The id as text. Raises ``EncodeError`` if no routing key can hold it."""
        id = as_id(value)
        self._checked_key(id)
        return id

    def _checked_key(self, id: str) -> bytes:
        try:
            key = self._id_key(id).encode()
        except UnicodeError:
            raise EncodeError(f"{self.type}: the id {id!r:.80} is not valid Unicode") from None
        if len(key) > MAX_KEY_BYTES:
            raise EncodeError(
                f"{self.type}: the id {id!r:.40}... is too long: its routing key would have "
                f"{len(key)} bytes, and the limit is {MAX_KEY_BYTES}"
            )
        return key

    def _id_key(self, id: str) -> str:
        if self.routing == "topic":
            return f"{self.bus_exchange}.{self.type}.{_escape(id)}"
        # No label begins with "=", so this keeps an id from being taken for a label.
        if id.startswith(LABEL_PREFIX):
            return f"{LABEL_PREFIX}={id}"
        return id

    def _label_key(self, label: str) -> str:
        if self.routing == "direct":
            prefix = LABEL_PREFIX
            key = prefix + label
        else:
            prefix = f"{self.bus_exchange}.{self.type}.%label."
            key = prefix + _escape(label)
        if _fits(key):
            return key
        # A digest stands in for a label that no key can hold.
        digest = hashlib.sha256(label.encode(errors="surrogatepass")).hexdigest()
        return prefix + digest[:40]


def _escape(text: str) -> str:
    """Under topic routing, these characters would split a word of a key or act as wildcards."""
    return text.replace("%", "%25").replace(".", "%2E").replace("*", "%2A").replace("#", "%23")


def _fits(key: str) -> bool:
    try:
        return len(key.encode()) <= MAX_KEY_BYTES
    except UnicodeError:
        return False
