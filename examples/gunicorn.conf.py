"""gunicorn's settings for flask_app.py."""

import os

from prometheus_client import multiprocess

preload_app = True
workers = 2
threads = 8


def worker_exit(server, worker):
    """In the worker: send what is unsent, and delete its reply queue."""
    from flask_app import bus

    if worker.pid == os.getpid():  # the master calls this too, for a worker that has vanished
        bus.close()


def child_exit(server, worker):
    """In the master: drop the worker's gauges, however it ended."""
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        multiprocess.mark_process_dead(worker.pid)
