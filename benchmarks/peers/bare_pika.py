"""The tuned tutorial with bytes as the whole body, which is the least that a broker can cost."""

from functools import partial

from . import tutorial

THREAD_SAFE = False

convert = str.encode
serve = partial(tutorial.serve, prefetch=0, answer=lambda body: body)
connect = tutorial.connect_for_bytes
