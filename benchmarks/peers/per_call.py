"""pyamqprpc with a reply queue and exchange made for each call."""

from functools import partial

from . import ours

THREAD_SAFE = True
serve = ours.serve
connect = partial(ours.connect, reply_queue="per-call")
