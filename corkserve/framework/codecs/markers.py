"""What users write in `Annotated[...]` to describe tensors, tables, files and images.

A `WireType` on its own, as in a user's model, accepts Python values as they are. Wrapped in
`Received`, it accepts only what a request can carry, and checks it.

Saved pickles name the methods `_adopt` and `_serialize`, so those must keep their names.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Literal

from pydantic_core import CoreSchema, core_schema

from corkserve.exceptions import ConfigurationError
from corkserve.framework.codecs.uploads import to_upload
from corkserve.framework.codecs.values import PACKING, to_plain
from corkserve.runners.libraries import DATAFRAME, IMAGE, NDARRAY, is_instance, is_tensor

if TYPE_CHECKING:
    from corkserve.framework.codecs.columns import Column

_NUMPY_LACKS = ("bfloat16", "float8")


@dataclass(frozen=True)
class Shape:
    """Reshapes a tensor that a caller sends. -1 stands for any size."""

    dimensions: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "dimensions", _dimensions(self.dimensions))


@dataclass(frozen=True)
class DType:
    """Casts a tensor that a caller sends, such as `DType("float32")`."""

    dtype: Any


@dataclass(frozen=True)
class ContentType:
    """The media type of a result, or a glob such as `image/*` that uploads must match."""

    content_type: str

    def __post_init__(self) -> None:
        text = self.content_type
        if not (isinstance(text, str) and text and text.isascii() and text.isprintable()):
            raise ConfigurationError(f"ContentType takes a type such as 'image/png', not {text!r}")


@dataclass
class PixelBudget:
    """The validation context of a request with images: how many more pixels it may decode."""

    pixels: int


class WireType(ABC):
    """A marker that tells pydantic how to validate, serialise and describe a non-JSON type."""

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """Its entry in /schema.json."""

    @abstractmethod
    def _adopt(self, value: Any) -> Any:
        """Validates what Python code made."""

    def _receiving_schema(self) -> CoreSchema:
        """Validates what a request carries. Override it if `_adopt` trusts its value."""
        return core_schema.no_info_plain_validator_function(self._adopt)

    def _serialize(self, value: Any, info: core_schema.SerializationInfo) -> Any:
        return to_plain(value) if info.mode_is_json() else value

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        serializer = core_schema.plain_serializer_function_ser_schema(
            self._serialize, info_arg=True
        )
        return core_schema.no_info_plain_validator_function(self._adopt, serialization=serializer)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return self._describe()


@dataclass(frozen=True)
class Received:
    """Wraps a `WireType` for values that come from a request, which must be checked."""

    wire_type: WireType

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        return self.wire_type._receiving_schema()

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return self.wire_type._describe()


@dataclass(frozen=True)
class TensorSchema(WireType):
    """A tensor's library, dtype and shape in one marker."""

    format: Literal["numpy-array", "torch-tensor"] = "numpy-array"
    dtype: str | None = None
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.format not in ("numpy-array", "torch-tensor"):
            raise ConfigurationError(
                f"a tensor's format is 'numpy-array' or 'torch-tensor', not {self.format!r}"
            )
        if self.dtype is not None:
            object.__setattr__(self, "dtype", _dtype_name(self.dtype, self.format))
        if self.shape is not None:
            object.__setattr__(self, "shape", _dimensions(self.shape))

    def _describe(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"type": "tensor", "format": self.format}
        if self.dtype is not None:
            entry["dtype"] = self.dtype
        if self.shape is not None:
            entry.update(shape=list(self.shape), dim=math.prod(self.shape))
        return entry

    def _converter(self) -> Callable[[Any], Any]:
        """A function from lists or an array to this tensor, with all lookups done beforehand."""
        import numpy as np

        from corkserve.framework.codecs.tensors import cast, reshape, to_array, to_torch

        name, shape, is_torch = self.dtype, self.shape, self.format == "torch-tensor"
        dtype = np.dtype("float32" if name.startswith(_NUMPY_LACKS) else name) if name else None

        def convert(value: Any) -> Any:
            array = to_array(value, dtype)
            if shape is not None:
                array = reshape(array, shape)
            if not is_torch:
                return array
            if name is None and array.dtype == np.float64 and not is_tensor(value):
                array = cast(array, np.dtype(np.float32))  # As `torch.tensor` reads a list.
            return to_torch(array, name)

        return convert

    def _receiving_schema(self) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self._converter())

    def _adopt(self, value: Any) -> Any:
        if is_tensor(value):
            return value
        return self._converter()(value.__array__() if hasattr(value, "__array__") else value)


@dataclass(frozen=True, init=False, repr=False)
class DataframeSchema(WireType):
    """The columns of a DataFrame, and how it is laid out in a reply.

    `dtypes` and `categories` are by column name. A column that has either takes no null unless it
    is in `nullable`, and one in `optional` may be left out. `row`, a pydantic model with a field
    for each column, says all of that at once, and validates each row.
    """

    orient: Literal["records", "columns"]
    columns: Sequence[str] | None
    # Defaults, for a schema that was pickled before these existed.
    _declared: tuple[Column, ...] | None = None
    _row: Any = None

    def __init__(
        self,
        orient: Literal["records", "columns"] = "records",
        columns: Sequence[str] | None = None,
        *,
        dtypes: Mapping[str, Any] | None = None,
        categories: Mapping[str, Iterable[Any]] | None = None,
        nullable: bool | Sequence[str] | None = None,
        optional: Sequence[str] = (),
        row: Any = None,
    ) -> None:
        if orient not in ("records", "columns"):
            raise ConfigurationError(f"orient is 'records' or 'columns', not {orient!r}")
        names, declared = () if columns is None else tuple(columns), None
        dtypes = {} if dtypes is None else dict(dtypes)  # It may be a DataFrame's `dtypes`.
        has_rules = bool(categories or nullable is not None or optional)
        if row is not None or dtypes or has_rules:
            from corkserve.framework.codecs.columns import declared_columns, model_columns

            if row is None:
                declared = declared_columns(names, dtypes, categories or {}, nullable, optional)
            elif names or has_rules:
                raise ConfigurationError("DataframeSchema: beside `row`, give only `dtypes`.")
            else:
                declared = model_columns(row, dtypes)
            names = tuple(column.name for column in declared)
        vars(self).update(orient=orient, columns=names or None, _declared=declared, _row=row)

    def __repr__(self) -> str:
        return f"DataframeSchema(orient={self.orient!r}, columns={self.columns!r})"

    def _describe(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"type": "dataframe", "orient": self.orient}
        if self.columns is not None:
            entry["columns"] = list(self.columns)
        if self._declared is not None:
            entry["fields"] = [column.describe() for column in self._declared]
        return entry

    def _adopt(self, value: Any) -> Any:
        if self._declared is None and is_instance(value, DATAFRAME):
            return value
        return self._reader(value)

    def _plain_reader(self) -> Callable[[Any], Any] | None:
        """Reads a request's rows without pandas, if its columns can be read so."""
        from corkserve.framework.codecs.plain_frames import plain_frame_reader

        return None if self._row else plain_frame_reader(self._columns())

    def _columns(self) -> tuple[Column, ...] | None:
        from corkserve.framework.codecs.columns import Column

        return self._declared or tuple(map(Column, self.columns or ())) or None

    @cached_property
    def _reader(self) -> Callable[[Any], Any]:
        from corkserve.framework.codecs.dataframes import to_frame, to_frame_by_rows
        from corkserve.framework.codecs.typed_dataframes import is_typed, read_typed

        declared, row = self._columns(), self._row

        def read(value: Any) -> Any:
            value = read_typed(value) if is_typed(value) else value
            if declared is not None and row is not None:
                return to_frame_by_rows(value, declared, row)
            return to_frame(value, declared)

        return read

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_reader"}

    def _serialize(self, value: Any, info: core_schema.SerializationInfo) -> Any:
        from corkserve.framework.codecs.dataframes import from_frame

        is_leaving = info.mode_is_json() or info.context is PACKING
        return from_frame(value, self.orient) if is_leaving else value


@dataclass(frozen=True)
class SeriesValues(WireType):
    """A pandas series, which travels as the list of its values."""

    def _describe(self) -> dict[str, Any]:
        return {"type": "array", "items": {}}

    def _adopt(self, value: Any) -> Any:
        import pandas as pd

        from corkserve.framework.codecs.columns import infer

        if isinstance(value, pd.Series):
            return value
        if not (isinstance(value, list) or (is_instance(value, NDARRAY) and value.ndim == 1)):
            raise ValueError("a series is a list of values")
        array = infer(value) if isinstance(value, list) else value
        return pd.Series(array, dtype=array.dtype if isinstance(value, list) else None)


@dataclass(frozen=True)
class FileSchema(WireType):
    """A file, which a method sees as a `Path`."""

    format: str = "binary"
    content_type: str | None = None

    def _describe(self) -> dict[str, Any]:
        if self.content_type is None:
            return {"type": "file", "format": self.format}
        major = self.content_type.partition("/")[0]
        return {"type": "file", "format": major, "content_type": self.content_type}

    def _receiving_schema(self) -> CoreSchema:
        def receive(value: Any) -> Any:
            if isinstance(value, PurePath):  # Only the user's own code can have made one.
                return value
            upload = to_upload(value)
            upload.check_type(self.content_type)
            return upload.contents()

        return core_schema.no_info_plain_validator_function(receive)

    def _adopt(self, value: Any) -> Any:
        return Path(value) if isinstance(value, str) else value

    def _serialize(self, value: Any, info: core_schema.SerializationInfo) -> Any:
        return value


@dataclass(frozen=True)
class PILImageEncoder(WireType):
    """An image file, which a method sees as a `PIL.Image.Image`."""

    content_type: str | None = None

    def _describe(self) -> dict[str, Any]:
        return {**FileSchema("image", self.content_type)._describe(), "pil": True}

    def _receiving_schema(self) -> CoreSchema:
        from corkserve.framework.codecs.images import read_image

        def receive(value: Any, info: core_schema.ValidationInfo) -> Any:
            if is_instance(value, IMAGE):
                return value
            upload = to_upload(value)
            upload.check_type(self.content_type)
            budget: PixelBudget = info.context  # type: ignore[assignment]
            image = read_image(upload.data, budget.pixels)
            budget.pixels -= image.width * image.height
            return image

        return core_schema.with_info_plain_validator_function(receive)

    def _adopt(self, value: Any) -> Any:
        if not is_instance(value, IMAGE):
            raise ValueError("expected a PIL image")
        return value


# The attributes of the real BentoML's markers, which have the same names as these.
_BENTOML_MARKERS: dict[type, tuple[str, ...]] = {
    ContentType: ("content_type",),
    DataframeSchema: ("orient", "columns"),
    DType: ("dtype",),
    FileSchema: ("format", "content_type"),
    PILImageEncoder: (),
    Shape: ("dimensions",),
    TensorSchema: ("format", "dtype", "shape"),
}


def as_our_marker(marker: Any) -> Any:
    """Source that imports corkserve may still take its markers from the real BentoML."""
    if type(marker).__module__ == "_bentoml_sdk.validators":
        for cls, names in _BENTOML_MARKERS.items():
            if cls.__name__ == type(marker).__name__:
                return cls(*(getattr(marker, name) for name in names))
    return marker


def _dimensions(sizes: Any) -> tuple[int, ...]:
    if isinstance(sizes, Sequence):
        dimensions = tuple(-1 if size is None else size for size in sizes)
        if all(isinstance(size, int) and size >= -1 for size in dimensions):
            return dimensions
    raise ConfigurationError(f"a shape is a tuple of sizes, such as (-1, 3), not {sizes!r}")


def _dtype_name(dtype: Any, tensor_format: str) -> str:
    import numpy as np

    name = str(dtype).removeprefix("torch.") if not isinstance(dtype, type) else dtype
    try:
        if tensor_format == "torch-tensor":
            import torch

            # torch's aliases differ from NumPy's: its "float" has 32 bits.
            found = getattr(torch, name if isinstance(name, str) else np.dtype(name).name, None)
            if not isinstance(found, torch.dtype):
                raise TypeError
            name = str(found).removeprefix("torch.")
            if name.startswith(_NUMPY_LACKS):
                return name
        resolved = np.dtype(name)
        if resolved.kind not in "biufcUO":
            raise TypeError
    except TypeError:
        raise ConfigurationError(
            f"{dtype!r} is not a dtype that a {tensor_format} can be sent in; "
            "use a name such as 'float32'"
        ) from None
    return "str_" if resolved.kind == "U" else resolved.name
