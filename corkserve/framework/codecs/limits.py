"""How much one request body may ask of the server once it is parsed."""

from __future__ import annotations

from dataclasses import dataclass

# pydantic's JSON parser stops at this depth by itself, and pickle copes with it.
DEEPEST_NESTING = 200


@dataclass(frozen=True)
class BodyLimits:
    max_nesting: int = DEEPEST_NESTING  # Values above DEEPEST_NESTING act as DEEPEST_NESTING.
    max_multipart_parts: int = 1000  # Also the fields of a URL-encoded form.
    max_image_pixels: int = 80_000_000  # Of all the images in a request together.
