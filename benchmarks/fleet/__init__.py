"""Ways to keep agents' copies of a table current. Every module has a `Source` and an `Agent`."""

from ..peers import OURS

#: The module of each name that appears in the results.
STYLES = {OURS: "fleet.pushed", "polling": "fleet.polled", "fanout": "fleet.fanout"}

POLL_INTERVAL = 2
