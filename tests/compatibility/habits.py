"""Written for BentoML, and leaning on each point where corkserve's own behaviour differs."""

from __future__ import annotations

import contextvars
import logging
import math
import multiprocessing
import pickle
import subprocess
import sys
from collections.abc import AsyncGenerator, Generator
from pathlib import Path
from typing import TYPE_CHECKING

import bentoml
import numpy as np
import pydantic
from _bentoml_sdk import ServiceConfig, service
from _bentoml_sdk.models import HuggingFaceModel
from _bentoml_sdk.service.config import TrafficSchema
from bentoml.exceptions import InvalidArgument
from starlette.datastructures import MutableHeaders
from starlette.responses import PlainTextResponse

if TYPE_CHECKING:
    from collections import OrderedDict

user = contextvars.ContextVar("user", default="nobody")
own_logger = logging.getLogger("habits")
own_logger.setLevel(logging.INFO)


class Score(pydantic.BaseModel):
    value: float


@bentoml.service(**ServiceConfig(traffic=TrafficSchema(timeout=60)))
class Inner:
    @bentoml.api
    def kinds(self, x: int, ys: list[float] = (), z: int = pydantic.Field(1, gt=0)) -> list[str]:
        return [type(each).__name__ for each in (x, *ys, z)]

    @bentoml.api
    def variadic(self, *values: int, a: int = 0, **options) -> list:
        return [values, a, options]

    def __is_ready__(self):
        return not Path("not-ready").exists()

    @bentoml.api
    def floats(self) -> list[float]:
        return np.ones(2)


@bentoml.service(title="Habits", version="1.0", runners=[], labels={"owner": "search"})
class Habits:
    inner_service = bentoml.depends(Inner)

    @bentoml.api
    def nan_dict(self) -> dict:
        return {"a": math.nan, "b": [math.inf], "c": "NaN"}

    @bentoml.api
    def nan_array(self) -> np.ndarray:
        return np.array([1.0, math.nan])

    @bentoml.api
    def nan_model(self) -> Score:
        return Score(value=math.nan)

    @bentoml.api
    def nan_float(self) -> float:
        return math.nan

    @bentoml.api
    def nan_list(self) -> list[float]:
        return [math.nan]

    @bentoml.api
    def nan_inner_array(self) -> dict[str, np.ndarray]:
        return {"a": np.array([math.nan])}

    @bentoml.api
    def nan_unhinted(self):
        return [math.nan]

    @bentoml.api
    def unhinted(self):
        return "hi"

    @bentoml.api
    def union(self) -> dict | str:
        return "hi"

    @bentoml.api(output_spec=Score)
    def unresolved(self) -> OrderedDict:
        return Score(value=1)

    @bentoml.api(output_spec=dict)
    def plain_spec(self):
        return {"a": 1}

    @bentoml.api
    def dict_for_array(self) -> np.ndarray:
        return {"error": "No."}

    @bentoml.api
    def rows_for_array(self) -> np.ndarray:
        return [{"a": 1}, None]

    @bentoml.task
    def later(self, x: int) -> int:
        return x

    @bentoml.api
    def healthz(self) -> str:
        return "own"

    @bentoml.api(route="/metrics")
    def own_metrics(self) -> str:
        return "own"

    @bentoml.api
    async def relay(self, arguments: dict) -> list[str]:
        return await self.inner_service.to_async.kinds(**arguments)

    @bentoml.api
    async def readiness(self) -> list[bool]:
        before = await self.inner_service.is_ready()
        Path("not-ready").touch()
        after = await self.inner_service.is_ready(timeout=60)
        Path("not-ready").unlink()
        return [before, after]

    @bentoml.api
    async def relay_to_self(self) -> str:
        return await self.to_async.kind("1", unused=2)

    @bentoml.api
    def kind(self, x: int) -> str:
        return type(x).__name__

    @bentoml.api
    def results(self) -> str:
        return type(self.inner_service.floats()).__name__

    @bentoml.api
    def who(self) -> str:
        return user.get()

    @bentoml.api
    async def who_async(self, ctx: bentoml.Context) -> str:
        return user.get()

    @bentoml.api
    def who_stream(self) -> Generator[str, None, None]:
        yield user.get()

    @bentoml.api
    async def who_async_stream(self) -> AsyncGenerator[str, None]:
        yield user.get()

    @bentoml.api
    def log(self) -> None:
        logging.getLogger("bentoml").info("Said by BentoML's logger.")
        own_logger.info("Said by its own logger.")
        logging.getLogger("library").info("Never said.")

    @bentoml.api
    def replaced(self) -> str:
        return "base"

    @bentoml.api
    def refuse(self) -> str:
        raise InvalidArgument("No.")

    @bentoml.api
    def attributes(self) -> dict:
        return {
            "labels": Habits.labels,
            "path_prefix": bool(Habits.path_prefix),
            "state": Habits.context.state,
            "services": list(Habits.all_services()),
            "is_service": [isinstance(each, bentoml.Service) for each in (Habits, Score, self)],
            "own_service": self.bento_service.name,
            "data": Path("data.txt").read_text(),
            "private_names": [
                HuggingFaceModel is bentoml.models.HuggingFaceModel,
                service is bentoml.service,
            ],
        }

    @bentoml.api
    def keywords(self, a: int, ctx: bentoml.Context, **options) -> list:
        return [a, options]

    @bentoml.api
    def values(self, *values: int) -> list:
        return list(values)

    @bentoml.api
    def relay_variadic(self) -> list:
        return self.inner_service.variadic(1, "2", a="3", b="4")

    @bentoml.api(batchable=True)
    def rows(self, xs: list[int], ctx: bentoml.Context) -> list[str]:
        ctx.response.headers["x-rows"] = str(len(xs))
        ctx.response.background.add_task(own_logger.info, "After the batch.")
        return [ctx.request.headers.get("x-user", "nobody")] * len(xs)

    @bentoml.api
    def url(self) -> str:
        return self.inner_service.client_url

    @bentoml.api
    def cloud(self) -> str:
        return bentoml.deployment.get("name")

    @bentoml.api
    def pickled_tag(self, text: str) -> str:
        return str(pickle.loads(text.encode())("iris", "v1"))

    @bentoml.api
    def children(self) -> list[str]:
        script = "import bentoml; print(bentoml.Tag.__module__, end='')"
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(home_of_tag)
        return [spawned, subprocess.check_output([sys.executable, "-c", script], text=True)]


def home_of_tag():
    return bentoml.Tag.__module__


class Replacement(Habits.inner):
    @bentoml.api
    def replaced(self) -> str:
        return "subclass"


class Identify:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def send_without_server(message):
            if message["type"] == "http.response.start" and b"x-hide" in headers:
                del MutableHeaders(scope=message)["server"]
            await send(message)

        headers = dict(scope.get("headers", ()))
        if b"x-user" in headers:
            user.set(headers[b"x-user"].decode())
        await self.app(scope, receive, send_without_server)


async def mounted(scope, receive, send):
    if scope["type"] == "http":
        await PlainTextResponse(user.get())(scope, receive, send)


Habits.inner = Replacement
Habits.add_asgi_middleware(Identify)
Habits.mount_asgi_app(mounted, "/app")

if __name__ == "__main__":
    bentoml.push("habits")
