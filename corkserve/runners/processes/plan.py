"""What the supervisor is to run, as plain data, so that it never imports the user's code."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from corkserve.configuration.settings import ServerSettings
    from corkserve.runners.processes.child import Control

Entry = Callable[[int, "Control"], None]  # A picklable main function, given its process's index.

# Where users' own `prometheus_client` metrics are kept.
USER_METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
USER_METRICS_FOLDER = "user-metrics"
LIVE_CHANGES_FILE = "live-changes"


@dataclass(frozen=True)
class ProcessPlan:
    """One process to start."""

    name: str
    # A pickled function, which the child calls with its `Control`.
    entry: bytes
    env: dict[str, str] = field(default_factory=dict)
    is_worker: bool = False
    manages_workers: bool = False  # Ray's driver: it restarts its workers, and needs no socket.
    socket_path: str | None = None  # Where a worker on the supervisor's host listens.
    stop_rank: int = 0  # Lower ranks stop first: callers before what they call.
    labels: dict[str, str] = field(default_factory=dict)  # Of its restart counter.

    @classmethod
    def numbered(
        cls, name: str, index: int, entry: Entry, env: dict[str, str], labels: dict[str, str]
    ) -> ProcessPlan:
        pickled = pickle.dumps(functools.partial(entry, index))
        return cls(f"{name}:{index}", pickled, env, labels={**labels, "worker_index": str(index)})


@dataclass(frozen=True)
class ExtraPort:
    """A port beside HTTP's. The supervisor reserves it, and each API server listens on it."""

    title: str  # In the log.
    number: int
    flag: str  # That chooses it.
    variable: str  # That tells the API servers its address.


@dataclass(frozen=True)
class Plan:
    """The planner's result: where to listen, and which processes to start."""

    server: ServerSettings
    processes: list[ProcessPlan]
    metrics_folder: Path
    summary: list[str]  # Printed under the URL once all is ready.
    keeps_planner: bool  # Deployment hooks may have started things that have to live on.
    extra_ports: list[ExtraPort] = field(default_factory=list)
    # How long the other workers may go on loading once one has failed, to be named if they fail.
    start_patience_s: float = 0.0
    revision: bytes | None = None  # The first, if its workers will change while it serves.
    # If that is by rollouts: the runners that each runner calls, with callers first.
    dependencies: dict[str, list[str]] | None = None
