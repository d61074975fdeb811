"""oslo.messaging with its defaults: one transport and one client for all threads."""

import logging
from contextlib import contextmanager

import oslo_messaging
from oslo_config import cfg

THREAD_SAFE = True

# With many threads it warns thousands of times, which would cost it time.
logging.getLogger("oslo").setLevel(logging.ERROR)
logging.getLogger("oslo_messaging").setLevel(logging.ERROR)


class Echo:
    def echo(self, context, value):
        return value


def open_transport(url):
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[], default_config_dirs=[])
    return oslo_messaging.get_rpc_transport(conf, url.replace("amqp://", "rabbit://"))


def start_server(transport, topic, name, endpoint, threads=None):
    target = oslo_messaging.Target(topic=topic, server=name)
    server = oslo_messaging.get_rpc_server(transport, target, [endpoint])
    server.start(override_pool_size=threads)
    return server


def make_client(transport, topic, **target):
    return oslo_messaging.get_rpc_client(transport, oslo_messaging.Target(topic=topic, **target))


def serve(url):
    return start_server(open_transport(url), "echo", "only", Echo())


@contextmanager
def connect(url, context=None):
    transport = open_transport(url)
    client = make_client(transport, "echo")
    yield lambda value: client.call(context or {}, "echo", value=value)
    transport.cleanup()
