"""Writes projects, and runs commands on them."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from click.testing import CliRunner

from corkserve import models
from corkserve.cli import main

FORMAT_1 = Path(__file__).with_name("format_1")  # A home. It is never written again.
UNLOCKED = "python: {lock_packages: false}\n"  # Needs no index.


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = textwrap.dedent(content).encode() if isinstance(content, str) else content
        (folder / name).write_bytes(data)
    return folder


def save_text(tag, text):
    with models.create(tag) as model:
        Path(model.path_of("text")).write_text(text)


def invoke(*words, input=None):
    """In this process."""
    return CliRunner().invoke(main, [*map(str, words)], input=input, catch_exceptions=False)


def error_of(*words):
    """The one sentence that a command fails with."""
    result = invoke(*words)
    assert result.exit_code == 1, result.output
    [line] = result.output.splitlines()
    assert line.startswith("Error: ") and line.endswith(".") and ". " not in line, line
    return line


def run(*words, cwd=None, env=None):
    """In a process of its own."""
    command = [sys.executable, "-m", "corkserve", *map(str, words)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def inside(folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
