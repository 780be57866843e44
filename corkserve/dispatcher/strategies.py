"""Strategies: when a free worker's next batch leaves.

Admission, priorities, deadlines, groups and failures are the dispatcher's, under every strategy.
"""

from __future__ import annotations

import importlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from corkserve.dispatcher.buckets import batch_sizes
from corkserve.dispatcher.policy import BatchPolicy, milliseconds
from corkserve.dispatcher.records import DEFAULT_PRIORITY, NOTICEABLE_S, ReleaseReason
from corkserve.dispatcher.rules import QueueRules
from corkserve.dispatcher.waiting import Hold, Release, Waiting
from corkserve.exceptions import ConfigurationError


class Strategy(ABC):
    """Subclass this. `strategy_options` reach the constructor as keywords, after the policy."""

    rearranges = False
    """Whether the dispatcher may group by length, and run fewer rows where that is faster."""

    rules: QueueRules | None = None
    """For Triton's schedulers, and not public: a strict queue with a rule for each priority."""

    fill_rows = 0
    fill_s = 0.0
    """Advice to routers: send one worker this many rows, for this long, before choosing again."""

    def __init__(self, policy: BatchPolicy) -> None:
        self.policy = policy

    @abstractmethod
    def plan(self, waiting: Waiting, now_s: float) -> Release | Hold:
        """Called when the worker is free and requests wait. A hold never outlasts a deadline."""


class Adaptive(Strategy):
    """Waits only while the rows expected soon save more time than the wait costs."""

    rearranges = True

    def plan(self, waiting: Waiting, now_s: float) -> Release | Hold:
        if waiting.rows >= waiting.limit:
            return Release(waiting.limit, ReleaseReason.FULL)
        if waiting.priority < DEFAULT_PRIORITY:
            return Release(waiting.limit, ReleaseReason.PRIORITY)
        wait_s = waiting.worthwhile_wait_s(now_s)
        if wait_s > 0:
            return Hold(now_s + max(wait_s, NOTICEABLE_S / 4))
        return Release(waiting.limit, ReleaseReason.NO_GAIN)


class TargetLatency(Strategy):
    """Gathers rows for as long as the oldest request can still be answered by the target."""

    rearranges = True

    def __init__(self, policy: BatchPolicy, target_latency_ms: float) -> None:
        super().__init__(policy)
        self._target_s = milliseconds("target_latency_ms", target_latency_ms, zero_allowed=True)

    def plan(self, waiting: Waiting, now_s: float) -> Release | Hold:
        if waiting.rows >= waiting.limit:
            return Release(waiting.limit, ReleaseReason.FULL)
        if waiting.priority < DEFAULT_PRIORITY:
            return Release(waiting.limit, ReleaseReason.PRIORITY)
        cost = waiting.cost
        run_s = cost.predict_s(waiting.rows + 1) * (1 + 2 * cost.error)
        until_s = waiting.oldest_s + self._target_s - run_s - 2 * NOTICEABLE_S
        return Hold(until_s) if cost.trusted and until_s > now_s else Release(waiting.limit)


class FixedWindow(Strategy):
    """Triton's dynamic batcher: leaves at a preferred size, or once the oldest has waited."""

    def __init__(
        self, policy: BatchPolicy, max_wait_ms: float = 0, preferred_batch_sizes: Sequence[int] = ()
    ) -> None:
        super().__init__(policy)
        sizes = batch_sizes("preferred_batch_sizes", preferred_batch_sizes, policy.max_batch_size)
        self._preferred = frozenset(sizes)
        self.fill_rows = max(sizes, default=policy.max_batch_size)
        self.fill_s = milliseconds("max_wait_ms", max_wait_ms, zero_allowed=True)

    def plan(self, waiting: Waiting, now_s: float) -> Release | Hold:
        until_s = waiting.oldest_s + self.fill_s
        expired = self.fill_s > 0 and now_s >= until_s
        if self._preferred and not expired:
            mark = self._mark(waiting)
            if mark:
                return Release(mark, ReleaseReason.PREFERRED_SIZE)
        if waiting.rows >= min(waiting.limit, self.fill_rows):
            full = waiting.rows >= waiting.limit
            return Release(waiting.limit, ReleaseReason.FULL if full else ReleaseReason.WINDOW)
        return Hold(until_s) if self.fill_s and not expired else Release(waiting.limit)

    def _mark(self, waiting: Waiting) -> int:
        """The most whole requests that make a preferred size, else that stay below the largest."""
        rows = mark = 0
        for size in waiting.sizes():
            if rows + size > waiting.limit:
                break
            if rows + size > self.fill_rows:
                return mark or rows
            rows += size
            if rows in self._preferred:
                mark = rows
        return mark


_BUILT_IN: dict[str, type[Strategy]] = {
    "adaptive": Adaptive,
    "target_latency": TargetLatency,
    "fixed_window": FixedWindow,
}


def build_strategy(policy: BatchPolicy) -> Strategy:
    kind = _find(policy.strategy) if isinstance(policy.strategy, str) else policy.strategy
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise ConfigurationError(
            f"strategy {policy.strategy!r} is not a strategy. "
            "Derive the class from corkserve.dispatcher.Strategy."
        )
    try:
        return kind(policy, **policy.strategy_options)
    except TypeError as error:
        import inspect  # slow to import, and needed only for this message

        options = list(inspect.signature(kind).parameters)[1:]
        raise ConfigurationError(
            f"strategy {policy.strategy!r} cannot be built from strategy_options "
            f"{dict(policy.strategy_options)}: {error}. "
            f"Its options are: {', '.join(options) or 'none'}."
        ) from error


def guarded_plan(strategy: Strategy) -> Callable[[Waiting, float], Release | Hold]:
    """`strategy.plan`, such that a fault in a user's class costs a wait and not the whole queue."""
    if type(strategy) in _BUILT_IN.values():
        return strategy.plan
    is_reported = False

    def plan(waiting: Waiting, now_s: float) -> Release | Hold:
        nonlocal is_reported
        try:
            answer = strategy.plan(waiting, now_s)
            if isinstance(answer, Hold):
                return Hold(float(answer.until_s))
            if isinstance(answer, Release):
                return Release(int(min(answer.rows, waiting.limit)), ReleaseReason(answer.reason))
            raise TypeError(f"plan must return a Release or a Hold, not {answer!r}.")
        except Exception:
            if not is_reported:
                is_reported = True
                logging.getLogger("corkserve").exception(
                    "The strategy %s failed. Whenever it does, the waiting rows run at once. "
                    "This is logged only once.",
                    type(strategy).__qualname__,
                )
            return Release(waiting.limit)

    return plan


def _find(name: str) -> object:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not module or module.startswith("."):
        raise ConfigurationError(
            f"strategy is {name!r}. Use {', '.join(_BUILT_IN)}, or 'package.module:Class'."
        )
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ConfigurationError(
            f"strategy {name!r} cannot be imported: {error}. Give it as 'package.module:Class'."
        ) from error
