"""The ``pyamqprpc`` command: JSON on standard output, and an error as one line and a status."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from pyamqprpc._errors import (
    ConfigError,
    Error,
    NotExecuted,
    OutcomeUnknown,
    RemoteError,
    Unavailable,
)
from pyamqprpc._version import __version__

from . import call, parked, relay, serve, watch
from .common import complain
from .doctor import command as doctor

# The exit status for each kind of error. The first kind that fits counts.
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
            complain(f"{type(error).__name__}: {error}")
        return next(status for kind, status in _STATUS.items() if isinstance(error, kind))
    return 0


class _Parser(argparse.ArgumentParser):
    """Reports bad usage as any other error is reported, in one line."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see {self.prog} --help")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    if not argv:
        parser.exit(2, parser.format_help())
    # After a command, `--version` means the endpoint's version, so argparse cannot handle ours.
    if argv == ["--version"]:
        print(__version__)
        parser.exit()
    defaults = argparse.Namespace(url=None, exchange="pyamqprpc", context=[])
    # Before Python 3.12, argparse leaves over the words that follow an option.
    args, rest = parser.parse_known_args(argv, defaults)
    for word in rest:
        if word.startswith("-") or "words" not in args:
            parser.error(f"{args.command} does not take {word}")
        args.words = [*args.words, word]
    return args


def _parser() -> _Parser:
    # These options may stand before or after the command. They have no defaults here, since the
    # command's default would overwrite a value that was given before it.
    common = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--url", help="the broker (default: $PYAMQPRPC_URL, then localhost)")
    common.add_argument("--exchange", help="the RPC exchange (default: pyamqprpc)")
    common.add_argument(
        "--context",
        action="append",
        metavar="name=value",
        help="an entry of each request's context",
    )
    parser = _Parser(
        prog="pyamqprpc",
        parents=[common],
        description="Call, serve and watch over RabbitMQ. --version alone prints the version.",
        epilog="Exit status: 0 done, 1 the method raised, 2 bad usage or settings, 3 no broker or "
        "no such topic, 4 request refused, 5 outcome unknown, 6 output failed.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], None], text: str
    ) -> Callable[..., object]:
        sub = commands.add_parser(name, parents=[common], help=text, description=text)
        sub.set_defaults(run=run, fanout=False)
        return sub.add_argument

    for module in (call, watch, serve, relay, parked, doctor):
        module.add_commands(command)
    return parser
