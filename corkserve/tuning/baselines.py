"""The usual ways to batch, to compare the dispatcher with.

They are given the advantages that real servers have: one queue shared by all workers, and no work
on requests that have already expired.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from corkserve.dispatcher import Batch, Decision, Refusal, RefusalReason, ReleaseReason, Request
from corkserve.tuning.scenario import Scenario


@dataclass(frozen=True)
class Fixed:
    """Run `size` rows, or what there is once the oldest has waited `window_s` (0 is eager)."""

    size: int
    window_s: float = 0.0
    bound: float = math.inf
    """How many requests may wait."""


@dataclass(frozen=True)
class Aimd:
    """Eager, with a size that grows by one until a batch takes over `budget_s`, then shrinks."""

    budget_s: float
    bound: float = math.inf


Baseline = Fixed | Aimd


class BaselineBatcher:
    """A baseline behind the dispatcher's interface. Requests are never split."""

    def __init__(self, baseline: Baseline, scenario: Scenario) -> None:
        policy = scenario.policy
        self._bound = baseline.bound
        self._most = policy.max_batch_size
        self._buckets = policy.buckets
        self._target_s = (policy.max_latency_ms or math.inf) / 1000
        self._size, self._window_s, self._budget_s = float(self._most), 0.0, None
        if isinstance(baseline, Fixed):
            self._size, self._window_s = baseline.size, baseline.window_s
        else:
            self._budget_s = baseline.budget_s
        self._lanes: dict[Hashable, deque[Request]] = {}
        self._rows: dict[Hashable, int] = {}
        self._count = 0

    def submit(self, request: Request, now_s: float) -> Refusal | None:
        if self._count >= self._bound:
            return Refusal(request, RefusalReason.QUEUE_FULL, 0.0)
        if request.group not in self._lanes:
            self._lanes[request.group], self._rows[request.group] = deque(), 0
        self._lanes[request.group].append(request)
        self._rows[request.group] += request.rows
        self._count += 1
        return None

    def decide(self, now_s: float, can_run: bool = True) -> Decision:
        if not can_run:
            return Decision(None, (), None)
        expired = []
        for lane in self._lanes.values():
            while lane and lane[0].arrived_s + self._target_s < now_s:
                expired.append(Refusal(self._pop(lane), RefusalReason.SHED, 0.0))
        lanes = sorted(filter(None, self._lanes.values()), key=lambda lane: lane[0].arrived_s)
        for lane in lanes:
            if self._rows[lane[0].group] >= int(self._size) or self._closes_s(lane) <= now_s:
                return Decision(self._batch(lane, now_s), expired, None)
        return Decision(None, expired, self._closes_s(lanes[0]) if lanes else None)

    def finish(self, batch: Batch, now_s: float, elapsed_s: float) -> None:
        if self._budget_s is not None:
            slow = elapsed_s > self._budget_s
            self._size = max(1, batch.rows * 0.9) if slow else min(self._most, self._size + 1)

    def fail(self, batch: Batch, now_s: float, elapsed_s: float) -> list[Request]:
        return [request for request, _, _ in batch.pieces]

    def _closes_s(self, lane: deque[Request]) -> float:
        return lane[0].arrived_s + self._window_s

    def _pop(self, lane: deque[Request]) -> Request:
        request = lane.popleft()
        self._count -= 1
        self._rows[request.group] -= request.rows
        return request

    def _batch(self, lane: deque[Request], now_s: float) -> Batch:
        pieces = []
        rows = 0
        while lane and (not rows or rows + lane[0].rows <= self._size):
            request = self._pop(lane)
            pieces.append((request, 0, request.rows))
            rows += request.rows
        padded = next((bucket for bucket in self._buckets if bucket >= rows), rows)
        return Batch(pieces, rows, padded, ReleaseReason.WINDOW, 0.0, now_s)
