"""A Python process that a test talks to, line by line, and may kill or pause."""

import os
import queue
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Child:
    """Runs `code`: a snippet, the `Path` of a script, or a list such as ``["-m", "gunicorn"]``.

    Use it from one thread. A thread of its own only moves lines of output into a queue.
    """

    def __init__(self, code, *args, env=None, cwd=None):
        if isinstance(code, str):
            code = ["-c", textwrap.dedent(code)]
        elif isinstance(code, Path):
            code = [code]
        self._stderr = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, *map(str, [*code, *args])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            encoding="utf-8",
            env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", **(env or {})},
            cwd=cwd,
            start_new_session=True,  # so that `close` reaches what it forks
        )
        self.pid = self._process.pid
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, name=f"child-{self.pid}", daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def running(self):
        return self._process.poll() is None

    @property
    def stderr(self):
        """All that it has written to standard error so far."""
        return Path(self._stderr.name).read_text(errors="replace")

    def readline(self, timeout=30):
        """Return its next line of output, without the newline."""
        __tracebackhide__ = True
        line = self._next(time.monotonic() + timeout, "a line")
        assert line is not None, f"the child's output ended. Its stderr:\n{self.stderr}"
        return line

    def expect(self, text, timeout=30):
        """Skip to the next line that contains `text`, and return it."""
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        while (line := self._next(deadline, repr(text))) is not None:
            if text in line:
                return line
        raise AssertionError(f"the child never printed {text!r}. Its stderr:\n{self.stderr}")

    def readlines(self, timeout=30):
        """Wait for the end of its output, and return the lines not yet read."""
        deadline = time.monotonic() + timeout
        return list(iter(lambda: self._next(deadline, "the end of the output"), None))

    def send(self, line=""):
        try:
            print(line, file=self._process.stdin, flush=True)
        except BrokenPipeError:
            ended = f"the child ended with {self.wait()}. Its stderr:\n{self.stderr}"
            raise AssertionError(ended) from None

    def wait(self, timeout=30):
        """Return its exit status, which is minus the signal's number if one ended it."""
        __tracebackhide__ = True
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout)
        raise AssertionError(f"the child still runs after {timeout} s. Its stderr:\n{self.stderr}")

    def signal(self, number):
        self._process.send_signal(number)

    def terminate(self):
        self.signal(signal.SIGTERM)

    def kill(self):
        """Send SIGKILL, and return once it is dead."""
        self.signal(signal.SIGKILL)
        self._process.wait()

    def pause(self):
        """Send SIGSTOP, and return once it has stopped."""
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self):
        self.signal(signal.SIGCONT)

    def close(self, quiet=False):
        """Kill it and what it forked, and copy its stderr to ours for a failing test's report."""
        if self._stderr.closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._reader.join(5)
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        if not quiet:
            sys.stderr.write(self.stderr)
        self._stderr.close()

    def _read(self):
        with self._process.stdout as output:
            for line in output:
                self._lines.put(line.removesuffix("\n"))
        self._lines.put(None)

    def _next(self, deadline, awaited):
        __tracebackhide__ = True
        with suppress(queue.Empty):
            line = self._lines.get(timeout=max(0, deadline - time.monotonic()))
            if line is None:
                self._lines.put(None)
            return line
        raise AssertionError(f"timed out waiting for {awaited}. The child's stderr:\n{self.stderr}")
