"""Exchanges, queues and the broker's refusals, as plain values."""

from collections.abc import Mapping
from typing import NamedTuple

ACCESS_REFUSED, NOT_FOUND, RESOURCE_LOCKED, PRECONDITION_FAILED = 403, 404, 405, 406
# Codes of our own. The second is for a limit on channels, consumers or queues, which may pass.
LINK_LOST, AT_LIMIT = 0, 1

#: The exchange for notices, the small messages by which buses ask each other to bind or resync.
#: Every broker has it, and nobody can delete it.
NOTICES = "amq.direct"


def notice_key(*words: str) -> str:
    """The routing key of a notice. It is cut to fit; a collision only causes a needless check."""
    return ".".join(("pyamqprpc", *words)).encode()[:255].decode(errors="ignore")


class Exchange(NamedTuple):
    name: str
    type: str
    durable: bool = False
    auto_delete: bool = False


class Queue(NamedTuple):
    name: str
    durable: bool = False
    exclusive: bool = False
    auto_delete: bool = False
    arguments: Mapping[str, object] = {}
    private: bool = False  # one process has it, and it need not outlast a restart of the broker


class Refused(Exception):
    """The broker closed a channel or cancelled a consumer, or the connection was lost."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code

    @property
    def permanent(self) -> bool:
        """Whether only a change of configuration will help."""
        return self.code in (ACCESS_REFUSED, PRECONDITION_FAILED)
