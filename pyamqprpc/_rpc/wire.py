"""oslo.messaging's wire format, and that of its ancestors. No I/O, threads or clock."""

import contextlib
import json
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from pyamqprpc import _json
from pyamqprpc._errors import (
    EncodeError,
    Error,
    InvalidArguments,
    NoSuchMethod,
    RemoteError,
    ServerLost,
    Unavailable,
    UnsupportedVersion,
)

PING = "oslo_rpc_server_ping"
HEAD_BYTES = 220  # the most that `request` puts around a tail

_ENVELOPE = '{"oslo.version":"2.0","oslo.message":'
_CONTEXT = "_context_"
_DISPATCHER = "oslo_messaging.rpc.dispatcher"
_VERDICT = "pyamqprpc"  # our own key in a failure: the class to raise, whatever oslo would make
_VERDICTS: dict[str, type[Error]] = {
    error.__name__: error
    for error in (
        EncodeError,
        InvalidArguments,
        NoSuchMethod,
        ServerLost,
        Unavailable,
        UnsupportedVersion,
    )
}
_OSLO_VERDICTS = {
    (_DISPATCHER, "NoSuchMethod"): "NoSuchMethod",
    (_DISPATCHER, "UnsupportedVersion"): "UnsupportedVersion",
    ("oslo.messaging.rpc.dispatcher", "NoSuchMethod"): "NoSuchMethod",
    ("oslo.messaging.rpc.dispatcher", "UnsupportedVersion"): "UnsupportedVersion",
}


def unwrap(body: bytes) -> tuple[dict[str, Any], bool]:
    """The payload, and whether it came in an envelope. Raises ``ValueError``."""
    payload = _json.loads(body.decode())
    enveloped = type(payload) is dict and "oslo.message" in payload
    if enveloped:
        if payload.get("oslo.version") != "2.0" or type(payload["oslo.message"]) is not str:
            raise ValueError("its envelope is not of version 2.0")
        payload = _json.loads(payload["oslo.message"])
    if type(payload) is not dict:
        raise ValueError("it is not a JSON object")
    return payload, enveloped


def wrap(payload: str, enveloped: bool) -> bytes:
    return (f'{_ENVELOPE}"{_escape(payload)}"}}' if enveloped else payload).encode()


def _escape(text: str) -> str:
    """JSON text as the inside of a JSON string. It is printable ASCII, so this is all it takes."""
    return text.replace("\\", "\\\\").replace('"', '\\"')


# The caller's side


def fields(values: Mapping[str, Any]) -> str:
    """The optional keys of a request, as text to splice in."""
    return "".join(
        f"{quote(key)}:{json.dumps(value)}," for key, value in values.items() if value is not None
    )


def context_fields(context: Mapping[str, Any], where: str) -> str:
    return "".join(
        f"{quote(_CONTEXT + key)}:{_json.dumps(value, f'{where}: context entry {key}')},"
        for key, value in context.items()
    )


def tail(method: str, args: dict[str, Any], more: str, enveloped: bool, where: str) -> bytes:
    """All of a request but its ids, which change when it is sent again."""
    try:
        encoded = _json.dumps(args, where, _json.MAX_DEPTH + 1)
    except EncodeError:
        for name, value in args.items():
            _json.dumps(value, f"{where}: argument {name}")
        raise
    text = f'{more}"method":{quote(method)},"args":{encoded}}}'
    return (_escape(text) + '"}' if enveloped else text).encode()


_CAST_HEAD = '{"_unique_id":"%b",'
_CALL_HEAD = '{"_unique_id":"%b","_msg_id":"%b","_reply_q":"%b",'
_HEADS = {
    (is_call, enveloped): (_ENVELOPE + quote(head)[:-1] if enveloped else head).encode()
    for is_call, head in ((False, _CAST_HEAD), (True, _CALL_HEAD))
    for enveloped in (False, True)
}


def request(tail: bytes, enveloped: bool, *ids: bytes) -> bytes:
    """``ids`` are the unique id and, for a call, the message id and the reply queue."""
    return _HEADS[len(ids) > 1, enveloped] % ids + tail


def read_failure(failure: object, where: str) -> Error:
    """Nothing that a failure names is imported or built: it only picks from our own classes."""
    try:
        detail = _json.loads(failure) if isinstance(failure, str) else None
    except ValueError:
        detail = None
    if not isinstance(detail, dict):
        return RemoteError("Exception", f"an unreadable failure: {failure!r:.200}", "", where)
    name, message = str(detail.get("class")), str(detail.get("message", ""))
    verdict = detail.get(_VERDICT) or _OSLO_VERDICTS.get((str(detail.get("module")), name))
    if error := _VERDICTS.get(str(verdict)):
        return error(f"{where}: {message}")
    lines = detail.get("tb")
    text = "".join(map(str, lines)) if isinstance(lines, list) else str(lines or "")
    return RemoteError(name, message, text, where)


# The server's side


@dataclass(slots=True)
class Incoming:
    payload: dict[str, Any]
    enveloped: bool
    unique_id: str | None
    reply_to: bytes | None  # None for a cast

    @property
    def context(self) -> dict[str, Any]:
        return {
            key[len(_CONTEXT) :]: value
            for key, value in self.payload.items()
            if key.startswith(_CONTEXT)
        }

    @property
    def monitor_timeout(self) -> float | None:
        seconds = self.payload.get("_timeout")
        return seconds if type(seconds) in (int, float) and 0 < seconds < 1e9 else None  # type: ignore[operator]

    def replies(self, result: str = "null", failure: str | None = None) -> list[bytes]:
        """The final answer, from an encoded result or failure.

        Callers too old to send ``_timeout`` ignore a result in the ending message, so theirs
        goes ahead of it.
        """
        encoded = "null" if failure is None else quote(failure)
        if "_timeout" in self.payload or result == encoded == "null":
            return [self._reply(result, encoded, "true")]
        return [self._reply(result, encoded, "false"), self._reply("null", "null", "true")]

    def heartbeat(self) -> bytes:
        return self._reply("null", "null", "false")

    def _reply(self, result: str, failure: str, ending: str) -> bytes:
        shared = self.payload.get("_reply_q")
        msg_id = f'"_msg_id":{quote(self.payload["_msg_id"])},' if shared else ""
        payload = f'{{{msg_id}"ending":{ending},"failure":{failure},"result":{result}}}'
        return wrap(payload, self.enveloped)


def read_request(body: bytes) -> Incoming:
    """Raises ``ValueError`` if there is not even a way to answer it."""
    payload, enveloped = unwrap(body)
    msg_id, unique_id, reply_to = payload.get("_msg_id"), payload.get("_unique_id"), None
    if msg_id:
        queue = payload.get("_reply_q") or msg_id
        if type(msg_id) is not str or type(queue) is not str:
            raise ValueError("its _msg_id or _reply_q is not text")
        reply_to = queue.encode()
        if len(reply_to) > 255 or len(msg_id) > 255:
            raise ValueError("its _msg_id or _reply_q is too long")
    elif type(payload.get("method")) is not str:
        raise ValueError("it names no method")
    unique_id = unique_id or msg_id
    return Incoming(
        payload, enveloped, unique_id[:255] if type(unique_id) is str else None, reply_to
    )


def verdict(error: Error) -> str:
    """The failure for a request that this server did not run, named as oslo would name it."""
    kind = type(error).__name__
    name, module = kind, "pyamqprpc"
    if isinstance(error, (NoSuchMethod, UnsupportedVersion)):
        module = _DISPATCHER
    elif isinstance(error, InvalidArguments):
        name, module = "TypeError", "builtins"
    return _failure(name, module, str(error), [], [str(error)], {}, kind)


def failure(error: BaseException, room: int | None = None) -> str:
    """The failure for what a method raised, with each text cut to ``room`` if that is given."""
    message, lines = _printed(error), traceback.format_exception(error)
    # oslo's callers build the exception anew from these two.
    args, kwargs = [_plain(arg) for arg in error.args], {}
    with contextlib.suppress(Exception):  # most have none, and any may be something else
        kwargs = {str(key): _plain(value) for key, value in error.kwargs.items()}  # type: ignore[attr-defined]
    if room is not None:
        message = message[:room]
        lines, args, kwargs = ["".join(lines)[:room]], [message], {}
    kind = type(error)
    return _failure(kind.__name__, kind.__module__, message, lines, args, kwargs, "RemoteError")


def _plain(value: object) -> object:
    try:
        _json.dumps(value, "")
    except EncodeError:
        return _printed(value)
    return value


def _printed(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return "(its text cannot be printed)"


def _failure(
    name: str, module: str, message: str, tb: list[str], args: object, kwargs: object, kind: str
) -> str:
    detail = {"class": name, "module": module, "message": message, "tb": tb}
    return json.dumps({**detail, "args": args, "kwargs": kwargs, _VERDICT: kind})
