"""The series that corkserve keeps. Those that start with `bentoml_` have BentoML's labels."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from corkserve.dispatcher import CorkDispatcher
from corkserve.observability.ledger import Kind, Ledger

SERVICE_NAMESPACE = "bentoml_service"
RUNNER_NAMESPACE = "bentoml_runner"
API_SERVER_NAMESPACE = "bentoml_api_server"
CLIENT_LEFT = 499  # The status under which a request is counted if its caller left, as in nginx.
# BentoML's default bounds, which differ between its two generations.
_SERVICE_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 180)
_LEGACY_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)


def identity_labels(service_name: str, runner_name: str | None) -> dict[str, str]:
    labels = {"service_name": service_name, "service_version": "not available"}
    return labels if runner_name is None else {**labels, "runner_name": runner_name}


class RequestMeter:
    """Counts and times one endpoint's requests."""

    def __init__(
        self,
        ledger: Ledger,
        namespace: str,
        identity: Mapping[str, str],
        endpoint: str,
        bounds_s: Sequence[float] | None = None,
        *,
        expected_statuses: Sequence[int] = (200, 500),
    ) -> None:
        self._ledger, self._namespace = ledger, namespace
        self._labels = {**identity, "endpoint": endpoint}
        is_legacy = namespace in (RUNNER_NAMESPACE, API_SERVER_NAMESPACE)
        self._bounds_s = bounds_s or (_LEGACY_BOUNDS_S if is_legacy else _SERVICE_BOUNDS_S)
        self._by_status: dict[int, tuple[memoryview[float], memoryview[float]]] = {}
        self.in_progress = ledger.series(
            f"{namespace}_request_in_progress", "gauge", "Requests being served", self._labels
        )
        self._last = ledger.series(
            f"{namespace}_last_request_timestamp_seconds",
            "latest",
            "When the last request ended",
            identity,
        )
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

    def _add_status(self, status: int) -> tuple[memoryview[float], memoryview[float]]:
        labels = {**self._labels, "http_response_code": str(status)}
        prefix = f"{self._namespace}_request"
        cells = self._by_status[status] = (
            self._ledger.series(f"{prefix}_total", "counter", "Requests answered", labels),
            self._ledger.series(
                f"{prefix}_duration_seconds",
                "histogram",
                "Time from a request's arrival to its reply",
                labels,
                self._bounds_s,
            ),
        )
        return cells


class MethodMeter:
    """What one method's dispatcher does in one worker."""

    def __init__(self, ledger: Ledger, labels: Mapping[str, str]) -> None:
        self._ledger, self._labels = ledger, labels
        self._by_reason: dict[tuple[str, str], memoryview[float]] = {}
        self.queued = self._series("corkserve_queued_requests", "gauge", "Requests waiting")

    def count_refusal(self, reason: str) -> None:
        self._count("corkserve_refusals_total", "Requests refused, by reason", reason)

    def _count(self, name: str, help: str, reason: str) -> None:
        cells = self._by_reason.get((name, reason))
        if cells is None:
            cells = self._ledger.series(name, "counter", help, {**self._labels, "reason": reason})
            self._by_reason[name, reason] = cells
        cells[0] += 1

    def _series(
        self, names: str | tuple[str, ...], kind: Kind, help: str, bounds: Sequence[float] = ()
    ) -> memoryview[float]:
        return self._ledger.series(names, kind, help, self._labels, bounds)


class BatchMeter(MethodMeter):
    """The same for a batchable method, with its batches and its cost model."""

    def __init__(self, ledger: Ledger, labels: Mapping[str, str], largest_batch: int) -> None:
        super().__init__(ledger, labels)
        powers = (1 << power for power in range(largest_batch.bit_length()))
        self._bounds = sorted({*powers, largest_batch})
        series = self._series
        # Dashboards in use query either name.
        sizes = tuple(f"{n}_adaptive_batch_size" for n in (RUNNER_NAMESPACE, SERVICE_NAMESPACE))
        self._rows = series(sizes, "histogram", "Rows in a batch, without padding", self._bounds)
        self._requests = series(
            "corkserve_batch_requests", "histogram", "Requests in a batch", self._bounds
        )
        self._padded = series(
            "corkserve_padded_rows_total", "counter", "Rows added to fill buckets"
        )
        self._ceiling = series(
            "corkserve_batch_ceiling_rows", "gauge", "The largest batch that memory is trusted for"
        )
        self._fixed_s = series("corkserve_cost_fixed_seconds", "gauge", "Learned cost of any batch")
        self._per_row_s = series("corkserve_cost_per_row_seconds", "gauge", "Learned cost of a row")

    def show_model(self, dispatcher: CorkDispatcher) -> None:
        self._fixed_s[0] = dispatcher.cost.fixed_s
        self._per_row_s[0] = dispatcher.cost.per_row_s
        self._ceiling[0] = dispatcher.batch_ceiling

    def count_batch(self, rows: int, requests: int, padding_rows: int, reason: str) -> None:
        for cells, value in ((self._rows, rows), (self._requests, requests)):
            cells[bisect_left(self._bounds, value)] += 1
            cells[-1] += value
        self._padded[0] += padding_rows
        self._count("corkserve_batch_releases_total", "Batches released, by reason", reason)
