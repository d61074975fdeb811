from contextlib import contextmanager

import sqlalchemy as sa
from django.conf import settings
from django.core.management import BaseCommand
from django.db import close_old_connections
from fleet.models import Device
from fleet.service import FleetService

import pyamqprpc
from pyamqprpc import sql


@contextmanager
def django_connections(request):
    close_old_connections()
    try:
        yield
    finally:
        close_old_connections()


def make_engine():
    db = settings.DATABASES["default"]
    login = db["USER"], db["PASSWORD"], db["HOST"], db["PORT"] or None, db["NAME"]
    return sa.create_engine(sa.URL.create("postgresql+psycopg", *login))


class Command(BaseCommand):
    help = "Serves calls and publishes the devices, until SIGTERM or Ctrl-C."

    def handle(self, *args, **options):
        engine = make_engine()
        table = sa.Table(Device._meta.db_table, sa.MetaData(), autoload_with=engine)
        devices = sql.Source("devices", table.c.id, labels=[table.c.site_id])
        sql.install(engine, devices)
        with pyamqprpc.connect(server_middleware=[django_connections]) as bus:
            sql.publish(bus, engine, devices)
            bus.serve("fleet", FleetService(), workers=8)
            self.stdout.write("serving")
            bus.wait()
