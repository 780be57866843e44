"""Clients for a corkserve or BentoML server of `@svc.api` functions."""

from __future__ import annotations

import asyncio
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic

import httpx
from typing_extensions import Self

from corkserve.adapters.legacy.remote_api import RemoteApi, read_apis
from corkserve.exceptions import NotFound, ServiceUnavailable, UnsupportedFeature
from corkserve.framework.clients.base import POLL_INTERVAL_S, Http, open_http

_TIMEOUT_S = 300  # As in BentoML.


class _Client(ABC, Generic[Http]):
    """Offers a server's APIs as attributes. `client` is the httpx client, for any other route."""

    _http_class: type[Http]

    def __init__(self, url: str, kind: str | None, token: str | None) -> None:
        if kind not in (None, "auto", "http"):
            raise UnsupportedFeature(f"This client speaks only HTTP, and kind is {kind!r}.")
        self.client: Http = open_http(self._http_class, url, token, _TIMEOUT_S)
        self.server_url = url if "://" in url else f"http://{url}"
        self._apis: dict[str, RemoteApi] = {}

    @property
    def endpoints(self) -> list[str]:
        return list(self._apis)

    @abstractmethod
    def call(self, bentoml_api_name: str, inp: Any = None, **parts: Any) -> Any:
        """Call an API with one value, or with the parts of its `Multipart` by keyword."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in vars(self).get("_apis", ()):
            return functools.partial(self.call, name)
        raise AttributeError(name if name.startswith("_") else self._describe_missing(name))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._apis]

    def _api(self, name: str) -> RemoteApi:
        if name not in self._apis:
            raise NotFound(self._describe_missing(name))
        return self._apis[name]

    def _describe_missing(self, name: str) -> str:
        return f"{self.server_url} has no API {name!r}; it has {self.endpoints}"

    def _unreachable(self, error: httpx.TransportError) -> ServiceUnavailable:
        return ServiceUnavailable(f"{self.server_url} cannot be reached: {error!r}")


class SyncHTTPClient(_Client[httpx.Client]):
    """The blocking client, made by `from_url`. `async_<name>` calls an API on a thread."""

    _http_class = httpx.Client

    @classmethod
    def from_url(
        cls, server_url: str, *, kind: str | None = None, token: str | None = None
    ) -> Self:
        self = cls(server_url, kind, token)
        try:
            self._apis = read_apis(self.client.get("/docs.json"))
        except httpx.TransportError as error:
            raise self._unreachable(error) from error
        finally:
            if not self._apis:
                self.close()
        return self

    @staticmethod
    def wait_until_server_ready(host: str, port: int, timeout: float = 30, **_unused: Any) -> None:
        ends_s = time.monotonic() + timeout
        with open_http(httpx.Client, f"{host}:{port}", None, timeout) as http:
            while not _is_ready(http):
                if time.monotonic() >= ends_s:
                    raise TimeoutError(f"{host}:{port} was not ready after {timeout:g} s.")
                time.sleep(POLL_INTERVAL_S)

    @staticmethod
    async def async_wait_until_server_ready(
        host: str, port: int, timeout: float = 30, **_unused: Any
    ) -> None:
        await asyncio.to_thread(SyncHTTPClient.wait_until_server_ready, host, port, timeout)

    def call(self, bentoml_api_name: str, inp: Any = None, **parts: Any) -> Any:
        api = self._api(bentoml_api_name)
        return api.result(self.client.post(**api.request(inp, parts)))

    async def async_call(self, bentoml_api_name: str, inp: Any = None, **parts: Any) -> Any:
        return await asyncio.to_thread(self.call, bentoml_api_name, inp, **parts)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        apis = vars(self).get("_apis", ())
        if name not in apis and (plain := name.removeprefix("async_")) in apis:
            return functools.partial(self.async_call, plain)
        return super().__getattr__(name)

    def health(self) -> httpx.Response:
        return self.client.get("/readyz")

    def close(self) -> None:
        self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


class AsyncHTTPClient(_Client[httpx.AsyncClient]):
    """The client for coroutines, made by `await from_url`. It belongs to one event loop."""

    _http_class = httpx.AsyncClient
    wait_until_server_ready = staticmethod(SyncHTTPClient.async_wait_until_server_ready)

    @classmethod
    async def from_url(
        cls, server_url: str, *, kind: str | None = None, token: str | None = None
    ) -> Self:
        self = cls(server_url, kind, token)
        try:
            self._apis = read_apis(await self.client.get("/docs.json"))
        except httpx.TransportError as error:
            raise self._unreachable(error) from error
        finally:
            if not self._apis:
                await self.close()
        return self

    async def call(self, bentoml_api_name: str, inp: Any = None, **parts: Any) -> Any:
        api = self._api(bentoml_api_name)
        return api.result(await self.client.post(**api.request(inp, parts)))

    async def health(self) -> httpx.Response:
        return await self.client.get("/readyz")

    async def close(self) -> None:
        await self.client.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _is_ready(http: httpx.Client) -> bool:
    try:
        return http.get("/readyz").status_code == 200
    except httpx.TransportError:
        return False
