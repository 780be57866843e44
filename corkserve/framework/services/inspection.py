"""Reads users' code: a class's members, and a method's kind, parameters and type hints."""

from __future__ import annotations

import collections.abc
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, get_args, get_origin

from corkserve.configuration.conventions import conventions
from corkserve.exceptions import ConfigurationError
from corkserve.framework.services.markers import Role, has_role, is_union
from corkserve.framework.signature import Parameter, Signature

_CONTEXT_NAMES = ("ctx", "context")
_CONTEXT_CLASSES = (("corkserve", "Context"), ("bentoml", "ServiceContext"))
_STREAM_TYPES = tuple(
    getattr(collections.abc, prefix + name)
    for prefix in ("", "Async")
    for name in ("Generator", "Iterator", "Iterable")
)
_UNRESOLVED = (NameError, AttributeError, TypeError)
_Kind = inspect.Parameter

Arguments = dict[str, Any]


def members_of(cls: type) -> dict[str, Any]:
    """The class's attributes as written, inherited ones included, in order of definition."""
    return {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}


def member_of(cls: type, name: str) -> Any:
    """One of those, or None."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return None


def kind_of(function: Callable[..., Any]) -> tuple[bool, bool]:
    """Whether it is async, and whether it is a generator, looking through plain decorators."""
    layers = function, inspect.unwrap(function), type(function).__call__
    if any(map(inspect.isasyncgenfunction, layers)):
        return True, True
    is_async = any(map(inspect.iscoroutinefunction, layers))
    return is_async, any(map(inspect.isgeneratorfunction, layers))


def inspect_method(
    name: str, function: Callable[..., Any], is_stream: bool, input_spec: Any, output_spec: Any
) -> Signature:
    hints = _hints(name, function)
    parameters, is_root_input, context, lengths = [], False, None, None
    variadics: tuple[str, ...] = ()
    for each in list(inspect.signature(function).parameters.values())[1:]:
        hint = hints.get(each.name, Any)
        if each.kind in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD):
            if input_spec is None and conventions().takes_variadics:
                from corkserve.framework.services.variadics import field_of

                parameters.append(field_of(each, hint))
                variadics += (parameters[-1].name,)
            elif input_spec is None:
                raise ConfigurationError(
                    f"{name} takes {each}, so its inputs have no names. Name each parameter, or "
                    "describe them with input_spec."
                )
        elif _is_context(each.name, hint):
            context = each.name
        elif has_role(hint, Role.LENGTHS):
            lengths = each.name
        else:
            parameters.append(Parameter(each.name, hint, each.default))
            is_root_input |= each.kind is _Kind.POSITIONAL_ONLY
    if is_root_input and len(parameters) > 1:
        raise ConfigurationError(
            f"{name} has a positional-only parameter, which is the whole body, so it cannot have "
            "others. Remove the `/` or the other parameters."
        )
    if input_spec is not None and not is_root_input:
        fields = input_spec.model_fields.items()
        parameters = [Parameter(key, field.annotation, field) for key, field in fields]
    output = hints.get("return", Any)
    if is_stream:
        output = next(iter(get_args(output)), Any) if get_origin(output) in _STREAM_TYPES else Any
    rest = input_spec, output_spec, context, lengths, variadics
    return Signature(name, tuple(parameters), output, is_stream, is_root_input, *rest)


def _hints(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    try:
        if is_return_hint_ignored(function):
            return _resolved(function, function.__annotations__.keys() - {"return"})
        return typing.get_type_hints(function, include_extras=True)
    except _UNRESOLVED as error:
        raise ConfigurationError(
            f"The type hints of {name} cannot be read: {error}. Requests are checked against them, "
            "so import what they name at the top of the module, not under TYPE_CHECKING."
        ) from None


def is_return_hint_ignored(function: Callable[..., Any]) -> bool:
    if conventions().ignores_unresolved_return_hints:
        try:
            _resolved(function, function.__annotations__.keys() & {"return"})
        except _UNRESOLVED:
            return True
    return False


def _resolved(function: Callable[..., Any], names: Iterable[str]) -> dict[str, Any]:
    some = types.SimpleNamespace(__annotations__={n: function.__annotations__[n] for n in names})
    return typing.get_type_hints(some, inspect.unwrap(function).__globals__, include_extras=True)


def _is_context(name: str, hint: Any) -> bool:
    if is_union(hint):  # As Python 3.10 also reads `ctx: Context = None`.
        return any(_is_context("", member) for member in get_args(hint))
    package = getattr(hint, "__module__", "").partition(".")[0]
    is_hinted = (package, getattr(hint, "__name__", "")) in _CONTEXT_CLASSES
    return is_hinted or (hint is Any and name in _CONTEXT_NAMES)
