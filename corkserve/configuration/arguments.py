"""The arguments of a target: values that its source reads with `use_arguments`.

Those that were given are in a variable, so every process of a server has them. The `args` of the
project's build settings are their defaults.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, overload

from corkserve.configuration.build_file import is_folder_target, parse_yaml, project_build_file
from corkserve.configuration.conventions import conventions
from corkserve.configuration.environment import variable_name
from corkserve.configuration.schema import nearest
from corkserve.exceptions import ConfigurationError, InvalidArgument

if TYPE_CHECKING:
    from pydantic import BaseModel

Model = TypeVar("Model", bound="BaseModel")

_unread: set[str] | None = None  # None until `use_arguments` is called.
_fields: set[str] = set()  # Of the models that it was given.


@overload
def use_arguments(model: type[Model]) -> Model: ...
@overload
def use_arguments(model: None = None) -> SimpleNamespace: ...
def use_arguments(model: type[BaseModel] | None = None) -> Any:
    """The values of `--arg` and `--arg-file`, validated by a pydantic model if one is given."""
    global _unread
    values = current_arguments()
    if model is None:
        _unread = set()
        return _Arguments(**values)
    from pydantic import ValidationError

    try:
        arguments = model.model_validate(values)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc'])) or 'all'}: {e['msg']}" for e in error.errors())
        raise InvalidArgument(
            f"The arguments do not fit {model.__name__}. {'. '.join(faults)}. Give each with "
            "--arg NAME=VALUE, or in an --arg-file."
        ) from None
    for name, field in model.model_fields.items():
        _fields.update(_names_of(field.validation_alias or name))
    read = {*(arguments.model_extra or ()), *model.model_fields, *_fields}
    _unread = (set(values) if _unread is None else _unread) - read
    return arguments


def _names_of(alias: Any) -> list[str]:
    """The arguments that a field reads, by a name, an `AliasPath` or `AliasChoices`."""
    choices = getattr(alias, "choices", [alias])
    return [each if isinstance(each, str) else each.path[0] for each in choices]


class _Arguments(SimpleNamespace):
    """Arguments as attributes, with advice for one that is missing."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"There is no argument {name!r}. Give it with --arg {name}=VALUE.")


def current_arguments() -> dict[str, Any]:
    """The given arguments over their defaults, as plain JSON values."""
    found = project_build_file() if _reads_defaults() else None
    defaults = checked(found.settings.get("args"), f"`args` in {found.path}") if found else {}
    return defaults | given_arguments()


def _reads_defaults() -> bool:
    return is_folder_target() or not conventions().reads_args_only_for_folder


def given_arguments() -> dict[str, Any]:
    if (name := variable_name("ARGUMENTS")) is None:
        return {}
    try:
        return checked(json.loads(os.environ[name].lstrip("\ufeff")), name)
    except ValueError:
        raise ConfigurationError(f'{name} must be JSON like {{"size": 2}}.') from None


def give_arguments(values: Mapping[str, Any]) -> None:
    """Add to the given arguments, for this process and for those that it starts."""
    os.environ.update(as_variable(given_arguments() | dict(values)))


def as_variable(values: Mapping[str, Any]) -> dict[str, str]:
    """The environment that gives another process these arguments."""
    return {"CORKSERVE_ARGUMENTS": json.dumps(values)} if values else {}


def read_argument_file(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    try:  # YAML would refuse JSON's tabs, and take 1e-5 for text.
        values = json.loads(data)
    except ValueError:
        values = parse_yaml(data, path)
    return checked(values, str(path))


def checked(values: Any, source: str) -> dict[str, Any]:
    """`values` as every process will read them, so a date is its text."""
    values = {} if values is None else values
    if not (isinstance(values, Mapping) and all(isinstance(name, str) for name in values)):
        raise ConfigurationError(f"{source} must hold names and their values, such as `size: 2`.")
    try:
        return dict(json.loads(json.dumps(dict(values), default=str)))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"{source} holds what JSON cannot: {error}.") from None


def notices() -> list[str]:
    """Names the arguments that have no effect, such as one that may be misspelt."""
    if _unread is None:
        return []
    return [*_unused_defaults_notices(), *map(_unread_notice, sorted(_unread))]


def _unused_defaults_notices() -> Iterator[str]:
    found = None if _reads_defaults() else project_build_file()
    written = found.settings.get("args") if found else None
    if found and isinstance(written, Mapping) and written.keys() - given_arguments().keys():
        yield (
            f"The `args` in {found.path} have no effect, as in BentoML, since the target is a "
            "module. Name that file's folder as the target to use them."
        )


def _unread_notice(name: str) -> str:
    near, known = nearest(name, _fields), ", ".join(sorted(_fields)) or "none"
    advice = f"Did you mean {near}?" if near else f"It reads {known}."
    return f"The argument {name} has no effect, since the source does not read it. {advice}"
