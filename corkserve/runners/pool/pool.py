"""The workers of one runner, as their callers see them: links, routing, and large requests."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections import Counter
from typing import Any

from corkserve.dispatcher import BatchPolicy, Load, Router
from corkserve.runners.deployment import Deployment, batch_policy
from corkserve.runners.description import MethodDescription, RunnerDescription
from corkserve.runners.link.payload import Payload, pack
from corkserve.runners.pool.connection import Call, Connection
from corkserve.runners.pool.gather import Gather
from corkserve.runners.rows.batcher import Batcher

_RECONNECT_DELAY_S = 0.1


class WorkerPool:
    """Keeps a link open to each worker. Use it from one event loop."""

    def __init__(
        self, runner: RunnerDescription, deployment: Deployment, only_socket: str | None = None
    ) -> None:
        self.name = runner.name
        self.settings = deployment.settings.runners[runner.name]
        self.connections: list[Connection] = []
        self._sockets = deployment.sockets[runner.name] if only_socket is None else (only_socket,)
        self.all_linked = asyncio.Event()  # Has been true at least once.
        self._tasks: list[asyncio.Task[None]] = []
        self.has_choice = len(self._sockets) > 1
        threads = deployment.threads[runner.name]
        self.methods = {
            name: MethodClient(self, method, batch_policy(method, self.settings, threads))
            for name, method in runner.methods.items()
        }

    def open(self) -> None:
        if not self._tasks:
            self._tasks = [asyncio.create_task(self._keep_linked(s)) for s in self._sockets]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep_linked(self, socket_path: str) -> None:
        # The supervisor holds the listening socket, so connecting succeeds even while the worker
        # loads or is replaced. The worker's greeting is what says that it is ready.
        loop = asyncio.get_running_loop()
        make = functools.partial(Connection, self.has_choice, self._on_load)
        while True:
            with contextlib.suppress(OSError):
                _, connection = await loop.create_unix_connection(make, socket_path)
                try:
                    if await connection.is_greeted and not connection.is_lost.is_set():
                        self._add(connection)
                        await connection.is_lost.wait()
                finally:
                    connection.close()
            await asyncio.sleep(_RECONNECT_DELAY_S)

    def _add(self, connection: Connection) -> None:
        connection.on_lost = self._remove
        self.connections.append(connection)
        if len(self.connections) == len(self._sockets):
            self.all_linked.set()
        for method in self.methods.values():
            method.on_linked(connection)

    def _remove(self, connection: Connection) -> None:
        self.connections.remove(connection)
        for method in self.methods.values():
            if method.router is not None:
                method.router.remove(connection)

    def _on_load(self, connection: Connection, method: str, load: Load) -> None:
        router = self.methods[method].router
        if router is not None and connection in self.connections:
            router.report(connection, load, time.monotonic())


class MethodClient:
    """Sends one method's calls, each to the worker that is expected to finish it soonest."""

    def __init__(self, pool: WorkerPool, method: MethodDescription, policy: BatchPolicy) -> None:
        self.router: Router[Connection] | None = Router(policy) if pool.has_choice else None
        self._name = method.name
        self._connections = pool.connections
        self._policy = policy
        label = f"{pool.name}.{method.name}"
        self._batcher = Batcher(label, method.layout) if method.layout else None
        self._waiting: dict[Call, Payload] = {}  # Until any worker is ready.

    def start(self, call: Call, arguments: dict[str, Any], is_plain: bool = False) -> None:
        """Raises, and sends nothing, if the arguments cannot be sent."""
        if self.router is not None and self._batcher is not None:
            call.rows = self._batcher.count(arguments) or 1
            policy = self._policy
            is_large = call.rows > policy.max_batch_size and policy.merge and policy.split_requests
            if is_large and len(self._connections) > 1:
                self._spread(call, arguments, self.router, self._batcher)
                return
        self._send(call, pack(arguments, is_plain))

    def on_linked(self, connection: Connection) -> None:
        if self.router is not None:
            self.router.add(connection)
        waiting, self._waiting = self._waiting, {}
        for call, payload in waiting.items():
            call.on_cancel = None
            self._send(call, payload)

    def _send(self, call: Call, payload: Payload) -> None:
        if not self._connections:
            self._waiting[call] = payload
            call.on_cancel = self._waiting.pop
        elif self.router is None:
            self._connections[0].begin(call, self._name, payload)
        else:
            call.router = self.router
            self.router.pick(call.rows, time.monotonic()).begin(call, self._name, payload)

    def _spread(
        self, call: Call, arguments: dict[str, Any], router: Router[Connection], batcher: Batcher
    ) -> None:
        """Deal out batches' worth of rows, then send each worker its share as one call."""
        now_s, size = time.monotonic(), self._policy.max_batch_size
        shares: Counter[Connection] = Counter()
        for dealt in range(0, call.rows, size):
            rows = min(size, call.rows - dealt)
            shares[router.pick(rows, now_s)] += rows
        payloads, start = [], 0
        try:
            for rows in shares.values():
                payloads.append(pack(batcher.cut(arguments, start, start + rows)))
                start += rows
        except Exception:
            for connection, rows in shares.items():
                router.done(connection, rows)
            raise
        parts = Gather(call, len(shares), batcher).parts
        for part, payload, (connection, rows) in zip(parts, payloads, shares.items(), strict=True):
            part.router, part.rows = router, rows
            connection.begin(part, self._name, payload)
