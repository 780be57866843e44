"""The routes that every server has: probes, metrics, and its descriptions of itself."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from corkserve.framework.application import Application
from corkserve.runners.deployment import Deployment
from corkserve.runners.pool.pool import WorkerPool

if TYPE_CHECKING:
    from corkserve.framework.apidocs import RouteDoc


class Pages:
    def __init__(
        self,
        application: Application,
        deployment: Deployment,
        pools: Mapping[str, WorkerPool],
        codecs: Mapping[str, Any],
    ) -> None:
        self._application = application
        self._deployment = deployment
        self._pools = pools
        self._codecs = codecs

    def routes(self) -> list[Route]:
        routes = [
            Route("/livez", self._livez),
            Route("/healthz", self._livez),
            Route("/readyz", self._readyz),
            Route("/schema.json", self._schema),
            Route("/docs.json", self._openapi),
            Route("/", self._page),
        ]
        if self._deployment.settings.server.metrics.enabled:
            routes.append(Route("/metrics", self._metrics))
        return routes

    async def _livez(self, _request: Request) -> Response:
        return PlainTextResponse("\n")

    async def _readyz(self, _request: Request) -> Response:
        asks_all = self._deployment.settings.server.runner_probe.enabled
        for name, pool in self._pools.items():
            if not pool.connections and (asks_all or name == self._deployment.name):
                return PlainTextResponse(f"{name} has no worker that is ready.\n", 503)
        return PlainTextResponse("\n")

    async def _metrics(self, _request: Request) -> Response:
        return await asyncio.to_thread(self._render_metrics)

    def _render_metrics(self) -> Response:
        from corkserve.observability import exposition

        text = exposition.render_metrics(self._deployment.metrics_folder)
        return Response(text, media_type=exposition.CONTENT_TYPE)

    async def _schema(self, _request: Request) -> Response:
        from corkserve.framework.apidocs import service_schema

        return JSONResponse(service_schema(*self._about))

    async def _openapi(self, _request: Request) -> Response:
        from corkserve.framework.apidocs import openapi_document

        return JSONResponse(openapi_document(*self._about))

    async def _page(self, _request: Request) -> Response:
        from corkserve.framework.apidocs import api_page

        return HTMLResponse(api_page(*self._about))

    @functools.cached_property
    def _about(self) -> tuple[str, str | None, list[RouteDoc]]:
        from corkserve.framework.apidocs import RouteDoc

        entry = self._application.entry
        docs = [
            RouteDoc(
                route.method,
                route.path,
                route.doc,
                entry.methods[route.method].layout is not None,
                self._codecs[route.path],
            )
            for route in self._application.routes
        ]
        return entry.name, self._application.description, docs
