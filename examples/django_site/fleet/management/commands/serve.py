from django.core.management import BaseCommand
from fleet.service import FleetService
from fleet.sources import SOURCES

import pyamqprpc
from pyamqprpc import sql
from pyamqprpc.django import db_connections, engine


def start(url: str | None = None) -> pyamqprpc.Bus:
    bus = pyamqprpc.connect(url, server_middleware=[db_connections])
    sql.install(engine(), *SOURCES)
    sql.publish(bus, engine(), *SOURCES)
    bus.serve("fleet", FleetService(), workers=8)
    return bus


class Command(BaseCommand):
    help = "Serves calls and publishes the tables, until SIGTERM or Ctrl-C."

    def handle(self, *args: object, **options: object) -> None:
        with start() as bus:
            self.stdout.write("serving")
            bus.wait()
