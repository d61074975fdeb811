import pytest

from pyamqprpc._amqp import closing

from .helpers import Listener, Service


@pytest.fixture
def service(amqp_connect):
    """A `Service` on the topic "svc", on a bus of its own."""
    service = Service()
    amqp_connect().serve("svc", service)
    yield service
    service.release.set()


@pytest.fixture
def listener(admin):
    return Listener(admin)


@pytest.fixture
def patient(monkeypatch):
    """Keeps a close from taking a broker on a busy machine for a silent one."""
    monkeypatch.setattr(closing, "PATIENCE", 20)
    monkeypatch.setattr(closing, "RESERVE", 2.5)
