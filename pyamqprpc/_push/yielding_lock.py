"""A way to take a busy lock that keeps its threads from forming a convoy."""

import threading
from time import sleep

# A thread that finds the lock taken sleeps this long, which is enough to hand over the GIL.
PAUSE = 0.00001
# After this many tries the holder is probably waiting for something, so the thread queues.
TRIES = 100


class YieldingLock:
    """Takes a lock in a ``with`` block, but lets other threads run rather than queue for it.

    This is for speed. A thread that queues for a lock gets it before it gets the GIL, so the thread
    that has the GIL must queue next. Busy threads would go on so for good, with a switch of threads
    each time that one takes the lock. Any thread may use it.
    """

    def __init__(self, lock: "threading.RLock") -> None:
        self._lock = lock

    def __enter__(self) -> None:
        if self._lock.acquire(False):
            return
        for _ in range(TRIES):
            sleep(PAUSE)
            if self._lock.acquire(False):
                return
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()
