"""The ``pyamqprpc`` command: JSON on standard output, and an error as one line and a status."""

import argparse
import contextlib
import dataclasses
import json
import logging
import math
import os
import pkgutil
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from prometheus_client import start_http_server

from . import _checks
from ._bus import Bus, connect
from ._errors import (
    ConfigError,
    Error,
    NoSuchMethod,
    NotExecuted,
    OutcomeUnknown,
    RemoteError,
    Unavailable,
    UnsupportedVersion,
)
from ._push.resource import Change
from ._rpc.client import Client
from ._rpc.wire import PING
from ._version import __version__

CONNECT_TIMEOUT = 10  # at most, for a command that sends one request
CLOSE_TIMEOUT = 2  # for a command that has nothing to drain

# The first that fits is the exit status.
_STATUS: dict[type[BaseException], int] = {
    RemoteError: 1,
    Unavailable: 3,
    NotExecuted: 4,
    OutcomeUnknown: 5,
    Error: 2,
    BrokenPipeError: 128 + signal.SIGPIPE,
    OSError: 6,
    KeyboardInterrupt: 128 + signal.SIGINT,
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(sys.argv[1:] if argv is None else list(argv))
        args.run(args)
    except (Error, OSError, KeyboardInterrupt) as error:
        if not isinstance(error, (BrokenPipeError, KeyboardInterrupt)):
            _complain(f"{type(error).__name__}: {error}")
        return next(status for kind, status in _STATUS.items() if isinstance(error, kind))
    return 0


def _call(args: argparse.Namespace) -> None:
    arguments = _keywords(args.words)
    with _client(args, version=args.version, namespace=args.namespace) as client:
        result = client.call(args.method, **arguments)
    _print(result)


def _cast(args: argparse.Namespace) -> None:
    arguments = _keywords(args.words)
    with _client(args, version=args.version, namespace=args.namespace) as client:
        client.cast(args.method, **arguments)


def _ping(args: argparse.Namespace) -> None:
    with _client(args) as client:
        began = time.monotonic()
        with contextlib.suppress(NoSuchMethod, UnsupportedVersion):  # oslo's way to be alive
            client.call(PING)
        seconds = round(time.monotonic() - began, 4)
    _print({"topic": args.topic, "server": args.server, "seconds": seconds})


def _watch(args: argparse.Namespace) -> None:
    failures: list[OSError] = []

    def on_change(change: Change) -> None:
        try:
            _print(dataclasses.asdict(change))
        except OSError as error:
            failures.append(error)
            if len(failures) == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    def start(bus: Bus) -> None:
        bus.watch(args.type, on_change=on_change, everything=not args.words).subscribe(*args.words)

    _until_signal(args, start, CLOSE_TIMEOUT, routing=args.routing)
    if failures:
        raise failures[0]


def _serve(args: argparse.Namespace) -> None:
    _checks.seconds("--drain-timeout", args.drain_timeout, zero=True)
    sys.path.insert(0, os.getcwd())
    endpoints = [_load(name) for name in args.words]
    if args.metrics_port is not None:
        port = _checks.whole("--metrics-port", args.metrics_port, 1, 65535)
        try:
            start_http_server(port, args.metrics_host)
        except (OSError, UnicodeError) as error:
            where = f"{args.metrics_host}:{port}"
            raise ConfigError(f"cannot serve metrics on {where}: {error}") from error

    def start(bus: Bus) -> None:
        options = {key: vars(args)[key] for key in ("server", "version", "namespace", "workers")}
        bus.serve(args.topic, *endpoints, **options)
        _print({"serving": args.topic, "server": args.server})

    _until_signal(args, start, args.drain_timeout, queues=args.queues)


@contextlib.contextmanager
def _client(args: argparse.Namespace, **options: Any) -> Iterator[Client]:
    """One timeout covers connecting and the request."""
    deadline = time.monotonic() + _checks.seconds("--timeout", args.timeout)
    bus = _connect(args, connect_timeout=min(args.timeout, CONNECT_TIMEOUT))
    try:
        left = max(round(deadline - time.monotonic(), 1), 0.1)
        yield bus.client(
            args.topic, server=args.server, fanout=args.fanout, timeout=left, **options
        )
    finally:
        bus.close(CLOSE_TIMEOUT)


def _until_signal(
    args: argparse.Namespace, start: Callable[[Bus], None], timeout: float, **options: Any
) -> None:
    """Connect, start, wait for SIGINT or SIGTERM, and close. Another SIGINT cuts that short."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, usual)
        bus = _connect(args, **options)
        stack.callback(bus.close, timeout)
        stack.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        start(bus)
        bus.wait()


def _connect(args: argparse.Namespace, **options: Any) -> Bus:
    return connect(args.url, exchange=args.exchange, name=f"pyamqprpc {args.command}", **options)


def _print(value: object) -> None:
    """Unbuffered, so that a reader that has stalled or gone cannot spoil the exit."""
    line = f"{json.dumps(value)}\n".encode()
    while line and sys.stdout:
        line = line[os.write(sys.stdout.fileno(), line) :]


def _complain(text: str) -> None:
    """The text may quote a misplaced URL, or a peer's line breaks and terminal escapes."""
    text = re.sub(r"://\S*@", "://***@", text)
    print("pyamqprpc:", "".join(c if c.isprintable() else " " for c in text), file=sys.stderr)


def _keywords(words: list[str]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not name or not equals:
            raise ConfigError(f"write an argument as name=value, not {word!r}")
        if name in keywords:
            raise ConfigError(f"the argument {name!r:.80} is given twice")
        try:
            keywords[name] = json.loads(text, parse_float=_finite, parse_constant=_finite)
        except (ValueError, RecursionError):
            keywords[name] = text
    return keywords


def _finite(text: str) -> float:
    """``NaN``, and an id such as ``123e4567``, are text."""
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _load(name: str) -> object:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        raise ConfigError(f"name an endpoint as module:object, such as app:Ports, not {name!r}")
    try:
        found = pkgutil.resolve_name(name)
        return found() if isinstance(found, type) else found
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        theirs = last.filename not in (__file__, pkgutil.__file__) and last.line
        where = f" ({last.filename}, line {last.lineno})" if theirs else ""
        raise ConfigError(f"cannot load {name}: {type(error).__name__}: {error}{where}") from error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see {self.prog} --help")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    if not argv:
        parser.exit(2, parser.format_help())
    if argv == ["--version"]:  # after a command, it is the endpoint's
        print(__version__)
        parser.exit()
    defaults = argparse.Namespace(url=None, exchange="pyamqprpc")
    # Before Python 3.12, argparse leaves over the words that follow an option.
    args, rest = parser.parse_known_args(argv, defaults)
    for word in rest:
        if word.startswith("-") or "words" not in args:
            parser.error(f"{args.command} does not take {word}")
        args.words = [*args.words, word]
    return args


def _parser() -> _Parser:
    common = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--url", help="the broker (default: $PYAMQPRPC_URL, then localhost)")
    common.add_argument("--exchange", help="the RPC exchange (default: pyamqprpc)")
    parser = _Parser(
        prog="pyamqprpc",
        parents=[common],
        description="Call, serve and watch over RabbitMQ. --version alone prints the version.",
        epilog="Exit status: 0 done, 1 the method raised, 2 bad usage or settings, 3 no broker or "
        "no such topic, 4 request refused, 5 outcome unknown, 6 output failed.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(run: Callable[[argparse.Namespace], None], text: str) -> Callable[..., object]:
        sub = commands.add_parser(run.__name__[1:], parents=[common], help=text, description=text)
        sub.set_defaults(run=run, fanout=False)
        return sub.add_argument

    call = command(_call, "call a method and print its result")
    cast = command(_cast, "send a request, and wait only for the broker to confirm it")
    ping = command(_ping, "check that a server of the topic answers")
    watch = command(_watch, "print a line for each change, until SIGINT or SIGTERM")
    serve = command(_serve, "serve @rpc methods, and drain them on SIGINT or SIGTERM")

    for add, timeout in ((call, 60), (cast, 60), (ping, 5)):
        add("topic", metavar="TOPIC")
        add("--server", help="reach only the server of this name")
        add("--timeout", type=float, default=timeout, help="in seconds (default: %(default)s)")
    for add in (call, cast):
        add("method", metavar="METHOD")
        add("words", metavar="name=value", nargs="*", default=[], help="JSON, or else text")
        add("--version", help="the least version of the endpoint, such as 1.2")
        add("--namespace", help="the endpoint's namespace")
        add("--fanout", action="store_true", help="reach every connected server (cast only)")

    watch("type", metavar="TYPE")
    watch("words", metavar="ID", nargs="*", default=[], help="with none, the whole type")
    watch("--routing", choices=["direct", "topic"], default="direct", help="as the publishers'")

    serve("topic", metavar="TOPIC")
    serve("words", metavar="module:object", nargs="+", help="an endpoint, or its class")
    serve("--server", help="a name by which clients can address this server")
    serve("--version", help="the endpoints' version, such as 1.2")
    serve("--namespace", help="the endpoints' namespace")
    serve("--workers", type=int, default=32, help="methods at once (default: %(default)s)")
    serve("--queues", choices=["durable", "quorum", "transient"], help="the kind to declare")
    serve("--drain-timeout", type=float, default=30, help="in seconds (default: %(default)s)")
    serve("--metrics-port", type=int, help="serve Prometheus metrics on this port")
    serve("--metrics-host", default="127.0.0.1", help="and address (default: %(default)s)")
    return parser
