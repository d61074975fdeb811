"""The table of each section, and of where a peer wins."""

from .peers import OURS
from .push import LOAD
from .results import LATENCY, number, spread, table
from .rpc import CALLS
from .suite import TABLES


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
        *(
            (section, [CALLS[0], LATENCY[1]])
            for section in ("calls", "records", "scale", "payloads")
        ),
        ("push", [*LOAD, LATENCY[1]]),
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
