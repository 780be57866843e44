"""A dependency that is another server, reached over HTTP.

Requests to it inherit the caller's deadline and priority, and fail with the status it answered.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

import httpx

from corkserve.exceptions import DeadlineExceeded, ServiceUnavailable
from corkserve.framework.clients import AsyncHTTPClient, SyncHTTPClient
from corkserve.framework.services.coercion import coercer
from corkserve.framework.services.inspection import Arguments
from corkserve.framework.services.method import ApiMethod
from corkserve.framework.task_paths import with_task_calls
from corkserve.runners.rpc.payload import pack, unpack
from corkserve.runners.worker.downstream import inherited_options, inherited_tenant


class RemoteService:
    """The HTTP clients for one URL. They connect on first use, so either server may start first."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.url = url
        self._options: dict[str, Any] = {"timeout": timeout_s, "server_ready_timeout": 0}
        self._lock = threading.Lock()
        self._sync_client: SyncHTTPClient | None = None
        self._async_clients: weakref.WeakKeyDictionary[Any, AsyncHTTPClient]
        self._async_clients = weakref.WeakKeyDictionary()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._translating_errors():
            result = _for_this_request(self._client()).call(name, *args, **kwargs)
        return self._items(result) if isinstance(result, Iterator) else result

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> _PendingResult:
        def start() -> Any:
            return _for_this_request(self._async_client()).call(name, *args, **kwargs)

        return _PendingResult(start, self._translating_errors)

    async def is_ready(self) -> bool:
        return await self._async_client().is_ready()

    def task_calls(self, name: str, is_async: bool) -> Any:
        with self._translating_errors():
            client = self._async_client() if is_async else self._client()
        return getattr(_for_this_request(client), f"api_{name}")

    def _client(self) -> SyncHTTPClient:
        with self._lock:
            self._sync_client = self._sync_client or SyncHTTPClient(self.url, **self._options)
            return self._sync_client

    def _async_client(self) -> AsyncHTTPClient:
        loop = asyncio.get_running_loop()
        if loop not in self._async_clients:
            self._async_clients[loop] = AsyncHTTPClient(self.url, **self._options)
        return self._async_clients[loop]

    def _items(self, items: Iterator[Any]) -> Iterator[Any]:
        with self._translating_errors():
            yield from items

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.ReadTimeout as error:
            raise DeadlineExceeded("A service that this one calls did not answer.") from error
        except httpx.TransportError as error:
            raise ServiceUnavailable(f"{self.url} cannot be reached: {error!r}") from error


class _PendingResult:
    """Only the other server knows whether the method streams: await this, or iterate over it."""

    def __init__(self, start: Callable[[], Any], translating_errors: Callable[[], Any]) -> None:
        self._start = start
        self._translating_errors = translating_errors

    def __await__(self) -> Any:
        with self._translating_errors():
            return (yield from self._start().__await__())

    async def __aiter__(self) -> AsyncIterator[Any]:
        with self._translating_errors():
            async with contextlib.aclosing(aiter(self._start())) as items:
                async for item in items:
                    yield item


def _copied(value: Any) -> Any:
    """A copy, since a request is encoded only after the caller may have reused its buffers."""
    try:
        return unpack(*pack(value, copy=True))
    except Exception:  # Such as an open file, which the clients take too.
        return value


def _for_this_request(client: SyncHTTPClient | AsyncHTTPClient) -> SyncHTTPClient | AsyncHTTPClient:
    priority, deadline_s = inherited_options()
    left_ms = None if deadline_s == math.inf else (deadline_s - time.monotonic()) * 1000
    return client.with_options(
        priority=priority or None, deadline_ms=left_ms, tenant=inherited_tenant()
    )


class UntypedMethods:
    """`depends(url=...)` with no class: any attribute is a method, and is sync unless told."""

    def __init__(self, remote: RemoteService, is_async: bool = False) -> None:
        self._remote = remote
        self._is_async = is_async
        self._call = self._call_async if is_async else remote.call

    def _call_async(self, name: str, /, *args: Any, **kwargs: Any) -> _PendingResult:
        kwargs = {key: _copied(value) for key, value in kwargs.items()}
        return self._remote.call_async(name, *map(_copied, args), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("to_async", "to_sync"):
            return UntypedMethods(self._remote, name == "to_async")
        find_calls = functools.partial(self._remote.task_calls, name, self._is_async)
        return with_task_calls(functools.partial(self._call, name), find_calls)


class RemoteChannel:
    """`depends(Other, url=...)`: results are of the classes that `Other`'s hints name."""

    def __init__(self, remote: RemoteService, methods: Mapping[str, ApiMethod]) -> None:
        self._remote = remote
        self._methods = methods
        self._restorers = {
            name: coercer(each.signature.output, f"The result of {each.label}")
            for name, each in methods.items()
        }

    def capture(self, method: str, arguments: Arguments) -> Arguments:
        return {name: _copied(value) for name, value in arguments.items()}

    def call(self, method: str, arguments: Arguments) -> Any:
        return self._restore(method, self._send(self._remote.call, method, arguments))

    async def call_async(self, method: str, arguments: Arguments) -> Any:
        return self._restore(method, await self._send(self._remote.call_async, method, arguments))

    def stream(self, method: str, arguments: Arguments) -> Iterator[Any]:
        with contextlib.closing(self._send(self._remote.call, method, arguments)) as items:
            for item in items:
                yield self._restore(method, item)

    async def stream_async(self, method: str, arguments: Arguments) -> AsyncIterator[Any]:
        pending = self._send(self._remote.call_async, method, arguments)
        async with contextlib.aclosing(aiter(pending)) as items:
            async for item in items:
                yield self._restore(method, item)

    def _send(self, call: Callable[..., Any], method: str, arguments: Arguments) -> Any:
        if self._methods[method].signature.is_root_input:
            return call(method, *arguments.values())
        return call(method, **arguments)

    def _restore(self, method: str, value: Any) -> Any:
        restore = self._restorers[method]
        return value if restore is None else restore(value)
