"""Calls that users' code makes to a runner: to a dependency, or to its own batchable methods.

They start on any thread, and are carried by the link's loop. A call takes the deadline and the
priority of the run that makes it, and is withdrawn when all of that run's callers have left.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any

from corkserve.exceptions import ConfigurationError, DeadlineExceeded, Overloaded
from corkserve.runners.files import Scratch
from corkserve.runners.link.messages import Follow, ResponseHead
from corkserve.runners.pool.call import Call, timed_out
from corkserve.runners.pool.pool import WorkerPool
from corkserve.runners.worker.run import current_run

# Whether more will follow, a value, and an error.
_Event = tuple[bool, Any, BaseException | None]

# A priority (0: none) and a deadline that the user's code asked for.
_options: ContextVar[tuple[int, float]] = ContextVar("call_options", default=(0, math.inf))


@contextlib.contextmanager
def call_options(
    *, priority: int | None = None, deadline_ms: float | None = None
) -> Iterator[None]:
    """Give the calls to other services in this block a priority (1 is most urgent) or a deadline.

    The deadline counts from the start of the block, and can only shorten the caller's own.
    """
    if priority is not None and (not isinstance(priority, int) or not 1 <= priority < 2**31):
        raise ConfigurationError(f"priority is {priority!r}. Use a whole number from 1 up.")
    if deadline_ms is not None and not deadline_ms > 0:
        raise ConfigurationError(f"deadline_ms is {deadline_ms!r}. Use a number above 0.")
    outer_priority, deadline_s = _options.get()
    if deadline_ms is not None:
        deadline_s = min(deadline_s, time.monotonic() + deadline_ms / 1000)
    token = _options.set((priority or outer_priority, deadline_s))
    try:
        yield
    finally:
        _options.reset(token)


def inherited_options() -> tuple[int, float]:
    """The priority (0: none) and the deadline for a call made here and now."""
    priority, deadline_s = _options.get()
    if (run := current_run.get()) is not None:
        return priority or run.priority, min(deadline_s, run.deadline_s)
    return priority, deadline_s


class Downstream:
    """One runner, callable from any thread of this worker."""

    def __init__(
        self, pool: WorkerPool, loop: asyncio.AbstractEventLoop, scratch: Scratch, is_own: bool
    ) -> None:
        self.pool = pool
        self.loop = loop
        self.scratch = scratch  # For files that are returned outside any request.
        self.is_own = is_own

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        events: SimpleQueue[_Event] = SimpleQueue()
        DownstreamCall(self, method, arguments, events.put)
        return _value_of(events.get())

    async def call_async(self, method: str, arguments: dict[str, Any]) -> Any:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[_Event] = loop.create_future()

        def settle(event: _Event) -> None:
            if not future.done():
                future.set_result(event)

        call = DownstreamCall(self, method, arguments, _on_loop(loop, settle))
        try:
            return _value_of(await future)
        except asyncio.CancelledError:
            call.leave()
            raise

    def stream(self, method: str, arguments: dict[str, Any]) -> Iterator[Any]:
        events: SimpleQueue[_Event] = SimpleQueue()
        call = DownstreamCall(self, method, arguments, events.put)
        try:
            while (event := events.get())[0]:
                yield call.consume(event)
            _value_of(event)
        finally:
            call.leave()

    async def stream_async(self, method: str, arguments: dict[str, Any]) -> AsyncIterator[Any]:
        events: asyncio.Queue[_Event] = asyncio.Queue()
        deliver = _on_loop(asyncio.get_running_loop(), events.put_nowait)
        call = DownstreamCall(self, method, arguments, deliver)
        try:
            while (event := await events.get())[0]:
                yield call.consume(event)
            _value_of(event)
        finally:
            call.leave()


class DownstreamCall(Call):
    def __init__(
        self,
        target: Downstream,
        method: str,
        arguments: dict[str, Any],
        deliver: Callable[[_Event], object],
    ) -> None:
        now_s = time.monotonic()
        priority, deadline_s = inherited_options()
        run = self._run = current_run.get()
        # Start-up code waits for as long as its dependency takes to load.
        is_loading = run is None and not target.pool.connections
        timeout_s = math.inf if is_loading else target.pool.settings.traffic.timeout_s
        super().__init__(now_s, min(deadline_s, now_s + timeout_s), priority)
        self.scratch = target.scratch if run is None else run.scratch
        # A thread that the user started has no run, and a method may be waiting for that thread.
        self.is_reentrant = target.is_own and (run is None or run.can_lend_slot)
        if run is not None and run.tracing is not None:
            self.follow = Follow(run.tracing.as_parent())
        self._target = target
        self._deliver = deliver
        self._is_over = False
        self._timer: asyncio.TimerHandle | None = None
        target.loop.call_soon_threadsafe(self._start, method, arguments, timeout_s)

    def consume(self, event: _Event) -> Any:
        self._target.loop.call_soon_threadsafe(self.grant, 1)
        return event[1]

    def leave(self) -> None:
        """The user's code has stopped listening. Call it from any thread."""
        if not self._is_over:
            self._target.loop.call_soon_threadsafe(self.abort)

    def abort(self) -> None:
        self.cancel()
        self.on_error(Overloaded("The request's caller has left.", reason="cancelled"))

    def on_chunk(self, item: Any, head: ResponseHead | None) -> None:
        self._stop_timer()  # The timeout is for the start of the reply.
        self._deliver((True, item, None))

    def on_result(self, value: Any, head: ResponseHead | None) -> None:
        self._end((False, value, None))

    def on_error(self, error: BaseException) -> None:
        if self._run is not None and isinstance(error, (DeadlineExceeded, Overloaded)):
            self._run.refusals.append(error)
        self._end((False, None, error))

    def _start(self, method: str, arguments: dict[str, Any], timeout_s: float) -> None:
        if self._run is not None:
            if self._run.is_cancelled:
                self.abort()
                return
            self._run.downstream.add(self)
        pool = self._target.pool
        if timeout_s < math.inf:
            self._timer = self._target.loop.call_later(timeout_s, self._time_out, method)
        try:
            pool.open()
            pool.methods[method].start(self, arguments)
        except Exception as error:
            self.on_error(error)

    def _time_out(self, method: str) -> None:
        pool = self._target.pool
        self.cancel()
        self.on_error(timed_out(f"{pool.name}.{method}", pool.settings.traffic.timeout_s))

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _end(self, event: _Event) -> None:
        if not self._is_over:
            self._is_over = True
            self._stop_timer()
            if self._run is not None:
                self._run.downstream.discard(self)
            self._deliver(event)


def _value_of(event: _Event) -> Any:
    _, value, error = event
    if error is not None:
        raise error
    return value


def _on_loop(
    loop: asyncio.AbstractEventLoop, callback: Callable[[_Event], None]
) -> Callable[[_Event], None]:
    def deliver(event: _Event) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(callback, event)

    return deliver
