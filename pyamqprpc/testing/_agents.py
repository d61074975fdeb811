"""Testing an agent with no broker, no database and no sleeps."""

import itertools
import threading
from collections.abc import Iterable
from typing import Any, Generic, overload

from pyamqprpc._bus.bus import Bus, make_codec, watch_group_of
from pyamqprpc._errors import ConfigError, EncodeError
from pyamqprpc._push.labels import GivenLabel, as_label, checked_name
from pyamqprpc._push.resource import Data, Id, Resource, Value, as_id
from pyamqprpc._push.watching import group


class FakeSource(Generic[Data]):
    """Publishes one type of resource from memory, for a test to fill and change.

    Any thread may use it, a handler too. It closes with its bus.

    :param model: The class of each resource's ``data``, if that is not plain JSON.
    :param labels: The names of the real source's labels. Without them, it takes any name. With
        them, ``put`` refuses an unknown name, and a watch whose subscription begins with one is not
        ``synced``. No source sees a subscription's later labels, so there it just matches nothing.
    """

    @overload
    def __init__(
        self: "FakeSource[Any]", bus: Bus, type: str, *, labels: Iterable[str] | None = None
    ) -> None: ...
    @overload
    def __init__(
        self, bus: Bus, type: str, *, model: "type[Data]", labels: Iterable[str] | None = None
    ) -> None: ...
    def __init__(
        self, bus: Bus, type: str, *, model: Any = None, labels: Iterable[str] | None = None
    ) -> None:
        self._type = type
        # The names that a label may have, or `None` if any will do.
        self._label_names = None if labels is None else _checked_names(labels)
        self._codec = make_codec(type, model)
        # The lock guards the values and the revisions.
        self._lock = threading.Lock()
        # The values are JSON text, so that a test cannot change one without publishing it.
        self._values: dict[str, Value] = {}
        self._revisions = itertools.count(1)
        self._publisher = bus.publisher(
            type, fetch=self._fetch, list_ids=self._list_ids, model=model
        )

    def put(self, id: Id, data: Data, /, **labels: GivenLabel) -> Resource[Data]:
        """Create or replace a resource, with a new revision and just these labels."""
        self._check_names(labels)
        with self._lock:
            resource = Resource(id, next(self._revisions), data, labels)
            self._values[resource.id] = self._codec.to_value(resource)
        self._publisher.update(resource)
        return resource

    def delete(self, id: Id) -> None:
        """Delete a resource, if it exists."""
        with self._lock:
            self._values.pop(as_id(id), None)
        self._publisher.delete(id)

    def _fetch(self, ids: list[str]) -> list[Resource[Data]]:
        with self._lock:
            return [
                self._codec.to_resource(id, self._values[id]) for id in ids if id in self._values
            ]

    def _list_ids(self, /, **labels: str) -> list[str]:
        self._check_names(labels)
        wanted = {as_label(name, value) for name, value in labels.items()}
        with self._lock:
            return [id for id, value in self._values.items() if wanted.issubset(value.labels)]

    def _check_names(self, names: Iterable[str]) -> None:
        if self._label_names is None:
            return
        for name in names:
            if name not in self._label_names:
                known = ", ".join(self._label_names) or "none"
                raise ConfigError(
                    f"{self._type} has no label {name!r:.80}; its labels are: {known}"
                )


def _checked_names(labels: object) -> list[str]:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise ConfigError(f"labels must be a list of names, not {labels!r:.80}")
    try:
        return [checked_name(name) for name in labels]
    except EncodeError as error:
        raise ConfigError(f"labels: {error}") from None


def wait_for_rest(bus: Bus, *, timeout: float = 10, skip: float = 0) -> None:
    """Wait until the bus's handlers have handled the present state of their sources.

    That includes what the handlers write meanwhile, themselves or through a call that they wait
    for. It does not wait for the method of a cast, nor for a :class:`~pyamqprpc.Retry` or a revisit
    that is set for later. If a watch is not synced or a handler keeps raising or running, it raises
    a ``TimeoutError`` that says why.

    :param skip: First run the retries and revisits that are now set for within this many seconds.
    """
    group.wait_for_rest(watch_group_of(bus), timeout, skip)
