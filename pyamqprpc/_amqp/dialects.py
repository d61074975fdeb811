"""Choosing a dialect from what the broker announces. No other module asks which broker it is."""

from pyamqprpc._base import forks

from . import qpid, rabbitmq
from .connection import Connection

SUPPORTED = f"RabbitMQ 3.10 or later, or {qpid.NAME} 10.1 or later"


def connection_class(product: str) -> type[Connection]:
    if qpid.is_qpid(product):
        # The import is here so that programs on other brokers never load the dialect.
        with forks.importing():
            from .qpid.connection import QpidConnection

        return QpidConnection
    return Connection


def is_supported(product: str) -> bool:
    return rabbitmq.is_supported(product) or qpid.is_supported(product)


# pika does not say which broker has refused a login, so these functions know the words of each.


def is_full(text: str) -> bool:
    """Whether a limit on connections was reached, which may pass."""
    return rabbitmq.is_limit(text) or qpid.is_full(text)


def refuses_login(text: str) -> bool:
    """Whether the credentials or the vhost were refused, unless ``is_full`` holds."""
    return rabbitmq.refuses_login(text) or qpid.refuses_login(text)
