"""A short soak, and proof that its judge objects to each kind of violation."""

import pytest

from . import calls


@pytest.mark.slow
def test_a_short_calls_soak_finds_no_violation(own_broker, admin):
    assert calls.soak(admin, 20, seed=1, restarts=False) == []


@pytest.mark.parametrize(
    ("change", "runs", "problem"),
    [
        ({"answer": "b:0"}, 1, "wrong reply"),
        ({}, 0, "wrong reply"),
        ({"kind": "failing"}, 1, "wrong reply"),
        ({}, 2, "ran twice"),
        ({"late": 1.5}, 1, "outlived its deadline"),
        ({"outcome": "SendTimeout"}, 1, "said not to have run"),
        ({"outcome": "KeyError"}, 0, "no fault explains"),
        ({"kind": "cast", "answer": None}, 0, "cast was lost"),
        ({"kind": "stream", "items": [[0, 5]]}, 1, "ended short"),
        ({"kind": "stream", "items": [[0, 5], [7, 299]]}, 1, "gap or a repeat"),
        ({"kind": "stream", "items": [[1, 5]], "outcome": "ServerLost"}, 1, "gap or a repeat"),
        ({"kind": "stream", "items": [[0, 299]]}, 2, "ran twice"),
    ],
)
def test_the_calls_soak_recognises_each_kind_of_violation(change, runs, problem):
    call = {"id": "a", "kind": "once", "size": 0, "outcome": "ok", "answer": "a:0", "late": -1}
    assert calls.judge([call, {"ran": "a"}], parked=set()) == []
    assert problem in calls.judge([call | change, *[{"ran": "a"}] * runs], parked=set())[0]
