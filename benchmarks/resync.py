"""The section on resyncing many ids."""

from .binders import EXCHANGE
from .meter import check, wait_for
from .peers import OURS
from .results import middle, ratios, spread
from .rig import SECOND_PASS

SIZES = [1_000, 10_000, 100_000]
BARE = "bare binds"


def resync_case(count):
    return f"{count:,} ids"


def _measure(rig, count):
    url = rig.vhost()
    source = rig.start("fleet.pushed:Source", url, count)
    bare = rig.start("binders:Bare", url, count)
    watcher = rig.start("binders:Watcher", url, count)

    def rest():
        wait_for(lambda: source.call("quiet_for", SECOND_PASS), "the second fetch", pause=0.1)

    def resync():
        seconds = watcher.call("resync", source.call("change_all_silently"))
        rest()
        return seconds

    watcher.call("subscribe")
    rest()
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


SECTIONS = [resync]
TABLES = {"resync": ("resync", [("Seconds", "seconds", spread), ("Ids/s", "rate", middle)])}


def targets(series):
    for case in map(resync_case, SIZES):
        slower = ratios(*(series("resync", case, peer, "seconds") for peer in (OURS, BARE)))
        yield f"Time to resync {case}, times bare binds", slower, "≤ 1.5", ""
