"""Spans, Server-Timing, the profiler and NVTX ranges. Requests that want none do not come here."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from corkserve.observability.gpu import torch_on_gpu
from corkserve.observability.otel.propagation import read_baggage
from corkserve.runners.rpc.messages import ResponseHead
from corkserve.runners.worker.batch import RunningBatch
from corkserve.runners.worker.profiler import Profile
from corkserve.runners.worker.request import WorkerRequest

if TYPE_CHECKING:
    from corkserve.observability.otel.tracing import Span, Tracing


@dataclass
class _Trace:
    """What is kept about a request that is traced or timed."""

    span: Span | None
    baggage: str
    wants_timing: bool
    started_s: float | None = None  # When its first batch began.
    model_s: float = 0.0
    batch_rows: int | None = None  # None if its method does not merge.


class WorkerTracer:
    """One worker's. Use `around` on the model's thread, and the rest on the RPC loop."""

    def __init__(self, runner_name: str, tracing: Tracing | None, models: list[str]) -> None:
        self.is_active = False  # While it is not, no batch needs `around`.
        self._runner_name = runner_name
        self._tracing = tracing
        self._attributes = {"corkserve.models": ",".join(models)} if models else {}
        self._traces: dict[WorkerRequest, _Trace] = {}
        self._profiled: tuple[str, Profile] | None = None  # With its method's name.
        self._nvtx: Any = None

    def profile(self, profiled: tuple[str, Profile] | None) -> None:
        self._profiled = profiled
        self._update()

    def look_for_cuda(self) -> None:
        # A ROCm build has the functions too, but they may raise.
        if self._nvtx is None and (torch := torch_on_gpu()) and torch.version.cuda:
            self._nvtx, self.is_active = torch.cuda.nvtx, True

    def begin(self, request: WorkerRequest) -> None:
        context, span = request.message.follow, None
        assert context is not None
        if self._tracing is not None and context.parent is not None:
            name = f"{self._runner_name}.{request.message.method}"
            span = self._tracing.start(
                name, context.parent, request.arrived_s, {**self._attributes}
            )
        self._traces[request] = _Trace(span, context.baggage, context.wants_timing)
        self.is_active = True

    def span_of(self, request: WorkerRequest) -> Span | None:
        return trace.span if (trace := self._traces.get(request)) else None

    def with_timing(self, request: WorkerRequest, head: ResponseHead | None) -> ResponseHead | None:
        trace = self._traces[request]
        if not trace.wants_timing or trace.started_s is None:
            return head
        trace.wants_timing = False
        # A stream's batch has not ended when its first chunk leaves.
        model_s = trace.model_s or time.monotonic() - trace.started_s
        wait_s = trace.started_s - request.arrived_s
        value = b"queue;dur=%.3f, model;dur=%.3f" % (wait_s * 1000, model_s * 1000)
        if trace.batch_rows is not None:
            value += b', batch;desc="%d"' % trace.batch_rows
        head = head or ResponseHead(None, [])
        return ResponseHead(head.status, [*head.headers, (b"server-timing", value)])

    def end(self, request: WorkerRequest, status: int) -> None:
        trace = self._traces.pop(request)
        self._update()
        if self._tracing is not None and trace.span is not None:
            wait_s = (trace.started_s or time.monotonic()) - request.arrived_s
            trace.span.attributes["corkserve.queue_ms"] = wait_s * 1000
            if status != 200:
                trace.span.attributes["corkserve.status"] = status
            self._tracing.end(trace.span, str(int(status)) if status >= 500 else None)

    def wants(self, batch: RunningBatch) -> bool:
        if not batch.method.is_internal and (self._profiled or self._nvtx is not None):
            return True
        return not self._traces.keys().isdisjoint(batch.requests)

    @contextlib.contextmanager
    def around(self, batch: RunningBatch) -> Iterator[None]:
        traces = list(filter(None, map(self._traces.get, batch.requests)))
        with contextlib.ExitStack() as stack:
            label = f"{batch.label} rows={batch.plan.rows}"
            if (profiled := self._profiled) is not None and profiled[0] == batch.method.name:
                stack.enter_context(profiled[1].record(label))
            if self._nvtx is not None:
                stack.callback(self._nvtx.range_end, self._nvtx.range_start(label))
            now_s = time.monotonic()
            for trace in traces:
                trace.started_s = trace.started_s or now_s
                trace.batch_rows = batch.plan.rows if batch.merges else None
            if spans := [trace.span for trace in traces if trace.span is not None]:
                self._enter_span(batch, spans, traces[0].baggage, now_s, stack)
            try:
                yield
            finally:
                for trace in traces:
                    trace.model_s += batch.elapsed_s

    def _update(self) -> None:
        self.is_active = bool(self._traces or self._profiled or self._nvtx)

    def _enter_span(
        self,
        batch: RunningBatch,
        spans: list[Span],
        baggage: str,
        now_s: float,
        stack: contextlib.ExitStack,
    ) -> None:
        """Make the batch's span, or a lone request's own and its baggage, the current one."""
        from opentelemetry import context, trace

        tracing, span = self._tracing, spans[0]
        assert tracing is not None
        batch.trace_with(tracing)
        if batch.merges:
            attributes = {
                "corkserve.batch.rows": batch.plan.rows,
                "corkserve.batch.requests": len(batch.requests),
                "corkserve.batch.reason": batch.plan.reason.value,
            }
            span = tracing.start_shared(f"{batch.label} batch", spans, now_s, attributes)
            # An exception's text may hold callers' data, so the span has only its class.
            stack.push(lambda kind, *_: tracing.end(span, kind and kind.__qualname__))
            baggage = ""  # A batch sees no one request's headers.
        current = trace.set_span_in_context(span)
        current = read_baggage(baggage, current) if baggage else current
        stack.callback(context.detach, context.attach(current))
