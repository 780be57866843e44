"""Converts a class with `@service` to an `Application` and its runner descriptions."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from corkserve.exceptions import ConfigurationError, UnsupportedFeature
from corkserve.framework import probes
from corkserve.framework.application import Application, Route
from corkserve.framework.services import packaging
from corkserve.framework.services.calls import calls_of
from corkserve.framework.services.dependencies import Dependency
from corkserve.framework.services.hooks import hook_names
from corkserve.framework.services.inspection import members_of
from corkserve.framework.services.leftovers import leftover_notices
from corkserve.framework.services.method import ApiMethod
from corkserve.framework.services.mounting import PENDING_MOUNTS, supply_self
from corkserve.framework.web import Mount, WebParts, clean_prefix
from corkserve.runners.description import RunnerDescription

if TYPE_CHECKING:
    from starlette.types import ASGIApp

T = TypeVar("T")


class ServiceDefinition(WebParts):
    """What `@service` records about a class. It is the class's `__corkserve__` attribute."""

    def __init__(
        self,
        cls: type,
        *,
        name: str | None = None,
        description: str | None = None,
        path_prefix: str | None = None,
        envs: Any = None,
        cmd: Any = None,
        **config: Any,
    ) -> None:
        super().__init__()
        self._decorated = cls
        self._has_own_inner = "inner" in vars(cls)
        self.name = cls.__name__ if name is None else name
        if not (isinstance(self.name, str) and self.name.isprintable() and self.name.strip()):
            raise ConfigurationError(f"The name of {cls.__name__} must be one line of text.")
        if config.pop("service_class", None) is not None:
            raise UnsupportedFeature(f"BentoML's service_class, on {self.name}, is not supported.")
        # For `corkserve build`.
        self.image, self.labels = config.pop("image", None), config.pop("labels", None) or {}
        self.envs = envs or ()
        self._cmd = cmd
        self._has_command = cmd is not None or hasattr(cls, "__command__")
        self.config = config
        self.description = description or (cls.__doc__ and inspect.cleandoc(cls.__doc__))
        self.path_prefix = clean_prefix(path_prefix or "")
        self._variables = packaging.read_envs(self.name, envs or ())
        self._check_constructor()
        for mount in getattr(cls, PENDING_MOUNTS, ()):
            self.mount_asgi_app(*mount)

    @property
    def inner(self) -> type:
        """The class that workers build. `Service.inner = Subclass` replaces it."""
        assigned = None if self._has_own_inner else vars(self._decorated).get("inner")
        return assigned if isinstance(assigned, type) else self._decorated

    @property
    def context(self) -> Any:
        """That of the request that is being served."""
        from corkserve.framework.context import Context

        return Context()

    def all_services(self) -> dict[str, type]:
        """This service, and all that it depends on in its own server, by name."""
        return {each.name: each._decorated for each in (self, *self._with_dependencies())}

    @property
    def apis(self) -> dict[str, ApiMethod]:
        return self._members(ApiMethod)

    @property
    def dependencies(self) -> dict[str, Dependency]:
        return self._members(Dependency)

    def mount_asgi_app(self, app: Any, path: str = "/", name: str | None = None) -> None:
        super().mount_asgi_app(app, f"{self.path_prefix}/{path}", name)

    def to_asgi(self, is_main: bool = True) -> ASGIApp:
        """The whole server as an app for a test client, whose lifespan starts the services.

        `is_main` is accepted for BentoML's sake: the app is always the whole server.
        """
        from corkserve.framework.in_process import InProcessApp

        return InProcessApp(self.application())

    def serve_http(
        self, *, development_mode: bool = False, threaded: bool = False, **flags: Any
    ) -> Any:
        """BentoML's way to `serve` from the service's own file. It blocks, unless `threaded`."""
        from corkserve.framework.startup.from_python import serve

        return serve(
            self._decorated, production=not development_mode, blocking=not threaded, **flags
        )

    def application(self) -> Application:
        entry = self.runner()
        routes = [self._route(name, m) for name, m in self.apis.items() if not m.is_private]
        services = list(dict.fromkeys(self._with_dependencies()))
        return Application(
            entry,
            routes,
            self.description,
            [
                *(n for each in services for n in leftover_notices(each.name, each.inner)),
                *(n for each in services for m in each.apis.values() for n in m.notices()),
            ],
            mounts=self._served_mounts(),
            middleware=self._middleware,
            variables={each.name: each._variables for each in services},
            path_prefix=self.path_prefix,
            tasks=[
                (each.name, each._route(name, method))
                for each in services
                for name, method in each.apis.items()
                if method.is_task and not method.is_stream
            ],
            **self._openai_parts(routes),
        )

    def runner(
        self,
        callers: tuple[ServiceDefinition, ...] = (),
        described: dict[ServiceDefinition, RunnerDescription] | None = None,
    ) -> RunnerDescription:
        """Describes this service. `described` lets several callers share one dependency."""
        if self in callers:
            cycle = " -> ".join(each.name for each in (*callers[callers.index(self) :], self))
            raise ConfigurationError(
                f"Services depend on each other in a cycle: {cycle}. Remove one depends()."
            )
        described = {} if described is None else described
        if self not in described:
            below = [
                each.runner((*callers, self), described) for each in self._local_dependencies()
            ]
            described[self] = self._describe(below)
        return described[self]

    def _route(self, name: str, method: ApiMethod) -> Route:
        return Route(
            self.path_prefix + method.route,
            name,
            method.make_codec,
            inspect.getdoc(method.function),
            method.signature.context_parameter is not None and not method.batchable,
            method.is_task and not method.is_stream,
        )

    def _openai_parts(self, routes: list[Route]) -> dict[str, Any]:
        """The fields of an `Application` for the methods that `corkserve.openai` has marked."""
        members = self._members(object).items()
        marked = {name: m for name, m in members if inspect.getattr_static(m, "__openai__", None)}
        if not marked:
            return {}
        from corkserve.framework.openai.routes import marked_routes, model_names

        models = model_names(self.inner, self.name)
        found = marked_routes(marked, routes, models, self.path_prefix)
        return {"openai_routes": found, "openai_models": models}

    def _describe(self, dependencies: list[RunnerDescription]) -> RunnerDescription:
        runner = RunnerDescription(
            self.name,
            self.inner,
            {
                name: m.describe(
                    self.path_prefix + m.route, calls_of(self.inner, name, self.dependencies)
                )
                for name, m in self.apis.items()
            },
            self.config,
            dependencies=dependencies,
            on_deployment=[getattr(self.inner, n) for n in hook_names(self.inner, "deployment")],
            on_startup=[*map(operator.methodcaller, hook_names(self.inner, "startup"))],
            on_shutdown=[*map(operator.methodcaller, hook_names(self.inner, "shutdown"))],
        )
        if self._middleware:
            from corkserve.framework.context_variables import with_variables

            runner = with_variables(runner)
        if self._has_command:
            from corkserve.framework.commands.description import with_command

            runner = with_command(runner, self._cmd)
        if mounts := self._served_mounts():
            from corkserve.framework.mounts import with_mounts

            for mount in mounts:
                supply_self(self.inner, mount.app)
            runner = with_mounts(runner, mounts)
        return probes.with_probes(runner, self._probe_hooks())

    def _served_mounts(self) -> list[Mount]:
        """A command comes last, and gets what no other route has."""
        if not self._has_command:
            return self._mounts
        from corkserve.framework.commands.description import proxy

        return [*self._mounts, Mount(proxy, self.path_prefix)]

    def _probe_hooks(self) -> dict[str, probes.Hook]:
        names = probes.IS_READY, probes.IS_ALIVE, probes.METRICS
        hooks = {name: getattr(self.inner, name) for name in names if hasattr(self.inner, name)}
        remotes = [each for each in self.dependencies.values() if each.url]

        async def are_remotes_ready(_instance: Any) -> bool:
            return all([await each.remote.is_ready() for each in remotes])

        return hooks | ({probes.ARE_REMOTES_READY: are_remotes_ready} if remotes else {})

    def _local_dependencies(self) -> list[ServiceDefinition]:
        local = (each for each in self.dependencies.values() if each.url is None)
        return list(dict.fromkeys(each.on.__corkserve__ for each in local))

    def _with_dependencies(self) -> Iterator[ServiceDefinition]:
        for each in self._local_dependencies():
            yield from each._with_dependencies()
        yield self

    def _members(self, kind: type[T]) -> dict[str, T]:
        members = members_of(self.inner)
        for name, member in members.items():
            if kind is ApiMethod and _hides_api(member):
                raise ConfigurationError(
                    f"{self.name}.{name} has another decorator above @api, which hides it. Put "
                    "@api on top, and not on a static or class method."
                )
        return {name: member for name, member in members.items() if isinstance(member, kind)}

    def _check_constructor(self) -> None:
        try:
            inspect.signature(self.inner).bind()
        except TypeError as error:
            raise ConfigurationError(
                f"Workers build {self.name} with no arguments, but its __init__ is {error}. Give "
                "each parameter a default."
            ) from None
        except ValueError:  # A built-in base class, whose signature cannot be read.
            pass


def _hides_api(member: Any) -> bool:
    while inspect.isfunction(member) or isinstance(member, (staticmethod, classmethod)):
        member = getattr(member, "__wrapped__", None)
        if isinstance(member, ApiMethod):
            return True
    return False
