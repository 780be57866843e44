"""The hooks with which a service answers /readyz, /livez and /metrics for itself.

Each is an internal async method, so it takes no slot and does not queue behind the model.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from corkserve.runners.description import MethodDescription, RunnerDescription

IS_READY, IS_ALIVE, METRICS = "__is_ready__", "__is_alive__", "__metrics__"
ARE_REMOTES_READY = "__are_remotes_ready__"  # The services that it reaches by URL.
IS_COMMAND_READY = "__is_command_ready__"

Hook = Callable[..., Any]  # Takes the instance first. Sync or async.


def with_probes(runner: RunnerDescription, hooks: Mapping[str, Hook]) -> RunnerDescription:
    methods = {name: _describe(name, hook) for name, hook in hooks.items()}
    return dataclasses.replace(runner, methods={**runner.methods, **methods})


def _describe(name: str, hook: Hook) -> MethodDescription:
    def bind(instance: Any) -> Callable[..., Any]:
        import asyncio  # Only a worker binds, and the planner starts sooner without it.

        running: asyncio.Future[Any] | None = None

        async def ask(arguments: tuple[Any, ...] = ()) -> Any:
            nonlocal running
            if inspect.iscoroutinefunction(hook):
                result = hook(instance, *arguments)
            else:
                # Run one at a time, so a hook that hangs does not take a thread for every probe.
                while running is not None and not running.done():
                    await asyncio.wait([running])
                running = asyncio.ensure_future(asyncio.to_thread(hook, instance, *arguments))
                result = await asyncio.shield(running)
            result = await result if inspect.isawaitable(result) else result
            return result if name == METRICS else bool(result)

        return ask

    return MethodDescription(name, bind, is_async=True, is_internal=True)
