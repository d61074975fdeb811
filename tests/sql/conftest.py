"""An empty database for each test, on a server of this process's own or on SQLite."""

import pytest

from pyamqprpc.sql import _inspector, _watchdog
from tests.kit.mariadb import MariaDB
from tests.kit.postgres import Postgres

from .kit import DATABASES, MYSQL_DRIVERS, Db, Fleet


@pytest.fixture(scope="session")
def _postgres():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture
def postgres(_postgres):
    """The server behind `db`, which the test may stop or kill."""
    yield _postgres
    _postgres.clear()


@pytest.fixture(scope="session")
def _mariadb():
    with MariaDB() as mariadb:
        yield mariadb


@pytest.fixture
def mariadb(_mariadb):
    """The server behind `db`, which the test may stop or kill."""
    yield _mariadb
    _mariadb.clear()


def pytest_itemcollected(item):
    """Whatever needs MariaDB is left to `make test-mariadb`."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("db") in MYSQL_DRIVERS:
        item.add_marker("mariadb")


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "db" in metafunc.fixturenames and not any("db" in mark.args[0] for mark in marks):
        metafunc.parametrize("db", DATABASES, indirect=True)


@pytest.fixture
def db(request, tmp_path):
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path}/db"
    elif request.param in MYSQL_DRIVERS:
        url = request.getfixturevalue("mariadb").url(request.param)
    else:
        url = request.getfixturevalue("postgres").url(request.param)
    with Db(url) as db:
        yield db


@pytest.fixture
def fleet(db, timings, amqp_connect, amqp_bus, amqp_registry):
    timings.second_fetch_after = 0.05
    timings.resync_jitter = 0.05
    timings.max_fetch_backoff = 0.1
    return Fleet(db.install(), amqp_connect, amqp_bus, amqp_registry)


@pytest.fixture
def quick_checks(monkeypatch):
    """No challenge ends, so that a relay which is merely slow is never taken for dead."""
    monkeypatch.setattr(_inspector, "CHECK_EVERY", 0.05)
    monkeypatch.setattr(_inspector, "TAKE_OVER_AFTER", 600)
    monkeypatch.setattr(_watchdog, "LOOK_EVERY", 0.02)
