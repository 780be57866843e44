"""What may surround a call to the model, on its own thread: spans, a profiler, an NVTX range."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from corkserve.observability.gpu import torch_on_gpu
from corkserve.runners.worker.followed import FollowedJob

if TYPE_CHECKING:
    from corkserve.observability.otel.tracing import Tracing
    from corkserve.runners.worker.profiler import Profile
    from corkserve.runners.worker.run import Run


class Instruments:
    """One method's. While nothing is `wanted`, its calls do not come here."""

    def __init__(self, tracing: Tracing | None) -> None:
        self.tracing = tracing
        self.wanted = 0  # Followed jobs, a profile, and NVTX. Changed only on the link's loop.
        self._profile: Profile | None = None
        self._nvtx: Any = None

    def set_profile(self, profile: Profile | None) -> None:
        self.wanted += (profile is not None) - (self._profile is not None)
        self._profile = profile

    def look_for_cuda(self) -> None:
        # A ROCm build has the functions too, but they may raise.
        if self._nvtx is None and (torch := torch_on_gpu()) and torch.version.cuda:
            self._nvtx = torch.cuda.nvtx
            self.wanted += 1

    @contextlib.contextmanager
    def around(self, run: Run) -> Iterator[None]:
        rows = run.batch.rows if run.batch else run.pieces[0][0].rows
        label = f"{run.lane.name} rows={rows}"
        jobs = list({job: None for job, _, _ in run.pieces if isinstance(job, FollowedJob)})
        with contextlib.ExitStack() as stack:
            if (profile := self._profile) is not None:
                stack.enter_context(profile.record(label))
            if self._nvtx is not None:
                stack.callback(self._nvtx.range_end, self._nvtx.range_start(label))
            now_s = time.monotonic()
            for job in jobs:
                job.begin_run(now_s, rows)
            if spans := [job.span for job in jobs if job.span is not None and not job.is_over]:
                stack.enter_context(self._current_span(run, spans, now_s))
            try:
                yield
            finally:
                for job in jobs:
                    job.model_s += run.elapsed_s

    def _current_span(
        self, run: Run, spans: list[Any], now_s: float
    ) -> contextlib.AbstractContextManager[object]:
        """A batch has one span, in the trace of its first traced request, and linked with all."""
        from opentelemetry.trace import use_span

        assert self.tracing is not None
        run.tracing, batch = self.tracing, run.batch
        # An exception's text may hold callers' data, so spans say only that there was one.
        quietly = {"record_exception": False, "set_status_on_exception": False}
        if batch is None or not run.lane.policy.merge:
            return use_span(spans[0], **quietly)
        attributes = {
            "corkserve.batch.rows": batch.rows,
            "corkserve.batch.padded_rows": batch.padded_rows,
            "corkserve.batch.requests": len({job for job, _, _ in run.pieces}),
            "corkserve.batch.reason": batch.reason.value,
            "corkserve.batch.predicted_ms": batch.predicted_s * 1000,
        }
        name = f"{run.lane.name} batch"
        span = self.tracing.start(name, spans[0], now_s, attributes, links=spans)
        for each in spans:
            each.add_link(span.get_span_context())
        return use_span(span, end_on_exit=True, **quietly)
