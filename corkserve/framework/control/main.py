"""The controller's process. It keeps nothing that matters, so another can take over at any time."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import os
import pickle
import sys
from pathlib import Path

from corkserve.exceptions import ConfigurationError, CorkserveException
from corkserve.framework.control.controller import Controller, Planner
from corkserve.framework.control.planning import plan_model
from corkserve.framework.control.polling import poll_forever
from corkserve.framework.control.revision import CONTROLLER_SOCKET, Change
from corkserve.framework.startup.layout import Layout
from corkserve.framework.startup.serve_options import SERVE_THE_REST, Flags, ModelControl
from corkserve.observability.logs import log
from corkserve.observability.metrics import identity_labels
from corkserve.runners.placement import Environment
from corkserve.runners.processes.child import Control
from corkserve.runners.processes.plan import ProcessPlan
from corkserve.runners.revisions.messages import LOST, SOCKET, Channel, Follow, ask, serve


def plan_controller(
    folder: Path, options: ModelControl, flags: Flags, layout: Layout, env: Environment
) -> ProcessPlan:
    """`folder` is the source's."""
    planner = functools.partial(plan_model, flags, env, set(layout.notices))
    entry = functools.partial(_main, folder, options, planner)
    labels = identity_labels(layout.deployment.service_name, "controller")
    plan = ProcessPlan.numbered("controller", 1, entry, env, labels)
    return dataclasses.replace(plan, socket_path=str(layout.deployment.folder / CONTROLLER_SOCKET))


def _main(
    folder: Path, options: ModelControl, planner: Planner, _index: int, control: Control
) -> None:
    sys.path.insert(0, str(folder))  # The settings may name a class of the user's.
    asyncio.run(_run(options, planner, control))


async def _run(options: ModelControl, planner: Planner, control: Control) -> None:
    with contextlib.closing(await ask(control.run_folder / SOCKET, Follow())) as supervisor:
        revision = pickle.loads((await supervisor.receive())[1])
    controller = Controller(revision, planner)
    if not revision.is_starting:
        await controller.settle()
    # Before the first loads, since a model may load another as it starts.
    answer = functools.partial(_answer, controller)
    async with await serve(control.listener(), answer) as server:
        if revision.is_starting:
            await _load_first(controller, options)
        control.ready(lambda: os._exit(0))
        if options.mode == "poll":
            await poll_forever(controller, options.poll_s)
        await server.serve_forever()


async def _load_first(controller: Controller, options: ModelControl) -> None:
    is_all = options.mode != "explicit" or "*" in options.models
    names = controller.revision.source.names() if is_all else sorted(set(options.models))
    loads = (controller.load(name, {}) for name in names)
    errors = await asyncio.gather(*loads, return_exceptions=True)
    if failures := "".join(f"\n  {error}" for error in errors if error is not None):
        if options.exits_on_error:
            raise ConfigurationError(f"Some models cannot be loaded.{failures}\n{SERVE_THE_REST}")
        log.error("These models are not served:%s", failures)
    await controller.settle()


async def _answer(
    controller: Controller, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with contextlib.closing(Channel(reader, writer)) as caller, contextlib.suppress(*LOST):
        change: Change = await caller.receive()
        try:
            if change.is_load:
                await controller.load(change.name, change.parameters)
            else:
                await controller.unload(change.name, change.with_needs)
        except CorkserveException as error:
            caller.send(error)
        else:
            caller.send(None)
