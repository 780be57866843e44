"""The web apps and the middleware that a service adds to its own routes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from corkserve.exceptions import ConfigurationError

NEEDS_ONE_WORKER = "__corkserve_one_worker__"  # On an app that keeps state between requests.


class Mount(NamedTuple):
    """An app that is served under a path."""

    app: Any  # An ASGI app.
    path: str  # With no slash at the end, so the root is "".


class Middleware(NamedTuple):
    """An ASGI middleware class and the options to make it with."""

    wrap: Callable[..., Any]
    options: Mapping[str, Any]


class WebParts:
    """Mounted apps run in the service's workers, and middleware in the API server."""

    def __init__(self) -> None:
        self._mounts: list[Mount] = []
        self._middleware: list[Middleware] = []

    def mount_asgi_app(self, app: Any, path: str = "/", name: str | None = None) -> None:
        """Serve `app` under `path`. `name` is accepted for BentoML's sake: nothing looks it up."""
        if not callable(app) or not isinstance(path, str):
            raise ConfigurationError(f"A mount takes an app and a path, not {app!r} and {path!r}.")
        self._mounts.append(Mount(app, clean_prefix(path)))

    def mount_wsgi_app(self, app: Any, path: str = "/", name: str | None = None) -> None:
        from a2wsgi import WSGIMiddleware

        self.mount_asgi_app(WSGIMiddleware(app), path, name)

    def add_asgi_middleware(self, middleware_cls: Callable[..., Any], **options: Any) -> None:
        """The first to be added is the first to see a request."""
        self._middleware.append(Middleware(middleware_cls, options))


def clean_prefix(path: str) -> str:
    return "/".join(["", *filter(None, path.split("/"))])
