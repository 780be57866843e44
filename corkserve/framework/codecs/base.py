"""The one interface between HTTP bodies and calls. Every HTTP dialect is a `Codec`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

# Request headers by lower-cased name.
Headers = dict[bytes, bytes]
Body = bytes | bytearray
# Status, content type, body, further headers. A plain tuple, since one is built for each request.
Response = tuple[int, bytes, Body, Sequence[tuple[bytes, bytes]]]


class Codec(Protocol):
    """Turns one route's bodies into keyword arguments, and its results into bodies."""

    def decode(self, body: Body, headers: Headers) -> dict[str, Any]:
        """Return every parameter's value, defaults included, or raise a 4xx error."""

    def encode(self, result: Any, headers: Headers) -> Response:
        """Render a result in the form that the request's headers ask for."""

    def encode_chunk(self, item: Any, headers: Headers) -> tuple[bytes, bytes]:
        """Return the content type of a stream, and one of its items as bytes."""

    def encode_error(self, error: BaseException) -> Response:
        """Render any error. Only what the caller may see goes into the body."""
