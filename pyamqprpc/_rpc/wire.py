"""oslo.messaging's wire format, and that of its ancestors. No I/O, threads or clock.

A request or a reply is a JSON object, called its payload. It travels bare, or as a JSON string
inside an envelope. For speed, payloads are written by joining pieces of text that are encoded once.
They are always read by a JSON parser, so a peer may space and order them as it likes.

A request's *head* is its ids, which differ each time that it is sent. Its *tail* is all the rest.
"""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as quote
from typing import Any, TypedDict

import msgspec

from pyamqprpc._base import exact_json
from pyamqprpc._errors import EncodeError, Error, InvalidArguments

from . import failures
from .flow import StreamBatch

PING = "oslo_rpc_server_ping"  # Every server answers a call of this method.
HEAD_BYTES = 270  # `request` puts at most this much around a tail.
BUS_ID_CHARS = 20  # Each unique id begins with the id of its caller's bus, which is this long.
EXPIRES_AT = 0.9  # The broker drops a call after this share of its timeout.
BUNDLE_FIELD = '"_bundle":true,'  # The reply to this call may share a message with other replies.
BINARY_FIELD = '"_binary":true,'  # The caller can read a result of bytes from behind the JSON.
BUNDLE_BYTES = 60_000  # A bundle holds at most this much, which every broker and link can carry.

#: A request without its ids. Nothing changes it once it is made.
Tail = bytes | bytearray

# This byte precedes each reply of a bundle, as in RFC 7464. No JSON text has it.
_SEPARATOR = b"\x1e"
# This byte stands before and after a reply that is followed by its result.
_BINARY_MARK = b"\x00"
_ENVELOPE = b'{"oslo.version":"2.0","oslo.message":'
_CONTEXT = "_context_"  # Each entry of the context is a key of the payload, with this prefix.
_SALVAGE_BYTES = 4096  # This much of an unreadable message is searched for its ids.
_NULL = msgspec.Raw(b"null")

# For speed, the I/O thread decodes only the following keys. The parser skips the context, and keeps
# the arguments, the result and the items as text for the thread that will use them.

_EnvelopeFields = TypedDict(
    "_EnvelopeFields", {"oslo.version": Any, "oslo.message": Any}, total=False
)


class _RequestFields(_EnvelopeFields, total=False):
    method: Any
    args: dict[str, msgspec.Raw]
    namespace: Any
    version: Any
    _unique_id: Any
    _msg_id: Any
    _reply_q: Any
    _timeout: Any
    _sent: Any
    _left: Any
    _idempotent: Any
    _attempt: Any
    _bundle: Any
    _stream: Any
    _gather: Any
    _binary: Any
    _unset: msgspec.Raw


class _ReplyFields(_EnvelopeFields, total=False):
    _msg_id: Any
    ending: Any
    failure: Any
    result: msgspec.Raw
    _server: Any
    _name: Any
    _start: Any
    _end: Any
    _items: list[msgspec.Raw]


_Decode = Callable[[bytes | str | msgspec.Raw], Any]


def _decoder(shape: Any) -> _Decode:
    """A function that decodes JSON to this shape, and raises ``ValueError`` if it is no JSON.

    msgspec refuses NaN and lone surrogates, which Python's peers send. Such a text is decoded
    whole, so it has all its keys and no ``Raw`` values.
    """
    decode_shape = msgspec.json.Decoder(shape).decode

    def decode(text: bytes | str | msgspec.Raw) -> Any:
        try:
            return decode_shape(text)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return exact_json.loads(text)

    return decode


_decode_request_fields = _decoder(_RequestFields)
_decode_reply_fields = _decoder(_ReplyFields)
_decode_raw_values = _decoder(dict[str, msgspec.Raw])


def unwrap(body: bytes, decode: _Decode = exact_json.loads) -> tuple[dict[str, Any], bool]:
    """The payload, and whether it came in an envelope. Raises ``ValueError``."""
    payload = decode(body)
    enveloped = type(payload) is dict and "oslo.message" in payload
    if enveloped:
        inner = decoded(payload["oslo.message"])
        if decoded(payload.get("oslo.version")) != "2.0" or type(inner) is not str:
            raise ValueError("its envelope is not of version 2.0")
        payload = decode(inner)
    if type(payload) is not dict:
        raise ValueError("it is not a JSON object")
    return payload, enveloped


def decoded(value: Any) -> Any:
    """A value of a payload, which may have been left as ``Raw``. Raises ``ValueError``."""
    return exact_json.loads(value) if type(value) is msgspec.Raw else value


def _salvage(body: bytes) -> tuple[dict[str, Any], bool]:
    """Like ``unwrap``, for a message that is cut short or unreadable, but only its first keys."""
    start = body[:_SALVAGE_BYTES].decode(errors="ignore")
    payload = _leading_members(start)
    if "oslo.version" not in payload:
        return payload, False
    # The envelope's string is closed here, in case the cut fell inside it.
    inner = _leading_members(start.rstrip("\\") + '"').get("oslo.message")
    return _leading_members(inner if type(inner) is str else ""), True


def _leading_members(text: str) -> dict[str, Any]:
    """The members of a JSON object, up to the first that cannot be read."""
    parser = json.JSONDecoder()

    def value_after(mark: str) -> Any:
        nonlocal text
        before, _, text = text.partition(mark)
        if before.strip():
            raise ValueError
        text = text.lstrip()
        value, end = parser.raw_decode(text)
        text = text[end:]
        return value

    members: dict[str, Any] = {}
    with contextlib.suppress(ValueError, RecursionError):
        while True:
            key = str(value_after("," if members else "{"))
            members[key] = value_after(":")
    return members


def _wrap(payload: bytes) -> bytes:
    """A payload in an envelope. The payload must have no line breaks or tabs."""
    return b'%b"%b"}' % (_ENVELOPE, _escape(payload))


def _escape(text: bytes) -> bytes:
    """JSON text as the inside of a JSON string. Compact JSON has no control characters."""
    return text.replace(b"\\", b"\\\\").replace(b'"', b'\\"')


def bundle(replies: list[bytes]) -> bytes:
    """One message that holds all these replies."""
    if len(replies) == 1:
        return replies[0]
    return _SEPARATOR.join([b"", *replies])


def unbundle(body: bytes) -> list[bytes]:
    """The replies in a message. An ordinary message has just one."""
    if body.startswith(_SEPARATOR):
        return body.split(_SEPARATOR)[1:]
    return [body]


# The caller's side


def fields(values: Mapping[str, Any]) -> str:
    """The optional keys of a request, as text to splice in. A value of ``None`` is left out."""
    return "".join(
        f"{quote(key)}:{json.dumps(value)}," for key, value in values.items() if value is not None
    )


def scope_fields(version: str | None, namespace: str | None) -> str:
    """The keys that choose among a server's endpoints."""
    if not version and namespace is None:
        return ""
    return fields({"version": version, "namespace": namespace})


def call_fields(idempotent: bool, monitor_timeout: float | None) -> str:
    """The keys that a call has and a cast lacks. ``_timeout`` is there even if it is null."""
    text = f'"_timeout":{monitor_timeout or "null"},'
    return '"_idempotent":true,' + text if idempotent else text


def context_fields(context: Mapping[str, Any], where: str) -> str:
    """The keys that carry a context. ``where`` begins the message of an ``EncodeError``."""
    if not context:
        return ""
    prefixed = {_CONTEXT + key: context[key] for key in context}
    try:
        encoded = exact_json.dumps(prefixed, where, exact_json.MAX_DEPTH + 1)
    except EncodeError:
        # Each entry is encoded alone, so that the error names the one at fault.
        for key, value in context.items():
            exact_json.dumps(value, f"{where}: context entry {key}")
        raise
    return encoded[1:-1] + ","


def tail(method: str, args: dict[str, Any], more: str, may_wrap: bool, where: str) -> Tail:
    """All of a request but its ids, which change when it is sent again.

    oslo takes a request with no envelope too, which spares encoding it twice. But its parser then
    turns an object with keys such as ``__type__`` into a value, so those still get the envelope.
    """
    members = bytearray(f'"method":{quote(method)},{more}"args":', "utf-8")
    try:
        exact_json.append_object(members, args, where)
    except EncodeError:
        # Each argument is encoded alone, so that the error names the one at fault.
        for name, value in args.items():
            exact_json.dumps(value, f"{where}: argument {name}")
        raise
    members += b"}"
    # For speed, the search for such a key starts at the last colon, and so passes over a long last
    # value. It runs backwards, which lets it skip to each quotation mark.
    if may_wrap and members.rfind(b'"__', 0, members.rfind(b":")) >= 0:
        return enveloped_tail(bytes(members))
    return members


def is_enveloped(tail: Tail) -> bool:
    """Whether the result of ``tail`` is in an envelope. A bare one ends with its arguments."""
    return tail.endswith(b'"}')


def enveloped_tail(members: bytes) -> bytes:
    """A tail in an envelope, from a compact JSON object without its opening brace."""
    return _escape(members) + b'"}'


def _head_template(head: str, enveloped: bool) -> bytes:
    if enveloped:
        return _ENVELOPE + b'"' + _escape(head.encode())
    return head.encode()


_CAST_HEAD = '{"_unique_id":"%b",'
_CALL_HEAD = _CAST_HEAD + '"_msg_id":"%b","_reply_q":"%b",'
_TIMED_HEAD = _CALL_HEAD + '"_sent":%d,"_left":%d,'
#: A template is found by the number of its values, and by whether it has an envelope.
_HEADS = {
    (head.count("%"), enveloped): _head_template(head, enveloped)
    for head in (_CAST_HEAD, _CALL_HEAD, _TIMED_HEAD)
    for enveloped in (False, True)
}


def request(tail: Tail, enveloped: bool, *head: bytes | float) -> bytes:
    """A whole request. ``head`` is the unique id, and for a call its message id and reply queue.

    A call that may be refused for overload adds the reading of its caller's monotonic clock and
    the time left to its deadline, in milliseconds.
    """
    return _HEADS[len(head), enveloped] % head + tail


def read_reply(body: bytes) -> dict[str, Any]:
    """The payload of a reply. Its result is ``Raw``, unless it is null or already decoded.

    An unreadable reply becomes a failure if its first keys name its call, which would otherwise
    wait for its deadline. If they do not, this raises ``ValueError``.
    """
    if body.startswith(_BINARY_MARK):
        end = body.index(_BINARY_MARK, 1)
        payload, _ = unwrap(body[1:end])
        return payload | {"result": body[end + 1 :]}
    try:
        payload, _ = unwrap(body, _decode_reply_fields)
    except ValueError as error:
        payload, _ = _salvage(body)
        if "_msg_id" not in payload:
            raise
        failure = failures.describe(EncodeError(f"its result cannot be read: {error}"))
        return payload | {"ending": True, "failure": failure, "result": None}
    if payload.get("result") == _NULL:
        payload["result"] = None
    return payload


def reply_id(start: bytes) -> str | None:
    """The message id of a reply of which only the start is known. oslo's have it at the end."""
    payload, _ = _salvage(start.removeprefix(_BINARY_MARK))
    msg_id = payload.get("_msg_id")
    return msg_id if type(msg_id) is str else None


# The server's side


@dataclass(slots=True)
class Incoming:
    """A request as it was read, and the replies that fit it."""

    # The request's keys. After `read_head`, the context may be missing and values may be `Raw`.
    payload: dict[str, Any]
    # Whether the request came in an envelope, so that its replies get one.
    enveloped: bool
    # The id that is the same in each delivery of one sending.
    unique_id: str | None
    # The name of the caller's reply queue. A cast has none.
    reply_to: bytes | None
    # The JSON text of further keys, which is spliced into each reply.
    reply_fields: str = ""
    # The reason why only the start of the call could be read, if that was so.
    refusal: Error | None = None

    @property
    def context(self) -> dict[str, Any]:
        """The context of a request from ``read_request``."""
        return _context_of(self.payload)

    @property
    def monitor_timeout(self) -> float | None:
        """How long the caller waits for a sign of life, if it wants any."""
        seconds: Any = self.payload.get("_timeout")
        if type(seconds) in (int, float) and 0 < seconds < 1e9:
            return float(seconds)
        return None

    @property
    def timing(self) -> tuple[str, float, float] | None:
        """The caller's bus, its clock at the sending, and its timeout. Older callers send none."""
        sent = self.payload.get("_sent")
        left = self.payload.get("_left")
        if type(sent) is int and type(left) is int and 0 <= sent < 2**53 and 0 <= left < 2**53:
            bus_id = (self.unique_id or "")[:BUS_ID_CHARS]
            return bus_id, sent / 1000, left / 1000
        return None

    @property
    def may_bundle(self) -> bool:
        return self.payload.get("_bundle") is True

    @property
    def stream_bytes(self) -> int:
        """How large a batch may be, if the caller reads the answer as a stream, and else 0."""
        size = self.payload.get("_stream")
        if type(size) is int and size > 0 and self.reply_to:
            return size
        return 0

    def replies(
        self, result: str | bytes = b"null", failure: str | None = None, offset: int | None = None
    ) -> list[bytes]:
        """The final answer, from an encoded result or failure. A stream's has its end offset.

        Callers too old to send ``_timeout`` ignore a result in the ending message, so theirs
        goes ahead of it.
        """
        if isinstance(result, str):
            result = result.encode()
        encoded = "null" if failure is None else quote(failure)
        has_content = failure is not None or result != b"null"
        if has_content and "_timeout" not in self.payload:
            return [self._reply("false", result, encoded), self._reply("true")]
        end = "" if offset is None else f'"_end":{offset},'
        return [self._reply("true", result, encoded, end)]

    def binary_reply(self, result: bytes) -> bytes | None:
        """The answer with its result behind the JSON, if the caller has said that it can read that.

        This is for speed, as it spares base64 and several copies. A small result is better off in
        a bundle, so it gets ``None`` too.
        """
        if len(result) <= BUNDLE_BYTES or self.payload.get("_binary") is not True:
            return None
        return _BINARY_MARK.join([b"", self._reply("true"), result])

    def heartbeat(self) -> bytes:
        """A reply that says only that the call is alive."""
        return self._reply("false")

    def batch(self, server_id: str, batch: StreamBatch) -> bytes:
        """A reply that carries some items of a stream."""
        place = f'"_server":"{server_id}","_start":{batch.start},"_end":{batch.end},'
        return self._reply("false", more=place, items=b",".join(batch.items))

    def _reply(
        self,
        ending: str,
        result: bytes = b"null",
        failure: str = "null",
        more: str = "",
        items: bytes | None = None,
    ) -> bytes:
        """One reply from JSON texts. For speed, a result or a batch is copied only once."""
        head = self.reply_fields + more
        if self.payload.get("_reply_q"):  # The queue is shared, so a reply must name its call.
            head = f'"_msg_id":{quote(self.payload["_msg_id"])},{head}'
        start = f'{{{head}"ending":{ending},"failure":{failure},"result":'.encode()
        rest = (b"}",) if items is None else (b',"_items":[', items, b"]}")
        payload = b"".join((start, result, *rest))
        return _wrap(payload) if self.enveloped else payload


def _context_of(payload: dict[str, Any]) -> dict[str, Any]:
    return {
        key.removeprefix(_CONTEXT): decoded(value)
        for key, value in payload.items()
        if key.startswith(_CONTEXT)
    }


def read_context(body: bytes) -> dict[str, Any]:
    """The context of a request, without decoding its arguments. Raises ``ValueError``."""
    payload, _ = unwrap(body, _decode_raw_values)
    return _context_of(payload)


def read_request(body: bytes) -> Incoming:
    """A whole request. Raises ``ValueError`` if there is not even a way to answer it."""
    payload, enveloped = unwrap(body)
    return _incoming(payload, enveloped)


def read_head(body: bytes) -> Incoming:
    """Like ``read_request``, but the context and the arguments are left undecoded.

    An unreadable call is returned too, with a ``refusal``, if its first keys say where to answer.
    """
    try:
        payload, enveloped = unwrap(body, _decode_request_fields)
        return _incoming(payload, enveloped)
    except (ValueError, MemoryError) as error:
        payload, enveloped = _salvage(body)
        refusal = unreadable(payload.get("method"), error)
        if not payload.get("_msg_id"):
            raise ValueError(str(error) or "there is no memory to decode it") from None
    incoming = _incoming(payload, enveloped)
    incoming.refusal = refusal
    return incoming


def unreadable(method: object, error: ValueError | MemoryError) -> Error:
    """The refusal of a request whose decoding has raised this error."""
    name = f"{method or 'the call'!s:.100}"
    if isinstance(error, MemoryError):
        return EncodeError(f"the server has no memory for the arguments of {name}")
    return InvalidArguments(f"the arguments of {name} cannot be read: {error}")


def _incoming(payload: dict[str, Any], enveloped: bool) -> Incoming:
    msg_id = payload.get("_msg_id")
    reply_to = None
    if msg_id:
        queue = payload.get("_reply_q") or msg_id  # The oldest callers have a queue for each call.
        if type(msg_id) is not str or type(queue) is not str:
            raise ValueError("its _msg_id or _reply_q is not text")
        reply_to = queue.encode()
        if len(reply_to) > 255 or len(msg_id) > 255:
            raise ValueError("its _msg_id or _reply_q is too long")
    elif type(payload.get("method")) is not str:
        raise ValueError("it names no method")
    unique_id = payload.get("_unique_id") or msg_id
    unique_id = unique_id[:255] if type(unique_id) is str else None
    return Incoming(payload, enveloped, unique_id, reply_to)


def rewrite(body: bytes, **changes: Any) -> bytes:
    """A request with these keys changed. Raises ``ValueError``.

    The other values keep their text, so the request does not grow past a limit that it has met.
    """
    payload, enveloped = unwrap(body, _decode_raw_values)
    members = [f"{_encode(key)}:{_encode(value)}" for key, value in (payload | changes).items()]
    text = "{" + ",".join(members) + "}"
    if enveloped:
        text = _ENVELOPE.decode() + _encode(text) + "}"
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes JSON's escape for it.


def _encode(value: Any) -> str:
    if type(value) is msgspec.Raw:
        return bytes(value).decode()
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
