"""The dispatcher: eager batching in arrival order."""

from __future__ import annotations

import math
from collections import deque

from corkserve.dispatcher.cost import CostModel
from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.records import (
    Batch,
    Decision,
    Load,
    Refusal,
    RefusalReason,
    ReleaseReason,
    Request,
)


class CorkDispatcher:
    def __init__(self, policy: BatchPolicy) -> None:
        self.policy = policy
        self.cost = CostModel()
        self.batch_ceiling = policy.max_batch_size
        self._waiting: deque[Request] = deque()
        self._retries: deque[list[tuple[Request, int, int]]] = deque()
        self._running = 0
        self._urgency_s = math.inf

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def submit(self, request: Request, now_s: float, ahead_s: float = 0.0) -> Refusal | None:
        bound = self.policy.max_queue_size
        if bound is not None and self.queued >= bound and (self._running or self._waiting):
            return Refusal(request, RefusalReason.QUEUE_FULL, 1.0, "max_queue_size was reached.")
        self._waiting.append(request)
        self._urgency_s = min(self._urgency_s, request.deadline_s)
        return None

    def cancel(self, request: Request, now_s: float) -> None:
        if request in self._waiting:
            self._waiting.remove(request)

    def decide(self, now_s: float, can_run: bool = True) -> Decision:
        refusals = []
        if self._urgency_s <= now_s:
            for request in [r for r in self._waiting if r.deadline_s <= now_s]:
                self._waiting.remove(request)
                refusals.append(Refusal(request, RefusalReason.DEADLINE, 1.0, "Deadline passed."))
            self._urgency_s = min((r.deadline_s for r in self._waiting), default=math.inf)
        batch = None
        if can_run and self._running < self.policy.concurrency and (self._waiting or self._retries):
            pieces = self._retries.popleft() if self._retries else self._take()
            rows = sum(stop - start for _, start, stop in pieces)
            padded = next((size for size in self.policy.buckets if size >= rows), rows)
            reason = ReleaseReason.FULL if rows >= self.batch_ceiling else ReleaseReason.NO_GAIN
            group = pieces[0][0].group
            batch = Batch(pieces, rows, padded, group, reason, self.cost.predict_s(padded))
            self._running += 1
        if not self._waiting:
            self._urgency_s = math.inf
        return Decision(batch, refusals, self._urgency_s if self._urgency_s < math.inf else None)

    def _take(self) -> list[tuple[Request, int, int]]:
        if not self.policy.merge:
            request = self._waiting.popleft()
            return [(request, 0, request.rows)]
        pieces: list[tuple[Request, int, int]] = []
        room, group = self.batch_ceiling, self._waiting[0].group
        for request in [r for r in self._waiting if r.group == group]:
            left = request.rows - request._taken
            if not room or (left > room and pieces and not self.policy.split_requests):
                break
            rows = min(left, room)
            pieces.append((request, request._taken, request._taken + rows))
            request._taken += rows
            room -= rows
            if rows == left:
                self._waiting.remove(request)
        return pieces

    def finish(self, batch: Batch, now_s: float, elapsed_s: float) -> None:
        self._running -= 1
        self.cost.observe(batch.padded_rows, elapsed_s)

    def fail(
        self, batch: Batch, now_s: float, elapsed_s: float, out_of_memory: bool = False
    ) -> list[Request]:
        self._running -= 1
        pieces = batch.pieces
        if len(pieces) > 1 and self.policy.isolate_failures:
            self._retries.extendleft((pieces[len(pieces) // 2 :], pieces[: len(pieces) // 2]))
            return []
        for request, _, _ in pieces:
            self.cancel(request, now_s)
        return [request for request, _, _ in pieces]

    def observe(self, rows: int, elapsed_s: float) -> None:
        self.cost.observe(rows, elapsed_s)

    def backlog_s(self, now_s: float) -> float:
        return self.cost.predict_s(self.queued + self._running)

    def urgency_s(self) -> float:
        return self._urgency_s

    def load(self, now_s: float) -> Load:
        return Load(self.backlog_s(now_s), self.queued, self.cost.fixed_s, self.cost.per_row_s)
