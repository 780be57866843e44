"""Starts the API servers and the workers, replaces any that die, and stops them in order.

The user's code is first imported by a short-lived planner, which says what to run. So nothing that
the code does on import (threads, CUDA, a crash) can touch this process.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib
import itertools
import pickle
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import cast

from corkserve.observability.logs import log, set_log_format
from corkserve.observability.registry import MmapRegistry
from corkserve.runners import pin_files
from corkserve.runners.processes import sockets
from corkserve.runners.processes.child import Control
from corkserve.runners.processes.dead_folders import remove_dead_folders
from corkserve.runners.processes.launcher import LocalProcess, StartFailure
from corkserve.runners.processes.plan import Plan, ProcessPlan
from corkserve.runners.processes.run_folder import FolderTaken, RunFolder
from corkserve.runners.processes.supervised_process import HOOKS_S, SupervisedProcess, start_all

_STOP_LAST = 1 << 30
_MAINTENANCE_S = 0.25


class Supervisor:
    """Runs the planner, and then every process of its plan."""

    def __init__(
        self, planner: Callable[[Control], None], on_serving: Callable[[str], None] | None = None
    ) -> None:
        """`planner` is the main function of the planner's process. `on_serving` gets the URL."""
        self._on_serving = on_serving
        self._planner = ProcessPlan("corkserve", pickle.dumps(planner), stop_rank=_STOP_LAST)
        self._processes: list[SupervisedProcess] = []
        self._grace_s = 0.0
        self._http: socket.socket | None = None
        self._listeners: dict[str, socket.socket] = {}  # The processes' own, by path.
        self._wants_restart = asyncio.Event()
        self._before_stopping = contextlib.ExitStack()
        self._is_stopping = False

    async def run(
        self, stop: asyncio.Event, on_started: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Serve until `stop` is set. Raises `CorkserveException` if it cannot start or go on."""
        self._is_stopping = False
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(contextlib.closing(RunFolder()))
            serving = asyncio.ensure_future(self._serve(folder, stack, on_started))
            stopping = asyncio.ensure_future(stop.wait())
            maintaining = asyncio.ensure_future(self._maintain(folder))
            stack.callback(maintaining.cancel)  # After draining, which may restart workers.
            try:
                await asyncio.wait(
                    [serving, stopping, maintaining], return_when=asyncio.FIRST_COMPLETED
                )
                if serving.done():
                    self._grace_s = 0.0  # It could not start, so no accepted request can succeed.
                    serving.result()
                if maintaining.done():
                    maintaining.result()
            finally:
                serving.cancel()
                stopping.cancel()
                await asyncio.gather(serving, return_exceptions=True)
                await self._stop_all()

    def rolling_restart(self) -> None:
        """Replace the workers one at a time, so that they load their code and weights again."""
        self._wants_restart.set()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    async def _maintain(self, folder: RunFolder) -> None:
        while True:
            await asyncio.sleep(_MAINTENANCE_S)
            LocalProcess.reap_orphans()
            try:
                folder.restore()
            except FolderTaken:
                self.kill()  # Draining could connect to the new owner's sockets.
                raise
            LocalProcess.restore_files()

    async def _serve(
        self,
        folder: RunFolder,
        stack: contextlib.ExitStack,
        on_started: Callable[[], Awaitable[None]] | None,
    ) -> None:
        plan = await self._plan(folder.path)
        server = plan.server
        set_log_format(server.log_format)
        self._grace_s = server.shutdown_delay_s + server.graceful_shutdown_s
        http = self._http = sockets.listen_tcp(server.http.host, server.http.port, server.backlog)
        stack.enter_context(http)
        url = sockets.url_of(http, server.ssl.enabled)
        summary = [f"Serving on {url}"]
        for port in plan.extra_ports:
            holder = sockets.reserve_port(server.http.host, port.number, port.flag)
            address = sockets.address_of(stack.enter_context(holder))
            summary.append(f"{port.title} on {address}")
            for each in plan.processes:
                each.env[port.variable] = address
        # Each process has a registry. So does this one, and a new worker in a rolling restart.
        folder.add_metrics(plan.metrics_folder, len(plan.processes) + 2)
        registry = stack.enter_context(contextlib.closing(MmapRegistry(plan.metrics_folder)))
        add = functools.partial(self._add, folder, registry)
        processes = [*map(add, plan.processes)]
        if plan.revision is not None:
            from corkserve.runners.revisions.keeper import RevisionKeeper

            remove = functools.partial(self._remove, folder)
            keeper = RevisionKeeper(plan.revision, server, folder, add, remove)
            await keeper.open()
            stack.callback(keeper.close)
        if plan.dependencies is not None:
            from corkserve.runners.rollouts.manager import RolloutManager

            workers = [each for each in processes if each.plan.is_worker]
            manager = RolloutManager(keeper, folder, workers, plan.dependencies)
            await manager.open()
            self._before_stopping.callback(manager.close)  # A stop is no fault of a canary's.
        await start_all(processes, plan.start_patience_s)
        folder.restore()  # This opens the files that they made, to be able to restore them.
        if on_started is not None:
            await on_started()
        log.info("\n".join([*summary, *plan.summary]))
        if self._on_serving is not None:
            self._on_serving(url)
        await asyncio.to_thread(remove_dead_folders, folder.path.parent)  # Start-up is over.
        await self._restart_on_request(folder.path, plan.dependencies is not None)

    def _add(
        self, folder: RunFolder, registry: MmapRegistry, plan: ProcessPlan
    ) -> SupervisedProcess:
        if self._is_stopping:
            raise StartFailure("The server is shutting down.")
        listener = None if plan.manages_workers else self._http
        if plan.socket_path is not None:
            listener = self._listeners[plan.socket_path] = folder.listen(plan.socket_path)
        self._processes.append(process := SupervisedProcess(plan, folder.path, listener, registry))
        return process

    def _remove(self, folder: RunFolder, process: SupervisedProcess) -> None:
        """Forget a process that has been stopped."""
        self._processes = [each for each in self._processes if each is not process]
        if (path := process.plan.socket_path) in self._listeners:
            self._listeners.pop(path).close()
            folder.remove_socket(path)

    async def _plan(self, folder: Path) -> Plan:
        planner = SupervisedProcess(self._planner, folder)
        self._processes.append(planner)
        # The plan holds settings. Their module is imported while this process only waits.
        load = functools.partial(importlib.import_module, "corkserve.configuration.settings")
        plan = cast(Plan, await planner.start(on_launched=load))
        if not plan.keeps_planner:
            planner.kill()
        return plan

    async def _restart_on_request(self, folder: Path, has_rollouts: bool) -> None:
        manager = next((each for each in self._processes if each.plan.manages_workers), None)
        while await self._wants_restart.wait():
            self._wants_restart.clear()
            log.info("Replacing the workers, one at a time.")
            if pins := pin_files.read(folder):
                log.warning(
                    "SIGHUP keeps `latest` at %s. To serve another version, run "
                    "`corkserve rollout start %s`, or restart the server.",
                    ", ".join(pin_files.as_tags(pins)),
                    next(iter(pins)) if len(pins) == 1 else "NAME",
                )
            if manager is not None:
                manager.restart_workers()
                continue
            workers = [process for process in self._processes if process.plan.is_worker]
            if has_rollouts:  # A canary that is still loading may hang, and hold up the rest.
                workers = [process for process in workers if process.has_started]
            for process in sorted(workers, key=lambda process: -process.plan.stop_rank):
                if not await process.rolling_restart(self._grace_s):
                    break
            else:
                log.info("All workers have been replaced.")

    async def _stop_all(self) -> None:
        self._is_stopping = True
        self._before_stopping.close()
        if self._http is not None:
            self._http.close()  # New connections would otherwise wait in its backlog.
        ends_s = time.monotonic() + self._grace_s
        by_rank = sorted(self._processes, key=lambda process: process.plan.stop_rank)
        for _, group in itertools.groupby(by_rank, key=lambda process: process.plan.stop_rank):
            timeout_s = max(ends_s - time.monotonic(), 0) + HOOKS_S
            await asyncio.gather(*(self._stop(process, timeout_s) for process in group))
        self._processes.clear()

    async def _stop(self, process: SupervisedProcess, timeout_s: float) -> None:
        await process.stop(timeout_s)
        if (path := process.plan.socket_path) in self._listeners:
            self._listeners.pop(path).close()  # Those that stop later would wait in its backlog.
