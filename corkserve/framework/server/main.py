"""Runs an API server in a process of its own, on uvicorn."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import gc
import math
import ssl
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote

import uvicorn
import uvloop

from corkserve.configuration.conventions import conventions
from corkserve.configuration.settings import SslSettings
from corkserve.framework.application import Application
from corkserve.framework.server.app import ApiServer
from corkserve.framework.server.http.connections import ConnectionManager
from corkserve.framework.server.http.cors import CorsHeaders
from corkserve.framework.server.http.fast_protocol import FastProtocol, FastProtocolState
from corkserve.framework.server.http.middleware import ServerHeaderMiddleware
from corkserve.framework.server.http.shutdown import GracefulShutdown
from corkserve.framework.server.http.uvicorn_protocol import closing_broken_replies
from corkserve.framework.server.memory import reuse_freed_memory
from corkserve.framework.web import Middleware
from corkserve.runners.deployment import Deployment
from corkserve.runners.processes.child import Control
from corkserve.runners.processes.supervised_process import within
from corkserve.runners.rpc.credentials import tls_failure

# The default, 700, is a few dozen requests in flight, which would set off a collection each turn.
_YOUNG_OBJECTS = 20_000
_POOLS_CHECK_S = 1.0  # A promotion or an unload may drop a pool whose workers never connect.


class SupervisedServer(uvicorn.Server):
    """A uvicorn server that stops when the supervisor says so, and ignores signals."""

    def __init__(self, config: uvicorn.Config, shutdown: GracefulShutdown, grace_s: float) -> None:
        super().__init__(config)
        self.on_started: Callable[[], Awaitable[None]] | None = None
        self._graceful = shutdown
        self._grace_s = grace_s
        self._stopping: Future[float] = Future()

    def stop(self, delay_s: float = 0) -> None:
        """Shut down gracefully, and then return from `serve`. Call it once, from any thread."""
        self._stopping.set_result(delay_s)

    async def main_loop(self) -> None:
        if self.on_started is not None:
            await self.on_started()
        ticking = asyncio.create_task(super().main_loop())
        delay_s = await asyncio.wrap_future(self._stopping)
        left_s = await self._graceful.run(delay_s, self._grace_s)
        self.config.timeout_graceful_shutdown = math.ceil(left_s) + 1  # For the last replies.
        ticking.cancel()

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # Only the supervisor says when to stop.


def run_api_server(
    application: Application, index: int, deployment: Deployment, control: Control
) -> None:
    if deployment.hosted:
        application = application.hosting(deployment.hosted)
    name = f"corkserve/{quote(application.name or application.entry.name)}"
    headers = [("server", name)]
    if application.middleware and conventions().shows_server_header:
        last, headers = Middleware(ServerHeaderMiddleware, {"value": name.encode()}), []
        application = dataclasses.replace(application, middleware=[*application.middleware, last])
    api = ApiServer(application, index, deployment)
    settings = deployment.settings.server
    connections = ConnectionManager(settings, api.request_path.tracker)
    cors = CorsHeaders(settings) if settings.http.cors.enabled else None
    app = api.asgi if application.middleware else None
    state = FastProtocolState(api.router.fast_routes, api.request_path, connections, cors, app)
    protocol: Any = functools.partial(FastProtocol, state)
    config = uvicorn.Config(
        closing_broken_replies(api.asgi),
        interface="asgi3",
        http=protocol,
        ws="auto" if application.mounts else "none",
        ws_max_size=settings.max_request_bytes,
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=True,
        headers=headers,
        server_header=False,
        backlog=settings.backlog,
        timeout_keep_alive=math.ceil(settings.keep_alive_s),
        **_tls_arguments(settings.ssl, deployment),
    )
    try:
        config.load()
    except OSError as error:
        raise tls_failure(error) from None
    server = SupervisedServer(config, api.shutdown, settings.graceful_shutdown_s)
    if settings.metrics.port is not None and deployment.hosted is None:
        from corkserve.framework.server.http.metrics_port import MetricsPort

        server.on_started = MetricsPort(server, state).accept
    uvloop.run(_serve(api, server, connections, deployment, control))


async def _serve(
    api: ApiServer,
    server: SupervisedServer,
    connections: ConnectionManager,
    deployment: Deployment,
    control: Control,
) -> None:
    def unconnected() -> Iterator[asyncio.Event]:
        for name, pool in api.request_path.pools.items():
            # Runner servers may be started later, and models be loaded later. /readyz tells.
            is_needed = deployment.reaches(name) and name not in deployment.remotes
            if is_needed and not pool.all_connected.is_set():
                yield pool.all_connected

    async def report_ready() -> None:
        while connected := next(unconnected(), None):
            await within(_POOLS_CHECK_S, connected.wait())
        gc.freeze()  # A full collection over everything imported would stall every request.
        gc.set_threshold(_YOUNG_OBJECTS)
        control.ready(functools.partial(server.stop, settings.shutdown_delay_s))

    if api.router.controlled is not None:
        await api.router.controlled.begin()
    if api.request_path.rollouts is not None:
        await api.request_path.rollouts.begin()
    settings = deployment.settings.server
    if settings.grpc_port is not None and deployment.hosted is None:
        from corkserve.framework.server.grpc.server import GrpcServer

        api.shutdown.grpc = GrpcServer(settings, api.request_path, api.router.served_models())
    connections.manage(server.server_state.connections)
    control.set_on_stop(server.stop)  # It takes requests while the models load.
    chores = connections.sweep_forever(), reuse_freed_memory(), report_ready()
    tasks = [asyncio.create_task(chore) for chore in chores]
    if deployment.hosted is None:
        await server.serve([control.listener()])
    else:
        from corkserve.framework.server.http.shared_port import SharedPort

        port = SharedPort(deployment, api.request_path.pools[deployment.hosted], server)
        await port.serve(control.listener())
    for task in tasks:
        task.cancel()


def _tls_arguments(settings: SslSettings, deployment: Deployment) -> dict[str, Any]:
    if not settings.enabled:
        return {}
    if deployment.hosted:  # Those are for the API's clients. A kubelet's probe has none.
        settings = dataclasses.replace(settings, cert_reqs=ssl.CERT_NONE, ca_certs=None)
    return {f"ssl_{key}": value for key, value in vars(settings).items() if key != "enabled"}
