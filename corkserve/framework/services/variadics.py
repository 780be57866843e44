"""A method's `*args` and `**kwargs`, which BentoML makes the fields `args` and `kwargs`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from corkserve.exceptions import InvalidArgument
from corkserve.framework.signature import Parameter, Signature

_ARGS, _KWARGS = "args", "kwargs"


def field_of(parameter: inspect.Parameter, hint: Any) -> Parameter:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return Parameter(_ARGS, list[hint])
    return Parameter(_KWARGS, dict[str, Any])


def gather(
    signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """A Python call's arguments, with the extra ones in those fields. It may give them by name."""
    names, named = [each.name for each in signature.parameters], dict(kwargs)
    if _ARGS in signature.variadics:
        count = names.index(_ARGS)
        args, named[_ARGS] = args[:count], [*args[count:], *named.get(_ARGS, ())]
    if _KWARGS in signature.variadics:
        own = {*names, signature.context_parameter, signature.lengths_parameter}
        extras = {name: named.pop(name) for name in kwargs if name not in own}
        named[_KWARGS] = {**named.get(_KWARGS, {}), **extras}
    return args, named


def taking_fields(function: Any, instance: Any, signature: Signature) -> Callable[..., Any]:
    """The method as a function of its fields. As in BentoML, `*args` gets the list whole."""
    method, parameters = function.__get__(instance), inspect.signature(function).parameters.values()
    leading = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    taken = {*leading, *(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)}
    positional = [*leading[1:], _ARGS] if _ARGS in signature.variadics else []

    def call(**fields: Any) -> Any:
        extras = fields.pop(_KWARGS) if _KWARGS in signature.variadics else {}
        for name in taken & extras.keys():  # It would get round the parameter's hint.
            raise InvalidArgument(f"{name!r} is a parameter of {signature.name}, and not a kwarg.")
        return method(*[fields.pop(name) for name in positional], **fields, **extras)

    return call
