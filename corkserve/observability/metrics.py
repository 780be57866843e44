"""The series that corkserve keeps. Those that start with `bentoml_` have BentoML's labels."""

from __future__ import annotations

import functools
import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from corkserve.configuration.bundled import served_bundle
from corkserve.dispatcher import RefusalReason, ReleaseReason
from corkserve.observability.outcomes import ErrorLabels, RouteRings, this_second
from corkserve.observability.registry import Kind, MmapRegistry, Series
from corkserve.observability.snapshot import GroupCurve
from corkserve.observability.tenants import TenantLabels

SERVICE_NAMESPACE = "bentoml_service"
RUNNER_NAMESPACE = "bentoml_runner"
API_SERVER_NAMESPACE = "bentoml_api_server"
CLIENT_LEFT = 499  # The status under which a request is counted if its caller left, as in nginx.
LOAD_METRIC = "corkserve_worker_load_ratio"
BACKLOG_METRIC = "corkserve_backlogged_sequences"
_TOO_MANY_REQUESTS, _REFUSED = 429, 503
_REJECTED_AT = "When a request last got 429"
# BentoML's default bounds, which differ between its two generations.
_SERVICE_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 180)
_LEGACY_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
# For waits and batches, which may take well under a millisecond.
TIME_BOUNDS_S = (0.0005, 0.001, 0.0025, *_SERVICE_BOUNDS_S[:-2])


def identity_labels(service_name: str, runner_name: str | None) -> dict[str, str]:
    labels = {"service_name": service_name, "service_version": served_bundle().version}
    return labels if runner_name is None else {**labels, "runner_name": runner_name}


def show_models(registry: MmapRegistry, labels: Mapping[str, str], tags: Sequence[str]) -> None:
    for name, _, version in (tag.rpartition(":") for tag in tags):
        own = {**labels, "model": name, "version": version}
        registry.series("corkserve_model_info", "gauge", "A model that a worker has", own)[0] = 1


def turned_away(totals: Mapping[Series, list[float]], since: float) -> Counter[str | None]:
    """How many requests ever got 429, for each runner that has sent one since that Unix time.

    A concurrency limit answers before the method sees the request, so its history lacks these.
    """
    counts: Counter[str | None] = Counter()
    recent = set()
    for series, cells in totals.items():
        labels = dict(series.labels)
        if series.help == _REJECTED_AT and cells[0] > since:
            recent.add(labels.get("runner_name"))
        elif series.kind == "counter" and labels.get("http_response_code") == "429":
            counts[labels.get("runner_name")] += int(cells[0])
    return Counter({runner: counts[runner] for runner in recent})


class RequestMetrics:
    """Counts and times one endpoint's requests."""

    def __init__(
        self,
        registry: MmapRegistry,
        namespace: str,
        identity: Mapping[str, str],
        endpoint: str,
        bounds_s: Sequence[float] | None = None,
        *,
        expected_statuses: Sequence[int] = (200, 500),
        rings: RouteRings | None = None,
    ) -> None:
        """With `rings`, the requests are on the status page."""
        self._registry, self._namespace = registry, namespace
        self._rings = rings
        self._error_labels = ErrorLabels()
        self._by_error: dict[tuple[int, str], memoryview[float]] = {}
        self._labels = {**identity, "endpoint": endpoint}
        is_legacy = namespace in (RUNNER_NAMESPACE, API_SERVER_NAMESPACE)
        self._bounds_s = bounds_s or (_LEGACY_BOUNDS_S if is_legacy else _SERVICE_BOUNDS_S)
        self._by_status: dict[int, tuple[memoryview[float], memoryview[float]]] = {}
        self.uncounted_s: list[float] = []  # The durations that wait for `count_successes`.
        self.in_progress = registry.series(
            f"{namespace}_request_in_progress", "gauge", "Requests being served", self._labels
        )
        self._last = registry.series(
            f"{namespace}_last_request_timestamp_seconds",
            "latest",
            "When the last request ended",
            identity,
        )
        self._rejected_at = registry.series((), "latest", _REJECTED_AT, identity)
        # Series that start at zero let `rate` see the first request.
        for status in expected_statuses:
            self._add_status(status)

    def finish(self, status: int, duration_s: float) -> None:
        total, durations = self._by_status.get(status) or self._add_status(status)
        total[0] += 1
        durations[bisect_left(self._bounds_s, duration_s)] += 1
        durations[-1] += duration_s
        self.in_progress[0] -= 1
        self._last[0] = time.time()
        if status >= _TOO_MANY_REQUESTS:
            if status == _TOO_MANY_REQUESTS:
                self._rejected_at[0] = self._last[0]
            elif status != _REFUSED and self._rings is not None:  # Refusals must stay cheap.
                self._rings.update(this_second())

    def count_error(self, status: int, error_type: str) -> None:
        """Call it before `finish`, for a request that ends with an exception."""
        key = status, self._error_labels.label(error_type)
        if (cells := self._by_error.get(key)) is None:
            labels = {**self._labels, "http_response_code": str(int(status)), "error_type": key[1]}
            cells = self._by_error[key] = self._registry.series(
                "corkserve_errors_total", "counter", "Requests that ended with an exception", labels
            )
            if self._rings is not None:
                self._rings.follow(cells, *key)
        cells[0] += 1

    def count_successes(self) -> None:
        """As `finish` with 200 for each of `uncounted_s`. A batch's mostly fall in one bucket."""
        total, durations = self._by_status.get(200) or self._add_status(200)
        ended_s, bounds_s, start = self.uncounted_s, self._bounds_s, 0
        ended_s.sort()
        while start < (count := len(ended_s)):
            bucket = bisect_left(bounds_s, ended_s[start])
            stop = bisect_right(ended_s, bounds_s[bucket]) if bucket < len(bounds_s) else count
            durations[bucket] += stop - start
            start = stop
        total[0] += count
        durations[-1] += sum(ended_s)
        self.in_progress[0] -= count
        self._last[0] = time.time()
        ended_s.clear()

    def _add_status(self, status: int) -> tuple[memoryview[float], memoryview[float]]:
        labels = {**self._labels, "http_response_code": str(status)}
        prefix = f"{self._namespace}_request"
        cells = self._by_status[status] = (
            self._registry.series(f"{prefix}_total", "counter", "Requests answered", labels),
            self._registry.series(
                f"{prefix}_duration_seconds",
                "histogram",
                "Time from a request's arrival to its reply",
                labels,
                self._bounds_s,
            ),
        )
        if self._rings is not None:
            self._rings.follow(cells[0], status)
        return cells


class CacheMetrics(NamedTuple):
    """The counters of a model whose answers are cached."""

    hits: memoryview[float]
    misses: memoryview[float]
    hits_s: memoryview[float]
    misses_s: memoryview[float]


class EnsembleMetrics(NamedTuple):
    """The counters of the requests that an ensemble has run to their end."""

    runs: memoryview[float]
    rows: memoryview[float]
    total_s: memoryview[float]


class CallerMetrics:
    """What a method's callers count themselves, since it reaches no worker."""

    def __init__(self, registry: MmapRegistry, labels: Mapping[str, str]) -> None:
        self._series = functools.partial(registry.series, labels=labels)

    def add_backlog(self) -> memoryview[float]:
        return self._series(BACKLOG_METRIC, "gauge", "Stateful sequences that wait for a slot")

    def add_cache(self) -> CacheMetrics:
        return CacheMetrics(
            self._series("corkserve_cache_hits_total", "counter", "Requests that it answered"),
            self._series("corkserve_cache_misses_total", "counter", "Requests that it passed on"),
            self._series("corkserve_cache_hit_seconds_total", "counter", "Time to find answers"),
            self._series("corkserve_cache_miss_seconds_total", "counter", "Time to seek and keep"),
        )

    def add_ensemble(self) -> EnsembleMetrics:
        return EnsembleMetrics(
            self._series("corkserve_ensemble_runs_total", "counter", "Requests that ran all steps"),
            self._series("corkserve_ensemble_rows_total", "counter", "The rows of those"),
            self._series("corkserve_ensemble_seconds_total", "counter", "The time of those"),
        )


class TenantUsage(NamedTuple):
    """One tenant's counters for one method."""

    rows: memoryview[float]
    model_s: memoryview[float]
    refusals: memoryview[float]


class ItemMetrics(NamedTuple):
    """The histograms of a generator's items."""

    first: memoryview[float]
    between: memoryview[float]


class SequenceMetrics(NamedTuple):
    """The gauges of a method that has `max_sequences`."""

    running: memoryview[float]
    slots: memoryview[float]
    duration_s: memoryview[float]


class MethodMetrics:
    """The metrics of one method in one worker."""

    def __init__(self, registry: MmapRegistry, labels: Mapping[str, str]) -> None:
        self._registry, self._labels = registry, labels
        self._tenant_labels = TenantLabels()
        self._by_tenant: dict[str, TenantUsage] = {}
        series = self._series
        self.queued = series("corkserve_queued_requests", "gauge", "Requests waiting")
        self.waits = self._times("queue_wait", "Time from a request's arrival to its model call")
        self.model = self._times("model", "Time of one call to the method, for a batch or not")
        self.latencies = self._times("method_latency", "Queue wait plus model time, by request")
        self.busy_s = series(
            "corkserve_worker_busy_seconds_total",
            "counter",
            "Time that the method held its worker, as a share of the worker's threads",
        )
        self.load = series(
            LOAD_METRIC, "gauge", "The share of the worker that the method's traffic asks for"
        )
        self.late = series(
            "corkserve_deadline_misses_total", "counter", "Requests finished after they were due"
        )
        self.failed_calls = series(
            "corkserve_failed_calls_total", "counter", "Calls to the method that raised"
        )
        self.running = series("corkserve_running_batches", "gauge", "Calls to the method in flight")
        self.patience_s = series(
            "corkserve_patience_seconds", "gauge", "After how long callers hang up, or 0"
        )
        self.refusals = self._by_reason(
            "corkserve_refusals_total", "Requests refused, by reason", RefusalReason
        )

    def add_items(self) -> ItemMetrics:
        return ItemMetrics(
            self._times("first_item", "Time from a request's arrival to its stream's first item"),
            self._times("between_items", "Time from one item of a stream to the next"),
        )

    def add_sequences(self) -> SequenceMetrics:
        return SequenceMetrics(
            self._series("corkserve_running_sequences", "gauge", "Slots in use"),
            self._series("corkserve_max_sequences", "gauge", "Slots, in use or free"),
            self._series(
                "corkserve_sequence_duration_seconds", "gauge", "Learned duration of a sequence"
            ),
        )

    def add_stateful(self) -> memoryview[float]:
        return self._series("corkserve_stateful_sequences", "gauge", "Stateful sequences held")

    def usage(self, tenant: str, has_key: bool) -> TenantUsage:
        label = self._tenant_labels.label(tenant, has_key)
        return self._by_tenant.get(label) or self._add_tenant(label)

    def _add_tenant(self, label: str) -> TenantUsage:
        # Summed over the workers, since there may be many tenants.
        labels = {name: value for name, value in self._labels.items() if name != "worker_index"}
        series = functools.partial(self._registry.series, labels={**labels, "tenant": label})
        usage = self._by_tenant[label] = TenantUsage(
            series("corkserve_tenant_rows_total", "counter", "Rows that ran for a tenant"),
            series("corkserve_tenant_model_seconds_total", "counter", "Model time for a tenant"),
            series("corkserve_tenant_refusals_total", "counter", "Requests of a tenant refused"),
        )
        return usage

    def _times(self, name: str, help: str) -> memoryview[float]:
        return self._series(f"corkserve_{name}_seconds", "histogram", help, TIME_BOUNDS_S)

    def _by_reason(
        self, name: str, help: str, reasons: type[Enum]
    ) -> dict[Enum, memoryview[float]]:
        """One counter for each reason. All start at zero, so that `rate` sees the first event."""
        return {
            each: self._registry.series(
                name, "counter", help, {**self._labels, "reason": each.value}
            )
            for each in reasons
        }

    def _series(
        self, names: str | tuple[str, ...], kind: Kind, help: str, bounds: Sequence[float] = ()
    ) -> memoryview[float]:
        return self._registry.series(names, kind, help, self._labels, bounds)


class BatchMetrics(MethodMetrics):
    """The metrics of a batchable method, which add its batches and its cost model."""

    def __init__(
        self, registry: MmapRegistry, labels: Mapping[str, str], largest_batch: int
    ) -> None:
        super().__init__(registry, labels)
        powers = (1 << power for power in range(largest_batch.bit_length()))
        self.bounds = bounds = sorted({*powers, largest_batch})
        series = self._series
        # Dashboards in use query either name.
        sizes = tuple(f"{n}_adaptive_batch_size" for n in (RUNNER_NAMESPACE, SERVICE_NAMESPACE))
        self.rows = series(sizes, "histogram", "Rows in a batch, without padding", bounds)
        self.requests = series(
            "corkserve_batch_requests", "histogram", "Requests in a batch", bounds
        )
        self.releases = self._by_reason(
            "corkserve_batch_releases_total", "Batches released, by reason", ReleaseReason
        )
        self.padding_rows = series(
            "corkserve_padded_rows_total", "counter", "Rows added to fill buckets"
        )
        self.length = series(
            "corkserve_input_length_total",
            "counter",
            "The summed length of rows, if the model pays for padding",
        )
        self.padding_length = series(
            "corkserve_padded_length_total",
            "counter",
            "The length added to those rows to match their batch's longest",
        )
        self.isolated = series(
            "corkserve_isolated_failures_total",
            "counter",
            "Requests that failed alone, sparing the rest of their batch",
        )
        self.ceiling = series(
            "corkserve_batch_ceiling_rows", "gauge", "The largest batch that memory is trusted for"
        )
        self.concurrency = series(
            "corkserve_max_concurrent_batches", "gauge", "How many batches may be in flight"
        )
        self.fixed_s = series("corkserve_cost_fixed_seconds", "gauge", "Learned cost of any batch")
        self.per_row_s = series("corkserve_cost_per_row_seconds", "gauge", "Learned cost of a row")
        self.error = series(
            "corkserve_cost_error_ratio", "gauge", "The usual miss of a predicted batch time"
        )
        self._ranks = 0

    def show_groups(self, curves: Sequence[GroupCurve]) -> None:
        """They are labelled by rank, the busiest first, since callers can make up groups."""
        self._ranks = max(self._ranks, len(curves))
        for rank in range(self._ranks):
            curve = curves[rank] if rank < len(curves) else GroupCurve("", 0, 0, 0)
            labels = {**self._labels, "rank": str(rank + 1)}
            for name, help, value in (
                ("corkserve_group_rows_ratio", "Share of the rows", curve.share),
                ("corkserve_group_fixed_seconds", "Cost of any batch", curve.fixed_ms / 1000),
                ("corkserve_group_per_row_seconds", "Cost of a row", curve.per_row_ms / 1000),
            ):
                self._registry.series(name, "gauge", f"{help}, by group", labels)[0] = value
