"""Runs server.py and three copies of agent.py on the broker at $PYAMQPRPC_URL, and narrates.

``make demo`` provides the broker. The exit status is 1 if any cache differs from the database.
"""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from server import SCHEMA

import pyamqprpc
from pyamqprpc.testing import Proxy

RULES = {"web": ["tcp/80"], "db": ["tcp/5432"], "ssh": ["tcp/22"], "dns": ["udp/53"]}
HOSTS = {"host-1": ["web", "ssh"], "host-2": ["web", "db"], "host-3": ["db", "dns"]}
PORTS_PER_HOST = 200
PATIENCE = 60  # seconds for the whole demo, which takes about a tenth of that


def main(cleanup):
    url = os.environ.get("PYAMQPRPC_URL")
    if not url or not url.startswith("amqp://") or "," in url.rpartition("@")[2]:
        sys.exit("Run `make demo`, or set PYAMQPRPC_URL to one amqp:// URL, with no TLS.")
    bus = cleanup.enter_context(pyamqprpc.connect(url, exchange="example", connect_timeout=10))
    link = cleanup.enter_context(Proxy(url))
    database = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "network.db")
    network = bus.client("example-network")

    def reports():
        agents = bus.client("example-agents")
        return {host: agents.options(server=host).call("report") for host in HOSTS}

    print(f"1. A server keeps {len(RULES)} security groups and their ports in SQLite.")
    fill(database)
    hear(start(cleanup, url, "server.py", database))

    print(f"2. {len(HOSTS)} agents each ask for {PORTS_PER_HOST} ports from 16 threads, and watch")
    print("   the groups that those use.")
    agents = {host: start(cleanup, link.url, "agent.py", host) for host in HOSTS}
    for host, agent in agents.items():
        show(line for line in hear(agent, len(HOSTS[host]) + 1) if line != "ready")

    print("3. A rule of 'web' changes. One message is published.")
    network.call("set_rules", group_id="web", rules=["tcp/80", "tcp/443"])
    show_changes(agents, {"web"})
    events = {
        host: int(read([report], "event_lag_seconds_count").total())
        for host, report in reports().items()
    }
    show(["events received: " + ", ".join(f"{host} {n}" for host, n in events.items())])
    correct = events == {host: groups.count("web") for host, groups in HOSTS.items()}

    print("4. The agents' link is cut. Meanwhile 'db' changes and 'ssh' is deleted.")
    with link.outage():
        network.call("set_rules", group_id="db", rules=["tcp/6432"])
        network.call("delete_group", group_id="ssh")
    print("5. The link is back. The agents reconnect, and resync within a few seconds.")
    show_changes(agents, {"db", "ssh"})

    print("6. Each cache against the database:")
    final = reports()
    for host, report in final.items():
        cache, wanted = report["cache"], groups_in(database, host)
        correct &= cache == wanted
        verdict = "equal" if cache == wanted else f"DIFFERENT: {cache}, and not {wanted}"
        show([f"{host}: {', '.join(sorted(wanted))}: {verdict}"])

    print("7. From the agents' Prometheus metrics:")
    show(summarize(final.values()))
    return 0 if correct else "The agents did not get what they should have."


def fill(database):
    with closing(sqlite3.connect(database)) as db, db:
        db.executescript(SCHEMA)
        for id, rules in RULES.items():
            db.execute("INSERT INTO groups VALUES (?, 1, ?)", (id, json.dumps(rules)))
        for host, groups in HOSTS.items():
            for n in range(PORTS_PER_HOST):
                port = (f"{host}-port-{n}", host, groups[n % len(groups)])
                db.execute("INSERT INTO ports VALUES (?, ?, ?)", port)


def groups_in(database, host):
    query = "SELECT * FROM groups WHERE id IN (SELECT group_id FROM ports WHERE host = ?)"
    with closing(sqlite3.connect(database)) as db:
        rows = db.execute(query, [host]).fetchall()
    return {id: [revision, json.loads(rules)] for id, revision, rules in rows}


def start(cleanup, url, script, argument):
    # The agents' warnings about the cut would only repeat the narration.
    log = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    process = subprocess.Popen(
        [sys.executable, Path(__file__).with_name(script), argument],
        env={**os.environ, "PYAMQPRPC_URL": url},
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
    )
    process.log = log
    cleanup.enter_context(process)
    cleanup.callback(process.terminate)
    return process


def hear(process, count=1):
    lines = [process.stdout.readline().strip() for _ in range(count)]
    if not all(lines):
        process.log.seek(0)
        sys.exit(f"{process.args[1].name} ended:\n{process.log.read()}")
    return sorted(lines)


def show_changes(agents, changed):
    for host, agent in agents.items():
        show(hear(agent, len(changed.intersection(HOSTS[host]))))


def show(lines):
    for line in lines:
        print(f"     {line}")


def read(reports, name, by=None, **labels):
    """Sum the samples of a metric over the agents, by the value of one label."""
    sums = Counter()
    for report in reports:
        for family in text_string_to_metric_families(report["metrics"]):
            for sample in family.samples:
                if sample.name == f"pyamqprpc_{name}" and labels.items() <= sample.labels.items():
                    sums[sample.labels.get(by)] += sample.value
    return +sums


def summarize(reports):
    buckets = read(reports, "client_call_duration_seconds_bucket", "le", method="get_port")
    calls = buckets["+Inf"]
    p50, p99 = (
        1000 * min(float(bound) for bound, count in buckets.items() if count >= share * calls)
        for share in (0.5, 0.99)
    )
    yield f"get_port: {calls:.0f} calls, half within {p50:g} ms, 99% within {p99:g} ms"
    yield f"reconnects: {read(reports, 'reconnects_total').total():.0f}"
    resyncs = read(reports, "resyncs_total", "reason")
    took = read(reports, "resync_duration_seconds_sum").total() / resyncs.total()
    reasons = ", ".join(f"{count:.0f} for {reason}" for reason, count in resyncs.items())
    yield f"resyncs: {reasons}; {took:.1f} s on average, with a random pause of up to 3 s"


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"The demo got stuck for {PATIENCE} s."))
    signal.alarm(PATIENCE)
    try:
        with ExitStack() as cleanup:
            status = main(cleanup)
    except pyamqprpc.Error as error:
        status = f"{type(error).__name__}: {error}"
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # from `| head`
        os._exit(141)
    sys.exit(status)
