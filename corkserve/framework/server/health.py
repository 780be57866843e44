"""The probe paths, and whether the server is ready and alive."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from corkserve.exceptions import Overloaded, WorkerLost
from corkserve.framework import probes
from corkserve.runners.client.connection import Connection
from corkserve.runners.client.pool import WorkerPool
from corkserve.runners.client.request import ClientRequest
from corkserve.runners.deployment import Deployment
from corkserve.runners.rpc.messages import ResponseHead
from corkserve.runners.rpc.payload import pack

LIVE_PATHS = ("/livez", "/healthz")
READY_PATH = "/readyz"
V2_LIVE_PATH = "/v2/health/live"
V2_READY_PATH = "/v2/health/ready"
_V2_MODEL_READY_PATH = re.compile(r"/v2/models/[^/]+(/versions/[^/]+)?/ready")
_NO_ANSWER: Any = object()


def is_v2_probe(path: str) -> bool:
    return path in (V2_LIVE_PATH, V2_READY_PATH) or bool(_V2_MODEL_READY_PATH.fullmatch(path))


class HealthChecker:
    """Answers probes from the state of the worker pools and from the services' own hooks."""

    def __init__(self, deployment: Deployment, pools: Mapping[str, WorkerPool]) -> None:
        self.is_starting = False  # The first models are still to come.
        settings = deployment.settings.server.runner_probe
        self._timeout_s = settings.timeout_s
        # Runner servers have probes of their own, and whoever runs them restarts them.
        self._in_runner_servers = deployment.remotes.keys()
        self._is_on_ray = deployment.is_on_ray
        self._entry_name = deployment.hosted or deployment.name
        self._by_name = pools  # Model control and rollouts change what is in it.
        self._asks_all = settings.enabled

    @property
    def _entry(self) -> WorkerPool | None:
        return self._by_name.get(self._entry_name)  # Model control has none.

    @property
    def _pools(self) -> list[WorkerPool]:
        return [*self._by_name.values()] if self._asks_all else [*filter(None, [self._entry])]

    async def why_not_ready(self, runners: Iterable[str] = ()) -> str | None:
        """Of those `runners`, or else of the whole server."""
        if self.is_starting and not runners:
            return "The models are loading."
        pools = [self._by_name[name] for name in runners] or self._pools
        for pool in pools:
            if not pool.can_serve:
                return f"{pool.name} has no worker that is ready.{pool.why_not_connected()}"
        hooks = [probes.IS_COMMAND_READY, probes.IS_READY]
        hooks += [probes.ARE_REMOTES_READY] * self._asks_all
        answers = await self._ask_all(pools, hooks)
        # One bad host among many must not take every API server out of service.
        passed = {(name, hook) for name, hook, answer in answers if answer is True}
        for name, hook, answer in answers:
            if (name, hook) in passed and (self._is_on_ray or name in self._in_runner_servers):
                continue
            if hook == probes.IS_COMMAND_READY and answer is not True:
                return f"The command of {name} is not ready."
            if hook == probes.ARE_REMOTES_READY and answer is not True:
                return f"A service that {name} reaches by URL is not ready."
            if answer is _NO_ANSWER:
                return f"{name}.{hook} gave no answer in {self._timeout_s:g} s (runner_probe)."
            if not answer:
                return f"{name}.{hook} says no."
        return None

    async def why_not_alive(self) -> str | None:
        """A worker that is loading, or too busy to answer, is alive: a restart would not help."""
        pools = [pool for pool in self._pools if pool.name not in self._in_runner_servers]
        for name, hook, answer in await self._ask_all(pools, [probes.IS_ALIVE]):
            if not answer:
                return f"{name}.{hook} says no."
        return None

    async def edit_metrics(self, text: str) -> str:
        entry = self._entry
        if entry is None or probes.METRICS not in entry.methods or not entry.connections:
            return text
        edited = await self._ask(entry.connections[0], probes.METRICS, text)
        return edited if isinstance(edited, str) else text

    async def _ask_all(
        self, pools: Iterable[WorkerPool], hooks: list[str]
    ) -> list[tuple[str, str, Any]]:
        """Every worker is asked, since any of them may get the next request."""
        asked = [
            (pool.name, hook, connection)
            for pool in pools
            for hook in hooks
            if hook in pool.methods
            for connection in pool.connections
        ]
        answers = await asyncio.gather(*(self._ask(to, hook) for _, hook, to in asked))
        return [(name, hook, each) for (name, hook, _), each in zip(asked, answers, strict=True)]

    async def _ask(self, connection: Connection, hook: str, *arguments: Any) -> Any:
        if connection.is_closing.is_set():
            return _NO_ANSWER
        request = _HookRequest(time.monotonic())
        connection.begin(request, hook, pack({"arguments": arguments}))
        try:
            await asyncio.wait([request.answer], timeout=self._timeout_s)
        finally:
            request.cancel()
        return request.answer.result() if request.answer.done() else _NO_ANSWER


class _HookRequest(ClientRequest):
    """A request to one of a service's health or metrics hooks."""

    __slots__ = ("answer",)

    def __init__(self, arrived_s: float) -> None:
        super().__init__(arrived_s)
        self.answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def on_result(self, value: Any, head: ResponseHead | None) -> None:
        self.answer.set_result(value)

    def on_error(self, error: BaseException) -> None:
        """A hook that raised has said no, and its worker has logged why."""
        is_lost = isinstance(error, (WorkerLost, Overloaded))
        self.answer.set_result(_NO_ANSWER if is_lost else False)
