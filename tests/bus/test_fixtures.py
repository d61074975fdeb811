"""The page on testing works as written, in a project of its own."""

import re
import textwrap

from tests.kit.child import ROOT


def test_the_manuals_example_tests_pass(spawn, tmp_path):
    page = (ROOT / "docs/testing.rst").read_text()
    blocks = re.findall(r"code-block:: python\n((?:\n|    .*\n)+)", page)
    conftest, *tests = map(textwrap.dedent, blocks[:4])
    (tmp_path / "conftest.py").write_text(conftest)
    (tmp_path / "test_agent.py").write_text("".join(tests))
    child = spawn(["-m", "pytest", "-q", "-W", "error"], cwd=tmp_path)
    assert "3 passed" in child.readlines(200)[-1]
