"""The workers of one runner, as their callers see them."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Hashable
from typing import TYPE_CHECKING, ClassVar

from corkserve.dispatcher.types import Load
from corkserve.exceptions import WorkerLost
from corkserve.observability.logs import log
from corkserve.observability.metrics import CallerMetrics, identity_labels
from corkserve.observability.registry import MmapRegistry
from corkserve.runners.client.connection import Connection, Disconnect
from corkserve.runners.client.method_client import MethodClient
from corkserve.runners.client.reconnector import Dial, Reconnector, dial_unix
from corkserve.runners.client.request import ClientRequest
from corkserve.runners.deployment import Deployment, takes_slot
from corkserve.runners.description import MethodDescription, RunnerDescription
from corkserve.runners.processes import crash_loops
from corkserve.runners.rpc import messages
from corkserve.runners.runtime_overrides import POLL_S, live_settings

if TYPE_CHECKING:
    from corkserve.runners.client.remote_workers import RemoteWorkers

_HANDOVER_S = 1.0  # How long the replacement of a retired worker may take to say `Hello`.


class WorkerPool:
    """Keeps a connection open to each worker. Use it from one event loop."""

    # Grows whenever the workers of any pool change, after which a model may give other answers.
    changes: ClassVar[int] = 0

    def __init__(
        self,
        runner: RunnerDescription,
        deployment: Deployment,
        only: Dial | None = None,
        wants_files: bool = False,
    ) -> None:
        """If `only` is given, it dials the one worker. A service, as a caller, `wants_files`."""
        self.name = runner.name
        self.wants_files = wants_files
        self.settings = deployment.settings.runners[runner.name]
        self.connections: list[Connection] = []  # Those that take requests.
        # Set once all workers have connected. On other hosts they come and go, so one is enough.
        self.all_connected = asyncio.Event()
        self.links = Reconnector(lambda: Connection(self))
        self.paths = deployment.sockets.get(runner.name, ())
        self._dials: dict[Hashable, Dial] = (
            {None: only} if only else {at: functools.partial(dial_unix, at) for at in self.paths}
        )
        self._remote: RemoteWorkers | None = None
        if not self._dials:
            from corkserve.runners.client import remote_workers

            self._remote = remote_workers.RemoteWorkers(deployment, runner.name, self.links)
        self.has_choice = len(self._dials) != 1
        self._is_open = False
        self._tasks: list[asyncio.Task[None]] = []
        self._retired: list[Connection] = []
        self._handover_ends_s = 0.0
        self._wrong_version = ""
        self._runner, self._deployment = runner, deployment
        self._registry: MmapRegistry | None = None
        self.methods = {name: self._client(each) for name, each in runner.methods.items()}
        self._set_sibling_routers()

    @property
    def can_serve(self) -> bool:
        return bool(self.connections) or time.monotonic() < self._handover_ends_s

    def has_requests(self, with_internal: bool) -> bool:
        """In flight or waiting. Probes and mounted apps have internal ones."""
        names = {name for name, method in self.methods.items() if method.has_waiting}
        names.update(*(each.methods_in_flight() for each in (*self.connections, *self._retired)))
        own = {name for name, method in self._runner.methods.items() if not method.is_internal}
        return bool(names if with_internal else names & own)

    def why_not_connected(self) -> str:
        """Why no worker is connected, if known: sentences for /readyz, each after a space."""
        if self._remote is not None:
            return self._remote.problem
        return crash_loops.read(self.paths) + self._wrong_version

    def open(self) -> None:
        if self._is_open:
            return
        self._is_open = True
        if self._remote is None:
            self.links.connect_to(self._dials)
        else:
            self._tasks.append(asyncio.create_task(self._remote.follow()))
        if self._deployment.settings.server.admin_token is not None:
            self._tasks.append(asyncio.create_task(self._poll_overrides()))

    def apply_overrides(self) -> None:
        old, self.settings = self.settings, live_settings(self._deployment, self.name)
        for name, batching in self.settings.methods.items():
            if batching != old.methods[name]:
                self.methods[name].apply_settings(self.settings)
                self._set_sibling_routers()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.links.close()
        for connection in self._retired:
            connection.close()
        if self._registry is not None:
            self._registry.close()

    def fail_all(self, error: BaseException) -> None:
        """Cancel every request that is in flight or waiting, and give it `error`."""
        for method in self.methods.values():
            method.fail_waiting(error)
        for connection in (*self.connections, *self._retired):
            connection.fail_all(error)

    def on_ready(self, connection: Connection) -> None:
        self._wrong_version = ""
        self.connections.append(connection)
        self.connections.sort(key=lambda each: each.peer)  # All callers agree on the first.
        if self.all_connected.is_set():
            WorkerPool.changes += 1
        if len(self.connections) >= len(self._dials):
            self.all_connected.set()
        for method in self.methods.values():
            method.on_connected(connection)

    def on_wrong_version(self, version: int) -> None:
        """A worker on this host was restarted after corkserve was upgraded in place."""
        text = (
            f" A worker of {self.name} speaks link version {version}, and this process version "
            f"{messages.VERSION}. Restart the server, so that all its processes run one release of "
            "corkserve."
        )
        if text != self._wrong_version:  # It is tried again ten times a second.
            self._wrong_version = text
            log.error("%s", text.lstrip())

    def on_closing(self, connection: Connection) -> None:
        if connection not in self.connections:
            return
        self.connections.remove(connection)
        WorkerPool.changes += 1
        for method in self.methods.values():
            method.on_closing(connection)
        if connection.was_retired:
            self._retired = [each for each in self._retired if each.is_open] + [connection]
            self._handover_ends_s = time.monotonic() + _HANDOVER_S

    def on_load(self, connection: Connection, method: str, load: Load) -> None:
        router = self.methods[method].router
        if router is not None and connection in self.connections:
            router.report(connection, load, time.monotonic())

    def on_request_lost(self, request: ClientRequest, disconnect: Disconnect) -> None:
        if request.method:
            self.methods[request.method].recover(request, disconnect)
        else:  # A control request.
            text = f"A worker of {self.name} {disconnect.how} before it answered."
            request.on_error(WorkerLost(text))

    def _client(self, method: MethodDescription) -> MethodClient:
        sends_files = self.wants_files and self._remote is not None  # On one host, a path will do.
        has_choice = self.has_choice and not method.uses_one_worker
        parts = self.name, method, self._deployment, self.connections, has_choice, sends_files
        if method.stateful is not None:
            from corkserve.runners.client.sticky_client import StickyClient

            metrics = self._metrics(method)
            return StickyClient(*parts, is_in_worker=self.wants_files, metrics=metrics)
        return MethodClient(*parts)

    def _metrics(self, method: MethodDescription) -> CallerMetrics:
        self._registry = self._registry or MmapRegistry(self._deployment.metrics_folder)
        labels = identity_labels(self._deployment.service_name, self.name)
        return CallerMetrics(
            self._registry, {**labels, "method_name": method.name, **method.labels}
        )

    def _set_sibling_routers(self) -> None:
        if self._deployment.threads[self.name] == 1:  # Then one method's batch delays all others.
            methods = [each for each in self._runner.methods.values() if not each.is_internal]
            names = [each.name for each in methods if takes_slot(each, self.settings)]
            routers = [router for name in names if (router := self.methods[name].router)]
            for router in routers:
                router.share_workers_with([other for other in routers if other is not router])

    async def _poll_overrides(self) -> None:
        while True:
            self.apply_overrides()
            await asyncio.sleep(POLL_S)
