import json
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pandas as pd
import pydantic
import pytest
from openapi_spec_validator import validate
from PIL import Image

from corkserve.framework.apidocs import RouteDoc, api_page, openapi_document, service_schema
from corkserve.framework.apidocs.examples import example
from corkserve.framework.codecs.descriptor import IODescriptor
from corkserve.validators import ContentType, DataframeSchema, DType, Shape
from tests.support.bodies import codec_for, codec_of, encode

Rows = Annotated[np.ndarray, Shape((-1, 2)), DType("float32")]


class Node(pydantic.BaseModel):
    type: str = "a property called type"
    default: Literal["x", "y"]
    children: list["Node"] = []


class Scored(IODescriptor):
    rows: Rows
    top: int = pydantic.Field(20, ge=10, le=30, serialization_alias="topK")


class Opaque:
    pass


class Odd(pydantic.BaseModel, arbitrary_types_allowed=True):
    opaque: Opaque = Opaque()
    limit: float = pydantic.Field(float("inf"), examples=[float("nan")])


OtherNode = pydantic.create_model("Node", other=(int, ...))
JSON_HINTS = [
    Rows,
    np.ndarray,
    Rows | None,
    tuple[Rows, int],
    list,
    list[str] | str,
    dict[str, Rows],
    pd.DataFrame,
    Annotated[pd.DataFrame, DataframeSchema("columns", ["a"])],
    Annotated[int, pydantic.Field(gt=7)],
    Annotated[list[int], pydantic.Field(min_length=2)],
    Node,
    OtherNode,
    Scored,
    pydantic.RootModel[list[int]],
    pydantic.create_model("Größe", a=(int, ...)),
]
OTHER_HINTS = [Odd, str, bytes, Path, list[Path], Image.Image | None, pydantic.JsonValue]


def defaults(
    count: int = None,  # noqa: RUF013
    below: int = pydantic.Field(0, ge=1),
    rows: np.ndarray = np.ones(2),  # noqa: B008
    node: Node = None,
    file: Path = Path("a"),
):
    """Odd defaults."""


def routes():
    codecs = [codec_of(defaults), codec_for(input_spec=Node, output_spec=Scored)] + [
        codec_for(hint, hint, **settings)
        for hint in JSON_HINTS + OTHER_HINTS
        for settings in ({}, {"is_root_input": True, "is_stream": True})
    ]
    return [RouteDoc(f"m{n}", f"/m/{{{n}}}", None, False, codec) for n, codec in enumerate(codecs)]


def test_every_signature_can_be_described():
    found = routes()
    document = json.loads(json.dumps(openapi_document("S", "About.", found), allow_nan=False))
    validate(document)
    assert {"/livez", "/healthz", "/readyz", "/metrics"} < set(document["paths"])
    assert {"Node", "Node_2"} < set(document["components"]["schemas"])
    assert '"$ref"' not in json.dumps(service_schema("S", None, found), allow_nan=False)
    assert api_page("S", None, found).count("<form") == len(found)


@pytest.mark.parametrize("hint", JSON_HINTS, ids=range(len(JSON_HINTS)))
def test_the_example_and_its_echo_fit_the_codec_and_the_document(hint):
    codec, components = codec_for(hint, hint), {}
    body = example(codec.input_schema())
    reply = json.loads(encode(codec, codec.decode(json.dumps(body).encode(), {})["x"])[1])
    operation = codec.openapi_operation(components)
    for value, part in ((body, operation["requestBody"]), (reply, operation["responses"]["200"])):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, {**schema, "components": components})


def test_schema_json_has_the_forms_that_bentoml_s_clients_read():
    def embed(
        rows: Rows,
        files: list[Annotated[Path, ContentType("audio/*")]] | None = None,
        pair: tuple[int, str] = (1, "a"),
    ) -> Scored: ...

    schema = service_schema("Enc", None, [RouteDoc("embed", "/e", "Doc.", True, codec_of(embed))])
    (route,) = schema["routes"]
    tensor = {"type": "tensor", "format": "numpy-array", "dtype": "float32", "shape": [-1, 2]}
    takes = route["input"]["properties"]
    assert (route["route"], route["batchable"], route["doc"]) == ("/e", True, "Doc.")
    assert (list(takes), route["input"]["required"]) == (["rows", "files", "pair"], ["rows"])
    assert takes["rows"] == {**tensor, "dim": -2, "title": "Rows"}
    assert takes["files"]["items"] == {"type": "file", "format": "audio", "content_type": "audio/*"}
    assert takes["pair"]["items"] == {}
    assert route["output"]["properties"]["rows"] == takes["rows"]
    assert list(route["output"]["properties"]) == ["rows", "top"]


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        (str, {"type": "string"}),
        (bytes, {"type": "string", "format": "binary"}),
        (Path, {"type": "file", "format": "binary"}),
        (Image.Image, {"type": "file", "format": "image", "pil": True}),
        (pd.DataFrame, {"type": "dataframe", "orient": "records"}),
    ],
)
def test_output_and_root_schemas(hint, expected):
    codec = codec_for(hint, hint, is_root_input=True)
    assert codec.output_schema() == expected
    assert codec.input_schema() == {**expected, "root_input": True}
