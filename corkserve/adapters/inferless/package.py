"""What an app gets from `import inferless`, whether or not that package is installed."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from corkserve.exceptions import UnsupportedFeature

T = TypeVar("T")

# What the app's decorators have declared: its "request" and "response" classes, and its "config".
declared: dict[str, Any] = {}


class Cls:
    """The decorator style. The arguments choose Inferless's hardware, and mean nothing here."""

    def __init__(self, *_args: Any, **_options: Any) -> None:
        pass

    def load(self, function: T) -> T:
        vars(function)["_is_loader"] = True
        return function

    def infer(self, function: T) -> T:
        vars(function)["_is_infer"] = True
        return function


def request(cls: T) -> T:
    declared["request"] = cls
    return cls


def response(cls: T) -> T:
    declared["response"] = cls
    return cls


def config(cls: Any = None) -> Any:
    """With or without parentheses, on a pydantic class or a plain one."""
    if cls is None:
        return config
    if hasattr(cls, "model_fields"):
        fields = ((name, field) for name, field in cls.model_fields.items())
        values = {
            n: f.get_default(call_default_factory=True) for n, f in fields if not f.is_required()
        }
    else:
        public = {name: getattr(cls, name) for name in dir(cls) if not name.startswith("_")}
        values = {name: _default(value) for name, value in public.items() if not callable(value)}
    settings = {name.upper(): value for name, value in values.items() if value is not None}
    declared["config"] = settings
    os.environ.update({name: str(value) for name, value in settings.items()})  # Apps may read them.
    return cls


def _default(value: Any) -> Any:
    """A plain class, too, may give its values as `Field(default=4)`."""
    if type(value).__name__ != "FieldInfo":
        return value
    return None if value.is_required() else value.get_default(call_default_factory=True)


def method(*_args: Any, **_options: Any) -> Callable[[T], T]:
    return local_entry_point


def local_entry_point(function: T) -> T:
    return function


def call(*_args: Any, **_options: Any) -> NoReturn:
    raise UnsupportedFeature(
        "inferless.call reaches Inferless's own service, and corkserve does not provide it. "
        "Post to the other model's URL with an HTTP client."
    )


call_async = call
