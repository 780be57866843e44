"""A PostgreSQL of the test's own, which listens only on a Unix socket in its folder."""

import glob
import itertools
import os
import shutil
import subprocess
import tempfile

import pytest


class PostgreSQL:
    def __enter__(self):
        found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb") or [""])
        if not found:
            pytest.fail("This test needs the Debian package postgresql.")
        self._programs = os.path.dirname(os.path.realpath(found))
        self._user = "nobody" if os.getuid() == 0 else None  # It refuses to run as root.
        self._folder = tempfile.mkdtemp(prefix="postgresql-")
        self._numbers = itertools.count()
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-D", "data", "-U", "tests", "-A", "trust", "--no-sync", "--no-locale")
        self.start()
        return self

    def start(self):
        options = f"-h '' -k {self._folder}"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def crash(self):
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def new_database(self):
        name = f"tasks{next(self._numbers)}"
        self._run("createdb", "-h", self._folder, "-U", "tests", name)
        return f"postgresql://tests@/{name}?host={self._folder}"

    def _run(self, program, *arguments):
        command = [os.path.join(self._programs, program), *arguments]
        subprocess.run(
            command, cwd=self._folder, user=self._user, stdout=subprocess.DEVNULL, check=True
        )

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)
