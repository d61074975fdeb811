"""Running the manual's code as it is printed."""

import re
import textwrap
from types import SimpleNamespace

from tests.kit.child import ROOT

EXAMPLES = ROOT / "examples"


def blocks(page, language=r"\w+"):
    """The text of each block of code on a page, in order and without the directive's options."""
    text = (ROOT / "docs" / f"{page}.rst").read_text()
    pattern = rf"^\.\. code-block:: {language}\n(?: +:.*\n)*((?:\n|   .*\n)+)"
    found = re.findall(pattern, text, re.MULTILINE)
    return [textwrap.dedent(block).strip() + "\n" for block in found]


def example(page, containing):
    """The text of the one block on a page that contains this."""
    (block,) = [block for block in blocks(page) if containing in block]
    return block


def run_example(page, containing, **names):
    """Runs that block with these global names, and gives all that it has defined."""
    names = {"__name__": __name__} | names
    exec(example(page, containing), names)
    return SimpleNamespace(**names)
