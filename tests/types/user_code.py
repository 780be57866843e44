"""A user's code. Each checker must find a fault in the lines marked `wrong`, and in no other."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any

import pydantic
from starlette.middleware.gzip import GZipMiddleware
from starlette.types import ASGIApp
from typing_extensions import assert_type

import corkserve


class Label(pydantic.BaseModel):
    name: str


@corkserve.service(workers=2, max_request_size="1MiB")
class Model(corkserve.ServiceBase):
    @corkserve.api(batchable=True)
    def label(self, texts: list[str], masks: corkserve.Batched[list[int]]) -> list[Label]:
        return [Label(name=text) for text in texts]

    @corkserve.api
    async def count(self, text: str, extra: int = 0) -> int:
        return len(text) + extra

    @corkserve.api
    def words(self, text: str) -> Iterator[Label]:
        yield from (Label(name=word) for word in text.split())

    @corkserve.openai.completions
    @corkserve.api
    async def letters(self, prompt: str) -> AsyncIterator[str]:
        for letter in prompt:
            yield letter

    @corkserve.api
    def anything(self, key: str) -> Any:
        return key

    @corkserve.task(batchable=True)
    def index(self, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]

    @corkserve.task
    async def fetch(self, name: str) -> Label:
        return Label(name=name)


@corkserve.service
class Front(corkserve.ServiceBase):
    model = corkserve.depends(Model)

    @corkserve.api
    async def ask(self, text: str) -> None:
        assert_type(await self.model.to_async.label([text], [1]), list[Label])
        assert_type(await self.model.count(text), int)
        assert_type(await self.model.to_async.count(text), int)
        assert_type(await self.model.to_async.fetch(text), Label)
        assert_type((await self.model.to_async.fetch.submit(text)).id, str)
        await asyncio.create_task(self.model.to_async.count(text))
        await asyncio.gather(self.model.to_async.count(text), self.model.to_async.fetch(text))
        assert_type(await self.to_async.tell(text), str)
        await self.model.to_async.anything(text)
        async for word in self.model.to_async.words(text):
            assert_type(word, Label)
        async for letter in self.model.to_async.letters(text):
            assert_type(letter, str)
        await self.model.to_async.label(text, [1])  # wrong
        await self.model.to_async.lable([text], [1])  # wrong
        await self.model.label([text], [1])  # wrong
        await self.model.to_async.count(1)  # wrong

    @corkserve.api
    def tell(self, text: str) -> str:
        assert_type(self.model.label([text], masks=[1]), list[Label])
        count: int = self.model.to_sync.count(text, extra=1)
        text *= self.model.to_sync.count(text) + count
        text += self.model.to_sync.fetch(text).name + self.model.to_sync.fetch.submit(text).id
        for letter in self.model.to_sync.letters(text):
            assert_type(letter, str)
        self.model.to_sync.count(text, exrta=1)  # wrong
        self.model.anything(1)  # wrong
        return text


@corkserve.service
class Plain:
    """With no base class, methods are as they were written."""

    @corkserve.api
    def double(self, number: int) -> int:
        return number * 2


@corkserve.service
class Child(Plain):
    @corkserve.api
    def double(self, number: int) -> int:
        return super().double(number) + Plain.double(self, number)


class Client(corkserve.SyncServiceClient, Model):
    pass


class AsyncClient(corkserve.AsyncServiceClient, Model):
    pass


def call(url: str) -> None:
    with Client(url) as client:
        assert_type(client.label(["a"], [1]), list[Label])
        assert_type(client.with_options(priority=1).count("a"), int)
        assert_type(client.words("a"), Iterator[Label])
        assert_type(client.letters("a"), Iterator[str])
        assert_type(client.index(["a"]), list[int])
        assert_type(client.index.submit(["a"]).id, str)
        client.index.submit(1)  # wrong
        client.count.submit("a")  # wrong
        client.count(1)  # wrong
        assert_type(client.with_options(deadline_ms=5), Client)
        client.with_options(priorty=1)  # wrong
        Client(url=url, token="a", timeout=None)
        Client(url, timeout="long")  # wrong
        client.cuont("a")  # wrong


async def call_async(url: str) -> None:
    async with AsyncClient(url) as client:
        assert_type(await client.label(["a"], [1]), list[Label])
        assert_type(await client.count("a"), int)
        assert_type(client.words("a"), AsyncIterator[Label])
        assert_type(client.letters("a"), AsyncIterator[str])
        assert_type((await client.index.submit(["a"])).id, str)
        await client.count()  # wrong


def set_up() -> ASGIApp:
    Front.add_asgi_middleware(GZipMiddleware, minimum_size=100)
    Front.add_asgi_middleware(GZipMiddleware, minimum_szie=100)  # wrong
    corkserve.api(max_batch_size="many")  # wrong
    corkserve.task(bachable=True)  # wrong

    @corkserve.service(workres=2)  # wrong
    class Misspelt:
        pass

    return Front.to_asgi()


def version_of(model: corkserve.models.Model) -> str:
    return model.tag.version
