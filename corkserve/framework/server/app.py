"""The API server as an ASGI app: inference routes first, and Starlette for the rest."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.applications import Starlette
from starlette.routing import Route as StarletteRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from corkserve.framework.application import Application, Route
from corkserve.framework.mounts import TUNNEL
from corkserve.framework.server.access_log import AccessLog
from corkserve.framework.server.accounting import Accounting, WatchedReply, path_of
from corkserve.framework.server.asgi import InferenceApp, request_id_header
from corkserve.framework.server.exchange import Endpoint, Traffic
from corkserve.framework.server.pages import Pages
from corkserve.framework.server.tunnel import Destination, Tunnel
from corkserve.observability.meters import CLIENT_LEFT
from corkserve.runners.deployment import Deployment
from corkserve.runners.pool.pool import WorkerPool

# Every other path has this one label, so that clients cannot make series.
_UNMATCHED = "unmatched"
# A key of the scope, whose value notes that a request got past the middleware.
_ARRIVALS = "corkserve.arrivals"


class ApiServer:
    def __init__(self, application: Application, index: int, deployment: Deployment) -> None:
        self._application = application
        self._settings = settings = deployment.settings.server
        self.pools = {runner.name: WorkerPool(runner, deployment) for runner in application.runners}
        access_log = AccessLog(settings.access_log, f"api:{index}")
        self._traffic = Traffic(settings, access_log if settings.access_log.enabled else None)
        self._accounting = Accounting(application, deployment, self._traffic)
        self._inference = {route.path: self._inference_app(route) for route in application.routes}
        codecs = {path: each.endpoint.codec for path, each in self._inference.items()}
        pages = Pages(application, deployment, self.pools, codecs).routes()
        self._page_paths = {page.path for page in pages} | self._inference.keys()
        # Listed here only so that another HTTP method gets 405.
        posts = [
            StarletteRoute(path, app, methods=["POST"]) for path, app in self._inference.items()
        ]
        self._general = Starlette(routes=[*pages, *posts], lifespan=lambda _: self.linked())
        self._tunnel = None
        if application.mounts:
            method = self.pools[application.entry.name].methods[TUNNEL]
            limit = settings.max_request_bytes
            self._tunnel = Tunnel(application.mounts, method, self._traffic, limit)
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
            self._accounting.meter(route.path, expected_statuses=(200, 500)),
        )
        is_stream = entry.methods[route.method].is_stream
        limit = self._settings.max_request_bytes
        return InferenceApp(endpoint, is_stream, route.wants_request, limit)

    def _with_middleware(self, app: ASGIApp) -> ASGIApp:
        for wrap, options in reversed(self._application.middleware):
            app = wrap(app, **options)
        cors = self._settings.http.cors
        if cors.enabled:  # Outermost, since a preflight has no credentials to show to the others.
            from starlette.middleware.cors import CORSMiddleware

            given = {
                key.removeprefix("access_control_"): value
                for key, value in vars(cors).items()
                if key != "enabled" and value is not None
            }
            app = CORSMiddleware(app, **given)
        return app if app == self._dispatch else functools.partial(self._enter_middleware, app)

    @contextlib.asynccontextmanager
    async def linked(self) -> AsyncIterator[None]:
        for pool in self.pools.values():
            pool.open()
        try:
            yield
        finally:
            for pool in self.pools.values():
                await pool.close()
            self._accounting.close()

    async def _enter_middleware(
        self, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Count and log the requests that middleware answers by itself."""
        scope["app"] = self._general
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        arrivals: list[bool] = []
        scope[_ARRIVALS] = arrivals
        path, reply = path_of(scope), WatchedReply(send)
        try:
            await app(scope, receive, reply.send)
            reply.status = reply.status or CLIENT_LEFT
        finally:
            if not arrivals:
                label = self._label(path, self._destination(scope, path))
                self._accounting.finish(label, self._accounting.begin(label), scope, reply)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._general(scope, receive, send)
            return
        path = path_of(scope)
        scope.get(_ARRIVALS, []).append(True)
        if scope.get("method") == "POST" and path in self._inference:
            await self._inference[path](scope, receive, send)
            return
        serve: Callable[[Receive, Send], Awaitable[None]] = functools.partial(self._general, scope)
        if (destination := self._destination(scope, path)) and self._tunnel:
            serve = functools.partial(self._tunnel, destination)
        if scope["type"] == "websocket":
            await serve(receive, send)
            return
        label = self._label(path, destination)
        request_id = self._accounting.begin(label)
        reply = WatchedReply(send, request_id_header(request_id))
        try:
            await serve(receive, reply.send)
            reply.status = reply.status or CLIENT_LEFT
        finally:
            self._accounting.finish(label, request_id, scope, reply)

    def _destination(self, scope: Scope, path: str) -> Destination | None:
        """The server's own routes come first, but an app that has a front page may show it."""
        is_own_path = scope["type"] == "http" and path in self._page_paths
        is_own = is_own_path and not path.endswith("/") and path not in self._inference
        if self._tunnel is None or is_own:
            return None
        found = self._tunnel.find(scope, path)
        return None if is_own_path and found and not found.is_claimed else found

    def _label(self, path: str, destination: Destination | None) -> str:
        if destination is not None:
            return destination.label
        return path if path in self._page_paths else _UNMATCHED
