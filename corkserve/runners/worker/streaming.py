"""Drives a generator method, no faster than its callers read.

It runs as one task on the user's event loop. A sync generator is stepped in a slot.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from typing import Any

from corkserve.exceptions import Overloaded
from corkserve.runners.link.messages import STREAM_WINDOW, ResponseHead
from corkserve.runners.link.payload import pack
from corkserve.runners.rows.endings import Endings
from corkserve.runners.worker.execution import Outcome
from corkserve.runners.worker.job import Job
from corkserve.runners.worker.run import Run

# A batch goes at the pace of its fastest reader. Chunks pile up for the others, but only this many.
_MOST_UNREAD_CHUNKS = 128 * STREAM_WINDOW
_NO_RESULT = pack(None)
_EXHAUSTED: Any = object()

# For each piece: its next chunk or error if it has one, and whether its stream ends there.
_Step = list[tuple[Outcome | None, bool]]


class Stream:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._lane = run.lane
        self._loop = asyncio.get_running_loop()
        self._lengths: list[int] | None = None
        self._endings = [Endings() for _ in run.pieces]
        # One context for all steps, as if the generator ran on one thread.
        self._context = contextvars.copy_context()
        self._step: asyncio.Future[Any] | None = None

    async def drive(self) -> list[Outcome]:
        execution = self._lane.execution
        arguments, self._lengths = execution.prepare(self._run)
        generator = execution.function(**arguments)
        if self._lane.method.is_async:
            try:
                async for item in generator:
                    if not await self._emit(self._cut(item)):
                        break
            finally:
                await generator.aclose()
        else:
            try:
                while step := await self._in_slot(lambda: self._cut(next(generator, _EXHAUSTED))):
                    if not await self._emit(step):
                        break
            finally:
                if self._step is not None:  # A cancelled step goes on until its thread returns.
                    await asyncio.wait([self._step])
                await self._in_slot(generator.close)
        return [_NO_RESULT] * len(self._run.pieces)

    def _cut(self, item: Any) -> _Step:
        if item is _EXHAUSTED:
            return []
        execution, jobs = self._lane.execution, [job for job, _, _ in self._run.pieces]
        if execution.batcher is None:
            return [(execution.serialise(item, jobs[0]), False)]
        step: _Step = []
        shares = execution.split(self._run, item, self._lengths)
        for share, endings, job in zip(shares, self._endings, jobs, strict=True):
            chunk = endings.apply(share)
            is_last = endings.is_complete
            step.append((None if is_last else execution.serialise(chunk, job), is_last))
        return step

    async def _emit(self, step: _Step) -> bool:
        """Send a step and wait for room. False once nobody is left to send to."""
        head, self._run.has_replied = self._run.head(), True
        has_room = self._loop.create_future()
        self._lane.threads.link_loop.call_soon_threadsafe(self._send, step, head, has_room)
        await has_room
        return not all(job.is_over for job, _, _ in self._run.pieces)

    def _send(self, step: _Step, head: ResponseHead | None, has_room: asyncio.Future[Any]) -> None:
        for (job, _, _), (outcome, is_last) in zip(self._run.pieces, step, strict=True):
            if isinstance(outcome, BaseException):
                self._lane.fail_alone(job, outcome)
            elif outcome is not None:
                job.send_chunk(outcome, head)
                _drop_if_behind(job)
            if is_last:
                job.succeed(_NO_RESULT)
        self._run.on_credit = lambda: self._settle(has_room, None, None)
        self._run.resume()

    async def _in_slot(self, work: Callable[[], Any]) -> Any:
        step = self._step = self._loop.create_future()
        lane = self._lane
        # A stream that its own service consumes runs in the slot that the consumer holds.
        start = lane.threads.run if self._run.pieces[0][0].call.is_reentrant else lane.arbiter.step
        lane.threads.link_loop.call_soon_threadsafe(
            start, lambda: self._context.run(work), lambda r, e: self._settle(step, r, e)
        )
        result, error = await asyncio.shield(step)
        if error is not None:
            raise error
        return result

    def _settle(self, future: asyncio.Future[Any], result: Any, error: object) -> None:
        def settle() -> None:
            if not future.done():
                future.set_result((result, error))

        self._loop.call_soon_threadsafe(settle)


def _drop_if_behind(job: Job) -> None:
    if job.credit < -_MOST_UNREAD_CHUNKS:
        text = f"The stream was ended because {_MOST_UNREAD_CHUNKS} of its chunks were unread."
        job.fail(Overloaded(text, reason="slow_reader"))
