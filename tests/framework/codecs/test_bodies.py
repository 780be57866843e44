"""Content types, encodings, forms, root inputs, tables and streams."""

import json
import random
from typing import Annotated, Any, Literal
from urllib.parse import unquote_plus

import numpy as np
import pandas as pd
import pydantic
import pytest

from corkserve.framework.codecs.limits import BodyLimits
from corkserve.framework.codecs.values import read_msgpack, write_msgpack
from corkserve.validators import ContentType, DataframeSchema
from tests.support.bodies import JSON, MSGPACK, NPY, codec_for, codec_of, decode, encode, refusal

FORM = "application/x-www-form-urlencoded"


class Item(pydantic.BaseModel):
    counts: list[int]


@pytest.mark.parametrize("content_type", [JSON, None, FORM, "text/plain", "Application/JSON; v=1"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_json_under_any_label_and_byte_order_mark(content_type, encoding):
    body = '\r\n{"x": "é & a=b"}\r\n'.encode(encoding)
    assert decode(codec_for(str), body, content_type) == {"x": "é & a=b"}


def test_other_encodings_must_be_declared():
    body = '{"x": "é"}'.encode("cp1252")
    assert "byte 7 is not valid utf-8" in refusal(codec_for(str), body)
    assert decode(codec_for(str), body, f"{JSON}; charset=windows-1252") == {"x": "é"}


@pytest.mark.parametrize("content_type", [JSON, FORM, MSGPACK, None])
def test_an_empty_body_is_an_empty_object(content_type):
    def method(a: int = 1): ...

    assert decode(codec_of(method), b"", content_type) == {"a": 1}


@pytest.mark.parametrize("body", [b"{", b"[1]", b'{"x": "\\ud800"}', b"\xff\xfe{", b"[" * 99_999])
def test_malformed_json_has_the_shape_of_a_validation_error(body):
    error = json.loads(refusal(codec_for(str), body))
    assert error["error"] == "1 validation error for Input"
    assert {"type", "loc", "msg"} <= set(error["detail"][0])


@pytest.mark.parametrize(
    ("hint", "sent"),
    [
        (int, "a" * 100_000),
        (dict[str, int], {"a" * 100_000: "b"}),
        (list[int], ["a"] * 2000),
        (list[int], ["a"] * 100_000),
        (Item, {"counts": ["a"] * 100_000}),
    ],
    ids=range(5),
)
def test_an_error_stays_small_and_names_the_place(hint, sent):
    text = refusal(codec_for(hint), {"x": sent})
    assert len(text) < 5000
    assert json.loads(text)["detail"][0]["loc"][0] == "x"


def test_pickles_are_refused():
    assert "never" in refusal(codec_for(), b"\x80\x05N.", "application/vnd.bentoml+pickle", 415)


@pytest.mark.parametrize(
    "body",
    [
        b"\x81\xa1x\xdd\xff\xff\xff\xff",
        b"\x81\xa1x\xa1\xff",
        b"\x81\xa1x\xd4\x07\x00",
        b"\x81\x80\x01",
        b"\x81\xa1x\x01\x01",
        b"\x81\xa1x" + b"\x91" * 300 + b"\x01",
        b"\x81\xa1x" + b"\x91" * 100_000 + b"\x01",
    ],
    ids=["lying length", "utf-8", "extension", "key", "trailing", "deep", "very deep"],
)
def test_bad_msgpack(body):
    assert "msgpack_invalid" in refusal(codec_for(), body, MSGPACK)


def test_the_nesting_limit_is_configurable():
    codec = codec_for(limits=BodyLimits(max_nesting=3))
    assert decode(codec, {"x": [[1]]}) == decode(codec, write_msgpack({"x": [[1]]}), MSGPACK)
    assert "max_json_nesting (3)" in refusal(codec, {"x": [[[1]]]})
    assert "max_json_nesting (3)" in refusal(codec, write_msgpack({"x": [[[1]]]}), MSGPACK)


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        (None, JSON),
        ("*/*", JSON),
        ("application/*", JSON),
        ("text/html, */*;q=0.8", JSON),
        ("image/png", JSON),
        (NPY, NPY),
        (f"*/*, {NPY}", NPY),
        (f"{MSGPACK}, {NPY}", MSGPACK),
        (f"{JSON};q=0.5, {NPY}; Q=0.6", NPY),
        (f"{NPY};q=0, */*", JSON),
        (f"{JSON};q=0, */*", NPY),
        ("application/x-msgpack;q=high", MSGPACK),
    ],
)
def test_accept_picks_the_reply(accept, expected):
    assert encode(codec_for(), np.ones(1), accept)[0] == expected


def test_what_is_not_a_tensor_takes_the_next_choice():
    assert encode(codec_for(), {"a": 1}, NPY)[0] == JSON
    assert encode(codec_for(), np.array([{}]), NPY) == (JSON, b"[{}]")
    assert encode(codec_for(output=str), "a", f"{NPY}, {MSGPACK}") == (MSGPACK, b"\xa1a")


@pytest.mark.parametrize(
    ("hint", "form", "expected"),
    [
        (str, "x=a+b%C3%A9", "a bé"),
        (str, "x=123", "123"),
        (str, "x=null", "null"),
        (str, "x=%22quoted%22", "quoted"),
        (str, "x=", ""),
        (str | None, "x=null", None),
        (Literal["1", "2"], "x=1", "1"),
        (int, "x=3&other=%FF", 3),
        (bool, "x=on", True),
        (list[str], "x=1", ["1"]),
        (list[str], "x=a&x=b", ["a", "b"]),
        (list[int], "x=[1,2]", [1, 2]),
        (Item, 'x={"counts":[1]}', Item(counts=[1])),
    ],
)
def test_forms(hint, form, expected):
    assert decode(codec_for(hint), form.encode(), FORM) == {"x": expected}


def test_form_escapes_are_read_as_urllib_reads_them():
    codec, chance = codec_for(str), random.Random(0)
    pieces = ["%", "%41", "%c3%A9", "=", "=41", "+", "_", "\r\n", "\n", "\t", "g", "2"]
    for _ in range(500):
        text = "".join(chance.choices(pieces, k=5))
        assert decode(codec, f"x={text}".encode(), FORM) == {"x": unquote_plus(text)}


@pytest.mark.parametrize(
    ("form", "cause"),
    [(b"x=a&x=b", "takes one value"), (b"x=%FF", "utf-8"), (b"y=1&" * 1000, "max_multipart_parts")],
    ids=["twice", "undecodable", "too many"],
)
def test_bad_forms(form, cause):
    assert cause in refusal(codec_for(str), form, FORM)


@pytest.mark.parametrize(
    ("hint", "body", "content_type", "expected"),
    [
        (str, b'{"a": 1}', JSON, '{"a": 1}'),
        (str, "\ufeffé".encode(), "text/plain", "é"),
        (str, b"", "text/plain", ""),
        (bytes, b"\xff", None, b"\xff"),
        (int, b"3", FORM, 3),
        (list[str], b'["a"]', FORM, ["a"]),
        (list[str], b"\x91\xa1a", MSGPACK, ["a"]),
        (Item, b'{"counts": [1]}', JSON, Item(counts=[1])),
        (Item, b"counts=1", FORM, Item(counts=[1])),
        (Any, b"null", JSON, None),
    ],
)
def test_a_root_input_is_the_whole_body(hint, body, content_type, expected):
    assert decode(codec_for(hint, is_root_input=True), body, content_type) == {"x": expected}


def test_a_root_input_s_default_and_constraints():
    def method(count: int = pydantic.Field(4, le=5), /): ...

    assert decode(codec_of(method), b"") == {"count": 4}
    assert "less than or equal" in refusal(codec_of(method), b"6")


@pytest.mark.parametrize(
    "sent", [[{"b": "x", "a": 1, "c": 0}], {"a": [1], "b": ["x"]}, [[1, "x"]]], ids=range(3)
)
def test_tables_in_each_layout(sent):
    hint = Annotated[pd.DataFrame, DataframeSchema("columns", ["a", "b"])]
    codec = codec_for(hint, hint)
    frame = decode(codec, {"x": sent})["x"]
    assert encode(codec, frame)[1] == b'{"a":[1],"b":["x"]}'
    assert read_msgpack(encode(codec, frame, MSGPACK)[1]) == {"a": [1], "b": ["x"]}


def test_missing_cells_and_times_in_a_table():
    frame = pd.DataFrame({"a": [1.5, None], "t": pd.to_datetime(["2030-01-02", None])})
    expected = [{"a": 1.5, "t": "2030-01-02T00:00:00"}, {"a": None, "t": None}]
    for hint in (pd.DataFrame, Any):
        assert json.loads(encode(codec_for(output=hint), frame)[1]) == expected
        assert read_msgpack(encode(codec_for(output=hint), frame, MSGPACK)[1]) == expected


@pytest.mark.parametrize(
    ("columns", "sent", "cause"),
    [
        (["a", "b"], [{"a": 1}], "lacks the columns ['b']"),
        (None, {"a": [1], "b": [1, 2]}, "one length"),
        (None, [[1], [1, 2]], "one length"),
        (None, [{"a": 1}, 2], "all objects"),
        (None, "a", "a table is"),
        (None, [{str(n): 1} for n in range(2000)], "missing cells"),
    ],
    ids=range(6),
)
def test_bad_tables(columns, sent, cause):
    codec = codec_for(Annotated[pd.DataFrame, DataframeSchema(columns=columns)])
    assert cause in refusal(codec, {"x": sent})


@pytest.mark.parametrize(
    ("hint", "item", "accept", "content_type", "data"),
    [
        (str, "é\n", b"*/*", b"text/event-stream", "é\n".encode()),
        (Any, b"\xff", b"*/*", b"text/event-stream", b"\xff"),
        (Item, Item(counts=[1]), b"*/*", b"text/event-stream", b'{"counts":[1]}'),
        (np.ndarray, np.ones(1), JSON.encode(), b"text/event-stream", b"[1.0]"),
        (Annotated[bytes, ContentType("audio/wav")], b"a", b"*/*", b"audio/wav", b"a"),
        (str, "a\n", b"application/x-ndjson", b"application/x-ndjson", b'"a\\n"\n'),
        (int, 1, MSGPACK.encode(), MSGPACK.encode(), b"\x01"),
    ],
)
def test_stream_chunks(hint, item, accept, content_type, data):
    got = codec_for(output=hint, is_stream=True).encode_chunk(item, {b"accept": accept})
    assert (got[0].partition(b";")[0], got[1]) == (content_type, data)
