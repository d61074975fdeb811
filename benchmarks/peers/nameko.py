"""nameko: a service on eventlet, and a standalone proxy per thread, since it is single-threaded.

The imports are late because the service must patch the standard library first, and callers not.
"""

from contextlib import contextmanager

THREAD_SAFE = False


def serve(url):
    import eventlet

    eventlet.monkey_patch()

    from nameko.containers import ServiceContainer
    from nameko.rpc import rpc

    class Echo:
        name = "echo"

        @rpc
        def echo(self, value):
            return value

    # The default of 10 workers would also limit the prefetch to 10.
    container = ServiceContainer(Echo, {"AMQP_URI": url, "max_workers": 64})
    container.start()
    return container


@contextmanager
def connect(url):
    from nameko.standalone.rpc import ServiceRpcProxy

    with ServiceRpcProxy("echo", {"AMQP_URI": url}) as proxy:
        yield proxy.echo
