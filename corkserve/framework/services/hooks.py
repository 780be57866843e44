"""Decorators for code that runs as a server starts and stops."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__corkserve_hook__"


def on_startup(method: F) -> F:
    """Run this method in each worker, after `__init__` and before the first request."""
    setattr(method, _MARK, "startup")
    return method


def on_shutdown(method: F) -> F:
    """Run this method in each worker, after the last request."""
    setattr(method, _MARK, "shutdown")
    return method


def on_deployment(function: F) -> F:
    """Run this function, which takes no `self`, once before any worker starts."""
    setattr(getattr(function, "__func__", function), _MARK, "deployment")
    return function if hasattr(function, "__func__") else cast(F, staticmethod(function))


def hook_names(cls: type, moment: str) -> list[str]:
    """In alphabetical order, which is the order in which they run."""
    members = ((name, inspect.getattr_static(cls, name, None)) for name in dir(cls))
    functions = ((name, getattr(member, "__func__", member)) for name, member in members)
    return [n for n, f in functions if inspect.isfunction(f) and getattr(f, _MARK, None) == moment]
