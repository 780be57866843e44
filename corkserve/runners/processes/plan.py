"""What the supervisor is to run. Plain data: it never imports the user's code, or any of ours."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class ProcessPlan:
    name: str
    # A pickled function, which the child calls with its `Control`.
    entry: bytes
    env: dict[str, str] = field(default_factory=dict)
    socket_path: str | None = None  # Where a worker listens. None: it shares the HTTP port.
    stop_rank: int = 0  # Lower ranks stop first: callers before what they call.
    labels: dict[str, str] = field(default_factory=dict)  # Of its restart counter.


@dataclass(frozen=True)
class Plan:
    host: str
    port: int
    backlog: int
    scheme: str
    grace_s: float
    processes: list[ProcessPlan]
    metrics_folder: Path
    summary: list[str]  # Printed under the URL once all is ready.
    log_format: str
    keeps_planner: bool  # Deployment hooks may have started things that have to live on.
