"""What the suite needs to run on Apache Qpid Broker-J."""

import secrets
from contextlib import contextmanager, suppress
from urllib.parse import quote

import pytest

from pyamqprpc._amqp import qpid
from pyamqprpc._amqp.entities import Queue
from pyamqprpc.testing import BrokerError, QpidBroker

from .admin import Admin


class SuiteQpid(QpidBroker):
    """A test that reaches for RabbitMQ's own tools on this broker is skipped."""

    def __init__(self):
        # Qpid releases held messages at its housekeeping, by default every 30 s.
        super().__init__({"virtualhost.housekeepingCheckPeriod": 100})
        self._command.insert(1, "-XX:TieredStopAtLevel=1")  # compiling less suits short runs

    def eval(self, *args):
        pytest.skip("needs RabbitMQ's own tools")

    ctl = memory_alarm = eval
    version = property(eval)


class QpidAdmin(Admin):
    """Its listings have the fields that Qpid can fill."""

    def __exit__(self, *exc_info):
        for user in self._users if self.broker.running else []:
            self.broker.manage("DELETE", f"user/users/{user}")

    def manage(self, method, kind, name="", body=None):
        """Act on this vhost's objects of one kind, such as "queue"."""
        path = f"{kind}/{self.vhost}/{self.vhost}/{quote(name, safe='*/?=')}"
        return self.broker.manage(method, path.rstrip("/"), body)

    @contextmanager
    def channel(self):
        with super().channel() as channel:
            # Qpid has these, and does not announce them in the way that pika insists on.
            capabilities = {"publisher_confirms": True, "basic.nack": True}
            channel.connection._impl.server_capabilities = capabilities
            yield channel

    def declare_queue(self, queue, *, arguments=None, **options):
        arguments = qpid.translate(Queue(queue, arguments=arguments or {})).arguments
        return super().declare_queue(queue, arguments=arguments, **options)

    def delete_queue(self, queue):
        self.manage("DELETE", "queue", queue)

    def delete_exchange(self, exchange):
        """Qpid keeps an exchange for as long as its sentinel exists."""
        if (sentinel := f"{exchange}:intact") in [row["name"] for row in self.exchanges()]:
            self.manage("DELETE", "exchange", sentinel)
        self.manage("DELETE", "exchange", exchange)

    def publish(self, exchange, key, body, **properties):
        if "expiration" in properties:
            pytest.skip("sends an expiration as RabbitMQ takes it")
        super().publish(exchange, key, body, **properties)

    def depth(self, queue):
        return self.manage("GET", "queue", queue)["statistics"]["availableMessages"]

    def queues(self):
        return [
            {
                "name": row["name"],
                "durable": row["durable"],
                "exclusive": row["exclusive"] != "NONE",
                "auto_delete": row["lifetimePolicy"] != "PERMANENT",
                "messages": row["statistics"]["queueDepthMessages"],
                "messages_ready": row["statistics"]["availableMessages"],
                "messages_unacknowledged": row["statistics"]["unacknowledgedMessages"],
                "consumers": row["statistics"]["consumerCount"],
            }
            for row in self.manage("GET", "queue")
        ]

    def exchanges(self):
        return [
            {"name": row["name"], "type": row["type"], "durable": row["durable"]}
            for row in self.manage("GET", "exchange")
            if not row["name"].startswith("amq.")
        ]

    def bindings(self):
        return [
            {
                "source_name": row["name"],
                "destination_name": each["destination"],
                "routing_key": each["bindingKey"],
            }
            for row in self.manage("GET", "exchange")
            for each in row["bindings"]
        ]

    def consumers(self):
        return [
            {"queue_name": row["name"]} for row in self.queues() for _ in range(row["consumers"])
        ]

    def connections(self):
        return [
            {
                "name": row["name"],
                "user": row["principal"],
                "timeout": row["heartbeatDelay"],
                "channels": row["statistics"]["sessionCount"],
            }
            for row in self.broker.manage("GET", "connection/AMQP")
            if (row.get("addressSpace"), row.get("clientProduct")) == (self.vhost, "pyamqprpc")
        ]

    def channels(self):
        return [
            {"connection": row["name"]}
            for row in self.connections()
            for _ in range(row["channels"])
        ]

    def close_connections(self):
        for row in self.connections():
            with suppress(BrokerError):  # it has ended meanwhile
                self.broker.manage("DELETE", f"connection/AMQP/{quote(row['name'])}")

    def add_user(self, password="secret", **permissions):
        if permissions:
            pytest.skip("sets permissions as RabbitMQ has them")
        user = f"user-{secrets.token_hex(4)}"
        self.broker.manage("POST", "user/users", {"name": user, "password": password})
        self._users.append(user)
        return self.url.replace("guest:guest", f"{user}:{quote(password, safe='')}")

    def deny(self, *rules):
        """Forbid everybody these in the vhost. Each is like ("CREATE", "QUEUE", {"NAME": "q"})."""
        fields = ("operation", "objectType", "attributes")
        denied = [
            {"identity": "ALL", "outcome": "DENY", **dict(zip(fields, rule, strict=True))}
            for rule in rules
        ]
        acl = {"name": "acl", "type": "RuleBased", "defaultResult": "ALLOWED", "rules": denied}
        self.manage("POST", "virtualhostaccesscontrolprovider", body=acl)
