"""The dispatcher: told of arrivals and finished batches, it says what to run and what to refuse.

It has no clock, does no I/O and is not thread-safe. The driver passes the time in, and calls
`decide` after submitting, after a batch ends, and at the last decision's `wake_at_s`.

Every request that `submit` accepts ends in exactly one way: all of its rows run in batches that
finish, `decide` refuses it, `fail` returns it, or the driver cancels or abandons it.
"""

from __future__ import annotations

import math

from corkserve.dispatcher.admission import Admission
from corkserve.dispatcher.arrivals import Arrivals
from corkserve.dispatcher.composer import Composer
from corkserve.dispatcher.cost import CostModel
from corkserve.dispatcher.forecast import Forecast
from corkserve.dispatcher.pieces import count_rows, measure
from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.queue import Lineup, RequestQueue
from corkserve.dispatcher.records import (
    NOTICEABLE_S,
    TIMER_SLACK_S,
    Batch,
    Decision,
    Load,
    Piece,
    Refusal,
    RefusalReason,
    ReleaseReason,
    Request,
)
from corkserve.dispatcher.recovery import Recovery
from corkserve.dispatcher.strategies import build_strategy
from corkserve.dispatcher.turns import Turns
from corkserve.dispatcher.waiting import Hold, Release, Waiting

_QUICK_BATCHES_PER_LESSON = 16  # learning from each would cost as much as running it
_NOTHING = Decision(None, (), None)


class CorkDispatcher:
    """Batches one method's requests on one worker."""

    def __init__(self, policy: BatchPolicy) -> None:
        self.policy = policy
        self.cost = CostModel(policy.buckets if policy.merge else ())
        self._strategy = build_strategy(policy)
        self._queue = RequestQueue()
        self._recovery = Recovery(policy)
        self._forecast = Forecast(policy, self.cost, self._queue, self._recovery)
        self._admission = Admission(policy, self.cost, self._queue, self._recovery, self._forecast)
        self._composer = Composer(policy, self.cost, self._forecast, self._strategy.rearranges)
        self._turns = Turns(self._queue, self._forecast, policy.merge)
        self._arrivals: Arrivals | None = None  # only while a call is dear enough to wait for

        has_target = policy.merge and policy.max_latency_ms is not None
        self._target_s = (policy.max_latency_ms or 0) / 1000 if has_target else math.inf
        self._transit_s = 0.0
        self._free_since_s = -math.inf
        self._last_group: object = None
        self._lessons_to_skip = 0
        self._forecast.plan()

    @property
    def queued(self) -> int:
        """How many requests wait, to run or to run again."""
        if self._recovery.retries:
            return self._queue.count + sum(not r._left for r in self._recovery.waiting())
        return self._queue.count

    @property
    def batch_ceiling(self) -> int:
        """The most rows in a batch: `max_batch_size`, or less after running out of memory."""
        return self._recovery.ceiling

    def submit(self, request: Request, now_s: float, ahead_s: float = 0.0) -> Refusal | None:
        """Queue a request, or refuse it. `ahead_s` is other work that holds the worker first."""
        queue, forecast = self._queue, self._forecast
        due_s = request.arrived_s + self._target_s
        if request.deadline_s < due_s:
            due_s = request.deadline_s
        request._due_s = due_s
        self._transit_s = now_s - request.arrived_s
        empty = not (queue.count or forecast.running or ahead_s or self._recovery.retries)
        if self._arrivals is not None:
            self._arrivals.arrived(now_s, empty, self.cost.fixed_s)
        if empty and request.deadline_s > now_s:
            self._admission.exempt = request
            if forecast.strain:
                forecast.woke(now_s)
        elif (
            queue.count >= self._admission.bound
            or now_s
            + ahead_s
            + forecast.safe_s
            + forecast.worst_row_s * (queue.rows + request.rows)
            >= due_s
        ):
            reason = self._admission.screen(request, now_s, ahead_s)
            if reason is not None:
                return Refusal(request, reason, self.backlog_s(now_s) + ahead_s)
        queue.push(request)
        return None

    def cancel(self, request: Request, now_s: float) -> None:
        """Drop whatever of a request has not started. Harmless at any time."""
        self._admission.drop(request)

    def decide(self, now_s: float, can_run: bool = True) -> Decision:
        """What to do now. Without `can_run`, requests are shed but no batch is released."""
        queue, forecast = self._queue, self._forecast
        if not (queue.count or self._recovery.retries or self._admission.refusals):
            return _NOTHING
        batch = None
        wake_at_s = self._admission.shed(now_s)
        if can_run and forecast.running < self.policy.concurrency:
            outcome = self._next_batch(now_s)
            if isinstance(outcome, Batch):
                batch = outcome
                forecast.started(batch)
                wake_at_s = self._admission.shed(now_s)
            elif outcome < wake_at_s:
                wake_at_s = outcome
        refusals = self._admission.refusals
        if refusals:
            self._admission.refusals = []
        return Decision(batch, refusals or (), wake_at_s if wake_at_s < math.inf else None)

    def finish(self, batch: Batch, now_s: float, elapsed_s: float) -> None:
        """A batch succeeded, after `elapsed_s` in the model."""
        cost, forecast = self.cost, self._forecast
        forecast.ended(batch)
        self._recovery.succeeded(batch)
        self._free_since_s = now_s
        if self._lessons_to_skip and elapsed_s < NOTICEABLE_S:
            self._lessons_to_skip -= 1
            return
        cost.observe(batch.rows, elapsed_s, *measure(batch.pieces))
        forecast.learn(batch, now_s, elapsed_s, self._transit_s)
        forecast.plan()
        quick = max(elapsed_s, batch.predicted_s) < NOTICEABLE_S and cost.samples > 32
        self._lessons_to_skip = _QUICK_BATCHES_PER_LESSON - 1 if quick else 0
        if not quick and self.policy.merge and cost.predict_s(1) > 2 * NOTICEABLE_S:
            self._arrivals = self._arrivals or Arrivals()
            self._arrivals.replied(now_s, len({r for r, _, _ in batch.pieces if not r._left}))
            self._last_group = batch.group
        else:
            self._arrivals = None

    def fail(
        self, batch: Batch, now_s: float, elapsed_s: float, out_of_memory: bool = False
    ) -> list[Request]:
        """A batch raised. Returns the requests that fail now; the others will run again."""
        self._forecast.ended(batch)
        self._free_since_s = now_s
        failed = self._recovery.failed(batch, out_of_memory)
        for request in failed:
            self._admission.drop(request)
        self._forecast.plan()
        return failed

    def abandon(self, batch: Batch, now_s: float) -> None:
        """A batch is over and the driver has ended its requests. Nothing is learned or retried."""
        self._forecast.ended(batch)
        self._free_since_s = now_s
        for request, _, _ in batch.pieces:
            self._admission.drop(request)

    def observe(self, rows: int, elapsed_s: float) -> None:
        """Learn from a call made outside the dispatcher, such as a warm-up."""
        self.cost.observe(rows, elapsed_s)
        self._forecast.plan()

    def backlog_s(self, now_s: float) -> float:
        """The predicted time to finish what runs and waits."""
        return self._forecast.backlog_s(now_s)

    def urgency_s(self) -> float:
        """The earliest deadline among the waiting requests, or infinity."""
        due_s = self._queue.earliest_due_s()
        if self._recovery.retries:
            return min([due_s, *(request._due_s for request in self._recovery.waiting())])
        return due_s

    def load(self, now_s: float) -> Load:
        """A report for `Router.report`."""
        cost, forecast, rows = self.cost, self._forecast, self._queue.rows
        share = cost.trusted / self.policy.concurrency
        fixed_s = cost.fixed_s + forecast.overhead_s
        gather_s = 0.0
        if self._arrivals is not None and self._strategy.rearranges:
            returning = self._arrivals.returning
            if returning.expected > 1:
                gather_s = returning.best_wait_s(
                    now_s, math.inf, fixed_s / returning.expected, fixed_s
                )
        return Load(
            self.backlog_s(now_s),
            rows + forecast.running_rows,
            rows % forecast.batch_rows,
            forecast.batch_rows,
            fixed_s * share,
            cost.per_row_s * share,
            gather_s,
        )

    def _next_batch(self, now_s: float) -> Batch | float:
        """The batch to run now, or else when to ask again."""
        queue, ceiling = self._queue, self._recovery.ceiling
        if self._recovery.retries:
            pieces = self._recovery.next_retry()
            if pieces:
                return self._batch(pieces, count_rows(pieces), ReleaseReason.RETRY, now_s)
        if not queue.count:
            return math.inf
        lineup = self._turns.first(ceiling, now_s)
        if not self.policy.merge:
            rows = lineup.head.rows
            return self._take(
                lineup, [(lineup.head, 0, rows)], rows, ReleaseReason.UNBATCHED, now_s
            )

        plan = self._plan(lineup, now_s)
        if isinstance(plan, Hold):
            until_s = plan.until_s
            for lineup in self._turns.others(lineup):  # noqa: B020 (each group fills on its own)
                plan = self._plan(lineup, now_s)
                if isinstance(plan, Release):
                    break
                until_s = min(until_s, plan.until_s)
            if isinstance(plan, Hold):
                return until_s

        size = max(1, min(plan.rows, ceiling))
        head = lineup.head
        keep_time = True
        if head is self._admission.exempt:  # if it is late anyway, a small batch would help nobody
            keep_time = now_s + self._forecast.alone_s(head, head._left) < head._due_s
        elif lineup.count > 1:
            laggards = self._composer.laggards(lineup, size, now_s)
            if laggards and self._admission.exempt not in laggards:
                for request in laggards:
                    self._admission.refuse(request, RefusalReason.SHED, now_s)
                return self._next_batch(now_s)
        pieces, rows, reason = self._composer.compose(lineup, size, plan.reason, now_s, keep_time)
        return self._take(lineup, pieces, rows, reason, now_s)

    def _plan(self, lineup: Lineup, now_s: float) -> Release | Hold:
        """Ask the strategy, and overrule a hold that would make a request late or be in vain."""
        queue, forecast, ceiling = self._queue, self._forecast, self._recovery.ceiling
        arrivals = self._arrivals
        if arrivals and (len(queue.groups) > 1 or lineup.head.group != self._last_group):
            arrivals = None  # there is other work to do, or those expected could not join
        waiting = Waiting(lineup, ceiling, self.cost, arrivals, self._free_since_s)
        plan = self._strategy.plan(waiting, now_s)
        if isinstance(plan, Release):
            return plan
        if lineup.rows >= ceiling or queue.count >= self._admission.bound:
            return Release(ceiling, ReleaseReason.FULL)
        due_s = lineup.earliest_due_s()
        if due_s < math.inf:
            run_s = forecast.drain_s(queue.rows + 1, len(queue.groups)) * (1 + 3 * self.cost.error)
            if not self.cost.trusted:
                run_s = (due_s - lineup.oldest_s()) / 2
            last_s = due_s - run_s - 2 * forecast.transit_s - TIMER_SLACK_S
            if last_s <= now_s:
                return Release(ceiling, ReleaseReason.DEADLINE)
            if last_s < plan.until_s:
                return Hold(last_s)
        return plan if plan.until_s > now_s else Release(ceiling)

    def _take(
        self, lineup: Lineup, pieces: list[Piece], rows: int, reason: ReleaseReason, now_s: float
    ) -> Batch:
        self._queue.take(pieces)
        self._turns.led(lineup, self._recovery.ceiling)
        if self._admission.exempt is not None and not self._admission.exempt._left:
            self._admission.exempt = None
        return self._batch(pieces, rows, reason, now_s)

    def _batch(self, pieces: list[Piece], rows: int, reason: ReleaseReason, now_s: float) -> Batch:
        cost = self.cost
        shape = measure(pieces) if cost.length_matters else ()
        return Batch(
            pieces, rows, cost.padded_rows(rows), reason, cost.predict_s(rows, *shape), now_s
        )
