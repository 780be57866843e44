"""What every ASGI request passes before the user's middleware sees it: token, room and size."""

from __future__ import annotations

from collections.abc import Callable
from http import HTTPStatus

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corkserve.exceptions import CorkserveException
from corkserve.framework.codecs.base import Headers
from corkserve.framework.codecs.errors import error_response
from corkserve.framework.server.budget import BodyBudget
from corkserve.framework.server.tokens import Tokens, challenge

# A key of a scope's state, or of an "http.disconnect": the error that the request is to be given.
REFUSAL = "corkserve.refusal"


class _Unauthorized(CorkserveException):
    error_code = HTTPStatus.UNAUTHORIZED
    _is_public = True


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        budget: BodyBudget,
        tokens: Tokens | None,
        is_probe: Callable[[Scope], bool],
    ) -> None:
        self._app = app
        self._budget = budget
        self._tokens = tokens
        self._is_probe = is_probe

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers: Headers = dict(scope["headers"])
        no_room = scope.get("state", {}).pop(REFUSAL, None)
        is_stranger = self._tokens is not None and not self._tokens.admit(headers)
        is_refused = (no_room or is_stranger) and not self._is_probe(scope)
        if scope["type"] == "websocket":
            if is_refused:
                await send({"type": "websocket.close", "code": 1013 if no_room else 1008})
            else:
                await self._app(scope, receive, send)
        elif not is_refused:
            await _Passing(self._budget, headers, receive, send).through(self._app, scope)
        elif no_room:
            await send_error(send, no_room, (b"connection", b"close"))
        else:
            text = "Send api_server.auth_token as a bearer token, or as a browser's password."
            await send_error(send, _Unauthorized(text), challenge(headers))


class _Passing:
    """One request, whose body is counted as the app reads it.

    To the app, a body that may not be read looks like a client that has left. The server's own
    routes find the reason in that message, and answer in their dialect. For others, this answers.
    """

    def __init__(self, budget: BodyBudget, headers: Headers, receive: Receive, send: Send) -> None:
        self._budget = budget
        self._receive = receive
        self._send = send
        self._held_bytes = 0
        self._has_replied = False
        declared = headers.get(b"content-length", b"").strip().lstrip(b"0")[:30]
        self._refusal = budget.refusal(int(declared)) if declared.isdigit() else None

    async def through(self, app: ASGIApp, scope: Scope) -> None:
        try:
            await app(scope, self._counted_receive, self._noted_send)
        except ClientDisconnect:  # From middleware that reads bodies. It is no fault of ours.
            pass
        except Exception:
            if self._refusal is None or self._has_replied:
                raise
        finally:
            self._release()
        if self._refusal is not None and not self._has_replied:
            await send_error(self._send, self._refusal)

    async def _counted_receive(self) -> Message:
        if self._refusal is None:
            message = await self._receive()
            size_bytes = len(message.get("body", b""))
            self._refusal = self._budget.refusal(self._held_bytes + size_bytes, self._held_bytes)
            if self._refusal is None:
                self._held_bytes += size_bytes
                self._budget.free_bytes -= size_bytes
                return message
        return {"type": "http.disconnect", REFUSAL: self._refusal}

    async def _noted_send(self, message: Message) -> None:
        self._has_replied = True
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._release()  # Before the client can come back with another.
        await self._send(message)

    def _release(self) -> None:
        self._budget.free_bytes += self._held_bytes
        self._held_bytes = 0


async def send_error(send: Send, error: BaseException, *extra: tuple[bytes, bytes]) -> None:
    status, content_type, body, others = error_response(error)
    headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
    start = {"type": "http.response.start", "status": status}
    await send({**start, "headers": [*headers, *others, *extra]})
    await send({"type": "http.response.body", "body": bytes(body)})
