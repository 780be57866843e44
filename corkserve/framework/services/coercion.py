"""Builds the array or the model that a hint names from the plain data that a caller passed.

BentoML validates every request between services, and code relies on it for this. A value that is of
its hint's class already, as nearly all are, costs one `isinstance`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from corkserve.exceptions import InvalidArgument
from corkserve.framework.services.markers import is_union
from corkserve.runners import libraries

Coerce = Callable[[Any], Any]

_BUILT_TYPES = (libraries.NDARRAY, libraries.TORCH_TENSOR, libraries.DATAFRAME)


def coercer(hint: Any, place: str) -> Coerce | None:
    """The function that converts values for `hint`, or None if they are passed as they are."""
    bare = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    parts = [part for part in get_args(bare) if part is not type(None)]
    convert = functools.cache(lambda: converter(hint, place))  # It is slow to make.
    if _declares_columns(hint):  # Even a DataFrame may have the wrong columns.
        return lambda value: None if value is None else convert()(value)
    if is_union(bare):
        return coercer(parts[0], place) if len(parts) == 1 else None
    cls = get_origin(bare) or bare
    if cls is list:
        each = coercer(parts[0], place) if parts else None
        return None if each is None else functools.partial(_each_item, each)
    is_record = hasattr(cls, "model_fields") or dataclasses.is_dataclass(cls)
    if not (is_record or any(libraries.is_subclass(cls, name) for name in _BUILT_TYPES)):
        return None
    return lambda value: value if isinstance(value, cls) or value is None else convert()(value)


def _declares_columns(hint: Any) -> bool:
    """Whether it is a DataFrame with a declared schema, or a dict or tuple that holds one."""
    if get_origin(hint) is Annotated:
        return any(getattr(marker, "_declared", None) for marker in get_args(hint)[1:])
    return get_origin(hint) in (dict, tuple) and any(map(_declares_columns, get_args(hint)))


def _each_item(coerce: Coerce, items: Any) -> Any:
    return list(map(coerce, items)) if isinstance(items, (list, tuple)) else items


def converter(hint: Any, place: str) -> Coerce:
    from pydantic import ValidationError

    from corkserve.framework.codecs.hints import compile_hint

    adapter = compile_hint(hint, "request", place)

    def build(value: Any) -> Any:
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{key}: " for key in first["loc"])
            raise InvalidArgument(f"{place} does not fit its hint: {where}{first['msg']}") from None

    return build
