"""What `@api` leaves on the class: the function, its options, and how it is called."""

from __future__ import annotations

import copy
import functools
import inspect
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from corkserve.configuration.conventions import conventions
from corkserve.exceptions import ConfigurationError
from corkserve.framework.codecs.base import Codec
from corkserve.framework.services.coercion import Coerce, coercer
from corkserve.framework.services.inspection import (
    Arguments,
    inspect_method,
    is_return_hint_ignored,
    kind_of,
)
from corkserve.framework.services.row_layout import row_layout, unmarked_arrays
from corkserve.framework.signature import EMPTY, Signature, default_of
from corkserve.runners.description import MethodDescription, RowLayout
from corkserve.runners.rows.collator import Collator


class ApiMethod:
    """A method with `@api`. On an instance, it gives a function that can join a batch."""

    def __init__(
        self,
        function: Callable[..., Any],
        label: str,
        *,
        rows: RowLayout | None,  # As far as `@api` can tell, before the hints are read.
        batching: Mapping[str, Any],
        route: str | None = None,
        input_spec: Any = None,
        output_spec: Any = None,
        warmup: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
        ignored_arguments: Mapping[str, str] = {},  # arguments of @api, each with advice
        is_task: bool = False,
        is_private: bool = False,
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__
        self.label = label
        self.batchable = rows is not None
        self.is_async, self.is_stream = kind_of(function)
        # As in BentoML, a plain function streams if it is hinted to return a generator.
        kind = _hinted_generator(inspect.unwrap(function))
        self._returns_stream = not self.is_stream and kind is not None
        if self._returns_stream:
            self.is_stream, self.is_async = True, self.is_async or kind == "AsyncGenerator"
        self.is_task = is_task
        self.is_private = is_private
        self.validates_calls = conventions().validates_calls
        self._ignored_arguments = ignored_arguments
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
        from corkserve.framework.services.calling import own_method  # It imports the worker.

        return own_method(self, instance)

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.bind(instance)(**self.arguments(args, kwargs))

    @property
    def route(self) -> str:
        return self._route or f"/{self.name}"

    @functools.cached_property
    def signature(self) -> Signature:
        # This waits until first use, since a hint may name a class that is defined further down.
        return inspect_method(self.label, self.function, self.is_stream, *self._specs)

    @functools.cached_property
    def layout(self) -> RowLayout | None:
        if self._rows is not None:
            return row_layout(self.signature, self._rows)
        if self.signature.lengths_parameter is not None:
            raise ConfigurationError(f"{self.label} takes corkserve.Lengths but is not batchable.")
        return None

    @functools.cached_property
    def bound_signature(self) -> inspect.Signature:
        return inspect.signature(functools.partial(self.function, None))

    @functools.cached_property
    def coercers(self) -> list[tuple[str, Coerce]]:
        """A converter for each parameter whose value may be passed as plain data."""
        found = (
            (each.name, coercer(each.annotation, f"`{each.name}` of {self.label}"))
            for each in self.signature.parameters
        )
        return [(name, coerce) for name, coerce in found if coerce is not None]

    def make_codec(self) -> Codec:
        from corkserve.framework.codecs.typed import TypedCodec

        is_batched = self.layout is not None and self.layout.input_dim == 0
        return TypedCodec(self.signature, is_batched=is_batched)

    def notices(self) -> Iterator[str]:
        """Describes each declaration that is allowed, but is probably a mistake."""
        if self.batchable:
            for name in unmarked_arrays(self.signature):
                yield (
                    f"`{name}` of {self.label} is an option: it is never merged or split, and "
                    "requests share a batch only if it is equal. If it holds one row for each "
                    "input, annotate it corkserve.Batched."
                )
        if self._specs[1] is None and is_return_hint_ignored(self.function):
            yield (
                f"The return hint of {self.label} names something that its module does not have, "
                "so results are sent unchecked. Import it at the top of the module."
            )
        if self.is_task and self.is_stream:
            yield f"{self.label} streams, so it can be called but not submitted as a task."
        for key, advice in self._ignored_arguments.items():
            yield f"On {self.label}, {key} does nothing. {advice}"

    def describe(
        self, route: str, calls: frozenset[tuple[str, str]] = frozenset()
    ) -> MethodDescription:
        return MethodDescription(
            self.name,
            self.bind,
            self.is_async,
            self.is_stream,
            layout=self.layout,
            batching=self._batching,
            warmup=None if self._warmup is None else self._warmup_arguments,
            route=route,
            is_private=self.is_private,
            is_task=self.is_task and not self.is_stream,
            calls=calls,
        )

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        """A Python call's arguments by name, in order and with defaults, as a codec gives them."""
        signature = self.signature
        if signature.variadics:
            from corkserve.framework.services.variadics import gather

            args, kwargs = gather(signature, args, kwargs)
        parameters = signature.parameters
        if len(args) > len(parameters):
            raise TypeError(f"{self.label}() takes {len(parameters)} arguments, not {len(args)}")
        arguments = {each.name: value for each, value in zip(parameters, args, strict=False)}
        unused = dict(kwargs)
        for each in parameters[len(args) :]:
            value = unused.pop(each.name) if each.name in unused else default_of(each.default)
            if value is EMPTY:
                raise TypeError(f"{self.label}() is missing its argument {each.name!r}")
            arguments[each.name] = value
        for name in unused.keys() - {signature.context_parameter, signature.lengths_parameter}:
            raise TypeError(f"{self.label}() got an unexpected or repeated argument {name!r}")
        return arguments | unused

    def bind(self, instance: Any) -> Callable[..., Any]:
        """The function itself, taking `arguments` by keyword. It adds what callers leave out."""
        function, signature = self.function.__get__(instance), self.signature
        if signature.variadics:
            from corkserve.framework.services.variadics import taking_fields

            function = taking_fields(self.function, instance, signature)
        if self._returns_stream:
            function = (_as_async_generator if self.is_async else _as_generator)(function)
        if most := self._batching.get("max_sequences"):
            from corkserve.framework.services.sequences import with_own_slot  # As in `__get__`.

            key = id(instance), self.name
            function = with_own_slot(function, key, self.label, int(most), self.is_async)
        context, lengths = signature.context_parameter, signature.lengths_parameter
        if not (context or lengths or signature.is_root_input):
            return function  # type: ignore[no-any-return]

        def call(**arguments: Any) -> Any:
            if context and context not in arguments:
                from corkserve.framework.context import Context

                arguments[context] = Context()
            if lengths and lengths not in arguments:  # Called directly, so nothing is padded.
                assert self.layout is not None
                arguments = Collator(self.label, self.layout).merge([arguments])
            body = [arguments.pop(signature.parameters[0].name)] if signature.is_root_input else []
            return function(*body, **arguments)

        return call

    def _warmup_arguments(self) -> Arguments:
        given = self._warmup() if callable(self._warmup) else copy.deepcopy(self._warmup)
        try:
            return self.arguments((), given or {})
        except TypeError as error:
            raise ConfigurationError(f"warmup does not fit the method: {error}.") from None


def _hinted_generator(function: Callable[..., Any]) -> str | None:
    # Reads the hint's text, since hints cannot be resolved when a method is decorated.
    hint = str(function.__annotations__.get("return", ""))
    found = re.match(r"(?:[\w.]+\.)?((?:Async)?Generator)\[", hint)
    return found[1] if found else None


def _as_generator(function: Callable[..., Any]) -> Callable[..., Any]:
    def generate(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from function(*args, **kwargs)

    return generate


def _as_async_generator(function: Callable[..., Any]) -> Callable[..., Any]:
    async def generate(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        items = function(*args, **kwargs)
        items = await items if inspect.isawaitable(items) else items
        if hasattr(items, "__aiter__"):
            async for item in items:
                yield item
        else:
            for item in items:
                yield item

    return generate
