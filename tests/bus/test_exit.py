"""Signals, and programs that end without a close."""

import signal
import textwrap
from concurrent.futures import wait

import pytest

import pyamqprpc
from pyamqprpc import ServerLost
from tests.kit import wait_until

from .kit import queue_names, within

PRELUDE = """
import multiprocessing, signal, sys, threading, time
import pyamqprpc
from tests.bus.kit import Service, be_patient
"""

SERVER = """
class Slow:
    @pyamqprpc.rpc
    def slow(self):
        print("running")
        return input()

def become_patient(*_):
    bus._settings.timings.close_silence = 20
    print("patient")

signal.signal(signal.SIGUSR1, become_patient)
with pyamqprpc.connect() as bus:
    bus.serve("slow", Slow())
    publisher = bus.publisher("things", fetch=lambda ids: [])
    bus.watch("things").subscribe("a")

    def announce():
        while signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            time.sleep(0.01)
        print("ready")

    threading.Thread(target=announce).start()
    bus.wait()
    publisher.changed("a")
    print("closing")
"""


@pytest.fixture
def run(spawn):
    return lambda code, **options: spawn(PRELUDE + textwrap.dedent(code), **options)


@pytest.fixture
def server(run, amqp_link):
    server = run(SERVER, env={"PYAMQPRPC_URL": amqp_link.url})
    server.expect("ready")
    return server


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_idle_server_exits_cleanly_on_a_signal(listener, server, number):
    server.signal(signal.SIGUSR1)
    server.expect("patient")
    with within(2):
        server.signal(number)
        assert server.wait() == 0
    assert (server.stderr, listener.events, listener.resyncs) == ("", 1, 0)


@pytest.mark.parametrize("fault", ["down", "silent", "silent while dialling"])
def test_sigterm_does_not_wait_for_a_lost_broker(server, amqp_link, fault):
    amqp_link.refuse() if fault == "down" else amqp_link.silence()
    if fault != "silent":
        amqp_link.cut()
        wait_until(lambda: "lost the connection" in server.stderr)
    if fault == "silent while dialling":
        wait_until(lambda: amqp_link.accepted > 1)
    with within(2):
        server.terminate()
        assert server.wait() == 0
    assert "Traceback" not in server.stderr


def test_sigterm_drains_a_busy_server(server, amqp_connect, admin):
    future = amqp_connect().client("slow").submit("slow")
    server.expect("running")
    server.signal(signal.SIGUSR1)
    server.expect("patient")
    server.terminate()
    wait_until(lambda: all(each["queue_name"] != "slow" for each in admin.consumers()))
    assert not wait([future], 0.5).done and server.running
    server.send("done")
    assert (future.result(), server.wait()) == ("done", 0)


def test_ctrl_c_during_the_drain_cuts_it_short(run, amqp_connect, admin):
    child = run("""
        service, bus = Service(), pyamqprpc.connect()
        bus.serve("svc", service)
        future = bus.client("svc").submit("hold")
        service.entered.wait()
        print("closing")
        try:
            bus.close()
        except KeyboardInterrupt:
            print(type(future.exception(5)).__mro__[1].__name__, bus.connected)
    """)
    child.expect("closing")
    wait_until(lambda: all(each["queue_name"] != "svc" for each in admin.consumers()))
    with within(0):
        child.signal(signal.SIGINT)
        assert (child.readline(), child.wait()) == ("OutcomeUnknown False", 0)


def test_a_second_sigterm_kills_a_draining_server(server, amqp_connect):
    future = amqp_connect().client("slow").submit("slow")
    server.expect("running")
    server.terminate()
    server.expect("closing")
    server.terminate()
    assert server.wait() == -signal.SIGTERM

    class Next:
        @pyamqprpc.rpc
        def slow(self): ...

    amqp_connect().serve("slow", Next())
    assert isinstance(future.exception(), ServerLost)


def test_ctrl_c_interrupts_a_waiting_call_and_the_bus_goes_on(run, service):
    child = run("""
        from prometheus_client import REGISTRY
        with pyamqprpc.connect() as bus:
            try:
                bus.client("svc").call("hold")
            except KeyboardInterrupt:
                print(bus.client("svc").call("echo", value="still works"))
                print(int(REGISTRY.get_sample_value("pyamqprpc_client_calls_in_flight")))
    """)
    assert service.entered.wait(30)
    child.signal(signal.SIGINT)
    assert (child.readlines(10), child.wait()) == (["still works", "0"], 0)


def test_ctrl_c_interrupts_connect(run, amqp_link):
    amqp_link.silence()
    child = run("pyamqprpc.connect()", env={"PYAMQPRPC_URL": amqp_link.url})
    wait_until(lambda: amqp_link.accepted)
    with within(1):
        child.signal(signal.SIGINT)
        assert child.wait() == -signal.SIGINT


def test_ctrl_c_interrupts_a_serve_that_waits_for_the_broker(run, amqp_link):
    amqp_link.silence()
    code = """
        try:
            pyamqprpc.connect(lazy=True).serve("svc", Service())
        except KeyboardInterrupt:
            print("interrupted")
    """
    child = run(code, env={"PYAMQPRPC_URL": amqp_link.url})
    wait_until(lambda: amqp_link.accepted)
    with within(2):
        child.signal(signal.SIGINT)
        assert child.readline() == "interrupted"


def test_a_signal_handler_may_close_wherever_it_interrupts(run, service):
    """The handler is run at each of the places where the library holds a lock of its own."""
    child = run("""
        from pyamqprpc._amqp.io_thread import IOThread

        armed = []

        def with_signal(method):
            def interrupted(*args):
                if armed and threading.current_thread() is threading.main_thread():
                    armed.clear()
                    signal.raise_signal(signal.SIGUSR1)
                method(*args)

            return interrupted

        IOThread.soon, IOThread.enqueue = with_signal(IOThread.soon), with_signal(IOThread.enqueue)
        signal.signal(signal.SIGUSR1, lambda *_: bus.close())
        for use in [
            lambda: bus.client("svc").call("echo"),
            lambda: publisher.changed("a"),
            lambda: watch.subscribe("a"),
            lambda: bus.serve("other", Service()),
            lambda: bus.close(),
        ]:
            bus = pyamqprpc.connect()
            publisher, watch = bus.publisher("things"), bus.watch("things")
            armed.append(True)
            try:
                use()
            except pyamqprpc.Error:
                pass
            bus.wait()
            print(bus.connected)
    """)
    assert [child.readline(15) for _ in range(5)] == ["False"] * 5
    assert (child.wait(), child.stderr) == (0, "")


def test_a_handler_that_interrupts_wait_has_closed_the_bus_when_close_returns(run):
    child = run("""
        def hang_up(*_):
            threading.Timer(1.5, service.release.set).start()
            bus.close()
            print(service.release.is_set(), bus.connected)

        service, bus = Service(), pyamqprpc.connect()
        bus.serve("svc", service)
        bus.client("svc").cast("hold")
        service.entered.wait()
        signal.signal(signal.SIGALRM, hang_up)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        bus.wait()
        print(signal.getsignal(signal.SIGINT).__name__)
    """)
    assert child.readlines() == ["True False", "default_int_handler"]


@pytest.mark.parametrize("patch", ["gevent.monkey.patch_all", "eventlet.monkey_patch"])
def test_a_signal_handler_may_close_on_the_hub_of_green_threads(spawn_alone, patch):
    child = spawn_alone(f"""
        import warnings
        warnings.simplefilter("ignore")
        import {patch.rpartition(".")[0]}
        {patch}()
        import signal, pyamqprpc

        def close(*_):
            watch.close()
            bus.close()

        bus = pyamqprpc.connect("memory://")
        watch = bus.watch("things", fetch=lambda ids: [], on_change=print)
        signal.signal(signal.SIGALRM, close)
        signal.setitimer(signal.ITIMER_REAL, 0.25)
        bus.wait()
        print(bus.connected)
    """)
    assert (child.readline(), child.wait(), child.stderr) == ("False", 0, "")


FORGETFUL = """
def work():
    be_patient()
    bus = pyamqprpc.connect()
    bus.client("svc").call("echo")
    bus.watch("things", on_change=print)
    publisher = bus.publisher("things")
    for _ in range(500):
        publisher.changed("a")
    bus.client("svc").submit("note", value="last")

if __name__ == "__main__":
    if sys.argv[1] == "main":
        work()
    else:
        process = multiprocessing.get_context(sys.argv[1]).Process(target=work)
        process.start()
        process.join()
        sys.exit(process.exitcode)
"""


@pytest.mark.parametrize("process", ["main", "fork", "spawn"])
def test_a_forgotten_close_still_flushes(spawn, tmp_path, admin, service, listener, process):
    before = queue_names(admin)
    (script := tmp_path / "forgetful.py").write_text(PRELUDE + FORGETFUL)
    child = spawn(script, process)
    assert (child.wait(), child.stderr, listener.events) == (0, "", 500)
    wait_until(lambda: service.seen == ["last"])
    wait_until(lambda: listener.resyncs)  # nobody has said that the program ended well
    wait_until(lambda: queue_names(admin) == before, 5)


def test_a_forgotten_close_does_not_wait_for_a_lost_broker(run, amqp_link):
    code = """
        publisher = pyamqprpc.connect().publisher("things")
        print("ready")
        input()
        publisher.changed("a")
    """
    child = run(code, env={"PYAMQPRPC_URL": amqp_link.url})
    child.expect("ready")
    with amqp_link.outage(), within(2):
        child.send()
        assert child.wait() == 0
    assert "unconfirmed" in child.stderr
