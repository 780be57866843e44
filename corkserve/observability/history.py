"""A method's last batches, and their summary.

Serving only appends a tuple for each batch. Everything else is worked out when somebody asks.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from itertools import groupby, starmap
from typing import Any, NamedTuple

from corkserve.dispatcher.cost import CostModel
from corkserve.observability import PERIOD_S
from corkserve.observability.snapshot import Activity, Curve, FrameColumn, Recent, Second

_RECENT_BATCHES = 256
_GAPS_KEPT = 1024  # Between items.
_TABLES_KEPT = 64
_WAITS_SENT = 8  # Of each batch, for percentiles.
_CURVE_POINTS = 64
_PERCENTILES = (50, 95, 99)
_LARGEST_WINS = ("seconds", "largest_request_rows")
_SUMMED = set(Second.__struct_fields__) - {"at", "mean_ms", "worst_ms"}


Table = dict[str, str]  # Each column's dtype, in order.


class BatchRecord(NamedTuple):
    """What is remembered of one batch."""

    ended_s: float
    elapsed_s: float
    host_s: float | None  # How much of that the host worked, if that was measured.
    waits_s: Sequence[float]  # Sorted. Only of the requests whose last row was in this batch.
    late: int
    refused: int  # Requests refused since the previous batch.
    rows: int = 1
    padded_rows: int = 1
    split_rows: Sequence[int] = ()  # The sizes of requests that were too large for one batch.
    group: tuple[int, int] = (0, 0)  # Hashes of the whole group, and of its options.
    lengths: tuple[int, int] = (0, 0)  # The longest row, and the sum of all rows.
    senders: Sequence[int] = ()  # If its requests are steps, their sequences' request ids.
    took_last_slot: bool = False  # If it is a sequence.


Samples = list[tuple[float, float]]  # Times in milliseconds, each with how many it stands for.
# One worker's activity, and samples for its fields of percentiles, by name.
Report = tuple[Activity, dict[str, Samples]]


class History:
    """One worker's record of a method's recent batches, items and failures."""

    def __init__(self) -> None:
        self.batches: deque[tuple[Any, ...]] = deque(maxlen=_RECENT_BATCHES)  # As `BatchRecord`.
        # A generator's: when an item was sent, and after how long.
        self.first_items: deque[tuple[float, float]] = deque(maxlen=_RECENT_BATCHES)
        self.later_items: deque[tuple[float, float]] = deque(maxlen=_GAPS_KEPT)
        self.failed_in_a_row = 0
        self._failed_s = 0.0

    def add_failure(self, now_s: float) -> None:
        self.failed_in_a_row += 1
        self._failed_s = now_s

    def forget_batches(self) -> None:
        for each in (self.batches, self.first_items, self.later_items):
            each.clear()

    def report(self, full_rows: int, refused_since: int) -> Report:
        """Summarise the last five minutes. `refused_since` counts refusals since the last batch."""
        since_s = time.monotonic() - PERIOD_S
        batches = [batch for batch in starmap(BatchRecord, self.batches) if batch.ended_s > since_s]
        activity = Activity(1, recent=_totals(batches, full_rows))
        activity.recent.refused += refused_since
        activity.failed_in_a_row = self.failed_in_a_row if self._failed_s > since_s else 0
        activity.timings = [(batch.rows, round(batch.elapsed_s * 1000, 4)) for batch in batches]
        latencies = [
            ((wait_s + batch.elapsed_s) * 1000, weight)
            for batch in batches
            for wait_s, weight in some_waits(batch)
        ]
        first, later = (
            [(1000 * time_s, 1.0) for at_s, time_s in items if at_s > since_s]
            for items in (self.first_items, self.later_items)
        )
        return activity, {
            "latency_ms": latencies,
            "first_item_ms": first,
            "between_items_ms": later,
        }


class DataFrameHistory:
    """The columns of the DataFrames in a method's last batches, which show why they stay apart."""

    def __init__(self) -> None:
        self._batches: deque[tuple[float, Sequence[Table]]] = deque(maxlen=_TABLES_KEPT)

    def add(self, tables: Sequence[Table]) -> None:
        """Record the DataFrames among one batch's arguments."""
        self._batches.append((time.monotonic(), tables))

    def columns(self) -> list[FrameColumn] | None:
        """The columns of the first argument that has varied. None if no DataFrame was seen."""
        since_s = time.monotonic() - PERIOD_S
        batches = [tables for at_s, tables in self._batches if at_s > since_s]
        for seen in zip(*batches, strict=False):
            if len({tuple(table.items()) for table in seen}) > 1:
                names = dict.fromkeys(name for table in seen for name in table)
                return [
                    FrameColumn(
                        name,
                        sorted({table[name] for table in seen if name in table}),
                        any(name not in table for table in seen),
                    )
                    for name in names
                ]
        return [] if batches else None


def some_waits(batch: BatchRecord) -> list[tuple[float, float]]:
    """A few of its requests' waits, each with how many it stands for."""
    step = len(batch.waits_s) // _WAITS_SENT + 1
    some_s = batch.waits_s[step // 2 :: step]
    return [(wait_s, len(batch.waits_s) / len(some_s)) for wait_s in some_s]


def curve_of(cost: CostModel, max_rows: int) -> Curve | None:
    """The learned cost as points to draw, or None while it is not trusted."""
    if not cost.trusted:
        return None
    # Dense where batches have been seen, since that is where the page looks.
    seen = min(max_rows, max(2 * cost.largest_rows, 4))
    sizes = sorted({*range(1, seen, -(-seen // _CURVE_POINTS)), seen, max_rows})
    points = [(rows, cost.predict_s(rows) * 1000) for rows in sizes]
    return Curve(cost.fixed_s * 1000, cost.per_row_s * 1000, cost.error, points)


def combine(reports: Sequence[Report]) -> Activity:
    """The activity of all of a method's workers."""
    parts = [activity for activity, _ in reports]
    recent = Recent()
    for name in Recent.__struct_fields__ if parts else ():
        values = [getattr(part.recent, name) for part in parts]
        setattr(recent, name, max(values) if name in _LARGEST_WINS else sum(values))
    busiest_first = sorted(parts, key=lambda part: -part.recent.rows)
    seconds = sorted((second for part in parts for second in part.timeline), key=lambda s: s.at)
    frames = [part.frame_columns for part in parts if part.frame_columns is not None]
    return Activity(
        workers=len(parts),
        queued=sum(part.queued for part in parts),
        running=sum(part.running for part in parts),
        sequence_s=next((part.sequence_s for part in busiest_first if part.sequence_s), None),
        concurrency=max((part.concurrency for part in parts if part.concurrency), default=None),
        patience_s=min((part.patience_s for part in parts if part.patience_s), default=None),
        gpu_busy=max((part.gpu_busy for part in parts if part.gpu_busy is not None), default=None),
        ceiling_rows=min((part.ceiling_rows for part in parts if part.ceiling_rows), default=None),
        no_rows_error=next((part.no_rows_error for part in parts if part.no_rows_error), None),
        failed_in_a_row=max((part.failed_in_a_row for part in parts), default=0),
        frame_columns=max(frames, key=len, default=None),
        recent=recent,
        curve=next((part.curve for part in busiest_first if part.curve), None),
        group_curves=next((part.group_curves for part in busiest_first if part.group_curves), []),
        timings=[timing for part in parts for timing in part.timings],
        latency_ms=percentiles(reports, "latency_ms"),
        first_item_ms=percentiles(reports, "first_item_ms"),
        between_items_ms=percentiles(reports, "between_items_ms"),
        timeline=[_merged(list(same)) for _, same in groupby(seconds, key=lambda s: s.at)],
    )


def _totals(batches: Sequence[BatchRecord], full_rows: int) -> Recent:
    recent = Recent(calls=len(batches))
    before: BatchRecord | None = None
    for batch in batches:
        requests, wait_s = len(batch.waits_s), sum(batch.waits_s)
        arrived_s = batch.ended_s - batch.elapsed_s - max(batch.waits_s, default=0.0)
        recent.seconds = max(recent.seconds, batches[-1].ended_s - arrived_s)
        recent.largest_request_rows = max((recent.largest_request_rows, *batch.split_rows))
        recent.requests += requests
        recent.rows += batch.rows
        recent.padding_rows += batch.padded_rows - batch.rows
        recent.full_calls += batch.rows >= full_rows
        recent.split_requests += len(batch.split_rows)
        recent.refused += batch.refused
        recent.late += batch.late
        recent.wait_s += wait_s
        recent.latency_s += wait_s + requests * batch.elapsed_s
        recent.model_s += batch.elapsed_s
        if batch.host_s is not None:
            recent.pressed_calls += 1
            recent.pressed_model_s += batch.elapsed_s
            recent.pressed_host_s += batch.host_s
        recent.padded_length += batch.lengths[0] * batch.rows
        recent.length += batch.lengths[1]
        came_early = before is not None and arrived_s < before.ended_s - before.elapsed_s / 10
        recent.overlapping_calls += requests > 1 or came_early
        if before and before.rows < full_rows and arrived_s < before.ended_s - before.elapsed_s:
            if batch.group[1] != before.group[1]:
                recent.parted_by_options += 1
            elif batch.group != before.group:
                recent.parted_by_shapes += 1
        recent.last_slots += batch.took_last_slot
        before = batch
    _count_steps(batches, recent)
    return recent


def _count_steps(batches: Sequence[BatchRecord], recent: Recent) -> None:
    last_batch: dict[int, int] = {}  # By sequence.
    for number, batch in enumerate(each for each in batches if each.senders):
        recent.steps += len(batch.senders)
        for sender in filter(None, batch.senders):
            if sender in last_batch:
                recent.repeated_steps += 1
                recent.passed_over_steps += last_batch[sender] < number - 1
            last_batch[sender] = number


def percentiles(reports: Sequence[Report], name: str) -> dict[str, float]:
    weighted = [each for _, samples in reports for each in samples.get(name, ())]
    found: dict[str, float] = {}
    total, below = sum(weight for _, weight in weighted), 0.0
    for value, weight in sorted(weighted):
        below += weight
        for percentile in _PERCENTILES:
            if below >= total * percentile / 100:
                found.setdefault(f"p{percentile}", value)
    return found


def _merged(same: list[Second]) -> Second:
    if len(same) == 1:
        return same[0]
    sums = {name: sum(getattr(each, name) for each in same) for name in _SUMMED}
    total_ms = sum((each.mean_ms or 0) * each.requests for each in same)
    return Second(
        at=same[0].at,
        mean_ms=total_ms / sums["requests"] if sums["requests"] else None,
        worst_ms=max((each.worst_ms for each in same if each.worst_ms), default=None),
        **sums,
    )
