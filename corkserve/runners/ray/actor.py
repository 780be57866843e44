"""The actor. It holds a port, and keeps one worker process running behind it.

The model is not in the actor's own process, so a worker that crashes or hangs is replaced as on any
host, with its port and its resources kept. Ray starts the actor anew if it or its node is lost.
"""

from __future__ import annotations

import asyncio
import dataclasses
import math
import pickle
import secrets
import shutil
import socket
import time
from typing import NamedTuple

import ray

from corkserve._version import __version__
from corkserve.configuration.environment import SERVER_FOLDER_VARIABLE
from corkserve.observability.logs import FORMAT_VARIABLE, configure_logging, set_log_format
from corkserve.observability.registry import MmapRegistry
from corkserve.runners import pin_files
from corkserve.runners.deployment import METRICS_FOLDER
from corkserve.runners.files import write_atomically
from corkserve.runners.processes import sockets
from corkserve.runners.processes.dead_folders import mark_in_use
from corkserve.runners.processes.launcher import StartFailure
from corkserve.runners.processes.plan import USER_METRICS_FOLDER, USER_METRICS_VARIABLE, ProcessPlan
from corkserve.runners.processes.supervised_process import SupervisedProcess
from corkserve.runners.ray import cleanup
from corkserve.runners.ray.sync import Metrics
from corkserve.runners.rpc.address import Address

_METRICS_GAP_S = 1.0


class ActorStatus(NamedTuple):
    """What an actor reports to the driver."""

    actor_id: str  # It changes with each restart.
    address: Address
    is_ready: bool
    failure: str  # Why its first worker could not start.
    pins: dict[str, str]
    metrics: Metrics | None


class WorkerActor:
    """The Ray actor that supervises one worker."""

    def __init__(self, release: str, pickled_plan: bytes) -> None:
        """These arguments are the same in every release, so that a mismatch can be reported."""
        ip = ray.util.get_node_ip_address()
        if release != __version__:
            raise RuntimeError(
                f"The node {ip} has corkserve {__version__}, and the server {release}. Install the "
                "same release on every node."
            )
        plan: ProcessPlan = pickle.loads(pickled_plan)
        configure_logging(f"ray@{ip}")
        set_log_format(plan.env[FORMAT_VARIABLE])
        folder = self._folder = sockets.make_run_folder()
        self._in_use = mark_in_use(folder)
        self._cleanup = cleanup.start_cleanup(folder)
        for name in (METRICS_FOLDER, USER_METRICS_FOLDER):
            (folder / name).mkdir()
        own = {SERVER_FOLDER_VARIABLE: folder, USER_METRICS_VARIABLE: folder / USER_METRICS_FOLDER}
        plan = dataclasses.replace(plan, env=plan.env | {k: str(v) for k, v in own.items()})
        listener = sockets.listen_tcp(ip, 0, socket.SOMAXCONN)
        self._address = Address(ip, listener.getsockname()[1])
        registry = MmapRegistry(folder / METRICS_FOLDER)
        self._worker = SupervisedProcess(plan, folder, listener, registry)
        self._id = secrets.token_hex(4)
        self._files: dict[str, bytes] = {}
        self._starting: asyncio.Task[None] | None = None
        self._failure = ""
        self._measured_s = -math.inf

    async def poll(self, files: dict[str, bytes], pins: dict[str, str]) -> ActorStatus:
        """Take the server's files, and report. The first time, then start the worker."""
        for name, data in files.items() - self._files.items():
            write_atomically(self._folder / name, data)
        self._files = files
        if self._starting is None:
            pin_files.add(self._folder, pins)
            self._starting = asyncio.create_task(self._start())
        return self._status(with_metrics=time.monotonic() > self._measured_s + _METRICS_GAP_S)

    async def rolling_restart(self, grace_s: float) -> bool:
        return await self._worker.rolling_restart(grace_s)

    async def stop(self, timeout_s: float) -> ActorStatus:
        if self._starting is not None:
            self._starting.cancel()
            await asyncio.wait([self._starting])
        await self._worker.stop(timeout_s)
        last = self._status(with_metrics=True)
        shutil.rmtree(self._folder, ignore_errors=True)
        return last

    async def _start(self) -> None:
        try:
            await self._worker.start()
        except StartFailure as failure:
            self._failure = str(failure)
        self._worker.monitor()

    def _status(self, with_metrics: bool) -> ActorStatus:
        if with_metrics:
            self._measured_s = time.monotonic()
        return ActorStatus(
            self._id,
            self._address,
            self._worker.is_serving,
            self._failure,
            pin_files.read(self._folder),
            Metrics.read(self._folder) if with_metrics else None,
        )
