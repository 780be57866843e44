"""A free worker's next step: a retry, else whose turn it is, whether to wait, and which rows."""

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
from corkserve.dispatcher.records import TIMER_SLACK_S, Batch, Piece, RefusalReason, ReleaseReason
from corkserve.dispatcher.recovery import Recovery
from corkserve.dispatcher.strategies import Strategy, guarded_plan
from corkserve.dispatcher.turns import Turns
from corkserve.dispatcher.waiting import Hold, Release, Waiting


class Planner:
    def __init__(
        self,
        policy: BatchPolicy,
        cost: CostModel,
        queue: RequestQueue,
        recovery: Recovery,
        forecast: Forecast,
        admission: Admission,
    ) -> None:
        self._cost = cost
        self._queue = queue
        self._recovery = recovery
        self._forecast = forecast
        self._admission = admission
        self._merge = policy.merge
        self._fair_turns = Turns(queue, forecast, policy.merge)
        self.arrivals: Arrivals | None = None
        """Kept only while a model call is dear enough to wait for."""
        self.free_since_s = -math.inf
        self.last_group: object = None

    def change_policy(self, policy: BatchPolicy, strategy: Strategy) -> None:
        self._ask_strategy = guarded_plan(strategy)
        self._turns = self._admission.strict or self._fair_turns
        self._composer = Composer(policy, self._cost, self._forecast, strategy.rearranges)

    def next_batch(self, now_s: float) -> Batch | float:
        """The batch to run now, or else when to ask again."""
        queue, ceiling = self._queue, self._recovery.ceiling
        if self._recovery.retries:
            pieces = self._recovery.next_retry()
            if pieces:
                return self._batch(pieces, count_rows(pieces), ReleaseReason.RETRY, now_s)
        if not queue.count:
            return math.inf
        lineup = self._turns.first(ceiling, now_s)
        if not self._merge:
            rows = lineup.head.rows
            return self._take(
                lineup, [(lineup.head, 0, rows)], rows, ReleaseReason.UNBATCHED, now_s
            )

        plan = self._plan(lineup, now_s)
        if isinstance(plan, Hold):
            until_s = plan.until_s
            for other in self._turns.others(lineup):  # each group fills on its own
                plan = self._plan(other, now_s)
                if isinstance(plan, Release):
                    lineup = other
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
            if not laggards and len(queue.levels) > 1:
                overtaken = self._composer.overtaken(lineup, size, now_s)
                laggards = [each for each in overtaken if each is not self._admission.exempt]
            if laggards and self._admission.exempt not in laggards:
                for request in laggards:
                    self._admission.refuse(request, RefusalReason.SHED, now_s)
                return self.next_batch(now_s)
        pieces, rows, reason = self._composer.compose(lineup, size, plan.reason, now_s, keep_time)
        return self._take(lineup, pieces, rows, reason, now_s)

    def _plan(self, lineup: Lineup, now_s: float) -> Release | Hold:
        """Ask the strategy, and overrule a hold that would make a request late or be in vain."""
        queue, forecast, ceiling = self._queue, self._forecast, self._recovery.ceiling
        arrivals = self.arrivals
        if arrivals and (len(queue.groups) > 1 or lineup.head.group != self.last_group):
            arrivals = None  # there is other work to do, or those expected could not join
        waiting = Waiting(lineup, ceiling, self._cost, arrivals, self.free_since_s)
        plan = self._ask_strategy(waiting, now_s)
        if isinstance(plan, Release):
            return plan
        if lineup.rows >= ceiling or lineup.is_blocked or queue.count >= self._admission.bound:
            return Release(ceiling, ReleaseReason.FULL)
        due_s = lineup.earliest_due_s()
        if due_s < math.inf:
            run_s = forecast.drain_s(queue.rows + 1, len(queue.groups)) * (1 + 3 * self._cost.error)
            if not self._cost.trusted:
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
        cost = self._cost
        shape = measure(pieces) if cost.length_matters else ()
        return Batch(
            pieces, rows, cost.padded_rows(rows), reason, cost.predict_s(rows, *shape), now_s
        )
