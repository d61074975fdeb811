"""``@rpc`` and ``Api``: the marks on methods, and what they say. No I/O, threads or clock."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar, overload

from pyamqprpc._errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])
ErrorClasses = tuple[type[BaseException], ...]

_MARK = "_pyamqprpc_mark"


@dataclass(frozen=True, eq=False)
class Mark:
    """What ``@rpc`` has said of a method. The last three are set for a method of an ``Api``."""

    idempotent: bool
    raises: ErrorClasses
    owner: type | None = None  # the class that defines it
    name: str = ""
    definitions: tuple[tuple[type, Any], ...] = ()  # those with a mark, from the most derived


@overload
def rpc(method: F, /) -> F: ...
@overload
def rpc(
    *, idempotent: bool = False, raises: Iterable[type[BaseException]] = ()
) -> Callable[[F], F]: ...
def rpc(
    method: Any = None, /, *, idempotent: bool = False, raises: Iterable[type[BaseException]] = ()
) -> Any:
    """Mark a method as callable over RPC.

    :param idempotent: Running it twice does no harm. A call is then run again when its server
        dies, instead of failing with :class:`ServerLost`.
    :param raises: The errors that are part of its job. The server logs no traceback for them and
        parks no cast, and callers that use the :class:`Api` get them back as these classes.
    """
    mark = Mark(bool(idempotent), error_classes(raises))

    def apply(target: Any) -> Any:
        function = _function(target)
        if not callable(function) and not hasattr(function, "__get__"):
            raise ConfigError(f"write @rpc or @rpc(idempotent=True), not rpc({target!r:.80})")
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{function.__name__} runs on a thread, so it cannot be async")
        setattr(function, _MARK, mark)
        return target

    return apply if method is None else apply(method)


class Api(Protocol):
    """The base of a contract, a class that callers and servers share.

    Its ``@rpc`` methods are checked and converted by their annotations. A server overrides them,
    and a caller names them: ``client.call(Network.bind_port, port_id, host="h1")``. Write
    ``class Network(Api, Protocol)``, so that type checkers accept the empty bodies.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, member in vars(cls).items():
            if mark := contract_mark(cls, name):
                with contextlib.suppress(AttributeError):  # then only the base's can be named
                    setattr(_function(member), _MARK, mark)


def contract_mark(cls: type, name: str) -> Mark | None:
    """The mark of a method of an ``Api``. An override inherits it, and may add to it."""
    found = [
        (base, member, mark)
        for base in cls.__mro__
        if (mark := mark_of(member := vars(base).get(name)))
        and mark.owner in (None, base)  # otherwise the mark was inherited
    ]
    if not found:
        return None
    return replace(
        found[0][2],
        idempotent=any(mark.idempotent for _, _, mark in found),
        raises=tuple(dict.fromkeys(kind for _, _, mark in found for kind in mark.raises)),
        owner=found[0][0],
        name=name,
        definitions=tuple((base, member) for base, member, _ in found),
    )


def mark_of(member: object) -> Mark | None:
    """The mark on a class's attribute, or on a function that it wraps. It runs no property."""
    for layer in layers(member):
        if isinstance(mark := inspect.getattr_static(layer, _MARK, None), Mark):
            return mark
    return None


def layers(member: Any) -> Iterator[Any]:
    """A class's attribute, and then each function that its decorators wrap, outermost first."""
    for _ in range(100):  # `__wrapped__` may run in a circle
        member = _function(member)
        yield member
        inner = inspect.getattr_static(member, "__wrapped__", None)
        if inner is None and hasattr(type(member), "__get__") and not inspect.isfunction(member):
            # A decorator class that does not use `wraps` still keeps its function somewhere.
            kept = list(filter(inspect.isfunction, getattr(member, "__dict__", {}).values()))
            inner = kept[0] if len(kept) == 1 else None
        if not callable(inner):
            return
        member = inner


def error_classes(classes: Any) -> ErrorClasses:
    """Check a ``raises`` option. A single class is taken for a list of one."""
    listed = tuple(classes) if isinstance(classes, Iterable) else (classes,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in listed):
        raise ConfigError(f"raises must be a list of exception classes, not {classes!r:.80}")
    return listed


def _function(member: Any) -> Any:
    is_wrapped = isinstance(member, (staticmethod, classmethod)) or inspect.ismethod(member)
    return member.__func__ if is_wrapped else member
