"""The server's own ASGI middleware. `ApiServer._middleware_stack` gives the order."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corkserve.framework.headers import Header, with_defaults
from corkserve.framework.server.http.asgi import (
    BEARER,
    REFUSAL,
    ReplyProgress,
    address_of,
    path_of,
    send_error,
    tenant_of,
)
from corkserve.framework.server.replies import client_request_id, echo_of
from corkserve.framework.server.request_path import RequestPath
from corkserve.framework.server.tokens import Tokens, Unauthorized, challenge
from corkserve.framework.server.tracker import BodyCharge, RequestTracker
from corkserve.observability.metrics import CLIENT_LEFT, RequestMetrics

# A key of the scope: the path that the client asked for, if middleware is shown another.
ORIGINAL_PATH = "corkserve.original_path"
# A key of the scope: a list that is empty until the request reaches the router. Middleware may
# copy the scope, but the copies share the list.
_ROUTED = "corkserve.routed"


@dataclass
class V2PathMiddleware:
    """Shows later middleware a v2 request under the own path of its method.

    Otherwise v2 would be a way around middleware that protects a method by its path.
    """

    app: ASGIApp
    method_path: Callable[[Scope], str | None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (path := self.method_path(scope)):
            shown, original = scope.get("root_path", "") + path, path_of(scope)
            scope = {**scope, "path": shown, "raw_path": shown.encode(), ORIGINAL_PATH: original}
        await self.app(scope, receive, send)


@dataclass
class MetricsMiddleware:
    """Records the requests that later middleware answers itself, and echoes X-Request-ID."""

    app: ASGIApp
    path: RequestPath
    label: Callable[[Scope], str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        routed: list[bool] = []
        scope[_ROUTED] = routed
        asked = dict(scope)  # Later middleware may change the path in place.
        reply = RecordedReply(self.path, scope, send, lambda: None if routed else self.label(asked))
        if b"x-request-id" in (headers := dict(scope["headers"])):
            reply.add_default_headers(echo_of(client_request_id(headers)))
        try:
            await self.app(scope, receive, reply.send)
            reply.on_app_returned()
        finally:
            reply.record()


def mark_routed(scope: Scope) -> None:
    """Tell `MetricsMiddleware` that the router records this request."""
    scope.get(_ROUTED, []).append(True)


class RecordedReply(ReplyProgress):
    """Passes a reply on, and records its request in the metrics and the access log.

    It records before it sends the last byte, so a client with its reply finds it in the metrics.
    """

    def __init__(
        self,
        path: RequestPath,
        scope: Scope,
        send: Send,
        late_label: Callable[[], str | None] = lambda: None,
    ) -> None:
        """If `begin` is not called, `late_label` is asked at the end. None records nothing."""
        super().__init__(scope["method"] == "HEAD")
        self._request_path = path
        self._scope = scope
        self._send = send
        self._late_label = late_label
        self._started_s = time.monotonic()
        self._default_headers: Sequence[Header] = ()
        self._metrics: RequestMetrics | None = None
        self._label = ""
        self._request_id = 0
        self._is_recorded = False

    def begin(self, label: str) -> int:
        """Count the request as in progress, and return its id."""
        self._label, self._metrics = label, self._request_path.metrics_for(label)
        if self._metrics is not None:
            self._metrics.in_progress[0] += 1
        self._request_id = next(self._request_path.tracker.request_ids)
        return self._request_id

    def add_default_headers(self, headers: Sequence[Header]) -> None:
        self._default_headers = [*self._default_headers, *headers]

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = list(message.get("headers", ()))
            if self._default_headers:
                headers = with_defaults(headers, self._default_headers)
            message = {**message, "headers": headers}
        self.note(message)
        if self.is_complete:
            self.record()
        await self._send(message)

    def on_app_returned(self) -> None:
        """An app returns without a reply when its client has left."""
        self.status = self.status or CLIENT_LEFT

    def record(self) -> None:
        """Only the first call does anything."""
        if self._is_recorded:
            return
        self._is_recorded = True
        if not self._request_id:
            if (label := self._late_label()) is None:
                return
            self.begin(label)
        status, duration_s = self.status or 500, time.monotonic() - self._started_s
        scope, path = self._scope, path_of(self._scope)
        headers = dict(scope["headers"])
        tenant, _, has_key = tenant_of(scope, headers, self._request_path.tokens)
        if self._metrics is not None:
            self._metrics.finish(status, duration_s)
            if tenant:
                self._request_path.tenant_requests.count(tenant, has_key, self._label, status)
        if access_log := self._request_path.access_log_for(path):
            request = address_of(scope), scope["method"], path, headers
            response = status, self.content_type, self.body_bytes
            access_log.add(request, response, duration_s, self._request_id, tenant)


@dataclass
class ServerHeaderMiddleware:
    """Adds the `Server` header behind the user's middleware, which can then change or remove it."""

    app: ASGIApp
    value: bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = with_defaults(list(message.get("headers", ())), [(b"server", self.value)])
                message = {**message, "headers": headers}
            await send(message)

        await self.app(scope, receive, send_with_header)


@dataclass
class ConnectionLimitMiddleware:
    """Refuses everything but probes on a connection that is over `max_connections`."""

    app: ASGIApp
    is_probe: Callable[[Scope], bool]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = scope.get("state", {}).pop(REFUSAL, None)
        if error is None or self.is_probe(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1013})
        else:
            await send_error(scope, send, error, (b"connection", b"close"))


@dataclass
class AuthMiddleware:
    """Refuses everything but probes unless it has a valid token."""

    app: ASGIApp
    tokens: Tokens
    is_probe: Callable[[Scope], bool]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        bearer = scope[BEARER] = self.tokens.admit(headers)
        if bearer is not None or scope["type"] == "lifespan" or self.is_probe(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            text = (
                "Send an API key or api_server.auth_token as a bearer token, or as a browser's "
                "password."
            )
            await send_error(scope, send, Unauthorized(text), challenge(headers))


@dataclass
class BodyLimitMiddleware:
    """Keeps each request's body within the limits on bytes, as the app reads it.

    To the app, a body that is over a limit looks like a client that has left. The server's own
    routes find the error in that message, and answer in their own format. For others, this answers.
    """

    app: ASGIApp
    tracker: RequestTracker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        charge, has_replied = BodyCharge(self.tracker), False
        declared = dict(scope["headers"]).get(b"content-length", b"").strip().lstrip(b"0")[:30]
        error = self.tracker.size_error(int(declared)) if declared.isdigit() else None

        async def receive_within_limits() -> Message:
            nonlocal error
            if error is None:
                message = await receive()
                if (error := charge.add(len(message.get("body", b"")))) is None:
                    return message
            return {"type": "http.disconnect", REFUSAL: error}

        async def send_and_release(message: Message) -> None:
            nonlocal has_replied
            has_replied = True
            if message["type"] == "http.response.body" and not message.get("more_body"):
                charge.release()  # Before the client can send its next request.
            await send(message)

        try:
            await self.app(scope, receive_within_limits, send_and_release)
        except ClientDisconnect:  # Middleware that reads bodies raises it. It is not a fault.
            pass
        except Exception:
            if error is None or has_replied:
                raise
        finally:
            charge.release()
        if error is not None and not has_replied:
            await send_error(scope, send, error)
