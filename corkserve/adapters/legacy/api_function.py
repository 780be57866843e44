"""A function with `@svc.api`, as a method that takes a body and returns a response."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from typing import Any

from corkserve.adapters.legacy.descriptors.base import IODescriptor
from corkserve.adapters.legacy.descriptors.files import Multipart
from corkserve.adapters.legacy.descriptors.text import Text
from corkserve.exceptions import BadInput, ConfigurationError, InternalServerError
from corkserve.framework.application import Route
from corkserve.framework.codecs.base import Body, Codec, Response
from corkserve.framework.codecs.uploads import Upload
from corkserve.framework.context import Context
from corkserve.framework.services.calling import async_items, sync_items
from corkserve.framework.services.inspection import kind_of
from corkserve.runners.description import MethodDescription

_STREAM_HINT = re.compile(r"Generator|Iterator|Iterable")


class ApiFunction:
    """A user's function with its input and output descriptors."""

    def __init__(
        self,
        func: Callable[..., Any],
        input: IODescriptor,
        output: IODescriptor,
        name: str | None,
        doc: str | None,
        route: str | None,
    ) -> None:
        self.func = func
        self.input = input
        self.output = output
        self.name = name or func.__name__
        self.doc = doc or inspect.getdoc(func)
        self.route = "/" + (self.name if route is None else route).lstrip("/")
        self._is_async, self._is_generator = kind_of(func)
        if not self.name.isidentifier():
            raise ConfigurationError(f"An API's name must be an identifier, not {self.name!r}.")
        if not (isinstance(input, IODescriptor) and isinstance(output, IODescriptor)):
            raise ConfigurationError(
                f"The input and output of {self.name} must be descriptors from corkserve.io, such "
                f"as JSON(), not {input!r} and {output!r}. Check the import and the brackets."
            )
        if self._is_generator and not isinstance(output, Text):
            raise ConfigurationError(f"{self.name} is a generator, so its output must be Text().")
        self._context_parameter = self._find_context()

    def _find_context(self) -> str | None:
        parameters = inspect.signature(self.func).parameters
        if isinstance(self.input, Multipart):
            wanted = list(self.input.parts)
            others = [name for name in parameters if name not in wanted]
            fits = len(parameters) - len(others) == len(wanted) and all(
                name in ("ctx", "context") or "Context" in str(parameters[name].annotation)
                for name in others
            )
        else:
            wanted, others, fits = ["the body"], list(parameters)[1:], bool(parameters)
        if not fits or len(others) > 1:
            raise ConfigurationError(
                f"{self.name} must take {', '.join(wanted)} and optionally `ctx`, but it takes "
                f"({', '.join(parameters)})."
            )
        return others[0] if others else None

    def describe(self, runners_stream: bool) -> tuple[MethodDescription, Route]:
        """Return the function as a runner's method, and its route.

        A route must be known to stream before it is served. If it is not, a generator's text is
        sent whole.
        """
        is_stream = isinstance(self.output, Text) and (
            self._is_generator
            or runners_stream
            or self.output.mime_type.startswith("text/event-stream")
            or bool(_STREAM_HINT.search(str(inspect.signature(self.func).return_annotation)))
        )
        variants = ((self._call, self._call_async), (self._stream, self._stream_async))
        function: Any = variants[is_stream][self._is_async]

        def make_codec() -> Codec:
            from corkserve.adapters.legacy.codec import LegacyCodec

            return LegacyCodec(self.name, self.input, self.output, is_stream)

        return (
            MethodDescription(
                self.name, lambda _: function, self._is_async, is_stream, route=self.route
            ),
            Route(self.route, self.name, make_codec, self.doc, self._context_parameter is not None),
        )

    def _call(self, body: Body, content_type: bytes, accept: bytes) -> Response:
        result = self._invoke(body, content_type)
        is_stream = isinstance(result, AsyncIterable)
        return self._write(list(sync_items(result)) if is_stream else result, accept)

    async def _call_async(self, body: Body, content_type: bytes, accept: bytes) -> Response:
        result = await self._invoke(body, content_type)
        is_stream = isinstance(result, AsyncIterable)
        return self._write([item async for item in result] if is_stream else result, accept)

    def _stream(self, body: Body, content_type: bytes, accept: bytes) -> Iterator[Response]:
        result = self._invoke(body, content_type)
        for item in [result] if isinstance(result, str | bytes) else sync_items(result):
            yield self._write(item, accept)

    async def _stream_async(
        self, body: Body, content_type: bytes, accept: bytes
    ) -> AsyncIterator[Response]:
        result = self._invoke(body, content_type)
        result = await result if inspect.isawaitable(result) else result
        if isinstance(result, str | bytes):
            yield self._write(result, accept)
            return
        async with contextlib.aclosing(async_items(result)) as items:
            async for item in items:
                yield self._write(item, accept)

    def _invoke(self, body: Body, content_type: bytes) -> Any:
        try:
            upload = Upload(bytes(body), None, content_type.decode("latin-1"))
            value = self.input._read(upload)
        except ValueError as error:
            raise BadInput(str(error)) from None
        context = {self._context_parameter: Context()} if self._context_parameter else {}
        if isinstance(self.input, Multipart):
            return self.func(**value, **context)
        return self.func(value, *context.values())

    def _write(self, result: Any, accept: bytes) -> Response:
        try:
            return self.output._write(result, accept)
        except (ValueError, TypeError) as error:
            raise InternalServerError(
                f"The result of {self.name} does not fit its output, {self.output!r}: {error}"
            ) from error
