"""A forked child that dies before it has a last will is announced by its parent."""

import pytest

from pyamqprpc._push.events import Route

PARENT = """
import multiprocessing, os, signal, subprocess, sys, pyamqprpc
from tests.bus.helpers import be_patient

be_patient()
bus = pyamqprpc.connect()
ports, groups = bus.publisher("ports"), bus.publisher("groups")

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def fork(code):
    if not os.fork():
        exec(code)
    os.wait()

exec(sys.argv[1])
bus.close()
"""


@pytest.fixture
def notices_after(spawn, admin):
    """Runs code in the parent of two publishers, and counts the resync notices of each."""
    types = ("ports", "groups")
    for type in types:
        key = Route("pyamqprpc", type, "direct").resync_key
        admin.bind(admin.declare_queue(type), "amq.direct", key)

    def run(code):
        assert spawn(PARENT, code).wait() == 0
        return [admin.depth(type) for type in types]

    return run


@pytest.mark.parametrize("ending", ["die()", "1 / 0", "sys.exit(1)", "os._exit(1)"])
def test_a_child_that_fails_before_its_first_publish_causes_a_resync(notices_after, ending):
    assert notices_after(f"fork({ending!r})") == [1, 1]


def test_children_that_end_in_good_order_and_subprocesses_cause_no_resync(notices_after):
    code = """
for ending in ("os._exit(0)", "sys.exit()", "ports.changed(1); bus.close(); os._exit(0)"):
    fork(ending)
process = multiprocessing.get_context("fork").Process(target=int)
process.start()
process.join()
subprocess.run(["true"], preexec_fn=int)
"""
    assert notices_after(code) == [0, 0]


def test_the_parent_covers_only_the_publishers_that_a_child_has_not_closed(notices_after):
    assert notices_after("fork('ports.flush(); ports.close(); die()')") == [0, 1]


def test_a_childs_death_is_announced_while_its_sibling_lives(notices_after):
    code = """
(started, starting), (ended, ending) = os.pipe(), os.pipe()
first = os.fork()
if not first:
    os.write(starting, b"!")
    signal.pause()
if not os.fork():
    os.close(ending)
    os.read(ended, 1)
    os._exit(0)
os.read(started, 1)
os.kill(first, signal.SIGKILL)
os.waitpid(first, 0)
"""
    assert notices_after(code) == [1, 1]


def test_a_grandchild_is_covered_by_a_child_that_has_not_connected(notices_after):
    child = "fork('die()'); wait_until(lambda: bus.connected); bus.close(); os._exit(0)"
    assert notices_after(f"from tests.kit import wait_until; fork({child!r})") == [1, 1]
