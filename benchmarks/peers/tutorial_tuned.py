"""The tutorial without its prefetch of 1, which shares work among servers but slows a lone one."""

from functools import partial

from . import tutorial

THREAD_SAFE = False
serve = partial(tutorial.serve, prefetch=0)
connect = tutorial.connect
