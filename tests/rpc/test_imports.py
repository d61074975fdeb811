"""No use of the library depends on an import that a fork, a signal or an upgrade could spoil."""

import pytest

CONTRACT = """
        import dataclasses, uuid

        @dataclasses.dataclass
        class Port:
            id: uuid.UUID
            mtu: int | None = None

        class Ports(pyamqprpc.Api):
            @pyamqprpc.rpc
            def bind(self, port: Port, blob: bytes) -> list[Port]:
                return [port]
"""


def test_no_feature_imports_anything_at_its_first_use(spawn_alone):
    child = spawn_alone(f"""
        import sys, pyamqprpc
        {CONTRACT}
        bus = pyamqprpc.connect()
        loaded = set(sys.modules)

        pyamqprpc.connect("amqp://localhost", lazy=True).close()
        bus.serve("ports", Ports())
        bus.client("ports").call(Ports.bind, Port(uuid.uuid4()), b"x")
        bus.publisher("ports", fetch=lambda ids: [], model=Port)
        watch = bus.watch("ports", model=Port)
        watch.subscribe("1")
        assert watch.wait_synced(20)
        for name in pyamqprpc.__all__:
            getattr(pyamqprpc, name)
        bus.close()
        print(sorted(set(sys.modules) - loaded))
    """)
    assert child.readlines() == ["[]"]


@pytest.mark.parametrize(
    "use", ["type('Empty', (pyamqprpc.Api,), {})", "bus.watch('ports', model=dict[str, int])"]
)
def test_a_child_works_though_another_thread_was_loading_pydantic(spawn_alone, use):
    child = spawn_alone(f"""
        import os, signal, sys, threading, warnings, pyamqprpc

        warnings.simplefilter("ignore", DeprecationWarning)
        bus = pyamqprpc.connect()
        importing = threading.Event()
        forking = threading.Event()
        os.register_at_fork(before=forking.set)

        class SlowDisk:
            def find_spec(self, name, path, target=None):
                if name == "pydantic.fields":
                    importing.set()
                    assert forking.wait(20)

        sys.meta_path.insert(0, SlowDisk())
        thread = threading.Thread(target=lambda: {use})
        thread.start()
        assert importing.wait(20)
        if not os.fork():
            signal.alarm(10)
            {use}
            os._exit(0)
        thread.join()
        print(os.wait()[1])
    """)
    assert child.readlines() == ["0"]


def test_a_relay_that_is_imported_during_a_fork_is_not_resumed_after_it(spawn_alone):
    child = spawn_alone("""
        import importlib, os, sys

        # This hook is older than the library's, and so runs after it.
        os.register_at_fork(before=lambda: importlib.import_module("pyamqprpc.sql"))
        import pyamqprpc

        errors = []
        sys.unraisablehook = lambda unraisable: errors.append(unraisable.exc_value)
        if not os.fork():
            os._exit(0)
        os.wait()
        print(errors)
    """)
    assert child.readlines() == ["[]"]
