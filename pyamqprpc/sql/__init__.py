"""A database as the source of watches: every commit reaches the caches, whoever wrote it.

Describe each type with a :class:`Source`, :func:`install` its triggers, and :func:`publish` it.
This module needs the extra ``sql``, and PostgreSQL, MariaDB, MySQL or SQLite.
"""

from pyamqprpc._rpc.typed import loading

from ._install import ddl, install, uninstall
from ._relay import Relay, publish
from ._source import Source

__all__ = ["Relay", "Source", "ddl", "install", "publish", "uninstall"]

# pydantic would otherwise import parts of itself later, on the thread of a relay.
loading.load()
