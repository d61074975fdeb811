"""Calls, casts, gathers and streams from asyncio."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import gc
import itertools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from uuid import UUID, uuid4

import pytest
import uvloop
from prometheus_client import CollectorRegistry

from pyamqprpc import (
    Api,
    CallTimeout,
    Closed,
    ConfigError,
    ConnectionLost,
    EncodeError,
    NoSuchMethod,
    RemoteError,
    SendTimeout,
    Unavailable,
    current_request,
    rpc,
)
from pyamqprpc._rpc.calling.outgoing import CALL_BYTES
from tests.kit import Echo, metric, wait_until

from .kit import WAIT, Desk, inside


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    """Runs a coroutine on a new loop of each kind."""
    return asyncio.run if request.param == "asyncio" else uvloop.run


async def until(condition):
    """Like `wait_until`, but the loop goes on."""
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


@dataclass
class Port:
    id: UUID


class Network(Api):
    @rpc(raises=[LookupError])
    def get(self, id: UUID) -> Port: ...

    @rpc(raises=[LookupError])
    def ports(self, ids: list[UUID]) -> Iterator[Port]: ...


MISSING = UUID(int=0)


class NetworkService(Network):
    def __init__(self):
        self.asked = []

    def get(self, id):
        self.asked.append(id)
        if id == MISSING:
            raise LookupError("no such port")
        return Port(id)

    def ports(self, ids):
        yield from map(self.get, ids)


class Work:
    def __init__(self):
        self.started = threading.Event()
        self.ended = threading.Event()

    @rpc
    def until_cancelled(self):
        self.started.set()
        wait_until(lambda: current_request().cancelled)
        self.ended.set()

    @rpc
    def count(self, to=None, then_wait=False):
        try:
            self.started.set()
            yield from itertools.islice(itertools.count(), to)
            if then_wait:
                self.until_cancelled()
        finally:
            self.ended.set()


@pytest.fixture
def work(memory_connect):
    work = Work()
    memory_connect().serve("work", work)
    work.client_bus = memory_connect()
    work.client = work.client_bus.client("work")
    return work


# The same results as the blocking methods


def test_each_method_has_the_types_and_errors_of_its_contract(any_connect, run):
    service = NetworkService()
    any_connect().serve("network", service, server="a")
    network = any_connect().client("network").aio
    id = uuid4()

    async def main():
        assert await network.call(Network.get, id) == Port(id)
        assert await network.call("get", id=str(id)) == {"id": str(id)}
        assert await network.call(Network.ports, [id]) == [Port(id)]
        assert [port async for port in network.stream(Network.ports, [id, id])] == [Port(id)] * 2
        answers = await network.gather(Network.get, id)
        assert {name: answer.result(0) for name, answer in answers.items()} == {"a": Port(id)}
        other_id = uuid4()
        assert await network.cast(Network.get, other_id) is None
        await until(lambda: other_id in service.asked)

        with pytest.raises(LookupError, match="no such port"):
            await network.call(Network.get, MISSING)
        answers = await network.gather(Network.get, MISSING)
        assert type(answers["a"].exception(0)) is LookupError
        with pytest.raises(NoSuchMethod):
            await network.call("missing")
        with pytest.raises(EncodeError, match="argument id"):
            await network.cast("get", id=id)

    run(main())


def test_options_deadlines_and_metrics_apply(memory_connect):
    registry = CollectorRegistry()
    desk = Desk()
    memory_connect().serve("desk", desk)
    client = memory_connect(registry=registry).client("desk")

    async def main():
        with pytest.raises(CallTimeout, match="no reply by the deadline"):
            await client.options(timeout=0.3).aio.call("hold", tag=1)
        desk.gate.set()
        with pytest.raises(Unavailable, match="'nobody'"):
            await client.options(server="nobody").aio.cast("note", tag=2)
        with pytest.raises(ConfigError, match="fanout"):
            await client.options(fanout=True).aio.call("note", tag=3)
        assert await client.options(reply_queue="per-call").aio.call("echo", value=4) == 4

    asyncio.run(main())
    for outcome in ("timeout", "ok"):
        assert metric(registry, "client_call_duration_seconds_count", outcome=outcome) == 1


def test_middleware_has_the_tasks_context_and_sees_each_ending(memory_connect):
    user = contextvars.ContextVar("user")
    seen = {}

    @contextlib.contextmanager
    def record(request):
        try:
            yield
        except BaseException as error:
            seen[user.get()] = type(error)
            raise
        else:
            seen[user.get()] = None

    work = Work()
    memory_connect().serve("work", work)
    client = memory_connect(client_middleware=[record]).client("work").aio

    async def main():
        user.set("call")
        await client.call("count", to=1)
        user.set("failure")
        with pytest.raises(RemoteError):
            await client.call("count", to="many")
        user.set("cancel")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(client.call("until_cancelled"), 0.05)
        user.set("stream")
        assert [number async for number in client.stream("count", to=2)] == [0, 1]
        user.set("dropped stream")
        client.stream("count")
        await until(lambda: len(seen) == 5)

    asyncio.run(main())
    cancelled = concurrent.futures.CancelledError
    assert seen == {
        "call": None,
        "failure": RemoteError,
        "cancel": cancelled,
        "stream": None,
        "dropped stream": cancelled,
    }


def test_a_method_with_a_loop_of_its_own_passes_its_context_on(memory_bus):
    class Nested:
        @rpc
        def outer(self):
            return asyncio.run(memory_bus.client("nested").aio.call("inner"))

        @rpc
        def inner(self):
            return [current_request().context, current_request().time_left() < 40]

    memory_bus.serve("nested", Nested(), workers=1)
    client = memory_bus.client("nested", context={"user": "ann"}, timeout=WAIT)
    assert client.call("outer") == [{"user": "ann"}, True]


@pytest.mark.parametrize("fails", [False, True])
def test_a_task_inherits_from_the_method_that_started_it_only_until_that_ends(memory_bus, fails):
    client = memory_bus.client("starter", timeout=1000)

    async def main():
        loop = asyncio.get_running_loop()
        first = concurrent.futures.Future()
        second = concurrent.futures.Future()
        method_has_ended = asyncio.Event()

        async def call_twice():
            first.set_result(await client.aio.call("reflect"))
            await method_has_ended.wait()
            second.set_result(await client.aio.call("reflect"))

        class Starter:
            @rpc(raises=[LookupError])
            def start(self):
                asyncio.run_coroutine_threadsafe(call_twice(), loop)
                first.result(WAIT)
                if fails:
                    raise LookupError

            @rpc
            def reflect(self):
                return [current_request().context, current_request().time_left() > 100]

        memory_bus.serve("starter", Starter())
        with contextlib.suppress(RemoteError):
            await client.options(timeout=WAIT, context={"token": "secret"}).aio.call("start")
        method_has_ended.set()
        await until(second.done)
        assert first.result() == [{"token": "secret"}, False]
        assert second.result() == [{}, True]

    asyncio.run(main())


def test_a_method_with_a_loop_of_its_own_does_not_wait_for_room(memory_bus, timings):
    """The call that the method is serving holds all the room."""
    timings.max_pending_bytes = CALL_BYTES
    client = memory_bus.client("nested", timeout=WAIT)

    class Nested(Echo):
        @rpc
        def outer(self):
            return asyncio.run(client.aio.call("echo", value="inner"))

    memory_bus.serve("nested", Nested())
    assert client.call("outer") == "inner"


def test_a_call_ends_although_the_io_thread_is_stalled(memory_bus):
    resume = threading.Event()
    inside(memory_bus).io.soon(resume.wait, WAIT)
    try:
        with pytest.raises(CallTimeout, match="no answer by the deadline"):
            asyncio.run(memory_bus.client("echo", timeout=0.05).aio.call("echo"))
    finally:
        resume.set()


def test_async_methods_and_handlers_are_refused_with_advice(memory_bus):
    async def coroutine(argument): ...

    async def generator(argument):
        yield

    for function in (coroutine, generator):
        with pytest.raises(ConfigError, match="run_coroutine_threadsafe"):
            rpc(function)
    with pytest.raises(ConfigError, match="asyncio.run inside a plain function"):
        memory_bus.watch("ports", on_change=coroutine)


# Cancelling


@pytest.mark.parametrize("method", ["call", "gather"])
def test_cancelling_a_task_cancels_its_call_on_the_server(work, run, method):
    async def main():
        task = asyncio.create_task(getattr(work.client.aio, method)("until_cancelled"))
        await until(work.started.is_set)
        task.cancel()
        await until(work.ended.is_set)
        assert task.cancelled()

    run(main())


@pytest.mark.skipif(not hasattr(asyncio, "timeout"), reason="it came with Python 3.11")
def test_a_timeout_block_cancels_its_call_on_the_server(work):
    async def main():
        with pytest.raises(TimeoutError) as caught:
            async with asyncio.timeout(None) as block:
                loop = asyncio.get_running_loop()
                started = loop.run_in_executor(None, work.started.wait, WAIT)
                started.add_done_callback(lambda _: block.reschedule(0))
                await work.client.aio.call("until_cancelled")
        assert caught.type is TimeoutError

    asyncio.run(main())
    assert work.ended.wait(WAIT)


@pytest.mark.parametrize("how", ["with", "aclose", "drop", "cancel"])
def test_leaving_a_stream_closes_its_generator(work, how):
    async def main():
        stream = work.client.aio.stream("count", to=1, then_wait=True)
        assert await anext(stream) == 0
        if how == "with":
            async with stream:
                pass
        elif how == "aclose":
            await stream.aclose()
        elif how == "cancel":
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(stream), 0.02)
        else:
            stream = None
        await until(work.ended.is_set)
        if stream is not None:
            with pytest.raises(Closed):
                await anext(stream)

    asyncio.run(main())


@pytest.mark.parametrize("face", ["blocking", "aio"])
def test_a_stream_that_is_dropped_unread_frees_its_worker(work, face):
    client = work.client.aio if face == "aio" else work.client
    stream = client.stream("count")
    assert work.started.wait(WAIT)
    del stream
    assert work.ended.wait(10)


@pytest.mark.parametrize("handed_on", [False, True])
def test_cancelling_its_last_reader_between_two_reads_closes_a_stream(work, run, handed_on):
    async def main():
        stream = work.client.aio.stream("count")
        seen = []

        async def read_one_and_dawdle():
            seen.append(await anext(stream))
            await asyncio.sleep(WAIT)

        reader = asyncio.create_task(read_one_and_dawdle())
        await until(lambda: seen)
        if handed_on:
            assert await anext(stream) == 1
        reader.cancel()
        await asyncio.wait([reader])
        if handed_on:
            assert await anext(stream) == 2
        else:
            await until(work.ended.is_set)
            with pytest.raises(Closed, match="the task that last read it was cancelled"):
                await anext(stream)

    run(main())


def test_closing_a_stream_wakes_the_task_that_waits_for_it(work):
    async def main():
        stream = work.client.aio.stream("count", to=0, then_wait=True)
        reading = asyncio.ensure_future(anext(stream))
        await until(work.started.is_set)
        await stream.aclose()
        with pytest.raises(Closed):
            await reading

    asyncio.run(main())


def test_a_failed_stream_raises_its_error_again(work, memory_bus):
    memory_bus.serve("network", NetworkService())
    id = uuid4()

    async def main():
        failing = memory_bus.client("network").aio.stream(Network.ports, [id, MISSING])
        assert await anext(failing) == Port(id)
        silent = work.client.options(timeout=0.5).aio.stream("count", to=1, then_wait=True)
        assert await anext(silent) == 0
        for _ in range(2):
            with pytest.raises(LookupError):
                await anext(failing)
            with pytest.raises(CallTimeout, match="no item within 0.5 s"):
                await anext(silent)
        await until(work.ended.is_set)

    asyncio.run(main())


def test_an_expected_error_never_looks_like_the_end_of_a_stream(memory_bus):
    class Stopping:
        @rpc(raises=[StopAsyncIteration])
        def items(self):
            yield 1
            raise StopAsyncIteration

    memory_bus.serve("stopping", Stopping())
    client = memory_bus.client("stopping", raises=[StopAsyncIteration])

    async def main():
        stream = client.aio.stream("items")
        assert await anext(stream) == 1
        for _ in range(2):
            with pytest.raises(RuntimeError, match="items raised StopAsyncIteration"):
                await anext(stream)

    asyncio.run(main())


# The loop goes on


class Ticker:
    """A task that counts the turns of its loop, and measures the longest time between two."""

    async def __aenter__(self):
        # A collection of all that the test run holds would stop the loop for seconds under load.
        gc.freeze()
        self.ticks = 0
        self.longest_lag = 0
        self._task = asyncio.create_task(self._tick())
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *exc_info):
        # A last tick measures any stall at the very end of the block.
        await asyncio.sleep(0.01)
        self._task.cancel()
        gc.unfreeze()

    async def _tick(self):
        while True:
            before = time.monotonic()
            await asyncio.sleep(0.001)
            self.ticks += 1
            self.longest_lag = max(self.longest_lag, time.monotonic() - before)


# A step that blocked would last until its timeout of WAIT. A busy machine lags far less than this.
LAG_LIMIT = 3


def test_a_reader_that_always_finds_an_item_lets_other_tasks_run(work):
    async def main():
        stream = work.client.aio.stream("count", to=50)
        await until(lambda: work.ended.is_set() and not inside(work.client_bus).pending.calls)
        async with Ticker() as ticker:
            async for _ in stream:
                time.sleep(0.002)
            assert ticker.ticks >= 5

    asyncio.run(main())


@pytest.mark.parametrize("trouble", ["outage", "alarm"])
def test_nothing_blocks_the_loop_or_holds_a_thread_while_the_bus_is_full(
    own_broker, desk, client, amqp_bus, amqp_link, amqp_registry, timings, run, trouble
):
    timings.max_pending_bytes = 5 * CALL_BYTES
    client = client.options(timeout=WAIT, idempotent=True)

    async def read(stream):
        return [item async for item in stream]

    async def pile_up():
        threads = threading.active_count()
        async with Ticker() as ticker:
            work = [client.aio.call("echo", value=number) for number in range(100)]
            work.append(client.aio.cast("note", tag="cast"))
            work.append(read(client.aio.stream("echo", value=["item"])))
            work.append(client.aio.gather("echo", value="all"))
            tasks = [asyncio.create_task(each) for each in work]
            await until(lambda: metric(amqp_registry, "client_calls_in_flight") == 102)
            with pytest.raises(SendTimeout, match="bound"):
                await client.options(timeout=0.1).aio.call("echo", value="late")
        assert ticker.longest_lag < LAG_LIMIT
        assert not any(task.done() for task in tasks)
        # A bus that is reconnecting dials on threads of its own.
        assert threading.active_count() <= threads + 4
        return tasks

    async def main():
        await client.aio.call("echo", value="the reply queue is made")
        with amqp_link.outage() if trouble == "outage" else own_broker.memory_alarm():
            # A request that is written before the bus knows of the outage may be lost.
            await until(lambda: not amqp_bus.connected or trouble == "alarm")
            tasks = await pile_up()
        return await asyncio.gather(*tasks)

    *answers, gathered = run(main())
    assert answers == [*range(100), None, ["item"]]
    assert [future.result() for future in gathered.values()] == ["all"]
    wait_until(lambda: not inside(amqp_bus).room.used)


def test_ten_thousand_calls_are_in_flight_with_no_thread(amqp_connect, amqp_registry):
    amqp_connect().serve("echo", Echo()).close()
    client = amqp_connect(registry=amqp_registry).client("echo", timeout=200)

    async def main():
        threads = threading.active_count()
        async with Ticker() as ticker:
            tasks = []
            for number in range(10_000):
                tasks.append(asyncio.create_task(client.aio.call("echo", value=number)))
                await asyncio.sleep(0)
            await until(lambda: metric(amqp_registry, "client_calls_in_flight") == 10_000)
            assert threading.active_count() <= threads
            await asyncio.to_thread(server_bus.serve, "echo", Echo())
            assert [await task for task in tasks] == list(range(10_000))
        assert ticker.longest_lag < LAG_LIMIT

    server_bus = amqp_connect()
    asyncio.run(main())


def test_several_loops_share_a_bus(memory_bus, background):
    memory_bus.serve("echo", Echo())
    client = memory_bus.client("echo").aio

    async def main(values):
        async with Ticker() as ticker:
            answers = await asyncio.gather(*(client.call("echo", value=value) for value in values))
        assert ticker.longest_lag < LAG_LIMIT
        return answers

    runs = [asyncio.run, uvloop.run] * 2
    sent = [[[loop, number] for number in range(200)] for loop in range(len(runs))]
    loops = [background(run, main(values)) for run, values in zip(runs, sent, strict=True)]
    assert [loop.result(WAIT) for loop in loops] == sent


def test_the_end_of_a_loop_cancels_its_calls(work, run):
    async def main():
        task = asyncio.create_task(work.client.aio.call("until_cancelled"))
        await until(work.started.is_set)
        return task

    assert run(main()).cancelled()
    assert work.ended.wait(WAIT)


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_loop_that_is_closed_with_calls_waiting_harms_no_other(memory_bus, new_loop, caplog):
    desk = Desk()
    memory_bus.serve("desk", desk)
    client = memory_bus.client("desk")

    async def main():
        tasks = [asyncio.create_task(client.aio.call("hold", tag=tag)) for tag in range(3)]
        await until(lambda: len(desk.started) == len(tasks))

    loop = new_loop()
    loop.run_until_complete(main())
    loop.close()
    desk.gate.set()
    wait_until(lambda: not inside(memory_bus).room.used)
    gc.collect()
    assert asyncio.run(client.aio.call("echo", value=1)) == 1
    assert not [record for record in caplog.records if record.name.startswith("pyamqprpc")]


def test_async_with_closes_the_bus_while_the_loop_goes_on(memory_connect, run):
    own = Desk()
    other = Desk()
    memory_connect().serve("other", other)

    async def open_the_gate_during_the_close(server):
        await until(lambda: not server.ready)
        own.gate.set()

    async def main():
        async with memory_connect() as bus:
            server = bus.serve("own", own)
            drained = asyncio.create_task(bus.client("own").aio.call("hold", tag="drained"))
            lost = asyncio.create_task(bus.client("other").aio.call("hold", tag="lost"))
            await until(lambda: own.started and other.started)
            opener = asyncio.create_task(open_the_gate_during_the_close(server))
            client = bus.client("own").aio
        assert opener.done()
        assert not bus.connected
        with contextlib.suppress(ConnectionLost):
            assert await drained == "drained"
        with pytest.raises(ConnectionLost, match="closed"):
            await lost
        with pytest.raises(Closed):
            await client.call("echo", value=1)

    try:
        run(main())
    finally:
        other.gate.set()


def test_our_modules_import_asyncio_only_when_it_is_used(spawn_alone):
    """Some of our dependencies import it, so this looks for it among our own modules' globals."""
    child = spawn_alone("""
        import sys, pyamqprpc

        pyamqprpc.connect().client("echo").aio
        ours = [module for name, module in sys.modules.items() if name.startswith("pyamqprpc")]
        origins = {
            str(getattr(value, "__module__", getattr(value, "__name__", "")))
            for module in ours
            for value in vars(module).values()
        }
        print("found", [origin for origin in origins if "asyncio" in origin])
    """)
    child.expect("found []")


def test_waiting_until_a_stream_is_ready_takes_no_item_and_raises_its_error(any_connect):
    class Rows:
        @rpc
        def rows(self, values):
            yield from values

    bus = any_connect()
    bus.serve("rows", Rows())
    client = bus.client("rows").aio

    async def read(method, values):
        stream = client.stream(method, values=values)
        await stream.ready()
        await stream.ready()
        return [item async for item in stream]

    for values in ([], [None], [1, 2, 3]):
        assert asyncio.run(read("rows", values)) == values

    async def wait_only():
        await client.stream("missing").ready()

    with pytest.raises(NoSuchMethod):
        asyncio.run(wait_only())
