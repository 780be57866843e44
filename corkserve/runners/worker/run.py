"""One execution of a method, for one caller or a batch, as the method's own code can see it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from corkserve.dispatcher import DEFAULT_PRIORITY, Batch
from corkserve.runners.files import Scratch
from corkserve.runners.link.messages import RequestHead, ResponseHead
from corkserve.runners.worker.job import Job

if TYPE_CHECKING:
    from corkserve.observability.otel.tracing import Tracing
    from corkserve.runners.worker.downstream import DownstreamCall
    from corkserve.runners.worker.lane import Lane

Piece = tuple[Job, int, int]  # A job, and the rows of it from start up to stop.

current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)


class Run:
    tracing: Tracing | None = None  # Set while it is traced.

    def __init__(self, lane: Lane, pieces: Sequence[Piece], batch: Batch | None) -> None:
        self.lane = lane
        self.pieces = pieces
        self.batch = batch  # None for a call that goes round the dispatcher.
        self.owns_slot = False
        self.elapsed_s = 0.0
        self.scratch = Scratch()
        self.is_cancelled = False
        self.has_replied = False  # Its callers' deadlines are for the start of the reply.
        self.downstream: set[DownstreamCall] = set()
        self.refusals: list[BaseException] = []  # The 503s and 504s that those calls got.
        self.task: asyncio.Task[Any] | None = None
        self.on_credit: Callable[[], object] | None = None
        # For the method's own use: what to tell the HTTP caller, and what to do after the reply.
        self.response: Callable[[], ResponseHead | None] | None = None
        self.afterwards: Callable[[], Awaitable[object]] | None = None
        self._inbox: asyncio.Queue[Any] | None = None

    @property
    def request(self) -> RequestHead | None:
        """The HTTP request. A batchable method has none, even for a batch of one."""
        return None if self.lane.method.layout else self.pieces[0][0].call.head

    @property
    def deadline_s(self) -> float:
        return math.inf if self.has_replied else max(job.deadline_s for job, _, _ in self.pieces)

    @property
    def priority(self) -> int:
        """The most urgent of its callers'. 0 if none of them gave one."""
        given = {job.priority for job, _, _ in self.pieces}
        return min(given, key=lambda priority: priority or DEFAULT_PRIORITY)

    @property
    def can_lend_slot(self) -> bool:
        """Whether a slot is held while this runs, by it or by the call that waits for it."""
        method = self.lane.method
        return self.owns_slot or not method.is_async or self.pieces[0][0].call.is_reentrant

    @property
    def inbox(self) -> asyncio.Queue[Any]:
        """What the caller sends while the call is under way. Use it on the user's event loop."""
        if self._inbox is None:
            self._inbox = asyncio.Queue()
        return self._inbox

    def head(self) -> ResponseHead | None:
        return None if self.response is None or self.has_replied else self.response()

    def deliver(self, item: Any) -> None:
        self.lane.threads.on_user_loop(lambda: self.inbox.put_nowait(item))

    def resume(self) -> None:
        """Let a stream go on if any caller can take more: a slow reader holds back only itself."""
        if self.on_credit is not None:
            waiting = [job for job, _, _ in self.pieces if not job.is_over]
            if not waiting or any(job.credit > 0 for job in waiting):
                on_credit, self.on_credit = self.on_credit, None
                on_credit()

    def remove_files(self) -> None:
        self.scratch.remove()
        for job, _, _ in self.pieces:
            if job.scratch is not None and job.is_over:
                job.scratch.remove()

    def cancel(self) -> None:
        """Every caller has left. A thread cannot be interrupted, but its downstream calls can."""
        self.is_cancelled = True
        for call in list(self.downstream):
            call.abort()
        if self.lane.uses_user_loop:
            self.lane.threads.on_user_loop(lambda: self.task and self.task.cancel())
