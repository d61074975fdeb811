"""Asking the source of truth: through the user's functions, or a publisher's over RPC."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from pyamqprpc import _json
from pyamqprpc._errors import Closed, ConfigError, EncodeError
from pyamqprpc._rpc.calling.client import Client
from pyamqprpc._rpc.serving.dispatch import rpc

from .resource import Fetch, ListIds, Resource, Value, as_id, to_value

OVERHEAD = 500  # of a request or a reply, around what we put in it


def read(fetch: Fetch, ids: list[str]) -> dict[str, Value]:
    """Call a user's ``fetch``. An id left out counts as deleted, so any odd answer is an error."""
    asked, values = set(ids), dict[str, Value]()
    for resource in _items("fetch", fetch(list(ids))):
        if not isinstance(resource, Resource):
            raise TypeError(f"fetch must return Resource objects, not {resource!r:.80}")
        if resource.id not in asked:
            raise ValueError(f"fetch returned the id {resource.id!r:.80}, which was not asked for")
        value = to_value(resource)
        values[resource.id] = max(value, values.get(resource.id, value))
    return values


def read_ids(list_ids: ListIds) -> list[str]:
    return [as_id(id) for id in _items("list_ids", list_ids())]


def _items(what: str, answer: object) -> Iterable[object]:
    if not isinstance(answer, Iterable) or isinstance(answer, (str, bytes, Mapping)):
        raise TypeError(f"{what} must return a list or another iterable, not {answer!r:.80}")
    return answer


def _fitting(texts: Iterable[str], room: int) -> int:
    """How many of these JSON texts fit into a message, where the envelope escapes them."""
    count = 0
    for text in texts:
        room -= len(text) + text.count('"') + text.count("\\") + 1
        if room < 0:
            break
        count += 1
    return count


def _row(id: str, value: Value | None) -> str:
    if value is None:
        return ""
    return f'{{"id":{json.dumps(id)},"revision":{value.revision},"data":{value.text}}}'


class SourceEndpoint:
    """A publisher's answers to watchers, each cut to fit a message. Worker threads run it."""

    def __init__(self, fetch: Fetch | None, list_ids: ListIds | None, limit: int) -> None:
        self._fetch = fetch
        self._list_ids = list_ids
        self._limit = limit

    def _room(self, limit: int) -> int:
        return min(limit, self._limit) - OVERHEAD

    def _read(self, ids: list[str]) -> dict[str, Value]:
        if self._fetch is None:
            raise ConfigError("this publisher was made without fetch=")
        return read(self._fetch, [as_id(id) for id in _items("ids", ids)])

    @rpc(idempotent=True)
    def fetch(self, ids: list[str], limit: int = 2**30) -> dict[str, Any]:
        """Answer for as many of the first ids as fit."""
        values = self._read(ids)
        rows = [_row(id, values.get(id)) for id in ids]
        count = _fitting(rows, self._room(limit))
        return {"answered": count, "resources": [_json.loads(row) for row in rows[:count] if row]}

    @rpc(idempotent=True)
    def fetch_part(self, id: str, offset: int, limit: int = 2**30) -> dict[str, Any]:
        """A piece of the JSON text of a resource that no message can hold."""
        text = _row(id, self._read([id]).get(id))
        return {
            "text": text[offset : offset + self._room(limit) // 4],  # it is escaped twice
            "size": len(text),
            "digest": hashlib.sha256(text.encode()).hexdigest(),
        }

    @rpc(idempotent=True)
    def list_ids(self, after: str = "", limit: int = 2**30) -> dict[str, Any]:
        if self._list_ids is None:
            raise ConfigError(
                "this publisher was made without list_ids=, which everything=True needs"
            )
        ids = sorted({id for id in read_ids(self._list_ids) if id > after})
        count = max(1, _fitting(map(json.dumps, ids), self._room(limit)))
        return {"ids": ids[:count], "more": count < len(ids)}


class RemoteSource:
    """The other end of ``SourceEndpoint``. Fetch threads run it; any thread may ``close`` it."""

    def __init__(self, client: Client, limit: int) -> None:
        self.client = client
        self._limit = limit
        self._calls: set[Future[Any]] = set()
        self._closed = False

    def fetch(self, ids: list[str]) -> Iterator[Resource]:
        most = len(ids)
        while ids:
            batch = ids[: max(1, _fitting(map(json.dumps, ids[:most]), self._limit - OVERHEAD))]
            try:
                answer = self._call("fetch", ids=batch)
            except EncodeError:  # the publisher's limit is lower than ours
                if most := len(batch) // 2:
                    continue
                raise
            answered, rows = answer["answered"], answer["resources"]
            if not 0 <= answered <= len(batch) or not isinstance(rows, list):
                raise ValueError(f"the publisher's answer makes no sense: {answer!r:.200}")
            if not answered:
                answered, rows = 1, self._fetch_in_parts(batch[0])
            yield from (Resource(row["id"], row["revision"], row["data"]) for row in rows)
            ids, most = ids[answered:], 2 * answered  # spare the source rows that it cannot send

    def list_ids(self) -> Iterator[str]:
        after, more = "", True
        while more:
            answer = self._call("list_ids", after=after)
            yield from _items("list_ids", answer["ids"])  # type: ignore[misc]
            if more := answer["more"]:
                if answer["ids"][-1] <= after:
                    raise ValueError(f"the publisher's listing does not get past {after!r:.80}")
                after = answer["ids"][-1]

    def close(self) -> None:
        self._closed = True
        for future in self._calls.copy():
            future.cancel()

    def _fetch_in_parts(self, id: str) -> list[Any]:
        first = self._call("fetch_part", id=id, offset=0)
        text = first["text"]
        while len(text) < first["size"]:
            part = self._call("fetch_part", id=id, offset=len(text))
            if part["digest"] != first["digest"] or not part["text"]:
                raise ValueError(f"{id!r:.80} changed while it was being fetched in parts")
            text += part["text"]
        return [_json.loads(text)] if text else []

    def _call(self, method: str, **args: Any) -> Any:
        future = self.client.submit(method, limit=self._limit, **args)
        self._calls.add(future)
        try:
            if self._closed:
                future.cancel()
                raise Closed("the watch is closed")
            return future.result()
        finally:
            self._calls.discard(future)
