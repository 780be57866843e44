"""The API server's part in a legacy route: errors and documents.

Bodies pass through untouched. The descriptors run beside the API function, as in BentoML, because
what they make and take (open files, users' model classes) need not survive pickling.
"""

from __future__ import annotations

import json
from http import HTTPStatus
from typing import Any

from corkserve.adapters.legacy.descriptors.base import (
    API_TAG,
    NAME_KEY,
    SPEC_KEY,
    IODescriptor,
    Schema,
)
from corkserve.adapters.legacy.descriptors.files import Multipart
from corkserve.exceptions import CorkserveException, RemoteException
from corkserve.framework.codecs.base import Body, Codec, Headers, Response
from corkserve.framework.codecs.errors import error_response
from corkserve.framework.codecs.schemas import for_clients, for_openapi
from corkserve.runners.rpc.failures import shown_traceback

_PREFIX = "BentoService error handling API request: "  # Clients match on it.
# BentoML answers these two ahead of the service, and so with an object.
_TRAFFIC_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.GATEWAY_TIMEOUT)


class LegacyCodec(Codec):
    """Passes bodies through, and words errors as BentoML's runner API does."""

    def __init__(
        self, name: str, takes: IODescriptor, returns: IODescriptor, is_stream: bool
    ) -> None:
        self._name = name
        self._takes = takes
        self._returns = returns
        self._is_stream = is_stream

    def decode(self, body: Body, headers: Headers) -> dict[str, Any]:
        content_type, accept = headers.get(b"content-type", b""), headers.get(b"accept", b"*/*")
        return {"body": body, "content_type": content_type, "accept": accept}

    def encode(self, result: Response, headers: Headers) -> Response:
        return result

    def encode_chunk(
        self, item: Response, headers: Headers, is_mid_line: bool = False
    ) -> tuple[bytes, bytes]:
        return item[1], bytes(item[2])

    def encode_error(self, error: BaseException) -> Response:
        """A bare JSON string, which says no more than any other codec's body would."""
        response = status, content_type, body, headers = error_response(error)
        if status in _TRAFFIC_STATUSES:
            return response
        parsed = json.loads(body)
        text = (parsed[0] if isinstance(parsed, list) else parsed)["error"]
        if status < 500:
            text = "" if status in (401, 403) else _PREFIX + text
        elif isinstance(error, CorkserveException) and not isinstance(error, RemoteException):
            text = text if error._is_public or shown_traceback(error) else ""
        return status, content_type, json.dumps(text).encode(), headers

    def input_schema(self) -> Schema:
        return for_clients(self._takes._documented(), is_input=True)

    def output_schema(self) -> Schema:
        schema = for_clients(self._returns._documented(), is_input=False)
        return schema | ({"is_stream": True} if self._is_stream else {})

    def openapi_operation(self, components: Schema) -> Schema:
        error = {"application/json": {"schema": {"type": "string"}}}
        errors = {"400": "The body does not fit.", "503": "Overloaded.", "5XX": "The call failed."}
        return {
            "tags": [API_TAG],
            NAME_KEY: self._name,
            "description": "",  # BentoML's client needs one.
            "requestBody": {"required": True, **_body(self._takes, components)},
            "responses": {
                "200": {"description": "The result.", **_body(self._returns, components)},
                **{code: {"description": text, "content": error} for code, text in errors.items()},
            },
        }


def _body(descriptor: IODescriptor, components: Schema) -> Schema:
    schema = descriptor._documented()
    is_binary = isinstance(descriptor, Multipart) or schema.get("type") == "file"
    content = {descriptor.mime_type: {"schema": for_openapi(schema, components, is_form=is_binary)}}
    return {"content": content, SPEC_KEY: descriptor._spec()}
