"""Passes an HTTP request or a WebSocket on to a command.

While the command starts again, a request waits, until `traffic.timeout` ends it. Only a refused
connection is tried again, since nothing has been sent on it.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar
from urllib.parse import quote, unquote

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake
from websockets.frames import EXTERNAL_CLOSE_CODES, CloseCode

from corkserve.exceptions import InternalServerError
from corkserve.framework.commands.command import Command
from corkserve.framework.commands.process import HOST, POLL_S
from corkserve.observability.logs import log

T = TypeVar("T")
Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization"),
    *(b"proxy-connection", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}
_FORWARDED = (b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto")
_NOT_SENT = {b"host", b"content-length", b"expect", *_FORWARDED}
_NOT_RETURNED = {b"date", b"server"}  # The API server adds its own.


async def pass_on(command: Command, scope: Scope, receive: Receive, send: Send) -> None:
    await (_pass_http if scope["type"] == "http" else _pass_websocket)(
        command, scope, receive, send
    )


async def _pass_http(command: Command, scope: Scope, receive: Receive, send: Send) -> None:
    request = httpx.Request(
        scope["method"],
        command.url,
        headers=_request_headers(scope),
        content=await Request(scope, receive).body(),
        extensions={"target": _target(scope)},
    )
    try:
        response = await _when_up(command, lambda: command.transport.handle_async_request(request))
    except httpx.TransportError as error:
        text = f"The command of {command.service} gave no answer."
        log.error("%s %r", text, error)
        await JSONResponse({"error": text}, 502)(scope, receive, send)
        return
    try:
        own, root = f"{command.url}/".encode(), f"{quote(scope['root_path'])}/".encode()
        headers = [
            (name, value.replace(own, root, 1) if name == b"location" else value)
            for name, value in _end_to_end(response.headers.raw, _NOT_RETURNED)
        ]
        await send(
            {"type": "http.response.start", "status": response.status_code, "headers": headers}
        )
        async for data in response.aiter_raw():
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})
    except httpx.TransportError:
        text = f"The command of {command.service} broke its answer off."
        raise InternalServerError(text) from None
    finally:
        await response.aclose()


async def _pass_websocket(command: Command, scope: Scope, receive: Receive, send: Send) -> None:
    await receive()  # "websocket.connect"
    headers = [
        (name.decode("latin-1"), value.decode("latin-1"))
        for name, value in _request_headers(scope)
        if not name.startswith(b"sec-websocket-")
    ]

    async def open_socket() -> ClientConnection:
        # With a socket of our own, the library uses no proxy and follows no redirect.
        return await connect(
            f"ws://{HOST}:{command.port}{_target(scope).decode('latin-1')}",
            sock=await asyncio.to_thread(socket.create_connection, (HOST, command.port)),
            additional_headers=headers,
            subprotocols=scope.get("subprotocols") or None,
            user_agent_header=None,
            compression=None,
            max_size=None,
            ping_interval=None,  # A busy command is still there.
        )

    try:
        theirs = await _when_up(command, open_socket)
    except (InvalidHandshake, OSError, EOFError, ValueError, asyncio.TimeoutError):
        await send({"type": "websocket.close"})
        return
    async with theirs:
        await send({"type": "websocket.accept", "subprotocol": theirs.subprotocol})
        inward = asyncio.create_task(_pass_messages_in(receive, theirs))
        try:
            with contextlib.suppress(ConnectionClosed):
                async for data in theirs:
                    kind = "text" if isinstance(data, str) else "bytes"
                    await send({"type": "websocket.send", kind: data})
            code = _sendable(theirs.protocol.close_code)
            reason = theirs.protocol.close_reason
            await send({"type": "websocket.close", "code": code, "reason": reason})
        finally:
            inward.cancel()


async def _pass_messages_in(receive: Receive, theirs: ClientConnection) -> None:
    with contextlib.suppress(ConnectionClosed):
        while (message := await receive())["type"] == "websocket.receive":
            text = message.get("text")
            await theirs.send(message["bytes"] if text is None else text)
        await theirs.close(_sendable(message.get("code")), message.get("reason") or "")


def _sendable(code: int | None) -> int:
    """Some codes only report that a peer gave none, or vanished."""
    if code is None or code == CloseCode.NO_STATUS_RCVD:
        return CloseCode.NORMAL_CLOSURE
    return code if code in EXTERNAL_CLOSE_CODES or code >= 3000 else CloseCode.INTERNAL_ERROR


async def _when_up(command: Command, attempt: Callable[[], Awaitable[T]]) -> T:
    while True:
        if not command.is_down:
            with contextlib.suppress(httpx.ConnectError, ConnectionRefusedError):
                return await attempt()
        await asyncio.sleep(POLL_S)


def _target(scope: Scope) -> bytes:
    """The path below the mount and the query, encoded as the client sent them."""
    raw: bytes = scope.get("raw_path") or b""
    if unquote(raw.decode("latin-1")) != scope["path"]:  # Middleware has changed the path.
        raw = quote(scope["path"]).encode()
    path = b"/" + b"/".join(raw.split(b"/")[scope["root_path"].count("/") + 1 :])
    return path + b"?" + query if (query := scope["query_string"]) else path


def _request_headers(scope: Scope) -> Headers:
    client = (scope.get("client") or ("",))[0]
    scheme = scope["scheme"].replace("ws", "http")
    values = client.encode(), dict(scope["headers"]).get(b"host", b""), scheme.encode()
    forwarded = [pair for pair in zip(_FORWARDED, values, strict=True) if pair[1]]
    return _end_to_end(scope["headers"], _NOT_SENT) + forwarded


def _end_to_end(headers: Iterable[tuple[bytes, bytes]], left_out: set[bytes]) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    named = b",".join(value for name, value in lowered if name == b"connection")
    left_out = left_out | _HOP_BY_HOP | {name.strip() for name in named.lower().split(b",")}
    return [pair for pair in lowered if pair[0] not in left_out]
