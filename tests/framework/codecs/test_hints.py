"""Every kind of hint, in and out."""

import dataclasses
import datetime
import enum
import json
import subprocess
import sys
import typing
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, Optional, TypedDict, TypeVar

import numpy as np
import pandas as pd
import pydantic
import pytest
import torch
from numpy.typing import NDArray
from typing_extensions import NotRequired, TypeAliasType

from corkserve.exceptions import ConfigurationError, InternalServerError
from corkserve.framework.codecs.descriptor import IODescriptor
from corkserve.framework.codecs.values import read_msgpack, write_msgpack
from corkserve.validators import DataframeSchema, DType, Shape, TensorSchema
from tests.support.bodies import MSGPACK, codec_for, codec_of, decode, encode, refusal

T = TypeVar("T")
Floats = NDArray[np.float32]


class Colour(enum.Enum):
    RED = "red"


class Pair(TypedDict):
    rows: Floats
    name: str


class Sparse(TypedDict, total=False):
    count: int


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    rows: Floats
    tags: list[str] = dataclasses.field(default_factory=list)


@pydantic.dataclasses.dataclass(config={"arbitrary_types_allowed": True})
class Checked:
    rows: Floats


@dataclasses.dataclass
class Box(Generic[T]):
    rows: T


class Point(NamedTuple):
    rows: Floats
    weight: float = 1.0


class Arbitrary(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True, frozen=True)
    rows: Annotated[np.ndarray, DType("float32")]
    top: int = pydantic.Field(3, gt=0, alias="topK")

    @pydantic.field_validator("rows")
    @classmethod
    def has_rows(cls, rows):
        if not len(rows):
            raise ValueError("no rows")
        return rows


class Marked(pydantic.BaseModel):
    rows: Annotated[np.ndarray, TensorSchema("numpy-array", "float32")]


class Described(IODescriptor):
    rows: Annotated[np.ndarray, DType("float32"), Shape((-1,))]
    table: Annotated[pd.DataFrame, DataframeSchema("columns")] | None = None


class Tree(IODescriptor):
    rows: Floats
    children: list["Tree"] = []  # noqa: RUF012


class Plain(pydantic.BaseModel):
    text: str
    score: float = 0.5


class Secretive(Plain):
    secret: str = "hidden"


class Attachment(pydantic.BaseModel):
    path: Path


class Cat(IODescriptor):
    kind: Literal["cat"]
    rows: Floats


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Qualified(TypedDict):
    rows: NotRequired[Floats]
    other: NotRequired[int]


class SelfMade(pydantic.BaseModel, arbitrary_types_allowed=True):
    rows: Annotated[torch.Tensor, pydantic.BeforeValidator(lambda rows: torch.tensor(rows) + 1)]


@dataclasses.dataclass
class Cornered:
    path: dataclasses.InitVar[Path]


class Opaque:
    pass


@pytest.mark.parametrize(
    ("hint", "sent", "find"),
    [
        (Floats, [1, 2], lambda x: x),
        (Optional[Floats], [1, 2], lambda x: x),  # noqa: UP045
        (Annotated[np.ndarray | None, DType("float32")], [1, 2], lambda x: x),
        (Annotated[Floats, object(), "a note", []], [1, 2], lambda x: x),
        (TypeAliasType("Vector", Floats), [1, 2], lambda x: x),
        (typing.NewType("Embedding", Floats), [1, 2], lambda x: x),
        (list[Floats], [[1, 2]], lambda x: x[0]),
        (typing.List[Floats], [[1, 2]], lambda x: x[0]),  # noqa: UP006
        (Sequence[Floats], [[1, 2]], lambda x: x[0]),
        (Iterable[Floats], [[1, 2]], lambda x: x[0]),
        (Annotated[list[np.ndarray], DType(np.float32)], [[1, 2]], lambda x: x[0]),
        (dict[str, Floats], {"a": [1, 2]}, lambda x: x["a"]),
        (tuple[str, Floats], ["a", [1, 2]], lambda x: x[1]),
        (tuple[Floats, ...], [[1, 2]], lambda x: x[0]),
        (Pair, {"rows": [1, 2], "name": "a"}, lambda x: x["rows"]),
        (Qualified, {"rows": [1, 2]}, lambda x: x["rows"]),
        (Record, {"rows": [1, 2], "tags": []}, lambda x: x.rows),
        (Checked, {"rows": [1, 2]}, lambda x: x.rows),
        (Box[Floats], {"rows": [1, 2]}, lambda x: x.rows),
        (Point, [[1, 2], 2.0], lambda x: x.rows),
        (Marked, {"rows": [1, 2]}, lambda x: x.rows),
        (list[Marked], [{"rows": [1, 2]}], lambda x: x[0].rows),
        (Described, {"rows": [1, 2], "table": {"a": [1]}}, lambda x: x.rows),
        (
            Tree,
            {"rows": [], "children": [{"rows": [1, 2], "children": []}]},
            lambda x: x.children[0].rows,
        ),
        (
            Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
            {"kind": "cat", "rows": [1, 2]},
            lambda x: x.rows,
        ),
    ],
)
def test_a_tensor_at_any_depth_goes_in_and_out(hint, sent, find):
    codec = codec_for(hint, hint)
    value = decode(codec, {"x": sent})["x"]
    assert find(value).dtype == np.float32
    assert find(value).tolist() == [1, 2]
    assert json.loads(encode(codec, value)[1]) == sent
    assert json.loads(encode(codec_for(), value)[1]) == sent

    packed = read_msgpack(encode(codec, value, MSGPACK)[1])
    again = find(decode(codec, write_msgpack({"x": packed}), MSGPACK)["x"])
    assert (again.dtype, again.tolist()) == (np.float32, [1, 2])
    assert b"\x93NUMPY" in encode(codec, value, MSGPACK)[1]


@pytest.mark.parametrize("cls", [Record, Checked, Point, Arbitrary, Marked, Described, Tree])
def test_the_method_gets_its_own_class(cls):
    assert type(decode(codec_for(cls), {"x": {"rows": [1]}})["x"]) is cls


def test_a_model_keeps_its_validators_aliases_and_constraints():
    codec = codec_for(Arbitrary)
    assert decode(codec, {"x": {"rows": [1], "topK": 7}})["x"].top == 7
    assert decode(codec, {"x": {"rows": [1]}})["x"].model_fields_set == {"rows"}
    assert "greater than 0" in refusal(codec, {"x": {"rows": [1], "topK": 0}})
    assert "no rows" in refusal(codec, {"x": {"rows": []}})


def test_a_user_s_validator_may_make_the_tensor():
    assert decode(codec_for(SelfMade), {"x": {"rows": [1]}})["x"].rows.tolist() == [2]


@pytest.mark.parametrize("sent", ["text", [1]])
def test_a_union_takes_the_branch_that_fits(sent):
    codec = codec_for(np.ndarray | str, np.ndarray | str)
    value = decode(codec, {"x": sent})["x"]
    assert type(value) is (str if sent == "text" else np.ndarray)
    assert json.loads(encode(codec, value)[1]) == sent


def test_an_io_descriptor_works_in_plain_python():
    model = Described(rows=[[1], [2]])
    assert (model.rows.dtype, model.rows.shape) == (np.float32, (2,))
    assert model.model_dump()["rows"] is model.rows
    assert model.model_dump_json() == '{"rows":[1.0,2.0],"table":null}'


def test_defaults_are_filled_in_afresh_and_extra_keys_ignored():
    def method(
        a: int,
        seen: list[str] = [],  # noqa: B006
        count: int = None,  # noqa: RUF013
        weights: np.ndarray = np.ones(2),  # noqa: B008
        top: int = pydantic.Field(5, le=10, alias="topK"),
        made: dict = pydantic.Field(default_factory=dict),  # noqa: B008
        _model_config=None,
    ): ...

    codec = codec_of(method)
    first = codec.decode(b'{"a": "1", "other": 2}', {})
    first["seen"].append("mine")
    first["weights"][0] = 9
    second = codec.decode(b'{"a": 1, "topK": 6}', {})
    assert second.pop("weights").tolist() == [1, 1]
    assert second == dict(a=1, seen=[], count=None, top=6, made={}, _model_config=None)  # noqa: C408
    assert "topK" in refusal(codec, {"a": 1, "topK": 11})


def test_a_partial_typed_dict_may_be_empty():
    assert decode(codec_for(Sparse), {"x": {}}) == {"x": {}}


def test_input_spec_fields_are_keyword_arguments():
    decoded = decode(codec_for(input_spec=Arbitrary), {"rows": [1]})
    assert (set(decoded), decoded["top"], decoded["rows"].dtype) == ({"rows", "top"}, 3, "float32")


def test_output_spec_shapes_a_dict():
    assert json.loads(encode(codec_for(output_spec=Plain), {"text": "a", "more": 1})[1]) == {
        "text": "a",
        "score": 0.5,
    }


def test_a_result_shows_only_the_hinted_fields():
    assert b"hidden" not in encode(codec_for(output=list[Plain]), [Secretive(text="a")])[1]


@pytest.mark.parametrize(
    ("hint", "result", "content_type", "body"),
    [
        (str, 'é "q"', "text/plain; charset=utf-8", 'é "q"'.encode()),
        (bytes, b"\xff", "text/plain; charset=utf-8", b"\xff"),
        (Colour, Colour.RED, "text/plain; charset=utf-8", b"red"),
        (datetime.date, datetime.date(2030, 1, 2), "text/plain; charset=utf-8", b"2030-01-02"),
        (str | None, "a", "application/json", b'"a"'),
        (None, None, "application/json", b"null"),
        (list[float], np.array([1, 2], np.float32), "application/json", b"[1.0,2.0]"),
        (list[int], torch.tensor([1, 2]), "application/json", b"[1,2]"),
        (list[int], [np.int64(1)], "application/json", b"[1]"),
        (float, np.float32(0.5), "application/json", b"0.5"),
        (np.float32, np.float32(0.5), "application/json", b"0.5"),
        (np.ndarray, [1, 2], "application/json", b"[1,2]"),
        (list[float], [float("inf")], "application/json", b"[Infinity]"),
        (Any, "a", "application/json", b'"a"'),
        (Any, b"\xff", "application/octet-stream", b"\xff"),
        (Any, {"a": np.int8(1), "b": torch.ones(1)}, "application/json", b'{"a":1,"b":[1.0]}'),
        (Any, {"a": np.array([np.nan])}, "application/json", b'{"a":[NaN]}'),
        (Any, Plain(text="a"), "application/json", b'{"text":"a","score":0.5}'),
        (Any, pd.Series([1]), "application/json", b"[1]"),
    ],
)
def test_results(hint, result, content_type, body):
    assert encode(codec_for(output=hint), result) == (content_type, body)


@pytest.mark.parametrize("cls", [Arbitrary, Described, Record])
def test_nan_in_a_class_s_tensor_stays_nan(cls):
    result = cls(rows=np.array([np.nan]))
    assert b"[NaN]" in encode(codec_for(output=cls), result)[1]
    assert b"[NaN]" in encode(codec_for(), result)[1]


@pytest.mark.parametrize("accept", [None, MSGPACK])
def test_a_bad_result_is_one_clear_private_error(accept):
    with pytest.raises(InternalServerError, match=r"Service\.f returned a list.*result\.0"):
        encode(codec_for(output=list[int]), ["a"], accept)
    with pytest.raises(InternalServerError, match=r"Service\.f cannot be serialised.*Opaque"):
        encode(codec_for(), [Opaque()], accept)


@pytest.mark.parametrize(
    "hint",
    [
        Opaque,
        list[Opaque],
        Callable[[], int],
        "Undefined",
        Annotated[np.ndarray, DType("float33")],
        Annotated[torch.Tensor, DType("str")],
        Annotated[Floats, DType("int8")],
    ],
)
def test_a_hint_that_cannot_be_served_is_named(hint):
    with pytest.raises(ConfigurationError, match=r"Service\.f: parameter 'x'"):
        codec_for(hint)
    with pytest.raises(ConfigurationError, match=r"Service\.f: the return hint"):
        codec_for(output=hint)


@pytest.mark.parametrize(
    ("hint", "sent"),
    [
        (Path, "/etc/hostname"),
        (Path, "http://127.0.0.1/a"),
        (pydantic.FilePath, __file__),
        (list[Path], ["a"]),
        (TypeVar("P", bound=Path), "a"),
        (dict[str, Path | None], {"a": "a"}),
        (Attachment, {"path": "a"}),
        (Box[Attachment], {"rows": {"path": "a"}}),
    ],
)
def test_no_text_becomes_a_path(hint, sent):
    assert "expected a file" in refusal(codec_for(hint), {"x": sent})


def test_a_path_that_cannot_be_an_upload_stops_start_up():
    with pytest.raises(ConfigurationError, match="caller's text"):
        codec_for(Cornered)


def test_plain_json_imports_no_heavy_library():
    script = """
import sys
from corkserve.framework.apidocs import RouteDoc, api_page, openapi_document
from corkserve.framework.codecs.typed import TypedCodec
from corkserve.framework.signature import Parameter, Signature
codec = TypedCodec(Signature("S.f", (Parameter("x", list[str]),), list[str]))
codec.encode(codec.decode(b'{"x": ["a"]}', {})["x"], {})
for describe in (api_page, openapi_document):
    describe("S", None, [RouteDoc("f", "/f", None, False, codec)])
print(sorted({"numpy", "pandas", "PIL", "torch", "httpx"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"[]\n"
