"""From an application and its settings to the processes that serve it.

Whatever can be found wrong without loading a model is found here, before anything starts.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import math
import os
import pickle
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corkserve.configuration.resolve import resolve
from corkserve.configuration.settings import Settings
from corkserve.dispatcher import CorkDispatcher
from corkserve.exceptions import ConfigurationError
from corkserve.framework import snapshots, startup_report
from corkserve.framework.application import Application
from corkserve.framework.entries import Target, serve_http, serve_runner
from corkserve.framework.targets import load_target, locate
from corkserve.observability.findings import diagnose
from corkserve.observability.logs import FORMAT_VARIABLE, log, set_log_format
from corkserve.observability.meters import identity_labels
from corkserve.observability.otel import choices
from corkserve.runners import hardware
from corkserve.runners.deployment import Deployment, batch_policy, is_merged
from corkserve.runners.description import RunnerDescription
from corkserve.runners.placement import Environment, Placement
from corkserve.runners.processes.child import Control
from corkserve.runners.processes.plan import Plan, ProcessPlan

_METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
# Where all the processes of one server can agree on something, such as what `latest` means.
_FOLDER_VARIABLE = "_CORKSERVE_SERVER_FOLDER"
_FEWEST_AUTO_THREADS, _MOST_AUTO_THREADS = 40, 1024  # Each starts only when it is needed.


@dataclass(frozen=True)
class Layout:
    deployment: Deployment
    environments: Mapping[str, list[Environment]]  # Of each worker of each runner.


def lay_out(application: Application, flags: Mapping[str, tuple[Any, str]], folder: Path) -> Layout:
    """Resolve and check the settings, place the workers, and log what the user should know."""
    application.check_routes()
    resolved = resolve(application.declared(), flags)
    settings, runners = resolved.settings, application.runners
    placement = Placement(hardware.usable_cpus(), hardware.gpu_count, os.environ)
    environments = {
        runner.name: [
            placed | application.environment(runner.name)
            for placed in placement.place(runner, settings.runners[runner.name])
        ]
        for runner in runners
    }
    workers = {name: len(each) for name, each in environments.items()}
    (folder / "metrics").mkdir()
    deployment = Deployment(
        application.entry.name,
        settings,
        sockets={
            runner.name: tuple(str(folder / f"{n}.{i}.sock") for i in range(workers[runner.name]))
            for n, runner in enumerate(runners)
        },
        threads={runner.name: _threads(runner, settings, workers) for runner in runners},
        metrics_folder=folder / "metrics",
        service_name=application.shown_name,
        peers=frozenset(runner.name for runner in application.peers),
    )
    for route in application.routes:
        route.make_codec()
    for runner in runners:
        _check_policies(runner, deployment)
    set_log_format(settings.server.log_format)
    telemetry = choices.check(settings.server)
    for notice in (*application.notices, *resolved.notices, *placement.warnings, *telemetry):
        log.warning("%s", notice)
    for finding in diagnose(snapshots.describe(application, deployment)):
        tell = log.warning if finding.severity == "warning" else log.info
        tell("%s: %s %s", finding.method, finding.evidence, finding.fix)
    return Layout(deployment, environments)


def run_deployment_hooks(application: Application) -> None:
    for hook in application.on_deployment:
        if inspect.iscoroutine(result := hook()):
            asyncio.run(result)


def report_plan(
    target: Target, flags: Mapping[str, tuple[Any, str]], folder: Path, control: Control
) -> None:
    """The planner process."""
    inherited = dict(os.environ)
    os.environ[_FOLDER_VARIABLE] = str(folder)
    application = load_target(*target)
    layout = lay_out(application, flags, folder)
    imported = dict(os.environ)
    os.chdir(locate(*target)[0])
    run_deployment_hooks(application)
    env = {name: value for name, value in os.environ.items() if imported.get(name) != value}
    (folder / "user-metrics").mkdir()
    env[_METRICS_VARIABLE] = inherited.get(_METRICS_VARIABLE) or str(folder / "user-metrics")
    env[_FOLDER_VARIABLE] = str(folder)
    env[FORMAT_VARIABLE] = layout.deployment.settings.server.log_format
    is_over = threading.Event()
    control.ready(is_over.set, _plan(target, application, layout, env))
    is_over.wait()


def _plan(target: Target, application: Application, layout: Layout, env: Environment) -> Plan:
    deployment, runners = layout.deployment, application.runners
    server = deployment.settings.server
    processes = [
        ProcessPlan(
            f"api:{index}",
            _entry(serve_http, target, index, deployment),
            application.environment(application.entry.name) | env,
            labels=_labels(deployment, "api", index),
        )
        for index in range(1, server.workers + 1)
    ]
    for rank, runner in enumerate(runners, start=1):
        places = zip(layout.environments[runner.name], deployment.sockets[runner.name], strict=True)
        for index, (own_env, socket_path) in enumerate(places, start=1):
            entry = _entry(serve_runner, target, runner.name, index, deployment)
            name = f"{runner.name}:{index}"
            labels = _labels(deployment, runner.name, index)
            processes.append(ProcessPlan(name, entry, own_env | env, socket_path, rank, labels))
    return Plan(
        host=server.http.host,
        port=server.http.port,
        backlog=server.backlog,
        scheme="https" if server.ssl.enabled else "http",
        grace_s=server.graceful_shutdown_s,
        processes=processes,
        metrics_folder=deployment.metrics_folder,
        summary=startup_report.summary(application, deployment),
        log_format=server.log_format,
        keeps_planner=bool(application.on_deployment),
    )


def _labels(deployment: Deployment, name: str, index: int) -> dict[str, str]:
    return {**identity_labels(deployment.service_name, name), "worker_index": str(index)}


def _entry(function: Any, *arguments: Any) -> bytes:
    # Pickled twice: the settings may name a class of the user's, which can be unpickled only once
    # the target's folder is on the path.
    target, *rest = arguments
    return pickle.dumps(functools.partial(function, target, pickle.dumps(rest)))


def _threads(runner: RunnerDescription, settings: Settings, workers: Mapping[str, int]) -> int:
    threads = settings.runners[runner.name].threads
    if threads != "auto":
        return threads
    # Enough callers to fill each worker's next batch while its last one runs.
    callers = sum(
        2 * workers[callee.name] * settings.runners[callee.name].methods[name].max_batch_size
        for callee in (*runner.dependencies, runner)
        for name, method in callee.methods.items()
        if is_merged(method, settings.runners[callee.name])
    )
    each = math.ceil(callers / workers[runner.name])
    return min(max(each, _FEWEST_AUTO_THREADS), _MOST_AUTO_THREADS)


def _check_policies(runner: RunnerDescription, deployment: Deployment) -> None:
    settings = deployment.settings.runners[runner.name]
    for method in runner.methods.values():
        try:
            CorkDispatcher(batch_policy(method, settings, deployment.threads[runner.name]))
        except ConfigurationError as error:
            raise ConfigurationError(f"{runner.name}.{method.name}: {error}") from None
