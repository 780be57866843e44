"""The API server as an ASGI app: inference routes first, and Starlette for the rest."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator

from starlette.applications import Starlette
from starlette.routing import Route as StarletteRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corkserve.framework.application import Application, Route
from corkserve.framework.server.access_log import AccessLog
from corkserve.framework.server.asgi import InferenceApp, address_of, request_id_header
from corkserve.framework.server.exchange import Endpoint, Traffic
from corkserve.framework.server.pages import Pages
from corkserve.observability.ledger import Ledger
from corkserve.observability.meters import SERVICE_NAMESPACE, RequestMeter, identity_labels
from corkserve.runners.deployment import Deployment
from corkserve.runners.pool.pool import WorkerPool

# Every other path has this one label, so that clients cannot make series.
_UNMATCHED = "unmatched"


class ApiServer:
    def __init__(self, application: Application, index: int, deployment: Deployment) -> None:
        self._application = application
        self._settings = settings = deployment.settings.server
        self._ledger = Ledger(deployment.metrics_folder)
        self._meters: dict[str, RequestMeter] = {}
        self.pools = {runner.name: WorkerPool(runner, deployment) for runner in application.runners}
        access_log = AccessLog(settings.access_log, f"api:{index}")
        self._traffic = Traffic(
            settings.traffic, settings.workers, access_log if settings.access_log.enabled else None
        )
        self._inference = {route.path: self._inference_app(route) for route in application.routes}
        codecs = {path: each.endpoint.codec for path, each in self._inference.items()}
        pages = Pages(application, deployment, self.pools, codecs).routes()
        self._page_paths = {page.path for page in pages} | self._inference.keys()
        # Listed here only so that another HTTP method gets 405.
        posts = [
            StarletteRoute(path, app, methods=["POST"]) for path, app in self._inference.items()
        ]
        self._general = Starlette(routes=[*pages, *posts], lifespan=self._lifespan)
        self.asgi = self._with_middleware(self._dispatch)

    @property
    def plain_endpoints(self) -> dict[str, Endpoint]:
        """The routes that need nothing of ASGI. Middleware needs to see every request."""
        if self.asgi != self._dispatch:
            return {}
        return {path: app.endpoint for path, app in self._inference.items() if app.is_plain}

    def _inference_app(self, route: Route) -> InferenceApp:
        entry = self._application.entry
        endpoint = Endpoint(
            f"{entry.name}.{route.method}",
            route.path,
            route.make_codec(),
            self.pools[entry.name].methods[route.method],
            self._traffic,
            self._meter(route.path, expected_statuses=(200, 500)),
        )
        is_stream = entry.methods[route.method].is_stream
        limit = self._settings.max_request_bytes
        return InferenceApp(endpoint, is_stream, route.wants_request, limit)

    def _meter(self, endpoint: str, expected_statuses: tuple[int, ...] = ()) -> RequestMeter | None:
        metrics, name = self._settings.metrics, self._application.entry.name
        if metrics.enabled and endpoint not in self._meters:
            self._meters[endpoint] = RequestMeter(
                self._ledger,
                metrics.namespace or SERVICE_NAMESPACE,
                identity_labels(name, name),
                endpoint,
                metrics.duration_buckets_s,
                expected_statuses=expected_statuses,
            )
        return self._meters.get(endpoint)

    def _with_middleware(self, app: ASGIApp) -> ASGIApp:
        cors = self._settings.http.cors
        if cors.enabled:
            from starlette.middleware.cors import CORSMiddleware

            given = {
                key.removeprefix("access_control_"): value
                for key, value in vars(cors).items()
                if key != "enabled" and value is not None
            }
            app = CORSMiddleware(app, **given)
        return app

    @contextlib.asynccontextmanager
    async def _lifespan(self, _app: Starlette) -> AsyncIterator[None]:
        for pool in self.pools.values():
            pool.open()
        try:
            yield
        finally:
            for pool in self.pools.values():
                await pool.close()
            self._ledger.close()

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._general(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if scope["method"] == "POST" and path in self._inference:
            await self._inference[path](scope, receive, send)
        else:
            await self._observe(path, scope, receive, send)

    async def _observe(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request that is not for inference, and count and log it like one."""
        traffic, started_s = self._traffic, time.monotonic()
        request_id = traffic.last_id = traffic.last_id + 1
        label = path if path in self._page_paths else _UNMATCHED
        meter = None if path == "/metrics" else self._meter(label)
        status, content_type, body_bytes = 500, b"", 0

        async def note(message: Message) -> None:
            nonlocal status, content_type, body_bytes
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), request_id_header(request_id)]
                status = message["status"]
                content_type = dict(message["headers"]).get(b"content-type", b"")
            body_bytes += len(message.get("body", b""))
            await send(message)

        if meter is not None:
            meter.in_progress[0] += 1
        try:
            await self._general(scope, receive, note)
        finally:
            duration_s = time.monotonic() - started_s
            if meter is not None:
                meter.finish(status, duration_s)
            if traffic.access_log is not None and traffic.access_log.covers(path):
                traffic.access_log.add(
                    (address_of(scope), scope["method"], path, dict(scope["headers"])),
                    (status, content_type, body_bytes),
                    duration_s,
                    request_id,
                )
