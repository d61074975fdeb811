from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prometheus_client import CollectorRegistry

from .kit import Desk


@pytest.fixture
def serve(amqp_connect):
    """`serve(name, url, bus={...}, **options)` serves a new Desk as "desk", on a bus of its own.

    The Desk has that `bus`, its `registry` and its `server`.
    """
    desks = []

    def serve(name="desk", url=None, bus=None, **options):
        desk = Desk(name)
        desks.append(desk)
        desk.registry = CollectorRegistry()
        desk.bus = amqp_connect(url, registry=desk.registry, **bus or {})
        desk.server = desk.bus.serve("desk", desk, **options)
        return desk

    yield serve
    for desk in desks:
        desk.gate.set()


@pytest.fixture
def desk(serve):
    return serve()


@pytest.fixture
def client(amqp_bus):
    """A client of "desk", on the bus that goes through `amqp_link`."""
    return amqp_bus.client("desk", timeout=200)


@pytest.fixture
def broker_setting(amqp_broker):
    """`broker_setting(name, number)` holds for the channels that are opened later in this test."""

    def put(name, value):
        # RabbitMQ 3 reads the application's settings, and 4 keeps some as persistent terms.
        amqp_broker.eval(f"application:set_env(rabbit, {name}, {value})")
        amqp_broker.eval(f"persistent_term:put({name}, {value})")

    def change(name, value):
        undo.callback(
            put, name, amqp_broker.eval(f"element(2, application:get_env(rabbit, {name}))")
        )
        put(name, value)

    with ExitStack() as undo:
        yield change


@pytest.fixture
def background():
    """Runs a blocking function on another thread, and returns its future."""
    pool = ThreadPoolExecutor(64)
    yield pool.submit
    pool.shutdown(wait=False)
