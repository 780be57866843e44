"""The ASGI transport for inference: for requests behind middleware, and for unusual ones."""

from __future__ import annotations

import asyncio
from collections import deque

from starlette.types import Message, Receive, Scope, Send

from corkserve.exceptions import CorkserveException
from corkserve.framework.codecs.base import Body, Response
from corkserve.framework.scopes import VARIABLES_KEY, plain_scope, portable_scope
from corkserve.framework.server.compression import decompress
from corkserve.framework.server.http.asgi import (
    ON_DISCONNECT,
    ClientLeft,
    address_of,
    mark_broken_off,
    read_body,
    tenant_of,
    wait_for_disconnect,
)
from corkserve.framework.server.http.streams import open_stream
from corkserve.framework.server.inference import Endpoint, InferenceRequest, ReplyStream
from corkserve.framework.server.replies import all_headers
from corkserve.framework.server.tokens import Tokens
from corkserve.runners.rpc.messages import RequestHead


class InferenceApp:
    """The ASGI app of one inference route."""

    def __init__(self, endpoint: Endpoint, tokens: Tokens) -> None:
        self.endpoint = endpoint
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint, headers = self.endpoint, dict(scope["headers"])
        responder, tenant = AsgiResponder(scope), tenant_of(scope, headers, self._tokens)
        try:
            sent = body = await read_body(receive)
            if encoding := headers.pop(b"content-encoding", None):
                body = await decompress(sent, encoding, endpoint.tracker)
        except ClientLeft:
            return
        except CorkserveException as error:
            request = InferenceRequest(endpoint, responder, headers)
            request.set_tenant(*tenant)
            request.on_error(error)
        else:
            head = None
            if endpoint.wants_request:
                head = RequestHead(portable_scope(scope), bytes(sent))
            elif VARIABLES_KEY in scope:
                head = RequestHead(portable_scope(scope), b"")
            # `BodyLimitMiddleware` has charged the bytes that were sent.
            inflated_bytes = 0 if body is sent else len(body)
            request = InferenceRequest(endpoint, responder, headers, inflated_bytes, head)
            if tenant.name:
                request.set_tenant(*tenant)
            request.start(body)
            del sent, body  # Free them while the request waits.
        await responder.send_reply(request, receive, send)


class AsgiResponder:
    """Queues one reply as ASGI messages, and sends them as fast as the client reads."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._outbox: deque[Message | None] = deque()  # None breaks the reply off.
        self._queued: asyncio.Future[None] | None = None
        self._ungranted_chunks = 0  # The worker gets credit for a chunk once it has been sent.

    @property
    def address(self) -> str:
        return address_of(self._scope)

    def respond(self, response: Response, request: InferenceRequest) -> None:
        headers = all_headers(response, request.request_id, is_whole=True)
        self._queue(
            {"type": "http.response.start", "status": response[0], "headers": headers},
            {"type": "http.response.body", "body": bytes(response[2]), "more_body": False},
        )

    def open_stream(self, request: InferenceRequest) -> ReplyStream:
        return open_stream(request, self)

    def write_head(self, response: Response, request: InferenceRequest) -> None:
        headers = all_headers(response, request.request_id, is_whole=False)
        self._queue({"type": "http.response.start", "status": response[0], "headers": headers})

    def write_body(self, body: Body, is_last: bool, is_chunk: bool) -> None:
        self._ungranted_chunks += is_chunk
        self._queue({"type": "http.response.body", "body": bytes(body), "more_body": not is_last})

    def plain_scope(self) -> Scope:
        return plain_scope(self._scope)

    def break_off(self) -> None:
        self._queue(None)

    async def send_reply(self, request: InferenceRequest, receive: Receive, send: Send) -> None:
        watcher, on_disconnect = None, self._scope.get(ON_DISCONNECT)
        if on_disconnect and not request.endpoint.is_stream:  # Middleware may end a stream itself.
            on_disconnect(self.break_off)
        else:
            watcher = asyncio.create_task(self._break_off_at_disconnect(receive))
        try:
            while True:
                if not self._outbox:
                    self._queued = asyncio.get_running_loop().create_future()
                    await self._queued
                if (message := self._outbox.popleft()) is None:
                    mark_broken_off(self._scope)
                    return
                is_body, is_last = "body" in message, not message.get("more_body")
                await send(message)
                if is_body and is_last:
                    return
                if is_body:
                    self._ungranted_chunks -= 1
                    request.grant(1)
        finally:
            if watcher is not None:
                watcher.cancel()
            request.on_client_left()
            if self._ungranted_chunks:  # The worker needs them to reach its background tasks.
                request.grant(self._ungranted_chunks)

    def _queue(self, *messages: Message | None) -> None:
        self._outbox += messages
        if self._queued is not None and not self._queued.done():
            self._queued.set_result(None)

    async def _break_off_at_disconnect(self, receive: Receive) -> None:
        await wait_for_disconnect(receive)
        self.break_off()
