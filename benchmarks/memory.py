"""The sections on ``memory://``, and on the start of a program."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from prometheus_client import CollectorRegistry

import pyamqprpc

from .callers import check_echo
from .from_folder import ROOT
from .peers import OURS
from .peers.ours import Echo
from .results import spread

IN_MEMORY = "memory://"
#: What follows `python` in each case, by the case and the peer.
PROGRAMS = {
    ("nothing", "Python"): ["-c", "pass"],
    ("import, ready to connect", OURS): ["-c", "import pyamqprpc"],
    ("import, ready to connect", "bare pika"): ["-c", "import pika"],
    ("import, ready to connect", "grpc"): ["-c", "import grpc"],
    ("import, ready to connect", "aio-pika"): ["-c", "import aio_pika"],
    ("import, ready to connect", "oslo"): ["-c", "import oslo_messaging._drivers.impl_rabbit"],
    ("the command --help", OURS): ["-m", "pyamqprpc", "--help"],
    ("the command call", OURS): ["-m", "pyamqprpc", "call", "echo", "echo", "value=1"],
}


class UnitTests:
    """What one of a user's unit tests does, over and over. It runs in a worker process."""

    def __init__(self, url):
        self._url = url

    def run(self, seconds):
        times = []
        end = time.perf_counter() + seconds
        while (began := time.perf_counter()) < end:
            with pyamqprpc.connect(self._url, registry=CollectorRegistry()) as bus:
                bus.serve("echo", Echo())
                check_echo(bus.client("echo").call("echo", value=began), began)
            times.append(1000 * (time.perf_counter() - began))
        return {"median_ms": statistics.median(times), "longest_ms": max(times)}


def memory(rig):
    """Connect, serve, call and close, with no broker and on RabbitMQ."""
    if rig.chosen([OURS]):
        cells = {}
        for case, url in [(IN_MEMORY, IN_MEMORY), ("RabbitMQ", rig.vhost())]:
            worker = rig.start("memory:UnitTests", url)
            cells[case, OURS] = partial(worker.call, "run", rig.options.seconds)
        rig.interleave(cells)


def startup(rig):
    """The whole life of a process that only imports a library, or runs one command."""
    url = rig.vhost()
    rig.start("peers.ours:serve", url)
    # An installed package has its bytecode, so the first run of each program writes that here.
    bytecode = rig.keep(tempfile.TemporaryDirectory())
    environment = os.environ | {"PYAMQPRPC_URL": url, "PYTHONPYCACHEPREFIX": bytecode}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def milliseconds(arguments):
        began = time.perf_counter()
        command = [sys.executable, *arguments]
        subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, check=True)
        return 1000 * (time.perf_counter() - began)

    def measure(arguments):
        return {"best_ms": min(milliseconds(arguments) for _ in range(3))}

    rig.interleave({cell: partial(measure, arguments) for cell, arguments in PROGRAMS.items()})


SECTIONS = [memory, startup]
TABLES = {
    "startup": ("startup", [("Best of 3, ms", "best_ms", spread)]),
    "memory": (
        "memory",
        [("Median ms", "median_ms", spread), ("Longest ms", "longest_ms", spread)],
    ),
}


def targets(series):
    took = series("memory", IN_MEMORY, OURS, "median_ms")
    yield "Connect, serve, call and close on memory://, ms", took, "< 20", ""
