"""What a method's definition says about its inputs and its output."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

EMPTY: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    """One input of a method."""

    name: str
    annotation: Any  # Resolved, `Annotated` kept; `Any` where there is none.
    default: Any = EMPTY  # May be a `pydantic.Field(...)`.


@dataclass(frozen=True)
class Signature:
    """A method as its callers see it, and so without `self`."""

    name: str  # "Service.method", for messages.
    parameters: tuple[Parameter, ...]
    output: Any  # A generator's item type; `Any` where there is no hint.
    is_stream: bool = False
    is_root_input: bool = False  # One positional-only parameter, which is the whole body.
    input_spec: Any = None  # A pydantic class whose fields stand in for `parameters`.
    output_spec: Any = None
    # The parameters that corkserve fills in, which are not among `parameters`.
    context_parameter: str | None = None
    lengths_parameter: str | None = None
    variadics: tuple[str, ...] = ()  # Those of `parameters` that stand for `*args` and `**kwargs`.


def default_of(default: Any) -> Any:
    """A default as a plain value, or EMPTY. It may be written as `Field(default=4)`."""
    if type(default).__name__ != "FieldInfo":
        return default
    return EMPTY if default.is_required() else default.get_default(call_default_factory=True)
