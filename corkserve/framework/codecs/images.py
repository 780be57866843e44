"""PIL images to and from file contents."""

from __future__ import annotations

import io
import warnings
from typing import Any

from PIL import Image

# Pillow reads further formats, one of them (EPS) by running an interpreter on the upload.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")


class DecodedImage(Image.Image):
    """Pixels that remember their file format through pickling, which a plain image does not."""

    def __getstate__(self) -> list[Any]:
        return [self.format, super().__getstate__()]

    def __setstate__(self, state: list[Any]) -> None:
        super().__setstate__(state[1])
        self.format = state[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image.Image) and self.copy() == other.copy()


def read_image(data: bytes, max_pixels: int) -> Image.Image:
    """Decode the whole first frame now, so that a bad file fails its own request alone."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    too_large = ValueError("the request's images have more pixels than api_server.max_image_pixels")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A caller's odd metadata is no news for the log.
            with Image.open(io.BytesIO(data), formats=formats) as opened:
                image = opened.copy() if opened.width * opened.height <= max_pixels else None
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's decoders raise many kinds.
        raise ValueError(f"not a complete image in one of: {', '.join(formats)}") from None
    if image is None:
        raise too_large
    image.__class__ = DecodedImage
    image.format = opened.format
    return image


def write_image(image: Image.Image, content_type: str | None = None) -> tuple[str, bytes]:
    """Return a media type and a file: of `content_type` if given, else of the image's own format.

    An image with no format, or one that its format cannot hold, becomes PNG, or failing that TIFF.
    """
    Image.init()
    wanted = next((name for name in Image.SAVE if Image.MIME.get(name) == content_type), None)
    if content_type is None or wanted is None:
        wanted = "JPEG" if image.format == "MPO" else image.format or "PNG"
    elif wanted == "JPEG" and image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    for name in (wanted, "PNG"):
        try:
            return _save(image, name)
        except (OSError, KeyError, ValueError):
            continue
    return _save(image, "TIFF")


def _save(image: Image.Image, name: str) -> tuple[str, bytes]:
    buffer = io.BytesIO()
    image.save(buffer, name)
    # BentoML's client takes the subtype for Pillow's name of the format.
    return f"image/{name.lower()}", buffer.getvalue()
