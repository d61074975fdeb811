"""What the service, its callers and its agents share. It does not import Django."""

from dataclasses import dataclass
from typing import Protocol
from uuid import UUID

from pyamqprpc import Api, rpc


@dataclass
class DeviceInfo:
    id: UUID
    name: str
    site_id: int


class SiteNotFound(LookupError): ...


class Fleet(Api, Protocol):
    @rpc(raises=[SiteNotFound])
    def add_device(self, name: str, site_id: int) -> DeviceInfo: ...
