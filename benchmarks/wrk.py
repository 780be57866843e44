"""Closed-loop load from wrk, for rates that a Python client would limit."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from corkserve.tuning.load import Payload

_SCRIPT = Path(__file__).with_name("wrk.lua")


def run(port: int, request: Payload, *, connections: int, seconds: int) -> dict[str, float]:
    """Successful requests a second and the median latency. Failures count only as `errors`."""
    if not shutil.which("wrk"):
        raise SystemExit("The benchmarks need wrk. On Debian or Ubuntu: apt-get install wrk")
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", f"-s{_SCRIPT}"]
    for name, value in request.headers.items():
        command += ["-H", f"{name}: {value}"]
    with tempfile.NamedTemporaryFile() as body:
        body.write(request.body)
        body.flush()
        command += [f"http://127.0.0.1:{port}{request.path}", "--", body.name]
        summary = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    return {
        "per_s": (summary["replies"] - summary["failed"]) / summary["duration_us"] * 1e6,
        "median_ms": summary["median_us"] / 1000,
        "errors": summary["failed"] + summary["socket_errors"],
    }
