"""The routes that every server has: probes, metrics, and its descriptions of itself."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from corkserve.framework.server.health import LIVE_PATHS, READY_PATH
from corkserve.framework.server.request_path import RequestPath

if TYPE_CHECKING:
    from corkserve.framework.apidocs import RouteDoc


class SystemRoutes:
    """Serves the probes, the metrics and the API's documentation."""

    def __init__(self, path: RequestPath, codecs: Mapping[str, Any]) -> None:
        self._path = path
        self._application, self._deployment = path.application, path.deployment
        self._health = path.health
        self._codecs = codecs

    def routes(self) -> list[Route]:
        application = self._application
        pages = {
            **dict.fromkeys(LIVE_PATHS, self._livez),
            READY_PATH: self._readyz,
            "/docs.json": self._openapi,
            "/": self._page,
        }
        if application.has_schema:
            pages["/schema.json"] = self._schema
        if self._deployment.settings.server.metrics.enabled:
            pages["/metrics"] = self._metrics
        prefixes = dict.fromkeys(("", application.path_prefix))
        return [Route(prefix + path, page) for prefix in prefixes for path, page in pages.items()]

    async def _livez(self, _request: Request) -> Response:
        return _probe_response(await self._health.why_not_alive())

    async def _readyz(self, _request: Request) -> Response:
        return _probe_response(await self._health.why_not_ready())

    async def _metrics(self, _request: Request) -> Response:
        text, content_type = await asyncio.to_thread(self._render_metrics)
        return Response(await self._health.edit_metrics(text), media_type=content_type)

    def _render_metrics(self) -> tuple[str, str]:
        from corkserve.observability import exposition

        folder, derive = self._deployment.metrics_folder, None
        if (application := self._path.application).models:  # Under model control, it changes.
            from corkserve.framework.v2.triton_series import triton_series

            models = [(model, application.label_of(model)) for model in application.models]
            derive = functools.partial(triton_series, models)
        return exposition.render_metrics(folder, derive), exposition.CONTENT_TYPE

    async def _schema(self, _request: Request) -> Response:
        from corkserve.framework.apidocs import service_schema

        return JSONResponse(service_schema(*self._about))

    async def _openapi(self, _request: Request) -> Response:
        from corkserve.framework.apidocs import openapi_document

        document = openapi_document(*self._about)
        if self._application.openai_routes:
            from corkserve.framework.openai.openapi import add_paths

            add_paths(document, self._application)
        if self._application.tasks:
            from corkserve.framework.tasks import openapi

            openapi.add_paths(document, self._application)
        return JSONResponse(document)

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
                route.is_task,
            )
            for route in self._application.routes
        ]
        return entry.name, self._application.description, docs


def _probe_response(problem: str | None) -> Response:
    return PlainTextResponse(f"{problem or ''}\n", 503 if problem else 200)
