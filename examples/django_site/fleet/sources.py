import sqlalchemy as sa
from django.conf import settings

from pyamqprpc import sql

from .models import Device, Site


def make_engine():
    db = settings.DATABASES["default"]
    login = db["USER"], db["PASSWORD"], db["HOST"], db["PORT"] or None, db["NAME"]
    return sa.create_engine(sa.URL.create("postgresql+psycopg", *login), poolclass=sa.NullPool)


def make_sources(engine):
    tables = sa.MetaData()
    device = sa.Table(Device._meta.db_table, tables, autoload_with=engine).c
    site = sa.Table(Site._meta.db_table, tables, autoload_with=engine).c

    def load_sites(connection, ids):
        """A site's data is the names of its devices."""
        names = {id: [] for id in ids}
        query = sa.select(device.site_id, device.name).where(device.site_id.in_(ids))
        for site_id, name in connection.execute(query.order_by(device.name)):
            names[site_id].append(name)
        return names

    columns = [device.id, device.name, device.site_id]
    return [
        sql.Source("devices", device.id, columns=columns, labels=[device.site_id]),
        sql.Source("sites", site.id, parts=[device.site_id], load=load_sites),
    ]
