"""pytest fixtures. Ask for them in your top-level ``conftest.py``::

pytest_plugins = ["pyamqprpc.testing.plugin"]
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest
from prometheus_client import CollectorRegistry

import pyamqprpc

from . import Broker, Proxy, QpidBroker
from ._qpid import chosen_broker

Connect = Callable[..., pyamqprpc.Bus]


@contextmanager
def _connecting(default_url: str) -> Iterator[Connect]:
    with ExitStack() as buses:

        def connect(url: Any = None, **options: Any) -> pyamqprpc.Bus:
            options.setdefault("registry", CollectorRegistry())
            bus = pyamqprpc.connect(default_url if url is None else url, **options)
            buses.callback(bus.close, timeout=5)
            return bus

        yield connect


@pytest.fixture
def memory_url() -> str:
    """A ``memory://`` URL that belongs to this test."""
    return f"memory://test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def memory_connect(memory_url: str) -> Iterator[Connect]:
    """Like `pyamqprpc.connect`, by default to `memory_url` and with a new registry.

    The buses are closed after the test, the newest first.
    """
    with _connecting(memory_url) as connect:
        yield connect


@pytest.fixture
def memory_bus(memory_connect: Connect) -> pyamqprpc.Bus:
    """A bus that needs no broker."""
    return memory_connect()


@pytest.fixture(scope="session")
def amqp_broker() -> Iterator[Broker | QpidBroker]:
    """A private broker for this run: RabbitMQ, or Qpid if ``PYAMQPRPC_QPID_LIB`` is set."""
    with chosen_broker() as broker:
        yield broker


@pytest.fixture
def amqp_url(amqp_broker: Broker | QpidBroker) -> Iterator[str]:
    """The URL of an empty vhost that belongs to this test."""
    with amqp_broker.vhost() as url:
        yield url


@pytest.fixture
def amqp_link(amqp_url: str) -> Iterator[Proxy]:
    """A link to this test's vhost that the test can cut."""
    with Proxy(amqp_url) as link:
        yield link


@pytest.fixture
def amqp_connect(amqp_url: str, amqp_link: Proxy) -> Iterator[Connect]:
    """Like `pyamqprpc.connect`, by default straight to this test's vhost and with a new registry.

    The buses are closed after the test, the newest first.
    """
    with _connecting(amqp_url) as connect:
        yield connect
        # A link left silent would make each bus on it wait out its timeout.
        amqp_link.restore()


@pytest.fixture
def amqp_registry() -> CollectorRegistry:
    """The registry that holds the metrics of `amqp_bus`."""
    return CollectorRegistry()


@pytest.fixture
def amqp_bus(
    amqp_connect: Connect, amqp_link: Proxy, amqp_registry: CollectorRegistry
) -> pyamqprpc.Bus:
    """A bus on this test's vhost, connected through `amqp_link`."""
    return amqp_connect(amqp_link.url, registry=amqp_registry)
