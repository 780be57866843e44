"""Text, and JSON."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import Any

import pydantic_core

from corkserve.adapters.legacy.descriptors.base import IODescriptor, Schema, content_type_of, spec
from corkserve.exceptions import ConfigurationError
from corkserve.framework.codecs import media
from corkserve.framework.codecs.base import Response
from corkserve.framework.codecs.errors import shorten, validation_details
from corkserve.framework.codecs.limits import configured_limits
from corkserve.framework.codecs.uploads import Upload
from corkserve.framework.codecs.values import check_nesting, to_plain, too_deep

_INVALID_JSON = "Invalid JSON input received"


class Text(IODescriptor):
    """A `str`. As an output, also a generator of them, which is streamed."""

    def __init__(self, content_type: str = "text/plain") -> None:
        self.mime_type = content_type
        self._content_type = media.with_charset(content_type)

    def _fill_from_sample(self, sample: str | bytes) -> str:
        return sample.decode() if isinstance(sample, bytes) else sample

    def _read(self, body: Upload) -> str:
        return media.decode_text(body.data, content_type_of(body))

    def _write(self, value: Any, accept: bytes) -> Response:
        chunks = [value] if isinstance(value, str | bytes) else value
        return 200, self._content_type, b"".join(map(_to_bytes, chunks)), ()

    def _schema(self) -> Schema:
        return {"type": "string"}

    def _spec(self) -> Schema:
        return spec("Text")


def _to_bytes(chunk: Any) -> bytes:
    if not isinstance(chunk, str | bytes):
        raise ValueError(f"expected text, not a {type(chunk).__name__}")
    return chunk.encode() if isinstance(chunk, str) else chunk


@dataclasses.dataclass
class SSE:
    """A server-sent event. Yield `event.marshal()` through `Text("text/event-stream")`."""

    data: str
    event: str | None = None
    id: str | None = None
    retry: int | None = None

    def marshal(self) -> str:
        given = {"event": self.event or None, "id": self.id, "retry": self.retry}
        lines = [f"{name}: {value}" for name, value in given.items() if value is not None]
        if any(set(line) & set("\r\n") for line in lines):
            raise ValueError("An event's name and id must each be one line.")
        lines += [f"data: {line}" for line in re.split(r"\r\n|\r|\n", self.data)]
        return "\n".join(lines) + "\n\n"


class _Encoder(json.JSONEncoder):
    """The default JSON encoder, which also writes values that Python's own cannot."""

    def default(self, o: Any) -> Any:
        if dataclasses.is_dataclass(o) and not isinstance(o, type):
            return dataclasses.asdict(o)
        if hasattr(o, "model_dump"):
            return o.model_dump()
        if hasattr(o, "__attrs_attrs__"):
            return {each.name: getattr(o, each.name) for each in o.__attrs_attrs__}
        if type(o).__module__.startswith("pandas") and hasattr(o, "to_dict"):
            return o.to_dict()
        if hasattr(o, "tolist"):
            return o.tolist()
        return pydantic_core.to_jsonable_python(o, fallback=to_plain)


class JSON(IODescriptor):
    """Any JSON value, or an instance of `pydantic_model`."""

    def __init__(
        self,
        *,
        pydantic_model: Any = None,
        json_encoder: type[json.JSONEncoder] = _Encoder,
        validate_json: bool | None = None,  # BentoML ignores it too: a model always validates.
    ) -> None:
        if pydantic_model is not None and not hasattr(pydantic_model, "model_validate"):
            raise ConfigurationError(
                f"pydantic_model must be a subclass of pydantic.BaseModel, not {pydantic_model!r}."
            )
        self._model = pydantic_model
        self._encode = json_encoder(
            ensure_ascii=False, allow_nan=False, separators=(",", ":")
        ).encode

    def _fill_from_sample(self, sample: Any) -> Any:
        if hasattr(sample, "model_validate"):
            self._model = type(sample)
        return json.loads(sample if isinstance(sample, str | bytes) else self._render(sample))

    def _read(self, body: Upload) -> Any:
        value = read_json(body)
        try:
            return value if self._model is None else self._model.model_validate(value)
        except pydantic_core.ValidationError as error:
            faults = (
                f"\n{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in validation_details(error)
            )
            summary = f"{error.error_count()} validation error for {shorten(error.title, 100)}"
            raise ValueError(f"{_INVALID_JSON}: {summary}{''.join(faults)}") from None

    def _write(self, value: Any, accept: bytes) -> Response:
        return 200, media.JSON, b"" if value is None else self._render(value), ()

    def _render(self, value: Any) -> bytes:
        text = self._encode(value.model_dump() if hasattr(value, "model_dump") else value)
        return text.encode(errors="backslashreplace")  # Which is JSON's escape for a surrogate.

    def _schema(self) -> Schema:
        if self._model is None:
            return {}
        from pydantic import TypeAdapter

        from corkserve.framework.codecs.schemas import json_schema

        return json_schema(TypeAdapter(self._model), "validation")

    def _spec(self) -> Schema:
        return spec("JSON")


def read_json(body: Upload) -> Any:
    data, limits = body.data, configured_limits()
    try:
        value = json.loads(media.decode_text(data, content_type_of(body)))
        if data.count(b"[") + data.count(b"{") > limits.max_nesting:
            check_nesting(value, limits.max_nesting)
    except RecursionError:
        raise ValueError(f"{_INVALID_JSON}: {too_deep(limits.max_nesting)}") from None
    except ValueError as error:
        raise ValueError(f"{_INVALID_JSON}: {error}") from None
    return value
