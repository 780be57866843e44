"""NumPy arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from corkserve.adapters.legacy.descriptors.base import (
    IODescriptor,
    Schema,
    check_shape,
    content_type_of,
    spec,
)
from corkserve.adapters.legacy.descriptors.text import read_json
from corkserve.exceptions import ConfigurationError
from corkserve.framework.codecs import media
from corkserve.framework.codecs.base import Response
from corkserve.framework.codecs.uploads import Upload
from corkserve.framework.codecs.values import write_json, write_tensor


class NumpyNdarray(IODescriptor):
    """Nested JSON lists, or a .npy file.

    An array is brought to `dtype` and `shape` where that loses nothing. Otherwise it is left as it
    is, or refused if the option is enforced.
    """

    def __init__(
        self,
        dtype: Any = None,
        enforce_dtype: bool = False,
        shape: Sequence[int] | None = None,
        enforce_shape: bool = False,
    ) -> None:
        self._dtype = None if dtype is None else _to_dtype(dtype)
        self._enforce_dtype = enforce_dtype
        self._shape = shape
        self._enforce_shape = enforce_shape

    def _fill_from_sample(self, sample: Any) -> Any:
        from corkserve.framework.codecs.tensors import as_numpy, is_finite

        array = as_numpy(sample)
        self._dtype = array.dtype if self._dtype is None else self._dtype
        self._shape = array.shape if self._shape is None else self._shape
        return array.tolist() if array.dtype.kind in "biufU" and is_finite(array) else None

    def _read(self, body: Upload) -> Any:
        from corkserve.framework.codecs.npy import read_npy

        is_npy = media.media_type(content_type_of(body)) == media.NPY
        return self._shaped(self._typed(read_npy(body.data) if is_npy else read_json(body)))

    def _write(self, value: Any, accept: bytes) -> Response:
        from corkserve.framework.codecs import tensors

        array = tensors.as_numpy(value)
        if value is None or (array.dtype.kind == "O" and not array.ndim):
            raise ValueError(f"expected an array, not a {type(value).__name__}")
        if self._dtype is not None and self._dtype.kind == "U" and array.dtype.kind in "biuf":
            array = array.astype(str)
        try:
            array = tensors.to_array(array, self._dtype)
        except ValueError:
            if self._enforce_dtype:
                raise
        array = self._shaped(array)
        wants_npy = media.preferences(accept, (media.JSON, media.NPY))[:1] == (media.NPY,)
        if wants_npy and (file := write_tensor(array)):
            return 200, media.NPY, file, ()
        return 200, media.JSON, write_json(array), ()

    def _typed(self, value: Any) -> Any:
        import numpy

        from corkserve.framework.codecs.tensors import to_array

        dtype = self._dtype
        try:
            return to_array(value, dtype)
        except ValueError:
            if dtype is not None and dtype.kind in "fO" and isinstance(value, list):
                # Clients write a missing number as null, and a table of mixed columns as rows.
                with (
                    contextlib.suppress(ValueError, TypeError, ArithmeticError),
                    numpy.errstate(over="raise"),
                ):
                    return numpy.array(value, dtype)
            if dtype is None or self._enforce_dtype:
                raise
        return to_array(value)

    def _shaped(self, array: Any) -> Any:
        from corkserve.framework.codecs.tensors import reshape

        if self._shape is not None and self._enforce_shape:
            check_shape("NumpyNdarray", "ndarray", self._shape, array.shape)
        elif self._shape is not None:
            with contextlib.suppress(ValueError):
                return reshape(array, self._shape)
        return array

    def _schema(self) -> Schema:
        schema: Schema = {"type": "tensor", "format": "numpy-array"}
        if self._dtype is not None:
            schema["dtype"] = self._dtype.name
        if self._shape is not None:
            schema["shape"] = list(self._shape)
        return schema

    def _spec(self) -> Schema:
        return spec(
            "NumpyNdarray",
            dtype=None if self._dtype is None else _name_of(self._dtype),
            shape=self._shape and list(self._shape),
            enforce_dtype=self._enforce_dtype,
            enforce_shape=self._enforce_shape,
        )


def _name_of(dtype: Any) -> str:
    """NumPy cannot read back its name for a string of some length, such as "str160"."""
    return str({"U": "str", "S": "bytes"}.get(dtype.kind, dtype.name))


def _to_dtype(name: Any) -> Any:
    import numpy

    try:
        return numpy.dtype(name)
    except TypeError:
        raise ConfigurationError(f"NumpyNdarray: {name!r} is not a NumPy dtype.") from None
