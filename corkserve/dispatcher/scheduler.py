"""The dispatcher: told of arrivals and finished batches, it says what to run and what to refuse.

It has no clock, does no I/O and is not thread-safe. The driver passes the time in, and calls
`decide` after submitting, after a batch ends, and at the last decision's `wake_at_s`.

Every request that `submit` accepts ends in exactly one way: all of its rows run in batches that
finish, `decide` refuses it, `fail` returns it, or the driver cancels or abandons it.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable

from corkserve.dispatcher.admission import Admission
from corkserve.dispatcher.arrivals import Arrivals
from corkserve.dispatcher.backlog import Backlog
from corkserve.dispatcher.batch_builder import BatchBuilder
from corkserve.dispatcher.cost import CostModel
from corkserve.dispatcher.curve import SURELY, Curve
from corkserve.dispatcher.explorer import Explorer
from corkserve.dispatcher.group_curves import GroupCost
from corkserve.dispatcher.ordering import FairOrder, StrictOrder
from corkserve.dispatcher.overlap import Overlap
from corkserve.dispatcher.patience import Patience
from corkserve.dispatcher.pieces import count_rows, measure
from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.queue import Candidates, RequestQueue
from corkserve.dispatcher.retry import RetryPolicy
from corkserve.dispatcher.shares import Shares
from corkserve.dispatcher.strategies import (
    Adaptive,
    Hold,
    Release,
    Waiting,
    build_strategy,
    guarded_plan,
)
from corkserve.dispatcher.timeline import Timeline
from corkserve.dispatcher.traffic import TrafficMeter
from corkserve.dispatcher.types import (
    DEFAULT_PRIORITY,
    LAST_PRIORITY,
    MEMORY,
    NEW,
    NOTICEABLE_S,
    TIMER_SLACK_S,
    WAITING,
    WORTH_PLANNING_S,
    Batch,
    Decision,
    Load,
    Piece,
    Refusal,
    RefusalReason,
    ReleaseReason,
    Request,
)
from corkserve.exceptions import ConfigurationError

_LEAST_GATHER = 0.25  # of the fixed cost: "8 callers a worker" in benchmarks/routing.py
_NOTHING = Decision(None, (), None)


class CorkDispatcher:
    """Batches one method's requests on one worker."""

    _timeline_class = Timeline

    def __init__(self, policy: BatchPolicy) -> None:
        self.policy = policy
        self._queue = queue = RequestQueue()
        self._retry = retry = RetryPolicy(policy)
        self._overlap = overlap = Overlap(policy, self._forget_costs)
        self._timeline = timeline = self._timeline_class(queue, retry, overlap, policy.merge)
        self._curves = timeline.curves
        self._traffic = traffic = TrafficMeter()
        self._explorer = explorer = Explorer(timeline)
        self._shares = shares = Shares()
        self._patience = patience = Patience()
        self._admission = Admission(
            queue, retry, timeline, overlap, traffic, explorer, shares, patience
        )
        self._order = FairOrder(queue, timeline, shares, policy.merge)
        self._strict: StrictOrder | None = None  # in place of that, if the strategy has rules
        self._arrivals: Arrivals | None = None  # kept only for a model that is worth waiting for
        self._backlog: Backlog | None = None  # from the first task on
        self._last_group_hash = hash(None)  # the key itself may hold large options
        self._last_curve = self._curves.prior
        self._last_transit_s = 0.0
        self._samples_to_skip = 0
        self._unplanned_rows = 0  # a queue of at most this many rows may be left to `_run_all`
        self._full_reason = ReleaseReason.FULL if policy.merge else ReleaseReason.UNBATCHED
        self._part_reason = ReleaseReason.NO_GAIN if policy.merge else ReleaseReason.UNBATCHED
        self.change_policy(policy)

    def change_policy(self, policy: BatchPolicy) -> None:
        """Use new settings from now on. What was learned stays, and so does whatever waits.

        Waiting requests keep their due times. One that may not be split runs whole, even if it is
        now above `max_batch_size`.
        """
        if (policy.merge, policy.concurrency) != (self.policy.merge, self.policy.concurrency):
            raise ConfigurationError("merge and concurrency cannot change. Restart to set them.")
        strategy = build_strategy(policy)
        self.policy, self._strategy, self._ask_strategy = policy, strategy, guarded_plan(strategy)
        self.target_s = policy.target_s
        rules = strategy.rules if policy.merge else None
        if rules and self._strict:
            self._strict.change_rules(rules)
        else:
            self._strict = StrictOrder(self._queue, rules) if rules else None
        for curve in self._curves.all:
            curve.cost.use_buckets(policy.buckets if policy.merge else ())
        self._retry.change_policy(policy)
        self._admission.change_policy(policy, is_strict=rules is not None)
        self._refresh()

    # What the driver tells the dispatcher

    def submit(self, request: Request, now_s: float, ahead_s: float = 0.0) -> Refusal | None:
        """Queue a request, or refuse it. `ahead_s` is other work that holds the worker first."""
        queue, timeline = self._queue, self._timeline
        level: int | None = DEFAULT_PRIORITY
        if self._strict:
            level = self._strict.place(request, now_s)
        elif request.priority > 0:
            level = min(request.priority, LAST_PRIORITY)
        is_idle = not (queue.count or timeline.running or ahead_s or self._retry.parts)
        request.mark_submitted(self._allowed_s, level or DEFAULT_PRIORITY, is_idle)
        if request.tenant:
            request.charge_to(self._shares.account_of(request.tenant))
        self._last_transit_s = now_s - request.arrived_s
        if self._arrivals is not None:
            self._arrivals.on_request(now_s, is_idle, self._curves.prior.cost.fixed_s)
        if self._backlog is not None:
            self._backlog.on_live_request(now_s)

        reason = None
        if level is None:
            reason = RefusalReason.QUEUE_FULL
        elif is_idle and request.deadline_s > now_s:
            if self._traffic.overload:
                self._on_idle_under_overload(now_s)
        elif (
            queue.count >= self._admission.bound
            or request.due_s - now_s - ahead_s
            <= timeline.ample_s + timeline.ample_row_s * (queue.rows + request.rows)
        ):
            reason = self._admission.screen(request, now_s, ahead_s)
        if reason is not None:
            request.mark_dropped()
            return Refusal(request, reason, timeline.backlog_s(now_s) + ahead_s)
        queue.push(request)
        return None

    def submit_step(self, step: Request) -> None:
        """Queue a step. It is due at once, so the steps of several methods run in their order."""
        step.mark_submitted(0.0, DEFAULT_PRIORITY, True)
        self._queue.push(step)

    def submit_task(
        self, task: Request, target_s: float = math.inf, has_slot: Callable[[], bool] = lambda: True
    ) -> None:
        """Queue a task. `target_s` is the shortest of the methods that share the worker.

        `has_slot` says whether tasks may take one more of the worker's slots.
        """
        if self._backlog is None:
            self._backlog = Backlog(self._queue, self._timeline, self._retry, has_slot)
        if task.tenant:
            task.charge_to(self._shares.account_of(task.tenant))
        self._backlog.push(task, min(target_s, self._allowed_s))

    def start_at_once(self, request: Request, now_s: float) -> Batch | None:
        """The batch that `submit` and `decide` would give for a lone request to a quick model.

        This spares it the queue. With None, nothing has changed and it is still to be submitted.
        """
        timeline, rows = self._timeline, request.rows
        if self._queue.count or timeline.running or self._retry.parts or self._traffic.overload:
            return None
        if rows > self._unplanned_rows or request.priority or self._strict or self._arrivals:
            return None
        if self._backlog is not None:
            return None
        if min(request.deadline_s, request.arrived_s + self._allowed_s) - now_s <= timeline.ample_s:
            return None
        request.mark_submitted(self._allowed_s, DEFAULT_PRIORITY, True)
        if request.tenant:
            request.charge_to(self._shares.account_of(request.tenant))
        self._last_transit_s = now_s - request.arrived_s
        reason = self._full_reason if rows == self._retry.batch_limit else self._part_reason
        return self._start([request.take_whole()], rows, reason, now_s)

    def cancel(self, request: Request, now_s: float, has_left: bool = False) -> None:
        """Drop whatever of a request has not started. Harmless at any time.

        `has_left` says that its caller hung up before any of the reply came.
        """
        if has_left and request.status is not NEW and not self._strict:
            self._patience.on_hang_up(request, now_s)
            self._allowed_s = min(self.target_s, self._patience.allowed_s)
        self._drop(request)

    def decide(self, now_s: float, can_run: bool = True) -> Decision:
        """What to do now. Without `can_run`, requests are shed but no batch is released."""
        queue, admission = self._queue, self._admission
        can_run = can_run and len(self._timeline.running) < self._overlap.limit
        has_tasks = self._backlog is not None and self._backlog.may_start
        if not (self._retry.parts or admission.refusals or has_tasks):
            if not queue.count:
                return _NOTHING
            if can_run and queue.rows <= self._unplanned_rows and (batch := self._run_all(now_s)):
                return Decision(batch, (), None)
        batch = None
        wake_at_s = self._shed(now_s)
        if can_run:
            outcome = self._next_with_tasks(now_s) if has_tasks else self._next_batch(now_s)
            if isinstance(outcome, Batch):
                batch = outcome
                wake_at_s = self._shed(now_s)
            elif outcome < wake_at_s:
                wake_at_s = outcome
        refusals = admission.take_refusals() if admission.refusals else ()
        return Decision(batch, refusals, wake_at_s if wake_at_s < math.inf else None)

    def finish(self, batch: Batch, now_s: float, elapsed_s: float) -> None:
        """A batch succeeded, after `elapsed_s` in the model."""
        self._timeline.on_end(batch, now_s)
        self._traffic.count_served(batch.rows)
        if self._retry.is_recovering:
            self._retry.on_success(batch)
        if self._patience.is_watching:
            self._learn_patience(batch, now_s)
        if self._samples_to_skip and abs(elapsed_s - batch.predicted_s) < NOTICEABLE_S:
            self._samples_to_skip -= 1
        else:
            self._learn(batch, now_s, elapsed_s)

    def fail(
        self, batch: Batch, now_s: float, elapsed_s: float, out_of_memory: bool = False
    ) -> list[Request]:
        """A batch raised. Returns the requests that fail now; the others will run again."""
        self._end_unanswered(batch, now_s)
        self._traffic.count_served(batch.rows)
        failed = self._retry.on_failure(batch, out_of_memory)
        for request in failed:
            self._drop(request)
        if self._backlog is not None:
            self._backlog.take_retries()
        self._refresh()
        return failed

    def abandon(self, batch: Batch, now_s: float) -> None:
        """A batch is over and the driver has ended its requests. Nothing is learned or retried."""
        self._end_unanswered(batch, now_s)
        for request, _, _ in batch.pieces:
            self._drop(request)

    def observe(self, rows: int, elapsed_s: float) -> None:
        """Learn from a batch that ran outside the dispatcher, such as a warm-up."""
        self._curves.prior.cost.observe(rows, elapsed_s)
        self._refresh()

    # What the driver may ask

    @property
    def cost(self) -> CostModel:
        """The cost model of the groups that most rows have lately been in."""
        curves = self._curves
        return curves.costs()[0].cost if len(curves.all) > 1 else curves.prior.cost

    @property
    def group_costs(self) -> list[GroupCost]:
        """Each distinct cost that the method's groups have, the busiest first."""
        return self._curves.costs()

    @property
    def concurrency(self) -> int:
        """How many batches may be in flight, by what has been learned."""
        return self._overlap.count

    @property
    def patience_s(self) -> float:
        """How long callers have been seen to wait, or infinity."""
        return self._patience.patience_s

    @property
    def queued(self) -> int:
        """How many requests wait, to run or to run again."""
        count = self._queue.count
        if self._retry.parts:
            count += sum(request.status is not WAITING for request in self._retry.waiting())
        return count if self._backlog is None else count + self._backlog.count

    @property
    def is_waiting_for_slot(self) -> bool:
        """Whether requests wait, and its own batches are not what keeps them waiting."""
        return self.queued > 0 and len(self._timeline.running) < self._overlap.limit

    @property
    def batch_ceiling(self) -> int:
        """The most rows in a batch: `max_batch_size`, or less after running out of memory."""
        return self._retry.batch_limit

    @property
    def best_row_s(self) -> float:
        """What a row costs in the most efficient batch that is on time, or 0 if that is unknown."""
        if not self.policy.merge:
            return 0.0
        row_s = 0.0
        for curve, share in self._curves.shares():
            # Under load a request waits for the batch that runs, and then for its own.
            sizes = range(1, curve.batch_rows + 1)
            rows = max(1, bisect_right(sizes, self.target_s / 2, key=curve.batch_s))
            row_s += share * curve.drain_s(rows) / rows
        return row_s

    def backlog_s(self, now_s: float) -> float:
        """The predicted time to finish what runs and waits."""
        return self._timeline.backlog_s(now_s)

    def backlog_before_s(self, now_s: float, due_s: float) -> float:
        """The part of `backlog_s` that runs already, or is due by `due_s` and so would go first."""
        return self._timeline.backlog_s(now_s, due_s)

    def urgency_s(self) -> float:
        """The earliest deadline among the waiting requests, or infinity."""
        due_s = self._queue.earliest_due_s()
        if self._backlog is not None:
            due_s = min(due_s, self._backlog.urgency_s)
        if self._retry.parts:
            return min([due_s, *(request.due_s for request in self._retry.waiting())])
        return due_s

    def load(self, now_s: float) -> Load:
        """A report for `Router.report`."""
        timeline, arrivals, rows = self._timeline, self._arrivals, self._queue.rows
        fixed_s = per_row_s = gather_s = 0.0
        for curve, share in self._curves.shares():  # a router does not know a request's group
            share *= curve.cost.trusted / self._overlap.parallelism
            fixed_s += share * (curve.cost.fixed_s + timeline.delays.overhead_s)
            per_row_s += share * curve.cost.per_row_s
        if arrivals is not None and arrivals.expected and self._strategy.rearranges:
            gather_s = arrivals.best_wait_s(now_s, math.inf, fixed_s / arrivals.expected, fixed_s)
            if not rows:  # a worker learns that callers come back only if it is sent them
                gather_s = max(gather_s, _LEAST_GATHER * fixed_s)
        batch_rows = self._last_curve.batch_rows
        return Load(
            timeline.backlog_s(now_s),
            rows + timeline.running_rows,
            rows % batch_rows,
            batch_rows,
            fixed_s,
            per_row_s,
            gather_s,
        )

    # Deciding

    def _run_all(self, now_s: float) -> Batch | None:
        """The whole queue as one batch, where `_next_batch` would come to that more slowly.

        Planning takes longer than a very quick model does, and would delay a lone caller.
        """
        queue, arrivals = self._queue, self._arrivals
        peers, rows = queue.classes[0], queue.rows
        is_uniform = (
            len(queue.classes) == len(peers.groups) == 1 and peers.level == DEFAULT_PRIORITY
        )
        has_time = peers.requests[0].due_s - now_s > self._timeline.ample_s
        if not (is_uniform and has_time) or queue.has_split or (arrivals and arrivals.expected):
            return None
        reason = self._full_reason if rows == self._retry.batch_limit else self._part_reason
        return self._start(queue.take_all(), rows, reason, now_s)

    def _refresh(self, only: Curve | None = None) -> None:
        """Recompute what follows from the policy, the cost models and the limit on batch size."""
        self._timeline.refresh(only)
        self._allowed_s = min(self.target_s, self._patience.allowed_s)
        self._unplanned_rows = min(map(self._rows_needing_no_plan, self._curves.all))

    def _rows_needing_no_plan(self, curve: Curve) -> int:
        policy, cost = self.policy, curve.cost
        if not policy.merge:
            return 1
        if type(self._strategy) is not Adaptive or policy.max_batch_cost or cost.length_matters:
            return 0
        if cost.predict_s(curve.batch_rows) > WORTH_PLANNING_S or cost.suspects_padding:
            return 1
        return min(self._retry.batch_limit, max(1, cost.largest_rows))

    def _shed(self, now_s: float) -> float:
        """Refuse whatever is late or has timed out. Returns when to look again."""
        wake_at_s = self._admission.shed(now_s)
        if self._strict:
            expired, next_s = self._strict.expire(now_s)
            for request in expired:
                self._admission.refuse(request, RefusalReason.TIMED_OUT, now_s)
            return min(wake_at_s, next_s)
        return wake_at_s

    def _drop(self, request: Request) -> None:
        if self._backlog is not None and request.is_task:
            self._backlog.drop(request)
        else:
            self._admission.drop(request)

    def _next_with_tasks(self, now_s: float) -> Batch | float:
        assert self._backlog is not None
        plan = math.inf if self._retry.parts else self._backlog.next_batch(self.policy, now_s)
        if isinstance(plan, tuple):
            return self._start(plan[0], count_rows(plan[0]), plan[1], now_s)
        outcome = self._next_batch(now_s)
        if isinstance(outcome, Batch):
            return outcome
        if outcome == plan == math.inf and not self._queue.count:  # The others were all shed.
            return self._next_with_tasks(now_s)
        return min(outcome, plan)

    def _next_batch(self, now_s: float) -> Batch | float:
        """The batch to run now, or else when to ask again."""
        queue, order, limit = self._queue, self._order, self._retry.batch_limit
        if self._retry.parts and (pieces := self._retry.next_part()):
            return self._start(pieces, count_rows(pieces), ReleaseReason.RETRY, now_s)
        while queue.count:
            candidates = self._strict.first(limit) if self._strict else order.first(limit, now_s)
            head = candidates.head
            if self.policy.merge:
                candidates, plan = self._first_ready(candidates, now_s)
                if isinstance(plan, Hold):
                    return plan.until_s
                head, size = candidates.head, max(1, min(plan.rows, limit))
                curve = self._curves.of(head.group)
                rearranges = self._strategy.rearranges and not head.is_step
                builder = BatchBuilder(
                    self.policy, curve, self._traffic, self._explorer, rearranges
                )
                if late := builder.requests_to_shed(candidates, size, now_s):
                    for request in late:
                        self._admission.turn_away(request, RefusalReason.SHED, now_s)
                    continue
                pieces, reason = builder.build(candidates, size, plan.reason, now_s)
            else:
                pieces, reason = [(head, 0, head.rows)], ReleaseReason.UNBATCHED
            rows = queue.take(pieces)
            order.on_batch(head, limit)
            if self._backlog is not None:
                rows += self._backlog.fill_batch(pieces, self.policy, now_s)
            return self._start(pieces, rows, reason, now_s)
        return math.inf

    def _first_ready(self, first: Candidates, now_s: float) -> tuple[Candidates, Release | Hold]:
        """The first group whose batch should leave now, or else the earliest end of a hold."""
        plan = self._plan(first, now_s)
        if isinstance(plan, Hold) and not self._strict:
            for candidates in self._order.others(first):
                other = self._plan(candidates, now_s)
                if isinstance(other, Release):
                    return candidates, other
                plan = min(plan, other)
        return first, plan

    def _plan(self, candidates: Candidates, now_s: float) -> Release | Hold:
        """Ask the strategy, and overrule a hold that would make a request late or be useless."""
        queue, timeline, limit = self._queue, self._timeline, self._retry.batch_limit
        if candidates.head.is_step:  # The engine has waited for the others already.
            is_full = candidates.rows >= limit
            return Release(limit, ReleaseReason.FULL if is_full else ReleaseReason.NO_GAIN)
        arrivals, curve = self._arrivals, self._curves.of(candidates.head.group)
        is_same_group = hash(candidates.head.group) == self._last_group_hash
        if len(queue.groups) > 1 or timeline.running or not is_same_group:
            arrivals = None  # there is other work to do, or those expected could not join
        waiting = Waiting(candidates, limit, curve, timeline.free_since_s, arrivals)
        plan = self._ask_strategy(waiting, now_s)
        if isinstance(plan, Release):
            if not (timeline.running and plan.reason is ReleaseReason.NO_GAIN):
                return plan
            start_s = self._overlap.ask_to_start(queue.rows, curve.batch_s(candidates.rows))
            if start_s <= now_s:
                return plan
            plan = Hold(start_s)
        if candidates.rows >= limit or candidates.is_closed or queue.count >= self._admission.bound:
            return Release(limit, ReleaseReason.FULL)
        soonest = candidates.soonest_due()
        if soonest.due_s < math.inf:
            run_s = curve.batch_s(candidates.rows + 1)
            if len(queue.groups) > 1:
                run_s += timeline.waiting_s() - curve.drain_s(candidates.rows)
            if not curve.cost.trusted:  # then leave half of the time for the model
                run_s = (soonest.due_s - candidates.oldest_s()) / 2
            errors = SURELY * curve.cost.trusted
            latest_s = curve.latest_start_s(soonest.arrived_s, soonest.due_s, run_s, errors)
            latest_s -= TIMER_SLACK_S
            if latest_s <= now_s:
                return Release(limit, ReleaseReason.DEADLINE)
            if latest_s < plan.until_s:
                return Hold(latest_s)
        return plan if plan.until_s > now_s else Release(limit)

    def _start(self, pieces: list[Piece], rows: int, reason: ReleaseReason, now_s: float) -> Batch:
        curves = self._curves
        curve = curves.of(pieces[0][0].group) if len(curves.all) > 1 else curves.prior
        cost = curve.cost
        if cost.length_matters:
            predicted_s = cost.predict_s(rows, *measure(pieces))
        else:
            predicted_s = cost.predict_s(rows)
        padded_rows = cost.padded_rows(rows) if cost.buckets else rows
        batch = Batch(pieces, rows, padded_rows, reason, predicted_s, now_s)
        self._timeline.on_start(batch, curve)
        if self._arrivals is not None:
            self._arrivals.on_batch_start(now_s)
        return batch

    # Learning

    def _learn(self, batch: Batch, now_s: float, elapsed_s: float) -> None:
        overlap, curve = self._overlap, self._curves.of(batch.group)
        slowdown: float | None = 1.0
        if overlap.adapts:
            slowdown = overlap.on_success(batch, now_s, curve.cost, curve.batch_rows)
        if slowdown is not None:
            cost_s = elapsed_s / slowdown
            curve = self._curves.observe(batch.group, batch.rows, cost_s, *measure(batch.pieces))
        cost, self._last_curve = curve.cost, curve
        self._shares.charge(batch, elapsed_s / (slowdown or overlap.slowdown), overlap.count)
        self._timeline.delays.observe(now_s - batch.started_s - elapsed_s, self._last_transit_s)
        self._refresh(None if overlap.adapts else curve)
        self._traffic.update(now_s, now_s - batch.started_s)
        self._explorer.on_batch(batch.rows, elapsed_s, batch.reason is ReleaseReason.EXPLORING)
        if self.policy.merge and cost.predict_s(1) > WORTH_PLANNING_S:
            answered = {request for request, _, _ in batch.pieces if request.status is not WAITING}
            if self._backlog is not None:  # Nobody comes back after a task.
                answered = {request for request in answered if not request.is_task}
            self._arrivals = self._arrivals or Arrivals()
            self._arrivals.on_reply(now_s, len(answered))
            room = curve.batch_rows * len(batch.pieces) // batch.rows
            self._arrivals.cohorts.on_reply(
                now_s, len(answered), self._queue.count, room, cost.fixed_s
            )
            self._last_group_hash = hash(batch.group)
        else:
            self._arrivals = None
        # Learning takes longer than a very quick model does, so it then takes only a sample.
        is_quick = max(elapsed_s, batch.predicted_s) < NOTICEABLE_S and self._arrivals is None
        may_skip = is_quick and cost.samples > MEMORY and not overlap.adapts
        self._samples_to_skip = MEMORY if may_skip else 0

    def _forget_costs(self) -> None:
        self._curves.start_over(self.policy.buckets)

    def _learn_patience(self, batch: Batch, now_s: float) -> None:
        if self._patience.on_batch(batch, now_s, len(self._timeline.running) + 1):
            self._admission.apply_patience(now_s)
        self._allowed_s = min(self.target_s, self._patience.allowed_s)

    def _end_unanswered(self, batch: Batch, now_s: float) -> None:
        overlap = self._overlap
        self._timeline.on_end(batch, now_s)
        self._shares.charge(batch, (now_s - batch.started_s) / overlap.slowdown, overlap.count)
        if overlap.adapts:
            overlap.on_failure(batch)
        if self._patience.is_watching:
            self._learn_patience(batch, now_s)

    def _on_idle_under_overload(self, now_s: float) -> None:
        self._explorer.on_idle_under_overload()
        if now_s - self._timeline.free_since_s > self._last_curve.full_s:
            self._traffic.end_overload()  # "linear, sharp bursts"
