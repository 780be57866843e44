"""Checks a call from Python in a server against the method's hints, both ways, as BentoML does.

This is for plain values. `coercion.py` builds arrays, tables and models, whatever the source.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from corkserve.exceptions import ConfigurationError
from corkserve.framework.codecs.hints import annotate, compile_hint, wire_types
from corkserve.framework.services.coercion import Coerce, converter
from corkserve.framework.signature import Signature, default_of
from corkserve.runners.libraries import is_tensor


class CallValidator:
    """For one method. A hint that has no HTTP form is left unchecked."""

    def __init__(self, signature: Signature) -> None:
        self._names = {each.name for each in signature.parameters}
        self._names |= set(filter(None, (signature.context_parameter, signature.lengths_parameter)))
        self._takes_extras = "kwargs" in signature.variadics
        self._converters: list[tuple[str, Any, Coerce]] = []
        for each in signature.parameters:
            # With the constraints of a default like `Field(1, gt=0)`.
            hint = annotate(each.annotation, *getattr(each.default, "metadata", ()))
            with contextlib.suppress(ConfigurationError):
                if _is_plain(hint):
                    convert = converter(hint, f"`{each.name}` of {signature.name}")
                    self._converters.append((each.name, default_of(each.default), convert))
        self._validate_result: Callable[[Any], Any] | None = None
        with contextlib.suppress(ConfigurationError):
            if _is_plain(signature.output) and not (signature.is_stream or signature.output_spec):
                self._validate_result = compile_hint(signature.output, "result", "").validate_python

    def without_extras(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {k: value for k, value in kwargs.items() if self._takes_extras or k in self._names}

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for name, default, convert in self._converters:
            if arguments[name] is not default:
                arguments[name] = convert(arguments[name])
        return arguments

    def result(self, value: Any) -> Any:
        """One that does not fit stays as it is, since its caller may well be able to use it."""
        if self._validate_result is not None:
            with contextlib.suppress(ValidationError):
                return self._validate_result(value.tolist() if is_tensor(value) else value)
        return value


@functools.cache
def validator_of(method: Any) -> CallValidator:
    return CallValidator(method.signature)


def _is_plain(hint: Any) -> bool:
    return hint is not Any and not wire_types(hint)
