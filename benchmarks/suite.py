"""The modules that measure. Each has three things:

* ``SECTIONS``, a list of functions that take a ``Rig``.
* ``TABLES``, which gives each table its section, and a heading, figure and format for each column.
  A table has a row for every case and peer that has all those figures.
* ``targets(series)``, which yields a name, each round's value, the bound that it must reach, and
  the aim.
"""

from . import (
    caches,
    contracts,
    driver,
    handlers,
    labelled_events,
    labels,
    large,
    long_work,
    memory,
    overload,
    ports,
    push,
    qpid,
    resync,
    rpc,
    sql,
    sql_costs,
    sql_joined,
)

MODULES = [
    rpc,
    contracts,
    large,
    driver,
    overload,
    long_work,
    memory,
    push,
    ports,
    labelled_events,
    labels,
    caches,
    handlers,
    resync,
    sql,
    sql_costs,
    sql_joined,
    qpid,
]
SECTIONS = {section.__name__: section for module in MODULES for section in module.SECTIONS}
TABLES = {name: table for module in MODULES for name, table in module.TABLES.items()}
