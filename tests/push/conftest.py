"""A source, its publisher, and an agent that watches it through a link that can be cut."""

import pytest

from pyamqprpc._push import audience, cache, syncer

from .scene import Scene


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(syncer, "JITTER", 0.05)
    monkeypatch.setattr(cache, "SECOND_FETCH_AFTER", 0.1)
    monkeypatch.setattr(audience, "LEASE", 0.05)
    monkeypatch.setattr(cache, "MAX_BACKOFF", 0.2)


@pytest.fixture
def scene(short_waits, amqp_connect, amqp_link, amqp_registry):
    return Scene(amqp_connect, amqp_link, amqp_registry, "direct")


@pytest.fixture(params=["direct", "topic"])
def routed(request, short_waits, amqp_connect, amqp_link, amqp_registry):
    """A scene under each routing."""
    return Scene(amqp_connect, amqp_link, amqp_registry, request.param)
