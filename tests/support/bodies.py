"""Calls a `TypedCodec` as the server does, without a server."""

import inspect
import io
import json
import pickle
import typing

import httpx
import numpy as np

from corkserve.exceptions import CorkserveException
from corkserve.framework.codecs.typed import TypedCodec
from corkserve.framework.signature import Parameter, Signature

JSON = "application/json"
NPY = "application/x-npy"
MSGPACK = "application/msgpack"


def codec_of(function, limits=None, **settings):
    hints = typing.get_type_hints(function, include_extras=True)
    found = inspect.signature(function).parameters.values()
    signature = Signature(
        f"Service.{function.__name__}",
        tuple(Parameter(p.name, hints.get(p.name, typing.Any), p.default) for p in found),
        hints.get("return", typing.Any),
        is_root_input=any(p.kind == p.POSITIONAL_ONLY for p in found),
        **settings,
    )
    return TypedCodec(signature, limits)


def codec_for(hint=typing.Any, output=typing.Any, limits=None, **settings):
    """The codec of a method with the one parameter `x`."""
    return TypedCodec(Signature("Service.f", (Parameter("x", hint),), output, **settings), limits)


def decode(codec, body, content_type=JSON):
    """What a worker would receive. Anything but bytes is sent as JSON."""
    if not isinstance(body, bytes | bytearray):
        body = json.dumps(body).encode()
    headers = {b"content-type": content_type.encode()} if content_type else {}
    return pickle.loads(pickle.dumps(codec.decode(body, headers), 5))


def refusal(codec, body, content_type=JSON, status=400):
    """The text of the error that the body must cause."""
    try:
        accepted = decode(codec, body, content_type)
    except CorkserveException as error:
        response = codec.encode_error(error)
        assert response[0] == status
        return response[2].decode()
    raise AssertionError(f"accepted as {accepted!r}")


def encode(codec, result, accept=None):
    """The reply's content type and body."""
    status, content_type, body, _ = codec.encode(
        result, {b"accept": accept.encode()} if accept else {}
    )
    assert status == 200
    return content_type.decode(), bytes(body)


def npy(array, **options):
    buffer = io.BytesIO()
    np.save(buffer, array, **options)
    return buffer.getvalue()


def multipart(files, **fields):
    """A body and its content type."""
    request = httpx.Request("POST", "http://127.0.0.1/", files=files, data=fields)
    return request.read(), request.headers["content-type"]


def image_file(image, kind="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()
