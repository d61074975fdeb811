"""A RabbitMQ cluster on loopback."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from pyamqprpc.testing import Broker

from .checks import wait_until


class Cluster:
    """`nodes` brokers, joined by ``with`` and gone afterwards. Use it from one thread.

    `urls` has one URL for each of `nodes`.
    """

    def __init__(self, nodes=3, config=""):
        # A node that boots before its peers tries again sooner than the usual 30 s.
        config += "\nmnesia_table_loading_retry_timeout = 5000"
        config += "\nmnesia_table_loading_retry_limit = 24"
        with ExitStack() as cleanup:
            first = Broker(config)
            cleanup.callback(first.close)
            self.nodes = [first]
            config += "\ncluster_formation.peer_discovery_backend = classic_config"
            config += f"\ncluster_formation.classic_config.nodes.1 = {first.name}"
            for _ in range(nodes - 1):
                self.nodes.append(Broker(config, beside=first))
                cleanup.callback(self.nodes[-1].close)
            self._cleanup = cleanup.pop_all()
        self.urls = [node.url for node in self.nodes]

    def __enter__(self):
        try:
            for node in self.nodes:  # One by one: joins that overlap can fail.
                node.start()
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()

    def start(self):
        """Start the nodes that are down, and return once every node sees all the others."""
        # Together, since a node's boot may wait for its peers.
        self._on_all(Broker.start)
        count = "length(rabbit_nodes:all_running())"
        wait_until(lambda: all(node.eval(count) == len(self.nodes) for node in self.nodes), 60)

    def stop(self):
        for node in reversed(self.nodes):
            node.stop()

    def kill(self):
        self._on_all(Broker.kill)

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self._cleanup.close()

    @contextmanager
    def vhost(self):
        """Point `urls` at an empty vhost for the block, and give them."""
        usual = self.urls
        with self.nodes[0].vhost() as url:
            name = url.rpartition("/")[2]
            ready = f'rabbit_vhost:is_running_on_all_nodes(<<"{name}">>)'
            allowed = f'rabbit_auth_backend_internal:list_vhost_permissions(<<"{name}">>) /= []'
            wait_until(lambda: all(node.eval(f"{ready} and ({allowed})") for node in self.nodes))
            self.urls = [node.url.removesuffix("%2F") + name for node in self.nodes]
            try:
                yield self.urls
            finally:
                self.urls = usual

    def _on_all(self, action):
        with ThreadPoolExecutor(len(self.nodes)) as pool:
            list(pool.map(action, self.nodes))


def forget_queue(admin, queue):
    """Delete a queue's record and tell no consumer, as RabbitMQ does after a partition."""
    name = f'{{resource, <<"{admin.vhost}">>, queue, <<"{queue}">>}}'
    record = f"element(2, rabbit_amqqueue:lookup({name}))"
    subject = record if admin.broker.version >= (3, 13) else name
    admin.broker.eval(f'rabbit_amqqueue:internal_delete({subject}, <<"test">>), ok')
