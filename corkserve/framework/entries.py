"""Where each kind of process begins. Each imports only what it needs, and the supervisor none."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from corkserve.runners.processes.child import Control


class Target(NamedTuple):
    name: str
    working_dir: Path


def plan(
    target: Target, flags: Mapping[str, tuple[Any, str]], folder: Path, control: Control
) -> None:
    from corkserve.framework.planning import report_plan

    report_plan(target, flags, folder, control)


def serve_http(target: Target, arguments: bytes, control: Control) -> None:
    from corkserve.framework.server.main import run_api_server
    from corkserve.framework.targets import load_target
    from corkserve.runners.processes.child import keep_freed_memory

    keep_freed_memory()
    application = load_target(*target)
    index, deployment = pickle.loads(arguments)
    run_api_server(application, index, deployment, control)


def serve_runner(target: Target, arguments: bytes, control: Control) -> None:
    from corkserve.framework.codecs.limits import adopt_limits
    from corkserve.framework.targets import enter_target
    from corkserve.runners.processes.child import die_with_parent
    from corkserve.runners.worker.main import run_worker

    die_with_parent()
    application = enter_target(*target)
    name, index, deployment = pickle.loads(arguments)
    adopt_limits(deployment.settings.server.limits)  # IO descriptors read their bodies here.
    run_worker(next(r for r in application.runners if r.name == name), index, deployment, control)
