"""The command ``watch``."""

import argparse
import dataclasses
import os
import signal

from pyamqprpc._bus import Bus
from pyamqprpc._push.resource import Change

from .common import CLOSE_TIMEOUT, AddCommand, print_json, until_signal


def add_commands(command: AddCommand) -> None:
    watch = command("watch", _watch, "print a line for each change, until SIGINT or SIGTERM")
    watch("type", metavar="TYPE")
    watch("words", metavar="ID", nargs="*", default=[], help="with none, the whole type")
    watch("--routing", choices=["direct", "topic"], default="direct", help="as the publishers'")


def _watch(args: argparse.Namespace) -> None:
    failures: list[OSError] = []

    def on_change(change: Change) -> None:
        try:
            print_json(dataclasses.asdict(change))
        except OSError as error:
            failures.append(error)
            if len(failures) == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    def start(bus: Bus) -> None:
        bus.watch(args.type, on_change=on_change, everything=not args.words).subscribe(*args.words)

    until_signal(args, start, CLOSE_TIMEOUT, routing=args.routing)
    if failures:
        raise failures[0]
