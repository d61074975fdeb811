"""Turning a method and its arguments into a request, for every way of waiting for the answer."""

import copy
import functools
import math
from collections.abc import Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pyamqprpc._base.clock import monotonic
from pyamqprpc._config import checks
from pyamqprpc._config.settings import Settings
from pyamqprpc._errors import ConfigError, EncodeError, InvalidArguments, Unavailable
from pyamqprpc._rpc import contract, topology, versions, wire
from pyamqprpc._rpc.flow import BATCH_BYTES
from pyamqprpc._rpc.request import Request, running
from pyamqprpc._rpc.typed import loading

from .caller import Caller
from .future import Recipient
from .gather import GatherCall
from .outgoing import Invocation, Outgoing, Target
from .stream import Inbox, StreamCall

if TYPE_CHECKING:
    from pyamqprpc._rpc.typed.signature import TypedSignature

Kind = TypeVar("Kind", bound=Outgoing)
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


class Requester:
    """Makes the requests of one client, and submits them. It never changes, and never waits.

    The caller's thread runs it, so that arguments are converted and middleware is entered there.
    """

    def __init__(self, settings: Settings, topic: str, options: Mapping[str, Any]) -> None:
        """``options`` has every option of a client. All are checked, but the context's values."""
        self.target = _target(topic, options["exchange"] or settings.exchange, options)
        self.timeout: float = options["timeout"]
        self._settings = settings
        # The client's options, with a context that the program's later changes do not reach.
        self.options = dict(options)
        # The words that follow the method's name in errors.
        self._on_server = f" on server {options['server']!r}" if options["server"] else ""
        # The rest are parts of a request's JSON text, which are encoded only once, for speed.
        self._scope_fields = wire.scope_fields(options["version"], options["namespace"])
        self._context_fields = wire.context_fields(options["context"] or {}, topic)
        self._call_fields = wire.call_fields(options["idempotent"], options["monitor_timeout"])
        if not self.target.per_call:
            self._call_fields += wire.BUNDLE_FIELD
        # Encoding has named any value that is not JSON, where copying might fail obscurely.
        if options["context"] is not None:
            self.options["context"] = _copy_of(options["context"])

    def call(
        self, caller: Caller, recipient: Recipient, method: Any, args: Args, kwargs: Kwargs
    ) -> Outgoing:
        call = self._compose(Outgoing, caller, recipient, method, args, kwargs, self._call_fields)
        call.takes_raw_result = recipient.waits or call.finishes_on_pool
        call.is_plain = not call.invocation.runs_user_code
        if call.method == wire.PING and self.options["server"] is not None:
            # A ping to a named server goes past the requests that wait in that server's queue.
            call.via = self.target.control_key
        return _submit(caller, call)

    def cast(
        self, caller: Caller, recipient: Recipient, method: Any, args: Args, kwargs: Kwargs
    ) -> Outgoing:
        call = self._compose(Outgoing, caller, recipient, method, args, kwargs, None)
        return _submit(caller, call)

    def gather(
        self, caller: Caller, recipient: Recipient, method: Any, args: Args, kwargs: Kwargs
    ) -> Outgoing:
        fields = wire.call_fields(idempotent=False, monitor_timeout=self.options["monitor_timeout"])
        fields += wire.fields({"_gather": True})
        call = self._compose(GatherCall, caller, recipient, method, args, kwargs, fields)
        call.takes_raw_result = True
        call.prepare(caller)
        return _submit(caller, call)

    def stream(self, caller: Caller, method: Any, args: Args, kwargs: Kwargs) -> StreamCall:
        batch_limit = min(self._settings.max_message_bytes, 4 * BATCH_BYTES)
        fields = wire.call_fields(idempotent=False, monitor_timeout=None)
        fields += wire.fields({"_stream": batch_limit})
        inbox = Inbox(caller.new_id())
        call = self._compose(StreamCall, caller, inbox, method, args, kwargs, fields)
        call.prepare(caller)
        return _submit(caller, call)

    def _compose(
        self,
        kind: type[Kind],
        caller: Caller,
        recipient: Recipient,
        method: Any,
        args: Args,
        kwargs: Kwargs,
        call_fields: str | None,
    ) -> Kind:
        """Convert the arguments, enter the middleware and encode. A cast has no ``call_fields``."""
        began = monotonic()
        target = self.target
        is_cast = call_fields is None
        layers = self._settings.client_middleware

        typed = None
        fields = self._scope_fields
        raises = self.options["raises"]
        if not isinstance(method, str) or not method or args:
            typed, mark, fields = self._contract_method(method)
            method = mark.name
            raises = mark.raises + raises
        where = f"{target.topic}.{method:.200}{self._on_server}"
        if call_fields is not None:
            if target.fanout:
                raise ConfigError(f"{where}: a fanout has no single reply, so use cast")
            fields += call_fields

        # A call that a method makes may inherit from the request that the method is running.
        origin = running.get()
        if origin and origin.has_ended:
            origin = None
        context = self.options["context"]
        deadline = began + self.timeout
        inherits_deadline = False
        if origin and self.options["inherit"]:
            if context is None:
                context = origin.context
            if not is_cast and origin.deadline < deadline:
                deadline = origin.deadline
                inherits_deadline = True

        invocation = Invocation(where, None, ()) if is_cast else Invocation(where, typed, raises)
        try:
            if typed:
                kwargs, typed_fields = typed.encode_arguments(args, kwargs)
                fields += typed_fields
            if layers:
                own_context = _copy_of(context or {})
                request = Request(target.topic, method, kwargs, own_context, is_cast, deadline)
                invocation.enter(layers, request)
                context = request.context
            tail = self._encode(method, kwargs, fields, context, where)
            if self.options["fail_fast"] and caller.is_in_outage:
                raise Unavailable(f"{where}: not sent, as {caller.io.why_unsent()}")
        except BaseException as error:
            if isinstance(error, (EncodeError, InvalidArguments, Unavailable)):
                caller.io.soon(caller.count, target.topic, method, is_cast, "not_sent", 0.0)
            invocation.leave(error)
            raise

        call = kind(recipient, target, method, where, tail, began, deadline, is_cast)
        call.invocation = invocation
        call.finishes_on_pool = not recipient.waits and invocation.runs_user_code
        if origin:
            call.origin = origin
            call.inherits_deadline = inherits_deadline
            call.was_late = deadline <= began
        return call

    def _encode(
        self, method: str, kwargs: Kwargs, fields: str, context: Any, where: str
    ) -> wire.Tail:
        if context is self.options["context"]:
            fields += self._context_fields
        else:
            fields += wire.context_fields(context, where)
        tail = wire.tail(method, kwargs, fields, not self.target.per_call, where)
        size = len(tail) + wire.HEAD_BYTES
        limit = self._settings.max_message_bytes
        if size > limit:
            text = f"the request of {size} bytes is over max_message_bytes of {limit}"
            raise EncodeError(f"{where}: {text}")
        return tail

    def _contract_method(self, method: object) -> "_ContractMethod":
        topic = self.target.topic
        if isinstance(method, str) and method:
            text = "a method that is named as text takes only keywords"
            raise ConfigError(f"{topic}.{method:.200}: {text}")
        # Only functions are remembered: another callable may be unhashable, or keep much alive.
        look_up = _look_up if type(method) is FunctionType else _look_up.__wrapped__
        found = look_up(method, self.options["version"], self.options["namespace"])
        if found is None:
            text = f"the method must be a name or a method of an Api, not {method!r:.80}"
            raise ConfigError(f"{topic}: {text}")
        return found


def _target(topic: str, exchange: str, options: Mapping[str, Any]) -> Target:
    topic = checks.name("topic", topic, topology.MAX_TOPIC_BYTES)
    address = topology.address(topic, options["server"])
    # A fanout exchange ignores the key, so the key can tell servers the caller's exchange.
    key = exchange if options["fanout"] else address
    return Target(
        topic=topic,
        exchange=exchange,
        address=address,
        key=key.encode(),
        control_key=topology.control_key(exchange, address),
        fanout=options["fanout"],
        per_call=options["reply_queue"] == "per-call",
        idempotent=options["idempotent"],
        monitor=options["monitor_timeout"] or math.inf,
    )


def _copy_of(context: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy. For speed, ``deepcopy`` is spared the entries that cannot change."""
    return {
        key: value if type(value) in _IMMUTABLE else copy.deepcopy(value)
        for key, value in context.items()
    }


def _submit(caller: Caller, call: Kind) -> Kind:
    try:
        caller.submit(call)
    except BaseException as error:
        call.invocation.leave(error)
        raise
    return call


class _ContractMethod(NamedTuple):
    signature: "TypedSignature"
    mark: contract.Mark
    scope_fields: str


@functools.lru_cache(maxsize=4096)
def _look_up(method: object, version: str | None, namespace: str | None) -> _ContractMethod | None:
    """Describe a method of an ``Api``, for a client with this version and namespace."""
    mark = contract.mark_of(method)
    if mark is None or mark.owner is None:
        return None
    # The definition of the contract has loaded this module: see `typed.loading`.
    from pyamqprpc._rpc.typed.signature import signature_of

    version = version or getattr(mark.owner, "rpc_version", None)
    namespace = getattr(mark.owner, "rpc_namespace", namespace)
    versions.check_scope(version, namespace)
    with loading.making_schemas():
        signature = signature_of(mark)
    return _ContractMethod(signature, mark, wire.scope_fields(version, namespace))
