"""The API server as an ASGI app: the request path, the HTTP routes, and the middleware stack."""

from __future__ import annotations

from functools import partial
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from corkserve.configuration.conventions import conventions
from corkserve.framework.application import Application
from corkserve.framework.server.http import middleware
from corkserve.framework.server.http.cors import with_cors
from corkserve.framework.server.http.router import HttpRouter
from corkserve.framework.server.http.shutdown import GracefulShutdown, ShutdownMiddleware
from corkserve.framework.server.request_path import RequestPath
from corkserve.runners.deployment import Deployment


class ApiServer:
    """One API server, without a socket. uvicorn or a test client calls `asgi`."""

    def __init__(self, application: Application, index: int, deployment: Deployment) -> None:
        self.request_path = RequestPath(application, index, deployment)
        self.router = HttpRouter(application, deployment, self.request_path)
        self.shutdown = GracefulShutdown(self.request_path, self.router.close_fast_routes)
        self.shutdown.tasks = self.router.tasks
        self._app: ASGIApp = self.router
        for wrap in reversed(self._middleware_stack(application, deployment)):
            self._app = wrap(self._app)

    def _middleware_stack(self, application: Application, deployment: Deployment) -> list[Any]:
        """Every layer around the router, in the order in which a request passes them."""
        path, router, settings = self.request_path, self.router, deployment.settings.server
        stack: list[Any] = [partial(ShutdownMiddleware, shutdown=self.shutdown)]
        if application.middleware:
            stack += [partial(middleware.V2PathMiddleware, method_path=router.method_path)]
        stack += [partial(middleware.MetricsMiddleware, path=path, label=router.label)]
        if settings.http.cors.enabled:  # Before the token, since a preflight has no credentials.
            stack += [partial(with_cors, settings=settings)]
        stack += [partial(middleware.ConnectionLimitMiddleware, is_probe=router.is_probe)]
        if (tokens := path.tokens).are_required:
            stack += [partial(middleware.AuthMiddleware, tokens=tokens, is_probe=router.is_probe)]
        stack += [partial(middleware.BodyLimitMiddleware, tracker=path.tracker)]
        stack += [partial(wrap, **options) for wrap, options in application.middleware]
        if application.middleware and conventions().passes_context_variables:
            from corkserve.framework.context_variables import VariablesMiddleware

            stack += [VariablesMiddleware]
        return stack

    async def asgi(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self.router.starlette  # Middleware written for Starlette expects it.
        if self.router.has_openai:
            self.router.choose_error_shape(scope)
        await self._app(scope, receive, send)
