"""One process's spans.

The API server alone decides what is sampled, and only a sampled request comes here. Its context
then travels in W3C's own words, from process to process.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBasedTraceIdRatio, Sampler
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from corkserve._version import __version__
from corkserve.configuration.settings import TracingSettings
from corkserve.observability.otel import choices
from corkserve.observability.otel.exporters import finish_briefly, make_exporter, make_resource

_W3C = TraceContextTextMapPropagator()


class Tracing:
    """Times are readings of the monotonic clock."""

    def __init__(self, settings: TracingSettings, service_name: str) -> None:
        self._settings = settings
        self._resource = make_resource(service_name)
        # It exports on a thread of its own, and drops spans when its queue is full.
        self._processor = BatchSpanProcessor(make_exporter(settings, "traces"))
        self._tracer = self._provider(ALWAYS_ON).get_tracer("corkserve", __version__)

    def share_with_user(self) -> None:
        """Export the spans of the user's own code too, unless it has a provider of its own."""
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            rate, _ = choices.sampling(self._settings)
            trace.set_tracer_provider(self._provider(ParentBasedTraceIdRatio(rate)))

    def start(
        self,
        name: str,
        parent: Span,
        at_s: float,
        attributes: Mapping[str, Any] | None = None,
        *,
        is_server: bool = False,
        links: Sequence[Span] = (),
    ) -> Span:
        return self._tracer.start_span(
            name,
            trace.set_span_in_context(parent, Context()),
            SpanKind.SERVER if is_server else SpanKind.INTERNAL,
            attributes,
            [Link(span.get_span_context()) for span in links],
            _wall_ns(at_s),
        )

    def end(self, span: Span, at_s: float, has_failed: bool = False) -> None:
        if has_failed:
            span.set_status(StatusCode.ERROR)
        span.end(_wall_ns(at_s))

    def read(self, headers: Mapping[str, str]) -> Span:
        """The caller's span, which is invalid if the headers name none."""
        return trace.get_current_span(_W3C.extract(headers)) if headers else trace.INVALID_SPAN

    def write(self, span: Span | None = None) -> dict[str, str]:
        """The headers that name `span`, or else the current one."""
        headers: dict[str, str] = {}
        _W3C.inject(headers, None if span is None else trace.set_span_in_context(span))
        return headers

    def close(self) -> None:
        finish_briefly(self._processor.shutdown)

    def _provider(self, sampler: Sampler) -> TracerProvider:
        limits = SpanLimits(max_attribute_length=self._settings.max_tag_value_length)
        provider = TracerProvider(sampler, self._resource, False, span_limits=limits)
        provider.add_span_processor(self._processor)
        return provider


def _wall_ns(monotonic_s: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic_s) * 1e9)
