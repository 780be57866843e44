"""Passes requests for mounted apps to a worker, where the apps run."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette import routing
from starlette.types import Message, Receive, Scope, Send

from corkserve.exceptions import CorkserveException, InternalServerError
from corkserve.framework.headers import check_headers
from corkserve.framework.mounts import WANTS_MESSAGE
from corkserve.framework.scopes import portable_scope
from corkserve.framework.server.http.asgi import (
    ClientLeft,
    ReplyProgress,
    mark_broken_off,
    read_body,
    send_error,
    tenant_of,
    wait_for_disconnect,
)
from corkserve.framework.server.replies import client_request_id
from corkserve.framework.server.tokens import Tokens
from corkserve.framework.server.tracker import RequestTracker
from corkserve.framework.web import Mount
from corkserve.observability.logs import log
from corkserve.runners.client.request import ClientRequest, Starter, timed_out
from corkserve.runners.rpc.messages import ResponseHead


class MountMatch(NamedTuple):
    """The mounted app that serves a path."""

    mount_index: int
    label: str  # The app's pattern for the path, or else the mount's prefix.
    has_route: bool  # False: the path is under the mount, whose routes do not have it.
    scope: Scope  # As the app is to see it.


class MountProxy:
    """Finds the mounted app for a path, and relays its ASGI messages."""

    def __init__(
        self, mounts: Sequence[Mount], method: Starter, tracker: RequestTracker, tokens: Tokens
    ) -> None:
        self._mounts = [routing.Mount(mount.path, mount.app) for mount in mounts]
        self._method = method
        self._tracker = tracker
        self._tokens = tokens

    def find(self, scope: Scope, path: str) -> MountMatch | None:
        """The first app with a route for the path; failing that, the first mounted above it."""
        fallback = None
        for index, mount in enumerate(self._mounts):
            if path == mount.path:  # The app's root, without the slash.
                scope = {**scope, "path": scope["path"] + "/"}
            match, added = mount.matches(scope)
            if match is routing.Match.NONE:
                continue
            inner, prefix = {**scope, **added}, mount.path or "/"
            if not hasattr(mount.app, "routes"):  # Only it knows what it serves.
                return MountMatch(index, prefix, True, inner)
            for route in mount.routes:
                if route.matches(dict(inner))[0] is not routing.Match.NONE:
                    label = mount.path + getattr(route, "path", "")
                    return MountMatch(index, label or "/", True, inner)
            fallback = fallback or MountMatch(index, prefix, False, inner)
        return fallback

    async def serve_http(
        self, mount: MountMatch, request_id: int, receive: Receive, send: Send
    ) -> None:
        refusal = self._tracker.begin()
        try:
            if refusal is not None:
                raise refusal
            request = self._open(mount, bytes(await read_body(receive)), request_id)
            await self._relay_http(mount, request, receive, send)
        except ClientLeft:
            pass
        except CorkserveException as error:
            await send_error(mount.scope, send, error)
        finally:
            self._tracker.end()

    def _open(self, mount: MountMatch, body: bytes, request_id: int = 0) -> _ProxiedRequest:
        now_s, headers = time.monotonic(), dict(mount.scope["headers"])
        client_id = client_request_id(headers)
        request = _ProxiedRequest(now_s, now_s + self._tracker.timeout_s, request_id, client_id)
        request.set_tenant(*tenant_of(mount.scope, headers, self._tokens))
        arguments = {"index": mount.mount_index, "scope": portable_scope(mount.scope), "body": body}
        self._method.start(request, arguments)
        return request

    async def _relay_http(
        self, mount: MountMatch, request: _ProxiedRequest, receive: Receive, send: Send
    ) -> None:
        """Raises only before the response has begun. A later error breaks the response off."""
        timeout_s, progress = self._tracker.timeout_s, ReplyProgress()

        async def watch() -> None:
            await wait_for_disconnect(receive)
            request.on_error(ClientLeft())

        watcher = asyncio.create_task(watch())
        timer = asyncio.get_running_loop().call_later(
            timeout_s, request.on_error, timed_out(mount.label, timeout_s)
        )

        async def pass_on(message: Message) -> None:
            progress.note(message)
            await send(message)
            request.grant(1)

        try:
            if (first := await request.next()) is None:
                raise InternalServerError(f"The app at {mount.label} sent no response.")
            timer.cancel()
            _check_head(first)
            await pass_on(first)
            try:
                while not progress.is_complete and (message := await request.next()) is not None:
                    await pass_on(message)
                    if not message.get("more_body"):
                        return
                if progress.is_complete:  # It has its declared length, so end it for the app.
                    await send({"type": "http.response.body"})
            except CorkserveException:
                mark_broken_off(mount.scope)
        finally:
            timer.cancel()
            watcher.cancel()
            if progress.is_complete:  # Its background tasks may still be running.
                request.discard_rest()
            else:
                request.cancel()

    async def serve_websocket(self, mount: MountMatch, receive: Receive, send: Send) -> None:
        await receive()  # The worker makes its own "websocket.connect".
        request = self._open(mount, b"")
        reader: asyncio.Task[None] | None = None

        async def pass_one_on() -> None:
            request.feed(await receive())

        try:
            while (message := await request.next()) is not None:
                if message["type"] == WANTS_MESSAGE:
                    reader = asyncio.create_task(pass_one_on())
                else:
                    _check_head(message)
                    await send(message)
                request.grant(1)
        except (CorkserveException, ValueError) as error:
            if isinstance(error, ValueError):
                log.exception("A WebSocket at %s failed.", mount.label)
            with contextlib.suppress(OSError, RuntimeError):  # It may be closed already.
                await send({"type": "websocket.close", "code": 1011})
        except OSError:  # The client has left.
            pass
        finally:
            request.cancel()
            if reader is not None:
                reader.cancel()


def _check_head(message: Message) -> None:
    """Check the headers of a message that opens a response or a WebSocket."""
    check_headers(message.get("headers") or ())
    if subprotocol := message.get("subprotocol"):
        check_headers([(b"sec-websocket-protocol", subprotocol.encode())])


class _ProxiedRequest(ClientRequest):
    """A request to a mounted app, whose chunks are the app's ASGI messages."""

    __slots__ = ("_events",)
    _is_discarding = False

    def __init__(
        self, arrived_s: float, deadline_s: float, request_id: int, client_id: str
    ) -> None:
        super().__init__(arrived_s, deadline_s)
        self.request_id = request_id
        self.client_request_id = client_id
        self._events: asyncio.Queue[Message | BaseException | None] = asyncio.Queue()

    async def next(self) -> Message | None:
        event = await self._events.get()
        if isinstance(event, BaseException):
            raise event
        return event

    def discard_rest(self) -> None:
        """The client has the whole response. Let the app finish, unless it streams on."""
        self._is_discarding = True
        while not self._events.empty():
            if isinstance(event := self._events.get_nowait(), dict):
                self.on_chunk(event, None)

    def on_chunk(self, item: Any, head: ResponseHead | None) -> None:
        if not self._is_discarding:
            self._events.put_nowait(item)
        elif item.get("body") and item.get("more_body"):
            self.cancel()
        else:
            self.grant(1)

    def on_result(self, value: Any, head: ResponseHead | None) -> None:
        self._events.put_nowait(None)

    def on_error(self, error: BaseException) -> None:
        self._events.put_nowait(error)
