"""The supervised process that runs a command. It is ready when that is, and ends as that ends.

It leads the command's session, so all that the command starts ends with it, and with its worker.
"""

from __future__ import annotations

import contextlib
import http.client
import os
import signal
import socket
import subprocess
from collections.abc import Sequence

from corkserve.exceptions import ConfigurationError, CorkserveException
from corkserve.runners.processes.child import Control, die_with_parent
from corkserve.runners.processes.plan import USER_METRICS_VARIABLE

HOST = "127.0.0.1"
POLL_S = 0.1
_PROBE_TIMEOUT_S = 5


def run_command(
    service: str, words: Sequence[str], port: int, health_path: str, control: Control
) -> None:
    subject = f"The command of {service}, {words[0]},"
    with socket.socket() as probe:  # Whoever has the port would pass for the command.
        if probe.connect_ex((HOST, port)) == 0:
            raise ConfigurationError(
                f"{subject} is to listen on port {port}, which is in use. Stop what uses it, or "
                "set http.proxy_port."
            )
    os.environ.pop(USER_METRICS_VARIABLE, None)  # Its metrics are read over HTTP.
    try:
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, preexec_fn=die_with_parent)
    except OSError as error:
        raise ConfigurationError(f"{subject} cannot be run: {error.strerror}.") from None
    while (status := status_of(port, health_path)) >= 400:
        if status == 404:
            raise ConfigurationError(
                f"{subject} has no {health_path}. Set endpoints.livez to a path that it answers."
            )
        with contextlib.suppress(subprocess.TimeoutExpired):
            raise CorkserveException(
                f"{subject} ended with status {process.wait(POLL_S)} before it answered "
                f"{health_path} on port {port}. Its own output is above."
            )
    control.ready(on_stop=process.terminate)
    if (code := process.wait()) < 0:  # Die of the same signal, for the log to name it.
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def status_of(port: int, path: str) -> int:
    """The status of a GET, or 503 if there is no answer."""
    connection = http.client.HTTPConnection(HOST, port, _PROBE_TIMEOUT_S)
    try:
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status
    except (OSError, http.client.HTTPException):
        return 503
    finally:
        connection.close()
