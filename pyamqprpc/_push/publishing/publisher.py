"""``Publisher``, through which users publish the changes to one type."""

import time

from pyamqprpc._amqp.parts import Owner
from pyamqprpc._config import checks
from pyamqprpc._errors import EncodeError
from pyamqprpc._push import events
from pyamqprpc._push.codec import Codec
from pyamqprpc._push.events import LabelsByName, Route
from pyamqprpc._push.labels import ANY_LABEL, GivenLabels, Labels, by_name, flatten
from pyamqprpc._push.resource import Id, Resource, Value, as_id

from .outbox import Outbox, ServeFetches


class Publisher:
    """Tells watchers of each change to one type. Make one with :meth:`Bus.publisher`.

    Call ``update``, ``delete`` or ``changed`` after the commit. They never wait for the broker
    and never fail for an outage: an event is sent after the reconnect, or watchers are told to
    resync. They are also told so if this process dies or closes with an exception under way.

    Any thread may use it, as may a forked child. A child's death is announced only once it has
    used the publisher, so have a worker call ``flush`` before its first commit.
    """

    def __init__(
        self,
        owner: Owner,
        route: Route,
        codec: Codec,
        serve_fetches: ServeFetches | None,
    ) -> None:
        """``serve_fetches`` starts a server, and gives its part to the function that it gets."""
        self._route = route
        # The type as plain text, since msgspec encodes no subclass of `str`.
        self._type = str.__str__(route.type)
        self._codec = codec
        self._max_message_bytes = owner.settings.max_message_bytes
        self._outbox = Outbox(owner, route)
        self._outbox.start(serve_fetches)

    def __repr__(self) -> str:
        return f"<pyamqprpc.Publisher of {self._route.type!r}>"

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        self._outbox.close(30, clean=exc_type is None)

    def update(self, resource: Resource) -> None:
        """Publish a new or changed resource. One too large for a message goes as ``changed``."""
        if not isinstance(resource, Resource):
            raise EncodeError(f"{self._route.type}: update needs a Resource, not {resource!r:.80}")
        value = self._codec.to_value(resource)
        self._publish(resource.id, "update", value, resource.labels, value.labels)

    def delete(self, id: Id) -> None:
        """Say that a resource is gone. Watchers confirm it with the source."""
        self._publish(id, "delete", value=None, labels=None, routed_by=())

    def changed(self, id: Id, labels: GivenLabels | None = None) -> None:
        """Say that a resource has changed, and leave it to watchers to fetch it.

        With the resource's new ``labels``, it travels as an update does. Without them, every watch
        that follows any label of this type gets it, and fetches the resource.
        """
        if labels is None:
            self._publish(id, "changed", value=None, labels=None, routed_by=(ANY_LABEL.label,))
        else:
            checked = by_name(labels)
            self._publish(id, "changed", value=None, labels=checked, routed_by=flatten(checked))

    def flush(self, timeout: float = 60) -> bool:
        """Wait until the broker has confirmed all published so far, and return whether it has.

        It also waits until the broker would announce the death of this process.
        """
        return self._outbox.flush(checks.seconds("timeout", timeout, zero=True))

    def close(self, timeout: float | None = 30) -> None:
        """Stop answering fetches, and flush. If that succeeds, watchers do not resync."""
        checks.close_timeout(timeout)
        self._outbox.close(timeout, clean=True)

    def _publish(
        self,
        given_id: Id,
        kind: str,
        value: Value | None,
        labels: LabelsByName | None,
        routed_by: Labels,
    ) -> None:
        id = as_id(given_id)
        keys = self._route.event_keys(id, routed_by)
        now = time.time()
        body = events.encode(self._type, id, kind, now, value, labels)
        # An event that is too large loses its data, and if need be its labels. It keeps its
        # routing keys, so the followers of its labels still get it.
        if len(body) > self._max_message_bytes:
            body = events.encode(self._type, id, "changed", now, value=None, labels=labels)
        if len(body) > self._max_message_bytes:
            body = events.encode(self._type, id, "changed", now, value=None, labels=None)
        self._outbox.put(keys, body)


def outbox_of(publisher: Publisher) -> Outbox:
    """A publisher's outbox, which has the methods that a relay needs and users do not."""
    return publisher._outbox
