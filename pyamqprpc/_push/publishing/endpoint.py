"""The RPC methods by which a publisher answers its watchers' fetches and listings."""

import bisect
import functools
import hashlib
import itertools
import json
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from json.encoder import encode_basestring_ascii as quote
from typing import Any

import msgspec

from pyamqprpc._base import exact_json
from pyamqprpc._base.clock import monotonic
from pyamqprpc._base.recent import Recent
from pyamqprpc._push.events import encode_labels
from pyamqprpc._push.labels import EVERYTHING, Selector, as_label
from pyamqprpc._push.resource import Answer, as_id
from pyamqprpc._push.source import DIGESTS, OVERHEAD, SourceFunctions, digest, fitting, items
from pyamqprpc._rpc.contract import rpc
from pyamqprpc._rpc.request import current_request

# The `limit` of a caller that gives none.
NO_LIMIT = 2**30
# A listing is dropped when nobody has asked for a page of it for this many seconds.
KEEP_LISTING = 60.0
# The most ids that the listings of one publisher hold, besides those of the latest listing.
MAX_KEPT_IDS = 1_000_000
# The most cursors of one listing. A cursor stays behind if another publisher serves its last page.
MAX_CURSORS = 4096

# This is for speed: the resources of one answer mostly have the same labels.
_encode_labels = functools.lru_cache(maxsize=256)(encode_labels)


class SourceEndpoint:
    """Each answer is cut to fit the caller's ``limit``, and ours. Worker threads run it."""

    def __init__(self, source: SourceFunctions, limit: int) -> None:
        self._source = source
        # The size of the largest message that our bus sends.
        self._limit = limit
        self._listings = Listings(source)

    @rpc(idempotent=True)
    def fetch(self, ids: list[str], limit: int = NO_LIMIT) -> msgspec.Raw:
        """Answer for as many of the first ids as fit."""
        # The digests are taken out, or any call that `fetch` makes would pass them on.
        digests = current_request().context.pop(DIGESTS, None)
        room = self._room(limit)
        rows = self._rows(ids, digests or {}, room)
        # For speed, a watcher that knows of digests gets the list as text. It can then keep each
        # resource's data as text, without building objects from it.
        as_text = digests is not None
        count = len(rows)
        resources = _list_of(rows, as_text)
        # For speed, the rows are measured one by one only if they do not all fit.
        if not fitting([resources], room):
            count = fitting((_list_of([row], as_text) for row in rows), room)
            resources = _list_of(rows[:count], as_text)
        return msgspec.Raw(f'{{"answered":{count},"resources":{resources}}}')

    @rpc(idempotent=True)
    def fetch_part(self, id: str, offset: int, limit: int = NO_LIMIT) -> dict[str, Any]:
        """A piece of the JSON text of a resource that is too large for one answer."""
        text = self._ascii_row(id)
        return {
            "text": text[offset : offset + self._part_size(limit)],
            "size": len(text),
            "digest": hashlib.sha256(text.encode()).hexdigest(),
        }

    @rpc
    def stream_parts(self, id: str, limit: int = NO_LIMIT) -> Iterator[str]:
        """All the pieces of that text from one read, for a resource that keeps changing."""
        text = self._ascii_row(id)
        size = self._part_size(limit)
        for offset in range(0, len(text), size):
            yield text[offset : offset + size]

    @rpc(idempotent=True)
    def list_ids(
        self,
        after: str = "",
        limit: int = NO_LIMIT,
        label: dict[str, str] | None = None,
        cursor: str | None = None,
    ) -> dict[str, Any]:
        """A page of the ids that have a label, or of all ids."""
        selector = EVERYTHING
        if label is not None:
            ((name, value),) = label.items()
            selector = Selector(as_label(name, value))
        cursor = cursor or uuid.uuid4().hex
        more = False
        try:
            ids = self._listings.read(selector, cursor)
            start = bisect.bisect_right(ids, after)
            texts = map(quote, itertools.islice(ids, start, None))
            end = start + max(1, fitting(texts, self._room(limit)))
            more = end < len(ids)
        finally:
            if not more:
                self._listings.end(selector, cursor)
        return {"ids": ids[start:end], "more": more, "cursor": cursor}

    def _room(self, limit: int) -> int:
        return min(limit, self._limit) - OVERHEAD

    def _part_size(self, limit: int) -> int:
        """A part is escaped twice, and each time may double its size."""
        return self._room(limit) // 4

    def _rows(self, given: list[str], digests: dict[str, str], room: int) -> list[str]:
        """The rows of the first ids. For speed, it stops soon after they have filled the room."""
        ids = [as_id(id) for id in items("ids", given)]
        found = self._source.read_resources(ids)
        rows: list[str] = []
        size = 0
        while len(rows) < len(ids) and size <= room:
            # The rows so far suggest how many more will fit.
            step = 1 + len(rows) * (room - size) // max(1, size)
            some = ids[len(rows) : len(rows) + step]
            answer = self._source.encode({id: found[id] for id in some if id in found})
            more = [_row(id, answer, digests.get(id)) for id in some]
            rows += more
            size += sum(map(len, more))
        return rows

    def _ascii_row(self, id: str) -> str:
        (text,) = self._rows([id], {}, NO_LIMIT)
        if text.isascii():
            return text
        return json.dumps(json.loads(text), separators=(",", ":"))


def _list_of(rows: list[str], as_text: bool) -> str:
    """The JSON of a list of these rows, or that of a text which holds that JSON."""
    text = "[" + ",".join(filter(None, rows)) + "]"
    return exact_json.dumps(text, "the answer") if as_text else text


def _row(id: str, answer: Answer, watchers_digest: str | None) -> str:
    """The JSON text of one resource, which is empty if the resource does not exist."""
    value = answer.values.get(id)
    if value is None:
        return ""
    # For speed, the id alone stands for a value that the watcher already has.
    if watchers_digest and watchers_digest == digest(value) and id not in answer.misfits:
        return quote(id)
    state = f'"data":{value.text}'
    if id in answer.misfits:
        state = f'"misfit":{quote(answer.misfits[id])}'
    elif value.unset:
        state += f',"unset":{value.unset}'
    labels = _encode_labels(value.labels)
    return f'{{"id":{quote(id)},"revision":{value.revision},{state},"labels":{labels}}}'


@dataclass
class KeptListing:
    """The latest read of one selector's ids, and the watchers that are paging through it."""

    ids: list[str] = field(default_factory=list)
    # The number of the request that read the ids.
    read_by: int = -1
    # The number of the first request of each cursor.
    cursors: Recent[str, int] = field(default_factory=lambda: Recent(MAX_CURSORS))
    # The time of the latest request.
    asked_at: float = 0


class Listings:
    """Keeps a listing between its pages, so that each publisher reads it once.

    A cursor stands for one watcher's way through a listing. Any read that began after we first saw
    the cursor will do for it, since the watcher gets the events of all later changes. So cursors
    share the latest read of their selector.

    Worker threads use it. ``_lock`` guards ``_kept`` and the listings in it.
    """

    def __init__(self, source: SourceFunctions) -> None:
        self._source = source
        self._lock = threading.Lock()
        # The requests are numbered, which tells whether a read began after a cursor was first seen.
        self._requests = itertools.count()
        # The listing of each selector. The one that was asked for last stands last.
        self._kept: OrderedDict[Selector, KeptListing] = OrderedDict()

    def read(self, selector: Selector, cursor: str) -> list[str]:
        """The selector's ids, in order."""
        with self._lock:
            request = next(self._requests)
            listing = self._kept.setdefault(selector, KeptListing())
            listing.asked_at = monotonic()
            self._kept.move_to_end(selector)
            first_request = listing.cursors.get(cursor, request)
            listing.cursors.put(cursor, first_request)
            if listing.read_by >= first_request:
                return listing.ids
        ids = sorted(set(self._source.read_ids(selector)))
        with self._lock:
            if request > listing.read_by:
                listing.ids = ids
                listing.read_by = request
            self._drop_old_listings()
        return ids

    def end(self, selector: Selector, cursor: str) -> None:
        with self._lock:
            if listing := self._kept.get(selector):
                listing.cursors.pop(cursor, None)
                if not listing.cursors:
                    del self._kept[selector]

    def _drop_old_listings(self) -> None:
        too_old = monotonic() - KEEP_LISTING
        kept_ids = 0
        # The loop goes from the newest listing but one to the oldest.
        for selector, listing in list(reversed(self._kept.items()))[1:]:
            kept_ids += len(listing.ids)
            if kept_ids > MAX_KEPT_IDS or listing.asked_at < too_old:
                del self._kept[selector]
