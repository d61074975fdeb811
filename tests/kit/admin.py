"""What an operator can see and do in one vhost, without going through the library."""

import json
import secrets
import warnings
from collections import namedtuple
from contextlib import contextmanager, suppress
from urllib.parse import quote, unquote, urlsplit

import pika

Message = namedtuple("Message", "method properties body")

# Erlang that turns RabbitMQ's rows of terms into what JSON can hold.
_PLAIN = """
Plain = fun
    P({resource, _, _, Name}) -> Name;
    P([{Key, _, _} | _] = Table) when is_binary(Key) ->
        maps:from_list([{K, P(V)} || {K, _, V} <- Table]);
    P(List) when is_list(List) -> [P(Item) || Item <- List];
    P(Pid) when is_pid(Pid) -> list_to_binary(pid_to_list(Pid));
    P('') -> null;
    P(Other) -> Other
end
"""

_DELETE_EXCHANGE = """
Pause = fun Again(Done) ->
    case (rabbit_networking:local_connections() ++ rabbit_channel:list_local()) -- Done of
        [] -> Done;
        New -> [catch sys:suspend(Pid, 30000) || Pid <- New], Again(New ++ Done)
    end
end,
Paused = Pause([]),
Name = {resource, %s, exchange, %s},
rabbit_exchange:delete(Name, false, <<"test">>),
AwaitCache = fun Poll() ->
    case rabbit_exchange:lookup(Name) of
        {ok, _} -> timer:sleep(5), Poll();
        _ -> ok
    end
end,
AwaitCache(),
[catch sys:resume(Pid) || Pid <- Paused],
ok
"""


def _binary(text):
    return f"<<{','.join(map(str, text.encode()))}>>"


class Admin:
    """Acts on the vhost of `url`. It keeps no connection, so any thread may use it at any time.

    Listings are lists of dicts, and take milliseconds.
    """

    def __init__(self, broker, url):
        self.broker = broker
        self.url = url
        self.vhost = unquote(urlsplit(url).path[1:])
        self._vhost = _binary(self.vhost)
        self._users = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for user in self._users if self.broker.running else []:
            self.broker.eval(
                f'rabbit_auth_backend_internal:delete_user({_binary(user)}, <<"test">>), ok'
            )

    @contextmanager
    def channel(self):
        """Give a bare pika channel, on a connection that lasts for the block."""
        parameters = pika.URLParameters(self.url)
        parameters.heartbeat = 0
        parameters.blocked_connection_timeout = 30
        parameters.client_properties = {"connection_name": "admin"}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            connection = pika.BlockingConnection(parameters)
        try:
            yield connection.channel()
        finally:
            with suppress(pika.exceptions.AMQPError):
                connection.close()

    def declare_queue(self, queue, *, durable=True, **options):
        with self.channel() as channel:
            return channel.queue_declare(queue, durable=durable, **options).method.queue

    def declare_exchange(self, exchange, type="direct", **options):
        with self.channel() as channel:
            channel.exchange_declare(exchange, type, **options)

    def bind(self, queue, exchange, key):
        with self.channel() as channel:
            channel.queue_bind(queue, exchange, key)

    def delete_queue(self, queue):
        """Delete a queue, even one that is exclusive to another connection."""
        self.broker.eval(
            f"{{ok, Q}} = rabbit_amqqueue:lookup({{resource, {self._vhost}, queue, "
            f'{_binary(queue)}}}), {{ok, _}} = rabbit_amqqueue:delete(Q, false, false, <<"test">>),'
            "ok"
        )

    def delete_exchange(self, exchange):
        """With Khepri, clients are paused meanwhile: see "Faults of RabbitMQ" in brokers.rst."""
        if self.broker.eval("(catch rabbit_khepri:is_enabled()) == true"):
            self.broker.eval(_DELETE_EXCHANGE % (self._vhost, _binary(exchange)))
        else:
            with self.channel() as channel:
                channel.exchange_delete(exchange)

    def publish(self, exchange, key, body, **properties):
        """Publish, and wait for the confirm. A body that is not text or bytes goes as JSON."""
        if not isinstance(body, str | bytes):
            body = json.dumps(body)
            properties.setdefault("content_type", "application/json")
        with self.channel() as channel:
            channel.confirm_delivery()
            channel.basic_publish(exchange, key, body, pika.BasicProperties(**properties))

    def get(self, queue):
        """Take the next `Message` off a queue, or return None."""
        with self.channel() as channel:
            message = Message(*channel.basic_get(queue, auto_ack=True))
        return message if message.method else None

    def depth(self, queue):
        """Count the messages that wait for a consumer."""
        with self.channel() as channel:
            return channel.queue_declare(queue, passive=True).method.message_count

    def queues(self):
        """List the queues.

        A quorum queue's counts lag by seconds, and are 0 but on its leader's node: use `depth`.
        """
        return self._list(
            f"rabbit_amqqueue:info_all({self._vhost}, [name, type, durable, auto_delete, exclusive,"
            "arguments, messages, messages_ready, messages_unacknowledged, consumers])"
        )

    def exchanges(self):
        """List the exchanges, but for the built-in ones."""
        items = "name, type, durable, auto_delete, arguments"
        rows = self._list(f"rabbit_exchange:info_all({self._vhost}, [{items}])")
        return [row for row in rows if row["name"] and not row["name"].startswith("amq.")]

    def bindings(self):
        """List the bindings, but for those of the default exchange."""
        rows = self._list(
            f"rabbit_binding:info_all({self._vhost}, [source_name, destination_name, routing_key])"
        )
        return [row for row in rows if row["source_name"]]

    def consumers(self):
        return self._list(f"rabbit_amqqueue:consumers_all({self._vhost})")

    def connections(self):
        """List the connections. One that `channel` has just closed is not among them."""
        rows = self._list_processes(
            "rabbit_networking:connections()",
            "rabbit_networking:connection_info",
            "name, user, state, channels, timeout, ssl, client_properties",
        )
        return [row for row in rows if row["client_properties"].get("connection_name") != "admin"]

    def channels(self):
        rows = self._list_processes(
            "rabbit_channel:list()",
            "rabbit_channel:info",
            "name, connection, confirm, consumer_count, prefetch_count, messages_unacknowledged",
        )
        connections = {row["pid"] for row in self.connections()}
        return [row for row in rows if row["connection"] in connections]

    def close_connections(self):
        """Have the broker close every connection to the vhost, with 320 CONNECTION_FORCED."""
        for row in self.connections():
            self.broker.eval(
                f'catch rabbit_networking:close_connection(list_to_pid("{row["pid"]}"), "test"), ok'
            )

    def add_user(self, password="secret", **permissions):
        """Add a user with a new name and these `set_permissions`, and return a URL for it."""
        user = f"user-{secrets.token_hex(4)}"
        self.broker.eval(
            "ok = rabbit_auth_backend_internal:add_user("
            f'{_binary(user)}, {_binary(password)}, <<"test">>)'
        )
        self._users.append(user)
        self.set_permissions(user, **permissions)
        return self.url.replace("guest:guest", f"{user}:{quote(password, safe='')}")

    def set_permissions(self, user, *, configure=".*", write=".*", read=".*"):
        patterns = ", ".join(map(_binary, [configure, write, read]))
        self.broker.eval(
            "ok = rabbit_auth_backend_internal:set_permissions("
            f'{_binary(user)}, {self._vhost}, {patterns}, <<"test">>)'
        )

    def set_topic_permissions(self, url, exchange, *, write):
        """Let the user of this URL publish to a topic exchange only with these keys."""
        texts = ", ".join(map(_binary, [urlsplit(url).username, self.vhost, exchange, write, ".*"]))
        self.broker.eval(
            f'ok = rabbit_auth_backend_internal:set_topic_permissions({texts}, <<"test">>)'
        )

    def set_policy(self, pattern, definition):
        self.broker.eval(
            f'ok = rabbit_policy:parse_set({self._vhost}, <<"test">>, {_binary(pattern)},'
            f'{_binary(json.dumps(definition))}, <<"0">>, <<"all">>, <<"test">>)'
        )

    def limit_channels(self, url, most):
        """Limit the user of this URL."""
        self.broker.eval(
            f"ok = rabbit_auth_backend_internal:set_user_limits({_binary(urlsplit(url).username)},"
            f'#{{<<"max-channels">> => {most}}}, <<"test">>)'
        )

    def limit_vhost(self, **limits):
        """Set the most `queues` or `connections` that the vhost may have."""
        pairs = ", ".join(f'{{<<"max-{kind}">>, {most}}}' for kind, most in limits.items())
        self.broker.eval(
            f'ok = rabbit_runtime_parameters:set_any({self._vhost}, <<"vhost-limits">>,'
            f'<<"limits">>, [{pairs}], none)'
        )

    def _list_processes(self, pids, info, items):
        # One that ends while it is being asked is left out.
        return self._list(
            f"[Info || Pid <- {pids}, Info <- [catch {info}(Pid, [pid, vhost, {items}])],"
            f"is_list(Info), lists:member({{vhost, {self._vhost}}}, Info)]"
        )

    def _list(self, rows):
        found = self.broker.eval(
            f"{_PLAIN}, [maps:from_list([{{K, Plain(V)}} || {{K, V}} <- Row]) || Row <- {rows}]"
        )
        for row in found:
            if "arguments" in row:
                row["arguments"] = row["arguments"] or {}
        return found
