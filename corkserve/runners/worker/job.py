"""One call inside a worker, from its arrival to its one answer."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from corkserve.dispatcher import Request
from corkserve.runners.files import Scratch
from corkserve.runners.link import messages
from corkserve.runners.link.failures import to_failure
from corkserve.runners.link.payload import PICKLE_START, Buffer, Payload, unpack

if TYPE_CHECKING:
    from corkserve.observability.otel.tracing import Span
    from corkserve.runners.worker.lane import Lane
    from corkserve.runners.worker.run import Run
    from corkserve.runners.worker.session import Session


class Job(Request):
    span: Span | None = None  # If it is traced.

    __slots__ = (
        "_buffers",
        "arguments",
        "call",
        "credit",
        "is_empty",
        "is_over",
        "lane",
        "needs_copy",
        "rows_answered",
        "run",
        "scratch",
        "session",
        "shares",
    )

    def __init__(
        self, session: Session, lane: Lane, call: messages.Call, buffers: Sequence[Buffer]
    ) -> None:
        super().__init__(1, call.arrived_s, call.deadline_s, call.priority)
        self.queue_timeout_s = call.queue_timeout_s
        self.session = session
        self.lane = lane
        self.call = call
        self._buffers = buffers
        self.scratch = Scratch() if call.data[:2] == PICKLE_START else None  # For its files.
        # None once a model has had them and failed: it may have changed them in place.
        self.arguments: dict[str, Any] | None = None
        self.needs_copy = False  # The model will see arrays that are views of the buffers.
        self.is_empty = False
        self.is_over = False
        self.run: Run | None = None
        # The answered pieces of a split request, by their first rows.
        self.shares: dict[int, Payload] | None = None
        self.rows_answered = 0
        self.credit = messages.STREAM_WINDOW

    @property
    def has_views(self) -> bool:
        """Whether any buffer is an array's, and not just a large pickle."""
        return len(self._buffers) > (self.call.data == PICKLE_START)

    def load(self) -> dict[str, Any]:
        """The arguments, as the caller sent them."""
        arguments = self.arguments
        if arguments is None:
            buffers = [bytearray(b) for b in self._buffers] if self.needs_copy else self._buffers
            arguments = self.arguments = unpack(self.call.data, buffers, self.scratch)
        return arguments

    def succeed(self, payload: Payload, head: messages.ResponseHead | None = None) -> None:
        if not self.is_over:
            data, buffers = payload
            self.session.send(messages.Result(self.call.id, data, len(buffers), head), buffers)
            self.close(200)

    def send_chunk(self, payload: Payload, head: messages.ResponseHead | None) -> None:
        if not self.is_over:
            data, buffers = payload
            self.session.send(messages.Chunk(self.call.id, data, len(buffers), head), buffers)
            self.credit -= 1

    def fail(self, error: BaseException) -> None:
        if not self.is_over:
            failure = to_failure(self.call.id, error)
            self.session.send(failure)
            self.close(failure.status)

    def close(self, status: int) -> None:
        self.is_over = True
        del self.session.jobs[self.call.id]
        self.session.sessions.job_count -= 1
        if self.scratch is not None and self.run is None:  # Or the model may still be reading.
            self.scratch.remove()
        if (meter := self.lane.request_meter) is not None:
            meter.finish(status, time.monotonic() - self.arrived_s)
