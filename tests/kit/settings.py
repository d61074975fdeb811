"""Changing the settings of a running broker for a while."""

from contextlib import ExitStack, contextmanager

from pyamqprpc.testing._ports import LOOPBACK, reserve_port

# RabbitMQ 4 copies this one setting when it boots.
_RECACHE = "persistent_term:put(max_message_size, application:get_env(rabbit, max_message_size, 0))"


@contextmanager
def broker_setting(broker, name, value):
    """Give a setting an Erlang `value`, for the connections and channels opened in the block."""
    broker.eval(
        f"persistent_term:put({{before, {name}}}, application:get_env(rabbit, {name})),"
        f"application:set_env(rabbit, {name}, {value}), {_RECACHE}"
    )
    try:
        yield
    finally:
        broker.eval(
            f"application:unset_env(rabbit, {name}), [application:set_env(rabbit, {name}, Value)"
            f" || {{ok, Value}} <- [persistent_term:get({{before, {name}}})]], {_RECACHE}"
        )


@contextmanager
def impatient_listener(broker, send_timeout):
    """Give a further port of the broker, on which a write may block for `send_timeout` seconds."""
    # With a small buffer, writes block as early as they would on a real network.
    options = (
        f"[{{send_timeout, {round(send_timeout * 1000)}}}, {{sndbuf, 65536}}, {{nodelay, true}}]"
    )
    with ExitStack() as cleanup:
        port = reserve_port(cleanup)
        address = f'{{"{LOOPBACK}", {port}}}'
        with broker_setting(broker, "tcp_listen_options", options):
            broker.eval(f"ok = rabbit_networking:start_tcp_listener({address}, 1)")
        try:
            yield port
        finally:
            if broker.running:
                broker.eval(f"catch rabbit_networking:stop_tcp_listener({address}), ok")
