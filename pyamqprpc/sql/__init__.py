"""A database as the source of watches: every commit reaches the caches, whoever wrote it.

Describe each type with a :class:`Source`, :func:`install` its triggers, and :func:`publish` it.
This module needs the extra ``sql``, and PostgreSQL, MariaDB, MySQL or SQLite.
"""

from ._install import ddl, install, uninstall
from ._relay import Relay, publish
from ._source import Source

__all__ = ["Relay", "Source", "ddl", "install", "publish", "uninstall"]
