"""One runner's workers on Ray: the set of actors, and the driver's handle on each."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import pickle
import time
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from corkserve._version import __version__
from corkserve.dispatcher.scaling import Autoscaler
from corkserve.observability.logs import log
from corkserve.observability.registry import MmapRegistry
from corkserve.observability.restarts import RestartMetrics
from corkserve.runners import discovery, pin_files
from corkserve.runners.processes.plan import USER_METRICS_VARIABLE, ProcessPlan
from corkserve.runners.processes.supervised_process import HOOKS_S
from corkserve.runners.ray import sync
from corkserve.runners.ray.actor import ActorStatus, WorkerActor
from corkserve.runners.ray.plan import ReplicaSetPlan
from corkserve.runners.ray.sync import MetricsSync
from corkserve.runners.rpc.address import Address

_GIB = 1 << 30
_PLACING_S = 5.0  # An actor that is not heard from by then is taken to be waiting for a node.
_RETRY_S = 5.0
_LAST_STATUS_S = 2.0


class ReplicaSet:
    """Keeps as many actors for one runner as its load needs."""

    def __init__(
        self, plan: ReplicaSetPlan, grace_s: float, folder: Path, registry: MmapRegistry
    ) -> None:
        self.name = plan.name
        self.replicas: list[ReplicaHandle] = []
        self.plan = plan
        self._grace_s = grace_s
        self._start_replica = functools.partial(ReplicaHandle, plan, folder, registry)
        self._stopping: dict[int, asyncio.Task[None]] = {}  # By index, which stays taken meanwhile.
        self._autoscaler = Autoscaler(plan.min_workers, plan.max_workers, plan.scale_down_delay_s)
        self._logged: dict[ReplicaHandle, str] = {}

    @property
    def demand(self) -> tuple[bool, float]:
        return bool(self.plan.resources.gpu), self.plan.resources.cpu or 0

    @property
    def addresses(self) -> list[Address]:
        return [each.address for each in self.replicas if each.address]

    @property
    def is_up(self) -> bool:
        """Whether to start serving, which does not wait for workers that have no node."""
        is_settled = all(each.is_ready or each.is_waiting for each in self.replicas)
        return is_settled and any(each.is_ready for each in self.replicas)

    def resize(self, count: int) -> None:
        self._stopping = {index: task for index, task in self._stopping.items() if not task.done()}
        while len(self.replicas) < count:
            taken = {*self._stopping, *(each.index for each in self.replicas)}
            index = next(n for n in itertools.count(1) if n not in taken)
            self.replicas.append(self._start_replica(index))
        while len(self.replicas) > count:
            spare = min(self.replicas, key=lambda each: (each.is_ready, -each.index))
            self.replicas.remove(spare)
            self._stopping[spare.index] = asyncio.create_task(spare.stop(self._grace_s + HOOKS_S))

    def autoscale(self) -> None:
        load, count = sum(each.load for each in self.replicas), len(self.replicas)
        wanted = self._autoscaler.wanted(load, count, time.monotonic())
        if wanted != count:
            text = "The workers of %s go from %d to %d, for a load of %.2f."
            log.info(text, self.name, count, wanted, load)
            self.resize(wanted)

    def log_problems(self) -> None:
        """Log each problem once."""
        logged, self._logged = self._logged, {}
        for each in self.replicas:
            text = self._waiting_message(each) if each.is_waiting else each.failure
            self._logged[each] = text
            if text and text != logged.get(each):
                (log.warning if each.is_waiting else log.error)("%s", text)

    async def rolling_restart(self) -> bool:
        for each in list(self.replicas):
            if each in self.replicas and not await each.rolling_restart(self._grace_s):
                return False
        return True

    async def stop(self) -> None:
        self.resize(0)
        await asyncio.gather(*self._stopping.values())

    def _waiting_message(self, replica: ReplicaHandle) -> str:
        needs = self.plan.resources
        amounts = {"CPU": needs.cpu, "GPU": needs.gpu, "GiB": (needs.memory or 0) / _GIB}
        listed = ", ".join(f"{amount:.3g} {unit}" for unit, amount in amounts.items() if amount)
        return (
            f"{replica.name} is waiting for Ray to find it a node with {listed} free. If this "
            "lasts, add a node, or lower its resources or workers. `ray status` shows what is free."
        )


class ReplicaHandle:
    """Starts one actor, polls it, and keeps its last status."""

    def __init__(
        self, set_plan: ReplicaSetPlan, folder: Path, registry: MmapRegistry, index: int
    ) -> None:
        plan = ProcessPlan.numbered(
            set_plan.name, index, set_plan.entry, set_plan.env, set_plan.labels
        )
        self._plan = dataclasses.replace(plan, is_worker=True)
        self.name = plan.name
        self.index = index
        self.is_ready = False
        # Set when its worker is first ready. It stays set while Ray cannot reach the actor, since
        # callers may still reach it, and they have heartbeats of their own.
        self.address: Address | None = None
        self.load = 0.0
        self.failure = ""
        self._set_plan = set_plan
        self._folder = folder
        self._restarts = RestartMetrics(registry, plan.labels)
        self._silent_since_s: float | None = time.monotonic()
        self._actor_id = ""
        self._metrics: MetricsSync | None = None
        self._actor = self._start_actor()
        self._polling = asyncio.create_task(self._poll())

    @property
    def is_waiting(self) -> bool:
        """Whether it has long been silent, most likely because no node has room for it."""
        since_s = self._silent_since_s
        return since_s is not None and not self.failure and time.monotonic() > since_s + _PLACING_S

    async def rolling_restart(self, grace_s: float) -> bool:
        with contextlib.suppress(RayError):
            if self._silent_since_s is None:
                return bool(await self._actor.rolling_restart.remote(grace_s))
        return True  # Whichever actor comes next will start a new worker.

    async def stop(self, timeout_s: float) -> None:
        """Let its worker answer what it has accepted, and then end the actor."""
        self._polling.cancel()
        await asyncio.wait([self._polling])
        with contextlib.suppress(RayError, asyncio.TimeoutError):
            if self._silent_since_s is None:
                stopping = self._actor.stop.remote(timeout_s)
                self._on_status(await asyncio.wait_for(stopping, timeout_s + _LAST_STATUS_S))
        ray.kill(self._actor)
        if self._metrics is not None:
            self._metrics.close()

    def _start_actor(self) -> Any:
        """The actor belongs to this process, so Ray ends it however this process ends."""
        resources = self._set_plan.resources
        actor_class = ray.remote(WorkerActor).options(
            num_cpus=resources.cpu,
            num_gpus=resources.gpu,
            memory=resources.memory,
            max_restarts=-1,
            # SPREAD loses fewer workers with a node, but only DEFAULT keeps GPU nodes free.
            scheduling_strategy="SPREAD" if self._set_plan.max_workers > 1 else "DEFAULT",
        )
        return actor_class.remote(__version__, pickle.dumps(self._plan))

    async def _poll(self) -> None:
        while True:
            files, pins = sync.read_files(self._folder), pin_files.read(self._folder)
            try:
                self._on_status(await self._actor.poll.remote(files, pins))
            except ActorUnavailableError:
                if self._silent_since_s is None:
                    log.warning("Ray has lost touch with %s, and will start another.", self.name)
                self._on_unreachable()
            except RayError as error:  # Ray will not restart this actor, or it could not start.
                self._on_unreachable()
                self.failure = f"{self.name} cannot run on Ray. {error}"
                if "No module named 'corkserve" in str(error):  # It fails before its own check.
                    self.failure += "\nInstall this server's release of corkserve on every node."
                ray.kill(self._actor)
                await asyncio.sleep(_RETRY_S)
                self._actor = self._start_actor()
            await asyncio.sleep(discovery.POLL_S)

    def _on_status(self, status: ActorStatus) -> None:
        self._silent_since_s = None
        if self._metrics is None or status.actor_id != self._actor_id:
            if self._metrics is not None:
                self._metrics.close()
                self._restarts.count()
            users_folder = Path(self._plan.env[USER_METRICS_VARIABLE])
            self._metrics = MetricsSync(self._folder, users_folder, status.actor_id)
            self._actor_id, self.address = status.actor_id, None
        pin_files.add(self._folder, status.pins)
        if status.metrics is not None:
            self._metrics.update(status.metrics)
            self.load = status.metrics.load
        self.is_ready = status.is_ready
        if self.address is None and status.is_ready:
            self.address, self.failure = status.address, ""
            log.info("%s is ready on the node %s.", self.name, status.address.host)
        elif self.address is None and status.failure:
            self.failure = (
                f"{status.failure}\nThat was on the node {status.address.host}, in Ray's copy of "
                "the service's folder, which lacks what .gitignore and .rayignore list."
            )

    def _on_unreachable(self) -> None:
        self.is_ready, self.load = False, 0.0
        self._silent_since_s = self._silent_since_s or time.monotonic()
        if self._metrics is not None:
            self._metrics.forget_gauges()
