"""A driver for oslo.messaging, which loads it for ``transport_url = pyamqprpc://...``."""

from ._driver import Driver

__all__ = ["Driver"]
