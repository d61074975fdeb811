"""What the commands share: connecting, waiting for a signal, reading words and printing."""

import argparse
import contextlib
import json
import logging
import math
import os
import pkgutil
import re
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from prometheus_client import start_http_server

from pyamqprpc._amqp.io_thread import IOThread
from pyamqprpc._bus.bus import Bus, lifecycle_of
from pyamqprpc._bus.connect import connect
from pyamqprpc._config import checks
from pyamqprpc._config.settings import Settings
from pyamqprpc._errors import ConfigError
from pyamqprpc._rpc.request import Request

#: The longest wait for the broker, in a command that does one thing and ends.
CONNECT_TIMEOUT = 10
#: The time for closing, in a command that has nothing to drain.
CLOSE_TIMEOUT = 2

#: Adds a command, given its name, function and help, and returns its parser's ``add_argument``.
AddCommand = Callable[[str, Callable[[argparse.Namespace], None], str], Callable[..., object]]


def until_signal(
    args: argparse.Namespace, start: Callable[[Bus], None], timeout: float, **options: Any
) -> None:
    """Connect, start, wait for SIGINT or SIGTERM, and close. Another SIGINT cuts that short."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        # SIGTERM now raises KeyboardInterrupt, as SIGINT does.
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, usual)
        bus = open_bus(args, **options)
        stack.callback(bus.close, timeout)
        # The callbacks run in reverse order, so a second SIGTERM is ignored during the close.
        stack.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        start(bus)
        bus.wait()


def open_bus(args: argparse.Namespace, **options: Any) -> Bus:
    context = keywords(args.context)

    def add_context(request: Request) -> contextlib.nullcontext[None]:
        request.context |= context
        return contextlib.nullcontext()

    if context:
        options["client_middleware"] = [add_context]
    return connect(args.url, exchange=args.exchange, name=f"pyamqprpc {args.command}", **options)


def internals(bus: Bus) -> tuple[IOThread, Settings]:
    """What a command needs to work on the broker's queues directly, which no public name allows."""
    lifecycle = lifecycle_of(bus)
    return lifecycle.io(), lifecycle.settings


def print_json(value: object) -> None:
    """Print one line. It is not buffered, so that a stalled reader cannot hold up the exit."""
    line = f"{json.dumps(value)}\n".encode()
    while line and sys.stdout:
        written = os.write(sys.stdout.fileno(), line)
        line = line[written:]


def complain(text: str) -> None:
    """Print an error, less any password of a URL and any line break or terminal escape."""
    text = re.sub(r"://\S*@", "://***@", text)
    printable = "".join(each if each.isprintable() else " " for each in text)
    print("pyamqprpc:", printable, file=sys.stderr)


def keywords(words: list[str]) -> dict[str, Any]:
    """Read ``name=value`` words. A value is JSON if it can be read as JSON, and else text."""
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
    """Refuse what is no finite number, so that ``NaN`` and an id like ``123e4567`` stay text."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def load(name: str, what: str, example: str) -> object:
    """Import ``module:object``, also from the working directory. A class is instantiated."""
    sys.path.insert(0, os.getcwd())
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        raise ConfigError(f"name {what} as module:object, such as {example}, not {name!r}")
    try:
        found = pkgutil.resolve_name(name)
        return found() if isinstance(found, type) else found
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = ""
        # Name the line that raised, if it is in the user's code.
        if last.line and last.filename not in (__file__, pkgutil.__file__):
            where = f" ({last.filename}, line {last.lineno})"
        raise ConfigError(f"cannot load {name}: {type(error).__name__}: {error}{where}") from error


def add_metrics_options(add: Callable[..., object]) -> None:
    add("--metrics-port", type=int, help="serve Prometheus metrics on this port")
    add("--metrics-host", default="127.0.0.1", help="and address (default: %(default)s)")


def serve_metrics(args: argparse.Namespace) -> None:
    if args.metrics_port is not None:
        port = checks.whole("--metrics-port", args.metrics_port, 1, 65535)
        try:
            start_http_server(port, args.metrics_host)
        except (OSError, UnicodeError) as error:
            where = f"{args.metrics_host}:{port}"
            raise ConfigError(f"cannot serve metrics on {where}: {error}") from error
