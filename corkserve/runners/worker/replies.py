"""The requests that a worker owes an answer, and the one way in which answers leave.

A request is closed, and so is in the metrics, before its answer is sent. Everything here runs on
the RPC loop, unless it says otherwise.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from corkserve.dispatcher import Refusal
from corkserve.engine import Engine
from corkserve.exceptions import Overloaded
from corkserve.observability.metrics import RequestMetrics
from corkserve.runners.rpc.failures import to_failure
from corkserve.runners.rpc.messages import Chunk, Failure, Message, ResponseHead, Result
from corkserve.runners.rpc.payload import Buffer, Payload
from corkserve.runners.worker.batch import RunningBatch
from corkserve.runners.worker.request import WorkerRequest
from corkserve.runners.worker.stream_writer import Reply, StreamWriter, Write
from corkserve.runners.worker.tracing import WorkerTracer

_Head = ResponseHead | None


class Link(Protocol):
    """The way to a caller."""

    def send(self, message: Message, buffers: Sequence[Buffer] = ()) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


@dataclass(slots=True)
class Caller:
    """An API server or a worker that is connected, and its requests by their ids."""

    connection: Link
    requests: dict[int, WorkerRequest]  # Those that are not answered.
    streams: dict[int, WorkerRequest]  # Those that have a stream writer, answered or not.


class Replies:
    """One worker's callers and open requests."""

    def __init__(
        self,
        engine: Engine,
        tracer: WorkerTracer,
        metrics: Mapping[str, RequestMetrics],
        max_unsent_bytes: int,
    ) -> None:
        """`metrics` is by method, for those whose requests no API server counts."""
        self.callers: dict[int, Caller] = {}
        self._open_count = 0
        self.load_listeners: set[int] = set()  # The callers that choose among workers.
        self._engine = engine
        self._tracer = tracer
        self._metrics = metrics
        self._caller_ids = itertools.count(1)
        # The running batches: those of methods that merge, which are few, and all others.
        self._merged: list[RunningBatch] = []
        self._alone: dict[WorkerRequest, RunningBatch] = {}
        self._writers: dict[WorkerRequest, StreamWriter] = {}
        self._unsent_bytes, self._max_unsent_bytes = 0, max_unsent_bytes
        # Streams that wait for their readers: whether one must go on anyway, and how it goes on.
        self._paused: dict[RunningBatch, tuple[Callable[[], bool], Callable[[], object]]] = {}

    def add_caller(self, connection: Link) -> int:
        caller_id = next(self._caller_ids)
        self.callers[caller_id] = Caller(connection, {}, {})
        return caller_id

    def add_load_listener(self, caller_id: int) -> None:
        self.load_listeners.add(caller_id)

    def remove_caller(self, caller_id: int) -> None:
        """Its requests must have been closed."""
        for request in list(self.callers[caller_id].streams.values()):
            self.discard_stream(request)
        del self.callers[caller_id]
        self.load_listeners.discard(caller_id)

    def connections(self, caller_ids: Iterable[int]) -> list[Link]:
        return [self.callers[each].connection for each in caller_ids if each in self.callers]

    def flush(self, request: WorkerRequest) -> None:
        """Write to its caller now, and not at the end of the loop's turn.

        A caller that chooses among workers gets its answers with the load report that follows them.
        Between the two, it would take this worker for busy, and send its next request elsewhere.
        """
        if request.caller_id in self.callers and request.caller_id not in self.load_listeners:
            self.callers[request.caller_id].connection.flush()

    def open(self, request: WorkerRequest) -> int:
        """Returns how many requests are open."""
        message = request.message
        self.callers[request.caller_id].requests[message.id] = request
        self._open_count += 1
        if request.loan is not None:
            self._engine.slots.offer(request.loan, self._engine.borrower(message.method, request))
        if self._metrics and (metrics := self._metrics.get(message.method)) is not None:
            metrics.in_progress[0] += 1
        if message.follow is not None:
            self._tracer.begin(request)
        return self._open_count

    def count_tasks(self) -> int:
        requests = (each for caller in self.callers.values() for each in caller.requests.values())
        return sum(request.is_task for request in requests if request.priority)

    def batches_of(self, request: WorkerRequest) -> list[RunningBatch]:
        """The running batches that have some of its rows."""
        if request in self._alone:
            return [self._alone[request]]
        return [batch for batch in self._merged if request in batch.requests]

    def running_beside(self, batch: RunningBatch) -> list[RunningBatch]:
        """The other running batches of its method."""
        running = self._merged if batch.merges else self._alone.values()
        return [each for each in running if each.method is batch.method and each is not batch]

    def batch_started(self, batch: RunningBatch) -> None:
        if batch.merges:
            self._merged.append(batch)
        else:
            self._alone[batch.pieces[0][0]] = batch

    def batch_ended(self, batch: RunningBatch) -> None:
        batch.mark_over()
        self._paused.pop(batch, None)
        if batch.merges:
            self._merged.remove(batch)
        else:
            del self._alone[batch.pieces[0][0]]

    def succeed(self, request: WorkerRequest, payload: Payload, head: _Head = None) -> None:
        if not request.is_answered:
            message, (data, buffers) = request.message, payload
            head = head if message.follow is None else self._tracer.with_timing(request, head)
            self.close(request, 200)(Result(message.id, data, len(buffers), head), buffers)

    def fail(self, request: WorkerRequest, error: BaseException) -> None:
        if not request.is_answered:
            failure = to_failure(request.message.id, error)
            self.close(request, failure.status)(failure, ())

    def refuse(self, request: WorkerRequest, refusal: Refusal) -> None:
        """As `fail` with an `Overloaded`, but cheaper: under overload most requests end here."""
        if not request.is_answered:
            why = refusal.detail, refusal.reason.value, refusal.retry_after_s
            self.close(request, 503)(
                Failure(request.message.id, 503, Overloaded.__name__, *why), ()
            )

    def close(self, request: WorkerRequest, status: int) -> Write:
        """Returns the way to send its answer."""
        message, caller = request.message, self.callers[request.caller_id]
        request.mark_answered()
        del caller.requests[message.id]
        self._open_count -= 1
        if request.loan is not None:
            borrower = self._engine.borrower(message.method, request)
            self._engine.slots.withdraw(request.loan, borrower)
        # The model may still be reading the files of a running request.
        if request.temp_folder is not None and not self.batches_of(request):
            request.temp_folder.remove()
        if self._metrics and (metrics := self._metrics.get(message.method)) is not None:
            metrics.finish(status, time.monotonic() - request.arrived_s)
        if message.follow is not None:
            self._tracer.end(request, status)
        if request in self._writers:
            return functools.partial(self._write, request)
        return caller.connection.send

    def send_chunk(self, request: WorkerRequest, payload: Payload, head: _Head) -> None:
        if not request.is_answered:
            message, (data, buffers) = request.message, payload
            head = head if message.follow is None else self._tracer.with_timing(request, head)
            if request not in self._writers:
                caller = self.callers[request.caller_id]
                caller.streams[message.id] = request
                self._writers[request] = StreamWriter(caller.connection.send)
            self._write(request, Chunk(message.id, data, len(buffers), head), buffers)

    def grant(self, request: WorkerRequest, chunks: int) -> None:
        """The caller has read this many more chunks."""
        writer = self._writers[request]
        self._unsent_bytes -= writer.unsent_bytes
        writer.grant(chunks)
        self._account(request, writer)
        self.resume(*self.batches_of(request))

    def discard_stream(self, request: WorkerRequest) -> None:
        if (writer := self._writers.pop(request, None)) is not None:
            self._unsent_bytes -= writer.unsent_bytes
            del self.callers[request.caller_id].streams[request.message.id]

    def wait_for_room(
        self, batch: RunningBatch, is_awaited: Callable[[], bool], go_on: Callable[[], object]
    ) -> None:
        """Call `go_on` once any reader can take more, none is left, or `is_awaited` is true."""
        self._paused[batch] = is_awaited, go_on
        self.resume(batch)

    def is_paused(self, batch: RunningBatch) -> bool:
        return batch in self._paused

    def is_all_unread(self, request: WorkerRequest, least_bytes: int) -> bool:
        """Whether this much waits for its reader, and for that of each other open request.

        Any thread may ask.
        """
        if (own := self._writers.get(request)) is None or own.unsent_bytes < least_bytes:
            return False
        writers = self._writers.copy().items()
        full = sum(w.unsent_bytes >= least_bytes and not each.is_answered for each, w in writers)
        return full == self._open_count and not request.is_answered

    def resume(self, *batches: RunningBatch) -> None:
        for batch in self._paused.keys() & batches:
            is_awaited, go_on = self._paused[batch]
            writers = [self._writers.get(each) for each in batch.requests if not each.is_answered]
            if not writers or any(not each or each.has_room for each in writers) or is_awaited():
                del self._paused[batch]
                go_on()

    def _write(self, request: WorkerRequest, reply: Reply, buffers: Sequence[Buffer]) -> None:
        writer = self._writers[request]
        self._unsent_bytes -= writer.unsent_bytes
        writer.send(reply, buffers)
        self._account(request, writer)
        while self._unsent_bytes > self._max_unsent_bytes:
            self._drop(max(self._writers, key=lambda each: self._writers[each].unsent_bytes))

    def _account(self, request: WorkerRequest, writer: StreamWriter) -> None:
        self._unsent_bytes += writer.unsent_bytes
        if writer.has_ended:
            self.discard_stream(request)

    def _drop(self, request: WorkerRequest) -> None:
        text = (
            "The stream was ended because unread chunks filled api_server.max_queued_size, "
            f"{self._max_unsent_bytes} bytes."
        )
        failure = to_failure(request.message.id, Overloaded(text, reason="slow_reader"))
        self.discard_stream(request)
        if not request.is_answered:
            self.close(request, failure.status)
        self.callers[request.caller_id].connection.send(failure)
        self.resume(*self.batches_of(request))
