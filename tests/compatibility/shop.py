"""A service written for BentoML. The tests run this text on both servers, and never import it."""

import asyncio
import os
from collections.abc import AsyncGenerator, Generator
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

import bentoml
import numpy as np
import prometheus_client
import pydantic
from bentoml.exceptions import BentoMLException, InvalidArgument, NotFound, ServiceUnavailable
from bentoml.validators import ContentType, DType, Shape
from fastapi import FastAPI, HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware

orders = prometheus_client.Counter("shop_orders", "Orders taken", ["kind"])


app = FastAPI()


class Order(pydantic.BaseModel):
    name: str
    count: int = 1


class Search(pydantic.BaseModel):
    query: str
    limit: int = pydantic.Field(3, gt=0)


class Teapot(BentoMLException):
    error_code = HTTPStatus.IM_A_TEAPOT


@bentoml.service(traffic={"timeout": 10})
class Stock:
    @bentoml.api(batchable=True, max_batch_size=10, max_latency_ms=10_000)
    def double(self, rows: np.ndarray) -> np.ndarray:
        return rows * 2

    @bentoml.api
    def more(self, order: Order) -> Order:
        return Order(name=order.name, count=order.count + 1)

    @bentoml.api
    def missing(self) -> str:
        raise NotFound("none left")


@bentoml.service(
    image=bentoml.images.Image(python_version="3.11").python_packages("numpy"),
    labels={"owner": "shop"},
    envs=[{"name": "SHOP_SIGN", "value": "open"}],
    resources={"cpu": "1"},
    traffic={"timeout": 2},
)
@bentoml.asgi_app(app, path="/web")
class Shop:
    stock = bentoml.depends(Stock)

    @bentoml.on_startup
    def open(self):
        self.sign = os.environ["SHOP_SIGN"]

    def __metrics__(self, text):
        return text + "shop_extra 1\n"

    @bentoml.api
    def text(self, text: str, times: int = pydantic.Field(1, ge=0)) -> str:
        return text * times

    @bentoml.api(route="/v2/sign")
    def show_sign(self) -> dict:
        return {"sign": self.sign, "worker": bentoml.server_context.worker_index}

    @bentoml.api
    def nothing(self) -> None:
        return None

    @bentoml.api
    def root(self, text: str, /) -> str:
        return text.upper()

    @bentoml.api
    def root_model(self, order: Order, /) -> Order:
        return order

    @bentoml.api(input_spec=Search)
    def search(self, **search) -> list[str]:
        return [search["query"]] * search["limit"]

    @bentoml.api
    def matrix(self, values: Annotated[np.ndarray, Shape((-1, 2)), DType("float32")]) -> np.ndarray:
        return values.T

    @bentoml.api(batchable=True)
    def lengths(self, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]

    @bentoml.api
    async def length(self, text: str) -> int:
        return (await self.to_async.lengths([text]))[0]

    @bentoml.api
    def doubled(self, rows: list[list[int]]) -> np.ndarray:
        return self.stock.double(rows)

    @bentoml.api
    async def order(self, order: Order) -> Order:
        orders.labels("any").inc()
        return await self.stock.to_async.more(order.model_dump())

    @bentoml.api
    def shout(
        self, file: Path, ctx: bentoml.Context, suffix: str = ""
    ) -> Annotated[Path, ContentType("text/plain")]:
        copy = Path(ctx.temp_dir, "loud.txt")
        copy.write_text(file.read_text().upper() + suffix)
        return copy

    @bentoml.api
    def headed(self, ctx: bentoml.Context) -> str:
        ctx.response.status_code = 202
        ctx.response.headers.append("x-said", ctx.request.headers["x-say"])
        ctx.response.set_cookie("taste", "oak")
        return ctx.request.query_params["page"]

    @bentoml.api
    def words(self, text: str) -> Generator[str, None, None]:
        if not text:
            raise InvalidArgument("say something")
        yield from text.split()

    @bentoml.api
    async def basket(self, size: int) -> AsyncGenerator[Order, None]:
        for count in range(size):
            yield Order(name="pear", count=count)
            await asyncio.sleep(0.1)  # BentoML's client takes whatever one read gives as an item.

    @bentoml.api
    def fail(self, how: str) -> str:
        if how == "downstream":
            return self.stock.missing()
        if how == "validation":
            return Order(name=None).name
        raise {
            "invalid": InvalidArgument("bad order"),
            "missing": NotFound("no such order"),
            "teapot": Teapot("no coffee"),
            "denied": BentoMLException("secret", error_code=HTTPStatus.FORBIDDEN),
            "busy": ServiceUnavailable("secret"),
            "http": HTTPException(409, "taken"),
            "bug": KeyError("secret"),
        }[how]

    @bentoml.api
    async def slow(self) -> None:
        await asyncio.sleep(5)

    @app.get("/items/{number}")
    def item(self, number: int):
        return [self.sign, number]


Shop.add_asgi_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
