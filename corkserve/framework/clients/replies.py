"""Converts responses and streams to Python values or exceptions, by the route's schema."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
from pydantic_core import from_json

from corkserve import exceptions
from corkserve.exceptions import RemoteException
from corkserve.framework.clients.route import convert_inside
from corkserve.framework.codecs import media
from corkserve.framework.codecs.markers import TensorSchema
from corkserve.framework.codecs.schemas import Schema, contains
from corkserve.framework.codecs.uploads import read_disposition, safe_name, to_upload
from corkserve.framework.codecs.values import read_msgpack

_ERRORS = {
    400: exceptions.InvalidArgument,
    404: exceptions.NotFound,
    422: exceptions.UnprocessableEntity,
    503: exceptions.ServiceUnavailable,
    504: exceptions.DeadlineExceeded,
}


def error_of(response: httpx.Response) -> exceptions.CorkserveException:
    """The exception for a failed response. Its message is the body, as in BentoML."""
    status = response.status_code
    if status == 503 and "retry-after" in response.headers:
        reason, wait_s = "", 1.0
        with contextlib.suppress(ValueError, TypeError, KeyError):
            reason = str(response.json()["reason"])
        with contextlib.suppress(ValueError):  # It may be a date.
            wait_s = float(response.headers["retry-after"])
        wait_s = wait_s if 0 <= wait_s < math.inf else 1.0
        return exceptions.Overloaded(response.text, reason=reason, retry_after_s=wait_s)
    if status not in list(HTTPStatus):  # Proxies have statuses of their own.
        status = 400 if status < 500 else 502
    return _ERRORS.get(status, exceptions.RemoteException)(response.text, error_code=status)


class Downloads:
    """Files that methods returned. They last as long as the client object, closed or not."""

    def __init__(self, find_folder: Callable[[], Path] | None = None) -> None:
        """With `find_folder`, they go in that folder, and last as long as it does."""
        self._find_folder = find_folder

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="corkserve-client-")

    def save(self, name: str, data: bytes) -> Path:
        folder = self._find_folder() if self._find_folder else self._folder.name
        path = Path(tempfile.mkdtemp(dir=folder)) / safe_name(name)
        path.write_bytes(data)
        return path


def read_reply(response: httpx.Response, schema: Schema, downloads: Downloads) -> Any:
    body = response.content
    kind = media.media_type(response.headers.get("content-type", "").encode())
    disposition = response.headers.get("content-disposition")
    if schema.get("type") == "string":
        return body if schema.get("format") == "binary" else response.text
    if schema.get("type") == "file" and not disposition and body == b"null":
        return None
    if schema.get("pil") or (kind.startswith(b"image/") and not schema and not disposition):
        return _open_image(body)
    if disposition or schema.get("type") == "file":
        name = read_disposition((disposition or "").encode())[1]
        return downloads.save(name or "download", body)
    if kind == media.NPY:
        from corkserve.framework.codecs.npy import read_npy

        return restore(read_npy(body), schema)
    if kind == media.MSGPACK:
        return restore(read_msgpack(body), schema)
    if kind == media.BINARY:
        return body
    try:
        value = from_json(body)
    except ValueError:
        # What BentoML sends for a string when the method has no return hint.
        return response.text if body else None
    return restore(value, schema)


def restore(value: Any, schema: Schema) -> Any:
    """Rebuild the tensors, tables and images that the schema promises."""
    return convert_inside(value, schema, _rebuild) if contains(schema, _is_rebuilt) else value


def _is_rebuilt(schema: Schema) -> bool:
    return schema.get("type") in ("tensor", "dataframe") or schema.get("pil") is True


def _rebuild(value: Any, schema: Schema) -> Any:
    if schema.get("type") == "dataframe":
        return _rebuild_frame(value, schema)
    if schema.get("pil"):
        return _open_image(to_upload(value).data)
    if schema.get("type") != "tensor":
        return value
    is_torch = schema.get("format") == "torch-tensor" and find_spec("torch")
    for dtype in (schema.get("dtype"), None):  # A result need not be of its declared dtype.
        with contextlib.suppress(ValueError, exceptions.ConfigurationError):
            wanted = TensorSchema("torch-tensor" if is_torch else "numpy-array", dtype)
            return wanted._converter()(value)
    return value


def _rebuild_frame(value: Any, schema: Schema) -> Any:
    import pandas as pd

    from corkserve.framework.codecs.columns import Column
    from corkserve.framework.codecs.dataframes import to_frame

    if "fields" in schema:
        with contextlib.suppress(ValueError):  # A newer server may know more dtypes.
            return to_frame(value, list(map(Column.described_by, schema["fields"])))
    return to_frame(value) if value else pd.DataFrame(columns=schema.get("columns"))


def _open_image(data: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data))


def read_routes(response: httpx.Response) -> list[dict[str, Any]]:
    if response.status_code == 404:
        raise exceptions.NotFound(f"{response.url} is missing: is this a @service's address?")
    if response.is_error:
        raise error_of(response)
    try:
        return list(json.loads(response.content)["routes"])
    except (ValueError, KeyError, TypeError):
        raise exceptions.RemoteException(f"{response.url} does not describe a service") from None


class StreamReader:
    """Cuts a streamed body into items, wherever the network happened to cut it.

    corkserve frames each item. BentoML sends bare text, or JSON values back to back.
    """

    def __init__(self, content_type: str, schema: Schema) -> None:
        self._is_framed = media.media_type(content_type.encode()) == media.MSGPACK_FRAMES
        self._schema = schema
        self._bytes = bytearray()
        self._text = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")()

    def feed(self, data: bytes) -> Iterator[Any]:
        if self._is_framed:
            self._bytes += data
            yield from self._frames()
        elif self._schema.get("format") == "binary" or self._schema.get("type") == "file":
            yield data
        else:
            self._text += self._utf8.decode(data)
            yield from self._values()

    def _frames(self) -> Iterator[Any]:
        while (end := 4 + int.from_bytes(self._bytes[:4], "big")) <= len(self._bytes):
            frame = self._bytes[4:end]
            del self._bytes[:end]
            yield restore(read_msgpack(frame), self._schema)

    def _values(self) -> Iterator[Any]:
        is_unhinted = "type" not in self._schema and "anyOf" not in self._schema
        while text := self._text:
            is_prose = is_unhinted and not text.startswith(("{", "["))
            if is_prose or self._schema.get("type") == "string":
                self._text = ""
                yield text
                return
            try:
                value, end = json.JSONDecoder().raw_decode(text)
            except ValueError:
                return  # The rest of it has not come yet.
            self._text = text[end:].lstrip()
            yield restore(value, self._schema)

    def finish(self) -> None:
        if self._bytes or self._text or self._utf8.getstate()[0]:
            raise RemoteException("The stream ended in the middle of an item.")
