"""What we rely on in pika, private parts above all. A new release that fails here needs work."""

import socket

import pika
import pytest
from pika import frame, spec
from pika.adapters.select_connection import IOLoop, PollEvents

from pyamqprpc._amqp import frames
from pyamqprpc._amqp.pika_adapter import LoopTimers
from pyamqprpc._amqp.tasks import Timer
from tests.kit import wait_until

from .kit import descriptors

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")

OPEN = frames.method(1, spec.Channel.Open())


@pytest.fixture
def blocking(amqp_link):
    connection = pika.BlockingConnection(pika.URLParameters(amqp_link.url + "?heartbeat=1"))
    yield connection
    if connection._impl.is_open:
        connection._impl._terminate_stream(pika.exceptions.StreamLostError("the end"))
        spin(connection._impl, lambda: connection._impl.is_closed)
        connection._cleanup()


def spin(impl, condition):
    def turn():
        impl.ioloop.call_later(0, lambda: None)
        impl.ioloop.poll()
        impl.ioloop.process_timeouts()
        return condition()

    wait_until(turn, 10)


def test_no_warning_reaches_a_user(spawn, amqp_url):
    code = """
        import contextlib, sys, warnings, pyamqprpc
        from tests.bus.kit import Service

        for url in sys.argv[1:]:
            warnings.simplefilter("error")  # as a test runner does, after the import
            with pyamqprpc.connect(url) as bus, contextlib.suppress(pyamqprpc.ConfigError):
                bus.serve(url[:4], Service())
                bus.client(url[:4]).call("echo")
    """
    urls = [amqp_url, amqp_url.replace("amqp", "rabbit", 1)]
    child = spawn(code, *urls, env={"PYTHONWARNINGS": "error", "PYTHONDEVMODE": "1"})
    assert (child.wait(), child.stderr) == (0, "")


def test_other_users_of_pika_keep_their_logs(amqp_bus, admin, caplog):
    caplog.set_level("INFO", "pika")
    admin.declare_queue("q")
    assert any(record.name.startswith("pika.") for record in caplog.records)


def test_impl_class_is_asked_for_the_connection(amqp_url):
    class Maker:
        def create_connection(self, configs, on_done, custom_ioloop):
            self.made = pika.SelectConnection(configs[0], on_done, custom_ioloop=custom_ioloop)

    maker = Maker()
    with pika.BlockingConnection([pika.URLParameters(amqp_url)], _impl_class=maker) as connection:
        assert connection._impl is maker.made


def test_the_negotiated_limits_are_there(blocking):
    impl = blocking._impl
    assert (impl.params.frame_max, impl.params.channel_max) == (131072, 2047)


@pytest.mark.parametrize("way", ["_adapter_emit_data", "_sock"])
def test_we_can_write_frames_and_take_over_the_input(blocking, way):
    impl = blocking._impl
    read = []
    impl._on_data_available = read.append
    if way == "_adapter_emit_data":
        impl._adapter_emit_data(OPEN)
    else:
        impl._transport._sock.send(OPEN)
    spin(impl, lambda: spec.Channel.OpenOk.INDEX.to_bytes(4, "big") in b"".join(read))


def test_input_handed_back_is_understood(blocking):
    impl = blocking._impl
    heard = []
    impl.add_on_connection_blocked_callback(lambda _, got: heard.append(got.method.reason))
    impl.add_on_connection_unblocked_callback(lambda *_: heard.append("free"))
    for method in (spec.Connection.Blocked("full"), spec.Connection.Unblocked()):
        impl._on_data_available(frames.method(0, method))
    assert heard == ["full", "free"]


def test_tx_buffers_holds_what_is_unwritten_and_the_socket_never_blocks(blocking):
    transport = blocking._impl._transport
    assert transport._sock.gettimeout() == 0
    blocking._impl._adapter_emit_data(frame.Heartbeat().marshal())
    assert transport._tx_buffers
    spin(blocking._impl, lambda: not transport._tx_buffers)


def test_max_recv_bytes_sets_the_size_of_a_read(blocking):
    impl = blocking._impl
    read = []
    impl._on_data_available = read.append
    impl._transport._MAX_RECV_BYTES = 3
    impl._adapter_emit_data(OPEN)
    spin(impl, lambda: read)
    assert len(read[0]) == 3


def test_a_readable_socket_is_left_to_consume_which_stops_at_max_consume_bytes(blocking):
    impl = blocking._impl
    read = []
    turns = []
    transport = impl._transport
    consume = transport._consume
    impl._on_data_available = read.append
    transport._MAX_RECV_BYTES = transport._MAX_CONSUME_BYTES = 3
    transport._consume = lambda: turns.append(consume())
    impl._adapter_emit_data(OPEN)
    spin(impl, lambda: len(read) > 1)
    assert len(turns) == len(read)


def test_bytes_received_is_what_the_heartbeat_check_looks_at(blocking):
    impl = blocking._impl
    for _ in range(3):
        impl.bytes_received += 1
        impl._heartbeat_checker._check_heartbeat()
    assert impl.is_open and not impl._heartbeat_checker.connection_is_idle
    impl._heartbeat_checker._check_heartbeat()
    spin(impl, lambda: impl.is_closed)
    blocking._cleanup()


def test_terminate_stream_needs_no_answer_and_cleanup_frees_the_rest(amqp_link):
    connection = pika.BlockingConnection(pika.URLParameters(amqp_link.url))
    impl = connection._impl
    reasons = []
    impl.add_on_close_callback(lambda _, error: reasons.append(str(error)))
    sock = impl._transport._sock
    amqp_link.silence()
    impl._terminate_stream(pika.exceptions.StreamLostError("aborted"))
    spin(impl, lambda: impl.is_closed)
    before = descriptors()
    connection._cleanup()
    assert (reasons, sock.fileno()) == (["aborted"], -1)
    assert descriptors() < before


def test_the_loop_can_be_turned_by_hand_and_woken(blocking):
    loop = blocking._impl.ioloop
    heard = []
    bell, push = socket.socketpair()
    with bell, push:
        loop.add_handler(bell.fileno(), lambda *_: heard.append(bell.recv(9)), PollEvents.READ)
        loop.remove_timeout(loop.call_later(0, lambda: heard.append("removed")))
        loop.call_later(0, lambda: heard.append("timer"))
        push.send(b"!")
        loop.poll()
        loop.process_timeouts()
        loop.remove_handler(bell.fileno())
    assert heard == [b"!", "timer"]


@pytest.mark.parametrize("size", [0, 1, 10, 11, 25])
def test_our_frames_are_pikas(size):
    body = b"x" * size
    key = "ké"
    properties = frames.properties(True, 1500, (("tries", 3),))
    theirs = spec.BasicProperties(
        "application/json", "utf-8", {"tries": 3}, delivery_mode=2, expiration="1500"
    )
    expected = [
        frame.Method(7, spec.Basic.Publish(0, "ex", key, True)),
        frame.Header(7, size, theirs),
    ]
    expected += [frame.Body(7, body[at : at + 10]) for at in range(0, size, 10)]
    ours = frames.publish(7, b"ex", key.encode(), True, properties, body, 10)
    assert b"".join(ours) == b"".join(each.marshal() for each in expected)
    assert frames.read_properties(properties) == (1.5, {"tries": 3})
    assert frames.ack(7, 2**40, True) == frame.Method(7, spec.Basic.Ack(2**40, True)).marshal()
    returned = frame.Method(7, spec.Basic.Return(312, "NO_ROUTE", "ex", key)).marshal()[7:-1]
    assert frames.read_returned_key(returned) == key.encode()


@pytest.mark.parametrize("keys", [[""], ["ké", "", "x" * 255]])
def test_our_further_routing_keys_are_pikas(keys):
    theirs = spec.BasicProperties("application/json", "utf-8", {"BCC": keys})
    assert frames.properties_with_keys(key.encode() for key in keys) == b"".join(theirs.encode())


@pytest.mark.parametrize("size", [0, 10, 25])
def test_a_copy_equals_a_publish_to_its_key(size):
    def publish(key):
        return frames.publish(7, b"ex", key, False, frames.PLAIN_PROPERTIES, b"x" * size, 10)

    copies = frames.copies(7, b"ex", [b"", b"longer"], publish(b"key"))
    assert b"".join(copies) == b"".join(publish(b"") + publish(b"longer"))


def test_the_loop_takes_its_timers_from_the_object_that_we_put_in():
    loop = IOLoop()
    heard = []
    timers = LoopTimers(loop)
    loop.activate_poller()
    loop.remove_timeout(loop.call_later(0, lambda: heard.append("removed")))
    assert isinstance(loop.call_later(0, lambda: heard.append("timer")), Timer)
    timers.get_remaining_interval = lambda: heard.append("asked") or 0
    loop.poll()
    loop.process_timeouts()
    loop.close()
    assert heard == ["asked", "timer"]
