"""The command ``serve``."""

import argparse

from pyamqprpc._bus.bus import Bus
from pyamqprpc._config import checks

from . import django_project
from .common import AddCommand, add_metrics_options, load, print_json, serve_metrics, until_signal


def add_commands(command: AddCommand) -> None:
    serve = command("serve", _serve, "serve @rpc methods, and drain them on SIGINT or SIGTERM")
    serve("topic", metavar="TOPIC")
    serve("words", metavar="module:object", nargs="+", help="an endpoint, or its class")
    serve("--server", help="a name by which clients can address this server")
    serve("--version", help="the endpoints' version, such as 1.2")
    serve("--namespace", help="the endpoints' namespace")
    serve("--workers", type=int, default=32, help="methods at once (default: %(default)s)")
    serve("--queues", choices=["durable", "quorum", "transient"], help="the kind to declare")
    serve("--drain-timeout", type=float, default=30, help="in seconds (default: %(default)s)")
    add_metrics_options(serve)


def _serve(args: argparse.Namespace) -> None:
    checks.seconds("--drain-timeout", args.drain_timeout, zero=True)
    databases = django_project.set_up()
    middleware = django_project.server_middleware() if databases else []
    endpoints = [load(name, "an endpoint", "app:Ports") for name in args.words]
    serve_metrics(args)

    def start(bus: Bus) -> None:
        bus.serve(
            args.topic,
            *endpoints,
            server=args.server,
            version=args.version,
            namespace=args.namespace,
            workers=args.workers,
        )
        print_json({"serving": args.topic, "server": args.server})

    until_signal(args, start, args.drain_timeout, queues=args.queues, server_middleware=middleware)
