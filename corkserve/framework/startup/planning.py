"""The planner: imports the user's code once, and tells the supervisor which processes to run."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from corkserve.configuration.arguments import as_variable, current_arguments
from corkserve.configuration.bundled import BUNDLE_VARIABLE
from corkserve.configuration.environment import (
    DTYPE_VARIABLE,
    GRPC_ADDRESS_VARIABLE,
    HOME_VARIABLES,
    METRICS_ADDRESS_VARIABLE,
    SERVER_FOLDER_VARIABLE,
)
from corkserve.configuration.settings import ServerSettings
from corkserve.exceptions import ConfigurationError, CorkserveException
from corkserve.framework.application import Application
from corkserve.framework.rollouts import why_no_rollouts
from corkserve.framework.startup import startup_report
from corkserve.framework.startup.grpc_checks import check_grpc
from corkserve.framework.startup.layout import Layout, lay_out
from corkserve.framework.startup.process_mains import (
    drive_ray,
    serve_http,
    serve_revised_http,
    serve_runner,
    serve_shipped_folder,
)
from corkserve.framework.startup.serve_options import (
    SINGLE_HOST,
    Flags,
    ModelControl,
    ServerRole,
    Target,
)
from corkserve.framework.startup.targets import find_source, hugging_face_model, load_target, locate
from corkserve.observability.logs import FORMAT_VARIABLE
from corkserve.observability.metrics import identity_labels
from corkserve.runners.deployment import Deployment
from corkserve.runners.description import RunnerDescription
from corkserve.runners.placement import NO_GPUS, Environment, one_workers_share
from corkserve.runners.processes.child import Control
from corkserve.runners.processes.plan import (
    USER_METRICS_FOLDER,
    USER_METRICS_VARIABLE,
    Entry,
    ExtraPort,
    Plan,
    ProcessPlan,
)
from corkserve.runners.ray.plan import RayPlan, ReplicaSetPlan

if TYPE_CHECKING:
    from corkserve.framework.control.revision import ModelSource

_RAY_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Workers' lines name their process themselves, and may be JSON.
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would take SIGTERM for a crash.
}


def run_deployment_hooks(runners: Iterable[RunnerDescription]) -> None:
    for hook in (hook for runner in runners for hook in runner.on_deployment):
        if inspect.iscoroutine(result := hook()):
            import asyncio

            asyncio.run(result)


def report_plan(
    target: Target, flags: Flags, role: ServerRole, models: ModelControl, control: Control
) -> None:
    folder = control.run_folder
    user_metrics = os.environ.get(USER_METRICS_VARIABLE) or str(folder / USER_METRICS_FOLDER)
    os.environ[SERVER_FOLDER_VARIABLE] = str(folder)
    application, source = _load(target, role, models)
    layout = lay_out(application, flags, folder, role)
    if source is None and why_no_rollouts(application, layout.deployment) is None:
        with_rollouts = dataclasses.replace(layout.deployment, has_rollouts=True)
        layout = dataclasses.replace(layout, deployment=with_rollouts)
    server = layout.deployment.settings.server
    extra_ports = [] if layout.deployment.hosted else _extra_ports(application, server)
    imported = dict(os.environ)
    os.chdir(locate(*target).folder if source is None else source.folder)
    started = [runner for runner in application.runners if runner.name in layout.environments]
    run_deployment_hooks(started)
    env = {name: value for name, value in os.environ.items() if imported.get(name) != value}
    env[USER_METRICS_VARIABLE] = user_metrics
    env[SERVER_FOLDER_VARIABLE] = str(folder)
    deployment = layout.deployment
    env[FORMAT_VARIABLE] = server.log_format
    serve, first = functools.partial(serve_http, target, pickle.dumps(deployment)), None
    if source is not None:
        from corkserve.framework.control.revision import Revision

        first = pickle.dumps(Revision(source, deployment, models.mode))
        serve = functools.partial(serve_revised_http, source.folder, first)
    dependencies = None
    if deployment.has_rollouts:
        from corkserve.runners.rollouts.messages import FIRST_REVISION

        first = FIRST_REVISION
        dependencies = {each.name: [d.name for d in each.dependencies] for each in started}
    plan = Plan(
        server=server,
        processes=_api_servers(serve, application, deployment, env),
        metrics_folder=deployment.metrics_folder,
        summary=startup_report.summary(application, deployment),
        keeps_planner=any(runner.on_deployment for runner in started),
        extra_ports=extra_ports,
        start_patience_s=server.traffic.timeout_s if application.peers else 0,
        revision=first,
        dependencies=dependencies,
    )
    if source is not None:
        from corkserve.framework.control.main import plan_controller

        plan.processes.append(plan_controller(source.folder, models, flags, layout, env))
    elif role.ray_address is None:
        plan.processes.extend(_workers(target, layout, env))
    else:
        plan.processes.append(plan_driver(role.ray_address, target, application, layout, env))
    is_over = threading.Event()
    control.ready(is_over.set, plan)
    is_over.wait()


def _extra_ports(application: Application, server: ServerSettings) -> list[ExtraPort]:
    ports = []
    if server.grpc_port is not None:
        check_grpc(application, server)
        ports.append(ExtraPort("gRPC", server.grpc_port, "--grpc-port", GRPC_ADDRESS_VARIABLE))
    if (number := server.metrics.port) is not None:
        if not server.metrics.enabled:
            raise ConfigurationError("--metrics-port needs api_server.metrics.enabled to be true.")
        if number and number in (server.http.port, server.grpc_port):
            raise ConfigurationError("--metrics-port must differ from --port and --grpc-port.")
        ports.append(ExtraPort("Metrics", number, "--metrics-port", METRICS_ADDRESS_VARIABLE))
    return ports


def _load(
    target: Target, role: ServerRole, models: ModelControl
) -> tuple[Application, ModelSource | None]:
    """With a source, the application has no models yet, and the controller loads them."""
    source = None
    if models.is_fixed:
        try:
            return load_target(*target), None
        except CorkserveException:
            # The controller tries every model, and so can name all that fail.
            source = find_source(*target) if role == SINGLE_HOST else None
            if source is None or len(source.names()) < 2:
                raise
    if (source := source or find_source(*target)) is None:
        raise ConfigurationError(
            "--model-control-mode and --exit-on-error are for a Triton model repository, and "
            f"{target.name!r} is none."
        )
    sys.path.insert(0, str(source.folder))
    return source.application([]), source


def _api_servers(
    serve: Entry, application: Application, deployment: Deployment, env: Environment
) -> list[ProcessPlan]:
    # A runner server needs only one, which answers probes and passes connections to workers.
    count = 1 if deployment.hosted else deployment.settings.server.workers
    env = application.environment(deployment.hosted or deployment.name) | env
    labels = identity_labels(deployment.service_name, "api")
    return [ProcessPlan.numbered("api", index, serve, env, labels) for index in range(1, count + 1)]


def _workers(target: Target, layout: Layout, env: Environment) -> Iterable[ProcessPlan]:
    deployment = layout.deployment
    for rank, (name, environments) in enumerate(layout.environments.items(), start=1):
        entry = functools.partial(serve_runner, target, pickle.dumps(deployment), name)
        labels = identity_labels(deployment.service_name, name)
        places = zip(environments, deployment.sockets[name], strict=True)
        for index, (own_env, path) in enumerate(places, start=1):
            plan = ProcessPlan.numbered(name, index, entry, own_env | env, labels)
            yield dataclasses.replace(plan, is_worker=True, socket_path=path, stop_rank=rank)


def plan_driver(
    address: str, target: Target, application: Application, layout: Layout, env: Environment
) -> ProcessPlan:
    """With `--ray`, one driver process starts every runner's workers."""
    deployment = layout.deployment
    folder, module, attribute, is_adapter = locate(*target)
    # Ray copies the target's folder to each node, and starts the worker in it.
    serve: Callable[..., None]
    if hugging_face_model(target.name):
        serve = functools.partial(serve_runner, Target(target.name, Path()))
    elif is_adapter:
        serve = functools.partial(serve_shipped_folder, folder.name)
    else:
        serve = functools.partial(serve_runner, Target(f"{module}:{attribute}", Path()))
    shared, replica_sets = _forwarded_variables(folder) | env, []
    for name, environments in layout.environments.items():
        declared = {key: os.environ[key] for key in application.wanted(name) if key in os.environ}
        replica_sets.append(
            _plan_replica_set(serve, name, deployment, environments[0] | declared | shared)
        )
    ray = RayPlan(address, folder, deployment.settings.server.graceful_shutdown_s, replica_sets)
    own = {name: value for name, value in _RAY_DEFAULTS.items() if name not in os.environ}
    labels = identity_labels(deployment.service_name, "ray")
    plan = ProcessPlan.numbered("ray", 1, functools.partial(drive_ray, ray), own | env, labels)
    return dataclasses.replace(plan, manages_workers=True, stop_rank=1)


def _plan_replica_set(
    serve: Callable[..., None], name: str, deployment: Deployment, env: Environment
) -> ReplicaSetPlan:
    settings, workers = deployment.settings.runners[name], deployment.workers[name]
    fewest = settings.min_workers or min(workers, settings.max_workers or workers)
    most = settings.max_workers or max(workers, fewest)
    if fewest < most and not settings.metrics.enabled:
        raise ConfigurationError(
            f"The workers of {name} cannot follow its load, since its metrics.enabled is false. "
            "Turn that on, or drop min_workers and max_workers."
        )
    if not settings.resources.gpu:  # Ray leaves all of a node's GPUs in view of such an actor.
        env = NO_GPUS | env
    return ReplicaSetPlan(
        name,
        functools.partial(serve, pickle.dumps(deployment), name),
        env,
        identity_labels(deployment.service_name, name),
        one_workers_share(settings.resources, workers),
        workers=min(max(workers, fewest), most),
        min_workers=fewest,
        max_workers=most,
        scale_down_delay_s=settings.scale_down_delay_s,
    )


def _forwarded_variables(shipped_folder: Path) -> Environment:
    """The variables of this host that workers need. Each node has its own for the rest."""
    prefixes = ("OTEL_", BUNDLE_VARIABLE, DTYPE_VARIABLE)
    env = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    env |= as_variable(current_arguments())
    for name in HOME_VARIABLES:
        if written := os.environ.get(name, "").strip():
            home = Path(written).resolve()
            is_shipped = home.is_relative_to(shipped_folder)
            env[name] = str(home.relative_to(shipped_folder)) if is_shipped else written
    return env
