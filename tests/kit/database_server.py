"""What running PostgreSQL and running MariaDB from a local installation have in common."""

import contextlib
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pyamqprpc.testing import _keeper
from pyamqprpc.testing._ports import reserve_port

TIMEOUT = 120


class DatabaseServer(contextlib.ExitStack):
    """It has a port and a private folder, and a keeper that ends it with this process."""

    def __init__(self, name, settings):
        super().__init__()
        # PostgreSQL refuses to run as root, and Galera's transfer of data fails for root.
        self._user = pwd.getpwnam("nobody") if os.getuid() == 0 else None
        self._keeper = None
        with contextlib.ExitStack() as cleanup:
            self.port = reserve_port(cleanup)
            self._folder = Path(tempfile.mkdtemp(prefix=f"pyamqprpc-{name}-"))
            cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            if self._user:
                os.chown(self._folder, self._user.pw_uid, self._user.pw_gid)
            self._set_up(settings, cleanup)
            self.push(cleanup.pop_all())

    def _set_up(self, settings, cleanup):
        """Create the server's files and start it, and have `cleanup` end it."""
        raise NotImplementedError

    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def _running(self):
        return self._keeper is not None and self._keeper.poll() is None

    def _run_installer(self, command, env=None):
        done = subprocess.run(
            command, cwd=self._folder, env=env, capture_output=True, text=True, timeout=TIMEOUT
        )
        assert done.returncode == 0, f"creating the database failed:\n{done.stdout}{done.stderr}"

    def _keep(self, command, **env):
        """Start the server's command under a keeper."""
        keeper = [sys.executable, "-I", "-S", _keeper.__file__, str(os.getpid()), self._folder]
        with (self._folder / "log").open("ab") as log:
            self._keeper = subprocess.Popen(
                [*keeper, *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env={"LC_ALL": "C", **env},
                start_new_session=True,
            )
