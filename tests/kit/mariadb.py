"""MariaDB or MySQL servers run from a local installation, sharing nothing with the system's own."""

import contextlib
import os
import secrets
import shutil
import signal
from pathlib import Path

import pymysql

from pyamqprpc.testing._ports import LOOPBACK

from .checks import wait_until
from .database_server import TIMEOUT, DatabaseServer

# Small, and with no wait for the disk, which loses nothing when only the process is killed.
SETTINGS = {
    "bind_address": LOOPBACK,
    "skip_name_resolve": "ON",
    "character_set_server": "utf8mb4",
    "innodb_buffer_pool_size": "128M",
    "innodb_flush_log_at_trx_commit": 2,
    "innodb_doublewrite": "OFF",
    "performance_schema": "OFF",
}
OWN_SETTINGS = {
    "mariadbd": {"innodb_log_file_size": "16M", "debug_no_sync": "ON"},
    "mysqld": {"mysqlx": "OFF", "sync_binlog": 0, "log_bin_trust_function_creators": "ON"},
}


def find_server():
    path = f"{os.environ['PATH']}:/usr/sbin"
    server = os.environ.get("PYAMQPRPC_MYSQLD") or shutil.which("mariadbd", path=path)
    assert server, "found no MariaDB: run `make mariadb`, or set PYAMQPRPC_MYSQLD"
    return Path(server)


class MariaDB(DatabaseServer):
    """Listens on loopback only, and ends with this process. Use it from one thread at a time.

    It has the database `app`, and a user `app` who has all rights on that and no others. The
    options are settings of the server. PYAMQPRPC_MYSQLD may name MySQL's `mysqld` instead.
    """

    def __init__(self, password=None, **settings):
        self.program = find_server()
        self.is_mysql = self.program.name == "mysqld"
        self.password = password or secrets.token_hex()
        super().__init__("mariadb", settings)

    def _set_up(self, settings, cleanup):
        self.settings = {
            **SETTINGS,
            **OWN_SETTINGS[self.program.name],
            "port": self.port,
            "datadir": self._folder / "data",
            "tmpdir": self._folder,
            "socket": self._folder / "socket",
            "pid_file": self._folder / "pid",
            **settings,
        }
        self._create()
        cleanup.callback(self.kill)
        self.start()
        # Root has no password, so it may log in only through the socket in our private folder.
        self.execute("DROP USER IF EXISTS 'root'@'127.0.0.1', 'root'@'::1'")
        self.clear()

    @property
    def pid(self):
        return int((self._folder / "pid").read_text())

    def url(self, driver="pymysql", user="app"):
        return f"mysql+{driver}://{user}:{self.password}@{LOOPBACK}:{self.port}/app"

    def execute(self, *statements):
        """Run them as the administrator, and return the rows of the last."""
        with self.session(*statements) as rows:
            return rows

    @contextlib.contextmanager
    def session(self, *statements):
        """As `execute`, but the connection stays open in the block, with any locks that it has."""
        socket = str(self.settings["socket"])
        with pymysql.connect(unix_socket=socket, user="root", autocommit=True) as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            yield cursor.fetchall()

    def add_user(self, name, rights="ALL"):
        """Make a user anew, with these rights on the database."""
        self.execute(
            f"DROP USER IF EXISTS {name}",
            f"CREATE USER {name} IDENTIFIED BY '{self.password}'",
            f"GRANT {rights} ON app.* TO {name}",
        )

    def clear(self):
        """Have it running and empty, with no client connected."""
        self.start()
        self.disconnect_clients()
        self.execute("DROP DATABASE IF EXISTS app", "CREATE DATABASE app")
        self.add_user("app")

    def disconnect_clients(self, user="%"):
        clients = f"information_schema.processlist WHERE db = 'app' AND user LIKE '{user}'"
        for (id,) in self.execute(f"SELECT id FROM {clients}"):
            with contextlib.suppress(pymysql.Error):  # It may have left meanwhile.
                self.execute(f"KILL {id}")

    def start(self):
        """Return once it accepts connections, whether or not it was running."""

        def ready():
            with contextlib.suppress(pymysql.Error):
                return not self._running() or self.execute("SELECT 1 FROM mysql.user")

        if not self._running():
            command = [self.program, *self._options(self.settings)]
            self._keep(command, PATH="/usr/sbin:/usr/bin:/bin")
        wait_until(ready, TIMEOUT)
        assert self._running(), f"{self.program} did not start:\n{self.log()[-4000:]}"

    def stop(self):
        """Shut down in good order, disconnecting all clients."""
        self._end(signal.SIGTERM)

    def kill(self):
        """End it at once, as in a crash. The next start replays the log."""
        self._end(signal.SIGUSR1)

    def _end(self, order):
        if self._running():
            self._keeper.send_signal(order)
            self._keeper.wait(TIMEOUT)

    def _options(self, names):
        options = [f"--{name}={self.settings[name]}" for name in names]
        return ["--no-defaults", *options, *(["--user=nobody"] if self._user else [])]

    def _create(self):
        if self.is_mysql:
            command = [self.program, *self._options(["datadir", "tmpdir"]), "--initialize-insecure"]
        else:
            installer = self.program.parent.parent / "bin/mariadb-install-db"
            options = self._options(["datadir", "tmpdir", *OWN_SETTINGS["mariadbd"]])
            command = [installer, *options, "--auth-root-authentication-method=normal"]
            command.append("--skip-test-db")
        self._run_installer(command)
