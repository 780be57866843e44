"""What `@api` leaves on the class: the function, its options, and how it is called."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from corkserve.exceptions import ConfigurationError
from corkserve.framework.services.coercion import Coerce, coercer
from corkserve.framework.services.inspection import Inspection, default_of, inspect_method
from corkserve.framework.services.layout import RowOptions, row_layout
from corkserve.framework.signature import EMPTY
from corkserve.runners.description import MethodDescription, RowLayout
from corkserve.runners.rows.batcher import Batcher

Arguments = dict[str, Any]


class ApiMethod:
    def __init__(
        self,
        function: Callable[..., Any],
        label: str,
        *,
        route: str | None,
        input_spec: Any,
        output_spec: Any,
        rows: RowOptions | None,
        batching: Mapping[str, Any],
        warmup: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None,
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__
        self.label = label
        self.batchable = rows is not None
        # A plain decorator round a coroutine or a generator hides its kind, but not from `unwrap`.
        layers = function, inspect.unwrap(function)
        is_async_stream = any(map(inspect.isasyncgenfunction, layers))
        self.is_stream = is_async_stream or any(map(inspect.isgeneratorfunction, layers))
        self.is_async = is_async_stream or any(map(inspect.iscoroutinefunction, layers))
        self.is_task = False
        self._route = route
        self._specs = input_spec, output_spec
        self._rows = rows
        self._batching = batching
        self._warmup = warmup

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        from corkserve.framework.services.calling import own_method

        return own_method(self, instance)

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.bind(instance)(**self.arguments(args, kwargs))

    @property
    def route(self) -> str:
        return self._route or f"/{self.name}"

    @functools.cached_property
    def inspection(self) -> Inspection:
        # Not at decoration: a hint may name a class that the module defines further down.
        return inspect_method(self.label, self.function, self.is_stream, *self._specs)

    @functools.cached_property
    def layout(self) -> RowLayout | None:
        if self._rows is not None:
            return row_layout(self.inspection, self._rows)
        if self.inspection.lengths_parameter is not None:
            raise ConfigurationError(f"{self.label} takes corkserve.Lengths but is not batchable.")
        return None

    @functools.cached_property
    def bound_signature(self) -> inspect.Signature:
        return inspect.signature(functools.partial(self.function, None))

    @functools.cached_property
    def coercers(self) -> list[tuple[str, Coerce]]:
        """For the parameters that may be passed as plain data."""
        found = (
            (each.name, coercer(each.annotation, f"`{each.name}` of {self.label}"))
            for each in self.inspection.signature.parameters
        )
        return [(name, coerce) for name, coerce in found if coerce is not None]

    def describe(self, route: str) -> MethodDescription:
        return MethodDescription(
            self.name,
            self.bind,
            self.is_async,
            self.is_stream,
            self.layout,
            self._batching,
            None if self._warmup is None else self._warmup_arguments,
            route,
        )

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        """A Python call's arguments by name, in order and with defaults, as a codec gives them."""
        inspection = self.inspection
        parameters = inspection.signature.parameters
        if len(args) > len(parameters):
            raise TypeError(f"{self.label}() takes {len(parameters)} arguments, not {len(args)}")
        arguments = {each.name: value for each, value in zip(parameters, args, strict=False)}
        unused = dict(kwargs)
        for each in parameters[len(args) :]:
            value = unused.pop(each.name) if each.name in unused else default_of(each)
            if value is EMPTY:
                raise TypeError(f"{self.label}() is missing its argument {each.name!r}")
            arguments[each.name] = value
        for name in unused.keys() - {inspection.context_parameter, inspection.lengths_parameter}:
            raise TypeError(f"{self.label}() got an unexpected or repeated argument {name!r}")
        return arguments | unused

    def bind(self, instance: Any) -> Callable[..., Any]:
        """The function itself, taking `arguments` by keyword. It adds what callers leave out."""
        function = self.function.__get__(instance)
        inspection = self.inspection
        context, lengths = inspection.context_parameter, inspection.lengths_parameter
        if not (context or lengths or inspection.positional_only):
            return function  # type: ignore[no-any-return]

        def call(**arguments: Any) -> Any:
            if context and context not in arguments:
                from corkserve.framework.context import Context

                arguments[context] = Context()
            if lengths and lengths not in arguments:  # Called directly, so nothing is padded.
                assert self.layout is not None
                arguments = Batcher(self.label, self.layout).merge([arguments])
            positional = [arguments.pop(name) for name in inspection.positional_only]
            return function(*positional, **arguments)

        return call

    def _warmup_arguments(self) -> Arguments:
        given = self._warmup() if callable(self._warmup) else copy.deepcopy(self._warmup)
        try:
            return self.arguments((), given or {})
        except TypeError as error:
            raise ConfigurationError(f"warmup does not fit the method: {error}.") from None
