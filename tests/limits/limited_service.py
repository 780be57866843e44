"""Served by the tests beside it. With READS_BODIES, middleware reads every body first."""

import asyncio
import os
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import AfterValidator
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute

import corkserve
from corkserve.exceptions import CorkserveException
from corkserve.validators import DType
from tests.support.gate import hold


class OddError(CorkserveException):
    error_code = 460


def refuse_zero(x):
    if not x:
        raise OddError("zero")
    return x


async def measure(request):
    return PlainTextResponse(str(len(await request.body())))


async def greet(socket):
    await socket.accept()
    await socket.send_text("hello")
    await socket.close()


app = Starlette(routes=[Route("/size", measure, methods=["POST"]), WebSocketRoute("/ws", greet)])


@corkserve.service(threads=4)
@corkserve.asgi_app(app, path="/app")
class Limited:
    @corkserve.api(batchable=True)
    def echo(self, x: list[str]) -> list[str]:
        return x

    @corkserve.api
    def held(self, x: str) -> int:
        hold()
        return len(x)

    @corkserve.api
    def anything(self, x: Any) -> Any:
        return x

    @corkserve.api
    def large(self, size: int) -> str:
        return "x" * size

    @corkserve.api
    async def endless(self):
        while True:
            yield "x" * 65536

    @corkserve.api
    async def silent(self):
        yield "x"
        await asyncio.Event().wait()

    @corkserve.api(batchable=True)
    def floats(self, x: Annotated[np.ndarray, DType("float32")]) -> np.ndarray:
        return x

    @corkserve.api(batchable=True)
    def octets(self, x: Annotated[np.ndarray, DType("uint8")]) -> np.ndarray:
        return x

    @corkserve.api(batchable=True)
    def numbers(self, x: list[float]) -> list[float]:
        return x

    @corkserve.api
    def places(self, files: list[Path]) -> list[str]:
        return [str(each) for each in files]

    @corkserve.api
    def same_files(self, files: list[Path]) -> dict[str, list[Path]]:
        return {"files": files}

    @corkserve.api
    def odd_status(self, x: Annotated[int, AfterValidator(refuse_zero)]):
        return PlainTextResponse("odd", x)

    @corkserve.api
    def pixels(self, image: Image.Image) -> int:
        return image.width * image.height


async def read_first(request, call_next):
    await request.body()
    return await call_next(request)


if os.environ.get("READS_BODIES"):
    Limited.add_asgi_middleware(BaseHTTPMiddleware, dispatch=read_first)
