"""`corkserve serve` as the child that `corkserve.serve()` starts, with a socket to its caller."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading

import click

from corkserve import cli


def main() -> None:
    caller = socket.socket(fileno=int(sys.argv[1]))
    caller.set_inheritable(False)

    def report(**fields: str) -> None:
        with contextlib.suppress(OSError):  # Nobody reads those of later starts, with `reload`.
            caller.send(f"{json.dumps(fields)}\n".encode(), socket.MSG_DONTWAIT)

    def stop_with_caller() -> None:
        with contextlib.suppress(OSError):
            caller.recv(1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_caller, name="caller", daemon=True).start()
    try:
        words = ["serve", *sys.argv[2:]]
        cli.main(words, "corkserve", standalone_mode=False, obj=lambda url: report(url=url))
    except click.ClickException as error:
        report(error=error.format_message())
        sys.exit(f"Error: {error.format_message()}")
