"""Which method a request names. No I/O, threads or clock."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from pyamqprpc._errors import ConfigError, NoSuchMethod, UnsupportedVersion
from pyamqprpc._rpc import contract, versions
from pyamqprpc._rpc.contract import Api, ErrorClasses, Mark
from pyamqprpc._rpc.wire import PING

from .method import Method

Scope = tuple[str | None, tuple[int, ...]]  # a namespace and a version


class Dispatcher:
    """The first endpoint with the namespace, a version that fits and the method wins."""

    def __init__(
        self, endpoints: Iterable[object], version: Any, namespace: Any, raises: Any
    ) -> None:
        expected = contract.error_classes(raises)
        self._scopes: list[tuple[Scope, dict[str, Method]]] = []
        for endpoint in endpoints:
            by_scope: dict[Scope, dict[str, Method]] = {}
            for method, mark in _methods(endpoint, expected):
                for scope in _scopes(endpoint, mark, version, namespace):
                    by_scope.setdefault(scope, {})[method.name] = method
            if not by_scope:
                kind = type(endpoint).__name__
                raise ConfigError(f"the endpoint {kind} has no method marked with @rpc")
            self._scopes += by_scope.items()
        if not self._scopes:
            raise ConfigError("serve needs an endpoint: an object with @rpc methods")
        self.names = {name for _, methods in self._scopes for name in methods}
        self.ping = Method(PING, lambda: "pong", Mark(idempotent=True, raises=()), ())

    def find(self, payload: dict[str, Any]) -> Method:
        """The messages of the errors are oslo's, which callers may be matching."""
        name, namespace = payload.get("method"), payload.get("namespace")
        version = payload.get("version", "1.0")
        wanted = (1, 0, 0) if version == "1.0" else versions.parse(version)
        fits = False
        for (own_namespace, own), methods in self._scopes:
            if wanted and own_namespace == namespace and own[0] == wanted[0] and wanted <= own:
                if type(name) is str and name in methods:
                    return methods[name]
                fits = True
        if name == PING:
            return self.ping
        if fits:
            raise NoSuchMethod(f"Endpoint does not support RPC method {name!s:.100}")
        raise UnsupportedVersion(
            f"Endpoint does not support RPC version {version!s:.20}. "
            f"Attempted method: {name!s:.100}"
            + ("" if namespace is None else f" in namespace {namespace!r:.100}")
        )


def _methods(endpoint: object, expected: ErrorClasses) -> Iterator[tuple[Method, Mark]]:
    if isinstance(endpoint, type):
        raise ConfigError(f"serve needs an instance of {endpoint.__name__}, not the class")
    kind = type(endpoint)
    for name in dir(endpoint):
        member = inspect.getattr_static(endpoint, name, None)  # runs no property
        mark = (
            contract.contract_mark(kind, name) if Api in kind.__mro__ else contract.mark_of(member)
        )
        if mark is None:
            continue
        if any(
            member is defined and _is_abstract(owner, member) for owner, defined in mark.definitions
        ):
            assert mark.owner
            raise ConfigError(f"{kind.__name__} does not override {mark.owner.__name__}.{name}")
        method = Method(name, getattr(endpoint, name), mark, expected)
        method.note_layers(member)
        yield method, mark


def _is_abstract(owner: type, member: object) -> bool:
    """Whether it belongs to a ``Protocol``, or has no body but ``...`` or ``pass``."""
    steps = dis.get_instructions([*contract.layers(member)][-1])
    is_empty = all(
        step.opname in ("RESUME", "NOP", "RETURN_VALUE")
        or ("CONST" in step.opname and step.argval is None)
        for step in steps
    )
    return is_empty or getattr(owner, "_is_protocol", False)


def _scopes(endpoint: object, mark: Mark, version: Any, namespace: Any) -> Iterator[Scope]:
    """Where a method is offered: as its endpoint says, and as each of its contracts does."""
    found = [
        (getattr(endpoint, "rpc_namespace", namespace), getattr(endpoint, "rpc_version", None))
    ]
    for owner, _ in mark.definitions:  # one endpoint may implement contracts that differ in these
        found.append(
            (getattr(owner, "rpc_namespace", namespace), getattr(owner, "rpc_version", None))
        )
    for own_namespace, own_version in found:
        versions.check_scope(own_version or version, own_namespace)
        yield own_namespace, versions.parse(own_version or version) or (1, 0, 0)
