"""Gives a runner its command: the hooks that start, stop and probe it, and the app to mount."""

from __future__ import annotations

import dataclasses
import inspect
import weakref
from typing import TYPE_CHECKING, Any

from corkserve.framework import probes
from corkserve.framework.commands.command import Command, checked_words
from corkserve.framework.commands.metrics import add_metrics
from corkserve.framework.commands.proxy import pass_on
from corkserve.runners.description import RunnerDescription
from corkserve.runners.worker.current import CurrentWorker, current_worker

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

_commands: weakref.WeakKeyDictionary[CurrentWorker, Command] = weakref.WeakKeyDictionary()


def with_command(runner: RunnerDescription, cmd: Any) -> RunnerDescription:
    """The command runs inside the service's own hooks. `__command__` comes before `cmd`."""
    if cmd is not None:
        checked_words(runner.name, cmd)

    async def start(instance: Any) -> None:
        words = getattr(instance, "__command__", cmd)
        words = words() if callable(words) else words
        worker = _worker()
        command = Command(worker, await words if inspect.isawaitable(words) else words)
        _commands[worker], worker.state["client"] = command, command.client
        try:
            await command.start()
        except BaseException:
            await command.stop()
            raise

    async def is_ready(_instance: Any) -> bool:
        return await _commands[_worker()].is_ready()

    async def edit_metrics(_instance: Any, text: str) -> str:
        return await add_metrics(_commands[_worker()], text)

    runner = dataclasses.replace(
        runner,
        on_startup=[*runner.on_startup, start],
        on_shutdown=[lambda _: _commands[_worker()].stop(), *runner.on_shutdown],
    )
    return probes.with_probes(
        runner, {probes.IS_COMMAND_READY: is_ready, probes.METRICS: edit_metrics}
    )


async def proxy(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] != "lifespan":
        await pass_on(_commands[_worker()], scope, receive, send)


def _worker() -> CurrentWorker:
    worker = current_worker()
    assert worker is not None
    return worker
