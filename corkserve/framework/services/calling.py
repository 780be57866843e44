"""Lets Python code call API methods: on a dependency, on `self`, or on a plain instance.

All three go through a `Channel`, so the sync, async and streaming forms are written once.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
    Mapping,
)
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from corkserve.configuration.conventions import conventions
from corkserve.exceptions import StateException, UnsupportedFeature
from corkserve.framework.services.coercion import Coerce
from corkserve.framework.services.inspection import Arguments, member_of
from corkserve.framework.signature import Signature
from corkserve.framework.task_paths import with_task_calls
from corkserve.observability.logs import log
from corkserve.runners.worker.batch import current_batch
from corkserve.runners.worker.current import current_worker
from corkserve.runners.worker.steps import Steps
from corkserve.runners.worker.user_loop import is_on_user_loop

_EXHAUSTED: Any = object()


class Method(Protocol):
    """What this module needs from an `ApiMethod`."""

    name: str
    label: str
    batchable: bool
    is_async: bool
    is_stream: bool
    is_task: bool
    validates_calls: bool

    @property
    def signature(self) -> Signature: ...
    @property
    def bound_signature(self) -> inspect.Signature: ...
    @property
    def coercers(self) -> list[tuple[str, Coerce]]: ...
    def make_codec(self) -> Any: ...
    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments: ...

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def __hash__(self) -> int: ...


class Channel(Protocol):
    """Sends requests to a service's methods, with the arguments that `capture` returned."""

    def capture(self, method: str, arguments: Arguments) -> Any:
        """Keeps the arguments as they are now, since the caller may reuse its buffers."""

    def call(self, method: str, arguments: Any) -> Any: ...
    async def call_async(self, method: str, arguments: Any) -> Any: ...
    def stream(self, method: str, arguments: Any) -> Iterator[Any]: ...
    def stream_async(self, method: str, arguments: Any) -> AsyncIterator[Any]: ...


class LocalChannel:
    """Runs an instance's methods in this process. Each has `bind` and `is_async`."""

    def __init__(self, instance: Any, methods: Mapping[str, Any]) -> None:
        self._instance = instance
        self._methods = methods

    def capture(self, method: str, arguments: Arguments) -> Arguments:
        return arguments  # As in any Python call.

    def call(self, method: str, arguments: Arguments) -> Any:
        if not self._methods[method].is_async:
            return self._invoke(method, arguments)
        with _LoopThread() as loop:
            return loop.wait_for(self._invoke(method, arguments))

    async def call_async(self, method: str, arguments: Arguments) -> Any:
        if self._methods[method].is_async:
            return await self._invoke(method, arguments)
        return await asyncio.to_thread(self._invoke, method, arguments)

    def stream(self, method: str, arguments: Arguments) -> Iterator[Any]:
        return sync_items(self._invoke(method, arguments))

    def stream_async(self, method: str, arguments: Arguments) -> AsyncIterator[Any]:
        return async_items(self._invoke(method, arguments))

    def _invoke(self, method: str, arguments: Arguments) -> Any:
        return self._methods[method].bind(self._instance)(**arguments)


def sync_items(items: Any) -> Iterator[Any]:
    """Lets sync code read either kind of stream."""
    if not isinstance(items, AsyncIterable):
        yield from items
        return
    items = async_items(items)
    with _LoopThread() as loop:
        try:
            while (item := loop.wait_for(anext(items, _EXHAUSTED))) is not _EXHAUSTED:
                yield item
        finally:
            loop.wait_for(items.aclose())


async def async_items(items: Any) -> AsyncGenerator[Any, None]:
    """Lets async code read either kind of stream. An async generator is closed with it."""
    if not isinstance(items, AsyncIterable):
        items = iter(items)
        while (item := await asyncio.to_thread(next, items, _EXHAUSTED)) is not _EXHAUSTED:
            yield item
        return
    try:
        async for item in items:
            yield item
    finally:
        if inspect.isasyncgen(items):
            await items.aclose()


class _LoopThread(ThreadPoolExecutor):
    """An event loop on a thread of its own, since the caller's thread may be running one."""

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._loop = asyncio.new_event_loop()

    def wait_for(self, awaitable: Any) -> Any:
        run = contextvars.copy_context().run
        return self.submit(run, self._loop.run_until_complete, awaitable).result()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        self._loop.close()


class _AsyncCall(functools.partial[Any]):
    """Passes for an `async def`, but calls `start` at once, and not when it is first awaited.

    By then, as under `gather` or `create_task`, another caller may have overwritten the arguments.
    """

    start: Callable[..., Awaitable[Any]]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.start(*args, **kwargs)
        except Exception as error:
            return self.func(error)


async def _raise(error: Exception) -> None:
    raise error


def caller(method: Method, channel: Channel, is_async: bool) -> Callable[..., Any]:
    """A sync or async function with the method's parameters, which calls it over `channel`."""
    name = method.name
    send: Callable[[str, Any], Any]
    if method.is_stream:
        send = channel.stream_async if is_async else channel.stream
    else:
        send = channel.call_async if is_async else channel.call

    def call(*args: Any, **kwargs: Any) -> Any:
        named = method.arguments(args, kwargs)
        if not isinstance(channel, LocalChannel):  # The callee makes a context of its own.
            named.pop(method.signature.context_parameter or "", None)
            for parameter, coerce in method.coercers:
                named[parameter] = coerce(named[parameter])
        return send(name, channel.capture(name, named))

    return _in_place_of(method, call, is_async)


def dependency_caller(method: Method, channel: Channel, is_async: bool) -> Callable[..., Any]:
    """As `caller`, for another service's method."""
    call = caller(method, channel, is_async)
    if method.validates_calls:
        return _in_place_of(method, _validating(method, call, is_async), is_async)
    return call


def _validating(method: Method, call: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    from corkserve.framework.services.validation import validator_of

    validator = validator_of(method)

    async def result_of(reply: Awaitable[Any]) -> Any:
        return validator.result(await reply)

    def validate_and_call(*args: Any, **kwargs: Any) -> Any:
        named = method.arguments(args, validator.without_extras(kwargs))
        reply = call(**validator.convert(named))
        return result_of(reply) if is_async and not method.is_stream else validator.result(reply)

    return validate_and_call


def _in_place_of(method: Method, call: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """`call`, with the method's name and signature, and passing for an `async def` if need be."""
    function: Any = call
    if is_async and not method.is_stream:
        function = _AsyncCall(_raise)
        function.start = call
    function.__name__, function.__doc__ = method.name, method.__doc__
    function.__signature__ = method.bound_signature
    return function  # type: ignore[no-any-return]


def own_method(method: Method, instance: Any, is_async: bool | None = None) -> Any:
    """Gives `instance.method`. In a server, a batchable one joins the other callers' batch."""
    wants_async = method.is_async if is_async is None else is_async
    direct = functools.partial(method, instance)

    # The channel is chosen each time, since the function may be kept, or used on another thread.
    def call(*args: Any, **kwargs: Any) -> Any:
        channel = _own_channel(method, instance, wants_async)
        if isinstance(channel, Steps):
            return _take_step(method, channel, wants_async, args, kwargs)
        if channel is None and wants_async == method.is_async:
            return direct(*args, **kwargs)
        channel = channel or LocalChannel(instance, {method.name: method})
        return caller(method, channel, wants_async)(*args, **kwargs)

    is_validated = method.validates_calls and current_worker() is not None
    checked = _validating(method, call, wants_async) if is_validated else call
    function: Any = _in_place_of(method, checked, wants_async)
    function.local = direct
    if method.is_task:
        with_task_calls(function, lambda: stored_tasks(method, wants_async))
    return function


def stored_tasks(method: Method, is_async: bool, runner_name: str | None = None) -> Any:
    """The `TaskCalls` of a dependency's method, or of one of this worker's own."""
    if (worker := current_worker()) is None or method.is_stream:
        raise StateException(
            f"{method.label} can be submitted only in a server, or under to_asgi(), and only if it "
            "does not stream. Call it instead.",
            error_code=500,
        )
    from corkserve.framework.tasks.in_worker import tasks_of

    return tasks_of(worker, runner_name or worker.runner.name, method).calls(is_async)


def _take_step(
    method: Method, steps: Steps, is_async: bool, args: tuple[Any, ...], kwargs: Arguments
) -> Any:
    arguments = steps.capture(method.name, method.arguments(args, kwargs))
    return (steps.call_async if is_async else steps.call)(method.name, arguments)


def _own_channel(method: Method, instance: Any, is_async: bool) -> Channel | Steps | None:
    worker, batch = current_worker(), current_batch.get()
    own = worker.downstream(worker.runner.name) if worker else None
    needs_no_slot = is_async or (own.has_slot(batch) if own and batch else not is_on_user_loop())
    is_queued = method.batchable or (own is not None and own.runs_sequences(method.name))
    if is_async == method.is_async and not is_queued and needs_no_slot:
        return None  # Nothing to merge, and nothing to wait for.
    if not is_async and (method.is_async or method.is_stream) and _is_on_event_loop():
        return None  # It would block the very loop that has to run it.
    if worker is None or worker.instance is not instance or not worker.is_serving:
        return None
    is_overridden = member_of(type(instance), method.name) is not method
    is_recursive = batch is not None and batch.method.name == method.name
    if is_overridden or is_recursive:
        return None
    if not is_async and _is_on_event_loop():
        _warn_of_blocking(method.label, method.name)
    is_of_sequence = batch is not None and batch.is_sequence
    return (
        steps if is_of_sequence and (steps := worker.steps) and steps.is_step(method.name) else own
    )


@functools.cache  # Once for each method.
def _warn_of_blocking(label: str, name: str) -> None:
    log.warning(
        "%s was called from async code, and holds up every async method while it waits for its "
        "turn. Use `await self.to_async.%s(...)`.",
        label,
        name,
    )


def _is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Methods:
    """An object with a service's API methods as attributes: `.to_async`, or a dependency."""

    def __init__(
        self,
        service_name: str,
        methods: Mapping[str, Method],
        make: Callable[[Method, bool], Callable[..., Any]],
        is_async: bool | None = None,
    ) -> None:
        self.__parts = service_name, methods, make
        self.__is_async = is_async  # None: as each method is written.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_Methods__"):  # `copy` and `pickle` ask before `__init__` has run.
            raise AttributeError(name)
        service_name, methods, make = self.__parts
        if name in ("to_async", "to_sync"):
            found: Any = Methods(service_name, methods, make, name == "to_async")
        elif name in methods:
            method = methods[name]
            found = make(method, method.is_async if self.__is_async is None else self.__is_async)
        elif name == "client_url" and conventions().has_service_object:
            raise UnsupportedFeature(
                f"BentoML's client_url is not supported: {service_name} has no HTTP routes here. "
                "Call its API methods."
            )
        else:
            raise AttributeError(
                f"{service_name} has no API method {name!r}. Only methods with @api can be called "
                f"this way: {', '.join(methods) or 'it has none'}."
            )
        setattr(self, name, found)
        return found
