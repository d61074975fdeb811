"""The command ``doctor``."""

import argparse
import contextlib
import logging
from collections.abc import Iterable

from pyamqprpc._cli import relay
from pyamqprpc._cli.common import (
    CLOSE_TIMEOUT,
    CONNECT_TIMEOUT,
    AddCommand,
    internals,
    open_bus,
    print_json,
)
from pyamqprpc._config import checks
from pyamqprpc._errors import ConfigError

from .checks import Doctor, Finding

MAX_TOPIC_BYTES = 200  # This leaves room for the names of the experiments.


def add_commands(command: AddCommand) -> None:
    add = command("doctor", _doctor, "check the broker, or with --database a database")
    add("--topic", help="a topic of yours, to be imitated (default: the exchange's name)")
    add("--queues", choices=["durable", "quorum", "transient"], help="as given to connect")
    add("--seconds", type=float, default=5, help="to wait for an expiry (default: %(default)s)")
    add("--messages", type=int, default=2000, help="to put in a queue (default: %(default)s)")
    add(
        "--database",
        metavar="URL",
        nargs="?",
        const="",
        help=f"check this database, not the broker ({relay.DEFAULT_HELP})",
    )
    add(
        "--sources",
        metavar="module:sources",
        nargs="+",
        default=[],
        help="what to check the database for (default: the sources that are installed)",
    )


def _doctor(args: argparse.Namespace) -> None:
    logging.getLogger("pyamqprpc").addHandler(logging.NullHandler())  # The findings say it all.
    if args.database is not None or args.sources:
        _check_database(args)
    else:
        _check_broker(args)


def _check_broker(args: argparse.Namespace) -> None:
    topic = checks.name("--topic", args.topic or args.exchange, MAX_TOPIC_BYTES)
    seconds = checks.seconds("--seconds", args.seconds)
    messages = checks.whole("--messages", args.messages, 1, 100_000)
    bus = open_bus(args, connect_timeout=CONNECT_TIMEOUT, queues=args.queues)
    try:
        io, settings = internals(bus)
        doctor = Doctor(io, topic, seconds, messages, settings)
        with contextlib.closing(doctor.findings()) as findings:  # Closing them tidies up.
            _report("broker", findings)
    finally:
        bus.close(CLOSE_TIMEOUT)


def _check_database(args: argparse.Namespace) -> None:
    engine, sources = relay.engine_and_sources(args.database, args.sources)

    from pyamqprpc.sql._diagnosis import diagnose  # It needs SQLAlchemy, as the engine did.

    findings = []
    with relay.database_errors():
        for subject, faults in diagnose(engine, sources).items():
            findings += [Finding(subject, "problem", fault.cause, fault.cure) for fault in faults]
            if not faults:
                findings.append(Finding(subject, "ok", "a relay can follow it"))
    _report("database", findings)


def _report(examined: str, findings: Iterable[Finding]) -> None:
    problems = []
    for finding in findings:
        print_json(finding._asdict() | {"advice": finding.advice or None})
        if finding.status == "problem":
            problems.append(finding.check)
    if problems:
        raise ConfigError(f"the {examined} has problems with: {', '.join(dict.fromkeys(problems))}")
