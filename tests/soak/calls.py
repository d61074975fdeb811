"""64 threads call, cast, stream and cancel while faults strike; then the ledger is judged."""

import json
import random
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from prometheus_client import CollectorRegistry

import pyamqprpc
from pyamqprpc._rpc.wire import unwrap
from pyamqprpc.testing import Broker, BrokerError, Proxy
from tests.kit import Admin, wait_until

from . import faults
from .call_peers import ITEMS
from .faults import Fault, Memory, Process

LATENESS = 1.0  # that a busy machine may add to a deadline before the thread gets to run
MAY_REPEAT = ("repeatable", "resendable", "cast")


def run(seconds, seed):
    with Broker() as broker, broker.vhost() as url, Admin(broker, url) as admin:
        return soak(admin, seconds, seed)


def soak(admin, seconds, seed, *, restarts=True):
    with ExitStack() as stack:
        ledger = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ledger"
        possible = faults.broker_faults(admin.broker, admin, restarts=restarts) + deletions(admin)

        def start(role, *args):
            link = stack.enter_context(Proxy(admin.url))
            possible.extend(faults.link_faults(link))
            possible.append(
                Fault("link slow", 2, link, lambda: link.throttle(200_000), link.restore)
            )
            command = ["-m", "tests.soak.call_peers", role, ledger, *args]
            process = stack.enter_context(Process(command, env={"PYAMQPRPC_URL": link.url}))
            process.child.expect("ready", 60)
            return process

        servers = [start("server") for _ in range(3)]
        callers = start("callers", seed)
        for server in servers:  # the first lives through it all, so that a leak would show
            possible += faults.process_faults(server, mortal=server is not servers[0])
        possible.append(Fault("overload", 2, callers, lambda: callers.child.send("3")))
        memory = [Memory("callers", callers.child.pid), Memory("server", servers[0].child.pid)]

        struck = faults.strike(
            possible, seconds, random.Random(seed), lambda: [each.sample() for each in memory]
        )
        violations = settle(admin, servers, callers)
        entries = [json.loads(line) for line in ledger.read_text().splitlines()]
        parked = parked_ids(admin)
        for process in [*servers, callers]:
            if "Traceback" in (log := without_expected_errors(process.stderr)):
                violations.append(f"an internal error:\n{log[log.index('Traceback') :][:2000]}")

    report(entries, parked, struck, memory)
    return violations + judge(entries, parked) + [v for each in memory for v in each.violations()]


def deletions(admin):
    """A server's queue is spared, since deleting it destroys the casts in it by definition."""

    def reply_queue():
        for queue in admin.queues():
            if queue["name"].startswith("reply_"):
                with suppress(BrokerError):  # it has gone by itself
                    admin.delete_queue(queue["name"])

    return [
        Fault("reply queue deleted", 2, admin.broker, reply_queue),
        Fault("exchange deleted", 2, admin.broker, lambda: admin.delete_exchange("pyamqprpc")),
    ]


def settle(admin, servers, callers):
    """Stop the load, and let the servers finish the casts. Returns what did not recover."""
    callers.child.send()
    hung = int(callers.child.readline(60))
    violations = [f"{hung} threads never came back from a call"] if hung else []

    def recovered():
        [queue] = [queue for queue in admin.queues() if queue["name"] == "soak"]
        fanouts = [c for c in admin.consumers() if c["queue_name"].startswith("soak_fanout")]
        return not queue["messages"] and queue["consumers"] == len(fanouts) == len(servers)

    try:
        wait_until(recovered, 90)
    except AssertionError:
        violations.append(f"the servers did not recover: {admin.queues()}")
    with pyamqprpc.connect(admin.url, registry=CollectorRegistry()) as bus:

        def open_generators():
            return [each.result() for each in bus.client("soak").gather("open_generators").values()]

        try:
            wait_until(lambda: open_generators() == [0] * len(servers), 40)
        except AssertionError:
            violations.append(f"generators were left running: {open_generators()}")
    return violations


def parked_ids(admin):
    if not any(queue["name"] == "soak_parked" for queue in admin.queues()):
        return set()
    messages = iter(lambda: admin.get("soak_parked"), None)
    return {unwrap(message.body)[0]["args"]["id"] for message in messages}


def without_expected_errors(log):
    """Drop the tracebacks of the method that is meant to raise."""
    head, *tracebacks = log.split("Traceback")
    return "Traceback".join([head, *(text for text in tracebacks if "in failing" not in text)])


def judge(entries, parked):
    """What the ledger shows to have gone wrong."""
    runs = Counter(entry["ran"] for entry in entries if "ran" in entry)
    calls = [entry for entry in entries if "id" in entry]
    violations = [
        f"{problem}: {call}, which ran {runs[call['id']]} times"
        for call in calls
        for problem in problems(call, runs[call["id"]], call["id"] in parked)
    ]
    calls = [call for call in calls if call["kind"] not in ("flood", "cancelled")]
    answered = sum(call["outcome"] in ("ok", "RemoteError") for call in calls)
    if answered <= len(calls) / 2:
        violations.append(f"only {answered} of {len(calls)} calls were answered")
    return violations


def problems(call, runs, parked):
    kind, outcome = call["kind"], call["outcome"]
    error = getattr(pyamqprpc, outcome, type(None))
    if len(items := call.get("items", [])) > 1 or (items and items[0][0]):
        yield "a stream had a gap or a repeat"
    if outcome == "ok" and kind.endswith("stream"):
        if kind == "stream" and items != [[0, ITEMS - 1]]:
            yield "a stream ended short in silence"
    elif outcome in ("ok", "RemoteError") and kind != "cast":
        expected = ("RemoteError" if kind == "failing" else "ok", f"{call['id']}:{call['size']}")
        if (outcome, call["answer"]) != expected or not runs:
            yield "a wrong reply"
    elif outcome == "ok":
        if not runs and not parked:
            yield "a confirmed cast was lost"
    elif issubclass(error, pyamqprpc.Unavailable):
        if runs:
            yield "a call that was said not to have run did"
    elif not issubclass(error, pyamqprpc.OutcomeUnknown) and (kind, outcome) != (
        "cancelled",
        "CancelledError",
    ):
        yield "an error that no fault explains"
    if runs > 1 and kind not in MAY_REPEAT:
        yield "a call ran twice"
    if call["late"] > LATENESS:
        yield "a call outlived its deadline"


def report(entries, parked, struck, memory):
    runs = Counter(entry["ran"] for entry in entries if "ran" in entry)
    calls = [entry for entry in entries if "id" in entry]
    faults.table("faults", struck)
    titles = {
        "cast": "casts",
        "flood": "calls in a flood",
        "stream": "streams",
        "abandoned stream": "streams",
    }
    for title in ("calls", "calls in a flood", "casts", "streams"):
        outcomes = (c["outcome"] for c in calls if titles.get(c["kind"], "calls") == title)
        faults.table(title, Counter(outcomes))
    faults.table("ran more than once", Counter(c["kind"] for c in calls if runs[c["id"]] > 1))
    print(f"parked casts: {len(parked)}")
    print(f"latest end after a deadline: {max(call['late'] for call in calls):.3f} s")
    print(*memory, sep="\n")
