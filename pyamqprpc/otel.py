"""OpenTelemetry tracing, as middleware. It needs the extra ``otel``.

.. code-block:: python

    bus = pyamqprpc.connect(client_middleware=[otel.client], server_middleware=[otel.server])

The trace travels in the request's context, as it does with oslo.messaging's own tracing.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager

from opentelemetry import propagate, trace
from opentelemetry.context import attach, detach

from ._base import logs
from ._errors import Error, RemoteError, Retry
from ._push.resource import Change, Data
from ._push.watching.workers import current_resource, refuse_if_body_would_not_run
from ._rpc.request import Request
from ._version import __version__

__all__ = ["client", "handler", "server"]

_tracer = trace.get_tracer("pyamqprpc", __version__)
# Whether a fault of tracing has been logged.
_has_failed = False


@contextmanager
def client(request: Request) -> Iterator[None]:
    """Makes a span for each request that a bus sends, and passes it on in W3C's format."""
    kind = trace.SpanKind.PRODUCER if request.is_cast else trace.SpanKind.CLIENT
    with _request_span(request, kind, None):
        with _surviving_faults():
            # Fields that the context has inherited describe another span.
            for key in propagate.get_global_textmap().fields:
                request.context.pop(key, None)
            propagate.inject(request.context)
        yield


def server(request: Request) -> AbstractContextManager[None]:
    """Makes a span for each request that a bus serves, as a child of its caller's."""
    carrier = {key: value for key, value in request.context.items() if isinstance(value, str)}
    kind = trace.SpanKind.CONSUMER if request.is_cast else trace.SpanKind.SERVER
    return _request_span(request, kind, carrier)


def handler(on_change: Callable[[Change[Data]], object]) -> Callable[[Change[Data]], object]:
    """Decorates a watch's ``on_change``, so that each run is a span that names the resource."""
    refuse_if_body_would_not_run(on_change)

    @functools.wraps(on_change)
    def traced(change: Change[Data]) -> object:
        resource = current_resource()
        # A test may call the handler directly.
        if resource is None:
            return on_change(change)
        attributes = {"pyamqprpc.resource.type": resource.type, "pyamqprpc.resource.id": change.id}
        with _span(f"{resource.type}/on_change", trace.SpanKind.CONSUMER, attributes, None):
            return on_change(change)

    return traced


def _request_span(
    request: Request, kind: trace.SpanKind, carrier: Mapping[str, str] | None
) -> AbstractContextManager[None]:
    name = f"{request.topic}/{request.method}"
    return _span(name, kind, {"rpc.system.name": "pyamqprpc", "rpc.method": name}, carrier)


@contextmanager
def _span(
    name: str,
    kind: trace.SpanKind,
    attributes: Mapping[str, str],
    carrier: Mapping[str, str] | None,
) -> Iterator[None]:
    """Run a block as a span. ``carrier`` names its parent, if that is not the current span."""
    span: trace.Span = trace.INVALID_SPAN
    cleanups = ExitStack()
    with _surviving_faults():
        if carrier is not None:
            # The whole context is attached, so that the caller's baggage goes on too.
            cleanups.callback(detach, attach(propagate.extract(carrier)))
        span = _tracer.start_span(name, kind=kind, attributes=attributes)
        cleanups.callback(span.end)
        cleanups.callback(detach, attach(trace.set_span_in_context(span)))
    try:
        yield
    except (CancelledError, Retry):
        # These are somebody's choice, so the span shows no error.
        raise
    except BaseException as error:
        with _surviving_faults():
            span.set_attribute("error.type", _error_type(error))
            span.set_status(trace.StatusCode.ERROR, str(error))
            span.record_exception(error)
        raise
    finally:
        with _surviving_faults():
            cleanups.close()


def _error_type(error: BaseException) -> str:
    """The name by which the error's class is imported, which is the same on both ends of a call."""
    module = type(error).__module__
    name = type(error).__name__
    if isinstance(error, RemoteError):
        module = error.module
        name = error.exc_type
    if module == Error.__module__:
        module = "pyamqprpc"
    return name if module in ("", "builtins") else f"{module}.{name}"


@contextmanager
def _surviving_faults() -> Iterator[None]:
    """A sampler, processor or propagator that raises costs the span, and never the request."""
    global _has_failed
    try:
        yield
    except Exception:
        if not _has_failed:
            _has_failed = True
            logs.BUS.exception("spans are being lost, as tracing has raised an error")
