"""Carries the `ContextVar`s that middleware sets in the API server to the method in its worker.

A variable cannot be pickled. Both processes import the same modules, so it goes by its place there.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import operator
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from corkserve.configuration.conventions import conventions
from corkserve.runners.description import MethodDescription, RunnerDescription
from corkserve.runners.worker.batch import current_batch

SCOPE_KEY = "corkserve.context_variables"
# Their variables describe the process that they are in.
_LOCAL_PACKAGES = ("corkserve", "anyio", "sniffio")


def pack_variables() -> dict[str, bytes]:
    """The values in the current context, by each variable's place."""
    packed = {}
    for variable, value in contextvars.copy_context().items():
        if place := _place_of(variable):
            with contextlib.suppress(Exception):  # A lock or a connection stays in its process.
                packed[place] = pickle.dumps(value)
    return packed


def set_variables(scope: Mapping[str, Any]) -> None:
    """Call it in a context that only this request has."""
    for place, data in scope.get(SCOPE_KEY, {}).items():
        module, _, name = place.rpartition(":")
        operator.attrgetter(name)(importlib.import_module(module)).set(pickle.loads(data))


def with_variables(runner: RunnerDescription) -> RunnerDescription:
    """`runner`, whose methods see their request's variables. A batch has no one request."""
    if not conventions().passes_context_variables:
        return runner
    methods = {
        name: dataclasses.replace(method, bind=functools.partial(_bind, method))
        for name, method in runner.methods.items()
        if not (method.layout or method.is_internal)
    }
    return dataclasses.replace(runner, methods={**runner.methods, **methods})


def _bind(method: MethodDescription, instance: Any) -> Callable[..., Any]:
    function = method.bind(instance)

    def call(**arguments: Any) -> Any:
        if (batch := current_batch.get()) and (head := batch.http_request):
            set_variables(head.scope)
        return function(**arguments)

    def generate(**arguments: Any) -> Iterator[Any]:
        yield from call(**arguments)  # Its steps run in a context of the stream's own.

    def call_in_copy(**arguments: Any) -> Any:
        return contextvars.copy_context().run(call, **arguments)  # The thread's outlasts the call.

    return call if method.is_async else generate if method.is_stream else call_in_copy


@functools.lru_cache(maxsize=1024)
def _place_of(variable: contextvars.ContextVar[Any]) -> str | None:
    """Like "auth:user", for one at the top level of a module or of a class that is there."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in _LOCAL_PACKAGES:
            continue
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is variable:
                return f"{module_name}:{name}"
            if issubclass(type(value), type) and vars(value).get("__module__") == module_name:
                for attribute in (key for key, each in vars(value).items() if each is variable):
                    return f"{module_name}:{name}.{attribute}"
    return None
