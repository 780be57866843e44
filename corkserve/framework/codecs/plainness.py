"""Finds the methods whose values are only what JSON has, which cross to a worker more cheaply."""

from __future__ import annotations

import types
from typing import Any, Union, get_args, get_origin

from corkserve.framework.signature import EMPTY, Signature

_SCALARS = (str, int, float, bool, type(None))


def plainness(signature: Signature) -> tuple[bool, bool]:
    """Whether the decoded arguments are plain, and whether the result is."""
    has_plain_arguments = signature.input_spec is None and all(
        _is_plain(each.annotation) and (each.default is EMPTY or type(each.default) in _SCALARS)
        for each in signature.parameters
    )
    return has_plain_arguments, signature.output_spec is None and _is_plain(signature.output)


def _is_plain(hint: Any) -> bool:
    # Not `Annotated`: a validator there may turn the value into anything.
    if get_origin(hint) in (list, dict, Union, types.UnionType):
        return bool(get_args(hint)) and all(map(_is_plain, get_args(hint)))
    return any(hint is scalar for scalar in _SCALARS)
