"""Which method a request names. No I/O, threads or clock."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pyamqprpc._errors import ConfigError, NoSuchMethod, UnsupportedVersion
from pyamqprpc._rpc import contract, versions
from pyamqprpc._rpc.contract import ErrorClasses, Mark
from pyamqprpc._rpc.wire import PING

from .method import Method

#: The version of a request or an endpoint that names none.
_DEFAULT_VERSION = (1, 0, 0)


class MethodScope(NamedTuple):
    """Where a method is offered."""

    namespace: str | None
    version: tuple[int, ...]


class Dispatcher:
    """Finds the method that a request names, among the endpoints of one server.

    The first endpoint with the namespace, a version that fits and the method wins. It never
    changes, so any thread may use it.
    """

    def __init__(
        self, endpoints: Iterable[object], version: Any, namespace: Any, raises: Any
    ) -> None:
        expected = contract.error_classes(raises)
        #: The methods by name in each scope of each endpoint, in the order of the endpoints.
        self._scopes: list[tuple[MethodScope, dict[str, Method]]] = []
        for endpoint in endpoints:
            by_scope: dict[MethodScope, dict[str, Method]] = {}
            for method, mark in _methods(endpoint, expected):
                for scope in _scopes(endpoint, mark, version, namespace):
                    by_scope.setdefault(scope, {})[method.name] = method
            if not by_scope:
                kind = type(endpoint).__name__
                raise ConfigError(
                    f"the endpoint {kind} has no method marked with @rpc. A decorator above the "
                    "mark hides it unless it uses functools.wraps"
                )
            self._scopes += by_scope.items()
        if not self._scopes:
            raise ConfigError("serve needs an endpoint: an object with @rpc methods")
        #: The names of all methods, in whatever scope.
        self.names = {name for _, methods in self._scopes for name in methods}
        #: The method that answers a ping, unless an endpoint has its own.
        self.ping = Method(PING, lambda: "pong", Mark(idempotent=True, raises=()), ())

    def find(self, payload: dict[str, Any]) -> Method:
        """The method for a request. The errors have oslo's messages, which callers may match."""
        name = payload.get("method")
        namespace = payload.get("namespace")
        version = payload.get("version", "1.0")
        # For speed, the usual version is not parsed.
        wanted = _DEFAULT_VERSION if version == "1.0" else versions.parse(version)
        has_scope = False
        for (own_namespace, offered), methods in self._scopes:
            if own_namespace != namespace or wanted is None:
                continue
            # A version serves the requests for itself and for earlier ones of its major version.
            if wanted[0] == offered[0] and wanted <= offered:
                if type(name) is str and name in methods:
                    return methods[name]
                has_scope = True
        if name == PING:
            return self.ping
        if has_scope:
            raise NoSuchMethod(f"Endpoint does not support RPC method {name!s:.100}")
        message = (
            f"Endpoint does not support RPC version {version!s:.20}. "
            f"Attempted method: {name!s:.100}"
        )
        if namespace is not None:
            message += f" in namespace {namespace!r:.100}"
        raise UnsupportedVersion(message)


def _methods(endpoint: object, expected: ErrorClasses) -> Iterator[tuple[Method, Mark]]:
    if isinstance(endpoint, type):
        raise ConfigError(f"serve needs an instance of {endpoint.__name__}, not the class")
    cls = type(endpoint)
    is_api = contract.is_api(cls)
    for name in dir(endpoint):
        member = inspect.getattr_static(endpoint, name, None)  # This runs no property.
        mark = contract.contract_mark(cls, name) if is_api else contract.mark_of(member)
        if mark is None:
            continue
        is_assigned = name in getattr(endpoint, "__dict__", ())
        if mark.owner and not is_assigned and not contract.is_implemented(cls, name):
            raise ConfigError(f"{cls.__name__} does not override {mark.owner.__name__}.{name}")
        yield Method(name, getattr(endpoint, name), mark, expected, member), mark


def _scopes(endpoint: object, mark: Mark, version: Any, namespace: Any) -> Iterator[MethodScope]:
    """Where a method is offered: as its endpoint says, and as each of its contracts does.

    One endpoint may implement contracts that differ in their namespaces and versions.
    """
    contracts = [owner for owner, _ in mark.definitions]
    for source in (endpoint, *contracts):
        own_namespace = getattr(source, "rpc_namespace", namespace)
        own_version = getattr(source, "rpc_version", None) or version
        versions.check_scope(own_version, own_namespace)
        yield MethodScope(own_namespace, versions.parse(own_version) or _DEFAULT_VERSION)
