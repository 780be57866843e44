"""What happens after a batch raises.

The batch is halved and each half runs again by itself, never with newcomers, until the request at
fault fails alone. Running out of memory halves by rows instead, and lowers the ceiling on later
batches. Every extra call is paid from a budget that successes refill, so a model that fails on
everything is soon called just once a batch. Each group may owe only half of that budget, so
an option that always fails does not end isolation for the callers of other options.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable

from corkserve.dispatcher.pieces import cut
from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.records import Batch, Piece, ReleaseReason, Request

_CALLS_EARNED_BY_A_SUCCESS = 2  # for each request
_CALLS_EARNED_BY_A_FAILURE = 0.25  # for each batch: lets isolation resume when no batch succeeds
_MOST_DEBTORS = 64
_FIRST_PATIENCE = 16  # full batches that must succeed before the ceiling is raised
_MOST_PATIENCE = 1024


class Recovery:
    def __init__(self, policy: BatchPolicy) -> None:
        self._policy = policy
        self.ceiling = policy.max_batch_size
        self.retries: deque[list[Piece]] = deque()
        self.is_healing = False
        """Whether the budget or the ceiling has yet to return to full, as successes make them."""
        self._debt = 0.0  # extra model calls that have not been earned back
        self._debts: dict[Hashable, float] = {}  # the same by group, the latest to change last
        self._ceiling_before_failure = self.ceiling
        self._patience = _FIRST_PATIENCE
        self._successes = 0
        self._proven = 0  # while a raised ceiling is on trial, the one before it

    def change_policy(self, policy: BatchPolicy) -> None:
        is_lowered = self.ceiling < self._policy.max_batch_size
        size = policy.max_batch_size
        self._policy = policy
        self.ceiling = self._whole_bucket(min(self.ceiling, size)) if is_lowered else size
        self._ceiling_before_failure = self.ceiling
        self._most_debt = max(2 * size, 32)  # of one group
        self.is_healing = True

    def waiting(self) -> list[Request]:
        """The requests that have rows to be run again."""
        pieces = (piece for part in self.retries for piece in part)
        return list(dict.fromkeys(request for request, _, _ in pieces if not request._dropped))

    def next_retry(self) -> list[Piece] | None:
        while self.retries:
            pieces = [piece for piece in self.retries.popleft() if not piece[0]._dropped]
            if pieces:
                pieces, rest = cut(pieces, self.ceiling, self._policy.split_requests)
                if rest:
                    self.retries.appendleft(rest)
                return pieces
        return None

    def forget_dropped(self) -> None:
        while self.retries and all(request._dropped for request, _, _ in self.retries[0]):
            self.retries.popleft()

    def succeeded(self, batch: Batch) -> None:
        self._charge(batch.group, -_CALLS_EARNED_BY_A_SUCCESS * len(batch.pieces))
        lowered = self.ceiling < self._policy.max_batch_size
        self.is_healing = lowered or bool(self._debt or self._debts)
        if lowered and batch.padded_rows >= self.ceiling:
            self._successes += 1
            if self._successes >= self._patience:
                self._raise_ceiling()

    def failed(self, batch: Batch, out_of_memory: bool) -> list[Request]:
        """Queue the parts to run again, or else return the requests that fail."""
        policy = self._policy
        self.is_healing = True
        requests = list(dict.fromkeys(request for request, _, _ in batch.pieces))
        is_first = batch.reason is not ReleaseReason.RETRY
        if is_first:
            self._ceiling_before_failure = self.ceiling
            self._charge(batch.group, -_CALLS_EARNED_BY_A_FAILURE)
        by_rows = out_of_memory and policy.split_requests and policy.merge
        parts = batch.rows if by_rows else len(requests)
        if out_of_memory and parts > 1:
            self._lower_ceiling(batch.padded_rows)
        elif out_of_memory:
            self.ceiling = self._ceiling_before_failure  # the input was at fault, not the size

        # A search that cannot reach a single request would help nobody.
        needed = 2 * math.ceil(math.log2(parts)) if is_first else 2
        if parts == 1 or not policy.isolate_failures or self._budget(batch.group) < needed:
            return [request for request in requests if not request._dropped]
        self._charge(batch.group, 2)
        if by_rows:
            first, second = cut(batch.pieces, (batch.rows + 1) // 2, split=True)
        else:
            front = set(requests[: len(requests) // 2])
            first = [piece for piece in batch.pieces if piece[0] in front]
            second = [piece for piece in batch.pieces if piece[0] not in front]
        self.retries.extendleft((second, first))
        return []

    def _budget(self, group: Hashable) -> float:
        most = self._most_debt
        return min(most - self._debts.get(group, 0.0), 2 * most - self._debt)

    def _charge(self, group: Hashable, calls: float) -> None:
        self._debt = max(0.0, self._debt + calls)
        debt = self._debts.pop(group, 0.0) + calls
        if debt > 0:
            self._debts[group] = debt
            if len(self._debts) > _MOST_DEBTORS:
                del self._debts[next(iter(self._debts))]

    def _lower_ceiling(self, failed_rows: int) -> None:
        size = (failed_rows + 1) // 2
        if 0 < self._proven < failed_rows:  # the trial failed: go back, and wait longer next time
            size = self._proven
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._proven = 0
        self._successes = 0
        self.ceiling = min(self.ceiling, self._whole_bucket(size))

    def _whole_bucket(self, size: int) -> int:
        return max((bucket for bucket in self._policy.buckets if bucket <= size), default=size)

    def _raise_ceiling(self) -> None:
        if self._proven:  # the last trial went well
            self._patience = max(self._patience // 2, _FIRST_PATIENCE)
        self._proven = self.ceiling
        self._successes = 0
        larger = (bucket for bucket in self._policy.buckets if bucket > self.ceiling)
        size = next(larger, self.ceiling + max(1, self.ceiling // 8))
        self.ceiling = min(size, self._policy.max_batch_size)
