"""Importing the rest of this package, and pydantic, which take about 10 MB.

A program with no contract and no model never does so. One that has either does so when it defines
the contract or gives the model, and so not as late as its first call.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

from pyamqprpc._base import forks


@dataclasses.dataclass
class _Sample:
    text: str


@functools.cache
def load() -> None:
    """Any thread may call this. Afterwards an import from this package reads no file."""
    with forks.importing():
        from . import convert, signature  # noqa: F401

        # pydantic imports much of itself only when it first makes a schema.
        convert.Converter(_Sample, "a sample")


@contextlib.contextmanager
def making_schemas() -> Iterator[None]:
    """Load pydantic, and make forks wait for a block that builds its schemas.

    pydantic's compiled core sets up parts of itself when a kind of type first needs them. A child
    that is forked meanwhile hangs at that part, as it would at a module that was being imported.
    """
    load()
    with forks.importing():
        yield
