"""An API server's part of a rollout: it shares the requests out, and judges the canary."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from corkserve.configuration.settings import BatchingSettings
from corkserve.dispatcher.canary import CanaryShare, ErrorBound, Tally
from corkserve.observability.rollouts import SideMetrics
from corkserve.runners.client.pool import WorkerPool
from corkserve.runners.client.request import ClientRequest
from corkserve.runners.deployment import is_retried
from corkserve.runners.description import RunnerDescription, callers_first
from corkserve.runners.rollouts.messages import Start
from corkserve.runners.rollouts.request import RolloutRequest

Pools = Mapping[str, WorkerPool]  # By runner.

_CHECK_S = 0.05
# A request is overdue after this many times the stable side's slowest answer, and this long.
_OVERDUE_FACTOR, _SOONEST_OVERDUE_S = 4, 1.0


class Canary:
    """The canary's workers and the stable ones, for as long as any request may need both."""

    def __init__(
        self,
        asked: Start,
        stable_pools: Pools,
        pools: Pools,
        metrics: Sequence[SideMetrics],
        on_failed: Callable[[str], None],
    ) -> None:
        """`metrics` are the stable side's and its own. `on_failed` is given the reason, once."""
        self.stable_pools, self.pools, self.metrics = stable_pools, pools, metrics
        self.share = asked.share
        self.retries = asked.retries
        self.is_promoted = False  # Then no request may go to the old workers, which are stopping.
        self.is_ready = False  # By its services' own hooks.
        self.open_requests: set[RolloutRequest] = set()
        self.own_pools = [pool for name, pool in pools.items() if pool is not stable_pools[name]]
        self._bound = ErrorBound(asked.max_error_rate)
        self._on_failed = on_failed
        self._has_failed = self._has_ended = self._is_stuck = False
        self._watching = asyncio.create_task(self._watch_requests())

    @property
    def can_serve(self) -> bool:
        return self._is_up and self.is_ready and not (self._has_failed or self._is_stuck)

    @property
    def _is_up(self) -> bool:
        return all(pool.can_serve for pool in self.own_pools)

    def count(self, is_canary: bool, status: int, duration_s: float) -> None:
        self.metrics[is_canary].count(status, duration_s)
        (bound := self._bound).count(is_canary, status >= 500)
        if is_canary and status >= 500 and not self._has_failed and bound.is_exceeded:
            self._has_failed = True
            self._on_failed(
                f"It failed {_of(bound.canary)} requests, and the stable side {_of(bound.stable)}."
            )

    def end(self, is_promoted: bool) -> None:
        """It gets no new requests, and watches those that it has until they are over."""
        self._has_ended, self.is_promoted = True, is_promoted

    async def _watch_requests(self) -> None:
        while self.open_requests or not self._has_ended:
            await asyncio.sleep(_CHECK_S)
            now_s, is_down = time.monotonic(), not self._is_up
            for request in list(self.open_requests):
                request.check(now_s, is_down)
                if self._has_ended:
                    request.abandon()
            self._is_stuck = any(request.is_stuck(now_s) for request in self.open_requests)


class SharedMethod:
    """Starts each request to one method on the stable side or on the canary."""

    def __init__(self, canary: Canary, runner: RunnerDescription, method: str) -> None:
        self.stable = canary.stable_pools[runner.name].methods[method]
        self.canary = canary.pools[runner.name].methods[method]
        self.open_requests = canary.open_requests
        self._whole, self._runner, self._method = canary, runner, method
        self._share = CanaryShare()
        self._slowest_s: float | None = None

    def may_retry(self) -> bool:
        """Only what would run again after a crash may run on both sides."""
        whole, runner = self._whole, self._runner
        called = (  # It may call any private method, and any method of a dependency.
            batching
            for each in callers_first(runner)
            for name, batching in whole.pools[each.name].settings.methods.items()
            if each is not runner or runner.methods[name].is_private
        )
        return (
            whole.retries
            and not whole.is_promoted
            and is_retried(runner.methods[self._method], whole.pools[runner.name].settings)
            and not any(map(_runs_only_once, called))
        )

    def may_move(self, request: ClientRequest) -> bool:
        """Whether it waits for a worker of the canary, and none has started it."""
        has_not_run = self.canary.is_waiting(request) and not request.is_suspect
        return has_not_run and not self._whole.is_promoted

    def start(self, request: ClientRequest, arguments: Any, is_plain: bool = False) -> None:
        is_canary = self._share.picks_next(self._whole.share) and self._whole.can_serve
        RolloutRequest(self, request, arguments, is_plain, is_canary).start()

    def overdue_s(self, now_s: float, deadline_s: float) -> float:
        """When the stable side still has half of a request's time, at the latest."""
        wait_s = (deadline_s - now_s) / 2
        if self._slowest_s is not None and wait_s < math.inf:
            wait_s = min(wait_s, max(_OVERDUE_FACTOR * self._slowest_s, _SOONEST_OVERDUE_S))
        return now_s + wait_s

    def count(self, is_canary: bool, status: int, duration_s: float) -> None:
        if not is_canary and status < 400:
            self._slowest_s = max(self._slowest_s or 0, duration_s)
        self._whole.count(is_canary, status, duration_s)

    def count_retry(self) -> None:
        self._whole.metrics[True].retries[0] += 1


def _runs_only_once(batching: BatchingSettings) -> bool:
    """Whether its settings say that running a request again does harm."""
    retries = batching.retry_on_crash
    return not (batching.isolate_failures if retries is None else retries)


def _of(tally: Tally) -> str:
    return f"{tally.errors} of {tally.requests}"
