"""pyamqprpc with OpenTelemetry's SDK on each side, which records every span and exports none."""

from functools import partial

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from pyamqprpc import otel

from . import middleware

THREAD_SAFE = True

trace.set_tracer_provider(TracerProvider())

serve = partial(middleware.serve, layer=otel.server)
connect = partial(middleware.connect, layer=otel.client)
