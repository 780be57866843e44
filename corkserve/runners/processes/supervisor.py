"""Starts the API servers and the workers, replaces any that die, and stops them in order.

The user's code is first imported by a short-lived planner, which says what to run. So nothing that
it does on import (threads, CUDA, a crash) can touch this process.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import pickle
import shutil
import socket
import time
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any

from corkserve.observability.logs import log
from corkserve.runners.processes import sockets
from corkserve.runners.processes.child import Control
from corkserve.runners.processes.launcher import LocalProcess, Process, StartFailure
from corkserve.runners.processes.plan import Plan, ProcessPlan

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.25, 30.0
_STEADY_S = 30.0  # A process that has lived this long is replaced at once.
_HOOKS_S = 5.0  # What shutdown hooks get, even when draining has used up the grace period.


class Supervisor:
    def __init__(self, planner: Callable[[Path], Callable[[Control], None]]) -> None:
        """`planner` gives, for a run folder, the entry of a process that reports a `Plan`."""
        self._planner = planner
        self._running: dict[Process, ProcessPlan] = {}
        self._grace_s = 0.0
        self._http: socket.socket | None = None

    async def run(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set. Raises `CorkserveException` if the server cannot start."""
        folder = sockets.make_run_folder()
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            serving = asyncio.ensure_future(self._serve(folder, stack))
            stopping = asyncio.ensure_future(stop.wait())
            try:
                await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
                if serving.done():
                    serving.result()
            finally:
                serving.cancel()
                stopping.cancel()
                await asyncio.gather(serving, return_exceptions=True)
                await self._stop_all()

    def kill(self) -> None:
        for process in self._running:
            process.kill()

    async def _serve(self, folder: Path, stack: contextlib.ExitStack) -> None:
        plan = await self._plan(folder)
        self._grace_s = plan.grace_s
        self._http = stack.enter_context(sockets.listen_tcp(plan.host, plan.port, plan.backlog))
        listeners = [
            stack.enter_context(sockets.listen_unix(p.socket_path)) if p.socket_path else self._http
            for p in plan.processes
        ]
        places = list(zip(plan.processes, listeners, strict=True))
        processes = [await self._start(each, listener, folder) for each, listener in places]
        await _all(process.ready() for process in processes)
        log.info(
            "\n  ".join([f"Serving on {sockets.url_of(self._http, plan.scheme)}", *plan.summary])
        )
        await _all(
            self._keep(p, *place, folder) for p, place in zip(processes, places, strict=True)
        )

    async def _plan(self, folder: Path) -> Plan:
        entry = pickle.dumps(self._planner(folder))
        planner = await self._start(
            ProcessPlan("corkserve", entry, stop_rank=1 << 30), None, folder
        )
        plan: Plan = await planner.ready()
        if not plan.keeps_planner:
            planner.kill()
        return plan

    async def _start(
        self, plan: ProcessPlan, listener: socket.socket | None, folder: Path
    ) -> LocalProcess:
        process = await LocalProcess.start(plan, listener, folder)
        self._running[process] = plan
        return process

    async def _keep(
        self, process: LocalProcess, plan: ProcessPlan, listener: socket.socket, folder: Path
    ) -> None:
        delay_s = 0.0
        while True:
            started_s = time.monotonic()
            how = await process.ended()
            del self._running[process]
            _forget_live_gauges(process.pid, plan)
            if time.monotonic() - started_s > _STEADY_S:
                delay_s = 0.0
            log.error("%s %s. Starting another%s.", plan.name, how, _in(delay_s))
            await asyncio.sleep(delay_s)
            delay_s = min(max(2 * delay_s, _FIRST_RETRY_S), _LONGEST_RETRY_S)
            process = await self._start(plan, listener, folder)
            try:
                await process.ready()
                log.info("%s is ready again.", plan.name)
            except StartFailure as failure:
                log.error("%s", failure)

    async def _stop_all(self) -> None:
        if self._http is not None:
            self._http.close()  # Or new connections would wait in its backlog for nobody.
        ends_s = time.monotonic() + self._grace_s
        by_rank = sorted(self._running.items(), key=lambda item: item[1].stop_rank)
        for _, group in itertools.groupby(by_rank, key=lambda item: item[1].stop_rank):
            timeout_s = max(ends_s - time.monotonic(), 0) + _HOOKS_S
            await asyncio.gather(*(_stop(process, plan, timeout_s) for process, plan in group))
        self._running.clear()


async def _stop(process: Process, plan: ProcessPlan, timeout_s: float) -> None:
    process.stop()
    try:
        await asyncio.wait_for(process.ended(), timeout_s)
    except asyncio.TimeoutError:
        log.warning("%s did not stop within timeout_graceful_shutdown, and is killed.", plan.name)
        process.kill()
        await process.ended()


async def _all(works: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Like `gather`, but the first failure ends the others."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _forget_live_gauges(pid: int, plan: ProcessPlan) -> None:
    from prometheus_client import multiprocess

    multiprocess.mark_process_dead(pid, plan.env["PROMETHEUS_MULTIPROC_DIR"])  # type: ignore[no-untyped-call]


def _in(delay_s: float) -> str:
    return f" in {delay_s:g} s" if delay_s else ""
