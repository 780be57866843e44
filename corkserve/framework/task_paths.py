"""The routes and the attributes that a task adds to a method, with nothing imported for them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

TASK_CALLS = ("submit", "task", "get_status", "get", "cancel", "retry")
_VERBS = {"submit": "POST", "status": "GET", "get": "GET", "retry": "POST", "cancel": "PUT"}


def task_paths(method_path: str) -> dict[str, tuple[str, str]]:
    """Each action's HTTP method and path."""
    return {name: (verb, f"{method_path.rstrip('/')}/{name}") for name, verb in _VERBS.items()}


def with_task_calls(function: Any, find_calls: Callable[[], Any]) -> Any:
    """Give `function` the attributes of a `TaskCalls`, which is looked for when one is called."""

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(find_calls(), name)(*args, **kwargs)

    for name in TASK_CALLS:
        setattr(function, name, functools.partial(call, name))
    return function
