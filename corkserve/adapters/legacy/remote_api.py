"""A server's `@svc.api` function as a client sees it: descriptors made from /docs.json."""

from __future__ import annotations

from typing import Any

import httpx

from corkserve.adapters.legacy.descriptors.arrays import NumpyNdarray
from corkserve.adapters.legacy.descriptors.base import (
    NAME_KEY,
    SPEC_KEY,
    SPEC_PREFIX,
    IODescriptor,
    Schema,
)
from corkserve.adapters.legacy.descriptors.files import File, Image, Multipart
from corkserve.adapters.legacy.descriptors.frames import PandasDataFrame, PandasSeries
from corkserve.adapters.legacy.descriptors.text import JSON, Text
from corkserve.exceptions import BadInput, NotFound, RemoteException, UnsupportedFeature
from corkserve.framework.clients.replies import error_of
from corkserve.framework.codecs.uploads import Upload

# Each descriptor, and the arguments of its spec that a client uses.
_SHAPED = ("dtype", "shape", "enforce_dtype", "enforce_shape")
_KINDS: dict[str, tuple[type[IODescriptor], tuple[str, ...]]] = {
    "File": (File, ("mime_type",)),
    "Image": (Image, ("pilmode", "mime_type")),
    "JSON": (JSON, ()),
    "NumpyNdarray": (NumpyNdarray, _SHAPED),
    "PandasDataFrame": (PandasDataFrame, (*_SHAPED, "orient", "default_format")),
    "PandasSeries": (PandasSeries, (*_SHAPED, "orient")),
    "Text": (Text, ()),
}
_DTYPE_WORDS = {"null": None, "True": True, "False": False}  # As BentoML writes these for pandas.


class RemoteApi:
    """Writes one API's requests and reads its responses."""

    def __init__(self, path: str, operation: Schema) -> None:
        self.name: str = operation[NAME_KEY]
        self._path = path
        # Descriptors are made at each call, so one that cannot be made fails only its own API.
        self._input = operation["requestBody"][SPEC_KEY]
        self._output = operation["responses"]["200"][SPEC_KEY]

    def request(self, value: Any, parts: dict[str, Any]) -> dict[str, Any]:
        """The arguments of httpx's `post`."""
        descriptor = _from_spec(self._input)
        if isinstance(descriptor, Multipart):
            if value is not None or parts.keys() != descriptor.parts.keys():
                raise BadInput(f"{self.name} takes {', '.join(descriptor.parts)}, by keyword.")
            value = parts
        elif parts:
            raise BadInput(f"{self.name} takes one value, by position, and no {', '.join(parts)}.")
        try:
            _, content_type, body, _ = descriptor._write(value, b"*/*")
        except (ValueError, TypeError) as error:
            raise BadInput(f"The input of {self.name} does not fit {descriptor}: {error}") from None
        if value is None and isinstance(descriptor, JSON):
            body = b"null"
        headers = {b"content-type": content_type}
        return {"url": self._path, "content": bytes(body), "headers": headers}

    def result(self, response: httpx.Response) -> Any:
        if not response.is_success:
            raise error_of(response)
        descriptor = _from_spec(self._output)
        if isinstance(descriptor, JSON) and not response.content:
            return None
        try:
            return descriptor._read(
                Upload(response.content, None, response.headers.get("content-type"))
            )
        except ValueError as error:
            raise RemoteException(f"The result of {self.name} cannot be read: {error}") from None


def read_apis(docs: httpx.Response) -> dict[str, RemoteApi]:
    if not docs.is_success:
        raise error_of(docs)
    try:
        apis = [
            RemoteApi(path, operation)
            for path, operations in docs.json()["paths"].items()
            if SPEC_KEY in (operation := operations.get("post", {})).get("requestBody", ())
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise RemoteException(f"{docs.url} does not describe a service.") from None
    if not apis:
        raise NotFound(
            f"{docs.url} lists no @svc.api function. For a class with @service, use "
            "corkserve.SyncHTTPClient or AsyncHTTPClient."
        )
    return {api.name: api for api in apis}


def _from_spec(spec: Schema | None) -> IODescriptor:
    spec = spec or {}
    kind, args = str(spec.get("id")).removeprefix(SPEC_PREFIX), spec.get("args") or {}
    if kind == "Multipart":
        return Multipart(**{name: _from_spec(part) for name, part in args.items()})
    if kind not in _KINDS:
        raise UnsupportedFeature(
            "This API has a custom descriptor. Send its body yourself, with client.client.post()."
        )
    make, names = _KINDS[kind]
    options = {name: args[name] for name in names if name in args}
    if isinstance(dtype := options.get("dtype"), str):
        options["dtype"] = _DTYPE_WORDS.get(dtype, dtype)
    return make(**options)
