"""`@service` and `@api`: plain objects for unit tests, and mistakes found before any request."""

import asyncio
import inspect

import numpy as np
import pytest
from starlette.testclient import TestClient

import corkserve
from corkserve import api
from corkserve.exceptions import ConfigurationError
from corkserve.framework.startup.layout import lay_out


@corkserve.service(workers=2, traffic={"timeout": 30})
class Embedder:
    def __init__(self, scale=2):
        self.scale = scale

    @api(batchable=True, max_batch_size=2)
    def embed(self, texts: list[str], offset: int = 0) -> np.ndarray:
        """Lengths, scaled."""
        return np.array([len(text) * self.scale + offset for text in texts])

    @api(batchable=True, pad_value=0)
    def measure(self, ids: np.ndarray, lengths: corkserve.Lengths) -> list[int]:
        return lengths

    @api
    async def shout(self, text: str) -> str:
        return text.upper()


def test_an_instance_is_a_plain_object():
    embedder = Embedder(scale=3)
    assert type(embedder) is Embedder
    assert embedder.embed(["a", "bb", "ccc"], offset=1).tolist() == [4, 7, 10]
    assert embedder.measure(np.ones((2, 5))) == [5, 5]
    assert asyncio.run(embedder.shout("a")) == "A"
    assert Embedder.embed.__doc__ == "Lengths, scaled."
    with pytest.raises(TypeError, match="texts"):
        embedder.embed()


def test_a_bound_method_looks_like_one():
    embedder = Embedder()
    assert list(inspect.signature(embedder.embed).parameters) == ["texts", "offset"]
    assert (embedder.embed.__name__, embedder.embed.__doc__) == ("embed", "Lengths, scaled.")
    assert inspect.iscoroutinefunction(embedder.shout)


def test_a_subclass_inherits_and_overrides_apis():
    @corkserve.service
    class Louder(Embedder):
        @api(route="/loud")
        async def shout(self, text: str) -> str:
            return await super().shout(text) + "!"

    assert asyncio.run(Louder().shout("a")) == "A!"
    routes = Louder.__corkserve__.application().routes
    assert {route.path for route in routes} == {"/embed", "/measure", "/loud"}


def test_depends_refuses_what_would_not_be_served_as_it_is_written():
    class Undecorated(Embedder): ...

    for other in (Undecorated, Embedder(), corkserve.Service("legacy")):
        with pytest.raises(ConfigurationError, match=r"needs a class with @corkserve\.service"):
            corkserve.depends(other)


def test_a_context_may_be_hinted_as_optional():
    @corkserve.service
    class Service:
        @api
        def run(self, text: str, ctx: corkserve.Context | None = None) -> str:
            return ctx.request.headers["x-name"] + text

    with TestClient(Service.to_asgi()) as client:
        assert client.post("/run", json={"text": "!"}, headers={"x-name": "a"}).text == "a!"


def test_the_defaults_are_bentomls(tmp_path):
    settings = start(tmp_path, api(batchable=True)(rows)).settings.runners["Model"]
    batching = settings.methods["f"]
    assert (batching.max_batch_size, batching.max_latency_ms) == (100, 60_000)
    assert (settings.traffic.timeout_s, settings.threads) == (60, 1)


def rows(self, x: list[int]) -> list[int]: ...
def one_text(self, x: str) -> list[int]: ...
def one_result(self, x: list[int]) -> int: ...
def nothing(self) -> list[int]: ...
def nameless(self, *x): ...
def unknown(self, x: "Missing"): ...  # noqa: F821
def with_lengths(self, x: np.ndarray, lengths: corkserve.Lengths): ...


def start(folder, method, settings=None, **members):
    service = corkserve.service(**settings or {})(type("Model", (), {"f": method, **members}))
    return lay_out(service.__corkserve__.application(), {}, folder).deployment


@pytest.mark.parametrize(
    ("function", "options", "said"),
    [
        (rows, {"max_batchsize": 4}, "Did you mean max_batch_size"),
        (rows, {"route": "f"}, "start with a slash"),
        (rows, {"buckets": [1, 4]}, "need batchable=True"),
        (rows, {"batchable": True, "max_batch_size": 0}, "max_batch_size"),
        (rows, {"batchable": True, "max_latency_ms": -1}, "max_latency_ms"),
        (rows, {"batchable": True, "batch_dim": (0, 1, 2)}, "batch_dim"),
        (rows, {"batchable": True, "batch_dim": 1}, "a list has rows only along 0"),
        (rows, {"batchable": True, "buckets": [0, 4]}, "buckets"),
        (rows, {"batchable": True, "strategy": "adaptiv"}, "adaptive"),
        (rows, {"batchable": True, "length": 5}, "length must be a function"),
        (rows, {"batchable": True, "pad_value": 0}, "Only arrays and tensors are padded"),
        (rows, {"batchable": True, "trim_dim": 1}, "need a pad_value"),
        (one_text, {"batchable": True}, r"Use list\[str\]"),
        (one_result, {"batchable": True}, "the result of"),
        (nothing, {"batchable": True}, "a parameter that holds rows"),
        (nameless, {}, "Name each parameter"),
        (unknown, {}, "Missing"),
        (with_lengths, {"batchable": True}, "needs a pad_value"),
        (with_lengths, {"batchable": True, "pad_value": "zero"}, "pad_value"),
        (with_lengths, {"batchable": True, "pad_value": 0, "pad_dim": 0}, "different axes"),
        (with_lengths, {"batchable": True, "pad_value": 0, "trim_dim": 0}, "different axes"),
        (staticmethod(rows), {}, "takes `self`"),
    ],
)
def test_a_mistake_in_an_api_is_caught_before_any_request(function, options, said, tmp_path):
    with pytest.raises(ConfigurationError, match=said):
        start(tmp_path, api(**options)(function))


@pytest.mark.parametrize(
    ("settings", "members", "said"),
    [
        ({"worker": 2}, {}, "workers"),
        ({"workers": 0}, {}, "workers"),
        ({"traffic": {"timeout": "soon"}}, {}, "timeout"),
        ({"name": ""}, {}, "name"),
        ({}, {"__init__": lambda self, path: None}, "Give each parameter a default"),
        ({}, {"g": api(route="/f")(rows)}, "/f"),
    ],
)
def test_a_mistake_in_a_service_is_caught_before_any_request(settings, members, said, tmp_path):
    with pytest.raises(ConfigurationError, match=said):
        start(tmp_path, api(rows), settings, **members)


def test_service_goes_on_a_class():
    with pytest.raises(ConfigurationError, match="goes on a class"):
        corkserve.service("name")
