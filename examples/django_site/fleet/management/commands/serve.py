from contextlib import contextmanager

from django.core.management import BaseCommand
from django.db import close_old_connections
from fleet.service import FleetService
from fleet.sources import make_engine, make_sources

import pyamqprpc
from pyamqprpc import sql


@contextmanager
def django_connections(request):
    close_old_connections()
    try:
        yield
    finally:
        close_old_connections()


@contextmanager
def serving(url=None):
    engine = make_engine()
    sources = make_sources(engine)
    sql.install(engine, *sources)
    with pyamqprpc.connect(url, server_middleware=[django_connections]) as bus:
        sql.publish(bus, engine, *sources)
        bus.serve("fleet", FleetService(), workers=8)
        yield bus


class Command(BaseCommand):
    help = "Serves calls and publishes the tables, until SIGTERM or Ctrl-C."

    def handle(self, *args, **options):
        with serving() as bus:
            self.stdout.write("serving")
            bus.wait()
