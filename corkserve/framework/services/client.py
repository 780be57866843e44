"""Clients that are made from a service's class, so that they have its methods' signatures.

`class Client(SyncServiceClient, Embedder): ...` is one. Each `@api` method of `Embedder` becomes a
request, and its `__init__` never runs.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar, overload

from typing_extensions import Self

from corkserve.exceptions import ConfigurationError
from corkserve.framework.clients import AsyncHTTPClient, SyncHTTPClient
from corkserve.framework.clients.base import BaseClient
from corkserve.framework.services.coercion import Coerce, coercer
from corkserve.framework.services.inspection import members_of
from corkserve.framework.services.method import ApiMethod

Http = TypeVar("Http", SyncHTTPClient, AsyncHTTPClient)
P = ParamSpec("P")
Client = TypeVar("Client")


@overload
def _with_parameters_of(
    original: Callable[Concatenate[Any, P], BaseClient[Any]],
) -> Callable[[Callable[..., Client]], Callable[Concatenate[Client, P], Client]]: ...
@overload
def _with_parameters_of(
    original: Callable[Concatenate[Any, P], None],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]: ...
def _with_parameters_of(original: Any) -> Any:
    """For a method that passes its arguments on. Checkers and `help` then see the original's."""

    def decorate(method: Any) -> Any:
        method.__signature__ = inspect.signature(original)
        return method

    return decorate


class _ServiceClient(Generic[Http]):
    """Holds an HTTP client, and does not inherit from it, so that any name is free for a method."""

    _http_class: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__ == __name__:
            return
        is_client = [issubclass(base, _ServiceClient) for base in cls.__bases__]
        if not (is_client[0] and hasattr(cls, "__corkserve__")):
            raise ConfigurationError(
                f"The bases of {cls.__name__} must be a client and then a service, as in "
                f"`class {cls.__name__}(corkserve.SyncServiceClient, MyService)`."
            )
        for name, member in members_of(cls).items():
            if isinstance(member, ApiMethod):
                setattr(cls, name, _RemoteMethod(member))

    @_with_parameters_of(BaseClient.__init__)
    def __init__(self, *args: Any, **options: Any) -> None:
        self.http_client: Http = type(self)._http_class(*args, **options)

    @_with_parameters_of(BaseClient.with_options)
    def with_options(self, **options: Any) -> Self:
        """A client that shares these connections, and sends these options with each request."""
        view = copy.copy(self)
        view.http_client = self.http_client.with_options(**options)
        return view


class SyncServiceClient(_ServiceClient[SyncHTTPClient]):
    """A base class that makes a blocking client of the service class that follows it.

    Its arguments, and those of `with_options`, are `SyncHTTPClient`'s.
    """

    _http_class = SyncHTTPClient

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.http_client.close()


class AsyncServiceClient(_ServiceClient[AsyncHTTPClient]):
    """As `SyncServiceClient`, for coroutines."""

    _http_class = AsyncHTTPClient

    async def __aenter__(self) -> Self:
        await self.http_client.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.http_client.close()


class _RemoteMethod:
    """Takes an `@api` method's place in a client, and builds the results that its hint names."""

    def __init__(self, method: ApiMethod) -> None:
        self._method = method

    @functools.cached_property
    def _restore(self) -> Coerce:
        method = self._method
        return coercer(method.signature.output, f"The result of {method.label}") or _unchanged

    def __get__(self, client: _ServiceClient[Any] | None, owner: type | None = None) -> Any:
        if client is None:
            return self
        method = self._method
        restore: Callable[[Any], Any]
        if isinstance(client, SyncServiceClient):
            restore = self._items if method.is_stream else self._restore
        else:
            restore = self._async_items if method.is_stream else self._awaited

        def call(*args: Any, **kwargs: Any) -> Any:
            return restore(client.http_client.call(method.name, *args, **kwargs))

        if method.is_task:  # It also has `submit` and the rest.
            vars(call).update(vars(getattr(client.http_client, f"api_{method.name}")))
        return call

    async def _awaited(self, pending: Any) -> Any:
        return self._restore(await pending)

    def _items(self, stream: Any) -> Iterator[Any]:
        with contextlib.closing(stream):
            yield from map(self._restore, stream)

    async def _async_items(self, stream: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(aiter(stream)) as items:
            async for item in items:
                yield self._restore(item)


def _unchanged(value: Any) -> Any:
    return value
