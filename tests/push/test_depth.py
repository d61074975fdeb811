"""The depth of JSON text is found without parsing it, whatever its strings hold."""

import json
import random

import pytest

from pyamqprpc._push import depth

PIECES = ["[", "]", "{", "}", '"', "\\", "é", "\ud800", "x"]


def nested(chance, levels):
    """A value that is nested exactly so deeply."""

    def text():
        return "".join(chance.choices(PIECES, k=chance.randrange(6)))

    if not levels:
        return chance.choice([text(), 1, None])
    items = [nested(chance, chance.randrange(min(levels, 3))) for _ in range(chance.randrange(3))]
    items.insert(chance.randint(0, len(items)), nested(chance, levels - 1))
    if chance.random() < 0.5:
        return items
    return {f"{number}{text()}": item for number, item in enumerate(items)}


@pytest.mark.parametrize("style", [{}, {"ensure_ascii": False}, {"indent": 1}])
def test_the_depth_is_exact(style):
    chance = random.Random(0)
    for levels in [*range(1, 12)] * 40:
        text = json.dumps(nested(chance, levels), **style)
        assert depth.exceeds(text, levels - 1), text
        assert not depth.exceeds(text, levels), text


@pytest.mark.parametrize("filler", ["x", "[", "{"])
def test_the_depth_is_exact_around_a_long_string(filler):
    text = json.dumps([{"a": [{"b": filler * 200_000}]}])
    assert depth.exceeds(text, 3)
    assert not depth.exceeds(text, 4)
