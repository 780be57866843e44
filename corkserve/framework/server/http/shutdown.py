"""How an API server stops: it keeps listening, and refuses new requests until the old are answered.

A closed port would tell a load balancer nothing, and would reset the requests already on their way.
Before it refuses, the server may serve on for a delay and close each connection as it answers, so
that clients which hold one open move to another server with no request refused.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corkserve.exceptions import Overloaded
from corkserve.framework.server import health
from corkserve.framework.server.http.asgi import send_error
from corkserve.framework.server.request_path import RequestPath
from corkserve.observability.logs import log

if TYPE_CHECKING:
    from corkserve.framework.server.grpc.server import GrpcServer
    from corkserve.framework.tasks.feeder import Feeder

_STILL_SERVED = (*health.LIVE_PATHS, health.V2_LIVE_PATH, "/metrics")
_READINESS = (health.READY_PATH, health.V2_READY_PATH)
_CLOSE = (b"connection", b"close")
_POLL_S = 0.02
_DISCARD_S = 1.0  # How long a refused request's body is waited for.
_LAST_REPLIES_S = 1.0
_REASON = "shutting_down"


class GracefulShutdown:
    """Takes an API server through the delay and the grace period."""

    def __init__(self, path: RequestPath, close_fast_routes: Callable[[], None]) -> None:
        self.has_begun = False
        self.refuses_requests = False
        self.grpc: GrpcServer | None = None
        self.tasks: Feeder | None = None
        self._tracker = path.tracker
        self._pools = path.all_pools
        self._close_fast_routes = close_fast_routes

    async def run(self, delay_s: float, grace_s: float) -> float:
        """Wait until all requests are answered or the grace period ends. Returns what is left."""
        self.has_begun = True
        self._close_fast_routes()
        if self.grpc is not None:
            self.grpc.is_stopping = True
        if self.tasks is not None:
            self.tasks.drain()
        if delay_s:
            await asyncio.sleep(delay_s)
        self.refuses_requests = True
        ends_s = time.monotonic() + grace_s
        # A timer, since uvicorn goes on to wait for requests whose bodies are still arriving.
        asyncio.get_running_loop().call_later(grace_s, self._give_up, grace_s)
        if self.grpc is not None:
            await self.grpc.close(_refusal(), grace_s + _LAST_REPLIES_S)
        while self._has_work() and time.monotonic() < ends_s:
            await asyncio.sleep(_POLL_S)
        return max(ends_s - time.monotonic(), 0)

    def _has_work(self) -> bool:
        return bool(self._tracker.in_flight or (self.tasks and self.tasks.in_progress))

    def _give_up(self, grace_s: float) -> None:
        if count := self._tracker.in_flight:
            log.warning("Ending %d requests that outlasted timeout_graceful_shutdown.", count)
        text = f"The server shut down before it could answer, after {grace_s:g} s of grace."
        for pool in self._pools():
            pool.fail_all(Overloaded(text, reason=_REASON))


@dataclass
class ShutdownMiddleware:
    """During a shutdown, fails readiness, closes connections, and then refuses requests."""

    app: ASGIApp
    shutdown: GracefulShutdown

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.shutdown.has_begun or scope["type"] == "lifespan":
            await self.app(scope, receive, send)
        elif not (self.shutdown.refuses_requests or _asks_for(scope, _READINESS)):
            await self.app(scope, receive, _closing(send))
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1012})
        elif _asks_for(scope, _STILL_SERVED):
            await self.app(scope, receive, send)
        else:
            await _refuse(scope, receive, send)


def _asks_for(scope: Scope, paths: tuple[str, ...]) -> bool:
    return scope.get("method") in ("GET", "HEAD") and scope["path"].endswith(paths)


def _closing(send: Send) -> Send:
    async def send_closing(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), _CLOSE]}
        await send(message)

    return send_closing


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    async def discard_body() -> None:
        while (await receive()).get("more_body"):
            pass

    # Closing a connection that has unread bytes resets it, and the reply could be lost.
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(discard_body(), _DISCARD_S)
    await send_error(scope, send, _refusal(), _CLOSE)


def _refusal() -> Overloaded:
    return Overloaded("The server is shutting down.", reason=_REASON)
