"""The public face of calling."""

import concurrent.futures
import copy
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from pyamqprpc import _checks
from pyamqprpc._errors import CallTimeout, ConfigError, EncodeError, Error
from pyamqprpc._rpc import topology, versions, wire
from pyamqprpc._rpc.request import running
from pyamqprpc._settings import MAX_EXCHANGE_BYTES, Settings

from .caller import Caller
from .outgoing import Outgoing, Target

OVERDUE = 0.5  # the I/O thread ends calls on time; this covers one that is starved or stalled

_DEFAULTS: dict[str, Any] = {
    "timeout": 60,
    "server": None,
    "version": None,
    "namespace": None,
    "context": None,
    "fanout": False,
    "exchange": None,
    "monitor_timeout": None,
    "idempotent": False,
    "reply_queue": "shared",
}


class Client:
    """Sends calls and casts to one topic. Make one with :meth:`Bus.client`.

    It never changes and holds nothing on the broker. Any thread may use it, as may a forked child.
    Every keyword of ``call``, ``submit`` and ``cast`` goes to the remote method.
    """

    def __init__(
        self, caller: Callable[[], Caller], settings: Settings, topic: str, options: dict[str, Any]
    ) -> None:
        self._caller = caller
        self._settings = settings
        self._options = options = _checked(options)
        topic = _checks.name("topic", topic, topology.MAX_TOPIC_BYTES)
        exchange = options["exchange"] or settings.exchange
        monitor = options["monitor_timeout"]
        self._target = Target(
            topic=topic,
            exchange=exchange,
            # A fanout exchange ignores the key, so it can tell servers the caller's exchange.
            key=(
                exchange if options["fanout"] else topology.address(topic, options["server"])
            ).encode(),
            fanout=options["fanout"],
            per_call=options["reply_queue"] == "per-call",
            idempotent=options["idempotent"],
            monitor=monitor or math.inf,
        )
        self._on_server = f" on server {options['server']!r}" if options["server"] else ""
        self._cast_fields = wire.fields({key: options[key] for key in ("version", "namespace")})
        self._call_fields = (
            self._cast_fields
            + wire.fields({"_idempotent": options["idempotent"] or None})
            + f'"_timeout":{monitor or "null"},'
        )
        self._context_fields = wire.context_fields(options["context"], topic)
        options["context"] = copy.deepcopy(options["context"])

    def __repr__(self) -> str:
        return f"<pyamqprpc.Client of {self._target.topic!r} on {self._target.exchange!r}>"

    def options(self, **options: Any) -> "Client":
        """A new client with these options changed; see :meth:`Bus.client`."""
        return Client(self._caller, self._settings, self._target.topic, self._options | options)

    def call(self, method: str, /, **args: Any) -> Any:
        """Run a method and return its result, or raise by the deadline at the latest.

        It runs at most once, unless the method or this client is ``idempotent``. While the bus is
        disconnected the call waits. The class of an error tells whether the method ran:
        :class:`NotExecuted`, :class:`OutcomeUnknown` or :class:`RemoteError`.
        """
        return _wait(self._send(method, args, False))

    def submit(self, method: str, /, **args: Any) -> concurrent.futures.Future[Any]:
        """Like ``call``, but return a future, which ends by the deadline even if nobody waits.

        It blocks only while the bus has as many pending calls as it allows. A value that cannot
        be sent, or a closed bus, raises here and not through the future.
        """
        return self._send(method, args, False).future

    def cast(self, method: str, /, **args: Any) -> None:
        """Send a request with no reply, and return once the broker has confirmed it.

        From then on it runs at least once, and more often if a server dies while running it.
        """
        _wait(self._send(method, args, True))

    def _send(self, method: str, args: dict[str, Any], is_cast: bool) -> Outgoing:
        began, target, caller = time.monotonic(), self._target, self._caller()
        if not isinstance(method, str) or not method:
            raise ConfigError(f"{target.topic}: the method must be a name, not {method!r:.80}")
        where = f"{target.topic}.{method:.200}{self._on_server}"
        if target.fanout and not is_cast:
            raise ConfigError(f"{where}: a fanout has no single reply, so use cast")
        deadline, context = began + self._options["timeout"], self._context_fields
        try:
            if request := running.get():
                context = wire.context_fields(request.context | self._options["context"], where)
                deadline = deadline if is_cast else min(deadline, request.deadline)
            fields = (self._cast_fields if is_cast else self._call_fields) + context
            tail = wire.tail(method, args, fields, not target.per_call, where)
            size, limit = len(tail) + wire.HEAD_BYTES, self._settings.max_message_bytes
            if size > limit:
                raise EncodeError(
                    f"{where}: the request of {size} bytes is over max_message_bytes of {limit}"
                )
        except EncodeError:
            caller.io.soon(caller.count, target.topic, method, is_cast, "not_sent", 0.0)
            raise
        call = Outgoing(caller.new_future(), target, method, where, tail, began, deadline, is_cast)
        caller.submit(call)
        return call


def _wait(call: Outgoing) -> Any:
    try:
        call.future.done_lock.acquire(True, max(0, call.deadline + OVERDUE - time.monotonic()))
        return call.future.result(0)
    except Error:
        raise
    except concurrent.futures.TimeoutError:
        call.future.cancel()
        raise CallTimeout(f"{call.where}: no answer by the deadline; it may still run") from None
    except BaseException:  # Ctrl-C
        call.future.cancel()
        raise
    finally:
        del call  # break the cycle from the future through its error's traceback to this frame


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    for key in given:
        _checks.choice("a client's option", key, _DEFAULTS)
    options = _DEFAULTS | given
    _checks.seconds("timeout", options["timeout"])
    _checks.choice("reply_queue", options["reply_queue"], ("shared", "per-call"))
    _checks.choice("fanout", options["fanout"], (False, True))
    _checks.choice("idempotent", options["idempotent"], (False, True))
    versions.check_scope(options["version"], options["namespace"])
    if options["monitor_timeout"] is not None:
        _checks.seconds("monitor_timeout", options["monitor_timeout"])
    if options["exchange"] is not None:
        _checks.name("exchange", options["exchange"], MAX_EXCHANGE_BYTES)
    if options["fanout"] and options["server"] is not None:
        raise ConfigError("fanout=True reaches every server, so it cannot go with server=")
    context = {} if options["context"] is None else options["context"]
    if not isinstance(context, Mapping) or not all(isinstance(key, str) for key in context):
        raise ConfigError("context must be a dict whose keys are text")
    return options | {"context": dict(context)}
