"""The command ``watch``."""

import argparse
import dataclasses
import os
import signal
from typing import Any

from pyamqprpc._bus.bus import Bus
from pyamqprpc._errors import ConfigError
from pyamqprpc._push.resource import Change

from .common import CLOSE_TIMEOUT, AddCommand, complain, print_json, until_signal


def add_commands(command: AddCommand) -> None:
    watch = command("watch", _watch, "print a line for each change, until SIGINT or SIGTERM")
    watch("type", metavar="TYPE")
    watch("words", metavar="ID", nargs="*", default=[], help="with no id or label, the whole type")
    watch(
        "--label",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="follow all that has this label; may be repeated",
    )
    watch("--routing", choices=["direct", "topic"], default="direct", help="as the publishers'")


def _watch(args: argparse.Namespace) -> None:
    labels = [_label(word) for word in args.label]
    failures: list[OSError] = []
    # These are the ids and labels that no change has shown yet. The dicts serve as ordered sets.
    unseen_ids = dict.fromkeys(args.words)
    unseen_labels = dict.fromkeys(pair for label in labels for pair in label.items())

    def on_change(change: Change) -> None:
        unseen_ids.pop(change.id, None)
        new_labels = change.new.labels if change.new else {}
        for name, values in new_labels.items():
            for value in values:
                unseen_labels.pop((name, value), None)
        try:
            print_json(dataclasses.asdict(change, dict_factory=_without_empty_labels))
        except OSError as error:
            failures.append(error)
            if len(failures) == 1:
                # The output is gone. Only a signal ends the main thread's wait.
                os.kill(os.getpid(), signal.SIGTERM)

    def start(bus: Bus) -> None:
        everything = not args.words and not labels
        watch = bus.watch(args.type, on_change=on_change, everything=everything)
        watch.subscribe(*args.words)
        for label in labels:
            watch.subscribe(**label)
        # Each wait is short, since a signal that another thread receives would not interrupt it.
        while not watch.wait_handled(0.1):
            pass
        for id in list(unseen_ids):
            complain(f"{args.type}: the id {id!r} does not exist so far")
        for name, value in list(unseen_labels):
            complain(f"{args.type}: nothing has the label {name}={value} so far")

    until_signal(args, start, CLOSE_TIMEOUT, routing=args.routing)
    if failures:
        raise failures[0]


def _label(word: str) -> dict[str, str]:
    name, equals, value = word.partition("=")
    if not (name.strip() and equals):
        raise ConfigError(f"--label takes NAME=VALUE, such as host=h1, not {word!r:.80}")
    return {name.strip(): value.strip()}


def _without_empty_labels(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value or name != "labels"}
