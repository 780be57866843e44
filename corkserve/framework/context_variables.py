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
from types import ModuleType
from typing import TYPE_CHECKING, Any

from corkserve.configuration.conventions import conventions
from corkserve.framework.scopes import VARIABLES_KEY
from corkserve.runners.description import MethodDescription, RunnerDescription
from corkserve.runners.worker.batch import current_batch

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

# Their variables describe the process that they are in.
_LOCAL_PACKAGES = ("corkserve", "anyio", "sniffio")


@dataclasses.dataclass
class VariablesMiddleware:
    """Comes behind the user's middleware, and puts the variables that it has set in the scope."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if packed := _pack_variables():
            scope[VARIABLES_KEY] = packed
        await self.app(scope, receive, send)


def _pack_variables() -> dict[str, bytes]:
    """The values in the current context, by each variable's place."""
    packed = {}
    for variable, value in contextvars.copy_context().items():
        if place := _places(len(sys.modules)).get(variable):
            with contextlib.suppress(Exception):  # A lock or a connection stays in its process.
                packed[place] = pickle.dumps(value)
    return packed


def set_variables(scope: Mapping[str, Any]) -> None:
    """Call it in a context that only this request has."""
    for place, data in scope.get(VARIABLES_KEY, {}).items():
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


@functools.lru_cache(maxsize=1)
def _places(_module_count: int) -> dict[contextvars.ContextVar[Any], str]:
    """Like "auth:user", for each one at the top level of a module or of a class that is there."""
    places: dict[contextvars.ContextVar[Any], str] = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] not in _LOCAL_PACKAGES:
            for name, value in _attributes(module, module_name):
                if type(value) is contextvars.ContextVar:
                    places.setdefault(value, f"{module_name}:{name}")
    return places


def _attributes(module: object, module_name: str) -> Iterator[tuple[str, object]]:
    """Asks no object anything, since a lazy module or a proxy would do its work."""
    if issubclass(type(module), ModuleType):
        for name, value in list(object.__getattribute__(module, "__dict__").items()):
            yield name, value
            if issubclass(type(value), type) and vars(value).get("__module__") == module_name:
                yield from ((f"{name}.{key}", each) for key, each in list(vars(value).items()))
