"""The plot of docs/performance.rst."""

from statistics import median

import matplotlib
from matplotlib.figure import Figure

from .peers import OURS
from .results import number

_PANELS = [
    ("Calls/s, 64 threads", "calls", "64 threads", "rate"),
    ("Calls/s, 1 thread", "calls", "1 thread", "rate"),
    ("p99 in ms, 64 threads (less is better)", "calls", "64 threads", "p99_ms"),
    ("Source queries/s, idle (less is better)", "push", "idle", "queries"),
    ("Deliveries/s, changing (less is better)", "push", "changing", "deliveries"),
    ("p99 delay in ms (less is better)", "push", "changing", "p99_ms"),
]


def _bars(axes, title, series):
    for row, (peer, values) in enumerate(series.items()):
        middle = median(values)
        bar = axes.barh(
            row,
            middle,
            xerr=[[middle - min(values)], [max(values) - middle]],
            color="#d9590b" if peer == OURS else "#9aa5b1",
        )
        axes.bar_label(bar, [number(middle)], padding=3)
    axes.set_yticks(range(len(series)), list(series))
    axes.invert_yaxis()
    axes.set_title(title, loc="left", fontsize=10)
    axes.margins(x=0.2)
    axes.set_xlim(left=0)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def plot(results, path):
    """Draw each median as a bar and its range as a line. Return whether there was any."""
    figure = Figure(figsize=(12, 5), layout="constrained")
    grid = figure.subplots(2, 3, height_ratios=[2, 1])
    for axes, (title, section, case, name) in zip(grid.flat, _PANELS, strict=True):
        if peers := [peer for found, peer in results.cells(section) if found == case]:
            _bars(axes, title, {peer: results.series(section, case, peer, name) for peer in peers})
        else:
            axes.remove()
    if figure.axes:
        with matplotlib.rc_context({"svg.hashsalt": "the same ids each time"}):
            figure.savefig(path, metadata={"Date": None})
    return bool(figure.axes)
