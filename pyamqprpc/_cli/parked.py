"""The command ``parked``."""

import argparse
from typing import Any

from pyamqprpc._config import checks
from pyamqprpc._errors import ConfigError, Unavailable
from pyamqprpc._rpc import parked_casts, topology, wire
from pyamqprpc._rpc.parked_casts import Action, ParkedCast

from .common import CLOSE_TIMEOUT, CONNECT_TIMEOUT, AddCommand, internals, open_bus, print_json

# What each command does with the casts that it is meant for.
_ACTIONS: dict[str, Action] = {"list": "keep", "show": "keep", "replay": "replay", "purge": "drop"}


def add_commands(command: AddCommand) -> None:
    parked = command("parked", _parked, "list, show, replay or purge a topic's parked casts")
    parked("action", choices=list(_ACTIONS))
    parked("topic", metavar="TOPIC")
    parked("words", metavar="ID", nargs="*", default=[], help="with none, every parked cast")


class _CastChooser:
    """Decides what one run of the command does with each parked cast, and keeps the results.

    Many servers may have parked one fanout cast. Its copies share an id, and only one is replayed.
    """

    def __init__(self, command: str, wanted: set[str]) -> None:
        self._command = command
        # The ids that the user has named. If there are none, every cast is meant.
        self._wanted = wanted
        # The ids of the casts that were meant and have been met.
        self.found: set[str] = set()
        # The ids of which a further copy has been met and left in its queue.
        self._repeated: set[str] = set()
        # The ids of the casts on which the command has been carried out.
        self._done: set[str] = set()
        # One sentence for each cast that could not be replayed.
        self.troubles: list[str] = []

    def choose(self, cast: ParkedCast) -> Action:
        if self._wanted and cast.id not in self._wanted:
            return "keep"
        if self._command == "replay" and cast.id in self.found:
            self._repeated.add(cast.id)
            return "keep"
        self.found.add(cast.id)
        return _ACTIONS[self._command]

    def on_done(self, cast: ParkedCast, action: Action, trouble: str) -> None:
        if trouble:
            self.troubles.append(f"{cast.id} was not replayed, and is still parked: {trouble}")
        elif cast.id in self.found and action == _ACTIONS[self._command]:
            self._done.add(cast.id)
            print_json(_describe(cast, whole=self._command == "show"))

    @property
    def spare_copies(self) -> set[str]:
        """The ids of the casts that were replayed, and still have copies parked."""
        return self._done & self._repeated


def _parked(args: argparse.Namespace) -> None:
    topic = checks.name("topic", args.topic, topology.MAX_TOPIC_BYTES)
    wanted = {word.strip().lower() for word in args.words}
    chooser = _CastChooser(args.action, wanted)
    bus = open_bus(args, connect_timeout=CONNECT_TIMEOUT)
    try:
        io, settings = internals(bus)
        parked_casts.visit(io, topic, chooser.choose, chooser.on_done, flags=settings.flags)
        spare = chooser.spare_copies

        def drop_spare(cast: ParkedCast) -> Action:
            # A replayed cast that is parked again has a new id, so this drops only old copies.
            return "drop" if cast.id in spare else "keep"

        if spare:
            parked_casts.visit(io, topic, drop_spare, lambda *_: None, flags=settings.flags)
    finally:
        bus.close(CLOSE_TIMEOUT)
    if chooser.troubles:
        first, *others = chooser.troubles
        raise Unavailable(f"{first} (and {len(others)} more)" if others else first)
    missing = wanted - chooser.found
    if missing:
        raise ConfigError(f"{topic} has no parked cast {min(missing)!r:.80}")


def _describe(cast: ParkedCast, whole: bool) -> dict[str, Any]:
    try:
        incoming = wire.read_request(cast.body)
    except ValueError:
        incoming = wire.Incoming({}, False, None, None)
    line = {"id": cast.id, "method": incoming.payload.get("method"), "has_run": cast.has_run}
    line |= {name: text or None for name, text in cast.record._asdict().items()}
    if whole:
        line |= {key: incoming.payload.get(key) for key in ("version", "namespace", "args")}
        line["context"] = incoming.context
    return line
