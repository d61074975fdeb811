"""A reader who follows the tutorial, in an empty folder, sees what it says at each step."""

import ast
import re
import shlex
import sqlite3
import subprocess
from contextlib import closing
from doctest import ELLIPSIS, OutputChecker
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx

from tests.kit import wait_until
from tests.kit.child import ROOT
from tests.manual import EXAMPLES


def printed_blocks(folder):
    """Each block as Sphinx shows it, and the name of the file that it goes into, if any."""
    only = {"root_doc": "tutorial", "include_patterns": ["tutorial.rst"]}
    sphinx = Sphinx(ROOT / "docs", None, folder, folder, "dummy", only, None, None)
    sphinx.build()
    for block in sphinx.env.get_doctree("tutorial").findall(nodes.literal_block):
        caption = block.parent[0]
        yield block.astext(), isinstance(caption, nodes.caption) and caption.astext()


class Reader:
    """Types the tutorial's commands."""

    def __init__(self, spawn, folder):
        self.spawn = spawn
        self.folder = folder
        self.env = {}
        self.background = []

    def type(self, command, printed):
        def is_as_printed(output):
            return OutputChecker().check_output(printed, output, ELLIPSIS)

        match shlex.split(command):
            case ["export", *settings]:
                self.env |= dict(setting.split("=", 1) for setting in settings)
            case ["python", script, *args, "&"]:
                self.background.append(self.python(Path(script), *args))
                assert is_as_printed(self.background[-1].readline(60) + "\n")
            case ["python", script]:
                assert is_as_printed(self.output(self.python(Path(script))))
            case ["pyamqprpc", *args]:
                assert is_as_printed(self.output(self.python(["-m", "pyamqprpc"], *args)))
            case ["sqlite3", database, statement]:
                with closing(sqlite3.connect(self.folder / database)) as db, db:
                    db.execute(statement)
            case ["mkdir", name]:
                (self.folder / name).mkdir()
            case _:  # a look at the agent's files, which follow a moment after a commit
                options = {"cwd": self.folder, "capture_output": True, "text": True, "shell": True}
                wait_until(lambda: is_as_printed(subprocess.run(command, **options).stdout))

    def python(self, *args):
        return self.spawn(*args, env=self.env, cwd=self.folder)

    def output(self, child):
        lines = child.readlines(60)
        child.wait()
        return "".join(f"{line}\n" for line in lines) + child.stderr


def statements(file):
    """Its code, without the docstring."""
    module = ast.parse(file.read_text())
    return [ast.dump(each) for each in module.body[bool(ast.get_docstring(module)) :]]


def test_the_tutorial_works_at_each_step_and_ends_as_the_example(spawn, tmp_path):
    reader = Reader(spawn, tmp_path)
    for text, name in printed_blocks(tmp_path / "sphinx"):
        if name:
            with (tmp_path / name).open("a") as file:
                print(text, file=file)
        else:
            for command, printed in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", f"{text}\n", re.M):
                reader.type(command, printed)

    assert len(reader.background) == 2
    for process in reversed(reader.background):
        process.terminate()
        assert (process.wait(), process.stderr) == (0, "")
    for name in ("api.py", "server.py", "agent.py"):
        assert statements(tmp_path / name) == statements(EXAMPLES / "control_plane" / name)
