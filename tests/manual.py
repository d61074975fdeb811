"""Running the manual's code as it is printed."""

import re
import textwrap
from types import SimpleNamespace

from tests.kit.child import ROOT


def example(page, containing):
    """The text of the one block of Python on a page that contains this."""
    text = (ROOT / "docs" / f"{page}.rst").read_text()
    blocks = re.findall(r"code-block:: python\n((?:\n|    .*\n)+)", text)
    (block,) = [block for block in blocks if containing in block]
    return textwrap.dedent(block)


def run_example(page, containing, **names):
    """Runs that block with these global names, and gives all that it has defined."""
    names = {"__name__": __name__} | names
    exec(example(page, containing), names)
    return SimpleNamespace(**names)
