"""Usage: python server.py DATABASE

Keeps ports and security groups in SQLite, answers calls about them, and publishes each change.
"""

import json
import sqlite3
import sys
from contextlib import closing

import pyamqprpc
from pyamqprpc import Resource, rpc

SCHEMA = """
CREATE TABLE IF NOT EXISTS groups (id TEXT PRIMARY KEY, revision INTEGER, rules TEXT);
CREATE TABLE IF NOT EXISTS ports (id TEXT PRIMARY KEY, host TEXT, group_id TEXT);
"""


class Network:
    def __init__(self, bus, database):
        self.database = database
        with closing(sqlite3.connect(database)) as db:
            db.executescript(SCHEMA)
        self.groups = bus.publisher("securitygroups", fetch=self.load_groups)

    def sql(self, statement, *values):
        """One transaction. Methods run on many threads, so each has a connection of its own."""
        with closing(sqlite3.connect(self.database)) as db, db:
            return db.execute(statement, values).fetchall()

    def load_groups(self, ids):
        """Answers the agents' fetches. An id that is left out does not exist."""
        rows = self.sql(f"SELECT * FROM groups WHERE id IN ({','.join('?' * len(ids))})", *ids)
        return [Resource(id, revision, json.loads(rules)) for id, revision, rules in rows]

    @rpc(idempotent=True)
    def list_ports(self, host):
        return [id for (id,) in self.sql("SELECT id FROM ports WHERE host = ?", host)]

    @rpc(idempotent=True)
    def get_port(self, port_id):
        for host, group in self.sql("SELECT host, group_id FROM ports WHERE id = ?", port_id):
            return {"id": port_id, "host": host, "group": group}
        raise LookupError(f"there is no port {port_id}")

    @rpc
    def set_rules(self, group_id, rules):
        update = "UPDATE groups SET revision = revision + 1, rules = ? WHERE id = ?"
        self.sql(update, json.dumps(rules), group_id)
        for group in self.load_groups([group_id]):
            self.groups.update(group)  # after the commit
            return group.revision
        raise LookupError(f"there is no group {group_id}")

    @rpc
    def delete_group(self, group_id):
        self.sql("DELETE FROM groups WHERE id = ?", group_id)
        self.groups.delete(group_id)


if __name__ == "__main__":
    with pyamqprpc.connect(exchange="example") as bus:
        bus.serve("example-network", Network(bus, sys.argv[1]))
        print("serving", flush=True)
        bus.wait()
