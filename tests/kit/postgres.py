"""A PostgreSQL server run from a local installation, sharing nothing with the system's own."""

import contextlib
import os
import secrets
import shutil
import signal
import sys
from pathlib import Path

import psycopg

from pyamqprpc.testing._ports import LOOPBACK

from .checks import wait_until
from .database_server import TIMEOUT, DatabaseServer

# PostgreSQL refuses to run as root. This becomes the given user, and then the given command.
BECOME = """
import os, sys
user, group = map(int, sys.argv[1:3])
if os.getuid() != user:
    os.setgroups([]), os.setgid(group), os.setuid(user)
os.execv(sys.argv[3], sys.argv[3:])
"""


def find_programs():
    """The folder of the newest server. Debian keeps it off the PATH."""
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    initdb = max(installed, key=lambda path: float(path.parts[-3]), default=shutil.which("initdb"))
    folder = os.environ.get("PYAMQPRPC_POSTGRES_BIN") or (initdb and Path(initdb).resolve().parent)
    assert folder, "found no PostgreSQL: run `make postgres`, or set PYAMQPRPC_POSTGRES_BIN"
    return Path(folder)


class Postgres(DatabaseServer):
    """Listens on loopback only, and ends with this process. Use it from one thread at a time.

    The options are settings of the server. By default it does not wait for the disk, which loses
    nothing when only its processes are killed.
    """

    def __init__(self, **settings):
        self.programs = find_programs()
        self.password = secrets.token_hex()
        super().__init__("postgres", settings)

    def _set_up(self, settings, cleanup):
        self._settings = {
            "port": self.port,
            "listen_addresses": LOOPBACK,
            "unix_socket_directories": "",
            "dynamic_shared_memory_type": "mmap",  # in its folder, so a kill leaves none behind
            "fsync": "off",
            "max_prepared_transactions": 2,
            **settings,
        }
        self._create()
        cleanup.callback(self.stop)
        self.start()

    @property
    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    def url(self, driver="psycopg"):
        """For SQLAlchemy, or with no driver for any client."""
        scheme = f"postgresql+{driver}" if driver else "postgresql"
        return f"{scheme}://postgres:{self.password}@{LOOPBACK}:{self.port}/postgres"

    def execute(self, statement):
        with psycopg.connect(self.url(driver=None), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    def clear(self):
        """Have it running and empty, with no client connected."""
        self.start()
        self.execute("""
            SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                WHERE backend_type = 'client backend' AND pid <> pg_backend_pid();
            DO $$ DECLARE name text; BEGIN
                FOR name IN SELECT nspname FROM pg_namespace WHERE nspname !~ '^(pg_|information_)'
                LOOP EXECUTE format('DROP SCHEMA %I CASCADE', name); END LOOP;
            END $$;
            CREATE SCHEMA public""")

    def start(self):
        """Return once it accepts connections, whether or not it was running."""

        def ready():
            if not self._running():  # it refuses to start while a killed one's children linger
                self._launch()
            with contextlib.suppress(psycopg.OperationalError):
                return self.execute("SELECT 1")

        try:
            wait_until(ready, TIMEOUT)
        except AssertionError:
            raise AssertionError(f"PostgreSQL did not start:\n{self.log()[-4000:]}") from None

    def stop(self):
        """Shut down in good order, disconnecting all clients."""
        self._end(signal.SIGINT)

    def kill(self):
        """Have every process exit at once, as in a crash. The next start replays the log."""
        self._end(signal.SIGQUIT)

    def _end(self, order):
        if self._running():
            os.kill(self.pid, order)
            self._keeper.wait(TIMEOUT)

    def _command(self, program, *args):
        ids = (self._user.pw_uid, self._user.pw_gid) if self._user else (os.getuid(), os.getgid())
        become = [sys.executable, "-I", "-S", "-c", BECOME, *map(str, ids)]
        return [*become, str(self.programs / program), "-D", str(self._folder / "data"), *args]

    def _create(self):
        (self._folder / "password").write_text(self.password)
        (self._folder / "password").chmod(0o644)  # the folder keeps others out
        options = "-U postgres -A md5 --pwfile=password -E UTF8 --locale=C --no-sync"
        self._run_installer(self._command("initdb", *options.split()), env={})

    def _launch(self):
        settings = (f"--{name}={value}" for name, value in self._settings.items())
        self._keep(self._command("postgres", *settings))
