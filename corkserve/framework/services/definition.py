"""A decorated class, and its lowering to the runner description that everything else works from."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Iterator
from typing import Any, TypeVar

from corkserve.exceptions import ConfigurationError
from corkserve.framework.application import Application, Route
from corkserve.framework.codecs.base import Codec
from corkserve.framework.services.dependencies import Dependency
from corkserve.framework.services.hooks import hook_names
from corkserve.framework.services.method import ApiMethod
from corkserve.runners.description import RunnerDescription

T = TypeVar("T")


class ServiceDefinition:
    def __init__(
        self,
        cls: type,
        *,
        name: str | None = None,
        description: str | None = None,
        path_prefix: str | None = None,
        **config: Any,
    ) -> None:
        self.inner = cls
        self.name = cls.__name__ if name is None else name
        self.config = config
        self._description = description or (cls.__doc__ and inspect.cleandoc(cls.__doc__))
        self._prefix = "/".join(["", *filter(None, (path_prefix or "").split("/"))])
        self._runner: RunnerDescription | None = None
        if not (isinstance(self.name, str) and self.name.isprintable() and self.name.strip()):
            raise ConfigurationError(f"The name of {cls.__name__} must be one line of text.")
        self._check_constructor()

    @property
    def apis(self) -> dict[str, ApiMethod]:
        return self._members(ApiMethod)

    @property
    def dependencies(self) -> dict[str, Dependency]:
        return self._members(Dependency)

    def application(self) -> Application:
        entry = self.runner()
        routes = [
            Route(
                self._prefix + method.route,
                name,
                functools.partial(_make_codec, method),
                inspect.getdoc(method.function),
                method.inspection.context_parameter is not None and not method.batchable,
            )
            for name, method in self.apis.items()
        ]
        hooks = [
            getattr(each.inner, name)
            for each in dict.fromkeys(self._with_dependencies())
            for name in hook_names(each.inner, "deployment")
        ]
        return Application(entry, routes, self._description, hooks)

    def runner(self, callers: tuple[ServiceDefinition, ...] = ()) -> RunnerDescription:
        if self in callers:
            cycle = " -> ".join(each.name for each in (*callers[callers.index(self) :], self))
            raise ConfigurationError(
                f"Services depend on each other in a cycle: {cycle}. Remove one depends()."
            )
        if self._runner is None:
            self._runner = RunnerDescription(
                self.name,
                self.inner,
                {name: m.describe(self._prefix + m.route) for name, m in self.apis.items()},
                self.config,
                dependencies=[each.runner((*callers, self)) for each in self._direct()],
                on_startup=[*map(operator.methodcaller, hook_names(self.inner, "startup"))],
                on_shutdown=[*map(operator.methodcaller, hook_names(self.inner, "shutdown"))],
            )
        return self._runner

    def _direct(self) -> list[ServiceDefinition]:
        return list(dict.fromkeys(each.on.__corkserve__ for each in self.dependencies.values()))

    def _with_dependencies(self) -> Iterator[ServiceDefinition]:
        for each in self._direct():
            yield from each._with_dependencies()
        yield self

    def _members(self, kind: type[T]) -> dict[str, T]:
        members: dict[str, Any] = {}
        for base in reversed(self.inner.__mro__):
            members.update(vars(base))
        return {name: member for name, member in members.items() if isinstance(member, kind)}

    def _check_constructor(self) -> None:
        try:
            inspect.signature(self.inner).bind()
        except TypeError as error:
            raise ConfigurationError(
                f"Workers build {self.name} with no arguments, but its __init__ is {error}. Give "
                "each parameter a default."
            ) from None
        except ValueError:  # A built-in base class, whose signature cannot be read.
            pass


def _make_codec(method: ApiMethod) -> Codec:
    from corkserve.framework.codecs.typed import TypedCodec

    return TypedCodec(method.inspection.signature)
