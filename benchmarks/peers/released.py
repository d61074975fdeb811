"""An earlier commit of pyamqprpc, from git: release 0.1.0, or that of $BENCH_BASELINE."""

import importlib
import os
import subprocess
import sys
import tempfile

THREAD_SAFE = True

with tempfile.TemporaryDirectory() as _folder:
    _commit = os.environ.get("BENCH_BASELINE", "75ec600")
    _archive = subprocess.check_output(["git", "archive", _commit, "pyamqprpc"])
    subprocess.run(["tar", "-x", "-C", _folder], input=_archive, check=True)
    sys.path.insert(0, _folder)
    _ours = importlib.import_module(".ours", __package__)
    assert _ours.pyamqprpc.__file__.startswith(_folder)

serve, connect = _ours.serve, _ours.connect
