"""One route of /schema.json, as a client sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from corkserve.framework.codecs import media
from corkserve.framework.codecs.schemas import TYPED_FRAMES, Schema, contains


class RemoteRoute:
    """A remote method's parameters, and the media types to use with it."""

    def __init__(self, route: dict[str, Any]) -> None:
        self.name: str = route["name"]
        self.path: str = route["route"]
        self.doc: str | None = route.get("doc") or route.get("description")
        self.input: Schema = route["input"]
        self.output: Schema = route["output"]
        self.parameters: dict[str, Schema] = self.input.get("properties", {})
        self.is_stream = bool(self.output.get("is_stream"))
        self.is_task = bool(route.get("is_task"))
        # Only a corkserve server lists these.
        self.is_binary = media.MSGPACK.decode() in route.get("media_types", ())
        self.takes_typed_frames = TYPED_FRAMES in route.get("table_formats", ())
        self.takes_files = contains(self.input, lambda node: node.get("type") == "file")
        self.takes_binary = contains(self.input, _is_tensor_or_bytes)
        self.accept = self._accept()

    def _accept(self) -> bytes:
        if self.is_binary and self.is_stream:
            return media.MSGPACK_FRAMES
        is_bare = self.output.get("type") in ("string", "file")
        if self.is_binary and not is_bare and contains(self.output, _is_tensor_or_bytes):
            return media.NPY + b", " + media.MSGPACK
        return b"*/*"

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Name the arguments, failing as a call to a Python function would."""
        if len(args) > len(self.parameters):
            raise TypeError(
                f"{self.name}() takes {len(self.parameters)} arguments, but got {len(args)}"
            )
        values = dict(zip(self.parameters, args, strict=False))
        if twice := [name for name in kwargs if name in values]:
            raise TypeError(f"{self.name}() got more than one value for {twice}")
        is_open = self.input.get("additionalProperties")
        if not is_open and (unknown := [name for name in kwargs if name not in self.parameters]):
            raise TypeError(f"{self.name}() has no {unknown}; it takes {list(self.parameters)}")
        values.update(kwargs)
        if missing := [name for name in self.input.get("required", ()) if name not in values]:
            raise TypeError(f"{self.name}() is missing {missing}")
        return values


def _is_tensor_or_bytes(schema: Schema) -> bool:
    is_bytes = schema.get("type") == "string" and schema.get("format") == "binary"
    return is_bytes or schema.get("type") == "tensor"


def convert_inside(value: Any, schema: Any, convert: Callable[[Any, Schema], Any]) -> Any:
    """Apply `convert` to each tensor, table, file and image that `schema` places in `value`."""
    if value is None or not isinstance(schema, dict):
        return value
    branches = [branch for branch in schema.get("anyOf", ()) if branch.get("type") != "null"]
    if len(branches) == 1:
        schema = branches[0]
    if schema.get("type") in ("tensor", "dataframe", "file") or schema.get("pil"):
        return convert(value, schema)
    if isinstance(value, dict):
        known, other = schema.get("properties", {}), schema.get("additionalProperties")
        return {k: convert_inside(v, known.get(k, other), convert) for k, v in value.items()}
    if isinstance(value, list | tuple) and schema.get("type") == "array":
        slots = schema.get("prefixItems", ())
        return [
            convert_inside(item, slots[i] if i < len(slots) else schema.get("items"), convert)
            for i, item in enumerate(value)
        ]
    return value
