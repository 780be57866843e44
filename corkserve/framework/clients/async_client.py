"""The client for coroutines. One instance belongs to one event loop."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from typing import Any

import anyio
import httpx
from typing_extensions import Self

from corkserve.framework.clients.base import POLL_INTERVAL_S, PROBE_HEADERS, Attempts, BaseClient
from corkserve.framework.clients.replies import StreamReader, read_reply
from corkserve.framework.clients.route import RemoteRoute
from corkserve.framework.clients.tasks import AsyncTask


class AsyncHTTPClient(BaseClient[httpx.AsyncClient]):
    """As `SyncHTTPClient`, but it connects on `async with`, or else at its first request."""

    _http_class = httpx.AsyncClient

    async def is_ready(self, timeout: float | None = None) -> bool:
        limit_s = timeout or self.timeout
        try:
            probe = await self._http.get("/readyz", headers=PROBE_HEADERS, timeout=limit_s)
        except httpx.TransportError:
            return False
        return probe.status_code == 200

    async def wait_until_server_ready(self, timeout: float | None = None) -> None:
        for limit_s in self._probe_timeouts_s(timeout):
            if await self.is_ready(limit_s):
                return
            await anyio.sleep(POLL_INTERVAL_S)

    async def _connect(self) -> None:
        if not self._routes:
            if self._ready_timeout_s != 0:
                await self.wait_until_server_ready(self._ready_timeout_s)
            self._learn(await self._http.get("/schema.json", headers=PROBE_HEADERS))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return a coroutine, or an async iterator for a method that streams."""

        def start() -> Any:
            route = self._route(name)
            run = self._stream if route.is_stream else self._call
            return run(route, self._attempts(route, args, kwargs))

        return start() if self._routes else _FirstCall(self._connect, start)

    async def request(self, method: str, url: str, **kwargs: Any) -> httpx.Response:
        """Reach any other route, such as a mounted app's. Takes httpx's arguments."""
        return await self._http.request(method, url, **kwargs)

    async def _call(self, route: RemoteRoute, attempts: Attempts) -> Any:
        return read_reply(await self._send(attempts), route.output, self._downloads)

    async def _submit(self, name: str, /, *args: Any, **kwargs: Any) -> AsyncTask:
        await self._connect()
        response = await self._send(self._submit_attempts(name, args, kwargs))
        return self._task(name, response.json()["task_id"])

    def _task(self, name: str, task_id: str) -> AsyncTask:
        return AsyncTask(task_id, functools.partial(self._ask_of_task, name))

    async def _ask_of_task(self, name: str, action: str, task_id: str) -> Any:
        await self._connect()
        response = await self._send(self._task_attempts(name, action, task_id))
        return self._read_task_reply(name, action, response)

    async def _send(self, attempts: Attempts, stream: bool = False) -> httpx.Response:
        while (response := await self._http.send(attempts.request(), stream=stream)).is_error:
            await response.aread()
            await anyio.sleep(attempts.pause_after(response))
        return response

    async def _stream(self, route: RemoteRoute, attempts: Attempts) -> AsyncIterator[Any]:
        response = await self._send(attempts, stream=True)
        reader = StreamReader(response.headers.get("content-type", ""), route.output)
        try:
            async for data in response.aiter_bytes():
                for item in reader.feed(data):
                    yield item
            reader.finish()
        finally:
            await response.aclose()

    async def close(self) -> None:
        if not self._is_view:
            await self._http.aclose()

    async def __aenter__(self) -> Self:
        try:
            await self._connect()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class _FirstCall(Coroutine[Any, Any, Any]):
    """A request made before the schema is known. It can be awaited, or iterated as a stream."""

    def __init__(self, connect: Callable[[], Awaitable[None]], start: Callable[[], Any]) -> None:
        self._connect = connect
        self._start = start
        self._awaited = self._result()

    async def _result(self) -> Any:
        await self._connect()
        return await self._start()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._awaited.__await__()

    def send(self, value: Any) -> Any:
        return self._awaited.send(value)

    def throw(self, *error: Any) -> Any:
        return self._awaited.throw(*error)

    def close(self) -> None:
        self._awaited.close()

    async def __aiter__(self) -> AsyncIterator[Any]:
        self.close()
        await self._connect()
        items = self._start()
        try:
            async for item in items:
                yield item
        finally:
            await items.aclose()
