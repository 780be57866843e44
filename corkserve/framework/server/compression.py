"""Request bodies that come with a `Content-Encoding`."""

from __future__ import annotations

import zlib

from corkserve.exceptions import InvalidArgument
from corkserve.framework.codecs.base import Body
from corkserve.framework.server.budget import BodyBudget

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32  # Told apart by the stream's own header.


def decompress(body: Body, encoding: bytes, budget: BodyBudget) -> Body:
    """Never holds more than the budget has room for, however small the body that claims to."""
    encoding = encoding.strip().lower()
    if encoding in (b"", b"identity"):
        return body
    if encoding not in (b"gzip", b"x-gzip", b"deflate"):
        raise InvalidArgument("Content-Encoding must be gzip or deflate.", error_code=415)
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    max_bytes = min(budget.max_request_bytes, max(budget.free_bytes, 0))
    try:
        inflated = inflater.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise InvalidArgument(f"The body is not valid {encoding.decode()}: {error}.") from None
    if len(inflated) > budget.max_request_bytes:
        raise InvalidArgument(
            f"Decompressed, the body is larger than api_server.max_request_size, "
            f"{budget.max_request_bytes} bytes. Send less in one request, or raise that limit.",
            error_code=413,
        )
    if refusal := budget.refusal(len(inflated)):
        raise refusal
    if not inflater.eof or inflater.unused_data:
        raise InvalidArgument(f"The body must be one whole {encoding.decode()} stream.")
    return inflated
