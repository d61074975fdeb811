"""Puts the suite on Qpid, for `make test BROKER=qpid`.

It runs the tests under `PATHS` that use a broker, but for those in `LEFT_OUT`. One that turns out
to need RabbitMQ's own tools is skipped. To run others, name their files or folders.
"""

import pytest

from tests.kit.qpid import SuiteQpid

PATHS = [
    "tests/qpid",
    "tests/rpc",
    "tests/push",
    "tests/typed",
    "tests/bus/test_more_keys.py",
    "tests/bus/test_reconnect.py",
]

#: Parts of the ids of tests that cannot hold on Qpid. docs/brokers.rst has the differences.
LEFT_OUT = [
    # It has no quorum queues, and the stock oslo.messaging does not work on it.
    *("quorum]", "quorum-", "a_quorum_queue", "from_oslo_through_us"),
    # They look for RabbitMQ's own words, an exclusive queue, or a will that has just one queue.
    "a_rebind_notice_that_crosses_a_refused_bind",
    "five_types_share_one_event_queue",
    "a_publisher_whose_will_died_with_its_node",
    # test_dialect.py has what holds in their place.
    "a_broker_restart_keeps_casts_and_ends_calls_promptly",
    "a_publisher_or_watch_with_another_routing",
    "a_refused_login_fails_at_the_first_attempt",
    # A full queue of somebody else's refuses an event with no sign to its publisher.
    "a_refused_event_is_replaced_by_a_notice",
    "an_event_counts_once_as_refused",
    "one_full_queue_nacks_the_message",
    # Its sentinel is no bound exchange, and keeps the exchange from being deleted.
    "restored_with_its_sentinel",
    # A cast waits in its own queue there.
    "delay_queue",
    # Each restart takes long. The first is for a fault of RabbitMQ's, and the second for the log.
    "a_queue_whose_waiting_calls_met_a_restart",
    "an_outage_logs_two_lines[restart]",
]


def pytest_configure(config):
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args[:] = PATHS


def pytest_collection_modifyitems(items):
    def is_for_qpid(item):
        uses_broker = "amqp_broker" in item.fixturenames or "amqp" in item.name.partition("[")[2]
        is_left_out = any(part in item.nodeid for part in LEFT_OUT)
        return item.nodeid.startswith("tests/qpid/") or (uses_broker and not is_left_out)

    items[:] = filter(is_for_qpid, items)


@pytest.fixture(scope="session")
def amqp_broker():
    with SuiteQpid() as broker:
        yield broker


@pytest.fixture
def amqp_url(amqp_broker, request, timings):
    timings.queue_check = 0.2
    with amqp_broker.vhost(persistent="own_broker" in request.fixturenames) as url:
        yield url
