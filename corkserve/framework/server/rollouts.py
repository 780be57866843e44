"""Keeps an API server on the supervisor's rollout, and passes commands to the supervisor."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import pickle
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from corkserve.exceptions import CorkserveException, Overloaded
from corkserve.framework.application import Application
from corkserve.framework.server.health import HealthChecker
from corkserve.observability.logs import log
from corkserve.observability.metrics import identity_labels
from corkserve.observability.registry import MmapRegistry, Series
from corkserve.observability.rollouts import SIDES, RestartChange, RolloutStatus, SideMetrics
from corkserve.runners import pin_files
from corkserve.runners.client.pool import WorkerPool
from corkserve.runners.client.request import Starter
from corkserve.runners.deployment import Deployment
from corkserve.runners.revisions.follower import Drain, follow, next_pools
from corkserve.runners.revisions.messages import LOST, ask
from corkserve.runners.rollouts.canary import Canary, SharedMethod
from corkserve.runners.rollouts.messages import (
    SOCKET,
    Command,
    Revision,
    RollBack,
    Rollout,
    Sockets,
)

CATALOG = "corkserve.adapters.store.catalog"
_READY_CHECK_S = 1.0
_DRAIN_CHECK_S = 0.05


class _Switch:
    """A `Starter` whose `start` is that of another, so that it adds no call to a request."""

    def __init__(self, target: Starter) -> None:
        self.start = target.start


class Rollouts:
    """Points each method at the stable workers, or at both sides of a rollout."""

    def __init__(
        self,
        application: Application,
        deployment: Deployment,
        pools: Mapping[str, WorkerPool],
        registry: MmapRegistry,
        revise: Callable[[Application, Deployment, Mapping[str, WorkerPool]], None],
    ) -> None:
        """`revise` is told which workers are the stable ones."""
        self.last: Rollout | None = None
        self.canary: Canary | None = None
        self.started_by: Mapping[str, int] = {}  # For each runner's stable workers, a rollout or 0.
        self._application = application
        self._deployment, self._pools = deployment, dict(pools)
        self._registry, self._revise = registry, revise
        self._switches = {  # Not only the entry's, since a dependency may have tasks.
            (runner, method): _Switch(client)
            for runner, pool in pools.items()
            for method, client in pool.methods.items()
        }
        self._draining: set[WorkerPool] = set()
        self._has_revision = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def starter(self, runner_name: str, method: str) -> Starter:
        return self._switches[runner_name, method]

    def other_pools(self) -> list[WorkerPool]:
        """Those that may have requests, and are not the request path's own."""
        return [*(self.canary.own_pools if self.canary else ()), *self._draining]

    async def begin(self) -> None:
        """Returns on the current workers, which an API server needs if it replaces another."""
        self._spawn(follow(self._deployment.folder, self._switch))
        await self._has_revision.wait()

    async def send(self, command: Command) -> Rollout:
        """Returns once every API server has the change."""
        try:
            path = self._deployment.folder / SOCKET
            with contextlib.closing(await ask(path, command)) as supervisor:
                answer: Rollout | CorkserveException = await supervisor.receive()
        except LOST:
            raise Overloaded("The server is shutting down.", reason="shutting_down") from None
        if isinstance(answer, CorkserveException):
            raise answer
        return answer

    async def status(self, rollout: Rollout, totals: Mapping[Series, list[float]]) -> RolloutStatus:
        """`totals` are those of all registries, with the unnamed series."""
        status = rollout.status(totals)
        status.restart_changes = await asyncio.to_thread(self._restart_changes, rollout)
        return status

    def _restart_changes(self, rollout: Rollout) -> list[RestartChange]:
        names = {tag.partition(":")[0] for tag in rollout.dropped}
        if rollout.is_under_way:
            names -= rollout.asked.versions.keys()
        changes = []
        for name, version in pin_files.read(self._deployment.folder).items():
            if name not in names:
                continue
            # A store that cannot be read must not take the status with it.
            with contextlib.suppress(CorkserveException, OSError):
                ahead = importlib.import_module(CATALOG).ahead_of(name, version)
                newer = [f"{name}:{each}" for each in ahead or ()]
                if newer or ahead is None:
                    is_unwanted = not newer or not rollout.dropped.isdisjoint(newer)
                    changes.append(RestartChange(f"{name}:{version}", newer, is_unwanted))
        return changes

    async def why_canary_is_not_ready(self) -> str | None:
        if self.canary is None:
            return "It is loading."
        return await HealthChecker(self._deployment, self.canary.pools).why_not_ready()

    async def _switch(self, data: bytes) -> Drain:
        revision: Revision = pickle.loads(data)
        rollout, dropped = revision.rollout, set[WorkerPool]()
        if rollout is not None and rollout.state == "serving" and self.canary is not None:
            self.canary.share = rollout.asked.share
        elif rollout is not None:
            dropped = await self._use_stable(revision.sockets, rollout)
            if rollout.state == "serving":
                await self._add_canary(rollout)
        self.last, self.started_by = rollout, revision.started_by
        self._has_revision.set()
        timeout_s = rollout.asked.drain_timeout_s if rollout else 0
        return functools.partial(self._drain, dropped, timeout_s)

    async def _use_stable(self, sockets: Sockets, rollout: Rollout) -> set[WorkerPool]:
        """Send all requests to these workers. Returns the pools that get no more."""
        before = {*self._pools.values(), *(self.canary.own_pools if self.canary else ())}
        if self.canary is not None and rollout.state == "promoted":
            pools = dict(self.canary.pools)
        else:
            pools = await self._pools_at(sockets)
        if self.canary is not None:
            self.canary.end(is_promoted=rollout.state == "promoted")
        self._deployment = dataclasses.replace(self._deployment, sockets=sockets)
        self._pools, self.canary = pools, None
        self._revise(self._application, self._deployment, pools)
        for (runner, method), switch in self._switches.items():
            switch.start = pools[runner].methods[method].start
        self._draining |= (dropped := before - {*pools.values()})
        return dropped

    async def _pools_at(self, sockets: Sockets) -> dict[str, WorkerPool]:
        there = dataclasses.replace(self._deployment, sockets=sockets)
        return await next_pools(self._pools, self._deployment, self._application.runners, there)

    async def _add_canary(self, rollout: Rollout) -> None:
        def roll_back(reason: str) -> None:
            self._spawn(self._roll_back(RollBack(rollout.number, reason)))

        labels = identity_labels(self._deployment.service_name, None)
        labels["rollout"] = str(rollout.number)
        metrics = [SideMetrics(self._registry, {**labels, "side": side}) for side in SIDES]
        pools = await self._pools_at(rollout.sockets)
        canary = self.canary = Canary(rollout.asked, self._pools, pools, metrics, roll_back)
        canary.is_ready = await self.why_canary_is_not_ready() is None
        for runner in (self._application.runner(pool.name) for pool in canary.own_pools):
            # A mounted app may keep a session in its worker, so it moves only with a promotion.
            for name in (name for name, each in runner.methods.items() if not each.is_internal):
                self._switches[runner.name, name].start = SharedMethod(canary, runner, name).start
        self._spawn(self._watch_readiness(canary))

    async def _watch_readiness(self, canary: Canary) -> None:
        while True:
            await asyncio.sleep(_READY_CHECK_S)
            if self.canary is not canary:
                return
            canary.is_ready = await self.why_canary_is_not_ready() is None

    async def _roll_back(self, command: RollBack) -> None:
        with contextlib.suppress(CorkserveException):  # Another API server has come first.
            await self.send(command)

    async def _drain(self, dropped: set[WorkerPool], timeout_s: float) -> None:
        """Neither a stream nor a task has a deadline, and a mounted app's WebSocket may not end."""
        began_s = time.monotonic()
        while True:
            waited_s = time.monotonic() - began_s
            is_late = waited_s > self._deployment.settings.server.traffic.timeout_s
            if not any(pool.has_requests(with_internal=not is_late) for pool in dropped):
                break
            if is_late and not all(pool.can_serve for pool in dropped):  # They may never return.
                break
            if waited_s > timeout_s:
                log.warning("Ending the requests that outlasted --drain-timeout, %g s.", timeout_s)
                break
            await asyncio.sleep(_DRAIN_CHECK_S)
        error = Overloaded("A rollout has replaced this request's worker.", reason="shutting_down")
        for pool in dropped:
            pool.fail_all(error)
            await pool.close()
        self._draining -= dropped

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
