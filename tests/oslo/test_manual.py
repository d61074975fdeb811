"""The manual's guides for moving from oslo.messaging, run as they are printed."""

from types import SimpleNamespace

import oslo_messaging

import pyamqprpc
from pyamqprpc.oslo import Driver
from tests.manual import example, run_example

from .kit import STOCK, new_conf


def test_the_line_of_config_chooses_the_driver(amqp_url, tmp_path):
    file = tmp_path / "service.conf"
    before_hosts = example("howto/oslo-driver", "transport_url").partition("://")[0]
    file.write_text(f"{before_hosts}://{amqp_url.partition('://')[2]}")
    transport = oslo_messaging.get_rpc_transport(new_conf(file))
    assert isinstance(transport._driver, Driver)
    transport.cleanup()


def test_the_ported_service_answers_as_the_original_does_also_to_its_client(cloud, amqp_connect):
    url = cloud.url(STOCK)
    names = {"oslo_messaging": oslo_messaging, "conf": new_conf(), "url": url}
    old = run_example("howto/oslo-port", "get_rpc_server", **names)
    try:
        old.server.stop()
        old.server.wait()
        library = SimpleNamespace(connect=amqp_connect, rpc=pyamqprpc.rpc)
        library.current_request = pyamqprpc.current_request
        new = run_example("howto/oslo-port", "bus.serve", pyamqprpc=library, url=url)
        crossed = old.client.call({"user": "ann"}, "reboot", vm="vm-7")
    finally:
        old.transport.cleanup()
    assert old.answer == new.answer == crossed == "ann rebooted vm-7"
