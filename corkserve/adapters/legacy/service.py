"""`Service`: API functions in front of runners.

The functions become the methods of an entry runner, which depends on the user's runners.
"""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Callable, Sequence
from types import GenericAlias, SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from corkserve.adapters.legacy.api_function import ApiFunction
from corkserve.adapters.legacy.descriptors.base import IODescriptor
from corkserve.adapters.legacy.runner import Runner
from corkserve.adapters.names import checked_name
from corkserve.configuration.conventions import conventions
from corkserve.exceptions import ConfigurationError
from corkserve.framework.application import Application
from corkserve.framework.context import Context
from corkserve.framework.context_variables import with_variables
from corkserve.framework.mounts import with_mounts
from corkserve.framework.web import WebParts
from corkserve.observability.metrics import API_SERVER_NAMESPACE
from corkserve.runners.description import RunnerDescription, callers_first

if TYPE_CHECKING:
    from starlette.types import ASGIApp

F = TypeVar("F", bound=Callable[..., Any])


class _ServiceType(abc.ABCMeta):
    """In BentoML, what `@service` returns is a `Service` too."""

    def __instancecheck__(cls, value: Any) -> bool:
        if cls is Service and isinstance(value, type) and conventions().has_service_object:
            return "__corkserve__" in vars(value) and not issubclass(value, Service)
        return super().__instancecheck__(value)


class Service(WebParts, metaclass=_ServiceType):
    """A set of API functions, and the runners that they use."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __new__(cls, name: str = "", *_args: Any, cmd: Any = None, **options: Any) -> Any:
        """With `cmd`, it is BentoML's newer class of this name: a service with no code."""
        if cmd is None:
            return super().__new__(cls)
        from corkserve.framework.services.service import service

        config = options.pop("config", None) or {}
        return service(name=name, cmd=cmd, **options, **config)(type("Command", (), {}))

    def __init__(
        self,
        name: str,
        *,
        runners: Sequence[Runner] | None = None,
        models: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        self.name = checked_name(name, "a service's name")
        self.runners = list(dict.fromkeys(runners or ()))
        self.models = list(models or ())  # Kept only for the user's code to read.
        self.apis: dict[str, ApiFunction] = {}
        self._on_startup: list[Callable[[Any], Any]] = []
        self._on_shutdown: list[Callable[[Any], Any]] = []
        self._on_deployment: list[Callable[[], Any]] = []
        for runner in self.runners:
            if not isinstance(runner, Runner):
                raise ConfigurationError(
                    f"The runners of {self.name} must be made by Runner(...) or by a model's "
                    f"to_runner(), but one is {runner!r}."
                )

    def api(
        self,
        input: IODescriptor,
        output: IODescriptor,
        *,
        name: str | None = None,
        doc: str | None = None,
        route: str | None = None,
    ) -> Callable[[F], F]:
        """Serve a function at `POST /<its name>`, or at `route`."""

        def add(function: F) -> F:
            api = ApiFunction(function, input, output, name, doc, route)
            if self.apis.setdefault(api.name, api) is not api:
                raise ConfigurationError(
                    f"{self.name} has two APIs named {api.name!r}. Give one another name=."
                )
            return function

        return add

    def on_startup(self, hook: F) -> F:
        """Run `hook(context)` in each process that runs the API functions, before any request."""
        self._on_startup.append(_with_context(hook))
        return hook

    def on_shutdown(self, hook: F) -> F:
        """Run `hook(context)` in each such process, after the last request."""
        self._on_shutdown.append(_with_context(hook))
        return hook

    def on_deployment(self, hook: F) -> F:
        """Run `hook()` once, before any worker starts."""
        self._on_deployment.append(hook)
        return hook

    @functools.cached_property
    def asgi_app(self) -> ASGIApp:
        """The whole service in this process, for a test client."""
        from corkserve.framework.in_process import InProcessApp

        return InProcessApp(self._application())

    @property
    def __corkserve__(self) -> SimpleNamespace:
        return SimpleNamespace(application=self._application)

    def _application(self) -> Application:
        runners = [runner._description for runner in self.runners if not runner.embedded]
        names = {each.name for runner in runners for each in callers_first(runner)}
        runners_stream = any(m._method.is_stream for r in self.runners for m in r.runner_methods)
        described = [api.describe(runners_stream) for api in self.apis.values()]
        entry = RunnerDescription(
            # A service is often named after its model, as its runner is.
            f"{self.name}-api" if self.name in names else self.name,
            self._start_embedded,
            {method.name: method for method, _ in described},
            dependencies=runners,
            on_deployment=self._on_deployment,
            on_startup=self._on_startup,
            on_shutdown=self._on_shutdown,
            # Sync functions ran on a pool of threads in BentoML, so they are safe to run at once.
            # Naming `workers` lets `api_server.workers` count these processes, as it did there.
            defaults={"threads": "auto", "workers": 1},
            shown_name=self.name,
        )
        return Application(
            with_mounts(with_variables(entry) if self._middleware else entry, self._mounts),
            [route for _, route in described],
            mounts=self._mounts,
            middleware=self._middleware,
            metrics_namespace=API_SERVER_NAMESPACE,
            names_runner=False,
            has_schema=False,
        )

    def _start_embedded(self) -> Service:
        for runner in self.runners:
            if runner.embedded and runner._local is None:
                runner.init_local(quiet=True)
        return self

    def __repr__(self) -> str:
        return f"Service(name={self.name!r})"


def _with_context(hook: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda _: hook(Context()) if inspect.signature(hook).parameters else hook()
