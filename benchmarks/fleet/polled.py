"""Each agent asks for all its changes in one call, over pyamqprpc's RPC, at a fixed interval."""

import random
import threading
import time

import pyamqprpc

from . import POLL_INTERVAL
from .base import Copy, Table


class Source(Table):
    def __init__(self, url, count):
        super().__init__(count)
        self._bus = pyamqprpc.connect(url)
        self._bus.serve("groups", self)

    @pyamqprpc.rpc(idempotent=True)
    def newer(self, revisions):
        return [row for row in self.query(revisions) if row["revision"] > revisions[row["id"]]]

    def announce(self, row):
        """Say nothing: the agents will ask."""


class Agent(Copy):
    def __init__(self, url, ids):
        super().__init__(ids)
        self._client = pyamqprpc.connect(url).client("groups")
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self):
        phase = random.uniform(0, POLL_INTERVAL)
        while True:
            time.sleep((phase - time.monotonic()) % POLL_INTERVAL)
            revisions = {id: row["revision"] if row else 0 for id, row in self.rows.items()}
            for row in self._client.call("newer", revisions=revisions):
                self.learn(row)
