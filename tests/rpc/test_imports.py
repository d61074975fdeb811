"""A program loads only the features that it uses."""

import subprocess
import sys

import pytest

import pyamqprpc

LIBRARIES = {"pika", "prometheus_client", "msgspec", "pydantic"}


def loaded_by(code):
    """The names of the modules that a fresh interpreter has when it has run this code."""
    program = f"import atexit, sys\natexit.register(lambda: print(*sys.modules))\n{code}"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


@pytest.mark.parametrize(
    "code",
    [
        "from pyamqprpc import Api, RemoteError, rpc",
        "from pyamqprpc._cli import main; main(['call', '--help'])",
    ],
)
def test_contracts_errors_and_help_load_no_other_library(code):
    loaded = loaded_by(code)
    assert "pyamqprpc" in loaded
    assert not loaded & LIBRARIES


def test_a_traced_caller_loads_nothing_of_servers_or_caches():
    loaded = loaded_by(
        "from pyamqprpc import connect, otel\n"
        "bus = connect('memory://', client_middleware=[otel.client])\n"
        "bus.client('nobody', fanout=True).cast('hello')"
    )
    assert "pyamqprpc._rpc.calling" in loaded
    assert not loaded & {"pyamqprpc._rpc.serving", "pyamqprpc._push"}


def test_every_public_name_can_be_listed_and_imported_and_no_other():
    assert set(pyamqprpc.__all__) <= set(dir(pyamqprpc))
    for name in set(pyamqprpc.__all__) - {"__version__"}:
        assert getattr(pyamqprpc, name).__name__ == name
    with pytest.raises(AttributeError, match="'pyamqprpc' has no attribute 'conect'"):
        pyamqprpc.conect  # noqa: B018
