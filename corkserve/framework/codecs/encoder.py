"""Encodes a method's results as response bodies.

A result is checked against the return hint, which converts what it can (an array for
`list[float]`, a dict for a model) and decides the default form: text, a file or JSON.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, SchemaSerializer, ValidationError, from_json

from corkserve.configuration.conventions import conventions
from corkserve.exceptions import InternalServerError
from corkserve.framework.codecs import media
from corkserve.framework.codecs.base import Headers, Response
from corkserve.framework.codecs.errors import validation_details
from corkserve.framework.codecs.fields import BodyField
from corkserve.framework.codecs.hints import (
    bare_wire_type,
    compile_hint,
    is_model,
    split,
    walk,
    wire_types,
)
from corkserve.framework.codecs.markers import ContentType, TensorSchema
from corkserve.framework.codecs.media import JSON, JSON_LINES, MSGPACK, MSGPACK_FRAMES, NPY
from corkserve.framework.codecs.schemas import json_schema
from corkserve.framework.codecs.uploads import file_response
from corkserve.framework.codecs.values import (
    PACKING,
    to_plain,
    write_json,
    write_json_with_nulls,
    write_msgpack,
    write_tensor,
)
from corkserve.framework.headers import split_content_type
from corkserve.framework.signature import Signature
from corkserve.runners import libraries
from corkserve.runners.files import SCRATCH_PREFIX, FileContents
from corkserve.runners.libraries import is_instance, is_subclass, is_tensor, loaded_class

_SCRATCH = SCRATCH_PREFIX.encode()
_ANYTHING = b"*/*"
_DEFAULT_ACCEPTS = (_ANYTHING, JSON)
_REPLY_OFFERS = (JSON, NPY, MSGPACK)
_EVENTS = b"text/event-stream"
_STREAM_OFFERS = (_EVENTS, JSON_LINES, MSGPACK_FRAMES, MSGPACK)
_FRAMING = (b"content-length", b"transfer-encoding")  # The server writes these.
_SEARCHED_ITEMS = 16
_ALWAYS_JSON = frozenset((list, dict, tuple, int, float, bool))


class Encoder:
    """The half of `TypedCodec` that writes responses."""

    def __init__(self, signature: Signature) -> None:
        self._name = signature.name
        hint = signature.output if signature.output_spec is None else signature.output_spec
        self._output_hint = Any if is_subclass(hint, libraries.STARLETTE_RESPONSE) else hint
        part = "the return hint" if signature.output_spec is None else "output_spec"
        self._output_adapter = compile_hint(self._output_hint, "result", f"{self._name}: {part}")
        self._validate_result = self._output_adapter.validator.validate_python
        # The adapter's own serializer would write NaN as the user's model class says: as null.
        self._serializer = SchemaSerializer(
            self._output_adapter.core_schema, {"ser_json_inf_nan": "constants"}
        )
        self._to_json: Callable[..., bytes] = self._serializer.to_json
        self._write_unhinted = write_json
        if conventions().writes_nan_as_null:
            self._nulling_serializer = SchemaSerializer(self._output_adapter.core_schema)
            self._to_json, self._write_unhinted = self._to_json_with_nulls, write_json_with_nulls
        self._sends_any_text_bare = conventions().sends_any_text_bare
        whole = BodyField.of(self._output_hint)
        self._output_kind = "other" if whole.is_list else whole.kind
        self._wants_lists = self._output_kind == "other" and not wire_types(self._output_hint)
        # BentoML's clients read a body as bare text whenever its schema says "string".
        self._is_text = json_schema(self._output_adapter, "serialization").get("type") == "string"
        self._content_type = _declared_type(self._output_hint)
        is_exact = self._content_type is not None and "*" not in self._content_type
        self._exact_type = media.with_charset(self._content_type or "") if is_exact else None
        self._is_always_json = not (
            self._is_text or self._output_kind in ("tensor", "file") or is_exact
        )
        self._is_bare_tensor = isinstance(bare_wire_type(self._output_hint), TensorSchema)
        self._without_hint = None  # For a result that the hint's array cannot hold.
        if self._output_kind == "tensor" and conventions().sends_non_arrays:
            self._without_hint = Encoder(replace(signature, output=Any, output_spec=None))

    def encode(self, result: Any, headers: Headers) -> Response:
        accept = headers.get(b"accept", _ANYTHING)
        is_default = accept in _DEFAULT_ACCEPTS
        if is_default and self._is_always_json and type(result) in _ALWAYS_JSON:
            try:
                text = self._to_json(self._validate_result(result), fallback=_to_finite)
                if text.find(_SCRATCH) < 0:
                    return 200, JSON, text, ()
            except (ValidationError, PydanticSerializationError):
                pass  # The code below converts the result, or words the error.
        if is_default and type(result) is loaded_class(libraries.NDARRAY):
            if self._is_bare_tensor and result.dtype.kind in "biuf" and result.itemsize <= 8:
                return 200, JSON, self._write_unhinted(result), ()
            if self._wants_lists and self._is_always_json and result.ndim:
                with contextlib.suppress(InternalServerError):  # Worded below, for an array.
                    return self.encode(result.tolist(), headers)
        if response := self._as_file(result):
            return response
        try:
            value = self._fit_to_hint(result)
        except InternalServerError:
            if self._without_hint is None or is_tensor(result):
                raise
            return self._without_hint.encode(result, headers)
        if self._output_kind == "file" and isinstance(value, PurePath):
            raise InternalServerError(f"{self._name} must return a pathlib.Path to send a file.")
        for offer in () if is_default else media.preferences(accept, _REPLY_OFFERS):
            if offer == JSON:
                break
            if offer == MSGPACK:
                return 200, MSGPACK, self._write_msgpack(value), ()
            if body := write_tensor(value) or write_tensor(result):
                return 200, NPY, body, ()
        if self._is_text:
            return 200, self._exact_type or media.TEXT, self._write_text(value), ()
        if self._sends_any_text_bare and isinstance(value, str):
            return 200, self._exact_type or JSON, value.encode(), ()
        if isinstance(value, bytes | bytearray):
            return 200, self._exact_type or media.BINARY, value, ()
        return 200, self._exact_type or JSON, self._write_json(value), ()

    def encode_chunk(
        self, item: Any, headers: Headers, is_mid_line: bool = False
    ) -> tuple[bytes, bytes]:
        accept = headers.get(b"accept", _ANYTHING)
        offer = next(iter(media.preferences(accept, _STREAM_OFFERS)), None)
        if isinstance(item, FileContents) or is_instance(item, libraries.IMAGE):
            file = self._as_file(item)
            item = bytes(file[2]) if file else item
        # Text passes whatever the hint says: streams mix data with their own framing.
        is_raw = isinstance(item, str | bytes)
        value = item if is_raw else self._fit_to_hint(item)
        if offer in (MSGPACK, MSGPACK_FRAMES):
            data = write_msgpack(value) if is_raw else self._write_msgpack(value)
            return offer, data if offer == MSGPACK else len(data).to_bytes(4, "big") + data
        if offer == JSON_LINES:
            return offer, (write_json(value) if is_raw else self._write_json(value)) + b"\n"
        data = self._write_text(value) if is_raw or self._is_text else self._write_json(value)
        content_type = self._exact_type or media.EVENT_STREAM
        # BentoML's clients accept */*, and parse each chunk as JSON. In the middle of a line, the
        # generator has written "data: " itself.
        wants_events = offer == _EVENTS and _EVENTS in accept.lower()
        if wants_events and content_type.startswith(_EVENTS) and not (is_raw or is_mid_line):
            data = b"data: %b\n\n" % b"\ndata: ".join(data.splitlines())
        return content_type, data

    def check_result(self, result: Any) -> Any:
        """Check a result against the hint. Its models become dicts, and its tensors stay."""
        value = self._fit_to_hint(result)
        return value if is_tensor(value) else self._serializer.to_python(value, warnings=False)

    def _as_file(self, result: Any) -> Response | None:
        if isinstance(result, FileContents):
            return file_response(result, self._content_type)
        if is_instance(result, libraries.IMAGE):
            from corkserve.framework.codecs.images import write_image

            image_type, data = write_image(result, self._content_type)
            return 200, image_type.encode(), data, ()
        if is_instance(result, libraries.STARLETTE_RESPONSE) and hasattr(result, "body"):
            if not 200 <= result.status_code <= 599:
                raise InternalServerError(f"{self._name} must give a status from 200 to 599.")
            content_type, others = split_content_type(result.raw_headers)
            others = [header for header in others if header[0] not in _FRAMING]
            return result.status_code, content_type, bytes(result.body), others
        return None

    def _fit_to_hint(self, result: Any) -> Any:
        if self._wants_lists and is_tensor(result):
            result = result.tolist()  # Far faster than letting pydantic walk it.
        try:
            return self._validate_result(result, by_name=True)
        except ValidationError as error:
            faults = "; ".join(
                f"{'.'.join(map(str, ['result', *entry['loc']]))}: {entry['msg']}"
                for entry in validation_details(error)[:3]
            )
            raise InternalServerError(
                f"{self._name} returned a {type(result).__qualname__} that does not fit its "
                f"return hint ({faults}). Change the hint, or remove it."
            ) from None

    def _write_text(self, value: Any) -> bytes:
        if isinstance(value, bytes):
            return value
        text: str = value if type(value) is str else from_json(self._write_json(value))
        return text.encode()

    def _write_json(self, value: Any) -> bytes:
        try:
            if is_tensor(value):
                from corkserve.framework.codecs.tensors import as_numpy

                return self._write_unhinted(as_numpy(value))
            try:
                text = self._to_json(value, fallback=_to_finite, warnings=False)
            except PydanticSerializationError:
                text = self._write_unhinted(self._to_python(value))
            return self._without_temporary_paths(value, text)
        except PydanticSerializationError as error:
            raise self._unsendable(error) from None

    def _to_json_with_nulls(self, value: Any, **options: Any) -> bytes:
        text = self._serializer.to_json(value, **options)
        if b"NaN" not in text and b"Infinity" not in text:
            return text
        # This keeps them only where the hint says `float`.
        plain = self._nulling_serializer.to_python(value, mode="json", **options)
        return (write_json_with_nulls if is_model(self._output_hint) else write_json)(plain)

    def _write_msgpack(self, value: Any) -> bytes:
        try:
            return self._without_temporary_paths(value, write_msgpack(self._to_python(value)))
        except (PydanticSerializationError, TypeError, OverflowError) as error:
            raise self._unsendable(error) from None

    def _without_temporary_paths(self, value: Any, body: bytes) -> bytes:
        """Refuse a result that names a temporary file. The cheap search of `body` comes first."""
        if _SCRATCH in body and _holds_scratch_path(self._to_python(value)):
            raise InternalServerError(
                f"{self._name} returned a Path inside a list, dict or model, and its file is "
                "removed when the call ends. Return the Path alone, or the file's contents."
            )
        return body

    def _to_python(self, value: Any) -> Any:
        return self._serializer.to_python(value, context=PACKING, warnings=False)

    def _unsendable(self, error: Exception) -> InternalServerError:
        return InternalServerError(f"The result of {self._name} cannot be serialised: {error}")


def holds_image(result: Any) -> bool:
    """Whether a result is an image, or has one among the first items of its top two levels."""
    if type(result) is loaded_class(libraries.NDARRAY):
        return False
    level = [result]
    for _ in range(3):
        below: list[Any] = []
        for value in level:
            if type(value) is list:
                below += value[:1]  # Its other items are most likely of the same type.
            elif isinstance(value, tuple):
                below += value[:_SEARCHED_ITEMS]
            elif isinstance(value, dict):
                below += islice(value.values(), _SEARCHED_ITEMS)
            elif isinstance(value, BaseModel) or hasattr(type(value), "__dataclass_fields__"):
                below += islice(getattr(value, "__dict__", {}).values(), _SEARCHED_ITEMS)
            elif is_instance(value, libraries.IMAGE):
                return True
        level = below
    return False


def _holds_scratch_path(value: Any) -> bool:
    if isinstance(value, PurePath):
        return any(part.startswith(SCRATCH_PREFIX) for part in value.parts)
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(items, list | tuple | set) and any(map(_holds_scratch_path, items))


def _to_finite(value: Any) -> Any:
    """As `to_plain`, but raises for a tensor with NaN, which a user's model would write as null."""
    if is_tensor(value):
        from corkserve.framework.codecs.tensors import as_numpy, is_finite

        if not is_finite(as_numpy(value)):
            raise ValueError("not finite")
    return to_plain(value)


def _declared_type(hint: Any) -> str | None:
    """The `ContentType` of the whole result, which may sit inside an `Optional`."""
    is_file = BodyField.of(hint).kind == "file"
    for _, metadata in walk(hint) if is_file else [split(hint)]:
        for marker in metadata:
            if isinstance(marker, ContentType) or getattr(marker, "content_type", None):
                return str(marker.content_type)
    return None
