"""`corkserve.serve()`: runs `corkserve serve` as a child of the caller's process.

A socket joins the two. The child writes its URL to it, or why it could not start, and stops when
the socket closes, so that it never outlives its caller.
"""

from __future__ import annotations

import atexit
import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from typing_extensions import Self

from corkserve.configuration import arguments
from corkserve.exceptions import (
    CorkserveException,
    ImportServiceError,
    StateException,
    UnsupportedFeature,
)

_BOOT = "from corkserve.cli.as_child import main; main()"
_INSIDE_VARIABLE = "_CORKSERVE_STARTED_FROM_PYTHON"


class Server:
    """A running server. It stops with `stop`, with its `with` block, or with this process."""

    url: str

    def __init__(self, words: list[str], env: dict[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *words],
                env=os.environ | env | {_INSIDE_VARIABLE: "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the caller's to handle.
            )
        atexit.register(self.stop)

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def start(self) -> None:
        """Accepted for BentoML's sake: it has started already."""

    def stop(self) -> None:
        """Answer the requests under way, run the shutdown hooks, and wait for the end."""
        self._process.terminate()
        self._process.wait()
        self._socket.close()
        atexit.unregister(self.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _wait_until_ready(self) -> None:
        with self._socket.makefile() as reader:
            report = json.loads(reader.readline() or "{}")
        if "url" not in report:
            self._process.wait()
            raise CorkserveException(report.get("error", "The server ended while starting."))
        url = report["url"]  # An address to listen on is not always one to connect to.
        self.url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def serve(
    bento: Any = ".",
    server_type: str = "http",
    *,
    production: bool = True,
    reload: bool = False,
    blocking: bool = False,
    args: Mapping[str, Any] | None = None,
    **flags: Any,
) -> Server:
    """Start a server, and return once it is ready, or with `blocking` once it has stopped.

    `bento` is a target of `corkserve serve`, or a service that a module defines. `args` are for
    `use_arguments`. Other keywords are that command's flags, such as `port=0`.
    """
    if _INSIDE_VARIABLE in os.environ:
        raise StateException(
            "The server imports this module, which calls serve() again. Put the call under "
            '`if __name__ == "__main__":`.'
        )
    if server_type != "http":
        raise UnsupportedFeature(f"server_type={server_type!r} is not supported. See grpc_port.")
    target, env = _target_of(bento)
    # The server's processes must make the same service of the module as this one has.
    is_imported = hasattr(bento, "__corkserve__")
    known = arguments.current_arguments() if is_imported else arguments.given_arguments()
    env |= arguments.as_variable(known | arguments.checked(args, "args"))
    words = ["--reload"] * reload + ["--development"] * (not production)
    for name, value in flags.items():
        if value is not None:
            values = value if isinstance(value, list | tuple) else [value]
            words += [f"--{name.replace('_', '-')}={each}" for each in values]
    server = Server([*words, "--", target], env)
    try:
        server._wait_until_ready()
        if blocking and server._process.wait():
            raise CorkserveException("The server failed. Its log has the cause.")
    except BaseException:
        server.stop()
        raise
    if blocking:
        server.stop()
    return server


def _target_of(bento: Any) -> tuple[str, dict[str, str]]:
    """The target, and the variables with which another process can import it."""
    if not hasattr(bento, "__corkserve__"):
        if isinstance(bento, type):
            raise ImportServiceError(f"{bento.__name__} has no @corkserve.service.")
        return str(getattr(bento, "tag", bento)), {}
    # Its own module comes first. Others are listed as their imports ended, so that one which
    # only imported the service comes after the one that made it.
    names = [bento.__module__, *(name for name in sys.modules if name != "__main__"), "__main__"]
    for module in map(sys.modules.get, names):
        members = vars(module) if isinstance(module, ModuleType) else {}
        attribute = next((name for name, value in members.items() if value is bento), None)
        if attribute and members.get("__file__"):
            file, spec = Path(members["__file__"]).absolute(), members.get("__spec__")
            name = spec.name if spec else file.stem
            root = file.parents[name.count(".") + (file.stem == "__init__")]
            path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(root)]))
            return f"{name}:{attribute}", {"PYTHONPATH": path}
    raise ImportServiceError(
        f"Workers import the service, so {bento!r} must be defined at the top level of a file. "
        "Move it there, or run it in this process with to_asgi()."
    )
