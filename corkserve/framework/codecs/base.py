"""The one interface between HTTP bodies and calls. Every HTTP dialect is a `Codec`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from corkserve.runners.pool.call import Call

# Request headers by lower-cased name.
Headers = dict[bytes, bytes]
Body = bytes | bytearray
# Status, content type, body, further headers. A plain tuple, since one is built for each request.
Response = tuple[int, bytes, Body, Sequence[tuple[bytes, bytes]]]


class ResultEncoder(Protocol):
    def encode(self, result: Any, headers: Headers) -> Response:
        """Render a result in the form that the request asks for."""


# A codec that has a `read_call` is asked that in place of `decode`. It may set the call's urgency,
# and returns the arguments with the encoder of this one request's result.
ReadCall = Callable[[Body, Headers, "Call"], tuple[dict[str, Any], ResultEncoder]]


class Codec(ResultEncoder, Protocol):
    """Turns one route's bodies into keyword arguments, and its results into bodies."""

    def decode(self, body: Body, headers: Headers) -> dict[str, Any]:
        """Return every parameter's value, defaults included, or raise a 4xx error."""

    def encode_chunk(self, item: Any, headers: Headers) -> tuple[bytes, bytes]:
        """Return the content type of a stream, and one of its items as bytes."""

    def encode_error(self, error: BaseException) -> Response:
        """Render any error. Only what the caller may see goes into the body."""
