"""OpenTelemetry tracing, as middleware. It needs the extra ``otel``.

.. code-block:: python

    bus = pyamqprpc.connect(client_middleware=[otel.client], server_middleware=[otel.server])

The trace travels in the request's context, as it does with oslo.messaging's own tracing.
"""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager

from opentelemetry import propagate, trace
from opentelemetry.context import Context, attach, detach

from ._errors import RemoteError, Retry
from ._rpc.request import Request
from ._version import __version__

__all__ = ["client", "server"]

_tracer = trace.get_tracer("pyamqprpc", __version__)


@contextmanager
def client(request: Request) -> Iterator[None]:
    """Makes a span for each request that a bus sends, and passes it on in W3C's format."""
    with _span(
        request, trace.SpanKind.PRODUCER if request.is_cast else trace.SpanKind.CLIENT, None
    ):
        for key in propagate.get_global_textmap().fields:  # inherited ones describe another span
            request.context.pop(key, None)
        propagate.inject(request.context)
        yield


def server(request: Request) -> AbstractContextManager[None]:
    """Makes a span for each request that a bus serves, as a child of its caller's."""
    carrier = {key: value for key, value in request.context.items() if isinstance(value, str)}
    kind = trace.SpanKind.CONSUMER if request.is_cast else trace.SpanKind.SERVER
    return _span(request, kind, propagate.extract(carrier))


@contextmanager
def _span(request: Request, kind: trace.SpanKind, parent: Context | None) -> Iterator[None]:
    name = f"{request.topic}/{request.method}"
    attributes = {"rpc.system.name": "pyamqprpc", "rpc.method": name}
    token = None if parent is None else attach(parent)  # so that its baggage goes on, too
    try:
        with _tracer.start_as_current_span(
            name,
            kind=kind,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except (CancelledError, Retry):  # somebody's choice, not a fault
                raise
            except BaseException as error:
                error_type = (
                    error.exc_type if isinstance(error, RemoteError) else type(error).__name__
                )
                span.set_attribute("error.type", error_type)
                span.set_status(trace.StatusCode.ERROR, str(error))
                span.record_exception(error)
                raise
    finally:
        if token:
            detach(token)
