"""The `Application`, to which every supported format is converted."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from corkserve.configuration.conventions import conventions
from corkserve.configuration.declared import Declared
from corkserve.exceptions import ConfigurationError
from corkserve.framework.codecs.base import Codec
from corkserve.framework.task_paths import task_paths
from corkserve.framework.web import Middleware, Mount
from corkserve.observability.metrics import SERVICE_NAMESPACE
from corkserve.runners.description import RunnerDescription, callers_first

if TYPE_CHECKING:
    from corkserve.framework.v2.model import Model

_BUILT_IN_PATHS = ("/livez", "/healthz", "/readyz", "/metrics", "/docs.json", "/schema.json")
# An ensemble's target is a deadline, so by default only `traffic.timeout` may end its requests.
_NO_TARGET = {"batching": {"max_latency_ms": 1e9}}


@dataclass(frozen=True)
class Route:
    """An HTTP path, and the method that a POST to it runs."""

    path: str
    method: str  # A method of the entry runner.
    # Called only where HTTP is spoken, so that workers do not load the validators.
    make_codec: Callable[[], Codec]
    doc: str | None = None
    wants_request: bool = False  # The method is given the HTTP request, through its context.
    is_task: bool = False

    @property
    def task_paths(self) -> dict[str, tuple[str, str]]:
        return task_paths(self.path) if self.is_task else {}


@dataclass(frozen=True)
class Application:
    """All that is served: the runners, and the HTTP routes and models that lead to them."""

    entry: RunnerDescription
    routes: Sequence[Route]
    description: str | None = None
    notices: Sequence[str] = ()
    mounts: Sequence[Mount] = ()  # The entry runner must have been given them: `with_mounts`.
    middleware: Sequence[Middleware] = ()
    metrics_namespace: str = SERVICE_NAMESPACE  # Unless the configuration names one.
    names_runner: bool = True  # Whether request series have a `runner_name` label.
    has_schema: bool = True  # Whether /schema.json is served.
    # For the workers of each runner: variables and their defaults. None: it must be set already.
    variables: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)
    path_prefix: str = ""  # The server's own routes are served under it, as well as at the root.
    # Every runner's tasks, with its name. Only those that are also in `routes` have paths.
    tasks: Sequence[tuple[str, Route]] = ()

    # Served under /v2/models. With none, the methods of `routes` are, once a caller asks.
    models: Sequence[Model] = ()
    # OpenAI's protocol: further routes to methods of `routes`, and the names of their model.
    openai_routes: Sequence[Route] = ()
    openai_models: Sequence[str] = ()
    peers: Sequence[RunnerDescription] = ()  # Runners beside the entry, which `models` name.
    # Its models change while it is served. All runners are `peers`, and the entry only has a name.
    has_model_control: bool = False
    name: str | None = None  # The application's name, if that is not the entry runner's.

    @property
    def shown_name(self) -> str:
        return self.name or self.entry.shown_name or self.entry.name

    def check_routes(self) -> None:
        """This is not done on creation, since the routes of a dependency are never served."""
        if not (self.routes or self.mounts or self.models or self.has_model_control):
            raise ConfigurationError(
                f"{self.entry.name} has nothing to serve. Give it an API method, or mount an app."
            )
        reserved = () if conventions().allows_built_in_paths else _BUILT_IN_PATHS
        owners = {self.path_prefix + path: "corkserve itself" for path in reserved}
        owners |= {route.path: "OpenAI's protocol" for route in self.openai_routes}
        for route in self.routes:
            owners |= {at: f"the task {route.method}" for _, at in route.task_paths.values()}
        for route in self.routes:
            name = f"{self.entry.name}.{route.method}"
            if route.path in owners:
                raise ConfigurationError(
                    f"{name} has the route {route.path}, and so does {owners[route.path]}. "
                    "Give it another with route=."
                )
            if not route.path.isprintable() or set(route.path) & set("{}?#"):
                raise ConfigurationError(
                    f"The route of {name}, {route.path!r}, must be a fixed path. For parameters "
                    "in the path or the query, mount a FastAPI app."
                )
            owners[route.path] = name

    def callees_of(self, runner: RunnerDescription) -> list[RunnerDescription]:
        """The others that its workers may call, directly or not."""
        reached = self.runners if runner.calls_peers else callers_first(runner)
        return [each for each in reached if each is not runner]

    def label_of(self, model: Model) -> str:
        """The `endpoint` label of its requests, which all routes to one method share."""
        routes = self.routes if model.runner == self.entry.name else ()
        return next((r.path for r in reversed(routes) if r.method == model.method), model.endpoint)

    def wanted(self, runner_name: str) -> dict[str, str | None]:
        """The variables that a runner's processes are declared to need."""
        return {**self.variables.get(self.entry.name, {}), **self.variables.get(runner_name, {})}

    def environment(self, runner_name: str) -> dict[str, str]:
        """The defaults of the declared variables that this process does not have."""
        added = {}
        for name, default in self.wanted(runner_name).items():
            if name in os.environ:
                continue
            if default is None:
                raise ConfigurationError(
                    f"The environment variable {name} is in a service's envs, but is not set. "
                    "Set it, or give it a value there."
                )
            added[name] = default
        return added

    @property
    def runners(self) -> list[RunnerDescription]:
        return [runner for top in (self.entry, *self.peers) for runner in callers_first(top)]

    def runner(self, name: str) -> RunnerDescription:
        for runner in self.runners:
            if runner.name == name:
                return runner
        raise ConfigurationError(
            f"{self.shown_name} had a runner named {name!r} when the server started, and has none "
            "in this process. Restart the server, with the same code on every host."
        )

    def hosting(self, runner_name: str) -> Application:
        """The application of a runner server, which has only the pages that every server has."""
        return Application(
            self.runner(runner_name),
            routes=(),
            metrics_namespace=self.metrics_namespace,
            names_runner=self.names_runner,
            has_schema=False,
            name=self.shown_name,
        )

    def declared(self) -> list[Declared]:
        ensembles = [
            Declared(model.runner, {}, {model.method: {}}, "runner", defaults=_NO_TARGET)
            for model in self.models
            if model.steps
        ]
        return [
            Declared(
                runner.name,
                runner.config,
                {name: m.batching for name, m in runner.methods.items() if not m.is_internal},
                runner.kind,
                [name for name, method in runner.methods.items() if method.layout is not None],
                defaults=runner.defaults,
                generators=[n for n, m in runner.methods.items() if m.is_stream and not m.layout],
            )
            for runner in self.runners
        ] + ensembles
