"""One request, as oslo's dispatcher sees it."""

import traceback
from collections.abc import Callable
from typing import Any

from oslo_messaging._drivers import base
from oslo_messaging._drivers.common import serialize_remote_exception
from oslo_messaging.rpc import dispatcher

from pyamqprpc._amqp.tasks import Timer
from pyamqprpc._errors import EncodeError
from pyamqprpc._rpc import failures, wire

from ._conventions import CONTEXT_PREFIX, encode

# These keys of a request are for the drivers, and oslo's dispatcher does not see them.
_WIRE_KEYS = ("_msg_id", "_reply_q", "_timeout", "_unique_id")
# oslo's server catches the exceptions of a method in its function of this name.
_SERVER_FUNCTION = "_process_incoming"


class IncomingRequest(base.RpcIncomingMessage):
    """A request in the form that oslo's server takes from a driver.

    The I/O thread makes it, and a worker of oslo's executor runs its methods.
    """

    def __init__(
        self,
        incoming: wire.Incoming,
        on_started: Callable[["IncomingRequest"], None],
        on_finished: Callable[["IncomingRequest", str, list[bytes]], None],
    ) -> None:
        """``on_finished`` gets the outcome for the metrics, and the replies to send."""
        payload = incoming.payload
        context, message = _split(payload)
        # ``client_timeout`` is not passed on, since oslo would then start a thread for each
        # monitored call. The I/O thread sends the signs of life instead.
        super().__init__(context, message, payload.get("_msg_id") or incoming.unique_id)
        #: The request as it came from the wire.
        self.incoming = incoming
        #: The name of the method, which may be one that the server does not have.
        self.method = str(message.get("method"))
        #: The timer that sends the signs of life of a monitored call. Only the I/O thread uses it.
        self.monitor: Timer | None = None
        self._on_started = on_started
        self._on_finished = on_finished

    def ack(self) -> None:
        """The sender of replies calls this, but the request was acked before it ran."""

    def acknowledge(self) -> None:
        """oslo calls this when a worker takes the request up."""
        self._on_started(self)

    def reply(self, reply: Any = None, failure: Any = None) -> None:
        """Answer with a result, or with the ``exc_info`` of a failure. A cast gets no answer."""
        outcome = _outcome(failure)
        replies: list[bytes] = []
        try:
            replies = self._encode_replies(reply, failure)
        except Exception as error:
            # The caller gets an error at once, and oslo logs the exception.
            what = f"its {failure[0].__name__}" if failure else "its result"
            text = f"{self.method} has run, but {what} cannot be sent: {failures.summary(error)}"
            outcome = "error"
            replies = self.incoming.replies(failure=failures.describe(EncodeError(text)))
            raise
        finally:
            self._on_finished(self, outcome, replies)

    def heartbeat(self) -> None:
        """oslo never calls this, because the request has no ``client_timeout``."""

    def requeue(self) -> None:
        """The stock driver does not requeue RPC requests either."""

    def _encode_replies(self, result: Any, failure: Any) -> list[bytes]:
        if not self.incoming.reply_to:
            return []
        if failure:
            return self.incoming.replies(failure=serialize_remote_exception(failure))
        return self.incoming.replies(encode(result))


def _split(payload: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the context and the message that the stock driver would make of a request."""
    context = {}
    message = {}
    for key, value in payload.items():
        # A context has dozens of entries. For speed, one call both finds and removes the prefix.
        name = key.removeprefix(CONTEXT_PREFIX)
        if name != key:
            context[name] = value
        elif key not in _WIRE_KEYS:
            message[key] = value
    context.pop("msg_id", None)
    context.pop("reply_q", None)
    context["client_timeout"] = payload.get("_timeout")
    return context, message


def _outcome(failure: Any) -> str:
    """Return the label for the metrics, given the ``exc_info`` that oslo passes to ``reply``."""
    if not failure:
        return "ok"
    error_class, _, error_traceback = failure
    if error_class in (dispatcher.NoSuchMethod, dispatcher.UnsupportedVersion):
        return "unknown_method"
    # A traceback begins where its exception was caught. ``expected_exceptions`` catches an
    # expected one, and oslo's server catches all the others.
    first_entries = traceback.extract_tb(error_traceback, limit=1)
    if first_entries and first_entries[0].name == _SERVER_FUNCTION:
        return "error"
    return "expected"
