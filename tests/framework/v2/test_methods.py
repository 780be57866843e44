"""An ordinary service's methods, called by Triton's own client."""

import json
import math
import random

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from corkserve.framework.v2.tensor import DATATYPES
from tests.support.serving import serve_source
from tests.support.v2 import connect, infer

SOURCE = """
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic
from fastapi import FastAPI

import corkserve
from corkserve.validators import DType, Shape

own = FastAPI()
own.post("/v2/models/taken/infer")(lambda: "the user's own")


class Point(pydantic.BaseModel):
    x: int
    y: int


class Verdict(pydantic.BaseModel):
    label: str
    score: float


@corkserve.service
class Adder:
    @corkserve.api
    def add(self, numbers: list[int]) -> int:
        return sum(numbers)


@corkserve.service
@corkserve.asgi_app(own)
class Tools:
    adder = corkserve.depends(Adder)

    @corkserve.api(batchable=True, max_batch_size=16)
    def scale(
        self, x: Annotated[np.ndarray, DType("float32"), Shape((-1, 2))], factor: float = 2
    ) -> np.ndarray:
        return x * factor

    @corkserve.api(batchable=True)
    def judge(self, texts: list[Annotated[str, pydantic.Field(max_length=5)]]) -> list[Verdict]:
        return [Verdict(label=text.upper(), score=len(text)) for text in texts]

    @corkserve.api
    def summarise(self, grid: list[list[int]], title: str = "none") -> dict:
        return {"title": title, "sums": [sum(row) for row in grid], "ragged": [[1], []]}

    @corkserve.api
    def add(self, points: list[Point]) -> tuple[int, int]:
        return self.adder.add([p.x for p in points]), sum(p.y for p in points)

    @corkserve.api
    def measure(self, file: Path, context: corkserve.Context) -> str:
        return f"{file.stat().st_size} for {context.request.headers['x-user']}"

    @corkserve.api
    def spell(self, text: str) -> Iterator[str]:
        yield from text

    @corkserve.api
    def taken(self, numbers: list[int]) -> int:
        return 0
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_source(SOURCE, tmp_path_factory.mktemp("tools")) as server:
        yield server


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def test_metadata_follows_the_hints(client):
    assert client.get_model_metadata("scale")["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, 2]},
        {"name": "factor", "datatype": "FP64", "shape": [1], "optional": True},
    ]
    assert client.get_model_metadata("judge")["outputs"] == [
        {"name": "label", "datatype": "BYTES", "shape": [-1]},
        {"name": "score", "datatype": "FP64", "shape": [-1]},
    ]
    assert client.get_model_config("scale")["max_batch_size"] == 16
    assert client.get_model_config("summarise")["max_batch_size"] == 0


@pytest.mark.parametrize("is_binary", [True, False], ids=["binary", "json"])
@pytest.mark.parametrize(
    ("model", "arrays", "expected"),
    [
        ("scale", {"x": [[1, 2], [3, 4]]}, {"output": [[2, 4], [6, 8]]}),
        ("scale", {"x": [[1.5, 2]], "factor": [4.0]}, {"output": [[6, 8]]}),
        ("judge", {"texts": ["é", "abc"]}, {"label": ["É", "ABC"], "score": [1, 3]}),
        ("judge", {"texts": [["a"], ["b"]]}, {"label": ["A", "B"], "score": [1, 1]}),
        ("judge", {"texts": np.array([], str)}, {"label": [], "score": []}),
        (
            "summarise",
            {"grid": [[1, 2], [3, 4]], "title": ["t"]},
            {"title": ["t"], "sums": [3, 7], "ragged": ["[1]", "[]"]},
        ),
        ("add", {"points": [json.dumps({"x": 1, "y": 2})] * 2}, {"output_0": [2], "output_1": [4]}),
    ],
)
def test_arguments_are_inputs_and_results_are_outputs(client, model, arrays, expected, is_binary):
    assert infer(client, model, arrays, is_binary) == expected


def test_an_option_may_be_a_parameter(client):
    assert infer(client, "scale", {"x": [[1, 2]]}, parameters={"factor": 3}) == {"output": [[3, 6]]}


def test_a_file_is_one_string_and_the_context_has_the_request(client):
    file = {"file": np.array([b"\xff\0\0"], object)}
    assert infer(client, "measure", file, headers={"x-user": "me"}) == {"output": ["3 for me"]}


@pytest.mark.parametrize(
    ("model", "arrays", "status", "text"),
    [
        ("judge", {"texts": ["too long"]}, "400", "texts.0: String should have at most 5"),
        ("judge", {"texts": [1]}, "400", "valid string"),
        ("judge", {"texts": [["a", "b"]]}, "400", "its shape is"),
        ("judge", {"texts": np.array([b"\xff"], object)}, "400", "not UTF-8"),
        ("judge", {"text": ["a"]}, "400", "the model's inputs are texts"),
        ("scale", {"x": [[1, 2, 3]]}, "400", "does not fit"),
        ("scale", {"x": [[1e300, 2]]}, "400", "outside the range of float32"),
        ("summarise", {"grid": [[0.5]]}, "400", "fractional"),
        ("add", {"points": ["{"]}, "400", "must be JSON"),
        ("spell", {"text": ["a"]}, "404", "spell streams, so only /spell serves it"),
    ],
)
def test_the_methods_own_validation_applies(client, model, arrays, status, text):
    with pytest.raises(InferenceServerException, match=text) as raised:
        infer(client, model, arrays)
    assert raised.value.status() == status


def test_a_mounted_app_keeps_its_routes_under_v2(server, client):
    assert client.is_model_ready("taken")
    assert server.post("/v2/models/taken/infer").json() == "the user's own"


def test_both_routes_of_a_method_are_counted_together_and_apart_from_a_dependencys(server, client):
    def successes():
        (found,) = client.get_inference_statistics("add")["model_stats"]
        return found["inference_stats"]["success"]["count"]

    before = successes()
    server.post("/add", {"points": []})
    infer(client, "add", {"points": np.array([], str)})
    assert successes() == before + 2


GUARDED = """
import sys

from starlette.responses import JSONResponse

import corkserve


class Guard:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        app = self.app
        if scope.get("path") == "/loaded":
            app = JSONResponse([name for name in sys.modules if name == "numpy" or ".v2" in name])
        elif scope.get("path") == "/api/count" and b"authorization" not in dict(scope["headers"]):
            app = JSONResponse({"error": "no key"}, 401)
        await app(scope, receive, send)


@corkserve.service(path_prefix="/api")
class Counter:
    @corkserve.api
    def count(self, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]


Counter.add_asgi_middleware(Guard)
"""


def test_the_protocol_is_loaded_on_first_use_and_is_no_way_round_middleware(tmp_path):
    body = {"inputs": [{"name": "texts", "datatype": "BYTES", "shape": [1], "data": ["abc"]}]}
    with serve_source(GUARDED, tmp_path) as server:
        assert server.get("/loaded").json() == []
        for path in ("/v2/models/count/infer", "/api/v2/models/Counter/versions/1/infer"):
            assert server.post(path, body).status_code == 401
            reply = server.post(path, body, headers={"authorization": "Bearer key"})
            assert reply.json()["outputs"][0]["data"] == [3]
        loaded = server.get("/loaded").json()
        assert loaded and "numpy" not in loaded


def test_fuzzed_tensors_never_fail_the_server(server):
    rng, statuses = random.Random(0), set()
    inputs = [("scale", "x"), ("judge", "texts"), ("summarise", "grid"), ("add", "points")]
    values = {"BYTES": ["a", "", "{}", "[" * 5000, '{"x":1,"y":2}'], "BOOL": [True]}
    for _ in range(400):
        (model, name), datatype = rng.choice(inputs), rng.choice(DATATYPES)
        shape = rng.choices([0, 1, 2, 2, 2**20], k=rng.randint(0, 3))
        choices = values.get(datatype, [0, 1, -1, 300, 2**64, 0.5, 1e300, math.nan])
        data = [rng.choice(choices)] * min(math.prod(shape), 8)
        given = {"name": name, "datatype": datatype, "shape": shape, "data": data}
        wanted = [{"name": "output", "parameters": {"classification": rng.randint(0, 2)}}]
        body = {"inputs": [given], "outputs": wanted * rng.randint(0, 1)}
        body["parameters"] = {"binary_data_output": rng.random() < 0.5}
        reply = server.post(f"/v2/models/{model}/infer", content=json.dumps(body))
        assert reply.status_code in (200, 400), (model, body, reply.text, server.log)
        statuses.add(reply.status_code)
    assert statuses == {200, 400}


def test_a_connection_that_asked_for_metadata_returns_to_the_lean_protocol(server):
    body = {"inputs": [{"name": "texts", "datatype": "BYTES", "shape": [1], "data": ["a"]}]}

    def header_order(path):
        return list(server.post(path, body).raise_for_status().headers)

    server.get("/v2/models/judge")
    # The two protocols differ only in this order, and a query is always left to uvicorn's.
    assert header_order("/v2/models/judge/infer") != header_order("/v2/models/judge/infer?a")
