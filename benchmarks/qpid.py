"""The section on Apache Qpid Broker-J."""

import subprocess
from functools import partial
from pathlib import Path

from pyamqprpc.testing import QpidBroker

from .peers import OURS, PEERS
from .results import ratios
from .rpc import CALLS, SIZE, threads_case

INSTALL = Path(__file__).parents[1] / ".ci/install-qpid"
WARM_UP = 6  # seconds of load for each peer, in which Java compiles the broker's hot code


def qpid(rig):
    """A shared reply queue and one per call, on Apache Qpid Broker-J."""
    if not (peers := rig.chosen([OURS, "per-call"])):
        return
    broker = rig.keep(QpidBroker(lib=subprocess.check_output([INSTALL], text=True).strip()))
    rig.broker_pid = int(broker.manage("GET", "broker")["processPid"])
    callers = {}
    for peer in peers:
        url = rig.keep(broker.vhost())
        pids = {"server": [rig.start(f"{PEERS[peer]}:serve", url).pid], "broker": [rig.broker_pid]}
        callers[peer] = rig.start("callers:Threads", PEERS[peer], [url], pids)
        callers[peer].call("run", 64, SIZE, WARM_UP)
    rig.interleave(
        {
            (threads_case(count), peer): partial(
                worker.call, "run", count, SIZE, rig.options.seconds
            )
            for count in (1, 64)
            for peer, worker in callers.items()
        }
    )


SECTIONS = [qpid]
TABLES = {"qpid": ("qpid", CALLS)}


def targets(series):
    for case in map(threads_case, (1, 64)):
        rates = (series("qpid", case, peer, "rate") for peer in (OURS, "per-call"))
        yield f"Calls/s on Qpid at {case}, times per-call", ratios(*rates), "", ""
