"""`@asgi_app`, and FastAPI routes that are written as methods of the service."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Annotated, Any, TypeVar

from corkserve.exceptions import ConfigurationError
from corkserve.framework.services.method import ApiMethod

T = TypeVar("T")

PENDING_MOUNTS = "__corkserve_mounts__"  # On a class that @service has yet to see.


def asgi_app(app: Any, *, path: str = "/", name: str | None = None) -> Callable[[type[T]], type[T]]:
    """Serve an ASGI app under `path`, in the service's workers. Goes above or below `@service`."""
    if isinstance(app, type) and not callable(vars(app).get("__call__")):
        raise ConfigurationError(f"@asgi_app on {app.__name__} needs the app: @asgi_app(app).")

    def decorate(cls: type[T]) -> type[T]:
        if "__corkserve__" in vars(cls):
            vars(cls)["__corkserve__"].mount_asgi_app(app, path, name)
        else:
            setattr(cls, PENDING_MOUNTS, [*getattr(cls, PENDING_MOUNTS, ()), (app, path, name)])
        return cls

    return decorate


mount_asgi_app = asgi_app  # BentoML's older name.


def supply_self(cls: type, router: Any) -> None:
    """Make FastAPI pass the worker's instance to each of `cls`'s methods that is a route."""
    fastapi = sys.modules.get("fastapi")
    if fastapi is None:
        return
    members = (member for base in cls.__mro__ for member in vars(base).values())
    methods = {inspect.unwrap(m) for m in members if isinstance(m, (FunctionType, ApiMethod))}
    routes = getattr(router, "routes", [])
    for index, route in enumerate(routes):
        if not isinstance(route, (fastapi.routing.APIRoute, fastapi.routing.APIWebSocketRoute)):
            # A mounted app, or an included router where FastAPI keeps those whole.
            supply_self(cls, getattr(route, "original_router", route))
        elif inspect.isfunction(route.endpoint) and inspect.unwrap(route.endpoint) in methods:
            first = next(iter(inspect.signature(route.endpoint).parameters))
            hint = Annotated[Any, fastapi.Depends(_instance)]
            inspect.unwrap(route.endpoint).__annotations__[first] = hint
            # A route reads its function's signature once, as it is made.
            known = {**vars(getattr(router, "router", router)), **vars(route)}
            options = inspect.signature(type(route)).parameters.keys() & known.keys()
            routes[index] = type(route)(**{key: known[key] for key in options})


async def _instance() -> Any:
    from corkserve.framework.context import get_current_service

    return get_current_service()
