"""An echo service and its caller, in each library. Every module has:

``serve(url)``
    Starts the service in the background, and returns what must be kept alive.
``connect(url)``
    A context manager that gives ``echo(value)``.
``THREAD_SAFE``
    Whether threads share one ``echo``. If not, each makes its own connection.
"""

OURS = "pyamqprpc"

#: The module of each name that appears in the results.
PEERS = {
    OURS: "peers.ours",
    "oslo": "peers.oslo",
    "nameko": "peers.nameko",
    "aio-pika": "peers.aiopika",
    "tutorial": "peers.tutorial",
    "tutorial-tuned": "peers.tutorial_tuned",
    "per-call": "peers.per_call",
}
