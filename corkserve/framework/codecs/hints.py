"""Rewrites users' type hints into ones that pydantic can serve, and compiles them.

Each tensor, DataFrame, image and path, at any depth, is annotated with a `WireType`, which says how
it is read and written. A user's class with such a field is never changed. It gets a "wire
class": a subclass with rewritten fields, whose instances become the user's class again once
validated. A hint with nothing to rewrite is left as it is.
"""

from __future__ import annotations

import collections.abc as abc
import copy
import dataclasses
import os
import re
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin

import pydantic
import typing_extensions
from pydantic.fields import FieldInfo
from pydantic.types import PathType
from typing_extensions import is_typeddict

from corkserve.exceptions import ConfigurationError
from corkserve.framework.codecs.markers import (
    ContentType,
    DataframeSchema,
    DType,
    FileSchema,
    PILImageEncoder,
    Received,
    SeriesValues,
    Shape,
    TensorSchema,
    WireType,
    as_our_marker,
)
from corkserve.runners import libraries
from corkserve.runners.libraries import is_subclass

Purpose = Literal["request", "result", "field"]
UNIONS = (Union, types.UnionType)
_MARKERS = (Shape, DType, ContentType, WireType, PathType)
# pydantic checks these lazily, with an iterator that cannot be sent to a worker.
_LAZY = (abc.Iterable, abc.Collection, abc.Iterator, abc.Generator)
_FIELD_SETTINGS = (
    *("default_factory", "alias", "validation_alias", "serialization_alias", "title"),
    *("description", "examples", "exclude", "discriminator", "json_schema_extra"),
    *("validate_default", "deprecated"),
)
_CONFIG = pydantic.ConfigDict(ser_json_inf_nan="constants")
_ADVICE = (
    "Use JSON types, pydantic models, dataclasses, TypedDicts, NumPy or torch tensors, "
    "pandas DataFrames, PIL images or pathlib.Path."
)


def split(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """Unwrap `Annotated`, aliases and bounds. Return the bare hint and its metadata."""
    metadata: tuple[Any, ...] = ()
    while True:
        origin = get_origin(hint)
        if origin is Annotated:
            hint, metadata = hint.__origin__, (*map(as_our_marker, hint.__metadata__), *metadata)
        elif type(origin or hint).__name__ == "TypeAliasType":
            alias = origin or hint
            values = dict(zip(alias.__type_params__, get_args(hint), strict=False))
            hint = _substitute(alias.__value__, values)
        elif isinstance(hint, TypeVar) and hint.__bound__ is not None:
            hint = hint.__bound__
        elif hasattr(hint, "__supertype__"):
            hint = hint.__supertype__
        else:
            return hint, metadata


def annotate(hint: Any, *metadata: Any) -> Any:
    return Annotated[(hint, *metadata)] if metadata else hint


def _substitute(hint: Any, values: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return values.get(hint, hint)
    if values and get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
        return hint[tuple(values.get(variable, variable) for variable in variables)]
    return hint


def is_model(hint: Any) -> bool:
    return isinstance(hint, type) and pydantic.BaseModel in getattr(hint, "__mro__", ())


def fields_of(hint: Any) -> dict[str, Any] | None:
    """The field hints of a model, dataclass, TypedDict or NamedTuple; None for other hints."""
    cls = get_origin(hint) or hint
    if is_model(cls):
        cls.model_rebuild(raise_errors=False)
        return {name: annotate(f.annotation, *f.metadata) for name, f in cls.model_fields.items()}
    if not isinstance(cls, type):
        return None
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    elif typing_extensions.is_typeddict(cls):
        names = list(cls.__annotations__)
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        names = list(cls._fields)
    else:
        return None
    found = typing_extensions.get_type_hints(cls, None, {cls.__name__: cls}, include_extras=True)
    values = dict(zip(getattr(cls, "__parameters__", ()), get_args(hint), strict=False))
    return {name: _substitute(found.get(name, Any), values) for name in names}


def wire_type(base: Any, metadata: tuple[Any, ...] = ()) -> WireType | None:
    """The `WireType` of a hint that has been `split`, if it is a tensor, table, image or file."""
    markers = {type(marker): marker for marker in metadata}
    for marker in reversed(metadata):
        if isinstance(marker, WireType | Received):
            return marker.wire_type if isinstance(marker, Received) else marker
    cls = get_origin(base) or base
    if hasattr(cls, "__get_pydantic_core_schema__"):  # A subclass with its own validation.
        return None
    content_type = markers[ContentType].content_type if ContentType in markers else None
    dtype = markers[DType].dtype if DType in markers else None
    shape = markers[Shape].dimensions if Shape in markers else None
    if is_subclass(cls, libraries.NDARRAY):
        return _numpy_schema(base, dtype, shape)
    if is_subclass(cls, libraries.TORCH_TENSOR):
        return TensorSchema("torch-tensor", dtype, shape)
    if type(cls).__name__ == "tensortype":  # torch.FloatTensor and the like.
        return TensorSchema("torch-tensor", dtype or cls.dtype, shape)
    if is_subclass(cls, libraries.DATAFRAME):
        return DataframeSchema()
    if is_subclass(cls, libraries.SERIES):
        return SeriesValues()
    if is_subclass(cls, libraries.IMAGE):
        return PILImageEncoder(content_type)
    if cls is os.PathLike or PurePath in getattr(cls, "__mro__", ()):
        return FileSchema(content_type=content_type)
    return None


def bare_wire_type(hint: Any) -> WireType | None:
    """The `WireType` of a hint that is one tensor, table, image or file, with no user's code."""
    base, metadata = split(hint)
    is_bare = all(isinstance(marker, WireType | DType | Shape) for marker in metadata)
    return wire_type(base, metadata) if is_bare else None


def _numpy_schema(hint: Any, dtype: Any, shape: Any) -> TensorSchema:
    """`NDArray[np.float32]` names a dtype. `NDArray[np.floating]` and `NDArray[Any]` do not."""
    import numpy as np

    declared = TensorSchema("numpy-array", dtype, shape)
    scalar = get_args(get_args(hint)[1])[:1] if len(get_args(hint)) == 2 else ()
    if not scalar or scalar[0] not in np.sctypeDict.values():
        return declared
    hinted = TensorSchema("numpy-array", scalar[0], shape)
    if dtype is not None and declared != hinted:
        raise ConfigurationError(f"the hint says {hinted.dtype}, but DType says {declared.dtype}")
    return hinted


def walk(hint: Any, seen: list[Any] | None = None) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yield the hint and every hint inside it, each `split`. Classes may refer to themselves."""
    seen = [] if seen is None else seen
    base, metadata = split(hint)
    yield base, metadata
    if base in seen or get_origin(base) is Literal or wire_type(base, metadata):
        return
    seen.append(base)
    fields = fields_of(base)
    for inner in get_args(base) if fields is None else fields.values():
        yield from walk(inner, seen)


def wire_types(hint: Any) -> list[WireType]:
    return [found for entry in walk(hint) if (found := wire_type(*entry))]


def _needs_rewriting(hint: Any) -> bool:
    return any(
        wire_type(base, metadata)
        or typing_extensions.is_typeddict(get_origin(base) or base)
        or (get_origin(base) or base) in _LAZY
        or is_subclass(base, libraries.NUMPY_SCALAR)
        for base, metadata in walk(hint)
    )


def compile_hint(hint: Any, purpose: Purpose, place: str) -> pydantic.TypeAdapter[Any]:
    """The hint's validator and serialiser, or an error that names `place`."""
    try:
        rewritten = Rewriter(purpose).rewrite(hint)
        base = split(rewritten)[0]
        cls = get_origin(base) or base
        has_own_config = is_model(cls) or is_typeddict(cls) or dataclasses.is_dataclass(cls)
        adapter = pydantic.TypeAdapter(rewritten, config=None if has_own_config else _CONFIG)
        adapter.rebuild(raise_errors=True)
        if any((get_origin(inner) or inner) in (abc.Callable, type) for inner, _ in walk(hint)):
            raise TypeError("a function or a class cannot travel in a body")
        if purpose == "request" and _reads_paths(adapter.core_schema):
            raise TypeError("a Path is placed where a caller's text, not an upload, would fill it")
    except ConfigurationError as error:
        raise ConfigurationError(f"{place}: {error}") from None
    except Exception as error:  # pydantic and typing raise many kinds.
        unknown = re.search(r"generate pydantic-core schema for (.+?)\. Set", str(error))
        cause = f"{unknown[1]} has no HTTP form" if unknown else str(error).partition("\n")[0]
        raise ConfigurationError(f"{place} cannot be served: {cause}. {_ADVICE}") from error
    return adapter


def _reads_paths(schema: Any) -> bool:
    """Whether a caller's text could still become a Path, in a place that the rewriter missed."""
    if type(schema) in (list, tuple):
        return any(map(_reads_paths, schema))
    if type(schema) is not dict:
        return False
    cls = schema.get("cls")
    if schema.get("type") == "is-instance" and isinstance(cls, type):
        return issubclass(cls, os.PathLike)
    return any(map(_reads_paths, schema.values()))


class Rewriter:
    """Rewrites hints for one purpose.

    "request": values come from callers and are checked; classes get wire classes.
    "result": values come from the method; a class with such fields is serialised as it is.
    "field": as "result", but for a field of the user's own model, where classes stay.
    """

    def __init__(self, purpose: Purpose) -> None:
        self._purpose = purpose
        self._wire_classes: dict[Any, Any] = {}

    def rewrite(self, hint: Any, inherited: tuple[Any, ...] = ()) -> Any:
        """`inherited` holds an enclosing hint's markers, as in `Annotated[list[Path], ...]`."""
        if not _needs_rewriting(hint):
            return hint
        base, metadata = split(hint)
        if any(isinstance(marker, Received) for marker in metadata):
            return hint
        markers = (*inherited, *(m for m in metadata if isinstance(m, _MARKERS)))
        others = [marker for marker in metadata if not isinstance(marker, _MARKERS)]
        if found := wire_type(base, markers):
            return annotate(base, Received(found) if self._purpose == "request" else found, *others)
        return annotate(self._rewrite_container(base, markers), *others)

    def _rewrite_container(self, base: Any, markers: tuple[Any, ...]) -> Any:
        if is_subclass(base, libraries.NUMPY_SCALAR):
            return type(base().item())
        if (fields := fields_of(base)) is not None:
            return self._rewrite_class(base, fields)
        origin = get_origin(base) or base
        arguments = tuple(self.rewrite(argument, markers) for argument in get_args(base))
        if origin in UNIONS:
            return Union[arguments]  # noqa: UP007
        if origin in _LAZY:
            return types.GenericAlias(list, arguments[:1] or (Any,))
        return origin[arguments if len(arguments) > 1 else arguments[0]]

    def _rewrite_class(self, hint: Any, fields: dict[str, Any]) -> Any:
        cls = get_origin(hint) or hint
        if self._purpose != "request" and not typing_extensions.is_typeddict(cls):
            return hint if self._purpose == "field" or is_model(cls) else Any
        if hint not in self._wire_classes:
            self._wire_classes[hint] = self._reference_to(hint)
            rewritten = {name: self.rewrite(field) for name, field in fields.items()}
            self._wire_classes[hint] = _make_wire_class(cls, rewritten)
        return self._wire_classes[hint]

    def _reference_to(self, hint: Any) -> Any:
        """A placeholder for a class that refers to itself, while its wire class is being made."""
        adapters: list[pydantic.TypeAdapter[Any]] = []

        def validate(value: Any, info: pydantic.ValidationInfo) -> Any:
            if not adapters:
                adapters.append(pydantic.TypeAdapter(self._wire_classes[hint]))
            return adapters[0].validate_python(value, context=info.context)

        return Annotated[Any, pydantic.AfterValidator(validate)]


def _make_wire_class(cls: Any, fields: dict[str, Any]) -> Any:
    if is_model(cls):
        return _wire_model(cls, fields)
    if dataclasses.is_dataclass(cls):
        return _wire_dataclass(cls, fields)
    if typing_extensions.is_typeddict(cls):
        # Before Python 3.12, pydantic takes only typing_extensions' TypedDict.
        for name in cls.__optional_keys__:
            fields[name] = typing_extensions.NotRequired[fields[name]]
        made = typed_dict(cls.__name__, fields)
        made.__doc__ = cls.__doc__
        if hasattr(cls, "__pydantic_config__"):
            made.__pydantic_config__ = cls.__pydantic_config__
        return made
    made = cast(Any, NamedTuple)(cls.__name__, list(fields.items()))
    made._field_defaults = cls._field_defaults
    made.__new__.__defaults__ = cls.__new__.__defaults__
    return Annotated[made, pydantic.AfterValidator(cls._make)]


def typed_dict(name: str, fields: dict[str, Any]) -> Any:
    return typing_extensions.TypedDict(name, fields)  # type: ignore[operator]


def _wire_model(cls: Any, fields: dict[str, Any]) -> Any:
    def restore_class(model: Any) -> Any:
        object.__setattr__(model, "__class__", cls)
        return model

    definitions: dict[str, Any] = {
        name: (hint, _bare_field(cls.model_fields[name])) for name, hint in fields.items()
    }
    restorer: Any = pydantic.model_validator(mode="after")(restore_class)
    return pydantic.create_model(
        cls.__name__,
        __base__=cls,
        __module__=cls.__module__,
        __doc__=cls.__doc__,
        __validators__={"corkserve_restore_class": restorer},
        **definitions,
    )


def _bare_field(field: FieldInfo) -> Any:
    """A field's settings, without its hint and metadata."""
    settings = {name: getattr(field, name) for name in _FIELD_SETTINGS}
    return pydantic.Field(field.default, **{k: v for k, v in settings.items() if v is not None})


def _wire_dataclass(cls: Any, fields: dict[str, Any]) -> Any:
    def restore_class(value: Any) -> Any:
        original = object.__new__(cls)
        for name in {*fields, *vars(value)}:
            if hasattr(value, name):
                object.__setattr__(original, name, getattr(value, name))
        return original

    made = dataclasses.make_dataclass(
        cls.__name__,
        [(field.name, fields[field.name], copy.copy(field)) for field in dataclasses.fields(cls)],
        bases=(cls,),
        frozen=cls.__dataclass_params__.frozen,
    )
    return Annotated[made, pydantic.AfterValidator(restore_class)]
