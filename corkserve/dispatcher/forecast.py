"""When work will finish, and with how much margin a request is let in.

A refusal and a late answer are both a loss, so a worker that keeps up admits whatever has a fair
chance. A worker that must refuse some requests anyway loses nothing by being choosy. `strain`
measures which of the two this one is, and scales every caution here:

- a request's batch is taken to grow with the arrivals expected before it starts;
- the margins for the model's noise and the reply's journey widen;
- the queue is kept shorter than the target allows, though long enough to fill every batch.
"""

from __future__ import annotations

import math

from corkserve.dispatcher.cost import CostModel
from corkserve.dispatcher.pieces import count_rows
from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.queue import RequestQueue
from corkserve.dispatcher.records import NOTICEABLE_S, Batch, Request
from corkserve.dispatcher.recovery import Recovery

_FADE = 7 / 8  # of the traffic tallies, at each batch
_FULL_STRAIN_SHARE = 0.2  # of rows refused
_NEARLY_AS_CHEAP = 1.03
_MOST_CUSHION = 0.15  # of a request's time allowed
_MOST_TRANSIT = 0.2  # likewise


class Forecast:
    def __init__(
        self, policy: BatchPolicy, cost: CostModel, queue: RequestQueue, recovery: Recovery
    ) -> None:
        self._cost = cost
        self._queue = queue
        self._recovery = recovery
        self._merge = policy.merge
        self._concurrency = policy.concurrency
        self.running = 0
        self.running_rows = 0
        self._ends_s = 0.0  # the sum of the running batches' predicted ends
        self._promised_s: dict[Batch, float] = {}

        self.overhead_s = 0.0
        """What a batch takes beyond the model's own time: hand-over, replies, the next decision."""
        self.transit_s = 0.0
        """A request's usual journey here, which stands in for the journey of its reply."""
        self.batch_rows = 1
        """The size that a long queue is planned to drain in."""
        self.worst_row_s = 0.0
        self.safe_s = 0.0
        """With `worst_row_s` for each row, more than any request needs: a quick test of slack."""
        self.full_s = 0.0

        self.strain = 0.0
        self.busy_share = 0.0
        self._offered_per_s = 0.0
        self._served = self._refused = self._span_s = self._busy_s = 0.0
        self._usual_rows = 1.0
        self._tallied_s: float | None = None

    def call_s(self, rows: int, longest: int | None = None, total: int | None = None) -> float:
        """How long a batch holds the worker: zero, while the cost model cannot be trusted."""
        cost = self._cost
        return cost.predict_s(rows, longest, total) + self.overhead_s if cost.trusted else 0.0

    def drain_s(self, rows: int, lanes: int = 1) -> float:
        """The time to run `rows` that wait in `lanes` groups."""
        if rows <= 0 or not self._cost.trusted:
            return 0.0
        if not self._merge:
            queue = self._queue
            return self._unmerged_s(rows * queue.count / queue.rows if queue.rows else 1, rows)
        each = -(-rows // lanes)
        full, last = divmod(each - 1, self.batch_rows)
        return rows / each * (full * self.full_s + self.call_s(last + 1))

    def _unmerged_s(self, requests: float, rows: int) -> float:
        cost = self._cost
        work_s = requests * (cost.fixed_s + self.overhead_s) + rows * cost.per_row_s
        return work_s / self._concurrency

    def free_s(self, now_s: float) -> float:
        """When the next batch can start. An overdue batch is taken to be about to end."""
        if self.running < self._concurrency:
            return now_s
        return now_s + max(0.0, self._ends_s / self.running - now_s) / self._concurrency

    def backlog_s(self, now_s: float) -> float:
        return self.committed_s(now_s) + self.drain_s(self._queue.rows, len(self._queue.groups))

    def committed_s(self, now_s: float) -> float:
        """The work that nothing can go ahead of: what runs, and what is to run again."""
        running_s = max(0.0, self._ends_s - self.running * now_s) / self._concurrency
        if self._recovery.retries:
            running_s += self._retries_s()
        return running_s

    def _retries_s(self) -> float:
        return sum(self.call_s(count_rows(part)) for part in self._recovery.retries)

    def alone_s(self, request: Request, rows: int) -> float:
        """The least time in which `rows` of a request could run."""
        if self._merge and rows > self.batch_rows:
            return self.drain_s(rows)
        if self._cost.length_matters and request.lengths and rows == request.rows:
            total = sum(request.lengths)
            return self.call_s(rows, total // rows if self._merge else max(request.lengths), total)
        return self.call_s(rows)

    def reply_s(self, request: Request) -> float:
        """The margin for the reply to reach the caller."""
        allowed_s = request._due_s - request.arrived_s
        return min(2 * NOTICEABLE_S + 2 * self.transit_s, _MOST_TRANSIT * allowed_s)

    def admits(self, request: Request, now_s: float, ahead_s: float) -> bool:
        """Whether a newcomer is expected to finish in time behind what is already here."""
        own, others, lanes = self._queue.ahead_of(request)
        wait_s = self.free_s(now_s) - now_s + ahead_s
        if self._recovery.retries:
            wait_s += self._retries_s()
        if self._merge:
            full, last = divmod(own + request.rows - 1, self.batch_rows)
            wait_s += self.drain_s(others, lanes) + full * self.full_s
            joining = self.strain * self._offered_per_s * wait_s / (lanes + 1)
            run_s = self.call_s(min(self.batch_rows, last + 1 + int(joining)))
            if self._cost.length_matters and not full:
                run_s = max(run_s, self.alone_s(request, request.rows))
        else:
            wait_s += self.drain_s(own + others)
            run_s = self.alone_s(request, request.rows)
        margin_s = self.reply_s(request) * (1 + self.strain) + self._cost.error * run_s / 2
        if self.strain and request._due_s < math.inf:
            allowed_s = request._due_s - request.arrived_s
            noise_s = 3 * self._cost.error * math.sqrt(run_s * (run_s + wait_s))
            cushion_s = min(_MOST_CUSHION * allowed_s, (allowed_s - 2 * self.full_s) / 2)
            margin_s += self.strain * max(noise_s, cushion_s)
        return now_s + wait_s + run_s + margin_s <= request._due_s

    def refused(self, request: Request, rows: int) -> None:
        # What could not have been served even by an idle worker says nothing about load.
        if self.alone_s(request, rows) < request._due_s - request.arrived_s:
            self._refused += rows

    def woke(self, now_s: float) -> None:
        """Work has been refused, and yet the worker ran dry. After long, any overload is over."""
        self._cost.doubt()
        if self._tallied_s is not None and now_s - self._tallied_s > self.full_s:
            self.strain = self._refused = 0.0

    def started(self, batch: Batch) -> None:
        end_s = batch._started_s
        if self._cost.trusted:
            end_s += batch.predicted_s + self.overhead_s
        self._promised_s[batch] = end_s
        self._ends_s += end_s
        self.running += 1
        self.running_rows += batch.rows

    def ended(self, batch: Batch) -> None:
        self._ends_s -= self._promised_s.pop(batch)
        self.running -= 1
        self.running_rows -= batch.rows
        self._served += batch.rows
        if not self.running:
            self._ends_s = 0.0  # no rounding error outlives a busy spell

    def learn(self, batch: Batch, now_s: float, elapsed_s: float, transit_s: float) -> None:
        """Update the estimates that are not the cost model's, after a batch that succeeded."""
        held_s = now_s - batch._started_s
        self.overhead_s = _follow(self.overhead_s, held_s - elapsed_s)
        self.transit_s = _follow(self.transit_s, transit_s)
        self._usual_rows += (batch.rows - self._usual_rows) / 16

        self._span_s += held_s if self._tallied_s is None else now_s - self._tallied_s
        self._busy_s += held_s
        self._tallied_s = now_s
        offered = self._served + self._refused
        self.strain = min(1.0, self._refused / offered / _FULL_STRAIN_SHARE)
        if self._span_s > 0:
            self._offered_per_s = offered / self._span_s
            self.busy_share = self._busy_s / self._span_s
        self._served *= _FADE
        self._span_s *= _FADE
        self._busy_s *= _FADE
        self._refused = self._refused * _FADE if self._refused > 0.01 else 0.0

    def plan(self) -> None:
        """Derive from the cost model the numbers that each request is judged by."""
        cost, ceiling = self._cost, self._recovery.ceiling
        if not self._merge:
            size = 1
        elif cost.length_matters:
            size = min(ceiling, round(self._usual_rows))
        elif cost.fixed_s + cost.per_row_s * ceiling < NOTICEABLE_S or not cost.trusted:
            size = ceiling
        else:
            # The smallest size that is nearly as cheap as the best: growing past it gains nothing.
            sizes = {ceiling >> shift for shift in range(ceiling.bit_length())}
            sizes.update(size for size in cost.notable_sizes if size < ceiling)
            row_s = {size: self.call_s(size) / size for size in sizes}
            good_s = min(row_s.values()) * _NEARLY_AS_CHEAP
            size = min(size for size in sizes if row_s[size] <= good_s)
        self.batch_rows = size
        self.full_s = self.call_s(size)
        self.worst_row_s = 2 * max(self.call_s(1), self.full_s / size)
        self.safe_s = 4 * (self.call_s(ceiling) * (1 + cost.error) + self.transit_s + NOTICEABLE_S)


def _follow(mean_s: float, sample_s: float) -> float:
    """A moving mean that one hiccup cannot move far."""
    return mean_s + (max(0.0, min(sample_s, 4 * mean_s + NOTICEABLE_S)) - mean_s) / 8
