"""`Runnable`: a class whose marked methods run in a runner's workers."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from corkserve.exceptions import ConfigurationError
from corkserve.framework.services.api import batch_dims
from corkserve.framework.services.inspection import kind_of, members_of
from corkserve.runners.description import MethodDescription, RowLayout

F = TypeVar("F", bound=Callable[..., Any])
Arguments = dict[str, Any]
_Kind = inspect.Parameter


class RunnableMethod:
    """A marked method. Arguments are sent by name, so `f(a, b=c)` batches with `f(a, c)`."""

    def __init__(self, function: Callable[..., Any], layout: RowLayout | None) -> None:
        self.function = function
        self.layout = layout
        self.is_async, self.is_stream = kind_of(function)
        positional = (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)
        parameters = inspect.signature(function).parameters.values()
        self._positional = [each.name for each in parameters if each.kind in positional][1:]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self.function, instance)

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(instance, *args, **kwargs)

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        """Defaults are left out: one that is a list would be taken for rows."""
        named = {self.position_name(index): value for index, value in enumerate(args)}
        for name in named.keys() & kwargs.keys():
            raise TypeError(f"{self.function.__qualname__}() got two values for {name!r}")
        named.update(kwargs)
        return named if len(named) < 2 else {name: named[name] for name in sorted(named)}

    def bind(self, instance: Any) -> Callable[..., Any]:
        def call(**arguments: Any) -> Any:
            names = map(self.position_name, itertools.count())
            args = [*map(arguments.pop, itertools.takewhile(arguments.__contains__, names))]
            return self.function(instance, *args, **arguments)

        return call

    def position_name(self, index: int) -> str:
        return self._positional[index] if index < len(self._positional) else f"#{index + 1}"

    def describe(self, name: str, batching: Mapping[str, Any]) -> MethodDescription:
        return MethodDescription(
            name,
            self.bind,
            self.is_async,
            self.is_stream,
            layout=self.layout,
            batching=batching,
            route="/" if name == "__call__" else None,
        )


class Runnable:
    """Subclass it, load the model in `__init__`, and mark methods with `@Runnable.method`."""

    SUPPORTED_RESOURCES: Sequence[str] = ("cpu",)  # And "nvidia.com/gpu".
    # True: one worker uses all the CPUs. False: there is a one-thread worker for each CPU.
    SUPPORTS_CPU_MULTI_THREADING: bool = True

    @overload
    @staticmethod
    def method(
        meth: F,
        *,
        batchable: bool = False,
        batch_dim: int | tuple[int, int] = 0,
        input_spec: Any = None,
        output_spec: Any = None,
    ) -> F: ...
    @overload
    @staticmethod
    def method(
        *,
        batchable: bool = False,
        batch_dim: int | tuple[int, int] = 0,
        input_spec: Any = None,
        output_spec: Any = None,
    ) -> Callable[[F], F]: ...
    @staticmethod
    def method(
        meth: Callable[..., Any] | None = None,
        *,
        batchable: bool = False,
        batch_dim: int | tuple[int, int] = 0,
        input_spec: Any = None,  # BentoML takes these two, and never reads them.
        output_spec: Any = None,
    ) -> Any:
        """With `batchable=True`, every argument that holds rows is merged along `batch_dim`."""
        if meth is None:
            return functools.partial(Runnable.method, batchable=batchable, batch_dim=batch_dim)
        if not callable(meth) or isinstance(meth, staticmethod):
            raise ConfigurationError(
                "@Runnable.method goes on a method that takes `self`, and its options go by "
                f"keyword: {meth!r}."
            )
        dims = batch_dims(getattr(meth, "__qualname__", repr(meth)), batch_dim)
        return RunnableMethod(meth, RowLayout(None, *dims) if batchable else None)

    @classmethod
    def add_method(cls, method: Callable[..., Any], name: str, **options: Any) -> None:
        """The same as `Runnable.method`, for a class that is already defined."""
        setattr(cls, name, Runnable.method(method, **options))


def methods_of(cls: type) -> dict[str, RunnableMethod]:
    return {
        name: each for name, each in members_of(cls).items() if isinstance(each, RunnableMethod)
    }
