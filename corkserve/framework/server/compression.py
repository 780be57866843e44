"""Request bodies that come with a `Content-Encoding`."""

from __future__ import annotations

import zlib

from corkserve.exceptions import InvalidArgument
from corkserve.framework.codecs.base import Body

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32  # Told apart by the stream's own header.


def decompress(body: Body, encoding: bytes, max_bytes: int) -> Body:
    """Never holds more than `max_bytes`, however small the body that claims to."""
    encoding = encoding.strip().lower()
    if encoding in (b"", b"identity"):
        return body
    if encoding not in (b"gzip", b"x-gzip", b"deflate"):
        raise InvalidArgument("Content-Encoding must be gzip or deflate.", error_code=415)
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        inflated = inflater.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise InvalidArgument(f"The body is not valid {encoding.decode()}: {error}.") from None
    if len(inflated) > max_bytes:
        raise InvalidArgument(
            f"Decompressed, the body is larger than api_server.max_request_size, {max_bytes} "
            "bytes. Send less in one request, or raise that limit.",
            error_code=413,
        )
    if not inflater.eof or inflater.unused_data:
        raise InvalidArgument(f"The body must be one whole {encoding.decode()} stream.")
    return inflated
