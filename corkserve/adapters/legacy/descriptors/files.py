"""Files, images, and forms that hold several values."""

from __future__ import annotations

import fnmatch
import io
import mimetypes
import os
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from corkserve.adapters.legacy.descriptors.base import IODescriptor, Schema, form_of, spec
from corkserve.exceptions import ConfigurationError
from corkserve.framework.codecs import media
from corkserve.framework.codecs.base import Response
from corkserve.framework.codecs.limits import configured_limits
from corkserve.framework.codecs.uploads import Upload, guess_type, safe_name, write_disposition
from corkserve.runners.libraries import NDARRAY, is_instance


def _pick_file(body: Upload, patterns: Sequence[str | None]) -> Upload:
    """The body itself, or a form's first file, that has one of these media types."""
    form = form_of(body)
    parts = [body] if form is None else [part for parts in form.values() for part in parts]
    problem = "no file was found in the multipart form"
    for part in parts:
        for pattern in patterns if form is None or part.filename or part.content_type else ():
            try:
                part.check_type(pattern)
            except ValueError as error:
                problem = str(error).replace(str(pattern), " or ".join(map(str, patterns)), 1)
            else:
                return part
    raise ValueError(problem)


class _UploadedFile(io.BytesIO):
    """An upload as a binary file object."""

    name: str


class File(IODescriptor):
    """A binary file object. As an output, also bytes or a path."""

    def __init__(self, kind: str = "binaryio", mime_type: str | None = None) -> None:
        if kind != "binaryio":
            raise ConfigurationError(f"File has one kind, 'binaryio', and not {kind!r}.")
        self._set_type(mime_type)

    def _set_type(self, mime_type: str | None) -> None:
        self._only_type = mime_type
        self.mime_type = mime_type or media.BINARY.decode()

    def _fill_from_sample(self, sample: Any) -> None:
        if isinstance(sample, str | os.PathLike):
            self._set_type(self._only_type or guess_type(os.fspath(sample)))

    def _read(self, body: Upload) -> io.BytesIO:
        part = _pick_file(body, [self._only_type])
        file = _UploadedFile(part.data)
        file.name = safe_name(part.filename) if part.filename else "<request body>"
        return file

    def _write(self, value: Any, accept: bytes) -> Response:
        if isinstance(value, os.PathLike):
            value = Path(value).read_bytes()
        elif hasattr(value, "read"):
            value = value.read()
            value = value.encode() if isinstance(value, str) else value
        if not isinstance(value, bytes | bytearray | memoryview):
            raise ValueError(f"expected bytes, a file or a Path, not a {type(value).__name__}")
        return 200, self.mime_type.encode(), bytes(value), ()

    def _schema(self) -> Schema:
        return {"type": "file", "format": "binary", "content_type": self.mime_type}

    def _spec(self) -> Schema:
        return spec("File", kind="binaryio", mime_type=self._only_type)


class Image(IODescriptor):
    """A PIL image. As an output, also an array, whose channels are those of `pilmode`."""

    def __init__(
        self,
        pilmode: str | None = "RGB",
        mime_type: str = "image/jpeg",
        *,
        allowed_mime_types: Iterable[str] | None = None,
    ) -> None:
        self._mode = pilmode
        self.mime_type = mime_type.lower()
        self._allowed = ["image/*"] if allowed_mime_types is None else list(allowed_mime_types)
        if not self.mime_type.startswith("image/"):
            raise ConfigurationError(f"mime_type is {mime_type!r}. Use one such as 'image/png'.")

    def _fill_from_sample(self, sample: Any) -> None:
        if isinstance(sample, str | os.PathLike):
            self.mime_type = guess_type(os.fspath(sample)) or self.mime_type

    def _read(self, body: Upload) -> Any:
        from corkserve.framework.codecs.images import read_image
        from corkserve.runners.rpc.images import decode_image

        if self._allowed == ["image/*"] and body.content_type == media.BINARY.decode():
            body = Upload(body.data)  # That label says only that the client does not know.
        data = _pick_file(body, self._allowed).data
        read_image(data, configured_limits().max_image_pixels)
        return decode_image(data)  # This is the worker already.

    def _write(self, value: Any, accept: bytes) -> Response:
        import PIL.Image

        from corkserve.framework.codecs.images import write_image

        if is_instance(value, NDARRAY):
            value, mode = PIL.Image.fromarray(value), self._mode
            if (
                mode
                and value.mode in ("RGB", "RGBA")
                and PIL.Image.getmodebands(mode) == len(value.mode)
            ):
                value = PIL.Image.frombytes(mode, value.size, value.tobytes())
        if not isinstance(value, PIL.Image.Image):
            raise ValueError(f"expected a PIL image or an array, not a {type(value).__name__}")
        content_type, data = write_image(value, self.mime_type)
        disposition = write_disposition("attachment", f"output.{content_type.partition('/')[2]}")
        return 200, content_type.encode(), data, [(b"content-disposition", disposition)]

    def _schema(self) -> Schema:
        return {"type": "file", "format": "image", "pil": True}

    def _spec(self) -> Schema:
        """A client writes `mime_type`, so that has to be one which is allowed."""
        is_allowed = any(fnmatch.fnmatch(self.mime_type, each) for each in self._allowed)
        mime_type = self.mime_type if is_allowed else next(iter(self._allowed), self.mime_type)
        return spec("Image", pilmode=self._mode, mime_type=mime_type)


class Multipart(IODescriptor):
    """A form. Its parts are the API function's keyword arguments, or the dict that it returns."""

    mime_type = media.MULTIPART.decode()

    def __init__(self, **parts: IODescriptor) -> None:
        for name, part in parts.items():
            if not isinstance(part, IODescriptor) or isinstance(part, Multipart):
                raise ConfigurationError(
                    f"The part {name!r} is {part!r}. Use a descriptor such as Text() or File()."
                )
        self.parts = parts

    def _read(self, body: Upload) -> dict[str, Any]:
        form = form_of(body)
        if form is None:
            raise ValueError(f"Send multipart/form-data with the parts {', '.join(self.parts)}.")
        missing = [name for name in self.parts if name not in form]
        misnamed = [name for name in form if name not in self.parts]
        if missing and len(missing) != len(misnamed):
            raise ValueError(f"The form lacks the parts {', '.join(missing)}.")
        # BentoML takes parts in order when their names are wrong, and clients rely on that.
        sent_as = dict(zip(missing, misnamed, strict=False))
        values = {}
        for name, descriptor in self.parts.items():
            try:
                values[name] = descriptor._read(form[sent_as.get(name, name)][-1])
            except ValueError as error:
                raise ValueError(f"part {name!r}: {error}") from None
        return values

    def _write(self, value: Any, accept: bytes) -> Response:
        if not (isinstance(value, dict) and value.keys() >= self.parts.keys()):
            raise ValueError(f"expected a dict with the keys {', '.join(self.parts)}")
        boundary, pieces = secrets.token_hex(16).encode(), []
        for name, descriptor in self.parts.items():
            _, content_type, data, _ = descriptor._write(value[name], b"*/*")
            disposition = f'form-data; name="{name}"'
            if isinstance(descriptor, File | Image):
                suffix = mimetypes.guess_extension(content_type.decode()) or ""
                disposition += f'; filename="{name}{suffix}"'
            head = b"--%s\r\nContent-Disposition: %s\r\nContent-Type: %s\r\n\r\n"
            pieces += [head % (boundary, disposition.encode(), content_type), data, b"\r\n"]
        pieces.append(b"--%s--\r\n" % boundary)
        return 200, b"%s; boundary=%s" % (media.MULTIPART, boundary), b"".join(pieces), ()

    def _schema(self) -> Schema:
        properties = {name: part._documented() for name, part in self.parts.items()}
        models = {k: v for part in properties.values() for k, v in part.pop("$defs", {}).items()}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        return schema | ({"$defs": models} if models else {})

    def _spec(self) -> Schema:
        return spec("Multipart", **{name: part._spec() for name, part in self.parts.items()})
