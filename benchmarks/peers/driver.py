"""The peer "oslo" again, with nothing changed but the scheme of its URL."""

from . import oslo

THREAD_SAFE = True


def _for_the_driver(url):
    return url.replace("amqp://", "pyamqprpc://")


def serve(url):
    return oslo.serve(_for_the_driver(url))


def connect(url, context=None):
    return oslo.connect(_for_the_driver(url), context)
