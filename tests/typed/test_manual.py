"""The manual's pages on calls, run as they are printed."""

import asyncio
import functools
import hmac
import os
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace

import httpx
import pytest
import sqlalchemy
from fastapi import FastAPI
from sqlalchemy.orm import sessionmaker

from pyamqprpc import RemoteError, rpc
from pyamqprpc._rpc.calling.caller import CALL_BYTES
from tests.kit import wait_until
from tests.kit.postgres import Postgres
from tests.manual import example, run_example


class Ports:
    @rpc
    def get(self, port_id):
        return {"id": port_id}


@pytest.fixture
def howto(memory_connect):
    library = SimpleNamespace(connect=memory_connect)
    return functools.partial(run_example, "howto", pyamqprpc=library, contextmanager=contextmanager)


@pytest.mark.parametrize(("page", "containing"), [("rpc", "api-1"), ("typed", "NetworkService")])
def test_a_pages_opening_example_runs(page, containing, monkeypatch, memory_url):
    monkeypatch.setenv("PYAMQPRPC_URL", memory_url)
    assert not run_example(page, containing).bus.connected


def test_the_stream_example_reads_every_port(memory_bus):
    names = run_example("long-work", "list_ports", bus=memory_bus, rpc=rpc).names
    assert names == [f"port-{number}" for number in range(200)]


def test_the_token_check_lets_only_the_token_through(howto, memory_bus, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "s3cret")
    agent = howto("check_token", os=os, hmac=hmac, Ports=Ports).agent_bus
    assert agent.client("ports").call("get", port_id=1) == {"id": 1}
    for context in ({}, {"token": "wröng\ud800"}, {"token": ["s3cret"]}):
        with pytest.raises(RemoteError, match="PermissionError: bad token"):
            memory_bus.client("ports", context=context).call("get", port_id=1)


def test_the_session_commits_before_the_reply_and_rolls_back_on_an_error(howto, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db")
    page = howto("sessionmaker", engine=engine, sessionmaker=sessionmaker, ContextVar=ContextVar)

    class Database:
        @rpc
        def execute(self, statement, fail=False):
            page.session.get().execute(sqlalchemy.text(statement))
            assert not fail

    page.bus.serve("db", Database())
    client = page.bus.client("db")
    client.call("execute", statement="create table ports (id int)")
    client.call("execute", statement="insert into ports values (1)")
    with pytest.raises(RemoteError):
        client.call("execute", statement="insert into ports values (2)", fail=True)
    with engine.connect() as connection:
        assert connection.exec_driver_sql("select id from ports").all() == [(1,)]
    engine.dispose()


DJANGO = """
import sys
from contextlib import contextmanager
import django, django.db, django.conf
import pyamqprpc

database = dict(ENGINE="django.db.backends.postgresql", NAME="postgres", USER="postgres")
database |= dict(HOST="127.0.0.1", PORT=sys.argv[1], PASSWORD=sys.argv[2])
django.conf.settings.configure(DATABASES={{"default": database}})
django.setup()

{recipe}

def fetch(ids):
    with django.db.connection.cursor() as cursor:
        cursor.execute("select pg_backend_pid()")
        return [pyamqprpc.Resource(ids[0], 1, cursor.fetchone()[0])]

for type, bus in [("with", bus), ("without", pyamqprpc.connect())]:
    bus.publisher(type, fetch=fetch, workers=1)
    watch = bus.watch(type)
    watch.subscribe("a")
    watch.get("a")
    with django.db.connection.cursor() as cursor:
        cursor.execute(
            "select pg_terminate_backend(pid, 10000) from pg_stat_activity"
            " where pid <> pg_backend_pid() and backend_type = 'client backend'"
        )
    watch.resync()
    print(type, watch.wait_synced(30 if type == "with" else 1.5))
"""


@pytest.mark.slow
def test_only_with_the_django_middleware_does_a_fetch_outlive_its_connection(spawn_alone):
    with Postgres() as postgres:
        program = DJANGO.format(recipe=example("howto", "close_old_connections"))
        child = spawn_alone(program, postgres.port, postgres.password)
        assert child.readlines(60) == ["with True", "without False"]


def test_fastapi_calls_without_blocking_its_loop_during_an_outage(
    howto, amqp_bus, amqp_link, amqp_connect, timings
):
    timings.max_pending_bytes = 3 * CALL_BYTES  # so that most of the submits block
    amqp_connect().serve("ports", Ports())
    app = howto("FastAPI", asyncio=asyncio, FastAPI=FastAPI, bus=amqp_bus).app
    app.get("/alive")(lambda: "yes")

    async def browse():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as web:
            with amqp_link.outage():
                wait_until(lambda: not amqp_bus.connected)
                waiting = [asyncio.create_task(web.get(f"/ports/{n}")) for n in range(10)]
                while not amqp_bus._lifecycle.caller().room._waiters:
                    await asyncio.sleep(0.01)
                assert (await web.get("/alive")).json() == "yes"
                assert not any(task.done() for task in waiting)
            return [answer.json() for answer in await asyncio.gather(*waiting)]

    assert asyncio.run(browse()) == [{"id": str(n)} for n in range(10)]
