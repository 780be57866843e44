"""Records what one method does in one worker: in the metrics, and for the status page.

Everything here runs on the RPC loop.
"""

from __future__ import annotations

import math
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter, sub

from corkserve.dispatcher import BatchPolicy, CorkDispatcher, RefusalReason, ReleaseReason
from corkserve.dispatcher.pieces import measure
from corkserve.dispatcher.scaling import LoadEstimate, MethodLoad, Work
from corkserve.exceptions import Overloaded
from corkserve.observability import PERIOD_S
from corkserve.observability.gpu import gpu_busy_share
from corkserve.observability.history import DataFrameHistory, History, Report, curve_of
from corkserve.observability.metrics import TIME_BOUNDS_S, BatchMetrics, MethodMetrics
from corkserve.observability.outcomes import outcome_of, this_second
from corkserve.observability.period import PeriodHistory
from corkserve.observability.snapshot import GroupCurve, Second
from corkserve.runners.description import MethodDescription
from corkserve.runners.rows.dataframes import tables_in
from corkserve.runners.rows.groups import StepGroup, describe_group
from corkserve.runners.rpc.failures import error_type, status_of
from corkserve.runners.worker.batch import RunningBatch
from corkserve.runners.worker.item_timer import ItemTimer
from corkserve.runners.worker.request import WorkerRequest

SLOW_BATCH_S = 0.001  # After a quicker one, lengths and the cost model are not worth a look.
_GROUPS_SHOWN = 4
_NONE = (0, 0)
_NO_SENDERS: Sequence[int] = ()
_tenant_of = attrgetter("tenant")
_request_id_of = attrgetter("message.request_id")


class MethodStats:
    """One method's metrics and recent history."""

    def __init__(
        self,
        method: MethodDescription,
        policy: BatchPolicy,
        dispatcher: CorkDispatcher | None,
        metrics: MethodMetrics,
        share_of_worker: float,
        concurrency: float,
    ) -> None:
        """A batch takes `share_of_worker`. If that is 0, `concurrency` batches fill it."""
        self._method = method
        self._policy = policy
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._batches = metrics if isinstance(metrics, BatchMetrics) else None
        self._items = metrics.add_items() if method.is_stream or method.is_decoupled else None
        self._share_of_worker = share_of_worker
        self._share_of_load = share_of_worker or 1 / concurrency
        self._overlaps = policy.merge and policy.most_concurrency > 1
        self._running = 0
        self._busy_until_s = 0.0  # Up to when the time of batches that overlap has been counted.
        self._load = LoadEstimate()
        self._rows = self._refused_rows = 0
        self._step_rows = 0  # In this second.
        self._step_share = 0.0  # Of the rows, in the last second that had any.
        self._history = History()
        self._period = PeriodHistory(self._history)
        self._frames, self._last_hashes = DataFrameHistory(), _NONE
        self._refused = 0  # Since the last batch.
        self._no_rows: tuple[str, float] | None = None
        self._worst_s = 0.0  # In this second.
        self._taken_back = 0  # In this second.
        self._before = self._totals()
        self._work_before, self._second_began_s = self._work(), time.monotonic()
        self.show_model()

    def count_batch(self, batch: RunningBatch) -> None:
        """Record a batch that has just started, while the model's thread wakes."""
        batches, plan = self._batches, batch.plan
        if not self._running:
            self._busy_until_s = plan.started_s
        self._running += 1
        if batches is not None and self._dispatcher is not None and not batch.pieces[0][0].is_empty:
            rows, requests = plan.rows, len(batch.requests)
            batches.rows[bisect_left(batches.bounds, rows)] += 1
            batches.rows[-1] += rows
            batches.requests[bisect_left(batches.bounds, requests)] += 1
            batches.requests[-1] += requests
            batches.releases[plan.reason][0] += 1
            batches.padding_rows[0] += plan.padded_rows - rows

    def time_items(
        self, batch: RunningBatch, only: WorkerRequest | None = None
    ) -> ItemTimer | None:
        """What records the items of a batch, or of `only` one request. Any thread may ask."""
        if self._items is None:
            return None
        return ItemTimer(
            batch,
            [only] if only else batch.requests,
            self._items,
            self._history,
            self._on_first_item,
        )

    def record(self, batch: RunningBatch, now_s: float, has_failed: bool) -> None:
        """Record a batch that has ended. Its answers wait for this."""
        metrics, elapsed_s, plan = self._metrics, batch.elapsed_s, batch.plan
        metrics.model[bisect_left(TIME_BOUNDS_S, elapsed_s)] += 1
        metrics.model[-1] += elapsed_s
        self._running -= 1
        if self._overlaps:  # They share one slot.
            metrics.busy_s[0] += (now_s - self._busy_until_s) * self._share_of_worker
            self._busy_until_s = now_s
        else:
            metrics.busy_s[0] += elapsed_s * self._share_of_worker
        self._rows += plan.rows
        if any(map(_tenant_of, batch.requests)):
            self._count_tenants(batch)
        if has_failed:
            metrics.failed_calls[0] += 1
            self._history.add_failure(now_s)
            return
        started_s = now_s - elapsed_s
        judged_s = started_s if self._method.is_stream else now_s  # A stream is due to start.
        on_time_s = judged_s - (self._policy.max_latency_ms or math.inf) / 1000
        waits_s, split_rows, late = [], [], 0
        group, senders = plan.group, _NO_SENDERS
        if batch.pieces[0][0].is_step:
            on_time_s = -math.inf  # The target is not for steps.
            group = group.group if isinstance(group, StepGroup) else group
            senders = list(map(_request_id_of, batch.requests))
            self._step_rows += plan.rows
        for request, start, stop in batch.pieces:
            if stop == request.rows:  # A request that was split counts once, with its last row.
                waits_s.append(started_s - request.arrived_s)
                if request.arrived_s < on_time_s or request.deadline_s < judged_s:
                    late += not request.is_task
                if start and stop > self._policy.max_batch_size:
                    split_rows.append(stop)
        if waits_s:
            waits_s.sort()
            total_s = sum(waits_s)
            observe(metrics.waits, waits_s, total_s, 0.0)
            observe(metrics.latencies, waits_s, total_s, elapsed_s)
            if waits_s[-1] + elapsed_s > self._worst_s:
                self._worst_s = waits_s[-1] + elapsed_s
            metrics.late[0] += late
        hashes = self._hash_group(group) if type(group) is tuple else _NONE
        lengths = self._count_lengths(batch) if elapsed_s > SLOW_BATCH_S else _NONE
        contents = plan.rows, plan.padded_rows, split_rows, hashes, lengths, senders
        self._history.batches.append(
            (now_s, elapsed_s, batch.host_s, waits_s, late, self._refused, *contents)
        )
        self._refused = self._history.failed_in_a_row = 0

    def count_stateful(self) -> memoryview[float]:
        """The gauge of the stateful sequences that are held."""
        return self._metrics.add_stateful()

    def count_refusal(self, request: WorkerRequest, reason: RefusalReason) -> None:
        self._metrics.refusals[reason][0] += 1
        self._refused += 1
        self._refused_rows += request.rows
        if request.tenant:
            self._metrics.usage(request.tenant, request.message.tenant_has_key).refusals[0] += 1

    def count_isolated(self, batch: RunningBatch) -> None:
        """One request of this batch has failed by its own fault."""
        is_retry = batch.plan.reason is ReleaseReason.RETRY
        if self._batches is not None and (is_retry or len(batch.pieces) > 1):
            self._batches.isolated[0] += 1

    def count_error(self, error: BaseException) -> None:
        """A request has ended with it."""
        status, name = status_of(error), error_type(error)
        if not isinstance(error, Overloaded) and outcome_of(status, name) == "failed":
            self._period.add_error(name, status)

    def take_back_success(self) -> None:
        """A request of the batch that was just recorded has failed all the same."""
        self._taken_back += 1

    def note_no_rows(self, error: Exception) -> None:
        self._no_rows = str(error), time.monotonic()

    def change_policy(self, policy: BatchPolicy) -> None:
        """Batches made under other settings would give findings about the new ones."""
        self._policy = policy
        self._history.forget_batches()
        self._refused = 0

    def show_model(self) -> None:
        batches, dispatcher = self._batches, self._dispatcher
        if batches is not None and dispatcher is not None:
            cost = dispatcher.cost
            batches.fixed_s[0], batches.per_row_s[0] = cost.fixed_s, cost.per_row_s
            batches.error[0] = cost.error
            batches.concurrency[0] = dispatcher.concurrency
            batches.ceiling[0] = dispatcher.batch_ceiling

    def end_second(self, at: int) -> MethodLoad:
        self.show_model()
        self._metrics.running[0] = self._running
        self._metrics.patience_s[0] = self._patience_s() or 0.0
        if self._batches is not None:
            self._batches.show_groups(self._group_curves(lambda _: ""))
        self._period.end_second(second := self._second(at))
        self._before, self._worst_s, self._taken_back = self._totals(), 0.0, 0
        return self._update_load(second.queued)

    def show_load(self, load: float) -> None:
        self._metrics.load[0] = load

    def report(self) -> Report:
        dispatcher, policy = self._dispatcher, self._policy
        full_rows = policy.max_batch_size if policy.merge else 1
        activity, samples = self._history.report(full_rows, self._refused)
        self._period.add_to((activity, samples), self._second(this_second()))
        activity.queued = int(self._metrics.queued[0])
        activity.running, activity.patience_s = self._running, self._patience_s()
        activity.frame_columns = self._frames.columns()
        if self._no_rows is not None and time.monotonic() - self._no_rows[1] < PERIOD_S:
            activity.no_rows_error = self._no_rows[0]
        if dispatcher is not None and policy.merge:
            activity.curve = curve_of(dispatcher.cost, full_rows)
            activity.group_curves = self._group_curves(describe_group)
            activity.concurrency = dispatcher.concurrency
            if activity.queued and activity.recent.pressed_calls:
                activity.gpu_busy = gpu_busy_share()
            if dispatcher.batch_ceiling < full_rows:
                activity.ceiling_rows = dispatcher.batch_ceiling
        return activity, samples

    def _on_first_item(self, batch: RunningBatch, now_s: float) -> None:
        """Only a sequence is judged by it."""

    def _count_tenants(self, batch: RunningBatch) -> None:
        for (tenant, _, has_key), rows in batch.rows_by_tenant().items():
            if tenant:
                usage = self._metrics.usage(tenant, has_key)
                usage.rows[0] += rows
                usage.model_s[0] += batch.elapsed_s * rows / batch.plan.rows

    def _patience_s(self) -> float | None:
        patience_s = self._dispatcher.patience_s if self._dispatcher else math.inf
        return patience_s if patience_s < math.inf else None

    def _group_curves(self, describe: Callable[[Hashable], str]) -> list[GroupCurve]:
        costs = self._dispatcher.group_costs if self._dispatcher else []
        return [
            GroupCurve(describe(group), share, 1000 * cost.fixed_s, 1000 * cost.per_row_s)
            for cost, group, share in (costs[:_GROUPS_SHOWN] if len(costs) > 1 else ())
        ]

    def _hash_group(self, group: tuple[object, ...]) -> tuple[int, int]:
        hashes = hash(group), hash(group[-1])
        if hashes != self._last_hashes:
            self._last_hashes = hashes
            if tables := tables_in(group):
                self._frames.add(tables)
        return hashes

    def _count_lengths(self, batch: RunningBatch) -> tuple[int, int]:
        batches, layout = self._batches, self._method.layout
        cost = self._dispatcher and self._dispatcher.cost
        if batches is None or layout is None:
            return _NONE
        if layout.padding is None and not (cost and cost.padded_row_s(1) > cost.padded_row_s(0)):
            return _NONE
        longest, total = measure(batch.pieces)
        batches.length[0] += total
        batches.padding_length[0] += longest * batch.plan.rows - total
        return longest, total

    def _update_load(self, queued: int) -> MethodLoad:
        now_s, work, dispatcher = time.monotonic(), self._work(), self._dispatcher
        done = Work(*(new - old for new, old in zip(work, self._work_before, strict=True)))
        if dispatcher is not None and self._overlaps:
            done = done._replace(busy_s=done.busy_s / dispatcher.concurrency)
        best_row_s = dispatcher.best_row_s * self._share_of_load if dispatcher else 0.0
        elapsed_s = now_s - self._second_began_s
        load = self._load.update(done, queued, best_row_s, elapsed_s)
        if done.rows:
            self._step_share, self._step_rows = self._step_rows / done.rows, 0
        self._work_before, self._second_began_s = work, now_s
        return MethodLoad(requests=load * (1 - self._step_share), steps=load * self._step_share)

    def _work(self) -> Work:
        waits, model = self._metrics.waits, self._metrics.model
        return Work(
            rows=self._rows,
            refused_rows=self._refused_rows,
            requests=sum(waits[:-1]),
            calls=sum(model[:-1]),
            busy_s=model[-1] * self._share_of_load,
            model_s=model[-1],
            wait_s=waits[-1],
        )

    def _second(self, at: int) -> Second:
        """All since the last second ended."""
        changes = map(sub, self._totals(), self._before)
        timed, latency_s, refused, items, calls, rows, wait_s, model_s = changes
        requests = max(int(timed) - self._taken_back, 0)
        return Second(
            at,
            requests,
            int(refused),
            queued=int(self._metrics.queued[0]),
            mean_ms=round(1000 * latency_s / timed, 4) if requests else None,
            worst_ms=round(1000 * self._worst_s, 4) if requests else None,
            running=self._running,
            items=int(items),
            calls=int(calls),
            rows=int(rows),
            wait_s=round(wait_s, 6),
            model_s=round(model_s, 6),
        )

    def _totals(self) -> tuple[float, ...]:
        latencies, refusals = self._latencies(), self._metrics.refusals.values()
        items = sum(sum(cells[:-1]) for cells in self._items or ())
        refused, work = sum(cells[0] for cells in refusals), self._work()
        of_batches = work.calls, work.rows, work.wait_s, work.model_s
        return sum(latencies[:-1]), latencies[-1], refused, items, *of_batches

    def _latencies(self) -> memoryview[float]:
        return self._metrics.latencies


def observe(cells: memoryview[float], times_s: list[float], sum_s: float, added_s: float) -> None:
    """Add sorted times to a histogram, by the bucket: a batch's times fall in one or two."""
    start, count = 0, len(times_s)
    last = bisect_left(TIME_BOUNDS_S, times_s[-1] + added_s)
    while count > 1 and (bucket := bisect_left(TIME_BOUNDS_S, times_s[start] + added_s)) != last:
        stop = bisect_right(times_s, TIME_BOUNDS_S[bucket], start, key=lambda each: each + added_s)
        cells[bucket] += stop - start
        start = stop
    cells[last] += count - start
    cells[-1] += sum_s + count * added_s
