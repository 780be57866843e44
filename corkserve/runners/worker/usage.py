"""What a worker says of its own process on the status page."""

from __future__ import annotations

import mmap
import os
import resource
import socket
import sys
import time
from collections import deque
from pathlib import Path

from corkserve._version import __version__
from corkserve.observability.snapshot import WorkerStatus

_CPU_WINDOW_S = 5


class WorkerUsage:
    """One worker's identity, CPU time and memory."""

    def __init__(self, runner_name: str, index: int, models: list[str]) -> None:
        self._runner_name, self._index, self._models = runner_name, index, models
        self._started_s = time.monotonic()
        self._cpu_times: deque[tuple[float, float]] = deque(maxlen=_CPU_WINDOW_S)

    def end_second(self) -> None:
        self._cpu_times.append((time.monotonic(), time.process_time()))

    def report(self) -> WorkerStatus:
        (then_s, cpu_s), now_s = self._cpu_times[0], time.monotonic()
        return WorkerStatus(
            self._runner_name,
            self._index,
            "ready",
            host=socket.gethostname(),
            pid=os.getpid(),
            uptime_s=now_s - self._started_s,
            cpu_cores=(time.process_time() - cpu_s) / (now_s - then_s),
            memory_bytes=_resident_bytes(),
            version=__version__,
            models=self._models,
        )


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:  # With no /proc, as on macOS, only the most that there has been is known.
        most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return most if sys.platform == "darwin" else 1024 * most
