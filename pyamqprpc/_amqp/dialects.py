"""Choosing a dialect from what the broker announces. No other module asks which broker it is."""

from .connection import Connection


def connection_class(product: str) -> type[Connection]:
    return Connection
