"""Which method a request names, and whether it may call it. No I/O, threads or clock."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from pyamqprpc._errors import ConfigError, InvalidArguments, NoSuchMethod, UnsupportedVersion
from pyamqprpc._rpc import versions
from pyamqprpc._rpc.wire import PING

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "_pyamqprpc_idempotent"
_LAZY = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


@overload
def rpc(method: F, /) -> F: ...
@overload
def rpc(*, idempotent: bool = False) -> Callable[[F], F]: ...
def rpc(method: Any = None, /, *, idempotent: bool = False) -> Any:
    """Mark a method as callable over RPC.

    Say ``idempotent=True`` if running it twice does no harm. A call is then run again when its
    server dies, instead of failing with :class:`ServerLost`.
    """

    def mark(target: Any) -> Any:
        function = getattr(target, "__func__", target)  # inside a staticmethod or classmethod
        if not callable(function):
            raise ConfigError(f"write @rpc or @rpc(idempotent=True), not rpc({target!r:.80})")
        if any(is_lazy(function) for is_lazy in _LAZY):
            raise ConfigError(f"{function.__name__} must return its result: no async, no yield")
        setattr(function, _MARK, bool(idempotent))
        return target

    return mark if method is None else mark(method)


class Method:
    def __init__(self, name: str, function: Callable[..., Any], idempotent: bool) -> None:
        self.name = name
        self.function = function
        self.idempotent = idempotent
        # A decorator may add or supply arguments, so it is the outermost signature that counts.
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise ConfigError(f"{name} has a positional-only parameter, but RPC passes keywords")
        self._required = {p.name for p in named if p.default is p.empty}
        self._allowed = {p.name for p in named}
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def check(self, args: object) -> None:
        if type(args) is not dict:
            raise InvalidArguments(f"the arguments of {self.name} must be a JSON object")
        names = args.keys()
        if names >= self._required and (self._takes_any or names <= self._allowed):
            return
        unknown = set() if self._takes_any else names - self._allowed
        faults = [f"got an unexpected argument {name!r:.80}" for name in sorted(unknown)[:3]]
        faults += [f"is missing the argument {name!r}" for name in sorted(self._required - names)]
        raise InvalidArguments(f"{self.name}() {' and '.join(faults)}")


class Dispatcher:
    """The first endpoint with the namespace, a version that fits and the method wins."""

    def __init__(
        self, endpoints: Iterable[object], version: Any, namespace: Any, raises: Any = ()
    ) -> None:
        self._endpoints: list[tuple[str | None, tuple[int, ...], dict[str, Method]]] = []
        for endpoint in endpoints:
            own_version = getattr(endpoint, "rpc_version", None) or version
            own_namespace = getattr(endpoint, "rpc_namespace", namespace)
            versions.check_scope(own_version, own_namespace)
            parsed = versions.parse(own_version) or (1, 0, 0)
            self._endpoints.append((own_namespace, parsed, _methods(endpoint)))
        if not self._endpoints:
            raise ConfigError("serve needs an endpoint: an object with @rpc methods")
        self.names = {name for _, _, methods in self._endpoints for name in methods}
        self._ping = Method(PING, lambda: "pong", idempotent=True)

    def find(self, payload: dict[str, Any]) -> Method:
        """The messages of the errors are oslo's, which callers may be matching."""
        name, namespace = payload.get("method"), payload.get("namespace")
        version = payload.get("version", "1.0")
        wanted = (1, 0, 0) if version == "1.0" else versions.parse(version)
        fits = False
        for own_namespace, own, methods in self._endpoints:
            if wanted and own_namespace == namespace and own[0] == wanted[0] and wanted <= own:
                if type(name) is str and name in methods:
                    return methods[name]
                fits = True
        if name == PING:
            return self._ping
        if fits:
            raise NoSuchMethod(f"Endpoint does not support RPC method {name!s:.100}")
        raise UnsupportedVersion(
            f"Endpoint does not support RPC version {version!s:.20}. "
            f"Attempted method: {name!s:.100}"
            + ("" if namespace is None else f" in namespace {namespace!r:.100}")
        )


def _methods(endpoint: object) -> dict[str, Method]:
    if isinstance(endpoint, type):
        raise ConfigError(f"serve needs an instance of {endpoint.__name__}, not the class")
    methods = {}
    for name in dir(endpoint):
        member = inspect.getattr_static(endpoint, name, None)  # runs no property
        if isinstance(member, (staticmethod, classmethod)) or inspect.ismethod(member):
            member = member.__func__
        idempotent = inspect.getattr_static(member, _MARK, None)
        if isinstance(idempotent, bool):
            methods[name] = Method(name, getattr(endpoint, name), idempotent)
    if not methods:
        raise ConfigError(f"the endpoint {type(endpoint).__name__} has no method marked with @rpc")
    return methods
