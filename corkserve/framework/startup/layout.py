"""Turns an application and its settings into a deployment, which says where each worker runs.

Every check that needs no loaded model is made here, before anything starts.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from corkserve.configuration import arguments
from corkserve.configuration.resolve import resolve
from corkserve.configuration.scope import match_name
from corkserve.configuration.settings import MonitoringSettings, Settings
from corkserve.dispatcher import CorkDispatcher
from corkserve.exceptions import ConfigurationError
from corkserve.framework import snapshots
from corkserve.framework.application import Application
from corkserve.framework.startup.serve_options import SINGLE_HOST, Flags, ServerRole
from corkserve.observability.findings import diagnose
from corkserve.observability.logs import log, set_log_format
from corkserve.observability.otel import config
from corkserve.runners import hardware
from corkserve.runners.deployment import Deployment, batch_policy, is_merged
from corkserve.runners.description import RunnerDescription
from corkserve.runners.placement import Environment, Placement, place_anywhere
from corkserve.runners.rpc.credentials import Credentials

if TYPE_CHECKING:
    from corkserve.runners.rpc.address import Address

_FEWEST_AUTO_THREADS, _MOST_AUTO_THREADS = 40, 1024  # Each starts only when it is needed.


@dataclass(frozen=True)
class Layout:
    """A deployment, and the environment of each worker in it."""

    deployment: Deployment
    # Each worker's variables, for each runner that this server starts, callers first.
    environments: Mapping[str, list[Environment]]
    notices: list[str]


def lay_out(
    application: Application,
    flags: Flags,
    folder: Path,
    role: ServerRole = SINGLE_HOST,
    is_test: bool = False,
) -> Layout:
    """Resolve and check the settings, place the workers, and log what the user should know."""
    layout = arrange(application, flags, folder, role)
    deployment, settings = layout.deployment, layout.deployment.settings
    for name in layout.environments:
        _check_monitoring(settings.runners[name].monitoring)
    deployment.metrics_folder.mkdir()
    set_log_format(settings.server.log_format)
    for notice in layout.notices:
        log.warning("%s", notice)
    for name in layout.environments if role == SINGLE_HOST else ():
        if settings.runners[name].min_workers or settings.runners[name].max_workers:
            log.info("%s: min_workers and max_workers count only on Ray or Kubernetes.", name)
    for finding in diagnose(snapshots.describe(application, deployment)):
        tell = log.warning if finding.severity == "warning" else log.info
        tell("%s: %s %s", finding.method, finding.evidence, finding.fix)
    if application.tasks and deployment.hosted is None:
        from corkserve.framework.tasks.location import with_task_store

        return replace(layout, deployment=with_task_store(application, deployment, is_test))
    return layout


def arrange(
    application: Application, flags: Flags, folder: Path, role: ServerRole = SINGLE_HOST
) -> Layout:
    """`lay_out`, with nothing written or logged."""
    hosted = _hosted(application, role)
    if hosted is None:
        application.check_routes()
    resolved = resolve(application.declared(), flags, may_grow=application.has_model_control)
    settings, runners = resolved.settings, application.runners
    tops = [hosted] if hosted else [application.entry, *application.peers]
    if application.has_model_control:
        tops.remove(application.entry)
    remotes = _remotes(application, role, hosted)
    started = {runner.name for top in tops for runner in _started(top, remotes)}
    is_on_ray = role.ray_address is not None

    placement = Placement(hardware.usable_cpus(), hardware.gpus, os.environ)
    environments, workers = {}, {}
    for runner in runners:
        is_here = runner.name in started and not is_on_ray
        place = placement.place if is_here else place_anywhere
        placed = place(runner, settings.runners[runner.name])
        workers[runner.name] = len(placed)
        if runner.name in started:
            environments[runner.name] = [
                env | application.environment(runner.name) for env in placed
            ]
    deployment = Deployment(
        application.entry.name,
        settings,
        folder,
        workers,
        threads={runner.name: _threads(runner, settings, workers) for runner in runners},
        service_name=application.shown_name,
        peers=frozenset(runner.name for runner in application.peers),
        sockets={
            name: tuple(str(folder / f"{n}.{i}.sock") for i in range(workers[name]))
            for n, name in enumerate(() if is_on_ray else environments)
        },
        remotes=remotes,
        is_on_ray=is_on_ray,
        hosted=hosted.name if hosted else None,
        credentials=_credentials(is_on_ray, bool(hosted or remotes)),
        model_versions={model.runner: str(model.version) for model in application.models},
    )
    for route in (*application.routes, *application.openai_routes):
        route.make_codec()
    for runner in runners:
        _check_policies(runner, deployment)
    notices = [*application.notices, *arguments.notices(), *resolved.notices, *placement.warnings]
    return Layout(deployment, environments, [*notices, *config.check(settings.server)])


def _hosted(application: Application, role: ServerRole) -> RunnerDescription | None:
    if role.runner_name is not None:
        return _find(application, role.runner_name, "--runner-name")
    if role.service_name is None or role.service_name.lower() == application.shown_name.lower():
        return None
    # This is how BentoML starts a dependency. Here it gets no HTTP routes.
    named = _find(application, role.service_name, "--service-name")
    return None if named is application.entry else named


def _remotes(
    application: Application,
    role: ServerRole,
    hosted: RunnerDescription | None,
) -> dict[str, tuple[Address, ...]]:
    """Every server may be given the same addresses, and takes those of its own dependencies."""
    callees = application.callees_of(hosted) if hosted else application.runners
    below = {runner.name for runner in callees}
    remotes: dict[str, tuple[Address, ...]] = {}
    for written, address in role.depends:
        name = _find(application, written, "--depends").name
        if name in below and address not in remotes.get(name, ()):
            remotes[name] = (*remotes.get(name, ()), address)
    return remotes


def _started(
    runner: RunnerDescription, remotes: Mapping[str, object]
) -> Iterator[RunnerDescription]:
    if runner.name not in remotes:
        yield runner
        for dependency in runner.dependencies:
            yield from _started(dependency, remotes)


def _find(application: Application, written: str, flag: str) -> RunnerDescription:
    runners = {runner.name: runner for runner in application.runners}
    if (name := match_name(written, runners)) is None:
        raise ConfigurationError(
            f"{flag} names {written!r}, but {application.shown_name} has no such service or "
            f"runner. Use one of: {', '.join(runners)}."
        )
    return runners[name]


def _credentials(is_on_ray: bool, is_split: bool) -> Credentials | None:
    if is_on_ray:
        return Credentials.generate()
    return Credentials.from_environment() if is_split else None


def _threads(runner: RunnerDescription, settings: Settings, workers: Mapping[str, int]) -> int:
    threads = settings.runners[runner.name].threads
    if threads != "auto":
        return threads
    # Have enough callers to fill each worker's next batch while its last one runs.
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


def _check_monitoring(monitoring: MonitoringSettings) -> None:
    is_default = monitoring.type == "default" and not monitoring.options["log_config_file"]
    if monitoring.enabled and not is_default:
        from corkserve.framework.monitors.registry import check_settings

        check_settings(monitoring)
