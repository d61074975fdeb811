"""The commands ``call``, ``cast`` and ``ping``."""

import argparse
import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from pyamqprpc._config import checks
from pyamqprpc._errors import ConfigError, NoSuchMethod, UnsupportedVersion
from pyamqprpc._rpc.calling.client import Client
from pyamqprpc._rpc.wire import PING

from .common import CLOSE_TIMEOUT, CONNECT_TIMEOUT, AddCommand, keywords, open_bus, print_json

_TIMEOUT_HELP = (
    f"seconds for connecting (at most {CONNECT_TIMEOUT}) and the request together "
    "(default: %(default)s)"
)


def add_commands(command: AddCommand) -> None:
    call = command("call", _call, "call a method and print its result")
    cast = command("cast", _cast, "send a request, and wait only for the broker to confirm it")
    ping = command("ping", _ping, "check that a server of the topic answers")
    for add, timeout in ((call, 60), (cast, 60), (ping, 5)):
        add("topic", metavar="TOPIC")
        add("--server", help="reach only the server of this name")
        add("--timeout", type=float, default=timeout, help=_TIMEOUT_HELP)
    for add in (call, cast):
        add("method", metavar="METHOD")
        add("words", metavar="name=value", nargs="*", default=[], help="JSON, or else text")
        add("--version", help="the least version of the endpoint, such as 1.2")
        add("--namespace", help="the endpoint's namespace")
        add("--fanout", action="store_true", help="reach every connected server (cast only)")
    call("--stream", action="store_true", help="print a line for each item that it yields")
    call(
        "--all",
        action="store_true",
        help="call every server, and print a line for each; the first error gives the exit status",
    )


def _call(args: argparse.Namespace) -> None:
    if args.stream and args.all:
        raise ConfigError("--stream cannot go with --all")
    arguments = keywords(args.words)
    with _client(args, version=args.version, namespace=args.namespace) as client:
        if args.stream:
            with client.stream(args.method, **arguments) as items:
                for item in items:
                    print_json(item)
        elif args.all:
            _print_each(client.gather(args.method, **arguments))
        else:
            print_json(client.call(args.method, **arguments))


def _print_each(futures: dict[str, Future[Any]]) -> None:
    """Print each server's answer. Then raise the first error, which gives the exit status."""
    for server, future in sorted(futures.items()):
        error = future.exception()
        if error:
            print_json({"server": server, "error": type(error).__name__, "message": str(error)})
        else:
            print_json({"server": server, "result": future.result()})
    for _, future in sorted(futures.items()):
        future.result()


def _cast(args: argparse.Namespace) -> None:
    arguments = keywords(args.words)
    with _client(args, version=args.version, namespace=args.namespace) as client:
        client.cast(args.method, **arguments)


def _ping(args: argparse.Namespace) -> None:
    with _client(args) as client:
        began = time.monotonic()
        # An oslo.messaging server may answer with one of these errors, and is then alive too.
        with contextlib.suppress(NoSuchMethod, UnsupportedVersion):
            client.call(PING)
        seconds = round(time.monotonic() - began, 4)
    print_json({"topic": args.topic, "server": args.server, "seconds": seconds})


@contextlib.contextmanager
def _client(args: argparse.Namespace, **options: Any) -> Iterator[Client]:
    """Connect, and give a client of the topic.

    One timeout covers connecting and the request.
    """
    deadline = time.monotonic() + checks.seconds("--timeout", args.timeout)
    bus = open_bus(args, connect_timeout=min(args.timeout, CONNECT_TIMEOUT))
    try:
        # The time is rounded, since an error may print it.
        left = round(deadline - time.monotonic(), 1)
        timeout = max(left, 0.1)
        yield bus.client(
            args.topic, server=args.server, fanout=args.fanout, timeout=timeout, **options
        )
    finally:
        bus.close(CLOSE_TIMEOUT)
