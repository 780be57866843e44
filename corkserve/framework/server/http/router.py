"""Decides what serves each HTTP request and WebSocket."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from corkserve.framework.application import Application
from corkserve.framework.mounts import MOUNT_METHOD
from corkserve.framework.server import health
from corkserve.framework.server.http.admin_routes import SHORT_PATHS, AdminRoutes
from corkserve.framework.server.http.asgi import ENCODE_ERROR, path_of, send_error
from corkserve.framework.server.http.inference_app import InferenceApp
from corkserve.framework.server.http.middleware import ORIGINAL_PATH, RecordedReply, mark_routed
from corkserve.framework.server.http.mount_proxy import MountMatch, MountProxy
from corkserve.framework.server.http.system_routes import SystemRoutes
from corkserve.framework.server.inference import Endpoint
from corkserve.framework.server.replies import client_request_id, log_fields, request_id_header
from corkserve.framework.server.request_path import RequestPath
from corkserve.observability.logs import log
from corkserve.runners.deployment import Deployment

if TYPE_CHECKING:
    from corkserve.framework.server.controlled_models import ControlledModels
    from corkserve.framework.server.http.openai_routes import OpenAIRoutes
    from corkserve.framework.server.http.v2_routes import V2Routes
    from corkserve.framework.server.served_models import ServedModels
    from corkserve.framework.tasks.feeder import Feeder

_V1 = "/v1"  # The label of all of OpenAI's routes but those for inference.
_V2 = "/v2"  # The root of the Open Inference Protocol, and the label of all but its infer routes.
_UNMATCHED = "unmatched"  # The label of every unknown path, so that clients cannot add series.


class HttpRouter:
    """An ASGI app. It passes a request to an inference route, a protocol, a mount or Starlette."""

    def __init__(self, application: Application, deployment: Deployment, path: RequestPath) -> None:
        self._application = application
        self._request_path = path
        self.fast_routes: dict[bytes, Endpoint] = {}  # For the fast protocol, by request line.
        self._allows_fast_routes = True
        self._inference: dict[str, InferenceApp] = {}
        for route in application.routes:
            self._add_endpoint(path.make_endpoint(route, application.entry.name, route.path))
        self._codecs = {at: app.endpoint.codec for at, app in self._inference.items()}
        routes = SystemRoutes(path, self._codecs).routes()
        routes += AdminRoutes(path).routes()
        path.system_labels |= {_V1, _V2, _UNMATCHED, *(route.path for route in routes)}
        self.tasks: Feeder | None = None
        if application.tasks:
            from corkserve.framework.tasks import feeder
            from corkserve.framework.tasks.routes import task_routes

            self.tasks = feeder.Feeder(path)
            routes += task_routes(self.tasks, path)
        # Starlette has the inference routes only so that another HTTP method gets 405.
        routes += [Route(at, app, methods=["POST"]) for at, app in self._inference.items()]
        self._own_paths = {route.path for route in routes}
        self.starlette = Starlette(routes=routes, lifespan=lambda _: self.running())
        self._mounts = None
        if application.mounts:
            method = path.starter(application.entry.name, MOUNT_METHOD)
            self._mounts = MountProxy(application.mounts, method, path.tracker, path.tokens)
        self._v2: V2Routes | None = None
        self._method_paths: dict[str, str] = {}  # Each method's own path, by its v2 paths.
        self.controlled: ControlledModels | None = None
        if application.has_model_control:
            from corkserve.framework.server import controlled_models

            self.controlled = controlled_models.ControlledModels(path, self._replace_endpoints)
        if application.models or self.controlled:
            self._load_v2()
        self.has_openai = bool(application.openai_routes)
        self._openai = self._load_openai() if self.has_openai else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.starlette(scope, receive, send)
            return
        mark_routed(scope)
        path = scope.get(ORIGINAL_PATH) or path_of(scope)
        v2 = self._load_v2() if _V2 in path and self._is_v2(scope, path) else None
        if scope.get("method") == "POST" and path in self._inference:
            await self._inference[path](scope, receive, send)
        elif self._openai is not None and self._is_openai(scope, path):
            await self._serve(self._openai, _V1, scope, receive, send)
        elif v2 is not None:
            app = functools.partial(v2.serve_metadata, self._without_prefix(path))
            await self._serve(app, _V2, scope, receive, send)
        elif self._mounts is not None and (mount := self._find_mount(scope, path)):
            if scope["type"] == "websocket":
                await self._mounts.serve_websocket(mount, receive, send)
            else:
                await self._serve(mount, mount.label, scope, receive, send)
        elif scope["type"] == "websocket":
            await self.starlette(scope, receive, send)
        else:
            label = path if path in self._own_paths else _UNMATCHED
            await self._serve(self.starlette, label, scope, receive, send)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = contextlib.nullcontext() if self.tasks is None else self.tasks.running()
        async with self._request_path.running(), tasks:
            yield

    def is_probe(self, scope: Scope) -> bool:
        if scope.get("method") not in ("GET", "HEAD"):
            return False
        path, probes = path_of(scope), (*health.LIVE_PATHS, health.READY_PATH)
        if path in probes or path.removeprefix(self._application.path_prefix) in probes:
            return True
        return health.is_v2_probe(self._without_prefix(path)) and self._is_v2(scope, path)

    def label(self, scope: Scope) -> str:
        """The `endpoint` label in the metrics of a request that middleware has answered."""
        path = path_of(scope)
        if self._is_openai(scope, path):
            return self._inference[path].endpoint.label if path in self._inference else _V1
        if mount := self._find_mount(scope, path):
            return mount.label
        return path if path in self._own_paths else _UNMATCHED

    def method_path(self, scope: Scope) -> str | None:
        """The method's own path, if this is a v2 request to a method that has one."""
        path = path_of(scope)
        if _V2 not in path or scope["method"] != "POST" or not self._is_v2(scope, path):
            return None
        self._load_v2()
        return self._method_paths.get(path)

    def choose_error_shape(self, scope: Scope) -> None:
        """A request for OpenAI's protocol gets errors in that shape, also before it is routed."""
        if self._openai and scope["type"] == "http" and self._is_openai(scope, path_of(scope)):
            scope[ENCODE_ERROR] = self._openai.encode_error

    def served_models(self) -> ServedModels:
        return self._load_v2().models

    def close_fast_routes(self) -> None:
        """From now on, every new request passes through the middleware."""
        self._allows_fast_routes = False
        self.fast_routes.clear()

    async def _serve(
        self, target: ASGIApp | MountMatch, label: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Serve and record a request that is not for inference. Those record themselves."""
        reply = RecordedReply(self._request_path, scope, send)
        request_id = reply.begin(label)
        reply.add_default_headers([request_id_header(request_id)])
        try:
            if isinstance(target, MountMatch):
                assert self._mounts is not None
                await self._mounts.serve_http(target, request_id, receive, reply.send)
            else:
                await target(scope, receive, reply.send)
            reply.on_app_returned()
        except Exception as error:
            fields = log_fields(request_id, client_request_id(dict(scope["headers"])))
            log.exception("A request to %s failed.", label, extra=fields)
            if not reply.status:
                await send_error(scope, reply.send, error)
        finally:
            reply.record()

    def _add_endpoint(self, endpoint: Endpoint) -> None:
        self._inference[endpoint.path] = InferenceApp(endpoint, self._request_path.tokens)
        if self._allows_fast_routes:
            self.fast_routes[f"POST {endpoint.path} HTTP/1.1\r".encode()] = endpoint

    def _load_openai(self) -> OpenAIRoutes:
        from corkserve.framework.server.http.openai_routes import OpenAIRoutes

        application, path = self._application, self._request_path
        labels = {route.method: route.path for route in application.routes}  # One for a method.
        for route in application.openai_routes:
            name = application.entry.name
            self._add_endpoint(path.make_endpoint(route, name, labels[route.method]))
        return OpenAIRoutes(application)

    def _is_openai(self, scope: Scope, path: str) -> bool:
        """The user's own routes keep their paths under /v1, and mounted apps get unknown ones."""
        openai = self._openai
        if openai is None or not openai.covers(path) or scope["type"] != "http":
            return False
        if path in self._own_paths:
            return False
        return openai.has_route(path) or self._find_mount(scope, path) is None

    def _load_v2(self) -> V2Routes:
        """A service imports the protocol and adds its routes only once a client uses it."""
        if self._v2 is None:
            from corkserve.framework.server.http.v2_routes import V2Routes
            from corkserve.framework.server.served_models import ServedModels

            models = self.controlled or ServedModels(self._request_path, self._codecs)
            name = self._request_path.deployment.settings.server.id
            self._v2 = V2Routes(models, self._application.path_prefix, name)
            self._add_v2_endpoints(self._v2)
        return self._v2

    def _add_v2_endpoints(self, v2: V2Routes) -> None:
        for route, runner, label in v2.infer_routes():
            scope = {"type": "http", "method": "POST", "path": route.path, "headers": []}
            if self._is_v2(scope, route.path):
                self._add_endpoint(self._request_path.make_endpoint(route, runner, label))
                if label in self._codecs:
                    self._method_paths[route.path] = label

    def _replace_endpoints(self) -> None:
        """Under model control, every inference route is a model's."""
        from corkserve.framework.server.controlled_models import unloaded

        old, self._inference = self._inference, {}
        self.fast_routes.clear()
        self._add_v2_endpoints(self._load_v2())
        for path, app in old.items():
            new = self._inference.get(path)
            app.endpoint.successor = unloaded(app.endpoint) if new is None else new.endpoint

    def _is_v2(self, scope: Scope, path: str) -> bool:
        """The user's own routes and mounted apps keep the paths that they have under /v2."""
        is_under = f"{self._without_prefix(path)}/".startswith(f"{_V2}/")
        if not is_under or scope["type"] != "http" or path in self._own_paths:
            return False
        mount = self._find_mount(scope, path)
        return mount is None or not mount.has_route

    def _without_prefix(self, path: str) -> str:
        prefix = self._application.path_prefix
        return path.removeprefix(prefix) if path.startswith(prefix + _V2) else path

    def _find_mount(self, scope: Scope, path: str) -> MountMatch | None:
        """The server's own routes come before mounted apps, with three exceptions.

        An app that has a route there gets the front page, the short status paths, and an inference
        path with another HTTP method than POST.
        """
        if self._mounts is None:
            return None
        if scope["type"] != "http" or path not in self._own_paths:
            return self._mounts.find(scope, path)
        prefix = self._application.path_prefix
        is_short = path in SHORT_PATHS or path.removeprefix(prefix) in SHORT_PATHS
        if not (path.endswith("/") or is_short or path in self._inference):
            return None
        mount = self._mounts.find(scope, path)
        return mount if mount and mount.has_route else None
