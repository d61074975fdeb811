"""A throwaway RabbitMQ, and a link to it that can be made to fail.

The pytest fixtures built on these are in ``pyamqprpc.testing.plugin``.
"""

from ._broker import Broker
from ._node import BrokerError
from ._proxy import Proxy

__all__ = ["Broker", "BrokerError", "Proxy"]
