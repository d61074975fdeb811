"""What the server and its agents share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol
from uuid import UUID

from pyamqprpc import Api, Request, rpc

EXCHANGE = "example"


@dataclass
class Port:
    id: UUID
    name: str
    host: str | None
    group_id: str


@dataclass
class PortConfig:
    name: str
    group: str | None
    open_ports: list[int]


class PortNotFound(LookupError): ...


class Network(Api, Protocol):
    @rpc
    def create_port(self, name: str, group_id: str) -> Port: ...

    @rpc(idempotent=True, raises=[PortNotFound])
    def bind_port(self, port_id: UUID, host: str) -> Port: ...

    @rpc(raises=[PortNotFound])
    def delete_port(self, port_id: UUID) -> None: ...

    @rpc
    def list_ports(self) -> Iterator[Port]: ...


@contextmanager
def add_token(request: Request) -> Iterator[None]:
    request.context["token"] = os.environ["NETWORK_TOKEN"]
    yield
