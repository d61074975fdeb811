"""The section on resyncing many ids."""

import time

from pyamqprpc.testing import Proxy

from .binders import EXCHANGE
from .meter import check, wait_for
from .peers import OURS
from .results import middle, ratios, spread
from .rig import SECOND_PASS

SIZES = [1_000, 10_000, 100_000]
BARE = "bare binds"
JITTER = 3  # the most that a resync waits before it fetches


def resync_case(count):
    return f"{count:,} ids"


def cut_case(count):
    return f"{count:,} ids, link cut"


def _rest(source):
    wait_for(lambda: source.call("quiet_for", SECOND_PASS), "the second fetch", pause=0.1)


def _measure_cut(rig, count):
    url = rig.vhost()
    link = rig.keep(Proxy(url))
    source = rig.start("fleet.pushed:Source", url, count)
    watcher = rig.start("binders:Watcher", link.url, count)
    rig.settle()
    first = watcher.call("subscribe")
    for _ in range(rig.options.rounds if count < SIZES[-1] else 1):
        _rest(source)
        watcher.call("expect_cut", source.call("change_all_silently"))
        watcher.send("recover")
        start = time.monotonic()
        link.cut()
        seconds = watcher.receive() - start
        figures = {"first": first, "after_cut": seconds, "allowed": 2.5 * first + JITTER}
        rig.record(cut_case(count), OURS, figures)


def _measure(rig, count):
    url = rig.vhost()
    source = rig.start("fleet.pushed:Source", url, count)
    bare = rig.start("binders:Bare", url, count)
    watcher = rig.start("binders:Watcher", url, count)

    def resync():
        seconds = watcher.call("resync", source.call("change_all_silently"))
        _rest(source)
        return seconds

    watcher.call("subscribe")
    _rest(source)
    for order in rig.rounds([(BARE, lambda: bare.call("bind")), (OURS, resync)]):
        for peer, bind_all in order:
            bare.call("clear")
            rig.settle()
            seconds = bind_all()
            bound = rig.bindings(url, EXCHANGE)
            check(bound >= count, f"{peer} bound {bound} of {count} ids")
            rig.record(resync_case(count), peer, {"seconds": seconds, "rate": count / seconds})
        if count >= SIZES[-1]:
            break  # One round: it takes a minute, and is long enough to be steady.


def resync(rig):
    """The time to bind and fetch many ids again, beside the broker's bare bind rate."""
    for count in rig.options.ids if rig.chosen([OURS]) else []:
        with rig.scope():
            _measure(rig, count)


def cut(rig):
    """The resync after a cut link, whose queue the broker must delete, beside the first sync."""
    for count in rig.options.ids if rig.chosen([OURS]) else []:
        with rig.scope():
            _measure_cut(rig, count)


SECTIONS = [resync, cut]
TABLES = {
    "resync": ("resync", [("Seconds", "seconds", spread), ("Ids/s", "rate", middle)]),
    "cut": ("cut", [("First sync, s", "first", middle), ("After the cut, s", "after_cut", spread)]),
}


def targets(series):
    for case in map(resync_case, SIZES):
        slower = ratios(*(series("resync", case, peer, "seconds") for peer in (OURS, BARE)))
        yield f"Time to resync {case}, times bare binds", slower, "≤ 1.5", ""
    for case in map(cut_case, SIZES):
        share = ratios(*(series("cut", case, OURS, name) for name in ("after_cut", "allowed")))
        yield f"Resync of {case}, times (2.5 first syncs + {JITTER} s)", share, "≤ 1", ""
