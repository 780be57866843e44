"""Supervises one process, and restarts it when it exits or hangs.

Only one process starts at a time: the first, or one for a crash or a rolling restart. Each stays
in `_alive` from launch to exit, so any task here can be cancelled and `stop` still finds it.
"""

from __future__ import annotations

import asyncio
import functools
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from corkserve.observability.logs import log
from corkserve.observability.registry import MmapRegistry
from corkserve.observability.restarts import RestartMetrics
from corkserve.runners.processes import crash_loops, start_failures
from corkserve.runners.processes.launcher import LocalProcess, StartFailure
from corkserve.runners.processes.plan import ProcessPlan

_FIRST_DELAY_S = 0.1
# A process that loads and then dies may only have been sent a bad input, so it is restarted soon.
_LONGEST_DELAY_AFTER_CRASH_S = 1.0
_LONGEST_DELAY_AFTER_FAILED_START_S = 30.0
_STEADY_S = 10.0  # A process that has served this long is replaced at once.
_CRASH_LOOP = 3  # This many failures in a row are reported as a crash loop.
_WATCHDOG_CHECK_S = 0.25
HOOKS_S = 5.0  # The time that shutdown hooks get, even if draining has used up the grace period.


class SupervisedProcess:
    """One process of the plan, and each process that replaces it."""

    def __init__(
        self,
        plan: ProcessPlan,
        run_folder: Path,
        listener: socket.socket | None = None,
        registry: MmapRegistry | None = None,  # Counts its restarts.
    ) -> None:
        self.plan = plan
        self.report: Any = None  # What the last process to become ready has reported.
        self.restart_failure: StartFailure | None = None  # Until a process is ready again.
        self.is_dropped = False  # It only finishes what it was sent, and is then stopped.
        self._launch = functools.partial(LocalProcess.start, plan, listener, run_folder)
        self._restarts = RestartMetrics(registry, plan.labels) if registry else None
        self._alive: set[LocalProcess] = set()  # Also those that are starting or retiring.
        self._serving: LocalProcess | None = None
        self._is_serving = asyncio.Event()
        self._serving_since_s = 0.0
        self._start_lock = asyncio.Lock()
        self._monitoring: asyncio.Task[None] | None = None
        self._is_stopped = False

    @property
    def is_serving(self) -> bool:
        return self._serving is not None

    @property
    def has_started(self) -> bool:
        """Whether a process has ever been ready."""
        return self._serving_since_s > 0

    async def start(self, on_launched: Callable[[], object] | None = None) -> object:
        """Start a process, and return what it reports once it is ready. Raises `StartFailure`."""
        async with self._start_lock:
            return await self._start(on_launched)

    def monitor(self) -> None:
        """From now until `stop`, start a process whenever there is none or it has hung."""
        if not self._is_stopped:
            self._monitoring = asyncio.create_task(self._restart_on_exit())

    async def rolling_restart(self, grace_s: float) -> bool:
        """Start a new process, and then stop the old one. Returns False if the new one failed."""
        async with self._start_lock:
            if self.is_dropped:
                return True
            old = self._serving
            try:
                await self._start()
            except StartFailure as failure:
                if self._is_stopped:  # Its model was unloaded meanwhile.
                    return True
                kept = f"\nThe old {self.plan.name} keeps serving." if self._serving else ""
                log.error("%s%s", failure, kept)
                return False
        if old is not None:
            await self._stop(old, grace_s + HOOKS_S)
        return True

    def restart_workers(self) -> None:
        """Ask the process to do a rolling restart of the workers that it manages."""
        if self._serving is not None:
            self._serving.restart_workers()

    async def stop(self, timeout_s: float) -> None:
        self._is_stopped = True
        if self._monitoring is not None:
            self._monitoring.cancel()
            await asyncio.wait([self._monitoring])
        await asyncio.gather(*(self._stop(process, timeout_s) for process in list(self._alive)))

    def kill(self) -> None:
        if self._monitoring is not None:
            self._monitoring.cancel()
        for process in self._alive:
            process.kill()

    async def _start(self, on_launched: Callable[[], object] | None = None) -> object:
        if self._is_stopped:
            raise StartFailure(f"{self.plan.name} has been stopped.")
        try:
            process = await self._launch()
        except OSError as error:  # Out of memory, processes or descriptors, which may pass.
            self._report_start("could not be launched")
            raise StartFailure(f"{self.plan.name} could not be launched: {error}.") from None
        self._alive.add(process)
        if self._is_stopped:  # That happened during the launch, which `stop` could not see.
            process.kill()
        if on_launched is not None:
            on_launched()
        try:
            report = await process.ready()
        except StartFailure as failure:
            self._report_start(failure.cause)
            await process.ended()
            self._alive.discard(process)
            raise
        self._serving, self._serving_since_s = process, time.monotonic()
        self.report, self.restart_failure = report, None
        self._report_start(None)
        self._is_serving.set()
        return report

    def _report_start(self, cause: str | None) -> None:
        if self.plan.socket_path is not None and not self._is_stopped:
            start_failures.write(self.plan.socket_path, cause)

    async def _restart_on_exit(self) -> None:
        deaths = 0
        if self._serving is None:
            await self._restart(_LONGEST_DELAY_AFTER_CRASH_S, deaths)
        while (process := self._serving) is not None:
            how = await self._watch(process, lambda: process is self._serving)
            if process is not self._serving:  # A rolling restart has replaced it.
                continue
            self._serving = None
            self._is_serving.clear()
            deaths = 1 if time.monotonic() - self._serving_since_s > _STEADY_S else deaths + 1
            delay_s = _delay_s(deaths - 1, _LONGEST_DELAY_AFTER_CRASH_S)
            crash_loop = self._report_crash_loop(deaths)
            log.error("%s %s.%s Starting another%s.", self.plan.name, how, crash_loop, _in(delay_s))
            await self._restart(delay_s, deaths)

    async def _restart(self, delay_s: float, deaths: int) -> None:
        failures = 0
        while True:
            await within(delay_s, self._is_serving.wait())  # A rolling restart ends the wait.
            async with self._start_lock:
                if self._serving is not None:
                    return
                if self._restarts is not None:
                    self._restarts.count()
                try:
                    await self._start()
                except StartFailure as failure:
                    self.restart_failure = failure
                    failures += 1
                    delay_s = _delay_s(failures + 2, _LONGEST_DELAY_AFTER_FAILED_START_S)
                    crash_loop = self._report_crash_loop(deaths + failures)
                    log.error("%s\nTrying again%s.%s", failure, _in(delay_s), crash_loop)
                else:
                    log.info("%s is ready again.", self.plan.name)
                    return

    def _report_crash_loop(self, in_a_row: int) -> str:
        text = f" {self.plan.name} is in a crash loop: it has failed {in_a_row} times in a row."
        text = text if in_a_row >= _CRASH_LOOP else ""
        if self.plan.socket_path is not None:
            crash_loops.write(self.plan.socket_path, text)
        return text

    async def _watch(
        self, process: LocalProcess, is_current: Callable[[], bool] = lambda: True
    ) -> str:
        """Wait for it to exit while `is_current()`, kill it if it hangs, and say how it ended."""
        hung = ""
        while is_current():
            if await within(_WATCHDOG_CHECK_S, process.ended()):
                self._alive.discard(process)
                return hung or await process.ended()
            if process.is_hung():
                hung = "hung for longer than batch_timeout_s, and was killed"
                process.kill()
        return ""

    async def _stop(self, process: LocalProcess, timeout_s: float) -> None:
        process.stop()
        if not await within(timeout_s, self._watch(process)):
            log.warning("%s outlasted timeout_graceful_shutdown, and is killed.", self.plan.name)
            process.kill()
            await self._watch(process)


async def start_all(processes: Sequence[SupervisedProcess], patience_s: float = 0) -> None:
    """Raises `StartFailure`. With `patience_s`, it names all that fail so soon after the first."""
    failures: dict[str, str] = {}  # One for each runner.

    async def start(process: SupervisedProcess) -> None:
        try:
            await process.start()
        except StartFailure as failure:
            failure.socket_path = process.plan.socket_path
            failures.setdefault(process.plan.name.rpartition(":")[0], str(failure))
            raise
        process.monitor()  # At once, since the others may need it to start or to drain.

    tasks = [asyncio.ensure_future(start(process)) for process in processes]
    try:
        if tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        # An API server is ready only with all workers, so it is not waited for.
        if workers := [t for t, each in zip(tasks, processes, strict=True) if each.plan.is_worker]:
            await asyncio.wait(workers, timeout=patience_s)
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    if patience_s and failures:
        named = (
            text if text.startswith(f"{name}:") else f"{name}: {text}"
            for name, text in sorted(failures.items())
        )
        raise StartFailure("\n".join(named))
    for result in results:
        if isinstance(result, Exception):
            raise result


async def within(timeout_s: float, work: Awaitable[object]) -> bool:
    """Return whether `work` ended in time. Before 3.12, `wait_for` can swallow a cancellation."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=timeout_s)
        return task.done()
    finally:
        task.cancel()


def _delay_s(failures: int, longest_s: float) -> float:
    return min(_FIRST_DELAY_S * 2.0 ** min(failures - 1, 20), longest_s) if failures else 0.0


def _in(delay_s: float) -> str:
    return f" in {delay_s:g} s" if delay_s else ""
