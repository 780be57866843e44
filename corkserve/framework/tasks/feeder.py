"""Moves tasks between the store and the request path, in one API server.

One loop does it all in turn, so that what this server holds and what the store says cannot cross:
it stores the outcomes, renews the leases, and claims as many tasks as there is room for.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from corkserve.configuration.settings import TrafficSettings
from corkserve.framework.server.request_path import RequestPath
from corkserve.framework.server.tracker import RequestTracker
from corkserve.framework.tasks.database import Database, StoreUnavailable
from corkserve.framework.tasks.queue import TaskQueue
from corkserve.framework.tasks.run import TaskRun
from corkserve.framework.tasks.store import PENDING, Outcome, TaskStore
from corkserve.observability.logs import log

T = TypeVar("T")

_TICK_S = 1.0  # How soon it learns of what other servers have done.
_LOG_EVERY_S = 60
_READERS = 4


class Feeder:
    """Owns an API server's task store, and a queue for each method that is a task."""

    def __init__(self, path: RequestPath) -> None:
        server = path.deployment.settings.server
        assert server.tasks.url is not None  # `with_task_store` has set it.
        # Tasks have no timeout, and take no place of a live request. They get a quarter as many
        # bytes again, since they can wait on the disk.
        limits = replace(server.limits, queued_bytes=math.ceil(server.limits.queued_bytes / 4))
        traffic = TrafficSettings(timeout_s=math.inf, max_concurrency=None, concurrency=None)
        self._tracker = RequestTracker(replace(server, traffic=traffic, limits=limits))
        queues = [
            TaskQueue(runner_name, route, path, self._tracker, self._on_end)
            for runner_name, route in path.application.tasks
            if runner_name in path.pools
        ]
        self.queues = {queue.name: queue for queue in queues}
        self.store = TaskStore(Database(server.tasks.url), server.tasks, list(self.queues))
        self._tick_s = min(_TICK_S, server.tasks.lease_s / 4)
        self._counts_stored = path.index == 1  # The gauges of all processes are added up.
        self._writer = ThreadPoolExecutor(1, "task-writer")
        self._readers = ThreadPoolExecutor(_READERS, "task-reader")
        self._outcomes: list[tuple[TaskQueue, Outcome]] = []  # Not yet stored.
        self._set_aside: list[tuple[TaskQueue, Outcome]] = []  # The disk had no room for these.
        self._has_work = asyncio.Event()
        self._is_draining = self._is_closed = False
        self._logged_s = -math.inf

    @property
    def in_progress(self) -> int:
        return self._tracker.in_flight

    def wake(self) -> None:
        self._has_work.set()

    def drain(self) -> None:
        """Claim no more tasks."""
        self._is_draining = True

    async def read(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self._call(self._readers, function, *arguments)

    async def write(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self._call(self._writer, function, *arguments)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Afterwards, the tasks that have not ended are pending again, for any server to take."""
        feeding = asyncio.create_task(self._feed())
        try:
            yield
        finally:
            self._is_draining = self._is_closed = True
            self.wake()
            await feeding
            for queue in self.queues.values():
                for task_id in list(queue.runs):
                    queue.cancel(task_id)
                    self._on_end(queue, Outcome(task_id, PENDING))
            with contextlib.suppress(StoreUnavailable):  # Then their leases run out.
                await self._settle()
                await self._settle_set_aside()
            self._readers.shutdown()
            self._writer.shutdown()
            self.store.database.close()

    async def _feed(self) -> None:
        tick_at_s = 0.0
        while not self._is_closed:
            self._has_work.clear()
            try:
                await self._settle()
                if time.monotonic() >= tick_at_s:
                    tick_at_s = time.monotonic() + self._tick_s
                    await self._settle_set_aside()
                    await self._keep_leases()
                await self._claim()
            except Exception as error:
                if not isinstance(error, StoreUnavailable):
                    log.exception("Tasks could not be started or stored.")
                with contextlib.suppress(Exception):  # It may free the room that was missing.
                    await self.write(self.store.expire)
                    await self._keep_leases()
                await asyncio.sleep(self._tick_s)
                continue
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), tick_at_s - time.monotonic())

    def _on_end(self, queue: TaskQueue, outcome: Outcome) -> None:
        if self._is_draining:  # The shutdown has refused it, so it keeps its place.
            outcome = outcome._replace(delay_s=0.0)
        self._outcomes.append((queue, outcome))
        self.wake()

    async def _settle(self) -> None:
        if ended := self._outcomes[:]:
            if not await self._try_to_store(ended):
                self._set_aside += ended
            del self._outcomes[: len(ended)]  # More may have come meanwhile.

    async def _settle_set_aside(self) -> None:
        """The smallest first, so that a result that is too large for the disk holds up no other."""
        self._set_aside.sort(key=lambda each: each[1].size_bytes, reverse=True)
        while self._set_aside and await self._try_to_store(self._set_aside[-1:]):
            self._set_aside.pop()

    async def _try_to_store(self, ended: list[tuple[TaskQueue, Outcome]]) -> bool:
        """False if the disk has no room."""
        try:
            counted = await self.write(self.store.settle, [outcome for _, outcome in ended])
        except StoreUnavailable as error:
            if error.is_full:
                return False
            raise
        queues = {outcome.id: queue for queue, outcome in ended}
        for outcome in counted:
            queue = queues[outcome.id]
            queue.ended.get(outcome.status, queue.interrupted)[0] += 1
        return True

    async def _keep_leases(self) -> None:
        running = {task_id: queue for queue in self.queues.values() for task_id in queue.runs}
        if task_ids := [*running, *(each.id for _, each in self._outcomes + self._set_aside)]:
            for task_id in running.keys() - await self.write(self.store.renew, task_ids):
                running[task_id].cancel(task_id)  # It was canceled, or another server has it.
        if count := await self.write(self.store.free_abandoned):
            log.warning("%d tasks will run again, since the server that had them is gone.", count)
        await self.write(self.store.expire)
        for queue in self.queues.values() if self._counts_stored else ():
            for status, gauge in queue.stored.items():
                gauge[0] = await self.read(self.store.count, queue.name, status)

    async def _claim(self) -> None:
        set_aside_bytes = sum(outcome.size_bytes for _, outcome in self._set_aside)
        for queue in self.queues.values():
            room, free_bytes = queue.room(), self._tracker.free_bytes - set_aside_bytes
            if room > 0 and free_bytes > 0 and not (self._is_draining or self._last_chance()):
                for task in await self.write(self.store.claim, queue.name, room, free_bytes):
                    queue.start(task)
        is_alone = sum(len(queue.runs) for queue in self.queues.values()) == 1
        if is_alone and (run := self._last_chance()) and not (run.has_started or self._is_draining):
            run.start()

    def _last_chance(self) -> TaskRun | None:
        """It runs beside no other task, or it could fail for what the others do to its worker."""
        return next(filter(None, (queue.last_chance for queue in self.queues.values())), None)

    async def _call(
        self, threads: ThreadPoolExecutor, call: Callable[..., T], *arguments: Any
    ) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, call, *arguments)
        except StoreUnavailable as error:
            if time.monotonic() - self._logged_s > _LOG_EVERY_S:
                self._logged_s = time.monotonic()
                log.error("Tasks cannot be kept in %s: %s", self.store.database, error.cause)
            raise
