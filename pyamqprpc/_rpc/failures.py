"""Errors on the wire, in oslo.messaging's format. No I/O, threads or clock.

Nothing that a failure names is ever imported. It only picks from our own classes, or from those
that the caller has listed.

A *failure* is the JSON text of an error. A *verdict* is a failure that the server itself reports,
such as ``NoSuchMethod``, as against one that a method has raised.
"""

import contextlib
import functools
import json
import traceback
import types
from typing import Any

from pyamqprpc import _errors
from pyamqprpc._base import exact_json
from pyamqprpc._errors import EncodeError, Error, RemoteError, original_of

from .contract import ErrorClasses

_DISPATCHER = "oslo_messaging.rpc.dispatcher"
#: Our own key in a failure. It names the class that our callers raise, whatever oslo's would.
_VERDICT = "pyamqprpc"
#: The errors that a server can report of itself, by the name that it puts under that key.
_VERDICTS: dict[str, type[Error]] = {
    error.__name__: error
    for error in (
        _errors.CallTimeout,
        _errors.ConnectionLost,
        _errors.EncodeError,
        _errors.InvalidArguments,
        _errors.NoSuchMethod,
        _errors.Overloaded,
        _errors.ServerLost,
        _errors.Unavailable,
        _errors.UnsupportedVersion,
    )
}
#: The same for an oslo server, by the module and the class of its failure.
_OSLO_VERDICTS = {
    (module, name): name
    for module in (_DISPATCHER, "oslo.messaging.rpc.dispatcher")
    for name in ("NoSuchMethod", "UnsupportedVersion")
}
#: oslo's callers add this to the class and the module of an error that they rebuild.
_REMOTE = "_Remote"


# The server's side


def verdict(error: Error) -> str:
    """The failure for an error of the server itself, with the class that oslo would give it."""
    name = type(error).__name__
    module = "pyamqprpc"
    if isinstance(error, (_errors.NoSuchMethod, _errors.UnsupportedVersion)):
        module = _DISPATCHER
    elif isinstance(error, _errors.InvalidArguments):
        name = "TypeError"
        module = "builtins"
    detail = {
        "class": name,
        "module": module,
        "message": str(error),
        "tb": [],
        "args": [str(error)],
        "kwargs": {},
        _VERDICT: type(error).__name__,
    }
    return json.dumps(detail)


def unwrap_expected(error: BaseException) -> BaseException | None:
    """The error that oslo's ``@expected_exceptions`` has wrapped, if this is such a wrapper."""
    if _full_name(type(error)) == [_DISPATCHER, "ExpectedException"]:
        return error.exc_info[1]  # type: ignore[attr-defined, no-any-return]
    return None


def describe(error: BaseException, expected: bool = False, room: int | None = None) -> str:
    """The failure for what a method raised, with each text cut to ``room`` if that is given."""
    relayed = _relayed(error)
    detail = _describe_remote(relayed) if relayed else _describe_local(error, expected)
    lines = []
    if not expected:
        if relayed and relayed.traceback:
            lines += [relayed.traceback, "\nThat error was passed on here:\n\n"]
        lines += traceback.format_exception(error)
    if room is not None:
        message = detail["message"][:room]
        lines = ["".join(lines)[:room]]
        detail |= {"message": message, "args": [message], "kwargs": {}, "attrs": {}, "bases": []}
    return json.dumps({**detail, "tb": lines, _VERDICT: "RemoteError"})


def summary(error: BaseException) -> str:
    """One line about an error, for a log or a parked cast."""
    return f"{type(error).__name__}: {_printed(error):.300}"


def _relayed(error: BaseException) -> RemoteError | None:
    """The failure of a nested call, if the method has only let that pass."""
    if type(error) is RemoteError:
        return error
    cause = error.__cause__
    if isinstance(cause, RemoteError) and original_of(cause).rebuilt_as == id(type(error)):
        return cause
    if _full_name(type(error)) == ["oslo_messaging.rpc.client", "RemoteError"]:
        attributes = vars(error)
        return RemoteError(str(attributes.get("exc_type")), str(attributes.get("value")))
    return None


def _describe_remote(error: RemoteError) -> dict[str, Any]:
    return {
        "class": error.exc_type,
        "module": error.module,
        "message": error.message,
        "args": list(map(_plain, error.exc_args)),
        "kwargs": {key: _plain(value) for key, value in error.exc_kwargs.items()},
        "bases": original_of(error).bases,
        "attrs": original_of(error).attributes,
    }


def _describe_local(error: BaseException, expected: bool) -> dict[str, Any]:
    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    message = _printed(error)
    if kinds[0].__module__.endswith(_REMOTE) and len(kinds) > 1:
        # An oslo caller has rebuilt this error, as a subclass that adds a traceback to its text.
        # We describe the original.
        del kinds[0]
        message = message.partition("\nTraceback (most recent call last):")[0].removesuffix("\n")

    # oslo's callers build the exception anew from its args and its kwargs. Most errors have no
    # kwargs, and any may use that name for something else.
    kwargs = {}
    with contextlib.suppress(Exception):
        given = error.kwargs  # type: ignore[attr-defined]
        kwargs = {str(key): _plain(value) for key, value in given.items()}

    attributes = dict(vars(error))
    for name in _slots(type(error)):
        value = getattr(error, name, None)
        if value is not None:
            attributes[name] = value
    return {
        "class": kinds[0].__name__,
        "module": kinds[0].__module__,
        "message": message,
        "args": list(map(_plain, error.args)),
        "kwargs": kwargs,
        "bases": list(map(_full_name, kinds[1:])),
        "attrs": {
            name: _plain(value)
            for name, value in attributes.items()
            if expected or not name.startswith("_")
        },
    }


def _full_name(kind: type) -> list[str]:
    """The module and the name of a class, as a failure has them."""
    return [kind.__module__, kind.__name__]


def _slots(kind: type) -> set[str]:
    """The attributes of a class's instances that are not in their ``__dict__``."""
    return {
        name
        for base in kind.__mro__
        if base is OSError or base.__module__ != "builtins"
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _plain(value: object) -> object:
    """The value itself if JSON can hold it, and otherwise its text."""
    try:
        exact_json.dumps(value, "")
    except EncodeError:
        return _printed(value)
    return value


def _printed(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return "(its text cannot be printed)"


# The caller's side


def read(failure: object, where: str) -> Error:
    """The error that a failure stands for. It raises nothing, whatever a peer has sent."""
    try:
        detail = exact_json.loads(failure) if isinstance(failure, str) else None
    except ValueError:
        detail = None
    if not isinstance(detail, dict):
        return RemoteError("Exception", f"an unreadable failure: {failure!r:.200}", "", where)

    def field(key: str, kind: type) -> Any:
        """The member of the failure, or an empty one if it is missing or has another type."""
        return detail[key] if type(detail.get(key)) is kind else kind()

    name = str(detail.get("class"))
    module = field("module", str)
    message = str(detail.get("message", ""))
    verdict_name = detail.get(_VERDICT) or _OSLO_VERDICTS.get((module, name))
    verdict_class = _VERDICTS.get(str(verdict_name))
    if verdict_class:
        return verdict_class(f"{where}: {message}")

    lines = detail.get("tb") or []
    if not isinstance(lines, list):
        lines = [lines]
    error = RemoteError(name, message, "".join(map(str, lines)), where)
    error.module = module
    error.exc_args = tuple(field("args", list))
    error.exc_kwargs = field("kwargs", dict)
    original = original_of(error)
    original.bases = field("bases", list)
    original.attributes = field("attrs", dict)
    return error


def rebuild(remote: RemoteError, listed: ErrorClasses) -> BaseException:
    """The listed class nearest to what was raised, or else ``remote`` itself.

    It runs users' code, such as a ``__str__``, so the I/O thread must not call it.
    """
    nearest_first = [[remote.module, remote.exc_type], *original_of(remote).bases]
    matches = (kind for name in nearest_first for kind in listed if name == _full_name(kind))
    for kind in matches:
        try:
            error = _build(kind, remote)
            if _printed(error) != remote.message:
                error = _build(_with_fixed_text(kind), remote)  # type: ignore[arg-type]
        except TypeError:
            continue  # An exception group cannot be made without its constructor's arguments.
        error.__cause__ = remote
        original_of(remote).rebuilt_as = id(type(error))
        return error
    return remote


def _build(kind: type[BaseException], remote: RemoteError) -> BaseException:
    """Make the error without running the ``__new__``, ``__init__`` or setters of a user's class."""
    builtin: Any = OSError
    if not issubclass(kind, OSError):
        builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin.__new__(kind)
    BaseException.__init__(error, *remote.exc_args)

    attributes = original_of(remote).attributes
    if not attributes and remote.exc_kwargs:
        # An oslo server sends no attributes, but OpenStack's errors keep theirs in `kwargs`.
        attributes = {"kwargs": remote.exc_kwargs}
    slots = _slots(kind)
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(error, name, value)
        elif not name.startswith("__") and not callable(getattr(kind, name, None)):
            vars(error)[name] = value
    return error


@functools.cache
def _with_fixed_text(kind: type[BaseException]) -> type[BaseException]:
    """A subclass that prints the original's message, for a class that would print another."""

    def text(error: BaseException) -> str:
        cause = error.__cause__
        return cause.message if isinstance(cause, RemoteError) else repr(error.args)

    def reduce(error: BaseException) -> tuple[Any, ...]:
        return rebuild, (error.__cause__, (kind,))

    members = {"__module__": kind.__module__, "__str__": text, "__reduce__": reduce}
    return type(kind.__name__, (kind,), members)
