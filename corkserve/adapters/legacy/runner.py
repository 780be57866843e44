"""`Runner`: the handle through which API functions call a `Runnable`.

Making one only records its arguments, since every process of a server imports the module.
"""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from corkserve.adapters.legacy.runnable import Runnable, RunnableMethod, methods_of
from corkserve.adapters.names import checked_name
from corkserve.exceptions import ConfigurationError, StateException, UnsupportedFeature
from corkserve.framework.services.calling import Channel, LocalChannel
from corkserve.observability.logs import log
from corkserve.runners.description import RunnerDescription
from corkserve.runners.worker.current import current_worker

_GPU = "nvidia.com/gpu"


class NotRunning(StateException):
    """A runner was used outside a server. That is the service's fault, so it is a 500."""

    error_code = ConfigurationError.error_code


class Runner:
    """Describes how to run a `Runnable` in workers of its own, and sends requests to them."""

    run: Any  # A function, or a `RunnerMethod` if the runnable has a method of this name.

    def __init__(
        self,
        runnable_class: type[Runnable],
        *,
        runnable_init_params: Mapping[str, Any] | None = None,
        name: str | None = None,
        models: Sequence[Any] | None = None,
        max_batch_size: int | None = None,
        max_latency_ms: float | None = None,
        method_configs: Mapping[str, Mapping[str, Any]] | None = None,
        embedded: bool = False,
        scheduling_strategy: None = None,
    ) -> None:
        """`method_configs` has batching settings by method. `embedded` runs it in its caller."""
        if not (isinstance(runnable_class, type) and issubclass(runnable_class, Runnable)):
            raise ConfigurationError(
                f"Runner takes a subclass of Runnable, not {runnable_class!r}."
            )
        if scheduling_strategy is not None:
            raise UnsupportedFeature(
                "scheduling_strategy is not part of corkserve. Set `workers`, `resources` or "
                "`workers_per_resource` under `runners.<name>` in the configuration."
            )
        self.name = checked_name(name or runnable_class.__name__.strip("_"), "a runner's name")
        self.runnable_class = runnable_class
        self.runnable_init_params = dict(runnable_init_params or {})
        self.models = list(models or ())  # Kept only for the user's code to read.
        self.embedded = embedded
        self._local: Channel | None = None

        methods, configs = methods_of(runnable_class), method_configs or {}
        if not methods:
            raise ConfigurationError(
                f"The runner {self.name} has no methods. Mark one with @Runnable.method, or save "
                "its model with `signatures`."
            )
        for unknown in configs.keys() - methods.keys():
            raise ConfigurationError(
                f"method_configs names {unknown!r}, but {self.name} has only: {', '.join(methods)}."
            )
        shared = _given({"max_batch_size": max_batch_size, "max_latency_ms": max_latency_ms})
        self.runner_methods = [
            RunnerMethod(
                self, key, each, (shared if each.layout else {}) | _given(configs.get(key))
            )
            for key, each in methods.items()
        ]
        by_name = {each.name: each for each in self.runner_methods}
        default = self.runner_methods[0] if len(by_name) == 1 else by_name.get("__call__")
        if default is not None:
            self.run, self.async_run = default.run, default.async_run
            self.async_stream = default.async_stream
        for taken in by_name.keys() & {*vars(self), *vars(Runner)} - {"run", "async_run"}:
            raise ConfigurationError(f"A runner's method cannot be named {taken!r}. Rename it.")
        vars(self).update(by_name)  # An ONNX model's method is `run`: `runner.run.run(rows)`.

    def __getattr__(self, name: str) -> Any:
        methods = ", ".join(each.name for each in vars(self).get("runner_methods", ()))
        raise AttributeError(
            f"The runner has no method {name!r}. Call one of its own, as in "
            f"runner.<method>.run(...): {methods}."
        )

    def __repr__(self) -> str:
        return f"Runner(name={self.name!r})"

    def init_local(self, quiet: bool = False) -> None:
        """Build the runnable in this process, for tests. Its requests are not batched."""
        if self._local is not None:
            raise StateException(f"{self.name} is already initialised. Call destroy() first.")
        if not quiet:
            log.warning("init_local() runs %s in this process, without batching.", self.name)
        self._local = LocalChannel(self._build(), {m.name: m._method for m in self.runner_methods})

    def destroy(self) -> None:
        """Undo `init_local`."""
        self._local = None

    def _build(self) -> Runnable:
        return self.runnable_class(**self.runnable_init_params)

    def _channel(self) -> Channel:
        worker = current_worker()
        if channel := (worker and worker.downstream(self.name)) or self._local:
            return channel
        raise NotRunning(
            f"The runner {self.name} is not running. List it in Service(..., runners=[...]) and "
            "call it from an API function, or call init_local() first."
        )

    @functools.cached_property
    def _description(self) -> RunnerDescription:
        runnable, given = self.runnable_class, self.runnable_init_params.values()
        return RunnerDescription(
            self.name,
            self._build,
            {m.name: m._method.describe(m.name, m._batching) for m in self.runner_methods},
            kind="runner",
            dependencies=[each._description for each in given if isinstance(each, Runner)],
            supports_gpu=_GPU in runnable.SUPPORTED_RESOURCES,
            supports_cpu_threads=bool(runnable.SUPPORTS_CPU_MULTI_THREADING),
        )


def _given(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (settings or {}).items() if value is not None}


class RunnerMethod:
    """One method of a runner, as in `runner.predict.run(rows)`."""

    def __init__(
        self, runner: Runner, name: str, method: RunnableMethod, batching: Mapping[str, Any]
    ) -> None:
        self.runner = runner
        self.name = name
        self._method = method
        self._batching = batching

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method and wait. A generator gives an iterator."""
        channel = self.runner._channel()
        call = channel.stream if self._method.is_stream else channel.call
        return call(self.name, self._method.arguments(args, kwargs))

    async def async_run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._method.is_stream:
            raise TypeError(f"{self.runner.name}.{self.name} is a generator: use async_stream().")
        arguments = self._method.arguments(args, kwargs)
        return await self.runner._channel().call_async(self.name, arguments)

    def async_stream(self, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if not self._method.is_stream:
            raise TypeError(f"{self.runner.name}.{self.name} is not a generator: use async_run().")
        return self.runner._channel().stream_async(self.name, self._method.arguments(args, kwargs))
