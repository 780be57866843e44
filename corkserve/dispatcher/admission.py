"""Which requests are refused: at the door where that can be foreseen, and otherwise in the queue.

A request that finds its worker empty is exempt from the latency target. Refusing it would help
nobody, and running it is how a cost model that has become too gloomy finds out. Beside a busy
sibling a method never finds the worker empty, so there the same is granted now and then.
"""

from __future__ import annotations

import math

from corkserve.dispatcher.cost import CostModel
from corkserve.dispatcher.forecast import Forecast
from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.queue import RequestQueue, level_of
from corkserve.dispatcher.records import TIMER_SLACK_S, Refusal, RefusalReason, Request
from corkserve.dispatcher.recovery import Recovery
from corkserve.dispatcher.rules import QueueRules, StrictQueue

_DEFAULT_QUEUE_SIZE = 16384


class Admission:
    def __init__(
        self,
        policy: BatchPolicy,
        cost: CostModel,
        queue: RequestQueue,
        recovery: Recovery,
        forecast: Forecast,
    ) -> None:
        self._cost = cost
        self._queue = queue
        self._recovery = recovery
        self._forecast = forecast
        self._concurrency = policy.concurrency
        self.exempt: Request | None = None
        self.strict: StrictQueue | None = None
        self._shut_out = (-1, 0.0)  # the count of timings, and since when nothing has added to it
        self.refusals: list[Refusal] = []
        """Of requests that had been admitted. They leave with the next decision."""

    def change_policy(self, policy: BatchPolicy, rules: QueueRules | None) -> None:
        if rules is not None and self.strict is not None:  # timeouts that are running go on
            self.strict.rules = rules
        else:
            self.strict = StrictQueue(rules, self._queue, self.refuse) if rules else None
        default = max(_DEFAULT_QUEUE_SIZE, 4 * policy.max_batch_size)
        self.bound = default if policy.max_queue_size is None else policy.max_queue_size

    def screen(self, request: Request, now_s: float, ahead_s: float) -> RefusalReason | None:
        """Look closely at a request that may not fit or finish, and say why if it is refused."""
        queue, forecast = self._queue, self._forecast
        if request.deadline_s <= now_s:
            return RefusalReason.PREDICTED_LATE
        waiting = queue.count
        if self._concurrency > 1:
            waiting -= self._concurrency - forecast.running  # those are about to start
            if waiting < 0:
                return None
        full = waiting >= self.bound
        if full and not (queue.count and queue.levels[-1].priority > level_of(request.priority)):
            return RefusalReason.QUEUE_FULL
        if not forecast.admits(request, now_s, ahead_s):
            if ahead_s and self._deserves_trial(request, now_s, ahead_s):
                self.exempt = request
                return None
            forecast.refused(request, request.rows)
            return RefusalReason.PREDICTED_LATE
        if full:
            last = queue.levels[-1].requests[-1]
            if last is self.exempt:
                return RefusalReason.QUEUE_FULL
            self.refuse(last, RefusalReason.DISPLACED, now_s)
        return None

    def _deserves_trial(self, request: Request, now_s: float, ahead_s: float) -> bool:
        """Whether only this method's own prediction is in the way, and nothing else can test it."""
        forecast = self._forecast
        is_idle = not (self._queue.count or forecast.running or self._recovery.retries)
        if not is_idle or now_s + ahead_s >= request._due_s:
            return False
        if self._shut_out[0] != self._cost.samples:
            self._shut_out = (self._cost.samples, now_s)
        run_s = forecast.alone_s(request, request.rows)
        return now_s + run_s >= request._due_s or now_s - self._shut_out[1] >= 2 * run_s

    def shed(self, now_s: float) -> float:
        """Refuse the requests that can no longer finish in time. Returns when to look again."""
        queue, forecast = self._queue, self._forecast
        wake_at_s = math.inf
        if queue.count:
            wake_at_s = queue.earliest_due_s() - forecast.safe_s
            if wake_at_s < now_s + forecast.safe_s + TIMER_SLACK_S or self._cost.length_matters:
                wake_at_s = self._shed_closely(now_s)
        if self.strict is not None:
            wake_at_s = min(wake_at_s, self.strict.expire(now_s))
        if self._recovery.retries:
            for request in self._recovery.waiting():  # a retry runs even if late for the target
                if request.deadline_s <= now_s:
                    self.refuse(request, RefusalReason.SHED, now_s)
                else:
                    wake_at_s = min(wake_at_s, request.deadline_s)
        return wake_at_s

    def _shed_closely(self, now_s: float) -> float:
        forecast = self._forecast
        # Calls that run side by side vary too much to be given up on a prediction.
        predicts = self._concurrency == 1
        start_s = forecast.free_s(now_s) if predicts else now_s
        wake_at_s = math.inf
        hopeless = []
        for level in self._queue.levels:
            for request in level.requests:
                if not request._left:
                    continue
                exempt = request is self.exempt
                last_s = request.deadline_s
                if predicts and not exempt:
                    last_s = request._due_s - forecast.alone_s(request, request._left)
                    last_s -= min(forecast.transit_s, forecast.reply_s(request))
                if last_s <= (now_s if exempt else start_s):
                    hopeless.append(request)
                    continue
                wake_at_s = min(wake_at_s, last_s)
                if not exempt:
                    break
        for request in hopeless:
            self.refuse(request, RefusalReason.SHED, now_s)
        return wake_at_s

    def refuse(self, request: Request, reason: RefusalReason, now_s: float) -> None:
        """Refuse a request that had been admitted."""
        self._forecast.refused(request, request._left or request.rows)
        self.drop(request)
        self.refusals.append(Refusal(request, reason, self._forecast.backlog_s(now_s)))

    def drop(self, request: Request) -> None:
        self._queue.drop(request)
        self._recovery.forget_dropped()
        if request is self.exempt:
            self.exempt = None
