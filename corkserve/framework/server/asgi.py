"""Inference over ASGI: streams, methods that take a context, and whatever is behind middleware."""

from __future__ import annotations

import asyncio
from typing import Any

from starlette.types import Receive, Scope, Send

from corkserve.exceptions import CorkserveException
from corkserve.framework.codecs.base import Body, Headers, Response
from corkserve.framework.scopes import portable_scope
from corkserve.framework.server.budget import BodyBudget
from corkserve.framework.server.compression import decompress
from corkserve.framework.server.exchange import Endpoint, Exchange, with_head
from corkserve.framework.server.guard import REFUSAL
from corkserve.runners.link.messages import RequestHead, ResponseHead

_BODILESS_STATUSES = (204, 304)


class ClientLeft(Exception):
    pass


class InferenceApp:
    def __init__(
        self, endpoint: Endpoint, is_stream: bool, wants_request: bool, budget: BodyBudget
    ) -> None:
        self.endpoint = endpoint
        self.is_plain = not (is_stream or wants_request)
        self._kind = _StreamExchange if is_stream else Exchange
        self._wants_request = wants_request
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        client, budget, inflated_bytes = _AsgiClient(scope), self._budget, 0
        try:
            sent = body = await read_body(receive)
            if encoding := headers.pop(b"content-encoding", None):
                body = decompress(sent, encoding, budget)
        except ClientLeft:
            return
        except CorkserveException as error:
            exchange = self._kind(self.endpoint, client, headers)
            exchange.on_error(error)
        else:
            exchange = self._kind(self.endpoint, client, headers)
            if self._wants_request:
                exchange.head = RequestHead(portable_scope(scope), bytes(sent))
            exchange.start(body)
            inflated_bytes = 0 if body is sent else len(body)
            del sent, body  # The call has what it needs of them.
        budget.free_bytes -= inflated_bytes
        watcher = asyncio.create_task(client.watch(receive))
        try:
            while (message := await client.outbox.get()) is not None:
                await send(message)
                if message.get("more_body"):
                    exchange.grant(1)
                elif "body" in message:
                    break
        finally:
            budget.free_bytes += inflated_bytes
            watcher.cancel()
            exchange.leave()


class _AsgiClient:
    def __init__(self, scope: Scope) -> None:
        self.address = address_of(scope)
        # ASGI messages to send. None ends the response where it is.
        self.outbox: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()

    def respond(self, response: Response, request_id: int) -> None:
        status, _, body, _ = response
        has_body = status not in _BODILESS_STATUSES
        self.begin(response, request_id, len(body) if has_body else None)
        self.write(body if has_body else b"", is_last=True)

    def begin(self, response: Response, request_id: int, length: int | None) -> None:
        status, content_type, _, others = response
        headers = [(b"content-type", content_type), request_id_header(request_id), *others]
        if length is not None:
            headers.append((b"content-length", b"%d" % length))
        self.outbox.put_nowait(
            {"type": "http.response.start", "status": status, "headers": headers}
        )

    def write(self, body: Body, is_last: bool) -> None:
        message = {"type": "http.response.body", "body": bytes(body), "more_body": not is_last}
        self.outbox.put_nowait(message)

    async def watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.outbox.put_nowait(None)


class _StreamExchange(Exchange):
    __slots__ = ("_begun", "_sent_bytes")
    client: _AsgiClient

    def __init__(self, endpoint: Endpoint, client: _AsgiClient, headers: Headers) -> None:
        super().__init__(endpoint, client, headers)
        self._begun: Response | None = None
        self._sent_bytes = 0

    def on_chunk(self, item: Any, head: ResponseHead | None) -> None:
        try:
            content_type, chunk = self.endpoint.codec.encode_chunk(item, self.headers)
        except Exception as error:
            self.cancel()
            self.fail_here(error)
            return
        self._begin(content_type, head)
        self._sent_bytes += len(chunk)
        self.client.write(chunk, is_last=False)

    def on_result(self, value: Any, head: ResponseHead | None) -> None:
        status, content_type, _, _ = self._begin(b"text/event-stream; charset=utf-8", head)
        self.close(status, content_type, self._sent_bytes)
        self.client.write(b"", is_last=True)

    def on_error(self, error: BaseException) -> None:
        if self._begun is None:
            super().on_error(error)
        else:
            # The status has gone. Breaking off is the one way left to say that this is not all.
            status = self.endpoint.codec.encode_error(error)[0]
            self.close(status, self._begun[1], self._sent_bytes)
            self.client.outbox.put_nowait(None)

    def _begin(self, content_type: bytes, head: ResponseHead | None) -> Response:
        if self._begun is None:
            del self.endpoint.traffic.unanswered[self]  # The timeout is for the reply's start.
            response: Response = (200, content_type, b"", ())
            self._begun = response if head is None else with_head(response, head)
            if self.watch is not None:
                self._begun = self.watch.annotate(self._begun)
            self.client.begin(self._begun, self.request_id, None)
        return self._begun


async def read_body(receive: Receive) -> Body:
    """The guard keeps it within its limits, and says why when it cuts one off."""
    body = bytearray()
    while (message := await receive())["type"] != "http.disconnect":
        body += message.get("body", b"")
        if not message.get("more_body"):
            return body
    raise message.get(REFUSAL) or ClientLeft()


def address_of(scope: Scope) -> str:
    return "{}:{}".format(*scope["client"]) if scope.get("client") else "-"


def request_id_header(request_id: int) -> tuple[bytes, bytes]:
    return b"x-bentoml-request-id", b"%016x" % request_id
