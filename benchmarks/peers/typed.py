"""pyamqprpc with a contract, whose ports are dataclasses."""

from contextlib import contextmanager
from dataclasses import dataclass
from uuid import UUID

import pydantic

import pyamqprpc

THREAD_SAFE = True


@dataclass
class FixedIp:
    subnet_id: UUID
    ip_address: str


@dataclass
class Binding:
    host: str
    vif_type: str
    port_filter: bool


@dataclass
class Port:
    id: UUID
    network_id: UUID
    device_id: UUID
    name: str
    mac_address: str
    admin_state_up: bool
    mtu: int
    revision_number: int
    load: float
    qos_policy_id: UUID | None
    security_groups: list[UUID]
    tags: list[str]
    fixed_ips: list[FixedIp]
    binding: Binding


class Echo(pyamqprpc.Api):
    @pyamqprpc.rpc
    def echo(self, value: list[Port]) -> list[Port]:
        return value


convert = pydantic.TypeAdapter(list[Port]).validate_python


def serve(url):
    bus = pyamqprpc.connect(url)
    return bus, bus.serve("echo", Echo())


@contextmanager
def connect(url, context=None):
    with pyamqprpc.connect(url) as bus:
        client = bus.client("echo", context=context)
        yield lambda value: client.call(Echo.echo, value)
