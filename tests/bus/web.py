"""A WSGI application that connects before gunicorn forks."""

import os
import time

import pyamqprpc
from tests.bus.kit import be_patient

be_patient()
bus = pyamqprpc.connect()
client = bus.client("svc")
things = bus.publisher("things")
client.call("echo")
assert things.flush()
# uWSGI forks without the GIL, so a worker hangs if the I/O thread is still at work at that moment.
time.sleep(0.3)


def app(environ, start_response):
    things.changed("a")
    start_response("200 OK", [])
    return [client.call("echo", value=str(os.getpid())).encode()]
