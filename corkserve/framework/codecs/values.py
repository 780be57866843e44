"""Writes and reads JSON and MessagePack by a value's type at run time, with no hint.

In MessagePack a tensor is extension type 1, whose payload is a .npy file.
"""

from __future__ import annotations

from itertools import chain
from typing import Any

import msgspec
import pydantic_core

from corkserve.framework.codecs.base import Body
from corkserve.framework.codecs.limits import DEEPEST_NESTING
from corkserve.runners import libraries
from corkserve.runners.libraries import NDARRAY, NUMPY_SCALAR, is_instance, is_tensor

TENSOR_EXTENSION = 1
# The serialization context that tells a marker to leave tensors as they are.
PACKING = object()


def to_plain(value: Any) -> Any:
    """Convert a value that pydantic cannot serialise to lists, dicts and scalars."""
    if is_instance(value, NDARRAY) or is_instance(value, NUMPY_SCALAR):
        return value.tolist()
    if any(base.__module__.partition(".")[0] == "pandas" for base in type(value).__mro__):
        from corkserve.framework.codecs.dataframes import from_pandas

        if (plain := from_pandas(value)) is not value:
            return plain
    if is_instance(value, libraries.IMAGE):
        from corkserve.framework.codecs.images import write_image
        from corkserve.framework.codecs.uploads import data_uri

        return data_uri(*write_image(value))
    if is_instance(value, libraries.TORCH_TENSOR):  # It may be sparse.
        from corkserve.framework.codecs.tensors import as_numpy

        return as_numpy(value).tolist()
    if hasattr(value, "toarray"):  # SciPy's sparse matrices, which scikit-learn's encoders return.
        return value.toarray().tolist()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__qualname__} cannot be sent over HTTP")


def write_json(value: Any) -> bytes:
    """NaN and the infinities are written as Python writes them, since null would change them."""
    if is_instance(value, NDARRAY) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        # The same text in half the time, but msgspec writes null for what is not finite.
        text = msgspec.json.encode(value.tolist())
        if b"null" not in text:
            return text
    return pydantic_core.to_json(value, inf_nan_mode="constants", fallback=to_plain)


def write_json_with_nulls(value: Any) -> bytes:
    """As `write_json`, but NaN and the infinities are null."""
    if is_instance(value, NDARRAY) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return msgspec.json.encode(value.tolist())
    return pydantic_core.to_json(value, inf_nan_mode="null", fallback=to_plain)


def write_tensor(value: Any) -> bytes | None:
    """A .npy file, or None if the value is not a tensor that one can safely hold."""
    if not (is_tensor(value) or is_instance(value, NUMPY_SCALAR)):
        return None
    from corkserve.framework.codecs import npy, tensors

    array = tensors.as_numpy(value)
    return npy.write_npy(array) if npy.fits_npy(array.dtype) else None


def _pack_other(value: Any) -> Any:
    if is_instance(value, NUMPY_SCALAR):
        return value.item()
    if is_tensor(value):
        file = write_tensor(value)
        return msgspec.msgpack.Ext(TENSOR_EXTENSION, file) if file else value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(context=PACKING)
    return pydantic_core.to_jsonable_python(value, fallback=to_plain)


def _unpack_extension(code: int, payload: memoryview) -> Any:
    if code != TENSOR_EXTENSION:
        raise ValueError(f"unknown extension type {code}; a tensor is {TENSOR_EXTENSION}")
    from corkserve.framework.codecs.npy import read_npy

    # Copied, since it lies unaligned in the body and older msgspec misreports the view's length.
    return read_npy(bytearray(payload))


write_msgpack = msgspec.msgpack.Encoder(enc_hook=_pack_other).encode
_scan = msgspec.msgpack.Decoder(msgspec.Raw).decode
_unpack = msgspec.msgpack.Decoder(ext_hook=_unpack_extension).decode


def read_msgpack(body: Body, max_nesting: int = DEEPEST_NESTING) -> Any:
    """Raise `ValueError` for anything but one well-formed value."""
    try:
        # Scanning allocates nothing, so a false length is found before a list is made for it.
        _scan(body)
        value = _unpack(body)
    except RecursionError:
        raise too_deep(max_nesting) from None
    except (msgspec.DecodeError, TypeError, OverflowError) as error:
        raise ValueError(f"invalid MessagePack: {error}") from None
    if len(body) > max_nesting:
        check_nesting(value, max_nesting)
    return value


def check_nesting(value: Any, max_nesting: int) -> None:
    level = [value]
    for _ in range(min(max_nesting, DEEPEST_NESTING) + 1):
        if {list, dict}.isdisjoint(map(type, level)):
            return
        containers = [item for item in level if type(item) in (list, dict)]
        level = list(chain.from_iterable(c.values() if type(c) is dict else c for c in containers))
    raise too_deep(max_nesting)


def too_deep(max_nesting: int) -> ValueError:
    limit = min(max_nesting, DEEPEST_NESTING)
    return ValueError(f"the body is nested deeper than api_server.max_json_nesting ({limit})")
