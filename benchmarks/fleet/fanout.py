"""As Neutron does: an oslo.messaging fanout cast of every change, which most agents discard."""

import uuid

from ..peers.oslo import make_client, open_transport, start_server
from .base import Copy, Table


class Source(Table):
    def __init__(self, url, count):
        super().__init__(count)
        transport = open_transport(url)
        self._agents = make_client(transport, "agents", fanout=True)
        self._server = start_server(transport, "groups", "only", self)

    def pull(self, context, ids):
        return self.query(ids)

    def announce(self, row):
        self._agents.cast({}, "push", row=row)


class Agent(Copy):
    def __init__(self, url, ids):
        super().__init__(ids)
        transport = open_transport(url)
        # By default each agent would start 64 threads, which only adds to its cost.
        self._server = start_server(transport, "agents", uuid.uuid4().hex, self, threads=1)
        for row in make_client(transport, "groups").call({}, "pull", ids=ids):
            self.learn(row)

    def push(self, context, row):
        if row["id"] in self.rows:
            self.learn(row)
