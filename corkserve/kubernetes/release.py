"""Decides what runs on the cluster: a workload for the API server, and one for each runner."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from corkserve.configuration.arguments import given_arguments
from corkserve.configuration.resolve import resolve
from corkserve.configuration.settings import RunnerSettings, ServerSettings, Settings
from corkserve.exceptions import ConfigurationError
from corkserve.framework.application import Application
from corkserve.framework.startup.targets import load_target, locate
from corkserve.kubernetes import names, sizing
from corkserve.kubernetes.overrides import Overrides
from corkserve.runners.deployment import takes_slot
from corkserve.runners.description import RunnerDescription
from corkserve.runners.rpc.credentials import TOKEN_VARIABLE

PORT = 3000  # Of every container. Only the API's Service shows `http.port`, which may be 80.
GRPC_PORT = 8001  # Of the API's container, if `grpc_port` is set.
_VARIABLE_NAME = re.compile(r"[A-Za-z_][-.\w]*", re.ASCII)  # Also fit to be a Secret's key.


@dataclass(frozen=True)
class Workload:
    """The pods of the API server, or of one runner."""

    name: str  # Of its Deployment, its Service and its autoscaler.
    runner: RunnerSettings | None  # None: the API server.
    arguments: Sequence[str]  # Of `corkserve`.
    secrets: Sequence[str]  # Its variables that come from the release's Secret.
    size: sizing.PodSize
    scales_on_load: bool = False
    scales_on_cpu: bool = True  # For the work that the load leaves out.


@dataclass(frozen=True)
class Release:
    """Everything that the manifests of one application are made from."""

    name: str
    image: str
    server: ServerSettings
    overrides: str
    tls_files: Sequence[str]  # The keys of the certificates' Secret, if TLS is on.
    workloads: Sequence[Workload]
    notices: Sequence[str]
    arguments: Mapping[str, Any]  # Those that were given. Their defaults are in the image.

    @property
    def secret_name(self) -> str:
        return f"{self.name}-secrets"

    @property
    def tls_secret_name(self) -> str:
        return f"{self.name}-tls"


def load_for_pods(target: str, working_dir: Path) -> Application:
    # As the API server's pod will see it. What is printed must not depend on this machine's GPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    application = load_target(target, working_dir)
    application.check_routes()
    return application


def plan_release(
    application: Application,
    image: str,
    image_target: str,
    given_name: str | None,
    more_secrets: Sequence[str] = (),
) -> Release:
    """`image_target` is what the containers serve. Each gets the variables in `more_secrets`."""
    resolved = resolve(application.declared())
    settings = resolved.settings
    overrides = Overrides(resolved, application.declared())
    name = names.release_name(given_name, application.shown_name)
    hosts = names.runner_names(name, (runner.name for runner in application.runners))

    def arguments(command: str, callees: Iterable[RunnerDescription], *own: str) -> list[str]:
        scheme = "tls" if settings.server.ssl.enabled else "tcp"
        host = "::" if ":" in settings.server.http.host else "0.0.0.0"
        depends = (
            f"--depends={each.name}={scheme}://{hosts[each.name]}:{PORT}" for each in callees
        )
        return [command, image_target, *own, f"--host={host}", f"--port={PORT}", *depends]

    def secrets(runner: RunnerDescription) -> list[str]:
        required = _required_variables(application, runner.name)
        return list(dict.fromkeys([TOKEN_VARIABLE, *overrides.secrets, *required, *more_secrets]))

    serve_http = arguments("start-http-server", application.runners)
    if (grpc_port := settings.server.grpc_port) is not None:
        if (grpc_port or GRPC_PORT) == (settings.server.http.port or PORT):
            raise ConfigurationError("HTTP and gRPC cannot share a port. Pick another grpc_port.")
        serve_http.append(f"--grpc-port={GRPC_PORT}")
    api_size = sizing.api_size(settings.server)
    workloads = [Workload(name, None, serve_http, secrets(application.entry), api_size)]
    notices = [*application.notices, *resolved.notices]
    for runner in application.runners:
        own = settings.runners[runner.name]
        size = sizing.runner_size(runner, own)
        overrides.fit(runner.name, size)
        notices += sizing.notices(runner, own, size)
        callees = application.callees_of(runner)
        serve = arguments("start-runner-server", callees, f"--runner-name={runner.name}")
        counted = _counted_in_load(runner, settings)
        on_load, on_cpu = any(counted), not (counted and all(counted))
        if on_cpu and size.gpus and size.min_pods < size.max_pods:
            notices.append(
                f"{runner.name} scales on CPU use, which says little of a GPU. To count its "
                "streams and async calls as load, set its traffic.concurrency and keep metrics on."
            )
        host = hosts[runner.name]
        workloads.append(Workload(host, own, serve, secrets(runner), size, on_load, on_cpu))
    notices += _general_notices(settings)
    if application.tasks and not (settings.server.tasks.url or "").startswith("postgres"):
        notices.append(
            "Set api_server.tasks.url to a PostgreSQL database. Otherwise each pod has tasks of "
            "its own, and they are lost with it."
        )
    server = replace(settings.server, shutdown_delay_s=overrides.shutdown_delay_s)
    files = overrides.tls_files
    return Release(
        name, image, server, overrides.as_json(), files, workloads, notices, given_arguments()
    )


def target_in_image(target: str, working_dir: Path) -> str:
    """The image's WORKDIR stands for `working_dir`, so a path must be relative and stay inside."""
    place, colon, attribute = target.partition(":")
    root = working_dir.resolve()
    written = Path(os.path.normpath(root / place))
    for path in (written, written.resolve()):
        if path.is_relative_to(root):
            inside = str(path.relative_to(root))
            was_path = os.sep in place and inside != "." and os.sep not in inside
            is_option_like = inside.startswith("-")
            return f"{'./' if was_path or is_option_like else ''}{inside}{colon}{attribute}"
    raise ConfigurationError(
        f"{place} is outside {root}, which stands for the image's WORKDIR. "
        "Give --working-dir the folder that is copied there."
    )


def check_folder_name(target: str, working_dir: Path, application: Application) -> None:
    location = locate(target, working_dir)
    folder = location.folder
    is_workdir = location.is_adapter and folder == working_dir.resolve()
    if is_workdir and any(model.name == folder.name for model in application.models):
        raise ConfigurationError(
            f"The model is named after its folder, {folder.name}, and the image's WORKDIR may "
            f"have another name. Copy the folder itself into the image, as in `COPY . "
            f"{folder.name}`, and give `{folder.name} --working-dir {folder.parent}`."
        )


def _required_variables(application: Application, runner_name: str) -> Iterator[str]:
    """The `envs` that have no value. Those of the entry service go to every process."""
    for name, default in application.wanted(runner_name).items():
        if default is None:
            if not _VARIABLE_NAME.fullmatch(name):
                raise ConfigurationError(
                    f"{name!r} is in a service's envs, but cannot be a key of a Secret. Name it "
                    "with letters, digits and underscores."
                )
            yield name


def _counted_in_load(runner: RunnerDescription, settings: Settings) -> list[bool]:
    """Whether each method counts in the load. One with no kind of slot needs `concurrency`."""
    own = settings.runners[runner.name]
    methods = (method for method in runner.methods.values() if not method.is_internal)
    is_scraped = settings.server.metrics.enabled and own.metrics.enabled
    has_concurrency = bool(own.traffic.concurrency)
    has_slots = (takes_slot(m, own) or bool(own.methods[m.name].max_sequences) for m in methods)
    return [is_scraped and (has_concurrency or each) for each in has_slots]


def _general_notices(settings: Settings) -> Iterator[str]:
    unsized = [name for name, each in settings.runners.items() if each.resources.memory is None]
    if unsized:
        yield (
            f"resources.memory is not set for {', '.join(unsized)}. Pods that reserve none are the "
            "first to be evicted."
        )
    if settings.server.requires_token and settings.server.metrics.enabled:
        yield "Prometheus must send api_server.auth_token or a key, or the runners will not scale."
    if path := settings.server.api_keys_file:
        yield f"Mount a Secret with the API keys at {path} in every pod, or it will not start."
