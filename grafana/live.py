"""Runs a steady workload on the broker at $PYAMQPRPC_URL, and a Prometheus that scrapes it.

``make dashboard`` provides the broker. Everything listens on loopback, and goes with Ctrl-C.
"""

import argparse
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from prometheus_client import CollectorRegistry, start_http_server
from workload import Workload

import pyamqprpc
from pyamqprpc.testing import Proxy
from pyamqprpc.testing._ports import LOOPBACK, reserve_port

HERE = Path(__file__).resolve().parent
INTERVAL = 5  # as in provisioning/datasources

ADVICE = """\
Prometheus is at {url}, and scrapes a server and an agent every {interval} s.

In a Grafana on this machine, add it as a data source with that scrape interval, and import
{here}/dashboards/pyamqprpc.json

Or start Grafana with these variables, which provision both:

    PROMETHEUS_URL={url}
    PYAMQPRPC_DASHBOARDS={here}/dashboards
    GF_PATHS_PROVISIONING={here}/provisioning

Press Ctrl-C to stop."""


class Prometheus:
    """A private Prometheus with our alert rules. `targets` holds each job's port."""

    def __init__(self, cleanup, port, interval, targets):
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        config = {
            "global": {"scrape_interval": f"{interval}s", "evaluation_interval": f"{interval}s"},
            "rule_files": [str(HERE / "alerts.yml")],
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": [f"{LOOPBACK}:{port}"]}]}
                for job, port in targets.items()
            ],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self.url = f"http://{LOOPBACK}:{port}"
        self._targets = targets
        self._process = subprocess.Popen(
            [
                "prometheus",
                f"--config.file={folder}/prometheus.yml",
                f"--storage.tsdb.path={folder}/data",
                "--storage.tsdb.retention.time=1d",
                f"--web.listen-address={LOOPBACK}:{port}",
                "--log.level=error",
            ]
        )
        cleanup.enter_context(self._process)
        cleanup.callback(self._process.kill)

    def check(self, seconds=0):
        """Wait that long, and exit if it has."""
        with suppress(subprocess.TimeoutExpired):
            sys.exit(f"Prometheus ended with status {self._process.wait(seconds)}.")

    def has_scraped(self):
        query = f"{self.url}/api/v1/query?query=pyamqprpc_build_info"
        with suppress(OSError), build_opener(ProxyHandler({})).open(query, timeout=5) as answer:
            return len(json.load(answer)["data"]["result"]) == len(self._targets)
        return False


def main(cleanup, port, interval):
    url = os.environ.get("PYAMQPRPC_URL")
    if not url or not url.startswith("amqp://") or "," in url.rpartition("@")[2]:
        sys.exit("Run `make dashboard`, or set PYAMQPRPC_URL to one amqp:// URL, with no TLS.")
    targets = {}

    def connect(job, url):
        registry, targets[job] = CollectorRegistry(), reserve_port(cleanup)
        start_http_server(targets[job], LOOPBACK, registry)
        bus = pyamqprpc.connect(url, exchange="dashboard", registry=registry, connect_timeout=10)
        return cleanup.enter_context(bus)

    database = f"sqlite:///{cleanup.enter_context(tempfile.TemporaryDirectory())}/hosts.db"
    server = connect("server", url)
    link = cleanup.enter_context(Proxy(url))
    workload = Workload(server, connect("agent", link.url), link, database)
    prometheus = Prometheus(cleanup, port or reserve_port(cleanup), interval, targets)
    print("Waiting for Prometheus's first scrape...", flush=True)
    while not prometheus.has_scraped():
        prometheus.check(0.2)
    print(ADVICE.format(url=prometheus.url, interval=interval, here=HERE), flush=True)
    for _ in workload.run():
        prometheus.check()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, help="for Prometheus (default: a free one)")
    parser.add_argument("--interval", type=int, default=INTERVAL, help="seconds between scrapes")
    args = parser.parse_args()
    logging.disable()  # the workload's errors are on purpose
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), ExitStack() as cleanup:
            main(cleanup, args.port, args.interval)
    except (pyamqprpc.Error, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
