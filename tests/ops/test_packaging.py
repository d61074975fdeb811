"""Installed outside the checkout, the package runs the README's examples. The manual builds."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
import venv

import pytest

import pyamqprpc
from tests.kit.child import ROOT

# Nothing but the installed copy may be importable.
ENV = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "GIT_"))}


def run(*command, cwd, env=ENV):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def readme_blocks(language):
    text = (ROOT / "README.rst").read_text()
    blocks = re.findall(rf"^\.\. code:: {language}\n\n((?:    .*\n|\n)+)", text, re.MULTILINE)
    return [textwrap.dedent(block).strip() + "\n" for block in blocks]


#: Each is a program and what it prints. The first needs SQLAlchemy.
SQL_EXAMPLE, CALL_EXAMPLE = zip(readme_blocks("python"), readme_blocks("text"), strict=True)


@pytest.mark.parametrize(("code", "output"), [SQL_EXAMPLE, CALL_EXAMPLE], ids=["sql", "call"])
def test_the_readmes_example_runs_twice_with_no_broker(code, output, spawn_alone, tmp_path):
    for _ in range(2):
        child = spawn_alone(code, cwd=tmp_path)
        assert child.readlines() == output.splitlines()
        assert (child.wait(), child.stderr) == (0, "")


def copy_source(tmp_path):
    """A copy of the working tree, less what git ignores."""
    copy = tmp_path / "source"
    for name in run("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    return copy


def wheel(source):
    # By way of the source distribution, so that this is checked too.
    run(sys.executable, "-m", "build", cwd=source)
    return (source / "dist" / f"pyamqprpc-{pyamqprpc.__version__}-py3-none-any.whl").as_uri()


def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}".replace("://", "://localhost")  # older pips need a host


def install_and_run_example(package, extras, tmp_path, amqp_url):
    """Returns the folder of the new virtual environment."""
    source = copy_source(tmp_path)
    home, wanted = tmp_path / "home", f"pyamqprpc{extras} @ {package(source)}"
    venv.create(home, symlinks=True)
    python, script = home / "bin/python", home / "bin/pyamqprpc"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--disable-pip-version-check", "--no-compile", wanted, cwd=home)
    shutil.rmtree(source)
    assert list(home.glob("lib/*/site-packages/pyamqprpc/py.typed"))
    assert list(home.glob(f"lib/*/site-packages/pyamqprpc-{pyamqprpc.__version__}.dist-info"))

    examples = [CALL_EXAMPLE]
    if extras in ("[sql]", "[django]"):
        examples.append(SQL_EXAMPLE)
    for code, output in examples:
        for url in ("memory://", amqp_url):
            (home / "example.py").write_text(code.replace("memory://", url))
            assert run(python, "example.py", cwd=home) == output
    assert run(script, "--version", cwd=home) == f"{pyamqprpc.__version__}\n"
    assert run(script, "parked", "list", "network", "--url", amqp_url, cwd=home) == ""
    return home


@pytest.mark.parametrize("package", [wheel, git_url])
@pytest.mark.slow
def test_an_installed_copy_runs_the_readmes_example(package, tmp_path, amqp_url):
    install_and_run_example(package, "", tmp_path, amqp_url)


def test_the_manual_builds_without_warnings(tmp_path):
    run(sys.executable, "-m", "sphinx", "-q", "-W", "--keep-going", "docs", tmp_path, cwd=ROOT)
    assert "pyamqprpc" in (tmp_path / "index.html").read_text()
