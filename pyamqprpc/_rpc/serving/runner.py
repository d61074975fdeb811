"""Running a request on a worker thread: middleware, conversion, the method, and its answer."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pyamqprpc._base import exact_json, logs
from pyamqprpc._base.clock import monotonic
from pyamqprpc._errors import EncodeError, Error, InvalidArguments, Retry
from pyamqprpc._rpc import failures, middleware, wire
from pyamqprpc._rpc.middleware import Middleware
from pyamqprpc._rpc.request import OwnCall, RunningRequest, running

from .job import Job
from .policy import ServerPolicy

_log = logs.SERVER

# For speed, a result of one of these types is not checked for being an iterator or a coroutine.
_VALUES = frozenset({dict, list, str, int, bool, float, type(None)})


class Ending(NamedTuple):
    """How a run ended."""

    # The outcome as the metrics label it, or "expired" if the run never began.
    outcome: str
    # The duration of the run.
    seconds: float = 0
    # The messages that answer a call. The oldest callers need two: see `Incoming.replies`.
    replies: Sequence[bytes] = ()
    # The reason with which a cast that raised is parked.
    parking_reason: str = ""
    # The delay that a cast has asked for by raising `Retry`.
    retry_after: float = 0
    # The reason why the method was not entered, if the request was at fault.
    refusal: Error | None = None


class ServerView(NamedTuple):
    """What a running request knows of its server."""

    topic: str
    policy: ServerPolicy[Job]
    max_message_bytes: int
    middleware: Sequence[Middleware]
    #: This function hears that a job's method has made a call: see `RunningRequest.call_begins`.
    call_begins: Callable[[Job, object, str, bool], OwnCall | None]


class _ServedRequest(RunningRequest):
    """The request as its method and the server's middleware see it."""

    __slots__ = ("_job", "_server")

    def __init__(self, server: ServerView, job: Job, args: dict[str, Any]) -> None:
        self._args = args
        self._args_are_decoded = not job.method.typed
        self._server = server
        self._job = job
        self._context = None
        self.has_ended = False
        self.topic = server.topic
        self.method = job.name
        self.is_cast = job.is_cast
        self.deadline = math.inf if job.stream else job.deadline

    @property
    def method_args(self) -> dict[str, Any]:
        """The arguments for the method. Those of a contract may still be ``Raw``."""
        return self._args

    @property
    def cancelled(self) -> bool:
        stream = self._job.stream
        if self._job.cancelled or (stream and stream.error):
            return True
        return super().cancelled

    @property
    def draining(self) -> bool:
        return self._server.policy.draining

    @property
    def redelivered(self) -> bool:
        return self._job.seen_before

    @property
    def attempt(self) -> int:
        return self._job.attempt

    def _read_context(self) -> dict[str, Any]:
        return wire.read_context(self._job.delivery.body)

    def call_begins(self, io: object, control_key: str, blocking: bool) -> OwnCall | None:
        return self._server.call_begins(self._job, io, control_key, blocking)


class Run:
    """One request on its worker, which is the only thread that uses this."""

    __slots__ = ("_is_admitted", "_job", "_refusal", "_server", "_unset")

    def __init__(self, server: ServerView, job: Job) -> None:
        self._server = server
        self._job = job
        # Whether the middleware has let the request through.
        self._is_admitted = False
        # The error, if the arguments did not fit and so the method was not entered.
        self._refusal: InvalidArguments | None = None
        # The fields of pydantic models that the caller left unset: see `typed.unset`.
        self._unset: Any = None

    def execute(self) -> Ending:
        """Run the request, and return how that ended. No error of users' code escapes.

        Call it in a fresh ``contextvars`` context.
        """
        server = self._server
        job = self._job
        began = monotonic()
        if began >= job.deadline:
            return Ending("expired")
        try:
            request = self._read_request()
        except Error as refusal:
            return Ending("bad_request", refusal=refusal)
        running.set(request)
        try:
            if server.middleware:
                replies = self._answer_within_middleware(request)
            else:
                replies = self._answer(request)
            return Ending("ok", monotonic() - began, replies)
        except BaseException as error:  # The caller must get an answer even after `SystemExit`.
            running.set(None)  # A log handler that casts must not inherit from this request.
            return self._failed(error, monotonic() - began)
        finally:
            request.has_ended = True

    def _read_request(self) -> _ServedRequest:
        """Check the names of the arguments, and decode them. Raises the reason for a refusal.

        For speed, the worker does this: objects that one thread makes, uses and frees stay in the
        processor's cache. A contract reads each argument straight from its text.
        """
        job = self._job
        payload = job.incoming.payload
        args = payload.get("args", {})
        job.method.check(args)
        try:
            if job.method.typed:
                self._unset = wire.decoded(payload.get("_unset"))
                # Middleware may change the arguments, and the I/O thread owns the payload.
                args = dict(args)
            else:
                args = {name: wire.decoded(value) for name, value in args.items()}
        except (ValueError, MemoryError) as error:
            raise wire.unreadable(job.name, error) from None
        return _ServedRequest(self._server, job, args)

    def _answer_within_middleware(self, request: _ServedRequest) -> list[bytes]:
        entered = middleware.enter(self._server.middleware, request)
        try:
            replies = self._answer(request)
        except BaseException as error:
            middleware.leave(entered, error)
            raise
        middleware.leave(entered)
        return replies

    def _answer(self, request: _ServedRequest) -> list[bytes]:
        """Run the method, and return the replies that carry its result."""
        self._is_admitted = True
        job = self._job
        result = self._call_method(request.method_args)
        has_items = self._has_items(result)
        if job.is_cast:
            if has_items:
                _for_each(result, lambda item: None)
            return []
        replies = self._replies(result, has_items)
        # Only the first reply can hold the result.
        size = len(replies[0])
        limit = self._server.max_message_bytes
        if size > limit:
            raise EncodeError(f"the reply of {size} bytes is over max_message_bytes of {limit}")
        return replies

    def _replies(self, result: Any, has_items: bool) -> list[bytes]:
        """The result as a stream, as one list of items, as bytes behind the JSON, or as JSON."""
        job = self._job
        if job.stream:
            text = self._stream_items(result) if has_items else self._encode(result, "the result")
            return job.incoming.replies(text, offset=job.stream.offset)
        if has_items:
            return job.incoming.replies(self._list_items(result))
        if type(result) is bytes and job.method.typed and job.method.typed.returns_bytes:
            reply = job.incoming.binary_reply(result)
            if reply:
                return [reply]
        return job.incoming.replies(self._encode(result, "the result"))

    def _call_method(self, args: dict[str, Any]) -> Any:
        """Convert the arguments by the method's contract, if it has one, and call it."""
        method = self._job.method
        if method.typed:
            try:
                args = method.typed.load_arguments(args, self._unset)
            except InvalidArguments as refusal:
                self._refusal = refusal
                raise
        try:
            return method.function(**args)
        except TypeError as error:
            self._refusal = method.argument_error(error)
            if self._refusal:
                raise self._refusal from None
            raise

    def _has_items(self, result: Any) -> bool:
        """Whether a result is to be iterated. Raises ``TypeError`` if it is to be awaited."""
        method = self._job.method
        if type(result) not in _VALUES:
            if inspect.isawaitable(result) or inspect.isasyncgen(result):
                if inspect.iscoroutine(result):
                    result.close()
                kind = type(result).__name__
                raise TypeError(f"{method.name} returned {kind!r}, and nothing awaits it")
            if isinstance(result, Iterator):
                return True
        if method.typed:
            return method.typed.yields
        return self._job.stream is not None and type(result) is list

    def _encode(self, value: Any, what: str) -> bytes:
        """A result or an item as JSON. ``what`` begins the message of an ``EncodeError``."""
        typed = self._job.method.typed
        if typed and typed.converts_result:
            return typed.encode_result(value, with_unset=self._unset is not None)
        return exact_json.encode(value, what)

    def _stream_items(self, items: Iterable[Any]) -> bytes:
        """Send the items as they come, and return the result for the final reply."""
        stream = self._job.stream
        assert stream
        limit = self._server.max_message_bytes

        def send(item: Any) -> None:
            text = self._encode(item, "an item")
            # For speed, only an item that might be over the limit is measured within a reply. An
            # envelope at most doubles a text. We allow 1000 bytes for the rest of a reply, and
            # 100 for the further keys of a batch.
            might_be_over = 2 * len(text) + 1000 > limit
            if might_be_over and len(self._job.incoming.replies(text)[0]) + 100 > limit:
                raise EncodeError(f"an item is over max_message_bytes of {limit}")
            stream.put(text)

        _for_each(items, send)
        if stream.error:  # A generator that saw `cancelled` may have returned early.
            raise stream.error
        # The result is the items that no batch has carried, of which there are none.
        return b"[]"

    def _list_items(self, items: Iterable[Any]) -> bytes:
        """The items as one JSON list, for a caller that does not read a stream."""
        limit = self._server.max_message_bytes
        texts = []
        size = 0

        def add(item: Any) -> None:
            nonlocal size
            text = self._encode(item, "an item")
            texts.append(text)
            size += len(text)
            if size > limit:
                raise EncodeError(f"the items are over max_message_bytes of {limit}; use stream")

        _for_each(items, add)
        return b"[%b]" % b",".join(texts)

    def _failed(self, error: BaseException, seconds: float) -> Ending:
        """The ending of a run that raised."""
        job = self._job
        topic = self._server.topic
        if error is self._refusal:
            return Ending("bad_request", seconds, refusal=self._refusal)
        if job.stream and job.stream.error and error is job.stream.error:
            failure = failures.verdict(job.stream.error)
            return Ending("cancelled", seconds, job.incoming.replies(failure=failure))
        if job.is_cast and isinstance(error, Retry):
            why = f"it raised Retry {job.attempt} times"
            return Ending("retry", seconds, parking_reason=why, retry_after=error.after)
        wrapped = failures.unwrap_expected(error)
        expected = wrapped is not None or isinstance(error, job.method.raises)
        summary = failures.summary(error)
        if not expected:
            _log.error("%s.%s raised", topic, job.name, exc_info=error)
        elif job.is_cast and not self._is_admitted:
            # The cast has not run, and no caller will hear of that.
            _log.warning("%s.%s: middleware refused a cast with %s", topic, job.name, summary)
        reported = error if wrapped is None else wrapped
        replies = failure_replies(job, reported, self._server.max_message_bytes, expected)
        outcome = "expected" if expected else "error"
        return Ending(outcome, seconds, replies, f"it raised {summary}")


def _for_each(items: Iterable[Any], take: Callable[[Any], None]) -> None:
    """Hand each item to ``take``. A generator is closed at once, even if that raises."""
    try:
        for item in items:
            take(item)
    finally:
        close = getattr(items, "close", None)
        if close:
            close()


def failure_replies(
    job: Job, error: BaseException, limit: int, expected: bool = False
) -> list[bytes]:
    """The replies that tell a caller of this error, within the limit on their size."""
    if job.is_cast:
        return []
    try:
        failure = failures.describe(error, expected)
    except Exception:  # Reading the error's attributes runs users' code, which may raise.
        error = EncodeError(f"it raised {type(error).__name__}, which cannot be described")
        failure = failures.describe(error)
    replies = job.incoming.replies(failure=failure)
    if len(replies[0]) > limit:
        # A failure has three texts, in which a character takes up to 20 bytes once escaped.
        # Its keys and the rest of the reply are allowed 700 bytes.
        room = (limit - 700) // (3 * 20)
        replies = job.incoming.replies(failure=failures.describe(error, expected, room))
    return replies
