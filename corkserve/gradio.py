"""A Gradio interface on a service."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from starlette.responses import RedirectResponse
from starlette.types import Receive, Scope, Send

from corkserve.framework.services.mounting import asgi_app
from corkserve.framework.web import NEEDS_ONE_WORKER

__all__ = ["mount_gradio_app"]

T = TypeVar("T")


def mount_gradio_app(
    blocks: Any, path: str, name: str | None = None, **options: Any
) -> Callable[[type[T]], type[T]]:
    """Serve Gradio's `Blocks` or `Interface` under `path`. Goes above or below `@service`.

    `options` are those of Gradio's own `mount_gradio_app`, such as `auth` or `show_error`.
    """
    import fastapi
    import gradio  # type: ignore[import-not-found, unused-ignore]

    # Rendering on the server would start Node.js, on a port of its own.
    options = {"ssr_mode": False} | options
    inner = gradio.mount_gradio_app(fastapi.FastAPI(openapi_url=None), blocks, "", **options)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        is_page = scope["type"] == "http" and scope["path"] == f"{scope['root_path']}/"
        if is_page and not scope.get("raw_path", b"/").endswith(b"/"):
            # The page's links are relative, so its address has to end in a slash.
            query = scope["query_string"].decode("latin-1")
            url = f"./{scope['root_path'].rpartition('/')[2]}/{'?' if query else ''}{query}"
            await RedirectResponse(url)(scope, receive, send)
        else:
            await inner(scope, receive, send)

    setattr(app, NEEDS_ONE_WORKER, True)  # Its queue takes a call and answers it in two requests.
    return asgi_app(app, path=path, name=name)
