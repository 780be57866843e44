"""Holds a model in another process until the test lets it go, so that tests order events.

In the served module, `hold(value)` blocks. In the test:

    with Gate() as gate, serve_source(SOURCE, folder, env=gate.env) as server:
        reply = server.post_later("/predict", {"rows": [1]})
        call = gate.next()      # The model is now inside `hold`.
        assert call.value == [1]
        call.release()
"""

import contextlib
import os
import shutil
import socket
import tempfile
from multiprocessing.connection import Client, Connection
from pathlib import Path

_VARIABLE = "TEST_GATE"
_PATIENCE_S = 90  # Only a failing test waits this long.


def hold(value=None):
    """Shows `value` to the test, and waits. Returns what the test passes to `release`."""
    with Client(os.environ[_VARIABLE]) as line:
        line.send((os.getpid(), value))
        with contextlib.suppress(EOFError):  # The test is over.
            return line.recv()


class Held:
    """One call of `hold`, and the process that made it."""

    def __init__(self, line):
        self._line = line
        self.pid, self.value = line.recv()

    def release(self, reply=None):
        with contextlib.suppress(OSError):  # It was released before, or its process was killed.
            self._line.send(reply)
        self._line.close()


class Gate:
    def __init__(self):
        # Not pytest's folder, whose path may be too long for a socket.
        self._folder = tempfile.mkdtemp(prefix="gate-")
        path = os.path.join(self._folder, "gate")
        self.env = {_VARIABLE: path, "PYTHONPATH": str(Path(__file__).parents[2])}
        self._listener = socket.create_server(path, family=socket.AF_UNIX, backlog=1024)
        self._listener.settimeout(_PATIENCE_S)
        self._held = []

    def next(self):
        """Waits for the next call of `hold`."""
        self._held.append(Held(Connection(self._listener.accept()[0].detach())))
        return self._held[-1]

    def let_through(self, count=1):
        """Releases the next `count` calls as they come, and returns their values."""
        values = []
        for _ in range(count):
            call = self.next()
            values.append(call.value)
            call.release()
        return values

    def release_all(self):
        """Releases every call that `next` has returned."""
        while self._held:
            self._held.pop().release()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release_all()
        self._listener.close()
        shutil.rmtree(self._folder)
