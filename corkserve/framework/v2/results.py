"""A value of any kind as an output, for models that do not declare their outputs' datatypes."""

from __future__ import annotations

from typing import Any

from corkserve.framework.codecs.values import write_json
from corkserve.framework.v2.tensor import Tensor


def to_tensor(value: Any) -> Tensor:
    """A scalar has the shape [1]. What no tensor can hold goes as JSON."""
    try:
        tensor = Tensor.of(value)
    except ValueError:
        return to_json_texts(value)
    tensor.shape = tensor.shape or [1]
    return tensor


def to_json_texts(value: Any) -> Tensor:
    """One text for each item of a list, or for any other value."""
    items = value if type(value) is list else [value]
    return Tensor("BYTES", [len(items)], [write_json(item) for item in items])
