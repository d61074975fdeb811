"""``Api``, the base of users' contracts."""

from typing import Any, Protocol

from . import contract
from .typed import loading


class Api(Protocol):
    """The base of a contract, a class that callers and servers share.

    Its ``@rpc`` methods are checked and converted by their annotations. A server overrides them,
    and a caller names them: ``client.call(Network.bind_port, port_id, host="h1")``. Write
    ``class Network(Api, Protocol)``, so that type checkers accept the empty bodies and ``serve``
    refuses an endpoint that leaves a method out.

    A model's validators see its unset fields as set. If that fails or changes the value, they run
    again without the unset defaults.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        contract.mark_methods(cls)
        loading.load()
