from contextlib import ExitStack

import pytest

from pyamqprpc.testing._ports import reserve_port


@pytest.fixture
def port():
    """A free loopback port."""
    with ExitStack() as cleanup:
        yield reserve_port(cleanup)
