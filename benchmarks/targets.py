"""What the library must reach and what it aims for, against what was measured."""

import operator
from statistics import median

from .results import spread, table
from .suite import MODULES

_TESTS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt, "=": operator.eq}


def _verdict(values, bound):
    if not bound:
        return ""
    sign, limit = bound.split()
    return f"{bound}: {'met' if _TESTS[sign](median(values), float(limit)) else 'MISSED'}"


def targets(results):
    rows = [
        [name, spread(values), _verdict(values, must), _verdict(values, aim)]
        for module in MODULES
        for name, values, must, aim in module.targets(results.series)
        if values
    ]
    return table(["Figure", "Measured", "Must reach", "Aim"], rows)
