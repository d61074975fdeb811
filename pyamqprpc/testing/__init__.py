"""A throwaway broker, a link to it that can be made to fail, and a request with no bus.

The pytest fixtures built on these are in ``pyamqprpc.testing.plugin``.
"""

from pyamqprpc._rpc.request import simulated_request as request

from ._broker import Broker
from ._node import BrokerError
from ._proxy import Proxy
from ._qpid import QpidBroker

__all__ = ["Broker", "BrokerError", "Proxy", "QpidBroker", "request"]
