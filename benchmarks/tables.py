"""The table of each section, and of where a peer wins."""

from .peers import OURS
from .results import middle, number, spread, table

_LATENCY = [("p50 ms", "p50_ms", middle), ("p99 ms", "p99_ms", spread)]
_CALLS = [
    ("Calls/s", "rate", spread),
    *_LATENCY,
    *((f"{part.title()} µs", f"{part}_us", middle) for part in ("client", "server", "broker")),
]
_LOAD = [
    ("Queries/s", "queries", middle),
    ("Deliveries/s", "deliveries", middle),
    *((f"{p.title()} cores", f"{p}_cores", middle) for p in ("agents", "source", "broker")),
]
_RECONNECT = [
    ("Seconds until current", "seconds", spread),
    ("Queries", "queries", middle),
    ("Rows", "rows", middle),
    ("Peak queries/s", "peak_queries", spread),
    ("Peak rows/s", "peak_rows", spread),
]
_EVENTS = [
    ("Events/s", "rate", spread),
    ("Publisher µs", "source_us", middle),
    ("Watch µs", "agents_us", middle),
    ("Broker µs", "broker_us", middle),
]

#: For each table: its section, and a heading, figure and format for each column.
#: It has a row for every case and peer that has all those figures.
TABLES = {
    "calls": ("calls", _CALLS),
    "scale": ("scale", _CALLS),
    "payloads": ("payloads", _CALLS),
    "cluster": ("cluster", _CALLS),
    "push": ("push", _LOAD),
    "lag": ("push", _LATENCY),
    "reconnect": ("push", _RECONNECT),
    "events": ("events", _EVENTS),
    "resync": ("resync", [("Seconds", "seconds", spread), ("Ids/s", "rate", middle)]),
}


def section_table(results, name):
    section, columns = TABLES[name]
    rows = [
        [*cell, *(write(results.series(section, *cell, figure)) for _, figure, write in columns)]
        for cell in results.cells(section)
        if all(results.series(section, *cell, figure) for _, figure, _ in columns)
    ]
    return table(["Case", "With", *(heading for heading, _, _ in columns)], rows)


def peer_wins(results):
    """List every median of a peer that is better than ours in the same case."""
    rows = []
    for section, columns in [
        *((section, [_CALLS[0], _LATENCY[1]]) for section in ("calls", "scale", "payloads")),
        ("push", [*_LOAD, _LATENCY[1]]),
    ]:
        for case, peer in results.cells(section):
            for heading, figure, _ in columns:
                if all(results.series(section, case, who, figure) for who in (peer, OURS)):
                    theirs, ours = (results.median(section, case, w, figure) for w in (peer, OURS))
                    if theirs > ours if figure == "rate" else theirs < ours:
                        rows.append([case, heading, peer, number(theirs), number(ours)])
    return table(["Case", "Figure", "Winner", "Theirs", "Ours"], rows)


def conditions(results):
    """Say how, when and where each section was run, and how busy the machine was otherwise."""
    runs = {}
    for section, run in results.sections.items():
        runs.setdefault((run["command"], run["date"], run["machine"]), []).append(section)
    text = ""
    for (command, date, machine), sections in runs.items():
        other = [
            cores
            for section in sections
            for cell in results.cells(section)
            for cores in results.series(section, *cell, "other_cores")
        ]
        text += f"- ``{command}`` on {date} ({', '.join(sections)}): {machine}."
        text += f" Cores in use by other work: {spread(other)}.\n" if other else "\n"
    return text
