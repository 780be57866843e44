"""`@service`: marks a class as something to serve, and leaves it a plain class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from corkserve.configuration.conventions import conventions
from corkserve.exceptions import ConfigurationError
from corkserve.framework.services.definition import ServiceDefinition

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from corkserve.framework.services.keywords import ServiceKeywords

T = TypeVar("T")

# What BentoML's `Service` object has, for code that reads it off the class.
_CLASS_ATTRIBUTES = (
    *("inner", "name", "config", "apis", "dependencies", "to_asgi"),
    *("mount_asgi_app", "mount_wsgi_app", "add_asgi_middleware"),
)
# The rest of that object's. Other source keeps these common words for itself.
_MORE_ATTRIBUTES = (
    *("all_services", "context", "description", "envs", "image", "labels", "path_prefix"),
    "serve_http",
)


@overload
def service(cls: type[T], /) -> type[T]: ...
@overload
def service(
    *,
    name: str | None = None,
    description: str | None = None,
    path_prefix: str | None = None,
    envs: Sequence[Mapping[str, Any]] | None = None,
    workers: int | Literal["cpu_count"] | None = None,
    threads: int | Literal["auto"] | None = None,
    resources: Mapping[str, Any] | None = None,
    traffic: Mapping[str, Any] | None = None,
    **settings: Unpack[ServiceKeywords],
) -> Callable[[type[T]], type[T]]: ...
def service(cls: type[T] | None = None, /, **options: Any) -> Any:
    """Make a class servable. Its `__init__` runs in each worker, and never in the API server.

    Every keyword but `name`, `description`, `path_prefix` and `envs` is a key of the configuration,
    such as `workers=2` or `traffic={"timeout": 30}`.
    """
    if cls is None:
        return lambda decorated: service(decorated, **options)
    if not isinstance(cls, type):
        raise ConfigurationError(f"@service goes on a class, and its options by keyword: {cls!r}.")
    if "__corkserve__" in vars(cls):  # A second service from one class must not change the first.
        cls = type(cls.__name__, (cls,), {"__module__": cls.__module__, "__doc__": cls.__doc__})
    cls.__corkserve__ = ServiceDefinition(cls, **options)  # type: ignore[attr-defined]
    is_service_object = conventions().has_service_object
    attributes = _CLASS_ATTRIBUTES + (_MORE_ATTRIBUTES if is_service_object else ())
    for name in (*attributes, "to_async", "to_sync"):
        if not any(name in vars(base) for base in cls.__mro__):  # The user's own names come first.
            kind = _ClassOnlyAttribute if name in attributes else _MethodsAttribute
            setattr(cls, name, kind(name))
    if is_service_object and not hasattr(cls, "bento_service"):
        cls.bento_service = _OwnClass()  # type: ignore[attr-defined]
    return cls


class _ClassOnlyAttribute:
    """An attribute of the class that its instances do not have."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: Any) -> Any:
        if instance is not None:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return getattr(owner.__corkserve__, self._name)


class _OwnClass:
    """BentoML's way from an instance to its service, which here is its class."""

    def __get__(self, instance: Any, owner: Any) -> Any:
        return self if instance is None else owner


class _MethodsAttribute:
    """The `to_async` or `to_sync` attribute of a service's instances."""

    def __init__(self, name: str) -> None:
        self._is_async = name == "to_async"
        self._served: tuple[Any, Any] = None, None  # A sequence asks at every step.

    def __get__(self, instance: Any, owner: Any) -> Any:
        if instance is None:
            return self
        served, methods = self._served
        if instance is served:
            return methods
        from corkserve.framework.services.calling import Methods, own_method
        from corkserve.runners.worker.current import current_worker

        definition = owner.__corkserve__
        methods = Methods(
            definition.name,
            definition.apis,
            lambda method, is_async: own_method(method, instance, is_async),
            self._is_async,
        )
        if (worker := current_worker()) is not None and worker.instance is instance:
            self._served = instance, methods
        return methods
