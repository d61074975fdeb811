"""An echo service and its caller, in each library. Every module has:

``serve(url)``
    Starts the service in the background, and returns what must be kept alive.
``connect(url)``
    A context manager that gives ``echo(value)``. Most also take a request's ``context``.
``THREAD_SAFE``
    Whether threads share one ``echo``. If not, each makes its own connection.

One with typed messages also has ``convert(value)``, which is applied before the clock starts.
One for asyncio also has ``connect_async(url)``, whose block and ``echo`` are asynchronous.
"""

OURS = "pyamqprpc"
RELEASED = "0.2.0"

#: The module of each name that appears in the results.
PEERS = {
    OURS: "peers.ours",
    "oslo": "peers.oslo",
    "nameko": "peers.nameko",
    "aio-pika": "peers.aiopika",
    "tutorial": "peers.tutorial",
    "tutorial-tuned": "peers.tutorial_tuned",
    "per-call": "peers.per_call",
    "driver": "peers.driver",
    "grpc": "peers.grpc_peer",
    "typed": "peers.typed",
    "middleware": "peers.middleware",
    "tracing": "peers.tracing",
    "bare pika": "peers.bare_pika",
    RELEASED: "peers.released",
}
