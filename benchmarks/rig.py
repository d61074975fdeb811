"""What every section needs: the options, the broker, workers, rounds and a place for samples."""

import sys
import time
from contextlib import ExitStack, contextmanager

import psutil

from .meter import CpuMeter, check, wait_for
from .worker import Worker

#: A watch fetches a second time within 2 s of binding. After this long it is at rest.
SECOND_PASS = 2.5
#: oslo.messaging and aio-pika declare transient queues, which RabbitMQ 4.3 may be set to forbid.
PEERS_NEED = "deprecated_features.permit.transient_nonexcl_queues = true"


def pid_of(broker):
    return int(broker.eval("list_to_binary(os:getpid())"))


class Rig:
    """One section's run. `samples` is ``{case: {peer: [figures of each round]}}``."""

    def __init__(self, options, broker):
        self.options = options
        self.broker = broker
        self.broker_pid = pid_of(broker)
        self.samples = {}
        self._cleanup = ExitStack()

    @contextmanager
    def scope(self):
        """End the workers and vhosts that are made inside the block, when it ends."""
        outer = self._cleanup
        try:
            with ExitStack() as self._cleanup:
                yield
        finally:
            self._cleanup = outer

    def keep(self, context):
        return self._cleanup.enter_context(context)

    def vhost(self):
        return self.keep(self.broker.vhost())

    def start_all(self, factory, argument_lists):
        workers = [self.keep(Worker(factory, *args)) for args in argument_lists]
        for worker in workers:
            worker.receive()
        return workers

    def start(self, factory, *args):
        return self.start_all(factory, [args])[0]

    def chosen(self, peers):
        return [peer for peer in peers if peer in self.options.peers]

    def rounds(self, items):
        """Yield `items` once for each round, every other time backwards to cancel out drift."""
        for number in range(self.options.rounds):
            yield list(items)[:: -1 if number % 2 else 1]

    def interleave(self, cells):
        """Run each of ``{(case, peer): measure}`` once a round."""
        for order in self.rounds(cells):
            for case, peer in order:
                self.settle()
                self.record(case, peer, cells[case, peer]())

    def record(self, case, peer, figures):
        figures = {name: round(value, 6) for name, value in figures.items()}
        self.samples.setdefault(case, {}).setdefault(peer, []).append(figures)
        brief = "  ".join(f"{name}={value:.5g}" for name, value in figures.items())
        print(f"{time.strftime('%X')} {case}, {peer}: {brief}", file=sys.stderr)

    def settle(self):
        """Wait until the broker has cleared up after the last measurement."""

        def quiet():
            meter = CpuMeter({"broker": [self.broker_pid]})
            time.sleep(0.1)
            return meter.read()[1]["broker"] < 0.025

        wait_for(quiet, "the broker to come to rest", pause=0)

    def deliveries(self):
        """Return how many messages the broker has handed to consumers, by its own count."""
        return self.broker.eval(
            "lists:sum([maps:get(messages_delivered_total, Counters, 0)"
            " || Counters <- maps:values(rabbit_global_counters:overview())])"
        )

    def bindings(self, url, exchange):
        name = f'rabbit_misc:r(<<"{url.rpartition("/")[2]}">>, exchange, <<"{exchange}">>)'
        return self.broker.eval(f"length(rabbit_binding:list_for_source({name}))")

    def disconnect(self, workers):
        """Have the broker close all connections of `workers` at once, and return how many."""
        ports = [
            link.laddr.port
            for worker in workers
            for link in psutil.Process(worker.pid).net_connections("tcp")
            if link.raddr and link.raddr.port == self.broker.port
        ]
        closed = self.broker.eval(
            'length([spawn(rabbit_networking, close_connection, [Pid, "benchmark"])'
            " || Pid <- rabbit_networking:connections(),"
            " [{peer_port, Port}] <- [rabbit_networking:connection_info(Pid, [peer_port])],"
            f" lists:member(Port, {ports})])"
        )
        check(closed == len(ports) > 0, f"closed {closed} of {len(ports)} connections")
        return closed
