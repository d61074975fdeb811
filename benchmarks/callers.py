"""The calling side of the RPC benchmarks. Each class runs in a worker process."""

import asyncio
import importlib
import itertools
import os
import threading
import time
from array import array
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial

from . import records
from .meter import CpuMeter, latency_figures, wait_for

WARM_UP = 0.3


def values(size, prefix=0):
    """Yield strings of `size` bytes that all differ, so that a misrouted answer is noticed."""
    padding = "x" * (size - 16)
    for number in itertools.count():
        yield f"{prefix:06}{number:010}{padding}"


def check_echo(answer, value):
    if answer != value:
        raise AssertionError(f"sent {value!r:.40} and got {answer!r:.40}")


class Lane:
    """One calling thread's record: when each of its calls started and ended."""

    def __init__(self, number, size, convert):
        """`size` is a number of bytes, or text such as "3 records"."""
        self.number = number
        if isinstance(size, str):
            count = int(size.split()[0].replace(",", ""))
            self.values = records.lists_of_ports(count, number, convert)
        else:
            self.values = map(convert, values(size, number))
        self.starts = array("d")
        self.ends = array("d")

    def record(self, start, value, answer):
        self.starts.append(start)
        self.ends.append(time.monotonic())
        check_echo(answer, value)


def measure(drive, threads, size, seconds, pids, convert=lambda value: value):
    """Run ``drive(lane, stop)`` in `threads` threads, and take figures once all are under way."""
    lanes = [Lane(number, size, convert) for number in range(threads)]
    stop = threading.Event()
    all_started = threading.Barrier(threads)

    def run(lane):
        all_started.wait()  # Starting a thread is slow once hundreds of others are busy.
        drive(lane, stop)

    def calls():
        for thread in running:
            if thread.done():
                thread.result()
        return [len(lane.ends) for lane in lanes]

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(run, lane) for lane in lanes]
        try:
            wait_for(lambda: all(calls()), "every thread's first answer")
            time.sleep(WARM_UP)
            meter = CpuMeter({"client": [os.getpid()], **pids})
            before = sum(calls())
            time.sleep(seconds)
            wait_for(lambda: sum(calls()) >= before + 3, "three answers")
            elapsed, cpu = meter.read()
        finally:
            stop.set()
    calls()

    opened = meter.start
    closed = meter.start + elapsed
    spans = [span for lane in lanes for span in zip(lane.starts, lane.ends, strict=True)]
    ends = sorted(end for _, end in spans if opened <= end <= closed)
    rate = len(ends) / elapsed
    if threads == 1 and len(ends) < 100:  # Too few to round to whole calls: go answer to answer.
        rate = (len(ends) - 1) / (ends[-1] - ends[0])
    return {
        "rate": rate,
        **latency_figures(end - start for start, end in spans if end > opened and start < closed),
        "other_cores": cpu.pop("other") / elapsed,
        **{f"{name}_us": 1e6 * used / elapsed / rate for name, used in cpu.items()},
    }


class Threads:
    """Threads that each make one call after another, spread evenly over `urls`."""

    def __init__(self, module, urls, pids, with_context=False):
        peer = importlib.import_module(f"benchmarks.{module}")
        connect = partial(peer.connect, context=records.CONTEXT) if with_context else peer.connect
        self._convert = getattr(peer, "convert", lambda value: value)
        self._pids = pids
        self._open = ExitStack()
        if peer.THREAD_SAFE:
            shared = [self._open.enter_context(connect(url)) for url in urls]
            self._connectors = [partial(nullcontext, echo) for echo in shared]
        else:
            self._connectors = [partial(connect, url) for url in urls]

    def run(self, threads, size, seconds):
        def drive(lane, stop):
            echo = echoes[lane.number]
            while not stop.is_set():
                value = next(lane.values)
                lane.record(time.monotonic(), value, echo(value))

        with ExitStack() as connections:
            connectors = itertools.islice(itertools.cycle(self._connectors), threads)
            echoes = [connections.enter_context(connect()) for connect in connectors]
            return measure(drive, threads, size, seconds, self._pids, self._convert)


class Futures:
    """One thread that keeps many of pyamqprpc's futures outstanding."""

    def __init__(self, url, pids):
        import pyamqprpc  # Not at the top, so that the peers' processes do without it.

        self._client = pyamqprpc.connect(url).client("echo")
        self._pids = pids

    def run(self, outstanding, size, seconds):
        def drive(lane, stop):
            pending = deque()
            while pending or not stop.is_set():
                while len(pending) < outstanding and not stop.is_set():
                    value = next(lane.values)
                    start = time.monotonic()
                    pending.append((start, value, self._client.submit("echo", value=value)))
                start, value, future = pending.popleft()
                lane.record(start, value, future.result())

        return measure(drive, 1, size, seconds, self._pids)


class Tasks:
    """Tasks on one event loop that each make one call after another."""

    def __init__(self, module, url, pids):
        self._peer = importlib.import_module(f"benchmarks.{module}")
        self._url = url
        self._pids = pids

    def run(self, tasks, size, seconds):
        async def call_until_stopped(echo, lane, stop):
            while not stop.is_set():
                value = next(lane.values)
                start = time.monotonic()
                lane.record(start, value, await echo(value))

        async def drive(lane, stop):
            async with self._peer.connect_async(self._url) as echo:
                await asyncio.gather(*(call_until_stopped(echo, lane, stop) for _ in range(tasks)))

        def run_loop(lane, stop):
            asyncio.run(drive(lane, stop))

        convert = getattr(self._peer, "convert", lambda value: value)
        return measure(run_loop, 1, size, seconds, self._pids, convert)


class Casts:
    """One thread that casts with some release of pyamqprpc. A cast counts once it is confirmed."""

    def __init__(self, module, url, pids):
        # Importing the peer decides which release the next import finds.
        importlib.import_module(f"benchmarks.{module}")
        import pyamqprpc

        self._client = pyamqprpc.connect(url).client("echo")
        self._pids = pids

    def run(self, outstanding, size, seconds):
        """With one cast `outstanding` this uses `cast`, and with more it uses `submit_cast`."""

        def cast(lane, stop):
            while not stop.is_set():
                start = time.monotonic()
                lane.record(start, None, self._client.cast("echo", value=next(lane.values)))

        def submit_cast(lane, stop):
            pending = deque()
            while pending or not stop.is_set():
                while len(pending) < outstanding and not stop.is_set():
                    start = time.monotonic()
                    future = self._client.submit_cast("echo", value=next(lane.values))
                    pending.append((start, future))
                start, future = pending.popleft()
                lane.record(start, None, future.result())

        return measure(cast if outstanding == 1 else submit_cast, 1, size, seconds, self._pids)
