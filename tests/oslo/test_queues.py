"""Queues that exist already, the queue manager, fanout streams, and lost bindings."""

from pathlib import Path

import oslo_messaging
import pytest

from pyamqprpc._amqp.channel import Channel
from tests.fleet.peers import ALL_QUORUM, DEFAULT, rabbit
from tests.kit import wait_until

from .kit import DRIVER, STOCK, queues

LIMITS = "rabbit_quorum_delivery_limit=9&rabbit_quorum_max_memory_bytes=1000000"
DURABLE = "amqp_durable_queues=true"
STREAM = f"{ALL_QUORUM}&rabbit_stream_fanout=true&rabbit_qos_prefetch_count=2"
AT_LEAST_ONCE = oslo_messaging.TransportOptions(at_least_once=True)

# A service with one server and one client. Each start is a new process group, as under systemd.
SERVICE = """
    import sys, time
    import oslo_messaging
    from tests.oslo.kit import Compute, new_conf

    transport = oslo_messaging.get_rpc_transport(new_conf(), sys.argv[1])
    target = oslo_messaging.Target("nova", "compute", server="host")
    oslo_messaging.get_rpc_server(transport, target, [Compute()]).start()
    print("answer:", oslo_messaging.get_rpc_client(transport, target).call({}, "who"))
    time.sleep(60)
"""


@pytest.fixture(autouse=True)
def _quick(timings):
    timings.max_reconnect_backoff = 0.1


def lasting_queues(admin):
    """All that a later declare must agree with, for each queue that outlives its connection."""
    return {
        row["name"]: (row["type"], row["durable"], row["auto_delete"], row["arguments"])
        for row in admin.queues()
        if not row["exclusive"]
    }


def unbind(admin, exchange, queue, key):
    with admin.channel() as channel:
        channel.queue_unbind(queue, exchange, key)


def stop(endpoint):
    endpoint.server.stop()
    endpoint.server.wait()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (DEFAULT, ALL_QUORUM),
        (DURABLE, ALL_QUORUM),
        (ALL_QUORUM, DEFAULT),
        (ALL_QUORUM, f"{ALL_QUORUM}&{LIMITS}"),
        (STREAM, f"{STREAM}&rabbit_transient_queues_ttl=77"),
    ],
)
def test_a_server_refuses_queues_that_were_made_with_other_options(
    cloud, before, after, refuses_transient_queues
):
    if refuses_transient_queues and before == DEFAULT:
        pytest.skip("this broker has no transient queues")
    stop(cloud.serve(options=before))
    named = f"inequivalent arg .* for queue '{cloud.topic}.*delete the queue"
    with pytest.raises(oslo_messaging.MessageDeliveryFailure, match=named):
        cloud.serve(options=after)
    cloud.serve(options=before)
    assert cloud.client(options=before).call({}, "who") == "host"


def test_managed_queues_that_were_made_with_other_options_are_refused(cloud, manager, admin):
    admin.declare_queue(f"{cloud.topic}_fanout_{manager.name(1)}")
    admin.declare_queue(f"reply_{manager.name(2)}")
    with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="_fanout_.*delete the queue"):
        cloud.serve(options=ALL_QUORUM, more=manager.options)
    cloud.serve(options=ALL_QUORUM)
    with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="reply_.*delete the queue"):
        cloud.client(options=ALL_QUORUM, more=manager.options).call({}, "who")


def test_quorum_queues_are_not_bound_to_a_transient_exchange(cloud, admin):
    admin.declare_exchange("nova", "topic", durable=False)
    with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="durable exchange.*'nova'"):
        cloud.serve(options=ALL_QUORUM)
    admin.delete_exchange("nova")
    cloud.serve(options=ALL_QUORUM)
    assert cloud.client(options=ALL_QUORUM).call({}, "who") == "host"


def test_durable_queues_fall_back_on_a_transient_exchange_with_a_warning_and_are_found_again(
    cloud, admin, caplog, refuses_transient_queues
):
    admin.declare_exchange("nova", "topic", durable=False)
    stop(cloud.serve(options=DURABLE))
    _, is_durable, _, _ = lasting_queues(admin)[cloud.topic]
    assert is_durable == refuses_transient_queues
    assert is_durable != ("will not survive a restart" in caplog.text)
    cloud.serve(options=DURABLE)
    assert cloud.client(options=DURABLE).call({}, "who") == "host"


@pytest.mark.parametrize("options", [DEFAULT, f"{ALL_QUORUM}&{LIMITS}", STREAM])
def test_with_the_queue_manager_both_drivers_declare_the_same_queues(
    cloud, manager, admin, options, refuses_transient_queues
):
    if refuses_transient_queues and options == DEFAULT:
        pytest.skip("the stock driver needs transient queues with these options")
    declared = []
    # The stock driver comes second, since it fails on a queue that has other flags than its own.
    for scheme in (DRIVER, STOCK):
        manager.restart()
        endpoint = cloud.serve(scheme, options=options, more=manager.options)
        client = cloud.client(scheme, options=options, more=manager.options)
        assert client.call({}, "who") == "host"
        if scheme == DRIVER:
            stop(endpoint)
            client.transport.cleanup()
        declared.append(lasting_queues(admin))
    assert declared[0] == declared[1]
    if options == STREAM:
        private = {f"{cloud.topic}_fanout", f"reply_{manager.name(1)}"}
    else:
        private = {f"{cloud.topic}_fanout_{manager.name(1)}", f"reply_{manager.name(2)}"}
    assert set(declared[0]) == {cloud.topic, f"{cloud.topic}.host", *private}


def test_with_kollas_options_a_killed_service_comes_back_to_the_same_queues(
    cloud, manager, admin, spawn
):
    declared = []
    for _ in range(2):
        service = spawn(SERVICE, cloud.url(options=STREAM, more=manager.options))
        assert service.expect("answer:") == "answer: host"
        service.kill()
        service.wait()
        wait_until(
            lambda: not admin.consumers() and queues(admin).keys() == lasting_queues(admin).keys()
        )
        declared.append(set(queues(admin)))
    names = {"compute", "compute.host", "compute_fanout", f"reply_{manager.name(1)}"}
    assert declared == [names, names]


def test_a_managed_fanout_queue_keeps_the_casts_of_a_restart(cloud, manager):
    endpoint = cloud.serve(more=manager.options)
    stop(endpoint)
    cloud.client().prepare(fanout=True).cast({}, "note", value="meanwhile")
    manager.restart()
    endpoint.server.start()
    wait_until(lambda: endpoint.notes == ["meanwhile"])


def test_deleted_managed_queues_come_back_under_their_names(cloud, manager, admin):
    endpoint = cloud.serve(more=manager.options)
    client = cloud.client(more=manager.options)
    client.call({}, "who")
    names = set(lasting_queues(admin))
    for name in names - {cloud.topic, f"{cloud.topic}.host"}:
        admin.delete_queue(name)
    wait_until(lambda: set(lasting_queues(admin)) == names)
    assert client.call({}, "who") == "host"
    client.prepare(fanout=True).cast({}, "note", value=1)
    wait_until(lambda: endpoint.notes == [1])


def test_calls_that_start_together_take_one_name_for_their_reply_queue(
    cloud, manager, admin, background
):
    cloud.serve()
    client = cloud.client(more=manager.options)
    answers = [background(client.call, {}, "who") for _ in range(8)]
    assert [answer.result(30) for answer in answers] == ["host"] * 8
    assert [name for name in queues(admin) if "reply" in name] == [f"reply_{manager.name(1)}"]


def test_a_managed_name_that_is_too_long_is_refused_with_its_cause(cloud, manager):
    cloud.topic = "t" * 210
    options = manager.options.replace("processname=nova", f"processname={'p' * 40}")
    try:
        with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="processname"):
            cloud.serve(more=options)
    finally:
        Path(f"/dev/shm/{manager.hostname}_{'p' * 40}_qmanager").unlink()


def test_servers_of_both_drivers_read_one_stream(cloud, admin):
    stream = f"{cloud.topic}_fanout"
    ours = cloud.serve(DRIVER, DRIVER, options=STREAM)
    # The stock driver begins to read some time after its start, and then from the last cast. That
    # cast must be there already, since RabbitMQ can skip one that is written at the same moment.
    cloud.client(options=STREAM).prepare(fanout=True).cast({}, "note", value="first")
    wait_until(lambda: ours.notes)
    stock = cloud.serve(STOCK, STOCK, options=STREAM)
    wait_until(lambda: stock.notes)
    for scheme in (DRIVER, STOCK):
        client = cloud.client(scheme, options=STREAM).prepare(fanout=True)
        for number in range(10):
            client.cast({}, "note", value=f"{scheme} {number}")
    wait_until(lambda: all(len(each.notes) == 21 for each in (ours, stock)))
    assert sorted(ours.notes) == sorted(stock.notes)
    assert [name for name in queues(admin) if "fanout" in name] == [stream]


@pytest.mark.parametrize("before", [0, 1])
def test_a_stream_is_read_on_after_an_outage_and_after_its_deletion(
    cloud, amqp_link, admin, before
):
    def cast_up_to(count):
        for number in range(len(sent), count):
            client.cast({}, "note", value=number)
            sent.append(number)

    endpoint = cloud.serve(url=amqp_link.url, options=STREAM, pool=1)
    client = cloud.client(options=STREAM).prepare(fanout=True)
    sent = []
    cast_up_to(before)
    wait_until(lambda: endpoint.notes == sent)
    with amqp_link.outage():
        cast_up_to(6)
    wait_until(lambda: endpoint.notes == sent)

    admin.delete_queue(f"{cloud.topic}_fanout")
    wait_until(lambda: f"{cloud.topic}_fanout" in queues(admin))
    cast_up_to(9)
    wait_until(lambda: endpoint.notes == sent)


def test_a_new_stream_gets_no_cast_before_its_server_reads_it(cloud, admin, monkeypatch):
    """RabbitMQ can skip a first message that is written while it starts the consumer."""
    stream = f"{cloud.topic}_fanout"
    bindings_at_consume = []
    consume = Channel.consume

    def note_bindings_and_consume(channel, queue, *args, **kwargs):
        if queue == stream:
            bindings = [(row["source_name"], row["routing_key"]) for row in admin.bindings()]
            bindings_at_consume.append(bindings.count((stream, cloud.topic)))
        return consume(channel, queue, *args, **kwargs)

    monkeypatch.setattr(Channel, "consume", note_bindings_and_consume)
    cloud.serve(options=STREAM)
    assert bindings_at_consume == [0]


@pytest.mark.parametrize("kind", ["random", "managed", "stream"])
def test_whatever_finds_a_binding_lost_has_it_mended_and_arrives(cloud, admin, manager, kind):
    def lose_bindings():
        for row in admin.bindings():
            if row["source_name"] == "nova" or row["routing_key"] == cloud.topic:
                unbind(admin, row["source_name"], row["destination_name"], row["routing_key"])

    options = STREAM if kind == "stream" else ALL_QUORUM
    more = manager.options if kind == "managed" else ""
    endpoint = cloud.serve(options=options, more=more)
    client = cloud.client(options=options)
    wait_until(lambda: [row["source_name"] for row in admin.bindings()].count("amq.direct") == 2)
    for target in ({}, {"server": "host"}, {"transport_options": AT_LEAST_ONCE}):
        lose_bindings()
        assert client.prepare(**target).call({}, "who") == "host"
    for number, target in enumerate([{}, {"server": "host"}, {"fanout": True}]):
        lose_bindings()
        client.prepare(**target).cast({}, "note", value=number)
    wait_until(lambda: sorted(endpoint.notes) == [0, 1, 2])


def test_a_client_of_our_own_api_has_a_lost_binding_mended_too(
    cloud, admin, amqp_connect, amqp_url, usual
):
    cloud.serve()
    wait_until(lambda: "amq.direct" in [row["source_name"] for row in admin.bindings()])
    unbind(admin, "nova", cloud.topic, cloud.topic)
    bus = amqp_connect(rabbit(amqp_url, usual), exchange="nova")
    assert bus.client(cloud.topic).call("who") == "host"


@pytest.mark.parametrize("options", [ALL_QUORUM, STREAM])
def test_a_server_binds_again_now_and_then_for_stock_callers(cloud, admin, timings, options):
    def bound():
        return {(row["source_name"], row["destination_name"]) for row in admin.bindings()}

    timings.rebind_every = 0.3
    cloud.serve(options=options)
    wanted = {pair for pair in bound() if pair[0] != "amq.direct"}
    for exchange, queue in wanted:
        key = queue if exchange == "nova" else cloud.topic
        if queue in queues(admin):
            unbind(admin, exchange, queue, key)
    wait_until(lambda: bound() >= wanted)
    assert cloud.client(STOCK, options=options).call({}, "who") == "host"


def test_a_user_without_the_right_to_notices_can_still_serve_call_and_cast(cloud, admin):
    all_but_notices = r"^(?!amq\.direct)"
    url = admin.add_user(read=all_but_notices, write=all_but_notices)
    client = cloud.client(url=url)
    cloud.serve(url=url)
    assert client.prepare(server="nobody").cast({}, "who") is None
    with pytest.raises(oslo_messaging.MessagingTimeout):
        client.prepare(server="nobody", timeout=0.3).call({}, "who")
    assert client.call({}, "who") == "host"


@pytest.mark.parametrize("fanout", [False, True])
def test_a_cast_that_a_quorum_queue_nacks_is_an_error_or_arrives(
    cloud, manager, admin, timings, fanout
):
    """A full queue stands in for one that is electing a leader."""
    timings.resend_after = 0.01
    admin.set_policy(cloud.topic, {"max-length": 1, "overflow": "reject-publish"})
    endpoint = cloud.serve(options=ALL_QUORUM, more=manager.options)
    stop(endpoint)
    client = cloud.client(options=ALL_QUORUM).prepare(fanout=fanout)
    taken = []
    with pytest.raises(oslo_messaging.MessageDeliveryFailure, match="did not accept"):
        for number in range(50):
            client.cast({}, "note", value=number)
            taken.append(number)

    manager.restart()
    endpoint.server.start()
    client.cast({}, "note", value=99)
    wait_until(lambda: set(endpoint.notes) >= {*taken, 99})
