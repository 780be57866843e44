import asyncio
import inspect

import pytest

import corkserve
from corkserve.exceptions import ConfigurationError, InvalidArgument
from tests.support.serving import serve_source

SOURCE = """
from collections.abc import AsyncIterator
import pydantic
import corkserve

class Label(pydantic.BaseModel):
    name: str

@corkserve.service
class Model(corkserve.ServiceBase):
    def __init__(self):
        assert corkserve.server_context.worker_index, "Only a worker loads the model."

    @corkserve.task(batchable=True)
    def label(self, texts: list[str]) -> list[Label]:
        return [Label(name=text) for text in texts]

    @corkserve.api
    async def close(self, ctx: corkserve.Context) -> str:
        return ctx.request.headers.get("x-priority", "none")

    @corkserve.api
    async def words(self, text: str) -> AsyncIterator[Label]:
        for word in text.split():
            yield Label(name=word)

class Client(corkserve.SyncServiceClient, Model): ...
class AsyncClient(corkserve.AsyncServiceClient, Model): ...
"""
CODE = {"__name__": "typed_model"}
exec(SOURCE, CODE)
Label = CODE["Label"]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    with serve_source(SOURCE, folder, env={"CORKSERVE_HOME": str(folder)}) as server:
        yield server.url


def test_a_sync_client_gives_what_the_hints_name(url):
    with CODE["Client"](url) as client:
        assert client.label(["a"]) == [Label(name="a")]
        assert list(client.words(text="a b")) == [Label(name="a"), Label(name="b")]
        assert (client.with_options(priority=2).close(), client.close()) == ("2", "none")
        assert client.label.submit(["a"]).wait() == [{"name": "a"}]
        with pytest.raises(InvalidArgument):
            client.label([None])


def test_an_async_client_sends_its_arguments_as_they_were_at_the_call(url):
    async def call():
        async with CODE["AsyncClient"](url) as client:
            texts = ["a"]
            pending = client.label(texts)
            texts[0] = "changed"
            return await pending, [word async for word in client.words("b")]

    assert asyncio.run(call()) == ([Label(name="a")], [Label(name="b")])


@pytest.mark.parametrize("name", ["__init__", "with_options"])
def test_a_client_shows_the_plain_clients_arguments(name):
    typed, plain = getattr(CODE["Client"], name), getattr(corkserve.SyncHTTPClient, name)
    assert inspect.signature(typed) == inspect.signature(plain)


@pytest.mark.parametrize(
    "bases", [(CODE["Model"], corkserve.SyncServiceClient), (corkserve.SyncServiceClient,)]
)
def test_a_client_with_the_wrong_bases_is_told_the_right_ones(bases):
    with pytest.raises(ConfigurationError, match="a client and then a service"):
        type("Client", bases, {})
