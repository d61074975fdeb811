"""The test tools do what the rest of the suite takes for granted."""

import itertools
import multiprocessing
import os
import select
import signal
import socket
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pika
import pytest
from prometheus_client import CollectorRegistry, Counter

import pyamqprpc
from pyamqprpc.testing import Broker, BrokerError, FakeSource, Proxy, wait_for_rest
from tests.bus.kit import Service
from tests.kit import Admin, Echo, TlsBroker, metric, wait_until


def processes_in(folder):
    """Return the pids of the processes whose working directory is, or was, under `folder`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(process / "cwd").startswith(f"{folder}/"):
                found.append(int(process.name))
        except OSError:
            pass
    return found


def listening_addresses(pids):
    sockets = {os.path.realpath(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    inodes = {name.partition("socket:")[2].strip("[]") for name in sockets}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes}


class TestBroker:
    @pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    @pytest.mark.usefixtures("needs_local_broker")
    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
    @pytest.mark.slow
    def test_a_broker_keeps_to_loopback_and_ends_with_its_parent(self, spawn, tmp_path, number):
        child = spawn(
            """
            import signal
            from pyamqprpc.testing import Broker
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with Broker():
                print("up")
                input()
            """,
            env={"TMPDIR": str(tmp_path)},
        )
        child.expect("up", timeout=120)
        addresses = listening_addresses(processes_in(tmp_path))
        assert addresses - {"00000000000000000000000001000000"} == {"0100007F"}  # ::1, 127.0.0.1
        child.signal(number)
        wait_until(lambda: not processes_in(tmp_path) and not list(tmp_path.iterdir()))

    @pytest.mark.parametrize("end", [Broker.stop, Broker.kill])
    @pytest.mark.slow
    def test_a_restarted_broker_keeps_its_port_and_data(self, own_broker, admin, end):
        admin.declare_queue("kept")
        admin.publish("", "kept", "hello", delivery_mode=2)
        # Mnesia may still be buffering the record that commits its last change.
        own_broker.eval("catch mnesia_recover:sync(), catch mnesia:sync_log(), ok")
        end(own_broker)
        with pytest.raises(pika.exceptions.AMQPConnectionError):
            admin.depth("kept")
        own_broker.start()
        assert admin.get("kept").body == b"hello"

    def test_memory_alarm_blocks_a_publisher_until_it_ends(self, own_broker, admin):
        admin.declare_queue("q")
        with admin.channel() as channel:
            heard = []
            channel.connection.add_on_connection_blocked_callback(lambda *_: heard.append("block"))
            channel.connection.add_on_connection_unblocked_callback(lambda *_: heard.append("free"))

            def has_heard(what):
                channel.connection.process_data_events()
                return what in heard

            with own_broker.memory_alarm():
                channel.basic_publish("", "q", b"held")
                wait_until(lambda: has_heard("block"))
            wait_until(lambda: has_heard("free"))
        assert wait_until(lambda: admin.get("q")).body == b"held"

    def test_vhosts_share_nothing_and_are_deleted(self, amqp_broker, admin):
        with amqp_broker.vhost() as url:
            other = Admin(amqp_broker, url)
            other.declare_queue("q")
            assert admin.queues() == []
        listed = amqp_broker.ctl("list_vhosts")
        assert admin.vhost in listed
        assert other.vhost not in listed

    def test_a_container_is_published_on_loopback_alone_and_removed_at_the_close(self, monkeypatch):
        """The real testcontainers runs, with a stand-in for its Docker client."""
        from docker.utils import convert_port_bindings
        from testcontainers.core import container

        client = mock.create_autospec(container.DockerClient)
        client.return_value.client = mock.Mock()
        monkeypatch.setattr(container, "DockerClient", client)
        monkeypatch.setattr(container.c, "ryuk_disabled", True)
        monkeypatch.setenv("PYAMQPRPC_TEST_BROKER", "docker")
        made = client.return_value.create.return_value
        made.status = "running"
        made.exec_run.return_value = (0, b"json:NDI=\n")

        broker = Broker("heartbeat = 5")
        asked = client.return_value.create.call_args.kwargs
        assert convert_port_bindings(asked["ports"]) == {
            "5672/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(broker.port)}]
        }
        assert [Path(path).read_text() for path in asked["volumes"]] == ["heartbeat = 5\n"]
        assert broker.running and broker.eval("6 * 7") == 42
        broker.close()
        made.remove.assert_called_once()

    def test_bad_config_is_reported(self):
        with pytest.raises(BrokerError, match="no_such_setting"), Broker("no_such_setting = 1"):
            pass

    def test_bad_commands_are_reported(self, amqp_broker):
        with pytest.raises(BrokerError, match="badmatch"):
            amqp_broker.eval("1 = 2")
        with pytest.raises(BrokerError, match="no_such_command"):
            amqp_broker.ctl("no_such_command")

    @pytest.mark.parametrize("variable", ["PYAMQPRPC_TEST_BROKER", "PYAMQPRPC_RABBITMQ_BIN"])
    def test_bad_environment_is_reported(self, monkeypatch, variable):
        monkeypatch.delenv("PYAMQPRPC_TEST_BROKER", raising=False)
        monkeypatch.setenv(variable, "nonsense")
        with pytest.raises(BrokerError, match=variable):
            Broker()

    def test_suite_knows_whether_transient_queues_are_refused(
        self, admin, refuses_transient_queues
    ):
        if refuses_transient_queues:
            with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="541"):
                admin.declare_queue("q", durable=False)
        else:
            assert admin.declare_queue("q", durable=False) == "q"

    def test_the_unpacked_rabbitmq_4_3_uses_khepri_and_refuses_transient_queues(
        self, amqp_broker, refuses_transient_queues
    ):
        if "pyamqprpc/rabbitmq-4.3" not in os.environ.get("PYAMQPRPC_RABBITMQ_BIN", ""):
            pytest.skip("only for BROKER=rabbitmq-4.3")
        assert amqp_broker.version >= (4, 3) and refuses_transient_queues
        assert amqp_broker.eval("rabbit_feature_flags:is_enabled(khepri_db)")

    @pytest.mark.slow
    def test_the_testing_module_runs_a_command_with_a_broker_and_passes_its_status_on(self, spawn):
        code = """
import os, pika, sys
pika.BlockingConnection(pika.URLParameters(os.environ["PYAMQPRPC_URL"])).close()
sys.exit(7)
"""
        command = spawn(
            ["-m", "pyamqprpc.testing", sys.executable, "-c", code], env={"PYAMQPRPC_URL": ""}
        )
        assert command.wait(timeout=120) == 7


class TestFixtures:
    def test_amqp_bus_reaches_the_tests_vhost_through_amqp_link(
        self, amqp_bus, amqp_connect, amqp_link
    ):
        amqp_connect().serve("echo", Echo())
        assert amqp_link.accepted == 1
        with amqp_link.outage():
            wait_until(lambda: not amqp_bus.connected)
        assert amqp_bus.client("echo").call("echo", value=1) == 1

    def test_the_memory_fixtures_share_a_url(self, memory_bus, memory_connect, memory_url):
        memory_connect().serve("svc", Service())
        assert memory_bus.client("svc").call("echo", value=1) == 1
        assert memory_url in repr(memory_bus)

    def test_current_request_works_in_a_request_block_and_not_after_it(self):
        with pyamqprpc.testing.request(context={"user": "ann"}):
            assert pyamqprpc.current_request().context == {"user": "ann"}
        with pytest.raises(pyamqprpc.Error):
            pyamqprpc.current_request()

    def test_a_run_that_does_not_ask_for_the_fixtures_does_not_import_them(self, spawn, tmp_path):
        (tmp_path / "test_plain.py").write_text(
            "import sys\ndef test(): assert not {'pyamqprpc', 'pika'} & set(sys.modules)"
        )
        assert spawn(["-m", "pytest"], cwd=tmp_path).wait(timeout=120) == 0


class TestProxy:
    @pytest.fixture
    def link(self):
        """A proxy before a plain listener; `link.dial()` gives both ends of a new connection."""
        with ExitStack() as stack:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            url = f"amqp://me:p%40ss@127.0.0.1:{listener.getsockname()[1]}/v?heartbeat=5"
            link = stack.enter_context(Proxy(url))

            def dial():
                client = stack.enter_context(socket.create_connection(("127.0.0.1", link.port), 30))
                server = stack.enter_context(listener.accept()[0])
                server.settimeout(30)
                return client, server

            link.dial = dial
            yield link

    @staticmethod
    def passes(sender, receiver):
        sender.sendall(b"x")
        return receiver.recv(1) == b"x"

    @staticmethod
    def hears_nothing(sock):
        return not select.select([sock], [], [], 0.2)[0]

    def test_url_changes_in_host_and_port_alone(self, link):
        assert link.url == f"amqp://me:p%40ss@127.0.0.1:{link.port}/v?heartbeat=5"

    def test_a_proxy_forwards_more_than_its_buffers_hold_and_then_the_close(self, link):
        client, server = link.dial()
        data = os.urandom(2**24)
        with ThreadPoolExecutor() as pool, server.makefile("rb") as stream:
            received = pool.submit(stream.read)
            client.sendall(data)
            client.close()
            assert received.result() == data

    def test_cut_resets_both_sides_and_allows_new_connections(self, link):
        ends = link.dial()
        link.cut()
        for end in ends:
            with pytest.raises(ConnectionResetError):
                end.recv(1)
        assert self.passes(*link.dial())
        assert link.accepted == 2

    def test_refuse_spares_open_connections(self, link):
        ends = link.dial()
        link.refuse()
        with pytest.raises(ConnectionRefusedError):
            link.dial()
        assert self.passes(*ends)

    def test_outage_cuts_and_refuses_until_it_ends(self, link):
        client, _ = link.dial()
        with link.outage():
            with pytest.raises(ConnectionResetError):
                client.recv(1)
            with pytest.raises(ConnectionRefusedError):
                link.dial()
        assert self.passes(*link.dial())

    def test_silence_holds_back_data_and_closes_until_restored(self, link):
        client, server = link.dial()
        link.silence()
        server.sendall(b"late")
        server.close()
        assert self.hears_nothing(client)
        link.restore()
        assert client.recv(10) == b"late"
        assert client.recv(10) == b""

    def test_a_proxy_can_be_silent_in_one_direction(self, link):
        client, server = link.dial()
        link.silence(to_broker=False)
        server.sendall(b"held")
        assert self.passes(client, server)
        assert self.hears_nothing(client)

    @pytest.mark.parametrize("direction", [1, -1], ids=["to the broker", "to the client"])
    def test_a_throttled_proxy_keeps_to_its_rate_until_restored(self, link, direction):
        sender, receiver = link.dial()[::direction]
        link.throttle(10_000)
        data = os.urandom(2**20)
        began = time.monotonic()
        with ThreadPoolExecutor() as pool, receiver.makefile("rb") as stream:
            pool.submit(sender.sendall, data)
            start = stream.read(2100)
            assert time.monotonic() - began >= 0.2
            link.restore()  # the rest would take 100 s
            assert start + pool.submit(stream.read, len(data) - 2100).result(30) == data

    @pytest.mark.parametrize("side", ["client", "broker"])
    def test_dropping_one_side_leaves_the_other_open_and_deaf(self, link, side):
        dropped, kept = link.dial()[:: 1 if side == "client" else -1]
        getattr(link, f"drop_{side}_side")()
        with pytest.raises(ConnectionResetError):
            dropped.recv(1)
        kept.sendall(b"anyone there?")
        link.restore()
        assert self.hears_nothing(kept)

    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    def test_a_forked_child_does_not_hold_a_cut_connection_open(self, link):
        client, _ = link.dial()
        fork = multiprocessing.get_context("fork")
        done = fork.Event()
        child = fork.Process(target=done.wait, args=[60])
        child.start()
        try:
            link.cut()
            with pytest.raises(ConnectionResetError):
                client.recv(1)
        finally:
            done.set()
            child.join()


class TestKit:
    def test_wait_until_returns_the_value_or_fails(self):
        assert wait_until(iter([0, None, "yes"]).__next__) == "yes"
        with pytest.raises(AssertionError, match=r"still gave \[\] after 0.01 s"):
            wait_until(list, timeout=0.01)

    def test_metric_sums_what_matches_and_refuses_unknown_names(self):
        registry = CollectorRegistry()
        counter = Counter("pyamqprpc_things", "", ["name", "size"], registry=registry)
        assert metric(registry, "things_total") == 0
        counter.labels("a", "big").inc(1)
        counter.labels("a", "small").inc(2)
        counter.labels("b", "small").inc(4)
        assert metric(registry, "things_total", name="a") == 3
        with pytest.raises(AssertionError, match="pyamqprpc_things"):
            metric(registry, "things")

    def test_child_talks_pauses_and_dies(self, spawn):
        child = spawn("while True: print(input().upper())")
        child.send("one")
        assert child.readline() == "ONE"
        child.pause()
        child.send("two")
        with pytest.raises(AssertionError, match="timed out"):
            child.readline(timeout=0.2)
        child.resume()
        assert child.expect("TW") == "TWO"
        child.kill()
        assert (child.wait(), child.readlines()) == (-signal.SIGKILL, [])

    def test_child_that_crashes_shows_why(self, spawn):
        with pytest.raises(AssertionError, match="ZeroDivisionError"):
            spawn("import os; 1 / 0").expect("ready")

    @pytest.mark.filterwarnings("ignore:BlockingConnection:DeprecationWarning")
    def test_admin_sees_and_undoes_what_a_user_sets_up(self, amqp_broker, admin):
        url = admin.add_user("p@ss/é", configure="^mine")
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="403"):
            Admin(amqp_broker, url).declare_queue("theirs")
        with pika.BlockingConnection(pika.URLParameters(url)) as connection:
            channel = connection.channel()
            channel.exchange_declare("mine", "topic")
            channel.queue_declare("mine-é", exclusive=True, arguments={"x-expires": 60000})
            channel.queue_bind("mine-é", "mine", "a.#")
            channel.basic_consume("mine-é", print)

            [queue] = admin.queues()
            assert (queue["name"], queue["arguments"]["x-expires"]) == ("mine-é", 60000)
            assert [(row["name"], row["type"]) for row in admin.exchanges()] == [("mine", "topic")]
            assert admin.bindings() == [
                {"source_name": "mine", "destination_name": "mine-é", "routing_key": "a.#"}
            ]
            assert [row["queue_name"] for row in admin.consumers()] == ["mine-é"]
            assert [row["user"] in url for row in admin.connections()] == [True]
            assert [row["consumer_count"] for row in admin.channels()] == [1]

            admin.delete_queue("mine-é")
            admin.delete_exchange("mine")
            assert admin.queues() == admin.exchanges() == []
            admin.close_connections()
            with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="320"):
                connection.sleep(30)

    def test_admin_deletes_an_exchange_safely_under_a_stream_of_binds(self, admin):
        def bind(flowing):
            with pytest.raises(pika.exceptions.ChannelClosedByBroker), admin.channel() as channel:
                for key in itertools.count():
                    channel.queue_bind("q", "x", str(key))
                    flowing.set()

        admin.declare_queue("q")
        with ThreadPoolExecutor(1) as pool:
            for _ in range(5):
                admin.declare_exchange("x")
                flowing = threading.Event()
                binding = pool.submit(bind, flowing)
                assert flowing.wait(30)
                admin.delete_exchange("x")
                binding.result(30)
                assert admin.bindings() == []

    @pytest.mark.filterwarnings("ignore:BlockingConnection:DeprecationWarning")
    def test_the_broker_drops_a_slow_link_on_which_a_delivery_takes_too_long(
        self, amqp_broker, admin, slow_link
    ):
        admin.declare_queue("q")
        for _ in range(2):  # it is the write behind a large one that has to wait
            admin.publish("", "q", b"x" * 2**21)
        slow = Admin(amqp_broker, slow_link(1e6, send_timeout=0.2).url)
        with pytest.raises(pika.exceptions.StreamLostError), slow.channel() as channel:
            list(itertools.islice(channel.consume("q"), 2))

    def test_cluster_keeps_a_quorum_queue_through_the_death_of_one_node_and_of_all(self, cluster):
        first, second, third = map(Admin, cluster.nodes, cluster.urls)
        first.declare_queue("q", arguments={"x-queue-type": "quorum"})
        first.publish("", "q", "kept")
        cluster.nodes[2].kill()
        assert second.depth("q") == 1
        cluster.start()
        cluster.kill()
        cluster.start()
        wait_until(lambda: any(node.queues()[0]["messages"] for node in (first, second, third)), 60)
        assert third.get("q").body == b"kept"

    @pytest.mark.slow
    def test_tls_broker_accepts_the_right_certificates_alone(self, certificates):
        def greet(host="localhost", **options):
            with (
                socket.create_connection(("127.0.0.1", broker.tls_port), 30) as plain,
                certificates.context(**options).wrap_socket(plain, server_hostname=host) as tls,
            ):
                tls.sendall(b"AMQP\x00\x00\x09\x01")
                if not tls.recv(1):
                    raise ConnectionResetError

        with TlsBroker(certificates, require_client_certificate=True) as broker:
            greet(client=certificates.client)
            with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
                greet("127.0.0.1", client=certificates.client)
            with pytest.raises(ssl.SSLCertVerificationError):
                greet(ca=certificates.wrong_ca, client=certificates.client)
            for client in (None, certificates.wrong_client):
                with pytest.raises((ssl.SSLError, ConnectionError)):
                    greet(client=client)


def test_a_fake_source_that_knows_its_labels_refuses_a_misspelt_one(memory_bus):
    jobs = FakeSource(memory_bus, "jobs", labels=["runner"])
    jobs.put(1, "build", runner="r1")
    refusal = "jobs has no label 'runer'; its labels are: runner"
    with pytest.raises(pyamqprpc.ConfigError, match=refusal):
        jobs.put(2, "test", runer="r1")
    watch = memory_bus.watch("jobs")
    watch.subscribe(runner="r1")
    wait_for_rest(memory_bus)
    assert list(watch.snapshot()) == ["1"]

    def says_why():
        with pytest.raises(TimeoutError) as raised:
            wait_for_rest(memory_bus, timeout=0.05)
        return refusal in str(raised.value)

    watch.subscribe(runer="r1")
    wait_until(says_why)
