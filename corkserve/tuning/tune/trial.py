"""A real server on loopback, for as long as one trial lasts."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from corkserve.configuration.environment import variable
from corkserve.exceptions import CorkserveException
from corkserve.tuning.bench.client import ServerClient, parse_url
from corkserve.tuning.tune.config_file import environment
from corkserve.tuning.tune.target import TuneTarget

_SERVING = re.compile(r"Serving on http://127\.0\.0\.1:(\d+)\s")
_OPTIONS = (
    "api_server.ssl.enabled=false api_server.metrics.enabled=true runners.metrics.enabled=true "
    "api_server.response_cache_size=null "  # A trial sends the same payloads again and again.
    "api_server.grpc_port=null api_server.metrics.port=null"  # The real server may have them.
)
_STOP_S = 15
_SHOWN_LOG_LINES = 30


class TrialFailure(CorkserveException):
    """A trial's server did not start, or could not answer."""


@contextlib.contextmanager
def trial_server(target: TuneTarget, config: Path) -> Iterator[ServerClient]:
    log = config.with_suffix(".log")
    options = f"{variable('CONFIG_OPTIONS') or ''} {_OPTIONS}"
    # A trial must not run the real server's tasks.
    options += " api_server.tasks.url=" + json.dumps(f"sqlite:///{config.with_suffix('.sqlite')}")
    command = [sys.executable, "-m", "corkserve", "serve", "--host=127.0.0.1", "--port=0"]
    command += [f"--working-dir={target.working_dir}", "--timeout-graceful-shutdown=2"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "--", target.name_in_command],
            env={**environment(config), "CORKSERVE_CONFIG_OPTIONS": options},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        while not (serving := _SERVING.search(log.read_text(errors="replace"))):
            if process.poll() is not None:
                raise TrialFailure(f"The server did not start.\n{log_tail(config)}")
            time.sleep(0.05)
        yield ServerClient(parse_url(f"127.0.0.1:{serving[1]}", target.token)[0])
    finally:
        process.terminate()
        try:
            process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            process.kill()  # Its children end when they see that it has gone.
            process.wait()


def log_tail(config: Path) -> str:
    lines = config.with_suffix(".log").read_text(errors="replace").splitlines()
    return "\n".join(lines[-_SHOWN_LOG_LINES:])
