"""What type checkers see of services. None of it has any effect when the program runs.

Python's types cannot say "this class, with every method async". But a descriptor can tell its class
from an instance, so `to_async` and `to_sync` are declared as the class, and there each method has
the other kind's signature. A client is a subclass of its service, so it is told by its instance.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

if TYPE_CHECKING:
    from starlette.types import ASGIApp
    from typing_extensions import Self

    from corkserve.framework.clients.tasks import AsyncTask, Task
    from corkserve.framework.services.client import AsyncServiceClient as _Async
    from corkserve.framework.services.client import SyncServiceClient as _Sync

P = ParamSpec("P")
T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)
Submitted_co = TypeVar("Submitted_co", covariant=True)

_Awaited = Coroutine[Any, Any, T]
_Submitting = Coroutine[Any, Any, "AsyncTask"]
_Stream = AsyncIterator[T] | Iterator[T]


class ServiceBase:
    """An optional, empty base class, which tells type checkers what `@service` adds to a class."""

    if TYPE_CHECKING:

        @property
        def to_async(self) -> type[Self]:
            """The sync methods, as async ones."""

        @property
        def to_sync(self) -> type[Self]:
            """The async methods, as sync ones."""

        @classmethod
        def to_asgi(cls, is_main: bool = True) -> ASGIApp: ...
        @classmethod
        def mount_asgi_app(cls, app: ASGIApp, path: str = "/", name: str | None = None) -> None: ...
        @classmethod
        def mount_wsgi_app(
            cls, app: Callable[..., Any], path: str = "/", name: str | None = None
        ) -> None: ...
        @classmethod
        def add_asgi_middleware(
            cls,
            middleware_cls: Callable[Concatenate[Any, P], ASGIApp],
            *_: P.args,
            **options: P.kwargs,
        ) -> None: ...


_Base = type[ServiceBase]


class _Items(AsyncIterator[R_co], Iterator[R_co]):
    """A stream through `to_async` or `to_sync`, which cannot be told apart."""


if TYPE_CHECKING:

    class _Result(Awaitable[R_co], Any):  # type: ignore[misc]
        """Likewise for an async method's result. Awaited, it has its type, or else it is `Any`."""


class _Unknown:
    """No result is of this type, so only one that is `Any` matches it."""


class Api(Generic[P, R_co]):
    """A method with `@api`, which has the parameters `P` and the result `R_co`."""

    if TYPE_CHECKING:

        def __call__(self, instance: Any, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

        # Through `to_async` or `to_sync`.
        @overload
        def __get__(self: Api[P, _Unknown], it: None, of: _Base, /) -> Callable[P, Any]: ...
        @overload
        def __get__(
            self: Api[P, _Awaited[T]], it: None, of: _Base, /
        ) -> Callable[P, _Result[T]]: ...
        @overload
        def __get__(self: Api[P, _Stream[T]], it: None, of: _Base, /) -> Callable[P, _Items[T]]: ...
        @overload
        def __get__(self, it: None, of: _Base, /) -> Callable[P, _Awaited[R_co]]: ...

        # On a client.
        @overload
        def __get__(self: Api[P, _Unknown], it: _Sync | _Async, of: Any, /) -> Callable[P, Any]: ...
        @overload
        def __get__(self: Api[P, _Awaited[T]], it: _Sync, of: Any, /) -> Callable[P, T]: ...
        @overload
        def __get__(
            self: Api[P, AsyncIterator[T]], it: _Sync, of: Any, /
        ) -> Callable[P, Iterator[T]]: ...
        @overload
        def __get__(
            self: Api[P, _Awaited[T]], it: _Async, of: Any, /
        ) -> Callable[P, _Awaited[T]]: ...
        @overload
        def __get__(
            self: Api[P, _Stream[T]], it: _Async, of: Any, /
        ) -> Callable[P, AsyncIterator[T]]: ...
        @overload
        def __get__(self, it: _Async, of: Any, /) -> Callable[P, _Awaited[R_co]]: ...

        # As any method.
        @overload
        def __get__(self, it: None, of: Any, /) -> Callable[Concatenate[Any, P], R_co]: ...
        @overload
        def __get__(self, it: object, of: Any, /) -> Callable[P, R_co]: ...
        def __get__(self, it: Any, of: Any, /) -> Any: ...


class _TaskMethod(Protocol[P, R_co, Submitted_co]):
    """A task's method on an instance."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def submit(self, *args: P.args, **kwargs: P.kwargs) -> Submitted_co: ...
    def task(self, task_id: str) -> Any: ...
    def get_status(self, task_id: str) -> Any: ...
    def get(self, task_id: str) -> Any: ...
    def cancel(self, task_id: str) -> Any: ...
    def retry(self, task_id: str) -> Any: ...


class TaskApi(Generic[P, R_co]):
    """As `Api`, for a method with `@task`, which never streams."""

    if TYPE_CHECKING:

        def __call__(self, instance: Any, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

        @overload
        def __get__(
            self: TaskApi[P, _Unknown], it: _Sync | _Async | None, of: Any, /
        ) -> _TaskMethod[P, Any, Any]: ...
        @overload
        def __get__(
            self: TaskApi[P, _Awaited[T]], it: None, of: _Base, /
        ) -> _TaskMethod[P, _Result[T], _Result[AsyncTask]]: ...
        @overload
        def __get__(
            self, it: None, of: _Base, /
        ) -> _TaskMethod[P, _Awaited[R_co], _Submitting]: ...
        @overload
        def __get__(
            self: TaskApi[P, _Awaited[T]], it: _Sync, of: Any, /
        ) -> _TaskMethod[P, T, Task]: ...
        @overload
        def __get__(
            self: TaskApi[P, _Awaited[T]], it: object, of: Any, /
        ) -> _TaskMethod[P, _Awaited[T], _Submitting]: ...
        @overload
        def __get__(
            self, it: _Async, of: Any, /
        ) -> _TaskMethod[P, _Awaited[R_co], _Submitting]: ...
        @overload
        def __get__(self, it: None, of: Any, /) -> Callable[Concatenate[Any, P], R_co]: ...
        @overload
        def __get__(self, it: object, of: Any, /) -> _TaskMethod[P, R_co, Task]: ...
        def __get__(self, it: Any, of: Any, /) -> Any: ...


class Decorator(Protocol):
    """What `api(...)` returns."""

    def __call__(self, function: Callable[Concatenate[Any, P], T], /) -> Api[P, T]: ...


class TaskDecorator(Protocol):
    """What `task(...)` returns."""

    def __call__(self, function: Callable[Concatenate[Any, P], T], /) -> TaskApi[P, T]: ...
