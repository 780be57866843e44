"""The workers of one runner, as their callers see them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Sequence

from corkserve.dispatcher.records import Load
from corkserve.exceptions import WorkerLost
from corkserve.runners.deployment import Deployment, takes_slot
from corkserve.runners.description import RunnerDescription
from corkserve.runners.live import POLL_S, live_settings
from corkserve.runners.pool.call import Call
from corkserve.runners.pool.connection import Connection
from corkserve.runners.pool.method import MethodClient

# Opens a link to one worker, given a function that makes the caller's end.
Dial = Callable[[Callable[[], Connection]], Awaitable[Connection]]

_RECONNECT_DELAY_S = 0.1
_HANDOVER_S = 1.0  # How long a retired worker's successor may take to greet.


class WorkerPool:
    """Keeps a link open to each worker. Use it from one event loop."""

    def __init__(
        self, runner: RunnerDescription, deployment: Deployment, dials: Sequence[Dial] | None = None
    ) -> None:
        self.name = runner.name
        self.settings = deployment.settings.runners[runner.name]
        self.connections: list[Connection] = []  # Those that take calls.
        self.all_linked = asyncio.Event()  # Has been true at least once.
        self._dials = dials or [
            functools.partial(_dial_unix, path) for path in deployment.sockets[runner.name]
        ]
        self.has_choice = len(self._dials) > 1
        self._tasks: list[asyncio.Task[None]] = []
        self._retired: list[Connection] = []
        self._handover_ends_s = 0.0
        self.methods = {n: MethodClient(self, m, deployment) for n, m in runner.methods.items()}
        self._runner, self._deployment = runner, deployment
        self._introduce_routers()

    @property
    def can_serve(self) -> bool:
        return bool(self.connections) or time.monotonic() < self._handover_ends_s

    def open(self) -> None:
        if not self._tasks:
            self._tasks = [asyncio.create_task(self._keep_linked(dial)) for dial in self._dials]
            if self._deployment.settings.server.admin_token is not None:
                self._tasks.append(asyncio.create_task(self._follow_changes()))

    def adopt_changes(self) -> None:
        old, self.settings = self.settings, live_settings(self._deployment, self.name)
        for name, batching in self.settings.methods.items():
            if batching != old.methods[name]:
                self.methods[name].adopt(self, self._runner.methods[name], self._deployment)
                self._introduce_routers()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for connection in self._retired:
            connection.close()

    def fail_all(self, error: BaseException) -> None:
        """Withdraw every call that is under way or waiting, and give it `error`."""
        for method in self.methods.values():
            method.fail_waiting(error)
        for connection in (*self.connections, *self._retired):
            connection.fail_all(error)

    def on_greeted(self, connection: Connection) -> None:
        self.connections.append(connection)
        if len(self.connections) == len(self._dials):
            self.all_linked.set()
        for method in self.methods.values():
            method.on_linked(connection)

    def on_closing(self, connection: Connection) -> None:
        if connection not in self.connections:
            return
        self.connections.remove(connection)
        for method in self.methods.values():
            if method.router is not None:
                method.router.remove(connection)
        if connection.was_retired:
            self._retired = [each for each in self._retired if each.is_open] + [connection]
            self._handover_ends_s = time.monotonic() + _HANDOVER_S

    def on_load(self, connection: Connection, method: str, load: Load) -> None:
        router = self.methods[method].router
        if router is not None and connection in self.connections:
            router.report(connection, load, time.monotonic())

    def on_orphan(self, call: Call, may_have_run: bool) -> None:
        if call.method:
            self.methods[call.method].recover(call, may_have_run)
        else:  # A question to the worker itself.
            call.on_error(WorkerLost(f"A worker of {self.name} died before it answered."))

    def _introduce_routers(self) -> None:
        if self._deployment.threads[self.name] == 1:  # Then a worker that is busy is busy for all.
            names = [n for n, m in self._runner.methods.items() if takes_slot(m, self.settings)]
            routers = [router for name in names if (router := self.methods[name].router)]
            for router in routers:
                router.siblings = [other for other in routers if other is not router]

    async def _follow_changes(self) -> None:
        while True:
            self.adopt_changes()
            await asyncio.sleep(POLL_S)

    async def _keep_linked(self, dial: Dial) -> None:
        # The supervisor holds the listening socket, so connecting succeeds even while the worker
        # loads or is replaced. The worker's greeting is what says that it is ready.
        while True:
            with contextlib.suppress(OSError):
                connection = await dial(lambda: Connection(self))
                try:
                    await connection.is_closing.wait()
                finally:
                    if not connection.was_retired:  # Or it still has answers to bring.
                        connection.close()
                if connection.was_retired:
                    continue
            await asyncio.sleep(_RECONNECT_DELAY_S)


async def _dial_unix(path: str, make: Callable[[], Connection]) -> Connection:
    _, connection = await asyncio.get_running_loop().create_unix_connection(make, path)
    return connection
