"""The dispatcher: told of arrivals and finished batches, it says what to run and what to refuse.

It has no clock, does no I/O and is not thread-safe. The driver passes the time in, and calls
`decide` after submitting, after a batch ends, and at the last decision's `wake_at_s`.

Every request that `submit` accepts ends in exactly one way: all of its rows run in batches that
finish, `decide` refuses it, `fail` returns it, or the driver cancels or abandons it.

There is nothing to plan for a lone caller, and for a model that takes microseconds planning costs
more than running. In both cases requests bypass the queue, in the `_express` list, and most timings
are not learned from. Anything unusual first moves them to the queue, which gives the same answers.
"""

from __future__ import annotations

import math

from corkserve.dispatcher.admission import Admission
from corkserve.dispatcher.arrivals import Arrivals
from corkserve.dispatcher.cost import CostModel
from corkserve.dispatcher.forecast import Forecast
from corkserve.dispatcher.pieces import measure
from corkserve.dispatcher.planner import Planner
from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.queue import RequestQueue
from corkserve.dispatcher.records import (
    NOTICEABLE_S,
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
from corkserve.dispatcher.strategies import Adaptive, build_strategy
from corkserve.exceptions import ConfigurationError

_LESSONS_BEFORE_SKIPPING = 32
_BATCHES_PER_LESSON = 16
_LONE_STREAK = 6  # batches of one request, with nothing else waiting
_STEADY_ERROR = 0.05
_NOTHING = Decision(None, (), None)
_new_tuple = tuple.__new__  # builds a Decision without a Python call


class CorkDispatcher:
    """Batches one method's requests on one worker."""

    def __init__(self, policy: BatchPolicy) -> None:
        self.policy = policy
        self.cost = cost = CostModel()
        self._queue = queue = RequestQueue()
        self._recovery = recovery = Recovery(policy)
        self._forecast = forecast = Forecast(policy, cost, queue, recovery)
        self._admission = admission = Admission(policy, cost, queue, recovery, forecast)
        self._planner = Planner(policy, cost, queue, recovery, forecast, admission)
        self._transit_s = 0.0
        self._lessons_to_skip = 0
        self._unremarkable_s = 0.0  # a timing that misses by more is never skipped
        self._lone_batches = 0

        self._express: list[Piece] = []
        self._express_rows = 0
        self._express_due_s = math.inf
        self._express_limit = 0  # in rows; 0 while it is closed
        self._express_slack_s = 0.0
        self.change_policy(policy)

    def change_policy(self, policy: BatchPolicy) -> None:
        """Use new settings from now on. What was learned stays, and so does whatever waits.

        Waiting requests keep their due times. One that may not be split runs whole, even if it is
        now above `max_batch_size`.
        """
        if (policy.merge, policy.concurrency) != (self.policy.merge, self.policy.concurrency):
            raise ConfigurationError("merge and concurrency cannot change. Restart to set them.")
        strategy = build_strategy(policy)
        self.policy, self._strategy = policy, strategy
        has_target = policy.merge and policy.max_latency_ms is not None
        self.target_s = (policy.max_latency_ms or 0) / 1000 if has_target else math.inf
        """`max_latency_ms` in seconds, or infinity where it has no effect."""
        self._may_express = not policy.merge or (
            type(strategy) is Adaptive and not (policy.buckets or policy.max_batch_cost)
        )
        self._close_express()
        self._lessons_to_skip = 0
        self.cost.use_buckets(policy.buckets if policy.merge else ())
        self._recovery.change_policy(policy)
        self._admission.change_policy(policy, strategy.rules if policy.merge else None)
        self._planner.change_policy(policy, strategy)
        self._forecast.plan()

    @property
    def queued(self) -> int:
        """How many requests wait, to run or to run again."""
        count = self._queue.count + len(self._express)
        if self._recovery.retries:
            count += sum(not request._left for request in self._recovery.waiting())
        return count

    @property
    def batch_ceiling(self) -> int:
        """The most rows in a batch: `max_batch_size`, or less after running out of memory."""
        return self._recovery.ceiling

    @property
    def best_row_s(self) -> float:
        """What a row costs in the most efficient batch that is on time, or 0 if that is unknown."""
        forecast = self._forecast
        rows = forecast.batch_rows
        # Under load a request waits for the batch that runs, and then for its own.
        while rows > 1 and 2 * forecast.call_s(rows) > self.target_s:
            rows = rows * 7 // 8
        return forecast.call_s(rows) / rows if self.policy.merge else 0.0

    def submit(self, request: Request, now_s: float, ahead_s: float = 0.0) -> Refusal | None:
        """Queue a request, or refuse it. `ahead_s` is other work that holds the worker first."""
        queue, express = self._queue, self._express
        due_s = request.arrived_s + self.target_s
        if request.deadline_s < due_s:
            due_s = request.deadline_s
        request._due_s = due_s
        self._transit_s = now_s - request.arrived_s
        rows = self._express_rows + request.rows
        if rows <= self._express_limit and not (queue.count or request.priority):
            if express:
                joins = request.group == express[0][0].group
            elif self._forecast.running or ahead_s or due_s <= now_s:
                joins = True
            else:
                self._admission.exempt = request
                self._express, self._express_rows, self._express_due_s = (
                    [(request, 0, rows)],
                    rows,
                    due_s,
                )
                return None
            if joins and due_s - now_s - ahead_s > self._express_slack_s:
                express.append((request, 0, request.rows))
                self._express_rows = rows
                if due_s < self._express_due_s:
                    self._express_due_s = due_s
                return None
        if express:
            self._queue_express()

        forecast, arrivals = self._forecast, self._planner.arrivals
        if (strict := self._admission.strict) is not None and not strict.enrol(request, now_s):
            return Refusal(request, RefusalReason.QUEUE_FULL, forecast.backlog_s(now_s) + ahead_s)
        empty = not (queue.count or forecast.running or ahead_s or self._recovery.retries)
        if arrivals is not None:
            arrivals.arrived(now_s, empty, self.cost.fixed_s)
            if not empty:
                self._lone_batches = self._lessons_to_skip = self._express_limit = 0
        worst_s = ahead_s + forecast.safe_s + forecast.worst_row_s * (queue.rows + request.rows)
        if empty and request.deadline_s > now_s:
            self._admission.exempt = request
            if forecast.strain:
                forecast.woke(now_s)
        elif queue.count >= self._admission.bound or now_s + worst_s >= due_s:
            reason = self._admission.screen(request, now_s, ahead_s)
            if reason is not None:
                return Refusal(request, reason, forecast.backlog_s(now_s) + ahead_s)
        queue.push(request)
        return None

    def cancel(self, request: Request, now_s: float) -> None:
        """Drop whatever of a request has not started. Harmless at any time."""
        self._queue_express()
        self._admission.drop(request)

    def decide(self, now_s: float, can_run: bool = True) -> Decision:
        """What to do now. Without `can_run`, requests are shed but no batch is released."""
        forecast, admission = self._forecast, self._admission
        can_run = can_run and forecast.running < self.policy.concurrency
        if self._express:
            spare_s = self._express_due_s - now_s
            alone = admission.exempt is not None and len(self._express) == 1 and spare_s > 0
            if not admission.refusals:
                if can_run and (alone or spare_s > self._express_slack_s):
                    return _new_tuple(Decision, (self._release_express(now_s), (), None))
                if spare_s > 2 * self._express_slack_s:
                    wake_at_s = self._express_due_s - self._express_slack_s
                    return Decision(None, (), wake_at_s if wake_at_s < math.inf else None)
            self._queue_express()
        elif not (self._queue.count or self._recovery.retries or admission.refusals):
            return _NOTHING

        batch = None
        wake_at_s = admission.shed(now_s)
        if can_run:
            outcome = self._planner.next_batch(now_s)
            if isinstance(outcome, Batch):
                batch = outcome
                forecast.started(batch)
                if self._planner.arrivals is not None:
                    self._planner.arrivals.started(now_s)
                wake_at_s = admission.shed(now_s)
            elif outcome < wake_at_s:
                wake_at_s = outcome
        refusals, admission.refusals = admission.refusals, []
        return Decision(batch, refusals, wake_at_s if wake_at_s < math.inf else None)

    def finish(self, batch: Batch, now_s: float, elapsed_s: float) -> None:
        """A batch succeeded, after `elapsed_s` in the model."""
        self._forecast.ended(batch)
        self._planner.free_since_s = now_s
        if self._recovery.is_healing:
            self._recovery.succeeded(batch)
        if self._lessons_to_skip and abs(elapsed_s - batch.predicted_s) < self._unremarkable_s:
            self._lessons_to_skip -= 1
        else:
            self._learn(batch, now_s, elapsed_s)

    def fail(
        self, batch: Batch, now_s: float, elapsed_s: float, out_of_memory: bool = False
    ) -> list[Request]:
        """A batch raised. Returns the requests that fail now; the others will run again."""
        self._forecast.ended(batch)
        self._planner.free_since_s = now_s
        self._close_express()
        failed = self._recovery.failed(batch, out_of_memory)
        for request in failed:
            self._admission.drop(request)
        self._forecast.plan()
        return failed

    def abandon(self, batch: Batch, now_s: float) -> None:
        """A batch is over and the driver has ended its requests. Nothing is learned or retried."""
        self._forecast.ended(batch)
        self._planner.free_since_s = now_s
        for request, _, _ in batch.pieces:
            self._admission.drop(request)

    def observe(self, rows: int, elapsed_s: float) -> None:
        """Learn from a call made outside the dispatcher, such as a warm-up."""
        self.cost.observe(rows, elapsed_s)
        self._forecast.plan()

    def backlog_s(self, now_s: float) -> float:
        """The predicted time to finish what runs and waits."""
        return self._forecast.backlog_s(now_s) + self._forecast.drain_s(self._express_rows)

    def backlog_before_s(self, now_s: float, due_s: float) -> float:
        """The part of `backlog_s` that runs already, or is due by `due_s` and so would go first."""
        rows = self._queue.rows_before(due_s)
        if self._express_due_s <= due_s:
            rows += self._express_rows
        forecast = self._forecast
        return forecast.committed_s(now_s) + forecast.drain_s(rows, len(self._queue.groups) or 1)

    def urgency_s(self) -> float:
        """The earliest deadline among the waiting requests, or infinity."""
        due_s = min(self._queue.earliest_due_s(), self._express_due_s)
        if self._recovery.retries:
            return min([due_s, *(request._due_s for request in self._recovery.waiting())])
        return due_s

    def load(self, now_s: float) -> Load:
        """A report for `Router.report`."""
        cost, forecast, rows = self.cost, self._forecast, self._queue.rows + self._express_rows
        share = cost.trusted / self.policy.concurrency
        fixed_s = cost.fixed_s + forecast.overhead_s
        gather_s = 0.0
        arrivals = self._planner.arrivals
        if arrivals is not None and arrivals.expected and self._strategy.rearranges:
            gather_s = arrivals.best_wait_s(now_s, math.inf, fixed_s / arrivals.expected, fixed_s)
            if not rows:  # a worker learns that callers come back only if it is sent them
                gather_s = max(gather_s, fixed_s / 4)
        return Load(
            self.backlog_s(now_s),
            rows + forecast.running_rows,
            rows % forecast.batch_rows,
            forecast.batch_rows,
            fixed_s * share,
            cost.per_row_s * share,
            gather_s,
        )

    def _learn(self, batch: Batch, now_s: float, elapsed_s: float) -> None:
        cost, forecast, planner, merge = self.cost, self._forecast, self._planner, self.policy.merge
        cost.observe(batch.rows, elapsed_s, *measure(batch.pieces))
        forecast.learn(batch, now_s, elapsed_s, self._transit_s)
        forecast.plan()
        if merge and cost.predict_s(1) > 2 * NOTICEABLE_S:
            answered = {request for request, _, _ in batch.pieces if not request._left}
            planner.arrivals = planner.arrivals or Arrivals()
            planner.arrivals.replied(now_s, len(answered))
            planner.last_group = batch.group
        else:
            planner.arrivals = None

        is_lone = len(batch.pieces) == 1 and not self.queued
        self._lone_batches = self._lone_batches + 1 if is_lone else 0
        self._choose_shortcuts(batch, elapsed_s)

    def _choose_shortcuts(self, batch: Batch, elapsed_s: float) -> None:
        cost, forecast = self.cost, self._forecast
        predicted_s = cost.predict_s(batch.rows)
        is_quick = predicted_s < NOTICEABLE_S and self._planner.arrivals is None
        is_lone = self._lone_batches >= _LONE_STREAK and cost.error < _STEADY_ERROR
        self._unremarkable_s = max(NOTICEABLE_S, 2 * _STEADY_ERROR * predicted_s)
        skips = is_lone or (is_quick and cost.samples > _LESSONS_BEFORE_SKIPPING)
        skips = skips and abs(elapsed_s - predicted_s) < self._unremarkable_s
        self._lessons_to_skip = _BATCHES_PER_LESSON - 1 if skips else 0

        limit = min(self._recovery.ceiling if self.policy.merge else 1, self._admission.bound)
        if not self._may_express or cost.length_matters or self._recovery.retries:
            self._close_express()
        elif is_quick:
            self._express_limit = min(limit, 2 * cost.largest_rows)
            self._express_slack_s = 2 * forecast.safe_s + forecast.worst_row_s * limit
        elif is_lone:  # only for a request that finds the worker empty
            self._express_limit = min(limit, batch.rows)
            self._express_slack_s = math.inf
        else:
            self._close_express()

    def _release_express(self, now_s: float) -> Batch:
        cost, rows = self.cost, self._express_rows
        if not self.policy.merge:
            reason = ReleaseReason.UNBATCHED
        else:
            reason = ReleaseReason.NO_GAIN if rows < self._recovery.ceiling else ReleaseReason.FULL
        batch = Batch(
            self._express, rows, rows, reason, cost.fixed_s + cost.per_row_s * rows, now_s
        )
        self._express, self._express_rows, self._express_due_s = [], 0, math.inf
        self._admission.exempt = None
        self._forecast.started(batch)
        return batch

    def _queue_express(self) -> None:
        for request, _, _ in self._express:
            self._queue.push(request)
        self._express, self._express_rows, self._express_due_s = [], 0, math.inf

    def _close_express(self) -> None:
        self._queue_express()
        self._express_limit = 0
