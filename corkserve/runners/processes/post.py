"""One place in the plan, kept filled: a process, and whichever ones replace it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable

from corkserve.observability.logs import log
from corkserve.runners.processes.launcher import Process, StartFailure
from corkserve.runners.processes.plan import ProcessPlan

_FIRST_DELAY_S = 0.1
# A process that loads and then dies may only have been sent a bad input, and others are waiting.
_LONGEST_DELAY_AFTER_CRASH_S = 1.0
_LONGEST_DELAY_AFTER_FAILED_START_S = 30.0
_STEADY_S = 10.0  # A process that has served this long is replaced at once.
_CRASH_LOOP = 3
_PULSE_CHECK_S = 0.25
HOOKS_S = 5.0  # What shutdown hooks get, even when draining has used up the grace period.


class Post:
    def __init__(
        self,
        plan: ProcessPlan,
        launch: Callable[[], Awaitable[Process]],
        on_restart: Callable[[], None] = lambda: None,
    ) -> None:
        self.plan = plan
        self._launch = launch
        self._on_restart = on_restart
        self._alive: set[Process] = set()  # With any that is starting or retiring.
        self._serving: Process | None = None
        self._try_now = asyncio.Event()

    async def fill(self) -> object:
        """Start a process, and return what it reports once it is ready. Raises `StartFailure`."""
        process = await self._launch()
        self._alive.add(process)
        try:
            report = await process.ready()
        except StartFailure:
            await process.ended()
            self._alive.discard(process)
            raise
        self._serving = process
        return report

    async def keep(self) -> None:
        """Replace the process whenever it dies or hangs."""
        deaths = 0
        while True:
            started_s = time.monotonic()
            how = await self._wait_for_death()
            deaths = 1 if time.monotonic() - started_s > _STEADY_S else deaths + 1
            delay_s = _delay_s(deaths - 1, _LONGEST_DELAY_AFTER_CRASH_S)
            loop = f" That is {deaths} in a row: a crash loop." if deaths >= _CRASH_LOOP else ""
            log.error("%s %s.%s Starting another%s.", self.plan.name, how, loop, _in(delay_s))
            await self._refill(delay_s)

    async def renew(self, grace_s: float) -> bool:
        """Start a new process, and only then retire the old one. False if the new one failed."""
        old = self._serving
        if old is None:  # It is being replaced already, and there may be a fix to load.
            self._try_now.set()
            return True
        try:
            await self.fill()
        except StartFailure as failure:
            log.error("%s\nThe old %s keeps serving.", failure, self.plan.name)
            return False
        await self._stop(old, grace_s + HOOKS_S)
        return True

    async def stop(self, timeout_s: float) -> None:
        await asyncio.gather(*(self._stop(process, timeout_s) for process in list(self._alive)))

    def kill(self) -> None:
        for process in self._alive:
            process.kill()

    async def _wait_for_death(self) -> str:
        while True:
            process, hung = self._serving, False
            assert process is not None
            ended = asyncio.ensure_future(process.ended())
            while not ended.done() and process is self._serving:
                await asyncio.wait([ended], timeout=_PULSE_CHECK_S)
                if not ended.done() and process.is_hung():
                    hung = True
                    process.kill()
            if process is self._serving:  # Otherwise `renew` has put another in its place.
                self._alive.discard(process)
                self._serving = None
                return (
                    "hung for longer than batch_timeout_s, and was killed" if hung else await ended
                )

    async def _refill(self, delay_s: float) -> None:
        failures = 0
        while True:
            self._try_now.clear()
            waiting = asyncio.ensure_future(self._try_now.wait())
            try:
                await asyncio.wait([waiting], timeout=delay_s)
            finally:
                waiting.cancel()
            if len(self._alive) > 0:  # A successor from `renew` is loading, and may do.
                delay_s = _PULSE_CHECK_S
                if self._serving is None:
                    continue
                return
            self._on_restart()
            try:
                await self.fill()
            except StartFailure as failure:
                failures += 1
                delay_s = _delay_s(failures + 2, _LONGEST_DELAY_AFTER_FAILED_START_S)
                loop = " This is a crash loop." if failures >= _CRASH_LOOP else ""
                log.error("%s\nTrying again%s.%s", failure, _in(delay_s), loop)
            else:
                log.info("%s is ready again.", self.plan.name)
                return

    async def _stop(self, process: Process, timeout_s: float) -> None:
        process.stop()
        try:
            await asyncio.wait_for(process.ended(), timeout_s)
        except asyncio.TimeoutError:
            log.warning("%s outlasted timeout_graceful_shutdown, and is killed.", self.plan.name)
            process.kill()
            await process.ended()
        self._alive.discard(process)


def _delay_s(failures: int, longest_s: float) -> float:
    return min(_FIRST_DELAY_S * 2.0 ** min(failures - 1, 20), longest_s) if failures else 0.0


def _in(delay_s: float) -> str:
    return f" in {delay_s:g} s" if delay_s else ""
