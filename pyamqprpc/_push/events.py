"""The format of events, and where they travel. No I/O, threads or clock."""

from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as quote
from typing import NamedTuple

from pyamqprpc import _json
from pyamqprpc._amqp import rabbitmq
from pyamqprpc._amqp.entities import Exchange, notice_key
from pyamqprpc._amqp.message import Headers
from pyamqprpc._errors import EncodeError

from .resource import DATA_DEPTH, EVERYTHING, Selector, Target, Value, as_id

MAX_TYPE_BYTES = 100
PROBE = b'{"kind":"probe"}'  # only asks the broker whether anybody watches the whole type

_ESCAPES = str.maketrans({"%": "%25", ".": "%2E", "*": "%2A", "#": "%23"})


class Event(NamedTuple):
    type: str
    id: str
    value: Value | None  # None unless it is an update
    time: float | None


def encode(type: str, id: str, kind: str, time: float, value: Value | None = None) -> bytes:
    state = f',"revision":{value.revision},"data":{value.text}' if value else ""
    subject = f'"type":{quote(type)},"id":{quote(id)}'
    return f'{{{subject},"kind":"{kind}","time":{time:.6f}{state}}}'.encode()


def decode(body: bytes) -> Event:
    """Raises ``ValueError``. Any event but a complete update counts as ``changed``."""
    event = _json.loads(body.decode())
    if type(event) is not dict or type(event.get("type")) is not str:
        raise ValueError("it is not a JSON object with a type")
    value, time = None, event.get("time")
    try:
        id = as_id(event.get("id"))
    except EncodeError as error:
        raise ValueError(error) from None
    if event.get("kind") == "update" and type(event.get("revision")) is int and "data" in event:
        try:  # noqa: SIM105 (this is the hot path)
            value = Value(event["revision"], _json.dumps(event["data"], "", DATA_DEPTH))
        except EncodeError:
            pass
    plausible = isinstance(time, (int, float)) and 0 < time < 1e12
    return Event(event["type"], id, value, time if plausible else None)


@dataclass(frozen=True)
class Route:
    """The names on the broker for one type."""

    bus_exchange: str
    type: str
    routing: str

    @property
    def type_exchange(self) -> Exchange:
        """Topic routing declares it too, so that the broker refuses a peer with direct routing."""
        return Exchange(f"{self.bus_exchange}.{self.type}", self.routing, durable=True)

    @property
    def exchange(self) -> Exchange:
        if self.routing == "direct":
            return self.type_exchange
        return Exchange(f"{self.bus_exchange}_resources", "topic", durable=True)

    @property
    def sentinel(self) -> Exchange:
        """Bound to the exchange and auto-delete, so it is gone once the bindings have been lost."""
        return Exchange(f"{self.exchange.name}:intact", "fanout", durable=True, auto_delete=True)

    @property
    def headers(self) -> Headers:
        """A direct exchange has no wildcard, so each event gets a second key for the whole type."""
        return ((rabbitmq.MORE_KEYS, (self.key(EVERYTHING),)),) if self.routing == "direct" else ()

    @property
    def fetch_topic(self) -> str:
        return f"{self.bus_exchange}.{self.type}.fetch"

    @property
    def resync_key(self) -> str:
        """For the notice that events of this type may not have been published."""
        return notice_key("resync", self.bus_exchange, self.type)

    @property
    def rebind_key(self) -> str:
        """For the notice that the exchange has lost its bindings."""
        return notice_key("rebind", self.exchange.name)

    def key(self, target: Target) -> str:
        id = "" if isinstance(target, Selector) else target
        if self.routing == "direct":
            return id
        return f"{self.bus_exchange}.{self.type}.{id.translate(_ESCAPES) or '*'}"

    def checked_id(self, value: object) -> str:
        id = as_id(value)
        try:
            size = len(self.key(id).encode())
        except UnicodeError:
            raise EncodeError(f"{self.type}: the id {id!r:.80} is not valid Unicode") from None
        if size > 255:
            raise EncodeError(
                f"{self.type}: the id {id!r:.40}... is too long: its routing key would have "
                f"{size} bytes, and the limit is 255"
            )
        return id
